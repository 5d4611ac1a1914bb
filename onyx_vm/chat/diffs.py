"""Diffs as coloured lines for a terminal."""

import difflib
from collections.abc import Iterator

from harness.errors import HarnessError
from harness.redaction import redact
from onyx_vm.model.records import FileChange
from onyx_vm.snapshots.merging import is_stored
from onyx_vm.snapshots.objects import Objects

MAX_COMPARED_LINES = 2_000
"""Between a file's first and last changed lines. Comparing more would hold up the prompt."""
SHOWN_FILES = 10
CONTEXT = 2

Styled = tuple[str, str]


def short_diffs(objects: Objects, files: list[FileChange]) -> list[list[Styled]]:
    """A short diff for each of the files that one call changed."""
    shown = [list(_file_lines(objects, each)) for each in files[:SHOWN_FILES]]
    if more := files[SHOWN_FILES:]:
        shown.append([(f"… {len(more):,} more files: /diff", "dim")])
    return shown


def _file_lines(objects: Objects, change: FileChange) -> Iterator[Styled]:
    if not is_stored(change):
        yield not_stored(change.path), "dim"
        return
    status = " (deleted)" if not change.after else "" if change.before else " (new)"
    yield f"{change.path}{status}", "bold"
    try:
        contents = [objects.content(version) for version in (change.before, change.after)]
    except (HarnessError, OSError) as error:
        yield str(error), "yellow"
        return
    if any(b"\0" in content for content in contents):
        yield "It is not text.", "dim"
    else:
        yield from _compared(*(redact(each.decode(errors="replace")).splitlines() for each in contents))


def not_stored(path: str) -> str:
    return f"{path} is ignored or large, so its change is not stored."


def _compared(old: list[str], new: list[str]) -> Iterator[Styled]:
    start = max(0, _shared_start(old, new) - CONTEXT)
    old, new = old[start:], new[start:]
    end = max(0, min(_shared_start(old[::-1], new[::-1]), min(len(old), len(new)) - CONTEXT) - CONTEXT)
    old, new = old[: len(old) - end], new[: len(new) - end]
    if min(len(old), len(new)) > MAX_COMPARED_LINES:
        yield "The change is long: /diff", "dim"
        return
    for group in difflib.SequenceMatcher(None, old, new).get_grouped_opcodes(CONTEXT):
        for action, old_from, old_to, new_from, new_to in group:
            if action != "equal":
                yield from ((f"{start + at + 1:>4} - {old[at]}", "red") for at in range(old_from, old_to))
            mark, style = (" ", "dim") if action == "equal" else ("+", "green")
            yield from ((f"{start + at + 1:>4} {mark} {new[at]}", style) for at in range(new_from, new_to))


def _shared_start(old: list[str], new: list[str]) -> int:
    differing = (at for at, (one, other) in enumerate(zip(old, new, strict=False)) if one != other)
    return next(differing, min(len(old), len(new)))


def patch_lines(patch: str) -> Iterator[Styled]:
    styles = {"+": "green", "-": "red", "@": "cyan"}
    in_header = is_binary = False
    for line in patch.replace("\r\n", "\n").split("\n")[:-1]:
        if line.startswith("diff --git "):
            in_header, is_binary = True, False
        in_header = in_header and not line.startswith("@@")
        if not is_binary:
            yield line, "bold" if in_header else styles.get(line[:1], "")
        is_binary = is_binary or line == "GIT binary patch"
