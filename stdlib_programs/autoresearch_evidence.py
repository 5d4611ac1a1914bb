"""Decides from measurements whether a change is a gain or noise. It runs nothing itself.

An idea is measured once, and compared with the latest runs at the best version's level. One that looks
better is measured again in pairs with the best, so that drift hits both alike. Each pair adds to a score (a
sequential probability ratio test) until that is high or low enough. benchmarks/noise.py counts the errors.
"""

import math
import statistics
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from itertools import pairwise

Measure = Callable[[str], Awaitable[float]]
"""Runs a commit, and returns its metric."""

BASELINE_RUNS, MAX_PAIRS, HOLDOUT_PAIRS = 5, 6, 3
EXACT_RUNS, EXACT_DIGITS = 3, 4
"""So many equal runs show that there is no noise, unless the metric has fewer digits: those tie by chance."""
RECENT_RUNS, RECENT_STEPS = 3, 30
STALE_AFTER = 2
"""Clear losers in a row after which the best is run again, because the machine may have slowed."""
TRIM = 4
"""A step of more than so many median steps is an outlier."""
MAX_SPREAD = 1.2
"""A spread of levels above so many times the noise comes from the ideas themselves."""
FINAL_PAIRS = {5: 2.776, 8: 2.365, 15: 2.145}
"""Each number of pairs with Student's t for 95%. The next is used while they show no gain."""

# These are in standard deviations of one run.
PROMISING = 1.15
WITHIN_NOISE = 2.0
FAR_WORSE = 3.0
"""Such a run may have been disturbed, so the idea gets a second."""
OUTLIER = 3.5
"""No pair counts for more than this, so one disturbed run decides nothing."""
HURDLE = 1.3
"""What each pair must gain to raise the score."""
SLACK = 2.2
"""How far the luckiest of a few runs may be from the others."""
ACCEPT, REJECT = 2.45, -1.1
WORSE_ON_HOLDOUT = -1.4


@dataclass(frozen=True)
class Comparison:
    wins: bool
    value: float
    gain: float
    """Over the best version. It is negative for a loss."""
    near_miss: bool = False
    pairs: list[tuple[float, float]] = field(default_factory=list)
    """Fresh runs of the best and of the change."""


@dataclass(frozen=True)
class Gain:
    baseline: float
    best: float
    gain: float
    interval: tuple[float, float]
    """95% confidence."""
    pairs: int


