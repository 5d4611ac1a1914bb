"""Puts the files as a step of the new run would have found them in a fresh one.

The files begin as the earlier run left them. Before the first live step uses them, the changes of every
step that has not been kept by then are taken back. If such a step is kept later, its changes are made again.
"""

import asyncio
import logging
import os
from collections import defaultdict
from functools import cached_property

from harness.errors import HarnessError
from onyx_vm.host.context import Context
from onyx_vm.host.recovery.edits import Edits, Fate
from onyx_vm.host.recovery.outside import Outside
from onyx_vm.host.recovery.previous_run import PreviousRun
from onyx_vm.host.recovery.set_aside import SetAside, not_stored, shelves_of
from onyx_vm.host.recovery.work import Work
from onyx_vm.host.tracking.tracker import Edit
from onyx_vm.model import marks
from onyx_vm.model.records import Changed, FileChange, Rewound, Row
from onyx_vm.snapshots.merging import Merge, is_stored, reverse
from onyx_vm.snapshots.undoing import UndoLog

TRIES = 5

_log = logging.getLogger(__name__)


class Rewinder:
    """Its sets of marks are of the earlier runs' changes. See `Rewound`."""

    def __init__(
        self, context: Context, previous: PreviousRun, outside: Outside, edits: Edits, *, is_dry: bool
    ) -> None:
        self._run, self._tracker, self._previous = context.run, context.tracker, previous
        self._outside, self._edits, self._is_dry = outside, edits, is_dry
        self.changes: dict[int, Changed] = {}
        self.owners: defaultdict[int, list[Work]] = defaultdict(list)
        self._in_root: defaultdict[str, int] = defaultdict(int)
        self._seq: dict[int, int] = {}
        self.fixed = 0
        """Those that moved git's HEAD, as a merge does. They are history, and are never taken back."""
        for work in previous.work.values():
            for seq, changed in work.changes.items():
                self._seq.setdefault(changed.mark, seq)
                self.changes[changed.mark] = changed
                self.owners[changed.mark].append(work)
                self._in_root[changed.root] |= 1 << changed.mark
                self.fixed |= 1 << changed.mark if changed.head else 0
        self._recorded, carried = Rewound(), _last_state(previous.journals[previous.record.id])
        known = sum(1 << mark for mark in self.changes)
        self.absent = marks.read(carried.absent) & known
        self.adopted = marks.read(carried.adopted) & known
        self.replaced = marks.read(carried.replaced) & known
        self.kept = 0
        self.passed_over = 0
        """Those of steps that the program may have skipped, or may yet come to. Only the user knows."""
        self._to_redo = sum({1 << mark for mark, works in self.owners.items() if works[0].redo})
        self._scaffolds = sum({1 << mark for mark, works in self.owners.items() if works[0].is_scaffold})
        self.replaced_work: set[Work] = set()
        self.remade: set[str] = set()
        """Worktrees that are gone, or were made anew. Which changes they hold is not known yet."""
        self.left: set[tuple[str, str]] = set()
        """Files that conflict, and that the user wants as they are."""
        self._dry_merges: dict[str, Merge] = {}
        self._dry_asides: dict[str, SetAside] = {}
        self._lock = asyncio.Lock()
        last_mark = max((mark for made in previous.changes.values() for mark in made), default=0)
        self._tracker.next_mark = max(self._tracker.next_mark, last_mark + 1)

    def recall(self, rows: list[Row]) -> None:
        """Take up where the new run's own journal ends."""
        if any(row.kind == Rewound.kind for row in rows):
            state = self._recorded = _last_state(rows)
            self.absent, self.adopted = marks.read(state.absent), marks.read(state.adopted)
            self.replaced = marks.read(state.replaced)
        for row in rows:
            if row.kind == Changed.kind and row.step and (mark := row.read(Changed).mark) in self.changes:
                self.kept |= 1 << mark

    def replace(self, work: Work) -> None:
        """It runs again, as it is or edited."""
        self.replaced_work.add(work)
        self.replaced |= work.marks
        self.adopted &= ~work.marks

    def adopt(self, unmet: int, work: Work, source: str) -> int:
        """Leave in the files what removed steps made. `work` came after `unmet`, and at `source` does not."""
        adopted, launch = 0, self._run.launch
        for mark in marks.each(
            unmet & ~(self.kept | self.absent | self.replaced | self.adopted | self._to_redo)
        ):
            if mark not in self.changes:
                continue
            fate = self._edits.fate(self.owners[mark][0], work.request.source, source)
            if fate is Fate.DELETED or (fate is Fate.UNKNOWN and launch.keep) or self.fixed >> mark & 1:
                adopted |= 1 << mark
            elif fate is Fate.UNKNOWN:
                self.passed_over |= 1 << mark
        self.adopted |= adopted
        return adopted

    async def keep(self, changes: list[Changed]) -> list[str]:
        """See that they are in the files. If some conflict, nothing is done, and those paths are returned."""
        async with self._lock:
            wanted = sum({1 << each.mark for each in changes})
            for root in {each.root for each in changes} - self.remade:
                missing = wanted & self.absent & self._in_root[root]
                if missing and (conflicts := await self._apply(root, 0, missing)):
                    return conflicts
            self.kept |= wanted
            self.adopted &= ~wanted
            return []

    def to_take_back(self, root: str) -> int:
        return self._in_root[root] & ~(self.kept | self.absent | self.adopted | self.fixed)

    async def rewind(self, root: str, *, only_replaced: bool = False) -> list[str]:
        """Returns the paths that conflict, and then does nothing."""
        if self._outside.unknown or not os.path.isdir(self._tracker.folder(root)):
            return []
        async with self._lock:
            back = self.to_take_back(root) & (self.replaced if only_replaced else -1)
            if root in self.remade:
                return await self._restore(root, back)
            return await self._apply(root, back, 0) if back else []

    async def finish(self, *, is_complete: bool) -> None:
        for root in list(self._in_root):
            if root in self.remade or not os.path.isdir(self._tracker.folder(root)):
                continue
            try:
                if is_complete:
                    await self.rewind(root, only_replaced=True)
                elif unreached := self._in_root[root] & self.absent & ~self.replaced:
                    # The user gets back the work that this retry never came to, if it still fits.
                    await self._apply(root, 0, unreached, needs_ignored=False)
            except (HarnessError, OSError) as error:  # The run's outcome must still be recorded.
                _log.warning("The output of the earlier run's steps is left as it is. %s", error)
        self.record()

    @property
    def roots(self) -> list[str]:
        return list(self._in_root)

    def merge_in(self, root: str) -> Merge:
        return Merge(self._tracker.objects, self._tracker.folder(root))

    def record(self) -> None:
        state = Rewound(*map(marks.spell, (self.absent, self.adopted, self.replaced & ~self.kept)))
        if state != self._recorded:
            self._recorded = state
            self._run.journal.append("", "", state)

    def in_order(self, of: int) -> list[Changed]:
        """As they were made. A retry may have made a new change before one that it kept."""
        known = filter(self.changes.__contains__, marks.each(of))
        return [self.changes[mark] for mark in sorted(known, key=self._seq.__getitem__)]

    def _files(self, of: int) -> list[FileChange]:
        return [change for changed in self.in_order(of) for change in changed.files]

    async def _apply(self, root: str, back: int, forward: int, *, needs_ignored: bool = True) -> list[str]:
        aside = await self._set_aside(root, back, forward)
        if aside and not needs_ignored:
            aside.conflicts.clear()
        if conflicts := await self._write(root, reverse(self._files(back)), self._files(forward), aside):
            return conflicts
        self.absent = (self.absent | back) & ~forward
        self.record()
        return []

    async def _set_aside(self, root: str, back: int, forward: int) -> SetAside | None:
        """None if snapshots hold all of those changes. What a worktree's `setup` made always stays."""
        back, forward = back & ~self._scaffolds, forward & ~self._scaffolds
        if not any(not_stored(self._files(back | forward))):
            return None
        shelves = [shelves_of(self._tracker.objects) / run for run in self._previous.journals]
        aside = SetAside(self._tracker.folder(root), shelves, await self._tracker.files(root))
        if self._is_dry:
            aside = self._dry_asides.setdefault(root, aside)
            aside.conflicts.clear()
        aside.take_back(reverse(self._files(back)))
        for path, _ in not_stored(self._files(back)):
            # Only its last version could be put back, so the steps before that would repeat their effects.
            earlier = self.writers_of(root, path, back)[:-1]
            if any(each.looked_online and each not in self.replaced_work for each in earlier):
                aside.conflicts.add(path)
        if self._run.launch.keep:
            self.left.update((root, path) for path in aside.conflicts)
        aside.put_back(self._files(forward))
        return aside

    def writers_of(self, root: str, path: str, among: int = -1) -> list[Work]:
        """In the order of their changes."""
        writes = self._writes[root, path]
        return list(dict.fromkeys(work for mark in writes if among >> mark & 1 for work in self.owners[mark]))

    @cached_property
    def _writes(self) -> dict[tuple[str, str], list[int]]:
        writes = defaultdict(list)
        for changed in self.in_order(sum(self._in_root.values())):
            for change in changed.files:
                writes[changed.root, change.path].append(changed.mark)
        return writes

    async def _restore(self, root: str, back: int) -> list[str]:
        """A new worktree starts from a commit, which holds the old one's work only if that was merged."""
        here = self._in_root[root]
        merge = Merge(self._tracker.objects, root)
        first = {change.path: change for change in reversed(self._files(here)) if is_stored(change)}
        untouched = {path for path, change in first.items() if merge.is_at(path, change.before)}
        staying = [each for each in self._files(here & (self.kept | self.adopted)) if each.path in untouched]
        leaving = [each for each in self._files(back) if each.path not in untouched]
        if conflicts := await self._write(root, reverse(leaving), staying):
            return conflicts
        self.remade.discard(root)
        self.absent = self.absent & ~here | here & ~(self.kept | self.adopted | self.fixed)
        self.record()
        return []

    async def _write(
        self, root: str, back: list[FileChange], forward: list[FileChange], aside: SetAside | None = None
    ) -> list[str]:
        for _ in range(TRIES):
            merge = self.merge_in(root)
            if self._is_dry:
                merge = self._dry_merges.setdefault(root, merge)
                merge.conflicts.clear()
            await merge.add(back)
            if self._run.launch.keep:
                self.left.update((root, path) for path in merge.conflicts)
            await merge.add(forward)
            edits: list[Edit] = [aside, merge] if aside else [merge]
            paths = (path for edit in edits for path in edit.conflicts)
            if conflicts := sorted(path for path in paths if not self._is_left(root, path)):
                return conflicts
            if self._is_dry or not any(edit.changes for edit in edits):
                return []
            if back and (changes := merge.changes):
                # The steps that made them may never run again.
                UndoLog.add(self._tracker.objects, self._previous.record.id, {root: changes})
            if await self._tracker.rewrite(root, *edits):
                return []
        raise HarnessError(f"The files in {self._tracker.folder(root)} keep changing. Retry when they rest.")

    def _is_left(self, root: str, path: str) -> bool:
        is_the_users = self._run.launch.keep and path in self._outside.since(self._previous.record.id, root)
        return is_the_users or (root, path) in self.left


def _last_state(rows: list[Row]) -> Rewound:
    return next((row.read(Rewound) for row in reversed(rows) if row.kind == Rewound.kind), Rewound())
