"""A run's append-only record. Resume, retry, traces and learning all read this, and nothing else."""

import asyncio
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from itertools import chain, islice, starmap

from msgspec.structs import astuple, replace

from onyx_vm.model.protocol import Body, Load, encode
from onyx_vm.model.records import Row
from onyx_vm.store import blocks
from onyx_vm.store.blocks import BLOCK, BLOCK_BYTES, BLOCK_ROWS, Stored
from onyx_vm.store.database import SPAN, Database, StoreError

PAGE = 2000
_HUGE = 100_000
"""A row of more bytes is fetched by itself, as a block is, so that a page of them never is in memory."""
_ROW_BYTES = 50
"""About what a plain row takes besides its data."""
_WORTH_PACKING = 4000
"""Bytes. Less than a page of the database stays plain."""


class DamagedJournal(StoreError):
    """A block does not hold what was written to it."""


def read_rows(
    store: Database,
    run: int,
    first_seq: int = 1,
    *,
    kinds: Sequence[str] = (),
    steps: Sequence[str] = (),
    limit: int = SPAN,
) -> list[Row]:
    """In order, from `first_seq` on. `kinds` and `steps` keep only those, if given."""
    return list(iter_rows(store, run, first_seq, kinds=kinds, steps=steps, limit=limit))


def iter_rows(
    store: Database,
    run: int,
    first_seq: int = 1,
    *,
    kinds: Sequence[str] = (),
    steps: Sequence[str] = (),
    limit: int = SPAN,
    last_seq: int = SPAN - 1,
) -> Iterator[Row]:
    """As `read_rows`, with one page or block in memory at a time."""
    pieces = _read_pieces(store, run * SPAN, first_seq, last_seq, set(kinds), set(steps), min(limit, PAGE))
    return islice(chain.from_iterable(pieces), max(limit, 0))


def _read_pieces(
    store: Database,
    start: int,
    first_seq: int,
    last_seq: int,
    kinds: set[str],
    steps: set[str],
    page_size: int,
) -> Iterator[Sequence[Row]]:
    sql = (
        "SELECT id - ?, time, kind, step, source, "
        f"CASE WHEN kind <> '{BLOCK}' AND length(data) < {_HUGE} THEN data END "
        "FROM journal WHERE id BETWEEN ? AND ?"
    )
    for column, values in (("kind", kinds), ("step", steps)):
        if values:
            sql += f" AND ({column} IN ({', '.join('?' * len(values))}) OR kind = '{BLOCK}')"
    sql += f" ORDER BY id LIMIT {page_size}"
    # The block that holds `last_seq` may end after it.
    end = start + min(last_seq + BLOCK_ROWS, SPAN - 1)
    has_more = True
    while has_more:
        page = store.query(sql, start, start + first_seq, end, *kinds, *steps)
        has_more, plain = len(page) == page_size, []
        for row in starmap(Row, page):
            if row.data is None:
                yield plain
                plain = []
                if (rows := _fetch(store, start, row, kinds, steps)) is None:
                    has_more = True
                    break
                is_whole = rows and first_seq <= rows[0].seq and row.seq <= last_seq
                yield rows if is_whole else [each for each in rows if first_seq <= each.seq <= last_seq]
                del rows  # Before the next are unpacked, since they may be large.
            elif row.seq <= last_seq:
                plain.append(row)
            first_seq = row.seq + 1
            if first_seq > last_seq:
                has_more = False
                break
        yield plain


