"""Serves the tools over standard input and output."""

import functools
import inspect
from collections.abc import Awaitable, Callable
from importlib.metadata import version
from typing import Any

from mcp.server import MCPServer
from mcp.types import CallToolResult, TextContent, ToolAnnotations

from harness.errors import HarnessError
from harness.redaction import redact
from onyx_vm.mcp_server.owner import Owner
from onyx_vm.mcp_server.tools import Tools

_READ_ONLY = ("authoring_guide", "list_", "describe_", "check_", "read_", "wait")
_INSTRUCTIONS = (
    "Onyx runs typed, sandboxed, durable Python programs that orchestrate agents, in {workspace}. To write "
    "one, read authoring_guide, then write_program, run_program and wait. The user has set the budget for "
    "all runs together ({budget}) and the permissions ({flags}), and you cannot change them."
)


def build(owner: Owner) -> MCPServer:
    flags = " ".join(owner.permissions.flags()) or "the workspace alone, and no network"
    told = _INSTRUCTIONS.format(workspace=owner.onyx.workspace, budget=owner.ceiling.limit, flags=flags)
    server = MCPServer("onyx", instructions=told, version=version("onyx-vm"), log_level="WARNING")
    tools = Tools(owner)
    for name in vars(Tools):
        if not name.startswith("_"):
            method = getattr(tools, name)
            server.add_tool(
                _served(method),
                description=" ".join((inspect.getdoc(method) or "").split()),
                annotations=ToolAnnotations(read_only_hint=name.startswith(_READ_ONLY)),
                structured_output=False,
            )
    return server


def _served(method: Callable[..., Awaitable[str]]) -> Callable[..., Awaitable[CallToolResult]]:
    @functools.wraps(method)
    async def call(**arguments: Any) -> CallToolResult:
        try:
            text, failed = await method(**arguments), False
        except (HarnessError, OSError) as error:
            text, failed = str(error), True
        return CallToolResult(content=[TextContent(type="text", text=redact(text))], is_error=failed)

    return call
