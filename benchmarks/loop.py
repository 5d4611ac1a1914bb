"""CPU that the agent loop itself takes, with a model that answers at once and no HTTP."""

import asyncio
import itertools
import time
from collections.abc import AsyncGenerator

from harness import Agent, Model, TextDelta, Usage, tool
from harness.messages import Assistant, Text, ToolCall
from harness.providers.base import Provider, Request


class Instant(Provider):
    def __init__(self, rounds: int, deltas: int) -> None:
        self.rounds, self.deltas, self.numbers = rounds, deltas, itertools.count()

    async def stream(self, request: Request) -> AsyncGenerator[TextDelta | Assistant, None]:
        number = next(self.numbers)
        for _ in range(self.deltas):
            yield TextDelta("word ")
        call = ToolCall(f"call_{number}", "page", f'{{"number": {number}}}')
        yield Assistant(
            (call if number < self.rounds else Text("done"),), "bench/model", usage=Usage(100, 10)
        )

    async def validate_auth(self) -> None:
        """There is no key."""


@tool(read_only=True)
async def page(number: int) -> str:
    """A kilobyte of text."""
    return "x" * 1_000


async def microseconds(*, agents: int = 1, rounds: int = 0, deltas: int = 0) -> float:
    started = time.process_time()
    for _ in range(agents):
        model = Model("bench/model", Instant(rounds, deltas))
        await Agent(model, tools=[page], max_steps=rounds + 1).run("go")
    return (time.process_time() - started) * 1e6


async def main() -> None:
    for rounds in (500, 5_000):
        print(f"loop, a round at {rounds} rounds: {await microseconds(rounds=rounds) / rounds:.0f} µs")
    print(f"loop, a streamed delta: {await microseconds(deltas=200_000) / 200_000:.2f} µs")
    print(f"loop, an agent of one reply: {await microseconds(agents=2_000) / 2_000:.0f} µs")


if __name__ == "__main__":
    asyncio.run(main())
