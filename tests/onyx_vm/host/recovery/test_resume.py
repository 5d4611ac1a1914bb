import os
import resource
import signal
import sqlite3
from contextlib import closing
from decimal import Decimal

import pytest
from support.journals import edit_journal
from support.project import children_of, wait_until
from support.server import Reply, call

from onyx_vm.store.database import VERSION


def kill(project, process):
    process.kill()
    project.finish(process)


def test_resume_carries_on_inside_an_agent_from_the_stored_source(project, server):
    def script(seen):
        if seen.prompt == "first":
            return "one"
        slow = call("shell", command="echo ran >> log; sleep 1000")
        return [call("count"), [slow, call("shell", command="echo after")], "two"][seen.turn]

    server.script = script
    project.write(
        "main",
        """
        calls = state("calls", int)
        @program
        async def main() -> list:
            async def count() -> int:
                return await calls.update(lambda n: n + 1)
            first = await run(prompt="first")
            return [first, await run(prompt="second", tools=[count, "shell"]), await calls.get()]
        """,
    )
    process = project.start("run", "main")
    wait_until((project.path / "log").exists)
    kill(project, process)
    project.write("main", "broken (")
    done = project.onyx("resume", "last", "--json")
    assert done.result == ["one", "two", 1] and server.count == 4
    assert "interrupted" in server.requests[-1].results[1] and "after" in server.requests[-1].results[2]
    assert (project.path / "log").read_text() == "ran\n" and done.json["cost_usd"] == float(server.billed)
    assert project.onyx("resume", "last", "--json").result == done.result


def test_a_command_in_flight_is_reported_unless_it_may_rerun(project):
    project.write(
        "main",
        """
        @program
        async def main() -> list[str]:
            command = "echo >> {0}; test -e go || sleep 1000"
            both = sh(command.format("a")), sh(command.format("b"), rerun=True)
            return [type(each).__name__ for each in await asyncio.gather(*both, return_exceptions=True)]
        """,
    )
    process = project.start("run", "main")
    wait_until(lambda: (project.path / "a").exists() and (project.path / "b").exists())
    kill(project, process)
    (project.path / "go").touch()
    assert project.onyx("resume", "last", "--json").result == ["CommandInterrupted", "CommandResult"]
    assert [(project.path / name).read_text() for name in "ab"] == ["\n", "\n\n"]


def test_a_call_in_flight_stays_counted_against_the_budget(project, server):
    server.script = [Reply("lost", stall=True), "fine"]
    project.write("main", "\n@program\nasync def main() -> str:\n    return await run(prompt='Go', tools=[])")
    process = project.start("run", "main", "--budget", "0.1")
    server.wait_for(1)
    kill(project, process)
    done = project.onyx("resume", "last", "--json")
    assert done.error["type"] == "UnconfirmedCost" and Decimal("0.099") < Decimal(
        str(done.json["cost_usd"])
    ) <= Decimal("0.1")
    assert project.onyx("retry", "last", "--json", "--budget", "1").result == "fine"


def test_sleep_counts_the_time_stopped_and_a_timeout_does_not(project, home):
    project.write(
        "main",
        """
        @program
        async def main() -> str:
            async with asyncio.timeout(3000):
                await sleep(3600)
                await sh("sleep 0.2")
            return "woke"
        """,
    )
    process = project.start("run", "main")
    project.wait_for("sleep")
    kill(project, process)
    edit_journal(home, "UPDATE journal SET time = time - 4000")
    assert project.onyx("resume", "last", "--json").result == "woke"


@pytest.mark.parametrize(
    ("found", "result"),
    [
        ("old ", "old mine"),
        ("old mine", "old mine"),
        ("old mi", "interrupted: old mi"),
        ("old your", "interrupted: old your"),
        ("old mine your", "interrupted: old mine your"),
        ("", "interrupted: "),
    ],
)
def test_an_append_in_flight_is_judged_by_the_text_that_the_file_gained(project, home, found, result):
    (log := project.path / "log").write_text("old ")
    project.run("""
        @program
        async def main() -> str:
            try:
                await files.append("log", "mine")
            except CommandInterrupted:
                return "interrupted: " + await files.read("log")
            await ask("Go on?")
            return await files.read("log")
    """)
    edit_journal(home, "DELETE FROM journal WHERE id > (SELECT id FROM journal WHERE kind = 'began')")
    log.write_text(found)
    if (done := project.onyx("resume", "last", "--json")).code:
        project.onyx("answer", "last", "yes")
        done = project.onyx("resume", "last", "--json")
    assert done.result == result


def test_what_differs_between_processes_is_the_same_on_replay(project):
    done = project.run("""
        import random, time, uuid
        from dataclasses import dataclass
        from datetime import date, datetime
        class Plain:
            pass
        @dataclass(frozen=True)
        class Frozen:
            n: int
            note: str | None = None
        @program
        async def main() -> str:
            things = [Plain() for _ in range(20)] + [object() for _ in range(20)]
            tasks = {asyncio.create_task(sleep(0)): n for n in range(20)}
            done, _ = await asyncio.wait(tasks)
            seen = [
                [things.index(each) for each, _ in {(thing, None) for thing in things}],
                things[0], id(things),
                {(n, None) for n in range(20)}, {Frozen(n) for n in range(20)}, set("abcdefgh"),
                [tasks[task] for task in done], random.random(), random.Random().random(), uuid.uuid4(),
                time.time(), time.monotonic(), datetime.now(), date.today(),
            ]
            await checkpoint(str(seen))
            return await ask("Go on?")
    """)
    assert done.code == 3
    project.onyx("answer", "last", "yes")
    assert project.onyx("resume", "last", "--json", env=os.environ | {"TZ": "Asia/Tokyo"}).result == "yes"


