import asyncio
import json
from unittest.mock import Mock

import pytest
from support.journals import stored_bytes
from support.project import wait_until
from support.server import Failure, Reply, call, finish

from onyx_vm.host.agents import shared
from onyx_vm.service import Onyx


def test_a_typed_agent_uses_tools_and_is_corrected(project, server):
    (project.path / "notes.txt").write_text("the risk is high")
    server.script = [call("read_file", path="notes.txt"), finish({"risk": "huge"}), finish({"risk": "high"})]
    done = project.run("""
        from typing import Literal
        class Verdict(BaseModel):
            risk: Literal["low", "high"]
        @program
        async def main() -> Verdict:
            return await run("judge", prompt=lambda: "Judge it", output=Verdict)
    """)
    assert done.result == {"risk": "high"}
    assert "the risk is high" in server.requests[1].last
    assert "risk" in server.requests[2].last and "'low' or 'high'" in server.requests[2].last
    assert done.json["cost_usd"] == float(server.billed)


def test_the_programs_own_validators_judge_the_output(project, server):
    server.script = ['{"n": 3}', '```json\n{"n": 4}\n```']
    done = project.run("""
        from pydantic import field_validator
        class Even(BaseModel):
            n: int
            @field_validator("n")
            @classmethod
            def even(cls, n):
                assert n % 2 == 0, "must be even"
                return n
        @program
        async def main() -> int:
            return (await run(prompt="A number", output=Even, tools=[])).n
    """)
    assert done.result == 4
    assert server.requests[0].schema and not server.requests[0].tools
    assert "must be even" in server.requests[1].last


def test_each_way_to_fail_has_its_error_and_line(project, server):
    def script(seen):
        return {
            "blocked": call("give_up", kind="blocked", reason="no access"),
            "failed": call("give_up", kind="failed", reason="too hard"),
            "steps": call("glob", pattern=f"*{seen.turn}"),
            "wrong": finish("words"),
            "slow": Reply("late", delay=100),
            "refused": Failure(400, "bad request"),
            "repeats": call("glob", pattern="*"),
        }.get(seen.prompt)

    server.script = script
    done = project.run("""
        async def attempt(prompt, **options):
            try:
                await run(prompt=prompt, **options)
            except AgentError as error:
                return f"{type(error).__name__} {error.file}:{error.line}"
        @program
        async def main() -> list[str]:
            return await asyncio.gather(
                attempt("blocked"), attempt("failed"), attempt("steps", max_steps=2),
                attempt("wrong", output=int), attempt("slow", timeout=0.5), attempt("refused"),
                attempt("poor", budget=0.00001), attempt("repeats"))
    """)
    kinds = "Blocked Failed StepLimitExceeded Failed Timeout Failed BudgetExceeded Failed".split()  # noqa: SIM905
    assert [each.removeprefix("Agent") for each in done.result] == [
        f"{kind} main.program.py:4" for kind in kinds
    ]


def test_an_uncaught_error_shows_only_the_programs_code(project, server):
    server.script = [call("give_up", kind="blocked", reason="no access")]
    done = project.run("""
        @program
        async def main() -> None:
            await asyncio.gather(
                sleep(1000),
                run("worker", prompt="Go"),
            )
    """)
    assert done.code == 1
    assert done.error | {"traceback": ""} == {
        "type": "AgentBlocked",
        "message": "no access",
        "file": "main.program.py",
        "line": 6,
        "step": "main/worker",
        "traceback": "",
    }
    assert 'run("worker", prompt="Go")' in done.err and "onyx_vm" not in done.err


def test_a_notify_reaches_an_agent_that_was_about_to_finish(project, server):
    async def script(seen):
        if seen.turn == 0:
            (project.path / "asked").touch()
            while not (project.path / "sent").exists():
                await asyncio.sleep(0.01)
        return f"saw {seen.last}"

    server.script = script
    done = project.run("""
        @program
        async def main() -> list[str]:
            handle = await spawn("worker", prompt="Go")
            while not await files.glob("asked"):
                await sleep(0.01)
            await handle.notify("also this")
            await files.write("sent", "")
            result = await handle.result()
            try:
                await handle.notify("too late")
            except OrchestrationError as error:
                return [result, str(error)]
    """)
    assert done.result == ["saw also this", "main/worker has ended, so it cannot be notified."]


def test_functions_are_tools_that_may_run_agents_with_one_slot(project, server):
    def script(seen):
        if seen.prompt == "Outer":
            return [call("lookup", count="many"), call("lookup", count=2), seen.last][seen.turn]
        return f"inner {seen.prompt}"

    server.script = script
    done = project.run(
        """
        @program
        async def main() -> str:
            async def lookup(count: int) -> dict:
                "Look it up."
                return {"found": await run(prompt=str(count), tools=[])}
            return await run(prompt="Outer", tools=[lookup, "grep"])
        """,
        "--max-agents=1",
    )
    assert json.loads(done.result) == {"found": "inner 2"}
    assert set(server.requests[0].tools) == {"lookup", "grep", "give_up"}
    assert "count" in server.requests[1].last


def test_follow_up_continues_a_conversation_also_after_a_failure(project, server):
    server.script = ["one", call("give_up", kind="failed", reason="no"), "three", "fresh"]
    done = project.run("""
        @program
        async def main() -> list[str]:
            first = await run("a", prompt="1", follow_up=True)
            try:
                await run("a", prompt="2", follow_up=True)
            except AgentError:
                pass
            return [first, await run("a", prompt="3", follow_up=True), await run("a", prompt="4")]
    """)
    assert done.result == ["one", "three", "fresh"]
    assert [seen.users for seen in server.requests[2:]] == [["1", "2", "3"], ["4"]]


