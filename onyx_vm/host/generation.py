"""One life of the top program, from its start to its end or its `restart()`.

It takes what the guests say: each request is journalled and handed to its handler, and each note is
acted on at once. A restart drops the whole generation, and makes a new one.
"""

import asyncio
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any, TypeVar

import msgspec

from onyx_vm.host.agents.handler import Agents
from onyx_vm.host.calls import Calls
from onyx_vm.host.context import Context
from onyx_vm.host.control import Control
from onyx_vm.host.effects import (
    commands,
    files,
    queries,
    repls,
    secrets,
    state,
    tools,
    waiting,
    web,
    worktrees,
)
from onyx_vm.host.environment import Environment
from onyx_vm.host.guests.loading import KILLED, LoadedGuest
from onyx_vm.host.guests.registry import Guests
from onyx_vm.host.placement import Placement
from onyx_vm.host.run import Run
from onyx_vm.host.scheduler import Scheduler
from onyx_vm.host.scopes import Scopes
from onyx_vm.host.step import CANCELLED, Step
from onyx_vm.host.tracking.tracker import Tracker
from onyx_vm.model import marks, protocol
from onyx_vm.model.protocol import Body, Failure, Load, Request, Restart, Result
from onyx_vm.model.records import Row, Status
from onyx_vm.model.steps import repl_prefix

B = TypeVar("B", bound=Body)
Handler = Callable[[Step[Any]], Any]

_DECODERS = {
    kind: msgspec.json.Decoder(body).decode for kind, body in (protocol.REQUESTS | protocol.NOTES).items()
}


def _on(body: type[B], handler: Callable[[Step[B]], object]) -> tuple[type[Body], Handler]:
    """Has the type checker see that a handler fits its request."""
    return body, handler


