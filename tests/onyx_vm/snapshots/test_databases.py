import sqlite3
from contextlib import closing
from pathlib import Path

import pytest
from support.needs import program

from onyx_vm.snapshots.open_files import by_lsof

WRITER = """
import sqlite3

def add():
    database = sqlite3.connect("shop.db", isolation_level=None)
    database.execute("INSERT INTO orders VALUES ('run')")
    database.close()
"""
IMPORT = """
    from onyx_vm import py
    @program
    async def main() -> None:
        await py("writer:add")
"""


@pytest.fixture
def connect(project):
    def connect():
        return closing(sqlite3.connect(project.path / "shop.db", isolation_level=None))

    with connect() as database:
        database.executescript("PRAGMA journal_mode = WAL; CREATE TABLE orders (who)")
    (project.path / "writer.py").write_text(WRITER)
    return connect


def orders(connect):
    with connect() as database:
        return [who for (who,) in database.execute("SELECT who FROM orders")]


def test_undo_restores_a_database_that_is_closed(project, connect):
    project.run(IMPORT)
    assert orders(connect) == ["run"]
    assert project.onyx("undo", "last").code == 0
    assert orders(connect) == []


def test_undo_keeps_later_rows_that_are_still_in_the_log(project, connect):
    project.run(IMPORT)
    with connect() as database:
        database.execute("INSERT INTO orders VALUES ('mine')")
        undone = project.onyx("undo", "last")
    assert undone.code == 1 and "shop.db" in undone.err
    assert orders(connect) == ["run", "mine"]


def test_undo_leaves_the_log_of_a_database_that_was_open_throughout(project, connect):
    with connect() as database:
        database.execute("INSERT INTO orders VALUES ('before')")
        project.run(IMPORT)
        undone = project.onyx("undo", "last")
        database.execute("INSERT INTO orders VALUES ('after')")
    assert undone.code == 1 and "shop.db-wal" in undone.err
    assert orders(connect) == ["before", "run", "after"]


@pytest.mark.parametrize("mode", ["WAL", "DELETE"])
def test_undo_waits_for_an_idle_connection_to_close(project, connect, mode):
    with connect() as database:
        database.execute(f"PRAGMA journal_mode = {mode}")
    project.run(IMPORT)
    with connect() as database:
        database.execute("SELECT * FROM orders").fetchall()
        undone = project.onyx("undo", "last", "--json")
        assert (undone.code, undone.json["in_use"]) == (1, ["shop.db"])
        assert "Close what has them open" in undone.err
    assert project.onyx("undo", "last").code == 0
    assert orders(connect) == []


def test_undo_does_not_give_an_ignored_database_its_old_log(project, connect):
    (project.path / ".gitignore").write_text("*.db\n")
    with connect() as database:
        database.execute("INSERT INTO orders VALUES ('before')")
        crashed = {path: path.read_bytes() for path in project.path.glob("shop.db*")}
    for path, data in crashed.items():
        path.write_bytes(data)
    project.run(IMPORT)
    undone = project.onyx("undo", "last", "--json")
    assert undone.json["not_stored"] == ["shop.db", "shop.db-shm", "shop.db-wal"]
    assert orders(connect) == ["before", "run"]


def test_undo_leaves_a_file_that_a_program_is_writing(project):
    (log := project.path / "app.log").write_text("old\n")
    project.run("""
        @program
        async def main() -> None:
            await sh("echo run >> app.log")
    """)
    with log.open("a") as writer:
        assert project.onyx("undo", "last").code == 1
        writer.write("mine\n")
    with log.open():
        assert project.onyx("undo", "last").code == 0
    assert log.read_text() == "old\nmine\n"


def test_lsof_finds_writers_where_there_are_no_leases(tmp_path):
    program("lsof")
    paths = [str(tmp_path / name) for name in ("written", "both", "read")]
    Path(paths[2]).touch()
    with open(paths[0], "w"), open(paths[1], "w+"), open(paths[2]):
        assert by_lsof(paths) == set(paths[:2])
