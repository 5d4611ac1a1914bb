"""A real run as a regression test: the program runs again, and each request gets its recorded result."""

import difflib
import itertools
import json
import math
from collections import defaultdict
from pathlib import Path
from typing import Any

import msgspec

from harness.errors import HarnessError
from harness.testing import call
from onyx_vm import errors
from onyx_vm.model import protocol
from onyx_vm.model.identity import authored, declared
from onyx_vm.model.protocol import (
    APPROVAL,
    Body,
    Callback,
    Checkpoint,
    Function,
    Load,
    Reply,
    Result,
    StateAt,
)
from onyx_vm.model.records import Row
from onyx_vm.model.secrets import without_tokens
from onyx_vm.model.upgrades import ROW_STEPS
from onyx_vm.service import Onyx, Permissions, Step
from onyx_vm.source.loader import SHIPPED, program_name
from onyx_vm.testing.folders import Folders
from onyx_vm.testing.running import NEVER, Inputs, Message, Ran
from onyx_vm.testing.scripts import takes

VERSION = 2
_SWITCHES = Permissions(net=True, ssh=True, github=True)
"""For a program's `needs`. Nothing in a replay can use them."""
_OUTSIDE = {
    body.kind
    for body in (
        *(protocol.RunAgent, protocol.Sh, protocol.Worktree, protocol.File, protocol.UseTool),
        *(protocol.Ask, protocol.Fetch, protocol.Require, protocol.GetSpending),
    )
}


class Exchange(msgspec.Struct, omit_defaults=True):
    request: dict[str, Any]
    result: Result | None = None
    """None if it was cancelled."""
    calls: list[tuple[str, dict[str, Any]]] = []
    """An agent's calls of `state`, of the program's own tools and of its `approve=` function."""
    verdicts: list[bool | str] = []
    """What that function returned."""


class Recording(msgspec.Struct):
    version: int
    program: str
    input: dict[str, Any]
    words: dict[str, str]
    seed: int
    start: float
    state: dict[str, Any]
    messages: list[tuple[float, str]]
    times: dict[str, float]
    steps: dict[str, Exchange]
    ending: dict[str, Any]
    secrets: tuple[str, ...] = ()
    hosts: tuple[str, ...] = ()
    """The run's grants, for a program's `needs`."""


class _SavedNames:
    """Gives a step of the replay the name that it has in the saved run.

    A call into the program is named by its place in the conversation, and a replay's conversations are
    shorter. So the calls that start steps are matched by their order.
    """

    def __init__(self, recording: Recording) -> None:
        self._agents = {name for name, each in recording.steps.items() if each.calls}
        self._left = list(dict.fromkeys([*recording.steps, *recording.times]))
        self._calls: dict[str, str] = {}

    def of(self, name: str) -> str:
        parent, slash, last = name.rpartition("/")
        saved = self.of(parent) + slash if slash else ""
        if saved.removesuffix("/") not in self._agents or "#" not in last:
            return saved + last
        if name not in self._calls:
            start, taken = saved + last.partition("#")[0] + "#", set(self._calls.values())
            calls = (
                saved + each[len(saved) :].partition("/")[0] for each in self._left if each.startswith(start)
            )
            self._calls[name] = next((each for each in calls if each not in taken), saved + last)
        return self._calls[name]


def save_run(run: str, path: Path | str) -> None:
    """Write an ended run (an id, a prefix or "last") to a JSON file for `replay`."""
    with Onyx() as onyx:
        record = onyx.find(run)
        if record.status not in ("completed", "failed") or record.outcome is None:
            raise HarnessError(f"Run {record.id} is {record.status}. Save one that completed or failed.")
        rows = onyx.rows(record)
        state: dict[str, Any] = {}
        for answer in (row.read(StateAt) for row in rows if row.kind == StateAt.kind):
            scope, name = answer.namespace
            if scope == "project" and name not in state:
                state[name] = onyx.namespace(name, project=record.state_scope).value(answer.version)
    load, file, root = rows[0].read(Load), Path(record.launch.path), record.launch.workspace
    inside = file.relative_to(root) if file.is_relative_to(root) else file
    program = program_name(file) if file.parent == SHIPPED.resolve() else str(inside)
    start = next(row for row in rows if row.kind == protocol.Start.kind)
    answers = [row for row in rows if row.kind in (Result.kind, StateAt.kind)]
    recording = Recording(
        VERSION,
        f"{program}:{load.name}" if load.name else program,
        load.input,
        load.words,
        load.seed,
        start.read(protocol.Start).at or start.time,
        {name: value for name, value in state.items() if value is not None},
        [
            (row.time - start.time, row.read(protocol.Message).text)
            for row in rows
            if row.kind == protocol.Message.kind and row.step == start.step
        ],
        {row.step: row.read(Result).at or row.time for row in answers},
        _exchanges(rows),
        _ending(record.outcome, rows),
        record.launch.permissions.secrets,
        record.launch.permissions.hosts,
    )
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_bytes(msgspec.json.format(protocol.encode(recording), indent=1) + b"\n")


