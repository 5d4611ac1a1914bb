from collections import Counter

import pytest
from support.server import Reply, Usage, call

pytestmark = pytest.mark.usefixtures("in_process")


def prompts(server, since=0):
    return [seen.prompt for seen in server.requests[since:]]


def write_the_prompt(seen):
    """A prompt of `build a` or `EDIT 1` leaves itself in the file `a` or `1`."""
    verb, name = seen.prompt.split()
    is_writer = verb.lower().startswith(("build", "edit"))
    if seen.turn:
        return "done"
    return (
        call("write_file", path=name.lower(), content=seen.prompt)
        if is_writer
        else call("read_file", path=name.lower())
    )


def test_a_bug_on_the_last_line_costs_nothing_to_fix(project, server):
    source = """
        import random, time, uuid
        total, own = state("total", int), state("own", list[str], scope="run")
        @program
        async def main() -> list:
            async def note(text: str) -> None:
                notes.append(text)
                await total.update(lambda n: n + 1)
            notes = []
            await sh("echo >> log")
            await sleep(0.01)
            await own.update(lambda items: items.append("code"))
            await run(prompt=f"{time.time()} {random.random()} {uuid.uuid4()}", tools=[note], state=[own])
            await total.update(lambda n: n + 10)
            return [notes, await own.get(), await total.get(), ENDING]
    """
    append = call("state", name="own", patch=[{"op": "add", "path": "/-", "value": "agent"}])
    server.script = [[call("note", text="seen"), append], "done"]
    assert project.run(source).error["type"] == "NameError"
    project.write("main", source.replace("notes = []", "notes = typo"))
    assert project.onyx("retry", "last").code == 1
    project.write("main", source.replace("ENDING", "'fixed'"))
    plan = project.onyx("retry", "last", "--dry-run", "--json").json
    assert plan["live"] == [] and plan["saved_usd"] == float(server.billed)
    for _ in range(2):
        done = project.onyx("retry", "last", "--json")
        assert done.result == [["seen"], ["code", "agent"], 11, "fixed"] and done.json["cost_usd"] == 0
    assert server.count == 2 and (project.path / "log").read_text() == "\n"
    assert project.onyx("state", "get", "total").json == 11


def test_what_follows_a_live_change_runs_again_and_other_branches_do_not(project, server):
    source = """
        async def branch(name, first, **options):
            await run(f"first-{name}", prompt=first, **options)
            await run(f"review-{name}", prompt=f"review {name}")
        @program
        async def main() -> None:
            reader = branch("c", "look c", type="read")
            await asyncio.gather(branch("a", "build a"), branch("b", "build b"), reader)
            await sh("cat a >> log")
    """
    server.script = write_the_prompt
    project.run(source)
    project.write("main", source.replace("build a", "build A").replace("look c", "look C"))
    table = project.onyx("retry", "last", "--dry-run").out.partition("\n\n")[0]
    verdicts = {line.split()[1]: line.split()[0] for line in reversed(table.splitlines()[1:])}
    assert (verdicts["main/review-b"], verdicts["main/first-a"], verdicts["main/sh"]) == (
        "keep",
        "live",
        "later",
    )
    assert server.count == 12 and len(project.onyx("runs", "--json").json) == 1
    assert project.onyx("retry", "last").code == 0
    assert set(prompts(server, 12)) == {"build A", "look C", "review a"} and server.count == 18
    assert (project.path / "log").read_text() == "build A"
    assert project.onyx("retry", "last", "--redo", "nothing").code == 2
    assert project.onyx("retry", "last", "--redo", "review-b").code == 0
    assert prompts(server, 18) == ["review b"] * 2


