"""What the host stores beside the guest's events and requests: its own journal rows, and each run's terms."""

from collections.abc import Sequence
from decimal import Decimal
from enum import StrEnum
from typing import Any, Literal, TypeVar

import msgspec
from msgspec import Struct

from harness.confinement.policy import Permissions
from harness.messages import CacheMarks, Entry, Usage
from onyx_vm.model import secrets
from onyx_vm.model.protocol import Body, Failure, Function
from onyx_vm.model.summary import RunSummary

Status = Literal["completed", "failed", "cancelled", "suspended", "interrupted"]
RESUMABLE = ("suspended", "interrupted")

ENTRY_KINDS = ("message", "tool_call")
"""Rows whose data is one entry of an agent's session. A `tool_call` holds the call's result."""


B = TypeVar("B")

DAY = 86_400

_decode_entry = msgspec.json.Decoder(Entry).decode


class Row(Struct, gc=False):
    """One row of a journal."""

    seq: int
    time: float
    kind: str
    step: str
    source: str
    data: bytes
    """JSON: the `Body` of that kind, in `protocol` or `records`, or a session's entry."""

    def read(self, body: type[B]) -> B:
        return msgspec.json.decode(self.data, type=body)

    def entry(self) -> Entry:
        entry: Entry = _decode_entry(self.data)
        return entry


def entries_of(rows: Sequence[Row]) -> list[Entry]:
    return [row.entry() for row in rows if row.kind in ENTRY_KINDS]


class StopReason(StrEnum):
    """Why a run that can be resumed has stopped. It is stored as the `type` of the outcome's error."""

    INTERRUPTED = "Interrupted"
    KILLED = "Killed"
    QUESTION = "Question"
    QUOTA_SPENT = "QuotaSpent"
    KEY_REFUSED = "KeyRefused"
    PROVIDER_UNAVAILABLE = "ProviderUnavailable"
    UNCONFIRMED_COST = "UnconfirmedCost"
    PARKED = "Parked"
    CLOSED = "Closed"
    RETRIED = "Retried"
    STORE_ERROR = "StoreError"
    WORKSPACE_INCOMPLETE = "WorkspaceIncomplete"
    INTERNAL_ERROR = "InternalError"
    OTHER = "Other"
    """Any other error, which a person must put right."""

    @classmethod
    def _missing_(cls, value: object) -> "StopReason":
        return cls.OTHER


class WaitReason(StrEnum):
    SLOT = "slot"
    BUDGET = "budget"
    RETRY = "retry"
    POOL = "pool"
    BATCH = "batch"


class Limit(Struct, frozen=True, omit_defaults=True):
    """A run's budget. No `dollars` is no limit."""

    dollars: Decimal | None = None
    daily: bool = False

    def __str__(self) -> str:
        if self.dollars is None:
            return "none"
        return f"${self.dollars}/day" if self.daily else f"${self.dollars}"

    def larger_flag(self) -> str:
        """The flag to suggest when this is spent: twice as much, and a dollar at least."""
        if self.dollars is None:
            return "--budget none"
        dollars = max(2 * self.dollars, Decimal(1)).normalize()
        return f"--budget {dollars:f}/day" if self.daily else f"--budget {dollars:f}"


class Place(Struct, omit_defaults=True):
    """On a shared store: how another machine finds the run's workspace."""

    pool: str = ""
    host: str = ""
    mark: str = ""
    """Left in a workspace that is shared by its path."""
    worktrees: str = ""
    """The folder of its worktrees, once it has one. The rest is for a workspace that travels as commits."""
    remote: str = ""
    folder: str = "."
    commit: str = ""
    """The latest snapshot. `head` and `branch` are what git had checked out, and `left_out` what it lacks."""
    head: str = ""
    branch: str = ""
    left_out: list[str] = []
    empty_folders: list[str] = []


def branch_of(run: str) -> str:
    """Where the changes go of a run whose workspace travels as commits."""
    return f"onyx/{run}"


class Launch(Struct, omit_defaults=True):
    """What a run was started with. A resume keeps it, and a retry starts from it."""

    workspace: str
    path: str
    name: str | None = None
    input: dict[str, Any] = {}
    words: dict[str, str] = {}
    model: str | None = None
    budget: Limit = Limit()
    max_agents: int = 16
    permissions: Permissions = Permissions()
    retry_of: str | None = None
    redo: list[str] = []
    keep: bool = False
    redo_stale: bool = False
    """These two answer a retry's question about changed files."""
    replaces: str | None = None
    """The run that this one is a retry of. Unlike `retry_of`, it outlasts a `restart()`."""
    place: Place | None = None
    seed: int | None = None
    """Of the program's random values. Only tests choose one."""
    batch: bool = False
    worktrees_outside: bool = False
    """False in runs of format 1 and their retries, whose steps name worktrees inside the workspace."""
    asks: bool = False
    """Of a chat: a person approves each tool call that can write or run, also when it is continued."""
    secret_token: str = msgspec.field(default_factory=secrets.new_token)
    """What makes the stand-ins of this run's secrets unguessable. It is no part of any value."""
    unattended: bool = False
    """A chat that has never been open on a terminal, so that prune may delete it."""
    project_name: str | None = None
    """From the launcher's `[projects]`. The run's state is stored under it."""


