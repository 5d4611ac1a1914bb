"""The learned library: skills that learning wrote, and its forks of other people's.

skills/NAME/                 the skill
skills/.records/NAME.json    who wrote it, and for a fork its source
skills/.pristine/NAME/       the version of the source that was last merged: the merge base
"""

from pathlib import Path
from typing import Literal

from msgspec import Struct

from harness.errors import ToolError
from harness.learned.changes import Draft
from harness.learned.files import Tree, decode, digest, encode, is_inside, read_stored
from harness.learned.folders import Project
from harness.skills.skill import MAIN, MAX_MAIN_BYTES, Origin, Skill, main_file, relocate, render

LEARNED_HEADING = "## Learned"


class Fork(Struct):
    origin: Origin
    spellings: list[str]
    """The ways in which the source may name its own folder."""
    source_hash: str


class Record(Struct):
    agent: str
    fork: Fork | None = None
    version: Literal[1] = 1


def read_record(library: str | Path, name: str) -> Record | None:
    return read_stored(f"{library}/.records/{name}.json", Record)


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
        self._record_path = library / ".records" / f"{name}.json"
        # If a person deleted the folder, its old record does not apply to a new skill of that name.
        stored = draft.read(self._record_path) if self.tree else None
        self.record = decode(stored.data, Record, self._record_path) if stored else Record("")

    @property
    def tree(self) -> Tree:
        return self.draft.tree(self.folder)

    def write(self, agent: str, description: str, trigger: str, steps: str) -> None:
        if self.tree:
            raise ToolError(f"{self.folder} is in the way of a new skill. Choose another name.")
        self.record.agent = agent
        self.draft.write(self.folder / MAIN, render(self.name, description, trigger, steps))
        self._save_record()

    def extend(self, agent: str, steps: str, source: Skill) -> None:
        """Append steps to the skill. A skill from outside the learned library is forked first."""
        if not source.path:
            raise ToolError(f"The skill {self.name} is built in, and cannot gain steps. Leave those out.")
        original = source.origin != "learned"
        if original and self.tree:
            raise ToolError(f"An unused fork is in the way. Repair it, or: onyx skills drop {self.name}")
        if steps.strip() in source.body():
            return
        if original:
            files = source.files()
            self.rebase(source, files, relocate(files, spellings(source, self.draft.project), self.folder))
        path = self.folder / (main_file(self.tree) or MAIN)
        text = self.draft.text(path)
        heading = "" if f"\n{LEARNED_HEADING}\n" in text else f"{LEARNED_HEADING}\n\n"
        gap = "\n" if text.endswith("\n") else "\n\n"
        self.draft.write(path, f"{text}{gap}{heading}{steps.strip()}\n")
        self.record.agent = self.record.agent or agent
        self._save_record()

    def rebase(self, source: Skill, files: Tree, copy: Tree) -> None:
        """Store `copy`, which includes this version of the source, as the new merge base."""
        self.draft.put_tree(self.pristine, files)
        self.draft.put_tree(self.folder, copy)
        names = spellings(source, self.draft.project)
        self.record.fork = Fork(source.origin, names, digest(files))
        self._save_record()

    def _save_record(self) -> None:
        tree = self.tree
        if not (main := main_file(tree)):
            raise ToolError(f"The skill {self.name} is gone.")
        if len(tree[main].data) > MAX_MAIN_BYTES:
            raise ToolError(f"The skill {self.name} would be over the limit of {MAX_MAIN_BYTES:,} bytes.")
        self.draft.put(self._record_path, encode(self.record))

    def remove(self) -> None:
        self.draft.put_tree(self.folder, {})
        self.draft.put_tree(self.pristine, {})
        self.draft.put(self._record_path, None)


def spellings(skill: Skill, project: Project) -> list[str]:
    if not skill.path:
        return []
    path = Path(skill.path)
    starts = [(project.checkout, ""), (project.root, ""), (Path.home(), "~/"), (Path.home(), "$HOME/")]
    names = [f"{prefix}{path.relative_to(start)}" for start, prefix in starts if path.is_relative_to(start)]
    if skill.origin == "pack":
        names.append(f"skills/{path.name}")
    return sorted({str(path), str(path.resolve()), *names})
