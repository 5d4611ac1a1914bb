"""Keeping each machine's copy of a project's learned folder the same, through a row for each file.

A machine remembers the hash that each file had at its last exchange, which tells it who has changed the
file since. A deleted file keeps its row, with no data. This runs in threads, so it has its own connection.
"""

import contextlib
import logging
import os
import re
import time
from pathlib import Path, PurePath
from typing import Literal

import psycopg
from msgspec import Struct

from harness.learned.changes import store_file
from harness.learned.files import IGNORED, MAX_TREE_BYTES, File, digest, encode, read_file, read_stored
from harness.learned.folders import LOCAL, NOTES, SWITCH, Project, learned_root
from harness.learned.three_way import merge_files
from onyx_vm.store.database import StoreError
from onyx_vm.store.postgres.connection import Connection, Server

MAX_FILE_BYTES = 10 * MAX_TREE_BYTES
"""A change in the history can hold several copies of a skill's folder."""

_NOT_SHARED = re.compile(rf"\.[^/]*|history/.*{re.escape(LOCAL)}|.*/\.[0-9a-f]{{16}}\.tmp")
"""A machine's own lock and record, its changes to files outside the folder, and what a killed write left."""
_FOLDER = b"\0folder\0"
"""Stands for the learned folder's path, which a fork names, and which differs between machines."""


class _Known(Struct):
    hashes: dict[str, str] = {}
    notes: dict[str, File | None] = {}
    """Lists of notes are kept whole, so that two machines' changes to one can be merged."""
    version: Literal[1] = 1


def sync(server: Server, project: Project) -> None:
    """The caller holds this machine's lock on what was learned."""
    record = project.folder / f".synced-{digest({server.where: 1})[:8]}.json"
    while True:
        known = read_stored(record, _Known) or _Known()
        connection, before = server.reconnect(), encode(known)
        try:
            with connection.transaction():
                arrived = _exchange(connection, project.folder, known)
            break
        except psycopg.Error as error:
            if not connection.closed:
                raise server.failed(error) from None
        finally:
            connection.close()
    for path, file in sorted(arrived.items(), key=lambda item: item[1] is not None):
        store_file(path, file)
    if encode(known) != before:
        store_file(record, encode(known))
        os.utime(learned_root())  # Agents look at this to see that there may be new skills.


def switches(address: str) -> dict[str, bytes]:
    """The switch of every project that has one, by the name of its folder."""
    server = Server(address)
    try:
        with server.connect() as connection:
            sql = "SELECT project, data FROM learned WHERE path = $1 AND data IS NOT NULL"
            return dict(connection.execute(sql, [SWITCH]).fetchall())
    except psycopg.Error as error:
        raise server.failed(error) from None


def _exchange(connection: Connection, folder: Path, known: _Known) -> dict[Path, File | None]:
    """Send this machine's changes, and return the others'."""
    connection.execute("SET LOCAL idle_in_transaction_session_timeout = '30s'")
    connection.execute("SELECT pg_advisory_xact_lock(hashtext($1))", [folder.name])
    stored = dict(
        connection.execute("SELECT path, hash FROM learned WHERE project = $1", [folder.name]).fetchall()
    )
    here, own, arrived = _names(folder), os.fsencode(folder), {}
    for name in {*here, *stored}:
        if (
            name in here
            and name in stored
            and name.startswith("history/")
            and known.hashes.get(name) == stored[name]
        ):
            continue  # These are most of the files, and none is ever edited.
        if PurePath(name).is_absolute() or ".." in PurePath(name).parts:
            raise StoreError(
                f"The table `learned` has the path {name!r}, which leaves its folder. Delete it."
            )
        ours = file = _replaced(read_file(folder / name, MAX_FILE_BYTES), own, _FOLDER)
        if name in stored and stored[name] not in (_hash(ours), known.hashes.get(name)):
            sql = "SELECT data, executable FROM learned WHERE project = $1 AND path = $2"
            [(data, executable)] = connection.execute(sql, [folder.name, name])
            file = None if data is None else File(data, executable)
            if _hash(ours) != known.hashes.get(name, ""):
                file = _merged(folder / name, known.notes.get(name), ours, file)
            arrived[folder / name] = _replaced(file, _FOLDER, own)
        if _hash(file) != stored.get(name, ""):
            connection.execute(
                "INSERT INTO learned VALUES ($1, $2, $3, $4, $5) ON CONFLICT (project, path) "
                "DO UPDATE SET hash = $3, data = $4, executable = $5",
                [folder.name, name, _hash(file), file and file.data, bool(file and file.executable)],
            )
        known.hashes[name] = _hash(file)
        if PurePath(name).name == NOTES:
            known.notes[name] = file
    return arrived


def _merged(path: Path, base: File | None, ours: File | None, theirs: File | None) -> File | None:
    """Both have changed it. Unless they are notes that merge, the store's wins and ours is put aside."""
    if path.name == NOTES:
        with contextlib.suppress(ValueError):
            return merge_files(base or File(b""), theirs or File(b""), ours or File(b""))
    if ours and path.suffix != ".json":
        aside = learned_root() / "conflicts" / f"{time.time_ns()}-{path.name}"
        store_file(aside, read_file(path))
        logging.getLogger(__name__).warning("Another machine changed %s too. Yours is now %s.", path, aside)
    return theirs


def _names(folder: Path) -> set[str]:
    names = set()
    for parent, folders, files in os.walk(folder):
        folders[:] = set(folders) - IGNORED
        prefix = f"{parent}/".removeprefix(f"{folder}/")
        names |= {prefix + name for name in files}
    return {name for name in names if name.isprintable() and not _NOT_SHARED.fullmatch(name)}


def _replaced(file: File | None, old: bytes, new: bytes) -> File | None:
    return file and File(file.data.replace(old, new), file.executable)


def _hash(file: File | None) -> str:
    return digest({"file": file}) if file else ""
