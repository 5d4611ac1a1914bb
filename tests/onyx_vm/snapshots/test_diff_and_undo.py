import os
import subprocess
import sys
import time

import pytest
from support.project import wait_until
from support.server import call

from onyx_vm.service import Onyx
from onyx_vm.snapshots import scanner


def git(project, *words, **options):
    identity = ["-c", "user.name=A", "-c", "user.email=a@example.com"]
    done = subprocess.run(["git", *identity, *words], cwd=project.path, capture_output=True, **options)
    assert done.returncode == 0, done.stderr
    return done.stdout


def commands(*lines):
    steps = "".join(f"    await sh({line!r})\n" for line in lines)
    return f"\n@program\nasync def main() -> None:\n{steps}"


def contents(project):
    found = (path for path in project.path.rglob("*") if ".git" not in path.parts and not path.is_dir())
    return {
        str(path.relative_to(project.path)): (
            os.readlink(path) if path.is_symlink() else path.read_bytes(),
            path.lstat().st_mode,
        )
        for path in found
    }


def changed(project, *words):
    return {each["path"]: each for each in project.onyx("diff", "last", *words, "--json").json}


def test_undo_restores_exact_bytes_and_leaves_git_alone(project, home):
    git(project, "init", "-q")
    project.write(".gitattributes", "* text=auto eol=lf\n")
    project.write(".gitignore", "*.log\nbuild/\n")
    project.write("build/tracked.txt", "tracked\n")
    project.write("nested/inner.txt", "inner\n")
    git(project, "add", "-f", "build/tracked.txt")
    git(project, "commit", "-qm", "First")
    git(project, "init", "-q", "nested")
    (project.path / "crlf.txt").write_bytes(b"one\r\ntwo\r\n")
    (project.path / os.fsdecode(b"caf\xe9")).write_bytes(b"\xe9\0\xff")
    project.write("never committed.txt", "mine\n").chmod(0o600)
    project.write("folder/file.txt", "in a folder\n")
    source = commands(
        r"printf 'three\r\n' >> crlf.txt; rm caf* never*",
        "echo x >> build/tracked.txt; echo x > nested/inner.txt",
        "rm -r folder; echo file > folder; ln -s /etc/hostname link; mkdir -p a/b; echo new > a/b/c",
        "echo TOP-''SECRET-LOG > out.log",
    )
    project.write("main", source)
    before, index = contents(project), (project.path / ".git/index").read_bytes()
    done = project.onyx("run", "main")
    assert done.code == 0 and "a/b/c" in done.err
    after = contents(project)
    assert not changed(project)["out.log"]["stored"]
    assert "a/b/c" in project.onyx("trace", "last").out
    patch = project.onyx("diff", "last", text=False).out
    assert b"+three\r\n" in patch and b"TOP-SECRET" not in patch

    undone = project.onyx("undo", "last")
    assert undone.code == 0 and "out.log" in undone.err
    assert contents(project) == before | {"out.log": after["out.log"]} and not (project.path / "a").exists()
    assert project.onyx("undo", "last", "--redo").code == 0 and contents(project) == after
    assert project.onyx("undo", "last", "--redo").code == 2
    assert (project.path / ".git/index").read_bytes() == index and not git(project, "stash", "list")
    [private] = home.glob("snapshots/*/*")
    assert private.stat().st_mode & 0o777 == 0o700
    assert b"TOP-SECRET" not in git(project, "-C", private, "cat-file", "--batch-all-objects", "--batch")


def test_the_patch_applies_and_hides_secrets(project, monkeypatch):
    monkeypatch.setenv("SOME_API_KEY", "sk-0123456789abcdef")
    project.write("a.txt", "one\n")
    project.run(commands("echo two >> a.txt; printf '\\0\\1' > b.bin", "echo sk-01234''56789abcdef > key"))
    assert "+[redacted:SOME_API_KEY]" in project.onyx("diff", "last").out
    patch, after = project.onyx("diff", "last", "main/sh", text=False).out, contents(project)
    assert project.onyx("undo", "last", "main/sh").out.split() == ["a.txt", "b.bin"]
    git(project, "apply", input=patch)
    assert contents(project) == after


def test_a_secret_that_the_run_deleted_is_hidden_too(project):
    project.write(".env", "DB_PASSWORD=correct-horse-1\n")
    project.run(commands("rm .env"))
    patch = project.onyx("diff", "last").out
    assert "DB_PASSWORD" in patch and "correct-horse" not in patch


def test_later_edits_stay_and_a_conflict_changes_nothing(project):
    lines = "".join(f"{number}\n" for number in range(20))
    file = project.write("a.txt", lines)
    project.run(commands("sed -i s/^2$/two/ a.txt; echo new > b.txt"))
    file.write_text(lines.replace("\n2\n", "\nTWO\n"))
    refused = project.onyx("undo", "last")
    assert refused.code == 1 and "a.txt" in refused.err and (project.path / "b.txt").exists()
    file.write_text(lines.replace("\n2\n", "\ntwo\n").replace("17", "mine"))
    assert project.onyx("undo", "last").code == 0
    assert file.read_text() == lines.replace("17", "mine") and not (project.path / "b.txt").exists()


