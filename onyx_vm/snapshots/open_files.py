"""Whether a program has a file open for writing. If that is replaced, what it writes next is lost."""

import contextlib
import fcntl
import os
import re
import signal
import subprocess
import sys
from collections.abc import Sequence

_LSOF_BATCH = 500
_LSOF_SECONDS = 60


def open_for_writing(paths: Sequence[str]) -> set[str]:
    """Of those absolute paths. Programs on other machines are not seen."""
    answers = {path: _by_lease(path) for path in paths if os.path.isfile(path) and not os.path.islink(path)}
    unknown = [path for path, answer in answers.items() if answer is None]
    return {path for path, answer in answers.items() if answer} | by_lsof(unknown)


def _by_lease(path: str) -> bool | None:
    """Linux refuses a read lease on such a file. None where it gives no leases, or not to this user."""
    if sys.platform != "linux":
        return None
    with contextlib.suppress(OSError), contextlib.ExitStack() as stack:
        try:
            descriptor = os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
            stack.callback(os.close, descriptor)
            # Whoever opens the file meanwhile sends a signal. Unlike SIGIO, this one is ignored by default.
            fcntl.fcntl(descriptor, fcntl.F_SETSIG, signal.SIGURG)
            fcntl.fcntl(descriptor, fcntl.F_SETLEASE, fcntl.F_RDLCK)
        except BlockingIOError:
            return True
        return False
    return None


def by_lsof(paths: Sequence[str]) -> set[str]:
    written: set[int] = set()
    for start in range(0, len(paths), _LSOF_BATCH):
        with contextlib.suppress(OSError, subprocess.TimeoutExpired):
            words = ["lsof", "-w", "-F", "ai", "--", *paths[start : start + _LSOF_BATCH]]
            # Not by the user's PATH, which may have a folder that agents can write.
            env = {"PATH": "/usr/sbin:/usr/bin"}
            listed = subprocess.run(words, capture_output=True, env=env, timeout=_LSOF_SECONDS).stdout
            written.update(map(int, re.findall(rb"^a[wu]\ni(\d+)$", listed, re.MULTILINE)))
    return {path for path in paths if written and os.path.exists(path) and os.stat(path).st_ino in written}
