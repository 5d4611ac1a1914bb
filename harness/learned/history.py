"""Who changed what and when, and undo. Results are plain JSON values."""

import re
from collections.abc import Iterator
from difflib import unified_diff
from itertools import islice, takewhile
from pathlib import Path
from typing import Any

from harness.config import onyx_home
from harness.errors import ToolError
from harness.learned.changes import Change, Draft, Edit, changing, settle
from harness.learned.files import File, decode
from harness.learned.folders import Project
from harness.learned.proposals import decline
from harness.learned.three_way import merge_files

PERSON, MERGER = "you", "merge"
_TIDIERS = (MERGER, "curate", "consolidate")
"""How the author of a change begins, if it only rearranges what earlier changes brought."""
_NOT_FOR_PEOPLE = re.compile(r"learned/[^/]+/(?:skills/\.(?:records|pristine)|queue|declined)/")


def history(project: Project, limit: int = 50) -> list[dict[str, Any]]:
    """Newest first."""
    settle()
    return [{**describe(change), "undone": undone} for change, undone in islice(_changes(project), limit)]


def show_change(project: Project, id: str) -> dict[str, Any]:
    settle()
    change, undone = _find(project, id)
    return {**describe(change), "undone": undone, "diff": diff(change)}


def undo(project: Project, id: str | None = None) -> dict[str, Any]:
    """Take a change back, by default the latest, with any later tidying of its files.

    Other later edits stay. If one is in the way, nothing changes.
    """
    with changing(project, PERSON, "undo") as draft:
        change, undone = _find(project, id)
        if undone:
            raise ToolError(f"{change.id} has been undone already.")
        draft.change.title, draft.change.undoes = f"undo: {change.title}", change.id
        files, tidying = set(change.edits), list[Change]()
        since = takewhile(lambda found: found[0].id != change.id, _changes(project))
        for later in reversed(
            [each for each, gone in since if not gone and each.author.startswith(_TIDIERS)]
        ):
            if files & later.edits.keys():
                files |= later.edits.keys()
                tidying.insert(0, later)
        for each in [*tidying, change]:
            _reverse(draft, each, change.id)
        if not draft.change.edits:
            raise ToolError(f"The files are already as they were before {change.id}.")
        draft.change.also_undoes = [each.id for each in tidying]
        draft.change.evidence = "\n".join(f"Also undone: {each.title}" for each in tidying)
        for key in change.keys:
            decline(draft, key, change.title)
    return describe(draft.change)


def _reverse(draft: Draft, change: Change, id: str) -> None:
    for key, edit in change.edits.items():
        path = onyx_home() / key
        current, before = draft.read(path), edit.before
        # An agent's first note makes the file, and undoing it must not delete later notes.
        if before is None and current not in (None, edit.after) and not _is_of_a_skill(draft.project, path):
            before = File(b"")
        try:
            draft.put(path, merge_files(edit.after, current, before))
        except ValueError:
            if "/skills/.records/" not in key:  # Format 1 rewrote a record at each change.
                raise ToolError(
                    f"Nothing was undone: {path} has changed since, in the same place. Undo the later change "
                    f"first, or edit the file; `onyx learn show {id}` has the old text."
                ) from None


def describe(change: Change) -> dict[str, Any]:
    return {
        "id": change.id,
        "time": change.time.isoformat(timespec="seconds"),
        "author": change.author,
        "title": change.title,
        "evidence": change.evidence,
        "files": list(_shown(change)),
    }


def diff(change: Change) -> str:
    return "".join(diff_file(key, edit) for key, edit in _shown(change).items())


def _shown(change: Change) -> dict[str, Edit]:
    """The edits that are for people to read. A new fork's are against the skill that it is a copy of."""
    shown = {}
    for key, edit in change.edits.items():
        source = change.edits.get(key.replace("/skills/", "/skills/.pristine/", 1), edit)
        is_new_copy = source is not edit and not (edit.before or source.before or change.author == MERGER)
        before = source.after if is_new_copy else edit.before
        if before != edit.after and not _NOT_FOR_PEOPLE.match(key):
            shown[key] = Edit(before, edit.after)
    return shown


def diff_file(key: str, edit: Edit) -> str:
    old, new = (file.text if file else "" for file in (edit.before, edit.after))
    if old is None or new is None:
        return f"Binary file {key} differs\n"
    name = key.lstrip("/")
    lines = unified_diff(old.splitlines(), new.splitlines(), f"a/{name}", f"b/{name}", lineterm="")
    return "".join(f"{line}\n" for line in lines)


def _is_of_a_skill(project: Project, path: Path) -> bool:
    return path.is_relative_to(project.skills) or path.is_relative_to(onyx_home() / "packs")


def _changes(project: Project) -> Iterator[tuple[Change, bool]]:
    undone: set[str | None] = set()
    for path in sorted(project.folder.glob("history/*.json"), reverse=True):
        change = decode(path.read_bytes(), Change, path)
        is_undone = change.id in undone
        if not is_undone:
            undone |= {change.undoes, *change.also_undoes}
        yield change, is_undone


def _find(project: Project, id: str | None) -> tuple[Change, bool]:
    for change, undone in _changes(project):
        if change.id == id or (id is None and not undone and not change.undoes):
            return change, undone
    raise ToolError(f"There is no change {id or 'to undo'} here. `onyx learn history` lists them.")
