"""What the main agent has that no other does: two tools and two skills."""

from typing import Annotated

from msgspec import Meta

from harness.confinement.workspace import Workspace
from harness.errors import HarnessError, ToolError
from harness.learned.folders import CHAT
from harness.tools.base import Tool, tool
from onyx_vm.chat.session import Session
from onyx_vm.chat_skills import add_chat_skills
from onyx_vm.service import MainAgent
from onyx_vm.source.confined import ConfinedSources
from onyx_vm.source.loader import locate

MAIN = f"{CHAT}/main"


def main_agent(session: Session) -> MainAgent:
    add_chat_skills()
    return MainAgent(MAIN, lambda workspace: _tools(session, workspace))


def _tools(session: Session, workspace: Workspace) -> list[Tool]:
    def check(program: Annotated[str, Meta(description="The program's path or name.")]) -> str:
        """Find a program's mistakes without running it: syntax, forbidden constructs, imports and types."""
        from onyx_vm.check import problems_in

        sources = ConfinedSources(workspace)
        try:
            sources.add(locate(program, workspace.root)[0])
            problems = problems_in(sources)
        except HarnessError as error:
            raise ToolError(str(error)) from None
        return "\n".join(f"InvalidProgram: {problem}" for problem in problems) or "No mistakes were found."

    async def runs() -> str:
        """The agents and programs at work in the background, with what each is doing and has cost."""
        return "\n".join("".join(text for text, _ in line) for line in session.steps_at_work())

    return [tool(check, read_only=True), tool(runs, read_only=True)]
