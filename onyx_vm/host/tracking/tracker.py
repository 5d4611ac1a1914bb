"""Takes a generation's snapshots, and journals what each step looked at and changed."""

import asyncio
import contextlib
import os
from collections.abc import Awaitable, Callable, Coroutine, Iterator
from dataclasses import replace
from typing import Any, Protocol, TypeVar

import msgspec

from harness.confinement.paths import within
from harness.errors import HarnessError
from harness.messages import storable
from harness.tools.base import ToolOutput
from onyx_vm.host.environment import Environment
from onyx_vm.host.run import Run
from onyx_vm.host.step import Step
from onyx_vm.host.tracking.access import Access
from onyx_vm.host.tracking.own_output import output_files
from onyx_vm.host.tracking.sharing import SharedSnapshots
from onyx_vm.host.tracking.watched_tree import WatchedTree, Writer
from onyx_vm.model import marks, protocol
from onyx_vm.model.protocol import Body
from onyx_vm.model.records import Changed, FileChange, Looked, Row, Sight, Snapshot, StopReason
from onyx_vm.model.versions import text_name
from onyx_vm.snapshots.objects import Files, Objects
from onyx_vm.snapshots.scanner import ScanCancelled, SnapshotsOff

T = TypeVar("T")


class Edit(Protocol):
    """Changes to the files of one root, which only `write` makes."""

    conflicts: set[str]

    @property
    def changes(self) -> list[FileChange]: ...
    def is_current(self) -> bool: ...
    def write(self) -> None: ...


