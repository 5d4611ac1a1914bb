"""The passes of a round, and the tools through which an ordinary program runs them."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Literal

from msgspec import Struct

from harness.errors import HarnessError
from harness.learned.changes import file_lock, refresh
from harness.learned.folders import CHAT, UNNAMED, Project
from harness.learning.facts import consolidate_memory, distil
from harness.learning.instructions import check_agent
from harness.learning.lessons import curate, scout
from harness.learning.settings import LearningSettings, Pass
from harness.learning.sharpener import sharpen
from harness.learning.transcripts import Transcripts
from harness.learning.work import Skipped, Work
from harness.meter import Meter, unmetered
from harness.providers.catalog import Models
from harness.tools.base import Tool, tool

_PASSES: dict[Pass, Callable[[Work], Awaitable[None]]] = {
    "distil": distil,
    "scout": scout,
    "sharpen": sharpen,
    "consolidate_memory": consolidate_memory,
    "curate": curate,
}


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

    def plan(self, passes: Sequence[Pass] = (), agent: str | None = None) -> list[Step]:
        """One round, or the part of it that is named. An agent has a folder once it has worked."""
        if agent:
            check_agent(self.project, agent)
        agents = sorted({CHAT, UNNAMED, *self.project.agents()})
        steps = [Step(name, each) for name in _PASSES if name != "curate" for each in agents]
        return [
            step
            for step in [*steps, Step("curate", "")]
            if self._is_on(step) and step.name in (passes or _PASSES) and agent in (None, step.agent)
        ]

    async def run(self, name: Pass, agent: str = "") -> Outcome:
        """A pass that fails or is skipped keeps its old offsets. Errors of the meter are raised."""
        agent = "" if name == "curate" else agent
        work = Work(name, agent, self.project, self.settings, self.models, self.meter, self.transcripts)
        try:
            if not self._is_on(Step(name, agent)):
                raise Skipped("It is switched off in config.toml.")
            if name != "curate":
                self.project.agent(agent)  # Refuses a name that would lead out of the folder.
            with ExitStack() as held:
                try:
                    held.enter_context(file_lock(self.project.folder / ".pass-lock", timeout=0))
                except TimeoutError:
                    raise Skipped("Skipped, because another pass is at work.") from None
                await asyncio.to_thread(refresh, self.project)
                await _PASSES[name](work)
        except Skipped as reason:
            return Outcome(name, agent, "skipped", [*work.report, *reason.args])
        except HarnessError as error:
            return Outcome(name, agent, "failed", [*work.report, f"Failed: {error}"])
        return Outcome(name, agent, "done", work.report)

    def tools(self) -> list[Tool]:
        def learn_plan(passes: list[Pass] | None = None, agent: str | None = None) -> dict[str, list[Step]]:
            """The steps of one round of learning."""
            return {"steps": self.plan(passes or (), agent)}

        async def learn_pass(name: Pass, agent: str = "") -> Outcome:
            """Run one learning pass for one agent."""
            if agent or name != "curate":
                check_agent(self.project, agent)
            return await self.run(name, agent)

        return [tool(learn_plan, read_only=True), tool(learn_pass, repeatable=True)]

    def _is_on(self, step: Step) -> bool:
        if step.name == "curate":
            return any(self.settings.allows("curate", agent) for agent in ["", *self.settings.agents])
        return self.settings.allows(step.name, step.agent)
