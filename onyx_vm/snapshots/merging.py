"""Making recorded changes to the files as they are now, by a three-way merge."""

import contextlib
import os
import re
import stat
import tempfile
from collections.abc import Iterable
from dataclasses import dataclass, field

from harness.errors import HarnessError
from onyx_vm.model.records import FileChange
from onyx_vm.model.versions import LINK, disk_name, is_noted, mode_of, noted, object_id
from onyx_vm.snapshots import git
from onyx_vm.snapshots.objects import Files, Objects
from onyx_vm.snapshots.open_files import open_for_writing
from onyx_vm.snapshots.scanner import MAX_FILE_BYTES

_UNUSABLE = noted("a folder, a large file, or a path through a link")
_SQLITE_LOGS = ("-wal", "-journal")
SQLITE_PARTS = ("", "-shm", *_SQLITE_LOGS)
_SQLITE_HEADER = b"SQLite format 3\0"


def reverse(changes: Iterable[FileChange]) -> list[FileChange]:
    return [FileChange(each.path, each.after, each.before) for each in changes][::-1]


def is_stored(change: FileChange) -> bool:
    return not (is_noted(change.before) or is_noted(change.after))


def _kind(version: str) -> int:
    """As much of its mode as git keeps. The rest differs from one machine's checkout to another's."""
    return int(mode_of(version), 8) & ~0o677


def joined(changes: Iterable[FileChange]) -> dict[str, list[FileChange]]:
    """By path, with changes that follow from each other made one. Between two, someone else wrote."""
    by_path: dict[str, list[FileChange]] = {}
    for change in changes:
        own = by_path.setdefault(change.path, [])
        if own and own[-1].after == change.before:
            change = FileChange(change.path, own.pop().before, change.after)
        if change.before != change.after:
            own.append(change)
    return {path: own for path, own in by_path.items() if own}


