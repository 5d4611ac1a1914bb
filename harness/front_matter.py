"""Markdown with a YAML header, read the way people write it: SKILL.md and agent files.

Each top-level key is read by itself, so one line of broken YAML costs nothing else, and the usual
`key: some text` needs no YAML library. Every scalar is a string: a skill may be named `no` or `2048`.
"""

import json
import re
import textwrap
from typing import Any

MAX_HEADER_CHARS = 64_000
MAX_DEPTH = 20

_OPENING = re.compile(r"\s*---[ \t]*\n")
_CLOSING = re.compile(r"^(?:---|\.\.\.)[ \t]*$\n?", re.MULTILINE)
_KEY = re.compile(r"""^["']?(\w[\w.-]*)["']?[ \t]*:(?=\s|\Z)""", re.MULTILINE)
_COMMENT_LINE = re.compile(r"^#.*\n?", re.MULTILINE)
_COMMENT = re.compile(r"(?:^|\s)#.*")
_PROSE = ("description", "trigger", "when_to_use")


def parse(text: str) -> tuple[dict[str, Any], str]:
    """The header's fields, with keys in lower case, and the body. With no header there are no fields.

    Raises ValueError for a header that never ends or is past a limit.
    """
    text = text.removeprefix("\ufeff")
    if "\r" in text:
        text = text.replace("\r\n", "\n").replace("\r", "\n")
    opening = _OPENING.match(text)
    if not opening:
        return {}, text
    closing = _CLOSING.search(text, opening.end())
    if not closing:
        raise ValueError("the front matter never ends: add a line with --- after its last field")
    header = text[opening.end() : closing.start()]
    if len(header) > MAX_HEADER_CHARS:
        raise ValueError(f"the front matter is over the limit of {MAX_HEADER_CHARS:,} characters")
    return _fields(header, 0), text[closing.end() :].lstrip("\n")


def render(fields: dict[str, str | dict[str, str]], body: str) -> str:
    """Write only what the strictest readers accept: block style, every value quoted."""
    lines = []
    for key, value in fields.items():
        if isinstance(value, str):
            lines.append(f"{key}: {_quoted(value)}")
        else:
            lines += [f"{key}:", *(f"  {inner}: {_quoted(text)}" for inner, text in value.items())]
    return "\n".join(["---", *lines, "---", "", body.strip(), ""])


def _quoted(text: str) -> str:
    # Some readers end the header at the first "---", wherever it stands.
    return json.dumps(text, ensure_ascii=False).replace("---", r"-\u002d-")


def _fields(header: str, depth: int) -> dict[str, Any]:
    _check_depth(depth)
    if header.lstrip("\n").startswith((" ", "\t")):
        header = textwrap.dedent(header)
    _, *parts = _KEY.split(_COMMENT_LINE.sub("", header))
    keys = map(str.lower, parts[::2])
    return {key: _value(key, raw, depth) for key, raw in zip(keys, parts[1::2], strict=True)}


def _value(key: str, raw: str, depth: int) -> Any:
    text = raw.strip()
    prose = key in _PROSE
    if not prose and raw.lstrip(" \t").startswith("\n") and _KEY.match(text):
        return _fields(raw, depth + 1)
    if text.startswith('"'):
        try:
            return json.loads(text)
        except ValueError:
            pass
    if text.startswith(('"', "'", "|", ">") if prose else ('"', "'", "|", ">", "[", "{", "- ", "#")):
        value = _yaml(raw)
        if value is not None:
            return value
    # In a sentence, "#12" is part of the text.
    return " ".join((text if prose else _COMMENT.sub("", text)).split())


def _yaml(raw: str) -> Any:
    """None if it is not YAML, or uses aliases, which can make a small text a huge value."""
    import yaml

    source = f"value:{raw}"
    loader = getattr(yaml, "CBaseLoader", yaml.BaseLoader)
    depth = 0
    try:
        # Depth is measured first because the loader recurses in C, where too much is a crash.
        for event in yaml.parse(source, loader):
            if isinstance(event, yaml.AliasEvent):
                return None
            depth += isinstance(event, yaml.CollectionStartEvent) - isinstance(event, yaml.CollectionEndEvent)
            _check_depth(depth)
        return yaml.load(source, loader)["value"]
    except (yaml.YAMLError, UnicodeError):
        return None


def _check_depth(depth: int) -> None:
    if depth > MAX_DEPTH:
        raise ValueError(f"the front matter is nested more than {MAX_DEPTH} levels deep")
