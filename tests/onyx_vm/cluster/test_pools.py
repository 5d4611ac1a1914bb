"""`on=`: one run, with commands on other machines."""

import os

import httpx
import pytest
from support.cluster import gate, lines
from support.project import wait_until
from support.server import call
from support.terminal import Terminal


def test_commands_agents_and_child_programs_go_to_their_pool(cluster, project, server):
    server.script = lambda seen: (
        seen.last if seen.turn else call("shell", command="echo $WORKER; touch by-agent 2>/dev/null")
    )
    cluster.worker("big", "--pool", "gpu")
    source = """
        @program
        async def child() -> list[str]:
            return [(await sh("printf $WORKER")).stdout, await run(prompt="Look", type="read")]

        @program
        async def main() -> dict:
            said = {"here": (await sh("printf x$WORKER")).stdout}
            done = await sh("cat; echo $WORKER >&2; exit 3", input="fed", check=False, on="gpu")
            said["sh"] = [done.code, done.stdout, done.stderr]
            said["child"] = await run(child(), on="gpu")
            said["by a reader"] = await files.glob("by-*")
            said["agent"] = await run(prompt="Write", on="gpu")
            said["by a writer"] = await files.glob("by-*")
            slow = asyncio.create_task(sh("while :; do echo . >> effects; sleep 0.05; done", on="gpu"))
            await sh("until [ -e effects ]; do sleep 0.05; done")
            slow.cancel()
            await asyncio.wait([slow])
            await sh("rm effects; sleep 0.3; [ ! -e effects ]")
            return said
    """
    done = project.run(source, "--allow-env", "WORKER")
    said = done.result
    shown, reader = said.pop("child")
    assert shown == "big" and reader.splitlines()[0] == "big"
    assert said == {
        "here": "x",
        "sh": [3, "fed", "big\n"],
        "by a reader": [],
        "agent": "big",
        "by a writer": ["by-agent"],
    }
    assert len(project.rows("last", "model_call")) == 4 and done.json["cost_usd"] == float(server.billed)
    assert "Start it with: --allow-net" in project.run(source, "--allow-net").error["message"]


def test_on_needs_a_postgres_store(project):
    source = """
        @program
        async def child() -> None:
            await sh("touch effects")

        @program
        async def main() -> None:
            await run(child(), on="gpu")
    """
    assert "needs a Postgres store" in project.run(source).error["message"]
    assert "needs a Postgres store" in project.run(source, "--queue").error["message"]
    assert not (project.path / "effects").exists()


@pytest.mark.parametrize("stop", ["kill", "terminate"])
def test_a_command_outlives_its_runs_owner_and_is_never_repeated(cluster, project, stop):
    first, pool = cluster.worker("a"), cluster.worker("big", "--pool", "gpu")
    run = cluster.queue(f"""
        @program
        async def main() -> list[str]:
            trained = await sh("echo train >> effects; {gate("go")}; printf model", on="gpu")
            again = "echo again-$WORKER >> effects; [ $WORKER = spare ] || sleep 600"
            lost = await asyncio.gather(
                sh("echo lost >> effects; sleep 600", on="gpu"),
                sh(again, on="gpu", rerun=True),
                return_exceptions=True,
            )
            return [trained.stdout, str(isinstance(lost[0], CommandInterrupted)), str(lost[1].code)]
    """)
    wait_until(lambda: lines(project))
    cluster.worker("b")
    getattr(first, stop)()
    cluster.wait_for_log("b", f"Run {run} is here")
    (project.path / "go").touch()
    wait_until(lambda: len(lines(project)) == 3)
    pool.kill()
    cluster.worker("spare", "--pool", "gpu")
    assert cluster.result(run) == ["model", "True", "0"]
    assert sorted(lines(project)) == ["again-big", "again-spare", "lost", "train"]


def test_a_step_that_waits_for_a_pool_is_shown_as_waiting(cluster, project):
    source = """
        @program
        async def train() -> None:
            await sh("true", on="gpu")
    """
    project.write("train", source)
    waiting = "waiting for a free worker of 'gpu'"
    with Terminal(project.path, "chat", columns=160) as terminal:
        terminal.wait("\n>")
        terminal.enter("/train", then="Starting train")
        project.wait_for("waiting")
        terminal.enter("/runs", then=waiting)
        assert any("● sh" in line and waiting in line for line in terminal.lines)

        run = project.record().id
        traced = project.onyx("trace", run, env=os.environ | {"COLUMNS": "160"})
        assert traced.code == 0 and waiting in traced.out, traced
        page = httpx.URL(project.start("ui").stdout.readline().strip())
        shown = httpx.get(page.copy_with(path=f"/api/runs/{run}/overview"), trust_env=False, timeout=60)
        assert waiting in shown.json()["doing"].values()


def test_a_stopped_run_leaves_no_command_for_a_pool_to_find_later(cluster, project, postgres, database):
    project.write("main", "\n@program\nasync def main() -> None:\n    await sh('touch late', on='gpu')")
    owner = project.start("run", "main")
    wait_until(lambda: project.rows("last", "began") and postgres.sql(database, "SELECT 1 FROM errands"))
    owner.terminate()
    owner.wait(60)
    assert not postgres.sql(database, "SELECT 1 FROM errands")
