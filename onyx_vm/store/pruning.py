"""Deleting what is old, and that nothing which stays still needs."""

from collections import Counter

from onyx_vm.model import protocol
from onyx_vm.model.protocol import Load, StateAt
from onyx_vm.model.records import StopReason
from onyx_vm.model.runs import RunRecord
from onyx_vm.store.costs import tally_all
from onyx_vm.store.database import SPAN, Database
from onyx_vm.store.journal import iter_rows
from onyx_vm.store.runs import get_run, list_runs
from onyx_vm.store.state import Namespace, drop_scope, run_scope

_BEGINNINGS = (*protocol.REQUESTS, protocol.ProgramStart.kind)
_ENDINGS = (protocol.Result.kind, StateAt.kind, protocol.ProgramEnd.kind)


def prune_runs(store: Database, before: float) -> list[RunRecord]:
    """Delete the runs that were over by then, what `restart()` left behind, and the history of state."""
    tally_all(store)  # What they cost stays known.
    runs = list_runs(store)
    # A retry that can still be resumed reads the run that it retries.
    needed = {run.launch.retry_of for run in runs if not (run.has_ended or _is_replaced(run))}
    deleted = []
    for run in runs:
        if run.updated < before and run.id not in needed and _is_over(store, run) and _delete(store, run):
            deleted.append(run)
        elif run.first_seq > 1:
            _drop_generations(store, run, before)
    _prune_state(store, before)
    store.reclaim_space()
    return deleted


def _is_replaced(run: RunRecord) -> bool:
    return run.outcome is not None and run.outcome.reason is StopReason.RETRIED


def _is_over(store: Database, run: RunRecord) -> bool:
    """A chat never ends. One of `chat -p` is over if it was closed with nothing at work."""
    if not (run.outcome and run.outcome.reason is StopReason.CLOSED and run.launch.unattended):
        return run.has_ended or _is_replaced(run)
    counts = Counter(row.kind for row in iter_rows(store, run.number, run.first_seq))
    begun, ended = (sum(counts[kind] for kind in kinds) for kinds in (_BEGINNINGS, _ENDINGS))
    return begun - ended <= 1  # That is the chat's own program.


def _delete(store: Database, run: RunRecord) -> bool:
    start = run.number * SPAN
    with store.transaction():
        # A chat may have been continued since it was listed.
        now = get_run(store, run.id)
        if not now or now.updated != run.updated or (not run.has_ended and store.is_claimed(run.number)):
            return False
        store.query("DELETE FROM journal WHERE id BETWEEN ? AND ?", start, start + SPAN - 1)
        store.query("DELETE FROM signals WHERE run = ?", run.number)
        store.query("DELETE FROM runs WHERE number = ?", run.number)
        drop_scope(store, run_scope(run.id))
    return True


def _drop_generations(store: Database, run: RunRecord, before: float) -> None:
    """Each goes whole or stays whole. No block holds rows of two."""
    loads = iter_rows(store, run.number, kinds=[Load.kind], steps=[""], last_seq=run.first_seq)
    if kept := max((row.seq for row in loads if row.time < before), default=0):
        start = run.number * SPAN
        store.query("DELETE FROM journal WHERE id >= ? AND id < ?", start, start + kept)


def _prune_state(store: Database, before: float) -> None:
    listed = store.query("SELECT number, scope, name FROM namespaces")
    namespaces = {(scope, name): Namespace(store, number, name) for number, scope, name in listed}
    oldest = {key: namespace.version_at(before) for key, namespace in namespaces.items()}
    # A resume or a retry shows a program the versions that it saw the first time.
    for run in list_runs(store) if any(version > 1 for version in oldest.values()) else ():
        for row in iter_rows(store, run.number, run.first_seq, kinds=[StateAt.kind]):
            seen = row.read(StateAt)
            scope, name = seen.namespace
            key = (run.state_scope if scope == "project" else run_scope(run.id), name)
            if key in oldest and not seen.error:
                oldest[key] = min(oldest[key], seen.since or seen.version, seen.version)
    for key, version in oldest.items():
        namespaces[key].drop_before(version)
