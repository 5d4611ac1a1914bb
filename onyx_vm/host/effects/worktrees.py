"""`worktree()`: each action is one confined run of worktrees.sh, which no journal holds."""

import functools
import os
from collections.abc import Awaitable, Callable
from pathlib import Path

from harness.confinement.git.repository import repository_of
from harness.confinement.grants import worktrees_beside
from harness.confinement.policy import Permissions
from harness.confinement.workspace import Workspace
from onyx_vm.host.context import Context
from onyx_vm.host.placement import CommandOutput
from onyx_vm.host.run import Run
from onyx_vm.host.step import Step
from onyx_vm.model.protocol import Sh, Worktree


@functools.cache
def _script() -> str:
    return "".join(Path(__file__).with_name(name).read_text() for name in ("borrow.sh", "worktrees.sh"))


def folder(workspace: Workspace, run: Run) -> str:
    """Where the run's worktrees are."""
    inside, place = f"{workspace.root}/.onyx/worktrees", run.launch.place
    if not (run.launch.worktrees_outside and (repository := workspace.grants.repository)):
        return inside
    if place is None or place.remote:
        return workspace.grants.worktrees[0]
    # Another machine may take the run over, and it has its own $ONYX_HOME. The first one's choice holds.
    if not place.worktrees:
        place.worktrees = _make_beside(repository.top) or inside
        run.save_launch()
    if place.worktrees != inside and place.worktrees not in workspace.grants.worktrees:
        workspace.grant(Permissions())  # The folder is newer than the grants.
    return place.worktrees


def _make_beside(top: str) -> str | None:
    """None if only the checkout is shared, or if the folder above it is not Onyx's to write."""
    beside = worktrees_beside(top)
    if beside is None or os.path.ismount(top) or repository_of(os.path.dirname(top)):
        return None
    try:
        os.makedirs(beside, exist_ok=True)
    except OSError:
        return None
    return beside


def perform(
    context: Context, sh: Callable[[Step[Sh]], Awaitable[CommandOutput]], step: Step[Worktree]
) -> Awaitable[CommandOutput]:
    body = step.body
    arguments = [body.base, *body.copy] if body.action == "create" else [body.message]
    # On standard input, because a confined command may not be allowed to read Onyx's own files.
    words = ["sh", "-s", body.action, body.token, body.name, *arguments]
    env = {
        "ONYX_TREES": folder(context.env.workspace, context.run),
        "ONYX_BORROW": " ".join(body.borrow),
    }
    command = Sh(words, env=env, input=_script(), rerun=True, scaffold=body.scaffold)
    return sh(Step(step.name, step.source, command, step.time, rows=step.rows))
