"""The switch, and the rounds that a chat, a server or a worker runs once it is on."""

import asyncio
import json
import signal
from decimal import Decimal

import pytest
from support.project import wait_until
from support.server import Reply, call
from support.terminal import Terminal

from harness.learned.folders import Project
from harness.learning.review import queue
from onyx_vm.service import Onyx, learning

WORK = """
@program
async def main() -> str:
    return await run(prompt="Release it.")
"""


def reply(seen):
    if seen.schema:
        fact = {"target": "notes", "text": f"Fact {seen.number}"}
        return json.dumps({"facts": [fact]} if "facts" in seen.schema["properties"] else {"lessons": []})
    return call("read_file", path="VERSION") if seen.turn < 2 else "Done."


def rounds(project):
    with Onyx(project.path) as onyx:
        return learning.rounds(onyx)


def run_due(project, processes=1):
    async def together():
        await asyncio.gather(*(learning.run_if_due(project.path, log.append) for _ in range(processes)))

    log = []
    asyncio.run(together())
    return log


def let_pass(project, hours):
    with Onyx(project.path) as onyx, onyx.store.transaction():
        aged = "UPDATE runs SET created = created - ?, updated = updated - ?"
        onyx.store.query(aged, hours * 3600, hours * 3600)


@pytest.fixture
def worked(project, server):
    server.script = reply
    return project.run(WORK).json["run"]


def test_a_due_round_runs_once_and_a_days_rounds_share_the_budget(both_stores, project, server, worked):
    assert run_due(project) == [] and project.onyx("learn", "start", "--budget", "1.5").code == 0
    [line] = run_due(project, processes=3)
    assert "distil for general: Proposed" in line and project.record("last").id == worked
    assert run_due(project) == []
    let_pass(project, 3)
    run_due(project)
    second, first = rounds(project)
    assert first.cost > 0 and second.launch.budget.dollars == Decimal("1.5") - first.cost
    let_pass(project, 3)
    run_due(project)
    assert len(rounds(project)) == 2, "nothing has happened since a round that found nothing"
    project.run(WORK)
    project.onyx("learn", "start", "--budget", "0.000001")
    assert run_due(project) == [] and len(rounds(project)) == 2
    project.onyx("learn", "stop")
    let_pass(project, 24)
    assert run_due(project) == [] and project.onyx("learn", "--json").json["on"] is False


@pytest.mark.parametrize("both_stores", ["postgres"], indirect=True)
def test_a_round_that_died_with_its_server_is_finished_by_a_worker(both_stores, project, server, worked):
    server.script = lambda seen: Reply("", stall=True)
    project.onyx("learn", "start")
    before, serving = server.count, project.start("serve", "--port", 0)
    server.wait_for(before + 1)
    serving.send_signal(signal.SIGKILL)
    wait_until(lambda: rounds(project)[0].status != "running")
    server.script = reply
    project.start("worker")
    wait_until(lambda: rounds(project)[0].has_ended)
    assert len(rounds(project)) == len(queue(Project.at(project.path))) == 1


def test_a_server_stops_during_a_round_and_the_round_is_resumed_or_cancelled(project, server, worked):
    server.script = lambda seen: Reply("", stall=True)
    project.onyx("learn", "start")
    for _ in range(2):
        before, serving = server.count, project.start("serve", "--port", 0)
        server.wait_for(before + 1)
        serving.terminate()
        assert "Traceback" not in project.finish(serving).err and not rounds(project)[0].has_ended
    assert project.onyx("learn", "stop").code == 0
    assert [run.status for run in rounds(project)] == ["cancelled"]


def test_chat_offers_once_learns_while_it_is_up_and_says_what_waits(project, server, worked):
    with Terminal(project.path, "chat", columns=200) as first:
        first.wait("for at most $2 a day: /learning on")
        first.enter("/learning on")
        first.wait("Learning is on")
    with Terminal(project.path, "chat", columns=200) as second:
        second.wait("Proposed: remember")
        assert "/learning on" not in second.text
    assert "1 proposal for you to review" in project.onyx("chat").err
    [found] = [each for each in project.onyx("doctor", "--json").json if each["name"] == "learning"]
    assert found["status"] == "ok" and "waiting for review: 1" in found["detail"]
