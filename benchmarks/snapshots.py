"""What a snapshot costs, by the number of files: `python benchmarks/snapshots.py [FILES ...]`.

A writing command takes one scan after it, and another before it unless it directly follows a write.
"""

import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from onyx_vm.snapshots.objects import Objects
from onyx_vm.snapshots.scanner import Scanner

PER_FOLDER = 20
ROUNDS = 5


def cpu_ms(work: Callable[[], object]) -> float:
    began = time.process_time()
    work()
    return (time.process_time() - began) * 1000


def measure(count: int, folder: Path) -> None:
    root = folder / "workspace"
    for number in range(count):
        group = number // PER_FOLDER
        file = root / str(group // PER_FOLDER) / str(group) / f"{number}.py"
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(f"value = {number}\n")
    (root / ".gitignore").write_text("*.log\nbuild/\n")
    time.sleep(0.05)
    scanner = Scanner(Objects(folder / "snapshots"), str(root), set())
    first = cpu_ms(scanner.scan)
    whole, single = [], []
    for turn in range(ROUNDS):
        before = cpu_ms(scanner.scan)
        (root / "0/0/0.py").write_text(f"value = -{turn}\n")
        whole.append(before + cpu_ms(scanner.scan))
        single.append(cpu_ms(lambda: scanner.scan("0/0/0.py")))
    print(
        f"{count:,} files, CPU time: first snapshot {first:,.0f} ms, "
        f"a command's two scans {statistics.median(whole):.1f} ms (the first command's {whole[0]:.1f}), "
        f"one path {statistics.median(single):.2f} ms"
    )


if __name__ == "__main__":
    for files in map(int, sys.argv[1:] or (2000, 100_000)):
        with tempfile.TemporaryDirectory() as temporary:
            measure(files, Path(temporary).resolve())
