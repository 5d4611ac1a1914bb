"""Reads what a run's agents are told of the project and the day. The run stores it as a `Briefing` row."""

import asyncio
import time

from harness.instructions import read_instructions
from harness.learned.files import prompt_text
from harness.redaction import redact
from onyx_vm.host.agents.agent_files import read_project_agents
from onyx_vm.host.environment import Environment
from onyx_vm.model.records import Briefing, Row


async def read_briefing(env: Environment) -> Briefing:
    def read() -> Briefing:
        notes = prompt_text(env.project_at(env.workspace.root).notes())
        if agents := read_project_agents(env.workspace):
            env.workspace.env_files.refresh(str(env.workspace.cwd))
        redacted = {path: redact(text) for path, text in agents.items()}
        return Briefing(date, read_instructions(env.workspace), notes, redacted)

    date = today(env)
    await env.refresh_learned()
    return await asyncio.to_thread(read)


def today(env: Environment) -> str:
    return time.strftime("%Y-%m-%d", time.localtime(env.options.clock.now()))


def recorded_briefing(rows: list[Row]) -> Briefing | None:
    """The latest. A run of format 1 has none."""
    return next((row.read(Briefing) for row in reversed(rows) if row.kind == Briefing.kind), None)
