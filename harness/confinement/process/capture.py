"""A command's output for a model: its head and tail in bounded memory, and the whole of it in a file."""

import os
import re
import tempfile
from collections.abc import Callable
from typing import BinaryIO

from harness.redaction import after_cut, before_cut

HEAD_BYTES = 10_000
TAIL_BYTES = 20_000
MAX_LINE_BYTES = 64_000
MAX_FILE_BYTES = 100_000_000
MAX_FILES = 1_000
MAX_FOLDER_BYTES = 1_000_000_000

ESCAPE_SEQUENCES = re.compile(r"\x1b(\[[0-?]*[ -/]*[@-~]|\][^\x07\x1b\n]*(\x07|\x1b\\)|[()][0-9A-Z])")
COLOUR = re.compile(r"(\x1b\[[0-9;]{0,40}m)")
CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


class Capture:
    def __init__(self, folder: Callable[[], str]) -> None:
        """`folder` is called only if there is too much to show."""
        self._folder = folder
        self._line = self._head = self._tail = b""
        self._size = 0
        self._file: BinaryIO | None = None
        self.path: str | None = None
        self._saved = 0

    def add(self, data: bytes) -> None:
        """A line is held back until it ends, because a progress bar may yet draw over it."""
        lines, newline, line = (self._line + data).rpartition(b"\n")
        if b"\r" in lines:
            lines = b"\n".join(map(_last_frame, lines.split(b"\n")))
        self._line = _last_frame(line) + (b"\r" if line.endswith(b"\r") else b"")
        self._keep(lines + newline)
        if len(self._line) > MAX_LINE_BYTES:
            self._keep(self._line)
            self._line = b""

    def finish(self) -> str:
        self._keep(_last_frame(self._line))
        self._line = b""
        if self._file:
            self._file.close()
        if not (note := self._note()):
            return _printable(self._head + self._tail)
        return f"{before_cut(_printable(self._head))}{note}{after_cut(_printable(self._tail))}"

    def coloured(self) -> str:
        """What `finish` returned, with its colour codes and not redacted. Empty if it had none."""
        pieces = COLOUR.split((self._head + self._note().encode() + self._tail).decode(errors="replace"))
        pieces[::2] = [_printable(each.encode()) for each in pieces[::2]]
        return "".join(pieces) if len(pieces) > 1 else ""

    def _note(self) -> str:
        if not (cut := self._size - len(self._head) - len(self._tail)):
            return ""
        if not self._saved:
            where = "They could not be saved"
        elif self._saved < self._size:
            where = f"The first {self._saved:,} bytes are in {self.path}"
        else:
            where = f"The whole output is in {self.path}"
        return f"\n[... {cut:,} of {self._size:,} bytes left out. {where} ...]\n"

    def _keep(self, data: bytes) -> None:
        before, self._size = self._size, self._size + len(data)
        if self._size > HEAD_BYTES + TAIL_BYTES:
            first = before <= HEAD_BYTES + TAIL_BYTES
            self._save(self._head + self._tail + data if first else data, first)
        room = HEAD_BYTES - len(self._head)
        self._head += data[:room]
        self._tail = (self._tail + data[room:][-TAIL_BYTES:])[-TAIL_BYTES:]

    def _save(self, data: bytes, first: bool) -> None:
        try:
            if first:
                make_room(folder := self._folder())
                descriptor, self.path = tempfile.mkstemp(".txt", "output-", folder)
                self._file = os.fdopen(descriptor, "wb", buffering=0)
            if self._file and self._saved < MAX_FILE_BYTES:
                self._saved += self._file.write(data[: MAX_FILE_BYTES - self._saved])
        except OSError:  # A full disk must not cost the head and the tail too.
            if self._file:
                self._file.close()
            self._file = None


def make_room(folder: str) -> None:
    """Delete the oldest saved outputs, since a run may last for months."""
    with os.scandir(folder) as entries:
        newest_first = sorted(filter(os.DirEntry.is_file, entries), key=lambda entry: -entry.stat().st_mtime)
    total = 0
    for count, entry in enumerate(newest_first, 1):
        total += entry.stat().st_size
        if total > MAX_FOLDER_BYTES or count >= MAX_FILES:
            os.unlink(entry)


def _last_frame(line: bytes) -> bytes:
    return line.rstrip(b"\r").rpartition(b"\r")[2]


def _printable(data: bytes) -> str:
    return CONTROLS.sub("\ufffd", ESCAPE_SEQUENCES.sub("", data.decode(errors="replace")))
