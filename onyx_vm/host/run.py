"""A live run: it journals what its guests ask for, has it done, and sends back the results."""

from __future__ import annotations

import asyncio
import functools
import hashlib
import inspect
import os
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from decimal import Decimal
from pathlib import Path
from typing import TYPE_CHECKING, Any

import msgspec
from msgspec import Raw

from harness.confinement.workspace import Workspace, project_root
from harness.errors import HarnessError
from harness.messages import storable
from harness.providers.catalog import Models
from harness.redaction import redact
from harness.toolbox import Toolbox
from onyx_vm import protocol
from onyx_vm.config import Config
from onyx_vm.host import control, effects, permissions, repls
from onyx_vm.host.agents import Agents
from onyx_vm.host.budget import Budget, DailyBudget, Ledger
from onyx_vm.host.calls import Calls
from onyx_vm.host.history import repl_prefix
from onyx_vm.host.hook import Hook
from onyx_vm.host.machine import Machine
from onyx_vm.host.state import States
from onyx_vm.host.step import Step, StepError
from onyx_vm.host.surroundings import Surroundings
from onyx_vm.protocol import Body, Event, Failure, Load, Loaded, Module, Request, Restart, Result, StateAt
from onyx_vm.records import AgentStart, Began, Launch, Outcome, Setup, Status
from onyx_vm.steps import lineage
from onyx_vm.store import Database, StoreError
from onyx_vm.store.journal import Journal, Row, read_rows
from onyx_vm.store.runs import update_run
from onyx_vm.transcripts import JournalTranscripts

if TYPE_CHECKING:
    from onyx_vm.host.reuse import Reuse

HANDLERS: dict[type[Body], Callable[[Run, Step], Any]] = {
    protocol.RunAgent: lambda run, step: run.agents.perform(step),
    protocol.Notify: control.notify,
    protocol.Pause: control.pause,
    protocol.Checkpoint: effects.checkpoint,
    protocol.Sleep: effects.sleep,
    protocol.Timer: effects.timer,
    protocol.Sh: effects.sh,
    protocol.File: effects.file,
    protocol.UseTool: effects.tool,
    protocol.Ask: effects.ask,
    protocol.Require: effects.require,
    protocol.GetSpending: effects.spending,
    protocol.ReadState: lambda run, step: run.states.read(step),
    protocol.UpdateState: lambda run, step: run.states.update(step),
    protocol.OpenRepl: repls.open_repl,
    protocol.RunCell: repls.run_cell,
    protocol.Invoke: repls.invoke,
}
"""Each returns the value for its request, or a coroutine for it, or raises StepError."""

_DECODERS = {
    kind: msgspec.json.Decoder(body).decode for kind, body in (protocol.REQUESTS | protocol.NOTES).items()
}
_CANCELLED = Failure("Cancelled", "It was cancelled.")


@dataclass
class Scope:
    """A running program."""

    budget: Budget
    model: str | None = None
    pool: str | None = None


