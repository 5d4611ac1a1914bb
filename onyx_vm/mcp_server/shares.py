"""The shares of a daily ceiling, as files, so that all of a user's servers count them."""

import contextlib
import fcntl
import os
import time
from collections.abc import Iterator
from decimal import Decimal
from pathlib import Path
from typing import TextIO

from harness.config import onyx_home
from harness.confinement.paths import digest
from harness.errors import HarnessError
from onyx_vm.model.records import DAY


class DailyShares:
    """A file holds a run's budget and id. It is locked while the run works, so a killed server lets go."""

    def __init__(self) -> None:
        self._folder = onyx_home() / "mcp-shares"
        self._held: dict[str, TextIO] = {}

    @contextlib.contextmanager
    def alone(self) -> Iterator[None]:
        """Inside it, no other server counts or takes shares."""
        self._folder.mkdir(parents=True, exist_ok=True)
        with (self._folder / ".lock").open("a") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            yield

    def hold(self, run: str, budget: Decimal) -> None:
        path = self._folder / f"{digest(run)}.share"
        if path.exists() and _is_locked(path):
            raise HarnessError(f"Run {run} is already running.")
        file = self._held[run] = path.open("w")
        fcntl.flock(file, fcntl.LOCK_SH)
        print(budget, run, file=file, flush=True)

    def release(self, run: str) -> None:
        # Alone, or another server could read the run's cost before its last call, and then find no share.
        with self.alone(), self._held.pop(run) as file:
            os.utime(file.fileno())

    def all(self, active: set[str]) -> dict[str, Decimal | None]:
        """Each run that a server started, with its budget if that is still held.

        Those that are neither held nor `active` are forgotten after a day.
        """
        shares: dict[str, Decimal | None] = {}
        for path in self._folder.glob("*.share"):
            budget, _, run = path.read_text().strip().partition(" ")
            shares[run] = Decimal(budget) if _is_locked(path) else None
            if shares[run] is None and run not in active and path.stat().st_mtime < time.time() - DAY:
                path.unlink()
        return shares


def _is_locked(path: Path) -> bool:
    with path.open() as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
    return False
