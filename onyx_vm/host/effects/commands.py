"""`sh`: one confined command, here or on a pool."""

import asyncio
import os
import shlex
from pathlib import Path

from harness.confinement.workspace import Workspace
from harness.errors import Refused, ToolError
from harness.redaction import mask, unmask
from onyx_vm.errors import CommandFailed, InvalidProgram
from onyx_vm.host.context import Context
from onyx_vm.host.effects.secrets import check_allowed, value_of
from onyx_vm.host.placement import CommandOutput, Placement
from onyx_vm.host.step import Step, StepError, interrupted
from onyx_vm.host.tracking import access
from onyx_vm.model import secrets
from onyx_vm.model.protocol import PySource, Sh
from onyx_vm.model.records import Began


async def sh(
    context: Context, placement: Placement, slots: asyncio.Semaphore, step: Step[Sh], *, watched: bool = True
) -> CommandOutput:
    body, pool_name = step.body, step.body.on or context.scopes.of(step.name).pool
    _check_grants(context.env.workspace, body, context.run.launch.secret_token)
    touched = access.of_command(context.env.workspace, body) if watched and not body.scaffold else None

    async def run_here() -> CommandOutput:
        await context.scheduler.before_effect(step, Began())
        return await run_command(context.env.workspace, body, context.run.launch.secret_token)

    try:
        if pool_name and (pool := placement.pool(context, pool_name)):
            if output := await context.tracker.watch(step, touched, lambda: pool.sh(step)):
                return output
        elif body.rerun or not step.recorded(Began.kind):
            async with context.scheduler.holding(step, slots):
                return await context.tracker.watch(step, touched, run_here)
    except ToolError as error:
        raise StepError(CommandFailed, str(error)) from None
    shown = body.command if isinstance(body.command, str) else shlex.join(body.command)
    raise interrupted(f"`{shown[:200]}`", " If it is safe to repeat, pass rerun=True.")


def _check_grants(workspace: Workspace, body: Sh, secret_token: str) -> None:
    """As for `fetch`, a host or a secret that was not granted is no failure of a command: none has run."""
    try:
        workspace.narrow(net=body.net)
        for name in secrets.names_in(" ".join((body.env or {}).values()), secret_token):
            check_allowed(workspace, name)
    except Refused as error:
        raise StepError(InvalidProgram, str(error)) from None


async def run_command(workspace: Workspace, body: Sh, secret_token: str) -> CommandOutput:
    unmask(repr((body.command, body.input, body.env)), "", "Not run")
    env = {
        name: secrets.fill(value, secret_token, lambda secret: value_of(workspace, secret))
        for name, value in (body.env or {}).items()
    }
    command = _python_command(workspace, body, body.python) if body.python else body.command
    done = await workspace.narrow(net=body.net).run(
        command,
        timeout=body.timeout,
        cwd=body.cwd,
        env=env,
        input=body.input,
        using=body.using,
        has_secret=body.has_credential,
    )
    return done.code, mask(done.stdout), mask("\n".join([done.stderr, *done.notes])), done.timed_out


def _python_command(workspace: Workspace, body: Sh, source: PySource) -> list[str]:
    """In the project's virtual environment, or else the one that is active."""
    root, here = workspace.root, workspace.root / (body.cwd or "")
    environments = (folder / name / "bin/python" for folder in (here, root) for name in (".venv", "venv"))
    python = next(filter(os.path.exists, environments), "python3")
    # With `cwd` in a worktree, its copy of the function is the one that is meant.
    folders = [folder / name for folder in (here, root) for name in (source.folder, ".", "src")]
    script = Path(__file__).with_name("call_function.py").read_text()
    return [str(python), "-B", "-c", script, body.command[-1], *map(str, dict.fromkeys(folders))]
