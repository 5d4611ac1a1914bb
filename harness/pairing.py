"""The rule every provider enforces: each tool call is followed by its result, in the declared order."""

from collections import defaultdict, deque
from collections.abc import Sequence

from harness.messages import Assistant, Entry, Summary, ToolCall, ToolResult, User

_INTERRUPTED = (
    "This call was interrupted before it gave a result. It may have run fully, partly or not at all: "
    "check before you repeat it."
)


def interrupted(call: ToolCall) -> ToolResult:
    return ToolResult(call.id, call.name, _INTERRUPTED, is_error=True)


def last_round(entries: Sequence[Entry]) -> tuple[Assistant | None, list[ToolResult]]:
    """The reply that the history ends in, with its results so far. None if a user spoke last."""
    results: list[ToolResult] = []
    for entry in reversed(entries):
        if isinstance(entry, Assistant):
            return entry, results[::-1]
        if isinstance(entry, User):
            break
        if isinstance(entry, ToolResult):
            results.append(entry)
    return None, []


def unanswered(entries: Sequence[Entry]) -> list[ToolCall]:
    reply, results = last_round(entries)
    return reply.calls[len(results) :] if reply else []


def repair(entries: Sequence[Entry], *, resuming: bool = False) -> list[Entry]:
    """Put each result after its call, drop those that have none, and mark the missing ones interrupted.

    Repairing twice changes nothing. With `resuming`, calls at the very end stay open for `Agent.stream()`.
    """
    repaired: list[Entry] = []
    positions: list[int] = []  # Where each entry went, for the summaries that count entries.
    waiting: dict[str, deque[int]] = {}
    missing: set[int] = set()
    for entry in entries:
        positions.append(len(repaired))
        if isinstance(entry, ToolResult):
            if slots := waiting.get(entry.call_id):
                missing.remove(slots[0])
                repaired[slots.popleft()] = entry
        elif isinstance(entry, Summary):
            repaired.append(Summary(entry.text, positions[max(0, min(entry.covers, len(positions) - 1))]))
        else:
            repaired.append(entry)
        if isinstance(entry, Assistant):
            opened: defaultdict[str, deque[int]] = defaultdict(deque)  # Some servers reuse ids.
            for call in entry.calls:
                opened[call.id].append(len(repaired))
                missing.add(len(repaired))
                repaired.append(interrupted(call))
            waiting.update(opened)
    while resuming and len(repaired) - 1 in missing:
        repaired.pop()
    return repaired
