"""Telling a run's own workspace from another machine's folder of the same name.

A run on a shared store writes a random id in its workspace. Whoever finds it there sees the run's
changes too, and knows that the person who launched the run could write in that folder.
"""

import contextlib
import os
import secrets
import socket
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import TypeVar

from harness.confinement.git.repository import repository_of
from harness.confinement.grants import Grants
from harness.confinement.paths import names_in, within
from harness.errors import HarnessError
from onyx_vm.model.records import Launch, Place, branch_of

T = TypeVar("T")


class WorkspaceMissing(HarnessError):
    """A run's changes are not, or not all, in the workspace at hand."""


def _file(workspace: str) -> Path:
    # Beside git's own files it is never committed, and `git clean` spares it.
    repository = repository_of(workspace)
    return Path(repository.own, "onyx-runs") if repository else _file_outside_git(workspace)


def _file_outside_git(workspace: str) -> Path:
    return Path(workspace, ".onyx", "runs")


def _open_plain(path: str, flags: int) -> int:
    """Follows no link and waits for no pipe, since a command may have left one under that name."""
    return os.open(path, flags | os.O_NOFOLLOW | os.O_NONBLOCK, 0o666)


def renew(launch: Launch) -> None:
    """Each owner writes a new id, so that a copy of the folder from before its time does not pass."""
    id = secrets.token_hex(16)
    _write(id, launch.workspace)
    before = launch.place or Place()
    launch.place = Place(before.pool, socket.gethostname(), id, worktrees=before.worktrees)


async def keeping(launch: Launch, work: Callable[[], Awaitable[T]]) -> T:
    """`work` may move where the id belongs, as `git init` does, or delete it."""
    assert launch.place
    try:
        return await work()
    finally:
        if not _holds(_file(launch.workspace), launch.place.mark, launch.workspace):
            with contextlib.suppress(HarnessError):
                _write(launch.place.mark, launch.workspace)


def _write(id: str, workspace: str) -> None:
    file = _file(workspace)
    try:
        file.parent.mkdir(exist_ok=True)
        if file.parent.is_symlink():
            raise OSError(f"{file.parent} is a link")
        with open(file, "ab", opener=_open_plain) as ids:
            ids.write(_line(id, workspace))
            ids.flush()
            os.fsync(ids.fileno())
    except OSError as error:
        raise HarnessError(
            f"A run on a shared store writes an id in its workspace, and {file} cannot be written: {error}."
        ) from None


def adopt(launch: Launch) -> None:
    """For a run that is copied from SQLite. If its folder is gone, it gets an id that no folder has."""
    launch.place = Place(mark="none", host="the machine that it was copied from")
    if launch.worktrees_outside:  # Those that it has stay in this machine's $ONYX_HOME.
        folders = Grants(launch.workspace, launch.permissions).worktrees[:1]
        launch.place.worktrees = next(filter(names_in, folders), "")
    with contextlib.suppress(HarnessError):
        renew(launch)


def _line(id: str, workspace: str) -> bytes:
    return os.fsencode(f"{id} {workspace}\n")


def _holds(file: Path, id: str, workspace: str) -> bool:
    try:
        with open(file, "rb", opener=_open_plain) as ids:
            return _line(id, workspace) in ids.read()
    except (OSError, TypeError):  # A pipe with nothing in it reads as None.
        return False


def take_over(run: str, launch: Launch) -> None:
    """Raises unless all of the run's work is here, and then writes a new id."""
    check(run, launch)
    assert launch.place
    folder = launch.place.worktrees
    if folder and not within(folder, [launch.workspace]) and not os.path.isdir(folder):
        raise WorkspaceMissing(
            f"The worktrees of run {run} are in {folder}, which {socket.gethostname()} does not have. Mount "
            "the folder above the checkout here. To go on without them, make an empty folder of that name."
        )
    renew(launch)


def check(run: str, launch: Launch) -> None:
    """Raises unless the folder at the run's path is the one that it worked in."""
    place, workspace = launch.place, launch.workspace
    assert place
    if place.remote:
        raise WorkspaceMissing(
            f"The changes of run {run} are on the branch {branch_of(run)} of {place.remote}, and not in this "
            "folder. Add --queue, and a worker restores them."
        )
    # The folder may have become a repository since the id was written.
    if any(_holds(file, place.mark, workspace) for file in (_file(workspace), _file_outside_git(workspace))):
        return
    raise WorkspaceMissing(
        f"Run {run} worked in {workspace} on {place.host}, and {socket.gethostname()} does not have that "
        f"folder: {_file(workspace)} lacks the run's workspace id. Mount or copy it here whole, or carry on "
        "from a machine that has it. With no shared folder, launch runs with --queue --git REMOTE."
    )
