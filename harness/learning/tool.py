"""The passes as tools, so that their schedule can be an ordinary program."""

from typing import Any

from harness.config import Settings
from harness.confinement.workspace import Workspace
from harness.learned.folders import Project
from harness.learning.passes import Learner, Outcome
from harness.learning.settings import LearningSettings, Pass
from harness.learning.transcripts import Transcripts
from harness.meter import Meter, unmetered
from harness.providers.catalog import Models
from harness.tools.base import Tool, tool


def learning_tools(
    workspace: Workspace,
    settings: Settings,
    models: Models,
    meter: Meter | None,
    transcripts: Transcripts | None = None,
) -> list[Tool]:
    def learner() -> Learner:
        # Read again, because a schedule runs for weeks and a switch must take effect before then.
        switches = type(settings).load().section("learning", LearningSettings)
        return Learner(Project.at(workspace.root), switches, models, meter or unmetered, transcripts)

    def learn_plan(passes: list[Pass] | None = None, agent: str | None = None) -> dict[str, Any]:
        """The steps of one round of learning, and the hours until the next (null with no schedule)."""
        now = learner()
        hours = now.settings.hours if now.settings.scheduled else None
        return {"steps": now.plan(passes or (), agent), "hours": hours}

    async def learn_pass(name: Pass, agent: str = "") -> Outcome:
        """Run one learning pass for one agent."""
        return await learner().run(name, agent)

    return [tool(learn_plan, read_only=True), tool(learn_pass, repeatable=True)]
