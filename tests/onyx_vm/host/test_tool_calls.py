"""`tool()`: a program calls one of the agents' tools itself."""

import json
import sys

from support import ROOT
from support.cluster import gate, lines
from support.project import wait_until


def test_a_call_that_a_crash_cut_short_is_not_made_again(project):
    project.write(
        "main",
        f"""
        @program
        async def main() -> str:
            return await tool("shell", command="echo once >> effects; {gate("open")}")
        """,
    )
    process = project.start("run", "main")
    wait_until(lambda: lines(project))
    process.kill()
    process.wait()
    (project.path / "open").touch()
    error = project.onyx("resume", "last", "--json").error
    assert error["type"] == "CommandInterrupted" and "the tool shell" in error["message"]
    assert lines(project) == ["once"]


def test_a_result_that_a_server_marks_as_an_error_raises(project, home, server):
    script = json.dumps(str(ROOT / "tests/support/mcp_server.py"))
    server.configure(home, f"[mcp.faulty]\ncommand = {json.dumps(sys.executable)}\nargs = [{script}]")
    source = "\n@program\nasync def main() -> str:\n    return await tool('faulty__header', name='absent')"
    assert project.run(source).error["type"] == "ToolFailed"
