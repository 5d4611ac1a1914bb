"""What 0.1.0 stored of memory, skills and learning opens whole."""

import base64
import json
from pathlib import Path

import pytest
from support.learning import GUIDE, Talk, files_in, learner, onyx, put_skill
from support.toolkit import write

from harness.learned.history import history, show_change, undo
from harness.learning.review import approve, queue
from harness.memory.tool import memory_prompt
from harness.skills.library import load_library
from harness.skills.packs import packs

pytestmark = pytest.mark.anyio


@pytest.fixture
def stored(project, home, tmp_path):
    text = Path(__file__).with_name("stored").joinpath("format-1.json").read_text()
    stored = json.loads(text.replace("PROJECT", project.folder.name).replace("/TOP", str(tmp_path)))
    for name, content in stored["files"].items():
        write(home if name.startswith("home/") else tmp_path, {name.removeprefix("home/"): content})
    return stored


def test_memory_skills_packs_and_history_are_as_they_were(project, stored):
    prompt, library = memory_prompt(project, "chat"), load_library(project)
    assert all(text in prompt for text in ("I am Ada.", "Be brief.", "Test first.", "short answers", "pnpm"))
    assert "Reads tests first" in memory_prompt(project, "reviewer")
    assert library.problems == [] and list(packs()) == ["tools"]
    assert library.get("ship").body() == "1. Build it.\n"
    assert all(text in library.get("backup").body() for text in ("stage 1", "- Check the disk."))
    assert queue(project) == stored["queue"]
    for now, then in zip(history(project), stored["history"], strict=True):
        assert now | {"files": []} == then | {"files": []} and show_change(project, now["id"])["diff"]


def test_its_proposals_apply_its_forks_merge_and_its_changes_can_be_undone(project, stored):
    for waiting in queue(project):
        approve(project, waiting["id"])
    assert all(text in memory_prompt(project, "chat") for text in ("Be calm.", "8080"))
    put_skill(project.root / ".agents/skills", "deploy", body=GUIDE.replace("step 2", "stage 2"))
    library = load_library(project)
    assert "- Fix what it reports." in library.get("lint").body()
    assert all(text in library.get("deploy").body() for text in ("stage 2", "- Clear the cache first."))
    undo(project, next(each["id"] for each in history(project) if each["title"] == "create ship"))
    assert "ship" not in load_library(project).skills


async def test_the_passes_go_on_from_where_they_were(project, stored):
    learning = learner(project, [{"facts": []}], Talk().chat("read before").chat("not read yet"))
    await learning.run("distil", "chat")
    asked = learning.requests[0].messages[0].text
    assert "not read yet" in asked and "read before" not in asked


def test_the_chats_notes_stay_its_own(project, stored):
    assert "pnpm" in onyx("memory").stdout and "pnpm" in memory_prompt(project, None)
    assert "pnpm" not in memory_prompt(project, "reviewer") and not project.notes().exists()


def test_three_files_of_instructions_become_one_also_after_a_crash(project, stored):
    folder = project.agent("chat")
    before = files_in(folder)
    for _ in range(2):
        history(project)
        assert {path.name for path in folder.glob("*.md")} == {"INSTRUCTIONS.md", "MEMORY.md"}
        assert (folder / "INSTRUCTIONS.md").read_text() == "I am Ada.\n\nBe brief.\n\nTest first.\n"
        write(folder, {"BEHAVIOUR.md": before["BEHAVIOUR.md"]})
        (project.folder.parent / "format").unlink()


def test_an_old_change_to_those_files_can_be_undone(project, stored):
    before, after = ({"data": base64.b64encode(text).decode()} for text in (b"I am Bo.\n", b"I am Ada.\n"))
    edits = {f"learned/{project.folder.name}/agents/chat/IDENTITY.md": {"before": before, "after": after}}
    change = json.loads(min(project.folder.glob("history/*")).read_text()) | {"id": "old", "edits": edits}
    write(project.folder, {"history/2099-old.json": json.dumps(change)})
    undo(project, "old")
    assert "I am Bo.\n\nBe brief.\n\nTest first." in memory_prompt(project, "chat")


def test_a_newer_format_is_left_alone(project, home):
    write(home, {"learned/format": "3\n"})
    assert "newer Onyx" in onyx("memory", "add", "x", status=2).stderr and not project.folder.exists()


@pytest.mark.parametrize("setting", ["scheduled = true", "agents.a.review_instructions = false"])
def test_a_retired_setting_is_refused_with_the_upgrade_step(project, home, setting):
    write(home, {"config.toml": f"[learning]\n{setting}\n"})
    said = onyx("learn", status=2).stderr
    assert "unknown field" in said and "remove enabled, scheduled" in said and "onyx learn start" in said
