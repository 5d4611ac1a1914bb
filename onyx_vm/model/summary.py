"""What a program's result tells a person at the end of a run."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class RunSummary:
    """What a run prints last. Return one from the method `run_summary()` of the top program's result."""

    outcome: str
    """One line."""
    fell_short: bool = False
    """The run is still `completed`, and the command exits with status 4."""
    branch: str | None = None
    details: list[str] = field(default_factory=list)
    checked: list[str] = field(default_factory=list)
    doubts: list[str] = field(default_factory=list)
    next_command: str | None = None
