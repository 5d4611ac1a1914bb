"""The one way that Onyx changes what it has learned: snapshot, apply, record.

A change holds each file as it was and as it will be. It is first saved whole as `pending.json`, then
applied file by file, then renamed into the project's history. Whoever next takes the lock finishes a change
that a crash cut short, so a change happens entirely or not at all, and once.
"""

import os
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import Literal

import msgspec
from msgspec import Struct

from harness.atomic import write_atomically
from harness.config import onyx_home, private_folder
from harness.errors import ToolError
from harness.learned.files import File, Tree, decode, read_file, read_tree, readable
from harness.learned.folders import LOCAL, Project, is_shared, learned_root
from harness.learned.migration import bring_up_to_date, is_current
from harness.learned.scan import scan
from harness.learned.three_way import in_style_of, merge_files


class Edit(Struct):
    before: File | None
    after: File | None


class Change(Struct):
    id: str
    time: datetime
    author: str
    title: str
    project: str
    edits: dict[str, Edit] = {}
    """By path from $ONYX_HOME. That of an instruction file elsewhere is absolute."""
    bookkeeping: dict[str, File | None] = {}
    """Offsets and queue entries. They are written with the edits, and undo leaves them alone."""
    evidence: str = ""
    undoes: str | None = None
    also_undoes: list[str] = []
    keys: list[str] = []
    """Of what it applies. Undoing the change declines them, so that it is not made again."""
    version: Literal[1] = 1


class Draft:
    """A change being put together. Reads see its earlier writes, and the disk sees nothing yet."""

    def __init__(self, project: Project, author: str = "", title: str = "") -> None:
        self.project = project
        self.change = Change(os.urandom(4).hex(), datetime.now(UTC), author, title, project.folder.name)
        self._home = onyx_home()

    def read(self, path: Path) -> File | None:
        edit = self.change.edits.get(self._key(path))
        return edit.after if edit else read_file(path)

    def put(self, path: Path, file: File | None) -> None:
        """Write exact bytes, or delete."""
        edit = self.change.edits.pop(self._key(path), None)
        before = edit.before if edit else read_file(path)
        if before != file:
            self.change.edits[self._key(path)] = Edit(before, file)

    def text(self, path: Path) -> str:
        return readable(self.read(path), path)

    def write(self, path: Path, text: str) -> None:
        """Write text that an agent will be told. Its new lines are scanned."""
        old = self.read(path)
        known = set(readable(old, path).split("\n"))
        scan("\n".join(line for line in text.split("\n") if line not in known))
        self.put(
            path, File(in_style_of((old and old.text) or "", text).encode(), bool(old and old.executable))
        )

    def tree(self, folder: Path) -> Tree:
        prefix = f"{self._key(folder)}/"
        edits = self.change.edits.items()
        edited = {key.removeprefix(prefix): edit.after for key, edit in edits if key.startswith(prefix)}
        return {name: file for name, file in {**read_tree(folder), **edited}.items() if file}

    def put_tree(self, folder: Path, tree: Tree) -> None:
        for name in sorted({*self.tree(folder), *tree}):
            self.put(folder / name, tree.get(name))

    def put_bookkeeping(self, path: Path, file: File | None) -> None:
        self.change.bookkeeping[self._key(path)] = file

    def _key(self, path: Path) -> str:
        if path.is_relative_to(self._home):
            return path.relative_to(self._home).as_posix()
        # Agents work in the project, and could leave a link there to any file of the user's.
        if path.resolve() != path or not path.is_file():
            raise ToolError(f"{path} is gone, or has become a link.")
        return str(path)


@contextmanager
def changing(project: Project, author: str, title: str) -> Iterator[Draft]:
    """Commit the draft when the block ends without an error. It holds the lock, so never await inside."""
    with locked():
        if project.sync:
            project.sync(project)
        draft = Draft(project, author, title)
        yield draft
        if draft.change.edits or draft.change.bookkeeping:
            write_atomically(_pending(), msgspec.json.encode(draft.change))
            _flush(learned_root())
            _finish(draft.change)
            if project.sync:
                project.sync(project)


@contextmanager
def locked() -> Iterator[None]:
    try:
        with file_lock(learned_root() / ".lock"):
            _recover()
            bring_up_to_date()
            yield
    except OSError as error:
        raise ToolError(
            f"Cannot write under {learned_root()}: {error}. Put that right and try again."
        ) from None


def file_lock(path: Path, timeout: float = -1) -> AbstractContextManager[object]:
    """Raises TimeoutError. The system frees the lock when its holder dies."""
    from filelock import FileLock

    private_folder(learned_root().name)
    return FileLock(path, timeout=timeout)


def settle() -> None:
    """Finish any pending change. Call this before reading, so as not to see half of one."""
    if _pending().exists() or (not is_current() and learned_root().exists()):
        with locked():
            pass


def refresh(project: Project) -> None:
    """As `settle`, and on a cluster also get what other machines have changed. It may wait for the store."""
    if project.sync:
        with locked():
            project.sync(project)
    settle()


def _pending() -> Path:
    return learned_root() / "pending.json"


def _recover() -> None:
    _sweep(learned_root())
    if _pending().exists():
        change = decode(_pending().read_bytes(), Change, _pending())
        for key in [*change.edits, *change.bookkeeping]:
            _sweep((onyx_home() / key).parent)
        _finish(change)


def _sweep(folder: Path) -> None:
    """Delete temporary files of killed writes. In a skill's folder, one would look like a person's edit."""
    for leftover in folder.glob(f".{'[0-9a-f]' * 16}.tmp"):
        leftover.unlink()


def _finish(change: Change) -> None:
    home = onyx_home()
    # Deletions go first, because a folder may take a file's place.
    for key, edit in sorted(change.edits.items(), key=lambda item: item[1].after is not None):
        # A person may have edited the file since a crash. Where that conflicts, theirs stays.
        with suppress(ValueError):
            store_file(home / key, merge_files(edit.before, read_file(home / key), edit.after))
    for key, file in change.bookkeeping.items():
        store_file(home / key, file)
    if change.edits:
        history = learned_root() / change.project / "history"
        history.mkdir(parents=True, exist_ok=True)
        suffix = ".json" if is_shared(change.project, change.edits) else LOCAL
        _pending().replace(history / f"{change.time:%Y%m%dT%H%M%S%f}-{change.id}{suffix}")
    else:
        _pending().unlink()
    _flush(learned_root())


def store_file(path: Path, file: File | None) -> None:
    if file:
        path.parent.mkdir(parents=True, exist_ok=True)
        # Through a link, since people keep such files in a repository of their own.
        write_atomically(os.path.realpath(path), file.data, 0o755 if file.executable else 0o644)
        _flush(path.parent)
    elif not path.is_dir():
        with suppress(FileNotFoundError, NotADirectoryError):
            path.unlink()
        with suppress(OSError):
            os.removedirs(path.parent)


def _flush(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
