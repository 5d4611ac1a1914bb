"""What someone else has changed in the files since the earlier runs stopped."""

import asyncio
import os
import re
from collections.abc import Iterator
from itertools import pairwise

import msgspec

from onyx_vm.host.context import Context
from onyx_vm.host.effects.repls import call_name
from onyx_vm.host.recovery.previous_run import PreviousRun
from onyx_vm.host.step import Step
from onyx_vm.model import protocol
from onyx_vm.model.records import Changed, FileChange, Looked, Row, Snapshot
from onyx_vm.snapshots.changes import blobs_of, predates_snapshots
from onyx_vm.snapshots.objects import Files, Objects, SnapshotMissing

HEAD = ".git/HEAD"
"""Stands for the commit that is checked out. No snapshot holds such a path."""
_INSTRUCTIONS = ("AGENTS.md", "CLAUDE.md")

Gap = dict[str, dict[str, FileChange]]
"""By root and path."""


class Outside:
    def __init__(self, context: Context, previous: PreviousRun, load: protocol.Load) -> None:
        self._context, self._previous, self._objects = context, previous, context.tracker.objects
        self.unknown = ""
        """Why it cannot be told, if it cannot."""
        self._since: dict[str, Gap] = {}
        self._unexpected: dict[tuple[str, str], list[str]] = {}
        modules = (*load.modules, *previous.load.modules, *_imported_by_cells(previous))
        self._programs = {context.tracker.locate(os.path.realpath(module.path)) for module in modules}
        self._own_output: set[tuple[str, str]] = set()
        self._named: set[str] = set()

    async def find(self, own_rows: list[Row]) -> None:
        """`own_rows` is the new run's journal so far, if it is resumed."""
        tracker, journals = self._context.tracker, dict(self._previous.journals)
        with_work = {self._previous.record.id, *(work.run for work in self._previous.work.values())}
        while next(reversed(journals)) not in with_work:
            journals.popitem()
        roots = {look.root for work in self._previous.work.values() for look in work.looks.values()}
        self.unknown = self._why_unknown()
        if self.unknown or not roots:
            return
        now = _first_snapshots(own_rows)
        for root in roots - now.keys():
            if os.path.isdir(tracker.folder(root)) and (snapshot := await tracker.first_snapshot(root)):
                now[root] = snapshot
        self.unknown = tracker.off
        starts = [now, *map(_first_snapshots, journals.values())]
        try:
            gaps = [
                await asyncio.to_thread(self._gap, rows, start)
                for rows, start in zip(journals.values(), starts, strict=False)
            ]
        except SnapshotMissing:
            self.unknown = "they were deleted, or some of them stayed on another machine"
            return
        for newer, older in pairwise(gaps):
            for root, changes in newer.items():
                older[root] = changes | older.get(root, {})
        self._since = dict(zip(journals, gaps, strict=True))
        self._named = self._names_in_the_failure()

    def since(self, run: str, root: str) -> dict[str, FileChange]:
        return self._since.get(run, {}).get(root, {})

    def unexpected(self, run: str, root: str) -> list[str]:
        if (run, root) not in self._unexpected:
            changes = self.since(run, root).values()
            self._unexpected[run, root] = [each.path for each in changes if not self._is_expected(root, each)]
        return self._unexpected[run, root]

    def _is_expected(self, root: str, change: FileChange) -> bool:
        """Whether it is part of putting a run right, and so no reason to doubt a command."""
        path, name = change.path, os.path.basename(change.path)
        is_program = (root, path) in self._programs or name.endswith(".program.py")
        is_ours = (root, path) in self._own_output or path.startswith(".onyx/") or path == ".onyx"
        return is_program or is_ours or name in _INSTRUCTIONS or (not change.before and name in self._named)

    def _why_unknown(self) -> str:
        previous = self._previous
        for run in {work.run for work in previous.work.values()}:
            rows = previous.journals[run]
            snapshots = [row.read(Snapshot) for row in rows if row.kind == Snapshot.kind]
            if off := next((each.off for each in snapshots if each.off), ""):
                return off
            if predates_snapshots(rows):
                return "it was made by a version of Onyx that took none"
            used = {row.read(Looked).root for row in rows if row.kind == Looked.kind}
            if "" in used and all(each.root for each in snapshots):
                return "it stopped before the first one was taken"
        changes = (each for work in previous.work.values() for each in work.changes.values())
        if not all(map(self._objects.has, {id for each in changes for id in blobs_of(each.files)})):
            return "they were deleted, or some of them stayed on another machine"
        return ""

    def _gap(self, rows: list[Row], starts: dict[str, Snapshot]) -> Gap:
        gap: Gap = {}
        for root, start in starts.items():
            if (stop := _at_stop(self._objects, rows, root)) is None:
                continue
            before, after = stop[0], self._objects.read_tree(start.tree) | {HEAD: start.head}
            self._own_output.update((root, path) for path in (*stop[1], *start.own))
            gap[root] = {
                path: FileChange(path, before.get(path, ""), after.get(path, ""))
                for path in sorted({path for path, _ in before.items() ^ after.items()})
            }
        return gap

    def _names_in_the_failure(self) -> set[str]:
        error = self._previous.error
        texts = [error.message] if error else []
        for work in self._previous.work.values():
            if work.unusable and not work.redo and (work.result or not error):
                rows = (work.request, *work.rows, *filter(None, [work.result]))
                texts += [row.data.decode().replace("\\n", " ") for row in rows if row.kind != "setup"]
        return {word.rstrip(".") for word in re.findall(r"[\w.@+-]+", " ".join(texts))}


def _imported_by_cells(previous: PreviousRun) -> Iterator[protocol.Module]:
    cells = {
        call_name(Step(work.step, "", work.body, 0))
        for work in previous.work.values()
        if isinstance(work.body, protocol.RunCell)
    }
    for row in previous.journals[previous.record.id] if cells else ():
        if row.kind == protocol.Callback.kind and row.step in cells:
            call = row.read(protocol.Callback)
            yield from msgspec.convert(call.arguments, list[protocol.Module]) if call.name != "close" else ()


def _first_snapshots(rows: list[Row]) -> dict[str, Snapshot]:
    snapshots = (row.read(Snapshot) for row in reversed(rows) if row.kind == Snapshot.kind)
    return {each.root: each for each in snapshots if each.tree}


def _at_stop(objects: Objects, rows: list[Row], root: str) -> tuple[Files, list[str]] | None:
    """The files and the run's own output. A run that was killed has changes after its last snapshot."""
    later: list[Changed] = []
    for row in reversed(rows):
        if row.kind == Changed.kind and (changed := row.read(Changed)).root == root:
            later += [] if changed.cut_short else [changed]
        elif row.kind == Snapshot.kind and (snapshot := row.read(Snapshot)).root == root and snapshot.tree:
            files = objects.read_tree(snapshot.tree) | {HEAD: snapshot.head}
            for changed in reversed(later):
                files |= {each.path: each.after for each in changed.files}
                files[HEAD] = changed.head or files[HEAD]
            return {path: version for path, version in files.items() if version or path == HEAD}, snapshot.own
    return None
