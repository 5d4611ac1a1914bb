"""Placements on a shared store: a run in the folder that it was launched in, in the queue, or on a worker."""

import asyncio
import functools
import math
import time
from collections.abc import Awaitable, Callable
from contextlib import closing
from pathlib import Path
from typing import TypeVar, assert_never

from harness.confinement.policy import Permissions
from harness.confinement.workspace import Workspace
from harness.errors import ConfigError, HarnessError
from onyx_vm.cluster import jobs, queue, workspace_id
from onyx_vm.cluster.checkout import Checkout, WorkspaceIncomplete, published_place
from onyx_vm.cluster.parking import Wait, wait_of
from onyx_vm.cluster.pool_client import PoolClient
from onyx_vm.cluster.takeovers import Attempt
from onyx_vm.host.context import Context
from onyx_vm.host.control import steer
from onyx_vm.host.effects.waiting import suspend_for_answer
from onyx_vm.host.placement import LocalPlacement, Placement, Pool
from onyx_vm.host.run import Run
from onyx_vm.host.step import Step
from onyx_vm.model import protocol
from onyx_vm.model.protocol import Body, Failure
from onyx_vm.model.records import Launch, Outcome, Row, StopReason, branch_of
from onyx_vm.model.runs import QUEUED, RunRecord
from onyx_vm.store.journal import update_time
from onyx_vm.store.postgres.database import Postgres
from onyx_vm.store.postgres.queue import await_state, dequeue, forget_deaths
from onyx_vm.store.runs import update_run

T = TypeVar("T")

PROVIDER_SECONDS = 300
"""How long a run waits in the queue after its provider failed it."""


def refuse_beyond(allowed: Permissions, wanted: Permissions) -> None:
    if flags := allowed.lacks(wanted).flags():
        raise ConfigError(f"The run needs more than this worker allows. Start it with: {' '.join(flags)}")


class SharedPlacement(LocalPlacement):
    """A run that no worker owns. It checks the workspace id, as two machines can have the same path."""

    def __init__(self, store: Postgres, launch: Launch) -> None:
        super().__init__(launch)
        self._store = store

    def before_retry(self, run_id: str, launch: Launch) -> None:
        workspace_id.check(run_id, launch)

    async def before_start(self, launch: Launch) -> None:
        workspace_id.renew(launch)

    async def before_resume(self, run: Run, last: Row) -> None:
        workspace_id.take_over(run.id, run.launch)

    def pool(self, context: Context, name: str) -> Pool:
        return PoolClient(self._store, context, name)

    def changing(self, context: Context, step: Step[Body], work: Callable[[], Awaitable[T]]) -> Awaitable[T]:
        return workspace_id.keeping(
            context.run.launch, functools.partial(super().changing, context, step, work)
        )


class Submission(LocalPlacement):
    """A new run, which goes to the queue as soon as it is recorded."""

    def __init__(self, store: Postgres, launch: Launch, pool: str | None, remote: str | None) -> None:
        super().__init__(launch)
        self._store, self._pool, self._remote = store, pool or "", remote

    async def before_start(self, launch: Launch) -> None:
        if self._remote:
            with closing(Workspace(self.root, launch.permissions)) as workspace:
                launch.place = await published_place(workspace, self._remote)
        elif not (launch.retry_of and launch.place):
            workspace_id.renew(launch)
        assert launch.place
        self._pool = queue.choose_pool(launch.place, self._pool)

    def on_start(self, run: Run) -> None:
        queue.hand_over(self._store, run.number, run.id, self._pool)


