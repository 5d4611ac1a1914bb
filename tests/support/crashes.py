"""Kills a real run at seeded random moments, resumes it to its end, and checks its effects from outside."""

import contextlib
import random
import signal
import subprocess
import time
from collections import Counter

from support.server import Reply, call, finish

PROGRAM = """
    import random
    class Board(BaseModel):
        marks: list[str] = []
    class Token:
        def __init__(self, name): self.name = name
    board = state("board", Board)
    expected = {"marks": [], "sure": [], "appends": []}

    async def command(name):
        try:
            await sh(f"echo {name} >> effects; sleep 0.01")
            expected["sure"].append(name)
        except CommandInterrupted:
            pass

    async def mark(name):
        await board.update(lambda b: b.marks.append(name))
        expected["marks"].append(name)

    async def agent(name):
        async def own(turn: int) -> str:
            await mark(f"{name}-own")
            return await run(prompt=f"plain {name}", tools=[])
        said = await run(name, prompt=f"work {name}", tools=["shell", own], state=[board], output=list[str])
        assert said == [name]
        expected["marks"].append(f"{name}-agent")

    async def fan_out(name):
        gate = asyncio.Semaphore(2)
        async def one(token, note):
            async with gate:
                await random.choice([command, mark, agent])(f"{name}.{token.name}")
        await asyncio.gather(*(one(*each) for each in {(Token(n), None) for n in range(4)}))

    async def race(name):
        tasks = [asyncio.create_task(run(prompt=f"plain {name}.{n}", tools=[])) for n in range(3)]
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        await mark(f"{name}-{done.pop().result()}")

    async def time_out(name):
        try:
            async with asyncio.timeout(0.05):
                await run(prompt=f"stall {name}")
        except TimeoutError:
            await files.append("appends", f"{name}\\n")
            expected["appends"].append(name)

    async def steer(name):
        handle = await spawn(prompt=f"listen {name}", tools=["glob"], max_steps=10**6)
        await handle.pause()
        await handle.notify("first")
        await handle.resume()
        await command(name)
        await handle.notify("second")
        assert await handle.result() == "first second"

    @program
    async def waits(name: str) -> None:
        try:
            await mark(await anext(inbox()))
            await sleep(1000)
        finally:
            await command(f"{name}-finally")

    async def cancel(name):
        handle = await spawn(waits(name))
        await handle.notify(f"{name}-mail")
        await board.wait_until(lambda b: f"{name}-mail" in b.marks)
        await sleep(0.01)
        await handle.cancel()
        if f"{name}-mail" not in expected["marks"]:
            expected["marks"].append(f"{name}-mail")

    @program
    async def nested(name: str, kinds: list[int]) -> None:
        parts = [fan_out, race, time_out, steer, cancel, agent]
        await asyncio.gather(*(parts[kind](f"{name}.{n}") for n, kind in enumerate(kinds)))
        await checkpoint(name)

    @program
    async def main(plan: list[list[int]]) -> dict:
        for number, kinds in enumerate(plan):
            await run(nested(f"p{number}", kinds), budget=1000)
        return expected | {"stored": (await board.get()).marks}
"""


def script(seen):
    kind, name = seen.prompt.split()
    if kind == "stall":
        return Reply("never", stall=True)
    if kind == "plain":
        return Reply(name, delay=0.01)
    if kind == "listen":
        heard = seen.users[1:]
        return (
            " ".join(heard) if "second" in heard else Reply(call("glob", pattern=f"{seen.turn}"), delay=0.02)
        )
    patch = [{"op": "add", "path": "/marks/-", "value": f"{name}-agent"}]
    turns = [
        [call("shell", command=f"echo {name}-shell >> effects"), call("own", turn=0)],
        call("state", name="board", patch=patch),
        finish([name]),
    ]
    return Reply(*turns[seen.turn] if seen.turn == 0 else [turns[seen.turn]], delay=0.005)


def crash_and_resume(project, server, seed, kills):
    """Returns how many kills landed before the run ended."""
    chance = random.Random(seed)
    plan = [[chance.randrange(6) for _ in range(3)] for _ in range(max(2, kills // 2))]
    server.script = script
    project.write("main", PROGRAM)
    process = project.start("run", "main", f"plan={plan}", "--id", "crash", "--json", "--budget", "none")
    landed = 0
    while landed < kills and _wait_for_a_moment(project, process, chance):
        process.send_signal(chance.choice([signal.SIGKILL] * 4 + [signal.SIGTERM]))
        landed += project.finish(process).code != 0
        process = project.start("resume", "crash", "--json")
    _check(project, server, project.finish(process).result)
    return landed


def _wait_for_a_moment(project, process, chance):
    """Counted in rows, so that it falls inside the work on any machine; now and then, during start-up."""
    if project.rows("crash", "run_start") and chance.random() < 0.2:
        time.sleep(chance.uniform(0, 0.5))
    else:
        target = len(project.rows("crash")) + chance.randint(1, 80)
        while process.poll() is None and len(project.rows("crash")) < target:
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(chance.uniform(0.005, 0.03))
    return process.poll() is None


def _check(project, server, result):
    def lines(name):
        path = project.path / name
        return Counter(path.read_text().split() if path.exists() else [])

    effects = lines("effects")
    assert max(effects.values(), default=1) == 1, effects
    assert set(result["sure"]) <= set(effects)
    assert lines("appends") == Counter(result["appends"])
    assert Counter(result["stored"]) == Counter(result["marks"]) == Counter(set(result["marks"]))
    # The server may see a request again only if its answer never came whole.
    asked = Counter((seen.prompt, seen.turn) for seen in server.requests)
    unconfirmed = sum(b'"usage"' not in row.data for row in project.rows("crash", "model_call"))
    assert sum(asked.values()) - len(asked) <= unconfirmed
    latest = {}
    for seen in server.requests:
        assert seen.turn >= latest.get(seen.prompt, 0), seen.prompt
        latest[seen.prompt] = seen.turn
    assert project.record("crash").cost >= server.billed
