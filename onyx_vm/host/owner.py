"""Owning a run in this process: starting or resuming it, its restarts, and recording how it ends."""

import asyncio
import contextlib
from collections.abc import Callable, Sequence
from contextlib import AsyncExitStack
from decimal import Decimal
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import msgspec

from harness.messages import storable
from onyx_vm.host.agents.briefing import read_briefing, recorded_briefing, today
from onyx_vm.host.agents.preflight import check_models
from onyx_vm.host.budget import DailyBudget
from onyx_vm.host.effects.queries import permit
from onyx_vm.host.effects.waiting import suspend_for_answer
from onyx_vm.host.environment import Environment
from onyx_vm.host.generation import Generation
from onyx_vm.host.guests.loading import LoadedGuest, load_program, new_seed, program_load
from onyx_vm.host.placement import Placement
from onyx_vm.host.recovery.chain import recent_spending
from onyx_vm.host.recovery.resume import resume
from onyx_vm.host.run import Run
from onyx_vm.host.tracking.sharing import SharedSnapshots
from onyx_vm.model.plan import Plan
from onyx_vm.model.protocol import Failure, Load, Restart, Start, encode
from onyx_vm.model.records import Briefing, Launch, Opened, Outcome, Row, StopReason
from onyx_vm.model.runs import NotStarted, RunRecord
from onyx_vm.snapshots.changes import CHANGE_KINDS, changes_in
from onyx_vm.source.loader import Sources
from onyx_vm.store import StoreError
from onyx_vm.store.costs import tally
from onyx_vm.store.journal import StoredRows, read_rows
from onyx_vm.store.runs import create_run, get_run, update_run
from onyx_vm.store.signals import open_signals
from onyx_vm.store.sqlite import Sqlite

if TYPE_CHECKING:  # Only a retry pays for importing these.
    from onyx_vm.host.recovery.previous_run import PreviousRun
    from onyx_vm.host.recovery.retry import Retry

POLL_SECONDS = 0.04
FILES_NAMED = 10

Observers = Sequence[Callable[[Row], None]]


