"""Learning on Postgres, between machines that each have their own $ONYX_HOME."""

import asyncio
import json
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest
from support.learning import Talk, files_in, improve, learn_skill, learner, put_skill
from support.project import wait_until
from support.sandbox import git
from support.server import Reply, call
from support.toolkit import write

from harness.learned.history import PERSON, history, undo
from harness.learning.review import queue
from harness.memory.tool import edit_memory
from harness.skills.library import load_library
from onyx_vm.service import Onyx, StoreError, learning

WORK = """
    @program
    async def main() -> str:
        return await run(prompt="Release it.")
"""
FACTS = {"facts": [{"target": "project", "text": "Use make dist"}, {"target": "user", "text": "Likes tea"}]}
LESSONS = {"lessons": [{"name": "release", "description": "Cut one.", "steps": "1. Tag it."}]}


def reply(seen):
    if seen.schema:
        [field] = seen.schema["properties"]
        return json.dumps({"facts": FACTS, "lessons": LESSONS}.get(field, {field: []}))
    if "- release:" in seen.system:
        return seen.results[0] if seen.turn else call("skill", name="release")
    return call("read_file", path="VERSION") if seen.turn < 2 else "Done."


def test_workers_learn_across_a_takeover_and_their_agents_get_what_was_approved(cluster, project, server):
    def is_scout(seen):
        return "lessons" in (seen.schema or {}).get("properties", {})

    server.script = lambda seen: Reply("", stall=True) if is_scout(seen) else reply(seen)
    project.run(WORK)
    project.onyx("learn", "start")
    first = cluster.worker("a")
    wait_until(lambda: any(map(is_scout, server.requests)))
    first.kill()
    with Onyx(project.path) as onyx:
        wait_until(lambda: learning.rounds(onyx)[0].status != "running")
        server.script = reply
        cluster.worker("b")
        wait_until(lambda: learning.rounds(onyx)[0].has_ended)
        assert len(learning.rounds(onyx)) == 1
    waiting = project.onyx("learn", "queue", "--json").json
    assert [each["title"] for each in waiting] == [
        "remember: Use make dist",
        "remember: Likes tea",
        "create the skill release",
    ]
    project.onyx("learn", "approve", *(each["id"] for each in waiting))
    assert cluster.result(cluster.queue(WORK)) == "1. Tag it.\n"
    assert "Use make dist" in server.requests[-1].system
    assert "Likes tea" in project.onyx("memory").out


def test_a_worker_that_clones_the_project_shares_its_skills_and_notes(cluster, project, server, tmp_path):
    git(tmp_path, "init", "-q", "--bare", "remote.git")
    who = ("-c", "user.name=t", "-c", "user.email=t@example.com")
    git(project.path, "init", "-q")
    git(project.path, *who, "commit", "-q", "--allow-empty", "-m", "one")
    git(project.path, "remote", "add", "origin", str(tmp_path / "remote.git"))
    git(project.path, "push", "-q", "origin", "HEAD")
    with Onyx(project.path) as onyx:
        learn_skill(learning.project_of(onyx), "release", "1. Tag it.")
    server.script = [
        call("skill", name="release"),
        call("memory", action="add", text="Tags are signed"),
        "Done.",
    ]
    cluster.worker("a", "--allow-write", tmp_path / "remote.git")
    flags = ("--git", "origin", "--allow-write", tmp_path / "remote.git")
    cluster.result(cluster.queue(WORK.replace('it."', 'it.", memory=True'), *flags))
    assert server.requests[1].last == "1. Tag it.\n"
    assert "Tags are signed" in project.onyx("memory").out
    assert "remember: Tags are signed" in project.onyx("learn", "queue").out


@pytest.fixture
def on(cluster, project, home, tmp_path, monkeypatch):
    """Move to the machine of that name, and return the project as it has it."""
    monkeypatch.chdir(project.path)

    def on(machine):
        (tmp_path / machine).mkdir(exist_ok=True)
        shutil.copy(home / "config.toml", tmp_path / machine)
        monkeypatch.setenv("ONYX_HOME", str(tmp_path / machine))
        return learning.project_here()

    return on


def test_edits_on_two_machines_are_merged_or_kept_aside(on, tmp_path, caplog):
    here = on("a")
    edit_memory(here, PERSON, "chat", "add", "project", "One")
    learn_skill(here, "ship", "1. Ship.")
    there = on("b")
    write(here.folder, {"agents/general/MEMORY.md": "- One\n- By hand\n", "skills/ship/SKILL.md": "a's"})
    edit_memory(there, PERSON, "chat", "add", "project", "Two")
    improve(there, "ship", "2. Wait.")
    assert on("a").notes().read_text() == on("b").notes().read_text() == "- One\n- Two\n- By hand\n"
    assert "2. Wait." in load_library(on("a")).get("ship").body() and "Yours is now" in caplog.text
    assert list(files_in(tmp_path / "a/learned/conflicts").values()) == [b"a's"]
    undo(here)
    undo(here, history(here)[-2]["id"])
    assert files_in(on("b").skills) == {}


def test_a_fork_names_each_machines_own_folder(on, project):
    source = put_skill(project.path / ".agents/skills", "deploy", body="Run .agents/skills/deploy/go.sh\n")
    improve(on("a"), "deploy")
    write(source, {"SKILL.md": (source / "SKILL.md").read_text().replace("go.sh", "run.sh")})
    for machine in "ba":
        here = on(machine)
        assert load_library(here).get("deploy").body().startswith(f"Run {here.skills}/deploy/run.sh\n")
        assert len(history(here)) == 2


def test_every_file_of_a_fork_travels(on, project):
    put_skill(project.path / ".agents/skills", "deploy", {"a.local.json": "1", "b.tmp": "2", "c": b"\0\xff"})
    assert files_in(improve(on("a"), "deploy")) == files_in(on("b").skills / "deploy")


@pytest.mark.anyio
async def test_a_pass_that_another_machine_made_meanwhile_is_not_committed_again(on):
    def answer(text):
        return {"facts": [{"target": "project", "text": text}]}

    def overtaken(request):
        run = learner(on("b"), [answer("One")], Talk().chat()).run("distil", "chat")
        ThreadPoolExecutor().submit(asyncio.run, run).result()
        on("a")
        return answer("The same, in other words")

    outcome = await learner(on("a"), overtaken, Talk().chat()).run("distil", "chat")
    assert outcome.status == "skipped" and [each["title"] for each in queue(on("b"))] == ["remember: One"]


def test_the_profile_and_its_history_stay_on_their_machine(on):
    edit_memory(on("a"), PERSON, "chat", "add", "user", "Likes tea")
    assert len(history(on("a"))) == 1 and history(on("b")) == [] and not on("b").notes("", "user").exists()


def test_an_emptied_store_is_filled_again_and_a_row_cannot_leave_the_folder(on, tmp_path):
    edit_memory(here := on("a"), PERSON, "chat", "add", "project", "One")
    with Onyx() as onyx:
        onyx.store.query("DELETE FROM learned")
        assert on("a").notes().read_text() == on("b").notes().read_text() == "- One\n"
        onyx.store.query("INSERT INTO learned VALUES (?, '../../x', 'h', 'x', false)", here.folder.name)
    with pytest.raises(StoreError, match="leaves its folder"):
        on("b")
    assert not (tmp_path / "b/x").exists()
