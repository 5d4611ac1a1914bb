import argparse
import asyncio
import json
import random
import re
import sqlite3
import time
from contextlib import closing
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from onyx_vm.store import journal, open_store
from onyx_vm.store.blocks import BLOCK, BLOCK_ROWS, pack, unpack
from onyx_vm.store.database import SPAN
from onyx_vm.store.journal import Journal, iter_rows, last_row, read_rows, update_time
from onyx_vm.store.sqlite import Sqlite

SOURCE = Path(argparse.__file__).read_text()
PAGES = [SOURCE[at : at + 1000] for at in range(0, 90_000, 1000)]


def add(writer, kind, text, step="main"):
    writer.add(kind, step, "", json.dumps(text).encode())


def stored(*sittings):
    """Each sitting is the rows that one owner adds. A row of the kind "c" ends a transaction."""

    async def write():
        store, seq = Sqlite(None), 0
        for rows in sittings:
            writer = Journal(store, 1, seq, time.time, print)
            for row in rows:
                add(writer, *row)
                if row[0] == "c":
                    writer.flush()
            writer.pack()
            writer.flush()
            seq = writer.seq
        return store

    return asyncio.run(write())


def size(store):
    return store.query("SELECT sum(length(data)) FROM journal")[0][0]


KINDS, STEPS = st.sampled_from(["a", "c", "load"]), st.sampled_from(["", "main"])
ROWS = st.lists(st.tuples(KINDS, st.integers(0, 900).map(lambda n: SOURCE[n : 2 * n]), STEPS), min_size=5)
SEQS = st.integers(1, 30)


@settings(max_examples=150)
@given(ROWS, ROWS, st.integers(1, 12), SEQS, st.sets(KINDS), st.sets(STEPS), SEQS)
def test_any_part_of_a_journal_reads_as_it_was_written(before, after, first, last, kinds, steps, limit):
    with pytest.MonkeyPatch.context() as patch:
        small = {"BLOCK_BYTES": 900, "BLOCK_ROWS": 4, "_WORTH_PACKING": 400, "PAGE": 3, "_HUGE": 200}
        for name, value in small.items():
            patch.setattr(journal, name, value)
        store = stored(before, after)
        rows = iter_rows(store, 1, first, kinds=[*kinds], steps=[*steps], limit=limit, last_seq=last)
        read = [(row.seq, row.kind, json.loads(row.data), row.step) for row in rows]
    written = [(seq, *row) for seq, row in enumerate([*before, *after], 1)]
    wanted = [row for row in written if first <= row[0] <= last and (not kinds or row[1] in kinds)]
    assert read == [row for row in wanted if not steps or row[3] in steps][:limit]
    assert last_row(store, 1).seq == len(written)


def test_source_text_shrinks_and_a_result_that_two_rows_hold_is_stored_once():
    once = size(stored([("reply", page) for page in PAGES]))
    twice = size(stored([(kind, page) for page in PAGES for kind in ("reply", "tool_call")]))
    assert once < 90_000 / 3 and twice < once * 1.15


@pytest.mark.anyio
@pytest.mark.parametrize("later", [[], ["more"]])
async def test_a_reader_gets_each_row_once_though_they_are_packed_meanwhile(later):
    """The huge row is listed and then fetched. By then it is inside a block, or the block has its id."""
    store = Sqlite(None)
    writer = Journal(store, 1, 0, time.time, print)
    texts = ["first", SOURCE * 2]
    for text in texts:
        add(writer, "a", text)
    writer.flush()
    rows = iter_rows(store, 1)
    first = next(rows)
    for text in later:
        add(writer, "a", text)
    writer.pack()
    writer.flush()
    assert store.query("SELECT kind FROM journal") == [(BLOCK,)]
    assert [json.loads(row.data) for row in (first, *rows)] == texts + later


@pytest.mark.anyio
async def test_rows_stay_if_their_block_cannot_be_stored():
    store = Sqlite(None)
    store.query(
        f"CREATE TRIGGER full BEFORE INSERT ON journal WHEN new.kind = '{BLOCK}' "
        "BEGIN SELECT raise(FAIL, 'disk is full'); END"
    )
    writer = Journal(store, 1, 0, time.time, lambda _: None)
    for number in range(BLOCK_ROWS):
        add(writer, "a", number)
        writer.flush()
    assert "disk is full" in str(writer.failure)
    assert [json.loads(row.data) for row in read_rows(store, 1)] == list(range(BLOCK_ROWS - 1))


