"""Finds what changed in a folder since the last look, and stores the new contents.

Agents can change the folder while this reads it. So folders are opened one from the other without following
links, and a file is stored only if it is the very one that was listed.
"""

import contextlib
import fcntl
import functools
import marshal
import os
import stat
import time
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from harness.confinement.git.repository import checked_out_at, repository_of
from harness.confinement.paths import digest, path_and_parents, read_text
from onyx_vm.model.records import FileChange
from onyx_vm.model.versions import LINK, disk_name, is_noted, noted, text_name
from onyx_vm.snapshots.ignoring import IgnoreRules, is_ignored, repository_rules, rules_above
from onyx_vm.snapshots.objects import Files, Objects

if TYPE_CHECKING:
    from onyx_vm.snapshots.fingerprints import Fingerprint, Fingerprinter

MAX_FILES = 200_000
MAX_BYTES = 2_000_000_000
MAX_FILE_BYTES = 10_000_000
MAX_DEPTH = 200
NOTED_PER_FOLDER = 1000
"""An ignored folder is noted by this many of its entries, nearest first. A .venv can hold 50,000."""
LARGE_TREE = 10_000
"""In a tree of more files, a folder is listed again only if its fingerprint has changed."""

_LEFT_OUT = frozenset((".git", "__pycache__", ".pytest_cache", ".mypy_cache", ".ruff_cache", ".DS_Store"))
_OURS = (".onyx/worktrees", ".onyx/runs")
_OPEN_FOLDER = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW
_CACHE_FORMAT = 1
_SECOND = 1_000_000_000

Stamp = tuple[int, int, int, int, int]
"""Mode, size, times of change to the content and to the inode, and inode."""
Listing = dict[str, Stamp]
_UNSURE: Stamp = (0, 0, 0, 0, 0)
"""Equals no real stamp, so the file is read again."""


class SnapshotsOff(Exception):
    """Its message says why."""


class ScanCancelled(Exception):
    pass


@dataclass
class _Folder:
    listing: Listing = field(default_factory=dict)
    rules: str = ""
    """A digest of what decided which of its entries are ignored."""
    folders: dict[str, bool] = field(default_factory=dict)
    """The folders in it, and whether each is ignored."""
    fingerprint: "Fingerprint | None" = None

    def doubt(self, name: str) -> None:
        self.listing[name], self.fingerprint = _UNSURE, None


@dataclass
class _Scan:
    began: int = field(default_factory=time.time_ns)
    found: Files = field(default_factory=dict)
    to_store: list[tuple[str, _Folder]] = field(default_factory=list)
    reclassified: list[str] = field(default_factory=list)
    """Paths that have become ignored, or ceased to be. That neither deletes nor creates them."""
    entries: int = 0


