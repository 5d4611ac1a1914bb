"""What a retry would do, as `onyx retry --dry-run` shows it, and what it must ask first."""

from dataclasses import dataclass, field
from decimal import Decimal


@dataclass
class Planned:
    step: str
    kind: str
    source: str
    why: str = ""
    cost_usd: Decimal = Decimal(0)


@dataclass
class StaleStep:
    """A finished step whose result may no longer hold."""

    step: str
    source: str
    files: list[str]
    """Changed by someone since. It wrote them, or its commands may have seen them."""
    cost_usd: Decimal
    online: bool
    """It had the network or a credential, so it runs again only if `redo` names it."""


@dataclass
class Conflict:
    """A file from which the earlier output of a step cannot be taken back."""

    path: str
    step: str
    why: str


@dataclass
class RetryQuestion:
    """Answer it with the `keep`, `redo_stale` and `redo` of `Onyx.retry_launch`.

    `redo_stale` runs the steps again. `keep` keeps those that nothing else makes run again, and leaves
    the files that conflict as they are.
    """

    run: str
    steps: list[StaleStep]
    conflicts: list[Conflict]
    no_snapshots: str = ""
    """Why it is not known which files were changed, if it is not."""
    skipped: list[StaleStep] = field(default_factory=list)
    """Steps that the program has passed over, with the files that they wrote.

    `keep` leaves those for the later steps to see, and `redo_stale` takes them back.
    """

    @property
    def files(self) -> list[str]:
        return sorted({path for step in self.steps for path in step.files})

    @property
    def cost_usd(self) -> Decimal:
        return sum((step.cost_usd for step in self.steps), Decimal(0))


@dataclass
class Plan:
    kept: list[Planned] = field(default_factory=list)
    live: list[Planned] = field(default_factory=list)
    """Where live work starts."""
    later: list[Planned] = field(default_factory=list)
    """Earlier work that lies beyond those. It runs again if they leave other files than it saw."""
    saved_usd: Decimal = Decimal(0)
    taken_back: list[str] = field(default_factory=list)
    """The files from which the output of live and later steps is taken back, before live work uses them."""
    briefing_changes: list[str] = field(default_factory=list)
    """What the kept agents were told that is different now, such as the project's instructions."""
    question: RetryQuestion | None = None
    """The retry does not start while there is one."""
    also_redo: dict[str, str] = field(default_factory=dict)
    """Steps that looked as if they could be kept, each with why it cannot."""
