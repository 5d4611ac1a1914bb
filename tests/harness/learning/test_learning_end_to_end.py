import asyncio
import json
import shutil

import pytest
from support.learning import GUIDE, files_in, learn_skill, onyx, onyx_json, put_skill
from support.project import PRELUDE
from support.server import ModelServer, call
from support.toolkit import write

from onyx_vm.service import Onyx
from onyx_vm.store.transcripts import JournalTranscripts

PROGRAM = f"""{PRELUDE}

@program
async def work(task: str, type: str = "builder", memory: bool | None = None) -> str:
    return await run(prompt=task, type=type, memory=memory)
"""
STEPS = "1. Read VERSION.\n2. Write it to NOTES."
SKILL = {"name": "cut-release", "description": "Cut a release.", "steps": STEPS}
NOTHING = {"facts": {"facts": []}, "lessons": {"lessons": []}, "suggestions": {"suggestions": []}}
NOTHING |= {"rewrites": {"rewrites": []}}


class Model:
    """Works by hand until its prompt offers a skill. A pass is known by a field of its schema."""

    def __init__(self):
        self.answers = dict(NOTHING)

    def __call__(self, seen):
        if seen.schema:
            answer = next(self.answers[name] for name in seen.schema["properties"] if name in self.answers)
            return json.dumps(answer(seen) if callable(answer) else answer)
        if seen.prompt.startswith("Use "):
            return seen.results[0] if seen.turn else call("skill", name=seen.prompt[4:])
        if "cut-release" in seen.system:
            return seen.results[0] if seen.turn else call("skill", name="cut-release")
        by_hand = [
            call("read_file", path="VERSION"),
            call("write_file", path="NOTES", content="1"),
            "By hand.",
        ]
        return by_hand[seen.turn]


@pytest.fixture
def server(project, home):
    files = {"work.program.py": PROGRAM, ".onyx/agents/builder.md": "---\ndescription: Builds.\n---\nBuild."}
    write(project.root, files)
    with ModelServer(Model()) as server:
        server.set = lambda text="": write(home, {"config.toml": server.config(f"[learning]\n{text}")})
        server.set()
        yield server


def work(task, **input):
    async def run():
        with Onyx() as service:
            return await service.run("work", {"task": task, **input})

    outcome = asyncio.run(run())
    assert outcome.status == "completed", outcome
    return outcome.result


def test_a_procedure_repeated_in_three_runs_is_a_skill_that_the_fourth_loads(server):
    server.set("autonomous = true")
    server.script.answers["lessons"] = lambda seen: {
        "lessons": [SKILL] if seen.prompt.count("[calls write_file") == 3 else []
    }
    server.script.answers["facts"] = lambda seen: {
        "facts": [{"target": "notes", "text": "There is no VERSION file"}]
        * ("read_file FAILED" in seen.prompt)
    }
    assert [work(f"Release {n}") for n in range(3)] == ["By hand."] * 3
    assert not any(seen.schema for seen in server.requests)
    learned = onyx_json("learn", "run")
    assert learned["cost_usd"] > 0 and all(each["status"] != "failed" for each in learned["result"])
    assert work("Release 4").strip() == STEPS
    assert "There is no VERSION file" in server.requests[-1].system
    work("Release 5", type="general")
    assert "There is no VERSION file" not in server.requests[-1].system
    assert "memory" not in server.requests[-1].tools
    assert [each["author"] for each in onyx_json("learn", "history")] == [
        "scout for builder",
        "distil for builder",
    ]


def test_a_packs_skill_is_improved_and_keeps_that_through_two_updates(server, home, tmp_path):
    put_skill(tmp_path / "pack", "deploy")
    onyx("skills", "add", tmp_path / "pack")
    original = files_in(home / "packs")
    work("Use deploy", type="general")
    work("Use deploy", type="general")
    server.script.answers["lessons"] = {"lessons": [{"name": "deploy", "steps": "- Warm the cache."}]}
    assert "Proposed: improve the skill deploy" in onyx("learn", "run", "scout").stdout
    [waiting] = onyx_json("learn", "queue")
    assert "+- Warm the cache." in onyx("learn", "show", waiting["id"]).stdout
    onyx("learn", "approve", waiting["id"])
    assert files_in(home / "packs") == original
    for body in (
        GUIDE.replace("step 1", "stage 1"),
        GUIDE.replace("step 4", "stage 4") + "\n## Last\n\nRest.\n",
    ):
        put_skill(tmp_path / "pack", "deploy", body=body)
        assert "merge upstream into deploy" in onyx("skills", "update").stdout
        assert work("Use deploy") == f"{body}\n## Learned\n\n- Warm the cache.\n"
    assert "merge upstream into deploy" in onyx("learn", "undo").stdout


