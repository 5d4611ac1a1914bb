"""Opening workspace files from the host, which no sandbox protects.

`Workspace.resolve` returns a path that is free of links. It is then opened one folder at a time without
following any, so a link that a command swaps in after the check is an error instead of a way out.
"""

import contextlib
import errno
import fcntl
import os
import stat
import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import BinaryIO

from harness.atomic import write_atomically
from harness.confinement.workspace import Workspace
from harness.errors import ToolError

MAX_FILE_BYTES = 50_000_000
LOCK_SECONDS = 60

_LOCKABLE_FOLDER = os.O_RDONLY | os.O_DIRECTORY
_FOLDER = getattr(os, "O_PATH", os.O_RDONLY) | os.O_DIRECTORY | os.O_NOFOLLOW


@dataclass(frozen=True)
class Place:
    """A name in a folder that is held open."""

    path: str
    """As the caller wrote it."""
    folder: int
    name: str

    def open(self, mode: str = "rb") -> BinaryIO:
        def opener(name: str, flags: int) -> int:
            return os.open(name, flags | os.O_NOFOLLOW | os.O_NONBLOCK, 0o666, dir_fd=self.folder)

        file: BinaryIO = open(self.name, mode, opener=opener)  # type: ignore[assignment]  # noqa: SIM115
        if not stat.S_ISREG(os.fstat(file.fileno()).st_mode):
            file.close()
            raise ToolError(f"{self.path} is a pipe or a device, not a regular file.")
        return file

    def read(self, limit: int = MAX_FILE_BYTES) -> bytes:
        with self.open() as file:
            size = os.fstat(file.fileno()).st_size
            if size > limit:
                raise ToolError(
                    f"{self.path} has {size:,} bytes, over the limit of {limit:,}. Use a command on it."
                )
            return file.read(limit)

    def check_replaceable(self) -> None:
        """A rename would also replace a read-only file or a pipe, so ask the file itself."""
        with contextlib.suppress(FileNotFoundError):
            self.open().close()
            if not os.access(self.name, os.W_OK, dir_fd=self.folder):
                raise PermissionError(errno.EACCES, "the file is read-only")

    def replace(self, data: bytes) -> None:
        self.check_replaceable()
        write_atomically(self.name, data, dir_fd=self.folder)


@contextlib.contextmanager
def locate(workspace: Workspace, path: str, *, write: bool = False, create: bool = False) -> Iterator[Place]:
    """With `write`, other writers wait, in any process. `create` makes missing folders.

    What the operating system refuses, here or in the block, becomes a ToolError.
    """
    with explained(f"{'write' if write else 'read'} {path}"), contextlib.ExitStack() as stack:

        def enter(name: str, flags: int, parent: int | None) -> int:
            descriptor = os.open(name, flags, dir_fd=parent)
            stack.callback(os.close, descriptor)
            return descriptor

        real = workspace.resolve(path, write=write)
        for name in {os.path.join(workspace.cwd, path), str(real)}:
            workspace.env_files.notice(name)
        folder = enter("/", _FOLDER, None)
        for name in real.parts[1:-1]:
            if create and not os.access(name, os.F_OK, dir_fd=folder):
                with contextlib.suppress(FileExistsError):
                    os.mkdir(name, dir_fd=folder)
            folder = enter(name, _FOLDER, folder)
        if write:
            _lock(enter(".", _LOCKABLE_FOLDER, folder))
        yield Place(path, folder, real.name or ".")


@contextlib.contextmanager
def explained(action: str) -> Iterator[None]:
    try:
        yield
    except IsADirectoryError:
        raise ToolError(f"Cannot {action}: it is a folder.") from None
    except (OSError, ValueError) as error:
        raise ToolError(f"Cannot {action}: {getattr(error, 'strerror', None) or error}.") from None


def _lock(folder: int) -> None:
    """The lock is on the folder, since each write puts a new file in the old one's place."""
    deadline = time.monotonic() + LOCK_SECONDS
    while time.monotonic() < deadline:
        with contextlib.suppress(BlockingIOError):
            return fcntl.flock(folder, fcntl.LOCK_EX | fcntl.LOCK_NB)
        time.sleep(0.002)
    raise TimeoutError(f"another process has kept its folder locked for {LOCK_SECONDS} seconds")