class Outcome(Body):
    kind = "run_end"
    run: str | None
    status: Status
    result: Any = None
    cost_usd: Decimal = Decimal(0)
    error: Failure | None = None
    began_work: bool = True
    """False if it ended before any model call, command or state write."""
    refusals: list[str] = []
    """Flags that would have allowed something that the sandbox refused."""
    files_changed: int = 0
    first_files: list[str] = []
    """The first few of those."""
    snapshots_off: str = ""
    """Why, if they were."""
    undone: list[str] = []
    """Changes to git's hooks and settings that were taken back, each with the command that restores it."""
    run_summary: RunSummary | None = None
    unconfirmed_usd: Decimal = Decimal(0)
    """The part of `cost_usd` that is only a bound, for calls whose usage never arrived."""
    cut_short: list[str] = []
    """Files whose changes were found after a host was killed, and so may include someone else's edits."""
    unrecorded: list[str] = []
    """Steps that were writing when a host was killed, and whose changes could not be found."""

    @property
    def reason(self) -> StopReason | None:
        """None unless the run can be resumed."""
        if self.status not in RESUMABLE:
            return None
        return StopReason(self.error.type) if self.error else StopReason.INTERRUPTED

    def summary(self) -> dict[str, Any]:
        """As `--json` prints it."""
        fields = ("type", "message", "file", "line", "step", "traceback")
        return {
            "run": self.run,
            "status": self.status,
            "result": self.result,
            "cost_usd": float(self.cost_usd),
            **({"unconfirmed_usd": float(self.unconfirmed_usd)} if self.unconfirmed_usd else {}),
            "error": self.error and {name: getattr(self.error, name) for name in fields},
            **({"summary": msgspec.to_builtins(self.run_summary)} if self.run_summary else {}),
        }


class Signal(Body):
    """From another process to a run's owner."""

    kind = "signal"
    action: Literal["notify", "pause", "resume", "cancel", "answer"]
    target: str | None = None
    value: Any = None
    target_seq: int | None = None
    """The row that began the target. It tells it from a step of the same name after a `restart()`."""

    def is_from_before(self, first_seq: int) -> bool:
        return self.target_seq is not None and self.target_seq < first_seq


class Opened(Body):
    """A process took the run: at its start, on a resume, and after a restart."""

    kind = "run_start"
    run: str
    budget: Limit
    resumed: bool = False
    spent: Decimal = Decimal(0)
    recent: list[tuple[float, Decimal]] = []
    """After a restart: what the journal before it spent, in all and in the last day."""
    unconfirmed: Decimal = Decimal(0)
    """The part of `spent` that is only a bound."""


class Briefing(Body):
    """What agents with workspace tools are told. It is read at a run's start, and in chat at each turn."""

    kind = "briefing"
    date: str
    instructions: dict[str, str] = {}
    """By folder, from the top of the checkout."""
    notes: str = ""
    """The project's approved notes."""
    agents: dict[str, str] = {}
    """The project's agent files, by path from the workspace. A retry compares them through `Recipe`."""

    def changes_since(self, earlier: "Briefing") -> list[str]:
        """What differs, in words for a person."""
        changes = [
            "the project's instructions" + ("" if folder == "." else f" for {folder}/")
            for folder in sorted({*earlier.instructions, *self.instructions})
            if earlier.instructions.get(folder) != self.instructions.get(folder)
        ]
        if earlier.notes != self.notes:
            changes.append("the project's notes")
        if earlier.date != self.date:
            changes.append("the date")
        return changes


class Setup(Body):
    """A system prompt and tools, stored once for all the agents that share them."""

    kind = "setup"
    system: str
    tools: list[Function]
    window: int


class AgentStart(Body):
    kind = "agent_start"
    model: str
    setup: int
    """The `seq` of its `Setup`."""
    agent: str | None = None
    """The name of its agent file."""


class ModelRequest(Body):
    kind = "model_request"
    model: str
    reserved: Decimal
    max_output: int
    entries: int
    """How many entries the agent's session held."""
    purpose: str = "turn"
    batch: str = ""
    """For a call that goes in a batch: its id there."""


