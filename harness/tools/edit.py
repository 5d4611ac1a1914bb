"""Replace text inside a file's bytes, and leave every other byte as it is."""

import bisect
import difflib
import heapq
import itertools
import re
from collections.abc import Iterator

from harness.errors import ToolError

MAX_MATCHES = 100_000
_COMPARED_LINES = 200
_COMPARED_WIDTH = 200
_SHOWN_CHARACTERS = 2_000


def replace(content: bytes, old: str, new: str, *, everywhere: bool = False) -> tuple[bytes, int]:
    """Return the new content and the number of replacements.

    A model sees no carriage returns, so its line breaks match either kind, and those of `new` follow the
    line that is edited. An `old` that spells out a CRLF is taken literally.
    """
    if not old:
        raise ToolError("`old` is empty. Give the text to replace, or use write_file for a whole file.")
    if old == new:
        raise ToolError(
            "Not changed: `old` and `new` are the same. Call read_file to see the text, and then "
            "edit_file with `old` as it is now and `new` as it should be."
        )
    if not new.isascii() and not _is_utf8(content):
        raise ToolError("The file is not UTF-8, so only ASCII text can go into it. Convert it with iconv.")
    literal = "\r\n" in old
    seen = content if literal else content.replace(b"\r\n", b"\n")
    wanted, given = old.encode(), new.encode()
    starts = list(itertools.islice(_find(seen, wanted, len(wanted) if everywhere else 1), MAX_MATCHES + 1))
    if not starts:
        raise ToolError(f"`old` is not in the file. {_nearest(seen.decode('utf-8-sig', 'replace'), old)}")
    if len(starts) > MAX_MATCHES:
        raise ToolError(f"`old` matches over {MAX_MATCHES:,} times. Use a command such as sed.")
    if len(starts) > 1 and not everywhere:
        lines = ", ".join(str(seen.count(b"\n", 0, start) + 1) for start in starts[:10])
        raise ToolError(
            f"`old` matches {len(starts)} times, at lines {lines}{', …' if len(starts) > 10 else ''}. "
            "Add neighbouring text until it matches once, or set replace_all."
        )

    # Where `seen` has a line feed that lost its carriage return.
    dropped = [] if literal else [at - count for count, at in enumerate(_find(content, b"\r\n", 2))]
    with_crlf = re.sub(rb"\r?\n", b"\r\n", given)
    last_break = content.rfind(b"\n")
    pieces: list[bytes] = []
    done, line_end = 0, -1
    for start in starts:
        begin, end = (at + bisect.bisect_left(dropped, at) for at in (start, start + len(wanted)))
        if line_end < begin:
            line_end = content.find(b"\n", begin) if begin <= last_break else last_break
        crlf = bool(dropped) and content[line_end - 1 : line_end] == b"\r"
        pieces += content[done:begin], with_crlf if crlf else given
        done = end
    return b"".join([*pieces, content[done:]]), len(starts)


def _find(content: bytes, wanted: bytes, stride: int) -> Iterator[int]:
    at = content.find(wanted)
    while at >= 0:
        yield at
        at = content.find(wanted, at + stride)


def _is_utf8(content: bytes) -> bool:
    return content.decode(errors="ignore").encode() == content


def _nearest(text: str, old: str) -> str:
    """Show the lines that were probably meant: those around the best match for the longest line of `old`."""
    if "\n" in old and "\n" not in text and "\r" in text:
        return "Its lines end in a bare carriage return. Write \\r for each line break."
    lines, wanted = text.split("\n"), old.strip("\n").split("\n")
    keys, wanted_keys = ([line.strip()[:_COMPARED_WIDTH] for line in part] for part in (lines, wanted))
    anchor = max(wanted_keys, key=len)
    # difflib is slow, so it only sees the lines that share the most words.
    words = set(anchor.split())
    likely = heapq.nlargest(_COMPARED_LINES, keys, key=lambda key: len(words.intersection(key.split())))
    close = [anchor] if anchor in keys else difflib.get_close_matches(anchor, likely, 1, 0.5)
    if not close:
        return "Nothing in it is close. Call read_file, and copy `old` from what it shows."
    above = wanted_keys.index(anchor)
    firsts = itertools.islice((max(0, at - above) for at, key in enumerate(keys) if key == close[0]), 100)
    first = max(firsts, key=lambda at: len(set(wanted_keys).intersection(keys[at : at + len(wanted)])))
    shown = "\n".join(lines[first : first + len(wanted)])[:_SHOWN_CHARACTERS]
    return f"The nearest text is at line {first + 1}; mind its spaces and tabs:\n{shown}"
