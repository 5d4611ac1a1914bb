"""One model call: metered, and made again while a wait, another model or a smaller request can help."""

import asyncio
import functools
import itertools
import random
import time
from collections.abc import AsyncGenerator, Callable, Sized
from contextlib import aclosing
from dataclasses import dataclass, field, replace
from typing import Literal

from harness.errors import ProviderError
from harness.events import Retry, TextDelta
from harness.loop.context import fixed_size
from harness.loop.fallbacks import TRIES, Fallbacks
from harness.loop.omissions import Search, without
from harness.loop.tokens import entry_size
from harness.messages import Assistant, Usage, User
from harness.meter import Meter, Reservation
from harness.providers.base import Model, Omissions, Request
from harness.session import Session

FIRST_DELAY, LONGEST_DELAY = 0.5, 30.0
MOST_ATTEMPTS = 16
"""Attempts are limited too, since a server that keeps saying "retry at once" never uses up the time."""
SUSPECT_AFTER, PROBES = 4, 4
"""After so many server faults in a row, a request takes turns with so many tiny ones. One turn would prove
nothing about a server that fails at random."""
_MOST_REBUILDS = 3
_SERVER_FAULTS = (500, 502, 504)

Purpose = Literal["turn", "compaction", "probe"]
Prepare = Callable[[], tuple[Request, int]]
"""Builds an attempt's request, and gives the upper bound of its input tokens."""


def back_off(attempt: int) -> float:
    return float(min(FIRST_DELAY * 2 ** (attempt - 1), LONGEST_DELAY)) * random.uniform(0.5, 1)


@dataclass(frozen=True)
class Caller:
    model: Model
    meter: Meter
    session: Session
    retry_seconds: float
    may_probe: bool = field(default=True, kw_only=True)
    """False for a provider that can send only the request that it was prepared for."""

    async def ask(
        self, prepare: Prepare, purpose: Purpose, *, inbox: Sized = (), attempts: int = MOST_ATTEMPTS
    ) -> AsyncGenerator[TextDelta | Retry | Assistant, None]:
        """The reply comes last, straight after its reservation is settled."""
        call = _Call(self.model, attempts, self.retry_seconds)
        for attempt in itertools.count(1):
            await call.model.throttle.wait()
            model, request, reservation = await self._reserve(call, prepare, purpose, inbox)
            # A probe of a model whose reasoning has no limit could be neither quick nor cheap.
            if request.has_fallback and purpose != "probe" and not model.price.extra_output:
                request.stalls = functools.partial(self._stalls, call.model)
            reply: Assistant | None = None
            began = time.monotonic()
            try:
                async with aclosing(model.provider.stream(request)) as events:
                    async for event in events:
                        if isinstance(event, Assistant):
                            reply = event
                        else:
                            yield event
                if reply is None:
                    raise ProviderError("retry", f"{model.name} sent no reply.", rejected=False)
            except ProviderError as error:
                reservation.settle(Usage() if error.rejected else request.used)
                again = call.recover(request, error, time.monotonic() - began)
                if self.may_probe and call.is_suspect(is_last=again is None):
                    again = await self._after_a_probe(call, error) or again
                if again is None:
                    raise call.explain(error) from None
                delay, reason = again
                yield Retry(attempt, delay, reason)
                await asyncio.sleep(delay)
            except BaseException:
                reservation.settle(reply.usage if reply else request.used)
                raise
            else:
                reservation.settle(reply.usage or request.used)
                call.succeeded(request)
                yield reply
                return

    async def _after_a_probe(self, call: "_Call", error: ProviderError) -> tuple[float, str] | None:
        """Tells an outage, for which it gives None, from one request that breaks the server.

        No resume could mend that one, so it ends as a bad request.
        """
        if call.probes_passed == PROBES:
            advice = "It always fails on this request, though it answers others. Change the prompt or model."
            raise ProviderError("bad_request", f"{error}\n{advice}", rejected=error.rejected) from None
        if await self._probe(call.model):
            call.probes_passed = 0
            return None
        call.probes_passed += 1
        return min(error.retry_after or back_off(SUSPECT_AFTER), LONGEST_DELAY), str(error)

    async def _stalls(self, model: Model) -> bool:
        """A model that is busy reasoning about one request still begins its reply to a tiny one."""

        async def probe_is_lost() -> bool:
            error = await self._probe(model, hurried=True)
            return error is not None and error.kind == "retry" and error.status is None

        return await model.health.stalling.fails(probe_is_lost)

    async def _probe(self, model: Model, *, hurried: bool = False) -> ProviderError | None:
        """Makes a tiny request. A `hurried` one is left as soon as it stalls."""

        async def always() -> bool:
            return True

        def prepare() -> tuple[Request, int]:
            message = User("Reply with: ok")
            request = Request("", [message], max_output=16, has_fallback=hurried, stalls=always)
            return request, fixed_size("").plus(entry_size(message)).ceiling

        try:
            async for _ in replace(self, model=replace(model, fallbacks=())).ask(
                prepare, "probe", attempts=1
            ):
                pass
        except ProviderError as error:
            return error
        return None

    async def _reserve(
        self, call: "_Call", prepare: Prepare, purpose: Purpose, inbox: Sized
    ) -> tuple[Model, Request, Reservation]:
        """Waiting for money, or in a pause, can take long: steering that comes meanwhile is included."""
        rebuilds = 0
        while True:
            request, input_tokens = prepare()
            request, model = call.fit(request), call.model
            request.most_input = input_tokens
            model = model.route(model, request) if model.route else model
            reservation = await self.meter.reserve(model, input_tokens, request.max_output, purpose)
            try:
                await self.session.sync()
            except BaseException:
                reservation.settle(Usage())
                raise
            if not inbox or rebuilds == _MOST_REBUILDS:
                request.max_output = reservation.max_output
                return model, request, reservation
            reservation.settle(Usage())
            rebuilds += 1


