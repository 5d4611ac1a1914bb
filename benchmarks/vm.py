"""State, replay, signals, endless loops and size, through the command: python benchmarks/vm.py [CASE...]"""

import asyncio
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent.parent / "tests"))

from peers.referee import read_clocks
from support.project import Project, children_of, wait_until

from onyx_vm.model import patches
from onyx_vm.model.protocol import encode
from onyx_vm.service import Onyx
from onyx_vm.store.state import Namespace

PROGRAMS = """
    import time
    class Board(BaseModel):
        count: int = 0
        items: list[str] = []
    board = state("board", Board)
    def bump(b): b.count += 1

    @program
    async def steps(kind: str, n: int) -> float:
        await checkpoint()
        start = time.time()
        for i in range(n):
            if kind == "checkpoint": await checkpoint("step")
            if kind == "update": await board.update(bump)
            if kind == "append": await board.append(f"item {i:35}")
            if kind == "text": await state("log", str).update(lambda text: text + f"{i:99}\\n")
        return (time.time() - start) / n

    async def stop_and_go_on():
        await ask("Go on?")
        await checkpoint("resumed at last")
        await sleep(60)

    @program
    async def asks(n: int) -> None:
        for _ in range(n): await checkpoint("step")
        await stop_and_go_on()

    @program
    async def reads() -> None:
        for number in range(8): await files.read(f"large{number}")
        await stop_and_go_on()

    @program
    async def listens() -> None:
        async def changes():
            async for value in board.changes(): await checkpoint()
        asyncio.create_task(changes())
        async for text in inbox(): await checkpoint()

    @program
    async def endless(left: int) -> None:
        for _ in range(1000):
            await sleep(0)
            await checkpoint()
        if left > 1000: await restart(left=left - 1000)
"""


def show(label, value, unit):
    print(f"{label}: {value:.3g} {unit}", flush=True)


def family(pid):
    return [pid, *children_of(pid)]


def cpu_seconds(pid):
    return sum(int(Path(f"/proc/{each}/schedstat").read_text().split()[0]) for each in family(pid)) / 1e9


def resident_mb(pid):
    return int(Path(f"/proc/{pid}/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE") / 1e6


def steps(project, home):
    for kind in ("checkpoint", "update"):
        for count in (2000, 20_000):
            each = [project.onyx("run", "main:steps", f"kind={kind}", f"n={count}").json for _ in range(3)]
            show(f"{kind}, {count:,} in sequence", min(each) * 1e6, "µs each")


def appends(project, home):
    project.onyx("run", "main:steps", "kind=text", "n=2000")
    show("store after 2,000 appends of 100 bytes to a text", (home / "onyx.db").stat().st_size / 1e6, "MB")
    project.onyx("runs", "prune", "--older-than", "0s")
    for before, total in ((0, 5000), (5000, 10_000), (10_000, 100_000)):
        seconds = project.onyx("run", "main:steps", "kind=append", f"n={total - before}").json
        show(f"append to one list, up to {total:,} items of 40 bytes", seconds * 1e6, "µs each")
        show(f"store after {total:,} appends", (home / "onyx.db").stat().st_size / 1e6, "MB")
    project.onyx("runs", "prune", "--older-than", "0s")
    assert len(project.onyx("state", "get", "board").json["items"]) == total
    show("store after a prune, which keeps the values", (home / "onyx.db").stat().st_size / 1e6, "MB")


def resume(project, label, *words):
    assert project.start("run", *words, stderr=subprocess.DEVNULL).wait() == 3
    project.onyx("answer", "last", "yes")
    start, process = time.monotonic(), project.start("resume", "last")
    # The program goes on to a sleep, during which both processes can be measured.
    assert any("resumed at last" in line for line in process.stderr)
    seconds, reading = time.monotonic() - start, read_clocks(process.pid)
    process.terminate()
    project.finish(process)
    show(f"resume after {label}, process start to a new step", seconds, "s")
    show("  CPU of host and guest", reading.cpu, "s")
    show("  their peaks of memory", reading.megabytes, "MB")


def replay(project, home):
    for count in (10_000, 100_000):
        resume(project, f"{count:,} events", "main:asks", f"n={count}")


def million(project, home):
    resume(project, "a million events", "main:asks", "n=1000000")


def reads(project, home):
    for number in range(8):
        (project.path / f"large{number}").write_text(os.urandom(24_500_000).hex())
    resume(project, "eight reads of 49 MB", "main:reads")


def signals(project, home):
    process = project.start("run", "main:listens")
    project.wait_for("state_read", 2)
    before = cpu_seconds(process.pid)
    time.sleep(5)
    show("a waiting run", (cpu_seconds(process.pid) - before) / 5 * 100, "% of a core")
    with Onyx(project.path) as onyx:
        board = Namespace.open(onyx.store, onyx.project, "board")

        def write():
            board.write(board.version(), encode(patches.replacing({"count": board.version()})), "", "", "")

        for label, send in (
            ("state write", write),
            ("notify", lambda: asyncio.run(onyx.notify("last", "hi"))),
        ):
            delays = []
            for _ in range(30):
                seen, sent = len(project.rows("last", "checkpoint")), time.time()
                send()
                project.wait_for("checkpoint", seen + 1)
                delays.append(project.rows("last", "checkpoint")[-1].time - sent)
            show(f"{label} to another process, median", statistics.median(delays) * 1000, "ms")
            show(f"{label} to another process, worst of 30", max(delays) * 1000, "ms")


def endless(project, home):
    process = project.start("run", "main:endless", "left=100000", stderr=open(os.devnull, "w"))  # noqa: SIM115
    wait_until(lambda: project.rows("last", "checkpoint"))
    sizes = []
    while process.poll() is None:
        sizes.append(resident_mb(process.pid))
        time.sleep(0.5)
    assert process.returncode == 0
    tenth = len(sizes) // 10
    show("host after 10,000 sleeps and checkpoints with restart()", sizes[tenth], "MB")
    show("host after 100,000", max(sizes[-tenth:]), "MB")


def install(project, home):
    uv = [sys.executable, "-m", "uv", "pip", "install", "--quiet", "--python", sys.executable]
    subprocess.run([*uv, "--compile-bytecode", "--target", home, Path(__file__).parents[1]], check=True)
    size = sum(path.stat().st_size for path in home.rglob("*") if path.is_file())
    show("an install without extras, with its bytecode", size / 1e6, "MB")


for benchmark in (steps, appends, replay, million, reads, signals, endless, install):
    if benchmark.__name__ in sys.argv[1:] or len(sys.argv) == 1:
        with tempfile.TemporaryDirectory() as folder:
            os.environ["ONYX_HOME"] = f"{folder}/home"
            project = Project(Path(folder, "project"))
            project.write("main", PROGRAMS)
            try:
                benchmark(project, Path(folder, "home"))
            finally:
                project.close()
