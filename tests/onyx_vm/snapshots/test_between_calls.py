"""Changes around the edges of calls: by background processes, and after a stop before the first snapshot."""

import asyncio
import threading
import time

import pytest
from support.project import wait_until
from support.server import call

from harness.tools import background
from onyx_vm.service import Onyx, Surroundings
from onyx_vm.snapshots.scanner import Scanner

AGENT = """
    @program
    async def main() -> str:
        return await run(prompt="Build it.")
"""


def builds_in_the_background(project, server, then, *, meanwhile):
    """The process writes `built` while the model thinks."""
    gate = project.path / ".DS_Store"  # No snapshot holds it.

    def script(seen):
        if not seen.turn:
            command = f"until [ -e {gate} ]; do sleep 0.02; done; echo 1 > built; {then}"
            return call("shell", command=command, background=True)
        gate.touch()
        wait_until((project.path / "built").exists)
        meanwhile()
        return "Done."

    server.script = script
    project.write("main", AGENT)


@pytest.mark.anyio
async def test_a_background_process_writes_for_its_agent_while_it_lives(project, server, monkeypatch):
    def edit_after_its_end():
        wait_until(lambda: project.rows("last", "changed"))
        (project.path / "mine").touch()

    monkeypatch.setattr(background, "FIRST_SECONDS", 0.01)
    builds_in_the_background(project, server, "true", meanwhile=edit_after_its_end)
    async with Onyx(project.path) as onyx:
        assert (await onyx.run(project.path / "main.program.py")).first_files == ["built"]


@pytest.mark.parametrize("is_killed", [False, True])
def test_a_background_process_that_lasts_to_the_end_is_undone(project, server, is_killed):
    def meanwhile():
        if is_killed:
            process.kill()

    builds_in_the_background(project, server, "sleep 100", meanwhile=meanwhile)
    project.finish(process := project.start("run", "main"))
    assert project.onyx("undo", "last", "--json").json["files"] == ["built"]


@pytest.mark.anyio
async def test_a_stop_during_the_first_snapshot_leaves_snapshots_on(project, monkeypatch):
    project.write("main", "\n@program\nasync def main() -> None:\n    await files.write('new', '1')\n")
    began = threading.Event()

    def slow(scanner):
        began.set()
        while not scanner.is_cancelled:
            time.sleep(0.01)

    async with Onyx(project.path) as onyx:
        with monkeypatch.context() as patch:
            patch.setattr(Scanner, "load", slow)
            started = await onyx.start(onyx.launch(project.path / "main.program.py"))
            await asyncio.to_thread(began.wait)
            started.interrupt()
            assert (await started.outcome()).status == "interrupted"
        await (await onyx.resume("last")).outcome()
        assert (await onyx.undo("last")).files == ["new"]


@pytest.mark.anyio
async def test_the_first_snapshot_delays_a_write_and_no_read(project, monkeypatch):
    source = """
        @program
        async def main() -> None:
            await files.read("main.program.py")
            await files.write("new", "1")
    """
    project.write("main", source)
    asked_to_write, kinds = threading.Event(), []

    def observe(row):
        kinds.append(row.kind)
        if row.step == "main/write":
            asked_to_write.set()

    monkeypatch.setattr(Scanner, "load", lambda scanner: asked_to_write.wait(60))
    async with Onyx(project.path) as onyx:
        launch = onyx.launch(project.path / "main.program.py")
        await (await onyx.start(launch, Surroundings(observers=[observe]))).outcome()
    assert kinds.index("result") < kinds.index("snapshot") < kinds.index("began")
