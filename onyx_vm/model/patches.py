"""Changes to a JSON value, as the add, replace and remove operations of RFC 6902.

A long text has one more, `splice`, whose value lists edits in order: a place in the old text, how many
characters go, and what comes there.

State is stored as these, so an append costs the bytes of the new item. The `jsonpatch` library
applies what agents send; its own diff is quadratic, and it takes 1 and true for the same value.
"""

import sys
from itertools import takewhile
from typing import Any

from onyx_vm.model.hunks import Hunk, common_ends, hunks
from onyx_vm.model.protocol import encode

Patch = list[dict[str, Any]]

LONG_TEXT = 1000
FEW_OPERATIONS = 8


def same(left: Any, right: Any) -> bool:
    return bool(left == right) and encode(left) == encode(right)


def replacing(value: Any, path: str = "") -> Patch:
    return [{"op": "replace", "path": path, "value": value}]


def diff(old: Any, new: Any, path: str = "") -> Patch:
    if isinstance(old, dict) and isinstance(new, dict):
        return _diff_dicts(old, new, path)
    if isinstance(old, list) and isinstance(new, list):
        return _diff_lists(old, new, path)
    if isinstance(old, str) and isinstance(new, str) and len(new) > LONG_TEXT:
        return _diff_texts(old, new, path)
    return [] if same(old, new) else replacing(new, path)


def _diff_dicts(old: dict[str, Any], new: dict[str, Any], path: str) -> Patch:
    def at(key: str) -> str:
        return f"{path}/{key.replace('~', '~0').replace('/', '~1')}"

    kept = [key for key in old if key in new]
    keys = list(new)
    if keys[: len(kept)] != kept:
        # No operation reorders keys, and a program can see their order. So those out of it are added anew.
        remaining = iter(kept)
        kept = list(takewhile(lambda key: key in remaining, keys))
    staying = set(kept)
    patch: Patch = (
        [{"op": "remove", "path": at(key)} for key in old if key not in staying]
        if len(kept) < len(old)
        else []
    )
    for index in _changed([old[key] for key in kept], [new[key] for key in kept]):
        patch += diff(old[kept[index]], new[kept[index]], at(kept[index]))
    patch += [{"op": "add", "path": at(key), "value": new[key]} for key in keys[len(kept) :]]
    return _unless_larger(patch, new, path)


def _diff_lists(old: list[Any], new: list[Any], path: str) -> Patch:
    head, tail = common_ends(old, new, same)
    patch: Patch = []
    # From the end, so that the places of the earlier items hold.
    for a, b, c, d in reversed(_list_hunks(old[head : len(old) - tail], new[head : len(new) - tail])):
        at, edited, is_last = head + a, min(b - a, d - c), head + b == len(old)
        for index in range(edited):
            patch += diff(old[at + index], new[head + c + index], f"{path}/{at + index}")
        patch += [
            {"op": "remove", "path": f"{path}/{index}"} for index in reversed(range(at + edited, head + b))
        ]
        patch += [
            {"op": "add", "path": f"{path}/{'-' if is_last else at + index}", "value": new[head + c + index]}
            for index in range(edited, d - c)
        ]
    return _unless_larger(patch, new, path)


def _list_hunks(old: list[Any], new: list[Any]) -> list[Hunk]:
    if not (old and new) or len(old) + len(new) > sys.maxunicode:
        return [(0, len(old), 0, len(new))]
    # With a character for each distinct item, the lists are texts.
    letters: dict[bytes, str] = {}
    before, after = (
        "".join([letters.setdefault(each, chr(len(letters))) for each in map(encode, items)])
        for items in (old, new)
    )
    return hunks(before, after, (128, 16, 4, 1))


def _diff_texts(old: str, new: str, path: str) -> Patch:
    edits = [[a, b - a, new[c:d]] for a, b, c, d in hunks(old, new, (256, 32))]
    if len(encode(edits)) > len(new) // 2:
        return replacing(new, path)
    return [{"op": "splice", "path": path, "value": edits}] if edits else []


def _unless_larger(patch: Patch, new: Any, path: str) -> Patch:
    # A few operations say more to a reader, even where they take more room.
    if len(patch) > FEW_OPERATIONS and any(each["op"] != "add" for each in patch):
        return min(patch, replacing(new, path), key=lambda each: len(encode(each)))
    return patch


def _changed(old: list[Any], new: list[Any]) -> list[int]:
    """Where two lists of one length differ. Halving keeps the comparing in C."""
    if same(old, new):
        return []
    if len(old) == 1:
        return [0]
    half = len(old) // 2
    return _changed(old[:half], new[:half]) + [half + index for index in _changed(old[half:], new[half:])]


def _spliced(text: str, edits: list[tuple[int, int, str]]) -> str:
    pieces, done = [], 0
    for at, removed, added in edits:
        pieces += [text[done:at], added]
        done = at + removed
    return "".join([*pieces, text[done:]])


def _parts(path: str) -> list[str]:
    parts = path.split("/")
    return [part.replace("~1", "/").replace("~0", "~") for part in parts] if "~" in path else parts


def apply(value: Any, patch: Patch) -> Any:
    """Apply what `diff` made, in place where it can."""
    for operation in patch:
        if not operation["path"]:
            value = _spliced(value, operation["value"]) if operation["op"] == "splice" else operation["value"]
            continue
        _, *way, last = _parts(operation["path"])
        holder = value
        for part in way:
            holder = holder[int(part) if isinstance(holder, list) else part]
        key = (len(holder) if last == "-" else int(last)) if isinstance(holder, list) else last
        if operation["op"] == "remove":
            del holder[key]
        elif operation["op"] == "add" and isinstance(holder, list):
            holder.insert(int(key), operation["value"])
        elif operation["op"] == "splice":
            holder[key] = _spliced(holder[key], operation["value"])
        else:
            holder[key] = operation["value"]
    return value


def only_appends(patch: Patch) -> bool:
    return all(each["op"] == "add" and each["path"].endswith("/-") for each in patch)
