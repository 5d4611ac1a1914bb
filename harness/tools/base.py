"""A tool is a name, a description, a schema and a function. `@tool` makes one of a typed function."""

import asyncio
import copy
import functools
import inspect
import typing
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from types import CodeType
from typing import Any, NamedTuple, overload

import msgspec

from harness.errors import ConfigError, ToolError
from harness.messages import Image
from harness.schemas import sample_arguments


@dataclass(frozen=True)
class ToolOutput:
    text: str
    images: tuple[Image, ...] = ()
    is_error: bool = False
    coloured: str = ""
    """`text` with a terminal's colour codes, if it had any."""
    running: asyncio.Future[Any] | None = None
    """If the call left a process at work, this is done when that has ended. It ends with the agent."""


@dataclass(frozen=True)
class Tool:
    name: str
    description: str
    schema: dict[str, Any]
    function: Callable[[dict[str, Any]], Awaitable[str | ToolOutput]]
    """Gets the decoded arguments. Raises ToolError with what the model should read."""
    read_only: bool = False
    """Changes nothing, so it runs in parallel with other such calls, and a `read` agent may have it."""
    repeatable: bool = False
    """Safe to call again after a crash. `read_only` implies it."""
    contained: bool = False
    """It syncs before any effect becomes visible, so the session need not be on disk before a call."""
    optional: bool = False
    """Someone else wrote its schema. If a model refuses that, the agent goes on without the tool."""


@overload
def tool(fn: Callable[..., Any], *, read_only: bool = False, repeatable: bool = False) -> Tool: ...
@overload
def tool(*, read_only: bool = False, repeatable: bool = False) -> Callable[[Callable[..., Any]], Tool]: ...
def tool(
    fn: Callable[..., Any] | None = None, *, read_only: bool = False, repeatable: bool = False
) -> Tool | Callable[[Callable[..., Any]], Tool]:
    """Make a tool of a typed function, whose docstring is the description.

    `Annotated[str, msgspec.Meta(description=...)]` describes a parameter. A function that is not async runs
    in a thread. A return value that is neither text nor a ToolOutput reaches the model as JSON.
    """
    if fn is None:
        return lambda fn: tool(fn, read_only=read_only, repeatable=repeatable)
    parameters = _parameters(fn)

    async def call(arguments: dict[str, Any]) -> str | ToolOutput:
        if not arguments.keys() <= parameters.schema["properties"].keys():
            arguments = _as_meant(arguments, parameters.schema)
        try:
            checked = msgspec.convert(arguments, parameters.shape, strict=False, dec_hook=_from_json)
        except msgspec.ValidationError as error:
            names = ", ".join(parameters.shape.__struct_fields__) or "no arguments"
            again = f"Call {fn.__name__} again with {sample_arguments(parameters.schema)}."
            raise ToolError(f"Wrong arguments: {error}. {fn.__name__} takes {names}. {again}") from None
        keywords = msgspec.structs.asdict(checked)
        if inspect.iscoroutinefunction(fn):
            value = await fn(**keywords)
        else:
            value = await asyncio.to_thread(fn, **keywords)
        if inspect.isawaitable(value):
            value = await value
        if isinstance(value, str | ToolOutput):
            return value
        return "Done." if value is None else msgspec.json.encode(value, enc_hook=_to_json).decode()

    description = inspect.cleandoc(fn.__doc__ or "")
    return Tool(fn.__name__, description, parameters.schema, call, read_only, repeatable)


def _as_meant(arguments: dict[str, Any], schema: dict[str, Any]) -> dict[str, Any]:
    """Weak models wrap their arguments in one more object, and an error does not bring them back."""
    inner = next(iter(arguments.values()))
    is_wrapped = len(arguments) == 1 and isinstance(inner, dict) and inner
    return inner if is_wrapped and inner.keys() <= schema["properties"].keys() else arguments


class _Parameters(NamedTuple):
    declared: object
    shape: type[msgspec.Struct]
    schema: dict[str, Any]


_by_code: dict[CodeType, _Parameters] = {}


def _parameters(fn: Callable[..., Any]) -> _Parameters:
    """Factories define their tools anew for each agent, so the costly part is kept by code object."""
    plain = inspect.unwrap(fn)
    declared = (plain.__annotations__, plain.__defaults__, plain.__kwdefaults__)
    known = _by_code.get(plain.__code__)
    if known is None or known.declared != declared:
        shape = _shape(fn)
        known = _by_code[plain.__code__] = _Parameters(declared, shape, _schema(shape))
    return known


def _shape(fn: Callable[..., Any]) -> type[msgspec.Struct]:
    hints = typing.get_type_hints(fn, include_extras=True)
    fields: list[Any] = []
    for name, parameter in inspect.signature(fn).parameters.items():
        if parameter.kind not in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY):
            raise ConfigError(
                f"The tool {fn.__name__} cannot take `{parameter}`: give each parameter a name."
            )
        default = parameter.default
        if default is parameter.empty:
            default = msgspec.NODEFAULT
        elif not isinstance(default, str | int | float | None):
            default = msgspec.field(default_factory=functools.partial(copy.copy, default))
        fields.append((name, hints.get(name, Any), default))
    return msgspec.defstruct("_Arguments", fields, kw_only=True, forbid_unknown_fields=True)


def _schema(shape: type[msgspec.Struct]) -> dict[str, Any]:
    definitions: dict[str, Any] = {}

    def foreign(kind: type) -> dict[str, Any]:
        schema: dict[str, Any] = _adapter(kind).json_schema()
        definitions.update(schema.pop("$defs", {}))  # Its references start from the root.
        return schema

    definitions.update(msgspec.json.schema(shape, schema_hook=foreign)["$defs"])
    schema: dict[str, Any] = definitions.pop(shape.__name__)
    del schema["title"]
    return {**schema, "$defs": definitions} if definitions else schema


@functools.cache
def _adapter(kind: type) -> Any:
    """Only for types that msgspec does not know, so built-in tools never import pydantic."""
    from pydantic import TypeAdapter

    return TypeAdapter(kind)


def _from_json(kind: type, value: Any) -> Any:
    return _adapter(kind).validate_python(value)


def _to_json(value: Any) -> Any:
    from pydantic_core import to_jsonable_python

    return to_jsonable_python(value, fallback=str)