def test_what_changes_between_steps_is_the_users(project, server):
    def script(seen):
        if seen.turn == 1:
            time.sleep(0.05)
            project.write("users.txt", "while the model thought\n")
        calls = [call("write_file", path="tool.txt", content="x"), call("shell", command="echo > shell.txt")]
        return [*calls, "done"][seen.turn]

    server.script = script
    done = project.run("""
        @program
        async def main() -> None:
            await run("writer", prompt="Go")
            await sleep(0.05)
            await files.write("program.txt", "y")
    """)
    assert done.code == 0
    assert {path: each["steps"] for path, each in changed(project).items()} == {
        "tool.txt": ["main/writer"],
        "shell.txt": ["main/writer"],
        "program.txt": ["main/write"],
    }
    assert sorted(changed(project, "writer")) == ["shell.txt", "tool.txt"]
    assert project.onyx("diff", "last", "nobody").code == 2


def test_steps_that_wrote_side_by_side_are_all_named(project):
    project.run("""
        @program
        async def main() -> None:
            await asyncio.gather(
                sh("until [ -e $TMPDIR/a ]; do sleep 0.01; done; echo > own; touch $TMPDIR/b"),
                sh("touch one $TMPDIR/a; until [ -e $TMPDIR/b ]; do sleep 0.01; done"),
            )
    """)
    files = changed(project)
    assert files["own"]["steps"] == ["main/sh"] and sorted(files["one"]["steps"]) == ["main/sh", "main/sh#2"]
    assert "side by side" in project.onyx("diff", "last", "main/sh#2").err


def test_a_folder_that_ceases_to_be_ignored_is_not_the_runs_work(project):
    project.write(".gitignore", "data/\n")
    project.write("data/mine.csv", "1\n")
    project.run(commands("echo 'other/' > .gitignore"))
    assert project.onyx("undo", "last").out.split() == [".gitignore"]
    assert (project.path / "data/mine.csv").exists()


def test_a_worktree_shows_as_its_merge_or_as_itself(project):
    git(project, "init", "-q")
    git(project, "commit", "-qm", "First", "--allow-empty")
    done = project.run("""
        from onyx_vm import worktree
        @program
        async def main() -> str:
            async with worktree("merged") as tree:
                await sh("echo one > merged.txt", cwd=tree.path)
                await tree.merge()
            async with worktree("kept") as tree:
                await sh("echo two > kept.txt", cwd=tree.path)
            return tree.path
    """)
    assert {path: each["worktree"] for path, each in changed(project).items()} == {
        "merged.txt": None,
        "kept.txt": done.result,
    }
    head = git(project, "rev-parse", "HEAD")
    assert project.onyx("undo", "last").code == 0
    assert not (project.path / "merged.txt").exists() and not os.path.exists(f"{done.result}/kept.txt")
    assert git(project, "rev-parse", "HEAD") == head


def test_pruning_frees_what_only_old_runs_needed(project, home):
    project.write("main", commands("echo first > a"))
    with Onyx(project.path) as onyx:
        project.onyx("run", "main", "--id", "old")
        project.run(commands("echo second > a"))
        project.run(commands("echo third > a"), "--id", "new")
        count = len(list(home.glob("snapshots/*/*/objects/*/*")))
        onyx.prune(onyx.find("new").created)
    assert 0 < len(list(home.glob("snapshots/*/*/objects/*/*"))) < count
    assert "-second\n+third" in project.onyx("diff", "new").out
    project.onyx("runs", "prune", "--older-than", "0s")
    assert not list(home.glob("snapshots/*/*/objects/*/*"))


@pytest.mark.anyio
async def test_past_the_limit_the_run_goes_on_and_says_so(project, monkeypatch):
    monkeypatch.setattr(scanner, "MAX_FILES", 2)
    project.write("main", commands("touch a b c"))
    with Onyx(project.path) as onyx:
        outcome = await onyx.run("main")
    assert outcome.status == "completed" and "over 2 files" in outcome.snapshots_off
    assert "over 2 files" in project.onyx("diff", "last").err and project.onyx("undo", "last").code == 2


def test_a_workspace_that_is_moved_suspends_the_run_and_is_not_made_anew(project):
    project.write("main", commands("echo > a").replace("    await", "    await anext(inbox())\n    await"))
    running = project.start("run", "main", "--id", "r")
    project.wait_for("program")
    moved = project.path.rename(project.path.with_name("moved"))
    project.onyx("notify", "r", "go", cwd=moved)
    done = project.finish(running)
    assert done.code == 3 and "has been moved" in done.err and not project.path.exists()
    moved.rename(project.path)
    assert project.onyx("resume", "r").code == 0 and (project.path / "a").exists()


def test_a_workspace_that_is_moved_during_a_command_is_not_taken_for_deleted(project):
    project.write("main", commands("touch began; until [ -e go ]; do sleep 0.02; done; echo > a", ":"))
    running = project.start("run", "main", "--id", "r")
    wait_until((project.path / "began").exists)
    moved = project.path.rename(project.path.with_name("moved"))
    (moved / "go").touch()
    assert project.finish(running).code == 3
    moved.rename(project.path)
    with Onyx(project.path) as onyx:
        changed = {each.path: each.status for each in onyx.changes("r").files}
    assert changed == (dict.fromkeys(["a", "began", "go"], "added") if sys.platform == "linux" else {})
