"""Starting, resuming, owning and cancelling runs.

The host is imported by the methods that run a program, so that a command that only reads starts sooner.
"""

from __future__ import annotations

import asyncio
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from contextlib import AsyncExitStack, aclosing, asynccontextmanager, closing
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self, TypeVar, overload

import msgspec

from harness.confinement.policy import Permissions
from harness.errors import HarnessError
from onyx_vm.config import Config
from onyx_vm.host.recovery.chain import newest_of, refuse_if_retried
from onyx_vm.host.surroundings import Surroundings
from onyx_vm.model.plan import Plan
from onyx_vm.model.protocol import Failure, Loaded, encode
from onyx_vm.model.records import RESUMABLE, Launch, Outcome, Row, Signal, Status, StopReason
from onyx_vm.model.runs import LIVE, QUEUED, AlreadyRunning, NotStarted, RunRecord
from onyx_vm.service import changed_files, killed_steps, retrying
from onyx_vm.service.as_left import files_as_left
from onyx_vm.service.started import Started
from onyx_vm.service.steering import Steering
from onyx_vm.service.terms import NO_MORE, Budget, Terms
from onyx_vm.source.loader import Sources
from onyx_vm.store import shared
from onyx_vm.store.journal import DamagedJournal
from onyx_vm.store.runs import new_run_id, update_run
from onyx_vm.store.signals import POLL_SECONDS, send_signal
from onyx_vm.store.sqlite import Sqlite
from onyx_vm.trace.watchers import Watchers

if TYPE_CHECKING:
    from onyx_vm.api.programs import Call
    from onyx_vm.host.environment import Environment
    from onyx_vm.host.owner import Owner
    from onyx_vm.host.placement import Placement
    from onyx_vm.service.calls import StartedCall
    from onyx_vm.store.postgres.database import Postgres

T = TypeVar("T")


