"""Budgets that cannot be passed.

Before a model call its worst case is reserved in every enclosing budget, and afterwards the reservation
is swapped for what it cost. So `spent + reserved <= limit` holds however many calls are in flight.
"""

import asyncio
import bisect
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from decimal import Decimal

from harness.prices import Price
from onyx_vm.errors import AgentBudgetExceeded, BudgetExceeded
from onyx_vm.host.clock import Clock
from onyx_vm.host.step import StepError
from onyx_vm.model.records import DAY, Limit

USEFUL_OUTPUT = 128
"""With room for fewer tokens than this, a call is not worth making."""
UNLIMITED = Decimal("Infinity")


class HeldUp(Exception):
    """A call would fit its budgets but for unconfirmed dollars. That suspends the run, and is no failure."""


class Budget:
    def __init__(
        self, step: str, limit: Decimal | float | None, parent: "Budget | None" = None, *, agent: bool = False
    ) -> None:
        self.step = step
        self.limit = UNLIMITED if limit is None else Decimal(str(limit))
        self.agent = agent
        self.chain: list[Budget] = [*(parent.chain if parent else ()), self]
        """From the run's budget down to this one."""
        self.spent = self.reserved = Decimal(0)
        self.unconfirmed = Decimal(0)
        """The part of `spent` that is only a bound, for calls whose usage never arrived."""

    def charge(self, dollars: Decimal, when: float) -> None:
        self.spent += dollars

    def left(self, now: float) -> Decimal:
        return self.limit - self.spent

    def ever_left(self) -> Decimal:
        """The most that waiting could make room for."""
        return self.limit - self.spent

    def next_refill(self) -> float | None:
        return None


class DailyBudget(Budget):
    """No 24 hours hold more than the limit."""

    def __init__(self, step: str, limit: Decimal | None) -> None:
        super().__init__(step, limit)
        self.recent: deque[tuple[float, Decimal]] = deque()
        self._recent_total = Decimal(0)

    def charge(self, dollars: Decimal, when: float) -> None:
        super().charge(dollars, when)
        self._recent_total += dollars
        if self.recent and when // 60 == self.recent[-1][0] // 60:
            dollars += self.recent.pop()[1]
        self.recent.append((when, dollars))

    def left(self, now: float) -> Decimal:
        while self.recent and self.recent[0][0] + DAY <= now:
            self._recent_total -= self.recent.popleft()[1]
        return self.limit - self._recent_total

    def ever_left(self) -> Decimal:
        return self.limit

    def next_refill(self) -> float | None:
        return self.recent[0][0] + DAY if self.recent else None


@dataclass
class Claim:
    budget: Budget
    price: Price
    input_tokens: int
    max_output: int
    dollars: Decimal = Decimal(0)


