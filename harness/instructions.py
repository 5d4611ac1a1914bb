"""A project's instructions to agents: each folder's AGENTS.md, or else its CLAUDE.md.

They are all read at one time, so that no agent can rewrite what a later one is told.
"""

import contextlib
import os
import re
import subprocess
from collections.abc import Iterable, Iterator
from pathlib import Path, PurePosixPath

from harness.confinement.git.repository import repository_of
from harness.confinement.paths import names_in
from harness.confinement.workspace import Workspace
from harness.errors import ToolError
from harness.redaction import before_cut, redact
from harness.tools.access import locate
from harness.tools.ripgrep import ripgrep_program, walk_options

NAMES = ("AGENTS.md", "CLAUDE.md", ".claude/CLAUDE.md")
"""The first of these that a folder has is its file."""
MAX_FOLDER_CHARS = 100_000
MAX_TOTAL_CHARS = 2_000_000
MAX_IMPORT_DEPTH = 5
SEARCH_SECONDS = 3
DEPTH_OUTSIDE_GIT = 3
"""A folder that is no checkout may be a whole home folder."""

Instructions = dict[str, str]
"""The text for each folder, by its path from the top of the checkout. The top itself is "."."""

_CODE = re.compile(r"(?ms)^ *(```|~~~).*?(?:^ *\1|\Z)|`[^`\n]*`")
_IMPORT = re.compile(r"(?<![^\s(])@((?:\\ |[^\s)])+)")


def read_instructions(workspace: Workspace) -> Instructions:
    """Blocks while the checkout is searched."""
    top, found, room = checkout_top(workspace), Instructions(), MAX_TOTAL_CHARS
    for folder, path in _files(workspace, top):
        text = _with_imports(workspace, top, path, max(min(room, MAX_FOLDER_CHARS), 0))
        found[str(folder.relative_to(top))] = text
        room -= len(text)
    return found


def instruction_files(workspace: Workspace) -> list[Path]:
    """The real path of each file that agents may read, and of the Markdown files that those import."""
    pending, found = [path for _, path in _files(workspace, checkout_top(workspace))], []
    for path in pending:
        with contextlib.suppress(ToolError):
            if (real := workspace.resolve(str(path))) not in found:
                imports = _imports(_read(workspace, path, MAX_FOLDER_CHARS), path.parent)
                pending += [each for each in imports if each.suffix.lower() == ".md"]
                found.append(real)
    return found


def _files(workspace: Workspace, top: Path) -> Iterator[tuple[Path, Path]]:
    above = [folder for folder in (workspace.root, *workspace.root.parents) if folder.is_relative_to(top)]
    for folder in dict.fromkeys([*reversed(above), *_search(workspace, top)]):
        if path := _file_of(folder, is_top=folder == top):
            yield folder, path


def checkout_top(workspace: Workspace) -> Path:
    repository = workspace.grants.repository
    return Path(repository.top) if repository else workspace.root


def folders_above(workspace: Workspace, path: str) -> list[str]:
    """The keys of the instructions that apply to `path`, top first. A worktree has those of its checkout."""
    real = os.path.normpath(os.path.join(workspace.cwd, path))
    ours, there = workspace.grants.repository, repository_of(real)
    top = there.top if ours and there and there.common == ours.common else checkout_top(workspace)
    if not PurePosixPath(real).is_relative_to(top):
        return []
    inside = PurePosixPath(real).relative_to(top)
    return [str(folder) for folder in (*reversed(inside.parents), inside)]


def heading(folder: str) -> str:
    return "# The project's instructions" + ("" if folder == "." else f" for the folder {folder}/")


def render(instructions: Instructions, folders: Iterable[str]) -> str:
    return "\n\n".join(f"{heading(each)}\n\n{instructions[each]}" for each in folders if each in instructions)


def _search(workspace: Workspace, top: Path) -> list[Path]:
    """The folders that may have a file, the shallowest first. No link is followed, and no file is read."""
    options = ["--no-config", "--files", "--null", "--line-buffered", "--glob={AGENTS,CLAUDE}.[mM][dD]"]
    if not workspace.grants.repository:
        options.append(f"--max-depth={DEPTH_OUTSIDE_GIT}")
    try:
        command = [ripgrep_program(), *options, *walk_options(top)]
        listed = subprocess.run(
            command, stdin=subprocess.DEVNULL, capture_output=True, timeout=SEARCH_SECONDS
        ).stdout
    except subprocess.TimeoutExpired as late:
        listed = late.stdout or b""
    folders = {Path(os.fsdecode(path)).parent for path in listed.split(b"\0")[:-1]}
    # An agent file may be called CLAUDE.md, and a name that is not UTF-8 cannot be stored.
    usable = (each for each in folders if str(each).isprintable() and not _is_settings(each.relative_to(top)))
    return sorted(usable, key=lambda folder: (len(folder.parts), folder))


def _is_settings(folder: Path) -> bool:
    return not {".claude", ".onyx"}.isdisjoint(folder.parts)


def _file_of(folder: Path, *, is_top: bool) -> Path | None:
    """Below the top, a name that is not in capitals is a page about agents, such as docs/agents.md."""
    found = [
        path
        for wanted in (folder / name for name in NAMES)
        for name in sorted(names_in(str(wanted.parent)))
        if name.lower() == wanted.name.lower() and not (path := wanted.with_name(name)).is_dir()
    ]
    in_capitals = [path for path in found if path.stem.isupper()]
    return next(iter(in_capitals or (found if is_top else ())), None)


def _with_imports(workspace: Workspace, top: Path, first: Path, room: int) -> str:
    if workspace.env_files.is_stale:
        workspace.env_files.refresh(str(workspace.cwd))
    parts, pending, seen = [], [(first, 0)], {os.path.realpath(first)}
    for path, depth in pending:
        try:
            text = _read(workspace, path, room + 1)
        except ToolError as error:
            text = f"(This file could not be read. Say so in your reply. {error})"
        if len(text) > room:
            text = f"{before_cut(text[:room])}\n\n(The rest is left out. Read it in the file.)"
        parts.append(f"From {os.path.relpath(path, top)}:\n\n{text.strip()}")
        room = max(room - len(text), 0)
        for imported in _imports(text, path.parent) if depth < MAX_IMPORT_DEPTH else ():
            if (real := os.path.realpath(imported)) not in seen:
                seen.add(real)
                pending.append((imported, depth + 1))
    return redact("\n\n".join(parts)).encode(errors="replace").decode()


def _read(workspace: Workspace, path: Path, chars: int) -> str:
    """Through the workspace's policy, so that no link or import brings a secret into a prompt."""
    with locate(workspace, str(path)) as place, place.open() as file:
        content = file.read(4 * chars)
    if b"\0" in content:
        raise ToolError("It is binary or UTF-16. Save it as UTF-8.")
    return content.decode("utf-8-sig", "replace").replace("\r\n", "\n")


def _imports(text: str, folder: Path) -> Iterator[Path]:
    """Each `@path` outside code that names a file. Others are words, such as `@alice` or `@types/node`."""
    for word in _IMPORT.findall(_CODE.sub("", text)):
        for name in dict.fromkeys((word, word.rstrip(".,;:!?"))):
            if os.path.isfile(path := folder / os.path.expanduser(name.replace("\\ ", " "))):
                yield path
