"""Taking a run's changes back, and taking that back in turn."""

import os
from dataclasses import dataclass, field
from pathlib import Path

import msgspec

from harness.errors import HarnessError
from onyx_vm.model.records import FileChange
from onyx_vm.snapshots.merging import Merge, reverse
from onyx_vm.snapshots.objects import Objects

ByRoot = dict[str, list[FileChange]]


@dataclass
class Undone:
    """Paths start at the workspace. Those in a worktree are absolute."""

    files: list[str]
    """What was changed. With any conflict, nothing was."""
    conflicts: list[str]
    """Changed since, in the same lines, or in use."""
    not_stored: list[str]
    """Their contents are not stored, so they are left as they are."""
    cut_short: list[str] = field(default_factory=list)
    unrecorded: list[str] = field(default_factory=list)
    """These two are as in `Changes`."""
    in_use: list[str] = field(default_factory=list)
    """Those of the conflicts that a program has open for writing, or whose database has data in a log."""

    def refusal(self, diff_command: str) -> str:
        """What to tell a person about the conflicts."""
        lines = ["Nothing was changed."]
        if edited := sorted(set(self.conflicts) - set(self.in_use)):
            lines += ["These files have been changed since, in the same places:"]
            lines += [f"  {path}" for path in edited]
            lines += [f"{diff_command} shows the changes, to take back by hand."]
        if self.in_use:
            lines += ["These files are in use:", *(f"  {path}" for path in self.in_use)]
            lines += [
                "Close what has them open. If nothing has, open and close the database to empty its log."
            ]
        return "\n".join(lines)


class UndoLog(msgspec.Struct):
    """What each undo of one run did, oldest first."""

    undos: list[ByRoot] = []
    format: int = 1

    @property
    def changes(self) -> list[FileChange]:
        return [change for undone in self.undos for made in undone.values() for change in made]

    @staticmethod
    def folder(objects: Objects) -> Path:
        return objects.path / "undone"

    @classmethod
    def read(cls, objects: Objects, run: str) -> "UndoLog":
        file = cls.folder(objects) / run
        return msgspec.json.decode(file.read_bytes(), type=cls) if file.exists() else cls()

    @classmethod
    def add(cls, objects: Objects, run: str, undone: ByRoot) -> None:
        """Call it first, so that what is overwritten can be had back whatever happens next."""
        log = cls.read(objects, run)
        log.undos.append(undone)
        log.write(objects, run)

    def write(self, objects: Objects, run: str) -> None:
        objects.write_file(self.folder(objects) / run, msgspec.json.encode(self))


async def undo(objects: Objects, run: str, workspace: str, changes: ByRoot) -> Undone:
    with objects.in_use():
        merges = await _reversed(objects, workspace, changes)
        if (undone := _outcome(merges)).files:
            UndoLog.add(objects, run, {root: merge.changes for root, merge in merges.items()})
            for merge in merges.values():
                merge.write()
    return undone


async def redo(objects: Objects, run: str, workspace: str) -> Undone:
    with objects.in_use():
        if not (log := UndoLog.read(objects, run)).undos:
            raise HarnessError(f"Nothing of run {run} has been undone.")
        merges = await _reversed(objects, workspace, log.undos.pop())
        if not (undone := _outcome(merges)).conflicts:
            for merge in merges.values():
                merge.write()
            log.write(objects, run)
    return undone


async def _reversed(objects: Objects, workspace: str, changes: ByRoot) -> dict[str, Merge]:
    merges = {root: Merge(objects, root or workspace) for root in changes}
    for root, merge in merges.items():
        if not os.path.isdir(merge.root):
            advice = " If it was merged, undo the step that merged it." if root else ""
            raise HarnessError(f"The changes were made in {merge.root}, which is gone.{advice}")
        await merge.add(reverse(changes[root]))
    if not all(merge.is_current() for merge in merges.values()):
        raise HarnessError(
            "Nothing was changed, because something is writing the files. Stop it, and try again."
        )
    return merges


def _outcome(merges: dict[str, Merge]) -> Undone:
    undone = Undone([], [], [])
    for root, merge in merges.items():
        undone.files += [os.path.join(root, each.path) for each in merge.changes]
        undone.conflicts += [os.path.join(root, path) for path in sorted(merge.conflicts)]
        undone.in_use += [os.path.join(root, path) for path in sorted(merge.in_use)]
        undone.not_stored += [os.path.join(root, path) for path in sorted(merge.not_stored)]
    if undone.conflicts:
        undone.files = []
    return undone
