"""Workspaces that travel as commits, between workers that share no folder."""

from pathlib import Path

import pytest
from support.project import wait_until
from support.repositories import repository
from support.sandbox import git
from support.server import call
from support.sshd import lab_server


@pytest.fixture
def remote(project, tmp_path):
    remote = tmp_path / "remote.git"
    git(tmp_path, "init", "-q", "--bare", remote)
    repository(project.path, {"notes": "base\n", "old": "gone soon\n", ".gitignore": "*.ckpt\n__pycache__\n"})
    git(project.path, "remote", "add", "origin", "../remote.git")
    git(project.path, "push", "-q", "origin", "main")
    return remote


@pytest.fixture
def sshd(tmp_path):
    with lab_server(Path.home(), tmp_path):
        yield


def test_a_killed_workers_changes_and_commits_are_restored(cluster, project, server, remote, tmp_path):
    server.script = lambda seen: "ok" if seen.turn else call("shell", command="echo agent >> notes")
    first = cluster.worker("a", "--allow-write", remote)
    run = cluster.queue(
        """
        @program
        async def main() -> list[str]:
            await sh("git rm -q old && git -c user.name=A -c user.email=a@b commit -qm Tidy")
            await sh("mkdir __pycache__; touch __pycache__/x.pyc")
            await files.write("new", "untracked")
            # The worker's own pushes must not heed the clone's settings.
            await sh("git config url./nowhere.insteadOf /")
            await run(prompt="Add a note")
            await sh("[ $WORKER = b ] || { touch halfway; sleep 600; }", rerun=True)
            await files.append("notes", "last\\n")
            shown = await sh("git branch --show-current; git log --format=%s; git status --short; cat notes")
            return shown.stdout.splitlines()
        """,
        *("--git", "origin"),
    )
    wait_until(lambda: list(tmp_path.glob("a/*/*/work/halfway")))
    cluster.worker("b", "--allow-write", remote)
    first.kill()
    assert cluster.result(run) == ["main", "Tidy", "first", " M notes", "?? new", "base", "agent", "last"]
    assert git(remote, "show", f"onyx/{run}:notes").split() == ["base", "agent", "last"]
    assert git(remote, "ls-tree", "--name-only", f"onyx/{run}").split() == [".gitignore", "new", "notes"]
    assert "Tidy" in git(remote, "log", "--format=%s", f"onyx/{run}")
    assert git(remote, "log", "--format=%s", "main") == "first"
    assert (project.path / "notes").read_text() == "base\n"
    wait_until(lambda: not list(tmp_path.glob("b/*/*")))
    assert f"on the branch onyx/{run}" in project.onyx("retry", run).err
    again = project.onyx("retry", run, "--queue", "--keep").out.strip()
    assert cluster.result(again) == cluster.result(run)
    assert git(remote, "rev-parse", f"onyx/{again}") == git(remote, "rev-parse", f"onyx/{run}")


def test_a_run_stops_rather_than_go_on_without_what_no_commit_holds(cluster, project, remote, sshd, tmp_path):
    source = """
        @program
        async def main() -> str:
            await sh("echo weights > model.ckpt; echo trained >> notes")
            await ask("Go on?")
            return (await sh("ls; cat notes")).stdout
    """
    (project.path / "notes").write_text("not committed\n")
    assert "M notes" in project.run(source, "--queue", "--git", "origin").error["message"]
    git(project.path, "commit", "-qm", "Edit", "notes")
    assert "Push it first" in project.run(source, "--queue", "--git", "origin").error["message"]
    git(project.path, "push", "-q", "origin", "main")

    git(project.path, "remote", "set-url", "origin", "lab:remote.git")
    first = cluster.worker("a", "--allow-ssh")
    run = cluster.queue(source, "--git", "origin")
    project.wait_for("ask", run=run)
    first.terminate()
    assert first.wait(60) == 0
    cluster.worker("b", "--allow-ssh")
    outcome = cluster.outcome(run)
    (kept,) = tmp_path.glob("a/*/*/work/model.ckpt")
    assert (outcome.status, outcome.error.type) == ("suspended", "WorkspaceIncomplete")
    assert "model.ckpt" in outcome.error.message and str(kept.parent) in outcome.error.message

    assert str(kept.parent) in "".join(project.onyx("trace", run).out.split())
    assert project.onyx("resume", run, "--queue").code == 0
    assert project.onyx("answer", run, "yes").code == 0
    assert cluster.result(run) == "notes\nold\nnot committed\ntrained\n"


def test_a_pools_changes_come_back_or_conflict_loudly(cluster, project, remote):
    cluster.worker("a", "--allow-write", remote)
    cluster.worker("big", "--pool", "gpu", "--allow-write", remote)
    cluster.worker("locked", "--pool", "locked")
    run = cluster.queue(
        """
        from onyx_vm import MergeConflict, worktree

        @program
        async def apart() -> None:
            async with worktree("job"):
                pass

        @program
        async def main() -> list[str]:
            await files.write("data", "input")
            done = await sh("cp data result; echo $WORKER >> notes; touch big.ckpt", on="gpu")
            said = [done.stderr, await files.read("result"), await files.read("notes")]
            both = [sh(f"echo {n} > notes", on="gpu") for n in (1, 2)]
            ends = await asyncio.gather(*both, sh("true", on="locked"), return_exceptions=True)
            ends += await asyncio.gather(run(apart(), on="gpu"), return_exceptions=True)
            return said + [str(end) for end in ends if isinstance(end, (MergeConflict, CommandFailed))]
        """,
        *("--git", "origin"),
    )
    note, result, notes, conflict, refusal, no_worktree = cluster.result(run)
    assert "which has no worktree" in no_worktree
    assert "big.ckpt" in note and (result, notes) == ("input", "base\nbig\n")
    assert f"the worker needs: --allow-write {remote}" in refusal
    _, kept = git(remote, "for-each-ref", "--format=%(refname:short)", "refs/heads/onyx").split()
    assert kept in conflict
    assert {git(remote, "show", f"{branch}:notes") for branch in (kept, f"onyx/{run}")} == {"1", "2"}


def test_a_folder_that_the_commit_lacks_is_no_workspace(cluster, project, remote):
    (folder := project.path / "empty").mkdir()
    path = project.write("main", "\n@program\nasync def main() -> None:\n    await sh('true')")
    queued = project.onyx("run", path, "--json", "--queue", "--git", "origin", cwd=folder)
    cluster.worker("a", "--allow-write", remote)
    assert "has no folder empty" in cluster.outcome(queued.json["run"]).error.message


def test_more_empty_folders_than_are_carried_are_named_as_left_out(cluster, project, remote):
    first = cluster.worker("a", "--allow-write", remote)
    source = """
        @program
        async def main() -> None:
            await sh("seq 10001 | xargs mkdir")
            await ask("Go on?")
    """
    run = cluster.queue(source, "--git", "origin")
    project.wait_for("ask", run=run)
    first.terminate()
    assert first.wait(60) == 0
    cluster.worker("b", "--allow-write", remote)
    error = cluster.outcome(run).error
    assert error.type == "WorkspaceIncomplete" and "10,001 empty folders" in error.message
