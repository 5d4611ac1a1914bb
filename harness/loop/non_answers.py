"""Recognises a last reply that is no answer: it is empty, or is a tool call written as text."""

import re
from collections.abc import Collection
from typing import Any

import msgspec

_EMPTY = "it was empty"
_CALL_AS_TEXT = "it was a tool call written as text, which does not run"

_QUOTED = re.compile(r"```.*?```|`[^`\n]+`", re.DOTALL)
_CALL_MARKUP = re.compile(
    r"<tool_call>\s*[{<\w]|<function=|<invoke name=|\[TOOL_CALLS\]|<\|python_tag\|>|<\|tool_calls?[_|]"
    r"|<｜tool▁call|<｜DSML｜|\bto=functions\."
)
_START_OF_JSON = re.compile(r"(?:^|: )[ \t]*(?=[{\[])", re.MULTILINE)
_PYTHON_CALL = re.compile(r"\[?([\w-]+)\((?:\w+ ?=|[\"'{)]).*", re.DOTALL)
_FENCE = re.compile(r"^[ \t]*```\w*[ \t]*$", re.MULTILINE)
_MOST_STARTS = 20
_NO_FILE_ACCESS = re.compile(
    r"(?:I['’]m sorry, but )?I(?:(?:['’]m| am) (?:not |un)able to| can(?:not|['’]t)"
    r"| do(?: not|n['’]t) have the \w+ to) (?:directly )?(?:read|open|access) (?:or \w+ )?files\b"
    r"|(?:I['’]m sorry, but )?I (?:do(?: not|n['’]t) have|have no) (?:file access|access to (?:the )?files)\b"
)
_LONGEST_EXCUSE = 300


def why_no_answer(text: str, tools: Collection[str]) -> str | None:
    """None for an answer. One that quotes a call, or goes on to explain it, is an answer."""
    if not text or text.isspace():
        return _EMPTY
    if not any(name in text for name in tools):
        return None
    if _CALL_MARKUP.search(_QUOTED.sub("", text)):
        return _CALL_AS_TEXT
    bare = _FENCE.sub("", text).strip()
    if (written := _PYTHON_CALL.fullmatch(bare)) and written[1] in tools and bare.endswith((")", ")]")):
        return _CALL_AS_TEXT
    for start, _ in zip(_START_OF_JSON.finditer(bare), range(_MOST_STARTS), strict=False):
        try:
            value = msgspec.json.decode(bare[start.end() :])
        except (ValueError, RecursionError):
            continue
        return _CALL_AS_TEXT if _is_call(value, tools) else None
    return None


def denies_file_access(text: str) -> bool:
    """It only says that it cannot read files at all, as weak models do with `read_file` at hand.

    "I can't see a bug" is an answer. So is a long reply, which a second one might not repeat.
    """
    return len(text) <= _LONGEST_EXCUSE and bool(_NO_FILE_ACCESS.match(text.lstrip()))


def _is_call(value: Any, tools: Collection[str]) -> bool:
    if isinstance(value, list):
        return bool(value) and all(_is_call(each, tools) for each in value)
    if not isinstance(value, dict):
        return False
    if isinstance(inner := value.get("function") or value.get("tool_calls"), dict | list):
        return _is_call(inner, tools)
    name = value.get("name") or value.get("tool") or value.get("function")
    has_arguments = bool(value.keys() & {"arguments", "parameters", "args", "input"})
    return isinstance(name, str) and name in tools and has_arguments
