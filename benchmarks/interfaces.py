"""The same jobs through each interface, on each store, at two sizes: python benchmarks/interfaces.py

A job is a fan-out of agents that each make one tool call, append to shared state and checkpoint.
"""

import asyncio
import inspect
import os
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent.parent / "tests"))

import httpx
from mcp import Client, StdioServerParameters
from support.postgres import PostgresServer, use_store
from support.project import ONYX, Project
from support.server import ModelServer, call

from onyx_vm.service import Onyx
from onyx_vm.store.runs import list_runs
from onyx_vm.store.state import Namespace, run_scope
from onyx_vm.trace.reader import Trace

SIZES = (50, 500)
PROGRAM = """
    found = state("found", list[str], scope="run")
    async def one(number):
        text = await run(f"reader-{number}", prompt=f"Read {number}", type="read")
        await found.update(lambda items: items.append(text))
        await checkpoint("read", data={"number": number})
    @program
    async def main(agents: int) -> int:
        await asyncio.gather(*map(one, range(agents)))
        return len(await found.get())
"""
table = defaultdict(dict)


async def measure(row, column, job, expected):
    """`expected` must be in what the job returns, so that one that failed cannot look fast."""
    start = time.perf_counter()
    answer = job()
    answer = await answer if inspect.isawaitable(answer) else answer
    table[row][column] = time.perf_counter() - start
    assert expected in str(answer), (row, answer)


async def command_line(project, column, size):
    def onyx(*words):
        return lambda: project.onyx(*words).out

    await measure("run, command line", column, onyx("run", "main", f"agents={size}"), str(size))
    await measure("list runs, command line", column, onyx("runs"), "completed")
    await measure("trace, command line", column, onyx("trace", "last"), "reader-0")
    await measure("state, command line", column, onyx("state", "get", "found", "--run", "last"), "seen")


async def python(project, column, size):
    with Onyx(project.path) as onyx:

        def state():
            found = Namespace.open(onyx.store, run_scope(onyx.find("last").id), "found")
            return found.value(found.version())

        def trace():
            return list(Trace(onyx.store, onyx.find("last")).catch_up().tree.nodes)

        await measure("run, Python", column, lambda: onyx.run("main", {"agents": size}), f"result={size}")
        await measure("list runs, Python", column, lambda: list_runs(onyx.store), "completed")
        await measure("trace, Python", column, trace, "reader-0")
        await measure("state, Python", column, state, "seen")


async def page(project, column, size):
    process = project.start("ui")
    origin, _, token = process.stdout.readline().strip().partition("/?token=")
    with httpx.Client(base_url=origin, params={"token": token}, timeout=60, trust_env=False) as client:
        client.get("/")

        def get(path):
            return lambda: client.get(f"/api/runs{path}").text

        await measure("list runs, web page's server", column, get(""), "completed")
        await measure("trace, web page's server", column, get("/last/overview"), "reader-0")
        await measure("state, web page's server", column, get("/last/state"), "seen")
    process.terminate()


async def mcp(project, column, size):
    server = StdioServerParameters(
        command=ONYX, args=["mcp", "--budget", "none"], cwd=project.path, env=dict(os.environ)
    )
    async with Client(server) as client:

        def tool(name, /, **arguments):
            return lambda: client.call_tool(name, arguments)

        async def to_the_end():
            answer = await client.call_tool("run_program", {"program": "main", "input": {"agents": size}})
            while '"running"' in answer.content[0].text:
                answer = await client.call_tool("wait", {"run": "last"})
            return answer

        await measure("run, MCP", column, to_the_end, "completed")
        await measure("list runs, MCP", column, tool("list_runs"), "completed")
        await measure("trace, MCP", column, tool("read_trace", run="last"), "reader-0")
        await measure("state, MCP", column, tool("read_state", name="found", run="last"), "seen")


def script(seen):
    return "seen" if seen.turn else call("read_file", path="main.program.py")


with PostgresServer(durable=True) as postgres, ModelServer(script, record=False) as server:
    for store in ("SQLite", "Postgres"):
        for size in SIZES:
            with tempfile.TemporaryDirectory() as folder:
                os.environ["ONYX_HOME"] = str(home := Path(folder, "home"))
                server.configure(home, "budget = 1000")
                if store == "Postgres":
                    use_store(home, postgres.address(postgres.empty_database()))
                project = Project(Path(folder, "project"))
                project.write("main", PROGRAM)
                try:
                    for interface in (command_line, python, page, mcp):
                        asyncio.run(interface(project, f"{store}, {size} agents", size))
                finally:
                    project.close()

columns = list(next(iter(table.values())))
print(f"| ms | {' | '.join(columns)} |\n|{' --- |' * (len(columns) + 1)}")
for row in sorted(table):
    print(f"| {row} | {' | '.join(f'{table[row][column] * 1000:,.0f}' for column in columns)} |")
