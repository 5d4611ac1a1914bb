"""The objects of a project's snapshots, by id, so that every machine has them. Only Postgres has these."""

from collections.abc import Collection, Iterable, Iterator

from onyx_vm.store.database import Database

OBJECTS_TABLE = """CREATE TABLE IF NOT EXISTS objects (
    project TEXT, id TEXT, data BYTEA NOT NULL, PRIMARY KEY (project, id))"""
_IDS_AT_ONCE = 10_000
_BYTES_AT_ONCE = 8_000_000


def sizes(store: Database, project: str, ids: Collection[str]) -> dict[str, int]:
    """Of those that it has."""
    sql = "SELECT id, length(data) FROM objects WHERE project = ? AND id = ANY(?)"
    listed = list(ids)
    batches = (listed[start : start + _IDS_AT_ONCE] for start in range(0, len(listed), _IDS_AT_ONCE))
    return dict(row for batch in batches for row in store.query(sql, project, batch))


def read(store: Database, project: str, ids: Collection[str]) -> Iterator[tuple[str, bytes]]:
    sql = "SELECT id, data FROM objects WHERE project = ? AND id = ANY(?)"
    batch, total = [], 0
    for id, size in sizes(store, project, ids).items():
        batch.append(id)
        if (total := total + size) > _BYTES_AT_ONCE:
            yield from store.query(sql, project, batch)
            batch, total = [], 0
    yield from store.query(sql, project, batch) if batch else ()


def add(store: Database, project: str, objects: dict[str, bytes]) -> None:
    # In one order, so that two workers that add the same ones cannot deadlock.
    if ids := sorted(objects):
        sql = "INSERT INTO objects SELECT ?, * FROM unnest(?::text[], ?::bytea[]) ON CONFLICT DO NOTHING"
        store.query(sql, project, ids, [objects[id] for id in ids])


def replace(store: Database, project: str, id: str, data: bytes) -> None:
    sql = "INSERT INTO objects VALUES (?, ?, ?) ON CONFLICT (project, id) DO UPDATE SET data = excluded.data"
    store.query(sql, project, id, data)


def projects(store: Database) -> list[str]:
    return [project for (project,) in store.query("SELECT DISTINCT project FROM objects")]


def sweep(store: Database, project: str, keep: Iterable[str], as_of: float) -> None:
    """Delete all others, unless a run of the project has started or gone on since `as_of`."""
    store.query(
        "DELETE FROM objects WHERE project = ? "
        "AND NOT EXISTS (SELECT FROM unnest(?::text[]) AS kept WHERE kept = id) "
        "AND NOT EXISTS (SELECT FROM runs WHERE project = ? AND updated > ?)",
        project,
        list(keep),
        project,
        as_of,
    )
