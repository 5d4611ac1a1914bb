"""When two requests are the same one. Resume, retry and the test kit's saved runs all ask here.

Only what the program's author wrote counts. What Onyx or a library makes of it, such as a JSON schema, a
tool's description or the spelling of a patch, may change with any upgrade, and a run must survive that.
"""

from collections.abc import Callable
from typing import Any

import msgspec

from onyx_vm.model import patches, protocol, secrets
from onyx_vm.model.protocol import Body, Function, UpdateState

# Limits, a place, and the version that a guest's copy of some state was at do not change a question.
_INCIDENTAL: dict[type[Body], tuple[str, ...]] = {
    protocol.RunAgent: ("max_steps", "budget", "timeout", "on", "batch"),
    protocol.Sh: ("rerun", "quiet", "on"),
    protocol.Fetch: ("rerun", "timeout"),
    protocol.ReadState: ("since",),
    protocol.UpdateState: ("since", "appends"),
}
_VALUES = (
    *("title", "description", "examples", "default", "type", "enum", "format", "pattern", "required"),
    *("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf", "minLength", "maxLength"),
    *("minItems", "maxItems", "uniqueItems", "minProperties", "maxProperties"),
)

_sorted_json = msgspec.json.Encoder(order="sorted").encode


def identity(body: Body, *, same_source: bool = False) -> tuple[str, bytes]:
    """With `same_source`, as in a resume, nobody can have edited a type, so schemas do not count at all."""
    fields = authored(body, (lambda _: None) if same_source else declared)
    for name in _INCIDENTAL.get(type(body), ()):
        del fields[name]
    return body.kind, secrets.without_tokens(_sorted_json(fields))


def authored(body: Body, of_schema: Callable[[Any], Any]) -> dict[str, Any]:
    """The request's fields, with each generated one replaced by what it was generated from."""
    fields = msgspec.structs.asdict(body)
    match body:
        case protocol.RunAgent():
            fields["output"] = None if body.output is None else [of_schema(body.output)]
            fields["functions"] = [_function(each, of_schema) for each in body.functions]
        case protocol.Ask():
            fields |= {"question": fields.pop("original") or body.question, "schema": of_schema(body.schema)}
        case protocol.ReadState():
            del fields["schema"], fields["initial"]
        case protocol.Worktree():
            del fields["borrow"]  # It follows from `setup`, which is a request of its own.
    return fields


def _function(function: Function, of_schema: Callable[[Any], Any]) -> Any:
    if function.grants:
        return [
            (each.name, each.writable, of_schema(each.schema), each.conditions) for each in function.grants
        ]
    return function.name, function.description, of_schema(function.schema)


def same_write(recorded: UpdateState, new: UpdateState, value_at: Callable[[int], Any]) -> bool:
    """Whether two patches, however they are spelled, make the same of the value that the first changed."""
    if recorded.namespace != new.namespace:
        return False
    try:
        before = protocol.encode(value_at(recorded.since))
        old, now = (
            patches.apply(msgspec.json.decode(before), msgspec.json.decode(each.patch))
            for each in (recorded, new)
        )
    except (LookupError, TypeError, ValueError):
        return False  # The new patch is for some other value.
    return patches.same(old, now)


def declared(schema: dict[str, Any]) -> Any:
    """The fields, types, limits and descriptions in a JSON schema, however its generator puts them."""
    seen: dict[str, int] = {}

    def outline(node: Any, field: str = "") -> Any:
        if not isinstance(node, dict):
            return {} if node is True else node
        if len(node.get("allOf", ())) == 1:
            node = node["allOf"][0] | {key: value for key, value in node.items() if key != "allOf"}
        found = {key: node[key] for key in _VALUES if key in node}
        if reference := node.get("$ref"):
            # Definitions have generated names, so each stands where it is first used.
            if reference in seen:
                found["same as"] = seen[reference]
            else:
                seen[reference] = len(seen)
                target = schema.get("$defs", {}).get(reference.rpartition("/")[2], reference)
                found["is"] = outline(target)
        if "const" in node:
            found["enum"] = [node["const"]]
        if str(found.get("title")).lower() == field.replace("_", " ").strip().lower():
            del found["title"]
        if found.get("uniqueItems") and isinstance(found.get("default"), list):
            found["default"] = sorted(found["default"], key=_sorted_json)
        found["properties"] = [
            (name, outline(each, name)) for name, each in node.get("properties", {}).items()
        ]
        for key in ("items", "additionalProperties"):
            found[key] = outline(node[key]) if key in node else {}
        for key in ("prefixItems", "anyOf", "oneOf", "allOf"):
            found[key] = [outline(each) for each in node.get(key, ())]
        match found["anyOf"]:
            case [{"type": "number"}, {"type": "string"} as digits, *_]:
                digits.pop("pattern", None)  # A Decimal, for which pydantic writes a pattern of its own.
        return {key: value for key, value in found.items() if key == "default" or value not in ([], {})}

    return outline(schema)
