"""An MCP server with tools that misbehave. With an argument, it serves HTTP on that listening descriptor."""

import os
import sys
import time

import anyio
import uvicorn
from mcp.server import MCPServer
from mcp.server.mcpserver import Context
from mcp.types import ToolAnnotations

server = MCPServer("faulty")


@server.tool(annotations=ToolAnnotations(read_only_hint=True))
def pid() -> int:
    return os.getpid()


@server.tool(name="about.me")
def about() -> dict:
    return {"cwd": os.getcwd(), "env": dict(os.environ)}


@server.tool()
def header(name: str, context: Context) -> str:
    return context.headers[name]


@server.tool()
def die() -> None:
    os._exit(1)


@server.tool()
async def slow() -> None:
    await anyio.sleep_forever()


@server.tool()
async def freeze() -> None:
    time.sleep(600)


if __name__ == "__main__":
    if sys.argv[1:]:
        uvicorn.run(server.streamable_http_app(), fd=int(sys.argv[1]), log_level="error")
    else:
        server.run()
