"""Changes that wait for review, and those that a person declined. `learning/review.py` applies them."""

import os
from datetime import UTC, datetime
from pathlib import Path
from typing import Literal

from msgspec import Struct, field

from harness.learned.changes import Draft
from harness.learned.files import decode, digest, encode
from harness.learned.folders import UNNAMED, Project, Target

Texts = dict[str, tuple[str, str]]
"""For each file: the text that was read, and the text that is wanted."""


class Remember(Struct, tag="remember"):
    """Add an entry, replace the one that holds `replaces`, or with no text remove that one."""

    target: Target
    text: str
    replaces: str = ""


class Teach(Struct, tag="teach"):
    """Make a skill, or add the steps to the one that has this name."""

    name: str
    steps: str
    description: str = ""
    trigger: str = ""
    replaces: dict[str, str] = {}
    """Learned skills that go, each with the hash of its folder."""


class Rewrite(Struct, tag="rewrite"):
    files: Texts
    """By a name in the agent's folder, or by an absolute path."""


Action = Remember | Teach | Rewrite


class Proposal(Struct):
    author: str
    agent: str
    title: str
    evidence: str
    action: Action
    id: str = field(default_factory=lambda: os.urandom(4).hex())
    time: datetime = field(default_factory=lambda: datetime.now(UTC))
    version: Literal[1] = 1

    @property
    def key(self) -> str:
        """The same for two proposals that ask for the same change."""
        match self.action:
            case Remember(target, text, replaces):
                owner = {"user": "", "project": UNNAMED, "notes": self.agent}[target]
                parts = [owner, (text or replaces).casefold().rstrip("."), "add" if text else "remove"]
            case Teach(name, steps, replaces=replaced):
                parts = sorted(replaced) or [name, steps]
            case Rewrite(files):
                changed = (set(old.splitlines()) ^ set(new.splitlines()) for old, new in files.values())
                parts = [*files, *sorted(set().union(*changed))]
        return digest({type(self.action).__name__: [part.split() for part in parts]})

    def path(self, project: Project) -> Path:
        return project.folder / "queue" / f"{self.id}.json"


class _Declined(Struct):
    title: str
    version: Literal[1] = 1


def proposals(project: Project) -> list[Proposal]:
    paths = project.folder.glob("queue/*.json")
    return sorted((decode(path.read_bytes(), Proposal, path) for path in paths), key=lambda each: each.time)


def propose(draft: Draft, proposal: Proposal) -> str:
    draft.put_bookkeeping(proposal.path(draft.project), encode(proposal))
    return proposal.id


def decline(draft: Draft, key: str, title: str) -> None:
    """It is an edit like any other, so undoing this change allows the key again."""
    draft.put(draft.project.folder / "declined" / key, encode(_Declined(title)))


def is_declined(project: Project, key: str) -> bool:
    return (project.folder / "declined" / key).exists()


def is_new(project: Project, proposal: Proposal) -> bool:
    key = proposal.key
    return not is_declined(project, key) and all(each.key != key for each in proposals(project))


def declined_titles(project: Project) -> list[str]:
    """Oldest first."""
    paths = sorted(project.folder.glob("declined/[!.]*"), key=os.path.getmtime)
    return [decode(path.read_bytes(), _Declined, path).title for path in paths]
