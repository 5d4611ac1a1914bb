import random
from collections import Counter
from decimal import Decimal

import pytest
from support.server import Failure, Reply, Usage, call

from onyx_vm.service import Clock, Onyx, Surroundings

TREE = """
    @program
    async def main(path: str, budget: float | None, children: list[dict]) -> None:
        async def child(node):
            try:
                if node["children"]:
                    await run(main(**node), budget=node["budget"])
                else:
                    await run(prompt=node["path"], budget=node["budget"], tools=["glob"])
            except OrchestrationError:
                pass
        await asyncio.gather(*map(child, children))
"""


def random_tree(chance, path, limits, depth=0):
    budget = (
        chance.choice([None, round(chance.uniform(0.005, 0.2), 3)]) if depth else chance.choice([0.1, 0.5])
    )
    if budget:
        limits[path] = Decimal(str(budget))
    count = chance.randint(2, 4) if depth == 0 or (depth < 3 and chance.random() < 0.6) else 0
    children = [random_tree(chance, f"{path}{n}", limits, depth + 1) for n in range(count)]
    return {"path": path, "budget": budget, "children": children}


@pytest.mark.anyio
@pytest.mark.parametrize("seed", range(12))
async def test_what_the_server_billed_never_passes_any_budget(project, server, home, seed):
    chance, limits, billed = random.Random(seed), {}, Counter()
    tree = random_tree(chance, "r", limits)
    server.prices = prices = (chance.choice([1, 3, 10]), chance.choice([5, 15, 60]))
    server.configure(home, max_output=chance.choice([500, 4000]))

    def script(seen):
        if chance.random() < 0.1:
            return Failure(chance.choice([400, 500]), headers={"retry-after": "0"})
        usage = Usage(
            len(seen.raw) // 4, chance.choice([seen.max_output, chance.randint(1, seen.max_output)])
        )
        for length in range(1, len(seen.prompt) + 1):
            billed[seen.prompt[:length]] += (
                Decimal(usage.input * prices[0] + usage.output * prices[1]) / 10**6
            )
        part = call("glob", pattern=f"{seen.number}") if chance.random() < 0.85 else "done"
        return Reply(part, usage=usage, delay=chance.random() / 100, cut=chance.random() < 0.05)

    server.script = script
    project.write("main", TREE)
    with Onyx(project.path) as onyx:
        outcome = await onyx.run("main", tree, budget=tree["budget"])
    assert outcome.status == "completed" or outcome.reason == "UnconfirmedCost", outcome
    assert 0 < billed["r"] == server.billed <= outcome.cost_usd <= limits["r"]
    assert {path: billed[path] for path, limit in limits.items() if billed[path] > limit} == {}


@pytest.mark.usefixtures("both_stores")
def test_200_agents_use_most_of_a_dollar(project, server):
    server.script = lambda seen: Reply("ok", usage=Usage(len(seen.raw) // 4, 600), delay=0.005)
    source = """
        @program
        async def main() -> None:
            try:
                await asyncio.gather(*(run(prompt=f"Task {n}") for n in range(200)))
            except AgentError:
                pass
    """
    done = project.run(source, "--budget", "1", "--max-agents", "200")
    assert (done.code, done.error["type"], done.error["line"]) == (1, "BudgetExceeded", 5)
    assert Decimal("0.85") <= server.billed <= 1 and server.peak > 1


@pytest.mark.usefixtures("both_stores")
def test_spending_is_for_the_current_program(project, server):
    server.script = lambda seen: Reply("ok", usage=Usage(1000, 1000, cache_read=0))
    done = project.run("""
        @program
        async def child() -> list:
            await run(prompt="b")
            return [await spending()]
        @program
        async def main() -> list:
            await run(prompt="a")
            return [*await run(child(), budget=1), await spending()]
    """)
    assert done.result == [{"spent": 0.018, "left": 0.982}, {"spent": 0.036, "left": 9.964}]


def test_a_program_that_keeps_calling_is_stopped(project, server):
    source = """
        @program
        async def stubborn() -> None:
            while True:
                await asyncio.gather(run(prompt="Go"), return_exceptions=True)
        @program
        async def main() -> None:
            try:
                await run(stubborn(), budget=0)
            except BudgetExceeded:
                await checkpoint("only the child was stopped")
            while True:
                try:
                    await run(prompt="Go")
                except Exception:
                    pass
    """
    server.script = lambda seen: Reply("ok", usage=Usage(1, 16_000))
    done = project.run(source, "--budget", "0.2")
    assert done.error["type"] == "BudgetExceeded" and "only the child" in done.err and server.count <= 2


@pytest.mark.anyio
async def test_a_daily_rate_waits_and_survives_restart(project, server):
    class Skipping(Clock):
        skipped = 0.0

        def now(self):
            return super().now() + self.skipped

        async def sleep_until(self, deadline):
            self.skipped += max(0, deadline - self.now())

    clock, times = Skipping(), []

    def script(seen):
        times.append(clock.now())
        return Reply("ok", usage=Usage(1, 16_000))

    server.script = script
    project.write(
        "main",
        """
        @program
        async def main(left: int = 5) -> None:
            await run(prompt="Go", tools=[])
            if left > 1:
                await restart(left=left - 1)
        """,
    )
    with Onyx(project.path) as onyx:
        started = await onyx.start(onyx.launch("main", budget="0.5/day"), Surroundings(clock=clock))
        outcome = await started.outcome()
    assert (outcome.status, outcome.cost_usd) == ("completed", server.billed)
    assert times[1] - times[0] < 3600
    assert all(later - earlier >= 86_399 for earlier, later in zip(times, times[2:], strict=False))
