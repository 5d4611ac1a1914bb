"""Puts an agent's system prompt together, and gives it a folder's instructions when it first goes there."""

import dataclasses
import os
import re
from collections.abc import Callable
from typing import Any

from harness import system_prompt
from harness.confinement.workspace import Workspace
from harness.instructions import Instructions, folders_above, heading, render
from harness.messages import Entry, Summary, ToolResult
from harness.system_prompt import WORKSPACE_TOOLS
from harness.tools.base import Tool, ToolOutput
from onyx_vm.host.agents.agent_files import AgentFile
from onyx_vm.model.protocol import RunAgent
from onyx_vm.model.records import Briefing

MAX_COMMAND_WORDS = 200


def system_for(
    body: RunAgent,
    file: AgentFile | None,
    briefing: Briefing,
    workspace: Workspace,
    tools: list[Tool],
    added: str,
) -> str:
    """`added` is what its tools bring, such as the list of skills."""
    names = {tool.name for tool in tools}
    own = [text for text in (file.prompt if file else None, body.system) if text is not None]
    parts = own or [system_prompt.ROLE if tools else ""]
    if WORKSPACE_TOOLS.isdisjoint(names):
        return "\n\n".join(filter(None, [*parts, added]))
    parts.append(system_prompt.RULES)
    if body.instructions:
        parts.append(render(briefing.instructions, folders_above(workspace, ".") or ["."]))
    # The memory tool brings the project's notes itself, as they are now.
    if briefing.notes and body.memory is not False and "memory" not in names:
        parts.append(f"# Notes on this project\n\n{briefing.notes}")
    parts += [added, system_prompt.situation(workspace, names, briefing.date)]
    return "\n\n".join(filter(None, parts))


class FolderInstructions:
    """Adds a folder's instructions to the result of the first call that names a path in it."""

    def __init__(
        self, instructions: Instructions, workspace: Workspace, entries: Callable[[], list[Entry]]
    ) -> None:
        self._texts = {folder: text for folder, text in instructions.items() if folder != "."}
        if self._texts:
            for in_prompt in folders_above(workspace, "."):
                self._texts.pop(in_prompt, None)
        self._workspace, self._entries = workspace, entries
        self._given: dict[str, int] = {}
        """By folder, how many entries the session had. Calls of one reply run before any is recorded."""

    def attach(self, tool: Tool) -> Tool:
        async def call(arguments: dict[str, Any]) -> str | ToolOutput:
            output = await tool.function(arguments)
            if not (text := self._new_for(arguments)):
                return output
            output = ToolOutput(output) if isinstance(output, str) else output
            return dataclasses.replace(output, text=f"{output.text}\n\n{text}")

        if self._texts and tool.name in WORKSPACE_TOOLS:
            return dataclasses.replace(tool, function=call)
        return tool

    def _new_for(self, arguments: dict[str, Any]) -> str:
        words = re.findall(r"[\w./@+-]+", str(arguments.get("command", "")))[:MAX_COMMAND_WORDS]
        path = str(arguments.get("path", "."))
        paths = dict.fromkeys(
            [path, *(os.path.join(path, str(arguments.get(key, ""))) for key in ("glob", "pattern")), *words]
        )
        folders = dict.fromkeys(each for named in paths for each in folders_above(self._workspace, named))
        new = [folder for folder in folders if folder in self._texts and not self._is_known(folder)]
        self._given |= dict.fromkeys(new, len(self._entries()))
        return render(self._texts, new)

    def _is_known(self, folder: str) -> bool:
        """Judged by the session, so that it holds after a resume, and not after a compaction."""
        entries = self._entries()
        for at in reversed(range(len(entries))):
            entry = entries[at]
            if self._given.get(folder, -1) > at:
                return True
            if isinstance(entry, Summary):
                return False
            if isinstance(entry, ToolResult) and f"\n{heading(folder)}\n" in entry.text:
                return True
        return False
