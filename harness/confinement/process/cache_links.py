"""Puts links to the user's downloads, and copies of small files, into a project's own cache."""

import contextlib
import glob
import itertools
import os
import shutil
import stat
import tempfile
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field

from harness.atomic import write_atomically
from harness.confinement.paths import read_text

MAX_ENTRIES = 20_000
"""Of each kind of file in a user's cache."""
_NEW_FILE = os.O_WRONLY | os.O_CREAT | os.O_EXCL


@dataclass
class Entries:
    """By their paths in the project's cache. A tool may rewrite a copy."""

    links: dict[str, str] = field(default_factory=dict)
    copies: dict[str, str] = field(default_factory=dict)
    trees: dict[str, str] = field(default_factory=dict)
    """Folders that are made anew, with a link for each file."""


def fill(cache: str, kind: str, entries: Entries, withdrawn: Collection[str] = ()) -> None:
    """What the cache has already stays, unless the user's file is newer.

    A tool cannot download to a link that leads nowhere. So the links of each `kind` are listed beside the
    cache, where no command can write, and one goes when its file is gone or `withdrawn`.
    """
    record = f"{cache}.{kind}-links"
    words = read_text(record).split("\0")
    before = dict(zip(words[::2], words[1::2], strict=False))
    kept = {name: path for name, path in before.items() if path not in withdrawn and os.path.exists(path)}
    for name in before.keys() - kept.keys():
        with contextlib.suppress(OSError), _folder_of(cache, name) as (parent, last):
            if stat.S_ISDIR(os.lstat(last, dir_fd=parent).st_mode):
                shutil.rmtree(last, dir_fd=parent)
            elif os.readlink(last, dir_fd=parent) == before[name]:
                os.unlink(last, dir_fd=parent)
    if (now := kept | entries.links | entries.trees) != before:
        text = "".join(f"{name}\0{path}\0" for name, path in now.items())
        with contextlib.suppress(OSError):
            write_atomically(record, os.fsencode(text))
    for name, source in (entries.trees | entries.links | entries.copies).items():
        with contextlib.suppress(OSError), _folder_of(cache, name) as (parent, last):
            if not _make_room(parent, last, source):
                continue
            if name in entries.links:
                os.symlink(source, last, dir_fd=parent)
            elif name in entries.trees:
                with tempfile.TemporaryDirectory(dir=os.path.dirname(cache)) as unfinished:
                    _link_files(source, f"{unfinished}/tree")
                    os.rename(f"{unfinished}/tree", last, dst_dir_fd=parent)
            else:
                with (
                    open(source, "rb") as old,
                    open(os.open(last, _NEW_FILE, 0o644, dir_fd=parent), "wb") as new,
                ):
                    shutil.copyfileobj(old, new)


def _link_files(source: str, target: str) -> None:
    for folder, _, names in os.walk(source):
        os.mkdir(made := target + folder.removeprefix(source))
        for name in names:
            os.symlink(f"{folder}/{name}", f"{made}/{name}")


@contextlib.contextmanager
def _folder_of(cache: str, name: str) -> Iterator[tuple[int, str]]:
    """Its descriptor, and the last part of `name`. Commands write in the cache, so no link is followed."""
    *folders, last = name.split("/")
    flags = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW
    with contextlib.ExitStack() as opened:
        opened.callback(os.close, parent := os.open(cache, flags))
        for folder in folders:
            with contextlib.suppress(FileExistsError):
                os.mkdir(folder, dir_fd=parent)
            opened.callback(os.close, parent := os.open(folder, flags, dir_fd=parent))
        yield parent, last


def _make_room(parent: int, name: str, source: str) -> bool:
    try:
        present = os.lstat(name, dir_fd=parent)
    except FileNotFoundError:
        return True
    if is_older := stat.S_ISREG(present.st_mode) and present.st_mtime < os.stat(source).st_mtime:
        os.unlink(name, dir_fd=parent)
    return is_older


def matching(folder: str, pattern: str, target: str) -> dict[str, str]:
    """The files of the user's `folder`, by the paths that they get under `target`."""
    names = itertools.islice(glob.iglob(pattern, root_dir=folder), MAX_ENTRIES)
    return {f"{target}/{name}": f"{folder}/{name}" for name in names}
