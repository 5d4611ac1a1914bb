"""A typed result, and how to find it in what a model wrote."""

import re
from collections.abc import Awaitable, Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import msgspec

from harness.errors import ConfigError, ToolError
from harness.schemas import Schema, allows, forms, unstring, wrap

_FENCE = re.compile(r"^[ \t]*```.*$", re.MULTILINE)
_ARRAY_IN_PROSE = re.compile(r"(?:^|:|```\w*)[ \t]*(\[)", re.MULTILINE)
"""Not just any bracket: "see [1]" is no list."""
_MOST_FAULTS = 20


@dataclass(frozen=True)
class Output:
    schema: Schema
    validate: Callable[[Any], Awaitable[Any]]
    """Gets decoded JSON and returns the result. Raises ToolError naming the fields at fault."""

    @classmethod
    def of(cls, kind: Any) -> "Output":
        """For any type that pydantic can validate."""
        import pydantic

        try:
            adapter = pydantic.TypeAdapter(kind)
            schema = adapter.json_schema()
        except pydantic.PydanticUserError as error:
            raise ConfigError(f"{kind!r} cannot be an output type: {error.message}") from None

        async def validate(value: Any) -> Any:
            try:
                # As JSON, or a strict model would refuse the only way to write a date or a tuple.
                return adapter.validate_json(msgspec.json.encode(value))
            except pydantic.ValidationError as error:
                faults = error.errors()[:_MOST_FAULTS]
                lines = (f"{'.'.join(map(str, f['loc'])) or 'result'}: {f['msg']}" for f in faults)
                raise ToolError("\n".join(lines)) from None

        return cls(schema, validate)

    @cached_property
    def finish_schema(self) -> Schema:
        return wrap(self.schema)

    @cached_property
    def reply_schema(self) -> Schema | None:
        """What a reply without tools must fit. Vendors constrain only objects, and text needs nothing."""
        if self.schema == {"type": "string"}:
            return None
        if not self._fields or len(self._forms) > 1:
            return self.finish_schema
        rest = {key: value for key, value in self.schema.items() if key != "$ref"}
        return {**rest, **self._forms[0]}

    async def from_arguments(self, arguments: dict[str, Any]) -> Any:
        """The result in a call of `finish`."""
        if "result" in arguments:
            return await self._checked(arguments["result"])
        if arguments and arguments.keys() <= self._fields:
            return await self._checked(arguments)
        raise ToolError("result: this argument is missing")

    async def from_reply(self, text: str, *, constrained: bool) -> Any:
        """The result in a reply that called no tool. `constrained`: it was asked to fit `reply_schema`."""
        text = text.strip()
        only_text = all(form.get("type") == "string" for form in self._forms)
        # Text may quote any JSON, so there only a reply that is nothing else counts as JSON.
        pieces = [_FENCE.sub("", text)] if only_text else _json_pieces(text)
        for piece in pieces:
            try:
                value = msgspec.json.decode(piece)
            except (ValueError, RecursionError):
                continue
            if self._is_wrapper(value, asked_for=constrained and self.reply_schema is self.finish_schema):
                return await self._checked(value["result"])
            if isinstance(value, str) if only_text else piece == text or self._resembles(value):
                return await self._checked(value)
        if text and any(allows(form, "string") for form in self._forms):
            return await self._checked(text)
        raise ToolError("The reply holds no valid JSON for the result.")

    def _is_wrapper(self, value: Any, *, asked_for: bool) -> bool:
        if not isinstance(value, dict) or value.keys() != {"result"}:
            return False
        is_mapping = any(form.get("type") == "object" and "properties" not in form for form in self._forms)
        return asked_for or not ("result" in self._fields or is_mapping)

    def _resembles(self, value: Any) -> bool:
        """An object that merely occurs in prose must not pass for a result whose fields all have defaults."""
        return not isinstance(value, dict) or bool(value.keys() & self._fields if self._fields else value)

    async def _checked(self, value: Any) -> Any:
        try:
            value = unstring(value, self.schema)
        except RecursionError:
            raise ToolError("result: nested too deeply") from None
        return await self.validate(value)

    @cached_property
    def _forms(self) -> list[Schema]:
        return forms(self.schema, self.schema)

    @cached_property
    def _fields(self) -> set[str]:
        return {name for form in self._forms for name in form.get("properties", ())}


def _json_pieces(text: str) -> Iterator[str]:
    """Where JSON may be, the likeliest first: all of it, a fenced block, then amid prose."""
    yield text
    yield from reversed(_FENCE.split(text)[1::2])
    # Only the outermost brackets: a sound part of broken JSON is not the answer.
    start, array = text.find("{"), _ARRAY_IN_PROSE.search(text)
    if array and not 0 <= start < array.start(1):
        yield text[array.start(1) : text.rfind("]") + 1]
    elif start >= 0:
        yield text[start : text.rfind("}") + 1]
