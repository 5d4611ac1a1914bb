"""An asyncio loop that moves only when the host sends an event, so the same events give the same run."""

import asyncio
import functools
import itertools
import sys
from collections import deque
from collections.abc import Callable, Generator
from contextvars import Context, ContextVar, copy_context
from random import Random
from typing import Any, TypeVar

from msgspec import Raw, Struct

from onyx_vm.errors import InvalidProgram
from onyx_vm.model import marks
from onyx_vm.model.protocol import Body, Cancel, Message, PySource, Request, Result, Timer, encode
from onyx_vm.model.steps import label

T = TypeVar("T")

_numbers = itertools.count()
_label = functools.lru_cache(maxsize=1024)(label)


class Branch:
    """The state of one task. It is copied from the task's creator, and merged from tasks that it awaits."""

    __slots__ = ("_random", "after", "children", "refusals", "seed", "seeded_random", "source")

    def __init__(self, seed: int = 0, parent: "Branch | None" = None) -> None:
        self.seed = seed
        self.children = 0
        self._random: Random | None = None
        self.seeded_random: Random | None = parent.seeded_random if parent else None
        self.source: str = parent.source if parent else ""
        """The program's line that made the call now running."""
        self.after: int = parent.after if parent else 0
        """See `Request.after`."""
        self.refusals: tuple[int, str] = parent.refusals if parent else (0, "")
        """How often in a row a budget has refused it, and whose budget."""

    @property
    def random(self) -> Random:
        return self.seeded_random or self.own_random

    @property
    def own_random(self) -> Random:
        # A stream for each task: what one draws does not depend on how the others are timed.
        self._random = self._random or Random(self.seed)
        return self._random

    def fork(self) -> "Branch":
        self.children += 1
        return Branch(hash((self.seed, self.children)), self)

    def absorb(self, other: "Branch") -> None:
        """Record that this task now depends on `other`, so that a retry redoes it if `other` is redone."""
        self.after |= other.after
        self.refusals = max(self.refusals, other.refusals)


class Scope:
    """A running program, tool function or REPL. It names the steps inside it, and owns their tasks."""

    def __init__(self, step: str, program: "Scope | None" = None) -> None:
        self.step = step
        self.program = program or self
        self.counts: dict[str, int] = {}
        self.tasks: dict[Task[Any], None] = {}
        self.spawned: dict[Task[Any], None] = {}
        self.spawned_saw = Branch()
        self.task_ended = asyncio.Event()
        self.failed: list[Task[Any]] = []
        self.threads: dict[str, str] = {}
        """For each agent name, the step that began its latest conversation."""
        self.inbox: asyncio.Queue[Message] = asyncio.Queue()
        self.received = 0
        self.stopped: Future[BaseException] = Future(loop=LOOP)
        """Set to end it from outside, with that error."""
        self.paused = False
        self.is_winding_down = False
        self.closed = False

    def new_step(self, name: str) -> str:
        if self.closed:
            raise asyncio.CancelledError
        name = _label(name)
        count = self.counts[name] = self.counts.get(name, 0) + 1
        return f"{self.step}/{name}" if count == 1 else f"{self.step}/{name}#{count}"

    def release(self, task: "Task[Any]") -> None:
        del self.tasks[task]
        if task in self.spawned:
            del self.spawned[task]
            self.spawned_saw.absorb(task.branch)
        self.task_ended.set()
        if task.unseen_failure:
            self.failed.append(task)


BRANCH: ContextVar[Branch] = ContextVar("branch")
SCOPE: ContextVar[Scope] = ContextVar("scope")


class Future(asyncio.Future[T]):
    """Hashes by age, not address: asyncio keeps futures in sets, and programs see their order."""

    def __init__(self, *, loop: asyncio.AbstractEventLoop) -> None:
        self.number = next(_numbers)
        super().__init__(loop=loop)

    def __hash__(self) -> int:
        return self.number


class Task(asyncio.Task[T]):
    def __init__(self, coroutine: Any, context: Context, name: str | None) -> None:
        self.number = next(_numbers)
        self.branch = context[BRANCH]
        self.reads = 0
        """How often its result or its error has been asked for."""
        super().__init__(coroutine, loop=LOOP, context=context, name=name or f"Task-{self.number}")

    def __hash__(self) -> int:
        return self.number

    @property
    def unseen_failure(self) -> bool:
        return self._log_traceback

    def result(self) -> T:
        self.reads += 1
        BRANCH.get().absorb(self.branch)
        return super().result()

    def exception(self) -> BaseException | None:
        self.reads += 1
        BRANCH.get().absorb(self.branch)
        return super().exception()

    def __await__(self) -> Generator[Any, None, T]:
        if self.done():
            self.reads += 1
            BRANCH.get().absorb(self.branch)
        return super().__await__()


