"""The files by which a retry is planned, where the run's own are not on this machine."""

import contextlib
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path

from onyx_vm.host.tracking.sharing import SharedSnapshots
from onyx_vm.model.records import Changed, FileChange, Snapshot
from onyx_vm.model.runs import RunRecord
from onyx_vm.model.versions import is_noted, object_id
from onyx_vm.snapshots.changes import CHANGE_KINDS
from onyx_vm.snapshots.merging import put_file
from onyx_vm.snapshots.objects import Files, SnapshotMissing
from onyx_vm.store import Database
from onyx_vm.store.journal import iter_rows


@contextlib.contextmanager
def files_as_left(store: Database, record: RunRecord | None) -> Iterator[Path | None]:
    """For a run in a worker's checkout, a copy of what the next worker will restore. Otherwise None."""
    if not (record and (place := record.launch.place) and place.remote):
        yield None
        return
    shared = SharedSnapshots(store, record.project)
    with tempfile.TemporaryDirectory(prefix="onyx-") as temporary, shared.objects.in_use():
        root, files = os.path.realpath(temporary), _last_files(store, record, shared)
        shared.pull(FileChange(path, "", version) for path, version in files.items())
        os.mkdir(f"{root}/.git")
        Path(root, ".git/HEAD").write_text(place.head)
        for path, version in files.items():
            # One that is left out counts as changed, so the retry asks about the steps that may have seen it.
            if version and not is_noted(version) and shared.objects.has(object_id(version)):
                put_file(shared.objects, root, path, version)
        yield Path(root)


def _last_files(store: Database, record: RunRecord, shared: SharedSnapshots) -> Files:
    tree, later = "", list[FileChange]()
    for row in iter_rows(store, record.number, record.first_seq, kinds=CHANGE_KINDS):
        if row.kind == Snapshot.kind and not (snapshot := row.read(Snapshot)).root:
            tree, later = snapshot.tree, []
        elif row.kind == Changed.kind and not (changed := row.read(Changed)).root:
            later += changed.files
    with contextlib.suppress(SnapshotMissing):
        if tree:
            shared.pull(trees=[tree])
            return shared.objects.read_tree(tree) | {each.path: each.after for each in later}
    return {}
