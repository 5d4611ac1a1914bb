"""A run's private folders, made on first use."""

import hashlib
import os
import tempfile
import threading


def digest(text: str) -> str:
    return hashlib.sha256(os.fsencode(text)).hexdigest()[:16]


def caches() -> str:
    return os.path.realpath(f"{os.environ.get('XDG_CACHE_HOME') or os.path.expanduser('~/.cache')}/onyx")


class Scratch:
    """`tmp` is for commands to write, `output` for them to read, and they never see the rest."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._holder: tempfile.TemporaryDirectory[str] | None = None
        self.made: str | None = None

    @property
    def path(self) -> str:
        with self._lock:
            if self.made is None:
                self._holder = tempfile.TemporaryDirectory(prefix="onyx-", ignore_cleanup_errors=True)
                os.mkdir(f"{self._holder.name}/tmp")
                self.made = os.path.realpath(self._holder.name)
            return self.made

    @property
    def tmp(self) -> str:
        return f"{self.path}/tmp"

    @property
    def output(self) -> str:
        os.makedirs(folder := f"{self.path}/output", exist_ok=True)
        return folder

    def close(self) -> None:
        with self._lock:
            if self._holder:
                self._holder.cleanup()
            self._holder = self.made = None
