"""Copies an earlier step's rows into the new run, as far as each of its calls still holds."""

from decimal import Decimal
from itertools import takewhile

import msgspec

from onyx_vm.host.context import Context
from onyx_vm.host.recovery.judging import Judge
from onyx_vm.host.recovery.rewinding import Rewinder
from onyx_vm.host.recovery.work import Work
from onyx_vm.host.step import Step
from onyx_vm.model import marks, protocol
from onyx_vm.model.protocol import Body, encode
from onyx_vm.model.records import ENTRY_KINDS, Changed, Looked, Recipe, Reused, Sight

COPIED_KINDS = (*ENTRY_KINDS, Recipe.kind, Looked.kind, Changed.kind)


class TakeOver:
    def __init__(self, context: Context, step: Step[Body], work: Work) -> None:
        self.step, self.work, self._context = step, work, context
        self._rows = [row for row in work.rows if row.kind in COPIED_KINDS]
        self._next = 0
        self._copies = [row for row in step.rows or () if row.kind in COPIED_KINDS and step.inbox is not None]
        """After a resume, some may be there already."""
        self._until = 0.0

    @property
    def has_begun(self) -> bool:
        return self.step.inbox is not None and bool(self._copies)

    @property
    def saved(self) -> Decimal:
        return self.work.cost_before(self._until)

    def steering_objection(self, seq: float) -> str:
        """What an agent did by `seq` answers the messages that it had by then, and no others."""
        told, texts = list(self.step.inbox or ()), [text for _, text in self.work.steering]
        owed = sum(when < seq for when, _ in self.work.steering)
        if self.work.unusable or (len(told) >= owed and told == texts[: len(told)]):
            return ""
        return "it is steered differently, or after a live step"

    async def advance(self, seq: float, judge: Judge | None, rewinder: Rewinder) -> str:
        """Copy the rows before `seq`, all or none. Returns why not. No `judge` takes them on trust."""
        step, work = self.step, self.work
        rows = list(takewhile(lambda row: row.seq < seq, self._rows[self._next :]))
        now, data = step.after | step.gained, {}
        for row in rows:
            if look := work.looks.get(row.seq):
                if judge and (why := judge.objection(work, row.seq, look, now, step.source)):
                    return why
                data[row.seq] = encode(msgspec.structs.replace(look, after=marks.spell(now)))
            elif changed := work.changes.get(row.seq):
                now |= 1 << changed.mark
        changes = [work.changes[row.seq] for row in rows if row.seq in work.changes]
        if isinstance(step.body, protocol.RunAgent) and step.body.type in protocol.EXTERNAL_AGENTS:
            # Its changes are only seen at its end, whenever it made them.
            changes = list(work.changes.values())
        if conflicts := await rewinder.keep(changes):
            return f"its changes to {conflicts[0]} no longer fit"
        for changed in changes:
            self._context.tracker.remember(changed)
            step.gained |= 1 << changed.mark
        for row in rows:
            self._next += 1
            if self._next > len(self._copies):
                self._add(row.kind, data.get(row.seq, row.data))
        self._until = seq
        return ""

    def finish(self) -> None:
        """From here the step has its result, or goes on live."""
        step, work, error = self.step, self.work, self.work.error
        is_whole = self._until == float("inf")
        gave_up = error and is_whole and work.unusable and error.type in ("AgentBlocked", "AgentFailed")
        reused = Reused(work.key, self.saved, not work.is_kept, error.message if error and gave_up else "")
        step.rows = [*self._copies, self._context.run.record(step, reused)]

    def assume_it_saw_all(self, online: bool) -> None:
        """For a step from a run without snapshots. The next retry judges it by those of this run."""
        self._add(Looked.kind, encode(Looked(Sight.TREE, after=marks.spell(self.step.after), online=online)))

    def _add(self, kind: str, data: bytes) -> None:
        self._context.tracker.is_used |= kind == Looked.kind
        self._copies.append(self._context.run.journal.add(kind, self.step.name, self.step.source, data))
