"""Bringing a store of format 1 up to date."""

from collections.abc import Callable
from pathlib import Path

import msgspec

from onyx_vm.model.upgrades import ROW_STEPS
from onyx_vm.store.database import (
    COST_TABLES,
    LEARNED_TABLE,
    SPAN,
    TRIGGER_TABLES,
    VERSION,
    Database,
    StoreError,
)
from onyx_vm.store.shared_objects import OBJECTS_TABLE

BATCH = 200


def _upgrade_journal(store: Database) -> None:
    kinds = ", ".join("?" * len(ROW_STEPS))
    sql = f"SELECT id, kind, data FROM journal WHERE id > ? AND kind IN ({kinds}) ORDER BY id LIMIT {BATCH}"
    last = SPAN
    while rows := store.query(sql, last, *ROW_STEPS):
        changed = [
            (new[0], msgspec.json.encode(new[1]), row)
            for row, kind, data in rows
            if (new := ROW_STEPS[kind](msgspec.json.decode(data)))
        ]
        store.insert_many("UPDATE journal SET kind = ?, data = ? WHERE id = ?", changed)
        last = rows[-1][0]


_SESSIONS = Path(__file__).parents[1] / "chat"
_ORDERS = {
    "chat": ("say", "news", "cell", "model", "compact", "stop", "end"),
    "repl": ("cell", "stop", "end"),
}


def _upgrade_sessions(store: Database) -> None:
    """A chat or REPL gets today's program. An order to it was text that began with a slash."""
    sql = (
        "SELECT id, kind, data FROM journal WHERE id BETWEEN ? AND ? AND kind || ' ' || step IN ('load ', ?)"
    )
    for number, name, launch in store.query(
        "SELECT number, program, launch FROM runs WHERE program IN (?, ?)", *_ORDERS
    ):
        if not msgspec.json.decode(launch)["path"].endswith(f"/onyx_vm/chat/{name}.program.py"):
            continue
        span, changed = (number * SPAN, (number + 1) * SPAN - 1), []
        for row, kind, data in store.query(sql, *span, f"inbox {name}"):
            body = msgspec.json.decode(data)
            if kind == "load":
                program, text = body["modules"][0], (_SESSIONS / f"{name}.program.py").read_text("utf-8")
                _move_sources(store, span, program["file"], program["text"], text)
                program["text"], body["input"] = text, {}
            else:
                word, _, text = body["text"].partition(" ")
                if word.startswith("/") and word[1:] in _ORDERS[name]:
                    body |= {"order": word[1:], "text": text}
            changed.append((msgspec.json.encode(body), row))
        store.insert_many("UPDATE journal SET data = ? WHERE id = ?", changed)


def _move_sources(store: Database, span: tuple[int, int], file: str, old: str, new: str) -> None:
    """Each row names the line that made it, which becomes the most similar line of the new text."""
    import difflib

    lines = new.split("\n")
    sql = "SELECT id, source FROM journal WHERE id BETWEEN ? AND ? AND source LIKE ?"
    rows = store.query(sql, *span, f"{file}:%")
    places = {}
    for source in {source for _, source in rows}:
        line = old.split("\n")[int(source.rpartition(":")[2]) - 1]
        places[source] = f"{file}:{lines.index(difflib.get_close_matches(line, lines, 1, 0)[0]) + 1}"
    store.insert_many("UPDATE journal SET source = ? WHERE id = ?", [(places[at], id) for id, at in rows])


def _add_triggers(store: Database) -> None:
    for statement in TRIGGER_TABLES:
        store.query(statement)


def _upgrade_queue(store: Database) -> None:
    if store.is_shared:
        store.query(
            "ALTER TABLE queue ADD IF NOT EXISTS awaited BIGINT[], "
            "ADD IF NOT EXISTS deaths INTEGER NOT NULL DEFAULT 0, "
            "ADD IF NOT EXISTS fruitless INTEGER NOT NULL DEFAULT 0"
        )


def _add_shared_files(store: Database) -> None:
    if store.is_shared:
        store.query(OBJECTS_TABLE)
        store.query(LEARNED_TABLE)


def _add_costs(store: Database) -> None:
    """The first report fills the table from the journals."""
    catalog = (
        "pg_class WHERE oid = to_regclass('costs')"
        if store.is_shared
        else "sqlite_master WHERE name = 'costs'"
    )
    if not store.query(f"SELECT 1 FROM {catalog}"):
        for statement in COST_TABLES:
            store.query(statement)


def _free_pages_at_commit(store: Database) -> None:
    if not store.is_shared:
        store.query("PRAGMA auto_vacuum = FULL")


STEPS: tuple[Callable[[Database], None], ...] = (
    _add_triggers,
    _add_costs,
    _upgrade_queue,
    _add_shared_files,
    _upgrade_journal,
    _upgrade_sessions,
    _free_pages_at_commit,
)
"""From format 1 to 2, in order and in one transaction."""


def bring_up_to_date(store: Database) -> None:
    """Call it on opening a store. If it raises, the store is as it was."""
    version = store.query("SELECT version FROM meta")[0][0]
    if version > VERSION:
        raise StoreError(
            f"{store.where} was written by a newer Onyx (store format {version}; this one reads {VERSION}). "
            "It is untouched. Upgrade Onyx."
        )
    if version < VERSION:
        with store.transaction():
            # Of two processes that open the store at once, the second waits here and finds nothing to do.
            if store.query("UPDATE meta SET version = ? WHERE version = ? RETURNING 1", VERSION, version):
                _refuse_if_in_use(store)
                for step in STEPS:
                    step(store)


def _refuse_if_in_use(store: Database) -> None:
    """An older process would go on writing the old format."""
    unended = "SELECT number, id FROM runs WHERE status NOT IN ('completed', 'cancelled') ORDER BY number"
    users = [f"run {run}" for number, run in store.query(unended) if store.is_claimed(number)]
    if not users and store.is_shared and store.query("SELECT 1 FROM sessions WHERE alive(id) LIMIT 1"):
        users = ["a worker"]
    if users:
        raise StoreError(
            f"{store.where} must be upgraded to format {VERSION}, but an older Onyx is still using it for "
            f"{', '.join(users)}. It is untouched. Let that process end, or stop it with Ctrl-C or SIGTERM, "
            "and try again. A run that you stop can then be resumed."
        )