def _fetch(store: Database, start: int, row: Row, kinds: set[str], steps: set[str]) -> list[Row] | None:
    """What a block or a huge row holds. None if it was packed or pruned since it was listed."""
    if row.kind == BLOCK and kinds and kinds.isdisjoint(row.source.split()):
        return []
    if not (
        found := store.query("SELECT data FROM journal WHERE id = ? AND kind = ?", start + row.seq, row.kind)
    ):
        return None
    if row.kind != BLOCK:
        return [replace(row, data=found[0][0])]
    try:
        return blocks.unpack(row.seq, found[0][0], kinds, steps)
    except ValueError as error:
        found = store.query("SELECT id FROM runs WHERE number = ?", start // SPAN)
        run = found[0][0] if found else start // SPAN
        raise DamagedJournal(
            f"The journal of run {run} in {store.where} is damaged, in a block that ends at row {row.seq}: "
            f"{error}. Restore the store from a backup. Or, if the run has not ended, give it up with "
            f"`onyx cancel {run}`."
        ) from None


def last_row(store: Database, run: int) -> Row:
    [(id,)] = store.query("SELECT max(id) FROM journal WHERE id > ? AND id < ?", run * SPAN, (run + 1) * SPAN)
    return read_rows(store, run, id % SPAN, limit=1)[0]


class StoredRows:
    """A journal from `first_seq` to where it ends now. Each pass over it reads the store anew."""

    def __init__(self, store: Database, run: int, first_seq: int) -> None:
        self.first, self.last = read_rows(store, run, first_seq, limit=1)[0], last_row(store, run)
        self._read = partial(iter_rows, store, run, first_seq, last_seq=self.last.seq)

    def __iter__(self) -> Iterator[Row]:
        return self._read()

    def of_kinds(self, *kinds: str) -> list[Row]:
        return list(self._read(kinds=kinds))


def update_time(store: Database, run: int, row: Row) -> None:
    """Only for a last row from which nothing has followed."""
    start = run * SPAN
    sql = "SELECT id, kind, data FROM journal WHERE id >= ? ORDER BY id LIMIT 1"
    [(id, kind, data)] = store.query(sql, start + row.seq)
    time = row.time
    if kind == BLOCK:
        rows = (row if each.seq == row.seq else each for each in blocks.unpack(id - start, data))
        _, time, *_, data = blocks.pack([astuple(each) for each in rows])
    store.query("UPDATE journal SET time = ?, data = ? WHERE id = ?", time, data, id)


class Journal:
    """The owner's end. Rows appended in one turn of the event loop share one transaction.

    Rows are stored plain at first. The transaction that stores a block of them deletes them.
    """

    def __init__(
        self,
        store: Database,
        run: int,
        seq: int,
        now: Callable[[], float],
        on_failure: Callable[[StoreError], None],
    ) -> None:
        self.store, self.run = store, run
        self.seq = seq
        """Of the last row that was added."""
        self.observers: list[Callable[[Row], None]] = []
        self.failure: StoreError | None = None
        self._now = now
        self._on_failure = on_failure
        self._rows: list[Stored] = []
        """Rows and blocks for the next transaction."""
        self._blocks: list[list[Stored]] = []
        """More blocks for it, which are not compressed yet."""
        self._unpacked: list[Stored] = []
        self._unpacked_bytes = 0
        self._replaced: tuple[int, int] | None = None
        """The first and last id of the stored rows that the next transaction has in a block."""
        self._with_rows: dict[str, Callable[[], None]] = {}
        self._synced = 0
        self._waiters: list[asyncio.Future[None]] = []
        """Not empty while a sync is under way."""
        self._loop = asyncio.get_running_loop()
        # A thread of its own, so that slow tools in the shared pool cannot hold up every effect.
        self._thread = ThreadPoolExecutor(1, "journal")

    def add(self, kind: str, step: str, source: str, data: bytes) -> Row:
        if not self._rows:
            # A timer runs last in the next turn, so rows from the tasks that this one wakes share the commit.
            self._loop.call_later(0, self.flush)
        self.seq += 1
        row = Row(self.seq, self._now(), kind, step, source, data)
        # What came before a restart() may be pruned, and a huge row must not slow the reading of others.
        if len(data) > BLOCK_BYTES or (kind == Load.kind and not step):
            self.pack()
        stored = (self.run * SPAN + self.seq, row.time, kind, step, source, data)
        self._rows.append(stored)
        self._unpacked.append(stored)
        self._unpacked_bytes += len(data)
        if len(self._unpacked) >= BLOCK_ROWS or self._unpacked_bytes > BLOCK_BYTES:
            self.pack()
        for observer in self.observers:
            observer(row)
        return row

    def append(self, step: str, source: str, body: Body) -> Row:
        return self.add(body.kind, step, source, encode(body))

    def pack(self) -> None:
        """Make one block of the rows since the last. Call it just after adding a row."""
        rows, size = self._unpacked, self._unpacked_bytes
        self._unpacked, self._unpacked_bytes = [], 0
        if size + _ROW_BYTES * len(rows) < _WORTH_PACKING:
            return
        if len(self._rows) < len(rows):  # Some are stored already.
            self._replaced = rows[0][0], rows[-1][0]
        del self._rows[-len(rows) :]
        self._blocks.append(rows)

    def _compress(self) -> None:
        """It is left until a write, so that a guest which has been sent its results works meanwhile."""
        if self._blocks:
            self._rows = sorted([*self._rows, *map(blocks.pack, self._blocks)])
            self._blocks = []

    def also(self, name: str, write: Callable[[], None]) -> None:
        """Make another write in the transaction of the rows just added. The last of one name counts."""
        self._with_rows[name] = write

    def flush(self) -> None:
        self._compress()  # Before the transaction, which other writers wait for.
        if self._rows and not self.failure:
            try:
                with self.store.transaction():
                    self.write()
            except StoreError as error:
                self.fail(error)

    @contextmanager
    def transaction(self) -> Iterator[None]:
        """The block's writes and all rows added by its end commit together, or not at all."""
        if self.failure:
            raise self.failure
        self._compress()
        try:
            with self.store.transaction():
                yield
                self.write()
        except StoreError as error:
            self.fail(error)
            raise

    def write(self) -> None:
        """Store the rows added so far, in the transaction that is open."""
        self.store.fence(self.run)
        self._compress()
        if self._replaced:
            self.store.query("DELETE FROM journal WHERE id BETWEEN ? AND ?", *self._replaced)
            self._replaced = None
        self.store.insert_many("INSERT INTO journal VALUES (?, ?, ?, ?, ?, ?)", self._rows)
        self._rows = []
        while self._with_rows:
            self._with_rows.popitem()[1]()

    def fail(self, error: StoreError) -> None:
        # Nothing more is written: a later row must never stand without an earlier one.
        self.failure = error
        self._on_failure(error)

    async def sync(self) -> None:
        """Return once every row so far is on disk. All who wait at one time share one sync."""
        wanted = self.seq
        while self._synced < wanted and not self.failure:
            if not self._waiters:
                self._loop.call_soon(self._begin_sync)
            self._waiters.append(waiter := self._loop.create_future())
            await waiter
        if self.failure:
            raise self.failure

    def _begin_sync(self) -> None:
        self.flush()
        self._thread.submit(self._sync_in_thread, self.seq)

    def _sync_in_thread(self, seq: int) -> None:
        error = None
        try:
            self.store.sync()
        except StoreError as failure:
            error = failure
        self._loop.call_soon_threadsafe(self._end_sync, seq, error)

    def _end_sync(self, seq: int, error: StoreError | None) -> None:
        self._synced, waiters, self._waiters = seq, self._waiters, []
        for waiter in waiters:
            if not waiter.cancelled():
                waiter.set_result(None)
        if error:
            self.fail(error)

    def close(self) -> None:
        self._thread.shutdown()