def test_a_change_travels_through_handles_queues_and_task_groups(project, server):
    source = """
        async def by_handle():
            await (await spawn(prompt="EDIT 1")).result()
        async def by_queue():
            queue = asyncio.Queue()
            async def produce():
                await queue.put(await run(prompt="EDIT 2"))
            asyncio.create_task(produce())
            await queue.get()
        async def by_group():
            async with asyncio.TaskGroup() as group:
                group.create_task(run(prompt="EDIT 3"))
        async def by_wait():
            await asyncio.wait([asyncio.create_task(run(prompt="EDIT 4"))])
        @program
        async def by_child() -> None:
            await spawn(prompt="EDIT 5")
        async def then_review(number, first):
            await first()
            await run(prompt=f"review {number}")
        @program
        async def main() -> None:
            ways = (by_handle, by_queue, by_group, by_wait, by_child)
            await asyncio.gather(*(then_review(number, way) for number, way in enumerate(ways, 1)))
    """

    def script(seen):
        # Nobody knows which files a command reads, so only the order ties a review to its edit.
        is_review = seen.prompt.startswith("review") and not seen.turn
        return call("shell", command="true") if is_review else write_the_prompt(seen)

    server.script = script
    project.run(source)
    project.write("main", source.replace("EDIT", "EDITED"))
    assert project.onyx("retry", "last").code == 0 and server.count == 40


def test_a_fan_out_behind_a_semaphore_pays_no_finished_agent_again(project, server):
    broken = {"3", "5", "8", "13", "21", "34"}
    server.script = lambda seen: (
        call("give_up", kind="blocked", reason="no") if seen.prompt in broken else "ok"
    )
    done = project.run("""
        @program
        async def main() -> int:
            gate = asyncio.Semaphore(4)
            async def one(n):
                async with gate:
                    return await run(prompt=str(n))
            results = await asyncio.gather(*map(one, range(300)), return_exceptions=True)
            for result in results:
                if isinstance(result, Exception):
                    raise result
            return len(results)
    """)
    assert done.error["type"] == "AgentBlocked"
    again, server.script = set(broken), None
    assert project.onyx("retry", "last", "--json").result == 300
    assert Counter(prompts(server, 300)) == Counter(again)
    assert all(seen.turn == 1 and "Try again" in seen.last for seen in server.requests[300:])


def test_more_budget_carries_on_inside_the_agent(project, server):
    def script(seen):
        part = call("shell", command=f"echo {seen.turn} >> log") if seen.turn < 6 else "done"
        return Reply(part, usage=Usage(10, 2000))

    server.script = script
    source = "\n@program\nasync def main() -> str:\n    return await run(prompt='Go')"
    assert project.run(source, "--budget", "0.1").error["type"] == "BudgetExceeded"
    assert 0 < server.count < 6
    assert project.onyx("retry", "last", "--json", "--budget", "1").result == "done"
    assert server.count == 7 and (project.path / "log").read_text().split() == list("012345")


def test_handled_failures_and_timeouts_are_kept_and_the_fatal_one_is_not(project, server):
    server.script = lambda seen: Reply("late", delay=100) if seen.prompt == "slow" else None
    source = """
        @program
        async def main() -> str:
            await sh("echo >> log; exit 1", check=False)
            try:
                await asyncio.wait_for(run(prompt="slow"), 1)
            except TimeoutError:
                pass
            await run(prompt="kept")
            return (await sh("cat needed")).stdout
    """
    assert project.run(source).error["type"] == "CommandFailed"
    paid = server.count
    (project.path / "needed").write_text("here")
    assert project.onyx("retry", "last", "--json").result == "here"
    assert server.count == paid and (project.path / "log").read_text() == "\n"


def test_an_edited_agent_file_or_earlier_turn_is_a_new_question(project, server):
    source = """
        @program
        async def main() -> None:
            await run(prompt="critique", type="critic", tools=[])
            await run("talk", prompt="hello", tools=[])
            await run("talk", prompt="more", tools=[], follow_up=True)
            await run(prompt="unrelated", tools=[])
    """
    project.write(".onyx/agents/critic.md", "Be kind.")
    project.run(source)
    project.write(".onyx/agents/critic.md", "Be harsh.")
    project.write("main", source.replace("hello", "hi"))
    assert project.onyx("retry", "last").code == 0
    assert [seen.users for seen in server.requests[4:]] == [["critique"], ["hi"], ["hi", "more"]]


def test_a_retry_that_is_stopped_still_reuses_when_resumed(project, server):
    source = """
        @program
        async def main() -> str:
            await run(prompt="first")
            QUESTION
            return await run(prompt="second")
    """
    project.run(source.replace("QUESTION", ""))
    project.write("main", source.replace("QUESTION", "await ask('Sure?')"))
    assert project.onyx("retry", "last").code == 3
    project.onyx("answer", "last", "yes")
    assert project.onyx("resume", "last", "--json").result == "ok" and server.count == 2
