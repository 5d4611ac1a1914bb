"""Runs that Onyx 0.1.0 left stopped. stores/make_stopped.py says how each came about."""

import contextlib
import sqlite3
import subprocess
import tarfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from support.postgres import use_store
from support.project import Project
from support.sandbox import git
from support.server import call

from onyx_vm.cluster.workspace_id import renew
from onyx_vm.model.protocol import encode
from onyx_vm.model.records import Opened
from onyx_vm.source.loader import SHIPPED
from onyx_vm.store import StoreError, migrations, open_store
from onyx_vm.store.runs import list_runs
from onyx_vm.testing import replay

ARCHIVE = Path(__file__).parent / "stores/format-1-stopped.tar.xz"
MERGED = ["setup\n", "a\nonce\n"]
JUDGED = [{"a": 1}, ["agent", "program"], "once\n"]


@pytest.fixture
def stopped(tmp_path, home, server):
    """Unpacks the store into $ONYX_HOME, and gives each run's workspace by its name."""
    top = tmp_path / "old"
    with tarfile.open(ARCHIVE) as archive:
        archive.extraction_filter = getattr(tarfile, "data_filter", None)  # New in Python 3.11.4.
        archive.extractall(top)
    for pattern in (
        "store.sql",
        "*/.git/worktrees/*/gitdir",
        "*/.git/onyx/merging",
        "*/.onyx/worktrees/*/.git",
    ):
        for file in top.glob(pattern):
            text = file.read_text().replace('"/onyx/', f'"{SHIPPED.parent}/')
            file.write_text(text.replace("/project/", f"{top}/"))
    with contextlib.closing(sqlite3.connect(home / "onyx.db")) as store:
        store.executescript(f"PRAGMA journal_mode = WAL; {(top / 'store.sql').read_text()}")
    server.script = []
    return lambda name: Project(top / name)


def assert_merged_once(project):
    assert git(project.path, "log", "--format=%s").splitlines() == ["Add a line", "first"]
    assert git(project.path, "branch", "--format=%(refname:short)") == "main"
    assert git(project.path, "status", "--short") == ""


def typed_into(project, command, line):
    process = project.start(command, "--continue", stdin=subprocess.PIPE)
    out, err = process.communicate(f"{line}\n", timeout=100)
    assert process.returncode == 0, err
    return out


@pytest.mark.parametrize("stop", ["before", "after", "killed"])
def test_a_run_resumes_inside_its_worktree(stopped, stop):
    project = stopped(name := f"worktree-{stop}")
    if stop != "killed":
        assert project.onyx("answer", name, "yes").code == 0
    assert project.onyx("resume", name, "--json").result == MERGED
    assert_merged_once(project)


def test_a_retry_keeps_the_work_in_a_worktree(stopped, server):
    project = stopped("worktree-failed")
    (project.path / "mended").touch()
    assert project.onyx("retry", "worktree-failed", "--redo", "exists", "--keep", "--json").result == MERGED
    assert_merged_once(project)
    assert not server.requests


def test_a_run_with_generated_schemas_resumes(stopped):
    project = stopped("typed-ask")
    assert project.onyx("answer", "typed-ask", '{"options": {"a": 1}}').code == 0
    assert project.onyx("resume", "typed-ask", "--json").result == JUDGED


def test_a_run_with_generated_schemas_is_retried_with_its_work(stopped, server):
    project = stopped("typed-failed")
    (project.path / "mended").touch()
    assert project.onyx("retry", "typed-failed", "--redo", "exists", "--keep", "--json").result == JUDGED
    assert not server.requests


def test_an_autoresearch_carries_on(stopped, server):
    project = stopped("autoresearch")
    summary = project.onyx("resume", "autoresearch", "--json").result
    assert [trial["value"] for trial in summary["history"]] == [1.0, 0.8, 0.5]
    assert git(project.path, "log", "--format=%s").splitlines() == ["second idea", "first idea", "first"]
    # The baseline, the first idea, and twice the one that was killed.
    assert (project.path / "runs").read_text() == "run\n" * 4 and not server.requests


def test_a_retry_of_an_autoresearch_falls_short_and_keeps_its_branch(stopped):
    """A retry runs today's program, which asks other questions than the stored one did."""
    project = stopped("autoresearch")
    before = git(project.path, "log", "--format=%H", "autoresearch/t")
    assert project.onyx("retry", "autoresearch", "--keep").code == 4
    assert git(project.path, "log", "--format=%H", "autoresearch/t") == before


