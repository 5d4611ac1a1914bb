"""What a pool, a worker and `onyx store copy` must refuse or tell."""

import time
from contextlib import closing

import pytest
from support.postgres import use_store
from support.project import wait_until
from support.repositories import repository
from support.sandbox import git
from support.server import Reply

from harness.errors import HarnessError
from onyx_vm.cluster import workspace_id
from onyx_vm.model.records import Launch
from onyx_vm.store import StoreError, open_store
from onyx_vm.store.journal import Journal, read_rows
from onyx_vm.store.runs import create_run


def test_a_pool_refuses_more_than_it_allows_and_a_folder_without_the_id(cluster, project):
    cluster.worker("big", "--pool", "gpu")
    source = """
        @program
        async def main(pool: str = "gpu") -> str:
            await sleep(0.01)
            return (await sh("touch ran", on=pool)).stdout
    """
    assert "Start it with: --allow-net" in project.run(source, "--allow-net").error["message"]
    assert "cannot be a pool's name" in project.run(source, "pool=a b").error["message"]
    owner = project.start("run", "main", "pool=late", "--id", "late", "--json")
    project.wait_for("began", run="late")
    (project.path / ".onyx/runs").unlink()
    cluster.worker("late", "--pool", "late")
    assert "does not have that folder" in project.finish(owner).error["message"]
    assert not (project.path / "ran").exists()


def test_the_workspace_id_is_never_written_through_a_link(tmp_path):
    (tmp_path / ".onyx").mkdir()
    (tmp_path / "precious").write_text("")
    (tmp_path / ".onyx/runs").symlink_to(tmp_path / "precious")
    with pytest.raises(HarnessError, match="cannot be written"):
        workspace_id.renew(Launch(str(tmp_path), "main"))
    assert (tmp_path / "precious").read_text() == ""


def test_an_agent_is_told_where_its_checkout_has_moved(cluster, project, server, tmp_path):
    git(tmp_path, "init", "-q", "--bare", remote := tmp_path / "remote.git")
    repository(project.path, {"notes": ""})
    git(project.path, "remote", "add", "origin", remote)
    git(project.path, "push", "-q", "origin", "main")
    server.script = [Reply("", stall=True), "Done."]
    first = cluster.worker("a", "--allow-write", remote)
    run = cluster.queue("\n@program\nasync def main():\n    await run(prompt='Go')", "--git", "origin")
    server.wait_for(1)
    first.terminate()
    cluster.worker("b", "--allow-write", remote)
    cluster.result(run)
    assert f"has moved, with its files, to {tmp_path}/b/" in server.requests[1].last


def test_a_store_with_a_live_run_is_not_copied(project, home, postgres, database):
    project.write("main", "\n@program\nasync def main():\n    await sleep(600)")
    project.start("run", "main", "--id", "live")
    wait_until(lambda: project.rows("live", "sleep"))
    use_store(home, postgres.address(database))
    assert "Stop these runs first: live" in project.onyx("store", "copy").err


@pytest.mark.anyio
async def test_an_owner_that_has_lost_its_lease_adds_no_row(postgres, database):
    with closing(open_store(postgres.address(database))) as store:
        with store.transaction():
            number = create_run(store, "one", "main", "/", Launch("/", "main")).number
        journal = Journal(store, number, 0, time.time, lambda _: None)
        postgres.sql(database, "UPDATE leases SET epoch = epoch + 1")
        journal.add("result", "main", "", b"{}")
        with pytest.raises(StoreError, match="taken this run over"):
            await journal.sync()
        assert read_rows(store, number) == []


def test_the_bill_moves_with_a_copied_store(project, server, home, postgres, database):
    assert project.run("\n@program\nasync def main() -> str:\n    return await run(prompt='Go')").code == 0
    before = project.onyx("cost", "--json").out
    use_store(home, postgres.address(database))
    assert project.onyx("cost", "--json").out != before
    assert project.onyx("store", "copy").code == 0
    assert project.onyx("cost", "--json").out == before
