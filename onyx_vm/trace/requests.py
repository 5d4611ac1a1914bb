"""A model request, rebuilt from the journal by the code that built it the first time."""

from typing import Any, NoReturn

import msgspec

from harness.agent import request_for
from harness.config import Settings
from harness.errors import HarnessError
from harness.loop.compaction import summary_request_for
from harness.messages import Assistant, Entry
from harness.output import Output
from harness.pairing import repair
from harness.providers.base import Conversation, Request
from harness.providers.catalog import Models
from harness.providers.remote import request_body
from harness.tools.base import Tool
from onyx_vm.model.protocol import EXTERNAL_AGENTS, RunAgent
from onyx_vm.model.records import ENTRY_KINDS, AgentStart, ModelRequest, Row, Setup, entries_of
from onyx_vm.store.journal import read_rows
from onyx_vm.trace.reader import Trace
from onyx_vm.trace.tree import Node


def sent_request(trace: Trace, node: Node, number: int, settings: Settings) -> Any:
    """The JSON body of the step's request `number`: from 1, or from -1 for the last. Needs no key."""
    rows = trace.rows(steps=[node.step], since=node.seq)
    requests = [row for row in rows if row.kind == ModelRequest.kind]
    if not 0 < abs(number) <= len(requests):
        made = f"requests 1 to {len(requests)}" if requests else "no model request in this run"
        raise HarnessError(f"{node.step} made {made}.")
    row = requests[number - 1 if number > 0 else number]
    sent = row.read(ModelRequest)
    if node.kind != RunAgent.kind or sent.purpose not in ("turn", "compaction"):
        raise HarnessError(
            f"A tool or a probe made that request, of {sent.model}, and only its cost is kept."
        )
    if (writer := rows[0].read(RunAgent).type) in EXTERNAL_AGENTS:
        raise HarnessError(f"{writer} wrote that request, and the journal has only its messages and cost.")
    request = _rebuild(trace, [each for each in rows if each.seq < row.seq], sent)
    # The cache marks that it had are stored with its reply.
    probes = {each.seq for each in requests if each.read(ModelRequest).purpose == "probe"}
    later = (each for each in rows if each.seq > row.seq and each.seq not in probes)
    following = (each for each in later if each.kind in (ModelRequest.kind, "message"))
    if (
        (after := next(following, None))
        and after.kind == "message"
        and isinstance(reply := after.entry(), Assistant)
    ):
        request.cache = reply.cache
    provider, _, model = sent.model.partition("/")
    if vendor := Models(settings).vendors.get(provider):
        return msgspec.json.decode(request_body(vendor, model, request))
    # A model that ran in the host's own process was sent no bytes.
    tools = [{"name": t.name, "description": t.description, "schema": t.schema} for t in request.tools]
    fields = {name: getattr(request, name) for name in ("system", "messages", "schema", "max_output")}
    return {"model": sent.model, **fields, "tools": tools}


def _rebuild(trace: Trace, before: list[Row], sent: ModelRequest) -> Request:
    first, agent = before[0], before[0].read(RunAgent)
    start = next(row for row in reversed(before) if row.kind == AgentStart.kind).read(AgentStart)
    setup = read_rows(trace.store, trace.record.number, start.setup, limit=1)[0].read(Setup)
    entries = _inherited(trace, first, agent.thread) + repair(entries_of(before), resuming=True)
    request = request_for(
        entries,
        window=setup.window,
        system=setup.system,
        tools=[Tool(tool.name, tool.description, tool.schema, _never_called) for tool in setup.tools],
        output=None if agent.output is None else Output(agent.output, _never_called),
    )
    if sent.purpose == "compaction":
        # If a turn was tried on these same entries, the server refused it as too long.
        tried = [row.read(ModelRequest) for row in before if row.kind == ModelRequest.kind]
        needed = agent.compact or any(
            each.purpose == "turn" and each.entries == sent.entries for each in tried
        )
        request = summary_request_for(request, entries, sent.model, setup.window, sent.max_output, needed)
    else:
        request.effort, request.temperature = agent.effort, agent.temperature
        request.conversation = Conversation(f"{trace.record.id}/{agent.thread or first.step}")
    request.max_output = sent.max_output
    return request


def _inherited(trace: Trace, first: Row, thread: str | None) -> list[Entry]:
    """What the agents that this one follows up had said."""
    if not thread:
        return []
    agents = [row for row in trace.rows(kinds=[RunAgent.kind]) if row.seq < first.seq]
    earlier = {thread, *(row.step for row in agents if msgspec.json.decode(row.data).get("thread") == thread)}
    return repair(entries_of([r for r in trace.rows(kinds=ENTRY_KINDS) if r.step in earlier]), resuming=True)


def _never_called(_: object) -> NoReturn:
    raise AssertionError("a rebuilt request runs nothing")
