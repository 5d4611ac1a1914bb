import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest
from support.crashes import crash_and_resume
from support.server import call

from onyx_vm.service import Onyx
from onyx_vm.store.journal import read_rows
from onyx_vm.store.sqlite import Sqlite

FIXTURES = Path(__file__).parent / "stores"


@pytest.mark.parametrize(
    ("seed", "both_stores"), list(enumerate(["sqlite"] * 3 + ["postgres"])), indirect=["both_stores"]
)
def test_kills_at_random_moments_repeat_no_effect(project, server, seed, both_stores):
    assert crash_and_resume(project, server, seed, kills=8) >= 3


@pytest.mark.anyio
async def test_after_a_power_cut_nothing_that_showed_outside_is_missing(project, server, home, monkeypatch):
    """The disk is what the store's files held at the last sync. Each effect looks at that disk."""
    disk, real_sync = project.path / "disk.db", Sqlite.sync

    def sync(store):
        with closing(Sqlite(home / "onyx.db")) as copy:
            lines = [f"{row.kind} {row.step}\n" for run in (1, 2) for row in read_rows(copy, run)]
        real_sync(store)
        disk.with_suffix(".new").write_text("".join(lines))
        disk.with_suffix(".new").replace(disk)

    def script(seen):
        on_disk.append(disk.read_text().count(f"model_request main/{seen.prompt}\n") - seen.turn)
        look = f"grep -c 'message main/{seen.prompt}$' disk.db"
        return call("shell", command=look) if seen.turn == 0 else seen.last

    monkeypatch.setattr(Sqlite, "sync", sync)
    server.script, on_disk = script, []
    project.write(
        "main",
        """
        @program
        async def main() -> list:
            await state("n", int).set(1)
            agents = await asyncio.gather(*(run(f"a{n}", prompt=f"a{n}") for n in range(8)))
            await checkpoint()
            return [agents, (await sh("cat disk.db")).stdout]
        """,
    )
    with Onyx(project.path) as onyx:
        agents, seen_by_command = (await onyx.run("main")).result
    assert on_disk == [1] * 16
    assert all(text.split()[0] == "2" for text in agents), agents
    assert all(
        row in seen_by_command for row in ("state_write", "checkpoint", "result main/a7", "began main/sh")
    )
    assert disk.read_text().endswith("run_end main\n")

    # A function of the program waits for no sync. The first step in it that shows outside does.
    server.script = [call("look"), "done"]
    project.write(
        "lends",
        """
        seen = []
        async def look() -> None:
            seen.append((await sh("cat disk.db")).stdout)

        @program
        async def lends() -> str:
            await run("b", prompt="b", tools=[look])
            return seen[0]
        """,
    )
    with Onyx(project.path) as onyx:
        seen_by_command = (await onyx.run("lends")).result
    assert seen_by_command.count("message lends/b\n") == 2
    assert "callback lends/b/look" in seen_by_command


@pytest.mark.parametrize("dump", sorted(FIXTURES.glob("*.sql")), ids=lambda path: path.stem)
def test_a_store_of_each_released_format_opens_whole(project, server, home, dump):
    """Each holds a finished run, a failed one, a suspended one, and state. Its paths start with /project."""
    with closing(sqlite3.connect(home / "onyx.db")) as store, store:
        store.executescript(f"PRAGMA journal_mode = WAL; {dump.read_text()}")
        moved = str(project.path)
        store.execute("UPDATE namespaces SET scope = ? WHERE scope = '/project'", [moved])
        store.execute(
            "UPDATE runs SET project = ?1, "
            "launch = CAST(replace(CAST(launch AS TEXT), '/project', ?1) AS BLOB)",
            [moved],
        )
    shutil.copy(dump.with_suffix(".program.py"), project.path / "main.program.py")
    runs = {run["run"]: run["status"] for run in project.onyx("runs", "--json").json}
    assert runs == {"finished": "completed", "broken": "failed", "waiting": "suspended"}
    assert project.onyx("state", "get", "board").json == {"notes": ["finish", "fail", "ask"]}
    assert "main/worker" in project.onyx("trace", "broken", "--json").out
    project.onyx("answer", "waiting", "yes")
    assert project.onyx("resume", "waiting", "--json").result == "ok hello yes"
    assert project.onyx("retry", "finished", "--keep", "--json").result == "ok hello"
    assert server.count == 0
