"""The store as one SQLite file, shared by every run on the machine."""

import contextlib
import fcntl
import os
import sqlite3
import time
from collections.abc import Iterable, Sequence
from pathlib import Path
from types import TracebackType
from typing import Any

from onyx_vm.store.database import TABLES, Database, StoreError
from onyx_vm.store.migrations import bring_up_to_date

_TYPES = {"serial": "INTEGER PRIMARY KEY AUTOINCREMENT", "key": "INTEGER PRIMARY KEY", "bytes": "BLOB"}
BUSY_SECONDS = 120
CLAIM_TRIES = 20


class Sqlite(Database):
    def __init__(self, path: Path | None) -> None:
        """With no path it lives in memory, and has no other users."""
        self.where = str(path or ":memory:")
        self._path = path
        self._claims: dict[int, int] = {}
        self._seen: dict[int, tuple[int, int]] = {}
        self._log: int | None = None
        try:
            if path:
                path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
                with contextlib.suppress(FileExistsError):
                    os.close(os.open(path, os.O_CREAT | os.O_EXCL, 0o600))
            self._connection = sqlite3.connect(self.where, timeout=BUSY_SECONDS, isolation_level=None)
        except (OSError, sqlite3.Error) as error:
            raise self._failed(error) from None
        if not self._has_tables():
            self._create()
        bring_up_to_date(self)
        self.query("PRAGMA synchronous = NORMAL")

    def _has_tables(self) -> bool:
        return bool(self.query("SELECT 1 FROM sqlite_master WHERE name = 'meta'"))

    def _create(self) -> None:
        # Switching to WAL does not wait for other connections as other statements do.
        lock = self._lock("create", fcntl.LOCK_EX) if self._path else None
        try:
            # Each commit gives back the pages that it frees, such as those of rows that it packs.
            self.query("PRAGMA auto_vacuum = FULL")
            self.query("PRAGMA journal_mode = WAL")
            with self.transaction():
                for statement in () if self._has_tables() else TABLES:
                    self.query(statement.format(**_TYPES))
        finally:
            if lock is not None:
                os.close(lock)

    def query(self, sql: str, *parameters: Any) -> list[Any]:
        try:
            return self._connection.execute(sql, parameters).fetchall()
        except sqlite3.Error as error:
            raise self._failed(error) from None

    def inserted(self, sql: str, *parameters: Any) -> bool:
        # RETURNING builds a temporary table, which takes longer than the insert.
        before = self._connection.total_changes
        self.query(sql, *parameters)
        return self._connection.total_changes > before

    def insert_many(self, sql: str, rows: Iterable[Sequence[Any]]) -> None:
        try:
            self._connection.executemany(sql, rows)
        except sqlite3.Error as error:
            raise self._failed(error) from None

    def transaction(self) -> "Sqlite":
        return self

    def __enter__(self) -> None:
        self.query("BEGIN IMMEDIATE")

    def __exit__(self, kind: type[BaseException] | None, _: object, __: TracebackType | None) -> None:
        try:
            if kind is None:
                self.query("COMMIT")
        finally:
            if self._connection.in_transaction:
                self._connection.rollback()

    def sync(self) -> None:
        # What a commit under synchronous=FULL adds is this sync of the log. Done here, it holds no lock.
        if self._path is None:
            return
        try:
            if self._log is None:
                self._log = os.open(f"{self._path.resolve()}-wal", os.O_RDONLY)
                folder = os.open(self._path.parent, os.O_RDONLY)
                os.fsync(folder)
                os.close(folder)
            getattr(os, "fdatasync", os.fsync)(self._log)
        except OSError as error:
            raise self._failed(error) from None

    def changed(self, run: int) -> bool:
        # Several runs may share this connection, and `data_version` counts only the writes of others.
        now = (self.query("PRAGMA data_version")[0][0], self._connection.total_changes)
        before, self._seen[run] = self._seen.get(run), now
        return before != now

    def claim(self, run: int) -> bool:
        if self._path is None:
            return True
        # `is_claimed` holds the lock for an instant, which must not look like an owner.
        for _ in range(CLAIM_TRIES):
            if (lock := self._lock(str(run), fcntl.LOCK_EX | fcntl.LOCK_NB)) is not None:
                self._claims[run] = lock
                return True
            time.sleep(0.01)
        return False

    def release(self, run: int) -> None:
        self._seen.pop(run, None)
        if run in self._claims:
            os.close(self._claims.pop(run))

    def is_claimed(self, run: int) -> bool:
        if self._path is None or (lock := self._lock(str(run), fcntl.LOCK_SH | fcntl.LOCK_NB)) is None:
            return True
        os.close(lock)
        return False

    def _lock(self, name: str, how: int) -> int | None:
        assert self._path
        folder = self._path.parent / "locks"
        try:
            folder.mkdir(exist_ok=True)
            lock = os.open(folder / name, os.O_CREAT | os.O_RDONLY, 0o600)
        except OSError as error:
            raise self._failed(error) from None
        try:
            fcntl.flock(lock, how)
        except BlockingIOError:
            os.close(lock)
            return None
        return lock

    def reclaim_space(self) -> None:
        self.query("PRAGMA wal_checkpoint(TRUNCATE)")
        kept = {str(number) for (number,) in self.query("SELECT number FROM runs")}
        newest = max(map(int, kept), default=0)
        for lock in self._path.parent.glob("locks/[0-9]*") if self._path else ():
            if lock.name not in kept and int(lock.name) < newest:
                lock.unlink(missing_ok=True)

    def close(self) -> None:
        for run in list(self._claims):
            self.release(run)
        if self._log is not None:
            os.close(self._log)
            self._log = None
        self._connection.close()

    def _failed(self, error: Exception) -> StoreError:
        return StoreError(
            f"Cannot use the store {self.where}: {error}. "
            "Check that it is an Onyx store, that you can write to it and to the -wal and -shm files beside "
            "it, and that its disk has room."
        )