@dataclass
class Evidence:
    """What is known of one metric."""

    measure: Measure
    lower_is_better: bool
    min_gain: float = 0
    least_noise: float = 0
    """For a metric that is known to have some, though its runs may tie."""
    runs: list[float] = field(default_factory=list)
    """Of the best version."""
    steps: list[float] = field(default_factory=list)
    """Differences between one run and the next of the same version. Slow drift hardly shows in them."""
    levels: list[float] = field(default_factory=list)
    """Those runs, and the runs of ideas that changed little. They show drift at no cost."""
    losers_in_a_row: int = 0

    @property
    def best(self) -> float:
        return statistics.median(self.runs[-RECENT_RUNS:])

    @property
    def level(self) -> float:
        """What the best version would measure now."""
        return statistics.median(self.levels[-RECENT_RUNS:])

    @property
    def noise(self) -> float:
        """The standard deviation of one run."""
        return max(deviation(self.steps[-RECENT_STEPS:]), self.least_noise)

    def gain(self, old: float, new: float) -> float:
        # To 12 digits, or 1.0 - 0.99 would be more than 0.01.
        return float(f"{old - new if self.lower_is_better else new - old:.12g}")

    def is_promising(self, value: float) -> bool:
        # A few runs may overstate the noise, and then nothing is run again to correct it. Levels keep coming.
        spread = deviation(steps_of(self.levels[-RECENT_STEPS:])) if len(self.levels) > BASELINE_RUNS else 0
        noise = min(spread, MAX_SPREAD * self.noise) or self.noise
        return self.gain(self.level, value) > self.min_gain + PROMISING * noise

    def may_be_rounding(self, value: float) -> bool:
        """Runs of a coarse metric can tie by chance, and then a step in its last digit proves nothing."""
        step = min(1, last_digit(self.best), last_digit(value))
        return digits(self.best) < EXACT_DIGITS and abs(self.best - value) < 1.5 * step

    def is_far_worse(self, value: float) -> bool:
        return self.gain(self.level, value) < -FAR_WORSE * self.noise

    async def learn(self, baseline: str, first: float) -> None:
        self.runs = [first]
        while len(self.runs) < (BASELINE_RUNS if self.noise or digits(first) < EXACT_DIGITS else EXACT_RUNS):
            await self.run_best(baseline)
        # One outlier spoils two steps, which among so few would pass for noise.
        middle = statistics.median(self.runs)
        limit = 2 * TRIM * statistics.median(abs(run - middle) for run in self.runs) or math.inf
        self.runs = [run for run in self.runs if abs(run - middle) <= limit]
        self.steps = steps_of(self.runs)
        self.levels = list(self.runs)

    async def run_best(self, best: str) -> float:
        value = await self.measure(best)
        self.steps.append(value - self.runs[-1])
        self.runs.append(value)
        self.levels.append(value)
        self.losers_in_a_row = 0
        return value

    async def run_pair(self, best: str, change: str, number: int) -> tuple[float, float]:
        """They take turns to go first."""
        if number % 2:
            new = await self.measure(change)
            return await self.run_best(best), new
        return await self.run_best(best), await self.measure(change)

    async def compare(self, best: str, change: str, first: float) -> Comparison:
        """`first` only selects a change for the test, and is no part of it: it may have been lucky."""
        if not self.noise:
            gain = self.gain(self.best, first)
            if gain > self.min_gain and self.may_be_rounding(first):
                return await self.confirm(best, change)
            return Comparison(gain > self.min_gain, first, gain, near_miss=0 < gain <= self.min_gain)
        if self.is_far_worse(first) and not (self.losers_in_a_row or self.is_promising(first)):
            again = await self.measure(change)
            first = again if self.gain(first, again) > WITHIN_NOISE * self.noise else first
        self.losers_in_a_row = self.losers_in_a_row + 1 if self.is_far_worse(first) else 0
        if self.losers_in_a_row >= STALE_AFTER and self.is_far_worse(await self.run_best(best)):
            self.levels = self.runs[-1:]  # It is the machine that has slowed.
        if self.is_promising(first):
            return await self.confirm(best, change)
        gain = self.gain(self.level, first)
        if abs(gain) <= FAR_WORSE * self.noise:
            self.levels.append(first)
        return Comparison(False, first, gain, near_miss=gain > -WITHIN_NOISE * self.noise)

    async def confirm(self, best: str, change: str) -> Comparison:
        pairs: list[tuple[float, float]] = []
        score = 0.0
        while REJECT < score < ACCEPT and len(pairs) < MAX_PAIRS:
            pairs.append(await self.run_pair(best, change, len(pairs)))
            if len(pairs) > 1:
                self.steps.append(pairs[-1][1] - pairs[-2][1])
            score = self.score(pairs)
        gain = statistics.median(self.gain(*pair) for pair in pairs)
        wins = score >= (ACCEPT if len(pairs) < MAX_PAIRS else ACCEPT / 2)
        value = statistics.median(new for _, new in pairs)
        return Comparison(wins, value, gain, not wins and gain > -WITHIN_NOISE * self.noise, pairs)

    def score(self, pairs: list[tuple[float, float]]) -> float:
        noise, score = self.noise or math.ulp(1), 0.0
        for old, new in pairs:
            # Beating a disturbed run proves nothing, so a gain is bounded by the other late ones.
            bound = min(self.gain(run, new) for run in self.levels[-len(pairs) - 2 :]) + SLACK * noise
            size = (min(self.gain(old, new), bound) - self.min_gain) / noise
            # A great loss, after a promising first run, is more likely an outlier than the truth.
            score += min(size, OUTLIER) - HURDLE if size > -OUTLIER else REJECT / 2
        return score

    async def holds(self, best: str, change: str) -> Comparison:
        """The change wins here unless it is worse by more than the noise."""
        if not self.noise:
            value = await self.measure(change)
            return Comparison(self.gain(self.best, value) >= 0, value, self.gain(self.best, value))
        pairs = [await self.run_pair(best, change, number) for number in range(HOLDOUT_PAIRS)]
        gain = statistics.median(self.gain(*pair) for pair in pairs)
        value = statistics.median(new for _, new in pairs)
        return Comparison(gain > WORSE_ON_HOLDOUT * self.noise, value, gain, pairs=pairs)

    def adopt(self, winner: Comparison) -> None:
        """The change is now the best."""
        runs = [new for _, new in winner.pairs] or [winner.value]
        # The noise of a timing shrinks with it, and that of a score need not. The winner's runs say which.
        ratio = winner.value / self.best if self.best else 1
        own = deviation(steps_of(runs))
        if ratio > 0 and (own < self.noise * math.sqrt(ratio)) == (ratio < 1):
            self.steps = [step * ratio for step in self.steps]
        self.runs, self.levels, self.losers_in_a_row = runs, list(runs), 0

    async def final_gain(self, baseline: str, best: str) -> Gain:
        """From fresh runs, since those that chose the winners flatter them."""
        pairs = [(await self.measure(baseline), await self.measure(best))]
        if not self.noise and pairs[0][1] == self.best:
            gain = self.gain(*pairs[0])
            return Gain(*pairs[0], gain, (gain, gain), 1)
        for count, t_value in FINAL_PAIRS.items():
            while len(pairs) < count:
                if len(pairs) % 2:
                    new = await self.measure(best)
                    pairs.append((await self.measure(baseline), new))
                else:
                    pairs.append((await self.measure(baseline), await self.measure(best)))
            found = self.estimate(pairs, t_value)
            if found.interval[0] > 0:
                break
        return found

    def estimate(self, pairs: list[tuple[float, float]], t_value: float) -> Gain:
        # A busy machine stretches both runs of a pair by a factor, so ratios vary less than differences.
        is_positive = min(map(min, pairs)) > 0
        scaled = [(math.log(old), math.log(new)) for old, new in pairs] if is_positive else pairs
        old, new = (statistics.fmean(side) for side in zip(*scaled, strict=True))
        margin = (
            t_value * statistics.stdev(second - first for first, second in scaled) / math.sqrt(len(pairs))
        )
        before, after, *ends = (
            math.exp(value) if is_positive else value for value in (old, new, new - margin, new + margin)
        )
        low, high = sorted(self.gain(before, end) for end in ends)
        return Gain(before, after, self.gain(before, after), (low, high), len(pairs))


def digits(value: float) -> int:
    return len(f"{abs(value):.11e}".partition("e")[0].replace(".", "").rstrip("0"))


def last_digit(value: float) -> float:
    """Its place, such as 0.01 for 1.25."""
    return 10.0 ** (int(f"{value:.11e}".partition("e")[2]) - max(digits(value), 1) + 1)


def steps_of(runs: list[float]) -> list[float]:
    return [later - earlier for earlier, later in pairwise(runs)]


def deviation(steps: list[float]) -> float:
    """The standard deviation of runs that differ by these steps. Outliers are left out."""
    sizes = [abs(step) for step in steps]
    if not any(sizes):
        return 0
    # A coarse metric often ties, and then its median step is zero.
    limit = TRIM * statistics.median(sizes) or max(sizes)
    return math.sqrt(statistics.fmean(size**2 for size in sizes if size <= limit) / 2)
