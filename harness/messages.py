"""A conversation, in one form for every provider. Sessions and journals store these as JSON."""

from decimal import Decimal
from typing import Any, Literal

from msgspec import Struct


class Usage(Struct, frozen=True, omit_defaults=True):
    """Tokens of one model call. `input` includes both cache counts, and `output` includes reasoning."""

    input: int = 0
    output: int = 0
    cache_read: int = 0
    cache_write: int = 0
    cache_write_long: int = 0
    """The part of `cache_write` that is kept for an hour, at a higher price."""
    billed: Decimal | None = None
    """Dollars, where the vendor says what it charged."""
    unconfirmed: bool = False
    """The call was cut off, and these are the most that it can have used."""


class CacheMarks(Struct, frozen=True, omit_defaults=True):
    """What a request asked the vendor's prompt cache to keep."""

    cuts: tuple[int, ...] = ()
    """Where the first prompt is cut into blocks. They stay the same for the whole conversation."""
    shared: bool = False
    """Keep the system prompt, and the prompt up to each cut, for other conversations."""
    end: bool = False
    """Keep the whole request, for the next of this conversation."""
    long: bool = False
    key: str = ""
    at: float = 0
    paused_at: float = 0
    """When it was sent, and when the conversation last paused for longer than the cache keeps it."""


class Image(Struct, frozen=True):
    media_type: str
    data: bytes


class Thinking(Struct, frozen=True, omit_defaults=True, tag="thinking"):
    text: str
    opaque: Any = None
    """The vendor's own block or signature. It goes back unchanged, and only to the model that made it."""


class Text(Struct, frozen=True, omit_defaults=True, tag="text"):
    text: str
    opaque: Any = None


class ToolCall(Struct, frozen=True, omit_defaults=True, tag="call"):
    id: str
    name: str
    arguments: str
    """JSON as the model wrote it, so it may be broken."""
    opaque: Any = None


class User(Struct, frozen=True, omit_defaults=True, tag_field="role", tag="user"):
    text: str
    images: tuple[Image, ...] = ()
    kind: Literal["task", "steering", "reminder"] = "task"
    """A reminder comes from the loop itself. Compaction keeps tasks and steering word for word."""


class Assistant(Struct, frozen=True, omit_defaults=True, tag_field="role", tag="assistant"):
    parts: tuple[Thinking | Text | ToolCall, ...]
    model: str
    """The `provider/model` that wrote it."""
    stop: Literal["end", "length", "refusal"] = "end"
    """No call of a reply that stopped for "length" or "refusal" is run."""
    usage: Usage | None = None
    """None when the server reported none: unknown, not zero."""
    cache: CacheMarks | None = None
    """Of the request that it answers."""

    @property
    def text(self) -> str:
        return "".join(part.text for part in self.parts if isinstance(part, Text))

    @property
    def calls(self) -> list[ToolCall]:
        return [part for part in self.parts if isinstance(part, ToolCall)]


Colours = tuple[tuple[int, str], ...]
"""Places in a text, in order, each with the terminal's colour code that stood there."""


class ToolResult(Struct, frozen=True, omit_defaults=True, tag_field="role", tag="tool"):
    call_id: str
    name: str
    text: str
    images: tuple[Image, ...] = ()
    is_error: bool = False
    colours: Colours = ()
    """For people. No model is sent them."""


class Summary(Struct, frozen=True, tag_field="role", tag="summary"):
    """Stands in for the session's first `covers` entries from here on. Nothing is deleted."""

    text: str
    covers: int


Message = User | Assistant | ToolResult
Entry = Message | Summary


def storable(text: str) -> str:
    """JSON encoders refuse lone surrogates, and Postgres refuses NUL."""
    return text.encode(errors="replace").decode().replace("\0", "\ufffd")