@pytest.mark.anyio
async def test_an_old_conversation_is_read_back_from_the_journal(project, server, monkeypatch):
    source = """
        @program
        async def main() -> None:
            for turn in "ab":
                for number in range(40):
                    await run(f"n{number}", prompt=f"{turn}{number}", follow_up=True, tools=[])
    """
    project.write("main", source)
    monkeypatch.setattr(shared, "read_rows", reads := Mock(wraps=shared.read_rows))
    with Onyx(project.path) as onyx:
        assert (await onyx.run("main")).status == "completed"
    assert reads.call_count == 40
    assert [seen.users for seen in server.requests[40:]] == [[f"a{n}", f"b{n}"] for n in range(40)]


def test_max_agents_bounds_the_fan_out_in_order(project, server):
    server.script = lambda seen: Reply("ok", delay=0.02)
    source = """
        @program
        async def main() -> None:
            await asyncio.gather(*(run(prompt=str(n), tools=[]) for n in range(20)))
    """
    assert project.run(source, "--max-agents=1").code == 0
    assert server.peak == 1
    assert [seen.prompt for seen in server.requests] == [str(n) for n in range(20)]


def test_models_by_call_role_run_and_caller(project, server, home):
    server.configure(home, '[roles]\nfast = "test/small"', models=("model", "small", "other", "flag"))
    source = """
        @program
        async def child() -> None:
            await run(prompt="child")
            await run(prompt="child deep", model="deep")
            await run(prompt="child fast", model="fast")
        @program
        async def main() -> None:
            await run(prompt="plain")
            await run(prompt="named", model="test/model")
            await run(child(), model="test/other")
    """
    assert project.run(source, "--model", "test/flag").code == 0
    assert [seen.model for seen in server.requests] == ["flag", "model", "other", "other", "small"]


def test_agent_files_of_both_kinds(project, server, home):
    server.configure(home, '[roles]\nfast = "test/small"', models=("model", "small"))
    project.write(".onyx/agents/critic.md", "---\ndescription: Finds faults\ntools: [grep]\n---\nBe harsh.")
    path = project.write(".claude/agents/x.md", "")
    text = "---\nname: scout\ndescription: a: b\ntools: Read, WebFetch, TodoWrite\nmodel: haiku\n---\nLook."
    path.write_bytes(b"\xef\xbb\xbf" + text.replace("\n", "\r\n").encode())
    done = project.run("""
        @program
        async def main() -> None:
            for kind in ("critic", "scout", "nobody"):
                await run(prompt="Go", type=kind)
    """)
    critic, scout = server.requests
    assert critic.system.startswith("Be harsh.") and set(critic.tools) == {"grep", "memory", "give_up"}
    assert (scout.model, set(scout.tools)) == ("small", {"read_file", "memory", "give_up"})
    assert "critic, scout" in done.error["message"]


def test_permissions_narrow_for_one_agent(project, server):
    (project.path / "sub").mkdir()
    writes = [
        call("shell", command="touch ../outside inside"),
        call("write_file", path="../other", content=""),
    ]
    server.script = lambda seen: writes if seen.turn == 0 else "done"
    done = project.run("""
        @program
        async def main() -> None:
            await run(prompt="Go", cwd="sub")
            await run(prompt="Go", type="read")
    """)
    assert done.code == 0
    assert sorted(path.name for path in project.path.rglob("*")) == ["inside", "main.program.py", "sub"]
    assert "write_file" not in server.requests[-1].tools


def test_spent_quota_suspends_the_run_past_an_except(project, server):
    server.script = [Failure(429, "You exceeded your quota", code="insufficient_quota"), "fine"]
    done = project.run("""
        @program
        async def main() -> str:
            try:
                return await run(prompt="Go")
            except AgentError:
                return "swallowed"
    """)
    assert (done.code, done.json["status"], done.error["line"]) == (3, "suspended", 5)
    assert project.onyx("resume", "last", "--json").result == "fine"


def test_a_key_that_the_server_echoes_is_stored_nowhere(project, server, home, monkeypatch):
    key = "sk-test-0123456789abcdef0123"
    monkeypatch.setenv("ACME_KEY", key)
    server.configure(home, provider='api_key_env = "ACME_KEY"')
    server.script = [Failure(401, f"Wrong key {key}")]
    source = """
        @program
        async def main() -> None:
            print((await sh("echo $ACME_KEY")).stdout)
            await run(prompt="Go")
    """
    done = project.run(source, "--allow-env", "ACME_KEY")
    assert "ACME_KEY" in done.error["message"] and server.count == 1
    assert key not in done.out + done.err
    assert key.encode() not in stored_bytes(home)


def test_a_paused_agent_begins_nothing_and_frees_its_slot(project, server):
    server.script = lambda seen: call("glob", pattern=f"{seen.turn}") if seen.turn < 2 else "done"
    project.write(
        "main",
        """
        @program
        async def main() -> str:
            handle = await spawn("slow", prompt="slow")
            await handle.pause()
            await run(prompt="other")
            await checkpoint("other done")
            await anext(inbox())
            await handle.resume()
            return await handle.result()
        """,
    )
    process = project.start("run", "main", "--json", "--max-agents=1")
    wait_until(lambda: project.rows("last", "checkpoint"))
    assert [seen.prompt for seen in server.requests].count("slow") <= 1
    assert project.onyx("notify", "last", "go").code == 0
    assert project.finish(process).result == "done"