class Run:
    def __init__(
        self, id: str, launch: Launch, config: Config, store: Database, around: Surroundings
    ) -> None:
        self.id, self.launch, self.config, self.surroundings = id, launch, config, around
        self.store = self.project_store = store
        """They differ only in a dry run, which keeps its journal in memory."""
        self.number = self.first_seq = self.seed = 0
        self.top = ""
        """The name of the top program, and so its step."""
        self.clock = around.clock
        self.stay = stay = around.stay
        self.workspace = Workspace(stay.root if stay else Path(launch.workspace), launch.permissions)
        self.project = stay.project if stay else str(project_root(self.workspace.root))
        self.models = around.models or Models(config, launch.model)
        self.toolbox = Toolbox(config, self.models, JournalTranscripts(store, self.project))
        self.journal = Journal(store, self.clock.now, self._on_store_failure)
        self.journal.observers += around.observers
        self.ledger = Ledger(self.clock)
        self.budget = (DailyBudget if launch.budget.daily else Budget)("", launch.budget.dollars)
        self.agents: Agents = Agents(self)
        self.states: States = States(self)
        self.calls = Calls(self)
        self.hook = Hook(self, config.on_checkpoint)
        self.reuse: Reuse | None = None
        self.command_slots = asyncio.Semaphore(config.max_commands)
        self.file_lock = asyncio.Lock()

        self.machines: dict[str, Machine] = {}
        """By the prefix of their steps: "" for the program's guest, and one for each REPL."""
        self.prefixes: set[str] = set()
        """Of every REPL that was opened. A closed one's steps must not fall to the guest above it."""
        self.loaded: dict[str, Loaded] = {}
        self.scopes: dict[str, Scope] = {}
        self.steps: dict[str, Step] = {}
        self.tasks: set[asyncio.Task[Any]] = set()
        self.paused: set[str] = set()
        self.paused_by_user: set[str] = set()
        """Not by a handle, so `onyx resume` lifts these."""
        self.held: list[Step] = []
        """Not begun yet, because of a pause or because the run is being resumed."""
        self.passive: set[str] = set()
        """Steps that only another step, process or person can move."""
        self.resting: set[str] = set()
        """Steps that wait for time to pass."""
        self.mail: list[str] = []
        self.spent_before: dict[str, Decimal] = {}
        self.stops: list[tuple[float, float]] = []
        self.ended: asyncio.Future[Outcome | Restart] = asyncio.get_running_loop().create_future()
        self.resuming = self.stopping = self.cancelling = self.began_work = self.reads_inbox = False
        self._moved = asyncio.Event()
        self._when_idle: list[Callable[[], object]] = []

    # Guests

    def add_machine(self, prefix: str) -> Machine:
        on_death = functools.partial(repls.lost, self, prefix) if prefix else self._on_death
        machine = self.machines[prefix] = Machine(functools.partial(self.take, prefix), on_death)
        machine.on_turn_end = self._on_turn_end  # type: ignore[method-assign]
        return machine

    def new_load(self, modules: list[Module], libraries: list[str], seed: str, at: float | None) -> Load:
        zone = os.environ.get("TZ") or os.path.realpath("/etc/localtime").rpartition("zoneinfo/")[2]
        return Load(
            modules,
            libraries,
            int.from_bytes(hashlib.sha256(seed.encode()).digest()[:7]),
            at or self.clock.now(),
            zone,
            self.config.max_cpu_seconds,
            self.config.max_memory_mb << 20,
            self.launch.permissions.unconfined,
        )

    def adopt(self, load: Load) -> None:
        self.seed = load.seed
        self.reads_inbox = control.reads_inbox(load)

    def prefix_of(self, step: str) -> str:
        return next((each for each in lineage(step) if each in self.prefixes), "") if self.prefixes else ""

    def post(self, step: str, source: str, body: Body) -> None:
        """Record an event, then send it."""
        if not self.stopping:
            row = self.journal.append(step, source, body)
            if machine := self.machines.get(self.prefix_of(step)):
                machine.post(self.event(row, body))

    def event(self, row: Row, body: Body | None = None) -> Event:
        if row.kind != StateAt.kind:
            return Event(row.kind, row.step, row.time, Raw(row.data))
        attachment = self.states.attachment(body if isinstance(body, StateAt) else row.read(StateAt))
        return Event(row.kind, row.step, row.time, Raw(row.data), attachment)

    def take(self, prefix: str, requests: list[Request]) -> None:
        for request in requests:
            if self.ended.done():
                return None
            kind, name = request.kind, request.step
            is_request = kind in protocol.REQUESTS
            if kind not in _DECODERS or self.prefix_of(name) != prefix or (is_request and name in self.steps):
                return self.stop(
                    "failed", Failure("InvalidProgram", f"A guest sent a stray {kind!r} for {name}.")
                )
            try:
                # Before it is recorded: whoever reads the journal takes its notes to be sound.
                note = None if is_request else _DECODERS[kind](request.data)
            except (ValueError, RecursionError) as error:
                wrong = Failure.at("InvalidProgram", f"Wrong option: {error}.", request.source, name)
                return self.stop("failed", wrong)
            row = self.journal.add(kind, name, request.source, bytes(request.data))
            if note is not None:
                self.note(name, note, request.after)
            elif step := self.open(row, request.after):
                self.admit(step)
        return None

    def note(self, name: str, body: Body, after: str = "") -> None:
        """Act on a note. A resume passes the recorded ones through here as well."""
        match body:
            case Loaded():
                self.loaded[name] = body
                self.note_movement()
            case protocol.ProgramStart():
                self._enter(name, body)
            case protocol.ProgramEnd() if name == self.top:
                cancelled = body.error and self.cancelling and body.error.type == _CANCELLED.type
                status: Status = "cancelled" if cancelled else "failed" if body.error else "completed"
                self.stop(status, body.error, body.value)
            case protocol.ProgramEnd():
                self.scopes.pop(name, None)
                self.paused.discard(name)
            case protocol.Reply():
                self.calls.take_reply(name, body, after)
            case protocol.Cancel() if name in self.steps:
                self.cancel(self.steps[name])
            case protocol.CloseRepl():
                repls.close(self, repl_prefix(name))
            case Restart() if self.cancelling:
                self.stop("cancelled", _CANCELLED)
            case Restart() if name == self.top and not self.ended.done():
                self.ended.set_result(body)

    def _enter(self, name: str, start: protocol.ProgramStart) -> None:
        if name == self.top:
            self.budget.step = name
            self.scopes[name] = Scope(self.budget)
            return
        outer = self.scope_of(name)
        budget = Budget(name, start.budget, self.agents.budget_of(name))
        budget.spent = self.spent_before.pop(name, budget.spent)
        self.scopes[name] = Scope(budget, start.model or outer.model, start.on or outer.pool)

    def scope_of(self, step: str) -> Scope:
        return next((self.scopes[each] for each in lineage(step) if each in self.scopes), Scope(self.budget))

    def pool_of(self, step: Step) -> str | None:
        """Where the commands of an agent or an `sh` go, if not here."""
        pool: str | None = step.body.on or self.scope_of(step.name).pool
        if pool and not self.store.is_shared:
            raise HarnessError("on= sends a step to a pool of workers, which needs a Postgres store.")
        return pool

    # Steps

    def open(self, row: Row, after: str = "") -> Step | None:
        """Register a request. One with a wrong argument gets its error at once."""
        step = self.steps[row.step] = Step(row.step, row.source, None, row.time, after)
        try:
            step.body = _DECODERS[row.kind](row.data)
        except (ValueError, RecursionError) as error:
            wrong = str(error).replace("`$.", "`")
            self.settle(step, Result(error=Failure("InvalidProgram", f"Wrong argument: {wrong}.")))
            return None
        if row.kind == protocol.RunAgent.kind:
            step.inbox = deque()
            if step.body.thread and step.name not in (
                thread := self.agents.threads.setdefault(step.body.thread, [])
            ):
                thread.append(step.name)
        return step

    def admit(self, step: Step) -> None:
        if self.resuming or (
            self.paused and self.is_paused(step.name) and not isinstance(step.body, protocol.Pause)
        ):
            self.held.append(step)
        elif self.reuse:
            self.reuse.offer(step)
        else:
            self.perform(step)

    def release_held(self) -> None:
        held, self.held = self.held, []
        for step in held:
            if step.name in self.steps:
                self.admit(step)
        self.note_movement()

    def perform(self, step: Step) -> None:
        try:
            repls.check_allowed(self, step)
            handler = HANDLERS[type(step.body)]
            value = (self.stay.handler(handler, step) if self.stay else handler)(self, step)
        except Exception as error:
            return self._fail(step, error)
        if value is not None and inspect.iscoroutine(value):
            step.task = asyncio.create_task(value)
            self.tasks.add(step.task)
            return step.task.add_done_callback(functools.partial(self._on_done, step))
        return self.settle(step, value if isinstance(value, Result) else Result(value))

    def _on_done(self, step: Step, task: asyncio.Task[Any]) -> None:
        self.tasks.discard(task)
        if task.cancelled():
            self.settle(step, Result(error=_CANCELLED))
        else:
            try:
                value = task.result()
                self.settle(step, value if isinstance(value, Result) else Result(value))
            except Exception as error:
                # Also one from recording the result, or the program would wait for it for ever.
                self._fail(step, error)

    def _fail(self, step: Step, error: BaseException) -> None:
        if isinstance(error, StoreError):
            return self.journal.fail(error)
        if not isinstance(error, StepError | HarnessError):
            return self.crash(error, step)
        failure = error.failure if isinstance(error, StepError) else Failure("InvalidProgram", str(error))
        failure.message = storable(redact(failure.message))
        return self.settle(step, Result(error=failure))

    def settle(self, step: Step, result: Result) -> None:
        """Answer a request, once."""
        if self.stopping or self.steps.pop(step.name, None) is None:
            return
        result.at, result.live = step.at, step.live
        self.post(step.name, step.source, result)
        if step.task or step.inbox is not None:
            step.inbox = None
            self.calls.forget(step.name)
            self.paused.discard(step.name)
            self.note_movement()
            if step.task:
                step.task.cancel()

    def cancel(self, step: Step) -> None:
        if step.task is None:
            self.settle(step, Result(error=_CANCELLED))
        elif not step.task.cancelling():
            step.task.cancel()

    def record(self, step: Step, body: Body) -> Row:
        return self.journal.append(step.name, step.source, body)

    async def begin(self, step: Step, began: Began) -> None:
        """Call it before anything shows outside."""
        await self.while_paused(step)
        self.began_work = True
        self.record(step, began)
        await self.journal.sync()

    async def permit(self, needs: list[str]) -> None:
        await permissions.permit(self, needs)

    def setup_of(self, start: Row) -> Setup:
        return read_rows(self.store, self.number, start.read(AgentStart).setup, limit=1)[0].read(Setup)

    def save_cost(self) -> None:
        self.journal.also("cost", lambda: update_run(self.store, self.number, cost=str(self.budget.spent)))

    # Waiting

    def note_movement(self) -> None:
        self._moved.set()
        self._moved.clear()

    async def until(self, condition: Callable[[], object]) -> None:
        while not condition():
            await self._moved.wait()

    def is_paused(self, step: str) -> bool:
        return bool(self.paused) and not self.paused.isdisjoint(lineage(step))

    def mark_paused(self, step: str, paused: bool, source: str) -> None:
        (self.paused.add if paused else self.paused.discard)(step)
        (self.paused_by_user.add if paused and not source else self.paused_by_user.discard)(step)

    async def while_paused(self, step: Step) -> None:
        if self.is_paused(step.name):
            with self.waiting_for_others(step):
                await self.until(lambda: not self.is_paused(step.name))

    @contextmanager
    def waiting_for_others(self, step: Step) -> Iterator[None]:
        self.passive.add(step.name)
        try:
            yield
        finally:
            self.passive.discard(step.name)

    def time_running_since(self, start: float) -> float:
        stopped = sum(until - since for since, until in self.stops if since >= start)
        return max(0.0, self.clock.now() - start - stopped)

    @property
    def is_idle(self) -> bool:
        return all(machine.idle for machine in self.machines.values())

    def is_quiet(self, *, but_for_time: bool = False) -> bool:
        """Nothing can move until another process or a person acts, or with `but_for_time`, the clock."""
        still = len(self.passive) + len(self.resting) * but_for_time
        return still >= len(self.tasks) and self.is_idle and not self.resuming

    def when_idle(self, action: Callable[[], object]) -> None:
        self._when_idle.append(action)
        asyncio.get_running_loop().call_soon(self._on_idle)

    def _on_turn_end(self) -> None:
        if self._when_idle:
            # Soon, not now: futures that this turn resolved get to run their callbacks first.
            asyncio.get_running_loop().call_soon(self._on_idle)

    def _on_idle(self) -> None:
        if self.is_idle:
            actions, self._when_idle = self._when_idle, []
            for action in () if self.stopping else actions:
                action()

    def on_quiet(self) -> None:
        if not (self.reuse and self.reuse.on_quiet()):
            control.suspend_for_answer(self)

    # Ending

    def stop(self, status: Status, error: Failure | None = None, result: Any = None) -> None:
        """From here on no result is recorded, so the journal ends where a resume can pick up."""
        if self.stopping:
            return
        self.stopping = True
        if self.ended.done():
            self.ended = asyncio.get_running_loop().create_future()
        self.ended.set_result(Outcome(self.id, status, result, error=error))
        self.note_movement()

    def crash(self, error: BaseException, step: Step) -> None:
        """A fault of Onyx's own. The run stays resumable."""
        import traceback

        message = f"This is a bug in Onyx, and the run can be resumed once it is fixed: {error!r}"
        failure = Failure.at("InternalError", redact(message), step.source, step.name)
        failure.traceback = redact("".join(traceback.format_exception(error)))
        self.stop("suspended", failure)

    def _on_store_failure(self, error: StoreError) -> None:
        self.stop("suspended", Failure("StoreError", str(error)))

    def _on_death(self, failure: Failure | None) -> None:
        if not self.ended.done():
            killed = Failure("Killed", "The program's process was killed from outside.")
            self.stop("failed" if failure else "interrupted", failure or killed)
