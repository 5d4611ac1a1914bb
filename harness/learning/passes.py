"""Which passes are due, and running one."""

from collections.abc import Awaitable, Callable
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Literal

from msgspec import Struct

from harness.errors import HarnessError
from harness.learning.consolidation import consolidate_memory, consolidate_workspace
from harness.learning.curator import curate
from harness.learning.distiller import distil
from harness.learning.scout import scout
from harness.learning.settings import LearningSettings, Pass
from harness.learning.sharpener import sharpen
from harness.learning.transcripts import UNNAMED, Transcripts
from harness.learning.work import Skipped, Work
from harness.memory.changes import file_lock, settle
from harness.memory.folders import Project
from harness.meter import Meter, unmetered
from harness.providers.catalog import Models

_PASSES: dict[Pass, Callable[[Work], Awaitable[None]]] = {
    "distil": distil,
    "scout": scout,
    "sharpen": sharpen,
    "consolidate_memory": consolidate_memory,
    "consolidate_workspace": consolidate_workspace,
    "curate": curate,
}
"""In order of worth, since a budget may end a round early."""


class Step(Struct):
    name: Pass
    agent: str


class Outcome(Step):
    status: Literal["done", "skipped", "failed"]
    report: list[str]


@dataclass
class Learner:
    project: Project
    settings: LearningSettings
    models: Models
    meter: Meter = unmetered
    transcripts: Transcripts | None = None

    async def plan(self) -> list[Step]:
        """One round."""
        agents = {*self.project.agents(), *(await self.transcripts.agents() if self.transcripts else ())}
        ordered = sorted(agents, key=lambda agent: (agent == UNNAMED, agent))
        steps = (Step(name, agent) for name in _PASSES for agent in ([""] if name == "curate" else ordered))
        return [step for step in steps if self._is_on(step)]

    async def run(self, name: Pass, agent: str = "") -> Outcome:
        """A pass that fails or is skipped leaves its offsets. What the meter raises passes through."""
        agent = "" if name == "curate" else agent
        work = Work(name, agent, self.project, self.settings, self.models, self.meter, self.transcripts)
        try:
            if not self._is_on(Step(name, agent)):
                raise Skipped("it is switched off")
            if name != "curate":
                self.project.agent(agent)
            with ExitStack() as held:
                try:
                    held.enter_context(file_lock(self.project.folder / ".pass-lock", timeout=0))
                except TimeoutError:
                    raise Skipped("another pass is rewriting memory or skills") from None
                settle()
                await _PASSES[name](work)
        except Skipped as reason:
            return Outcome(name, agent, "skipped", [*work.report, str(reason)])
        except HarnessError as error:
            return Outcome(name, agent, "failed", [*work.report, str(error)])
        return Outcome(name, agent, "done", work.report or ["nothing to change"])

    def _is_on(self, step: Step) -> bool:
        if step.name == "curate":
            return any(self.settings.allows("curate", agent) for agent in ["", *self.settings.agents])
        return self.settings.allows(step.name, step.agent) and (step.agent != UNNAMED or step.name == "scout")
