"""What a program can catch."""

from collections.abc import Mapping


class OrchestrationError(Exception):
    """The base class. Its fields say which call of the program failed."""

    file: str | None = None
    line: int | None = None
    step: str | None = None


class AgentError(OrchestrationError):
    """One agent ended without a result."""


class AgentBlocked(AgentError):
    """The agent says it cannot go on."""


class AgentFailed(AgentError):
    """It gave up, gave no valid result, or its provider refused the request."""


class StepLimitExceeded(AgentError):
    """It used its `max_steps` model calls."""


class AgentBudgetExceeded(AgentError):
    """Its next model call does not fit its own `budget`."""


class AgentTimeout(AgentError):
    """It was still working at its `timeout`."""


class BudgetExceeded(OrchestrationError):
    """A program's or the run's budget is spent."""

    owner: str | None = None
    """The step of the program whose budget it was."""


class StateError(OrchestrationError):
    """A write is invalid, or stored data no longer fits its model. Nothing was changed."""


class InvalidProgram(OrchestrationError):
    """The source, an input or a result is invalid, or a permission is missing."""


class Cancelled(OrchestrationError):
    """The handle whose result was awaited has been cancelled."""


class CommandFailed(OrchestrationError):
    """A command ended with a status other than 0, or could not be run."""

    code: int | None = None
    stdout = ""
    stderr = ""


class CommandTimeout(OrchestrationError):
    """A command was killed at its `timeout`."""

    stdout = ""
    stderr = ""


class CommandInterrupted(OrchestrationError):
    """The run stopped while a command or tool was at work, so it may or may not have had its effect."""


class FetchFailed(OrchestrationError):
    """A request got a status of 400 or more, or no answer in time. With no answer, `status` is None."""

    status: int | None = None
    headers: Mapping[str, str] = {}
    text = ""


class MergeConflict(OrchestrationError):
    """A worktree's branch does not merge. The checkout is as it was, and the branch is kept."""

    paths: tuple[str, ...] = ()


class ToolFailed(OrchestrationError):
    """`tool()` or `files` could not do what was asked."""


class FileMissing(ToolFailed, FileNotFoundError):
    """`files.read` found no such file."""


class ReplayMismatch(OrchestrationError):
    """On resume, the program asked for something other than what its journal holds."""
