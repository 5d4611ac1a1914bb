"""Processes that an agent's shell leaves running, such as a server. They end when the agent does."""

import asyncio
import contextlib
import os
import tempfile
from dataclasses import dataclass
from pathlib import Path

from harness.confinement.backends.loopback import Loopback
from harness.confinement.backends.mechanism import in_force
from harness.confinement.process.capture import Capture
from harness.confinement.process.commands import Command, Execution, Outcome, standard_input
from harness.confinement.process.supervisor_client import piped_to
from harness.confinement.workspace import Workspace
from harness.errors import ToolError
from harness.sandbox.broker import can_check_addresses
from harness.tools.base import ToolOutput
from harness.tools.outputs import keep_output

MAX_RUNNING = 8
MAX_LOG_BYTES = 100_000_000
FIRST_SECONDS = 1.0
"""How long a start waits, so that a command that fails at once is seen to."""
SHOWN_BYTES = 4_000


@dataclass
class _Job:
    log: str
    task: asyncio.Task[Outcome]


class Background:
    def __init__(self, workspace: Workspace) -> None:
        self._workspace = workspace
        self._jobs: dict[int, _Job] = {}
        self._started = 0
        self._loopback: Loopback | None = None
        workspace.at_end(self.aclose)

    @property
    def network(self) -> tuple[str, ...]:
        """For each later command, so that it can reach these processes."""
        return self._loopback.enter if self._loopback else ()

    async def start(self, line: str) -> ToolOutput:
        workspace = self._workspace
        if len(self._jobs) >= MAX_RUNNING:
            raise ToolError(f"{MAX_RUNNING} processes are in the background already. Stop one first.")
        if self._loopback is None and not workspace.net:
            self._loopback = await asyncio.to_thread(Loopback, workspace.grants.untrusted)
        number = self._started = self._started + 1
        descriptor, log = tempfile.mkstemp(".log", f"process-{number}-", workspace.scratch.output)
        os.close(descriptor)
        command = Command(line, network=self.network, throwaway=True)
        job = self._jobs[number] = _Job(log, asyncio.create_task(self._run(command, log)))
        await asyncio.wait([job.task], timeout=FIRST_SECONDS)
        if job.task.done():
            return ToolOutput(self._ended(number))
        note = f"It runs as process {number}, and its output goes to {log}. End it with stop={number}."
        if not (workspace.net or self.network or _is_brokered(workspace)):
            note += " Other calls cannot connect to it here: start a server and use it in one call."
        return ToolOutput(f"{_tail(log)}\n[{note}]".lstrip("\n"), running=job.task)

    async def stop(self, number: int) -> str:
        if number not in self._jobs:
            raise ToolError(f"No process {number} is running. A process also ends when its run is stopped.")
        self._jobs[number].task.cancel()
        await asyncio.wait([self._jobs[number].task])
        return self._ended(number)

    def news(self) -> list[str]:
        """Of each process that has ended by itself, once."""
        return [self._ended(number) for number, job in list(self._jobs.items()) if job.task.done()]

    async def aclose(self) -> None:
        tasks = [job.task for job in self._jobs.values()]
        for task in tasks:
            task.cancel()
        try:
            await asyncio.gather(*tasks, return_exceptions=True)
        finally:
            if self._loopback:
                self._loopback.close()

    async def _run(self, command: Command, log: str) -> Outcome:
        with open(log, "ab", buffering=0) as file:

            def write(data: bytes) -> None:
                with contextlib.suppress(OSError):  # A full disk must not stall the process.
                    if file.tell() > MAX_LOG_BYTES:
                        file.truncate(0)
                    file.write(data)

            try:
                with standard_input(None) as nothing, piped_to(write) as output:
                    return await Execution(self._workspace, command).run([nothing, output, output])
            finally:
                if file.tell() > SHOWN_BYTES:
                    await asyncio.to_thread(keep_output, Path(log))

    def _ended(self, number: int) -> str:
        job = self._jobs.pop(number)
        if job.task.cancelled():
            how = "was stopped."
        elif error := job.task.exception():
            how = f"failed: {error}"
        else:
            how = " ".join([f"ended with exit code {job.task.result().code}.", *job.task.result().notes])
        return f"[Process {number} {how} Its output is in {job.log}, and ends:]\n{_tail(job.log)}".rstrip()


def _is_brokered(workspace: Workspace) -> bool:
    """Under Landlock, an agent's commands share the machine's loopback, and reach only each other there."""
    return (
        not workspace.permissions.unconfined
        and in_force(workspace.grants.untrusted).name == "landlock"
        and can_check_addresses()
    )


def _tail(log: str) -> str:
    capture = Capture(lambda: os.path.dirname(log))
    with contextlib.suppress(OSError), open(log, "rb") as file:
        if start := max(os.fstat(file.fileno()).st_size - SHOWN_BYTES, 0):
            file.seek(start)
            file.readline(SHOWN_BYTES)  # Half a line could hold half a key, which nothing would redact.
        capture.add(file.read(SHOWN_BYTES))
    return capture.finish().removesuffix("\n")
