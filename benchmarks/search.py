"""grep and glob over 50,000 files, beside bare ripgrep; and what it costs to give an agent its tools."""

import asyncio
import os
import statistics
import subprocess
import tempfile
import time
from collections.abc import Awaitable, Callable
from pathlib import Path

from harness.config import Settings
from harness.confinement.workspace import Workspace
from harness.providers.catalog import Models
from harness.toolbox import Toolbox
from harness.tools.ripgrep import ripgrep_program

FILES = 50_000
ROUNDS = 5
BODY = "".join(f"def function_{n}(value):\n    return value + {n}\n\n" for n in range(40))


def make_tree(root: Path) -> None:
    subprocess.run(["git", "init", "-q", root], check=True)
    (root / ".gitignore").write_text("build/\n*.log\n")
    for number in range(FILES):
        folder = root / f"package{number // 2500}" / f"module{number // 50}"
        folder.mkdir(parents=True, exist_ok=True)
        (folder / f"file{number}.py").write_text(BODY + "rare_name = 1\n" * (number % 500 == 0))


async def seconds(work: Callable[[], Awaitable[object]]) -> float:
    start = time.perf_counter()
    await work()
    return time.perf_counter() - start


async def longest_pause(work: Awaitable[object]) -> float:
    """The longest that another task on the loop waits meanwhile."""
    running = asyncio.ensure_future(work)
    pauses = []
    while not running.done():
        pauses.append(await seconds(lambda: asyncio.sleep(0.001)))
    await running
    return max(pauses)


async def main(root: Path) -> None:
    workspace, box = Workspace(root), Toolbox(Settings(), Models(Settings()))
    grep, glob = await box.select(workspace, ["grep", "glob"])

    async def bare() -> None:
        command = [ripgrep_program(), "--no-config", "-n", r"rare_\w+", "."]
        assert subprocess.check_output(command, cwd=root).count(b"\n") == FILES // 500

    async def search(**more: str) -> None:
        assert str(await grep.function({"pattern": r"rare_\w+", **more})).count("rare_") == FILES // 500

    cases: dict[str, Callable[[], Awaitable[object]]] = {
        "ripgrep": bare,
        "grep": search,
        "grep with a glob": lambda: search(glob="*.py"),
        "grep with a path glob": lambda: search(glob="*/module*/*.py"),
        "glob": lambda: glob.function({"pattern": "file4999?.py"}),
    }
    rounds = [{label: await seconds(work) for label, work in cases.items()} for _ in range(ROUNDS)]
    times = {label: statistics.median(taken[label] for taken in rounds) for label in cases}
    for label, taken in times.items():
        print(f"{label}, {FILES:,} files: {taken * 1000:.0f} ms")
    for label in ("grep", "grep with a glob", "grep with a path glob"):
        print(f"{label} against ripgrep: {times[label] / times['ripgrep']:.2f} x")
    print(f"longest wait of other agents during grep: {await longest_pause(search()) * 1000:.1f} ms")

    await box.select(workspace)
    start = time.process_time()
    for _ in range(2000):
        await box.select(workspace)
    print(f"choosing an agent's tools: {(time.process_time() - start) / 2000 * 1000:.3f} ms")
    workspace.close()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        os.environ.update(ONYX_HOME=f"{folder}/home", XDG_CACHE_HOME=f"{folder}/cache")
        make_tree(Path(folder, "project"))
        asyncio.run(main(Path(folder, "project")))
