"""What the guest and the host say to each other.

They take turns. The host sends a frame of events; the guest runs each one until its tasks are all
waiting, and answers with one frame of requests. Both are journal rows as they stand, so a guest's
whole life is a function of its events, and replay is sending them again.
"""

from collections.abc import Iterable
from typing import Annotated, Any, ClassVar, Literal

import msgspec
from msgspec import Meta, Raw, Struct

from onyx_vm.model import secrets
from onyx_vm.model.summary import RunSummary

MAX_FRAME_BYTES = 512_000_000
MAX_STATE_BYTES = 32_000_000
LENGTH_BYTES = 4

Seconds = Annotated[float, Meta(ge=0)]
Dollars = Annotated[float, Meta(ge=0)]
Version = Annotated[int, Meta(ge=0, lt=(1 << 36) - 1)]
"""Of a namespace. Past these bounds lie the rows of other namespaces."""
StateScope = Literal["project", "run"]
WorktreeAction = Literal["create", "ready", "commit", "merge", "leave", "discard"]


def _plain_text(value: object) -> str:
    """A subclass of `str`, such as a cell's output, is text wherever text is wanted."""
    if not isinstance(value, str):
        raise TypeError(f"A value of type {type(value).__name__} cannot be used here.")
    return str.__str__(value)


encode = msgspec.json.Encoder(decimal_format="number", enc_hook=_plain_text).encode


def frame(messages: object) -> bytes:
    payload = encode(messages)
    return len(payload).to_bytes(LENGTH_BYTES) + payload


class Event(Struct, array_like=True, omit_defaults=True, gc=False):
    kind: str
    step: str
    time: float
    data: Raw
    attachment: Raw = Raw(b"null")
    """State travels here, and only its version number in `data`, so the journal holds no copy."""


class Request(Struct, array_like=True, omit_defaults=True, gc=False):
    kind: str
    step: str
    source: str
    data: Raw
    after: str = ""
    """The changes to files that its task has waited for. See `marks.py`."""


class Body(Struct, omit_defaults=True):
    """The `data` of an event, a request or another journal row."""

    kind: ClassVar[str]

    @property
    def changes_workspace(self) -> bool:
        """Whether carrying out this request can. An agent changes it only through its tool calls."""
        return False


class Failure(Struct, omit_defaults=True):
    type: str
    message: str
    file: str | None = None
    line: int | None = None
    step: str | None = None
    traceback: str = ""
    causes: list[str] = []
    """Every step whose error is part of this one."""
    owner: str | None = None
    variables: list[str] = []
    """Of a run that failed: lines that show the local variables of the program's frames."""

    @classmethod
    def at(cls, type: str, message: str, source: str, step: str | None = None) -> "Failure":
        file, _, line = source.rpartition(":")
        return cls(type, message, file or None, int(line) if line.isdecimal() else None, step)


PY_TARGET = r"\w+(\.\w+)*:\w+(\.\w+)*"


class PySource(Struct, omit_defaults=True):
    """Where a function for `py` is. The digest of its source makes a retry call it again after an edit."""

    folder: str = "."
    digest: str = ""


class Module(Struct, omit_defaults=True):
    file: str
    """The short name that sources and tracebacks show."""
    path: str
    text: str
    imports: dict[str, str]
    """Import name to `file`. A module that `from package import name` takes is named `package:name`."""
    functions: dict[str, PySource] = {}


# Events, from the host.


class Load(Body):
    """Run the modules' top level. With an `entry`, check its input. Answered by `Loaded`."""

    kind = "load"
    modules: list[Module]
    libraries: list[str]
    seed: int
    at: float
    timezone: str
    cpu_seconds: float
    memory_bytes: int
    unconfined: bool = False
    entry: str | None = None
    """The file to run. None makes this guest a REPL, with `input` as its variables."""
    name: str | None = None
    input: dict[str, Any] = {}
    words: dict[str, str] = {}
    """Inputs typed as name=value, still to be read by their parameter's type."""
    functions: list[str] = []
    api: bool = True
    secret_token: str = ""
    """See `Launch.secret_token`."""
    separate_states: bool = False
    """Modules that give a run's state the same name each get their own. In runs of 0.1.0 they did not."""


class Start(Body):
    kind = "start"
    at: float | None = None


class Result(Body):
    kind = "result"
    value: Any = None
    error: Failure | None = None
    at: float | None = None
    """In a retry: the time that the program saw at this point of the earlier run."""
    live: bool = False
    """In a retry: this was done anew."""
    after: str = ""
    """The changes to files that the step made, or waited for. See `marks.py`."""


class StateAt(Result):
    """The result of a state request. Its attachment leads from version `since` to `version`."""

    kind = "state"
    namespace: tuple[StateScope, str] = ("run", "")
    since: int = 0
    version: int = 0
    every: bool = False
    written: bool = False


