"""The learned library: skills that learning wrote, and its forks of other people's.

skills/NAME/                 the skill
skills/.records/NAME.json    for one that learning wrote, whose work it came from
skills/.pristine/NAME/       for a fork, the version of its source that was last merged: the merge base
"""

from pathlib import Path
from typing import Literal

from msgspec import Struct

from harness.errors import ToolError
from harness.learned.changes import Draft
from harness.learned.files import Tree, encode, is_inside, read_stored
from harness.learned.folders import Project
from harness.skills.skill import MAIN, MAX_MAIN_BYTES, Skill, main_file, relocate, render

LEARNED_HEADING = "## Learned"


class _Record(Struct):
    agent: str
    version: Literal[1] = 1


def author_of(project: Project, name: str) -> str | None:
    """The agent whose work a learned skill came from."""
    record = read_stored(project.skills / ".records" / f"{name}.json", _Record)
    return record.agent if record else None


class Learned:
    """One folder of the library, as a draft sees it."""

    def __init__(self, draft: Draft, name: str) -> None:
        self.draft = draft
        self.name = name
        library = draft.project.skills
        self.folder = library / name
        if not is_inside(self.folder, library):
            raise ToolError(f"Learning may write only in {library}, and {self.folder} leads out of it.")
        self.pristine = library / ".pristine" / name
        self._record = library / ".records" / f"{name}.json"

    @property
    def tree(self) -> Tree:
        return self.draft.tree(self.folder)

    def write(self, agent: str, description: str, trigger: str, steps: str) -> None:
        if self.tree or self.draft.tree(self.pristine):
            raise ToolError(f"{self.folder} is in the way of a new skill. Choose another name.")
        if not steps.strip():
            raise ToolError(f"The skill {self.name} needs steps.")
        self._save(MAIN, render(self.name, description, trigger, steps))
        self.draft.put(self._record, encode(_Record(agent)))

    def extend(self, steps: str, source: Skill) -> None:
        """Append steps to the skill. A skill from outside the learned library is forked first."""
        if not source.path:
            raise ToolError(f"The skill {self.name} is built in, and cannot gain steps. Leave those out.")
        if steps.strip() in source.body():
            return
        if source.origin != "learned":
            if self.tree:
                raise ToolError(f"An unused fork is in the way. Repair it, or: onyx skills drop {self.name}")
            files = source.files()
            self.draft.put_tree(self.pristine, files)
            self.draft.put_tree(
                self.folder, relocate(files, spellings(source, self.draft.project), self.folder)
            )
        if not (main := main_file(self.tree)):
            raise ToolError(f"The skill {self.name} is gone.")
        text = self.draft.text(self.folder / main)
        heading = "" if f"\n{LEARNED_HEADING}\n" in text else f"{LEARNED_HEADING}\n\n"
        gap = "\n" if text.endswith("\n") else "\n\n"
        self._save(main, f"{text}{gap}{heading}{steps.strip()}\n")

    def remove(self) -> None:
        self.draft.put_tree(self.folder, {})
        self.draft.put_tree(self.pristine, {})
        self.draft.put(self._record, None)

    def _save(self, main: str, text: str) -> None:
        if len(text.encode()) > MAX_MAIN_BYTES:
            raise ToolError(f"The skill {self.name} would be over the limit of {MAX_MAIN_BYTES:,} bytes.")
        self.draft.write(self.folder / main, text)


def spellings(skill: Skill, project: Project) -> list[str]:
    if not skill.path:
        return []
    path = Path(skill.path)
    starts = [(project.checkout, ""), (project.root, ""), (Path.home(), "~/"), (Path.home(), "$HOME/")]
    names = [f"{prefix}{path.relative_to(start)}" for start, prefix in starts if path.is_relative_to(start)]
    if skill.origin == "pack":
        names.append(f"skills/{path.name}")
    return sorted({str(path), str(path.resolve()), *names})
