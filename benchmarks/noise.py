"""How often autoresearch keeps a useless idea or loses a good one, and how many runs that takes.

The decisions are the program's own code. The measurements are simulated: a time of 100 with 3% noise.
Usage: noise.py [NIGHTS [SEED]]
"""

import asyncio
import random
import sys
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass

from stdlib_programs.autoresearch_evidence import Evidence

IDEAS, GOOD_IDEAS = 20, 2
GAIN = 0.09
"""Of a good idea: three standard deviations."""


@dataclass(frozen=True)
class Machine:
    noise: float = 0.03
    drift: float = 0
    """How much slower each run is than the one before."""
    outliers: float = 0
    """The share of runs that something else slows down by 15 to 60%."""
    shifts: float = 0
    """The chance, between two ideas, that other work begins or ends. It makes runs 30% slower."""
    harm: float = 0
    """The ideas that are not good lose up to this share."""
    rounded: Callable[[float], float] = float


MACHINES = {
    "no noise": Machine(noise=0),
    "3% noise": Machine(),
    "slowing by 0.3% a run": Machine(drift=0.003),
    "speeding up by 0.3% a run": Machine(drift=-0.003),
    "1 run in 20 is an outlier": Machine(outliers=0.05),
    "slowing, with outliers": Machine(drift=0.003, outliers=0.05),
    "1 run in 3 is an outlier": Machine(outliers=1 / 3),
    "rounded to steps of 3": Machine(rounded=lambda value: 3 * round(value / 3)),
    "rounded so that most runs tie": Machine(noise=0.01, rounded=lambda value: round(value / 4)),
    "other work comes and goes": Machine(shifts=0.1),
    "other ideas lose up to 6%": Machine(harm=0.06),
    "other ideas lose up to 30%": Machine(harm=0.3),
}


async def night(machine: Machine, good_ideas: int, rng: random.Random, counts: Counter[str]) -> None:
    times, speed, is_busy = {"baseline": 100.0}, 1.0, False

    async def measure(version: str) -> float:
        nonlocal speed
        counts["runs"] += 1
        speed *= 1 + machine.drift
        disturbance = rng.uniform(1.15, 1.6) if rng.random() < machine.outliers else 1
        disturbance *= 1.3 if is_busy else 1
        return machine.rounded(times[version] * speed * disturbance * rng.gauss(1, machine.noise))

    evidence, best = Evidence(measure, lower_is_better=True), "baseline"
    await evidence.learn(best, await measure(best))
    good, runs_before = rng.sample(range(IDEAS), good_ideas), counts["runs"]
    for number in range(IDEAS):
        idea, kind = str(number), "good" if number in good else "useless"
        times[idea] = times[best] * (1 - GAIN if number in good else 1 + rng.uniform(0, machine.harm))
        if machine.shifts and rng.random() < machine.shifts:
            is_busy = not is_busy
        comparison = await evidence.compare(best, idea, await measure(idea))
        counts[kind] += 1
        if comparison.wins:
            counts[f"{kind} kept"] += 1
            evidence.adopt(comparison)
            best = idea
    counts["runs for ideas"] += counts["runs"] - runs_before
    if best != "baseline":
        counts["gain reported"] += (await evidence.final_gain("baseline", best)).interval[0] > 0


async def rates(machine: Machine, nights: int, seed: int = 1) -> tuple[float, float, float, float, float]:
    """The columns of the table. The last counts nights without a good idea that claim one."""
    rng, mixed, barren = random.Random(seed), Counter[str](), Counter[str]()
    for _ in range(nights):
        await night(machine, GOOD_IDEAS, rng, mixed)
        await night(machine, 0, rng, barren)
    both = mixed + barren
    return (
        both["useless kept"] / both["useless"],
        mixed["good kept"] / mixed["good"],
        mixed["runs for ideas"] / (nights * IDEAS),
        mixed["runs"] / (nights * IDEAS),
        barren["gain reported"] / nights,
    )


async def main(nights: int = 2000, seed: int = 2029) -> None:
    print("| Machine | Useless kept | Good kept | Runs for an idea | With first and last | False reports |")
    print("| --- | --- | --- | --- | --- | --- |")
    for name, machine in MACHINES.items():
        useless, good, runs, all_runs, false = await rates(machine, nights, seed)
        print(f"| {name} | {useless:.2%} | {good:.1%} | {runs:.1f} | {all_runs:.1f} | {false:.1%} |")


if __name__ == "__main__":
    asyncio.run(main(*map(int, sys.argv[1:])))
