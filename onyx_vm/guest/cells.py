"""The guest's side of a REPL: it runs cells that share one namespace."""

import ast
import asyncio
from contextvars import copy_context
from inspect import CO_COROUTINE
from io import StringIO
from typing import Any

import msgspec

import onyx_vm
from onyx_vm.api.values import jsonable
from onyx_vm.errors import InvalidProgram
from onyx_vm.guest import modules
from onyx_vm.guest.facades import facade
from onyx_vm.guest.printing import CAPTURE
from onyx_vm.model.protocol import Invoke, Load, Module, Print
from onyx_vm.runtime import dropped
from onyx_vm.runtime.callbacks import LISTENERS, RUNNING, Listener
from onyx_vm.runtime.failures import describe
from onyx_vm.runtime.loop import BRANCH, LOOP, SCOPE, Branch, Scope
from onyx_vm.runtime.requests import effect, new_step, request
from onyx_vm.runtime.scopes import SCOPES, wind_down

MAX_OUTPUT = 1_000_000
MAX_FAILURES = 10
_DEADLOCK = "Deadlock: the cell waits for something that nothing can bring about."


class _Output(StringIO):
    """Keeps the start and the end of what a cell prints."""

    def __init__(self, echo_at: str | None) -> None:
        super().__init__()
        self._echo_at = echo_at
        self._left_out = 0
        self._will_echo = False

    def write(self, text: str) -> int:
        super().write(text)
        if self.tell() > 2 * MAX_OUTPUT:
            self._shorten()
        if self._echo_at and not self._will_echo:
            self._will_echo = True
            LOOP.call_soon(self._echo, self._echo_at)
        return len(text)

    def take(self) -> str:
        self._shorten()
        text, half, left_out = self.getvalue(), MAX_OUTPUT // 2, self._left_out
        self.seek(0)
        self.truncate()
        self._left_out = 0
        if left_out:
            text = f"{text[:half]}\n[{left_out:,} characters left out]\n{text[half:]}"
        return text

    def _echo(self, step: str) -> None:
        self._will_echo = False
        if not self.closed:
            lines, ending, unfinished = self.take().rpartition("\n")
            super().write(unfinished)
            if ending:
                LOOP.send(step, Print(_encodable(lines + ending)))

    def _shorten(self) -> None:
        if self.tell() > MAX_OUTPUT:
            self._left_out += self.tell() - MAX_OUTPUT
            self.seek(self.tell() - MAX_OUTPUT // 2)
            end = self.read()
            self.seek(self.truncate(MAX_OUTPUT // 2))
            super().write(end)


def _encodable(text: str) -> str:
    return text.encode(errors="replace").decode()


def open_repl(step: str, load: Load) -> None:
    names = vars(modules.new_module("program:repl"))
    names.update({name: getattr(onyx_vm, name) for name in onyx_vm.__all__})
    names.update(asyncio=facade("asyncio"), BaseModel=facade("pydantic").BaseModel)
    names.update(load.input, **{name: _proxy(name) for name in load.functions})
    scope = SCOPES[step] = Scope(step)
    seen = Branch()

    async def answer(name: str, arguments: Any) -> Any:
        # For a retry, a cell depends on all earlier cells.
        BRANCH.get().absorb(seen)
        try:
            if name == "close":
                return await _close(scope, wait=arguments)
            return await _run(msgspec.convert(arguments, list[Module]), names, scope, echo=name == "echo")
        finally:
            seen.absorb(BRANCH.get())

    LISTENERS[step] = Listener(answer, scope, copy_context(), isolated=False)


def _proxy(name: str) -> Any:
    @effect
    async def call(*args: Any, **kwargs: Any) -> Any:
        body = Invoke(name, jsonable(args), jsonable(kwargs))
        return (await request(new_step(name), body, changes=True)).value

    return call


def break_deadlock() -> None:
    """Called when no request is open, so that no event can come for a cell that still waits."""
    for task in list(RUNNING.values()):
        task.cancel(_DEADLOCK)
    LOOP.run_ready()


async def _close(scope: Scope, wait: bool) -> dict[str, str | None]:
    """Wait for what the cells spawned, and end the rest."""
    while wait and scope.spawned:
        scope.task_ended.clear()
        await scope.task_ended.wait()
    # The task that runs this must not cancel itself.
    rest = Scope(f"{scope.step}/close")
    rest.tasks = {task: None for task in scope.tasks if task is not asyncio.current_task()}
    await wind_down(rest)
    if notes := dropped.report():
        LOOP.send(scope.step, Print(_encodable("".join(notes))))
    return {"text": _background_failures(scope), "error": None}


async def _run(
    sources: list[Module], names: dict[str, Any], scope: Scope, echo: bool
) -> dict[str, str | None]:
    modules.register(sources)
    file, error_type = sources[0].file, None
    CAPTURE.set(output := _Output(scope.step if echo else None))
    SCOPE.set(scope)
    try:
        tree = modules.parse(file)
        last = tree.body.pop() if tree.body and isinstance(tree.body[-1], ast.Expr) else None
        await _evaluate(modules.compiled(tree, file), names)
        if isinstance(last, ast.Expr):
            value = await _evaluate(modules.compiled(ast.Expression(last.value), file, "eval"), names)
            if value is not None:
                names["_"] = value
                print(repr(value), file=output)
    except BaseException as error:
        if isinstance(error, asyncio.CancelledError) and error.args == (_DEADLOCK,):
            error = InvalidProgram(_DEADLOCK).with_traceback(error.__traceback__)
        failure = describe(error)
        error_type = failure.type
        print(failure.traceback, file=output)
    text = "".join([_background_failures(scope), *dropped.report(), output.take()])
    output.close()
    return {"text": _encodable(text), "error": error_type}


async def _evaluate(code: Any, names: dict[str, Any]) -> Any:
    value = eval(code, names)
    return await value if code.co_flags & CO_COROUTINE else value


def _background_failures(scope: Scope) -> str:
    errors = [task.exception() for task in scope.failed if task.unseen_failure]
    scope.failed.clear()
    shown = [f"In the background:\n{describe(error).traceback}\n" for error in errors[:MAX_FAILURES] if error]
    if len(errors) > MAX_FAILURES:
        shown.append(f"{len(errors) - MAX_FAILURES:,} more failed in the background.\n")
    return "".join(shown)