class WorkerPlacement(Placement):
    """A run's placement on one worker: its checkout, and when the worker may release it."""

    keeps_pauses = True

    def __init__(self, store: Postgres, record: RunRecord, allowed: Permissions, park_after: float) -> None:
        launch = record.launch
        assert launch.place
        self._allowed, self._park_after, self.project = allowed, park_after, record.project
        self._store, self._pool = store, launch.place.pool
        self.attempt = Attempt(store, record)
        self._wait = Wait()
        self._checked_at = 0.0
        self._last_row = (-1, 0.0)
        """The journal's `seq` at the last check for idleness, and when that was first seen."""
        self.check_allowed(launch.permissions)
        self._checkout = Checkout(launch.place, record.id, allowed) if launch.place.remote else None
        self.root = self._checkout.root if self._checkout else Path(launch.workspace)

    async def aclose(self) -> None:
        if self._checkout:
            await self._checkout.aclose()

    def check_allowed(self, wanted: Permissions) -> None:
        refuse_beyond(self._allowed, wanted)

    async def before_resume(self, run: Run, last: Row) -> None:
        place = run.launch.place
        assert place
        self.check_allowed(run.launch.permissions)
        self.attempt.begin(run)
        start = queue.unused_start(self._store, run.number)
        if self._checkout is None:
            workspace_id.take_over(run.id, run.launch)
        elif place.left_out:
            raise WorkspaceIncomplete(
                f"The branch {branch_of(run.id)} has the run's changes but for: {', '.join(place.left_out)}. "
                f"Those stayed in {place.host}. To go on without them: onyx resume {run.id} --queue"
            )
        else:
            self._checkout.place = place
            await self._checkout.restore()
            await self._checkout.take_branch(contested=not start and last.kind != Outcome.kind)
        with self._store.transaction():
            self._store.fence(run.number)
            if start:
                # Nothing has followed from it yet, and the program must not see the time it was queued at.
                start.time = run.clock.now()
                update_time(self._store, run.number, start)

    def after_replay(self, context: Context) -> None:
        if context.scheduler.is_paused(context.run.program):
            update_run(self._store, context.run.number, status="paused")
        for step in context.scheduler.steps_of(protocol.RunAgent) if self._checkout else ():
            if step.inbox is not None and step.rows and step.body.tools != []:
                steer(context, step, f"The workspace has moved, with its files, to {self.root}.")

    def pool(self, context: Context, name: str) -> Pool:
        return PoolClient(self._store, context, name, self._checkout, is_on_worker=True)

    # A workspace that travels as commits is saved before the result of each change is recorded.

    def changing(self, context: Context, step: Step[Body], work: Callable[[], Awaitable[T]]) -> Awaitable[T]:
        if self._checkout:
            return self._then_save(context.run, step, work)
        return workspace_id.keeping(context.run.launch, work)

    async def _then_save(self, run: Run, step: Step[Body], work: Callable[[], Awaitable[T]]) -> T:
        try:
            return await work()
        finally:
            # Also after an error or a cancellation: the program goes on from whatever that left.
            saving = asyncio.ensure_future(self._save(run, step.name, step.source))
            try:
                await asyncio.shield(saving)
            except asyncio.CancelledError:
                await saving
                raise

    async def after_rewrite(self, run: Run) -> None:
        if self._checkout:
            await self._save(run, run.program, "onyx retry")

    async def _save(self, run: Run, step: str, source: str) -> None:
        assert self._checkout
        try:
            if not run.journal.failure and await self._checkout.save(f"{step} ({source})"):
                run.save_launch()
        except HarnessError as error:
            message = f"This step's changes could not be saved. They are in {self._checkout.where}. {error}"
            run.stop("suspended", Failure.at(type(error).__name__, message, source, step))

    # Releasing the worker

    def poll(self, context: Context) -> None:
        """Park a run that has only waited since the last check, and will wait for longer."""
        run, now = context.run, time.monotonic()
        if now - self._checked_at < jobs.POLL_SECONDS:
            return
        self._checked_at = now
        self.attempt.poll()
        if self._last_row[0] != run.journal.seq:
            self._last_row = run.journal.seq, now
            return
        if (self._checkout and not self._checkout.is_saved) or not (wait := wait_of(context)):
            return
        # Coming back takes a replay, which state that changes every second must not cost each time.
        is_fresh = wait.may_end_soon and now - self._last_row[1] < self._park_after
        if is_fresh or wait.until <= run.clock.now() + self._park_after:
            return
        self._wait = wait
        # Only a parked run's time-outs keep counting, and only a live one's pause can be lifted.
        if wait.has_time_out or wait.is_paused or not suspend_for_answer(context):
            what = "is paused" if wait.is_paused else "only waits"
            why = f"It {what}, so it has given up its worker. Another takes it when it can go on."
            run.suspend(StopReason.PARKED, why)

    def on_end(self, run: Run, outcome: Outcome) -> None:
        requeue = functools.partial(queue.hand_over, self._store, run.number, run.id, self._pool, urgent=True)
        if outcome.reason is not StopReason.KILLED:
            forget_deaths(self._store, run.number)
        match outcome.reason:
            case StopReason.INTERRUPTED | StopReason.KILLED:
                requeue()
            case StopReason.QUOTA_SPENT | StopReason.KEY_REFUSED | StopReason.PROVIDER_UNAVAILABLE:
                requeue(at=run.clock.now() + PROVIDER_SECONDS)
            case StopReason.PARKED | StopReason.QUESTION:
                is_parked = outcome.reason is StopReason.PARKED
                # Even for never: the sweep takes a queued run without a job for a dead worker's.
                if is_parked or self._wait.until < math.inf:
                    requeue(at=self._wait.until)
                await_state(self._store, run.number, self._wait.versions)
                update_run(self._store, run.number, status=QUEUED if is_parked else "suspended")
            case (
                None
                | StopReason.UNCONFIRMED_COST
                | StopReason.CLOSED
                | StopReason.RETRIED
                | StopReason.STORE_ERROR
                | StopReason.WORKSPACE_INCOMPLETE
                | StopReason.INTERNAL_ERROR
                | StopReason.OTHER
            ):
                dequeue(self._store, run.number)
            case unknown:
                assert_never(unknown)
