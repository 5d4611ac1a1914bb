"""The real paths that a run's permissions make readable and writable."""

import os
import re
import stat
from functools import cached_property

from harness.config import onyx_home
from harness.confinement.git.repository import Repository, repository_of
from harness.confinement.paths import digest, links_on_the_way, within
from harness.confinement.policy import Permissions, real_path
from harness.confinement.rules import Rules, own_code
from harness.confinement.scratch import caches
from harness.confinement.toolchains import toolchains
from harness.import_path import import_folders, start_up_modules


def worktrees_beside(top: str) -> str | None:
    """Where machines that share the checkout's parent can share its worktrees. None if that is not safe."""
    parent, name = os.path.split(top)
    folder = os.path.join(parent, f".onyx-worktrees-{name}")
    try:
        is_public = os.stat(parent).st_mode & stat.S_IWOTH  # Anyone could have made the folder.
    except OSError:
        return None
    return None if is_public or os.path.islink(folder) else folder


class Grants:
    """Computed on first use, and shared by all narrowed copies of a workspace."""

    def __init__(self, root: str, permissions: Permissions) -> None:
        self.root = root
        self.permissions = permissions
        self.rules: dict[tuple[str, ...], Rules] = {}

    @cached_property
    def repository(self) -> Repository | None:
        return repository_of(self.root)

    @cached_property
    def git(self) -> tuple[str, ...]:
        return (self.repository.common,) if self.repository else ()

    @cached_property
    def worktrees(self) -> tuple[str, ...]:
        """The folders for the checkout's worktrees: outside it, where no test runner finds them.

        The first is this machine's own. The one beside the checkout counts once a cluster's run has made it.
        """
        if self.repository is None:
            return ()
        name = re.sub(r"[^A-Za-z0-9]+", "-", os.path.basename(self.repository.top))[:40]
        own = f"{os.path.realpath(onyx_home())}/worktrees/{name}-{digest(self.repository.top)[:8]}"
        shared = worktrees_beside(self.repository.top)
        return (own, shared) if shared and os.path.isdir(shared) else (own,)

    @cached_property
    def extra(self) -> tuple[str, ...]:
        return self._places(self.permissions.write)

    @cached_property
    def writable(self) -> tuple[str, ...]:
        if self.permissions.unconfined:
            return ("/",)
        return (self.root, *self.git, *self.worktrees, *self.extra)

    @cached_property
    def readable(self) -> list[str]:
        # Git would take the files that it cannot see for deleted, so the whole checkout is readable.
        top = [self.repository.top] if self.repository else []
        return [*self.writable, *top, *self._places(self.permissions.read)]

    @cached_property
    def named(self) -> list[str]:
        paths = self.permissions.read + self.permissions.write
        return [os.path.join(self.root, os.path.expanduser(path)) for path in paths]

    @cached_property
    def untrusted(self) -> tuple[str, ...]:
        """Folders in which a command may have put an executable, except any that contains /usr/bin."""
        folders = (self.root, *self.worktrees, *self.extra, caches())
        return tuple(path for path in folders if not within("/usr/bin", [path]))

    @cached_property
    def tools(self) -> list[str]:
        return toolchains(self.untrusted)

    @cached_property
    def real_tools(self) -> list[str]:
        return [os.path.realpath(path) for path in self.tools]

    @cached_property
    def own_code(self) -> list[str]:
        """Only a grant that names such a folder makes it writable, and not one for a folder above."""
        folders = [path for path in own_code() if not within(self.root, [path])]
        named = [path for path in self.extra if path in folders]
        kept = [path for path in folders if not within(path, named)]
        return [path for path in dict.fromkeys(kept) if not within(os.path.dirname(path), kept)]

    @cached_property
    def open_imports(self) -> list[str]:
        """The folders in which a command could leave a module for the host, unless a grant names them."""
        return self._exposed(import_folders())

    @cached_property
    def start_up_modules(self) -> list[str]:
        """They need not exist, so no sandbox can make them read-only. The guard undoes changes to them."""
        modules = start_up_modules()
        exposed = self._exposed([*dict.fromkeys(map(os.path.dirname, modules))])
        return [path for path in modules if os.path.dirname(path) in exposed]

    def _exposed(self, folders: list[str]) -> list[str]:
        folders = [path for path in folders if within(path, self.writable)]
        if not folders or self.permissions.unconfined:
            return []
        settled = [*self.own_code, *(path for path in self.extra if path in own_code())]
        return [path for path in folders if not (within(path, settled) or path in self.extra)]

    @cached_property
    def protected(self) -> list[str]:
        hooks = [f"{folder}/hooks" for folder in self.git if not os.path.islink(f"{folder}/hooks")]
        return hooks + self.own_code

    def _places(self, paths: tuple[str, ...]) -> tuple[str, ...]:
        """A run stores real paths. If one now leads through a link in the workspace, a command moved it."""
        return tuple(
            real_path(path, self.root)
            for path in paths
            if not (os.path.isabs(path) and any(within(link, [self.root]) for link in links_on_the_way(path)))
        )
