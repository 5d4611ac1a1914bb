"""`/diff`, `/undo` and `/redo`: `onyx diff` and `onyx undo`, by turn."""

from collections.abc import Callable

from harness.errors import HarnessError
from onyx_vm.chat.diffs import Styled, not_stored, patch_lines
from onyx_vm.model.runs import RunRecord
from onyx_vm.service import Onyx, changed_files
from onyx_vm.snapshots import undoing
from onyx_vm.snapshots.changes import Changes
from onyx_vm.snapshots.interruptions import warnings
from onyx_vm.snapshots.merging import reverse
from onyx_vm.snapshots.objects import Objects


class ChatChanges:
    def __init__(self, onyx: Onyx, record: Callable[[], RunRecord]) -> None:
        self._store, self._record = onyx.store, record
        self._writers: dict[str, set[str]] = {}
        """For each turn that changed the workspace, oldest first, the steps that did it."""
        self._undone: list[str] = []

    @property
    def objects(self) -> Objects:
        return Objects.of(self._store.where, self._record().project)

    def add(self, turn: str, step: str) -> None:
        self._writers.setdefault(turn, set()).add(step)

    def was_undone(self) -> None:
        self._undone.append(self._last_turn())

    def was_redone(self) -> None:
        self._undone.pop()

    def _last_turn(self) -> str:
        return next((turn for turn in reversed(self._writers) if turn not in self._undone), "")

    def _of(self, turn: str) -> changed_files.Only:
        return lambda step: step in self._writers[turn]

    async def diff(self) -> list[Styled]:
        undone = {step for turn in self._undone for step in self._writers[turn]}
        record = self._record()
        changes = changed_files.changes(self._store, record, None, lambda step: step not in undone)
        patch = await changed_files.patch(self._store, record, changes)
        lines = list(patch_lines(patch.encode(errors="replace").decode()))
        lines += [(not_stored(each.path), "dim") for each in changes.files if not each.stored]
        return [*lines, *self.warnings()] or [("No file was changed.", "dim")]

    def warnings(self) -> list[Styled]:
        """Of changes that have no snapshots, or were found after a kill."""
        changes = changed_files.changes(self._store, self._record(), None)
        if changes.off:
            return [(f"Some changes have no snapshots, because {changes.off}.", "yellow")]
        return [(text, "yellow") for text in warnings(changes.cut_short, changes.unrecorded)]

    async def undo(self) -> undoing.Undone:
        """Of the last turn that changed files."""
        record = self._record()
        if not (turn := self._last_turn()):
            raise HarnessError(
                f"No turn has changes left to undo. For those of background work: onyx undo {record.id} STEP"
            )
        return _unless_in_conflict(await changed_files.undo(self._store, record, None, self._of(turn)))

    async def redo(self) -> undoing.Undone:
        if not self._undone:
            raise HarnessError("Nothing has been undone.")
        # To undo the reverse is to make the changes again, whatever `onyx undo` has done meanwhile.
        record = self._record()
        made = changed_files.changes(self._store, record, None, self._of(self._undone[-1])).by_root
        back = Changes(by_root={root: reverse(files) for root, files in made.items()})
        return _unless_in_conflict(await changed_files.take_back(self._store, record, back))


def _unless_in_conflict(undone: undoing.Undone) -> undoing.Undone:
    if undone.conflicts:
        raise HarnessError(undone.refusal("/diff"))
    return undone
