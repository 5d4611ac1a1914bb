"""On a shared store, worktrees lie outside the checkout, and still follow a run to another worker."""

from pathlib import Path

from support.project import wait_until
from support.repositories import repository

from harness.confinement.grants import worktrees_beside

SOURCE = """
    from onyx_vm import worktree

    @program
    async def main() -> str:
        await sh("true")
        async with worktree("job") as tree:
            await sh("echo $WORKER > work", cwd=tree.path)
            await sh("[ $WORKER != a ] || { touch waiting; sleep 600; }", rerun=True)
            await sh("echo $WORKER >> work", cwd=tree.path, on="default")
            await tree.merge()
        return tree.path
"""


def test_uncommitted_work_beside_the_checkout_survives_a_takeover(cluster, project):
    repository(project.path, {"file": ""})
    first = cluster.worker("a")
    run = cluster.queue(SOURCE)
    wait_until((project.path / "waiting").exists)
    assert not list(project.path.rglob("work"))
    first.kill()
    beside = project.path.with_name(f".onyx-worktrees-{project.path.name}")
    unmounted = beside.rename(beside.with_name("unmounted"))
    cluster.worker("b")
    assert f"are in {beside}" in cluster.outcome(run).error.message

    unmounted.rename(beside)
    assert project.onyx("resume", run, "--queue").code == 0
    assert Path(cluster.result(run)) == beside / "job"
    assert (project.path / "work").read_text() == "a\nb\n" and not list(beside.iterdir())


def test_a_folder_that_someone_else_could_have_put_there_is_not_used(tmp_path):
    assert worktrees_beside(f"{tmp_path}/one") == f"{tmp_path}/.onyx-worktrees-one"
    (tmp_path / ".onyx-worktrees-two").symlink_to(tmp_path)
    assert worktrees_beside(f"{tmp_path}/two") is None
    (public := tmp_path / "public").mkdir()
    public.chmod(0o1777)
    assert worktrees_beside(f"{public}/one") is None
