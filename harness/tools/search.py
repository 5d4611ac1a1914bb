"""grep and glob: ripgrep in the sandbox, so that no pattern can stall the host or reach past the policy."""

import asyncio
import contextlib
import os
import re
import shlex
from pathlib import Path
from typing import Annotated

from msgspec import Meta

from harness.confinement.git.repository import BORROWED
from harness.confinement.workspace import Workspace
from harness.errors import ToolError
from harness.redaction import before_cut, mask_for_model, redact
from harness.tools.access import explained, locate
from harness.tools.base import Tool, tool
from harness.tools.files import PAGE_BYTES
from harness.tools.patterns import as_regex, split_pattern
from harness.tools.ripgrep import ripgrep_program, walk_options

TIMEOUT_SECONDS = 120
MAX_COLUMNS = 400
MAX_PATTERN = 10_000
MAX_CONTEXT = 100
# More than is shown is fetched, so that the same search shows the same, sorted lines.
MAX_FETCHED_LINES = 10_000
_CUT_LINE = re.compile(r"(?m)^(.*)( \[\.\.\. (?:omitted end of long line|\d+ more match(?:es)?)\])")
BEFORE_MATCH = 100
NO_FILE = 'No file has such a name. Use grep to search inside files, or list all with the pattern "*".'

# A line that matches has its number, column and byte offset. One of context has no column.
_PLACE = re.compile(r"(?P<line>\d+)(?::(?P<column>\d+):(?P<offset>\d+):|-\d+-)")


Glob = Annotated[
    str,
    Meta(
        description="Such as `*.py` (no slash: at any depth), `src/**/*.{ts,tsx}`, or `./*` (the top only)."
    ),
]
Limit = Annotated[int, Meta(description="For many results: the most to return.")]
Regex = Annotated[str, Meta(description="The text to find, as a ripgrep regular expression.")]
FilesOnly = Annotated[bool, Meta(description="Leave the lines out, and give only the files' names.")]
Context = Annotated[int, Meta(description="Lines to show around each match.")]


def search_tools(workspace: Workspace) -> list[Tool]:
    @tool(read_only=True)
    async def grep(
        pattern: Regex,
        path: str = ".",
        glob: Glob = "",
        ignore_case: bool = False,
        context: Context = 0,
        files_only: FilesOnly = False,
        limit: Limit = 200,
    ) -> str:
        """Search inside files for text. Gives `path:line:text`. Skips an ignored folder unless named."""
        options = [
            "--files-with-matches" if files_only else "--null",
            "--ignore-case" if ignore_case else "--case-sensitive",
            *("--line-number", "--column", "--byte-offset"),
            *("--with-filename", "--no-context-separator", "--crlf"),
            *(
                f"--context={min(max(context, 0), MAX_CONTEXT)}",
                f"--max-columns={MAX_COLUMNS}",
                "--max-columns-preview",
            ),
            f"--regexp={pattern}",
        ]
        command = _command(workspace, options, path, glob)
        return await _results(workspace, command, limit) or "No line matches."

    @tool(read_only=True)
    async def glob(pattern: Glob, path: str = ".", limit: Limit = 500) -> str:
        """Find files by name, or list them all with `*`. Skips an ignored folder unless it is `path`."""
        command = _command(workspace, ["--files"], path, pattern)
        return await _results(workspace, command, limit) or NO_FILE

    return [grep, glob]


def _command(workspace: Workspace, options: list[str], path: str, glob: str) -> str:
    """A pipeline whose lines are a path, or start with a path and NUL.

    ripgrep's --glob would override .gitignore. So a file type picks the names, where it can, and a second
    ripgrep keeps the lines whose whole path matches.
    """
    if max(map(len, [glob, *options])) > MAX_PATTERN + len("--regexp="):
        raise ToolError(f"A pattern can have at most {MAX_PATTERN:,} characters.")
    with explained(f"search {path}"):
        if glob and workspace.resolve(path).is_file():
            glob = ""
        folder, rest = split_pattern(glob)
        path = os.path.join(path, folder) if folder else path
        target = workspace.resolve(path)
        if not (target.is_dir() or target.is_file()):
            raise ToolError(
                f"Cannot search {path}: there is no such folder or regular file. To search everywhere, "
                'call again with "path": "." and no folder in a pattern.'
            )
    named = target.is_dir() and not workspace.cwd.is_relative_to(target)
    search = shlex.join([ripgrep_program(), "--no-config"])
    if named:
        search = f"{search} $({_is_ignored(target)} && echo --no-ignore)"
    if (target / BORROWED).exists():
        options = [*options, "--follow"]  # A worktree's node_modules holds links to the checkout's packages.
    if not glob:
        return f"{search} {shlex.join([*options, *walk_options(target)])}"
    rest = (rest if "/" in glob else f"**/{rest}") + ("**" if glob.endswith("/") else "")
    name = rest.rpartition("/")[2]
    if re.fullmatch(r"(?!.*\*\*)(?:[^:{}]|\{[^:{},]+(?:,[^:{},]+)*\})+", name):
        options = [*options, f"--type-add=wanted:{name}", "--type=wanted"]
    whole_path = rf"^{re.escape(os.path.join(target, ''))}{as_regex(rest)}(?:\x00|$)"
    keep = _ripgrep("--text", "--crlf", f"--regexp={whole_path}")
    return f"{search} {shlex.join([*options, *walk_options(target, glob)])} | {keep}"