class Callback(Body):
    """Call into the program: one of its tools, a validator, or a REPL cell. Answered by `Reply`."""

    kind = "callback"
    name: str
    arguments: Any = None
    live: bool = False
    after: str = ""
    at: float | None = None
    """These three are as in `Result`."""


Order = Literal["say", "news", "note", "cell", "model", "compact", "clear", "undo", "redo", "stop", "end"]


class Message(Body):
    kind = "inbox"
    text: str
    at: float | None = None
    """In a retry: when the earlier run got it."""
    order: Order | None = None
    """What a chat or REPL is to do with `text`. Only the process that owns the run can set it."""
    attachments: list[str] = []
    """The files that go with a message to a chat."""


def never_read(step: str, messages: Iterable[Message]) -> str:
    """What is printed of the messages that a program left unread."""
    texts = (message.text for message in messages if message.order is None)
    return "".join(f"{step} ended without reading this message: {text}\n" for text in texts)


class Interrupt(Body):
    """Cancel the top program, or a callback."""

    kind = "interrupt"


# Notes, from the guest: nothing answers them.


class Parameter(Struct, omit_defaults=True):
    name: str
    type: str
    description: str = ""
    default: str | None = None


class Loaded(Body):
    kind = "loaded"
    name: str = ""
    description: str = ""
    parameters: list[Parameter] = []
    needs: list[str] = []
    error: Failure | None = None
    reads_inbox: bool = False


class ProgramStart(Body):
    kind = "program"
    name: str
    input: Any = None
    budget: Dollars | None = None
    model: str | None = None
    on: str | None = None
    batch: bool | None = None


class ProgramEnd(Body):
    kind = "program_end"
    value: Any = None
    error: Failure | None = None
    summary: RunSummary | None = None
    received: int | None = None
    """How many messages the top program got. Any others were still on their way to it."""


class Reply(Body):
    kind = "reply"
    value: Any = None
    error: str | None = None


class Cancel(Body):
    """The request of this step is no longer wanted. Its result still comes, once it has stopped."""

    kind = "cancel"


class Print(Body):
    kind = "print"
    text: str


class Restart(Body):
    kind = "restart"
    input: dict[str, Any]
    unread: int = 0
    received: int = 0
    """Of the messages received, the last `unread` are still owed to the program."""


class CloseRepl(Body):
    kind = "repl_end"


# Requests, from the guest: each gets one `Result`.


class Granted(Struct):
    """A namespace that an agent may use, and what must hold in it before the agent finishes."""

    name: str
    writable: bool
    schema: dict[str, Any]
    conditions: list[str]


class Function(Struct, omit_defaults=True):
    name: str
    description: str
    schema: dict[str, Any]
    grants: list[Granted] = []
    """Of the `state` tool, whose description and schema are generated from these."""


EXTERNAL_AGENTS = ("claude-code", "codex")
BUILT_IN_AGENTS = ("general", "read", *EXTERNAL_AGENTS)
"""Any other `type` names an agent file."""
APPROVAL = "approve-call"
"""No function of a program's can have this name."""


class RunAgent(Body):
    kind = "agent"
    prompt: str
    name: str | None = None
    type: str = "general"
    output: dict[str, Any] | None = None
    model: str | None = None
    max_steps: Annotated[int, Meta(gt=0)] | None = None
    budget: Dollars | None = None
    timeout: Seconds | None = None
    tools: list[str] | None = None
    functions: list[Function] = []
    gated: bool = False
    """It must ask the program before it finishes."""
    cwd: str | None = None
    system: str | None = None
    images: list[str] = []
    """All of its attachments, whatever their kind."""
    effort: str | None = None
    temperature: Annotated[float, Meta(ge=0, le=2)] | None = None
    memory: bool | None = None
    instructions: bool = True
    net: bool | list[str] | None = None
    writable: list[str] | None = None
    hidden: list[str] = []
    on: str | None = None
    thread: str | None = None
    """For a follow-up: the first agent of the conversation that it continues."""
    compact: bool = False
    approves: bool = False
    """Each tool call that can write or run is first put to the program, as the callback `APPROVAL`."""
    batch: bool | None = None


class Notify(Body):
    kind = "notify"
    target: str
    text: str


class Pause(Body):
    kind = "pause"
    target: str
    paused: bool


class Checkpoint(Body):
    kind = "checkpoint"
    message: str = ""
    name: str | None = None
    data: Any = None


class Sleep(Body):
    """Counts the time that a run was stopped."""

    kind = "sleep"
    seconds: Seconds


class Timer(Body):
    """Behind asyncio's time-outs. Does not count the time that a run was stopped."""

    kind = "timer"
    seconds: Seconds


