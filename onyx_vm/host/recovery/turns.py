"""In a retry: recorded results go back one at a time and in their first order.

Each waits until the guest is at rest, so that the program meets them as it did before.
"""

import heapq
import itertools
from collections.abc import Awaitable, Callable

from onyx_vm.host.context import Context
from onyx_vm.host.step import Step
from onyx_vm.model.protocol import Body

Action = Callable[[], Awaitable[None] | None]


class Turns:
    def __init__(self, context: Context, when_none_is_left: Callable[[], None]) -> None:
        self._context, self._when_none_is_left = context, when_none_is_left
        self.position = 0
        """The `seq`, in the earlier run, of the last turn."""
        self.due: list[tuple[int, int, Step[Body] | None, Action]] = []
        self._order = itertools.count()
        self._is_busy = False

    def add(self, seq: int, step: Step[Body] | None, action: Action) -> None:
        """It is skipped if `step` has ended by then. Nothing begins before `schedule`."""
        heapq.heappush(self.due, (seq, next(self._order), step, action))

    def schedule(self) -> None:
        if not self._is_busy:
            self._is_busy = True
            self._context.guests.when_idle(self._advance)

    def _advance(self) -> None:
        if self.due:
            self.position, _, step, action = heapq.heappop(self.due)
            self._context.scheduler.in_background(self._act(step, action), step)
        else:
            self._is_busy = False
            self._when_none_is_left()

    async def _act(self, step: Step[Body] | None, action: Action) -> None:
        if (step is None or step.name in self._context.scheduler.steps) and (waiting := action()):
            await waiting
        self._is_busy = False
        self.schedule()
