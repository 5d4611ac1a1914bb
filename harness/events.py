"""What the loop yields, in the order it happens."""

from typing import Any

from msgspec import Struct

from harness.messages import Summary, ToolCall, ToolResult


class TextDelta(Struct, tag="text_delta"):
    text: str


class ToolStart(Struct, tag="tool_start"):
    call: ToolCall


class ToolEnd(Struct, tag="tool_end"):
    call: ToolCall
    result: ToolResult


class Compaction(Struct, tag="compaction"):
    summary: Summary


class Retry(Struct, tag="retry"):
    """The text streamed since the last finished reply is void."""

    attempt: int
    delay: float
    reason: str


class Done(Struct, tag="done"):
    """Always last. `result` is the text, or what the agent's `Output.validate` returned."""

    result: Any
    steps: int
    tool_errors: int


Event = TextDelta | ToolStart | ToolEnd | Compaction | Retry | Done
