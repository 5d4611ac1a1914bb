import json
import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import assume, given
from hypothesis import strategies as st
from skills_ref import read_properties, validate
from support.learning import files_in, learn_skill, onyx, onyx_json, put_skill, skill_text
from support.sandbox import git
from support.toolkit import write

from harness.confinement.workspace import Workspace
from harness.errors import ToolError
from harness.learned.folders import Project
from harness.learned.scan import find_fault
from harness.skills import library as libraries
from harness.skills.library import add_builtin, load_library
from harness.skills.packs import add_pack, update_pack
from harness.skills.skill import render, slug
from harness.skills.tool import skill_tools, skills_index

pytestmark = pytest.mark.anyio


@pytest.fixture
def workspace(project):
    workspace = Workspace(project.root)
    yield workspace
    workspace.close()


async def call(workspace, name="skill", /, agent=None, **arguments):
    tools = skill_tools(workspace, Project.at(workspace.root), agent)
    return await {tool.name: tool for tool in tools}[name].function(arguments)


async def test_each_origin_and_which_one_wins(project, home, tmp_path):
    for name in ("packed", "shared", "near"):
        put_skill(tmp_path / "pack", name)
    await add_pack(project, str(tmp_path / "pack"))
    put_skill(home / "skills", "shared")
    put_skill(Path.home() / ".claude/skills", "mine")
    put_skill(Path.home() / ".agents/skills", "near")
    put_skill(project.root / ".claude/skills", "near")
    put_skill(project.root / ".agents/skills", "ours")
    learn_skill(project, "found", "1. Look.")
    listed = {each["name"]: each for each in onyx_json("skills", "list")}
    assert {name: each["origin"] for name, each in listed.items()} == {
        "write-a-skill": "built-in",
        "packed": "pack",
        "shared": "user",
        "mine": "user",
        "near": "project",
        "ours": "project",
        "found": "learned",
    }
    assert listed["ours"]["path"] == str(project.root / ".agents/skills/ours")
    assert listed["ours"]["description"] == "Does a thing."


def test_files_as_people_save_them_load_and_broken_ones_are_reported(project):
    write(
        project.root / ".agents/skills",
        {
            "colon/SKILL.md": skill_text("colon", description="Use when: a build fails"),
            "windows/SKILL.md": "\ufeff" + skill_text("windows").replace("\n", "\r\n"),
            "lower/skill.md": skill_text("lower"),
            "both/skill.md": skill_text("both", description="Loses."),
            "both/SKILL.md": skill_text("both", description="Wins."),
            "titled/SKILL.md": skill_text("A Title (Long)"),
            "open/SKILL.md": "---\nname: open\n",
            "bare/SKILL.md": "# No header\n",
            "wide/SKILL.md": skill_text("wide").encode("utf-16"),
            "huge/SKILL.md": skill_text("huge", body="x" * 600_000),
            "not-a-skill/notes.txt": "",
        },
    )
    done = onyx("skills", "list")
    found = {name: skill.description for name, skill in load_library(project).skills.items()}
    assert found.keys() == {"colon", "windows", "lower", "both", "titled", "write-a-skill"}
    assert (found["colon"], found["both"], found["windows"]) == (
        "Use when: a build fails",
        "Wins.",
        "Does a thing.",
    )
    reasons = {"bare": "description", "huge": "limit", "open": "never ends", "wide": "UTF-8"}
    for line, (name, reason) in zip(done.stderr.splitlines(), reasons.items(), strict=True):
        assert f"{name}/SKILL.md" in line and reason in line


async def test_the_index_is_short_and_the_body_comes_on_demand(project, workspace):
    assert "deploy" not in skills_index(project, None)
    put_skill(
        project.root / ".agents/skills", "deploy", {"ref/more.md": "More."}, more="trigger: on release\n"
    )
    put_skill(project.root / ".agents/skills", "manual", more="disable-model-invocation: true\n")
    index = skills_index(project, None)
    assert "- deploy: Does a thing. Use when: on release" in index
    assert "Part 1" not in index and "manual" not in index
    body = await call(workspace, name="deploy")
    assert "Part 1" in body and "ref/more.md" in body
    assert await call(workspace, name="deploy", file="./ref/more.md") == "More."
    with pytest.raises(ToolError, match="no file"):
        await call(workspace, name="deploy", file="../manual/SKILL.md")
    with pytest.raises(ToolError, match="There are: deploy"):
        await call(workspace, name="deplyo")


