"""The store in PostgreSQL, shared by many machines.

Callers never see a lost connection. A transaction's statements are kept until it commits; on a new
connection the session's count of commits tells whether it landed, and if not they are sent again.
"""

import contextlib
import functools
import itertools
import re
import secrets
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeVar

import psycopg

from harness.learned.folders import Project
from onyx_vm.store.database import Database, StoreError
from onyx_vm.store.migrations import bring_up_to_date
from onyx_vm.store.postgres import learned, schema
from onyx_vm.store.postgres.connection import Connection, Heartbeat, Server

T = TypeVar("T")
Statement = Callable[[Connection], T]

_CREATING = 0x6F6E7978


class Overtaken(StoreError):
    """The connection was lost in a transaction, and what that had read has changed since."""


@functools.lru_cache(maxsize=512)
def _numbered(sql: str) -> bytes:
    count = itertools.count(1)
    return re.sub(r"\?", lambda _: f"${next(count)}", sql).encode()


class Postgres(Database):
    is_shared = True

    def __init__(self, address: str) -> None:
        self.server = Server(address)
        self.where = self.server.where
        self.session = secrets.randbits(62)
        self.epochs: dict[int, int] = {}
        """Of the leases that this session took."""
        self._heartbeat: Heartbeat | None = None
        self._commits = 0
        self._sent: list[tuple[Statement[Any], Any]] | None = None
        """The statements of the open transaction, with their results."""
        self._repeatable = True
        self._state_writes = 0
        self._seen: dict[int, int] = {}
        try:
            self._adopt(self.server.connect())
            if not self._has_tables():
                self._create()
        except psycopg.Error as error:
            raise self.server.failed(error) from None
        bring_up_to_date(self)

    def _adopt(self, connection: Connection) -> None:
        self._connection, self._listening = connection, False
        connection.add_notify_handler(lambda notice: self._on_announcement(notice.payload))

    def _has_tables(self) -> bool:
        sql = "SELECT FROM pg_tables WHERE schemaname = 'onyx' AND tablename = 'meta'"
        return bool(self._connection.execute(sql).rowcount)

    def _create(self) -> None:
        statements, connection = schema.statements(), self._connection
        with connection.transaction():
            connection.execute("SELECT pg_advisory_xact_lock($1)", [_CREATING])
            if not connection.execute("SELECT FROM pg_namespace WHERE nspname = 'onyx'").rowcount:
                connection.execute("CREATE SCHEMA onyx")
            for statement in () if self._has_tables() else statements:
                connection.execute(statement.encode())

    def query(self, sql: str, *parameters: Any) -> list[Any]:
        def statement(connection: Connection) -> list[Any]:
            cursor = connection.execute(_numbered(sql), parameters, binary=True)
            return [] if cursor.rownumber is None else cursor.fetchall()

        if self._sent is not None or sql.startswith("SELECT"):
            return self._send(statement)
        while True:
            # Nobody has seen the result of a lone statement yet, so it may come out differently.
            with contextlib.suppress(Overtaken), self.transaction():
                return self._send(statement)

    def insert_many(self, sql: str, rows: Iterable[Sequence[Any]]) -> None:
        listed = list(rows)
        if len(listed) == 1:
            self.query(sql, *listed[0])
        elif listed:
            self._send(lambda connection: connection.cursor().executemany(_numbered(sql), listed))

    def with_connection(self, action: Statement[None]) -> None:
        """For a library that writes in our transaction. After a lost connection, it is called again."""

        def statement(connection: Connection) -> None:
            connection.cursor_factory = psycopg.Cursor  # Libraries expect %s placeholders, and we use $1.
            try:
                action(connection)
            finally:
                connection.cursor_factory = psycopg.RawCursor

        self._send(statement)

    @contextlib.contextmanager
    def transaction(self, *, repeatable: bool = True) -> Iterator[None]:
        """One too large to keep in memory is not `repeatable`, and fails if the connection is lost."""
        assert self._sent is None, "transactions do not nest"
        self._commits += 1
        self._send(self._begin)
        self._sent, self._repeatable = [], repeatable
        try:
            yield
            self._send(lambda connection: connection.commit())
        except BaseException:
            with contextlib.suppress(psycopg.Error):
                self._connection.rollback()
            raise
        finally:
            self._sent = None

    def _begin(self, connection: Connection) -> bool:
        """False if this transaction has committed already. It waits for an attempt that is still open."""
        cursor = connection.execute(
            f"BEGIN; INSERT INTO commits VALUES ({self.session}, {self._commits}, now()) "
            "ON CONFLICT (session) DO UPDATE SET count = excluded.count, time = excluded.time "
            "WHERE commits.count < excluded.count".encode(),
            prepare=False,
        )
        cursor.nextset()
        return bool(cursor.rowcount)

    def _send(self, statement: Statement[T]) -> T:
        while True:
            try:
                if self._connection.closed:
                    self._adopt(self.server.reconnect())
                    if self._sent is not None:
                        self._repeat(self._sent)
                result = statement(self._connection)
            except psycopg.Error as error:
                if not self._connection.closed:
                    raise self.server.failed(error) from None
            else:
                if self._sent is not None and self._repeatable:
                    self._sent.append((statement, result))
                return result

    def _repeat(self, sent: list[tuple[Statement[Any], Any]]) -> None:
        """Bring a new connection to where the lost one was."""
        if not self._begin(self._connection):
            return  # Only the commit's acknowledgement was lost, and what commits now is empty.
        if not self._repeatable or any(statement(self._connection) != result for statement, result in sent):
            raise Overtaken(
                f"The connection to {self.where} was lost during a write, which was not made. Try again."
            )

    def sync(self) -> None:
        """A commit is on the server's disk when it returns."""

    def changed(self, run: int) -> bool:
        self._send(self._take_announcements)
        before = self._seen.get(run)
        if before is None:
            # New here, or it has had a signal or a new owner, or announcements may have been missed.
            self.fence(run)
        self._seen[run] = self._state_writes
        return before != self._state_writes

    def _take_announcements(self, connection: Connection) -> None:
        if not self._listening:
            connection.execute(f"LISTEN {schema.CHANNEL}")
            self._listening = True
            self._seen.clear()
        connection.pgconn.consume_input()
        while notice := connection.pgconn.notifies():
            self._on_announcement(notice.extra.decode())

    def _on_announcement(self, run: str) -> None:
        if run:
            self._seen.pop(int(run), None)
        else:
            self._state_writes += 1

    def show_life(self) -> None:
        """From now on others can tell whether this session is alive."""
        while self._heartbeat is None:
            try:
                self._heartbeat = Heartbeat(self.server, self.session)
            except psycopg.Error:
                self.server.reconnect().close()

    def claim(self, run: int) -> bool:
        if run in self.epochs:
            return False
        self.show_life()
        taken = self.query(
            "INSERT INTO leases VALUES (?, ?, 1) ON CONFLICT (run) DO UPDATE "
            "SET session = excluded.session, epoch = leases.epoch + 1 "
            "WHERE leases.session = excluded.session OR NOT alive(leases.session) RETURNING epoch",
            run,
            self.session,
        )
        if taken:
            self.epochs[run] = taken[0][0]
        return bool(taken)

    def fence(self, run: int) -> None:
        # The lock makes a takeover wait for this transaction, so the successor reads all that it wrote.
        sql = "SELECT 1 FROM leases WHERE run = ? AND epoch = ? FOR SHARE"
        if not self.query(sql, run, self.epochs.get(run, 0)):
            raise StoreError("Another process has taken this run over, so this one records nothing more.")

    def release(self, run: int) -> None:
        self._seen.pop(run, None)
        if epoch := self.epochs.pop(run, None):
            # Left in place, it lapses with this session.
            with contextlib.suppress(StoreError) if self._sent is None else contextlib.nullcontext():
                self.query("UPDATE leases SET session = NULL WHERE run = ? AND epoch = ?", run, epoch)
        if self._listening and not self.epochs and self._sent is None:
            # The server keeps each announcement until all who listen have read it.
            self._listening = False
            with contextlib.suppress(psycopg.Error):
                self._connection.execute("UNLISTEN *")

    def is_claimed(self, run: int) -> bool:
        sql = "SELECT 1 FROM leases WHERE run = ? AND (session = ? OR alive(session))"
        return bool(self.query(sql, run, self.session))

    def in_queue(self, run: int) -> bool:
        return bool(self.query("SELECT 1 FROM queue WHERE run = ?", run))

    def learned_sync(self) -> Callable[[Project], None]:
        return functools.partial(learned.sync, self.server)

    def reclaim_space(self) -> None:
        """Autovacuum does the rest."""
        self.query("DELETE FROM sessions WHERE seen < now() - interval '30 days'")
        self.query("DELETE FROM commits WHERE time < now() - interval '30 days'")

    def close(self) -> None:
        if self._heartbeat:
            self._heartbeat.stop()
        if self._commits:
            with contextlib.suppress(psycopg.Error):
                self._connection.execute(
                    f"DELETE FROM sessions WHERE id = {self.session}; "
                    f"DELETE FROM commits WHERE session = {self.session}".encode()
                )
        self._connection.close()
