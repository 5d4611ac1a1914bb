"""Agents that follow a test's script, in place of every model."""

import asyncio
import inspect
import itertools
import json
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from decimal import Decimal
from fnmatch import fnmatchcase
from typing import Any, NoReturn

from pydantic_core import to_jsonable_python

from harness.config import Settings
from harness.errors import ConfigError, ProviderError
from harness.messages import Assistant, ToolCall, ToolResult, Usage, User
from harness.prices import Price
from harness.providers.base import Endpoint, Model, Request
from harness.providers.catalog import Models
from harness.testing import Reply, any_answer, call, scripted_model
from onyx_vm.errors import OrchestrationError
from onyx_vm.model.protocol import Body, RunAgent
from onyx_vm.service import Clock, Started, Step, StepError

WINDOW = 100_000_000
"""So wide that no script is ever asked for a summary."""


@dataclass
class Agent:
    """One agent of a tested run: what a script function gets, and what a test looks at afterwards."""

    name: str
    step: str
    prompt: str
    model: str | None
    """As the program asked for it: a role, a name, or None for the default."""
    cwd: str | None
    system: str = ""
    tools: list[str] = field(default_factory=list)
    results: list[str] = field(default_factory=list)
    """What its tool calls have returned so far."""
    notes: list[str] = field(default_factory=list)
    """What `notify` has sent it."""

    def matches(self, pattern: str) -> bool:
        return self.name == pattern or fnmatchcase(self.name, pattern) or fnmatchcase(self.step, pattern)


@dataclass(frozen=True)
class Takes:
    seconds: float


def takes(seconds: float) -> Takes:
    """The agent's next reply needs this much virtual time."""
    return Takes(seconds)


def write(path: str, content: str) -> ToolCall:
    return call("write_file", path=path, content=content)


def edit(path: str, old: str, new: str) -> ToolCall:
    return call("edit_file", path=path, old=old, new=new)


def shell(command: str) -> ToolCall:
    return call("shell", command=command)


class InTurn:
    def __init__(self, scripts: tuple[Any, ...]) -> None:
        self.scripts = scripts


def in_turn(first: Any, *others: Any) -> InTurn:
    """A script for each agent of that name, in the order they start. The last serves all later ones."""
    return InTurn((first, *others))


