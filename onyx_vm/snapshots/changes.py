"""The files that a run's steps changed, from its journal, and the patch for them."""

import os
import tempfile
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from harness.confinement.env_files import EnvFiles, is_env_file
from harness.redaction import mask
from onyx_vm.model.records import Began, Briefing, Changed, FileChange, Opened, Reused, Row, Snapshot
from onyx_vm.model.steps import lineage
from onyx_vm.model.versions import disk_name, is_noted, noted, object_id
from onyx_vm.snapshots import git
from onyx_vm.snapshots.merging import is_stored, joined
from onyx_vm.snapshots.objects import Objects, SnapshotMissing

CHANGE_KINDS = (Opened.kind, Changed.kind, Snapshot.kind)
"""Of the rows that `changes_in` needs."""
EARLY_KINDS = (Briefing.kind, Began.kind, Reused.kind, "tool_call")
"""Of those that `predates_snapshots` needs the first of."""


@dataclass
class ChangedFile:
    path: str
    """From the workspace, or from `worktree`."""
    status: Literal["added", "modified", "deleted"]
    worktree: str | None
    stored: bool
    """False if it is ignored or large, or holds a secret that stayed on a worker. It has no patch or undo."""
    steps: list[str]
    """Those that changed it."""
    beside: list[str]
    """Steps that wrote at the same time, so that it is not known which of them made the change."""
    cut_short: bool = False
    """The change was found after its step's host was killed, so it may include someone else's edits."""


@dataclass
class Changes:
    files: list[ChangedFile] = field(default_factory=list)
    off: str = ""
    """Why snapshots were off for some or all of the run, if they were. `files` is then incomplete."""
    unrecorded: list[str] = field(default_factory=list)
    """Steps that were writing when their host was killed, and whose changes could not be found afterwards."""
    by_root: dict[str, list[FileChange]] = field(default_factory=dict, repr=False)
    """Each change in order, for the workspace ("") and each worktree."""

    @property
    def cut_short(self) -> list[str]:
        """The paths of the files that are marked so."""
        return [os.path.join(each.worktree or "", each.path) for each in self.files if each.cut_short]

    @property
    def made(self) -> list[FileChange]:
        return [change for made in self.by_root.values() for change in made]

    def do_without(self, ids: set[str]) -> None:
        """Count those contents as not stored."""
        lacking = set()
        for root, made in self.by_root.items() if ids else ():
            for at, change in enumerate(made):
                if not ids.isdisjoint(blobs_of([change])):
                    versions = (change.before, change.after)
                    made[at] = FileChange(change.path, *(each and noted(each) for each in versions))
                    lacking.add((root, change.path))
        for each in self.files:
            each.stored &= (each.worktree or "", each.path) not in lacking


def changes_in(rows: Iterable[Row], steps: Collection[str] = ()) -> Changes:
    """Of those steps and the ones inside them, or of all.

    For a whole run, a worktree that is gone is left out: its work was merged or thrown away.
    """
    changes, wanted = Changes(), set(steps)
    writers: dict[tuple[str, str], tuple[dict[str, None], dict[str, None]]] = {}
    counted: set[object] = set()
    cut_short: set[tuple[str, str]] = set()
    for row in rows:
        if row.kind == Snapshot.kind:
            changes.off = changes.off or row.read(Snapshot).off
        elif row.kind == Opened.kind and not row.read(Opened).resumed:
            counted.clear()
        elif row.kind == Changed.kind and row.step and not (wanted and wanted.isdisjoint(lineage(row.step))):
            changed = row.read(Changed)
            if changed.unknown:
                changes.unrecorded.append(row.step)
            elif changed.cut_short:
                cut_short.update((changed.root, each.path) for each in changed.files)
            # Steps that wrote side by side each have a row for the same changes.
            if (key := changed.mark or (changed.root, *changed.files)) not in counted:
                counted.add(key)
                changes.by_root.setdefault(changed.root, []).extend(changed.files)
            for each in changed.files:
                own, beside = writers.setdefault((changed.root, each.path), ({}, {}))
                own[row.step] = None
                beside.update(dict.fromkeys(changed.beside))
    for root in list(changes.by_root):
        if root and not wanted and not os.path.isdir(root):
            del changes.by_root[root]
    for root, made in sorted(changes.by_root.items()):
        for path, parts in sorted(joined(made).items()):
            if parts[0].before or parts[-1].after:
                own, beside = writers[root, path]
                stored, is_cut = all(map(is_stored, parts)), (root, path) in cut_short
                changes.files.append(
                    ChangedFile(path, _status(parts), root or None, stored, [*own], [*beside], is_cut)
                )
    return changes


def predates_snapshots(rows: Iterable[Row]) -> bool:
    """Whether a step had an effect under format 1. Since then, a run's briefing comes before any step."""
    return next((row.kind for row in rows if row.kind in EARLY_KINDS), Briefing.kind) != Briefing.kind


def _status(parts: list[FileChange]) -> Literal["added", "modified", "deleted"]:
    return "deleted" if not parts[-1].after else "modified" if parts[0].before else "added"


def blobs_of(changes: Iterable[FileChange]) -> Iterator[str]:
    versions = (version for each in changes for version in (each.before, each.after))
    return (object_id(version) for version in versions if version and not is_noted(version))


def objects_in(rows: Iterable[Row]) -> tuple[list[FileChange], set[str]]:
    """The changes and the trees that those rows refer to."""
    changes, trees = [], set()
    for row in rows:
        if row.kind == Changed.kind:
            changes += row.read(Changed).files
        elif row.kind == Snapshot.kind:
            trees.add(row.read(Snapshot).tree)
    return changes, trees - {""}


async def patch_of(objects: Objects, changes: Changes) -> str:
    """Bytes that are not UTF-8 are surrogates, as `os.fsdecode` makes them.

    A file that someone else changed between two steps appears twice, so that their change is not shown.
    """
    texts = []
    for root, made in sorted(changes.by_root.items()):
        by_path = [[each for each in parts if is_stored(each)] for parts in joined(made).values()]
        if not all(objects.has(id) for parts in by_path for id in blobs_of(parts)):
            raise SnapshotMissing
        _learn_secrets(objects, [each for parts in by_path for each in parts])
        if root and any(by_path):
            texts.append(f"In the worktree {disk_name(root)}:\n")
        for turn in range(max(map(len, by_path), default=0)):
            parts = [parts[turn] for parts in by_path if turn < len(parts)]
            before = {each.path: _redacted(objects, each.before) for each in parts if each.before}
            after = {each.path: _redacted(objects, each.after) for each in parts if each.after}
            texts.append((await git.patch(objects, before, after)).decode(errors="surrogateescape"))
    return "".join(texts)


def _learn_secrets(objects: Objects, changes: list[FileChange]) -> None:
    """A secret that a run has replaced or deleted is in no `.env` file any more, and still in its patch."""
    for change in changes:
        name = os.path.basename(disk_name(change.path))
        for version in (change.before, change.after) if is_env_file(name) else ():
            with tempfile.TemporaryDirectory() as folder:
                Path(folder, name).write_bytes(objects.content(version))
                EnvFiles(folder).notice(f"{folder}/{name}")


def _redacted(objects: Objects, version: str) -> str:
    """Before the patch is made, since in a patch a secret can be split over lines, or encoded."""
    text = objects.content(version).decode(errors="surrogateescape")
    if (safe := mask(text)) == text:
        return version
    return f"{version[:7]}{objects.put(safe.encode(errors='surrogateescape'))}"
