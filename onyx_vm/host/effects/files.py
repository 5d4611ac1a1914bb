"""`files`: reading and writing the workspace from a program."""

import asyncio
import contextlib
from collections.abc import Callable
from typing import assert_never

from harness.confinement.workspace import Workspace
from harness.errors import ToolError
from harness.messages import storable
from harness.redaction import mask
from harness.tools import files
from onyx_vm.errors import FileMissing, ToolFailed
from onyx_vm.host.context import Context
from onyx_vm.host.step import Step, StepError, interrupted
from onyx_vm.host.tracking import access
from onyx_vm.model.protocol import File
from onyx_vm.model.records import Began


async def perform(context: Context, lock: asyncio.Lock, step: Step[File]) -> object:
    # Writes go one at a time and in order: an append that was cut short is then known by the file's end.
    async with (
        context.scheduler.holding(step, lock) if step.body.changes_workspace else contextlib.nullcontext()
    ):
        touched = access.of_request(context.env.workspace, step.body)
        return await context.tracker.watch(step, touched, lambda: carry_out(context, step))


async def carry_out(context: Context, step: Step[File]) -> object:
    workspace, body = context.env.workspace, step.body
    try:
        match body.action:
            case "read":
                return await asyncio.to_thread(_read, workspace, body)
            case "exists":
                return await asyncio.to_thread(files.exists, workspace, body.path)
            case "glob":
                return list(map(storable, await asyncio.to_thread(files.find, workspace, body.path)))
            case "write" | "append":
                await (_append if body.action == "append" else _write)(context, step)
                return None
            case _:
                assert_never(body.action)
    except ToolError as error:
        is_missing = isinstance(error.__context__, FileNotFoundError)
        raise StepError(FileMissing if is_missing else ToolFailed, str(error)) from None


def _read(workspace: Workspace, body: File) -> str:
    files.notice_secrets(workspace)
    return mask(files.read_text(workspace, body.path, body.encoding))


async def _write(context: Context, step: Step[File]) -> None:
    await context.scheduler.before_effect(step, Began())
    await _uncancellable(files.write_text, context.env.workspace, step.body)


async def _append(context: Context, step: Step[File]) -> None:
    workspace, body, size = context.env.workspace, step.body, 0
    with contextlib.suppress(OSError):
        size = workspace.resolve(body.path, write=True).stat().st_size
    if began := step.recorded(Began.kind):
        before = began[-1].read(Began).size or 0
        if size != before:
            # Another run may have added just as many bytes, so the size alone is no proof.
            content = files.encode_text(body.path, body.text, body.encoding, before)
            if size > before and await asyncio.to_thread(files.holds, workspace, body.path, content, before):
                return
            raise interrupted(f"an append to {body.path}")
    await context.scheduler.before_effect(step, Began(size))
    await _uncancellable(files.append_text, workspace, body)


async def _uncancellable(
    write: Callable[[Workspace, str, str, str], object], workspace: Workspace, body: File
) -> None:
    """A thread cannot be cancelled, and its write must not land after the program has moved on."""
    writing = asyncio.ensure_future(asyncio.to_thread(write, workspace, body.path, body.text, body.encoding))
    try:
        await asyncio.shield(writing)
    except asyncio.CancelledError:
        await asyncio.wait([writing])
        raise
