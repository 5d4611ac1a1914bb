"""A replay calls the program's own functions as the saved run did, and `approve=` among them."""

import pytest
from support.server import call

from onyx_vm.testing import replay, save_run

SOURCE = """
seen = []

async def count() -> str:
    "Count the files."
    return (await sh("ls | wc -l")).stdout

async def careful(call):
    seen.append(call.arguments["command"])
    if "rm" in call.arguments["command"]:
        return "Keep it."
    return (await sh(["test", "-n", call.arguments["command"]])).code == 0

@program
async def main() -> list[str]:
    await run(prompt="Go", tools=["shell", "glob", count], approve=careful)
    return seen
"""


def test_approve_is_asked_again_and_must_answer_the_same(project, server, monkeypatch):
    lines = ["touch a", "rm a", "touch b"]
    server.script = [
        call("glob", pattern="*"),
        *(call("shell", command=line) for line in lines),
        call("count"),
        "Done.",
    ]
    assert project.run(SOURCE).result == lines
    monkeypatch.chdir(project.path)
    save_run("last", "new/saved.json")
    ran = replay("new/saved.json")
    assert ran.result == lines and not (ran.workspace / "b").exists()
    project.write("main", SOURCE.replace('"Keep it."', "True"))
    with pytest.raises(AssertionError, match="What approve= returned"):
        replay("new/saved.json")
