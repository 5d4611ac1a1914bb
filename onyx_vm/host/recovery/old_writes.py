"""In a retry: takes the earlier runs' writes back out of the project's state.

As with files, that is every write which has not been kept when a live step uses that state, or else when
the program ends.
"""

import logging
from collections import deque
from collections.abc import Iterable
from itertools import takewhile
from typing import Any

from onyx_vm.host.context import Context
from onyx_vm.host.namespaces import Key
from onyx_vm.host.recovery.previous_run import PreviousRun
from onyx_vm.host.recovery.work import Work
from onyx_vm.host.step import Step
from onyx_vm.model import patches
from onyx_vm.model.plan import Conflict, Plan
from onyx_vm.model.protocol import Body, ReadState, StateAt, UpdateState, encode
from onyx_vm.model.records import Row, StateWrite
from onyx_vm.model.reverting import ChangedSince, revert

_log = logging.getLogger(__name__)


class OldWrites:
    def __init__(self, context: Context, previous: PreviousRun) -> None:
        self._run = context.run
        self._writes = previous.project_writes()
        """Those that are still in the state, each by the version that it made."""
        self._as_recorded = {
            key: deque(sorted(writes.items(), key=lambda each: _ended(each[1])))
            for key, writes in self._writes.items()
        }
        """All but those at the start that have been kept, in the order of the journals."""
        self._taken_back_at: dict[Key, int] = {}
        for rows in previous.journals.values():
            self.recall(rows)

    def recall(self, rows: list[Row]) -> None:
        for write in (row.read(StateWrite) for row in rows if row.kind == StateWrite.kind):
            if write.takes_back:
                self._forget(("project", write.name), write)

    def were_seen_by(self, work: Work, answer: StateAt) -> bool:
        """Whether that answer of the earlier run rests on a write before it, which has not been kept."""
        writes = self._as_recorded.get(answer.namespace, deque())
        while writes and writes[0][1].is_kept:
            writes.popleft()
        before = takewhile(lambda each: _ended(each[1]) < _ended(work), writes)
        return any(version <= answer.version and not write.is_kept for version, write in before)

    def skipped_for(self, body: Body) -> StateAt | None:
        """The answer that leads a subscriber past the writes that were taken back, without showing them."""
        if not (isinstance(body, ReadState) and body.every):
            return None
        version = self._taken_back_at.get(body.namespace, 0)
        return (
            StateAt(namespace=body.namespace, since=body.since, version=version)
            if version > body.since
            else None
        )

    def are_in_the_way_of(self, body: Body) -> bool:
        return isinstance(body, ReadState | UpdateState) and bool(self._unkept(body.namespace))

    def conflict_with(self, body: ReadState) -> bool:
        return not self._can_take_back(body.namespace, self._unkept(body.namespace))

    def hidden_from(self, body: Body) -> StateAt | None:
        """The answer to a read that was added among kept steps, without the writes that are still to come.

        It is None if there are none, or if someone else has written since, which the read must show.
        """
        if not isinstance(body, ReadState) or body.every or not (writes := self._writes.get(body.namespace)):
            return None
        seen = max(body.since, *(version if work.is_kept else 0 for version, work in writes.items()))
        to_come = [version for version in writes if version > seen]
        if not to_come or to_come != [*range(to_come[0], self._run.namespaces[body.namespace].version() + 1)]:
            return None
        return StateAt(namespace=body.namespace, since=body.since, version=to_come[0] - 1)

    def take_back_before(self, step: Step[Body]) -> Conflict | None:
        """With a conflict, nothing is done."""
        if not (isinstance(step.body, ReadState | UpdateState) and self.are_in_the_way_of(step.body)):
            return None
        return self._take_back(step.body.namespace, step.name, step.source)

    def take_back_the_rest(self) -> list[Conflict]:
        """Those that the program has ended without making."""
        left = [key for key in self._writes if self._unkept(key)]
        conflicts = (self._take_back(key, f"{self._run.program}/{key[1]} (taken back)", "") for key in left)
        return list(filter(None, conflicts))

    def _take_back(self, key: Key, step: str, source: str) -> Conflict | None:
        run = self._run
        namespace, versions, written = run.namespaces[key], self._unkept(key), False
        while not written:
            version = namespace.version()
            try:
                value = self._without(key, versions, version)
            except ChangedSince:
                if not run.launch.keep:
                    return self._conflict(key)
                _log.warning(
                    "The state %s has been changed since, and keeps the earlier run's writes.", key[1]
                )
                del self._writes[key]
                return None
            patch = patches.diff(namespace.value(version), value) or patches.replacing(value)
            write = StateWrite(namespace.name, key[0], version + 1, versions, patch)
            with run.journal.transaction():
                if written := namespace.write(version, encode(patch), run.id, step, "onyx retry"):
                    run.journal.append(step, source, write)
        run.began_work = True
        run.namespaces.note_write(key, version + 1)
        self._forget(key, write)
        return None

    def plan(self, plan: Plan, live: Iterable[Body], *, has_ended: bool) -> list[Conflict]:
        """Returns the conflicts that the `live` steps of a dry run would meet, or else the program's end."""
        used = {body.namespace for body in live if isinstance(body, ReadState | UpdateState)}
        used.update(self._writes if has_ended else ())
        conflicts = []
        for key, writes in self._writes.items() if plan.live or has_ended else ():
            if not (unkept := self._unkept(key)):
                continue
            from_there_on = [version for version in writes if version >= unkept[0]]
            if self._can_take_back(key, unkept):
                plan.taken_back += [f"the state {key[1]}"] if key in used else []
            elif self._can_take_back(key, from_there_on):
                # Only the run's own writes lie on top, as on a fan-out's counter. They cost nothing.
                why = f"it wrote {key[1]} on top of {writes[unkept[0]].step}"
                plan.also_redo |= {writes[each].step: why for each in from_there_on if writes[each].is_kept}
            elif key in used:
                conflicts.append(self._conflict(key))
        return conflicts

    def _unkept(self, key: Key) -> list[int]:
        return [version for version, work in self._writes.get(key, {}).items() if not work.is_kept]

    def _forget(self, key: Key, write: StateWrite) -> None:
        self._taken_back_at[key] = max(write.version, self._taken_back_at.get(key, 0))
        writes: dict[int, Work] = self._writes.get(key, {})
        for version in writes.keys() & write.takes_back:
            writes.pop(version).unusable = "its write was taken back"

    def _conflict(self, key: Key) -> Conflict:
        step = self._writes[key][self._unkept(key)[0]].step
        return Conflict(f"the state {key[1]}", step, "it has been changed since, in the same place")

    def _can_take_back(self, key: Key, versions: list[int]) -> bool:
        try:
            self._without(key, versions, self._run.namespaces[key].version())
        except ChangedSince:
            return False
        return True

    def _without(self, key: Key, versions: list[int], at: int) -> Any:
        """The value at a version, had those before it not been written."""
        namespace, spans = self._run.namespaces[key], _spans(versions)
        if len(spans) == 1 and spans[0][1] == at:
            return namespace.value(spans[0][0])  # It may be None, and so follow an edited initial value.
        value = namespace.shown(at)
        for before, after in reversed(spans):
            value = revert(namespace.shown(before), namespace.shown(after), value)
        return value


def _ended(work: Work) -> int:
    return (work.result or work.request).seq


def _spans(versions: list[int]) -> list[tuple[int, int]]:
    """For each stretch of consecutive versions: the one before it, and its last."""
    spans: list[tuple[int, int]] = []
    for version in versions:
        start = spans.pop()[0] if spans and spans[-1][1] == version - 1 else version - 1
        spans.append((start, version))
    return spans
