"""Retry, when files or state have changed since the run, or a step runs again."""

import shutil
import subprocess

import pytest
from support.server import Reply, Usage, call

from onyx_vm.service import Onyx, RetryUnanswered, Surroundings

pytestmark = pytest.mark.usefixtures("in_process")

FAIL = "raise ValueError('stop')"


def git(project, *words):
    identity = ["-c", "user.name=A", "-c", "user.email=a@example.com"]
    subprocess.run(["git", *identity, *words], cwd=project.path, check=True, capture_output=True)


def repository(project):
    git(project, "init", "-q")
    git(project, "add", "-A")
    git(project, "commit", "-qm", "First", "--allow-empty")


def text(project, name):
    return (project.path / name).read_text()


def retry(project, source=None, *words):
    if source:
        project.write("main", source)
    return project.onyx("retry", "last", "--json", *words)


def ran(project):
    """The steps of the last run that had an effect or asked a model."""
    rows = project.rows("last", "began", "agent_start")
    return sorted({row.step.removeprefix("main/") for row in rows})


def writes(seen):
    """A model that does what a prompt such as `write a.txt 1` or `read a.txt` says."""
    verb, path, *content = seen.prompt.split()
    if seen.turn:
        return seen.last
    if verb == "read":
        return call("read_file", path=path)
    return call("write_file", path=path, content=content[0] + "\n")


def test_an_entry_that_the_user_adds_survives(project):
    project.write("CHANGELOG.md", "old\n")
    source = f"""
        @program
        async def main() -> None:
            log = await files.read("CHANGELOG.md")
            {FAIL}
            await files.write("CHANGELOG.md", log + "program\\n")
    """
    project.run(source)
    project.write("CHANGELOG.md", "old\nuser\n")
    assert retry(project, source.replace(FAIL, "")).code == 0
    assert text(project, "CHANGELOG.md") == "old\nuser\nprogram\n"


def test_an_edited_write_does_not_overwrite_what_the_user_added_since(project):
    project.write("log.txt", "a\nb\nc\n")
    source = """
        @program
        async def main() -> None:
            await files.write("log.txt", await files.read("log.txt") + "first\\n")
    """
    project.run(source)
    project.write("log.txt", "user\na\nb\nc\nfirst\n")
    assert retry(project, source.replace("first", "second")).code == 0
    assert text(project, "log.txt") == "user\na\nb\nc\nsecond\n"


def test_state_that_others_have_changed_is_read_again(project):
    source = f"""
        count = state("count", int)
        @program
        async def main() -> int:
            n = await count.get()
            {FAIL}
            await count.set(n + 1)
            return await count.get()
    """
    project.run(source, "--id", "first")
    project.write("main", source.replace(FAIL, ""))
    project.onyx("state", "set", "count", "3")
    assert project.onyx("retry", "first", "--json").result == 4
    project.onyx("state", "set", "count", "7")
    assert project.onyx("retry", "first", "--json").result == 7


def test_a_check_that_failed_last_runs_again(project):
    project.write("code.txt", "broken")
    source = """
        @program
        async def main() -> None:
            if (await sh("grep -q fixed code.txt", check=False)).code:
                raise ValueError("The check failed.")
    """
    assert project.run(source).code == 1
    project.write("code.txt", "fixed")
    assert retry(project).code == 0


SHIP = """
    @program
    async def main() -> None:
        await sh("grep -q good code.txt", name="test")
        await sh("test -e token.txt && echo >> shipped", name="ship")
"""


def test_code_that_changed_after_its_tests_is_not_shipped(project):
    project.write("code.txt", "good")
    repository(project)
    project.run(SHIP)
    project.write("token.txt", "")
    project.write("code.txt", "broken")
    git(project, "commit", "-qam", "Break it")
    asked = retry(project)
    assert asked.code == 2 and len(project.onyx("runs", "--json").json) == 1
    assert all(word in asked.err for word in ("code.txt", "main/test", "--keep", "--redo-stale"))
    assert "token.txt" not in asked.err
    assert retry(project, None, "--redo-stale").error["step"] == "main/test"
    assert not (project.path / "shipped").exists()


