"""Keeping a project's snapshots in a shared store too, so that any machine can diff, undo and retry.

An object goes to the store before any row that refers to it, and a tree after all that it holds. A file
that holds a secret never goes there. On a store of one machine, all of this does nothing.
"""

import asyncio
import contextlib
import os
from collections.abc import Iterable, Iterator
from pathlib import Path

from harness.confinement.env_files import is_env_file
from harness.redaction import mask
from onyx_vm.model.records import FileChange, Row
from onyx_vm.model.versions import NOTED, is_noted, object_id
from onyx_vm.snapshots.changes import blobs_of, objects_in
from onyx_vm.snapshots.objects import FOLDER, Objects, SnapshotMissing
from onyx_vm.snapshots.undoing import UndoLog
from onyx_vm.store import Database, shared_objects

BATCH_OBJECTS, BATCH_BYTES = 300, 1_000_000


class SharedSnapshots:
    def __init__(self, store: Database, project: str, objects: Objects | None = None) -> None:
        self._store, self._project = store, project
        self.objects = objects or Objects.of(store.where, project)

    def push(self, changes: Iterable[FileChange] = (), trees: Iterable[str] = ()) -> None:
        for _ in self._pushing(changes, trees):
            pass

    async def push_gently(self, changes: Iterable[FileChange] = (), trees: Iterable[str] = ()) -> None:
        """Other work goes on between batches, since a project's first snapshot can be large."""
        for _ in self._pushing(changes, trees):
            await asyncio.sleep(0)

    def pull(self, changes: Iterable[FileChange] = (), trees: Iterable[str] = ()) -> None:
        """The contents of those changes, and the names and versions in those trees."""
        if self._store.is_shared:
            self._pull(blobs_of(changes))
            level = set(trees)
            while level:
                self._pull(level)
                level = {id for mode, _, id in self._entries(level) if mode == FOLDER}

    def pull_run(self, run: str, rows: Iterable[Row]) -> None:
        """All that a retry needs of an earlier run."""
        if self._store.is_shared:
            with self.objects.in_use():
                self.pull(*objects_in(rows))
                self.pull_undos(run)

    def missing(self, changes: Iterable[FileChange]) -> set[str]:
        """The ids of contents that were kept out of the store, and that another machine has."""
        if not self._store.is_shared:
            return set()
        return self._not_stored({id for id in blobs_of(changes) if not self.objects.has(id)})

    def push_undos(self, run: str) -> None:
        if self._store.is_shared and (file := UndoLog.folder(self.objects) / run).exists():
            self.push(UndoLog.read(self.objects, run).changes)
            shared_objects.replace(self._store, self._project, undos_id(run), file.read_bytes())

    def pull_undos(self, run: str) -> None:
        if self._store.is_shared:
            for _, data in shared_objects.read(self._store, self._project, [undos_id(run)]):
                self.objects.write_file(UndoLog.folder(self.objects) / run, data)
                self.pull(UndoLog.read(self.objects, run).changes)

    def _pull(self, ids: Iterable[str]) -> None:
        wanted = {id for id in ids if not self.objects.has(id)}
        for id, data in shared_objects.read(self._store, self._project, wanted):
            self.objects.write_file(self.objects.file_of(id), data)

    def _pushing(self, changes: Iterable[FileChange], trees: Iterable[str]) -> Iterator[None]:
        if not self._store.is_shared:
            return
        versions = ((each.path, version) for each in changes for version in (each.before, each.after))
        files = [
            (path, object_id(version)) for path, version in versions if version and not is_noted(version)
        ]
        levels = [self._not_stored(set(trees))]
        while levels[-1]:
            entries = list(self._entries(levels[-1]))
            files += [(name, id) for mode, name, id in entries if mode not in (FOLDER, NOTED)]
            levels.append(self._not_stored({id for mode, _, id in entries if mode == FOLDER}))
            yield
        blobs = self._not_stored({id for path, id in files if not is_env_file(os.path.basename(path))})
        yield from self._send(blobs, are_files=True)
        for level in reversed(levels):
            yield from self._send(level, are_files=False)

    def _send(self, ids: Iterable[str], *, are_files: bool) -> Iterator[None]:
        batch, size = {}, 0
        for id in filter(self.objects.has, ids):
            text = self.objects.get(id).decode(errors="surrogateescape")
            if not are_files or mask(text) == text:
                batch[id] = Path(self.objects.file_of(id)).read_bytes()
            if (size := size + len(text)) > BATCH_BYTES or len(batch) >= BATCH_OBJECTS:
                shared_objects.add(self._store, self._project, batch)
                batch, size = {}, 0
                yield
        shared_objects.add(self._store, self._project, batch)

    def _not_stored(self, ids: set[str]) -> set[str]:
        return ids - shared_objects.sizes(self._store, self._project, ids).keys()

    def _entries(self, trees: Iterable[str]) -> Iterator[tuple[str, str, str]]:
        for tree in trees:
            with contextlib.suppress(SnapshotMissing):
                yield from self.objects.entries(tree)


def undos_id(run: str) -> str:
    return f"undone/{run}"
