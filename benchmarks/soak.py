"""heartbeat, autoresearch and the work of office.py, with faults and kills: benchmarks/soak.py [MINUTES]"""

import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent.parent / "tests"))

from office import work_for
from support.project import Project, children_of
from support.server import Failure, ModelServer, Reply, call

from onyx_vm.model.protocol import Checkpoint, Result

SECONDS = 60 * float(sys.argv[1] if sys.argv[1:] else 60)
KILLS_AT = [0.02, 0.04, 0.06, 0.08, 0.1, 0.12, 0.14, 0.16, 0.18, 0.2, 0.95, 0.97]
"""As parts of the time. The long calm between them is where a leak would show."""
PROGRAMS = {
    "heartbeat": ["interval=2"],
    "autoresearch": [
        "command=sleep 4; . ./train.sh",
        "editable=train.sh",
        "max_experiments=10000",
        "review=false",
    ],
}
chance = random.Random(1)
faults = Counter()


def script(seen):
    if chance.random() < 0.15:
        faults[kind := chance.choice(["429", "500", "529", "cut"])] += 1
        return Reply("never whole", cut=True) if kind == "cut" else Failure(int(kind))
    if "routine check" in seen.prompt:
        return f"Alert {seen.number}" if chance.random() < 0.2 else "HEARTBEAT_OK"
    if len(seen.users) > 1:  # Its one chance to mend a crash, which adds no experiment.
        return "It cannot be mended."
    if seen.turn:
        return f"idea {seen.number}"
    line = chance.choice([f"echo val_bpb: {chance.uniform(1, 2) - seen.number / 1e4}"] * 9 + ["exit 1"])
    return call("write_file", path="train.sh", content=line)


def footprint(host):
    """Megabytes of the host and its guest, the host's descriptors, and all its descendants."""
    family = [host]
    for pid in family:
        family += children_of(pid)
    pages = sum(int(Path(f"/proc/{pid}/statm").read_text().split()[1]) for pid in family[:2])
    return pages * os.sysconf("SC_PAGE_SIZE") / 1e6, len(os.listdir(f"/proc/{host}/fd")), len(family)


def soak(project):
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    hosts = {
        name: project.start("run", name, *words, "--id", name, "--budget", "none", **quiet)
        for name, words in PROGRAMS.items()
    }
    for name in hosts:
        project.wait_for("checkpoint", run=name)
    samples, kills, start = {name: [] for name in hosts}, list(KILLS_AT), time.monotonic()
    while (part := (time.monotonic() - start) / SECONDS) < 1:
        time.sleep(chance.uniform(0.5, 1.5))
        is_due = kills and part > kills[0] and kills.pop(0)
        for name, host in hosts.items():
            assert host.poll() is None, f"{name} ended: {project.record(name).outcome}"
            if is_due:
                host.kill()
                host.wait()
                hosts[name] = project.start("resume", name, **quiet)
            elif 0.25 < part < 0.95:
                try:
                    samples[name].append(footprint(host.pid))
                except OSError:
                    continue  # A command ended while it was being counted.
    for name, taken in samples.items():
        tenth = len(taken) // 10 or 1
        for index, label in enumerate(("MB", "descriptors", "processes")):
            first, last = (
                statistics.median(each[index] for each in part) for part in (taken[:tenth], taken[-tenth:])
            )
            print(f"{name}, {label}: {first:.0f} early in the calm, {last:.0f} at its end")
        assert project.onyx("cancel", name).code == 0


def said(project, run):
    """What the run's agents answered, as its journal has it."""
    values = (row.read(Result).value for row in project.rows(run, "result"))
    return [
        value
        for value in values
        if isinstance(value, str) and value.startswith(("Alert", "HEARTBEAT", "idea"))
    ]


def check(project):
    beats = said(project, "heartbeat")
    alerts = [text for text in beats if text.startswith("Alert")]
    told = [row.read(Checkpoint).message for row in project.rows("heartbeat", "checkpoint")]
    counted = project.onyx("state", "get", "heartbeat.HEARTBEAT.md").json["beats"]
    # The cancel at the end may cut the last one short.
    assert told in (alerts, alerts[:-1]) and len(beats) - counted in (0, 1), (len(beats), counted)
    rows = [line.split("\t") for line in (project.path / "results.tsv").read_text().splitlines()[2:]]
    ideas, recorded = said(project, "autoresearch"), [" ".join(row[4].split()[:2]) for row in rows]
    recorded = [idea for idea in recorded if not idea.startswith("combined:")]
    assert recorded in (ideas, ideas[:-1]), (recorded, ideas)
    best = min((row for row in rows if row[3] == "keep"), key=lambda row: float(row[1]))
    assert subprocess.check_output(["git", "rev-parse", "HEAD"], cwd=project.path, text=True).startswith(
        best[0]
    )
    print(f"nothing lost or doubled: {len(beats)} beats, {len(told)} alerts, {len(rows)} experiments")
    print(f"kills: {len(KILLS_AT) * len(PROGRAMS)}; provider faults: {faults.total()}")


with tempfile.TemporaryDirectory() as folder, ModelServer(script, record=False) as server:
    os.environ["ONYX_HOME"] = f"{folder}/home"
    server.configure(f"{folder}/home")
    project = Project(Path(folder, "project"))
    project.write("train.sh", "echo val_bpb: 3")
    project.write("HEARTBEAT.md", "- Is the disk full?")
    git = "git init -q && git config user.name soak && git config user.email soak@example.com"
    subprocess.run(f"{git} && git add . && git commit -qm start", shell=True, cwd=project.path, check=True)
    try:
        with ThreadPoolExecutor() as pool:
            office = pool.submit(work_for, SECONDS, Path(folder, "office"))
            soak(project)
            check(project)
            office.result()
    finally:
        project.close()