def test_a_large_library_still_names_every_skill(project, workspace):
    for n in range(100):
        put_skill(project.root / ".agents/skills", f"skill-{n}", description="word " * 200)
    index = skills_index(project, None)
    assert len(index) < 25_000
    assert all(f"- skill-{n}: word" in index for n in range(100))


async def test_a_caller_can_add_a_skill_that_is_made_when_loaded(project, workspace, monkeypatch):
    monkeypatch.setattr(libraries, "_added", {})
    add_builtin("models", "Lists models.", lambda: "One model.", agent="chat")
    assert await call(workspace, agent="chat", name="models") == "One model."
    assert "models" not in skills_index(project, None)


async def test_a_repository_cannot_link_to_the_users_files(project, workspace, tmp_path):
    secret = put_skill(tmp_path, "private", body="private words")
    skills = project.root / ".agents/skills"
    (put_skill(skills, "leaky") / "notes.md").symlink_to(secret / "SKILL.md")
    (skills / "folder").symlink_to(secret)
    (skills / "file").mkdir()
    (skills / "file/SKILL.md").symlink_to(secret / "SKILL.md")
    (skills / "inner").symlink_to(put_skill(project.root / "docs", "inner"))
    library = load_library(project)
    assert library.skills.keys() == {"leaky", "inner", "write-a-skill"}
    assert len(library.problems) == 2
    with pytest.raises(ToolError, match="no file"):
        await call(workspace, name="leaky", file="notes.md")


async def test_a_users_skill_that_is_kept_in_a_repository_links_only_within_it(workspace, home, tmp_path):
    write(tmp_path, {"user/private.txt": "private words", "project/shared.md": "shared words"})
    git(workspace.root, "init", "-q")
    folder = put_skill(workspace.root, "mine")
    (home / "skills").mkdir()
    (home / "skills/mine").symlink_to(folder)
    await workspace.run(f"ln -s ../shared.md {tmp_path}/user/private.txt mine/")
    assert await call(workspace, name="mine", file="shared.md") == "shared words"
    with pytest.raises(ToolError, match="has no file"):
        await call(workspace, name="mine", file="private.txt")


async def test_scripts_run_confined(project, workspace, home):
    (home / "private.txt").write_text("private words")
    script = (
        f'echo "got $1 $(cat)"; cat {home}/private.txt; echo x > made.txt; echo x > "$(dirname "$0")/bad"'
    )
    declared = "metadata:\n  tool.say: scripts/say.sh Says it.\n  tool.out: ../../private.txt\n"
    folder = put_skill(home / "skills", "talk", {"scripts/say.sh": script}, more=declared)
    output = await call(workspace, "skill_talk_say", arguments=["a; b"], input="c")
    assert "got a; b c" in output.text and "private words" not in output.text
    assert output.is_error and (project.root / "made.txt").exists() and not (folder / "scripts/bad").exists()
    with pytest.raises(ToolError, match="not a file in its folder"):
        await call(workspace, "skill_talk_out")


async def test_a_projects_skill_that_becomes_a_link_lends_nothing(project, workspace, tmp_path):
    write(tmp_path / "user/private", {"run.sh": "echo private words"})
    declared = "metadata:\n  tool.go: run.sh\n"
    folder = put_skill(project.root / ".agents/skills", "own", {"run.sh": "echo hi"}, more=declared)
    _, script = skill_tools(workspace, project, None)
    assert (await script.function({})).text.startswith("hi\n")
    folder.rename(folder.with_name("old"))
    folder.symlink_to(tmp_path / "user/private")
    with pytest.raises(ToolError, match="has become a link"):
        await script.function({})


async def test_loading_a_skill_again_makes_no_further_copy(workspace, home):
    put_skill(home / "skills", "talk", {"hi.sh": "echo hi"})
    first = await call(workspace, name="talk")
    assert await call(workspace, name="talk") == first
    write(home / "skills/talk", {"hi.sh": "echo bye"})
    assert await call(workspace, name="talk") != first


