"""Finds the checkouts and git folders under a folder, whose hooks and settings the guard then checks."""

import contextlib
import hashlib
import os
import re
import time
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from harness.confinement.git import config as git_config
from harness.confinement.git.repository import CONFIGS, GIT_FOLDER_ENTRIES, is_git_folder, pointed_at
from harness.confinement.paths import names_in, read_bytes, real, within

DEPTH = 4
MAX_SEARCHED = 200
SKIPPED = frozenset({".git", "node_modules", "__pycache__", "site-packages"})
SETTLED_SECONDS = 2
MAX_INDEX_BYTES = 1_000_000_000
MAX_CACHED = 200_000

GITLINK_MODE = (0o160000).to_bytes(4, "big")


class Folder(NamedTuple):
    children: list[str]
    is_checkout: bool
    is_git_folder: bool


class Survey(NamedTuple):
    checkouts: set[str]
    git_folders: set[str]


_folders: dict[str, tuple[tuple[int, int], Folder]] = {}
_gitlinks: dict[str, tuple[tuple[int, int], list[str]]] = {}


def survey(roots: dict[str, int]) -> Survey:
    """Repositories down to each root's depth, and at any depth those that git would reach from them."""
    found = Survey(set(), set())
    pending = [place for root, depth in roots.items() for place in (root, *_walk(root, depth))]
    seen = set()
    while pending:
        place = pending.pop()
        if place in seen or not within(place, roots) or real(place) != place:
            continue
        seen.add(place)
        if os.path.lexists(f"{place}/.git"):
            found.checkouts.add(place)
            own = pointed_at(f"{place}/.git")
            pending += [own, *(os.path.normpath(f"{place}/{path}") for path in _submodules(f"{own}/index"))]
        if is_git_folder(place) or (place.endswith("/.git") and os.path.isdir(place)):
            found.git_folders.add(place)
            pending += _reached_from(place)
    return found


def affordable_depth(root: str, limit: int) -> int:
    """How deep to search. Every command repeats the search, so in a large tree it stays near the top."""
    level, total = _scan(root).children, 0
    for depth in range(1, limit):
        total += len(level)
        level = [
            child for folder in map(_scan, level) if not folder.is_git_folder for child in folder.children
        ]
        if total + len(level) > MAX_SEARCHED:
            return depth
    return limit


def local_path(url: str, git_folder: str) -> str | None:
    """Where a remote's address leads on this machine, if it does."""
    path = url.removeprefix("file://")
    if re.match("[^/]*:", path):
        return None
    return real(os.path.join(git_folder.removesuffix("/.git"), os.path.expanduser(path)))


def _reached_from(git_folder: str) -> Iterator[str]:
    make_usable(git_folder)
    if os.path.lexists(f"{git_folder}/commondir"):
        yield pointed_at(f"{git_folder}/commondir")
        yield os.path.dirname(pointed_at(f"{git_folder}/gitdir"))
    yield from (f"{git_folder}/worktrees/{name}" for name in names_in(f"{git_folder}/worktrees"))
    yield from _walk(f"{git_folder}/modules", 2 * DEPTH)
    for name in CONFIGS:
        for setting in git_config.load(f"{git_folder}/{name}"):
            if setting.name.endswith(("url", "remote")) and (
                path := local_path(setting.value or "", git_folder)
            ):
                yield from (path, f"{path}.git")  # A push to a local remote runs that one's hooks.


def make_usable(folder: str) -> None:
    """Undo a chmod that would hide a folder's entries from the guard, or keep it from restoring them."""
    if not os.access(folder, os.R_OK | os.W_OK | os.X_OK) and not os.path.islink(folder):
        with contextlib.suppress(OSError):
            os.chmod(folder, os.stat(folder).st_mode | 0o700)


def _walk(root: str, depth: int) -> Iterator[str]:
    level = [root]
    for _ in range(depth + 1):
        below = []
        for path in level:
            folder = _scan(path)
            if folder.is_checkout or folder.is_git_folder:
                yield path
            if path == root or not folder.is_git_folder:
                below += folder.children
        level = below


def _scan(path: str) -> Folder:
    stamp = _stamp(path)
    if path in _folders and _folders[path][0] == stamp:
        return _folders[path][1]
    try:
        with os.scandir(path) as listing:
            entries = {entry.name: entry.is_dir(follow_symlinks=False) for entry in listing}
    except OSError:
        entries = {}
    children = [
        os.path.join(path, name) for name, is_folder in entries.items() if is_folder and name not in SKIPPED
    ]
    has_git_entries = any(parts <= entries.keys() for parts in GIT_FOLDER_ENTRIES)
    folder = Folder(children, os.path.lexists(f"{path}/.git"), has_git_entries)
    if len(_folders) > MAX_CACHED:
        _folders.clear()
    if stamp:
        _folders[path] = stamp, folder
    return folder


def _stamp(path: str) -> tuple[int, int] | None:
    """A cache key that no command can forge: inode and ctime. None if the last change is too recent."""
    try:
        info = os.lstat(path)
    except OSError:
        return None
    return (info.st_ino, info.st_ctime_ns) if time.time() - info.st_ctime > SETTLED_SECONDS else None


def _submodules(index: str) -> list[str]:
    """The submodules in an index. `git status` runs git in each of them, whatever .gitmodules says."""
    stamp = _stamp(index)
    if index in _gitlinks and _gitlinks[index][0] == stamp:
        return _gitlinks[index][1]
    folder = os.path.dirname(index)
    shared = [f"{folder}/{name}" for name in names_in(folder) if name.startswith("sharedindex.")]
    paths = [path for file in (index, *shared) for path in _gitlinks_in(read_bytes(file, MAX_INDEX_BYTES))]
    if stamp and not shared:
        _gitlinks[index] = stamp, paths
    return paths


def _gitlinks_in(index: bytes) -> Iterable[str]:
    """Reads the index for both lengths of hash. A wrong guess only gives paths that do not exist."""
    if len(index) < 12 or GITLINK_MODE not in index:
        return []
    entries = (entry for size in (20, 32) for entry in _entries(index, size))
    return [os.fsdecode(path) for mode, path in entries if mode == GITLINK_MODE]


def names_in_index(git_folder: str, max_bytes: int) -> list[bytes] | None:
    """None unless the index is one file of at most that size, with SHA-1 hashes."""
    index = read_bytes(f"{git_folder}/index", max_bytes)
    is_whole = len(index) > 32 and hashlib.sha1(index[:-20], usedforsecurity=False).digest() == index[-20:]
    if not is_whole or any(name.startswith("sharedindex.") for name in names_in(git_folder)):
        return None
    return [path for _, path in _entries(index, 20)]


def _entries(index: bytes, hash_size: int) -> Iterator[tuple[bytes, bytes]]:
    """The mode and path of each."""
    compressed, at, path = index[7] == 4, 12, b""
    for _ in range(int.from_bytes(index[8:12], "big")):
        flags = at + 40 + hash_size
        if flags + 5 > len(index):
            return
        start = flags + (4 if index[flags] & 0x40 else 2)
        kept = b""
        if compressed:  # Each path says how much of the one before it to drop.
            dropped = index[start] & 0x7F
            while start + 1 < len(index) and index[start] & 0x80 and dropped < len(path):
                start += 1
                dropped = (dropped + 1) << 7 | index[start] & 0x7F
            kept, start = path[: max(len(path) - dropped, 0)], start + 1
        end = index.find(b"\0", start)
        if end < 0:
            return
        path = (kept + index[start:end])[:4096]
        yield index[at + 24 : at + 28], path
        at = end + 1 if compressed else at + (end - at + 8) // 8 * 8
