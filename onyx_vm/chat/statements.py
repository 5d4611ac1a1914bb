"""Where one cell ends: at the keyboard, and in a pipe."""

import ast
import asyncio
import codeop
import re
import warnings
from collections.abc import AsyncIterator

from onyx_vm.chat.session import COMMAND

PAUSE_SECONDS = 0.1
_GOES_ON = re.compile(r"\s|#|$|(else|elif|except|finally)\b")


def _is_unfinished(source: str) -> bool:
    """Code that is wrong is finished: running it gives the message."""
    compiler = codeop.CommandCompiler()
    compiler.compiler.flags |= ast.PyCF_ALLOW_TOP_LEVEL_AWAIT
    try:
        with warnings.catch_warnings(action="ignore"):
            return compiler(source.rstrip("\n"), symbol="exec") is None
    except (SyntaxError, ValueError, OverflowError, RecursionError, MemoryError):
        return False


def is_whole(source: str) -> bool:
    """As in Python's own REPL, a block takes a blank line to end it."""
    if COMMAND.fullmatch(source.strip()):
        return True
    if _is_unfinished(source):
        return False
    try:
        with warnings.catch_warnings(action="ignore"):
            last = ast.parse(source).body[-1]
    except (SyntaxError, ValueError, IndexError, RecursionError, MemoryError):
        return True
    is_block = hasattr(last, "body") or isinstance(last, ast.Match)
    return not is_block or not source.rpartition("\n")[2].strip()


async def statements(lines: asyncio.Queue[str | None]) -> AsyncIterator[str]:
    """From lines without their endings. A blank line ends a block only if the writer pauses after it."""
    held: list[str] = []
    while True:
        if held and lines.empty() and is_whole(source := "\n".join(held)):
            if not held[-1].strip():
                await asyncio.sleep(PAUSE_SECONDS)
            if lines.empty():
                yield source
                held = []
        line = await lines.get()
        if held and (line is None or not (_GOES_ON.match(line) or _is_unfinished("\n".join(held)))):
            yield "\n".join(held)
            held = []
        if line is None:
            return
        if not held and COMMAND.fullmatch(line.strip()):
            yield line
        elif held or line.strip():
            held.append(line)
