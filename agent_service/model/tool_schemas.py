"""A tool's JSON Schema as providers take it, and a call's arguments as that schema means them.

Calls are still validated against the tool's own schema.
"""

import json
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from agent_service.model.protocol import ToolSpec
from agent_service.schemas import load_json

Json = dict[str, Any]

MAX_BRANCHES = 200
MAX_COERCED_VALUES = 2000
MAX_QUOTED_CHARACTERS = 2000
_CHOICES = ("anyOf", "oneOf")
# Anthropic refuses the first three at a schema's top, and OpenAI `enum`, `const` and `not` too.
_NOT_AT_TOP = (*_CHOICES, "allOf", "enum", "const", "not", "if", "then", "else", "$ref")
_HOLD_DATA = ("default", "examples", "const", "enum")
_HOLD_NAMES = ("properties", "patternProperties", "$defs", "definitions")
_MOVED = "original"
_JSON_TYPES = {list: "array", dict: "object", bool: "boolean", int: "integer", float: "number"}


def portable_tool(tool: ToolSpec) -> Json:
    schema, description = tool.parameters, tool.description
    top = {key: value for key, value in schema.items() if key not in _NOT_AT_TOP}
    if moved := {key: value for key, value in schema.items() if key in _NOT_AT_TOP}:
        top |= _flattened(schema)
        if any(f'"#/{key}/' in json.dumps(schema) for key in moved):
            top["$defs"] = {**_mapping(top.get("$defs")), _MOVED: moved}
        rule = json.dumps(moved, ensure_ascii=False, default=str)
        if len(rule) > MAX_QUOTED_CHARACTERS:
            rule = json.dumps(_outline(schema), ensure_ascii=False)[:MAX_QUOTED_CHARACTERS]
        description = f"{description}\nThe arguments must also satisfy: {rule}".strip()
    parameters = {"properties": {}} | _repaired(top) | {"type": "object"}
    return {"name": tool.name, "description": description, "parameters": parameters}


def _flattened(root: Json) -> Json:
    """Every property that some branch has, and the names that are required whichever applies."""
    forms: dict[str, dict[str, Any]] = {}
    for branch in _branches(root, root, (*_CHOICES, "allOf")):
        for name, form in _mapping(branch.get("properties")).items():
            forms.setdefault(name, {})[json.dumps(form, sort_keys=True)] = form
    properties = {
        name: {"anyOf": list(each.values())} if len(each) > 1 else next(iter(each.values()))
        for name, each in forms.items()
    }
    required = _required(root, root)
    for choice in _CHOICES:
        if options := [_required(each, root) for each in _items(root.get(choice))[:MAX_BRANCHES]]:
            required |= set.intersection(*options)
    return {"properties": properties, "required": sorted(required & properties.keys())}


def _outline(root: Json) -> Json:
    return {
        choice: [{"required": sorted(_required(each, root))} for each in options[:MAX_BRANCHES]]
        for choice in _CHOICES
        if (options := _items(root.get(choice)))
    }


def _required(schema: Any, root: Json) -> set[str]:
    branches = _branches(schema, root, ("allOf",))
    return {str(name) for branch in branches for name in _items(branch.get("required"))}


def _repaired(schema: Any) -> Any:
    """Gives each array the `items` that OpenAI and Gemini demand, and follows moved `$ref`s."""
    if isinstance(schema, list):
        return [_repaired(each) for each in schema]
    if not isinstance(schema, dict):
        return schema
    repaired = dict(schema)
    for key, value in schema.items():
        if key in _HOLD_NAMES and isinstance(value, dict):
            repaired[key] = {name: _repaired(each) for name, each in value.items()}
        elif key == "$ref" and str(value).startswith(tuple(f"#/{k}/" for k in _NOT_AT_TOP)):
            repaired[key] = f"#/$defs/{_MOVED}{value[1:]}"
        elif key not in _HOLD_DATA and isinstance(value, dict | list):
            repaired[key] = _repaired(value)
    if "array" in _types(schema):
        repaired.setdefault("items", {})
    return repaired


def coerced(arguments: Json, schema: Json) -> Json:
    """Decodes each value that came as JSON in a string, where the schema allows no string."""
    left = MAX_COERCED_VALUES
    expanded: dict[int, list[Json]] = {}

    def coerce(value: Any, schemas: list[Any]) -> Any:
        nonlocal left
        if not isinstance(value, str | list | dict) or left <= 0:
            return value
        for each in schemas:
            if id(each) not in expanded:
                expanded[id(each)] = list(_branches(each, schema, (*_CHOICES, "allOf")))
        branches = [branch for each in schemas for branch in expanded[id(each)]]
        left -= len(branches) or 1
        if isinstance(value, str):
            value = _decoded(value, branches)
        if isinstance(value, list):
            items = [branch["items"] for branch in branches if "items" in branch]
            return [coerce(item, items) for item in value]
        if isinstance(value, dict):
            known = [_mapping(branch.get("properties")) for branch in branches]
            return {k: coerce(v, [p[k] for p in known if k in p]) for k, v in value.items()}
        return value

    result: Json = coerce(arguments, [schema])
    return result


def _decoded(text: str, branches: list[Json]) -> Any:
    allowed = {name for branch in branches for name in _types(branch)}
    named = any(text in [*_items(branch.get("enum")), branch.get("const")] for branch in branches)
    if allowed and "string" not in allowed and not named:
        allowed |= {"integer"} if "number" in allowed else set()
        with suppress(ValueError):
            if _JSON_TYPES.get(type(value := load_json(text))) in allowed:
                return value
    return text


def _branches(schema: Any, root: Json, keywords: tuple[str, ...]) -> Iterator[Json]:
    """The schema, and those that it reaches by `$ref` and by these keywords, each once."""
    found = [schema]
    seen: set[int] = set()
    for branch in found:
        if isinstance(branch, dict) and id(branch) not in seen and len(seen) < MAX_BRANCHES:
            seen.add(id(branch))
            yield branch
            found.append(_resolved(branch.get("$ref"), root))
            found += (each for keyword in keywords for each in _items(branch.get(keyword)))


def _resolved(reference: Any, root: Json) -> Any:
    if not isinstance(reference, str) or reference.split("/")[0] != "#":
        return None
    target: Any = root
    try:
        for step in reference.split("/")[1:]:
            name = step.replace("~1", "/").replace("~0", "~")
            target = target[int(name) if isinstance(target, list) else name]
    except (LookupError, TypeError, ValueError):
        return None
    return target


def _types(schema: Json) -> list[str]:
    declared = schema.get("type")
    return [declared] if isinstance(declared, str) else list(map(str, _items(declared)))


# An MCP server's schema may be anything at all.
def _items(value: Any) -> list[Any]:
    return value if isinstance(value, list) else []


def _mapping(value: Any) -> Json:
    return value if isinstance(value, dict) else {}