class _Call:
    """Where the attempts of one call have got to: which model is asked, and what is left out for it."""

    def __init__(self, model: Model, attempts: int, seconds: float) -> None:
        self._fallbacks = Fallbacks(model) if model.fallbacks else None
        self.model = self._fallbacks.model if self._fallbacks else model
        self._attempts, self._seconds_left = attempts, seconds
        self.probes_passed = 0
        self._failures = self._faults_in_a_row = 0
        self._suspect_after = max(SUSPECT_AFTER, TRIES * (1 + len(model.fallbacks)))
        self._searches: dict[str, Search] = {}

    def fit(self, request: Request) -> Request:
        if self._fallbacks:
            request.max_output = min(request.max_output, self.model.max_output)
            request.has_fallback = self._fallbacks.has_another
        search = self._searches.get(self.model.name)
        omitted = search.omitted if search else request.conversation.omitted.get(self.model.name)
        return without(request, omitted) if omitted else request

    def recover(self, request: Request, error: ProviderError, took: float) -> tuple[float, str] | None:
        """How long to wait before the next attempt, and why there is one. None if there is none."""
        name = self.model.name
        if error.kind == "bad_request":
            search = self._searches.get(name) or Search(request.conversation.omitted.get(name, Omissions()))
            self._searches[name] = search
            if change := search.narrow(request, error):
                return 0, f"Asking again {change}. {error}"
        self._failures += 1
        if error.kind == "retry" and error.status in _SERVER_FAULTS:
            self._faults_in_a_row += 1
        else:
            self._faults_in_a_row = self.probes_passed = 0
        delay = back_off(self._failures) if error.retry_after is None else max(error.retry_after, 0.0)
        if self._fallbacks and not self.probes_passed:
            is_fresh = self._fallbacks.move_on(error, took, delay)
            self.model = self._fallbacks.model
            if is_fresh:
                return 0, f"Falling back to {self.model.name}. {error}"
        self._seconds_left -= delay
        if error.kind != "retry" or self._failures >= self._attempts or self._seconds_left < 0:
            return None
        return delay, str(error)

    def is_suspect(self, *, is_last: bool) -> bool:
        """Whether the last fault may be this request's own. In an outage, that is asked again at the end."""
        if not self._faults_in_a_row or self._attempts < MOST_ATTEMPTS:
            return False
        return is_last or self.probes_passed > 0 or self._faults_in_a_row == self._suspect_after

    def succeeded(self, request: Request) -> None:
        self.model.health.avoid_until = 0
        if search := self._searches.get(self.model.name):
            request.conversation.omitted[self.model.name] = replace(search.omitted, output_over=None)

    def explain(self, error: ProviderError) -> ProviderError:
        return self._fallbacks.explain(error) if self._fallbacks else error
