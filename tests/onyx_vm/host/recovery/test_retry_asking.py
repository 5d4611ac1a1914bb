"""A retry's question at a terminal and through MCP, and what it does not ask about."""

import os
import subprocess

import pytest
from mcp import Client, StdioServerParameters
from support.project import ONYX
from support.terminal import Terminal

SOURCE = """
    @program
    async def main() -> None:
        await sh("cat code.txt > copy", name="one")
        await sh("wc code.txt", name="two")
"""


@pytest.fixture(autouse=True)
def program(project):
    project.write("code.txt", "old")
    project.write("main", SOURCE)


def ran(project):
    return [row.step for row in project.rows("last", "began")]


def test_at_a_terminal_it_is_answered_for_all_or_by_step(project):
    def answer(*lines):
        project.write("code.txt", " ".join(lines))
        with Terminal(project.path, "retry", "last") as terminal:
            for count, line in enumerate(lines):
                terminal.wait(lambda count=count: terminal.raw.count("] > ") > count)
                terminal.enter(line)
            return terminal.exit_status(), terminal.text

    project.onyx("run", "main", "--id", "first")
    status, text = answer("perhaps", "stop")
    assert (status, text.count("main/one"), project.record().id) == (2, 1, "first") and "--redo-stale" in text
    status, text = answer("keep")
    assert (status, ran(project)) == (0, []) and "Changed 1 file" not in text
    assert answer("choose", "no", "yes")[0] == 0 and ran(project) == ["main/two"]
    status, text = answer("redo")
    assert (status, ran(project)) == (0, ["main/one", "main/two"]) and "Changed 1 file: copy." in text
    assert (project.path / "copy").read_text() == "redo"


@pytest.mark.anyio
async def test_through_mcp_it_is_answered_by_arguments(project):
    command = StdioServerParameters(command=ONYX, args=["mcp"], cwd=project.path, env={**os.environ})
    async with Client(command) as client:

        async def retry(**answers):
            project.write("code.txt", str(answers))
            return await client.call_tool("retry", {"run": "last", **answers})

        await client.call_tool("run_program", {"program": "main"})
        asked = await retry()
        text = asked.content[0].text
        assert asked.is_error and all(word in text for word in ("code.txt", "main/two", "redo_stale=true"))
        assert "--keep" not in text
        for answers, steps in (
            ({"keep": True}, []),
            ({"keep": True, "redo": ["two"]}, ["main/two"]),
            ({"redo_stale": True}, ["main/one", "main/two"]),
        ):
            assert "completed" in (await retry(**answers)).content[0].text and ran(project) == steps


def test_output_through_a_pipeline_is_onyxs_own(project):
    def piped(words, log):
        line = f"set -o pipefail; '{ONYX}' {words} 2>&1 | cat | tee {log}"
        return subprocess.run(["bash", "-c", line], cwd=project.path, stdin=subprocess.DEVNULL).returncode

    assert piped("run main", "first.txt") == 0
    assert piped("retry last", "second.txt") == 0 and ran(project) == []