def test_a_replay_that_diverges_runs_nothing(project, home):
    source = """
        @program
        async def main() -> None:
            await checkpoint("before")
            await ask("Go on?")
            await sh("touch ran")
    """
    project.run(source)
    project.onyx("answer", "last", "yes")
    edit_journal(home, "UPDATE journal SET data = ? WHERE kind = 'checkpoint'", b'{"message":"other"}')
    done = project.onyx("resume", "last", "--json")
    assert (done.code, done.error["type"], done.error["line"]) == (1, "ReplayMismatch", 4)
    assert all(part in done.error["message"] for part in ("before", "other", "onyx retry"))
    assert not (project.path / "ran").exists()


def test_resume_all_and_a_guest_killed_from_outside(project):
    project.write(
        "main", "\n@program\nasync def main() -> None:\n    await sh('test -e go || sleep 1000', rerun=True)"
    )
    first, second = (project.start("run", "main", "--id", name) for name in ("first", "second"))
    project.wait_for("began", run="first")
    project.wait_for("began", run="second")
    kill(project, first)
    assert {run["run"]: run["status"] for run in project.onyx("runs", "--json").json} == {
        "first": "interrupted",
        "second": "running",
    }
    os.kill(children_of(second.pid)[0], signal.SIGKILL)
    assert project.finish(second).code == 130
    (project.path / "go").touch()
    assert "keeps its permissions" in project.onyx("resume", "--all", "--allow-net").err
    assert project.onyx("resume", "--all").code == 0
    assert {run["status"] for run in project.onyx("runs", "--json").json} == {"completed"}


def test_restart_keeps_the_name_the_money_and_the_mail(project, server):
    project.write(
        "main",
        """
        @program
        async def main(round: int = 0) -> list:
            await run(prompt="Go", tools=[])
            if round == 0:
                await ask("Go on?")
            if round < 2:
                await restart(round=round + 1)
            return [await anext(inbox()), (await spending()).spent, await ask("Last?")]
        """,
    )
    assert project.onyx("run", "main", "--id", "loop").code == 3
    project.onyx("notify", "loop", "kept")
    project.onyx("answer", "loop", "yes")
    assert project.onyx("resume", "loop").code == 3
    before = len(project.rows("loop"))
    project.onyx("runs", "prune", "--older-than", "0s")
    assert len(project.rows("loop")) < before / 2
    project.onyx("answer", "loop", "end")
    assert project.onyx("resume", "loop", "--json").result == ["kept", float(server.billed), "end"]
    assert server.count == 3


def test_prune_frees_space_and_keeps_state_and_resumable_runs(project, home):
    source = """
        @program
        async def main(wait: bool) -> None:
            await state("n", int).update(lambda n: n + 1)
            await (ask("Go on?") if wait else checkpoint("x" * 2_000_000))
    """
    project.run(source, "wait=false")
    waiting = project.run(source, "wait=true").json["run"]
    assert project.onyx("runs", "prune", "--older-than", "1d", "--json").json == []
    assert len(project.onyx("runs", "prune", "--older-than", "0s", "--json").json) == 1
    assert [run["run"] for run in project.onyx("runs", "--json").json] == [waiting]
    assert project.onyx("state", "get", "n").json == 2 and (home / "onyx.db").stat().st_size < 500_000


def test_a_full_disk_stops_the_run_before_any_unrecorded_effect(project):
    project.write(
        "main",
        """
        from random import getrandbits
        @program
        async def main() -> str:
            for n in range(10):
                await checkpoint(data=f"{getrandbits(800_000):x}")
                await files.append("log", f"{n}")
            return await files.read("log")
        """,
    )
    full = project.onyx(
        "run",
        "main",
        "--json",
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (500_000, 500_000)),
    )
    assert (full.code, full.error["type"]) == (3, "StoreError") and "Traceback" not in full.err
    assert 0 < len((project.path / "log").read_text()) < 10
    assert project.onyx("resume", "last", "--json").result == "0123456789"


def test_a_newer_or_broken_store_is_refused_untouched(project, home):
    project.onyx("runs")
    with closing(sqlite3.connect(home / "onyx.db")) as store, store:
        store.execute("UPDATE meta SET version = ?", [VERSION + 1])
    for content, hint in (((home / "onyx.db").read_bytes(), "newer Onyx"), (b"not a store" * 100, "onyx.db")):
        (home / "onyx.db").write_bytes(content)
        done = project.run("\n@program\nasync def main(): pass")
        assert done.code == 2 and hint in done.err and (home / "onyx.db").read_bytes() == content


def test_a_long_agent_takes_little_more_disk_than_its_messages(project, server, home):
    (project.path / "data").write_text("\n".join(f"{n:999}" for n in range(500)))
    server.configure(home, context=10**7)
    server.script = lambda seen: (
        call("read_file", path="data", offset=seen.number + 1, limit=1) if seen.number < 500 else "done"
    )
    source = "\n@program\nasync def main():\n    await run(prompt='Go', max_steps=501)"
    assert project.run(source, "--budget", "none").code == 0
    assert sum(path.stat().st_size for path in home.glob("onyx.db*")) < 3 * 500 * 1000
