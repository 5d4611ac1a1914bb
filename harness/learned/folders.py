"""Where learned things live. All but the user's profile belongs to one project."""

import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, Self

from harness.config import onyx_home
from harness.confinement.paths import digest
from harness.confinement.workspace import project_root
from harness.errors import ToolError

CHAT = "chat"
UNNAMED = "general"
"""Stands for every agent that has no name. Its notes are the project's, which every agent is told."""
NOTES, PROFILE, INSTRUCTIONS, SWITCH = "MEMORY.md", "USER.md", "INSTRUCTIONS.md", "switch.json"
LOCAL = ".local.json"
"""How the name of a file ends that other machines do not get."""

Target = Literal["project", "notes", "user"]


def learned_root() -> Path:
    return onyx_home() / "learned"


def profile_path() -> Path:
    return learned_root() / PROFILE


def is_shared(project: str, keys: Iterable[str]) -> bool:
    """Whether all these paths from $ONYX_HOME are in that project's folder."""
    return all(key.startswith(f"learned/{project}/") for key in keys)


@dataclass(frozen=True)
class Project:
    checkout: Path
    """The folder that work happens in: the root, a folder in it, or a worktree."""
    root: Path
    folder: Path
    """What was learned there. Worktrees share it."""
    sync: "Callable[[Project], None] | None" = field(default=None, compare=False)
    """On a cluster, it exchanges the folder's changes with the other machines."""

    @classmethod
    def at(cls, checkout: Path, known_as: str = "", sync: "Callable[[Project], None] | None" = None) -> Self:
        """`known_as` is the project's own path, for a clone that a worker made of it."""
        root = project_root(checkout)
        name = Path(known_as or root)
        label = re.sub(r"[^\w-]", "_", name.name)[:40]
        return cls(checkout.resolve(), root, learned_root() / f"{label}-{digest(str(name))[:10]}", sync)

    @property
    def skills(self) -> Path:
        return self.folder / "skills"

    def agent(self, name: str) -> Path:
        if not re.fullmatch(r"\w[\w .:@+-]{0,99}", name):
            raise ToolError(f"{name!r} cannot name an agent's folder. Use letters, digits and hyphens.")
        return self.folder / "agents" / name

    def notes(self, agent: str = UNNAMED, target: Target = "notes") -> Path:
        if target == "user":
            return profile_path()
        return self.agent(UNNAMED if target == "project" else agent) / NOTES

    def agents(self) -> list[str]:
        return sorted(path.name for path in self.folder.glob("agents/[!.]*/"))
