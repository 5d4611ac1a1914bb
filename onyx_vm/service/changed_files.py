"""What runs did to the files: seeing it, taking it back, and freeing the snapshots."""

import contextlib
import fcntl
import os
import shutil
from collections.abc import Callable, Iterator

from harness.confinement.paths import names_in
from harness.errors import HarnessError
from onyx_vm.host.recovery.set_aside import shelves_of
from onyx_vm.host.tracking.sharing import SharedSnapshots, undos_id
from onyx_vm.model import protocol
from onyx_vm.model.records import Changed, FileChange
from onyx_vm.model.runs import LIVE, QUEUED, RunRecord
from onyx_vm.model.steps import lineage, matching
from onyx_vm.service import killed_steps
from onyx_vm.service.hiding import learn_secrets
from onyx_vm.snapshots import undoing
from onyx_vm.snapshots.changes import (
    CHANGE_KINDS,
    EARLY_KINDS,
    Changes,
    blobs_of,
    changes_in,
    objects_in,
    patch_of,
    predates_snapshots,
)
from onyx_vm.snapshots.objects import Objects, repositories_of
from onyx_vm.snapshots.undoing import UndoLog, Undone
from onyx_vm.store import Database, shared_objects
from onyx_vm.store.journal import iter_rows, read_rows
from onyx_vm.store.runs import list_runs

_STEP_KINDS = (*protocol.REQUESTS, protocol.ProgramStart.kind)

Only = Callable[[str], bool] | None
"""Picks among the steps that changed files, by their whole names."""


def changes(store: Database, record: RunRecord, step: str | None, only: Only = None) -> Changes:
    # The names of steps repeat after a `restart()`, so one means that of the latest journal.
    first = record.first_seq if step else 1
    steps = []
    if step:
        names = {row.step: None for row in read_rows(store, record.number, first, kinds=_STEP_KINDS)}
        if not (steps := matching(step, names)):
            raise HarnessError(f"Run {record.id} has no step {step!r}. `onyx trace {record.id}` shows them.")
    unrecorded = killed_steps.record_for_a_reader(store, record)
    rows = iter_rows(store, record.number, first, kinds=CHANGE_KINDS)
    found = changes_in((row for row in rows if not only or row.kind != Changed.kind or only(row.step)), steps)
    found.unrecorded += [each for each in unrecorded if not step or not set(steps).isdisjoint(lineage(each))]
    found.do_without(SharedSnapshots(store, record.project).missing(found.made))
    if not only and predates_snapshots(read_rows(store, record.number, first, kinds=EARLY_KINDS, limit=1)):
        found.off = "the run was made by a version of Onyx that took none"
    return found


async def patch(store: Database, record: RunRecord, found: Changes) -> str:
    learn_secrets(record)
    with _at_hand(store, record, found) as shared:
        return await patch_of(shared.objects, found)


async def undo(store: Database, record: RunRecord, step: str | None, only: Only = None) -> Undone:
    if record.status in LIVE and not (step or only):
        raise HarnessError(f"Run {record.id} is still running. Name a step, or `onyx cancel {record.id}`.")
    if (found := changes(store, record, step, only)).off:
        raise HarnessError(f"Run {record.id} cannot be undone. It has no snapshots, because {found.off}.")
    return await take_back(store, record, found)


async def take_back(store: Database, record: RunRecord, found: Changes) -> Undone:
    with _at_hand(store, record, found) as shared, _undo_log(store, record, shared):
        undone = await undoing.undo(shared.objects, record.id, record.launch.workspace, found.by_root)
    undone.cut_short = sorted(set(found.cut_short).intersection(undone.files))
    undone.unrecorded = found.unrecorded
    return undone


async def redo(store: Database, record: RunRecord) -> Undone:
    with _at_hand(store, record, Changes()) as shared, _undo_log(store, record, shared):
        return await undoing.redo(shared.objects, record.id, record.launch.workspace)


@contextlib.contextmanager
def _at_hand(store: Database, record: RunRecord, found: Changes) -> Iterator[SharedSnapshots]:
    with (shared := SharedSnapshots(store, record.project)).objects.in_use():
        shared.pull(found.made)
        found.do_without(shared.missing(found.made))
        yield shared


@contextlib.contextmanager
def _undo_log(store: Database, record: RunRecord, shared: SharedSnapshots) -> Iterator[None]:
    """On a shared store, it is brought from there and put back."""
    if store.is_shared:
        from onyx_vm.cluster import workspace_id

        # The changes of a run in a worker's checkout may have been merged into the folder it came from.
        if not (record.launch.place and record.launch.place.remote):
            workspace_id.check(record.id, record.launch)
        learn_secrets(record)
    shared.pull_undos(record.id)
    try:
        yield
    finally:
        shared.push_undos(record.id)


def copy_snapshots(source: Database, target: Database) -> None:
    """For runs that have been copied from one store to the other."""
    copied = set()
    for run in list_runs(source):
        if not (old := Objects.of(source.where, run.project)).path.is_dir():
            continue
        with (shared := SharedSnapshots(target, run.project)).objects.in_use():
            if run.project not in copied:
                copied.add(run.project)
                shutil.copytree(old.path, shared.objects.path, dirs_exist_ok=True)
            learn_secrets(run)
            shared.push(*objects_in(iter_rows(source, run.number, kinds=CHANGE_KINDS)))
            shared.push_undos(run.id)


def free_snapshots(store: Database) -> None:
    """Delete what no remaining run refers to. A repository that a run is using is left for the next time."""
    for project in shared_objects.projects(store) if store.is_shared else ():
        _free_in_store(store, project)
    folder = repositories_of(store.where)
    for objects in (Objects(folder / name) for name in names_in(str(folder))):
        with contextlib.suppress(BlockingIOError), objects.in_use(fcntl.LOCK_EX | fcntl.LOCK_NB):
            runs = [
                run for run in list_runs(store) if Objects.of(store.where, run.project).path == objects.path
            ]
            for name in set(names_in(str(UndoLog.folder(objects)))) - {run.id for run in runs}:
                os.unlink(UndoLog.folder(objects) / name)
            for name in set(names_in(str(shelves_of(objects)))) - {run.id for run in runs}:
                shutil.rmtree(shelves_of(objects) / name, ignore_errors=True)
            made, trees = _referred_to(store, objects, runs)
            objects.sweep(objects.reachable(trees) | set(blobs_of(made)))
            if not runs:
                shutil.rmtree(objects.path / "objects")


def _free_in_store(store: Database, project: str) -> None:
    runs, shared = list_runs(store, project=project), SharedSnapshots(store, project)
    if any(run.status in LIVE and run.status != QUEUED for run in runs):
        return
    with shared.objects.in_use():
        for run in runs:
            shared.pull_undos(run.id)
        made, trees = _referred_to(store, shared.objects, runs)
        shared.pull(trees=trees)
        keep = {*shared.objects.reachable(trees), *blobs_of(made), *(undos_id(run.id) for run in runs)}
    shared_objects.sweep(store, project, keep, max((run.updated for run in runs), default=0.0))


def _referred_to(
    store: Database, objects: Objects, runs: list[RunRecord]
) -> tuple[list[FileChange], set[str]]:
    made, trees = objects_in(row for run in runs for row in iter_rows(store, run.number, kinds=CHANGE_KINDS))
    return [*made, *(change for run in runs for change in UndoLog.read(objects, run.id).changes)], trees