class Owner:
    """Make one with `start` or `resume`. Then await `finish`, and in any case `close`."""

    def __init__(self, env: Environment, placement: Placement, run: Run, load: Load, first_seq: int) -> None:
        self.run, self._env, self._placement = run, env, placement
        self.generation = Generation(env, run, placement, load, first_seq)
        self.retry: Retry | None = None

    @classmethod
    async def start(
        cls,
        env: Environment,
        placement: Placement,
        id: str,
        launch: Launch,
        sources: Sources,
        observers: Observers,
        plan: Plan | None = None,
    ) -> Self:
        """Returns once the run is recorded. With a `plan` to fill it is a dry run, recorded in memory."""
        store = Sqlite(None) if plan else env.store
        await placement.before_start(launch)
        previous = _previous_run(env, launch)
        load = program_load(env.config, launch, sources, env.options.clock.now())
        if previous:
            load.seed, load.at = previous.load.seed, previous.load.at
        async with AsyncExitStack() as on_error:
            reading = asyncio.create_task(read_briefing(env))  # While the guest starts.
            on_error.callback(reading.cancel)
            guest = await _load(load)
            on_error.callback(guest.connection.close)
            briefing = await reading
            await permit(env, placement, launch, guest.loaded.needs)
            with store.transaction():
                record = create_run(store, id, guest.loaded.name, env.project, launch)
                owner = cls(env, placement, Run(env, store, record, launch, 0), load, 1)
                on_error.push_async_callback(owner.close)
                on_error.callback(owner.run.journal.fail, StoreError("The run was not recorded."))
                owner.run.journal.observers += observers
                opened = Opened(id, launch.budget, recent=_carry_over(env, owner.run))
                owner._begin(guest, opened, Start(previous.started if previous else None))
                owner.run.brief(briefing)
                if previous:
                    owner.retry = _retry(owner.generation, previous, plan)
                    owner.retry.begin()
                owner.run.journal.write()
                placement.on_start(owner.run)
            on_error.pop_all()
        return owner

    @classmethod
    async def resume(
        cls, env: Environment, placement: Placement, record: RunRecord, launch: Launch, observers: Observers
    ) -> Self:
        """The caller has claimed the run."""
        store = env.store
        rows = StoredRows(store, record.number, record.first_seq)
        load = rows.first.read(Load)
        # A run must be easy to cancel, also from a terminal that lacks its key.
        if all(signal.action != "cancel" for _, signal in open_signals(store, record.number)):
            env.check_ready()
            check_models(load.modules, env.models, launch.model)
        owner = cls(env, placement, Run(env, store, record, launch, rows.last.seq), load, record.first_seq)
        generation = owner.generation
        try:
            await placement.before_resume(owner.run, rows.last)
            if env.options.recall:
                env.options.recall(rows)
            owner.run.journal.observers += observers
            if briefing := recorded_briefing(rows.of_kinds(Briefing.kind)):
                owner.run.briefing = briefing
                await env.refresh_learned()
            else:
                owner.run.brief(await read_briefing(env))
            update_run(store, record.number, status="running", outcome=None, launch=encode(launch))
            if previous := _previous_run(env, launch):
                owner.retry = _retry(generation, previous)
                owner.retry.recall(list(rows))
            await resume(generation, rows, keep_pauses=placement.keeps_pauses)
            placement.after_replay(generation.context)
        except BaseException:
            await owner.close()
            raise
        # Only once the guest has heard of a cancellation that was waiting, so that what it ends never begins.
        generation.context.guests.when_idle(owner._carry_on)
        return owner

    def _carry_on(self) -> None:
        self.generation.context.scheduler.end_resume()
        if self.retry:
            self.retry.schedule()

    def _begin(self, guest: LoadedGuest, opened: Opened, start: Start) -> None:
        self.generation.adopt(guest)
        self.run.journal.append("", "", opened)
        self.generation.context.guests.post(self.run.program, "", start)

    async def finish(self) -> Outcome:
        """Wait for the run to end or stop, and record that."""
        run = self.run
        polling = asyncio.create_task(self._poll())
        try:
            while not run.is_stopping:
                restart = self.generation.restart
                endings: list[asyncio.Future[Any]] = [run.stopped, restart]
                await asyncio.wait(endings, return_when=asyncio.FIRST_COMPLETED)
                if not run.is_stopping:
                    with contextlib.suppress(StoreError):  # The journal has suspended the run.
                        await self._restart(restart.result())
        finally:
            polling.cancel()
            run.stop("interrupted")
            await self.generation.end()
        outcome = await self._record(run.stopped.result())
        run.hook.announce(
            "end",
            status=outcome.status,
            result=outcome.result,
            error=outcome.error,
            cost_usd=outcome.cost_usd,
            unconfirmed_usd=outcome.unconfirmed_usd,
        )
        return outcome

    async def close(self) -> None:
        run = self.run
        run.stop("interrupted")
        await self.generation.end()
        run.journal.flush()
        run.ledger.close()
        run.store.release(run.number)
        await run.hook.drain()
        run.journal.close()

    async def _record(self, outcome: Outcome) -> Outcome:
        run = self.run
        outcome.cost_usd, outcome.began_work = run.spent, run.began_work
        outcome.unconfirmed_usd = run.budget.unconfirmed
        outcome.refusals = sorted(self._env.workspace.refusals)
        outcome.undone = list(map(storable, self._env.workspace.undone))
        run.journal.flush()
        try:
            _note_changes(run, outcome, are_new=not self.retry or self.retry.has_changed_files)
            with run.journal.transaction():
                row = run.journal.append(run.program, "", outcome)
                run.journal.pack()
                update_run(
                    run.store, run.number, status=outcome.status, outcome=row.data, cost=str(run.budget.spent)
                )
                # After the rows, since it may give the run up.
                run.journal.also("placement", lambda: self._placement.on_end(run, outcome))
                run.journal.also("costs", lambda: tally(run.store, run.number))
            await run.journal.sync()
        except StoreError as error:
            return Outcome(run.id, "suspended", None, run.spent, Failure(StopReason.STORE_ERROR, str(error)))
        return outcome

    async def _restart(self, restart: Restart) -> None:
        run, old = self.run, self.generation
        if self.retry and self.retry.end_plan("restart", "it restarts, and all from there on is live"):
            return None
        was_paused = old.context.scheduler.is_paused(run.program)
        await old.end()
        load = msgspec.structs.replace(
            old.load, seed=new_seed(), at=run.clock.now(), input=restart.input, words={}
        )
        try:
            guest = await _load(load)
        except NotStarted as error:
            return run.stop("failed", error.failure)
        if run.is_stopping:
            return guest.connection.close()
        first_seq = run.journal.seq + 1
        self.generation = Generation(self._env, run, self._placement, load, first_seq)
        self.retry = run.launch.retry_of = None
        recent = list(run.budget.recent) if isinstance(run.budget, DailyBudget) else []
        with run.journal.transaction():
            run.save(first_seq=first_seq, launch=encode(run.launch))
            opened = Opened(
                run.id, run.launch.budget, False, run.budget.spent, recent, run.budget.unconfirmed
            )
            self._begin(guest, opened, Start())
            run.journal.also("costs", lambda: tally(run.store, run.number))
            # The instructions stay, since the run's own agents may have changed the files.
            run.brief(msgspec.structs.replace(run.briefing, date=today(self._env)))
            for message in old.control.mail[restart.received - restart.unread :]:
                self.generation.control.send_message(run.program, message)
            if was_paused:
                self.generation.context.scheduler.set_paused(run.program, True)
        return None

    async def _poll(self) -> None:
        """Notice what other processes wrote, and suspend a run that only a person can move."""
        run, last_seq = self.run, -1
        try:
            while True:
                await asyncio.sleep(POLL_SECONDS)
                generation, context = self.generation, self.generation.context
                # Until the guest has entered the program, a signal would find nothing to reach.
                has_entered = run.program in context.scopes.programs
                if generation.is_over or context.scheduler.is_resuming or not has_entered:
                    continue
                if run.store.changed(run.number):
                    generation.control.take_signals()
                    run.namespaces.wake_all()
                # On two looks in a row, so that a task that was about to wake has had its turn.
                if context.scheduler.is_quiet() and last_seq == run.journal.seq:
                    self._on_quiet()
                last_seq = run.journal.seq
                self._placement.poll(context)
        except StoreError as error:
            run.journal.fail(error)

    def _on_quiet(self) -> None:
        options = self._env.options
        if not ((self.retry and self.retry.on_quiet()) or options.ask or options.waits_for_answers):
            suspend_for_answer(self.generation.context)


