"""Copying a SQLite store into Postgres, in one transaction."""

from collections import Counter
from collections.abc import Callable

from harness.errors import HarnessError
from onyx_vm.model.protocol import encode
from onyx_vm.model.records import Launch
from onyx_vm.model.runs import LIVE, RunRecord
from onyx_vm.store.database import SPAN, Database
from onyx_vm.store.journal import StoredRows
from onyx_vm.store.postgres.database import Postgres
from onyx_vm.store.runs import list_runs, remember_permissions, remembered_permissions

BATCH = {"journal": 50, "state": 500}
"""Rows in memory at once. One of the journal's may be a block of a megabyte."""
_RUN = "id, program, project, status, created, updated, cost, first_seq, outcome, unconfirmed, tallied"


def copy_store(source: Database, target: Postgres, prepare: Callable[[Launch], None]) -> Counter[str]:
    """Returns how much was copied. `prepare` amends each launch. The source keeps all that it has."""
    counts = Counter(runs=0, journal=0, namespaces=0, state=0)
    # The source's write lock keeps it still meanwhile.
    with source.transaction(), target.transaction(repeatable=False):
        target.query("SET LOCAL idle_in_transaction_session_timeout = 0")
        runs = list_runs(source)[::-1]
        if live := [run.id for run in runs if run.status in LIVE]:
            raise HarnessError(f"Nothing was copied. Stop these runs first: {', '.join(live)}.")
        for run in runs:
            prepare(run.launch)
            number = _copy_run(source, target, run)
            counts.update(runs=1)
            if _copy_range(source, target, "journal", run.number, number):
                # What was copied may be blocks of many rows.
                stored = StoredRows(source, run.number, 1)
                counts.update(journal=stored.last.seq - stored.first.seq + 1)
        for (pruned,) in source.query(
            "SELECT DISTINCT run FROM costs WHERE run NOT IN (SELECT number FROM runs)"
        ):
            # Below zero, where no run will ever have its number.
            [(lowest,)] = target.query("SELECT least(min(run), 0) FROM costs")
            _copy_costs(source, target, pruned, lowest - 1)
        for old, *values in source.query("SELECT number, scope, name, schema, initial FROM namespaces"):
            what = f"the state {values[1]!r} of {values[0]}"
            number = _insert(target, "namespaces", "scope, name, schema, initial", values, what)
            counts.update(namespaces=1, state=_copy_range(source, target, "state", old, number))
        for (project,) in source.query("SELECT project FROM grants"):
            both = remembered_permissions(source, project).union(remembered_permissions(target, project))
            remember_permissions(target, project, both)
        for table in ("triggers", "firings"):
            for row in source.query(f"SELECT * FROM {table}"):
                sql = f"INSERT INTO {table} VALUES ({', '.join('?' * len(row))}) ON CONFLICT DO NOTHING"
                if not target.inserted(sql, *row):
                    raise HarnessError(
                        f"Nothing was copied: {target.where} has a trigger named as {row[0]} is."
                    )
    return counts


def _copy_run(source: Database, target: Postgres, run: RunRecord) -> int:
    if run.number > 1:
        # Learning remembers how far it has read by these numbers, so keep them where they are free.
        sql = "SELECT setval('runs_number_seq', ?) FROM runs_number_seq WHERE last_value < ?"
        target.query(sql, run.number - 1, run.number)
    values = [*source.query(f"SELECT {_RUN} FROM runs WHERE number = ?", run.number)[0], encode(run.launch)]
    number = _insert(target, "runs", f"{_RUN}, launch", values, f"a run {run.id!r}")
    _copy_costs(source, target, run.number, number)
    signals = source.query(
        "SELECT ?, data, outcome FROM signals WHERE run = ? ORDER BY number", number, run.number
    )
    target.insert_many("INSERT INTO signals (run, data, outcome) VALUES (?, ?, ?)", signals)
    return number


def _copy_costs(source: Database, target: Postgres, old: int, new: int) -> None:
    rows = [(new, *row[1:]) for row in source.query("SELECT * FROM costs WHERE run = ?", old)]
    if rows:
        target.insert_many(f"INSERT INTO costs VALUES ({', '.join('?' * len(rows[0]))})", rows)


def _insert(target: Postgres, table: str, columns: str, values: list[object], what: str) -> int:
    sql = f"INSERT INTO {table} ({columns}) VALUES ({', '.join('?' * len(values))})"
    if not (inserted := target.query(f"{sql} ON CONFLICT DO NOTHING RETURNING number", *values)):
        raise HarnessError(f"Nothing was copied: {target.where} already has {what}.")
    number: int = inserted[0][0]
    return number


def _copy_range(source: Database, target: Postgres, table: str, old: int, new: int) -> int:
    """The rows of one run or namespace, under its new number."""
    count, last, shift = 0, old * SPAN, (new - old) * SPAN
    sql = f"SELECT * FROM {table} WHERE id > ? AND id < ? ORDER BY id LIMIT {BATCH[table]}"
    while rows := source.query(sql, last, (old + 1) * SPAN):
        insert = f"INSERT INTO {table} VALUES ({', '.join('?' * len(rows[0]))})"
        target.insert_many(insert, [(id + shift, *rest) for id, *rest in rows])
        count, last = count + len(rows), rows[-1][0]
    return count