class Scanner:
    def __init__(self, objects: Objects, root: str, hidden: Iterable[str]) -> None:
        """`hidden` are paths inside `root` to leave out."""
        self.root, self._objects = root, objects
        self._hidden = {f"{root}/{disk_name(path)}" for path in (*hidden, *_OURS)}
        self.files: Files = {}
        self.is_cancelled = False
        self.repositories: dict[str, str] = {}
        """The folders that are checkouts, or the root if it is inside one, each with its git folder."""
        self.ignores_any = False
        self._tracked: set[str] = set()
        self._tracked_digest = ""
        self._folders: dict[str, _Folder] = {}
        self._cache = objects.path / "scans" / digest(root)
        self._is_saved = True

    @functools.cached_property
    def _fingerprinter(self) -> "Fingerprinter":
        from onyx_vm.snapshots.fingerprints import Fingerprinter  # To save start-up time.

        return Fingerprinter()

    def load(self) -> None:
        """Start from what an earlier run saw, so that unchanged files are not read again."""
        with contextlib.suppress(OSError, ValueError, EOFError, TypeError):
            format, hidden, files, folders = marshal.loads(self._cache.read_bytes())
            if format == _CACHE_FORMAT and hidden == self._hidden:
                self.files, self._folders = files, {path: _Folder(*each) for path, each in folders.items()}
                self.ignores_any = any(map(is_noted, self.files.values()))

    def save(self) -> None:
        if not self._is_saved:
            folders = {path: (each.listing, each.rules, each.folders) for path, each in self._folders.items()}
            data = marshal.dumps((_CACHE_FORMAT, self._hidden, self.files, folders))
            self._objects.write_file(self._cache, data)
            self._is_saved = True

    def track(self, paths: set[str]) -> bool:
        """Store these although they match an ignore rule. True if that is news."""
        tracked = {each for path in paths for each in path_and_parents(path)}
        is_news, self._tracked = tracked != self._tracked, tracked
        self._tracked_digest = digest(ascii(sorted(tracked))) if tracked else ""
        return is_news

    def scan(self, only: str = "") -> list[FileChange]:
        """Look at the whole tree, or `only` at one path."""
        scan = _Scan()
        if repository := repository_of(self.root):
            self.repositories[self.root] = repository.own
        with _opened(self.root) as descriptor:
            if descriptor is None:
                self._drop("", scan)
            else:
                parts = disk_name(only).split("/") if only and not only.endswith(".gitignore") else []
                self._walk(descriptor, "", rules_above(self.root), False, parts, scan)
        if sum(folder.listing[os.path.basename(path)][1] for path, folder in scan.to_store) > MAX_BYTES:
            raise SnapshotsOff(f"{self.root} holds over {MAX_BYTES:,} bytes in files that are not ignored")
        for path, folder in scan.to_store:
            self._store(path, folder, scan)
        changes, reclassified = [], {f"/{path}" for path in scan.reclassified}
        for path, version in sorted(scan.found.items()):
            if (before := self.files.get(name := text_name(path), "")) != version:
                if not reclassified or reclassified.isdisjoint(path_and_parents(f"/{path}")):
                    changes.append(FileChange(name, before, version))
                self.files[name] = version
                if not version:
                    del self.files[name]
        return changes

    def scan_at(self, folder: str) -> list[FileChange]:
        """Look at the whole tree, which has been moved to that folder."""
        root, hidden, tracked = self.root, self._hidden, self._tracked
        self.root = folder
        self._hidden = {folder + path.removeprefix(root) for path in hidden}
        self._tracked = {folder + path.removeprefix(root) for path in tracked}
        try:
            return self.scan()
        finally:
            self.root, self._hidden, self._tracked = root, hidden, tracked

    def _walk(
        self, descriptor: int, prefix: str, rules: IgnoreRules, ignored: bool, only: list[str], scan: _Scan
    ) -> None:
        self._check_cancelled()
        if (folder := self._folders.get(prefix)) is None:
            folder = self._folders[prefix] = _Folder()
        here = f"{self.root}/{prefix}".rstrip("/")
        if only:
            names = {only[0], ".gitignore", ".git"}
            names.update(name for name, stamp in folder.listing.items() if stamp == _UNSURE)
            listing = {name: stamp for name, stamp in folder.listing.items() if name not in names}
            listing |= _list(descriptor, names)
        else:
            listing = self._list_all(descriptor, folder, scan)
        scan.entries += len(listing)
        if scan.entries > MAX_FILES or prefix.count("/") > MAX_DEPTH:
            limit = f"{MAX_FILES:,} files, or folders {MAX_DEPTH} deep,"
            raise SnapshotsOff(f"{self.root} holds over {limit} that are not ignored")
        if prefix and ".git" in listing and (repository := checked_out_at(here)):
            rules, self.repositories[here] = repository_rules(here, repository), repository.own
        if stat.S_ISREG(listing.get(".gitignore", _UNSURE)[0]):
            rules += ((here, read_text(f"{here}/.gitignore")),)
        key = _digest_of(rules, ignored, self._tracked_digest)
        if (listing is not folder.listing and listing != folder.listing) or key != folder.rules:
            old, folder.listing, self._is_saved = folder.listing, listing, False
            for name in old.keys() - listing.keys():
                self._drop_entry(prefix, name, scan)
            for name, stamp in listing.items():
                if key != folder.rules or stamp != old.get(name):
                    self._take(prefix, name, rules, ignored, stamp == old.get(name), scan)
            folder.rules = key
        for name in only[:1] if only else folder.folders:
            if name in folder.folders:
                with _opened(name, descriptor) as inner:
                    if inner is None:
                        continue
                    if folder.folders[name] and f"{here}/{name}" not in self._tracked:
                        scan.found[prefix + name] = noted(sorted(_outline(inner)))
                    else:
                        self._walk(inner, f"{prefix}{name}/", rules, folder.folders[name], only[1:], scan)

    def _list_all(self, descriptor: int, folder: _Folder, scan: _Scan) -> Listing:
        if folder.fingerprint and self._fingerprinter.matches(descriptor, folder.fingerprint):
            return folder.listing
        names, folder.fingerprint = os.listdir(descriptor), None
        if max(len(self.files), scan.entries) > LARGE_TREE:
            # Before the listing, so that a change between the two is found by the next scan.
            fingerprint, changed = self._fingerprinter.take(descriptor), os.fstat(descriptor).st_ctime_ns
            # A file system that keeps only whole seconds may keep no times for folders at all.
            if changed % _SECOND and not _is_recent(changed, scan):
                folder.fingerprint = fingerprint
        return _list(descriptor, names)

    def _take(
        self, prefix: str, name: str, rules: IgnoreRules, in_ignored: bool, is_unchanged: bool, scan: _Scan
    ) -> None:
        """An entry that is new or has changed, or whose ignore rules have."""
        folder, path = self._folders[prefix], prefix + name
        mode, size, modified, _, _ = folder.listing[name]
        absolute, is_folder = f"{self.root}/{path}", stat.S_ISDIR(mode)
        if name in _LEFT_OUT or absolute in self._hidden:
            return
        ignored = in_ignored or is_ignored(rules, f"{absolute}/" if is_folder else absolute)
        self.ignores_any |= ignored
        is_unwanted = ignored and absolute not in self._tracked
        if is_folder:
            was_unwanted = name in folder.folders and is_noted(self.files.get(text_name(path), ""))
            if name in folder.folders and was_unwanted != is_unwanted:
                scan.reclassified.append(path)
            if is_unwanted:
                self._drop(f"{path}/", scan)
            else:
                scan.found[path] = ""
            folder.folders[name] = ignored
            return
        if is_unchanged and is_unwanted != is_noted(self.files.get(text_name(path), "")):
            scan.reclassified.append(path)
        if name in folder.folders:
            self._drop_entry(prefix, name, scan)
        if not (stat.S_ISREG(mode) or stat.S_ISLNK(mode)):
            scan.found[path] = ""
        elif is_unwanted or size > MAX_FILE_BYTES:
            scan.found[path] = noted((size, modified))
        elif not is_unchanged or is_noted(self.files.get(text_name(path), noted(None))):
            scan.to_store.append((path, folder))

    def _store(self, path: str, folder: _Folder, scan: _Scan) -> None:
        self._check_cancelled()
        name, absolute = os.path.basename(path), f"{self.root}/{path}"
        mode, size, modified, changed, inode = folder.listing[name]
        if _is_recent(changed, scan):
            folder.doubt(name)
        try:
            data = os.fsencode(os.readlink(absolute)) if stat.S_ISLNK(mode) else _read(absolute, inode)
        except PermissionError:
            scan.found[path] = noted((size, modified))
        except OSError:
            folder.doubt(name)  # It is being replaced, and the next scan sees with what.
        else:
            kind = LINK if stat.S_ISLNK(mode) else f"100{mode & 0o777:03o}"
            scan.found[path] = f"{kind} {self._objects.put(data)}"

    def _drop_entry(self, prefix: str, name: str, scan: _Scan) -> None:
        scan.found[prefix + name] = ""
        self._folders[prefix].folders.pop(name, None)
        self._drop(f"{prefix}{name}/", scan)

    def _drop(self, prefix: str, scan: _Scan) -> None:
        if folder := self._folders.pop(prefix, None):
            scan.found.update((prefix + name, "") for name in folder.listing)
            for name in folder.folders:
                self._drop(f"{prefix}{name}/", scan)

    def _check_cancelled(self) -> None:
        if self.is_cancelled:
            raise ScanCancelled


