"""Recording what steps had written when their host was killed. Whoever needs it first does this."""

import asyncio
import contextlib
import os
from collections.abc import Iterator

from harness.errors import HarnessError
from onyx_vm.host.tracking.own_output import output_files
from onyx_vm.host.tracking.sharing import SharedSnapshots
from onyx_vm.model.protocol import encode
from onyx_vm.model.records import Changed, Row
from onyx_vm.model.runs import LIVE, RunRecord
from onyx_vm.service.hiding import learn_secrets
from onyx_vm.snapshots import interruptions
from onyx_vm.snapshots.interruptions import Interruption
from onyx_vm.store import Database
from onyx_vm.store.database import SPAN
from onyx_vm.store.journal import iter_rows, last_row

Found = list[tuple[Row, Changed]]


def record_for_a_reader(store: Database, record: RunRecord) -> list[str]:
    """Returns the steps whose changes cannot be found from this machine."""
    if record.status in LIVE or not (killed := _Killed(store, record)).roots:
        return []
    if not is_workspace_here(store, record):
        return [step for each in killed.roots for step in each.writers]
    with killed.prepared():
        found = killed.compare()
        # Only now, so that a resume is not refused while the files are scanned.
        if store.claim(record.number):
            try:
                killed.save(found)
            finally:
                store.release(record.number)
    return []


async def record_as_its_owner(store: Database, record: RunRecord) -> None:
    if (killed := _Killed(store, record)).roots and is_workspace_here(store, record):
        # A run goes on without snapshots, rather than stop for them.
        with contextlib.suppress(OSError), killed.prepared():
            killed.save(await asyncio.to_thread(killed.compare))


def is_workspace_here(store: Database, record: RunRecord) -> bool:
    if store.is_shared:
        from onyx_vm.cluster import workspace_id

        try:
            workspace_id.check(record.id, record.launch)
        except HarnessError:
            return False
    return os.path.isdir(record.launch.workspace)


class _Killed:
    def __init__(self, store: Database, record: RunRecord) -> None:
        self._store, self._record, self._shared = store, record, SharedSnapshots(store, record.project)
        self.roots: list[Interruption] = []
        # In a worker's checkout, what a command had written was lost with that worker.
        is_remote = record.launch.place and record.launch.place.remote
        stops = self._rows(record.first_seq, *interruptions.STOP_KINDS)
        if not is_remote and (since := interruptions.unclosed_since(stops)):
            self._last = last_row(store, record.number)
            found = interruptions.interruptions_in(self._rows(since, *interruptions.CALL_KINDS))
            self.roots = [
                each for each in found if not each.snapshot.root or os.path.isdir(each.snapshot.root)
            ]

    def _rows(self, first_seq: int, *kinds: str) -> Iterator[Row]:
        return iter_rows(self._store, self._record.number, first_seq, kinds=kinds)

    @contextlib.contextmanager
    def prepared(self) -> Iterator[None]:
        with self._shared.objects.in_use():
            self._shared.pull(trees=[each.snapshot.tree for each in self.roots])
            yield

    def compare(self) -> Found:
        """It does not use the store, so it can run in a thread."""
        objects, workspace = self._shared.objects, self._record.launch.workspace
        found = (
            each.compare(objects, each.snapshot.root or workspace, output_files()) for each in self.roots
        )
        return [pair for pairs in found for pair in pairs]

    def save(self, found: Found) -> None:
        store, number, last = self._store, self._record.number, self._last
        if store.is_shared:
            learn_secrets(self._record)
            self._shared.push(change for _, changed in found for change in changed.files)
        # At the time of the last row, since a resume takes that for when the run stopped.
        rows = [
            (number * SPAN + seq, last.time, changed.kind, look.step, look.source, encode(changed))
            for seq, (look, changed) in enumerate(found, last.seq + 1)
        ]
        with store.transaction():
            store.fence(number)
            if last_row(store, number).seq == last.seq:
                store.insert_many("INSERT INTO journal VALUES (?, ?, ?, ?, ?, ?)", rows)
