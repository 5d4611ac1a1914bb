"""The harness's meter, over the run's budgets and journal."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Sized
from contextlib import ExitStack
from dataclasses import dataclass

from harness import meter
from harness.errors import ProviderError
from harness.messages import Assistant, Usage
from harness.providers.base import Conversation, Model
from onyx_vm.host.budget import Claim, HeldUp
from onyx_vm.host.context import Context
from onyx_vm.host.run import Run
from onyx_vm.host.step import Step
from onyx_vm.model.protocol import Body
from onyx_vm.model.records import ModelCall, ModelRequest, StopReason, Waiting, WaitReason

# These faults of a provider suspend the run. As an AgentError, a loop that catches those would burn
# through its work.
SUSPENDS = {
    "quota": StopReason.QUOTA_SPENT,
    "auth": StopReason.KEY_REFUSED,
    "retry": StopReason.PROVIDER_UNAVAILABLE,
}


class StepMeter:
    def __init__(
        self, context: Context, step: Step[Body], while_paused: Callable[[], Awaitable[None]]
    ) -> None:
        self._run, self._scheduler, self._step = context.run, context.scheduler, step
        self._budget = context.scopes.budget_of(step.name)
        self._while_paused = while_paused
        self.entries: Sized = ()
        """The agent's session, whose length is recorded with each request."""
        self.open = 0
        """Reservations not yet settled."""

    @property
    def awaits_reply(self) -> bool:
        """On a resume: whether `collect` has a call to wait for."""
        return False

    def routing(self, model: Model, conversation: Conversation) -> Model:
        """The model that an agent with this meter calls."""
        return model

    async def collect(self) -> Assistant | None:
        """On a resume: the reply to a call that outlasted the stop. No live call does."""
        return None

    async def reserve(
        self, model: Model, input_tokens: int, max_output: int, purpose: str = "turn"
    ) -> meter.Reservation:
        return await self.claim(model, input_tokens, max_output, purpose)

    async def claim(
        self, model: Model, input_tokens: int, max_output: int, purpose: str, batch: str = ""
    ) -> "Reservation":
        """`batch` is the call's id in a batch, if it will go in one."""
        run, step = self._run, self._step
        claim = Claim(self._budget, model.price, input_tokens, max_output)
        if not (purpose == "probe" and self.open):
            await self._wait_for(claim)
        # It goes beside a call in flight. If it waited, the step would seem idle and the run could stop.
        elif self._scheduler.is_paused(step.name) or not run.ledger.reserve_at_once(claim):
            raise ProviderError("quota", "No probe can be made now.")
        entries = len(self.entries)
        run.record(step, ModelRequest(model.name, claim.dollars, claim.max_output, entries, purpose, batch))
        run.began_work = True
        self.open += 1
        reservation = Reservation(run, step, model.name, claim, time.monotonic(), batch, self)
        try:
            await run.journal.sync()
        except BaseException:
            reservation.settle(Usage())
            raise
        return reservation

    async def _wait_for(self, claim: Claim) -> None:
        run, step = self._run, self._step
        # First, since a reservation that is held through a pause would block others.
        await self._while_paused()
        with ExitStack() as waiting:

            def on_wait() -> None:
                run.record(step, Waiting(WaitReason.BUDGET))
                waiting.enter_context(self._scheduler.sleeping(step))

            try:
                await run.ledger.reserve(claim, on_wait)
            except HeldUp as held_up:
                run.suspend(StopReason.UNCONFIRMED_COST, str(held_up), step)
                raise asyncio.CancelledError from None


@dataclass
class Reservation:
    run: Run
    step: Step[Body]
    model: str
    claim: Claim
    began: float
    batch: str = ""
    meter: StepMeter | None = None
    """None for one that a resume took up."""

    @property
    def max_output(self) -> int:
        return self.claim.max_output

    def settle(self, usage: Usage | None) -> None:
        claim, price = self.claim, self.claim.price
        seconds = round(time.monotonic() - self.began, 3)
        call = ModelCall(self.model, claim.dollars, claim.dollars, seconds, batch=self.batch)
        if usage and usage.unconfirmed:
            call.cost_usd = min(price.cost(usage), claim.dollars)
        elif usage:
            call.cost_usd, call.usage = price.cost(usage), usage
            if saved := price.saved_by_cache(usage):
                call.cache_saved_usd = saved
            if self.batch:
                call.batch_saved_usd = (call.cost_usd + saved) * (1 / price.share - 1)
        if self.meter:
            self.meter.open -= 1
        self.run.record(self.step, call)
        self.run.ledger.settle(claim, call.cost_usd, is_confirmed=call.usage is not None)
        self.run.save_cost()