def test_a_command_that_had_the_network_repeats_only_when_it_is_named(project):
    project.write("code.txt", "good")
    project.run(SHIP, "--allow-net")
    project.write("token.txt", "")
    project.write("code.txt", "good too")
    assert "--redo names it" in retry(project, None, "--redo-stale").error["message"]
    assert retry(project, None, "--redo", "test").code == 0 and ran(project) == ["ship", "test"]


@pytest.mark.anyio
async def test_the_question_is_a_value_and_can_be_answered_by_step(project):
    source = f"""
        @program
        async def main() -> None:
            await sh("cat code.txt", name="one")
            await sh("wc code.txt", name="two")
            {FAIL}
    """
    project.write("code.txt", "old")
    project.run(source)
    project.write("code.txt", "new")
    project.write("main", source.replace(FAIL, ""))
    answers = ["choose", False, True]

    async def ask(question, schema):
        return answers.pop(0)

    with Onyx(project.path) as onyx:
        with pytest.raises(RetryUnanswered) as raised:
            await onyx.start(onyx.retry_launch("last"))
        question = raised.value.question
        assert question == (await onyx.plan(onyx.retry_launch("last")))[0].question
        assert (question.files, [each.step for each in question.steps]) == (
            ["code.txt"],
            ["main/one", "main/two"],
        )
        started = await onyx.start(onyx.retry_launch("last"), Surroundings(ask=ask))
        assert (await started.outcome()).status == "completed"
    assert not answers and ran(project) == ["two"]


def test_onyxs_own_output_and_new_instructions_ask_nothing(project, server):
    source = (
        f"\n@program\nasync def main() -> None:\n    await sh('ls')\n    await run(prompt='Go')\n    {FAIL}"
    )
    project.write("main", source)
    with open(project.path / "first.log", "w") as log:
        project.onyx("run", "main", stdout=log, stderr=log)
    project.write("AGENTS.md", "Be brief.")
    done = retry(project, source.replace(FAIL, ""))
    assert done.code == 0 and "instructions" in done.err and ran(project) == []


def test_only_the_readers_of_a_changed_file_are_paid_again(project, server):
    server.script = writes
    for name in "abc":
        project.write(f"{name}.txt", name)
    project.run("""
        @program
        async def main() -> list[str]:
            return [await run(name, prompt=f"read {name}.txt") for name in "abc"]
    """)
    project.write("b.txt", "changed")
    assert "changed" in retry(project).result[1] and ran(project) == ["b"]


def test_work_that_git_checkout_has_wiped_is_asked_about(project, server):
    server.script = writes
    project.write("a.txt", "original\n")
    repository(project)
    project.run("\n@program\nasync def main() -> None:\n    await run(prompt='write a.txt work')")
    git(project, "checkout", "a.txt")
    assert retry(project).code == 2
    assert retry(project, None, "--redo-stale").code == 0 and text(project, "a.txt") == "work\n"


def test_a_rerun_spoils_later_steps_only_if_it_leaves_other_files(project, server):
    source = """
        @program
        async def main() -> str:
            await sh("echo one >> log.txt # why", name="first")
            await sh("echo two >> log.txt", name="second")
            await run("opinion", prompt="Well?", tools=[])
            return (await sh("cat log.txt", name="show")).stdout
    """
    project.run(source)
    assert retry(project, source.replace("why", "how")).result == "one\ntwo\n" and ran(project) == ["first"]
    assert text(project, "log.txt") == "one\ntwo\n"
    assert retry(project, source.replace("echo one", "echo ONE")).result == "ONE\ntwo\n"
    assert ran(project) == ["first", "second", "show"]
    assert project.onyx("undo", "last").code == 0 and not (project.path / "log.txt").exists()


def test_old_output_that_the_user_has_edited_is_not_taken_back_unasked(project):
    source = "\n@program\nasync def main() -> None:\n    await sh('echo one >> log.txt')"
    project.run(source)
    project.write("log.txt", "mine\n")
    asked = retry(project, source.replace("echo one", "echo two"))
    assert asked.code == 2 and "log.txt, from main/sh" in asked.err and text(project, "log.txt") == "mine\n"
    assert retry(project, None, "--keep").code == 0 and text(project, "log.txt") == "mine\ntwo\n"


