"""Stored state: for each namespace, every write as a patch, and now and then a snapshot to start from."""

import time
from dataclasses import dataclass, field
from typing import Any

import msgspec

from onyx_vm.model import patches
from onyx_vm.model.protocol import encode
from onyx_vm.store.database import SPAN, Database, StoreError

SNAPSHOT_EVERY = 256
LARGE_PATCH = 64_000
ROW_WEIGHT = 100
"""A row costs about this much more than its patch, to store and to apply."""


def run_scope(run_id: str) -> str:
    """A project's scope is its path or begins with `project:`, so this cannot be one."""
    return f"run:{run_id}"


@dataclass(frozen=True)
class Write:
    version: int
    time: float
    run: str
    """Empty for a write from the command line."""
    step: str
    source: str
    patch: patches.Patch


@dataclass
class Namespace:
    """Version 0 is before the first write. A value of None stands for the initial one."""

    store: Database
    number: int
    name: str
    _room: int = field(default=0, compare=False)
    """The weight of patches that may be written before a snapshot can be due."""

    @classmethod
    def open(cls, store: Database, scope: str, name: str) -> "Namespace":
        if not (found := cls.find(store, scope, name)):
            store.query(
                "INSERT INTO namespaces (scope, name) VALUES (?, ?) ON CONFLICT DO NOTHING", scope, name
            )
        return found or cls.open(store, scope, name)

    @classmethod
    def find(cls, store: Database, scope: str, name: str) -> "Namespace | None":
        rows = store.query("SELECT number FROM namespaces WHERE scope = ? AND name = ?", scope, name)
        return cls(store, rows[0][0], name) if rows else None

    @classmethod
    def all(cls, store: Database, scope: str) -> list["Namespace"]:
        rows = store.query("SELECT number, name FROM namespaces WHERE scope = ? ORDER BY name", scope)
        return [cls(store, *row) for row in rows]

    def declare(self, schema: dict[str, Any], initial: Any) -> None:
        sql = "UPDATE namespaces SET schema = ?, initial = ? WHERE number = ?"
        self.store.query(sql, encode(schema), encode(initial), self.number)

    def declared(self) -> tuple[dict[str, Any], Any]:
        """The schema and the initial value of the last program that used it."""
        schema, initial = self.store.query(
            "SELECT schema, initial FROM namespaces WHERE number = ?", self.number
        )[0]
        return msgspec.json.decode(schema or b"{}"), msgspec.json.decode(initial or b"null")

    def version(self) -> int:
        rows = self._between("id", 0, SPAN - 1, "ORDER BY id DESC LIMIT 1")
        return rows[0][0] % SPAN if rows else 0

    def write(self, since: int, patch: bytes, run: str, step: str, source: str) -> bool:
        """Add the version after `since`, unless another writer has. Call it in a transaction."""
        sql = "INSERT INTO state VALUES (?, ?, ?, ?, ?, ?, NULL) ON CONFLICT DO NOTHING"
        return self.store.inserted(sql, self.row_id(since + 1), time.time(), run, step, source, patch)

    def write_many(self, run: str, writes: list[tuple[int, bytes, str, str]]) -> None:
        """Each is `since`, a patch, a step and a source. They follow a `write` of the same transaction."""
        now, first = time.time(), self.row_id(1)
        rows = [(first + since, now, run, step, source, patch) for since, patch, step, source in writes]
        self.store.insert_many("INSERT INTO state VALUES (?, ?, ?, ?, ?, ?, NULL)", rows)

    def only_appends(self, since: int, version: int) -> bool:
        """Whether all writes after `since` only added to the ends of lists."""
        return all(
            patches.only_appends(msgspec.json.decode(patch))
            for (patch,) in self._between("patch", since, version)
        )

    def replace(self, value: Any, user: str, source: str) -> int:
        """Write a whole value from outside any run. Returns the version before it."""
        written = False
        while not written:
            version = self.version()
            patch = encode(patches.diff(self.value(version), value) or patches.replacing(value))
            with self.store.transaction():
                written = self.write(version, patch, "", user, source)
        self.tidy(version + 1, patch)
        self.store.sync()
        return version

    def copy_from(self, other: "Namespace", user: str, source: str) -> bool:
        """Make its current value the first one here, unless there is one by now."""
        patch = encode(patches.replacing(other.value(other.version())))
        with self.store.transaction():
            if written := self.write(0, patch, "", user, source):
                self.declare(*other.declared())
        self.store.sync()
        return written

    def tidy(self, version: int, *written: bytes) -> None:
        """After writes: take a snapshot once the patches outweigh the last one, so disk stays linear."""
        added = sum(map(len, written))
        self._room -= added + ROW_WEIGHT * len(written)
        if self._room > 0 or (version % SNAPSHOT_EVERY >= len(written) and added < LARGE_PATCH):
            return
        base, size = self._last_snapshot("length(snapshot)", 0, version) or (0, 0)
        weight = self._between(f"sum(length(patch) + {ROW_WEIGHT})", base, version)[0][0] or 0
        self._room = size - weight
        if weight > size:
            snapshot = encode(self.value(version))
            self.store.query("UPDATE state SET snapshot = ? WHERE id = ?", snapshot, self.row_id(version))

    def changes(self, since: int, version: int, every: bool = False) -> bytes:
        """JSON pairs of a version and its patch, which lead from `since` to `version`."""
        parts = []
        if not every and version > since + 1 and (found := self._last_snapshot("snapshot", since, version)):
            since = found[0]
            parts.append(b'[%d,[{"op":"replace","path":"","value":%b}]]' % found)
        rows = self._between("id, patch", since, version, "ORDER BY id")
        if len(rows) < version - since and version <= self.version():
            raise StoreError(
                f"State {self.name!r} no longer has its version {version}, which `onyx runs prune` deleted. "
                f"`onyx state history {self.name}` lists those that it has."
            )
        return b"[%b]" % b",".join(parts + [b"[%d,%b]" % (id % SPAN, patch) for id, patch in rows])

    def value(self, version: int) -> Any:
        value = None
        for _, patch in msgspec.json.decode(self.changes(0, version)):
            value = patches.apply(value, patch)
        return value

    def shown(self, version: int) -> Any:
        """The value as a program would see it."""
        value = self.value(version)
        return self.declared()[1] if value is None else value

    def history(self, limit: int = SPAN) -> list[Write]:
        """The last `limit` writes, oldest first."""
        version = self.version()
        rows = self._between(
            "id, time, run, step, source, patch", max(0, version - limit), version, "ORDER BY id"
        )
        return [
            Write(row[0] % SPAN, row[1], row[2], row[3], row[4], msgspec.json.decode(row[5])) for row in rows
        ]

    def version_at(self, when: float) -> int:
        """The last one written before then."""
        sql = "SELECT max(id) FROM state WHERE id > ? AND id < ? AND time < ?"
        return int(self.store.query(sql, self.row_id(0), self.row_id(SPAN), when)[0][0] or 0) % SPAN

    def drop_before(self, version: int) -> None:
        """Delete the history that led to it."""
        if self._between("id", 0, version - 1, "LIMIT 1"):
            snapshot = encode(self.value(version))
            with self.store.transaction():
                self.store.query("UPDATE state SET snapshot = ? WHERE id = ?", snapshot, self.row_id(version))
                self.store.query(
                    "DELETE FROM state WHERE id > ? AND id < ?", self.row_id(0), self.row_id(version)
                )

    def _last_snapshot(self, column: str, since: int, version: int) -> tuple[int, Any] | None:
        rows = self._between(
            f"id, {column}", since, version, "AND snapshot IS NOT NULL ORDER BY id DESC LIMIT 1"
        )
        return (rows[0][0] % SPAN, rows[0][1]) if rows else None

    def _between(self, columns: str, since: int, version: int, rest: str = "") -> list[Any]:
        sql = f"SELECT {columns} FROM state WHERE id > ? AND id <= ? {rest}"
        return self.store.query(sql, self.row_id(since), self.row_id(version))

    def row_id(self, version: int) -> int:
        return self.number * SPAN + version


def drop_scope(store: Database, scope: str) -> None:
    for namespace in Namespace.all(store, scope):
        start = namespace.number * SPAN
        store.query("DELETE FROM state WHERE id BETWEEN ? AND ?", start, start + SPAN - 1)
    store.query("DELETE FROM namespaces WHERE scope = ?", scope)
