"""The work that a retry starts from: that of the run which it retries, and what that run never got to."""

import contextlib
from collections import Counter, defaultdict, deque
from collections.abc import Collection, Iterator
from functools import cached_property
from typing import Any

from onyx_vm.host.namespaces import Key
from onyx_vm.host.recovery.work import Work, works_of
from onyx_vm.model import protocol
from onyx_vm.model.identity import identity, same_write
from onyx_vm.model.protocol import Body, Load, StateAt
from onyx_vm.model.records import Changed, Reused, Row, StateWrite
from onyx_vm.model.runs import RunRecord
from onyx_vm.store import Database
from onyx_vm.store.journal import read_rows
from onyx_vm.store.runs import get_run
from onyx_vm.store.state import Namespace, run_scope

MAX_RUNS = 20
"""Of one chain, that are searched for work which later ones never got to."""


class PreviousRun:
    def __init__(self, store: Database, record: RunRecord, redo: list[str]) -> None:
        rows = read_rows(store, record.number, record.first_seq)
        self._store, self.record = store, record
        self.load = next(row for row in rows if row.kind == Load.kind).read(Load)
        start = next(row for row in rows if row.kind == protocol.Start.kind)
        self.started = start.read(protocol.Start).at or start.time
        self.error = record.outcome.error if record.outcome else None
        programs = [row.step for row in rows if row.kind == protocol.ProgramStart.kind]
        self.messages = [row for row in rows if row.kind == protocol.Message.kind and row.step == start.step]
        """To the top program, from outside."""
        self.journals = {record.id: rows}
        """Newest first. The `seq` of each follows on from that of the one before."""
        self.work = {work.key: work for work in works_of(record, rows, set(redo))}
        self._superseded: list[Work] = []
        """Work of older runs that a newer one has asked for again, or edited."""
        self._add_older_runs(set(redo))
        self.steps = list(dict.fromkeys([*(work.step for work in self.work.values()), *programs]))
        self._by_identity: defaultdict[tuple[str, bytes], deque[Work]] = defaultdict(deque)
        self._by_step: defaultdict[tuple[str, str], list[Work]] = defaultdict(list)
        self._writes: defaultdict[tuple[str, str], list[Work]] = defaultdict(list)
        for work in self.work.values():
            self._by_identity[identity(work.body)].append(work)
            self._by_step[work.body.kind, work.step].append(work)
            if result := _as_write(work):
                self._writes[result.namespace].append(work)

    def _add_older_runs(self, redo: set[str]) -> None:
        """A retry that stopped early must not cost the work that lay beyond that point."""
        record, last_seq = self.record, self.journals[self.record.id][-1].seq
        runs = [list(self.work.values())]
        while record.status != "completed" and record.launch.retry_of and len(self.journals) < MAX_RUNS:
            if (older := get_run(self._store, record.launch.retry_of)) is None:
                break
            rows = self.journals[older.id] = read_rows(self._store, older.number, older.first_seq)
            for row in rows:
                row.seq += last_seq
            redo = {*redo, *record.launch.redo}
            runs.append(works_of(older, rows, redo))
            record, last_seq = older, rows[-1].seq
        # From the oldest on, so that what one retry has replaced stays so for all later ones.
        standing: list[Work] = []
        for works in reversed(runs):
            standing = [*works, *_never_reached(standing, works)]
        for work in standing[len(runs[0]) :]:
            work.key = f"{work.step}@{work.run}"
            self.work[work.key] = work
        self._superseded = [work for works in runs for work in works if self.work.get(work.key) is not work]

    def recall(self, rows: list[Row], not_begun: Collection[str]) -> None:
        """Match again what the new run had matched. Rows of the kinds `not_begun` decide nothing."""
        reused = {row.step: row.read(Reused) for row in rows if row.kind == Reused.kind}
        for each in reused.values():
            if work := self.work.get(each.step):
                work.is_taken, work.is_kept = True, not each.continued
        decided = {row.step for row in rows if row.kind not in (*protocol.REQUESTS, *not_begun)}
        for row in rows:
            if row.kind in protocol.REQUESTS and row.step in decided and row.step not in reused:
                with contextlib.suppress(ValueError):
                    self.take(row.read(protocol.REQUESTS[row.kind]), 0)

    def is_past_all_writes(self, work: Work) -> bool:
        """Whether no step that may have changed files was finished after it."""
        return work.request.seq > self._last_write

    @cached_property
    def _last_write(self) -> int:
        done = (work for work in self.work.values() if not work.unusable and work.may_use_files)
        return max((work.result.seq for work in done if work.result), default=0)

    @cached_property
    def changes(self) -> dict[str, dict[int, tuple[int, Changed]]]:
        """By run and mark, each with its `seq`. It includes those of steps that a later run has replaced."""
        changes: dict[str, dict[int, tuple[int, Changed]]] = {run: {} for run in self.journals}
        for run, rows in self.journals.items():
            for row in rows:
                if row.kind == Changed.kind and (changed := row.read(Changed)).mark:
                    changes[run].setdefault(changed.mark, (row.seq, changed))
        return changes

    def take(self, body: Body, after_seq: int) -> Work | None:
        """The same question, asked next after `after_seq` if it was asked more than once."""
        same = self._by_identity.get(identity(body))
        while same and same[0].is_taken:
            same.popleft()
        if not same:
            return self._take_respelled(body, after_seq) if isinstance(body, protocol.UpdateState) else None
        work = next((work for work in same if not work.is_taken and work.request.seq > after_seq), same[0])
        work.is_taken = True
        return work

    def before_edit(self, step: str, body: Body) -> Work | None:
        """What a request that matches nothing was before it was edited, going by its step's name."""
        return next((work for work in self._by_step.get((body.kind, step), ()) if not work.is_taken), None)

    def _take_respelled(self, body: protocol.UpdateState, after_seq: int) -> Work | None:
        scope, name = body.namespace
        owner = self.record.state_scope if scope == "project" else run_scope(self.record.id)
        work = self.next_write(body.namespace, after_seq)
        namespace = work and Namespace.find(self._store, owner, name)
        if work and namespace and same_write(work.request.read(protocol.UpdateState), body, namespace.value):
            work.is_taken = True
            return work
        return None

    def next_write(self, namespace: tuple[str, str], after_seq: int) -> Work | None:
        """The next write to it that could still be reused."""
        writes = self._writes.get(namespace, ())
        return next((w for w in writes if w.request.seq > after_seq and not (w.is_taken or w.unusable)), None)

    def project_writes(self) -> dict[Key, dict[int, Work]]:
        """By the version that each made, in order. An update that changed nothing made none."""
        made: defaultdict[Key, dict[int, Work]] = defaultdict(dict)
        for work in (*self.work.values(), *self._superseded):
            result = _as_write(work)
            if result and result.namespace[0] == "project" and result.version > result.since:
                made[result.namespace].setdefault(result.version, work)
        return {key: dict(sorted(writes.items())) for key, writes in made.items()}

    def last_version_written(self, namespace: tuple[str, str]) -> int:
        results = (work.result for work in self._writes.get(namespace, ()) if work.result)
        return max((row.read(StateAt).version for row in results), default=0)

    def state_at_start(self) -> dict[str, Any]:
        """The run-scoped state that came through a `restart()`. No step of this journal rebuilds it."""
        rows = (row for row in self.journals[self.record.id] if row.kind == StateWrite.kind)
        first: dict[str, int] = {}
        for write in (row.read(StateWrite) for row in rows):
            if write.scope == "run":
                first.setdefault(write.name, write.version)
        values = {
            each.name: each.value(first[each.name] - 1 if each.name in first else each.version())
            for each in Namespace.all(self._store, run_scope(self.record.id))
        }
        return {name: value for name, value in values.items() if value is not None}

    def untaken(self) -> Iterator[Work]:
        return (work for work in self.work.values() if not work.is_taken)


def _as_write(work: Work) -> StateAt | None:
    if isinstance(work.body, protocol.UpdateState) and work.result and not work.error:
        return result if (result := work.result.read(StateAt)).written else None
    return None


def _never_reached(older: list[Work], newer: list[Work]) -> Iterator[Work]:
    """Those that no newer run has asked for again, or replaced by an edited step."""
    asked = Counter(identity(work.body) for work in newer)
    known = {identity(work.body) for work in older}
    edited = {
        (work.body.kind, work.step)
        for work in newer
        if not work.unusable
        and identity(work.body) not in known
        and not any(row.kind == Reused.kind for row in work.rows)
    }
    for work in older:
        if asked[key := identity(work.body)] > 0:
            asked[key] -= 1
        elif (work.body.kind, work.step) not in edited:
            yield work
