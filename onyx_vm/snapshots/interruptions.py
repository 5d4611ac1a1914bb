"""What steps were writing when their host died, so that no snapshot followed."""

import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field

from harness.confinement.paths import path_and_parents
from onyx_vm.model import protocol
from onyx_vm.model.records import Changed, FileChange, Looked, Opened, Reused, Row, Snapshot
from onyx_vm.model.versions import NOTED, disk_name, is_noted, overlap
from onyx_vm.snapshots.objects import Files, Objects, SnapshotMissing
from onyx_vm.snapshots.scanner import Scanner, SnapshotsOff, inside

STOP_KINDS = (Opened.kind, Snapshot.kind)
"""Of the rows that `unclosed_since` needs."""
CALL_KINDS = (Snapshot.kind, Changed.kind, Looked.kind, Reused.kind, "tool_call", protocol.Result.kind)
"""Of those that `interruptions_in` needs."""
NAMED = 10


@dataclass
class Interruption:
    """One root, as its host last recorded it."""

    snapshot: Snapshot
    later: list[FileChange] = field(default_factory=list)
    writers: dict[str, Row] = field(default_factory=dict)
    """By step, the `Looked` row of its call that was at work."""

    def compare(self, objects: Objects, folder: str, output: set[str]) -> Iterator[tuple[Row, Changed]]:
        """Rows for the `writers`, with all that differs where they could write, but for our `output`."""
        root = self.snapshot.root
        try:
            own = {*self.snapshot.own, *inside(folder, output)}
            changes = [each for each in self._differences(objects, folder) if each.path not in own]
        except (SnapshotMissing, SnapshotsOff, OSError):
            unknown = Changed(0, [], root, cut_short=True, unknown=True)
            yield from ((row, unknown) for row in self.writers.values())
            return
        paths = {step: row.read(Looked).path for step, row in self.writers.items()}
        commands = tuple(step for step, path in paths.items() if not path)
        groups: dict[tuple[str, ...], list[FileChange]] = {(step,): [] for step in paths}
        for change in changes:
            exact = tuple(step for step, path in paths.items() if path and overlap(path, change.path))
            groups.setdefault(exact or commands, []).append(change)
        for steps, files in groups.items():
            for step in steps:
                beside = [each for each in steps if each != step]
                yield self.writers[step], Changed(0, files, root, beside, cut_short=True)

    def _differences(self, objects: Objects, folder: str) -> list[FileChange]:
        before = objects.read_tree(self.snapshot.tree)
        for change in self.later:
            # A retry copies the changes of the steps that it keeps, which its snapshot may have already.
            if before.get(change.path, "") == change.before:
                before[change.path] = change.after
        after = self._scan(objects, folder, before)

        def is_in_ignored_folder(path: str) -> bool:
            """On one side, so the ignore rules have changed. That neither deletes nor creates it."""
            above = [each[1:] for each in path_and_parents(f"/{path}")][1:]
            return any(is_noted(side.get(each, "")) for each in above for side in (before, after))

        return [
            FileChange(path, before.get(path, ""), after.get(path, ""))
            for path in sorted({path for path, version in before.items() ^ after.items() if version})
            if not is_in_ignored_folder(path)
        ]

    def _scan(self, objects: Objects, folder: str, before: Files) -> Files:
        scanner = Scanner(objects, folder, self.snapshot.hidden)
        scanner.load()
        scanner.scan()
        # What was stored and is ignored, git tracked. So no git need be run to find that out.
        stored = (path for path, version in before.items() if version and not is_noted(version))
        gone = (f"{folder}/{disk_name(path)}" for path in stored if is_noted(scanner.files.get(path, NOTED)))
        if scanner.track(set(filter(os.path.lexists, gone))):
            scanner.scan()
        return scanner.files


def unclosed_since(rows: Iterable[Row]) -> int:
    """The `seq` of the last host's start, if it never finished with a root. Otherwise 0.

    A root has a snapshot when a host first uses it, and one when that host is done with it.
    """
    since, watched, is_off = 0, set[str](), False
    for row in rows:
        if row.kind == Opened.kind:
            since, watched, is_off = row.seq, set(), False
        else:
            watched ^= {row.read(Snapshot).root}
            is_off |= bool(row.read(Snapshot).off)
    return since if watched and not is_off else 0


def interruptions_in(rows: Iterable[Row]) -> list[Interruption]:
    """`rows` are one host's."""
    watched: dict[str, Interruption] = {}
    writing: dict[str, dict[str, Row]] = {}
    lasting: dict[str, dict[str, Row]] = {}
    for row in rows:
        if row.kind == Snapshot.kind:
            if not watched.pop((snapshot := row.read(Snapshot)).root, None):
                watched[snapshot.root] = Interruption(snapshot)
        elif row.kind == Changed.kind:
            if (changed := row.read(Changed)).cut_short:
                for calls in (writing, lasting):
                    calls.get(row.step, {}).pop(changed.root, None)
            elif changed.root in watched:
                watched[changed.root].later += changed.files
        elif row.kind == Looked.kind:
            if (look := row.read(Looked)).writes:
                (lasting if look.lasts else writing).setdefault(row.step, {})[look.root] = row
        else:
            writing.pop(row.step, None)
            if row.kind != "tool_call":
                lasting.pop(row.step, None)
    for step, looks in (*writing.items(), *lasting.items()):
        for root in looks.keys() & watched.keys():
            watched[root].writers[step] = looks[root]
    return [each for each in watched.values() if each.writers]


def warnings(cut_short: Sequence[str], unrecorded: Sequence[str]) -> list[str]:
    """For the fields of those names in `Changes`."""
    texts = []
    if cut_short:
        more = f" and {len(cut_short) - NAMED:,} more" if len(cut_short) > NAMED else ""
        texts.append(
            f"Onyx was killed while a step was writing. The changes to {', '.join(cut_short[:NAMED])}{more} "
            "were found afterwards. They count as that step's, and may include edits that you made since."
        )
    if unrecorded:
        texts.append(
            f"Onyx was killed while {', '.join(unrecorded)} was writing, and the files or their snapshot are "
            "not here. So those changes are in no diff or undo. Check the files by hand."
        )
    return texts
