"""Workers on a real PostgreSQL: start, takeover, runs under kills, connections, and writes per agent step.

python benchmarks/cluster.py [--runs 1000]
"""

import argparse
import asyncio
import itertools
import os
import random
import signal
import statistics
import sys
import tempfile
import textwrap
import time
from collections import Counter
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent.parent / "tests"))

from support.cluster import Cluster, lines
from support.postgres import PostgresServer, use_store
from support.project import Project, children_of
from support.server import ModelServer, Reply, call

from onyx_vm.model.protocol import Checkpoint
from onyx_vm.service import Onyx

TURNS = 20
PROGRAM = """
    @program
    async def main(how: str, name: str = "") -> None:
        await checkpoint()
        if how == "hold":
            try:
                await sh("sleep 600")
            except CommandInterrupted:
                await checkpoint()
        elif how == "effects":
            for n in range(2):
                await run(prompt="plain", tools=[])
                try:
                    await sh(f"echo {name}.{n} >> effects; sleep 0.2")
                except CommandInterrupted:
                    await checkpoint(f"{name}.{n}")
        elif how == "agents":
            await asyncio.gather(*(run(prompt="work", tools=["read_file"]) for _ in range(int(name))))
"""


def script(seen):
    if seen.prompt == "plain" or seen.turn == TURNS - 1:
        return Reply("ok", delay=0.05)
    return Reply(f"Reading part {seen.turn}. " * 20, call("read_file", path=f"part-{seen.turn}"))


def queue(pool, **input):
    return asyncio.run(onyx.queue(onyx.launch("main", input, budget="none", max_agents=1000), pool=pool))


def sql(statement):
    return postgres.sql(database, statement)[0][0]


def ready(name, pool):
    worker = cluster.worker(name, "--pool", pool)
    cluster.wait_for_log(name, "Ready")
    return worker


def start_time():
    worker, times = ready("start", "start"), []
    for _ in range(7):
        time.sleep(0.5)
        run = queue("start", how="nothing")
        cluster.result(run)
        times.append(project.rows(run, "checkpoint")[0].time - onyx.find(run).created)
    print(f"queued run's first step, median: {statistics.median(times):.3f} s")
    print(f"queued run's first step, slowest: {max(times):.3f} s")
    worker.terminate()


def takeover(name, how):
    first = ready(f"{name}-1", name)
    run = queue(name, how="hold")
    project.wait_for("began", run=run)
    second = ready(f"{name}-2", name)
    lost = time.time()
    first.send_signal(how)
    cluster.result(run)
    print(f"takeover of a {name} worker: {project.rows(run, 'checkpoint')[1].time - lost:.1f} s")
    first.kill()
    second.terminate()


def under_kills(count):
    runs = [queue("many", how="effects", name=f"r{n}") for n in range(count)]
    names = (f"many-{n}" for n in itertools.count())
    workers = [ready(next(names), "many") for _ in range(4)]
    began, kills, chance = time.monotonic(), 0, random.Random(0)
    while sql("SELECT count(*) FROM queue"):
        if len(lines(project)) > 2 * count * (kills + 0.5) / max(4, count // 40):
            workers.pop(chance.randrange(4)).kill()
            workers.append(cluster.worker(next(names), "--pool", "many"))
            kills += 1
        time.sleep(0.2)
    seconds = time.monotonic() - began
    # Nothing tells a run that four kills in a row have met by chance from one that caused them.
    errors = {run: outcome.error for run in runs if (outcome := onyx.find(run).outcome)}
    suspects = [run for run, error in errors.items() if error and error.type == "TooManyCrashes"]
    for run in suspects:
        project.onyx("resume", run, "--queue")
        cluster.outcome(run)
    effects = Counter(lines(project))
    checkpoints = (row.read(Checkpoint) for run in runs for row in project.rows(run, "checkpoint"))
    interrupted = {each.message for each in checkpoints if each.message}
    wanted = {f"r{n}.{step}" for n in range(count) for step in range(2)}
    lost = [record for record in map(onyx.find, runs) if record.status != "completed"]
    doubled, missing = sum(n > 1 for n in effects.values()), len(wanted - interrupted - set(effects))
    print(f"runs over 4 workers: {count} runs in {seconds:.0f} s, with {kills} kills")
    print(f"resumed after a kill: {sum(len(project.rows(run, 'run_start')) > 2 for run in runs)} runs")
    print(f"suspended for crashes in a row, and resumed by hand: {len(suspects)} runs")
    print(f"lost: {len(lost)} runs")
    for record in lost:
        print(project.onyx("trace", record.id).out)
    print(f"done twice: {doubled} effects")
    print(f"reported as interrupted: {len(interrupted)} effects")
    print(f"missing unreported: {missing} effects")
    for worker in workers:
        worker.terminate()
        worker.wait()
    return len(lost) + doubled + missing


def cpu_seconds(pids):
    fields = (Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2].split() for pid in pids)
    return sum(int(each[11]) + int(each[12]) for each in fields) / os.sysconf("SC_CLK_TCK")


