"""The profile, a project's notes and an agent's own: Markdown lists with a cap, one entry to a line."""

import re

from harness.errors import ToolError
from harness.learned.changes import Draft
from harness.learned.folders import UNNAMED, Project, Target

CAPS: dict[Target, int] = {"user": 2_000, "project": 4_000, "notes": 4_000}

WHAT_TO_SAVE = (
    "Save what will still be true, and save work, in a later conversation: the user's preferences and "
    "corrections, facts about the project and its environment, conventions, and what made a failing tool "
    "work. Do not save the progress of a task, what is quick to look up, guesses, or secrets. "
    'One short fact to an entry. The target "user" is who the person is and how they like to work; every '
    "project sees it, so nothing about this project belongs there."
)


class Notes:
    def __init__(self, draft: Draft, agent: str, target: Target) -> None:
        self.draft = draft
        self.cap = CAPS[target]
        self.path = draft.project.notes(agent, target)

    @property
    def text(self) -> str:
        return self.draft.text(self.path)

    def entries(self) -> list[str]:
        return [entry for line in self.text.split("\n") if (entry := _entry(line))]

    def holds(self, text: str) -> bool:
        return _gist(text) in map(_gist, self.entries())

    def has(self, old: str) -> bool:
        """Whether it is part of an entry."""
        return bool(_holding(self._lines(), old))

    def edit(self, old: str, text: str) -> None:
        """`text` takes the place of the one entry that holds `old`. Leave either out to add or to remove."""
        lines, entry = self._lines(), _entry(text)
        if not (entry or old):
            raise ToolError("The text of an entry cannot be empty.")
        index = self._find(lines, old) if old else len(lines)
        del lines[index : index + 1]
        if entry and _gist(entry) not in map(_gist, lines):
            lines.insert(index, f"- {entry}")
        if lines != self._lines():
            self.save(lines)

    def discard(self, text: str) -> None:
        if _entry(text) in self.entries():
            self.edit(text, "")

    def save(self, lines: list[str]) -> None:
        """A file that a person made longer than the cap may still shrink."""
        text = "".join(f"{line}\n" for line in lines)
        if len(text) > max(self.cap, len(self.text)):
            raise ToolError(
                f"Not saved: {self.path.name} would have {len(text):,} characters, and its cap is "
                f"{self.cap:,}. Make room first: shorten, merge or remove entries. It holds:\n{self.text}"
            )
        self.draft.write(self.path, text)

    def _lines(self) -> list[str]:
        return self.text.rstrip().split("\n") if self.text.strip() else []

    def _find(self, lines: list[str], old: str) -> int:
        found = _holding(lines, old)
        exact = [n for n in found if _entry(lines[n]).casefold() == _entry(old).casefold()]
        if exact or len(found) == 1:
            return (exact or found)[0]
        if found:
            listing = "\n".join(lines[n] for n in found)
            raise ToolError(f"{len(found)} entries hold {old!r}. Quote more of one:\n{listing}")
        raise ToolError(f"No entry holds {old!r}. {self.path.name} holds:\n{self.text or 'nothing'}")


def lists_of(project: Project, agent: str) -> dict[Target, Notes]:
    """The lists that this agent is told, to be read."""
    return {it: Notes(Draft(project), agent, it) for it in CAPS if (agent, it) != (UNNAMED, "notes")}


def _entry(line: str) -> str:
    return re.sub(r"^[-*+] ", "", " ".join(line.split()))


def _gist(line: str) -> str:
    return _entry(line).casefold().rstrip(".")


def _holding(lines: list[str], old: str) -> list[int]:
    part = _entry(old).casefold()
    return [n for n, line in enumerate(lines) if part and part in _entry(line).casefold()]
