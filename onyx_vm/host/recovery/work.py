"""The steps of one earlier run, each with all that a retry needs of it."""

import contextlib
import re
from dataclasses import dataclass, field
from decimal import Decimal
from functools import cached_property

from harness.messages import ToolResult
from onyx_vm.model import protocol
from onyx_vm.model.protocol import Body, Failure, Reply, Result
from onyx_vm.model.records import Changed, Looked, ModelCall, Recipe, Reused, Row
from onyx_vm.model.runs import RunRecord
from onyx_vm.model.steps import lineage, parent_of

# These say nothing about the step: it was stopped, or the run's set-up was wrong.
_NO_ANSWER = ("Cancelled", "BudgetExceeded", "CommandInterrupted", "InvalidProgram")
WORK_KINDS = {
    body.kind
    for body in (
        *(protocol.RunAgent, protocol.Sh, protocol.Worktree, protocol.UseTool),
        *(protocol.Fetch, protocol.File, protocol.Ask, protocol.UpdateState),
    )
}
"""Of the steps that a plan lists."""


@dataclass(eq=False)
class Work:
    run: str
    request: Row
    body: Body
    key: str
    """Its step, with its run's id if that is not the run which is retried."""
    result: Row | None = None
    rows: list[Row] = field(default_factory=list)
    callbacks: list[Row] = field(default_factory=list)
    """An agent's calls of the program's functions, validators and conditions."""
    replies: dict[str, Reply] = field(default_factory=dict)
    steering: list[tuple[int, str]] = field(default_factory=list)
    """What the program told an agent, each with its `seq`."""
    unusable: str = ""
    """Why its result cannot be handed back."""
    redo: bool = False
    is_taken: bool = False
    """A request of the new run has been matched with it."""
    is_kept: bool = False

    @property
    def step(self) -> str:
        return self.request.step

    @property
    def error(self) -> Failure | None:
        return self.result.read(Result).error if self.result else None

    @property
    def cost(self) -> Decimal:
        return self.cost_before(float("inf"))

    def cost_before(self, seq: float) -> Decimal:
        rows = [row for row in self.rows if row.seq < seq]
        paid = (row.read(ModelCall).confirmed_usd for row in rows if row.kind == ModelCall.kind)
        saved = (row.read(Reused).saved_usd for row in rows if row.kind == Reused.kind)
        return sum(paid, Decimal(0)) + sum(saved, Decimal(0))

    def got_the_same(self, call: str, reply: Reply) -> bool:
        """Whether its call of the program had that answer, or none yet."""
        return call not in self.replies or _said(self.replies[call]) == _said(reply)

    @property
    def recipe(self) -> str:
        return next((row.read(Recipe).digest for row in self.rows if row.kind == Recipe.kind), "")

    @cached_property
    def looks(self) -> dict[int, Looked]:
        """By `seq`, as is `changes`."""
        return {row.seq: row.read(Looked) for row in self.rows if row.kind == Looked.kind}

    @cached_property
    def looked_online(self) -> bool:
        return any(look.online for look in self.looks.values())

    @cached_property
    def changes(self) -> dict[int, Changed]:
        made = ((row.seq, row.read(Changed)) for row in self.rows if row.kind == Changed.kind)
        return {seq: changed for seq, changed in made if not changed.cut_short}

    @property
    def cut_short(self) -> list[Changed]:
        """What was found after a kill. It may be the user's, so a retry never takes it back."""
        made = (row.read(Changed) for row in self.rows if row.kind == Changed.kind)
        return [changed for changed in made if changed.cut_short]

    @property
    def marks(self) -> int:
        return sum({1 << each.mark for each in self.changes.values()})

    @property
    def is_scaffold(self) -> bool:
        return isinstance(self.body, protocol.Sh | protocol.Worktree) and self.body.scaffold

    @cached_property
    def may_use_files(self) -> bool:
        """Judged without snapshots, and so by what kind of step it is."""
        if isinstance(body := self.body, protocol.RunAgent):
            harmless = {"finish", "give_up", *(function.name for function in body.functions)}
            results = (row.read(ToolResult) for row in self.rows if row.kind == "tool_call")
            is_external = body.type in protocol.EXTERNAL_AGENTS
            return is_external or bool(body.images) or any(each.name not in harmless for each in results)
        return body.changes_workspace and not self.is_scaffold


def _said(reply: Reply) -> tuple[object, str]:
    """An error ends with its line in the program, which any edit above it moves."""
    return reply.value, re.sub(r" \([^()]*:\d+\)$", "", reply.error or "")


def works_of(record: RunRecord, rows: list[Row], redo: set[str]) -> list[Work]:
    works: dict[str, Work] = {}
    for row in rows:
        if row.kind in protocol.REQUESTS:
            # One with a wrong argument was never carried out.
            with contextlib.suppress(ValueError):
                works[row.step] = Work(record.id, row, row.read(protocol.REQUESTS[row.kind]), row.step)
        elif row.kind in (protocol.Callback.kind, Reply.kind):
            if (caller := works.get(parent_of(row.step))) and isinstance(caller.body, protocol.RunAgent):
                if row.kind == Reply.kind:
                    caller.replies[row.step] = row.read(Reply)
                else:
                    caller.callbacks.append(row)
        elif work := works.get(row.step):
            if row.kind not in (Result.kind, protocol.StateAt.kind):
                work.rows.append(row)
                continue
            work.result = row
            if isinstance(notify := work.body, protocol.Notify) and not work.error and notify.target in works:
                works[notify.target].steering.append((work.request.seq, notify.text))
    _judge(record, list(works.values()), redo)
    return list(works.values())


def _judge(record: RunRecord, works: list[Work], redo: set[str]) -> None:
    error = record.outcome.error if record.outcome and record.status == "failed" else None
    blamed = {error.step, *error.causes} if error else set()
    ends = [work.result.seq for work in works if work.step in blamed and work.result]
    going_down = min(ends, default=float("inf"))
    begun = (work for work in works if isinstance(work.body, protocol.RunAgent | protocol.Sh))
    last_begun = max((work.request.seq for work in begun if not work.is_scaffold), default=0)
    for work in works:
        failure = work.error
        if redo and not redo.isdisjoint(lineage(work.step)):
            # Several flags, and an answer to the retry's question, all ask for this.
            work.unusable = "it failed, and you asked to redo it" if failure else "you asked to redo it"
            work.redo = True
        elif work.step in blamed:
            work.unusable = "it failed the run"
        elif work.result is None or (failure and failure.type in _NO_ANSWER):
            work.unusable = "it was not finished"
        elif failure and work.result.seq > going_down:
            work.unusable = "it failed as the run did"
        elif error and not ends and work.result.seq > last_begun and _exited_badly(work):
            work.unusable = "it failed just before the run did"


def _exited_badly(work: Work) -> bool:
    if not (isinstance(work.body, protocol.Sh) and work.result):
        return False
    output = work.result.read(Result).value
    return output is None or output[0] != 0