def _note_changes(run: Run, outcome: Outcome, *, are_new: bool) -> None:
    changes = changes_in(read_rows(run.store, run.number, kinds=CHANGE_KINDS))
    # A program's logs under .onyx/, and what tests leave in a worktree, are not what a person looks for.
    paths = [
        f"{each.path} (in the worktree {Path(each.worktree).name})" if each.worktree else each.path
        for each in changes.files
        if are_new and (each.stored or not (each.worktree or each.path.startswith(".onyx/")))
    ]
    outcome.files_changed, outcome.snapshots_off = len(paths), changes.off
    outcome.first_files = paths[:FILES_NAMED]
    outcome.cut_short, outcome.unrecorded = changes.cut_short, changes.unrecorded


def _carry_over(env: Environment, run: Run) -> list[tuple[float, Decimal]]:
    """A daily budget counts what the runs that this one retries spent in the last day."""
    if not (isinstance(run.budget, DailyBudget) and run.launch.replaces):
        return []
    for when, dollars in recent_spending(env.store, run.launch.replaces, run.clock.now()):
        run.budget.charge(dollars, when)
    run.budget.spent = Decimal(0)
    return list(run.budget.recent)


def _previous_run(env: Environment, launch: Launch) -> "PreviousRun | None":
    if not (launch.retry_of and (record := get_run(env.store, launch.retry_of))):
        return None
    from onyx_vm.host.recovery.previous_run import PreviousRun

    previous = PreviousRun(env.store, record, launch.redo)
    for run, rows in previous.journals.items():
        SharedSnapshots(env.store, env.project).pull_run(run, rows)
    return previous


def _retry(generation: Generation, previous: "PreviousRun", plan: Plan | None = None) -> "Retry":
    from onyx_vm.host.recovery.retry import Retry

    return Retry(generation, previous, plan)


async def _load(load: Load) -> LoadedGuest:
    guest = await load_program(load)
    if guest.loaded.error:
        guest.connection.close()
        raise NotStarted(guest.loaded.error)
    return guest
