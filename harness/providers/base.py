"""What the loop knows of a model. Everything particular to a vendor stays behind these names."""

from __future__ import annotations

import asyncio
import math
import os
import time
from collections.abc import AsyncGenerator, Awaitable, Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, Protocol

from harness.config import Api
from harness.events import TextDelta
from harness.messages import Assistant, CacheMarks, Image, Message, Usage
from harness.prices import Price
from harness.providers.prefixes import Prompts
from harness.providers.silence import SharedTest, Test

if TYPE_CHECKING:
    from harness.providers.history import EncodedHistory


class ToolSpec(Protocol):
    """What a model is told of a tool."""

    @property
    def name(self) -> str: ...
    @property
    def description(self) -> str: ...
    @property
    def schema(self) -> dict[str, Any]: ...


@dataclass(frozen=True)
class Omissions:
    """What a model has refused of a conversation, and is no longer sent."""

    images: frozenset[Image] = frozenset()
    tools: frozenset[str] = frozenset()
    temperature: bool = False
    output_over: int | None = None
    """An output limit for one call, under which it fits the account's tokens for a minute."""


@dataclass
class Conversation:
    """Ties one agent's requests together. `id` is the vendor's cache key, unless a shared one is found."""

    id: str = field(default_factory=lambda: os.urandom(16).hex())
    waiting: Callable[[], Prompts] = field(default=Prompts, repr=False, compare=False)
    """The first prompts of the agents like this one that are at work or about to be, its own included."""
    is_compared: bool = field(default=False, init=False, repr=False, compare=False)
    omitted: dict[str, Omissions] = field(default_factory=dict, init=False, repr=False, compare=False)
    """By the name of the model."""
    encoded: EncodedHistory | None = field(default=None, init=False, repr=False, compare=False)


@dataclass
class Request:
    system: str
    messages: Sequence[Message]
    tools: Sequence[ToolSpec] = ()
    max_output: int = 16_000
    effort: str | None = None
    schema: dict[str, Any] | None = None
    """Constrains the reply where the server can. Not all can, so the prompt should show it too."""
    conversation: Conversation = field(default_factory=Conversation)
    temperature: float | None = None
    most_input: int = 0
    """An upper bound of its input tokens, if one is known."""
    has_fallback: bool = False
    """Another model can take over, so a server that is down is not waited for."""
    stalls: Test | None = None
    """With a fallback, asked when only headers have come: whether the model does that to any request."""
    long_cache: bool = False
    """Its reservation allows for cache entries with the long lifetime."""
    cache: CacheMarks | None = None
    """Set by the provider. With none, Claude is asked to cache the system prompt and the whole request."""
    used: Usage | None = None
    """Set by the provider: what an attempt that ended without a reply used. None is unknown."""


class Provider(Protocol):
    def stream(self, request: Request) -> AsyncGenerator[TextDelta | Assistant, None]:
        """One attempt. The whole reply comes last, or ProviderError is raised."""

    async def complete(self, request: Request) -> Assistant:
        *_, reply = [event async for event in self.stream(request)]
        assert isinstance(reply, Assistant)
        return reply

    async def validate_auth(self) -> None:
        """Raise ProviderError if the server cannot be reached or refuses the key. Costs nothing."""


class Throttle:
    """Pauses all of a provider's callers after a rate limit, then admits them at a rising rate."""

    FIRST_GAP, WIDEST_GAP, NO_GAP, SPEED_UP = 0.1, 2.0, 0.001, 0.95

    def __init__(self) -> None:
        self._held_until = 0.0
        self._next_turn = 0.0
        self._gap = 0.0
        self._widened_at = -math.inf
        self._queue = asyncio.Lock()

    def slow(self, seconds: float) -> None:
        now = time.monotonic()
        if now >= max(self._held_until, self._widened_at + 1):  # Requests refused together count once.
            self._widened_at = now
            self._gap = min(max(self._gap * 2, self.FIRST_GAP), self.WIDEST_GAP)
        self._held_until = max(self._held_until, now + seconds)

    async def wait(self) -> None:
        if not self._gap:
            return
        async with self._queue:
            while (delay := max(self._held_until, self._next_turn) - time.monotonic()) > 0:
                await asyncio.sleep(delay)
            self._next_turn = time.monotonic() + self._gap
            self._gap = self._gap * self.SPEED_UP if self._gap > self.NO_GAP else 0.0


@dataclass
class Health:
    avoid_until: float = 0.0
    """On the monotonic clock. Until then, a list of models passes over this one."""
    stalling: SharedTest = field(default_factory=SharedTest)


@dataclass(frozen=True)
class Endpoint:
    """Where a model is served, for callers that speak to it themselves."""

    api: Api
    base_url: str
    model: str
    """The name that a request gives."""
    headers: Callable[[], Awaitable[dict[str, str]]] = field(repr=False, compare=False)
    """For one request to an API of OpenAI's other than chat: the key, and the provider's own `headers`."""


@dataclass(frozen=True)
class Model:
    name: str
    """`provider/model`"""
    provider: Provider
    context: int = 128_000
    max_output: int = 32_000
    price: Price = field(default_factory=Price)
    throttle: Throttle = field(default_factory=Throttle)
    endpoint: Endpoint | None = None
    """None for a model that runs in this process."""
    route: Callable[[Model, Request], Model] | None = None
    """Gives this model with the provider and price for one request, where those depend on the request."""
    fallbacks: tuple[Model, ...] = ()
    """Asked in turn while this one is down or out of quota."""
    health: Health = field(default_factory=Health, compare=False)
    ask_window: Callable[[], Awaitable[int]] | None = None
    """For a server that alone knows its window. `context` is a guess until it has been asked."""

    async def with_real_window(self) -> Model:
        if self.ask_window is None:
            return self
        return replace(self, context=await self.ask_window(), ask_window=None)

    @property
    def id(self) -> str:
        """The name its server knows it by."""
        return self.name.partition("/")[2]
