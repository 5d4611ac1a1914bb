"""`worktree()`. Each action is a request, which `host/effects/worktrees.py` carries out."""

import os
import re
from collections.abc import Sequence
from pathlib import PurePosixPath
from typing import Any, Literal, Self

from onyx_vm.api.effects import PathLike, command_words, perform_command
from onyx_vm.errors import CommandFailed, InvalidProgram, MergeConflict
from onyx_vm.model import protocol
from onyx_vm.model.protocol import Print, Sh
from onyx_vm.runtime.loop import BRANCH, LOOP, SCOPE
from onyx_vm.runtime.requests import at_step, effect

MAX_NAME = 60
MAX_MESSAGE = 10_000

_BY_HAND = r"\b(cp|ln|mkdir|mv|rsync)\s[^;&|\n]*(%s)/?\s*(\s\./?\s*)?($|[;&|\n])"
_MAKES_VENV = rf"\buv (sync|venv)\b|-m ?venv\b|\b(virtualenv|poetry|pdm|pipenv)\s|{_BY_HAND % 'venv'}"
_MAKES_MODULES = rf"\b(npm|pnpm|yarn|bun) (ci|i|install)\b|\byarn\s*($|[-;&|\n])|{_BY_HAND % 'node_modules'}"
_MAKERS = {".venv": _MAKES_VENV, "venv": _MAKES_VENV, "node_modules": _MAKES_MODULES}
"""For each folder of packages, the commands that make a whole new one."""


class Worktree:
    """A checkout of its own, on a branch of its own. Make one with `async with worktree(name)`."""

    path: str
    """Absolute. Give it to agents and commands as `cwd=`."""
    branch: str
    kept: bool
    """After the block: whether it was left in place, because it holds work that is not merged."""

    def __init__(
        self, name: str, base: str, copy: Sequence[PathLike], setup: str | Sequence[PathLike] | None
    ) -> None:
        # A name is often a task's title, which a model wrote.
        self._name = re.sub(r"[^a-z0-9_]+", "-", str(name).lower()).strip("-")[:MAX_NAME] or "tree"
        self._base, self._setup, self._token = base, setup, ""
        self._copy = [_inside(path) for path in ([copy] if isinstance(copy, str) else copy)]
        self.kept = False
        if base.startswith("-"):
            raise InvalidProgram(f"base must be a branch, a tag or a commit, not {base!r}.")

    @effect
    async def __aenter__(self) -> Self:
        self._token = f"{BRANCH.get().own_random.getrandbits(128):032x}"
        try:
            made = await self._do("create", base=self._base, copy=self._copy, borrow=_needed_by(self._setup))
            *is_new, self._name, path = made.splitlines()
            self.path, self.branch = path.rstrip("/"), f"onyx/{self._name}"
            if is_new and self._setup:
                setup = Sh(command_words(self._setup), cwd=self.path, rerun=True, scaffold=True)
                await perform_command(setup, "setup")
            if is_new:
                await self._do("ready")
        except BaseException:
            await self._leave(check=False)
            raise
        return self

    @effect
    async def __aexit__(self, *_: object) -> None:
        await self._leave()

    @effect
    async def commit(self, message: str | None = None) -> str:
        """Commit what is pending, if anything. Returns the worktree's commit."""
        return await self._record("commit", message)

    @effect
    async def merge(self, message: str | None = None) -> str:
        """Commit what is pending, merge it, and return the new commit.

        It merges into the branch that the checkout was on when the worktree was made.
        """
        return await self._record("merge", message)

    @effect
    async def discard(self) -> None:
        """Delete the worktree and its branch, with whatever work they hold."""
        await self._do("discard")

    async def _record(self, action: Literal["commit", "merge"], message: str | None) -> str:
        text = (message or f"Work on {self._name}")[:MAX_MESSAGE].replace("\0", " ")
        try:
            return await self._do(action, message=text)
        except CommandFailed as error:
            if error.code != protocol.Worktree.CONFLICT:
                raise
            paths = tuple(filter(None, error.stdout.splitlines()))
            conflict = MergeConflict(
                f"{self.branch} does not merge. Your checkout is as it was, and the work is kept in "
                f"{self.path}.\n{error.stderr.strip()}"
            )
            raise at_step(conflict, error.step or "", paths=paths) from None

    async def _leave(self, check: bool = True) -> None:
        why, _, note = (await self._output("leave", check=check)).partition("\n")
        self.kept = bool(why)
        if why and check:
            note = f"The worktree {self.path}, on {self.branch}, {why}, so it is kept.\n"
        if note and check:
            LOOP.send(SCOPE.get().step, Print(note))

    async def _do(self, action: protocol.WorktreeAction, **details: Any) -> str:
        return (await self._output(action, **details)).strip()

    async def _output(self, action: protocol.WorktreeAction, check: bool = True, **details: Any) -> str:
        body = protocol.Worktree(action, self._token, self._name, **details)
        return (await perform_command(body, f"worktree-{action}", check)).stdout

    def __repr__(self) -> str:
        return f"<worktree {self._name}>"


def _needed_by(setup: str | Sequence[PathLike] | None) -> list[str]:
    """The checkout's folders of packages that it gets. An installer does best with nothing in its way."""
    text = setup if isinstance(setup, str) else " ".join(map(str, setup or ()))
    return [folder for folder, maker in _MAKERS.items() if text and not re.search(maker, text)]


def _inside(path: PathLike) -> str:
    pure = PurePosixPath(os.fspath(path))
    if pure.is_absolute() or ".." in pure.parts or not pure.parts or pure.parts == (".onyx",):
        raise InvalidProgram(
            f"copy takes files and folders inside the workspace, such as .env, not {path!r}."
        )
    return str(pure)


def worktree(
    name: str,
    *,
    base: str | None = None,
    copy: Sequence[PathLike] = (),
    setup: str | Sequence[PathLike] | None = None,
) -> Worktree:
    """Make a git worktree on a new branch. Use it with `async with`.

    `base` is the branch, tag or commit to start from. The default is `HEAD`, without uncommitted changes.
    `copy` lists untracked files and folders to bring, such as `.env`, and missing ones are skipped. `setup`
    is a command that builds its environment, such as "uv sync". If that fails, nothing is left behind.
    """
    return Worktree(name, base or "HEAD", copy, setup)
