"""Does what each conformance scenario asks of a client, through the Toolbox and a configuration alone."""

import asyncio
import contextlib
import json
import os
import sys
import tempfile
import urllib.request
import webbrowser
from pathlib import Path

from harness.config import Settings
from harness.confinement.workspace import Workspace
from harness.providers.catalog import Models
from harness.toolbox import Toolbox


class ConsentingUser(webbrowser.BaseBrowser):
    """The suite's sign-in page asks nothing, and only redirects."""

    def open(self, url, new=0, autoraise=True):
        urllib.request.urlopen(url).close()
        return True


def calls_for(tools, context):
    if os.environ["MCP_CONFORMANCE_SCENARIO"] == "json-schema-ref-no-deref":
        return []  # Its server only lists.
    if "toolCalls" in context:
        return [(tools[f"s__{call['name']}"], call["arguments"]) for call in context["toolCalls"]]
    if echo := tools.get("s__json_schema_echo"):
        return [(echo, {"schema": tools["s__json_schema_2020_12_tool"].schema})]
    return [(tool, {"a": 2, "b": 3} if name == "s__add_numbers" else {}) for name, tool in tools.items()]


async def main(url, folder):
    context = json.loads(os.environ.get("MCP_CONFORMANCE_CONTEXT", "{}"))
    client = {key: context[key] for key in ("issuer", "client_id", "client_secret") if key in context}
    settings = Settings(mcp={"s": {"url": url, "oauth": client or True}})
    async with contextlib.aclosing(Toolbox(settings, Models(settings))) as box:
        tools = {tool.name: tool for tool in await box.select(Workspace(folder), ["s__*"])}
        calls = [tool.function(arguments) for tool, arguments in calls_for(tools, context)]
        outcomes = await asyncio.gather(*calls, return_exceptions=True)
    print(*outcomes, sep="\n")
    return any(isinstance(outcome, Exception) for outcome in outcomes)


if __name__ == "__main__":
    webbrowser.register("user", ConsentingUser, preferred=True)
    with tempfile.TemporaryDirectory() as home:
        os.environ["ONYX_HOME"] = home
        sys.exit(asyncio.run(main(sys.argv[1], Path.cwd())))
