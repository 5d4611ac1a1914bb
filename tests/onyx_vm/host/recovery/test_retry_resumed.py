"""Retry and its snapshots, across a stop, on both stores, and with commands that ran side by side."""

import pytest


@pytest.mark.usefixtures("both_stores")
def test_a_retry_that_is_stopped_midway_still_puts_kept_work_back(project):
    source = """
        @program
        async def main() -> None:
            await sh("echo one >> log.txt # why", name="first")
            QUESTION
            await sh("echo two >> log.txt", name="second")
    """
    project.run(source.replace("QUESTION", ""))
    project.write("main", source.replace("why", "how").replace("QUESTION", "await ask('Sure?')"))
    assert project.onyx("retry", "last").code == 3 and (project.path / "log.txt").read_text() == "one\n"
    project.onyx("answer", "last", "yes")
    assert project.onyx("resume", "last").code == 0 and (project.path / "log.txt").read_text() == "one\ntwo\n"
    assert [row.step for row in project.rows("last", "began")] == ["main/first"]


def test_output_that_cannot_be_told_from_a_siblings_is_asked_about(project):
    source = """
        WAIT = "until [ -e $TMPDIR/{} ]; do sleep 0.01; done"
        @program
        async def main() -> None:
            await asyncio.gather(
                sh(WAIT.format("a") + "; touch $TMPDIR/b", name="beside"),
                sh("touch old $TMPDIR/a; " + WAIT.format("b"), name="edited"),
            )
    """
    project.run(source)
    project.write("main", source.replace("touch old", "touch new"))
    asked = project.onyx("retry", "last")
    assert asked.code == 2 and "side by side with main/beside" in asked.err
    assert project.onyx("retry", "last", "--redo-stale").code == 0
    assert (project.path / "new").exists() and not (project.path / "old").exists()


def test_a_resumed_retry_keeps_the_second_of_two_equal_calls(project, server):
    server.script = ["one", "two", "again", "paid twice"]
    source = """
        @program
        async def main() -> list[str]:
            first = await run("voter", prompt="Vote", tools=[])
            QUESTION
            return [first, await run("voter", prompt="Vote", tools=[])]
    """
    assert project.run(source.replace("QUESTION", "")).result == ["one", "two"]
    project.write("main", source.replace("QUESTION", "await ask('Sure?')"))
    assert project.onyx("retry", "last", "--redo", "main/voter").code == 3
    project.onyx("answer", "last", "yes")
    assert project.onyx("resume", "last", "--json").result == ["again", "two"]