class Sh(Body):
    kind = "sh"
    command: str | Annotated[list[str], Meta(min_length=1)]
    timeout: Seconds | None = None
    cwd: str | None = None
    env: dict[str, str] | None = None
    input: str | None = None
    using: list[Literal["ssh", "github"]] = []
    on: str | None = None
    rerun: bool = False
    scaffold: bool = False
    """It builds or clears a place to work in. A retry does it again, and still keeps the work after it."""
    net: bool | list[str] | None = None
    """None is all the network that the run has."""

    @property
    def has_credential(self) -> bool:
        return bool(self.using) or any(map(secrets.has_one, (self.env or {}).values()))

    quiet: bool = False
    """It is bookkeeping, so progress shows it only if it fails."""
    python: PySource | None = None
    """With this, `command` is ["py", "module:function"], and `input` holds the call's arguments."""

    @property
    def changes_workspace(self) -> bool:
        return True


class Fetch(Body):
    """Its result is the status, the headers and the text."""

    kind = "fetch"
    url: str
    method: Annotated[str, Meta(pattern=r"^[A-Z-]+\Z")] = "GET"
    headers: dict[str, str] = {}
    content: str | None = None
    format: Literal["text", "json", "form"] = "text"
    """Of `content`. It says how a secret is escaped there."""
    timeout: Seconds | None = None
    rerun: bool = False

    @property
    def only_reads(self) -> bool:
        """If not, it can change something outside the workspace."""
        return self.method in ("GET", "HEAD")


class Worktree(Body):
    """Its result is that of a command. `create` prints "new" if it is, then the name and the path."""

    kind = "worktree"
    CONFLICT: ClassVar[int] = 42
    """The status of a commit or merge that conflicts. It prints the files."""
    action: WorktreeAction
    token: str
    """Tells this `worktree()` call from others that want the same name."""
    name: str
    base: str = ""
    copy: list[str] = []
    borrow: list[str] = []
    """The checkout's folders of packages that it gets before `setup`. The others come after."""
    message: str = ""

    @property
    def scaffold(self) -> bool:
        """See `Sh.scaffold`."""
        return self.action in ("create", "ready", "leave")

    @property
    def changes_workspace(self) -> bool:
        return True


class File(Body):
    kind = "file"
    action: Literal["read", "write", "append", "exists", "glob"]
    path: str
    text: str = ""
    encoding: str = "utf-8"

    @property
    def changes_workspace(self) -> bool:
        return self.action in ("write", "append")


class UseTool(Body):
    kind = "tool"
    name: str
    arguments: dict[str, Any]

    @property
    def changes_workspace(self) -> bool:
        return True


class Ask(Body):
    kind = "ask"
    question: str
    schema: dict[str, Any]
    timeout: Seconds | None = None
    original: str | None = None
    """The program's own words, where `question` adds why the last answer did not fit."""


class Require(Body):
    kind = "require"
    needs: list[str]


class GetSpending(Body):
    kind = "spending"


class ReadState(Body):
    """With `every`, wait for a version after `since`, and bring each one."""

    kind = "state_read"
    namespace: tuple[StateScope, str]
    since: Version
    every: bool = False
    schema: dict[str, Any] | None = None
    initial: Any = None


class UpdateState(Body):
    """Apply `patch` if the namespace is still at version `since`."""

    kind = "state_update"
    namespace: tuple[StateScope, str]
    since: Version
    patch: Raw
    appends: bool = False
    """It only adds to the end of a list, and holds after other appends too."""


class OpenRepl(Body):
    kind = "repl"
    variables: dict[str, Any]
    functions: list[str]
    api: bool = True
    """If false, the host refuses its cells all but their lent functions and the clock."""


class RunCell(Body):
    kind = "cell"
    repl: str
    code: str | None
    """None ends the REPL: once what its cells spawned has ended, or without `wait` by cancelling that."""
    number: int = 0
    wait: bool = True
    echo: bool = False


class Invoke(Body):
    """From a REPL cell: call a function that the REPL's owner lent it."""

    kind = "invoke"
    name: str
    args: list[Any]
    kwargs: dict[str, Any]


EVENTS: dict[str, type[Body]] = {
    body.kind: body for body in (Load, Start, Result, StateAt, Callback, Message, Interrupt)
}
NOTES: dict[str, type[Body]] = {
    body.kind: body for body in (Loaded, ProgramStart, ProgramEnd, Reply, Cancel, Print, Restart, CloseRepl)
}
REQUESTS: dict[str, type[Body]] = {
    body.kind: body
    for body in (
        *(RunAgent, Notify, Pause, Checkpoint, Sleep, Timer, Sh, Worktree, File, UseTool, Ask, Require),
        *(GetSpending, ReadState, UpdateState, OpenRepl, RunCell, Invoke, Fetch),
    )
}