class _Handle(Struct, eq=False):
    """As `asyncio.Handle`, which takes five times as long to make. Every step makes one."""

    _callback: Any
    _args: Any
    _context: Context
    _cancelled: bool = False

    def cancel(self) -> None:
        self._cancelled = True

    def cancelled(self) -> bool:
        return self._cancelled


class _TimerHandle(asyncio.TimerHandle):
    step: str


class Loop(asyncio.AbstractEventLoop):
    def __init__(self) -> None:
        self.ready: deque[Any] = deque()
        self.outbox: list[Request] = []
        self.pending: dict[str, Callable[[Result], None]] = {}
        self.functions: dict[str, dict[str, PySource]] = {}
        """For each of the program's files, the `functions` of its module."""
        self.files: dict[str, str] = {}
        """The text of each file of the program."""
        self.activation = 0
        self.now = 0.0
        self.latest = 0.0
        """`now`, but it never goes back, as `now` may in a retry."""
        self.listeners = 0
        """The number of tasks that wait for something other than a request, such as a message."""

    def run_ready(self) -> None:
        ready = self.ready
        while ready:
            handle = ready.popleft()
            try:
                if not handle._cancelled:
                    handle._context.run(handle._callback, *handle._args)
            except (SystemExit, KeyboardInterrupt):
                raise
            except BaseException as error:
                self.call_exception_handler({"handle": handle, "exception": error})

    def caller(self) -> str:
        """The innermost line of the program on the stack. Only our own functions call this."""
        frame: Any = sys._getframe(2)
        while frame and frame.f_code.co_filename not in self.files:
            frame = frame.f_back
        return f"{frame.f_code.co_filename}:{frame.f_lineno}" if frame else BRANCH.get().source

    def send(self, step: str, body: Body) -> None:
        branch = BRANCH.get()
        after = marks.spell(branch.after) if branch.after else ""
        self.outbox.append(Request(body.kind, step, branch.source, Raw(encode(body)), after))

    def call_soon(self, callback: Any, *args: Any, context: Context | None = None) -> _Handle:  # type: ignore[override]
        handle = _Handle(callback, args, copy_context() if context is None else context)
        self.ready.append(handle)
        return handle

    def call_later(self, delay: float, callback: Any, *args: Any, context: Any = None) -> _TimerHandle:  # type: ignore[override]
        handle = _TimerHandle(self.latest + delay, callback, args, self, context)
        handle.step = SCOPE.get().new_step("timer")
        BRANCH.get().source = self.caller()
        self.send(handle.step, Timer(round(max(0, min(delay, 1e9)), 4)))
        self.pending[handle.step] = lambda _: self.ready.append(handle)
        return handle

    def call_at(self, when: float, callback: Any, *args: Any, context: Any = None) -> _TimerHandle:  # type: ignore[override]
        return self.call_later(when - self.latest, callback, *args, context=context)

    def _timer_handle_cancelled(self, handle: _TimerHandle) -> None:
        if handle.step in self.pending:
            self.send(handle.step, Cancel())

    def create_future(self) -> Future[Any]:
        return Future(loop=self)

    def create_task(
        self, coro: Any, *, name: str | None = None, scope: Scope | None = None, **_: Any
    ) -> Task[Any]:
        scope = scope or SCOPE.get()
        context = copy_context()
        context.run(SCOPE.set, scope)
        context.run(BRANCH.set, BRANCH.get().fork())
        task: Task[Any] = Task(coro, context, name)
        scope.tasks[task] = None
        task.add_done_callback(scope.release)
        return task

    def call_exception_handler(self, context: dict[str, Any]) -> None:
        # A scope reports the failures of its tasks itself. This is for a plain callback that raised.
        scope = context["handle"]._context.get(SCOPE) if "handle" in context else None
        if scope and not scope.stopped.done():
            scope.stopped.set_result(context["exception"])

    def run_in_executor(self, *_: Any) -> Any:  # type: ignore[override]
        raise InvalidProgram("A program has no threads. Call the function directly.")

    def time(self) -> float:
        return self.latest

    def get_debug(self) -> bool:
        return False

    def is_running(self) -> bool:
        return True

    def is_closed(self) -> bool:
        return False


LOOP = Loop()  # type: ignore[abstract]