class ScriptedModels(Models):
    """Every name gives a scripted model, so that no real one can be reached."""

    started: Started | None = None
    """None until the run has begun. Until then models are asked for only to check their names."""

    def __init__(
        self, scripts: Any, cost: float | Mapping[str, float], fail: Callable[[Exception], None], clock: Clock
    ) -> None:
        super().__init__(Settings())
        self.agents: dict[str, Agent] = {}
        """By their steps."""
        self._scripts: Mapping[str, Any] = scripts if isinstance(scripts, Mapping) else {"*": scripts}
        self._costs = cost if isinstance(cost, Mapping) else {"*": cost}
        self._fail, self._clock = fail, clock
        self._turns: dict[str, Iterator[Any]] = {}
        self._moves: dict[str, list[Any]] = {}

    def get(self, name: str | None = None) -> Model:
        steps = self.started.steps.values() if self.started else ()
        step = next((each for each in steps if each.task is asyncio.current_task()), None)
        label = f"scripted/{name or 'default'}"
        if step is None:
            return scripted_model([], name=label)
        agent = self._agent(step, name)
        fee = next((dollars for pattern, dollars in self._costs.items() if agent.matches(pattern)), 0)
        return scripted_model(
            lambda request: self._reply(step, agent, request),
            name=label,
            context=WINDOW,
            price=Price(fee=Decimal(str(fee))),
        )

    def unset_roles(self, name: str | None) -> list[str]:
        return []

    def endpoint(self, name: str) -> Endpoint:
        raise ConfigError(f"A test cannot reach {name}: under onyx_vm.testing every model is scripted.")

    def _key(self, step: str) -> str:
        assert self.started
        return f"{self.started.generation} {step}"

    def _agent(self, step: Step[Body], model: str | None) -> Agent:
        body, key = step.body, self._key(step.name)
        if key not in self.agents:
            self.agents[key] = (
                Agent(body.name or "agent", step.name, body.prompt, body.model or model, body.cwd)
                if isinstance(body, RunAgent)
                else Agent(getattr(body, "name", "agent"), step.name, "", model, None)
            )
        return self.agents[key]

    async def _reply(self, step: Step[Body], agent: Agent, request: Request) -> Reply:
        turn = _observe(agent, request)
        try:
            moves = await self._moves_of(agent)
            places = [place for place, move in enumerate(moves) if not isinstance(move, Takes)]
            if turn >= len(places):
                _check_not_refused(agent, request)
                turn = len(places) - 1
            for delay in moves[places[turn - 1] + 1 if turn else 0 : places[turn]]:
                await self._wait(step, delay.seconds)
            return _as_reply(await _called(moves[places[turn]], agent), request)
        except OrchestrationError as error:
            request.used = Usage(1)  # It costs its fee, and leaves no unconfirmed dollars to suspend the run.
            raise StepError(type(error), str(error)) from None
        except ProviderError:
            raise
        except Exception as error:
            self._end_test(error)

    def _end_test(self, error: Exception) -> NoReturn:
        # Not as an error in the program, which might catch it and let the test pass.
        self._fail(error)
        raise asyncio.CancelledError

    async def _moves_of(self, agent: Agent) -> list[Any]:
        key = self._key(agent.step)
        if key not in self._moves:
            script = await _called(self._script_of(agent), agent)
            is_sequence = isinstance(script, list) and any(map(_is_action, script))
            moves = list(script) if is_sequence else [script]
            self._moves[key] = [*moves, ...] if isinstance(moves[-1], ToolCall | Takes) else moves
        return self._moves[key]

    def _script_of(self, agent: Agent) -> Any:
        patterns = (agent.name, agent.step, *self._scripts)
        pattern = next((each for each in patterns if each in self._scripts and agent.matches(each)), None)
        if pattern is None:
            raise AssertionError(
                f"The agent {agent.name!r} ({agent.step}) has no script. Add it to agents=, which has: "
                f"{', '.join(self._scripts) or 'none'}. Its prompt begins: {agent.prompt[:300]}"
            )
        script = self._scripts[pattern]
        if not isinstance(script, InTurn):
            return script
        turns = itertools.chain(script.scripts, itertools.repeat(script.scripts[-1]))
        return next(self._turns.setdefault(pattern, turns))

    async def _wait(self, step: Step[Body], seconds: float) -> None:
        assert self.started
        with self.started.sleeping(step):
            await self._clock.sleep(seconds)


def _is_action(move: Any) -> bool:
    return isinstance(move, ToolCall | Takes | Exception) or callable(move)


async def _called(script: Any, agent: Agent) -> Any:
    value = script(agent) if callable(script) else script
    return await value if inspect.isawaitable(value) else value


def _observe(agent: Agent, request: Request) -> int:
    """Bring `agent` up to date, and return how many replies it has given. A follow-up starts from none."""
    tasks = [at for at, each in enumerate(request.messages) if isinstance(each, User) and each.kind == "task"]
    own = request.messages[tasks[-1] :]
    agent.prompt = agent.prompt or own[0].text
    agent.system, agent.tools = request.system, [tool.name for tool in request.tools]
    agent.results = [each.text for each in own if isinstance(each, ToolResult)]
    agent.notes = [each.text for each in own if isinstance(each, User) and each.kind == "steering"]
    return sum(isinstance(each, Assistant) for each in own)


def _check_not_refused(agent: Agent, request: Request) -> None:
    last = request.messages[-1]
    if not (isinstance(last, User) and last.kind == "steering"):
        raise AssertionError(f"The script of {agent.step} has ended, but the agent was told: {last.text}")


def _as_reply(move: Any, request: Request) -> Reply:
    if isinstance(move, Exception):
        raise move
    if move is ...:
        return any_answer(request)
    if isinstance(move, ToolCall):
        return call(move.name, **json.loads(move.arguments))  # With an id of its own each time.
    value = to_jsonable_python(move)
    if any(tool.name == "finish" for tool in request.tools):
        return call("finish", result=value)
    if request.schema is None and isinstance(value, str):
        return value
    is_wrapped = request.schema and request.schema.get("properties", {}).keys() == {"result"}
    is_whole = isinstance(value, dict) and value.keys() == {"result"}
    return json.dumps({"result": value} if is_wrapped and not is_whole else value)
