"""`run` and `spawn`, for agents and for child programs."""

import asyncio
import contextlib
import inspect
import os
import reprlib
from collections.abc import Callable, Coroutine, Sequence
from typing import Any, Generic, Self, TypedDict, TypeVar, Unpack, overload

import msgspec
from pydantic import ValidationError

from onyx_vm.api.approval import Approve, Approver
from onyx_vm.api.effects import Duration, PathLike, amount, network, optional_path, seconds
from onyx_vm.api.functions import Functions
from onyx_vm.api.programs import Call, Program
from onyx_vm.api.state import Grant, State
from onyx_vm.api.state_tool import StateTool
from onyx_vm.api.values import Shape, faults, shape_of
from onyx_vm.errors import AgentFailed, AgentTimeout, BudgetExceeded, Cancelled, InvalidProgram
from onyx_vm.model.protocol import APPROVAL, Notify, Pause, ProgramStart, RunAgent, encode
from onyx_vm.runtime.callbacks import Rejected, answering
from onyx_vm.runtime.failures import blame
from onyx_vm.runtime.loop import BRANCH, LOOP, SCOPE, Task
from onyx_vm.runtime.requests import at_step, effect, new_step, request
from onyx_vm.runtime.scopes import SCOPES, first_done

T = TypeVar("T")
T_co = TypeVar("T_co", covariant=True)
Prompt = str | Callable[[], str]

MAX_REFUSALS = 10
"""A program that is refused by the same budget this often in a row is stopped."""


class ProgramOptions(TypedDict, total=False):
    """The options of `run` and `spawn`, for an agent or a program."""

    model: str | Sequence[str] | None
    """`provider/model`, a role such as "fast" or "deep", or a list whose later models are fallbacks. For a
    program, this is the default of its agents."""
    budget: float | None
    """The most that it may spend, within its caller's budget. An agent's budget also covers what its
    function tools start."""
    timeout: Duration | None
    """How long it may work before it raises `AgentTimeout`. An agent's wait for its turn does not count."""
    on: str | None
    """The pool of workers that runs its commands."""
    batch: bool | None
    """Whether its model calls wait for the provider's batch API, at half price."""


class AgentOptions(ProgramOptions, total=False):
    """The further options for an agent."""

    type: str
    """The default is "general". A "read" agent cannot write, "claude-code" and "codex" run those tools, and
    any other type names an agent file."""
    max_steps: int | None
    """The most model replies that it may use, 100 by default."""
    state: Sequence[State[Any] | Grant[Any]]
    """The state that it may use."""
    tools: Sequence[str | Callable[..., Any]] | None
    """Names of tools, and functions of the program. The default, `["*"]`, is every available tool, and `[]`
    makes a plain model call."""
    cwd: PathLike | None
    """The folder in which it works. It cannot write to the rest of the workspace."""
    system: str | None
    """Its system prompt, which replaces Onyx's opening lines or follows an agent file's text."""
    attachments: Sequence[PathLike]
    """Images, text files and PDFs to send with the prompt. A PDF goes as text, plus an image of each page
    with a scan or picture, so charts drawn as lines are lost. A bad file raises `AgentFailed`."""
    images: Sequence[PathLike]
    """Another name for `attachments`."""
    effort: str | None
    """The reasoning effort: "low", "medium" or "high"."""
    temperature: float | None
    """The sampling temperature, from 0 to 2."""
    memory: bool | None
    """`True` gives it the `memory` tool. `False` withholds all memory and skills."""
    instructions: bool
    """`False` withholds the project's instructions, such as `AGENTS.md`."""
    net: bool | Sequence[str] | None
    """`False` takes the network from it, and a list leaves it only those hosts."""
    approve: Approve | None
    """A function that allows or refuses each tool call that can write or run."""
    writable: Sequence[PathLike] | None
    """The only paths that it may write."""
    hidden: Sequence[PathLike]
    """Paths that it can neither read nor write."""
    follow_up: bool
    """`True` continues the conversation of this program's last agent of that name, even if it failed."""


class Handle(Generic[T_co]):
    """An agent or a program at work in the background."""

    step: str

    def __init__(self, step: str, task: Task[T_co]) -> None:
        self.step = step
        self._task = task

    @property
    def done(self) -> bool:
        """Whether it has ended."""
        return self._task.done()

    @effect
    async def result(self) -> T_co:
        """Wait for its result, or raise its error. Giving up on the wait does not cancel it."""
        await first_done([self._task])
        if self._task.cancelled():
            BRANCH.get().absorb(self._task.branch)
            raise at_step(Cancelled(f"{self.step} was cancelled."), self.step)
        return self._task.result()

    @effect
    async def notify(self, text: str) -> None:
        """Send text to an agent, or to a program's `inbox()`.

        An agent reads it before its next request, even if it was about to finish. This raises an error if it
        has ended.
        """
        await request(new_step("notify"), Notify(self.step, text))

    @effect
    async def cancel(self) -> None:
        """End it, and wait until it has stopped. `result()` then raises `Cancelled`."""
        self._task.cancel()
        await first_done([self._task])
        BRANCH.get().absorb(self._task.branch)

    @effect
    async def pause(self) -> None:
        """Stop it from starting new steps. Steps that are under way finish."""
        await self._set_paused(True)

    @effect
    async def resume(self) -> None:
        """Let it go on after `pause()`."""
        await self._set_paused(False)

    async def _set_paused(self, paused: bool) -> None:
        if self.step in SCOPES:
            SCOPES[self.step].paused = paused
        if not self.done:
            await request(new_step("pause" if paused else "resume"), Pause(self.step, paused))

    def __hash__(self) -> int:
        return hash(self._task)

    def __repr__(self) -> str:
        return f"<handle of {self.step}, {'ended' if self.done else 'running'}>"

    def __deepcopy__(self, memo: object) -> Self:
        return self