class Tracker:
    """A root is "" for the workspace, and otherwise the path of a worktree."""

    def __init__(self, env: Environment, run: Run, after_rewrite: Callable[[], Awaitable[None]]) -> None:
        self._run, self._top = run, str(env.workspace.root)
        self._env, self._after_rewrite = env, after_rewrite
        self.objects = Objects.of(env.store.where, env.project)
        # With the run's store, so that a dry run shares nothing.
        self._shared = SharedSnapshots(run.store, env.project, self.objects)
        self.off = ""
        """Why no more snapshots are taken."""
        self.next_mark = 1
        self.changes: dict[int, tuple[int, Changed]] = {}
        """In a retry: the changes of this run's steps by mark, each with its place in their order."""
        self.before_use: Callable[[Step[Body], str], Awaitable[None]] | None = None
        """A retry puts a root's files right here, before a step sees them."""
        self.worktrees: dict[str, str] = {}
        """The root of each, by its token."""
        self.is_used = False
        self._trees: dict[str, WatchedTree] = {}
        self._first_scans: dict[str, asyncio.Task[None]] = {}
        self._first_snapshots: dict[str, Snapshot] = {}
        self._background: dict[str, list[asyncio.Task[None]]] = {}
        self._merging = asyncio.Lock()
        self._cleanup = contextlib.ExitStack()

    def recall(self, rows: list[Row]) -> None:
        """Take up where the journal ends."""
        for row in rows:
            self.is_used |= row.kind in (Looked.kind, Snapshot.kind)
            if row.kind == Changed.kind and (changed := row.read(Changed)).mark:
                self.remember(changed)
        self.worktrees |= {token: root for token, root, _ in worktrees_in(rows)}

    def remember(self, changed: Changed) -> None:
        self.next_mark = max(self.next_mark, changed.mark + 1)
        if self._run.launch.retry_of:
            self.changes.setdefault(changed.mark, (len(self.changes), changed))

    def folder(self, root: str) -> str:
        return root or self._top

    def locate(self, path: str) -> tuple[str, str] | None:
        """The root that holds an absolute path, and the path inside it."""
        for root in (*self.worktrees.values(), ""):
            if within(path, [self.folder(root)]):
                return root, text_name(path[len(self.folder(root).rstrip("/")) + 1 :])
        return None

    async def watch(self, step: Step[Body], access: Access | None, work: Callable[[], Awaitable[T]]) -> T:
        """Wraps every call that can see or change files."""
        if access is None:
            return await work()
        self._check_workspace(step)
        writers: list[tuple[WatchedTree, Writer]] = []
        for root, path in self._places(access):
            if self.before_use:
                await self.before_use(step, root)
            self._record_look(step, access, root, path)
            first_scan = self.begin(root)
            if access.writes:
                await asyncio.shield(first_scan)
                if tree := self._trees.get(root):
                    writers.append((tree, Writer(step, path, access.text)))
                    await _to_the_end(self._guarded(tree.before_write(path)))
        for tree, writer in writers:
            tree.writers.append(writer)
        try:
            result = await work()
            if isinstance(result, ToolOutput) and result.running:
                for root, path in self._places(access):
                    self._record_look(step, replace(access, lasts=True), root, path)
                watching = asyncio.create_task(self._watch_process(result.running, writers))
                self._background.setdefault(step.name, []).append(watching)
                writers = []
            return result
        finally:
            if writers:
                # Also after an error or a cancellation, since the files are then as that left them.
                await _to_the_end(self._after_write(writers))

    async def after_background(self, step: Step[Body]) -> None:
        """Call it once an agent's processes have been ended, so that their changes come before its result."""
        if watching := self._background.pop(step.name, None):
            await _to_the_end(asyncio.gather(*watching))

    async def before_read(self, step: Step[Body], access: Access) -> None:
        await self.watch(step, access, lambda: asyncio.sleep(0))

    async def watch_worktree(self, step: Step[protocol.Worktree], work: Callable[[], Awaitable[T]]) -> T:
        body = step.body
        self._check_workspace(step)
        if (root := self.worktrees.get(body.token)) is not None:
            if self.before_use:
                await self.before_use(step, root)
            if body.action in ("commit", "merge"):
                self._record_look(step, Access(Sight.TREE, root, text="git"), root, "")
            elif tree := self._trees.get(root):
                await self._guarded(tree.scan())
        if body.action == "merge":
            # Merges take turns anyway. Waiting here tells the changes of one from those of the next.
            async with self._merging:
                return await self.watch(step, Access(Sight.NOTHING, self._top, True, "git"), work)
        result = await work()
        if made := _made_at(body, result):
            self.worktrees[body.token] = made
        elif root and body.action in ("leave", "discard"):
            await self._close(root)
        return result

    def begin(self, root: str) -> Awaitable[None]:
        """Start a root's first snapshot, unless it has one. Only a write needs to wait for it."""
        if root not in self._first_scans:
            self._first_scans[root] = asyncio.create_task(self._guarded(self._first_scan(root)))
        return self._first_scans[root]

    async def first_snapshot(self, root: str) -> Snapshot | None:
        await asyncio.shield(self.begin(root))
        return self._first_snapshots.get(root)

    async def files(self, root: str) -> Files:
        """As they are now."""
        tree = await self._scanned(root)
        return dict(tree.scanner.files) if tree else {}

    async def _scanned(self, root: str) -> WatchedTree | None:
        await asyncio.shield(self.begin(root))
        if tree := self._trees.get(root):
            await _to_the_end(self._guarded(tree.before_write()))
        return tree

    async def rewrite(self, root: str, *edits: Edit) -> bool:
        """Make changes that are no step's. False if the files have changed since they were worked out."""
        tree = await self._scanned(root)
        if not all(edit.is_current() for edit in edits):
            return False
        changes = [change for edit in edits for change in edit.changes]
        for edit in edits:
            edit.write()
        if tree:
            tree.rewritten.update(each.path for each in changes)
            await _to_the_end(self._guarded(tree.scan(changes[0].path if len(changes) == 1 else "")))
            tree.rewritten.clear()
        if retried := self._run.launch.retry_of:
            self._shared.push_undos(retried)
        await self._after_rewrite()
        return True

    async def close(self, *, hurry: bool) -> None:
        """Take the snapshots of the run's stop. With `hurry`, one that has hardly begun is given up."""
        if self.is_used and not hurry:
            self.begin("")
        for tree in self._trees.values():
            tree.scanner.is_cancelled = hurry and not tree.is_scanned
        for root in list(self._first_scans):
            await self._close(root)
        self.is_used = False
        self._cleanup.close()

    def _places(self, access: Access) -> Iterator[tuple[str, str]]:
        place = self.locate(access.path)
        if access.sight is not Sight.TREE:
            yield from [place] if place else ()
            return
        # A command works where it starts, and in any tree whose path it names.
        roots, text = [place[0] if place else ""], access.text
        for root in (*sorted(self.worktrees.values(), key=len, reverse=True), ""):
            if self.folder(root) in text:
                roots.append(root)
                text = text.replace(self.folder(root), "")
        yield from ((root, "") for root in dict.fromkeys(roots))

    def _record_look(self, step: Step[Body], access: Access, root: str, path: str) -> None:
        self.is_used = True
        pattern = "" if access.sight is Sight.TREE else storable(access.text)
        uses_git = access.sight is Sight.TREE and "git" in Writer(step, "", access.text).names
        after = marks.spell(step.after | step.gained)
        look = Looked(
            access.sight, root, path, pattern, after, access.online, uses_git, access.writes, access.lasts
        )
        self._run.record(step, look)

    def _check_workspace(self, step: Step[Body]) -> None:
        if not os.path.isdir(self._top):
            message = f"The workspace {self._top} has been moved or deleted. Put it back, then resume."
            self._run.suspend(StopReason.OTHER, message, step)
            raise asyncio.CancelledError

    async def _first_scan(self, root: str) -> None:
        if not self._trees:
            self._cleanup.enter_context(self.objects.in_use())
        if self._run.store.is_shared:
            # So that the files which hold its secrets are kept out of the store.
            await asyncio.to_thread(self._env.workspace.env_files.refresh, self.folder(root))
        tree = self._trees[root] = WatchedTree(self._env, self._shared, self.folder(root), self._report)
        if not root:
            with contextlib.suppress(FileNotFoundError):
                tree.descriptor = os.open(self._top, os.O_RDONLY)
                self._cleanup.callback(os.close, tree.descriptor)
        try:
            await tree.scan()
        except ScanCancelled:
            del self._trees[root]  # Nothing has been written, so a resume can still record all changes.
        else:
            await self._record_snapshot(root, tree)

    async def _watch_process(
        self, running: asyncio.Future[Any], writers: list[tuple[WatchedTree, Writer]]
    ) -> None:
        await asyncio.wait([running])
        await self._after_write(writers)

    async def _after_write(self, writers: list[tuple[WatchedTree, Writer]]) -> None:
        for tree, writer in writers:
            await self._guarded(tree.scan(writer.path))
            tree.writers.remove(writer)

    async def _close(self, root: str) -> None:
        if first_scan := self._first_scans.get(root):
            await asyncio.shield(first_scan)
        if tree := self._trees.get(root):
            await _to_the_end(self._guarded(self._last_scan(root, tree)))
        self._trees.pop(root, None)
        self._first_scans.pop(root, None)

    async def _last_scan(self, root: str, tree: WatchedTree) -> None:
        if not os.path.isdir(tree.root):
            return
        await tree.before_write()
        await self._record_snapshot(root, tree)
        if not root:
            await asyncio.to_thread(tree.scanner.save)

    async def _record_snapshot(self, root: str, tree: WatchedTree) -> None:
        id = await asyncio.to_thread(self.objects.write_tree, dict(tree.scanner.files))
        await self._shared.push_gently(trees=[id])
        snapshot = Snapshot(root, id, tree.head, self.own_output(root), hidden=tree.hidden)
        self._first_snapshots.setdefault(root, snapshot)
        self._run.journal.append("", "", snapshot)

    def own_output(self, root: str) -> list[str]:
        places = map(self.locate, output_files())
        return sorted({place[1] for place in places if place and place[0] == root})

    def _report(
        self, tree: WatchedTree, steps: list[Step[Body]], files: list[FileChange], moved: bool
    ) -> None:
        root = "" if tree.root == self._top else tree.root
        if own := self.own_output(root):
            files = [each for each in files if each.path not in own]
        if not (files or moved):
            return
        if not steps:
            self._run.journal.append("", "", Changed(0, files, root))
            return
        changed = Changed(self.next_mark, files, root, head=tree.head if moved else "")
        self.remember(changed)
        for step in steps:
            step.gained |= 1 << changed.mark
            beside = [each.name for each in steps if each is not step]
            self._run.record(step, msgspec.structs.replace(changed, beside=beside))

    async def _guarded(self, scanning: Coroutine[Any, Any, None]) -> None:
        """A run goes on without snapshots, rather than stop for them."""
        if self.off:
            return scanning.close()
        try:
            await scanning
        except (SnapshotsOff, HarnessError, OSError) as error:
            if not self.off:
                self.off = storable(str(error) if isinstance(error, SnapshotsOff) else f"one failed: {error}")
                self._run.journal.append("", "", Snapshot(off=self.off))
        return None


async def _to_the_end(work: Awaitable[object]) -> None:
    """A scan's thread cannot be cancelled, and what it finds must be recorded."""
    task = asyncio.ensure_future(work)
    try:
        await asyncio.shield(task)
    except asyncio.CancelledError:
        while not task.done():
            with contextlib.suppress(asyncio.CancelledError):
                await asyncio.shield(task)
        raise


def _made_at(body: protocol.Worktree, output: Any) -> str | None:
    if body.action != "create" or not output or output[0]:
        return None
    return os.path.realpath(str(output[1]).strip().rpartition("\n")[2])


def worktrees_in(rows: list[Row]) -> Iterator[tuple[str, str, bool]]:
    """The token and root of each worktree that was created, and whether it was made anew."""
    requests: dict[str, protocol.Worktree] = {}
    for row in rows:
        if row.kind == protocol.Worktree.kind:
            with contextlib.suppress(ValueError):
                requests[row.step] = row.read(protocol.Worktree)
        elif row.kind == protocol.Result.kind and (body := requests.pop(row.step, None)):
            output = row.read(protocol.Result).value
            if root := _made_at(body, output):
                yield body.token, root, len(output[1].strip().splitlines()) > 2