def _is_ignored(folder: Path) -> str:
    """A shell condition: git ignores the folder, or a rule such as `logs/*` ignores all that is in it."""
    listing = _ripgrep("--files", "--quiet", "--glob=!.git*", *walk_options(folder))
    return f"{{ git -C {shlex.quote(str(folder))} check-ignore -q --no-index . || ! {listing}; }} 2>/dev/null"


def _ripgrep(*options: str) -> str:
    return shlex.join([ripgrep_program(), "--no-config", *options])


async def _results(workspace: Workspace, command: str, limit: int) -> str:
    if "\0" in command:
        raise ToolError("A pattern cannot hold a NUL character.")
    limit = min(limit, MAX_FETCHED_LINES) if limit > 0 else MAX_FETCHED_LINES
    reader = workspace.narrow(read_only=True, net=False).reading(Path(ripgrep_program()))
    done = await reader.run(
        ["/bin/sh", "-c", f"{command} | head -n {MAX_FETCHED_LINES + 1}"], timeout=TIMEOUT_SECONDS
    )
    if done.timed_out:
        raise ToolError(f"The search took over {TIMEOUT_SECONDS} seconds. Narrow it with `path`.")
    here = os.path.join(workspace.cwd, "")
    found = _CUT_LINE.sub(lambda cut: before_cut(cut[1]) + cut[2], done.stdout)
    lines = [line.removeprefix(here).removesuffix("\r") for line in found.split("\n") if line]
    problems = mask_for_model(done.stderr).strip()[:1000]
    if problems and not lines:
        raise ToolError(f"The search found nothing, and reported:\n{problems}")
    lines.sort(key=lambda line: line.partition("\0")[0])
    shown: list[str] = []
    room = PAGE_BYTES
    for line in await asyncio.to_thread(lambda: [_shown(workspace, each) for each in lines[:limit]]):
        if (room := room - len(line) - 1) < 0:
            break
        shown.append(line)
    if len(shown) < len(lines):
        total = f"over {MAX_FETCHED_LINES:,}" if len(lines) > MAX_FETCHED_LINES else f"{len(lines):,}"
        shown.append(f"[Showing {len(shown):,} of {total} lines. Narrow the search, or raise `limit`.]")
    elif problems:
        shown.append(f"[Not everything could be searched: {problems}]")
    return "\n".join(shown)


def _shown(workspace: Workspace, line: str) -> str:
    path, _, rest = line.partition("\0")
    if not (place := _PLACE.match(rest)):
        return line.replace("\0", ":", 1)
    text = rest[place.end() :]
    if not place["column"]:
        return f"{path}:{place['line']}-{text}"
    # ripgrep shows only the start of a long line.
    if (column := int(place["column"])) > MAX_COLUMNS - BEFORE_MATCH and len(text) > MAX_COLUMNS:
        with contextlib.suppress(ToolError):
            text = f"[...] {_around(workspace, path, int(place['offset']) + column - 1)}"
    return f"{path}:{place['line']}:{text}"


def _around(workspace: Workspace, path: str, match: int) -> str:
    """More is read than is shown, so that no cut leaves half a key, which nothing would redact."""
    margin = MAX_COLUMNS - 2 * BEFORE_MATCH
    with locate(workspace, path) as place, place.open() as file:
        file.seek(match - BEFORE_MATCH - margin)
        before, rest = file.read(BEFORE_MATCH + margin), file.readline(2 * MAX_COLUMNS)
    if b"\0" in rest:
        raise ToolError("It is UTF-16, in which ripgrep counts other bytes.")
    start = max(len(before.decode(errors="ignore")) - BEFORE_MATCH, 0)
    text = redact((before + rest).decode(errors="ignore")).rstrip("\r\n")[start:]
    return text if len(text) <= MAX_COLUMNS else f"{text[:MAX_COLUMNS]} [...]"