@pytest.mark.anyio
async def test_a_block_that_fills_in_a_transaction_commits_with_it():
    store = Sqlite(None)
    writer = Journal(store, 1, 0, time.time, print)
    with writer.transaction():
        for number in range(BLOCK_ROWS + 1):
            add(writer, "a", number)
    assert [json.loads(row.data) for row in read_rows(store, 1)] == list(range(BLOCK_ROWS + 1))


def test_a_block_ends_after_a_megabyte_and_a_larger_row_is_alone():
    store = stored([("a", "x" * size) for size in (600_000, 600_000, 5000, 1_100_000, 5000)])
    assert store.query("SELECT id - ? FROM journal", SPAN) == [(2,), (3,), (4,), (5,)]


def test_the_time_of_a_packed_row_can_be_changed():
    store = stored([("a", page) for page in PAGES])
    rows = read_rows(store, 1)
    rows[40].time = 7.0
    update_time(store, 1, rows[40])
    assert read_rows(store, 1) == rows


def test_one_changed_bit_is_noticed_in_data_that_does_not_compress():
    block = bytearray(pack([(1, 0, "a", "", "", random.Random(0).randbytes(1000))])[-1])
    block[-500] ^= 1
    with pytest.raises(ValueError, match="checksum"):
        unpack(1, bytes(block))


def test_a_run_with_a_damaged_block_is_named_and_can_be_given_up(project, home):
    source = """
        @program
        async def main() -> str:
            for _ in range(3):
                await asyncio.gather(*(state("ones", list[int]).append(1) for _ in range(300)))
            return await ask("Go on?")
    """
    project.run(source, "--id", "hurt")
    with closing(open_store()) as store:
        id, data = store.query("SELECT id, data FROM journal WHERE kind = ? ORDER BY id", BLOCK)[1]
        store.query("UPDATE journal SET data = ? WHERE id = ?", data[:-1] + bytes([data[-1] ^ 1]), id)
    for words in (["resume", "hurt"], ["runs", "prune", "--older-than", "0s"]):
        done = project.onyx(*words)
        assert done.code == 2
        assert re.search(r"run hurt .* is damaged, .* row 2000: .* backup.* `onyx cancel hurt`", done.err)
    assert project.onyx("cancel", "hurt").code == 0
    pruned = project.onyx("runs", "prune", "--older-than", "0s", "--json").json
    assert [run["run"] for run in pruned] == ["hurt"]


@pytest.mark.usefixtures("both_stores")
def test_a_run_of_several_blocks_is_resumed_traced_and_counted(project, server):
    server.script = ["One."]
    source = """
        @program
        async def main() -> list[str]:
            said = await run(prompt="Count.", tools=[])
            for number in range(3):
                await asyncio.gather(*(checkpoint(f"at {number}") for _ in range(400)))
            return [said, await ask("Go on?")]
    """
    assert project.run(source).code == 3
    project.onyx("answer", "last", "yes")
    done = project.onyx("resume", "last", "--json")
    assert done.result == ["One.", "yes"]
    rows = [json.loads(line) for line in project.onyx("trace", "last", "--json").out.splitlines()]
    assert [row["seq"] for row in rows] == list(range(1, len(rows) + 1))
    assert sum(row["kind"] == "checkpoint" for row in rows) == 1200
    assert f"${done.json['cost_usd']:.4f}" in project.onyx("cost").out


def test_a_store_of_format_1_shrinks_at_each_commit_too(home):
    dump = Path(__file__).parents[1] / "host/recovery/stores/format-1.sql"
    with closing(sqlite3.connect(home / "onyx.db")) as old:
        old.executescript(f"PRAGMA auto_vacuum = INCREMENTAL; PRAGMA journal_mode = WAL; {dump.read_text()}")
    open_store().close()
    with closing(open_store()) as store:
        store.query("INSERT INTO grants VALUES ('large', ?)", SOURCE.encode())
        [(before,)] = store.query("PRAGMA page_count")
        store.query("DELETE FROM grants")
        assert store.query("PRAGMA page_count")[0][0] < before - 20
