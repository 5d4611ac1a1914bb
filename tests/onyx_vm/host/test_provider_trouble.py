"""Where a provider's failure goes, seen through the `onyx` command."""

import PIL.Image
from support.server import Failure, Raw

from onyx_vm.model.records import ModelCall, ModelRequest

CATCHING = """
    @program
    async def main() -> list[str]:
        results = []
        for _ in range(3):
            try:
                results.append(await run(prompt="Go", tools=[]))
            except AgentError:
                results.append("lost")
        return results
"""


def test_a_revoked_key_suspends_the_run_and_uses_up_no_work(project, server):
    server.script = ["one", Failure(401, "revoked")]
    stopped = project.run(CATCHING)
    assert (stopped.code, stopped.error["type"], server.count) == (3, "KeyRefused", 2)
    server.script = ["two", "three"]
    assert project.onyx("resume", "last", "--json").result == ["one", "two", "three"]


def test_a_list_of_models_falls_back_and_the_trace_says_so(project, server, home):
    server.configure(home, models=("first", "second"))
    server.script = lambda seen: Failure(402, "no credit") if seen.model == "first" else seen.model
    source = """
        @program
        async def main() -> list[str]:
            return [await run(n, prompt="Go", model=["test/first", "second"], temperature=0.2) for n in "ab"]
    """
    assert project.run(source).result == ["second", "second"]
    assert [(each.model, each.body["temperature"]) for each in server.requests] == [
        (name, 0.2) for name in ("first", "second", "second")
    ]
    assert project.onyx("trace", "last").out.count("fell back to test/second") == 2
    assert "no credit" in project.onyx("trace", "last", "main/a").out


def test_a_stalled_server_is_left_and_the_probe_is_in_the_bill(project, server, home):
    server.configure(home, models=("first", "second"))
    server.script = lambda seen: Raw(b"", stall=True) if seen.model == "first" else seen.model
    source = """
        @program
        async def main() -> str:
            return await run(prompt="Go", model=["first", "second"], tools=[])
    """
    assert project.run(source).result == "second"
    asked = [row.read(ModelRequest) for row in project.rows("last", ModelRequest.kind)]
    assert [(each.model, each.purpose) for each in asked] == [
        ("test/first", "turn"),
        ("test/first", "probe"),
        ("test/second", "turn"),
    ]
    assert len(project.rows("last", ModelCall.kind)) == 3


def test_a_role_that_is_not_configured_falls_back_and_check_notes_it(project, server):
    source = """
        @program
        async def inner() -> str:
            return await run(prompt="Go")

        @program
        async def main() -> list[str]:
            return [await run(prompt="Go", model="critic"), await run(inner(), model=["cheap"])]
    """
    done = project.run(source)
    assert done.result == ["ok", "ok"]
    assert [done.err.count(f"role {name!r} is not under [roles]") for name in ("critic", "cheap")] == [1, 1]
    checked = project.onyx("check")
    assert checked.code == 0, checked
    assert "main.program.py:8: note: The role 'critic'" in checked.err and "'cheap'" in checked.err
    assert "Unknown model" in project.onyx("run", "main", "--model", "critic").err


def test_a_misspelt_model_is_refused_before_anything_is_spent(project, server):
    source = """
        @program
        async def main() -> list[str]:
            return [await run(prompt="Go"), await run(prompt="Go", model="sonet")]
    """
    refused, checked = project.run(source), project.onyx("check")
    assert (refused.code, checked.code, server.count) == (2, 1, 0)
    for said in (refused.out + refused.err, checked.out):
        assert "main.program.py:4" in said and "Did you mean a model of the sonnet family?" in said


def test_a_bad_image_fails_only_its_agent(project, server):
    PIL.Image.new("RGB", (400, 9000)).save(project.path / "tall.png")
    (project.path / "cut.png").write_bytes((project.path / "tall.png").read_bytes()[:200])
    source = """
        @program
        async def main() -> list[str]:
            try:
                failure = await run(prompt="Look", images=["cut.png"])
            except AgentError as error:
                failure = str(error)
            return [failure, await run(prompt="Look", images=["tall.png"])]
    """
    failure, answer = project.run(source).result
    assert "cut.png is a damaged" in failure and (answer, server.count) == ("ok", 1)
