"""What a run does to its folder or its worker, and what the guards of a takeover prevent."""

import asyncio
import os
import signal
import time

import pytest
from procrastinate.exceptions import ConnectorException
from support.cluster import gate, lines
from support.project import children_of, wait_until
from support.repositories import repository
from support.sandbox import git

from harness.confinement.policy import Permissions
from onyx_vm.cluster.checkout import Checkout
from onyx_vm.cluster.consumer import RetryingConnector, ThreadOpened
from onyx_vm.cluster.queue import unfinished_run
from onyx_vm.cluster.takeovers import Attempt, Quarantine, TooManyCrashes
from onyx_vm.cluster.workspace_id import WorkspaceMissing
from onyx_vm.service import Onyx

IDLE = "\n@program\nasync def main() -> None:\n    await sh('true')"


@pytest.fixture
def remote(project, tmp_path):
    remote = tmp_path / "remote.git"
    git(tmp_path, "init", "-q", "--bare", remote)
    repository(project.path, {"notes": "base\n", "src/only": "", ".gitignore": "*.ckpt\n"})
    git(project.path, "remote", "add", "origin", "../remote.git")
    git(project.path, "push", "-q", "origin", "main")
    return remote


@pytest.mark.parametrize(
    ("command", "then"),
    [("git init -q", "resume"), ("git init -q; git clean -qfdx", "cancel"), ("true", "retry")],
)
def test_a_folder_that_becomes_a_repository_is_still_the_runs(cluster, project, command, then):
    source = f"\n@program\nasync def main() -> str:\n    await sh({command!r})\n    return await ask('Well?')"
    assert project.run(source).code == 3
    git(project.path, "init", "-q")
    project.onyx("answer", "last", "yes")
    done = project.onyx(then, "last")
    assert "does not have that folder" not in done.err
    expected = {"resume": ["completed"], "retry": ["suspended"], "cancel": ["cancelled", "completed"]}
    assert project.record().status in expected[then] and len(project.rows("last", "run_start")) in (1, 2)


def test_empty_folders_survive_parking_and_a_pool(cluster, project, remote):
    cluster.worker("a", "--allow-write", remote, "--pool", "default", "--pool", "gpu")
    run = cluster.queue(
        """
        @program
        async def main() -> list[str]:
            await sh("mkdir -p out/deep './-a b' gone; rm src/only")
            await sh("test -d out/deep && mkdir made", on="gpu")
            await sh("rmdir gone")
            await ask("Go on?")
            return sorted((await sh("find . -name .git -prune -o -type d -print")).stdout.splitlines())
        """,
        *("--git", "origin"),
    )
    assert cluster.outcome(run).error.type == "Question"
    project.onyx("answer", run, "yes")
    assert cluster.result(run) == [".", "./-a b", "./made", "./out", "./out/deep", "./src"]


def test_a_run_with_files_that_no_commit_holds_is_not_parked(cluster, project, remote):
    cluster.worker("a", "--allow-write", remote)
    source = """
        @program
        async def main() -> str:
            await files.write("model.ckpt", "weights")
            await ask("Go on?")
            return await files.read("model.ckpt")
    """
    run = cluster.queue(source, "--git", "origin")
    project.wait_for("ask", run=run)
    time.sleep(2)  # Four of the worker's checks.
    assert project.record(run).status == "running"
    project.onyx("answer", run, "yes")
    assert cluster.result(run) == "weights"


def test_an_address_with_a_login_is_never_stored(cluster, project, remote):
    git(project.path, "remote", "set-url", "origin", "https://me:secret@git.invalid/x.git")
    done = project.run(IDLE, "--queue", "--git", "origin")
    assert "holds a login" in done.error["message"] and "secret" not in repr(done)
    assert project.onyx("runs", "--json").json == []


def test_a_pool_refuses_a_worktree_or_an_absolute_folder(cluster, project, remote):
    cluster.worker("a", "--allow-write", remote, "--pool", "default", "--pool", "gpu")
    run = cluster.queue(
        """
        from onyx_vm import worktree

        @program
        async def main() -> list[str]:
            async with worktree("job") as tree:
                places = [".onyx/worktrees/job", (await sh("pwd")).stdout.strip()]
                tries = [sh("true", cwd=place, on="gpu") for place in places]
                return [str(end) for end in await asyncio.gather(*tries, return_exceptions=True)]
        """,
        *("--git", "origin"),
    )
    assert ["which has no worktree" in said for said in cluster.result(run)] == [True, True]


def test_after_a_takeover_the_earlier_owner_cannot_push(cluster, project, remote, tmp_path, monkeypatch):
    first = cluster.worker("a", "--allow-write", remote)
    source = "\n@program\nasync def main() -> None:\n    await sh('sleep 600', rerun=True)"
    run = cluster.queue(source, "--git", "origin")
    project.wait_for("began", run=run)
    monkeypatch.chdir(tmp_path)
    earlier = Checkout(project.record(run).launch.place, run, Permissions(write=(str(remote),)))

    async def push_late():
        await earlier.restore()
        first.kill()
        cluster.worker("b", "--allow-write", remote)
        await asyncio.to_thread(project.wait_for, "began", 2, run)
        (earlier.root / "notes").write_text("late\n")
        with pytest.raises(WorkspaceMissing, match="rejected"):
            await earlier.save("Late")
        await earlier.aclose()

    asyncio.run(push_late())
    assert git(remote, "show", f"onyx/{run}:notes") == "base"


