"""Giving each guest its recorded events again, and checking that it asks for the same."""

import asyncio
from collections import deque
from dataclasses import dataclass, field

import msgspec
from msgspec import Raw

from onyx_vm.host.context import Context
from onyx_vm.host.effects import repls
from onyx_vm.host.recovery.history import BATCH_BYTES, History
from onyx_vm.model import marks, protocol
from onyx_vm.model.identity import identity, same_write
from onyx_vm.model.protocol import Body, Event, Failure, Load, Request, StateAt
from onyx_vm.model.records import Row

SHOWN = 1000


@dataclass
class Replayed:
    unrecorded: dict[str, list[Request]] = field(default_factory=dict)
    """By guest: the requests that it had made, or was about to, and that were never recorded."""
    after: dict[str, int] = field(default_factory=dict)
    """The marks of the requests and notes that still matter, by step."""


async def replay(context: Context, history: History) -> Replayed:
    """It reads `history` to its end, unless the run stops. A REPL that is lost on the way joins `closed`."""
    guests, replayed = context.guests, Replayed()
    made: dict[str, deque[Request]] = {}

    def check() -> None:
        for prefix, requests in made.items():
            _check(context, history, prefix, requests, replayed.after)

    batch = _read_on(context, history)
    while batch is not None:
        await _send(context, batch, made)
        batch = None  # It may be large.
        if reads_ahead := not history.is_heavy:
            # The events go, and the guests work on them while the last batch is checked and the next is read.
            await asyncio.sleep(0)
            check()
            batch = _read_on(context, history)
        await _until_idle(context)
        if batch is None:
            check()
        if context.run.is_stopping:
            return replayed
        if not reads_ahead:
            batch = _read_on(context, history)
    for prefix, requests in made.items():
        if (missing := history.tapes[prefix].requests) and prefix in guests.connections:
            _diverged(context, prefix, missing[0], None)
        if prefix in guests.connections:
            guests.connections[prefix].listener = guests.listener(prefix)
            replayed.unrecorded[prefix] = list(requests)
        elif prefix:
            history.closed.add(prefix)
    return replayed


def _read_on(context: Context, history: History) -> dict[str, list[Event]] | None:
    """The next events of each guest that has any, or None at the end of the journal."""
    if not any(tape.events for tape in history.tapes.values()) and not history.read_on():
        return None
    return {
        prefix: _take_events(context, tape.events) for prefix, tape in history.tapes.items() if tape.events
    }


def _take_events(context: Context, rows: list[Row]) -> list[Event]:
    """All of them, unless they bring much state, which the size of their rows does not tell."""
    events, size = [], 0
    for event in map(context.guests.event, rows):
        events.append(event)
        if event.kind == StateAt.kind and (size := size + len(event.attachment)) > BATCH_BYTES:
            break
    del rows[: len(events)]
    return events


async def _send(context: Context, batch: dict[str, list[Event]], made: dict[str, deque[Request]]) -> None:
    guests = context.guests
    for prefix, events in batch.items():
        if prefix not in made:
            guests.repls |= {prefix} - {""}
            connection = await guests.start(prefix, msgspec.json.decode(events[0].data, type=Load))
            connection.listener.on_requests = made.setdefault(prefix, deque()).extend
        if prefix in guests.connections:
            guests.connections[prefix].post(*events)


def _check(
    context: Context, history: History, prefix: str, made: deque[Request], after: dict[str, int]
) -> None:
    recorded = history.tapes[prefix].requests
    if prefix not in context.guests.connections:
        recorded.clear()
    while made and recorded:
        row, request = recorded.popleft(), made.popleft()
        is_identical = row.step == request.step and row.kind == request.kind and Raw(row.data) == request.data
        if not is_identical:
            if not _is_same(context, row, request):
                return _diverged(context, prefix, row, request)
            if row.kind == protocol.Loaded.kind:
                # Today's guest may say more about the program than was stored.
                row.data = bytes(request.data)
        if request.after and (row.step in history.open or row.seq in history.others):
            after[row.step] = marks.read(request.after)
    return None


def _is_same(context: Context, row: Row, request: Request) -> bool:
    if row.step != request.step or row.kind != request.kind:
        return False
    # A note only informs, and may hold what differs harmlessly, such as an address in a repr.
    if row.kind in protocol.NOTES:
        return True
    recorded, new = _decoded(row), _decoded(request)
    if recorded is None or new is None:
        return recorded is new
    if isinstance(recorded, protocol.UpdateState) and isinstance(new, protocol.UpdateState):
        return same_write(recorded, new, context.run.namespaces[recorded.namespace].value)
    return identity(recorded, same_source=True) == identity(new, same_source=True)


def _decoded(request: Row | Request) -> Body | None:
    """None if it has a wrong argument, and so was never carried out."""
    try:
        return msgspec.json.decode(request.data, type=protocol.REQUESTS[request.kind])
    except (ValueError, RecursionError):
        return None


async def _until_idle(context: Context) -> None:
    idle = asyncio.get_running_loop().create_future()
    context.guests.when_idle(lambda: idle.set_result(None))
    await asyncio.wait([idle, context.run.stopped], return_when=asyncio.FIRST_COMPLETED)


def _diverged(context: Context, prefix: str, row: Row, request: Request | None) -> None:
    if prefix:
        # A cell that the CPU limit stopped, for one, leaves other variables behind each time.
        why = "Its cells did something else when the run was resumed."
        return repls.lost(context, prefix, Failure.at("ReplayMismatch", why, row.source))

    def shown(each: Row | Request) -> str:
        return (
            f"{each.step} at {each.source}: {each.kind} {bytes(each.data)[:SHOWN].decode(errors='replace')}"
        )

    message = (
        "The program does not do what its journal says it did, so nothing was run.\n"
        f"  recorded: {shown(row)}\n"
        f"  now:      {shown(request) if request else 'nothing'}\n"
        f"`onyx retry {context.run.id}` starts it again, and keeps the finished work that is still valid."
    )
    return context.run.stop("failed", Failure.at("ReplayMismatch", message, (request or row).source))
