"""Standard error on a pipe that is full must not stop the event loop, and with it every run."""

import contextlib
import io
import os
import select
import shlex
import stat
import sys
import threading
from collections import deque
from collections.abc import Iterator
from typing import Any

MAX_WAITING_BYTES = 16_000_000
PATIENCE_SECONDS = 3
"""How long a command that has ended waits for a reader who takes nothing."""

stop_was_asked = threading.Event()
"""Set by SIGINT and SIGTERM."""
run = ""
"""The id of the run whose output this is, once it has begun."""


class _Pipe:
    """Writes at once while there is room, and otherwise from a thread, in order."""

    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor
        self._waiting: deque[bytes] = deque()
        self._size = 0
        self._changed = threading.Condition()

    def write(self, data: bytes, *, may_drop: bool) -> None:
        with self._changed:
            if may_drop and self._size > MAX_WAITING_BYTES:
                advice = f"All that it did: onyx trace {shlex.quote(run)}" if run else "List runs: onyx runs"
                note = f"\n[Output is left out here, because nobody read it. {advice}]\n".encode()
                data = b"" if self._waiting[-1].endswith(note) else note
            for start in range(0, len(data), select.PIPE_BUF):
                piece = data[start : start + select.PIPE_BUF]
                if not self._waiting and select.select([], [self._descriptor], [], 0)[1]:
                    os.write(self._descriptor, piece)
                    continue
                if not self._waiting:
                    threading.Thread(target=self._write_waiting, daemon=True).start()
                self._waiting.append(piece)
                self._size += len(piece)

    def _write_waiting(self) -> None:
        while True:
            with self._changed:
                piece = self._waiting[0]
            with contextlib.suppress(OSError):  # The reader has left.
                os.write(self._descriptor, piece)
            with self._changed:
                self._size -= len(self._waiting.popleft())
                self._changed.notify_all()
                if not self._waiting:
                    return

    def drain(self, patience: float | None) -> None:
        with self._changed:
            while self._waiting and self._changed.wait(patience):
                pass


class _Stream(io.RawIOBase):
    def __init__(self, pipe: _Pipe, descriptor: int) -> None:
        self._pipe, self._descriptor = pipe, descriptor

    def writable(self) -> bool:
        return True

    def fileno(self) -> int:
        return self._descriptor

    def write(self, data: Any) -> int:
        self._pipe.write(bytes(data), may_drop=self._descriptor == 2)
        return len(data)


@contextlib.contextmanager
def never_blocking() -> Iterator[None]:
    """With `2>&1`, standard output takes the same way, to keep the order. None of that is dropped."""
    errors = os.fstat(2)
    if not (stat.S_ISFIFO(errors.st_mode) or stat.S_ISSOCK(errors.st_mode)):
        yield
        return
    pipe, is_shared = _Pipe(2), os.path.samestat(errors, os.fstat(1))
    sys.stderr = io.TextIOWrapper(_Stream(pipe, 2), "utf-8", "replace", line_buffering=True)
    if is_shared:
        sys.stdout = io.TextIOWrapper(_Stream(pipe, 1), "utf-8", "replace", line_buffering=True)
    try:
        yield
    finally:
        sys.stdout.flush()
        pipe.drain(None if is_shared and not stop_was_asked.is_set() else PATIENCE_SECONDS)
