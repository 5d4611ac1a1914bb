"""What one agent may read, write and reach. Commands and file tools follow the same policy."""

import copy
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NoReturn, Self

from harness.config import onyx_home
from harness.confinement.env_files import EnvFiles
from harness.confinement.git.repository import affects_git, checked_out_at
from harness.confinement.grants import Grants
from harness.confinement.hosts import Host, covered
from harness.confinement.paths import home, within
from harness.confinement.policy import Permissions, real_path
from harness.confinement.rules import Access, Rules, build_rules
from harness.confinement.scratch import Scratch
from harness.errors import ConfigError, Refused, ToolError

NO_PERMISSIONS = Permissions()


@dataclass
class _Shared:
    """Lets a policy and its narrowed copies all see a later grant."""

    grants: Grants


class WorkspacePolicy:
    """Cheap to make and to narrow: nothing is looked up or created before it is needed."""

    def __init__(self, root: Path, permissions: Permissions = NO_PERMISSIONS) -> None:
        self.root = self.cwd = Path(os.path.realpath(root))
        self.refusals: set[str] = set()
        """Flags that would have allowed something."""
        self.undone: list[str] = []
        """What the git guard took back, in sentences."""
        self._shared = _Shared(Grants(str(self.root), permissions))
        self.scratch = Scratch()
        self.env_files = EnvFiles(str(self.root))
        self._hosts: tuple[str, ...] | None = None
        """What its network was narrowed to."""
        self._only: tuple[str, ...] | None = None
        self._also_readable: tuple[str, ...] = ()
        self.hidden: tuple[str, ...] = ()
        """What the program has hidden from it."""

    @property
    def grants(self) -> Grants:
        return self._shared.grants

    @property
    def temp(self) -> Path:
        """Its private temporary folder, which has the same path for commands and file tools."""
        return Path(self.scratch.tmp)

    @property
    def permissions(self) -> Permissions:
        return self.grants.permissions

    @property
    def net(self) -> bool:
        """Whether it has the whole network."""
        return (self.permissions.net or self.permissions.unconfined) and self._hosts is None

    @property
    def hosts(self) -> tuple[str, ...]:
        """What it may reach if it does not have the whole network."""
        return self.permissions.hosts if self._hosts is None else self._hosts

    @property
    def narrows_net(self) -> bool:
        return self._hosts is not None

    @property
    def writable(self) -> tuple[str, ...]:
        return self.grants.writable if self._only is None else self._only

    def grant(self, more: Permissions) -> None:
        """Widen the run's permissions. Narrowed copies gain them too, as far as they were not narrowed."""
        self._shared.grants = Grants(str(self.root), self.permissions.union(more))

    def narrow(
        self,
        *,
        cwd: str | None = None,
        read_only: bool = False,
        net: bool | Sequence[str] | None = None,
        writable: Sequence[str] | None = None,
        hidden: Sequence[str] = (),
    ) -> Self:
        """A copy that may do no more than this one. Paths start at the copy's `cwd`."""
        narrowed = copy.copy(self)
        if net is True and not (self.net or self.hosts):
            self.refuse("The network is not allowed here.", self.net_flag())
        elif net is not None and net is not True:
            narrowed._hosts = tuple(map(self._allowed_host, net or ()))
        if cwd is not None:
            narrowed.cwd = self.folder(cwd)
            folder = str(narrowed.cwd)
            repository = self.grants.repository if narrowed.cwd == self.root else checked_out_at(folder)
            narrowed._only = self._writable_part([folder, repository.common] if repository else [folder])
        if writable is not None:
            narrowed._only = tuple(str(narrowed.resolve(path, write=True)) for path in writable)
        if read_only:
            narrowed._only = ()
        narrowed.hidden += tuple(real_path(path, narrowed.cwd) for path in hidden)
        return narrowed

    def reading(self, *folders: Path) -> Self:
        """A copy that may also read these real paths of the harness's own choosing, such as a skill's."""
        widened = copy.copy(self)
        widened._also_readable += tuple(map(str, folders))
        return widened

    def rules(self) -> Rules:
        grants = self.grants
        if grants.permissions.unconfined:
            return self._hiding(Rules({"/": Access.READ} | dict.fromkeys(self.writable, Access.WRITE)))
        if self.writable not in grants.rules:
            grants.rules[self.writable] = build_rules(
                tools=grants.real_tools,
                readable=grants.readable,
                writable=self.writable,
                protected=grants.protected,
            )
        rules = Rules(grants.rules[self.writable])
        rules.allow(self._also_readable, Access.READ)
        if (run := self.scratch.run).made:
            # A program and its agents can hand each other files. Two agents cannot.
            rules.update({run.made: Access.NONE, run.tmp: Access.READ})
            if run is self.scratch and run.agents:
                rules[run.agents] = Access.READ
        if self.scratch.made:
            rules[self.scratch.tmp] = Access.WRITE
            if os.path.isdir(output := f"{self.scratch.made}/output"):
                rules[output] = Access.READ
        return self._hiding(rules)

    def _hiding(self, rules: Rules) -> Rules:
        if self.hidden:
            rules.update({path: Access.NONE for path in (*rules, *self.hidden) if within(path, self.hidden)})
        return rules

    def resolve(self, path: str, *, write: bool = False) -> Path:
        """Where `path` really is. Raises Refused unless it may be read, or written."""
        try:
            real = real_path(path, self.cwd)
        except (OSError, ValueError) as error:
            raise ToolError(f"{path!r} is not a usable path: {error}.") from None
        rules = self.rules()
        if not write and self.scratch.made and rules.access(real) is Access.NONE and real.startswith("/tmp/"):
            # Under bubblewrap, what a command calls /tmp is the private folder.
            private = os.path.realpath(self.scratch.tmp + real.removeprefix("/tmp"))
            real = private if os.path.isfile(private) else real
        if write and not self.permissions.unconfined:
            if affects_git(real):
                self.refuse(f"Writing {path} is refused: git obeys that file, outside the sandbox too.")
            if within(real, self.grants.start_up_modules):
                self.refuse(f"Writing {path} is refused: Onyx's own Python runs it, outside the sandbox.")
            if self._is_new_dotfile(real, rules):
                self.refuse(
                    f"Writing {path} is refused: it is a setting of the user's.", self.flag(real, True)
                )
        if rules.access(real) < (Access.WRITE if write else Access.READ):
            self.refuse(self.explain(real, write), self.flag(real, write))
        return Path(real)

    def folder(self, path: str) -> Path:
        found = self.resolve(path)
        if not found.is_dir():
            raise ToolError(f"cwd={path!r} is not a folder (looked for {found}).")
        return found

    def explain(self, real: str, write: bool) -> str:
        if within(real, [os.path.realpath(onyx_home())]) and not within(real, self.grants.worktrees):
            return f"{real} is refused: it belongs to Onyx itself."
        if within(real, self.hidden):
            return f"{real} is refused: the program has hidden it from this agent."
        if not write:
            return f"Reading {real} is refused: it is outside what this run may read."
        if within(real, self.grants.protected):
            return f"Writing {real} is refused: what is there runs outside the sandbox."
        places = ", ".join(
            [*(path for path in self.writable if path not in self.grants.worktrees), self.scratch.tmp]
        )
        return f"Writing {real} is refused. Writing is allowed only in: {places}."

    def flag(self, real: str, write: bool) -> str | None:
        """The flag that would allow it. None would, if the program itself narrowed this copy."""
        narrowed = write and self._only is not None
        if narrowed or within(real, [os.path.realpath(onyx_home()), *self.grants.git, *self.hidden]):
            return None
        place = next((path for path in self.grants.protected if write and within(real, [path])), real)
        return (Permissions(write=(place,)) if write else Permissions(read=(place,))).flags()[0]

    def net_flag(self) -> str | None:
        return None if self.narrows_net else "--allow-net"

    def host_flag(self, host: str) -> str | None:
        return None if self.narrows_net else Permissions(hosts=(host,)).flags()[0]

    def note(self, message: str, flag: str | None) -> str:
        """Remember the flag for the run's summary, and tell the reader of `message` about it."""
        if flag is None:
            return message
        self.refusals.add(flag)
        return f"{message} The user can allow it with {flag}."

    def refuse(self, message: str, flag: str | None = None) -> NoReturn:
        raise Refused(self.note(message, flag), flag)

    def close(self) -> None:
        self.scratch.close()

    def _allowed_host(self, pattern: str) -> str:
        try:
            host = Host.parse(pattern)
        except ValueError as error:
            raise ConfigError(f"net=: {error}") from None
        if not (self.net or covered(host, self.hosts)):
            self.refuse(f"net= only narrows, and {host} is not allowed here.", self.host_flag(pattern))
        return pattern

    def _writable_part(self, wanted: list[str]) -> tuple[str, ...]:
        rules = self.rules()
        whole = [path for path in wanted if rules.access(path) is Access.WRITE]
        return tuple(dict.fromkeys(whole + [path for path in self.writable if within(path, wanted)]))

    def _is_new_dotfile(self, real: str, rules: Rules) -> bool:
        """The rules hide only dot files that exist. A new one, such as .zshenv, could run code too."""
        user = home().rstrip("/")
        named = any(path.startswith(f"{user}/.") and within(real, [path]) for path in rules if rules[path])
        return real.startswith(f"{user}/.") and not named and rules.access(real) is Access.WRITE