@dataclass
class Merge:
    """Nothing in the folder changes until `write`."""

    objects: Objects
    root: str
    conflicts: set[str] = field(default_factory=set)
    in_use: set[str] = field(default_factory=set)
    """Those of the conflicts that a program has open, or whose database has data in a log."""
    not_stored: set[str] = field(default_factory=set)
    _now: Files = field(default_factory=dict)
    _wanted: Files = field(default_factory=dict)

    async def add(self, changes: Iterable[FileChange]) -> None:
        by_path = joined(changes)
        for path, own in by_path.items():
            if path not in self._now and all(map(is_stored, own)):
                self._now[path] = self._wanted[path] = self._on_disk(path)
        # Deletions first, since a file may take the place of a folder, or a folder that of a file.
        for path, own in sorted(by_path.items(), key=lambda item: bool(item[1][-1].after)):
            if not all(map(is_stored, own)):
                self.not_stored.add(path)
                continue
            if self._now[path] == _UNUSABLE and self._is_cleared(path):
                self._now[path] = self._wanted[path] = ""
            version: str | None = self._wanted[path]
            if version != own[-1].after:
                for change in own:
                    version = None if version is None else await self._merge(version, change)
            if version is None:
                self.conflicts.add(path)
            else:
                self._wanted[path] = version
        self._spare_live_files([path for path in by_path if self._wanted.get(path) != self._now.get(path)])

    @property
    def changes(self) -> list[FileChange]:
        """A path that conflicts stays as it is."""
        return [
            FileChange(path, self._now[path], wanted)
            for path, wanted in sorted(self._wanted.items())
            if wanted != self._now[path] and path not in self.conflicts
        ]

    def is_at(self, path: str, version: str) -> bool:
        return self._on_disk(path) == version

    def is_current(self) -> bool:
        """Whether the files that it changes are still as it found them."""
        changes = self.changes
        if open_for_writing([self._absolute(each.path) for each in changes]):
            return False
        return all(self._on_disk(each.path) in (each.before, _UNUSABLE) for each in changes)

    def write(self) -> None:
        """All of it or, as far as the disk allows, none."""
        changes, done = sorted(self.changes, key=lambda each: bool(each.after)), []
        for change in changes:
            self.objects.content(change.after)
        try:
            for change in changes:
                put_file(self.objects, self.root, change.path, change.after)
                done.append(change)
        except OSError as error:
            for change in reverse(done):
                put_file(self.objects, self.root, change.path, change.after)
            raise HarnessError(f"No file was changed, because one cannot be written: {error}.") from None

    async def _merge(self, ours: str, change: FileChange) -> str | None:
        if ours in (change.before, change.after):
            return change.after
        if (
            not change.after
            and object_id(ours) == object_id(change.before)
            and _kind(ours) == _kind(change.before)
        ):
            return ""
        versions = (ours, change.before, change.after)
        if not all(each.startswith("100") for each in versions):
            return None
        mode = mode_of(change.after if mode_of(ours) == mode_of(change.before) else ours)
        if object_id(change.before) in (object_id(ours), object_id(change.after)):
            return (
                f"{mode} {object_id(change.after if object_id(ours) == object_id(change.before) else ours)}"
            )
        now, base, theirs = map(self.objects.content, versions)
        if b"\0" in now + base + theirs:
            return None
        if base.startswith(theirs) and now.startswith(base) and base.endswith(b"\n"):
            # Lines that were appended, with more after them. To git, changes that touch are a conflict.
            merged: bytes | None = theirs + now[len(base) :]
        elif theirs.startswith(base) and now.startswith(base) and now.endswith(b"\n"):
            merged = now + theirs[len(base) :]
        else:
            merged = await git.merge_text(self.objects, now, base, theirs)
        return None if merged is None else f"{mode} {self.objects.put(merged)}"

    def _absolute(self, path: str) -> str:
        return f"{self.root}/{disk_name(path)}"

    def _on_disk(self, path: str) -> str:
        absolute = self._absolute(path)
        if os.path.realpath(folder := os.path.dirname(absolute)) != folder:
            return _UNUSABLE
        try:
            info = os.lstat(absolute)
            if stat.S_ISLNK(info.st_mode):
                return f"{LINK} {self.objects.put(os.fsencode(os.readlink(absolute)))}"
            if not stat.S_ISREG(info.st_mode) or info.st_size > MAX_FILE_BYTES:
                return _UNUSABLE
            with open(os.open(absolute, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK), "rb") as file:
                return f"100{info.st_mode & 0o777:03o} {self.objects.put(file.read())}"
        except FileNotFoundError:
            return ""
        except (NotADirectoryError, PermissionError):
            return _UNUSABLE

    def _spare_live_files(self, changing: list[str]) -> None:
        """A SQLite database and the files beside it change together or not at all."""
        groups = dict.fromkeys(map(self._with_its_database, changing))
        is_open = open_for_writing([self._absolute(path) for group in groups for path in group])
        for group in groups:
            own = {path for path in group if self._wanted.get(path) != self._now.get(path)}
            if not self.not_stored.isdisjoint(group):
                self.not_stored |= own
                self._wanted |= {path: self._now[path] for path in own}
            elif not is_open.isdisjoint(map(self._absolute, group)) or self._would_mismatch(group, own):
                self.in_use |= own
                self.conflicts |= own
            elif not self.conflicts.isdisjoint(group):
                self.conflicts |= own

    def _with_its_database(self, path: str) -> tuple[str, ...]:
        main = re.sub(f"({'|'.join(SQLITE_PARTS)})$", "", path)
        versions = (self._now.get(main) or self._on_disk(main), self._wanted.get(main, ""))
        # A database that is too large to look into is known by the name of its log.
        is_database = any(
            main != path and os.path.isfile(self._absolute(main))
            if is_noted(each)
            else self.objects.content(each).startswith(_SQLITE_HEADER)
            for each in versions
        )
        return tuple(main + part for part in SQLITE_PARTS) if is_database else (path,)

    def _would_mismatch(self, group: tuple[str, ...], changing: set[str]) -> bool:
        """Whether a database would be left with a log that was written for another version of it.

        Rows in a log are later edits that the database's own file does not show.
        """
        main = group[0]
        for log in {main + part for part in _SQLITE_LOGS}.intersection(group):
            if main in changing and log not in changing:
                with contextlib.suppress(OSError):
                    if os.lstat(self._absolute(log)).st_size:
                        return True
            elif main not in changing and log in changing and self.objects.content(self._wanted[log]):
                return True
        return False

    def _is_cleared(self, path: str) -> bool:
        """Whether this merge deletes what is in the way of a file there."""
        gone = {
            self._absolute(each) for each, wanted in self._wanted.items() if self._now[each] and not wanted
        }
        absolute = self._absolute(path)
        if any(absolute.startswith(f"{each}/") for each in gone):
            return True
        inside = (f"{folder}/{name}" for folder, _, names in os.walk(absolute) for name in names)
        return os.path.realpath(absolute) == absolute and os.path.isdir(absolute) and gone.issuperset(inside)


def put_file(objects: Objects, root: str, path: str, version: str) -> None:
    """Give that path that version, in one step. "" deletes it."""
    absolute = f"{root}/{disk_name(path)}"
    if os.path.realpath(folder := os.path.dirname(absolute)) != folder:
        raise NotADirectoryError(f"{folder} has become a link")
    if not version:
        os.unlink(absolute)
        with contextlib.suppress(OSError):
            while folder != root:
                os.rmdir(folder)
                folder = os.path.dirname(folder)
        return
    os.makedirs(folder, exist_ok=True)
    if os.path.isdir(absolute) and not os.path.islink(absolute):
        os.rmdir(absolute)
    with tempfile.TemporaryDirectory(dir=folder, prefix=".onyx-") as staging:
        if mode_of(version) == LINK:
            os.symlink(os.fsdecode(objects.content(version)), f"{staging}/new")
        else:
            with open(f"{staging}/new", "xb") as file:
                file.write(objects.content(version))
                os.fchmod(file.fileno(), int(mode_of(version), 8) & 0o777)
        os.replace(f"{staging}/new", absolute)
