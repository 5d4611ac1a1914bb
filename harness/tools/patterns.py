"""Glob patterns: the files that one matches, and one as a regular expression."""

import fnmatch
import itertools
import math
import re
from pathlib import PurePosixPath

from harness.confinement.workspace import Workspace
from harness.errors import ToolError
from harness.tools.access import explained

MAX_FOUND = 1_000_000
MAX_ALTERNATIVES = 100

_WILDCARDS = {"**/": r"(?:[^\x00]*/)?", "**": r"[^\x00]*", "*": r"[^/\x00]*", "?": r"[^/\x00]"}


def alternatives(pattern: str) -> list[str]:
    """`*.{a,b}` is `*.a` and `*.b`."""
    pieces = re.split(r"\{([^{},]*,[^{}]*)\}", pattern)
    choices = [piece.split(",") if index % 2 else [piece] for index, piece in enumerate(pieces)]
    if math.prod(map(len, choices)) > MAX_ALTERNATIVES:
        raise ToolError(f"Cannot match a pattern whose braces make over {MAX_ALTERNATIVES} alternatives.")
    return ["".join(chosen) for chosen in itertools.product(*choices)]


def matches(workspace: Workspace, pattern: str) -> list[str]:
    folder, rest = split_pattern(pattern)
    parts = PurePosixPath(rest + "/*" if rest.endswith("**") else rest).parts
    if ".." in parts:
        raise ToolError(f"Cannot match {pattern!r}: `..` may only come before the first wildcard.")
    dotted = [part for part in parts if part.startswith(".")]
    found = []
    with explained(f"match {pattern!r}"):
        base = workspace.resolve(folder or ".")
        for path in base.glob("/".join(parts)):
            relative = path.relative_to(base)
            hidden = (part for part in relative.parts if part.startswith("."))
            if (
                relative.parts
                and all(any(fnmatch.fnmatchcase(part, dot) for dot in dotted) for part in hidden)
                and (path.is_dir() if pattern.endswith("/") else path.is_file())
                and _is_readable(workspace, str(path))
            ):
                found.append(str(folder / relative))
            if len(found) > MAX_FOUND:
                raise ValueError(f"over {MAX_FOUND:,} files match")
    return found


def split_pattern(pattern: str) -> tuple[str, str]:
    """The leading folders that hold no wildcard, with their last slash, and the rest."""
    literal = re.split(r"[*?\[{]", pattern.rstrip("/"), maxsplit=1)[0]
    cut = literal.rfind("/") + 1
    return pattern[:cut], pattern[cut:]


def as_regex(glob: str) -> str:
    def token(match: re.Match[str]) -> str:
        text = match[0]
        if len(text) > 1 and text[0] == "{":
            return f"(?:{'|'.join(map(as_regex, text[1:-1].split(',')))})"
        if len(text) > 1 and text[0] == "[":
            return re.sub(r"^\[!", "[^", text)
        return _WILDCARDS.get(text) or re.escape(text[-1])

    return re.sub(r"\*\*/?|\{[^{}]*\}|\[[^\[\]]+\]|\\?.", token, glob)


def _is_readable(workspace: Workspace, path: str) -> bool:
    """Only a link can lead out of a folder that may be read."""
    try:
        workspace.resolve(path)
    except ToolError:
        return False
    return True
