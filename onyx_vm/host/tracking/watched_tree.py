"""One workspace or worktree while a run works in it: when it is scanned, and who made each change."""

import asyncio
import contextlib
import os
import re
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

from harness.confinement.git.survey import names_in_index
from harness.confinement.rules import Access as Allowed
from onyx_vm.host.environment import Environment
from onyx_vm.host.step import Step
from onyx_vm.host.tracking.sharing import SharedSnapshots
from onyx_vm.model.protocol import Body
from onyx_vm.model.records import FileChange
from onyx_vm.model.versions import overlap
from onyx_vm.snapshots import git
from onyx_vm.snapshots.ignoring import head_of
from onyx_vm.snapshots.merging import SQLITE_PARTS
from onyx_vm.snapshots.scanner import Scanner, inside

MAX_AGE_SECONDS = 0.02
SMALL_INDEX_BYTES = 300_000
"""Up to this size, reading an index takes less time than starting git."""


@dataclass(eq=False)
class Writer:
    """A call that can write, while it runs."""

    step: Step[Body]
    path: str
    """The one file that it writes, or "" for a command."""
    command: str = ""

    @cached_property
    def names(self) -> set[str]:
        return set(re.findall(r"[^\s/'\"`;&|<>()=]+", self.command))

    @cached_property
    def redirects(self) -> set[str]:
        return set(map(os.path.basename, re.findall(r">\s*['\"]?([^\s'\";&|)]+)", self.command)))


Report = Callable[["WatchedTree", list[Step[Body]], list[FileChange], bool], None]
"""Gets the steps that may have made some changes, none for the user's, and whether HEAD moved."""


class WatchedTree:
    def __init__(self, env: Environment, shared: SharedSnapshots, root: str, report: Report) -> None:
        self.root, self._workspace, self._shared, self._report = root, env.workspace, shared, report
        forbidden = (path for path, allowed in env.workspace.rules().items() if allowed is Allowed.NONE)
        # To read the store's files would drop this process's locks on them.
        store = (os.path.realpath(env.store.where) + part for part in SQLITE_PARTS)
        self.hidden = inside(root, [*forbidden, *store])
        self.scanner = Scanner(shared.objects, root, self.hidden)
        self.writers: list[Writer] = []
        self.rewritten: set[str] = set()
        """Paths that Onyx itself has just written, whatever steps are at work."""
        self.head = ""
        self.is_scanned = False
        self.descriptor: int | None = None
        """Of the folder, to find it by if it is moved."""
        self._lock = asyncio.Lock()
        self._began = self._ended = 0.0
        self._indexes: dict[str, tuple[object, set[str]]] = {}
        """For each checkout, the state of its index, and the ignored files that it tracked then."""
        self._questions: dict[str, tuple[list[bytes], dict[str, str]]] = {}
        """The names in that index, and the versions of the ignore files."""

    async def before_write(self, only: str = "") -> None:
        async with self._lock:
            # The last scan will do if it is fresher than a new one would be by its end.
            if time.monotonic() - self._ended > min(self._ended - self._began, MAX_AGE_SECONDS):
                await self._scan(only if self.is_scanned else "")

    async def scan(self, only: str = "") -> None:
        """All who ask during one scan share the next."""
        asked = time.monotonic()
        async with self._lock:
            if self._began < asked:
                await self._scan(only if self.is_scanned else "")

    async def _scan(self, only: str) -> None:
        began, is_first = time.monotonic(), not self.is_scanned
        if not (is_first or os.path.isdir(self.root)):
            await self._scan_where_it_went()
            return
        if is_first:
            await asyncio.to_thread(self.scanner.load)
            await self._find_tracked()
        changes = await asyncio.to_thread(self.scanner.scan, only)
        head = self.head
        if not only:
            if await self._find_tracked():
                changes += await asyncio.to_thread(self.scanner.scan)
            self.head, self._began, self._ended = head_of(self.root), began, time.monotonic()
        self.is_scanned = True
        if not is_first:
            await self._shared.push_gently(changes)
            self._attribute(changes, head != self.head)

    async def _scan_where_it_went(self) -> None:
        """No step has deleted the files of a folder that was moved. Only Linux can tell where it is."""
        if os.path.isdir(folder := os.path.realpath(f"/proc/self/fd/{self.descriptor}")):
            changes = await asyncio.to_thread(self.scanner.scan_at, folder)
            head, self.head = self.head, head_of(folder)
            await self._shared.push_gently(changes)
            self._attribute(changes, head != self.head)

    async def _find_tracked(self) -> bool:
        """Git tracks some files that it would ignore. It is asked only when its index has changed."""
        if not self.scanner.ignores_any:
            return False
        for folder, git_folder in list(self.scanner.repositories.items()):
            with contextlib.suppress(OSError):
                info = os.stat(f"{git_folder}/index")
                if (state := (info.st_mtime_ns, info.st_size)) != self._indexes.get(folder, (None,))[0]:
                    self._indexes[folder] = state, await self._ask_git(folder, git_folder)
        return self.scanner.track({path for _, paths in self._indexes.values() for path in paths})

    async def _ask_git(self, folder: str, git_folder: str) -> set[str]:
        """Most git commands rewrite the index but keep its names, and then the last answer holds."""
        if (names := names_in_index(git_folder, SMALL_INDEX_BYTES)) is None:
            self._questions.pop(folder, None)
        else:
            rules = {path: id for path, id in self.scanner.files.items() if path.endswith(".gitignore")}
            before, self._questions[folder] = self._questions.get(folder), (names, rules)
            if before == (names, rules) and folder in self._indexes:
                return self._indexes[folder][1]
        return await git.tracked_but_ignored(self._workspace, folder)

    def _attribute(self, changes: list[FileChange], moved_head: bool) -> None:
        commands = tuple(each for each in self.writers if not each.path)
        groups: dict[tuple[Writer, ...], list[FileChange]] = {}
        for change in changes:
            groups.setdefault(self._suspects(change.path, commands), []).append(change)
        movers = tuple(each for each in commands if "git" in each.names) or commands
        if moved_head:
            groups.setdefault(movers, [])
        for writers, own in groups.items():
            steps = {each.step.name: each.step for each in writers}
            self._report(self, list(steps.values()), own, moved_head and writers == movers)

    def _suspects(self, path: str, commands: tuple[Writer, ...]) -> tuple[Writer, ...]:
        if path in self.rewritten:
            return ()
        if exact := tuple(each for each in self.writers if each.path and overlap(each.path, path)):
            return exact
        if len(commands) < 2:
            return commands
        name = os.path.basename(path)
        if redirected := tuple(each for each in commands if name in each.redirects):
            return redirected
        # The items of a fan-out run one program, each on the files that it names.
        if len({each.command.partition(" ")[0] for each in commands}) == 1:
            return tuple(each for each in commands if name in each.names) or commands
        return commands
