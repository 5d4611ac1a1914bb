"""The effects that need no agent: commands, files, tools, time, questions and money."""

import math
import os
import shlex
from collections.abc import AsyncIterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, Literal, TypeVar, overload

from pydantic import ValidationError

from onyx_vm.api.values import faults, jsonable, shape_of
from onyx_vm.errors import CommandFailed, CommandTimeout, InvalidProgram
from onyx_vm.model import protocol
from onyx_vm.runtime.loop import LOOP, SCOPE
from onyx_vm.runtime.requests import at_step, effect, new_step, request

T = TypeVar("T")
PathLike = str | os.PathLike[str]
Credential = Literal["ssh", "github"]
Duration = float | timedelta

SHOWN_OUTPUT = 2000


def seconds(duration: Duration | None) -> float | None:
    return duration.total_seconds() if isinstance(duration, timedelta) else amount("A time", duration)


def amount(what: str, number: float | None) -> float | None:
    """JSON writes these two as null, which would mean that there is no limit."""
    if isinstance(number, float) and (math.isnan(number) or number == -math.inf):
        raise InvalidProgram(f"{what} must be a number from 0 up, and not {number}.")
    return number


def network(net: bool | Sequence[str] | None) -> bool | list[str] | None:
    if isinstance(net, str):
        raise InvalidProgram(f"net takes a list, also of one: write net=[{net!r}].")
    return list(net) if isinstance(net, Sequence) else net


def optional_path(path: PathLike | None) -> str | None:
    return None if path is None else os.fspath(path)


@effect
async def checkpoint(message: str = "", name: str | None = None, data: Any = None) -> None:
    """Record progress. The web page plots the numbers in `data`, and the name "attention" wakes a chat."""
    await request(new_step("checkpoint"), protocol.Checkpoint(message, name, jsonable(data)))


@effect
async def sleep(duration: Duration) -> None:
    """Wait. The deadline stands if the run is stopped and resumed."""
    await request(new_step("sleep"), protocol.Sleep(max(0, min(seconds(duration) or 0, 1e9))))


@dataclass(frozen=True)
class CommandResult:
    """The exit status and the output of a command."""

    code: int
    stdout: str
    stderr: str


@effect
async def sh(
    command: str | Sequence[PathLike],
    *,
    check: bool = True,
    timeout: Duration | None = None,
    cwd: PathLike | None = None,
    env: Mapping[str, str] | None = None,
    input: str | None = None,
    using: Credential | Sequence[Credential] | None = None,
    on: str | None = None,
    rerun: bool = False,
    net: bool | Sequence[str] | None = None,
    name: str = "sh",
    quiet: bool = False,
) -> CommandResult:
    """Run a command in the sandbox. A string goes to a shell and a list does not.

    Use a list for text that comes from a model. With `check`, an exit status other than 0 raises
    `CommandFailed`. `using` lends it the "ssh" or "github" credential, `net` narrows its network to none or
    to a list of hosts, and `on` names a pool of workers. `rerun=True` says that it is safe to repeat after a
    crash. `name` labels it in the trace, and `quiet=True` leaves it out of the progress display unless it
    fails.
    """
    words = command_words(command)
    lent: list[Credential] = [using] if isinstance(using, str) else list(using or ())
    variables = None if env is None else dict(env)
    body = protocol.Sh(words, seconds(timeout), optional_path(cwd), variables, input, lent, on, rerun)
    body.net = network(net)
    body.quiet = quiet
    return await perform_command(body, str(name) or "sh", check)


async def perform_command(
    body: protocol.Sh | protocol.Worktree, label: str, check: bool = True
) -> CommandResult:
    step = new_step(label)
    code, stdout, stderr, timed_out = (await request(step, body, changes=True)).value
    if timed_out or (check and code):
        if isinstance(body, protocol.Worktree):
            shown, limit = f"worktree({body.name!r}): {body.action}", None
        else:
            words, limit = body.command, body.timeout
            shown = (words if isinstance(words, str) else shlex.join(words))[:SHOWN_OUTPUT]
        tail = (stderr.strip() or stdout.strip())[-SHOWN_OUTPUT:]
        error = (
            CommandTimeout(f"`{shown}` was stopped after {limit:g} s.\n{tail}".strip())
            if timed_out
            else CommandFailed(f"`{shown}` exited with status {code}.\n{tail}".strip())
        )
        raise at_step(error, step, code=code, stdout=stdout, stderr=stderr)
    return CommandResult(code, stdout, stderr)