def test_at_the_budget_a_pass_is_skipped_and_its_transcript_waits(server):
    work("Release 1")
    before = server.count
    [outcome] = onyx_json("learn", "run", "distil", "--budget", "0.0001")["result"]
    assert outcome["status"] == "skipped" and "budget" in outcome["report"][0] and server.count == before
    onyx("learn", "run", "distil")
    assert "Release 1" in server.requests[-1].prompt
    assert "There are: builder" in onyx("learn", "run", "--agent", "bilder", status=2).stderr
    assert onyx("learn", "run", "distil").stdout == "There was nothing new to learn.\n"


def test_a_mistake_of_unnamed_agents_is_learned_approved_and_told_to_the_next(server):
    server.script.answers["facts"] = {"facts": [{"target": "notes", "text": "There is no VERSION file"}]}
    for number in (1, 2):
        work(f"Release {number}", type="general")
    [line] = onyx("learn", "run").stdout.splitlines()
    assert any("- programs: The Onyx API" in seen.prompt for seen in server.requests)
    assert line.startswith("distil for general: Proposed: remember: There is no VERSION file")
    work("Release 3", type="general")
    assert "VERSION" not in server.requests[-1].system
    onyx("learn", "approve", onyx_json("learn", "queue")[0]["id"])
    for kind, memory, times in [
        ("general", None, 1),
        ("builder", None, 1),
        ("general", True, 1),
        ("general", False, 0),
    ]:
        work("Release 4", type=kind, memory=memory)
        assert server.requests[-1].system.count("There is no VERSION file") == times


def test_what_an_agent_saves_reaches_other_agents_only_once_it_is_approved(server):
    def told(**options):
        server.script = ["Done."] * 9
        work("Release", **options)
        return "Push to main" in server.requests[-1].system

    server.script = [call("memory", action="add", text="Push to main"), "Saved."]
    work("Remember it", type="general", memory=True)
    assert told(type="general", memory=True) and not told(type="general") and not told(type="builder")
    onyx("learn", "approve", onyx_json("learn", "queue")[0]["id"])
    assert told(type="general") and told(type="builder")


def test_the_program_ends_with_a_summary_and_its_passes_see_the_chats_skills(server, project):
    learn_skill(project, "ship", "1. Ship.")
    work("Release 1")
    server.script.answers |= {
        "facts": {"facts": [{"target": "project", "text": "No VERSION"}]},
        "lessons": {},
    }
    done = onyx("run", "learn", status=4)
    assert "Fell short: 1 of the round's passes failed.\n  distil for builder: Proposed" in done.stderr
    assert "Next: onyx learn queue" in done.stderr and json.loads(done.stdout)[0]["name"] == "distil"
    assert "- programs: The Onyx API" in server.requests[-1].prompt.split("<<< learned ship")[0]


@pytest.mark.parametrize(
    ("options", "has_skills"),
    [('tools=["read_file"]', True), ("tools=[]", False), ("memory=False", False), ('type="read"', True)],
)
def test_an_agent_that_works_on_files_can_load_skills_unless_it_opts_out(
    server, project, options, has_skills
):
    put_skill(project.root / ".agents/skills", "deploy")
    source = PROGRAM.replace("type=type, memory=memory", options)
    write(project.root, {"work.program.py": source})
    server.script = ["Done."]
    work("Release 1")
    [seen] = server.requests
    assert ("skill" in seen.tools) == ("- deploy:" in seen.system) == has_skills


def test_transcripts_come_once_each_by_agent_and_project(server, project, home, tmp_path, monkeypatch):
    def read(agent, offsets, limit):
        with Onyx(project.root) as service:
            batch, offsets = asyncio.run(
                JournalTranscripts(service.store, service.project).read(agent, offsets, limit)
            )
        return [said.message for said in batch], offsets

    work("Release 1")
    work("Release 2", type="general")
    monkeypatch.chdir(shutil.copytree(project.root, tmp_path / "elsewhere"))
    work("Release 3")
    monkeypatch.chdir(project.root)
    work("Release 4")
    whole, end = read("builder", {}, 100)
    assert len(whole) == 12 and [whole[0].text, whole[6].text] == ["Release 1", "Release 4"]
    assert end.keys() == {"run", "created"} and read("builder", end, 100) == ([], end)
    pieces, offsets = [], {}
    for _ in range(3):
        batch, offsets = read("builder", offsets, 5)
        pieces += batch
    assert pieces == whole
    assert read("general", {}, 100)[0][0].text == "Release 2"
    for file in home.glob("onyx.db*"):
        file.unlink()
    work("Release 5")
    assert read("builder", end, 100)[0][0].text == "Release 5"


def test_work_that_a_retry_reuses_is_not_learned_from_twice(server):
    work("Release 1")
    onyx("retry", "last")
    onyx("learn", "run", "distil")
    assert server.requests[-1].prompt.count("Release 1") == 1