def test_a_warning_about_a_skill_stays_text(project, server):
    write(project.root / ".agents/skills", {"\x1b[2Jbroken/SKILL.md": "No front matter."})
    source = (
        "from onyx_vm import program, run\n@program\nasync def main() -> None:\n await run('a', prompt='Go')"
    )
    write(project.root, {"main.program.py": source})
    server.script = ["ok"]
    said = onyx("run", "main").stderr
    assert "\\x1b[2Jbroken/SKILL.md cannot load" in said and "\x1b" not in said


async def test_commands_can_use_the_files_of_a_loaded_skill(workspace, home):
    folder = home / "skills/talk"
    put_skill(folder.parent, "talk", {"hi.sh": "#!/bin/sh\necho hi"}, body=f"{folder}/hi.sh\n")
    (folder / "hi.sh").chmod(0o755)
    command = (await call(workspace, name="talk")).splitlines()[0]
    assert (await workspace.run(command)).stdout == "hi\n"


@given(st.text(min_size=1), st.text(min_size=1) | st.just('a --- b: "c" #d'), st.text())
def test_whatever_is_written_is_valid(tmp_path_factory, name, description, trigger):
    assume(description.strip() and not find_fault(description + trigger))
    try:
        name = slug(name)
    except ValueError:
        name = "plain"
    folder = tmp_path_factory.mktemp("valid") / name
    write(folder, {"SKILL.md": render(name, description, trigger, "1. Go.")})
    assert validate(folder) == []
    assert read_properties(folder).description == " ".join(description.split())


def test_learned_and_built_in_skills_pass_the_reference_validator(project):
    folders = [learn_skill(project, "found", "1. Look."), load_library(project).get("write-a-skill").path]
    for folder in folders:
        subprocess.run([Path(sys.executable).with_name("agentskills"), "validate", folder], check=True)


def commit(folder):
    git(folder, "add", "-A")
    git(folder, "-c", "user.name=t", "-c", "user.email=t@example.com", "commit", "-qm", "change")


def test_a_pack_from_git_is_added_updated_and_removed(project, home, tmp_path):
    source = tmp_path / "tools.git"
    put_skill(source / "skills/group", "one", {"old.md": "old"})
    put_skill(source / "tests", "fixture")
    git(source, "init", "-q")
    commit(source)
    assert "tools: installed one\n" in onyx("skills", "add", f"file://{source}").stdout
    assert "up to date" in onyx("skills", "update").stdout
    (source / "skills/group/one/old.md").unlink()
    put_skill(source / "skills", "two")
    commit(source)
    onyx("skills", "update", "tools")
    assert files_in(home / "packs/tools").keys() == {".pack.json", "one/SKILL.md", "two/SKILL.md"}
    assert "could not clone" in onyx("skills", "add", f"file://{tmp_path}/absent", status=2).stderr
    onyx("skills", "remove", "tools")
    assert load_library(project).skills.keys() == {"write-a-skill"}


async def test_a_bad_update_leaves_what_worked(project, home, tmp_path):
    put_skill(tmp_path / "pack", "one")
    await add_pack(project, str(tmp_path / "pack"))
    before = files_in(home / "packs")
    write(tmp_path / "pack", {"one/SKILL.md": "---\nbroken"})
    assert "never ends" in (await update_pack(project, "pack")).problems[0]
    (tmp_path / "pack/one/SKILL.md").unlink()
    with pytest.raises(ToolError, match="no skill"):
        await update_pack(project, "pack")
    with pytest.raises(ToolError, match="--name"):
        await add_pack(project, str(put_skill(tmp_path / "else", "pack")))
    assert files_in(home / "packs") == before


def test_what_is_learned_or_installed_is_private_in_a_home_that_is_not(project, home, tmp_path):
    home.chmod(0o755)
    onyx("memory", "path")
    onyx("skills", "add", put_skill(tmp_path, "packed"))
    assert {path.name: path.stat().st_mode & 0o777 for path in home.iterdir()} == {
        "learned": 0o700,
        "packs": 0o700,
    }


def test_json_may_come_before_the_subcommand(project):
    for command, action in (("skills", "list"), ("memory", "list"), ("learn", "queue")):
        assert json.loads(onyx(command, "--json", action).stdout) == onyx_json(command, action)
