"""Runs the command on a commit, and reads the metric or the reason for the failure."""

import math
import re
from collections.abc import Awaitable, Callable, Sequence
from contextlib import AsyncExitStack
from dataclasses import dataclass, replace
from typing import TypeVar

from autoresearch_git import PACKAGES, Checkout, NameTaken, Outage, Repository, scratch_worktree
from autoresearch_job_sh import SCRIPT as JOB
from autoresearch_jobs import UNREACHABLE, run_here, run_on_pool, run_remotely
from autoresearch_records import Problem, Status, Trial

from onyx_vm import CommandFailed, CommandInterrupted, CommandResult, CommandTimeout, sleep
from stdlib_programs.checks import COLOURS

T = TypeVar("T")

WAITS = (2, 8, 30, 60)
"""Seconds before each new try, after a failure of the infrastructure."""
SUSPICIOUS_STREAK = 3
MAX_LOG = 3000

NUMBER = r"[-+]?(?:nan|inf(?:inity)?|(?:\d{1,3}(?:,\d{3})+(?!\d)(?:\.\d*)?|\d+\.?\d*|\.\d+)(?:e[-+]?\d+)?)"
MACHINE_TROUBLE = re.compile(
    r"no space left on device|input/output error|stale file handle|no CUDA.{0,20}(GPUs|device)|ECC error"
    r"|busy or unavailable|NVIDIA driver|failure in name resolution|connection (reset|timed out)",
    re.IGNORECASE,
)


def read_metric(name: str, output: str) -> float | None:
    """The last `name: value` or `name=value` that begins a line, else the last anywhere."""
    text = COLOURS.sub("", output)
    for start in (r"^[ \t]*", r"(?<![\w/.-])"):
        if found := re.findall(
            rf"""{start}{re.escape(name)}["']?[ \t]*[:=][ \t]*((?i:{NUMBER}))?""", text, re.M
        ):
            return float(found[-1].replace(",", "")) if found[-1] else None
    return None


@dataclass(frozen=True)
class Measured:
    status: Status
    value: float | None = None
    memory_gb: float = 0
    note: str = ""
    log: str = ""
    succeeded: bool = False
    """It exited with status 0, with or without a metric."""
    metric_lines: int = 0

    @classmethod
    def of(cls, done: CommandResult, metric: str) -> "Measured":
        value = read_metric(metric, done.stdout)
        log = COLOURS.sub("", done.stderr).strip()[-MAX_LOG:]
        if done.code == 0 and value is not None and math.isfinite(value):
            memory = (read_metric("peak_vram_mb", done.stdout) or 0) / 1024
            memory = round(memory, 1) if math.isfinite(memory) else 0
            lines = re.search(r"^ *(\d+)$", done.stdout, re.M)  # A login shell may have printed first.
            return cls("discard", value, memory, "", log, True, int(lines[1]) if lines else 0)
        printed = f"printed no {metric}" if value is None else f"gave {value}"
        note = f"exited with status {done.code}" if done.code else printed
        return cls("crash", note=note, log=log, succeeded=done.code == 0)

    @classmethod
    def void(cls, paths: list[str]) -> "Measured":
        return cls("void", note=f"changed what is not editable: {', '.join(paths)}")

    def as_trial(self, idea: str, commit: str) -> Trial:
        fields = ("status", "value", "memory_gb", "note", "log", "metric_lines")
        return Trial(idea=idea, commit=commit, **{name: getattr(self, name) for name in fields})


async def with_retries(work: Callable[[], Awaitable[T]], waits: Sequence[float] = WAITS) -> T:
    for wait in waits:
        try:
            return await work()
        except Outage as outage:
            print(f"Trying again in {wait} s. {outage}")
            await sleep(wait)
    return await work()


