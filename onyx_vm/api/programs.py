"""`@program`, and calling one."""

import asyncio
import functools
import inspect
from collections.abc import Callable, Coroutine, Generator, Sequence
from contextvars import ContextVar
from typing import Any, Generic, NoReturn, ParamSpec, TypeVar, overload

import msgspec
from pydantic import ValidationError

from onyx_vm.api.effects import require
from onyx_vm.api.values import Signature, faults, jsonable
from onyx_vm.errors import InvalidProgram
from onyx_vm.model.protocol import (
    Loaded,
    Message,
    Parameter,
    Print,
    ProgramEnd,
    ProgramStart,
    Restart,
    encode,
    never_read,
)
from onyx_vm.model.summary import RunSummary
from onyx_vm.runtime import dropped
from onyx_vm.runtime.failures import blame, describe
from onyx_vm.runtime.loop import BRANCH, LOOP, SCOPE, Scope
from onyx_vm.runtime.requests import effect, new_step
from onyx_vm.runtime.scopes import supervise
from onyx_vm.runtime.variables import variables

P = ParamSpec("P")
T = TypeVar("T")
T_co = TypeVar("T_co", covariant=True)

MAX_DEPTH = 200
MAX_TRACED_BYTES = 10_000
"""A child's input and result go in the trace up to this size. Replay does not need them."""

_TOP: ContextVar["Program[..., Any]"] = ContextVar("top")
_LAST_NOTES: list[str] = []
"""Printed when the top program ends. A line any earlier would not be in the journals of stored runs."""


class Program(Generic[P, T_co]):
    """An `async def` under `@program`. Calling it checks the arguments and gives a `Call`."""

    def __init__(self, function: Callable[P, Coroutine[Any, Any, T_co]], needs: Sequence[str]) -> None:
        if not inspect.iscoroutinefunction(function):
            name = getattr(function, "__name__", "it")
            raise InvalidProgram(f"@program goes above an `async def`. Write `async def {name}`.")
        self.function: Any = function
        self.name: str = function.__name__
        self.needs = [needs] if isinstance(needs, str) else list(needs)
        code = inspect.unwrap(function).__code__
        self.source = f"{code.co_filename}:{code.co_firstlineno}"
        self.__doc__ = function.__doc__

    @functools.cached_property
    def signature(self) -> Signature:
        # Not when it is defined: its annotations may name classes further down the file.
        return Signature(self.function)

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> "Call[T_co]":
        try:
            given = self.signature.signature.bind_partial(*args).arguments
            if twice := given.keys() & kwargs.keys():
                raise TypeError(f"{min(twice)} is given twice")
            values = self.signature.validate(given | kwargs, lambda shape, _, value: shape.check(value))
        except (TypeError, ValueError) as problem:
            error = InvalidProgram(f"Wrong input for {self.name}: {problem}.")
            blame(error, LOOP.caller() if BRANCH.get(None) else "")
            raise error from None
        return Call(self, values)

    def call_from_outside(self, data: dict[str, Any], words: dict[str, str]) -> "Call[T_co]":
        try:
            values = self.signature.validate(
                data | words, lambda shape, name, value: (shape.read if name in words else shape.load)(value)
            )
        except ValueError as problem:
            raise InvalidProgram(
                f"Wrong input for {self.name}: {problem}. Give each as name=value, lists and objects "
                "in JSON; --help lists them."
            ) from None
        return Call(self, values)

    def describe(self) -> Loaded:
        parameters = []
        for name, parameter in self.signature.parameters.items():
            required = parameter.default is parameter.empty
            default = None if required else encode(jsonable(parameter.default, repr)).decode()
            shape = self.signature.shapes[name]
            parameters.append(Parameter(name, shape.name, shape.description, default))
        return Loaded(self.name, inspect.getdoc(self.function) or "", parameters, self.needs)


class Call(Coroutine[Any, Any, T_co]):
    """A program with its input. Await it, or give it to `run`, `spawn` or asyncio."""

    def __init__(self, program: Program[..., T_co], values: dict[str, Any]) -> None:
        self.program = program
        self.values = values
        self.source = LOOP.caller() if BRANCH.get(None) else ""

    def __repr__(self) -> str:
        return f"<call of {self.program.name}, not awaited>"

    async def perform(self, step: str, **options: Any) -> T_co:
        if step.count("/") > MAX_DEPTH:
            raise InvalidProgram(f"Programs are nested more than {MAX_DEPTH} deep. Is the recursion endless?")
        LOOP.send(step, ProgramStart(self.program.name, _traced(self.values), **options))
        scope = Scope(step)
        try:
            value = await supervise(scope, self._body)
        except BaseException as error:
            LOOP.send(step, ProgramEnd(error=describe(error, BRANCH.get().source)))
            raise
        finally:
            _keep_unread(scope)
        LOOP.send(step, ProgramEnd(_traced(value)))
        return value

    async def _body(self) -> T_co:
        program, returns = self.program, self.program.signature.returns
        if program.needs and "/" in SCOPE.get().step:
            await require(*program.needs)
        value = await program.function(**self.values)
        try:
            checked: T_co = returns.check(value)
        except ValidationError as problem:
            error = InvalidProgram(f"{program.name} must return {returns.name}: {faults(problem)}.")
            blame(error, program.source)
            raise error from None
        return checked

    @functools.cached_property
    def _coroutine(self) -> Coroutine[Any, Any, T_co]:
        return self._as_child()

    async def _as_child(self) -> T_co:
        BRANCH.get().source = self.source
        return await self.perform(new_step(self.program.name))

    def __await__(self) -> Generator[Any, None, T_co]:
        return self._as_child().__await__()

    def send(self, value: Any) -> Any:
        return self._coroutine.send(value)

    def throw(self, *error: Any) -> Any:
        return self._coroutine.throw(*error)

    def close(self) -> None:
        self._coroutine.close()


