"""Diff, undo and retry from a machine that took none of the snapshots. Each worker has its own ONYX_HOME."""

import os
import shutil
import zlib

from support.cluster import gate, lines
from support.postgres import use_store
from support.project import wait_until
from support.repositories import repository
from support.sandbox import git

from onyx_vm.service import Onyx

SECRET = "s3cr3t-value-of-the-key"


def stored_objects(project):
    with Onyx(project.path) as onyx:
        rows = onyx.store.query("SELECT data FROM objects WHERE id NOT LIKE 'undone/%'")
    return [zlib.decompress(data).partition(b"\0")[2] for (data,) in rows]


def test_a_killed_workers_changes_are_seen_and_undone_elsewhere(cluster, project, tmp_path):
    (project.path / "old").write_text("never committed\n")
    (project.path / ".env").write_text(f"API_KEY={SECRET}\n")
    first = cluster.worker("a", "--allow-read", tmp_path)
    source = f"""
        @program
        async def main() -> None:
            await sh("echo 1 > first; cp .env copy", name="first")
            await sh("rm -f old; echo $WORKER >> effects; {gate("../go")}", rerun=True)
            await files.write("second", "2")
    """
    run = cluster.queue(source, "--allow-read", tmp_path)
    wait_until(lambda: lines(project) == ["a"])
    first.kill()
    shutil.rmtree(tmp_path / "a-home/snapshots")
    cluster.worker("b", "--allow-read", tmp_path)
    wait_until(lambda: lines(project) == ["a", "b"])
    (tmp_path / "go").touch()
    assert cluster.outcome(run).cut_short == ["effects", "old"]
    diff = project.onyx("diff", run)
    assert all(text in diff.out for text in ("+a\n+b\n", "-never committed", "+++ b/first", "+++ b/second"))
    assert "copy was added. It is ignored, large or secret" in diff.err
    assert not any(SECRET.encode() in data for data in stored_objects(project))
    assert project.onyx("undo", run, "--json").json["files"] == ["effects", "first", "old", "second"]
    assert (project.path / "old").read_text() == "never committed\n"
    with Onyx(project.path) as onyx:
        onyx.prune(0)
    on_b = os.environ | {"ONYX_HOME": str(tmp_path / "b-home")}
    assert project.onyx("undo", run, "--redo", env=on_b).code == 0 and lines(project) == ["a", "b"]
    with Onyx(project.path) as onyx:
        onyx.prune(float("inf"))
    assert stored_objects(project) == []


APPENDS = """
    @program
    async def main() -> str:
        await sh("echo one >> notes", name="one")
        await sh("echo two >> notes", name="two")
        await sh("echo side > side", name="side")
        return await files.read("notes")
"""


def test_a_retry_on_another_worker_takes_back_old_output(cluster, project):
    first = cluster.worker("a")
    cluster.result(run := cluster.queue(APPENDS))
    first.kill()
    cluster.worker("b")
    project.write("main", APPENDS.replace("echo two", "echo 2"))
    again = project.onyx("retry", run, "--queue")
    assert cluster.result(again.out.strip()) == "one\n2\n"


def test_a_run_in_a_checkout_has_diff_retry_and_undo(cluster, project, tmp_path):
    remote = tmp_path / "remote.git"
    git(tmp_path, "init", "-q", "--bare", remote)
    repository(project.path, {"notes": "base\n"})
    git(project.path, "remote", "add", "origin", "../remote.git")
    git(project.path, "push", "-q", "origin", "main")
    first = cluster.worker("a", "--allow-write", remote)
    cluster.result(run := cluster.queue(APPENDS, "--git", "origin"))
    first.kill()
    assert " base\n+one\n+two\n" in project.onyx("diff", run).out
    cluster.worker("b", "--allow-write", remote)
    # It leaves the same text, so the step after it is kept, and its file is put back.
    project.write("main", APPENDS.replace("echo two", "echo 'two'"))
    again = project.onyx("retry", run, "--queue").out.strip()
    assert cluster.result(again) == "base\none\ntwo\n"
    assert git(remote, "show", f"onyx/{again}:side") == "side"
    assert "onyx/" in project.onyx("undo", again).err and (project.path / "notes").read_text() == "base\n"
    git(project.path, "pull", "-q", "origin", f"onyx/{again}")
    assert project.onyx("undo", again, "two").code == 0
    assert (project.path / "notes").read_text() == "base\none\n"


def test_snapshots_are_copied_with_a_store(project, home, postgres, database):
    run = project.run(APPENDS).json["run"]
    use_store(home, postgres.address(database))
    assert project.onyx("store", "copy").code == 0
    shutil.rmtree(home / "snapshots")
    assert "+one\n+two\n" in project.onyx("diff", run).out