def command_words(command: str | Sequence[PathLike]) -> str | list[str]:
    return command if isinstance(command, str) else [_word(word) for word in command]


def _word(word: object) -> str:
    if not isinstance(word, str | os.PathLike):
        raise InvalidProgram(f"Each word of a command must be text, and {word!r} is not. Use str().")
    return os.fspath(word)


class Files:
    """The files of the workspace, as text. Line endings stay as they are."""

    @effect
    async def read(self, path: PathLike, *, encoding: str = "utf-8") -> str:
        """Return its text, without a byte order mark. Raises `FileMissing` if there is no such file."""
        text: str = await self._do(protocol.File("read", os.fspath(path), encoding=encoding))
        return text

    @effect
    async def write(self, path: PathLike, text: str, *, encoding: str = "utf-8") -> None:
        """Create or replace it. The byte order mark of a file that is replaced is kept."""
        await self._do(protocol.File("write", os.fspath(path), text, encoding), changes=True)

    @effect
    async def append(self, path: PathLike, text: str, *, encoding: str = "utf-8") -> None:
        """Add text to its end."""
        await self._do(protocol.File("append", os.fspath(path), text, encoding), changes=True)

    @effect
    async def exists(self, path: PathLike) -> bool:
        """Say whether it exists."""
        found: bool = await self._do(protocol.File("exists", os.fspath(path)))
        return found

    @effect
    async def glob(self, pattern: PathLike) -> list[str]:
        """List the paths that match a pattern such as `src/**/*.py`."""
        paths: list[str] = await self._do(protocol.File("glob", os.fspath(pattern)))
        return paths

    async def _do(self, body: protocol.File, changes: bool = False) -> Any:
        return (await request(new_step(body.action), body, changes=changes)).value


files = Files()


@effect
async def tool(name: str, /, **arguments: Any) -> str:
    """Call one of the agents' tools, or an MCP tool, with no model in between. Returns its text."""
    text: str = (
        await request(new_step(name), protocol.UseTool(name, jsonable(arguments)), changes=True)
    ).value
    return text


@overload
async def ask(question: str, *, timeout: Duration | None = None) -> str: ...
@overload
async def ask(question: str, output: type[T], *, timeout: Duration | None = None) -> T: ...
@overload
async def ask(question: str, output: Any, *, timeout: Duration | None = None) -> Any: ...
@effect
async def ask(question: str, output: Any = str, *, timeout: Duration | None = None) -> Any:
    """Ask a person for a value of the type `output`. Raises `TimeoutError` if `timeout` passes first."""
    shape = shape_of(output)
    body = protocol.Ask(question, shape.schema, seconds(timeout))
    while True:
        answer = await request(new_step("ask"), body)
        try:
            return shape.load(answer.value)
        except ValidationError as error:
            # The host checks the schema; the type's own validators can run only here.
            again = f"{question}\n(The last answer did not fit: {faults(error)})"
            body = protocol.Ask(again, body.schema, body.timeout, original=question)


@overload
def inbox() -> AsyncIterator[str]: ...
@overload
def inbox(*, _whole: Literal[True]) -> AsyncIterator[protocol.Message]: ...
async def inbox(*, _whole: bool = False) -> AsyncIterator[str | protocol.Message]:
    """Use `async for text in inbox()` to read what `notify` sends to this program, in order."""
    # `_whole` is for the programs behind the chat and the REPL, which need each message's order too.
    queue = SCOPE.get().program.inbox
    while True:
        LOOP.listeners += 1
        try:
            message = await queue.get()
        finally:
            LOOP.listeners -= 1
        yield message if _whole else message.text


@effect
async def require(*needs: str) -> None:
    """Declare permissions that the program needs, as `@program(needs=[…])` does.

    Each is one of "net", "net:HOST", "secret:NAME@HOST", "ssh", "github", "read:PATH" and "write:PATH". Onyx
    asks the user once for a project, or stops and names the flag to add.
    """
    flat = [need for each in needs for need in ([each] if isinstance(each, str) else each)]
    await request(new_step("require"), protocol.Require(flat))


@dataclass(frozen=True)
class Spending:
    """The dollars that a program has spent, and those that it has left."""

    spent: float
    left: float
    """The least that any enclosing budget has left; infinity under none."""


@effect
async def spending() -> Spending:
    """Return the dollars spent and left for the current program."""
    spent, left = (await request(new_step("spending"), protocol.GetSpending())).value
    return Spending(float(spent), math.inf if left is None else float(left))
