"""Amounts and values, as short text."""

from decimal import Decimal

import msgspec

from harness.messages import ToolCall
from onyx_vm.model.protocol import encode

BRIEF = 200


def brief(value: object, limit: int = BRIEF) -> str:
    """On one line."""
    text = value if isinstance(value, str) else encode(value).decode()
    short = " ".join(text[: limit * 2].split())
    return short if len(short) <= limit and len(text) <= limit * 2 else short[: limit - 1] + "…"


def arguments_of(call: ToolCall) -> object:
    """Decoded, or as the model wrote them if they are no JSON."""
    try:
        return msgspec.json.decode(call.arguments)
    except (ValueError, RecursionError):
        return call.arguments


def call_text(call: ToolCall) -> str:
    arguments = arguments_of(call)
    if isinstance(arguments, dict):
        arguments = " ".join(brief(value) for value in arguments.values())
    return brief(f"{call.name} {brief(arguments)}")


def dollars(amount: Decimal) -> str:
    return f"${amount:,.2f}" if amount >= 100 else f"${amount:.4f}"


def spent(total: Decimal, unconfirmed: Decimal) -> str:
    """What is confirmed, and apart from it what is only a bound."""
    return (
        f"{dollars(total - unconfirmed)} + {dollars(unconfirmed)} unconfirmed"
        if unconfirmed
        else dollars(total)
    )


def duration(seconds: float) -> str:
    if seconds < 60:
        return f"{seconds:.1f}s"
    minutes, hours = int(seconds // 60), int(seconds // 3600)
    if not hours:
        return f"{minutes}m{int(seconds % 60):02}s"
    return f"{hours}h{minutes % 60:02}m" if hours < 48 else f"{hours // 24}d{hours % 24:02}h"


def tokens(count: int) -> str:
    if count < 1000:
        return str(count)
    return f"{count / 1e3:.1f}k" if count < 999_950 else f"{count / 1e6:.1f}M"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def files_changed(first: list[str], count: int, run: str) -> str:
    more = f" and {count - len(first):,} more" if count > len(first) else ""
    names = ", ".join(brief(path, 80) for path in first)
    return f"Changed {counted(count, 'file')}: {names}{more}. See the changes with: onyx diff {run}"
