"""Finding runs, keeping them private, and what stays whole when others are deleted or a write fails."""

import asyncio
import time

import pytest

from harness.errors import HarnessError
from onyx_vm.model.protocol import encode
from onyx_vm.model.records import Launch
from onyx_vm.store import StoreError
from onyx_vm.store.database import SPAN
from onyx_vm.store.journal import Journal, read_rows
from onyx_vm.store.pruning import prune_runs
from onyx_vm.store.runs import create_run, find_run, update_run
from onyx_vm.store.sqlite import Sqlite
from onyx_vm.store.state import Namespace, run_scope
from onyx_vm.store.transcripts import JournalTranscripts


@pytest.fixture
def store(home):
    store = Sqlite(home / "onyx.db")
    yield store
    store.close()


def add(store, id, status="completed", project="/here", **terms):
    with store.transaction():
        number = create_run(store, id, "main", project, Launch(project, "main", **terms)).number
        update_run(store, number, status=status)
    store.release(number)


def test_only_its_owner_can_read_the_store(store, home):
    assert (home / "onyx.db").stat().st_mode & 0o077 == 0


def test_last_is_this_projects_run_and_a_prefix_must_be_unique(store):
    add(store, "ab1")
    add(store, "ab2", project="/elsewhere")
    assert [find_run(store, "last", project).id for project in ("/here", "/new")] == ["ab1", "ab2"]
    with pytest.raises(HarnessError, match="several runs: ab2, ab1"):
        find_run(store, "ab")


def test_prune_takes_a_runs_own_state_and_spares_what_a_stopped_retry_reads(store):
    for id in ("done", "failed"):
        add(store, id)
        Namespace.open(store, run_scope(id), "own").replace(1, "", "")
    add(store, "retry", "suspended", retry_of="failed")
    assert [run.id for run in prune_runs(store, time.time() + 1)] == ["done"]
    assert store.query("SELECT scope FROM namespaces") == [(run_scope("failed"),)]


@pytest.mark.anyio
async def test_a_generation_can_be_read_without_the_one_before(store):
    journal, text = Journal(store, 1, 0, time.time, print), encode("word " * 1000)
    for _ in range(2):
        journal.add("load", "", "", text)
    journal.pack()
    journal.flush()
    store.query("DELETE FROM journal WHERE id = ?", SPAN + 1)
    assert [row.data for row in read_rows(store, 1)] == [text]


@pytest.mark.anyio
async def test_nothing_is_written_after_a_write_has_failed(store):
    journal = Journal(store, 1, 0, time.time, lambda _: None)
    with pytest.raises(StoreError), journal.transaction():
        store.query("INSERT INTO nowhere VALUES (1)")
    journal.add("result", "main", "", b"{}")
    await asyncio.sleep(0.01)
    assert read_rows(store, 1) == []


@pytest.mark.anyio
async def test_learning_starts_afresh_on_a_store_that_was_replaced(store):
    add(store, "new")
    _, offsets = await JournalTranscripts(store, "/here").read("chat", {"run": 7, "created": 1}, 10)
    assert offsets["run"] == 1


@pytest.mark.anyio
async def test_learning_keeps_its_place_only_in_runs_that_can_go_on(store):
    add(store, "over")
    add(store, "waiting", "suspended")
    _, offsets = await JournalTranscripts(store, "/here").read("chat", {}, 10)
    assert offsets.keys() == {"run", "created", "2"}


@pytest.mark.anyio
async def test_after_a_failed_write_no_transaction_is_stored(store):
    add(store, "one")
    journal = Journal(store, 1, 0, time.time, lambda _: None)
    journal.fail(StoreError("The disk is full."))
    with pytest.raises(StoreError, match="disk is full"), journal.transaction():
        journal.add("result", "main", "", b"{}")
    assert read_rows(store, 1) == []
