import shutil

import pytest
from support.repositories import clean, repository
from support.sandbox import git, put_on_path, script

from onyx_vm.testing import run_program

MERGE = """
from onyx_vm import MergeConflict, worktree
@program
async def main(work: str, meanwhile: str = "true", merge: bool = True) -> list:
    async with worktree("job") as tree:
        await sh(work, cwd=tree.path)
        await sh(meanwhile)
        try:
            said = await tree.merge() if merge else ""
        except (MergeConflict, CommandFailed) as error:
            said = str(error)
    return [said, tree.kept, tree.path]
"""


@pytest.fixture
def repo(project):
    files = {"a.txt": "a\n", "gone.txt": "old\n", "mine.txt": "mine\n", ".gitignore": "out/\n*.py*\n"}
    repository(project.path, files)
    git(project.path, "commit", "-q", "--allow-empty", "-m", "second")
    return project


def run(repo, **input):
    return run_program(repo.write("main", MERGE), input, workspace=repo.path)


@pytest.mark.parametrize(
    "meanwhile", ["git switch -c wip && git commit --allow-empty -m WIP", "git checkout HEAD~1"]
)
def test_a_merge_is_refused_once_the_checkout_has_left_its_branch(repo, meanwhile):
    before = git(repo.path, "rev-parse", "main")
    said, kept, _ = run(repo, work="echo b > b.txt", meanwhile=meanwhile).result
    assert kept and "git switch main" in said and not (repo.path / "b.txt").exists()
    assert git(repo.path, "rev-parse", "main") == before and git(repo.path, "show", "onyx/job:b.txt") == "b"


def test_work_that_is_merged_on_no_branch_keeps_its_own(repo):
    git(repo.path, "checkout", "-q", "--detach")
    ran = run(repo, work="echo b > b.txt")
    assert not ran.result[1] and (repo.path / "b.txt").exists() and "onyx/job is kept" in ran.printed
    assert git(repo.path, "show", "onyx/job:b.txt") == "b"


@pytest.mark.parametrize("large", ["new/large.bin", "a.txt"])
def test_a_write_that_fails_in_a_merge_leaves_the_checkout_as_it_was(repo, tmp_path, monkeypatch, large):
    # A limit on the size of files fails git's writes as a full disk does.
    limited = "case \"$*\" in *--ff-only*) trap '' XFSZ; ulimit -f 100;; esac"
    script(tmp_path / "bin/git", f'{limited}\nexec {shutil.which("git")} "$@"')
    put_on_path(monkeypatch, tmp_path / "bin")
    (repo.path / "mine.txt").write_text("edited\n")
    work = f"mkdir new; echo 1 | tee a.txt new/small 'z é.txt'; rm gone.txt; seq 100000 > {large}"
    said, kept, _ = run(repo, work=work).result
    assert kept and "Your checkout is as it was" in said
    assert git(repo.path, "status", "--short") == "M mine.txt" and not (repo.path / "new").exists()
    assert git(repo.path, "log", "-1", "--format=%s") == "second"
    assert git(repo.path, "show", "onyx/job:new/small") == "1"


def test_ignored_output_keeps_a_worktree_and_caches_do_not(repo):
    caches = "mkdir __pycache__; touch __pycache__/a.pyc"
    assert not run(repo, work=caches, merge=False).result[1]
    ran = run(repo, work=f"{caches}; mkdir out; echo weights > out/model.bin")
    assert ran.result[1] and "(out/model.bin), so it is kept" in ran.printed
    with open(f"{ran.result[2]}/out/model.bin") as file:
        assert file.read() == "weights\n"


def test_ignored_files_that_go_with_a_merged_worktree_are_named(repo):
    ran = run(repo, work="echo b > b.txt; mkdir out; touch out/bundle.js")
    assert not ran.result[1] and "ignored files: out/bundle.js." in ran.printed and clean(repo.path)


def test_commits_that_only_its_submodule_has_keep_a_worktree(repo):
    library = repository(repo.path / "out/library", {"a": "a"})
    allowed = "protocol.file.allow=always"
    git(repo.path, "-c", allowed, "submodule", "add", "-q", str(library), "lib")
    git(repo.path, "commit", "-qm", "Add a submodule")
    use = f"git -c {allowed} submodule update --init"
    assert not run(repo, work=use).result[1]
    ran = run(repo, work=f"{use} && git -C lib -c user.name=A -c user.email=a@b commit --allow-empty -m new")
    assert ran.result[1] and "has commits in a submodule" in ran.printed
