"""What a model is told when a file tool gets a wrong path.

A weak model gives up at a bare error and copies what it reads last, so each ends with the call to make.
"""

import contextlib
import difflib
import os
import re
from collections import deque
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

from harness.confinement.paths import names_in
from harness.confinement.rules import Access
from harness.confinement.workspace import Workspace
from harness.errors import Refused, ToolError

_MAX_COMPARED = 5_000
_MAX_SHOWN = 5
_NOT_SEARCHED = ("node_modules", "__pycache__")
_IS_MADE_UP = re.compile(r"/[^/]+\.\w+|/path/to/.+")
"""Such as /notes.txt, which is meant for a file in the working folder."""


@contextlib.contextmanager
def advising(workspace: Workspace, tool: str, path: str, *, creates: bool = False) -> Iterator[None]:
    """If the block fails because of `path`, its error gets the advice."""
    try:
        yield
    except Refused as refusal:
        if not _IS_MADE_UP.fullmatch(path):
            raise
        name = os.path.basename(path)
        again = f' For a file in the working folder, call {tool} again with "path": "{name}".'
        advice = again if creates else _advice(workspace, tool, name)
        raise Refused(f"{refusal}{advice}", refusal.flag) from None
    except ToolError as error:
        if os.path.isdir(real := workspace.resolve(path)):
            again = f"Call {tool} again with a path that ends in the file's name."
            raise ToolError(f"{path} is a folder, which glob can list. {again}") from None
        if creates or os.path.lexists(real):
            raise
        raise ToolError(f"{error}{_advice(workspace, tool, path)}") from None


def _advice(workspace: Workspace, tool: str, path: str) -> str:
    near = _respelt(workspace, path)
    match _namesakes(workspace, Path(path).name) or ([near] if near else []):
        case [] if path.isidentifier():
            return f' To find a file that has this word, call grep with {{"pattern": "{path}"}}.'
        case []:
            return ' To see which files there are, call glob with {"pattern": "*"}.'
        case [only]:
            return f' Did you mean {only}? Call {tool} again with "path": "{only}".'
        case several:
            return f" Call {tool} again with one of these paths: {', '.join(several)}"


def _respelt(workspace: Workspace, path: str) -> str | None:
    """Mends each part of the path that is misspelt."""
    found = ""
    for part in Path(path).parts:
        if not os.path.lexists(workspace.cwd / found / part):
            names = {name.lower(): name for name in islice(_readable(workspace, found), _MAX_COMPARED)}
            if not (near := difflib.get_close_matches(part.lower(), names, 1, 0.7)):
                return None
            part = names[near[0]]
        found = os.path.join(found, part)
    return found if found != str(Path(path)) else None


def _namesakes(workspace: Workspace, name: str) -> list[str]:
    """The files of that name in any folder, or else with another extension. Those near the top come first."""
    paths, wanted = [Path(path) for path in islice(_walk(workspace), _MAX_COMPARED)], Path(name.lower())
    found = [path for path in paths if path.name.lower() == wanted.name]
    found = found or [path for path in paths if path.stem.lower() == wanted.stem]
    return [str(path) for path in found if os.path.isfile(workspace.cwd / path)][:_MAX_SHOWN]


def _walk(workspace: Workspace) -> Iterator[str]:
    folders = deque([""])
    while folders:
        for name in _readable(workspace, folder := folders.popleft()):
            yield (path := os.path.join(folder, name))
            is_skipped = name.startswith(".") or name in _NOT_SEARCHED
            if not (is_skipped or os.path.islink(full := workspace.cwd / path)) and os.path.isdir(full):
                folders.append(path)


def _readable(workspace: Workspace, folder: str) -> Iterator[str]:
    """The names in it, without what the sandbox hides."""
    rules, real = workspace.rules(), os.path.realpath(workspace.cwd / folder)
    for name in names_in(real) if rules.access(real) > Access.NONE else ():
        if rules.get(os.path.join(real, name)) != Access.NONE:
            yield name