def _exchanges(rows: list[Row]) -> dict[str, Exchange]:
    by_step: defaultdict[str, list[Row]] = defaultdict(list)
    for row in rows:
        by_step[row.step].append(row)
    exchanges = {}
    for first, *later in (each for each in by_step.values() if each[0].kind in _OUTSIDE):
        exchange = exchanges[first.step] = Exchange(msgspec.json.decode(first.data))
        for result in (row.read(Result) for row in later if row.kind == Result.kind):
            if not (result.error and result.error.type == errors.Cancelled.__name__):
                exchange.result = Result(result.value, result.error)
    for name, (first, *later) in by_step.items():
        if first.kind == Callback.kind and (caller := exchanges.get(name.rpartition("/")[0])):
            made = first.read(Callback)
            own = {function["name"] for function in caller.request.get("functions", ())}
            if made.name in own or made.name == APPROVAL:
                caller.calls.append((made.name, made.arguments))
            if made.name == APPROVAL:
                caller.verdicts += [row.read(Reply).value for row in later if row.kind == Reply.kind][:1]
    return exchanges


def _ending(outcome: Any, rows: list[Row]) -> dict[str, Any]:
    return {
        "status": outcome.status,
        "result": outcome.result,
        "error": outcome.error and outcome.error.type,
        "checkpoints": [msgspec.json.decode(row.data) for row in rows if row.kind == Checkpoint.kind],
    }


def replay(path: Path | str, program: str | Path | None = None) -> Ran:
    """Run today's source against a saved run. Fails the test where a request or the ending differs."""
    try:
        recording = msgspec.json.decode(Path(path).read_text("utf-8-sig"), type=Recording)
        if recording.version not in (1, VERSION):
            raise ValueError(f"its version is {recording.version}, and this Onyx reads {VERSION}")
    except ValueError as error:
        raise HarnessError(f"{path} is no saved run: {error}. Make it again with save_run.") from None
    if recording.version == 1:
        # A saved request has no kind, and each step passes over those that are not its own.
        for exchange, upgrade in itertools.product(recording.steps.values(), ROW_STEPS.values()):
            if upgraded := upgrade(exchange.request):
                exchange.request = upgraded[1]
    unused = dict(recording.steps)
    saved_names = _SavedNames(recording)

    def stand_in(step: Step[Body]) -> Result | None:
        name = saved_names.of(step.name)
        step.at = recording.times.get(name)
        if step.body.kind not in _OUTSIDE:
            return None
        exchange = unused.pop(name, None)
        saved = exchange and _comparable(exchange.request, type(step.body))
        asked = _comparable(msgspec.json.decode(protocol.encode(step.body)), type(step.body))
        _compare(f"{step.name} at {step.source}", saved, asked)
        if isinstance(step.body, protocol.RunAgent):
            step.body.cwd, step.body.writable, step.body.images = None, None, []
            step.body.type, step.body.tools, step.body.net, step.body.timeout = "read", [], None, None
            if step.body.approves:
                # The script asks the function itself, so that no call which it approves is made.
                step.body.functions = [*step.body.functions, Function(APPROVAL, "", {"type": "object"})]
            return None
        return exchange.result if exchange and exchange.result else NEVER

    ran = Ran(
        Folders(None, {}),
        lambda agent: _script(recording.steps[saved_names.of(agent.step)]),
        0,
        recording.start,
    )
    ran.seed, ran.stand_in = recording.seed, stand_in
    launch_options = {
        "input": recording.input,
        "words": recording.words,
        "budget": "none",
        "permissions": _SWITCHES.union(Permissions(hosts=recording.hosts, secrets=recording.secrets)),
    }
    messages = [Message(text, after) for after, text in recording.messages]
    ran.begin(program or recording.program, launch_options, recording.state, Inputs(notify=messages))
    for name, exchange in _exchanges(ran.rows).items():
        saved = recording.steps[saved_names.of(name)]
        _compare(f"What approve= returned for {name}", saved.verdicts, exchange.verdicts)
    _compare("The ending", recording.ending, _ending(ran.outcome, ran.rows))
    _compare("The steps that were left out", [], list(unused))
    return ran


def _comparable(request: dict[str, Any], kind: type[protocol.Body]) -> Any:
    """What the program's author wrote, limits included, wherever it runs."""
    request = msgspec.json.decode(without_tokens(protocol.encode(request)))
    try:
        return msgspec.to_builtins(authored(msgspec.convert(request, kind), declared) | {"on": None})
    except msgspec.ValidationError:
        return request  # It is of another kind.


def _script(exchange: Exchange) -> list[Any]:
    calls = [call(name, **arguments) for name, arguments in exchange.calls]
    if (result := exchange.result) is None:
        return [*calls, takes(math.inf)]
    ending = getattr(errors, result.error.type)(result.error.message) if result.error else result.value
    return [*calls, lambda _: ending]


def _compare(what: str, recorded: Any, now: Any) -> None:
    if recorded != now:
        old, new = (json.dumps(each, indent=1).replace("\\n", "\n").splitlines() for each in (recorded, now))
        diff = "\n".join(difflib.unified_diff(old, new, "recorded", "now", lineterm=""))
        raise AssertionError(f"{what} differs from the saved run. If that is meant, save a new one.\n{diff}")