def set_deaths(project, run, deaths, fruitless):
    with Onyx(project.path) as onyx:
        sql = "UPDATE queue SET deaths = ?, fruitless = ? WHERE run = ?"
        onyx.store.query(sql, deaths, fruitless, onyx.find(run).number)


def test_a_run_that_keeps_killing_its_worker_is_left_to_a_person(cluster, project):
    source = f"""
        @program
        async def main() -> None:
            await sh("echo $WORKER >> effects; {gate("mended")}", rerun=True)
    """
    run = cluster.queue(source)
    set_deaths(project, run, 2, 2)
    first = cluster.worker("a")
    wait_until(lambda: lines(project) == ["a"])
    first.kill()
    second = cluster.worker("b")
    wait_until(lambda: lines(project) == ["a", "b"])
    # This time only the program's process dies, as under the system's out-of-memory killer.
    for child in children_of(second.pid):
        with open(f"/proc/{child}/cmdline") as command:
            if "onyx_vm.guest" in command.read():
                os.kill(child, signal.SIGKILL)
    error = cluster.outcome(run).error
    assert error.type == "TooManyCrashes" and "died 4 times" in error.message
    (project.path / "mended").touch()
    assert project.onyx("resume", run, "--queue").code == 0
    cluster.result(run)


def test_a_finished_step_and_a_clean_hand_over_clear_a_runs_record(cluster, project):
    source = "\n@program\nasync def main() -> None:\n    await sh('true')\n    await sh('sleep 600')"
    run = cluster.queue(source)
    set_deaths(project, run, 3, 3)
    worker = cluster.worker("a")
    project.wait_for("began", 2, run)
    with Onyx(project.path) as onyx:
        assert onyx.store.query("SELECT deaths, fruitless FROM queue") == [(4, 0)]
        worker.terminate()
        worker.wait(60)
        assert onyx.store.query("SELECT deaths, fruitless FROM queue") == [(0, 0)]


def test_two_suspects_never_share_a_worker(cluster, project):
    runs = [cluster.queue(IDLE) for _ in range(4)]
    for run, counts in zip(runs, [(2, 2), (3, 3), (9, 1), (20, 0)], strict=True):
        set_deaths(project, run, *counts)
    with Onyx(project.path) as onyx:
        first, second, sound = (Attempt(onyx.store, onyx.find(run)) for run in runs[:3])
        with pytest.raises(TooManyCrashes):
            Attempt(onyx.store, onyx.find(runs[3]))
    quarantine = Quarantine()
    with quarantine.holding(first):
        assert quarantine.has_room_for(sound) and not quarantine.has_room_for(second)
    assert quarantine.has_room_for(second)


@pytest.mark.anyio
async def test_a_login_is_finished_while_the_event_loop_stands_still(postgres, database):
    opening = asyncio.create_task(ThreadOpened.connect(postgres.address(database), application_name="late"))
    await asyncio.sleep(0)
    sql = "SELECT 1 FROM pg_stat_activity WHERE application_name = 'late'"
    wait_until(lambda: postgres.sql(database, sql), timeout=20)
    async with await opening as connection:
        assert await (await connection.execute("SELECT 1")).fetchall() == [(1,)]


def test_deaths_are_forgotten_once_a_run_has_worked_for_long_enough(cluster, project, monkeypatch):
    run = cluster.queue(IDLE)
    set_deaths(project, run, 19, 0)
    with Onyx(project.path) as onyx:
        attempt, counts = Attempt(onyx.store, onyx.find(run)), []
        for progressed, seconds in ((True, 600), (False, -1), (True, -1)):
            monkeypatch.setattr(attempt, "_has_progressed", progressed)
            monkeypatch.setattr("onyx_vm.cluster.takeovers.STABLE_SECONDS", seconds)
            attempt.poll()
            counts += onyx.store.query("SELECT deaths FROM queue")[0]
    assert counts == [19, 19, 0]


def test_a_run_that_ended_as_its_worker_died_is_not_taken_again(cluster, project):
    run = cluster.queue(IDLE)
    with Onyx(project.path) as onyx:
        assert unfinished_run(onyx.store, run).id == run
        onyx.store.query("UPDATE runs SET status = 'completed'")
        assert unfinished_run(onyx.store, run) is None and onyx.store.query("SELECT * FROM queue") == []


@pytest.mark.anyio
async def test_of_the_queues_errors_only_a_job_that_is_gone_is_passed_over(postgres, database):
    connector = RetryingConnector(conninfo=postgres.address(database))
    await connector.open_async()
    try:
        await connector.execute_query_async("DO $$ BEGIN RAISE 'Job was not found'; END $$")
        with pytest.raises(ConnectorException):
            await connector.execute_query_async("SELECT * FROM absent")
    finally:
        await connector.close_async()