def inside(root: str, paths: Iterable[str]) -> list[str]:
    """Those of the absolute paths that are in `root`, named as snapshots name them."""
    return sorted({text_name(path[len(root) + 1 :]) for path in paths if path.startswith(f"{root}/")})


def _is_recent(changed: int, scan: _Scan) -> bool:
    """A write in the same tick of the file system's clock would leave the stamp as it is."""
    return scan.began - changed < (_SECOND // 50 if changed % _SECOND else 2 * _SECOND)


@functools.lru_cache(maxsize=256)
def _digest_of(rules: IgnoreRules, ignored: bool, tracked: str) -> str:
    return digest(ascii((rules, ignored, tracked)))


def _list(descriptor: int, names: Iterable[str]) -> Listing:
    listing = {}
    for name in names:
        try:
            info = os.lstat(name, dir_fd=descriptor)
        except OSError:
            continue
        listing[name] = info.st_mode, info.st_size, info.st_mtime_ns, info.st_ctime_ns, info.st_ino
    return listing


@contextlib.contextmanager
def _opened(path: str, parent: int | None = None) -> Iterator[int | None]:
    try:
        descriptor = os.open(path, _OPEN_FOLDER, dir_fd=parent)
    except (FileNotFoundError, NotADirectoryError, PermissionError):
        yield None
        return
    try:
        yield descriptor
    finally:
        os.close(descriptor)


def _outline(descriptor: int) -> Iterator[tuple[str, int, int]]:
    """The names, sizes and times in an ignored folder."""
    pending, left = deque(["."]), NOTED_PER_FOLDER
    while pending and left > 0:
        with _opened(folder := pending.popleft(), descriptor) as inner:
            if inner is None:
                continue
            names = sorted(set(os.listdir(inner)) - _LEFT_OUT)
            if len(names) > left:
                yield folder, len(names), os.fstat(inner).st_mtime_ns
            for name in names[:left]:
                with contextlib.suppress(OSError):
                    info = os.lstat(name, dir_fd=inner)
                    if stat.S_ISDIR(info.st_mode):
                        pending.append(f"{folder}/{name}")
                        yield pending[-1], 0, 0
                    else:
                        yield f"{folder}/{name}", info.st_size, info.st_mtime_ns
            left -= len(names)


def _read(path: str, inode: int) -> bytes:
    with open(os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK), "rb", buffering=0) as file:
        if os.fstat(file.fileno()).st_ino != inode:
            raise FileNotFoundError(path)
        # A new access time would change its folder's fingerprint. Only a file's owner may prevent that.
        with contextlib.suppress(OSError):
            fcntl.fcntl(file, fcntl.F_SETFL, getattr(os, "O_NOATIME", 0))
        return file.readall()
