"""The table that says what may be done with each path. File tools and every sandbox follow it."""

import os
import sys
from collections.abc import Iterable
from enum import IntEnum
from pathlib import Path

from harness.config import onyx_home
from harness.confinement.paths import home, names_in, path_and_parents, within
from harness.confinement.scratch import caches
from harness.confinement.toolchains import system_secrets


class Access(IntEnum):
    NONE = 0
    READ = 1
    WRITE = 2


class Rules(dict[str, Access]):
    """Real paths and their access. The rule nearest to a path decides; with none, there is no access."""

    def access(self, path: str) -> Access:
        return next((self[step] for step in path_and_parents(path) if step in self), Access.NONE)

    def inherited(self, path: str) -> Access:
        """What would apply to `path` if it had no rule of its own."""
        return Access.NONE if path == "/" else self.access(os.path.dirname(path))

    def allow(self, paths: Iterable[str], access: Access) -> None:
        for path in paths:
            if self.access(path) < access:
                self[path] = access

    def outermost_first(self) -> list[tuple[str, Access]]:
        """The rules that differ from what their path would inherit, parents before children."""
        return [(path, access) for path, access in sorted(self.items()) if access != self.inherited(path)]


def build_rules(
    *, tools: Iterable[str], readable: list[str], writable: Iterable[str], protected: Iterable[str]
) -> Rules:
    """The paths in `protected` stay read-only, even inside a writable folder."""
    user, ours = home(), os.path.realpath(onyx_home())
    hidden = [*system_secrets(), caches(), ours, os.path.realpath(f"{ours}/config.toml")]
    if within(user, readable):
        # A grant that takes in the home folder is meant for its documents, not for keys and start-up files.
        hidden += [os.path.realpath(f"{user}/{name}") for name in names_in(user) if name.startswith(".")]
    elif user != "/":
        hidden.append(user)
    rules = Rules(dict.fromkeys(hidden, Access.NONE))
    rules.allow(sorted(writable), Access.WRITE)
    rules.allow(sorted([*readable, *tools]), Access.READ)
    rules.update({path: Access.READ for path in protected if rules.access(path) is Access.WRITE})
    rules[ours] = Access.NONE
    return rules


def own_code() -> list[str]:
    """The folders that the host imports from. They may be in the workspace, as a project's .venv is."""
    harness = Path(__file__).resolve().parents[1]
    packages = (harness, harness.with_name("onyx_vm"))
    # The parts too, since the workspace itself may be the environment, as after `python -m venv .`.
    parts = (f"{sys.prefix}/{part}" for part in ("bin", "lib", "pyvenv.cfg"))
    found = (sys.prefix, sys.base_prefix, *parts, *map(str, packages))
    return [os.path.realpath(path) for path in found if os.path.exists(path)]
