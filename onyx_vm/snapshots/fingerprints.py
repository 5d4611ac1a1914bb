"""A quick test that nothing in a folder has changed, for trees so large that listing them takes too long.

Half of a listing's time goes to reading the names again, and to the objects that `os.lstat` makes. A
fingerprint is the kernel's own records of the folder and of each file, compared as bytes. They hold all
that a listing does, and the folder's record changes when an entry is added, removed or renamed. A folder
inside it has a fingerprint of its own.
"""

import ctypes
import os
import sys
from dataclasses import dataclass
from itertools import repeat

_RECORD = 144
"""The largest `struct stat` that Linux has."""
_converted = ctypes.c_int.from_param
"""Otherwise ctypes converts a number anew for each call."""
_AT_SYMLINK_NOFOLLOW = _converted(0x100)
_fstatat = getattr(ctypes.CDLL(None), "fstatat", None) if sys.platform == "linux" else None


@dataclass(slots=True)
class Fingerprint:
    names: list[bytes]
    records: bytes


class Fingerprinter:
    """For one thread at a time."""

    def __init__(self) -> None:
        self._make_room(256)

    def _make_room(self, records: int) -> None:
        buffer = ctypes.create_string_buffer(_RECORD * records)
        self._slots = [ctypes.byref(buffer, _RECORD * at) for at in range(records)]
        self._bytes = memoryview(buffer)

    def take(self, folder: int) -> Fingerprint | None:
        with os.scandir(folder) as entries:
            names = [each.name for each in entries if not each.is_dir(follow_symlinks=False)]
        encoded = [b".", *map(os.fsencode, names)]
        return Fingerprint(encoded, records) if (records := self._read(folder, encoded)) else None

    def matches(self, folder: int, fingerprint: Fingerprint) -> bool:
        return self._read(folder, fingerprint.names) == fingerprint.records

    def _read(self, folder: int, names: list[bytes]) -> bytes | None:
        """None if an entry is gone, or if this system lacks the call."""
        if _fstatat is None:
            return None
        if len(names) > len(self._slots):
            self._make_room(len(names) * 5 // 4)
        if any(map(_fstatat, repeat(_converted(folder)), names, self._slots, repeat(_AT_SYMLINK_NOFOLLOW))):
            return None
        return self._bytes[: _RECORD * len(names)].tobytes()