class Generation:
    def __init__(self, env: Environment, run: Run, placement: Placement, load: Load, first_seq: int) -> None:
        self.load, self._run, self._placement = load, run, placement
        guests = Guests(run, self.take, self._on_death)
        scheduler = Scheduler(run, guests, lambda step: self.dispatch(step))
        scopes, calls = Scopes(run.budget, scheduler), Calls(scheduler, guests)
        tracker = Tracker(env, run, partial(placement.after_rewrite, run))
        context = self.context = Context(env, run, first_seq, scheduler, scopes, guests, calls, tracker)
        self.control, self.agents = Control(context), Agents(context, placement)
        self.dispatch: Callable[[Step[Body]], None] = self.perform
        """Gets each step that may begin. A retry puts itself here, to answer some from the previous run."""
        self.before_end: Callable[[], Awaitable[None]] | None = None
        """Awaited once, when its steps have stopped and before its last snapshots."""
        self.restart: asyncio.Future[Restart] = asyncio.get_running_loop().create_future()
        command_slots, file_lock = asyncio.Semaphore(env.config.max_commands), asyncio.Lock()
        sh = partial(commands.sh, context, placement, command_slots)
        handlers = (
            _on(protocol.RunAgent, self.agents.perform),
            _on(protocol.Notify, self.control.notify),
            _on(protocol.Pause, self.control.pause),
            _on(protocol.Checkpoint, partial(queries.checkpoint, context)),
            _on(protocol.GetSpending, partial(queries.spending, context)),
            _on(protocol.Require, partial(queries.require, context, placement)),
            _on(protocol.Sleep, partial(waiting.sleep, context)),
            _on(protocol.Timer, partial(waiting.timer, context)),
            _on(protocol.Ask, partial(waiting.ask, context)),
            _on(protocol.Sh, sh),
            _on(protocol.Worktree, partial(worktrees.perform, context, partial(sh, watched=False))),
            _on(protocol.File, partial(files.perform, context, file_lock)),
            _on(protocol.Fetch, partial(web.perform, context)),
            _on(protocol.UseTool, partial(tools.use, context)),
            _on(protocol.ReadState, partial(state.read, context)),
            _on(protocol.UpdateState, partial(state.update, context)),
            _on(protocol.OpenRepl, partial(repls.open_repl, context, load.seed)),
            _on(protocol.RunCell, partial(repls.run_cell, context)),
            _on(protocol.Invoke, partial(repls.invoke, context)),
        )
        self._handlers = dict(handlers)

    @property
    def is_over(self) -> bool:
        return self._run.is_stopping or self.restart.done()

    def adopt(self, guest: LoadedGuest) -> None:
        """Make it the program's guest, and record what it was sent and has said."""
        guests = self.context.guests
        guests.connections[""], guest.connection.listener = guest.connection, guests.listener("")
        self._run.journal.append("", "", guest.load)
        self.take("", guest.notes)
        if guest.connection.is_closed:
            self._on_death("", None)

    async def end(self) -> None:
        self.context.guests.close_all()
        await self.context.scheduler.cancel_all()
        await self.agents.shared.close()
        before_end, self.before_end = self.before_end, None
        if before_end:
            await before_end()
        is_interrupted = self._run.is_stopping and self._run.stopped.result().status == "interrupted"
        await self.context.tracker.close(hurry=is_interrupted)

    def take(self, prefix: str, requests: list[Request]) -> None:
        """One frame from the guest with that prefix."""
        run, scheduler = self._run, self.context.scheduler
        for request in requests:
            if self.is_over:
                return None
            kind, name = request.kind, request.step
            is_request = kind in protocol.REQUESTS
            is_its_own = kind in _DECODERS and self.context.guests.prefix_of(name) == prefix
            if not is_its_own or (is_request and name in scheduler.steps):
                stray = Failure("InvalidProgram", f"A guest sent a stray {kind!r} for {name}.")
                return run.stop("failed", stray)
            try:
                # Before it is recorded: whoever reads the journal takes its notes to be sound.
                note = None if is_request else _DECODERS[kind](request.data)
                after = marks.read(request.after) if request.after else 0
            except (ValueError, RecursionError) as error:
                wrong = Failure.at("InvalidProgram", f"Wrong option: {error}.", request.source, name)
                return run.stop("failed", wrong)
            row = run.journal.add(kind, name, request.source, bytes(request.data))
            if note is None:
                self.open(row, after)
            else:
                self.note(name, note, after)
        return None

    def open(self, row: Row, after: int = 0, rows: list[Row] | None = None) -> Step[Body] | None:
        """Make a step of a recorded request. One with a wrong argument gets its error at once."""
        try:
            step: Step[Any] = Step(row.step, row.source, _DECODERS[row.kind](row.data), row.time, after, rows)
        except (ValueError, RecursionError) as error:
            wrong = Failure("InvalidProgram", f"Wrong argument: {str(error).replace('`$.', '`')}.")
            self.context.guests.post(row.step, row.source, Result(error=wrong))
            return None
        if why := secrets.misplaced(step.body, row.data, self._run.launch.secret_token):
            self.context.guests.post(row.step, row.source, Result(error=Failure("InvalidProgram", why)))
            return None
        if row.kind == protocol.RunAgent.kind:
            self.agents.register(step)
        self.context.scheduler.admit(step)
        return step

    def perform(self, step: Step[Body]) -> None:
        self.context.scheduler.start(step, self._handle)

    def _handle(self, step: Step[Body]) -> object:
        context = self.context
        if (stand_in := context.env.options.stand_in) and (answer := stand_in(step)) is not None:
            return answer
        repls.check_allowed(context, step)
        handler = self._handlers[type(step.body)]
        if isinstance(step.body, protocol.Worktree):
            handler = partial(context.tracker.watch_worktree, work=partial(handler, step))
        if step.body.changes_workspace:
            return self._placement.changing(context, step, partial(handler, step))
        return handler(step)

    def note(self, name: str, body: Body, after: int = 0) -> None:
        """Act on a note. A resume passes the recorded ones through here as well."""
        run, context, scheduler = self._run, self.context, self.context.scheduler
        match body:
            case protocol.Loaded():
                context.guests.loaded[name] = body
                scheduler.wake_waiters()
            case protocol.ProgramStart():
                context.scopes.enter(name, body)
            case protocol.ProgramEnd() if name == run.program:
                cancelled = body.error and self.control.is_cancelling and body.error.type == CANCELLED.type
                status: Status = "cancelled" if cancelled else "failed" if body.error else "completed"
                late = [] if body.received is None else self.control.mail[body.received :]
                if text := protocol.never_read(name, late):
                    run.journal.append(name, "", protocol.Print(text))
                run.stop(status, body.error, body.value, body.summary)
            case protocol.ProgramEnd():
                context.scopes.leave(name)
                scheduler.mark_paused(name, False)
            case protocol.Reply():
                context.calls.take_reply(name, body, after)
            case protocol.Cancel() if name in scheduler.steps:
                scheduler.cancel(scheduler.steps[name])
            case protocol.CloseRepl():
                repls.close(context, repl_prefix(name))
            case Restart() if self.control.is_cancelling:
                run.stop("cancelled", CANCELLED)
            case Restart() if name == run.program and not self.is_over:
                self.restart.set_result(body)

    def _on_death(self, prefix: str, failure: Failure | None) -> None:
        if prefix:
            repls.lost(self.context, prefix, failure)
        elif not self.is_over:
            self._run.stop("failed" if failure else "interrupted", failure or KILLED)
