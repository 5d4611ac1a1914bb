"""What an agent gets of the skills: their index, the `skill` tool, and a tool for each declared script."""

import logging
import os
import re
import time
from dataclasses import replace
from pathlib import Path
from typing import Annotated

from msgspec import Meta

from harness.atomic import write_atomically
from harness.confinement.workspace import Workspace
from harness.errors import ToolError
from harness.learned.files import Tree, digest, is_inside, readable
from harness.learned.folders import Project, learned_root
from harness.skills.learned import spellings
from harness.skills.library import SHARED_FOLDERS, added_skills, load_library
from harness.skills.skill import Skill, load_skill, main_file, relocate
from harness.tools.base import Tool, ToolOutput, tool

INDEX_CHARS = 24_000
FRESH_SECONDS = 2
SCRIPT_SECONDS = 600
LISTED_FILES = 100

_INTERPRETERS = {".py": "python3", ".sh": "bash", ".rb": "ruby"}
_INTERPRETERS |= dict.fromkeys((".js", ".cjs", ".mjs"), "node")


_cache: dict[tuple[Project, str | None], tuple[float, object, list[Skill]]] = {}
_reported: set[str] = set()


def listed_skills(project: Project, agent: str | None) -> list[Skill]:
    """Those for the prompt. The library is read once for many agents that start together."""
    # Whatever Onyx learns, and any skill added to the project, touches one of these and so shows at once.
    watched = [str(learned_root()), *(f"{project.checkout}/{name}" for name in SHARED_FOLDERS)]
    stamp = ([_modified(path) for path in watched], len(added_skills(agent)))
    expires, known, listed = _cache.get((project, agent), (0, None, []))
    if known != stamp or time.monotonic() > expires:
        library = load_library(project, agent)
        for problem in library.problems:
            if problem not in _reported:
                _reported.add(problem)
                logging.getLogger(__name__).warning("%s", problem)
        # A script may read its skill's real folder, which must not be swapped for a link later.
        listed = [
            replace(skill, path=os.path.realpath(skill.path)) if skill.scripts else skill
            for _, skill in sorted(library.skills.items())
            if skill.listed
        ]
        _cache[project, agent] = (time.monotonic() + FRESH_SECONDS, stamp, listed)
    return listed


def skill_tools(workspace: Workspace, project: Project, agent: str | None) -> list[Tool]:
    """Empty when there are no skills."""

    def skill(
        name: Annotated[str, Meta(description="Leave it out to list every skill.")] = "",
        file: Annotated[str, Meta(description="One of the skill's other files, to read that.")] = "",
        arguments: Annotated[str, Meta(description="What to apply the skill to.")] = "",
    ) -> str:
        """Load a skill's instructions. Do so before you start on a task that its description fits."""
        library = load_library(project, agent)
        if not name:
            return "\n".join(_index_line(skill) for skill in library.skills.values() if skill.listed)
        text = _load(library.get(name), file, workspace, project)
        return text if file else _with_arguments(text, arguments)

    listed = listed_skills(project, agent)
    scripts = [_script_tool(workspace, owner, name) for owner in listed for name in owner.scripts]
    return [tool(skill, read_only=True), *scripts] if listed else []


def _index_line(skill: Skill) -> str:
    return f"- {skill.name}: {skill.description}" + (f" Use when: {skill.trigger}" if skill.trigger else "")


def _modified(path: str) -> int | None:
    try:
        return os.stat(path).st_mtime_ns
    except OSError:
        return None


def skills_index(project: Project, agent: str | None) -> str:
    skills = listed_skills(project, agent)
    heading = "# Skills\n\nWhen one fits the task, load it with the `skill` tool first."
    return f"{heading}\n\n{index_lines(skills)}" if skills else ""


def index_lines(skills: list[Skill]) -> str:
    """A large library gets shorter lines, so that no skill is left out."""
    lines = [_index_line(skill) for skill in skills]
    if sum(map(len, lines)) > INDEX_CHARS:
        width = INDEX_CHARS // len(lines)
        lines = [line[: max(width, len(skill.name) + 2)] for skill, line in zip(skills, lines, strict=True)]
    return "\n".join(lines)


def _load(skill: Skill, file: str, workspace: Workspace, project: Project) -> str:
    if not skill.path:
        return skill.body()
    tree = skill.files()
    others = sorted(set(tree) - {main_file(tree)})
    listing = ", ".join(others[:LISTED_FILES]) or "none"
    if file:
        if os.path.normpath(file) not in tree:
            raise ToolError(f"The skill {skill.name} has no file {file!r}. Its other files: {listing}.")
        return readable(tree[os.path.normpath(file)], file)
    if not others:
        return skill.body()
    if not (skill.origin == "project" and is_inside(skill.path, workspace.root)):
        skill = load_skill(_readable_copy(skill, tree, workspace, project), skill.origin) or skill
    return f"{skill.body()}\n\nThe skill's files are in {skill.path}: {listing}"


def _with_arguments(text: str, arguments: str) -> str:
    """Fill in `$ARGUMENTS`, and `$ARGUMENTS[0]` for its first word."""
    words = arguments.split()

    def value(match: re.Match[str]) -> str:
        if match[1] is None:
            return arguments or "(what you were asked for)"
        return words[int(match[1])] if int(match[1]) < len(words) else "(not given)"

    return re.sub(r"\$ARGUMENTS\b(?:\[(\d{1,3})\])?", value, text)


def _readable_copy(skill: Skill, tree: Tree, workspace: Workspace, project: Project) -> str:
    """Commands cannot read where skills are kept, so they get a copy that they can read and not change."""
    folder = Path(workspace.scratch.output, digest(tree)[:16], skill.name)
    for name, file in relocate(tree, spellings(skill, project), folder).items():
        if not (folder / name).exists():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            write_atomically(folder / name, file.data, 0o755 if file.executable else 0o644)
    return str(folder)


def _script_tool(workspace: Workspace, skill: Skill, name: str) -> Tool:
    path, _, description = skill.scripts[name].partition(" ")

    async def script(
        arguments: tuple[str, ...] = (), input: Annotated[str, Meta(description="Standard input.")] = ""
    ) -> ToolOutput:
        folder, program = Path(skill.path), Path(skill.path, path)
        if os.path.realpath(folder) != skill.path:
            raise ToolError(f"The folder of the skill {skill.name} has become a link since it was loaded.")
        if not (program.is_file() and is_inside(program, folder)):
            raise ToolError(f"The skill {skill.name} declares {path}, which is not a file in its folder.")
        interpreter = None if os.access(program, os.X_OK) else _INTERPRETERS.get(program.suffix, "sh")
        command = [*filter(None, [interpreter]), str(program), *arguments]
        done = await workspace.reading(folder).run(command, input=input, timeout=SCRIPT_SECONDS)
        ending = f"Stopped after {SCRIPT_SECONDS} seconds." if done.timed_out else f"Exit status {done.code}."
        text = "\n".join(filter(None, [done.stdout, done.stderr, *done.notes]))
        return ToolOutput(f"{text}\n{ending}", is_error=done.code != 0)

    return replace(
        tool(script),
        name=re.sub(r"[^a-zA-Z0-9]+", "_", f"skill_{skill.name[:32]}_{name}")[:64],
        description=f"{description or path} (a script of the skill {skill.name})",
    )
