"""Rules of the host that show only where two things meet, such as a cancel and a restart."""

import asyncio
import json
from decimal import Decimal

import pytest
from support.journals import edit_journal
from support.project import children_of, wait_until
from support.server import Reply, Usage

from harness.errors import HarnessError
from onyx_vm.host.budget import DailyBudget
from onyx_vm.model.records import DAY, Signal
from onyx_vm.service import Onyx, Surroundings


def kill(project, process):
    process.kill()
    wait_until(lambda: project.record().status == "interrupted")


def test_a_daily_budget_frees_a_dollar_after_a_whole_day():
    budget = DailyBudget("main", Decimal(1))
    budget.charge(Decimal(1), 100)
    assert (budget.left(99 + DAY), budget.left(100 + DAY)) == (0, 1)


def test_a_daily_budget_remembers_one_charge_for_each_minute():
    budget = DailyBudget("main", Decimal(500))
    for second in range(120):
        budget.charge(Decimal(1), second)
    assert len(budget.recent) == 2
    assert [budget.left(DAY + second) for second in (58, 59, 119)] == [380, 440, 500]


def test_a_days_spending_outlasts_a_restart_and_then_a_resume(project, server):
    server.script = lambda seen: Reply("ok", usage=Usage(1, 16_000))
    source = """
        @program
        async def main(again: bool = False) -> float:
            if again:
                await ask("Go on?")
                return (await spending()).left
            await run(prompt="Go", tools=[])
            await restart(again=True)
    """
    assert project.run(source, "--budget", "1/day").code == 3
    project.onyx("answer", "last", "yes")
    assert project.onyx("resume", "last", "--json").result == float(1 - server.billed)


def test_a_stop_before_a_time_out_began_does_not_lengthen_it(project, home):
    source = """
        @program
        async def main() -> str:
            await ask("Go on?")
            try:
                async with asyncio.timeout(3000):
                    await sh("sleep 20", rerun=True)
            except TimeoutError:
                return "timed out"
    """
    assert project.run(source).code == 3
    edit_journal(home, "UPDATE journal SET time = time - 9000")
    project.onyx("answer", "last", "yes")
    process = project.start("resume", "last")
    project.wait_for("began")
    kill(project, process)
    edit_journal(home, "UPDATE journal SET time = time - 3500 WHERE kind = 'timer'")
    assert project.onyx("resume", "last", "--json").result == "timed out"


@pytest.mark.anyio
async def test_an_answer_settles_only_a_question_and_a_cancel_beats_a_restart(project):
    project.write(
        "main",
        """
        @program
        async def main(again: bool = False) -> None:
            try:
                await sleep(0 if again else 600)
            finally:
                await restart(again=True) if not again else None
        """,
    )
    with Onyx(project.path) as onyx:
        started = await onyx.start(onyx.launch("main"))
        await asyncio.to_thread(project.wait_for, "sleep")
        with pytest.raises(HarnessError, match="no longer open"):
            started.signal(Signal("answer", "main/sleep", "yes"))
        started.signal(Signal("cancel"))
        assert (await started.outcome()).status == "cancelled"


@pytest.mark.anyio
async def test_a_cancel_that_crosses_a_restart_on_its_way_ends_the_run(project):
    source = """
        @program
        async def main(again: bool = False) -> None:
            await sleep(0.01)
            await restart(again=True) if not again else None
    """
    project.write("main", source)

    def cancel_at_the_restart(row):
        if row.kind == "restart":
            started.signal(Signal("cancel"))

    with Onyx(project.path) as onyx:
        started = await onyx.start(onyx.launch("main"), Surroundings([cancel_at_the_restart]))
        assert (await started.outcome()).status == "cancelled"


def test_a_resumed_conversation_has_each_of_its_follow_ups(project, server):
    source = """
        @program
        async def main() -> None:
            for word in ("one", "two", "three"):
                await ask("Go on?") if word == "three" else None
                await run("talk", prompt=word, tools=[], follow_up=True)
    """
    assert project.run(source).code == 3
    project.onyx("answer", "last", "yes")
    assert project.onyx("resume", "last").code == 0
    assert server.requests[-1].users == ["one", "two", "three"]


def test_a_cancel_that_a_kill_cut_short_still_ends_as_cancelled(project):
    source = """
        @program
        async def main() -> None:
            try:
                await sleep(600)
            finally:
                await sh("until [ -e go ]; do sleep 0.05; done", rerun=True)
    """
    project.write("main", source)
    process = project.start("run", "main")
    project.wait_for("sleep")
    cancelling = project.start("cancel", "last")
    project.wait_for("began")
    cancelling.kill()
    kill(project, process)
    (project.path / "go").touch()
    assert project.onyx("resume", "last", "--json").json["status"] == "cancelled"


def test_steering_that_a_kill_cut_off_reaches_the_agent(project, server):
    server.script = [Reply("lost", stall=True), "fine", "fine"]
    project.write("main", "\n@program\nasync def main() -> str:\n    return await run(prompt='Go', tools=[])")
    process = project.start("run", "main")
    server.wait_for(1)
    assert project.onyx("notify", "last", "Be brief").code == 0
    kill(project, process)
    assert project.onyx("resume", "last", "--json").result == "fine"
    assert server.requests[-1].text.count("Be brief") == 1


def test_a_recorded_request_that_the_replay_does_not_make_stops_it(project, home):
    assert project.run("\n@program\nasync def main() -> str:\n    return await ask('Go on?')").code == 3
    edit_journal(
        home,
        "INSERT INTO journal SELECT max(id) + 1, time, 'sleep', 'main/sleep', source, "
        """CAST('{"seconds":0}' AS BLOB) FROM journal""",
    )
    error = project.onyx("resume", "last", "--json").error
    assert error["type"] == "ReplayMismatch" and "now:      nothing" in error["message"]


def test_a_mistake_after_a_command_is_a_failed_run_and_not_a_refused_start(project, server):
    source = """
        @program
        async def main(work: bool) -> None:
            await sh("true") if work else None
            await run(prompt="Go", tools=["no_such_tool"])
    """
    assert [project.run(source, f"work={json.dumps(work)}").code for work in (False, True)] == [2, 1]


def test_the_error_of_a_step_holds_no_key(project, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", key := "sk-test-0123456789abcdefghijklmnop")
    source = f"""
        @program
        async def main() -> None:
            await files.read({key[:9]!r} + {key[9:]!r})
    """
    assert project.run(source).code == 1
    (result,) = project.rows("last", "result")
    assert b"error" in result.data and key.encode() not in result.data


def test_a_restart_leaves_no_process_behind(project):
    source = """
        @program
        async def main(left: int = 8) -> None:
            if left:
                await restart(left=left - 1)
            await sleep(600)
    """
    project.write("main", source)
    host = project.start("run", "main")
    project.wait_for("sleep")
    assert len(children_of(host.pid)) <= 2  # The guest, and at most a spare one.
