"""What a call can see and change, as far as that is known before it runs."""

import os
import re
from dataclasses import dataclass, replace
from typing import Any

from harness.confinement.policy import real_path
from harness.confinement.workspace import Workspace
from harness.tools.base import Tool
from onyx_vm.model import protocol
from onyx_vm.model.records import Sight


@dataclass(frozen=True, slots=True)
class Access:
    sight: Sight
    path: str
    """Absolute: the file, the folder that is searched, or where a command starts."""
    writes: bool = False
    text: str = ""
    """A search's pattern, or a command."""
    online: bool = False
    lasts: bool = False
    """See `Looked`."""


def of_command(workspace: Workspace, body: protocol.Sh) -> Access:
    text = body.command if isinstance(body.command, str) else " ".join(body.command)
    text = " ".join([text, *(body.env or {}).values()])
    return Access(
        Sight.TREE,
        _absolute(workspace, body.cwd or "."),
        True,
        text,
        body.has_credential or (_is_online(workspace) and body.net is not False),
    )


def _of_anything(workspace: Workspace, text: str = "") -> Access:
    return Access(Sight.TREE, str(workspace.cwd), bool(workspace.writable), text, _is_online(workspace))


def of_whole_agent(workspace: Workspace) -> Access:
    return replace(_of_anything(workspace), lasts=True)


def of_file(workspace: Workspace, path: str, sight: Sight = Sight.FILE) -> Access:
    return Access(sight, _absolute(workspace, path), writes=sight is Sight.NOTHING)


def of_request(workspace: Workspace, body: protocol.File) -> Access:
    if body.action == "glob":
        fixed = os.path.dirname(re.split(r"[*?\[{]", body.path)[0])
        return Access(Sight.NAMES, _absolute(workspace, fixed), text=os.path.basename(body.path))
    return of_file(workspace, body.path, Sight.NOTHING if body.changes_workspace else Sight.FILE)


def of_tool(workspace: Workspace, tool: Tool, arguments: dict[str, Any]) -> Access | None:
    """None if it has nothing to do with the workspace. A tool that is not known here may do anything."""
    path, pattern = str(arguments.get("path", ".")), str(arguments.get("pattern", ""))
    if sight := _FILE_TOOLS.get(tool.name):
        return Access(sight, _absolute(workspace, path), not tool.read_only, pattern)
    if tool.read_only:
        return of_file(workspace, path) if "path" in arguments else None
    anything = _of_anything(workspace, str(arguments.get("command", "")))
    # Any other, such as that of an MCP server, has its own network and credentials.
    return anything if tool.name == "shell" else replace(anything, online=True)


_FILE_TOOLS = {"write_file": Sight.NOTHING, "edit_file": Sight.FILE, "grep": Sight.LINES, "glob": Sight.NAMES}


def _is_online(workspace: Workspace) -> bool:
    return workspace.net or bool(workspace.hosts)


def _absolute(workspace: Workspace, path: str) -> str:
    try:
        return real_path(path, workspace.cwd)
    except (OSError, ValueError):
        return "/"  # The call itself says what is wrong with it.