def test_a_retry_that_fails_early_loses_no_later_work(project, server):
    server.script = writes
    source = """
        @program
        async def main() -> None:
            await sh("true")
            await run(prompt="write a.txt work")
    """
    project.run(source)
    assert retry(project, source.replace("true", "false")).code == 1 and text(project, "a.txt") == "work\n"
    assert retry(project, source.replace("true", ":")).code == 0 and text(project, "a.txt") == "work\n"
    assert ran(project) == ["sh"]


def test_a_step_that_was_replaced_two_retries_ago_is_not_taken_for_done(project):
    source = f"\n@program\nasync def main() -> None:\n    await sh('echo old > a')\n    {FAIL}"
    project.run(source)
    retry(project, source.replace("old", "new"))
    retry(project, source.replace("old", "new").replace(FAIL, f"await sh('true'); {FAIL}"))
    assert retry(project, source.replace(FAIL, "")).code == 0 and text(project, "a") == "old\n"


def test_the_output_of_a_removed_step_stays(project):
    source = """
        @program
        async def main() -> str:
            await sh("echo work > a", name="implement")
            return (await sh("cat a", name="show")).stdout
    """
    project.run(source)
    edited = source.replace('await sh("echo', '# ("echo').replace("cat a", "cat a a")
    assert retry(project, edited).result == "work\nwork\n"


def test_editing_4_of_40_reruns_4(project, server):
    server.script = writes
    source = """
        @program
        async def main() -> None:
            gate = asyncio.Semaphore(3)
            async def one(n):
                async with gate:
                    await run(str(n), prompt=f"write {n}.txt {'new' if n in EDITED else 'old'}")
                    await sh(f"cat {n}.txt > {n}.copy", name=f"copy-{n}")
            await asyncio.gather(*map(one, range(40)))
    """
    project.run(source.replace("EDITED", "()"))
    assert retry(project, source.replace("EDITED", "(1, 2, 3, 4)")).code == 0
    assert ran(project) == [*"1234", *(f"copy-{n}" for n in "1234")]
    assert [text(project, f"{n}.copy") for n in (0, 1, 39)] == ["old\n", "new\n", "old\n"]


@pytest.mark.parametrize("gate", ["Lock()", "Semaphore(1)", "Semaphore(2)"])
def test_what_orders_steps_also_spoils_them(project, gate):
    source = f"""
        ready = state("ready", bool, scope="run")
        @program
        async def main() -> str:
            gate = asyncio.{gate}
            async def first():
                async with gate:
                    await sh("echo one > a")
                    await ready.set(True)
            async def second():
                if {gate == "Semaphore(2)"}:
                    await ready.wait_until(bool)
                async with gate:
                    return (await sh("cat a")).stdout
            return (await asyncio.gather(first(), second()))[1]
    """
    project.run(source)
    assert retry(project, source.replace("one >", "two >")).result == "two\n"


def test_a_check_that_is_moved_runs_again(project):
    check, write = 'seen = (await sh("cat a || :")).stdout', 'await sh("echo new > a")'
    source = "\n@program\nasync def main() -> str:\n    {}\n    {}\n    return seen"
    assert project.run(source.format(check, write)).result == ""
    assert retry(project, source.format(write, check)).result == "new\n"
    assert retry(project, source.format(check, write)).result == "" and text(project, "a") == "new\n"


def test_an_agent_goes_on_from_the_call_that_gets_another_answer(project, server):
    def script(seen):
        if seen.turn == 0:
            return call("price")
        return call("finish", dollars=int(seen.last) if seen.last.isdecimal() else 1)

    server.script = script
    source = """
        from pydantic import field_validator
        class Price(BaseModel):
            dollars: int
            @field_validator("dollars")
            @classmethod
            def low(cls, dollars):
                assert dollars < 1000
                return dollars
        def price() -> int:
            return 300
        @program
        async def main() -> int:
            return (await run(prompt="How much?", tools=[price], output=Price)).dollars
    """
    assert project.run(source).result == 300
    assert retry(project, fixed := source.replace("300", "3")).result == 3 and server.count == 3
    assert retry(project).result == 3 and server.count == 3
    assert retry(project, fixed.replace("1000", "2")).result == 1 and server.count == 4


