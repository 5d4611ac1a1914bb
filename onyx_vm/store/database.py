"""The tables, and what the store asks of a database. All SQL above this seam is portable.

A journal row's id is its run's number followed by its `seq`, and a state row's is its namespace's
number followed by its version. So each table is one tree, read by range, and inserting the next
version is the compare-and-swap.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager
from typing import Any

from harness.errors import HarnessError
from harness.learned.folders import Project

VERSION = 2
SPAN = 1 << 36
"""Ids for each run or namespace."""

TRIGGER_TABLES = (
    """CREATE TABLE IF NOT EXISTS triggers (
        id TEXT PRIMARY KEY, project TEXT NOT NULL, kind TEXT NOT NULL, name TEXT NOT NULL,
        due DOUBLE PRECISION NOT NULL, run TEXT NOT NULL, problem TEXT NOT NULL, definition TEXT NOT NULL,
        UNIQUE (project, kind, name))""",
    """CREATE TABLE IF NOT EXISTS firings (
        trigger_id TEXT NOT NULL, delivery TEXT NOT NULL, run TEXT NOT NULL UNIQUE,
        time DOUBLE PRECISION NOT NULL, started INTEGER NOT NULL, PRIMARY KEY (trigger_id, delivery))""",
    """CREATE TABLE IF NOT EXISTS servers (
        name TEXT PRIMARY KEY, address TEXT NOT NULL, seen DOUBLE PRECISION NOT NULL)""",
)
LEARNED_TABLE = """CREATE TABLE IF NOT EXISTS learned (
    project TEXT, path TEXT, hash TEXT NOT NULL, data BYTEA, executable BOOLEAN NOT NULL,
    PRIMARY KEY (project, path))"""
"""Only on Postgres."""
COST_TABLES = (
    "ALTER TABLE runs ADD COLUMN unconfirmed TEXT NOT NULL DEFAULT '0'",
    "ALTER TABLE runs ADD COLUMN tallied BIGINT NOT NULL DEFAULT 0",
    """CREATE TABLE costs (
        run BIGINT NOT NULL, period BIGINT NOT NULL, model TEXT NOT NULL, source TEXT NOT NULL,
        run_id TEXT NOT NULL, program TEXT NOT NULL, project TEXT NOT NULL, calls BIGINT NOT NULL,
        confirmed BIGINT NOT NULL, unconfirmed BIGINT NOT NULL, cache_saved BIGINT NOT NULL,
        batch_saved BIGINT NOT NULL, PRIMARY KEY (run, period, model, source))""",
)
TABLES = (
    "CREATE TABLE meta (version INTEGER NOT NULL)",
    """CREATE TABLE runs (
        number {serial}, id TEXT NOT NULL UNIQUE, program TEXT NOT NULL, project TEXT NOT NULL,
        status TEXT NOT NULL, created DOUBLE PRECISION NOT NULL, updated DOUBLE PRECISION NOT NULL,
        cost TEXT NOT NULL, first_seq BIGINT NOT NULL, launch {bytes} NOT NULL, outcome {bytes})""",
    """CREATE TABLE journal (
        id {key}, time DOUBLE PRECISION NOT NULL, kind TEXT NOT NULL, step TEXT NOT NULL,
        source TEXT NOT NULL, data {bytes} NOT NULL)""",
    "CREATE TABLE signals (number {serial}, run BIGINT NOT NULL, data {bytes} NOT NULL, outcome TEXT)",
    "CREATE INDEX open_signals ON signals (run) WHERE outcome IS NULL",
    """CREATE TABLE namespaces (
        number {serial}, scope TEXT NOT NULL, name TEXT NOT NULL, schema {bytes}, initial {bytes},
        UNIQUE (scope, name))""",
    """CREATE TABLE state (
        id {key}, time DOUBLE PRECISION NOT NULL, run TEXT NOT NULL, step TEXT NOT NULL,
        source TEXT NOT NULL, patch {bytes} NOT NULL, snapshot {bytes})""",
    "CREATE TABLE grants (project TEXT PRIMARY KEY, permissions {bytes} NOT NULL)",
    *TRIGGER_TABLES,
    *COST_TABLES,
    f"INSERT INTO meta VALUES ({VERSION})",
)


class StoreError(HarnessError):
    """The store cannot be opened, read or written."""


class Database(ABC):
    """One connection, used from one thread but for `sync`. Parameters are written `?`."""

    where: str
    """For messages, so it holds no password."""
    is_shared = False
    """Other machines may use it."""

    @abstractmethod
    def query(self, sql: str, *parameters: Any) -> list[Any]:
        """Run one statement, and return its rows."""

    def inserted(self, sql: str, *parameters: Any) -> bool:
        """Run an insert that may do nothing, and say whether it added its row."""
        return bool(self.query(f"{sql} RETURNING 1", *parameters))

    @abstractmethod
    def insert_many(self, sql: str, rows: Iterable[Sequence[Any]]) -> None: ...

    @abstractmethod
    def transaction(self) -> AbstractContextManager[object]:
        """A short write. It survives the death of this process, and after `sync` a power cut."""

    @abstractmethod
    def sync(self) -> None:
        """Put all that is committed on disk. Called in a thread, while other writes go on."""

    @abstractmethod
    def changed(self, run: int) -> bool:
        """Whether state, or that run's signals, may have been written since the last call for it."""

    @abstractmethod
    def claim(self, run: int) -> bool:
        """Become the run's one owner, until `release` or death."""

    @abstractmethod
    def release(self, run: int) -> None: ...

    @abstractmethod
    def is_claimed(self, run: int) -> bool: ...

    def fence(self, run: int) -> None:  # noqa: B027
        """In a transaction: raise if the run has another owner by now. Only a lease can be lost."""

    def in_queue(self, run: int) -> bool:
        """Whether workers will take the run when it has no owner."""
        return False

    def learned_sync(self) -> Callable[[Project], None] | None:
        """What shares a project's learned folder with other machines. Any thread may call that."""
        return None

    @abstractmethod
    def reclaim_space(self) -> None: ...

    @abstractmethod
    def close(self) -> None: ...
