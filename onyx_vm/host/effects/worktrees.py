"""`worktree()`: each action is one confined run of worktrees.sh, which no journal holds."""

import functools
from collections.abc import Awaitable, Callable
from pathlib import Path

from harness.confinement.workspace import Workspace
from onyx_vm.host.context import Context
from onyx_vm.host.placement import CommandOutput
from onyx_vm.host.step import Step
from onyx_vm.model.protocol import Sh, Worktree
from onyx_vm.model.records import Launch


@functools.cache
def _script() -> str:
    return "".join(Path(__file__).with_name(name).read_text() for name in ("borrow.sh", "worktrees.sh"))


def folder(workspace: Workspace, launch: Launch) -> str:
    """Where the run's worktrees are. Machines that share a workspace share nothing outside it."""
    if launch.worktrees_outside and not launch.place and workspace.grants.worktrees:
        return workspace.grants.worktrees[0]
    return f"{workspace.root}/.onyx/worktrees"


def perform(
    context: Context, sh: Callable[[Step[Sh]], Awaitable[CommandOutput]], step: Step[Worktree]
) -> Awaitable[CommandOutput]:
    body = step.body
    arguments = [body.base, *body.copy] if body.action == "create" else [body.message]
    # On standard input, because a confined command may not be allowed to read Onyx's own files.
    words = ["sh", "-s", body.action, body.token, body.name, *arguments]
    env = {
        "ONYX_TREES": folder(context.env.workspace, context.run.launch),
        "ONYX_BORROW": " ".join(body.borrow),
    }
    command = Sh(words, env=env, input=_script(), rerun=True, scaffold=body.scaffold)
    return sh(Step(step.name, step.source, command, step.time, rows=step.rows))
