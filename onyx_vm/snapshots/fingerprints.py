"""A quick test that nothing in a folder has changed, for trees so large that listing them takes too long.

Half of a listing's time goes to reading the names again, and to the objects that `os.lstat` makes. A
fingerprint is the kernel's own records of the folder and of each entry, compared as bytes. They hold all
that a listing does, and the folder's record changes when an entry is added, removed or renamed.
"""

import ctypes
import os
import sys
from dataclasses import dataclass
from itertools import repeat

_RECORD = 144
"""The largest `struct stat` that Linux has."""
_BATCH = 256
_AT_SYMLINK_NOFOLLOW = 0x100
_fstatat = getattr(ctypes.CDLL(None), "fstatat", None) if sys.platform == "linux" else None


@dataclass(slots=True)
class Fingerprint:
    names: list[bytes]
    records: bytes


class Fingerprinter:
    """For one thread at a time."""

    def __init__(self) -> None:
        buffer = ctypes.create_string_buffer(_RECORD * _BATCH)
        self._slots = [ctypes.byref(buffer, _RECORD * at) for at in range(_BATCH)]
        self._bytes = memoryview(buffer)

    def take(self, folder: int, names: list[str]) -> Fingerprint | None:
        encoded = [b".", *map(os.fsencode, names)]
        return Fingerprint(encoded, records) if (records := self._read(folder, encoded)) else None

    def matches(self, folder: int, fingerprint: Fingerprint) -> bool:
        return self._read(folder, fingerprint.names) == fingerprint.records

    def _read(self, folder: int, names: list[bytes]) -> bytes | None:
        """None if an entry is gone, or if this system lacks the call."""
        if _fstatat is None:
            return None
        records = []
        for start in range(0, len(names), _BATCH):
            batch = names[start : start + _BATCH]
            if any(map(_fstatat, repeat(folder), batch, self._slots, repeat(_AT_SYMLINK_NOFOLLOW))):
                return None
            records.append(self._bytes[: _RECORD * len(batch)].tobytes())
        return b"".join(records)
