"""The files that this process's output ends up in, by a redirection or through a pipe such as `| tee`."""

import contextlib
import functools
import os
import stat
from collections.abc import Iterator

from harness.confinement.paths import names_in


def output_files() -> set[str]:
    """Absolute paths. Pipes are followed only where there is a /proc."""
    files = set()
    for target in (os.path.realpath(f"/dev/fd/{number}") for number in (1, 2)):
        name = os.path.basename(target)
        files |= _fed_by(name) if name.startswith("pipe:") else {target}
    return files


@functools.cache
def _fed_by(pipe: str) -> set[str]:
    """What the rest of a shell's pipeline has open for writing.

    A program that has started Onyx and reads its output is not part of one, since that is not its input.
    """
    readers: dict[str, list[str]] = {}
    for process in filter(str.isdecimal, names_in("/proc")):
        with contextlib.suppress(OSError):
            readers.setdefault(os.readlink(f"/proc/{process}/fd/0"), []).append(process)
    found, pending = set(), [pipe]
    while pending:
        for process in readers.pop(pending.pop(), ()):
            found.update(written := list(_written_by(process)))
            pending += [each for each in written if each.startswith("pipe:")]
    return {each for each in found if os.path.isabs(each)}


def _written_by(process: str) -> Iterator[str]:
    for number in names_in(f"/proc/{process}/fd"):
        with contextlib.suppress(OSError):
            # The link's own mode tells how the file was opened.
            if os.lstat(link := f"/proc/{process}/fd/{number}").st_mode & stat.S_IWUSR:
                yield os.readlink(link)
