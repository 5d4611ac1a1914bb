"""Learning in the background, which every chat, server and worker offers to do.

A project's rounds are runs with numbered ids. Of the processes that find the next one due, the store lets
only one record it, and it gets what the last day's rounds have left of the daily budget.
"""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator, Callable, Iterator
from decimal import Decimal
from pathlib import Path

from harness.errors import HarnessError
from harness.learned.changes import refresh
from harness.learned.files import decode
from harness.learned.folders import SWITCH, Project, learned_root
from harness.learning.settings import LearningSettings, Switch, switch_of
from harness.providers.catalog import Models
from harness.redaction import redact
from onyx_vm.config import Config
from onyx_vm.model.records import Launch, StopReason
from onyx_vm.model.runs import LEARNING_ROUND, LIVE, AlreadyRunning, RunRecord
from onyx_vm.service.onyx import Onyx
from onyx_vm.service.started import Started
from onyx_vm.service.terms import Budget
from onyx_vm.source.loader import SHIPPED
from onyx_vm.store.runs import get_run, runs_named

POLL_SECONDS = 30
DAY = 86_400

Log = Callable[[str], None]


def project_of(onyx: Onyx) -> Project:
    return Project.at(onyx.workspace, sync=onyx.store.learned_sync())


def project_here() -> Project:
    """For a command that needs the store only to share what was learned."""
    project = Project.at(Path.cwd())
    if Config.load().store:
        with Onyx() as onyx:
            project = project_of(onyx)
    refresh(project)
    return project


def turn_on(onyx: Onyx, budget: float | None = None, model: str | None = None) -> str:
    """Returns what to tell the person. It refuses now what would otherwise fail in every round."""
    settings = LearningSettings.of(onyx.config)
    Models(onyx.config, model).get("deep")
    Switch(onyx.project, True, budget, model).save(project_of(onyx))
    return (
        f"Learning is on, for at most ${budget or settings.budget:g} a day. A round runs every "
        f"{settings.hours} h while a chat, `onyx serve` or a worker is up."
    )


def launch(onyx: Onyx, model: str | None, budget: Budget, **input: object) -> Launch:
    return onyx.launch(SHIPPED / "learn.program.py", input, model=model, budget=budget)


def rounds(onyx: Onyx) -> list[RunRecord]:
    """The project's latest, newest first. They cover a day at the fastest cadence."""
    return runs_named(onyx.store, _prefix(onyx), 48)


def spent_today(onyx: Onyx) -> Decimal:
    return sum((run.cost for run in rounds(onyx) if run.updated > time.time() - DAY), Decimal(0))


@contextlib.asynccontextmanager
async def in_background(log: Log, only: Project | None = None) -> AsyncIterator[None]:
    """Run due rounds until the block ends, for one project or for all. A round in flight is resumed later."""

    async def repeat() -> None:
        problems: dict[str, str] = {}

        @contextlib.contextmanager
        def reported(what: str) -> Iterator[None]:
            known = problems.pop(what, None)
            try:
                yield
            except Exception as error:  # Whatever it is, the chat or the server must go on.
                problems[what] = redact(str(error) or repr(error))
                if problems[what] != known:
                    log(f"Learning cannot run for {what}: {problems[what]}")

        while True:
            with reported("any project"):
                for where, data in await asyncio.to_thread(_switches):
                    with reported(where):
                        switch = decode(data, Switch, where)
                        if switch.on and (only is None or switch.root == str(only.root)):
                            await run_if_due(Path(switch.root), log)
            await asyncio.sleep(POLL_SECONDS)

    task = asyncio.create_task(repeat())
    try:
        yield
    finally:
        task.cancel()
        await asyncio.wait([task])


def _switches() -> list[tuple[str, bytes]]:
    """By each project's folder: this machine's, and on a cluster the store's, which are newer."""
    found = {path.parent.name: path.read_bytes() for path in learned_root().glob(f"*/{SWITCH}")}
    if address := Config.load().store:
        from onyx_vm.store.postgres.learned import switches

        found |= switches(address)
    return sorted(found.items())


async def run_if_due(root: Path, log: Log) -> None:
    """The passes read the project's instructions and skills, so a machine that lacks its folder runs none."""
    if not root.is_dir():
        return
    async with Onyx(root) as onyx:
        await asyncio.to_thread(refresh, project := project_of(onyx))
        if (switch := switch_of(project)) and switch.on and (started := await _start(onyx, switch)):
            outcome = await started.outcome()
            for line in outcome.run_summary.details if outcome.run_summary else ():
                log(f"Learning, {line}")
            if outcome.error and outcome.status != "cancelled":
                log(f"Learning, run {started.id} {outcome.status}: {outcome.error.message}")


async def _start(onyx: Onyx, switch: Switch) -> Started | None:
    settings = LearningSettings.of(onyx.config)
    last = next(iter(rounds(onyx)), None)
    if last and not _is_due(onyx, last, settings.hours * 3600):
        return None
    if last and not last.has_ended:
        with contextlib.suppress(AlreadyRunning):
            return await onyx.resume(last.id)
        return None
    left = Decimal(str(switch.budget or settings.budget)) - spent_today(onyx)
    id = f"{_prefix(onyx)}{int(last.id.rpartition('-')[2]) + 1 if last else 1}"
    try:
        return await onyx.start(launch(onyx, switch.model, str(left)), id=id) if left > 0 else None
    except HarnessError:
        if get_run(onyx.store, id):
            return None
        raise


def _is_due(onyx: Onyx, last: RunRecord, interval: float) -> bool:
    outcome = last.outcome
    if last.status in LIVE:
        return False
    if outcome is None or outcome.reason in (StopReason.INTERRUPTED, StopReason.KILLED):
        return True
    if time.time() < last.updated + interval:
        return False
    # After a round that had nothing to report, the next waits until there has been other work.
    others = (run for run in onyx.runs(100) if run.id != last.id)
    has_work = any(run.status in LIVE or run.updated > last.created for run in others)
    return has_work or not outcome.run_summary or bool(outcome.run_summary.details)


def _prefix(onyx: Onyx) -> str:
    return f"{LEARNING_ROUND}{Project.at(onyx.workspace).folder.name.rpartition('-')[2]}-"
