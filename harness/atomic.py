"""Replace a file so that a reader, or a crash, finds the old content or the new and nothing between."""

import contextlib
import os
import stat
from collections.abc import Iterable
from pathlib import Path


def write_privately(path: Path, data: bytes) -> None:
    """For an export that only its owner may read. A link is followed, and a pipe or device written to."""
    if path.exists() and not path.is_file():
        path.write_bytes(data)
    else:
        write_atomically(path.resolve(), data, 0o600)


def write_atomically(
    path: str | Path, data: bytes | Iterable[bytes], mode: int | None = None, *, dir_fd: int | None = None
) -> None:
    """Without `mode`, an existing file keeps its own and a new one follows the umask.

    The folder must exist. A symbolic link at `path` is replaced, not followed.
    """
    try:
        old = os.lstat(path, dir_fd=dir_fd)
    except FileNotFoundError:
        old = None
    if mode is None and old and stat.S_ISREG(old.st_mode):
        mode = old.st_mode & 0o777
    temporary = Path(path).with_name(f".{os.urandom(8).hex()}.tmp")
    flags = os.O_WRONLY | os.O_CREAT | os.O_EXCL
    descriptor = os.open(temporary, flags, 0o666 if mode is None else mode, dir_fd=dir_fd)
    try:
        with open(descriptor, "wb") as file:
            if old:
                with contextlib.suppress(OSError):  # Only root may give a file away.
                    os.fchown(descriptor, old.st_uid, old.st_gid)
            if mode is not None:
                os.fchmod(descriptor, mode)
            file.writelines([data] if isinstance(data, bytes) else data)
            file.flush()
            os.fsync(descriptor)
        os.replace(temporary, path, src_dir_fd=dir_fd, dst_dir_fd=dir_fd)
    except BaseException:
        os.unlink(temporary, dir_fd=dir_fd)
        raise
