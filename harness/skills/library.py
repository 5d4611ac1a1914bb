"""Every skill that a project sees. Of two with one name, the one from the nearer origin is used."""

import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from harness.config import onyx_home
from harness.errors import ToolError
from harness.learned.changes import settle
from harness.learned.files import is_inside
from harness.learned.folders import Project
from harness.skills.forks import update_fork
from harness.skills.skill import Origin, Skill, load_skill

MAX_SKILLS_IN_A_FOLDER = 10_000
SHARED_FOLDERS = (".claude/skills", ".agents/skills")

_added: dict[str | None, dict[str, Skill]] = {}


def add_builtin(name: str, description: str, body: Callable[[], str], *, agent: str | None = None) -> None:
    """Add a skill to this process, for one agent or for all. `body` is called whenever it is loaded."""
    _added.setdefault(agent, {})[name] = Skill(name, description, "built-in", body)


def added_skills(agent: str | None) -> dict[str, Skill]:
    return {**_added.get(None, {}), **_added.get(agent, {})}


@dataclass
class Library:
    skills: dict[str, Skill] = field(default_factory=dict)
    """The skills that agents get."""
    sources: dict[str, Skill] = field(default_factory=dict)
    """The skills that they would get if nothing had been learned."""
    problems: list[str] = field(default_factory=list)

    def get(self, name: str) -> Skill:
        if name not in self.skills:
            known = ", ".join(sorted(self.skills)[:200]) or "none"
            broken = "".join(f"\n{problem}" for problem in self.problems if f"/{name}" in problem)
            raise ToolError(f"No skill is named {name!r}. There are: {known}.{broken}")
        return self.skills[name]

    def listing(self) -> list[dict[str, Any]]:
        return [
            {
                "name": name,
                "description": skill.description,
                "origin": skill.origin,
                "path": skill.path,
                "trigger": skill.trigger,
                "forked_from": self.sources[name].path if self.is_fork(name) else None,
            }
            for name, skill in sorted(self.skills.items())
        ]

    def is_fork(self, name: str) -> bool:
        return name in self.sources and self.skills[name].origin == "learned"


def source_folders(project: Project) -> list[tuple[Path, Origin]]:
    """In order of precedence, lowest first."""
    home = onyx_home()
    folders: dict[Path, Origin] = {Path(__file__).with_name("builtin"): "built-in"}
    folders |= dict.fromkeys(sorted(home.glob("packs/[!.]*/")), "pack")
    folders |= dict.fromkeys([*(Path.home() / name for name in SHARED_FOLDERS), home / "skills"], "user")
    for top in (project.root, project.checkout):
        for name in SHARED_FOLDERS:
            folders.setdefault(top / name, "project")
    return list(folders.items())


def load_library(project: Project, agent: str | None = None) -> Library:
    """Reads everything afresh, and brings each fork up to date. What cannot load is in `problems`."""
    settle()
    library = Library(sources=added_skills(agent))
    in_root: dict[str, Skill] = {}
    for root, origin in source_folders(project):
        linked = root.is_symlink() or root.parent.is_symlink()
        for folder in _children(root, library):
            try:
                if origin == "project" and (linked or os.path.islink(folder)):
                    _check_link(folder, project)
                if skill := load_skill(folder, origin):
                    library.sources[skill.name] = skill
                    if root.parent.parent == project.root:
                        in_root[skill.name] = skill
            except ToolError as error:
                library.problems.append(str(error))
    library.skills = dict(library.sources)
    forks = {os.path.basename(folder) for folder in _children(project.skills / ".pristine", library)}
    for name in sorted({*map(os.path.basename, _children(project.skills, library)), *forks}):
        try:
            if name in forks:
                skill = _load_fork(project, name, library.sources.get(name), in_root.get(name))
            elif (skill := load_skill(f"{project.skills}/{name}", "learned")) and name in library.sources:
                raise ToolError(
                    f"{skill.path} is not used, because {library.sources[name].path} has its name."
                )
            if skill:
                library.skills[name] = skill
        except ToolError as error:
            library.problems.append(str(error))
    return library


def _children(root: Path, library: Library) -> Iterator[str]:
    try:
        with os.scandir(root) as entries:
            folders = sorted(entry.path for entry in entries if entry.name[0] != "." and entry.is_dir())
    except (FileNotFoundError, NotADirectoryError):
        return
    except OSError as error:
        library.problems.append(f"{root} cannot be read: {error.strerror}.")
        return
    if len(folders) > MAX_SKILLS_IN_A_FOLDER:
        library.problems.append(f"{root} is left out: it has more than {MAX_SKILLS_IN_A_FOLDER:,} skills.")
        return
    yield from folders


def _check_link(folder: str, project: Project) -> None:
    """A repository must not be able to have the host read the user's files for it."""
    if not (is_inside(folder, project.root) or is_inside(folder, project.checkout)):
        raise ToolError(f"{folder} cannot load: it is a link that leaves the project. Copy it in.")


def _load_fork(project: Project, name: str, source: Skill | None, in_root: Skill | None) -> Skill | None:
    folder = f"{project.skills}/{name}"
    try:
        if source is None:
            raise ToolError("its source is gone.")
        # Worktrees share the fork. It follows the project's own folder, and not each branch in turn.
        update_fork(project, in_root or source)
        if in_root and in_root is not source and in_root.files() != source.files():
            return None
        skill = load_skill(folder, "learned")
        if skill and not skill.body().strip():
            raise ToolError("it has no steps.")
        return skill
    except ToolError as error:
        raise ToolError(
            f"The fork {folder} is not used: {error} Repair that, or: onyx skills drop {name}"
        ) from None