class Onyx(Terms, Steering):
    """Use it from one thread. A mistake that lets nothing run raises `HarnessError`."""

    def __init__(self, workspace: Path | str = ".", config: Config | None = None) -> None:
        super().__init__(workspace, config)
        self.owned: dict[str, Started] = {}
        """The runs that it has started or resumed, until they have ended or stopped."""

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        """Stops the runs that are still at work, for a later resume."""
        self.interrupt_all()
        await asyncio.gather(*(started.outcome() for started in self.owned.values()), return_exceptions=True)
        self.store.close()

    def new_id(self) -> str:
        """For a caller that must know a run's id before it starts."""
        return new_run_id(self.store, None)

    async def run(self, program: str | Path, input: Mapping[str, Any] | None = None, **terms: Any) -> Outcome:
        """Run a program to its end. `terms` are those of `launch`."""
        return await (await self.start(self.launch(program, input, **terms))).outcome()

    @overload
    async def start(
        self,
        launch: Launch,
        options: Surroundings | None = None,
        id: str | None = None,
        *,
        sources: Sources | None = None,
    ) -> Started: ...
    @overload
    async def start(
        self, launch: Call[T], options: Surroundings | None = None, id: str | None = None, **terms: Any
    ) -> StartedCall[T]: ...
    async def start(
        self,
        launch: Launch | Call[T],
        options: Surroundings | None = None,
        id: str | None = None,
        **terms: Any,
    ) -> Started:
        """Returns once the run is recorded. A call of a program from `load` takes the `terms` of `launch`."""
        if isinstance(launch, Launch):
            return await self._start(launch, options, id, **terms)
        from onyx_vm.service.calls import Feed, StartedCall, target_of

        feed = Feed(options or Surroundings())
        return StartedCall(
            await self._start(self.launch(*target_of(launch), **terms), feed.options, id), launch, feed
        )

    async def _start(
        self, launch: Launch, options: Surroundings | None, id: str | None, sources: Sources | None = None
    ) -> Started:
        """`sources` is for a caller that has read and vetted them."""
        from onyx_vm.host.agents.preflight import check_batches, check_models
        from onyx_vm.host.owner import Owner

        id, sources = new_run_id(self.store, id), sources or read_sources(launch)
        placement = self._placement(launch, options)

        async def begin(env: Environment, observers: list[Callable[[Row], None]]) -> Owner:
            env.check_ready()
            check_models(sources.modules.values(), env.models, launch.model)
            if not env.options.stand_in:
                check_batches(sources.modules.values(), env.models, launch.batch)
            return await Owner.start(env, placement, id, launch, sources, observers)

        if launch.retry_of:
            placement.before_retry(launch.retry_of, launch)
        async with self._replacing(id, launch, options, sources):
            return await self._own(id, launch, options, placement, begin)

    async def queue(
        self, launch: Launch, id: str | None = None, *, pool: str | None = None, git: str | None = None
    ) -> str:
        """Leave a new run to the workers, and return its id. With `git`, they clone from that remote.

        It is recorded up to its start, so that its source and its checked input are in its journal.
        """
        store = shared(self.store, "--queue")
        from onyx_vm.cluster.placement import Submission
        from onyx_vm.host.owner import Owner

        id, placement = new_run_id(store, id), Submission(store, launch, pool, git)
        self._check_workspace(launch)
        sources = read_sources(launch)
        async with (
            self._replacing(id, launch, None, sources),
            aclosing(self._environment(launch, None, placement)) as env,
        ):
            await (await Owner.start(env, placement, id, launch, sources, ())).close()
        return id

    def requeue(
        self,
        name: str,
        *,
        pool: str | None = None,
        budget: Budget = None,
        permissions: Permissions = NO_MORE,
    ) -> str:
        """Leave a stopped run to the workers."""
        store, record = shared(self.store, "--queue"), self.find(name)
        from onyx_vm.cluster import queue

        with queue.owning(store, record) as record:
            refuse_if_retried(store, record)
            queue.resubmit(store, record, self._amended(record.launch, budget, permissions), pool)
        return record.id

    async def describe(self, launch: Launch) -> Loaded:
        """The program's name, description and parameters. It runs the top level, in the sandbox."""
        from onyx_vm.host.guests.loading import load_program, program_load

        guest = await load_program(program_load(self.config, launch, read_sources(launch), time.time()))
        guest.connection.close()
        if guest.loaded.error and not guest.loaded.name:
            raise NotStarted(guest.loaded.error)
        return guest.loaded

    async def resume(
        self,
        name: str,
        options: Surroundings | None = None,
        *,
        budget: Budget = None,
        permissions: Permissions = NO_MORE,
        placement: Placement | None = None,
    ) -> Started:
        """Carry on a stopped run, from the source stored with it. Only a worker gives a `placement`."""
        from onyx_vm.host.owner import Owner

        record = self.find(name)
        if record.is_session and not (options and options.drives_session):
            raise HarnessError(f"Carry on this run with: onyx {record.program} --continue {record.id}")
        if _has_lost_its_workspace(record):
            raise HarnessError(f"The workspace of run {record.id}, {record.launch.workspace}, is gone.")
        if (record.status in LIVE and record.status != QUEUED) or not self.store.claim(record.number):
            raise AlreadyRunning(record.id)
        try:
            refuse_if_retried(self.store, record)
            # It may have been resumed and ended since that look.
            if (record := self.find(record.id)).has_ended:
                raise HarnessError(
                    f"Run {record.id} has ended ({record.status}). Use `onyx retry {record.id}`."
                )
            launch = self._amended(record.launch, budget, permissions)
            launch.unattended &= not (options and options.approve)
            await killed_steps.record_as_its_owner(self.store, record)
            where = placement or self._placement(launch, options)

            async def begin(env: Environment, observers: list[Callable[[Row], None]]) -> Owner:
                return await Owner.resume(env, where, record, launch, observers)

            return await self._own(record.id, launch, options, where, begin)
        except BaseException:
            self.store.release(record.number)
            raise

    def interrupt_all(self) -> None:
        """Stop each owned run where it is, for a later resume."""
        for started in self.owned.values():
            started.interrupt()

    async def plan(self, launch: Launch) -> tuple[Plan, Outcome]:
        """What a retry would keep, redo and ask. It changes nothing."""
        self._check_workspace(launch)
        if record := self.find(launch.retry_of) if launch.retry_of else None:
            killed_steps.record_for_a_reader(self.store, record)
        with files_as_left(self.store, record) as root:
            dry_run = partial(self._dry_run, Surroundings(), read_sources(launch), root)
            return await retrying.planned(launch, dry_run)

    def _check_workspace(self, launch: Launch) -> None:
        """A retry is judged by the files here, unless a worker restores them from a remote."""
        if launch.retry_of and not (launch.place and launch.place.remote):
            self._placement(launch, None).before_retry(launch.retry_of, launch)

    async def _dry_run(
        self, options: Surroundings, sources: Sources, root: Path | None, launch: Launch
    ) -> tuple[Plan, Outcome]:
        from onyx_vm.host.environment import Environment
        from onyx_vm.host.owner import Owner
        from onyx_vm.host.placement import LocalPlacement

        config, here = msgspec.structs.replace(self.config, on_checkpoint=[]), LocalPlacement(launch)
        env, plan = Environment(config, self.store, options, launch, root or here.root, here.project), Plan()
        async with aclosing(env):
            owner = await Owner.start(env, here, "dry-run", launch, sources, (), plan)
            try:
                return plan, await owner.finish()
            finally:
                await owner.close()

    async def cancel(self, name: str) -> None:
        """Returns when it has ended. A stopped run is resumed here, so that its `finally` blocks run."""
        record = self.find(name)
        record.refuse_if_ended()
        send_signal(self.store, record.number, Signal("cancel"))
        if self.is_queued(record):
            from onyx_vm.cluster import queue

            await queue.cancel(shared(self.store, "A queue"), record)
        while (record := self.find(record.id)).status in LIVE:
            await asyncio.sleep(POLL_SECONDS)
        is_replaced = record.status in RESUMABLE and newest_of(self.store, record) is not record
        cannot_resume = is_replaced or _has_lost_its_workspace(record)
        if record.status in RESUMABLE and not cannot_resume:
            try:
                await (await self.resume(record.id, Surroundings(drives_session=True))).outcome()
            except DamagedJournal:
                cannot_resume = True
        if cannot_resume:
            # No `finally` block can run, and the run would be kept as resumable for ever.
            self._set_outcome(record, "cancelled", Failure("Cancelled", "It was cancelled."))

    def require_cluster(self, wanted: str) -> Postgres:
        """Raise unless the store is Postgres, which `wanted` needs."""
        return shared(self.store, wanted)

    def copy_from(self, path: Path) -> dict[str, int]:
        """Copy a SQLite store into this one, which is Postgres. Returns how much was copied."""
        target = shared(self.store, "`onyx store copy`")
        from onyx_vm.cluster import workspace_id
        from onyx_vm.store.postgres.copy import copy_store

        with closing(Sqlite(path)) as source:
            counts = copy_store(source, target, workspace_id.adopt)
            changed_files.copy_snapshots(source, target)
        return dict(counts)

    def leave_stopped(self, record: RunRecord, why: str) -> None:
        """Record that a stopped run needs a person, unless it has gone on since."""
        if self.store.claim(record.number):
            try:
                if self.find(record.id).updated == record.updated:
                    self._set_outcome(record, "suspended", Failure(StopReason.OTHER, why))
            finally:
                self.store.release(record.number)

    def mark_alive(self, record: RunRecord) -> None:
        update_run(self.store, record.number)

    def _set_outcome(self, record: RunRecord, status: Status, why: Failure) -> None:
        outcome = encode(
            Outcome(record.id, status, None, record.cost, why, unconfirmed_usd=record.unconfirmed)
        )
        update_run(self.store, record.number, status=status, outcome=outcome)

    def _placement(self, launch: Launch, options: Surroundings | None) -> Placement:
        from onyx_vm.host.placement import LocalPlacement

        if not self.store.is_shared:
            return LocalPlacement(launch, runs_pools=bool(options and options.stand_in))
        from onyx_vm.cluster.placement import SharedPlacement

        return SharedPlacement(shared(self.store, "A run"), launch)

    def _environment(self, launch: Launch, options: Surroundings | None, placement: Placement) -> Environment:
        from onyx_vm.host.environment import Environment

        options = options or Surroundings()
        return Environment(self.config, self.store, options, launch, placement.root, placement.project)

    async def _own(
        self,
        id: str,
        launch: Launch,
        options: Surroundings | None,
        placement: Placement,
        begin: Callable[[Environment, list[Callable[[Row], None]]], Awaitable[Owner]],
    ) -> Started:
        async with AsyncExitStack() as stack:
            watchers = await stack.enter_async_context(aclosing(Watchers(self.store, id)))
            env = await stack.enter_async_context(aclosing(self._environment(launch, options, placement)))
            owner = await begin(env, [*env.options.observers, *watchers.observers])
            stack.callback(self.owned.pop, id)
            stack.push_async_callback(owner.close)
            cleanup = stack.pop_all()

        async def run_to_end() -> Outcome:
            async with cleanup:
                return await owner.finish()

        started = self.owned[id] = Started(owner, run_to_end())
        return started

    @asynccontextmanager
    async def _replacing(
        self, id: str, launch: Launch, options: Surroundings | None, sources: Sources
    ) -> AsyncIterator[None]:
        """Around the start of a run. A retry owns the run that it replaces, so that only one can."""
        if not launch.retry_of:
            yield
            return
        record, given = self.find(launch.replaces or launch.retry_of), options or Surroundings()
        if not self.store.claim(record.number):
            raise AlreadyRunning(record.id)
        try:
            refuse_if_retried(self.store, record)
            unseen = Surroundings(approve=given.approve, remembers_approvals=given.remembers_approvals)
            await killed_steps.record_as_its_owner(self.store, record)
            with files_as_left(self.store, record) as root:
                await retrying.settle(launch, partial(self._dry_run, unseen, sources, root), given.ask)
            yield
            if record.status in RESUMABLE:
                why = Failure(StopReason.RETRIED, f"Run {id} has taken over its work.")
                self._set_outcome(record, "suspended", why)
        finally:
            self.store.release(record.number)


def _has_lost_its_workspace(record: RunRecord) -> bool:
    return record.status in RESUMABLE and not (record.launch.place or Path(record.launch.workspace).is_dir())


def read_sources(launch: Launch) -> Sources:
    sources = Sources(Path(launch.workspace))
    sources.add(Path(launch.path))
    return sources.checked()