class Ledger:
    """Grants claims in the order they came, for each budget that holds some up."""

    def __init__(self, clock: Clock, run_id: str) -> None:
        self._clock, self._run_id = clock, run_id
        self._waiting: dict[asyncio.Future[None], Claim] = {}
        self._refill: asyncio.Task[None] | None = None

    async def reserve(self, claim: Claim, on_wait: Callable[[], object]) -> None:
        """Lowers `claim.max_output` if that is the only way. Raises if there is none."""
        if not self._waiting and self._try(claim) is None:
            return
        granted = asyncio.get_running_loop().create_future()
        self._waiting[granted] = claim
        self._grant()
        if not granted.done():
            on_wait()
        try:
            await granted
        except asyncio.CancelledError:
            if self._waiting.pop(granted, None) or granted.cancelled() or granted.exception():
                self._grant()
            else:
                self.settle(claim, Decimal(0))
            raise

    def reserve_at_once(self, claim: Claim) -> bool:
        """For a tiny claim that must not wait. It goes ahead of the queue, if there is room for it."""
        claim.dollars, now = claim.price.ceiling(claim.input_tokens, claim.max_output), self._clock.now()
        if claim.dollars and any(
            claim.dollars > each.left(now) - each.reserved for each in claim.budget.chain
        ):
            return False
        self.hold(claim)
        return True

    def hold(self, claim: Claim) -> None:
        """Reserve it, whether or not it fits. On a resume, for a call that is still under way."""
        for budget in claim.budget.chain:
            budget.reserved += claim.dollars

    def settle(self, claim: Claim, cost: Decimal, *, is_confirmed: bool = True) -> None:
        now = self._clock.now()
        for budget in claim.budget.chain:
            budget.reserved -= claim.dollars
            budget.charge(cost, now)
            if not is_confirmed:
                budget.unconfirmed += cost
        if self._waiting:
            self._grant()

    def close(self) -> None:
        if self._refill:
            self._refill.cancel()

    def _try(self, claim: Claim, queued: frozenset[Budget] | set[Budget] = frozenset()) -> Budget | None:
        """Reserve it, or return the budget that it must wait for."""
        _shrink(claim, self._run_id)
        now = self._clock.now()
        for budget in claim.budget.chain if claim.dollars else ():
            if budget in queued or claim.dollars > budget.left(now) - budget.reserved:
                return budget
        self.hold(claim)
        return None

    def _grant(self) -> None:
        queued: set[Budget] = set()
        answered = []
        for granted, claim in self._waiting.items():
            try:
                if not granted.cancelled():
                    if full := self._try(claim, queued):
                        queued.add(full)
                        if len(full.chain) > 1:
                            continue
                        self._wake_at(full.next_refill())
                        break
                    granted.set_result(None)
            except (StepError, HeldUp) as error:
                granted.set_exception(error)
            answered.append(granted)
        for granted in answered:
            del self._waiting[granted]

    def _wake_at(self, when: float | None) -> None:
        async def wake(deadline: float) -> None:
            await self._clock.sleep_until(deadline)
            self._refill = None
            self._grant()

        if when is not None and self._refill is None:
            self._refill = asyncio.create_task(wake(when))


def _shrink(claim: Claim, run_id: str) -> None:
    """Fit the claim to what is left once all other calls have settled at no cost."""

    def worst(output: int) -> Decimal:
        return claim.price.ceiling(claim.input_tokens, output)

    claim.dollars = worst(claim.max_output)
    room = min(budget.ever_left() for budget in claim.budget.chain)
    if claim.dollars <= room or not claim.dollars:
        return
    least = min(claim.max_output, USEFUL_OUTPUT)
    in_the_way = [budget for budget in claim.budget.chain if worst(least) > budget.ever_left()]
    for budget in in_the_way:
        if worst(least) > min(budget.ever_left() + budget.unconfirmed, budget.limit):
            raise _exceeded(budget, worst(least), run_id, is_own=budget.agent and budget is claim.budget)
    if in_the_way:
        raise _held_up(in_the_way[0], run_id)
    claim.max_output = bisect.bisect_right(range(claim.max_output), room, key=worst) - 1
    claim.dollars = worst(claim.max_output)


def _standing(budget: Budget) -> str:
    whose = "The run's budget" if len(budget.chain) == 1 else f"The budget of {budget.step}"
    confirmed = budget.spent - budget.unconfirmed
    text = f"{whose} is ${budget.limit.normalize():f}, of which ${confirmed:.4f} is spent"
    return f"{text} and ${budget.unconfirmed:.4f} unconfirmed" if budget.unconfirmed else text


def _larger_flag(budget: Budget) -> str:
    return Limit(budget.limit, isinstance(budget, DailyBudget)).larger_flag()


def _held_up(budget: Budget, run_id: str) -> HeldUp:
    message = (
        f"{_standing(budget)}, which leaves too little for the next model call. Unconfirmed dollars are "
        "the most that calls can have cost which were cut off before their usage came. If your provider's "
        f"bill shows that they cost little, stop counting them with `onyx resume {run_id} --write-off`."
    )
    if len(budget.chain) == 1:
        message += f" Or raise the budget with `onyx resume {run_id} {_larger_flag(budget)}`."
    return HeldUp(message)


def _exceeded(budget: Budget, needed: Decimal, run_id: str, *, is_own: bool) -> StepError:
    is_run = len(budget.chain) == 1
    remedy = (
        f"Carry on with `onyx retry {run_id} {_larger_flag(budget)}`." if is_run else "Raise its budget=."
    )
    message = f"{_standing(budget)}, and the next model call could cost ${needed:.4f}. {remedy}"
    return StepError(AgentBudgetExceeded if is_own else BudgetExceeded, message, budget.step)