@dataclass
class Runner:
    """One place where the command runs, one experiment at a time."""

    problem: Problem
    repository: Repository
    checkout: Checkout
    copy: list[str] | None
    device: str
    slot: int = 0
    """Its number, if there are several."""

    async def measure_baseline(self) -> Measured:
        """Measure the baseline. Tracked files that each run writes count as outputs, not as edits."""
        measured, changed = await self.run(self.repository.best)
        if measured.succeeded and changed:
            # Outputs are overwritten from now on, so they must not be files that the user has just edited.
            _, again = await self.run(self.repository.best)
            self.repository.checkout.outputs += [path for path in changed if path in again]
        return measured

    def with_command(self, step: str, command: str, timeout: float) -> "Runner":
        """The same place, for the check or the holdout."""
        problem = replace(self.problem, step=step, log=f"{step}.log", command=command, timeout=timeout)
        return replace(self, problem=problem)

    async def measure(self, commit: str, crashes_before: int = 0) -> Measured:
        """When a crash looks like the machine's fault, the best commit is run too: it is known to work."""

        async def attempt() -> Measured:
            measured = await self.run_unchanged(commit)
            is_trouble = MACHINE_TROUBLE.search(measured.log)
            is_streak = (
                measured.status in ("crash", "timeout") and (crashes_before + 1) % SUSPICIOUS_STREAK == 0
            )
            if is_trouble or is_streak:
                control, _ = await self.run(self.repository.best)
                if not control.succeeded:
                    raise Outage(f"The best commit no longer runs: it {control.note}.\n{control.log}")
            return await self.run_unchanged(commit) if is_trouble else measured

        try:
            return await with_retries(attempt)
        except NameTaken as taken:
            return Measured.void([str(taken)])

    async def run_unchanged(self, commit: str) -> Measured:
        measured, changed = await self.run(commit)
        return Measured.void(changed) if changed else measured

    async def run(self, commit: str) -> tuple[Measured, list[str]]:
        """Also returns the tracked files that the command changed. The checkout is then as it was."""
        while True:
            try:
                done, changed = await self.run_once(commit)
            except CommandInterrupted:
                continue  # The run was stopped and resumed, so this starts over.
            except CommandTimeout:
                return Measured("timeout", note=f"was stopped after {self.problem.timeout:g} s"), []
            except CommandFailed as error:
                raise Outage(str(error)) from None
            if changed is None:
                continue
            if done.code == UNREACHABLE:
                raise Outage(f"The command could not be run: {done.stderr.strip()[-MAX_LOG:]}")
            changed = [path for path in changed if path not in self.repository.checkout.outputs]
            return Measured.of(done, self.problem.metric), changed

    async def run_once(self, commit: str) -> tuple[CommandResult, list[str] | None]:
        problem, repository, checkout = self.problem, self.repository, self.checkout
        job = [
            JOB,
            "bash",
            problem.command,
            problem.metric,
            self.device,
            problem.log,
            *repository.python_folders,
        ]
        if problem.pool:
            return await run_on_pool(problem, job, repository.best, commit), []
        try:
            await checkout.show(commit)
            if problem.remote:
                extras = await repository.untracked(ignored_too=False) if self.copy is None else self.copy
                there = f"autoresearch-{repository.name}-{self.slot}"
                return await run_remotely(problem, job, checkout.path, there, extras)
            done = await run_here(problem, job, checkout.path)
        finally:
            changed = await checkout.show(checkout.head)
        return done, changed


async def open_runners(
    problem: Problem,
    repository: Repository,
    copy: list[str] | None,
    devices: list[str],
    stack: AsyncExitStack,
) -> list[Runner]:
    """The user's checkout, or for several at once a worktree each, with a copy of the untracked files."""
    if len(devices) == 1:
        return [Runner(problem, repository, repository.checkout, copy, devices[0])]
    if copy is None:
        copy = await repository.untracked(ignored_too=not problem.remote)
        copy = [name for name in copy if name.rstrip("/").rpartition("/")[2] not in PACKAGES]
    runners = []
    for slot, device in enumerate(devices):
        checkout = repository.checkout
        if not problem.pool:
            tree = await scratch_worktree("autoresearch-bench", copy, stack)
            checkout = Checkout(
                tree.path, tree.branch, repository.best, repository.best, repository.checkout.outputs
            )
        runners.append(Runner(problem, repository, checkout, copy, device, slot))
    return runners