class ModelCall(Body):
    kind = "model_call"
    model: str
    cost_usd: Decimal
    reserved: Decimal
    seconds: float = 0
    usage: Usage | None = None
    """None if it never arrived. The cost is then unconfirmed: the most it may have been."""
    cache_saved_usd: Decimal = Decimal(0)
    """Against the same call with no cache. It is negative for one that mostly wrote to the cache."""
    batch_saved_usd: Decimal = Decimal(0)
    batch: str = ""

    @property
    def confirmed_usd(self) -> Decimal:
        return self.cost_usd if self.usage else Decimal(0)

    @property
    def unconfirmed_usd(self) -> Decimal:
        return Decimal(0) if self.usage else self.cost_usd


class WriteOff(Body):
    """A person has said that the run's unconfirmed dollars so far no longer count."""

    kind = "write_off"
    dollars: Decimal


class BatchItem(Struct):
    id: str
    digest: int
    cache: CacheMarks | None
    """What is needed of its request to store its reply."""


class BatchSent(Body):
    """Recorded with its items before it is sent, and again, by the same label, with the vendor's id."""

    kind = "batch"
    label: str
    model: str
    items: list[BatchItem] = []
    id: str = ""


class Waiting(Body):
    kind = "waiting"
    reason: WaitReason
    detail: str = ""


class Steer(Body):
    kind = "steer"
    text: str


class Paused(Body):
    kind = "paused"
    paused: bool


class Began(Body):
    """A command, tool or append is about to show outside. `size` is the file's before an append."""

    kind = "began"
    size: int | None = None


class Sight(StrEnum):
    """How much of the files a call can see."""

    NOTHING = "nothing"
    FILE = "file"
    NAMES = "names"
    """The names under a folder that match a glob."""
    LINES = "lines"
    """The lines under a folder that match a regular expression."""
    TREE = "tree"


class Looked(Body):
    """A call of this step is about to see or write `path`. `root` is a worktree, or "" for the workspace."""

    kind = "looked"
    sight: Sight
    root: str = ""
    path: str = ""
    pattern: str = ""
    after: str = ""
    """The changes that it comes after. See `marks.py`."""
    online: bool = False
    """It had the network or a credential."""
    uses_git: bool = False
    writes: bool = False
    """It can write, so a scan follows it."""
    lasts: bool = False
    """It goes on past its step's tool calls, as an external agent or a background process does."""


class FileChange(Struct, array_like=True, frozen=True, gc=False):
    """See `versions.py`."""

    path: str
    before: str
    after: str


class Changed(Body):
    """A call of this step changed files. With no step and the mark 0, someone else did, between steps."""

    kind = "changed"
    mark: int
    files: list[FileChange]
    root: str = ""
    beside: list[str] = []
    """Other steps that wrote at the time, and may have made these changes. Each has a row with this mark."""
    head: str = ""
    """The commit that git's HEAD moved to, if it moved."""
    cut_short: bool = False
    """Found after the step's host was killed. They may be anyone's, so they have the mark 0."""
    unknown: bool = False
    """With `cut_short`: what the step had changed could not be found."""


class Snapshot(Body):
    """All the files of a root, when the run first uses it and when it stops."""

    kind = "snapshot"
    root: str = ""
    tree: str = ""
    """The id of a git tree in the project's private repository."""
    head: str = ""
    own: list[str] = []
    """The files that Onyx's own output went to."""
    off: str = ""
    """Why there is none, from here on."""
    hidden: list[str] = []
    """Paths that it leaves out, because the run could not see them."""


class Rewound(Body):
    """In a retry: what has become of the earlier runs' changes so far, as sets of marks."""

    kind = "rewound"
    absent: str = ""
    """Those that are not in the files."""
    adopted: str = ""
    """Those of steps that the program no longer has. They stay, as if the user had made them."""
    replaced: str = ""
    """Those of steps that have run again."""


class StateWrite(Body):
    kind = "state_write"
    name: str
    scope: str
    version: int
    takes_back: list[int] = []
    """In a retry: the versions, written by earlier runs, whose changes this one takes back."""
    patch: list[dict[str, Any]] | None = None
    """Only with `takes_back`. Any other is in the step's request."""


class Recipe(Body):
    """What decides an agent's work besides its request: an inherited model, an agent file."""

    kind = "recipe"
    digest: str


class Reused(Body):
    """In a retry: this step took over the work of `step` in the earlier run."""

    kind = "reused"
    step: str
    saved_usd: Decimal = Decimal(0)
    continued: bool = False
    after_error: str = ""


class ReplLost(Body):
    kind = "repl_lost"
