"""Bringing `learned/` from format 1 to 2. Each step can be repeated, so a crash does no harm."""

import json
from collections.abc import Iterable
from pathlib import Path

import msgspec

from harness.atomic import write_atomically
from harness.errors import ToolError
from harness.learned.files import File, read_file, readable
from harness.learned.folders import INSTRUCTIONS, LOCAL, is_shared, learned_root

FORMAT = b"2\n"

_PARTS = ("IDENTITY.md", "BEHAVIOUR.md", INSTRUCTIONS)
"""Format 1 kept an agent's instructions in these three files. They become the last one."""


def is_current() -> bool:
    marker = read_file(learned_root() / "format")
    if marker and marker.data != FORMAT:
        raise ToolError(f"{learned_root()} was written by a newer Onyx. It is untouched. Upgrade Onyx.")
    return marker is not None


def bring_up_to_date() -> None:
    if is_current():
        return
    for pattern, step in (("agents/*/", _agent), ("queue/*.json", _proposal), ("history/*.json", _change)):
        for path in sorted(learned_root().glob(f"*/{pattern}")):
            try:
                step(path)
            except (ValueError, KeyError) as error:
                raise ToolError(f"{path} is damaged ({error}). Move the file away.") from None
    write_atomically(learned_root() / "format", FORMAT)


def _joined(texts: Iterable[str]) -> str:
    return "\n".join(f"{text.strip()}\n" for text in texts if text.strip())


def _agent(folder: Path) -> None:
    *others, own = (readable(read_file(folder / name), folder / name) for name in _PARTS)
    if missing := [text for text in others if text.strip() not in own]:
        write_atomically((folder / INSTRUCTIONS).resolve(), _joined([*missing, own]).encode())
    for name in _PARTS[:-1]:
        (folder / name).unlink(missing_ok=True)


def _proposal(path: Path) -> None:
    proposal = json.loads(path.read_bytes())
    files = proposal["action"].get("files", {})
    if parts := [files.pop(name) for name in _PARTS if name in files]:
        files[INSTRUCTIONS] = [_joined(side) for side in zip(*parts, strict=True)]
        write_atomically(path, msgspec.json.encode(proposal))


def _change(path: Path) -> None:
    change = json.loads(path.read_bytes())
    edits = change["edits"]
    for folder in {Path(key).parent for key in edits if Path(key).match("learned/*/agents/*/*")}:
        if parts := [edits.pop(key) for name in _PARTS if (key := f"{folder}/{name}") in edits]:
            edit = edits[f"{folder}/{INSTRUCTIONS}"] = {}
            for side in ("before", "after"):
                files = msgspec.convert([part[side] for part in parts], list[File | None])
                edit[side] = File(_joined(readable(file, path) for file in files).encode())
            write_atomically(path, msgspec.json.encode(change))
    if not (is_shared(change["project"], edits) or path.name.endswith(LOCAL)):
        path.rename(path.with_suffix(LOCAL))
