"""The guest's main loop: read a frame of events, run each to rest, and answer with the requests made."""

import asyncio
import faulthandler
import gc
import os
import signal
import time
from types import FrameType
from typing import Any, NoReturn

import msgspec

from harness import sandbox
from onyx_vm.api import agents, python, repl, web, worktree  # noqa: F401 - nothing can be imported after the lock
from onyx_vm.api.programs import Call, note_unread, run_top
from onyx_vm.api.state_owners import OWNERS
from onyx_vm.api.values import warm_up
from onyx_vm.errors import InvalidProgram
from onyx_vm.guest import cells, modules
from onyx_vm.guest.confine import confine
from onyx_vm.guest.reachable import reads_inbox
from onyx_vm.model import protocol
from onyx_vm.model.protocol import LENGTH_BYTES, Event, Failure, Loaded, ProgramEnd, Result
from onyx_vm.runtime import callbacks
from onyx_vm.runtime.failures import describe
from onyx_vm.runtime.loop import BRANCH, LOOP, Branch, Scope, Task
from onyx_vm.runtime.scopes import SCOPES

SOCKET = 3
RENEW_SECONDS = 0.01
"""Setting the CPU timers takes longer than most events do."""

_decode_frame = msgspec.json.Decoder(list[Event]).decode
_DECODERS = {kind: msgspec.json.Decoder(body).decode for kind, body in protocol.EVENTS.items()}


class CpuLimitExceeded(BaseException):
    """Ends a REPL cell. Not an `Exception`, so that a loop that catches those cannot go on."""


class Guest:
    def __init__(self) -> None:
        self.cpu_seconds = 0.0
        self.renewed = 0.0
        self.call: Call[Any] | None = None
        self.top: Task[None] | None = None

    def handle(self, event: Event) -> None:
        body: Any = _DECODERS[event.kind](event.data)
        LOOP.activation += 1
        LOOP.now = getattr(body, "at", None) or event.time
        if LOOP.now > LOOP.latest:
            LOOP.latest = LOOP.now
        self.renew_cpu_limit()
        if isinstance(body, Result):
            if event.kind == "state":
                body.value = event.attachment
            # Nothing waits for this result only if a replay has diverged, which the host will report.
            if waiting := LOOP.pending.pop(event.step, None):
                waiting(body)
        else:
            self.obey(event.step, body)
        if LOOP.ready:
            LOOP.run_ready()
        if not LOOP.pending and not LOOP.listeners:
            if self.top is None:
                cells.break_deadlock()
            elif not self.top.done():
                self.report_deadlock()

    def obey(self, step: str, body: protocol.Body) -> None:
        match body:
            case protocol.Load():
                LOOP.send(step, self.load(step, body))
            case protocol.Start() if self.call:
                self.top = LOOP.create_task(run_top(self.call, step), scope=Scope(""))
                callbacks.RUNNING[step] = self.top
            case protocol.Callback():
                callbacks.deliver(step, body)
            case protocol.Message() if step in SCOPES:
                SCOPES[step].inbox.put_nowait(body)
                SCOPES[step].received += 1
            case protocol.Message():
                note_unread(step, body)
            case protocol.Interrupt() if step in callbacks.RUNNING:
                callbacks.RUNNING[step].cancel()

    def load(self, step: str, load: protocol.Load) -> Loaded:
        BRANCH.set(Branch(load.seed))
        web.set_secret_token(load.secret_token)
        OWNERS.is_kept = load.separate_states
        loaded = Loaded()
        try:
            confine(load)
            gc.freeze()
            # The tasks of a fan-out outlive many young collections, and need no second look so soon.
            gc.set_threshold(700, 100, 1)
            gc.enable()
            self.cpu_seconds = load.cpu_seconds
            self.renewed = 0
            self.renew_cpu_limit()
            modules.register(load.modules)
            if load.entry is None:
                cells.open_repl(step, load)
                return loaded
            program = modules.entry_point(load.entry, load.name)
            BRANCH.get().source = program.source
            loaded = program.describe()
            loaded.reads_inbox = reads_inbox(program)
            self.call = program.call_from_outside(load.input, load.words)
        except BaseException as error:
            loaded.error = describe(error, BRANCH.get().source)
        return loaded

    def answer(self) -> None:
        self.renew_cpu_limit()
        data = memoryview(protocol.frame(LOOP.outbox))
        LOOP.outbox.clear()
        while data:
            data = data[os.write(SOCKET, data) :]

    def renew_cpu_limit(self) -> None:
        """One timer stops Python code. The other prints the stack each second, even from C code, and the
        host kills a guest that goes on. One signal cannot do both: passing it on takes a forbidden call."""
        if (now := time.monotonic()) - self.renewed > RENEW_SECONDS:
            self.renewed = now
            signal.setitimer(signal.ITIMER_PROF, self.cpu_seconds, 1)
            signal.setitimer(signal.ITIMER_VIRTUAL, self.cpu_seconds, 1)

    def on_cpu_limit(self, _: int, frame: FrameType | None) -> None:
        message = (
            f"The program computed for {self.cpu_seconds:g} s without waiting for anything. If that is no "
            "endless loop, move the work into `sh`, or raise max_cpu_seconds in config.toml."
        )
        if self.top is None:
            raise CpuLimitExceeded(message)
        self.abort(describe(InvalidProgram(message), LOOP.caller()))

    def report_deadlock(self) -> None:
        innermost = next(reversed(SCOPES.values()))
        waiting: Any = next(iter(innermost.tasks)).get_coro()
        source = ""
        while frame := getattr(waiting, "cr_frame", None):
            if frame.f_code.co_filename in LOOP.files:
                source = f"{frame.f_code.co_filename}:{frame.f_lineno}"
            waiting = waiting.cr_await
        message = "Deadlock: every task waits for another, and nothing outside can wake them."
        self.abort(describe(InvalidProgram(message), source))

    def abort(self, failure: Failure) -> NoReturn:
        LOOP.send(next(iter(callbacks.RUNNING)), ProgramEnd(error=failure))
        self.answer()
        os._exit(0)


def serve() -> NoReturn:
    sandbox.die_with_parent()
    warm_up()
    guest = Guest()
    asyncio._set_running_loop(LOOP)
    signal.signal(signal.SIGPROF, guest.on_cpu_limit)
    faulthandler.register(signal.SIGVTALRM, all_threads=False)
    with open(SOCKET, "rb", buffering=1 << 16, closefd=False) as socket:
        while header := socket.read(LENGTH_BYTES):
            for event in _decode_frame(socket.read(int.from_bytes(header))):
                guest.handle(event)
            guest.answer()
    os._exit(0)
