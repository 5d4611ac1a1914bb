"""What an upgrade may change in a request, and what only the program's author can."""

import json
from contextlib import closing

import pytest
from support.journals import edit_journal
from support.server import call, finish

from onyx_vm.store.database import SPAN
from onyx_vm.store.journal import read_rows
from onyx_vm.store.sqlite import Sqlite

SOURCE = '''
    from decimal import Decimal
    from pydantic import Field

    class Report(BaseModel):
        scores: dict
        price: Decimal = Field(Decimal(1), description="In euros")

    class Board(BaseModel):
        notes: list[str] = []

    def look_up(query: dict, limit: int = 3) -> str:
        """Find something."""
        return "found"

    @program
    async def main() -> list[str]:
        board = state("board", Board)
        await board.update(lambda board: board.notes.append("first"))
        await board.update(lambda board: board.notes.append("second"))
        grant = board.until(lambda board: board.notes, "Leave a note.")
        await run("judge", prompt="Judge", output=Report, tools=[look_up], state=[grant])
        await sh("echo once >> log", env={"A": "1", "B": "2"})
        await ask("Which?", dict)
        return (await board.get()).notes
'''


def as_another_version_wrote_it(value):
    """Pydantic 2.10's schemas, other words for the `state` tool, other patches, and another order of keys."""
    match value:
        case {"name": "state", "grants": _}:
            return value | {"description": "Other words.", "schema": {"type": "object"}}
        case {"op": "add", "path": "/notes/-"}:
            return {"op": "replace", "path": "/notes", "value": ["first", "second"]}
        case {"command": _}:
            return {"cwd": None, **value, "env": dict(reversed(value["env"].items()))}
    return {key: each for key, each in value.items() if key not in ("additionalProperties", "pattern")}


def rewrite_requests(home, change):
    with closing(Sqlite(home / "onyx.db")) as store:
        for row in read_rows(store, 1):
            if row.kind in ("agent", "sh", "ask", "state_read", "state_update"):
                row.data = json.dumps(json.loads(row.data, object_hook=change)).encode()
                edit_journal(home, "UPDATE journal SET data = ? WHERE id = ?", row.data, SPAN + row.seq)


@pytest.fixture
def asked(project, server):
    server.script = lambda seen: finish({"scores": {}}) if seen.turn else call("look_up", query={})
    assert project.run(SOURCE).code == 3
    assert project.onyx("answer", "last", "{}").code == 0
    return project


@pytest.mark.parametrize("command", ["resume", "retry"])
def test_an_upgrade_repeats_nothing(asked, server, home, command):
    if command == "retry":
        assert asked.onyx("resume", "last").code == 0
    rewrite_requests(home, as_another_version_wrote_it)
    assert asked.onyx(command, "last", "--json").result == ["first", "second"]
    assert (asked.path / "log").read_text() == "once\n" and server.count == 2
    if command == "retry":
        updates = {row.step for row in asked.rows("last", "state_update")}
        assert len(updates) == 2 and updates <= {row.step for row in asked.rows("last", "reused")}


def test_a_patch_that_means_something_else_is_a_mismatch(asked, home):
    rewrite_requests(home, lambda value: value | {"value": "other"} if value.get("op") == "add" else value)
    assert asked.onyx("resume", "last", "--json").error["type"] == "ReplayMismatch"


def test_a_retry_runs_an_agent_again_when_its_author_edits_what_it_is_shown(asked):
    def first_live(old, new):
        assert old in SOURCE
        asked.write("main", SOURCE.replace(old, new))
        return asked.onyx("retry", "last", "--dry-run", "--json").json["live"][0]["step"]

    assert first_live("    class Board", "    # A comment.\n    class Board") != "main/judge"
    for edit in (
        ("scores: dict", "scores: dict[str, int]"),
        ("scores: dict", "marks: dict"),
        ("In euros", "In pounds"),
        ("limit: int = 3", "limit: int = 4"),
        ("query: dict", "query: str"),
        ("Find something.", "Find anything."),
        ("Leave a note.", "Leave two."),
        ("notes: list[str] = []", "notes: list[str] = Field([], max_length=9)"),
    ):
        assert first_live(*edit) == "main/judge", edit
