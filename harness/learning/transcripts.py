"""Where the passes read what agents did. The harness keeps no log of its own."""

from typing import NamedTuple, Protocol

from harness.loop.tokens import clip
from harness.messages import Assistant, Message, User

TASK_CHARS = 200

Offsets = dict[str, int]


class Said(NamedTuple):
    conversation: str
    message: Message


class Transcripts(Protocol):
    """The append-only conversations of one project."""

    async def read(self, agent: str, offsets: Offsets, limit: int) -> tuple[list[Said], Offsets]:
        """The agent's first `limit` messages after `offsets`, and the offsets after those.

        {} is the start. The cost should be that of what is new.
        """


def turns(batch: list[Said]) -> int:
    return sum(isinstance(said.message, User | Assistant) for said in batch)


def tasks(batch: list[Said]) -> list[str]:
    asked = (message for _, message in batch if isinstance(message, User) and message.kind != "reminder")
    return [" ".join(message.text.split())[:TASK_CHARS] for message in asked]


def render(batch: list[Said], tokens: int) -> str:
    """Conversations one after another, in about `tokens`. Long messages lose their middle."""
    conversations: dict[str, list[str]] = {}
    for conversation, message in batch:
        conversations.setdefault(conversation, []).append(clip(_line(message), tokens // len(batch)))
    return "\n\n".join(
        "\n".join([f"=== conversation {number} ===", *lines])
        for number, lines in enumerate(conversations.values(), 1)
    )


def _line(message: Message) -> str:
    if isinstance(message, User):
        return f"{'reminder' if message.kind == 'reminder' else 'user'}: {message.text}"
    if isinstance(message, Assistant):
        calls = (f"[calls {call.name} {call.arguments}]" for call in message.calls)
        return " ".join(filter(None, ["agent:", message.text, *calls]))
    return f"{message.name} {'FAILED' if message.is_error else 'returned'}: {message.text}"
