"""Which tools an agent gets. Each family of tools is imported when it is first asked for."""

from __future__ import annotations

import asyncio
import dataclasses
import logging
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from harness.errors import ConfigError, ToolError
from harness.meter import Meter, unmetered
from harness.system_prompt import WORKSPACE_TOOLS
from harness.tools.settings import ImageSettings, WebSettings, mcp_servers

if TYPE_CHECKING:
    from harness.config import Settings
    from harness.confinement.workspace import Workspace
    from harness.learned.folders import Project
    from harness.learning.transcripts import Transcripts
    from harness.providers.catalog import Models
    from harness.tools.base import Tool, ToolOutput
    from harness.tools.connectors import Connector

RESTART_SECONDS = 300

# These stay inside the policy of a read agent's workspace, though they are not read_only.
_FOR_READERS = ("shell", "memory")
_SET_UP = {
    "web_search": "Set `search` under [web] in config.toml.",
    "generate_image": "Set `model` and `price` under [images] in config.toml.",
    "skill": "There are no skills: see docs/skills.md.",
    "kb_search": "Nothing is indexed: run `onyx kb add PATH`.",
}


def _is_of_skills(name: str) -> bool:
    return name.partition("_")[0] == "skill" and "__" not in name


def _knowing_secrets(tool: Tool, workspace: Workspace) -> Tool:
    """Any tool may be the first to repeat what a `.env` file holds, or to be given its marker."""

    async def call(arguments: dict[str, Any]) -> str | ToolOutput:
        if workspace.env_files.is_stale:
            await asyncio.to_thread(workspace.env_files.refresh, str(workspace.cwd))
        return await tool.function(arguments)

    return dataclasses.replace(tool, function=call)


