"""In a retry: takes back the ignored and large files that steps made, although no snapshot holds them.

They are moved into the snapshots' folder and never deleted, and are moved back if their step is kept after
all. One that was there before its step changed it cannot be had as it was, which is a conflict.
"""

import contextlib
import errno
import logging
import os
import shutil
import sys
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import takewhile
from pathlib import Path

from harness.confinement.paths import digest, within
from harness.errors import HarnessError
from onyx_vm.model.records import FileChange
from onyx_vm.model.versions import disk_name
from onyx_vm.snapshots.merging import is_stored, joined
from onyx_vm.snapshots.objects import Files, Objects

_log = logging.getLogger(__name__)


def shelves_of(objects: Objects) -> Path:
    """It has a folder for each run from whose output something was moved."""
    return objects.path / "set-aside"


def not_stored(changes: Iterable[FileChange]) -> Iterator[tuple[str, list[FileChange]]]:
    """By path, as `joined` has them. What is in `.onyx` is Onyx's own output, and stays."""
    for path, own in joined(changes).items():
        if not (all(map(is_stored, own)) or within(path, [".onyx"])):
            yield path, own


@dataclass
class SetAside:
    """As with a `Merge`, nothing in the folder changes until `write`."""

    root: str
    shelves: Sequence[Path]
    """Where the retries of this chain keep such files, this one's first."""
    files: Files
    """Those in the root now."""
    conflicts: set[str] = field(default_factory=set)
    _wanted: Files = field(default_factory=dict)

    def take_back(self, reversed_changes: Iterable[FileChange]) -> None:
        for path, own in not_stored(reversed_changes):
            left, found = own[0].before, own[-1].after
            if self._is_at(path, found) or (left and self._is_at(path, "")):
                continue
            is_in_use = within(os.path.realpath(sys.prefix), [self._absolute(path)])
            if found or len(own) > 1 or is_in_use or not self._is_at(path, left):
                self.conflicts.add(path)
            else:
                self._wanted[path] = ""

    def put_back(self, changes: Iterable[FileChange]) -> None:
        for path, own in not_stored(changes):
            left = own[-1].after
            if self._is_at(path, left):
                continue
            if self._is_at(path, "") and (self.files.get(path) == left or self._shelved(path, left)):
                self._wanted[path] = left
            else:
                self.conflicts.add(path)

    @property
    def changes(self) -> list[FileChange]:
        pairs = (FileChange(path, self.files.get(path, ""), each) for path, each in self._wanted.items())
        return [each for each in pairs if each.before != each.after and each.path not in self.conflicts]

    def is_current(self) -> bool:
        return all(os.path.lexists(self._absolute(each.path)) == bool(each.before) for each in self.changes)

    def write(self) -> None:
        for change in (changes := self.changes):
            here = Path(self._absolute(change.path))
            try:
                if here.parent.resolve() != here.parent:
                    raise NotADirectoryError(f"{here.parent} has become a link")
                if change.before:
                    _move(here, self._place(self.shelves[0], change.path, change.before), self.root)
                if shelved := self._shelved(change.path, change.after):
                    _move(shelved, here, str(self.shelves[0].parent))
            except OSError as error:
                raise HarnessError(
                    f"{here}, the output of an earlier run, cannot be moved: {error}."
                ) from None
        if any(each.before for each in changes):
            _log.warning("Earlier output that is ignored or large has been moved to %s.", self.shelves[0])

    def _is_at(self, path: str, version: str) -> bool:
        if path in self._wanted:
            return self._wanted[path] == version
        return self.files.get(path) == version if version else not os.path.lexists(self._absolute(path))

    def _absolute(self, path: str) -> str:
        return f"{self.root}/{disk_name(path)}"

    def _place(self, shelf: Path, path: str, version: str) -> Path:
        return shelf / digest(self.root + version) / disk_name(path)

    def _shelved(self, path: str, version: str) -> Path | None:
        return next(
            filter(os.path.lexists, (self._place(each, path, version) for each in self.shelves)), None
        )


def _move(source: Path, target: Path, top: str) -> None:
    """The source goes only when the target is whole. So do the folders under `top` that it leaves empty."""
    target.parent.mkdir(parents=True, exist_ok=True)
    try:
        source.rename(target)
    except OSError as error:
        if error.errno != errno.EXDEV:
            raise
        is_folder = source.is_dir() and not source.is_symlink()
        with tempfile.TemporaryDirectory(dir=target.parent, prefix=".onyx-") as staging:
            if is_folder:
                shutil.copytree(source, f"{staging}/new", symlinks=True)
            else:
                shutil.copy2(source, f"{staging}/new", follow_symlinks=False)
            os.rename(f"{staging}/new", target)
        if is_folder:
            shutil.rmtree(source)
        else:
            source.unlink()
    with contextlib.suppress(OSError):
        for folder in takewhile(lambda each: str(each) != top, source.parents):
            folder.rmdir()