@overload
async def run(call: Call[T], /, **options: Unpack[ProgramOptions]) -> T: ...
@overload
async def run(
    name: str | None = None, *, prompt: Prompt, output: None = None, **options: Unpack[AgentOptions]
) -> str: ...
@overload
async def run(
    name: str | None = None, *, prompt: Prompt, output: type[T], **options: Unpack[AgentOptions]
) -> T: ...
@overload
async def run(
    name: str | None = None, *, prompt: Prompt, output: Any, **options: Unpack[AgentOptions]
) -> Any: ...
@effect
async def run(name: Any = None, **options: Any) -> Any:
    """Run one agent, or a call of a program, and return its result.

    An agent's result is its text, or a value of the type `output`, which is anything that pydantic can
    validate. `name` labels the agent in the trace, and may repeat.
    """
    return await _prepare(name, options)[1]


@overload
async def spawn(call: Call[T], /, **options: Unpack[ProgramOptions]) -> Handle[T]: ...
@overload
async def spawn(
    name: str | None = None, *, prompt: Prompt, output: None = None, **options: Unpack[AgentOptions]
) -> Handle[str]: ...
@overload
async def spawn(
    name: str | None = None, *, prompt: Prompt, output: type[T], **options: Unpack[AgentOptions]
) -> Handle[T]: ...
@overload
async def spawn(
    name: str | None = None, *, prompt: Prompt, output: Any, **options: Unpack[AgentOptions]
) -> Handle[Any]: ...
@effect
async def spawn(name: Any = None, **options: Any) -> Handle[Any]:
    """Start the same work as `run` in the background. The program waits for it before it ends."""
    step, work = _prepare(name, options)
    task = LOOP.create_task(_blamed(work, BRANCH.get().source))
    SCOPE.get().spawned[task] = None
    # Let it reach the host first, so that there is something to notify.
    await asyncio.sleep(0)
    return Handle(step, task)


@effect
async def compact(name: str, **options: Unpack[AgentOptions]) -> str:
    """Summarise the conversation of the last agent of that name now, for its follow-ups.

    Returns the summary, or "" if there was nothing to summarise or the model wrote none.
    """
    if name not in SCOPE.get().program.threads:
        return ""
    summary: str = await _prepare(name, {**options, "prompt": "Compact.", "follow_up": True}, compact=True)[1]
    return summary


async def _blamed(work: Coroutine[Any, Any, T], source: str) -> T:
    try:
        return await work
    except Exception as error:
        blame(error, source)
        raise


def _prepare(target: Any, options: dict[str, Any], **internal: Any) -> tuple[str, Coroutine[Any, Any, Any]]:
    if isinstance(target, Program):
        raise _not_called(target, options.get("input"))
    is_call = isinstance(target, Call)
    known = ProgramOptions.__annotations__ if is_call else (*AgentOptions.__annotations__, "prompt", "output")
    if unknown := [name for name in options if name not in known]:
        kind = "A program" if is_call else "An agent"
        raise InvalidProgram(f"{kind} has no option {unknown[0]!r}. It takes: {', '.join(known)}.")
    for limit in ("budget", "max_steps"):
        amount(limit, options.get(limit))
    if isinstance(models := options.get("model"), list | tuple):
        if not models or not all(isinstance(each, str) for each in models):
            raise InvalidProgram(f"model takes a name, or a list of names to try in turn, not {models!r}.")
        options = {**options, "model": ",".join(models)}
    if is_call:
        step = new_step(target.program.name)
        return step, _program(step, target, **options)
    if not isinstance(target, str | None):
        raise InvalidProgram(f"Expected an agent's name or a call such as `review(pr=1)`, not {target!r}.")
    if "prompt" not in options:
        raise InvalidProgram('An agent needs a prompt: `run("name", prompt="...")`.')
    agent = _Agent(target, **options, **internal)
    return agent.step, agent.run()


def _not_called(program: Program[..., Any], input: object) -> InvalidProgram:
    if isinstance(input, dict):
        inputs = [f"{name}={reprlib.repr(value)}" for name, value in input.items()]
    else:
        inputs = [f"{name}=…" for name in program.signature.parameters]
    call = f"{program.name}({', '.join(inputs)})"
    return InvalidProgram(f"Call the program with its input, as in `run({call})` or `spawn({call})`.")


