"""Retry, where it meets restarts, steering, messages and stops."""

import asyncio
import signal

import pytest
from support.repositories import repository
from support.server import Reply, call

from onyx_vm.service import Clock, Onyx, Surroundings

pytestmark = pytest.mark.usefixtures("in_process")


def test_a_retry_keeps_what_came_through_a_restart_and_a_dry_run_stops_at_the_next(project, server):
    source = """
        seen = state("seen", list[int], scope="run")
        @program
        async def main(turn: int = 0) -> list[int]:
            await sh(f"echo {turn} >> log")
            await seen.update(lambda turns: turns.append(turn))
            if turn == 2:
                return await seen.get()
            await restart(turn=1 if turn == 0 else NEXT)
    """
    assert project.run(source).error["type"] == "NameError"
    project.write("main", source.replace("NEXT", "2"))
    plan = project.onyx("retry", "last", "--dry-run", "--json")
    assert (project.path / "log").read_text().split() == ["0", "1"]
    assert [each["kind"] for each in plan.json["live"]] == ["restart"]
    assert project.onyx("retry", "last", "--json").result == [0, 1, 2]
    assert (project.path / "log").read_text().split() == ["0", "1", "2"]


def test_an_agent_is_kept_only_if_it_is_steered_as_before(project, server):
    def script(seen):
        if seen.prompt.startswith("work") and len(seen.users) == 1:
            return Reply(call("shell", command=f"echo {seen.turn}"), delay=0.05)
        return seen.users[-1]

    server.script = script
    source = """
        async def steered(name, advice):
            worker = await spawn(prompt=f"work {name}")
            await worker.notify(await advice if asyncio.iscoroutine(advice) else advice)
            return await worker.result()
        @program
        async def main() -> list[str]:
            advised = run(prompt="OLD advice", tools=[])
            return await asyncio.gather(steered("a", "same"), steered("b", "OLD"), steered("c", advised))
    """
    assert project.run(source).result == ["same", "OLD", "OLD advice"]
    paid = server.count
    project.write("main", source.replace("OLD", "new"))
    assert project.onyx("retry", "last", "--json").result == ["same", "new", "new advice"]
    assert "work a" not in [seen.prompt for seen in server.requests[paid:]]


def test_a_resumed_retry_knows_which_conversations_it_changed(project, server):
    server.script = lambda seen: " ".join(seen.users)
    source = """
        @program
        async def main() -> str:
            await run("talk", prompt="hello", tools=[])
            PAUSE
            return await run("talk", prompt="more", tools=[], follow_up=True)
    """
    project.run(source.replace("PAUSE", ""))
    project.write("main", source.replace("hello", "hi").replace("PAUSE", "await ask('Sure?')"))
    assert project.onyx("retry", "last").code == 3
    project.onyx("answer", "last", "yes")
    assert project.onyx("resume", "last", "--json").result == "hi more"


def test_a_retry_gets_the_messages_again_and_resume_all_leaves_the_run_that_it_replaced(project, server):
    source = """
        @program
        async def main() -> list[str]:
            texts = []
            await checkpoint("ready")
            async for text in inbox():
                texts += [text, await run(prompt=text)]
                break
            await sleep(1000)
            await sh("echo >> log")
            return texts
    """
    project.write("main", source)
    first = project.start("run", "main")
    project.wait_for("checkpoint")
    project.onyx("notify", "last", "hello")
    project.wait_for("sleep")
    first.send_signal(signal.SIGINT)
    assert project.finish(first).code == 130
    project.write("main", source.replace("1000", "0"))
    retry = project.start("retry", "last", "--json")
    retry.wait(60)
    assert project.finish(retry).result == ["hello", "ok"] and server.count == 1
    everything = project.start("resume", "--all")
    everything.wait(60)
    assert "none" in project.finish(everything).err


@pytest.mark.anyio
async def test_a_sleep_in_a_retry_keeps_its_deadline(project):
    class Tomorrow(Clock):
        def now(self):
            return super().now() + 86_400

    source = "\n@program\nasync def main() -> None:\n    await sleep(HOUR)"
    with Onyx(project.path) as onyx:
        project.write("main", source)
        await onyx.run("main")
        project.write("main", source.replace("HOUR", "3600"))
        retry = await onyx.start(onyx.retry_launch("last"))
        await asyncio.to_thread(project.wait_for, "sleep")
        retry.interrupt()
        await retry.outcome()
        resumed = await onyx.resume(retry.id, Surroundings(clock=Tomorrow()))
        assert (await asyncio.wait_for(resumed.outcome(), 30)).status == "completed"


def test_an_added_read_repeats_no_write_and_an_edited_write_is_not_lost(project):
    source = """
        count, mode = state("count", int), state("mode", str)
        async def switch():
            await mode.set("first")
            await mode.set("second")
        @program
        async def main() -> None:
            switching = asyncio.create_task(switch())
            for _ in range(2):
                pass  # look
                await checkpoint()
                await count.update(lambda n: n + 1)
            await switching
            ENDING
    """
    project.run(source)
    edited = source.replace("pass  # look", "await count.get(); await count.get()").replace("ENDING", "")
    project.write("main", edited.replace('"second"', '"first"'))
    assert project.onyx("retry", "last").code == 0
    assert [project.onyx("state", "get", name).json for name in ("count", "mode")] == [2, "first"]


@pytest.mark.parametrize("pattern", ["*.{md,txt}", "[a-z].txt", "*.txt"])
def test_a_listing_is_made_again_when_a_new_file_matches_it(project, pattern):
    project.write("a.txt", "")
    source = f"""
        @program
        async def main() -> list[str]:
            found = await tool("glob", pattern={pattern!r})
            raise ValueError
            return sorted(found.split())
    """
    assert project.run(source).code == 1
    project.write("b.txt", "")
    project.write("main", source.replace("raise ValueError", ""))
    assert project.onyx("retry", "last", "--json").result == ["a.txt", "b.txt"]


def test_work_that_a_retry_never_reached_outlasts_a_worktree_that_it_added(project, server):
    repository(project.path, {"notes": ""})
    source = """
        from onyx_vm import worktree

        @program
        async def main() -> None:
            # New work
            await run(prompt="Go", tools=[])
            raise ValueError("late")
    """
    assert project.run(source).code == 1
    added = "async with worktree('job'): await sh('touch made'); raise ValueError('early')"
    project.write("main", source := source.replace("# New work", added))
    assert project.onyx("retry", "last", "--json").error["message"] == "early"
    project.write("main", source.replace("raise ValueError", "print"))
    assert project.onyx("retry", "last").code == 0
    assert server.count == 1
