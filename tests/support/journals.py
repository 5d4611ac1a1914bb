"""Searching and changing stored journals, whose rows may be packed."""

from contextlib import closing

from msgspec.structs import astuple

from onyx_vm.store.blocks import BLOCK, unpack
from onyx_vm.store.sqlite import Sqlite


def stored_bytes(home):
    """Every file's bytes, and the rows that are compressed in the store."""
    files = [path.read_bytes() for path in home.rglob("*") if path.is_file()]
    with closing(Sqlite(home / "onyx.db")) as store:
        blocks = store.query("SELECT id, data FROM journal WHERE kind = ?", BLOCK)
    return b"".join(files + [row.step.encode() + row.data for block in blocks for row in unpack(*block)])


def edit_journal(home, statement, *parameters):
    """Runs it on plain rows, so it first unpacks every block."""
    with closing(Sqlite(home / "onyx.db")) as store, store.transaction():
        for id, data in store.query("DELETE FROM journal WHERE kind = ? RETURNING id, data", BLOCK):
            store.insert_many("INSERT INTO journal VALUES (?, ?, ?, ?, ?, ?)", map(astuple, unpack(id, data)))
        store.query(statement, *parameters)