class Toolbox:
    """One for a run. It owns the connections to MCP servers, so close it."""

    def __init__(
        self,
        settings: Settings,
        models: Models,
        transcripts: Callable[[], Transcripts] | None = None,
        project_at: Callable[[Path], Project] | None = None,
    ) -> None:
        """`transcripts` gives what the learning tools read, and `project_at` where a folder's lessons are."""
        self._transcripts, self._project_at = transcripts, project_at
        self._projects: dict[Path, Project] = {}
        self._settings = settings
        self._models = models
        self._web = settings.section("web", WebSettings)
        self._images = settings.section("images", ImageSettings)
        self._servers = mcp_servers(settings)
        if self._images.model and (provider := self._images.model.partition("/")[0]) not in models.vendors:
            raise ConfigError(f"[images] in config.toml names the provider {provider!r}, which is not known.")
        self._connectors: dict[str, Connector] = {}
        self._left_out_until: dict[str, float] = {}

    async def select(
        self,
        workspace: Workspace,
        names: Sequence[str] | None = None,
        *,
        read_only: bool = False,
        meter: Meter | None = None,
        agent: str | None = None,
        memory: bool = False,
        skills: bool | None = None,
    ) -> list[Tool]:
        """The named tools, or all that apply here. `SERVER__*` names all the tools of an MCP server,
        and `*` all that apply. With `skills`, any agent that works on files can load the user's skills,
        and with `skills=False` only one that names their tools.

        Raises ConfigError for a name that is unknown or not available, and ToolError if the server
        behind a name cannot start.
        """
        meter = meter or unmetered
        if read_only:
            workspace = workspace.narrow(read_only=True)
        tools: list[Tool] = []
        for name in ["*"] if names is None else names:
            if name == "*":
                tools += [*self._built_in(workspace, meter, agent), *await self._of_all_servers(workspace)]
            else:
                tools += await self._named(name, workspace, meter, agent)
        if memory:
            tools += await self._named("memory", workspace, meter, agent)
        if skills is False:
            tools = [tool for tool in tools if not _is_of_skills(tool.name) or tool.name in (names or ())]
        elif skills and any(tool.name in WORKSPACE_TOOLS for tool in tools):
            from harness.skills.tool import listed_skills, skill_tools

            project = self._project(workspace)
            if any(skill.origin != "built-in" for skill in listed_skills(project, agent)):
                tools += skill_tools(workspace, project, agent)[:1]
        chosen = {tool.name: tool for tool in tools}
        for name, tool in list(chosen.items()):
            if read_only and not (tool.read_only or name in _FOR_READERS):
                if names and name in names:
                    raise ConfigError(f'A read agent cannot have the tool {name!r}. Use type="general".')
                del chosen[name]
        return [_knowing_secrets(tool, workspace) for tool in chosen.values()]

    def instructions(self, workspace: Workspace, tools: Sequence[Tool], *, agent: str | None = None) -> str:
        """What these tools add to the system prompt."""
        names = {tool.name for tool in tools}
        parts = []
        if "skill" in names:
            from harness.skills.tool import skills_index

            parts.append(skills_index(self._project(workspace), agent))
        if "memory" in names:
            from harness.memory.tool import memory_prompt

            parts.append(memory_prompt(self._project(workspace), agent))
        return "\n\n".join(filter(None, parts))

    async def aclose(self) -> None:
        await asyncio.gather(*(connector.aclose() for connector in self._connectors.values()))

    def _project(self, workspace: Workspace) -> Project:
        from harness.learned.folders import Project

        if workspace.root not in self._projects:
            self._projects[workspace.root] = (self._project_at or Project.at)(workspace.root)
        return self._projects[workspace.root]

    def _built_in(self, workspace: Workspace, meter: Meter, agent: str | None) -> Iterator[Tool]:
        from harness.tools.files import file_tools
        from harness.tools.search import search_tools

        yield from file_tools(workspace)
        yield from search_tools(workspace)
        from harness.tools.shell import shell_tool

        yield shell_tool(workspace)
        if workspace.net or workspace.hosts:
            from harness.tools.web import web_tools

            yield from web_tools(workspace, self._web)
        if self._images.model:
            from harness.tools.images import image_tool

            yield image_tool(workspace, self._images, self._models, meter)
        from harness.skills.tool import skill_tools

        yield from skill_tools(workspace, self._project(workspace), agent)
        from harness.knowledge.tool import knowledge_tools

        yield from knowledge_tools(workspace, self._settings, meter)

    async def _named(self, name: str, workspace: Workspace, meter: Meter, agent: str | None) -> list[Tool]:
        server, separator, rest = name.partition("__")
        if separator and server in self._servers:
            offered = await self._connector(server, workspace).tools()
            if rest == "*":
                return offered
            family = iter(offered)
        elif name == "memory":
            from harness.memory.tool import memory_tool

            return [memory_tool(self._project(workspace), agent)]
        elif name.startswith("learn_"):
            from harness.learning.passes import Learner
            from harness.learning.settings import LearningSettings

            settings = LearningSettings.of(self._settings)
            transcripts = self._transcripts() if self._transcripts else None
            family = iter(
                Learner(self._project(workspace), settings, self._models, meter, transcripts).tools()
            )
        else:
            family = self._built_in(workspace, meter, agent)
        known = []
        for tool in family:
            if tool.name == name:
                return [tool]
            known.append(tool.name)
        if name in ("web_fetch", "web_search") and not workspace.net:
            raise ConfigError(workspace.note(f"The tool {name!r} needs the network.", workspace.net_flag()))
        if name in _SET_UP:
            raise ConfigError(f"The tool {name!r} is not set up. {_SET_UP[name]}")
        known += ["memory", *(f"{server}__*" for server in self._servers)]
        raise ConfigError(f"No tool is named {name!r}. There are: {', '.join(known)}.")

    async def _of_all_servers(self, workspace: Workspace) -> list[Tool]:
        """A server that nobody asked for by name must not stop the run, nor hold up each new agent."""
        connectors = [
            self._connector(name, workspace) for name in self._servers if not self._is_left_out(name)
        ]
        for connector in connectors:
            connector.start()
        tools = []
        for connector in connectors:
            server = connector.name
            try:
                tools += await connector.tools()
            except ToolError as error:
                if not self._is_left_out(server):
                    logging.getLogger(__name__).warning("%s Agents go on without its tools.", error)
                    self._left_out_until[server] = time.monotonic() + RESTART_SECONDS
        return tools

    def _is_left_out(self, server: str) -> bool:
        return time.monotonic() < self._left_out_until.get(server, 0)

    def _connector(self, server: str, workspace: Workspace) -> Connector:
        if server not in self._connectors:
            from harness.tools.connectors import Connector

            self._connectors[server] = Connector(server, self._servers[server], workspace.grants.untrusted)
        return self._connectors[server]