def test_a_chat_gains_todays_commands(stopped, server):
    project = stopped("chat")
    server.script = [call("write_file", path="made", content="new"), "Made.", "Afresh."]
    assert "b/made" in typed_into(project, "chat", "Make it.\n/diff\n/undo\n/clear\nRead @a.txt")
    assert not (project.path / "made").exists()
    (told,) = server.requests[2].users
    assert told.endswith("Read @a.txt") and "\na\n" in told
    costs = project.onyx("trace", "last", "--cost").out.splitlines()
    assert "$" in next(line for line in costs if "await spawn(" in line)
    assert sum("$" in line for line in costs if "│" in line) == 1


def test_a_chat_continues_with_its_conversation_and_variables(stopped, server):
    project = stopped("chat")
    server.script = [call("script", code="count + 1"), "Third reply."]
    assert "Third reply." in typed_into(project, "chat", "And now?")
    told = ["Count for me.", "Thank you.", "The build is green.", "And now?"]
    assert [text for text in server.requests[0].users if text in told] == told
    assert server.requests[1].results[-1].strip() == "42"
    assert (project.path / "log").read_text() == "once\n"


def test_a_repl_continues_with_its_variables(stopped):
    project = stopped("repl")
    assert "42" in typed_into(project, "repl", "count + 1")
    assert (project.path / "log").read_text() == "once\n"


def test_a_continued_repl_takes_a_text_with_a_slash_as_a_message(stopped):
    project = stopped("repl")
    process = project.start("repl", "--continue", stdin=subprocess.PIPE)
    project.wait_for(Opened.kind, 2)
    assert project.onyx("notify", "last", "/end of day").code == 0
    assert "/end of day" in project.finish(process).out


def test_a_saved_run_of_format_1_replays(project):
    project.write("main", (ARCHIVE.parent / "format-1-saved.program.py").read_text(), prelude=False)
    assert replay(ARCHIVE.with_name("format-1-saved.json"), project.path / "main.program.py").result == [
        "note"
    ]


@pytest.fixture(params=["sqlite", "postgres"])
def old(request, stopped, home):
    """The store of format 1: its address, and a function that runs SQL in it without opening it as Onyx."""
    with contextlib.closing(sqlite3.connect(home / "onyx.db", isolation_level=None)) as source:
        if request.param == "sqlite":
            yield None, lambda sql: source.execute(sql).fetchall()
            return
        postgres = request.getfixturevalue("postgres")
        address = postgres.address(postgres.empty_database())
        use_store(home, address)
        # Both formats have the same tables.
        with contextlib.closing(open_store(address)) as target:
            for table in ("runs", "journal", "signals", "namespaces", "state"):
                for row in source.execute(f"SELECT * FROM {table}"):
                    marks = ", ".join("?" * len(row))
                    target.query(f"INSERT INTO {table} OVERRIDING SYSTEM VALUE VALUES ({marks})", *row)
            for run in list_runs(target):
                renew(run.launch)
                target.query("UPDATE runs SET launch = ? WHERE id = ?", encode(run.launch), run.id)
            target.query("UPDATE meta SET version = 1")
            yield address, target.query


def contents(query):
    return query("SELECT version FROM meta")[0][0], query("SELECT * FROM journal ORDER BY id")


def test_many_open_it_at_once_and_it_is_migrated_once(old, stopped, monkeypatch):
    address, query = old
    _, before = contents(query)
    done = []
    monkeypatch.setattr(migrations, "STEPS", (*migrations.STEPS, done.append))
    with ThreadPoolExecutor(4) as threads:
        list(threads.map(lambda _: open_store(address).close(), range(4)))
    version, after = contents(query)
    assert (version, len(done)) == (2, 1)
    assert {new[2] for row, new in zip(before, after, strict=True) if row[5] != new[5]} == {
        "worktree",
        "agent",
        "ask",
        "inbox",
        "load",
    }
    assert not any(
        b"reset -q --hard" in row[5] for row in after if row[2] == "worktree" or "worktree-" in row[3]
    )
    assert stopped("worktree-killed").onyx("resume", "worktree-killed", "--json").result == MERGED


def test_a_migration_that_fails_changes_nothing(old, monkeypatch):
    address, query = old
    before = contents(query)
    monkeypatch.setattr(migrations, "STEPS", (*migrations.STEPS, lambda store: store.query("SELECT broken")))
    with pytest.raises(StoreError, match="broken"):
        open_store(address)
    assert contents(query) == before


def test_it_is_not_migrated_while_an_older_process_owns_a_run(old, stopped):
    address, query = old
    query("UPDATE meta SET version = 2")
    with contextlib.closing(open_store(address)) as owner:
        assert owner.claim(query("SELECT number FROM runs WHERE id = 'autoresearch'")[0][0])
        query("UPDATE meta SET version = 1")
        before = contents(query)
        refused = stopped("chat").onyx("runs")
        assert refused.code and "an older Onyx is still using it for run autoresearch" in refused.err
        assert contents(query) == before
    assert stopped("chat").onyx("runs").code == 0 and contents(query)[0] == 2
