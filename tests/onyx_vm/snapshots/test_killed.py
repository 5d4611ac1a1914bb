"""After `kill -9`, whoever comes next records what the command at work had changed."""

import shutil

import pytest
from support.project import wait_until

SOURCE = """
    @program
    async def main() -> None:
        await sh("echo done > first.txt", name="first")
        command = "test -e half.txt || { rm old.txt; echo half > half.txt; sleep 100; }"
        await sh(command, name="second", rerun=True)
"""
MIXED = "may include edits that you made since"


def stop_halfway(project, stop="kill", source=SOURCE):
    project.write("main", source)
    (project.path / "old.txt").write_text("never committed\n")
    process = project.start("run", "main", "--id", "r")
    wait_until((project.path / "half.txt").exists)
    getattr(process, stop)()
    project.finish(process)


def texts(project):
    return {path.name: path.read_text() for path in project.path.glob("*.txt")}


def test_diff_records_it_once_and_undo_takes_it_back(project):
    stop_halfway(project)
    (project.path / "early.txt").write_text("mine\n")
    diff = project.onyx("diff", "r", "second")
    assert "+half" in diff.out and "-never committed" in diff.out and "+done" not in diff.out
    assert "early.txt, half.txt, old.txt" in diff.err and MIXED in diff.err
    (project.path / "late.txt").write_text("mine\n")
    left = texts(project)
    undone = project.onyx("undo", "r")
    assert undone.code == 0 and MIXED in undone.err
    assert texts(project) == {"old.txt": "never committed\n", "late.txt": "mine\n"}
    assert project.onyx("undo", "r", "--redo").code == 0 and texts(project) == left


@pytest.mark.parametrize("words", [["resume"], ["retry", "--keep"]])
def test_the_run_that_goes_on_names_the_files(project, words):
    stop_halfway(project)
    done = project.onyx(*words, "r")
    assert done.code == 0 and "half.txt, old.txt were found afterwards" in done.err
    assert project.onyx("undo", "last").code == 0
    assert texts(project) == {"old.txt": "never committed\n"}


def test_retry_does_not_take_an_edit_after_the_kill_for_the_steps(project):
    stop_halfway(project)
    (project.path / "first.txt").write_text("mine\n")
    project.write("main", SOURCE.replace("sleep 100", "true"))
    asked = project.onyx("retry", "r")
    assert asked.code == 2 and "main/first" in asked.err
    assert "half.txt, from main/second: Onyx was killed" in asked.err
    assert project.onyx("retry", "r", "--keep").code == 0
    assert texts(project) == {"first.txt": "mine\n", "half.txt": "half\n"}


def test_files_that_cease_to_be_ignored_are_not_its_work(project):
    (project.path / "data").mkdir()
    (project.path / "data/rows").write_text("mine\n")
    (project.path / ".gitignore").write_text("data/\n")
    stop_halfway(project, source=SOURCE.replace("rm old.txt", "rm .gitignore"))
    assert project.onyx("undo", "r", "--json").json["files"] == [".gitignore", "first.txt", "half.txt"]


def test_without_its_snapshot_the_step_is_named(project, home):
    stop_halfway(project)
    shutil.rmtree(home / "snapshots")
    assert "killed while main/second was writing" in project.onyx("resume", "r").err


def test_a_command_that_was_stopped_in_good_order_needs_no_warning(project):
    stop_halfway(project, "terminate")
    (project.path / "later.txt").write_text("mine\n")
    undone = project.onyx("undo", "r")
    assert undone.code == 0 and "killed" not in undone.err
    assert texts(project).keys() == {"old.txt", "later.txt"}
