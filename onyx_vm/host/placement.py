"""Where a run works. This is all that the host knows of other machines."""

from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Protocol, TypeVar

from harness.confinement.policy import Permissions
from harness.confinement.workspace import project_root
from harness.errors import HarnessError
from harness.tools.base import Tool
from onyx_vm.host.context import Context
from onyx_vm.host.run import Run
from onyx_vm.host.step import Step
from onyx_vm.model.protocol import Body, RunAgent, Sh
from onyx_vm.model.records import Launch, Outcome, Row

T = TypeVar("T")

CommandOutput = tuple[int, str, str, bool]
"""Its status, standard output, standard error, and whether it was killed at its time-out."""


class Pool(Protocol):
    """The workers that `on=` names."""

    async def sh(self, step: Step[Sh]) -> CommandOutput | None:
        """Run the command there. None if it was interrupted."""

    def shell(self, step: Step[RunAgent], tool: Tool) -> Tool:
        """An agent's shell tool, made to run its commands there."""


class Placement(Protocol):
    """The host calls these in the order they stand. The defaults suit a run that stays on one machine."""

    root: Path
    """The run's workspace on this machine."""
    project: str
    keeps_pauses: bool = False
    """A resume lifts a person's pauses, unless the run is only moving from one worker to another."""

    def check_allowed(self, wanted: Permissions) -> None:
        """Raise if nobody can grant these here."""
        return

    def before_retry(self, run_id: str, launch: Launch) -> None:
        """Raise unless the workspace is the one that this earlier run worked in."""
        return

    async def before_start(self, launch: Launch) -> None:
        """Raise if a new run cannot start here. It may set `launch.place`."""
        return

    def on_start(self, run: Run) -> None:
        """In the transaction that records a new run."""
        return

    async def before_resume(self, run: Run, last: Row) -> None:
        """Raise unless the workspace has all of the run's changes. This process owns the run by now.

        `last` is the last row of its journal.
        """
        return

    def after_replay(self, context: Context) -> None:
        """The guests are where they were, and no step has begun again."""
        return

    def pool(self, context: Context, name: str) -> Pool | None:
        """None runs the pool's commands here."""
        return None

    def changing(self, context: Context, step: Step[Body], work: Callable[[], Awaitable[T]]) -> Awaitable[T]:
        """Wraps all `work` that can change the workspace."""
        return work()

    async def after_rewrite(self, run: Run) -> None:
        """A retry has taken back, or put back, the changes of earlier steps."""
        return

    def poll(self, context: Context) -> None:
        """Called many times a second while the run goes on. It may stop the run."""
        return

    def on_end(self, run: Run, outcome: Outcome) -> None:
        """In the transaction that records the outcome."""
        return


class LocalPlacement(Placement):
    """In the folder that the run was launched in."""

    def __init__(self, launch: Launch, *, runs_pools: bool = False) -> None:
        """With `runs_pools`, as in a test, what is sent to a pool runs here."""
        self._runs_pools = runs_pools
        self.root = Path(launch.workspace)
        self.project = str(project_root(self.root))

    def pool(self, context: Context, name: str) -> Pool | None:
        if not self._runs_pools:
            raise HarnessError("on= sends a step to a pool of workers, which needs a Postgres store.")
        return None
