"""Tells a server that is down from one that is slow or reasoning, for a call that has a fallback.

A slow reply may be billed, so leaving it would pay twice. Silence alone is therefore never a reason to
leave: some other request has to go unanswered too.
"""

import asyncio
import math
import time
from collections.abc import Awaitable, Callable
from typing import TypeVar

T = TypeVar("T")
Test = Callable[[], Awaitable[bool]]
"""Makes a request, and says whether the server failed it."""

SILENT_SECONDS, ANSWER_SECONDS = 5.0, 3.0


class SharedTest:
    """All the calls that wait for one server share a test and its result."""

    def __init__(self) -> None:
        self._testing = asyncio.Lock()
        self._tested_at = -math.inf
        self._failed = False

    async def fails(self, test: Test) -> bool:
        async with self._testing:
            if time.monotonic() - self._tested_at >= SILENT_SECONDS:
                self._failed = await test()
                self._tested_at = time.monotonic()
        return self._failed


async def watch(reply: Awaitable[T], is_down: Test, *, times: int = 1, stalls: Test | None = None) -> T:
    """Raises TimeoutError if `reply` is late and the server is at fault.

    `is_down` is free, so it is repeated, and must hold so many `times` in a row. `stalls` is asked once.
    """

    async def expire_at_a_fault() -> None:
        failures = times if stalls and await stalls() else int(await is_down())
        while failures < times:
            await asyncio.sleep(SILENT_SECONDS)
            failures = failures + 1 if await is_down() else 0
        limit.reschedule(0)

    watchers: list[asyncio.Task[None]] = []
    # Most pieces of a reply come at once, and a timer costs less than a task.
    timer = asyncio.get_running_loop().call_later(
        SILENT_SECONDS, lambda: watchers.append(asyncio.create_task(expire_at_a_fault()))
    )
    try:
        async with asyncio.timeout(None) as limit:
            return await reply
    finally:
        timer.cancel()
        # A test that costs money has a reservation to settle. A library may swallow one cancellation.
        while running := [task for task in watchers if task.cancel()]:
            await asyncio.wait(running, timeout=1)
