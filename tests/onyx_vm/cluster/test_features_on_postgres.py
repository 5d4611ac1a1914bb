"""Chat, learning and batches on Postgres, where a run's owner dies and another carries on."""

import json
import os
import shutil

from support.batches import BatchServer
from support.billing import CLAUDE
from support.postgres import use_store
from support.project import wait_until
from support.server import Reply, call


def test_a_killed_chat_continues_on_another_machine(cluster, project, server, home, tmp_path):
    server.script = [
        call("script", code="kept = 6 * 7"),
        Reply("Half a", stall=True),
        call("script", code="kept"),
        "It is 42.",
    ]
    first = project.start("chat", "-p", "Work it out")
    server.wait_for(2)
    first.kill()
    wait_until(lambda: project.record().status == "interrupted")
    (other := tmp_path / "other-home").mkdir()
    shutil.copy(home / "config.toml", other)
    done = project.onyx("chat", "--continue", env=os.environ | {"ONYX_HOME": str(other)})
    assert (done.code, done.out) == (0, "It is 42.\n")
    assert server.requests[3].last == "42\n" and server.requests[3].users == ["Work it out"]


def test_a_learning_pass_reads_postgres_and_outlives_its_worker(cluster, project, server):
    def script(seen):
        if not seen.schema:
            return "Released."
        return Reply("", stall=True) if seen.number == 4 else json.dumps({"facts": []})

    server.script = script
    project.write(".onyx/agents/builder.md", "---\ndescription: Builds.\n---\nBuild.")
    source = """
        @program
        async def main() -> None:
            for number in range(4):
                await run(prompt=f"Cut 1.{number}", type="builder")
    """
    first = cluster.worker("a")
    cluster.result(cluster.queue(source))
    run = project.onyx("run", "learn", 'passes=["distil"]', "agent=builder", "--queue").out.strip()
    server.wait_for(5)
    first.kill()
    cluster.worker("b")
    assert [(each["agent"], each["status"]) for each in cluster.result(run)] == [("builder", "done")]
    assert server.count == 6 and all(f"Cut 1.{number}" in server.requests[5].prompt for number in range(4))


def test_a_batch_outlives_its_worker_and_then_holds_none(cluster, project, home, postgres, database):
    source = """
        @program
        async def main() -> list[str]:
            return await asyncio.gather(*(run(prompt=f"Task {n}", tools=[]) for n in range(3)))
    """
    with BatchServer(lambda seen: "Done.", api="anthropic", name=CLAUDE) as vendor:
        vendor.configure(home)
        use_store(home, postgres.address(database))
        vendor.holds = True
        first = cluster.worker("a")
        run = cluster.queue(source, "--batch")
        wait_until(lambda: vendor.batches)
        first.kill()
        cluster.worker("b", "--park-after", "1")
        cluster.wait_for_log("b", "given up its worker")
        vendor.holds = False
        assert cluster.result(run) == ["Done."] * 3
        assert len(vendor.batches) == 1 and not vendor.requests
        assert (project.record(run).cost, project.record(run).unconfirmed) == (vendor.billed, 0)
