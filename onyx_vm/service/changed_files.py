"""What runs did to the files: seeing it, taking it back, and freeing the snapshots."""

import contextlib
import fcntl
import shutil
from collections.abc import Callable

from harness.confinement.paths import names_in
from harness.errors import HarnessError
from onyx_vm.host.recovery.set_aside import shelves_of
from onyx_vm.model import protocol
from onyx_vm.model.records import Changed, Snapshot
from onyx_vm.model.runs import LIVE, RunRecord
from onyx_vm.model.steps import lineage, matching
from onyx_vm.snapshots import interruptions, undoing
from onyx_vm.snapshots.changes import (
    CHANGE_KINDS,
    EARLY_KINDS,
    Changes,
    blobs_of,
    changes_in,
    patch_of,
    predates_snapshots,
)
from onyx_vm.snapshots.objects import Objects, repositories_of
from onyx_vm.snapshots.undoing import UndoLog, Undone
from onyx_vm.store import Database
from onyx_vm.store.journal import iter_rows, read_rows
from onyx_vm.store.runs import get_run, list_runs

_STEP_KINDS = (*protocol.REQUESTS, protocol.ProgramStart.kind)


Only = Callable[[str], bool] | None
"""Picks among the steps that changed files, by their whole names."""


def changes(store: Database, record: RunRecord, step: str | None, only: Only = None) -> Changes:
    # The names of steps repeat after a `restart()`, so one means that of the latest journal.
    first = record.first_seq if step else 1
    rows = read_rows(store, record.number, first, kinds=CHANGE_KINDS)
    if only:
        rows = [row for row in rows if row.kind != Changed.kind or only(row.step)]
    steps = []
    if step:
        names = {row.step: None for row in read_rows(store, record.number, first, kinds=_STEP_KINDS)}
        if not (steps := matching(step, names)):
            raise HarnessError(f"Run {record.id} has no step {step!r}. `onyx trace {record.id}` shows them.")
    found = changes_in(rows, steps)
    if not only and predates_snapshots(read_rows(store, record.number, first, kinds=EARLY_KINDS, limit=1)):
        found.off = "the run was made by a version of Onyx that took none"
    if not found.off:
        cut_short = _cut_short(store, record, first)
        found.cut_short = [each for each in cut_short if not step or not set(steps).isdisjoint(lineage(each))]
    return found


def _cut_short(store: Database, record: RunRecord, first: int) -> list[str]:
    """A retry carries on the unfinished steps of the runs before it, so theirs count too."""
    steps: list[str] = []
    run: RunRecord | None = record
    while run:
        if interruptions.missed_a_stop(read_rows(store, run.number, first, kinds=interruptions.STOP_KINDS)):
            rows = iter_rows(store, run.number, first, kinds=interruptions.CALL_KINDS)
            steps += interruptions.cut_short(rows, is_live=run.status in LIVE)
        run = get_run(store, run.launch.retry_of) if run.launch.retry_of and first == 1 else None
    return list(dict.fromkeys(steps))


async def diff(store: Database, record: RunRecord, step: str | None, only: Only = None) -> str:
    found, objects = changes(store, record, step, only), Objects.of(store.where, record.project)
    with objects.in_use():
        return await patch_of(objects, found)


async def undo(store: Database, record: RunRecord, step: str | None, redo: bool, only: Only = None) -> Undone:
    objects, workspace = Objects.of(store.where, record.project), record.launch.workspace
    if redo:
        return await undoing.redo(objects, record.id, workspace)
    if record.status in LIVE and not (step or only):
        raise HarnessError(f"Run {record.id} is still running. Name a step, or `onyx cancel {record.id}`.")
    if (place := record.launch.place) and place.remote:
        raise HarnessError(f"Run {record.id} worked in a worker's checkout. Revert its commits with git.")
    if (found := changes(store, record, step, only)).off:
        raise HarnessError(f"Run {record.id} cannot be undone. It has no snapshots, because {found.off}.")
    undone = await undoing.undo(objects, record.id, workspace, found.by_root)
    undone.cut_short = found.cut_short
    return undone


def free_snapshots(store: Database) -> None:
    """Delete what no remaining run refers to. A repository that a run is using is left for the next time."""
    folder = repositories_of(store.where)
    for objects in (Objects(folder / name) for name in names_in(str(folder))):
        with contextlib.suppress(BlockingIOError), objects.in_use(fcntl.LOCK_EX | fcntl.LOCK_NB):
            runs = [
                run for run in list_runs(store) if Objects.of(store.where, run.project).path == objects.path
            ]
            trees, blobs = set(), set[str]()
            for run in runs:
                for row in read_rows(store, run.number, kinds=(Snapshot.kind, Changed.kind)):
                    if row.kind == Snapshot.kind:
                        trees.add(row.read(Snapshot).tree)
                    else:
                        blobs.update(blobs_of(row.read(Changed).files))
                for each in UndoLog.read(objects, run.id).undos:
                    blobs.update(blobs_of(change for made in each.values() for change in made))
            for name in set(names_in(str(UndoLog.folder(objects)))) - {run.id for run in runs}:
                (UndoLog.folder(objects) / name).unlink()
            for name in set(names_in(str(shelves_of(objects)))) - {run.id for run in runs}:
                shutil.rmtree(shelves_of(objects) / name, ignore_errors=True)
            objects.sweep(trees - {""}, blobs)
            if not runs:
                shutil.rmtree(objects.path / "objects")
