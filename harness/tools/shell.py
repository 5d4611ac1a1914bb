"""The `shell` tool."""

import asyncio
import dataclasses
import re
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from msgspec import Meta

from harness.confinement.workspace import Workspace
from harness.errors import Refused
from harness.redaction import unmask
from harness.tools.base import Tool, ToolOutput, tool

if TYPE_CHECKING:
    from harness.tools.background import Background

DEFAULT_SECONDS = 120
MAX_SECONDS = 86_400

START = r"(?:^|[;&|(\n])[ \t]*+"
END = r"(?=[\s;&|)]|$)"
FORBIDDEN = {
    r"(?:sudo|su|doas)": "commands cannot gain privileges here",
    r"(?:shutdown|reboot|poweroff|halt|mkfs(?:\.\w+)?)": "it would act on the whole machine",
    r"rm(?>(?: +-[\w-]+)+) +(?:/|~/?|\$HOME/?)\*?": "it would delete far more than this task's files",
    r":\(\) *\{ *: *\| *: *& *\} *; *:": "it would start processes without end",
}
"""Refusing these only saves the model a step. Security comes from the sandbox, not from this list."""
LITERAL_TEXT = re.compile(r"""'[^']*+'|"(?>(?:[^"\\]|\\.)*)"|<<.*""", re.DOTALL)


def shell_tool(workspace: Workspace) -> Tool:
    processes: Background | None = None

    async def shell(
        command: str,
        timeout: Annotated[float, Meta(gt=0, le=MAX_SECONDS, description="Seconds.")] = DEFAULT_SECONDS,
        background: Annotated[bool, Meta(description="Keep it running until you finish.")] = False,
        stop: Annotated[int, Meta(description="The number of a background process to end first.")] = 0,
    ) -> ToolOutput:
        """Run a bash command in the working folder, in a sandbox, with no input and no terminal.

        Each call is a fresh shell, and whatever it starts ends with it: for a server or a long job, set
        `background`. Put temporary files in $TMPDIR. Long output is cut in the middle and saved to a file.
        """
        nonlocal processes
        _refuse_forbidden(command)
        unmask(command, "", "Not run", by_model=True)
        if processes is None:
            if not (background or stop):
                return await _run(workspace, command, timeout)
            from harness.tools import background as module

            processes = module.Background(workspace)
        stopped = [await processes.stop(stop)] if stop else []
        if background:
            output = await processes.start(command)
        else:
            output = await _run(workspace, command, timeout, processes.network)
        return dataclasses.replace(output, text="\n".join([*stopped, output.text, *processes.news()]))

    return tool(shell)


async def _run(workspace: Workspace, line: str, timeout: float, network: tuple[str, ...] = ()) -> ToolOutput:
    # Imported here to save start-up time: most agents are given this tool, and many never call it.
    from harness.confinement.process.capture import Capture
    from harness.confinement.process.commands import Command, Execution, standard_input
    from harness.confinement.process.diagnosis import diagnose
    from harness.confinement.process.supervisor_client import piped_to
    from harness.tools.outputs import keep_output

    command = Command(line, timeout, network=network, throwaway=True)
    capture = Capture(lambda: workspace.scratch.output)
    try:
        with standard_input(None) as nothing, piped_to(capture.add) as output:
            outcome = await Execution(workspace, command).run([nothing, output, output])
    finally:
        text = capture.finish()
    if capture.path:
        await asyncio.to_thread(keep_output, Path(capture.path))
    notes = outcome.notes + diagnose(workspace, text)
    if outcome.timed_out:
        notes.append(
            f"Timed out after {timeout:g} s, and was stopped. Pass a larger timeout if it needs more."
        )
    elif outcome.code:
        notes.append(f"exit code {outcome.code}")
    return ToolOutput(
        _with_notes(text, notes) or "[no output]",
        is_error=outcome.timed_out or bool(outcome.code),
        coloured=_with_notes(coloured, notes) if (coloured := capture.coloured()) else "",
    )


def _with_notes(output: str, notes: list[str]) -> str:
    parts = [output.removesuffix("\n")] if output else []
    return "\n".join([*parts, *(f"[{note}]" for note in notes)])


def _refuse_forbidden(line: str) -> None:
    code = LITERAL_TEXT.sub("''", line)
    for pattern, reason in FORBIDDEN.items():
        if found := re.search(f"{START}({pattern}){END}", code):
            raise Refused(f"`{found[1]}` is forbidden: {reason}.")
