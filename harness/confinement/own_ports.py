"""The ports on which this user's Onyx processes listen, so that no grant of `localhost` opens them."""

import contextlib
import fcntl
import socket
from collections.abc import Iterator

from harness.config import onyx_home


@contextlib.contextmanager
def closed_to_runs(port: int) -> Iterator[None]:
    """A lock on a file marks the port, so the mark ends with a killed process."""
    (folder := onyx_home() / "ports").parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    folder.mkdir(exist_ok=True)
    with (folder / str(port)).open("a") as file:
        fcntl.flock(file, fcntl.LOCK_SH)
        try:
            yield
        finally:
            (folder / str(port)).unlink(missing_ok=True)


def is_own(address: str, port: int | None) -> bool:
    try:
        with (onyx_home() / "ports" / str(port)).open() as file:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return _is_this_machine(address)
    except OSError:
        pass
    return False


def _is_this_machine(address: str) -> bool:
    try:
        with socket.socket(socket.AF_INET6 if ":" in address else socket.AF_INET) as trial:
            trial.bind((address, 0))
    except OSError:
        return False
    return True
