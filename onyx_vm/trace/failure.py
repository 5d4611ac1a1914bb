"""Why a run stopped, and what to type next."""

import shlex
from collections.abc import Iterator
from dataclasses import dataclass

from harness.messages import Assistant, ToolResult, User
from onyx_vm.model.answers import answer_command
from onyx_vm.model.protocol import Failure
from onyx_vm.model.records import ENTRY_KINDS, Outcome, StopReason, entries_of
from onyx_vm.trace.causes import causes
from onyx_vm.trace.questions import open_questions
from onyx_vm.trace.reader import Trace
from onyx_vm.trace.tree import Node
from onyx_vm.trace.words import brief, call_text
from onyx_vm.trace.writes import writes

LINES_AROUND = 3
LAST_CALLS = 8
LAST_WRITES = 5
LISTED_CAUSES = 20


@dataclass
class Explanation:
    error: Failure
    step: str
    """The likeliest cause. Empty if nothing points to a step."""
    causes: list[tuple[str, str]]
    """Each step that may be the cause, with the evidence. Empty if there is only the error's own step."""
    more_causes: int
    source: list[tuple[int, str]]
    traceback: str
    """Empty if it would say no more than the error and its source lines."""
    calls: list[str]
    writes: list[str]
    commands: list[tuple[str, str]]


def explain(trace: Trace) -> Explanation | None:
    tree, outcome = trace.tree, trace.tree.outcome
    if outcome is None or (error := outcome.error) is None or outcome.status == "cancelled":
        return None
    found = causes(trace, tree.seq)
    node = found[0].node if found else None
    is_own = len(found) == 1 and found[0].node.step == error.step
    text = next((module.text for module in tree.modules if module.file == error.file), "")
    numbered = list(enumerate(text.removesuffix("\n").split("\n"), 1)) if text and error.line else []
    says_more = error.traceback.count('  File "') > 1 or "\nAlso:\n" in error.traceback
    return Explanation(
        error,
        node.step if node else "",
        [] if is_own else [(each.node.step, each.evidence) for each in found[:LISTED_CAUSES]],
        max(0, len(found) - LISTED_CAUSES),
        [pair for pair in numbered if abs(pair[0] - (error.line or 0)) <= LINES_AROUND],
        error.traceback if says_more else "",
        list(_calls(trace, node))[-LAST_CALLS:] if node and node.kind == "agent" and len(found) == 1 else [],
        [
            f"{write.name} v{write.version} by {write.step}: {'; '.join(map(str, write.changes[:3]))}"
            for write in writes(trace, LAST_WRITES)
        ],
        list(_commands(trace, outcome, error, node)),
    )


def _calls(trace: Trace, agent: Node) -> Iterator[str]:
    for entry in entries_of(trace.rows(kinds=ENTRY_KINDS, steps=[agent.step], since=agent.seq)):
        if isinstance(entry, Assistant):
            if entry.text:
                yield f"said: {brief(entry.text)}"
            yield from (f"→ {call_text(call)}" for call in entry.calls)
        elif isinstance(entry, ToolResult):
            yield f"{'✗' if entry.is_error else '←'} {_ends(entry.text)}"
        elif isinstance(entry, User):
            yield f"{entry.kind}: {brief(entry.text)}"


def _ends(text: str) -> str:
    """The start and the end of a long text, since a command prints its error last."""
    return brief(text) if len(text) <= 150 else f"{brief(text, 50)} {brief(text[-100:])}"


def _commands(trace: Trace, outcome: Outcome, error: Failure, node: Node | None) -> Iterator[tuple[str, str]]:
    run = shlex.quote(outcome.run or "")
    if node:
        yield "See the step", f"onyx trace {run} {shlex.quote(node.step)}"
    if outcome.reason is StopReason.QUESTION:
        for question in open_questions(trace.store, trace.record)[:1]:
            yield "Answer", answer_command(trace.record.id, question.schema, question.id)
    is_session = trace.record.is_session
    if outcome.status != "failed":
        yield (
            "Carry on",
            f"onyx {trace.record.program} --continue {run}" if is_session else f"onyx resume {run}",
        )
    if outcome.status != "failed" or is_session:
        return
    flags = list(outcome.refusals)
    if error.type == "BudgetExceeded":
        flags.append(trace.record.launch.budget.larger_flag())
    yield "Retry, keeping finished work", " ".join(["onyx retry", run, *flags])