async def _program(step: str, call: Call[T], timeout: Duration | None = None, **options: Any) -> T:
    try:
        # Checked here: the host does not answer a program's start, so it could only fail the whole run.
        msgspec.json.decode(encode(ProgramStart("", **options)), type=ProgramStart)
    except (TypeError, ValueError) as error:
        raise InvalidProgram(f"Wrong option: {str(error).replace('`$.', '`')}.") from None
    limit = asyncio.timeout(seconds(timeout))
    try:
        async with limit:
            return await call.perform(step, **options)
    except TimeoutError:
        if not limit.expired():
            raise
        raise at_step(AgentTimeout(f"{step} was stopped after {seconds(timeout):g} s."), step) from None


def _listed(option: str, value: Any) -> list[Any]:
    if not isinstance(value, list | tuple):
        shown = repr(value) if isinstance(value, str) else "…"
        raise InvalidProgram(f"{option} takes a list, also of one: write {option}=[{shown}].")
    return list(value)


class _Agent:
    """Builds one agent's request, and answers the host's calls while it runs."""

    def __init__(
        self,
        name: str | None,
        *,
        prompt: Prompt,
        output: Any = None,
        state: Any = (),
        tools: Any = None,
        timeout: Duration | None = None,
        cwd: PathLike | None = None,
        attachments: Any = (),
        images: Any = (),
        writable: Any = None,
        hidden: Any = (),
        follow_up: bool = False,
        net: Any = None,
        approve: Approve | None = None,
        **plain: Any,
    ) -> None:
        self.prompt = prompt
        self.output: Shape | None = None if output is None else shape_of(output)
        self.state = StateTool(_listed("state", state))
        listed = _listed("tools", () if tools is None else tools)
        self.functions = Functions([each for each in listed if not isinstance(each, str)])
        tool_names = [each for each in listed if isinstance(each, str) and each != "state"]
        self.step = new_step(str(name or "agent"))
        self.approver = None if approve is None else Approver(approve, self.step)
        self.body = RunAgent(
            "",
            name,
            output=self.output.schema if self.output else None,
            timeout=seconds(timeout),
            tools=None if tools is None else tool_names,
            functions=self.functions.described() + ([self.state.function()] if self.state.grants else []),
            gated=any(grant.conditions for grant in self.state.grants.values()),
            cwd=optional_path(cwd),
            images=list(map(os.fspath, _listed("attachments", attachments) + _listed("images", images))),
            writable=None if writable is None else list(map(os.fspath, _listed("writable", writable))),
            hidden=list(map(os.fspath, _listed("hidden", hidden))),
            net=network(net),
            approves=approve is not None,
            **plain,
        )
        threads = SCOPE.get().program.threads
        if follow_up and not name:
            raise InvalidProgram("follow_up=True continues the last agent of a name, so give it one.")
        if name and follow_up and name in threads:
            self.body.thread = threads[name]
        elif name:
            threads[name] = self.step

    async def run(self) -> Any:
        body = self.body
        prompt = self.prompt() if callable(self.prompt) else self.prompt
        body.prompt = await prompt if inspect.isawaitable(prompt) else prompt
        if not isinstance(body.prompt, str) or not body.prompt.strip():
            raise InvalidProgram(f"A prompt must be text, and not empty. This one is {body.prompt!r}.")
        changes = (
            (body.type != "read" and body.tools != [])
            or bool(self.functions.by_name)
            or any(grant.writable for grant in self.state.grants.values())
        )
        is_called_back = body.functions or self.output or self.approver
        try:
            async with answering(self.step, self._answer) if is_called_back else contextlib.nullcontext():
                value = (await request(self.step, body, changes=changes)).value
        except BudgetExceeded as error:
            _count_refusal(error)
            raise
        except Cancelled:
            if not (self.approver and self.approver.error):
                raise
        if self.approver and self.approver.error:
            raise self.approver.error
        try:
            return self.output.load(value) if self.output else value
        except ValidationError as error:
            raise at_step(
                AgentFailed(f"{self.step} gave a wrong result: {faults(error)}."), self.step
            ) from None

    async def _answer(self, name: str, arguments: Any) -> Any:
        if name == "finish" and self.output:
            try:
                self.output.load(arguments)
            except ValidationError as error:
                raise Rejected(faults(error)) from None
            return None
        if name == APPROVAL and self.approver:
            return await self.approver.decide(arguments)
        if name == "until":
            return await self.state.unmet()
        if name == "state" and self.state.grants:
            return await self.state.use(arguments)
        return await self.functions.call_as_tool(name, arguments)


def _count_refusal(error: BudgetExceeded) -> None:
    branch, owner = BRANCH.get(), error.owner or ""
    count = branch.refusals[0] + 1 if branch.refusals[1] == owner else 1
    branch.refusals = (count, owner)
    scope = SCOPES.get(owner)
    if count >= MAX_REFUSALS and scope and not scope.stopped.done():
        error.add_note(f"The program was stopped, since it went on after {count} such refusals.")
        scope.stopped.set_result(error)