def test_time_in_a_function_and_a_paused_child_repeat_nothing(project, server):
    server.script = [call("stamp"), "done"]
    project.run("""
        from datetime import datetime
        async def stamp() -> None:
            await files.append("log.txt", f"{datetime.now()}\\n")
        @program
        async def child() -> None:
            await sleep(0.05)
            await files.append("log.txt", f"{datetime.now()}\\n")
        @program
        async def main() -> None:
            await run(prompt="Go", tools=[stamp])
            handle = await spawn(child())
            await handle.pause()
            await sleep(0.1)
            await handle.resume()
            await handle.result()
    """)
    before = text(project, "log.txt")
    for _ in range(2):
        assert retry(project).code == 0 and ran(project) == [] and text(project, "log.txt") == before


def test_a_chain_goes_on_only_from_its_newest_run(project):
    source = "\n@program\nasync def main() -> None:\n    await ask('Sure?')\n    await sh('echo >> log.txt')"
    assert project.run(source, "--id", "r").code == 3
    project.write("main", source.replace("await ask('Sure?')", "pass"))
    assert project.onyx("retry", "r", "--id", "second").code == 0
    again = project.onyx("retry", "r", "--id", "third")
    assert again.code == 0 and "second" in again.err and ran(project) == []
    for words in ("resume r", "resume second", "answer r yes"):
        refused = project.onyx(*words.split())
        assert refused.code == 2 and "third" in refused.err
    assert text(project, "log.txt") == "\n"
    assert len(project.onyx("runs", "prune", "--older-than", "0s", "--json").json) == 3


WORKTREE = """
    from onyx_vm import worktree
    @program
    async def main() -> str:
        async with worktree("w") as tree:
            await sh("mkdir out; echo built > out/a", cwd=tree.path, name="build")
            WORK
            await files.write("where", tree.path)
            await sh("false")
            return (await sh("cat out/a work || :", cwd=tree.path)).stdout
"""


@pytest.mark.parametrize("work", ["pass", 'await sh("echo work > work", cwd=tree.path, name="work")'])
def test_a_worktree_that_is_gone_gets_its_files_back(project, work):
    project.write(".gitignore", "out/\n")
    repository(project)
    source = WORKTREE.replace("WORK", work)
    assert project.run(source).code == 1
    shutil.rmtree(text(project, "where"), ignore_errors=True)
    done = retry(project, source.replace('"false"', '"true"'))
    assert done.result == ("built\n" if work == "pass" else "built\nwork\n")


def test_a_kept_worktree_that_was_removed_is_restored(project, server):
    server.script = writes
    repository(project)
    path = project.run("""
        from onyx_vm import worktree
        @program
        async def main() -> str:
            async with worktree("w") as tree:
                await run(prompt="write a.txt work", cwd=tree.path)
            return tree.path
    """).result
    git(project, "worktree", "remove", "--force", path)
    git(project, "branch", "-D", "onyx/w")
    assert retry(project).result == path and text(project, f"{path}/a.txt") == "work\n" and server.count == 2


def test_without_its_snapshots_a_retry_asks(project, home):
    project.write("code.txt", "good")
    project.run(SHIP)
    shutil.rmtree(home / "snapshots")
    project.write("code.txt", "good too")
    assert "no snapshots" in retry(project).error["message"]
    assert retry(project, None, "--keep").code == 1 and ran(project) == ["ship"]
    project.write("token.txt", "")
    assert retry(project).code == 0 and ran(project) == ["ship"]


def test_a_daily_budget_carries_over(project, server):
    server.script = lambda seen: Reply("ok", usage=Usage(10, 2000))
    source = """
        @program
        async def main() -> float:
            await run(prompt="Go")
            return (await spending()).left
    """
    left = project.run(source, "--budget", "5/day").result
    assert left < 5 and retry(project, source.replace("Go", "Go on")).result == pytest.approx(2 * left - 5)