def _traced(value: Any) -> Any:
    try:
        data = jsonable(value, lambda other: f"<{type(other).__name__}>")
    except InvalidProgram:
        return f"<{type(value).__name__}>"
    text = encode(data)
    return data if len(text) <= MAX_TRACED_BYTES else text[:MAX_TRACED_BYTES].decode(errors="ignore") + "…"


async def run_top(call: Call[Any], step: str) -> None:
    _TOP.set(program := call.program)
    scope = Scope(step)
    LOOP.send(step, ProgramStart(program.name, _traced(call.values)))
    try:
        value = await supervise(scope, call._body)
        end: ProgramEnd | Restart = ProgramEnd(_result(program, value), summary=_summary(value))
    except _Restarting as restarting:
        end = Restart(restarting.args[0], scope.inbox.qsize(), scope.received)
    except BaseException as error:
        end = ProgramEnd(error=(failure := describe(error, program.source)))
        if isinstance(error, Exception):
            failure.variables = list(variables(error))
    if not isinstance(end, Restart):
        end.received = scope.received
        _keep_unread(scope)
    if notes := "".join(_LAST_NOTES + dropped.report()):
        LOOP.send(step, Print(notes))
    LOOP.send(step, end)


def _keep_unread(scope: Scope) -> None:
    while not scope.inbox.empty():
        note_unread(scope.step, scope.inbox.get_nowait())


def note_unread(step: str, message: Message) -> None:
    _LAST_NOTES.append(never_read(step, [message]))


def _result(program: Program[..., Any], value: Any) -> Any:
    returns = program.signature.returns
    try:
        text = returns.dump(value)
        # Fields assigned after a model was built have not been validated yet.
        returns.parse(text)
    except ValidationError as problem:
        raise InvalidProgram(f"{program.name} must return {returns.name}: {faults(problem)}.") from None
    except ValueError as problem:
        raise InvalidProgram(f"The result of {program.name} cannot be written as JSON: {problem}") from None
    try:
        text = returns.with_computed_fields(value, text)
    except Exception as problem:  # The work is done, and the rest of its result is still worth having.
        why = faults(problem) if isinstance(problem, ValidationError) else repr(problem)
        _LAST_NOTES.append(f"The result of {program.name} is given without its computed fields: {why}.\n")
    return msgspec.json.decode(text)


def _summary(result: Any) -> RunSummary | None:
    if not callable(method := getattr(type(result), "run_summary", None)):
        return None
    summary = method(result)
    try:
        return msgspec.json.decode(encode(summary), type=RunSummary)
    except (TypeError, ValueError) as problem:
        raise InvalidProgram(f"run_summary() must return a RunSummary: {problem}.") from None


@overload
def program(function: Callable[P, Coroutine[Any, Any, T]], /) -> Program[P, T]: ...
@overload
def program(
    *, needs: Sequence[str] = ()
) -> Callable[[Callable[P, Coroutine[Any, Any, T]]], Program[P, T]]: ...
def program(function: Any = None, /, *, needs: Sequence[str] = ()) -> Any:
    """Make an `async def` a program. Its signature is its input, and its annotation its output."""
    return Program(function, needs) if function else lambda function: Program(function, needs)


class _Restarting(BaseException):
    pass


@effect
async def restart(**input: Any) -> NoReturn:
    """Leave the program, running its `finally` blocks, and start it afresh with this input."""
    scope = SCOPE.get()
    if "/" in scope.step:
        raise InvalidProgram("Only the top program may restart. Return to it, and restart there.")
    top = _TOP.get()
    values = top(**input).values
    shapes = top.signature.shapes
    try:
        data = {name: msgspec.json.decode(shapes[name].dump_to_keep(values[name])) for name in input}
    except ValueError as problem:
        raise InvalidProgram(f"The input of restart() cannot be stored: {problem}.") from None
    if scope.is_winding_down:
        raise asyncio.CancelledError  # From a `finally` block. Nothing would cancel it a second time.
    if not scope.stopped.done():
        scope.stopped.set_result(_Restarting(data))
    await asyncio.Future()
    raise AssertionError("the scope cancels its tasks")
