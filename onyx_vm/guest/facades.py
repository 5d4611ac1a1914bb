"""The libraries and built-ins of a program. Facades, because real modules lead everywhere."""

import builtins
from collections.abc import Callable
from contextvars import ContextVar
from importlib import import_module
from io import StringIO
from types import ModuleType
from typing import Any

from onyx_vm.errors import InvalidProgram
from onyx_vm.guest import clock, identity, tasks
from onyx_vm.guest.loop import BRANCH, LOOP, SCOPE
from onyx_vm.protocol import Print
from onyx_vm.source.libraries import INSTEAD_OF_BUILTIN, is_internal

CAPTURE: ContextVar[StringIO] = ContextVar("capture")
"""Where a REPL cell's printing goes while the cell runs."""


def _print(
    *values: object, sep: str | None = " ", end: str | None = "\n", file: Any = None, **_: Any
) -> None:
    target = file or CAPTURE.get(None)
    if target is not None and not target.closed:
        return print(*values, sep=sep, end=end, file=target)
    print(*values, sep=sep, end=end, file=(text := StringIO()))
    BRANCH.get().source = LOOP.caller()
    scope = SCOPE.get(None)
    return LOOP.send(scope.step if scope else "", Print(text.getvalue().encode(errors="replace").decode()))


def _pprint_names() -> dict[str, Any]:
    from pprint import pformat

    return {"pformat": pformat, "pprint": lambda value, **options: _print(pformat(value, **options))}


def _only(module: str, *names: str) -> dict[str, Any]:
    return {name: getattr(import_module(module), name) for name in names}


def _pathlib_names() -> dict[str, Any]:
    from pathlib import PurePosixPath

    return dict.fromkeys(("Path", "PurePath", "PurePosixPath"), PurePosixPath)


_CURATED: dict[str, Callable[[], dict[str, Any]]] = {
    "asyncio": tasks.asyncio_names,
    "io": lambda: _only("io", "StringIO", "BytesIO"),
    "pathlib": _pathlib_names,
    "pprint": _pprint_names,
    "random": clock.random_names,
    "time": clock.time_names,
    "urllib": lambda: {"parse": facade("urllib.parse")},
    "uuid": clock.uuid_names,
}
_facades: dict[str, ModuleType] = {}
_SUBMODULES = {"collections.abc", "pydantic.dataclasses"}


def facade(name: str) -> ModuleType:
    return _facades.get(name) or _facades.setdefault(name, _build(name))


def _build(name: str) -> ModuleType:
    module = ModuleType(name)
    curated = _CURATED[name]() if name in _CURATED else None
    real = import_module(name)

    def lookup(attribute: str) -> Any:
        if f"{name}.{attribute}" in _SUBMODULES:
            return facade(f"{name}.{attribute}")
        hidden = curated is not None or attribute.startswith("_")
        value = real if hidden else getattr(real, attribute, real)
        if isinstance(value, ModuleType):
            raise AttributeError(f"`{name}.{attribute}` is not available in a program")
        setattr(module, attribute, value)
        return value

    vars(module).update(curated or {}, __getattr__=lookup)
    if name == "typing":
        # Before Python 3.12, pydantic refuses the standard one.
        vars(module).update(_only("typing_extensions", "TypedDict"))
    return module


def _guarded(function: Callable[..., Any]) -> Callable[..., Any]:
    def guard(owner: object, name: str, *rest: object) -> Any:
        if is_internal(name):
            raise InvalidProgram(f"`{name}` reaches into the interpreter, which a program cannot do.")
        if function is getattr and name in clock.CLOCK_METHODS and hasattr(owner, name):
            return clock.clock_attribute(owner, name)
        return function(owner, name, *rest)

    return guard


def program_builtins(importer: Callable[..., ModuleType]) -> dict[str, Any]:
    names = {
        name: value
        for name, value in vars(builtins).items()
        if name not in INSTEAD_OF_BUILTIN and not name.startswith("_")
    }
    return names | {
        "__import__": importer,
        "__build_class__": identity.build_class,
        "__clock_attribute__": clock.clock_attribute,
        "__object__": identity.Numbered,
        "id": identity.stable_id,
        "print": _print,
        **{function.__name__: _guarded(function) for function in (getattr, setattr, delattr)},
    }