def agent_steps(worker, agents):
    """A step is one model call with one tool call. Its messages hold about 2.5 kB."""
    connections = "SELECT count(*) FROM pg_stat_activity WHERE application_name = 'onyx'"
    commits, wal = "SELECT sum(count) FROM commits", "SELECT pg_current_wal_lsn() - '0/0'"
    postmaster = int((postgres.folder / "data/postmaster.pid").read_text().split()[0])
    backends = children_of(postmaster)
    before = sql(commits), sql(wal), cpu_seconds([worker.pid])
    server_before = {pid: cpu_seconds([pid]) for pid in backends if Path(f"/proc/{pid}").exists()}
    run, most = queue("steps", how="agents", name=str(agents)), 0
    while onyx.find(run).status in ("queued", "running"):
        most = max(most, onyx.store.query(connections)[0][0])
        time.sleep(0.05)
    cluster.result(run)
    steps, rows = agents * TURNS, project.rows(run)
    spent = sum(cpu_seconds([pid]) - at for pid, at in server_before.items() if Path(f"/proc/{pid}").exists())
    label = f"{agents} agents at once" if agents > 1 else "1 agent"
    # Two of them are this script's own.
    print(f"{label}, the worker's connections: {most - 2}")
    print(f"{label}, journal: {len(rows) / steps:.1f} rows a step")
    print(f"{label}, commits: {(sql(commits) - before[0]) / steps:.2f} a step")
    print(f"{label}, write-ahead log: {(sql(wal) - before[1]) / steps / 1000:.1f} kB a step")
    if agents > 1:
        print(f"{label}, Postgres CPU: {spent / steps * 1000:.2f} ms a step")
        print(f"{label}, worker CPU: {(cpu_seconds([worker.pid]) - before[2]) / steps * 1000:.2f} ms a step")


def commit_cost():
    """What each commit costs where agents do not share them."""
    store, count = onyx.store, 1000
    backend = store.query("SELECT pg_backend_pid()")[0][0]
    cpu, began = cpu_seconds([backend]), time.monotonic()
    for n in range(count):
        with store.transaction():
            store.query("SELECT 1 FROM leases WHERE run = 1 FOR SHARE")
            rows = [(2 * n + each, 0.0, "message", "", "", os.urandom(400)) for each in range(2)]
            store.insert_many("INSERT INTO journal VALUES (?, ?, ?, ?, ?, ?)", rows)
    print(f"one journal commit: {(time.monotonic() - began) / count * 1000:.2f} ms")
    print(f"one journal commit, Postgres CPU: {(cpu_seconds([backend]) - cpu) / count * 1000:.2f} ms")


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--runs", type=int, default=30)
args = parser.parse_args()
with (
    tempfile.TemporaryDirectory() as temporary,
    PostgresServer(durable=True) as postgres,
    ModelServer(script, record=False) as server,
):
    folder, database = Path(temporary), postgres.empty_database()
    os.environ["ONYX_HOME"], os.environ["XDG_CACHE_HOME"] = f"{folder}/home", f"{folder}/cache"
    server.configure(folder / "home")
    use_store(folder / "home", postgres.address(database))
    (folder / "project").mkdir()
    project = Project(folder / "project")
    project.write("main", PROGRAM)
    for turn in range(TURNS):
        (project.path / f"part-{turn}").write_text(textwrap.fill(os.urandom(1000).hex()))
    cluster = Cluster(project, folder / "home", folder)
    try:
        with Onyx(project.path) as onyx:
            start_time()
            takeover("killed", signal.SIGKILL)
            takeover("frozen", signal.SIGSTOP)
            faults = under_kills(args.runs)
            worker = ready("steps", "steps")
            for agents in (1, 100):
                agent_steps(worker, agents)
            commit_cost()
    finally:
        project.close()
sys.exit(bool(faults))
