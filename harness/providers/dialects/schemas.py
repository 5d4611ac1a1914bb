"""JSON Schemas as the vendors want them, for tools and for constrained replies."""

from collections.abc import Iterator
from copy import deepcopy
from typing import Any

from harness.providers.history import Json
from harness.schemas import allows, forms

_UNIONS = ("oneOf", "anyOf", "allOf")
_MOST_REPEATS = 1_000
_COUNTS = {
    "minLength": "At least {} characters.",
    "maxLength": "At most {} characters.",
    "minItems": "At least {} items.",
    "maxItems": "At most {} items.",
}


def closed(schema: Json) -> Json:
    """A copy in which an object with named fields takes no others, unless it says that it does."""
    schema = deepcopy(schema)
    for node in _nodes(schema):
        if "properties" in node:
            node.setdefault("additionalProperties", False)
    return schema


def openai_format(schema: Json) -> Json:
    """Strict mode wants an object whose fields are all required. Any other schema is only advice there."""
    strict = closed(schema)
    if strict.get("type") == "object" and all(map(_fits_strict_mode, _nodes(strict))):
        return {"name": "result", "schema": strict, "strict": True}
    return {"name": "result", "schema": schema, "strict": False}


def portable(schema: Json) -> Json:
    """A tool's parameters in a form that every vendor takes. It may allow more: the tool checks them."""
    schema = deepcopy(schema)
    if schema.keys() & {"$ref", *_UNIONS}:
        schema = _as_one_object(schema)
    for keyword in ("$schema", "$id", "enum", "const", "not"):
        schema.pop(keyword, None)
    schema["type"] = "object"
    if not isinstance(schema.get("properties"), dict):
        schema["properties"] = {}
    for node in _nodes(schema):
        _mend(node)
    return schema


def _as_one_object(schema: Json) -> Json:
    """Anthropic and OpenAI refuse a union at the top. Its fields are merged, and the choice is described."""
    merged = {key: value for key, value in schema.items() if key not in ("$ref", *_UNIONS)}
    choices = [[merged], *([each] for each in schema.get("allOf") or ())]
    choices += [schema[keyword] for keyword in ("oneOf", "anyOf") if schema.get(keyword)]
    if "$ref" in schema:
        choices.append([{"$ref": schema["$ref"]}])
    fields: dict[str, list[Any]] = {}
    required: list[str] = []
    notes = [merged["description"]] if merged.get("description") else []
    for choice in choices:
        options = [form for option in choice for form in forms(option, schema) if allows(form, "object")]
        for form in options:
            for name, field in (form.get("properties") or {}).items():
                if field not in fields.setdefault(name, []):
                    fields[name].append(field)
        needs = [_required(form) for form in options] or [[]]
        required += [name for name in needs[0] if all(name in each for each in needs)]
        if any(each != needs[0] for each in needs):
            notes.append(f"Give {', or '.join(' and '.join(each) or 'none' for each in needs)}.")
    merged["properties"] = {
        name: {"anyOf": kinds} if kinds[1:] else kinds[0] for name, kinds in fields.items()
    }
    merged["required"] = list(dict.fromkeys(required))
    return merged | {"description": " ".join(notes)} if notes else merged


def _required(node: Json) -> list[str]:
    names = node.get("required")
    return names if isinstance(names, list) else []


def _mend(node: Json) -> None:
    """Rewrites what older drafts of JSON Schema allowed, and what single vendors refuse."""
    if isinstance(node.get("items"), list):
        node["prefixItems"] = node.pop("items")
    if "type" in node and allows(node, "array"):
        node.setdefault("items", {})  # OpenAI and Gemini want it.
    for exclusive, bound in (("exclusiveMinimum", "minimum"), ("exclusiveMaximum", "maximum")):
        if isinstance(node.get(exclusive), bool) and node.pop(exclusive) and bound in node:
            node[exclusive] = node.pop(bound)
    # llama.cpp cannot make a grammar with such a count, and then constrains no call of any tool.
    for keyword, words in _COUNTS.items():
        if isinstance(node.get(keyword), int) and node[keyword] > _MOST_REPEATS:
            node["description"] = (
                f"{node.get('description') or ''} {words.format(node.pop(keyword))}".lstrip()
            )
    if not isinstance(node.get("required", []), list):
        del node["required"]
    if isinstance(fields := node.get("properties"), dict):
        # Gemini refuses a required name that has no field, and a field that is only `true`.
        fields |= {name: {} for name in _required(node) if name not in fields}
        fields |= {name: {} for name, field in fields.items() if field is True}


def _fits_strict_mode(node: Json) -> bool:
    if node.get("type") != "object":
        return bool(node.keys() & {"type", "$ref", "anyOf"}) and not node.keys() & {"oneOf", "prefixItems"}
    all_required = set(node.get("required", ())) == set(node.get("properties", ()))
    return all_required and node.get("additionalProperties") is False


def _nodes(node: Any) -> Iterator[Json]:
    if isinstance(node, list):
        for item in node:
            yield from _nodes(item)
    elif isinstance(node, dict):
        yield node
        for keyword in ("properties", "$defs", "definitions"):
            if isinstance(named := node.get(keyword), dict):
                yield from _nodes(list(named.values()))
        for keyword in ("items", "prefixItems", "additionalProperties", "anyOf", "oneOf", "allOf"):
            yield from _nodes(node.get(keyword))
