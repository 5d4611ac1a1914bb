"""A step does not run again on top of its own ignored output, and none of that is ever deleted."""

import errno
import shutil
from pathlib import Path

import pytest

from onyx_vm.service import Onyx, RetryUnanswered

pytestmark = pytest.mark.anyio


@pytest.fixture
async def run(project):
    """Runs those commands in a row, and from the second time on retries."""
    project.write(".gitignore", "out/\n*.log\n")
    with Onyx(project.path) as onyx:

        async def run(*commands, **terms):
            is_retry = (project.path / "main.program.py").exists()
            steps = "".join(f"    await sh({each!r}, name='s{n}')\n" for n, each in enumerate(commands))
            project.write("main", f"\n@program\nasync def main() -> None:\n{steps}")
            launch = onyx.retry_launch("last", **terms) if is_retry else onyx.launch("main", **terms)
            outcome = await (await onyx.start(launch)).outcome()
            run.ran = [row.step[5:] for row in onyx.rows(onyx.find("last"), kinds=["began"])]
            return outcome

        yield run


def text(project, name):
    return (project.path / name).read_text()


def set_aside(home):
    return sorted(path.read_text() for path in home.glob("snapshots/*/*/set-aside/**/*") if path.is_file())


@pytest.mark.parametrize("is_another_disk", [False, True])
async def test_old_output_is_moved_away_and_that_of_a_kept_step_back(
    project, home, run, monkeypatch, is_another_disk
):
    def refuse(*_):
        raise OSError(errno.EXDEV, "Invalid cross-device link")

    if is_another_disk:
        monkeypatch.setattr(Path, "rename", refuse)
    build, log = "mkdir out; echo one > out/a; ln -s a out/b", "mkdir logs; echo 1 >> logs/a.log"
    await run("test ! -e out # old", build, log)
    assert (await run("test ! -e out # new", build, log)).status == "completed"
    assert (run.ran, text(project, "out/b"), set_aside(home)) == (["s0"], "one\n", [])
    assert (await run("test ! -e out # new", build, log.replace("1", "2"))).status == "completed"
    assert (run.ran, text(project, "logs/a.log"), set_aside(home)) == (["s2"], "2\n", ["1\n"])


@pytest.mark.parametrize("when", ["before", "since"])
async def test_what_holds_more_than_the_steps_output_is_asked_about(project, home, run, when):
    if when == "before":
        project.write("a.log", "mine\n")
    await run("echo 1 >> a.log")
    if when == "since":
        project.write("a.log", "mine\n1\n")
    with pytest.raises(RetryUnanswered, match=r"a\.log, from main/s0: it is ignored"):
        await run("echo 2 >> a.log")
    await run("echo 2 >> a.log", keep=True)
    assert (text(project, "a.log"), set_aside(home)) == ("mine\n1\n2\n", [])


async def test_a_folder_that_several_steps_filled_is_made_again_whole(project, run):
    await run("mkdir out", "echo 1 >> out/a")
    with pytest.raises(RetryUnanswered, match="out, from main/s1"):
        await run("mkdir out", "echo 2 >> out/a")
    await run("mkdir out", "echo 2 >> out/a", redo_stale=True)
    assert (run.ran, text(project, "out/a")) == (["s0", "s1"], "2\n")


async def test_a_retry_that_fails_early_gives_it_back_and_a_prune_frees_it(project, home, run):
    await run("true", "echo 1 >> a.log")
    assert (await run("false", "echo 1 >> a.log")).status == "failed" and text(project, "a.log") == "1\n"
    await run("true", "echo 2 >> a.log")
    assert (text(project, "a.log"), set_aside(home)) == ("2\n", ["1\n"])
    assert project.onyx("runs", "prune", "--older-than", "0s").code == 0 and set_aside(home) == []


async def test_a_retry_that_fails_early_gives_back_the_rest_although_an_ignored_file_is_in_the_way(
    project, run
):
    later = "echo work > work; echo 1 >> a.log"
    await run("true", later)
    assert (await run("echo 2 > a.log; false", later)).status == "failed"
    assert (text(project, "work"), text(project, "a.log")) == ("work\n", "2\n")


async def test_removing_it_by_hand_answers_the_question(project, run):
    project.write("out/a.txt", "mine\n")
    await run("mkdir -p out; echo 1 >> out/a.txt")
    shutil.rmtree(project.path / "out")
    await run("mkdir -p out; echo 2 >> out/a.txt")
    assert text(project, "out/a.txt") == "2\n"
