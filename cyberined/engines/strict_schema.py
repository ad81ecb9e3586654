"""Narrowing a JSON Schema to what OpenAI's strict mode accepts."""

from collections.abc import Mapping
from typing import Any

_KEPT = frozenset({"type", "description", "enum", "const", "pattern", "minItems", "maxItems"})
_INEXPRESSIBLE = frozenset({"allOf", "oneOf", "not", "if", "patternProperties", "prefixItems"})


class _InexpressibleError(Exception):
    pass


def strict_schema(schema: Mapping[str, Any]) -> dict[str, Any] | None:
    """Require every property and allow no other. None if the schema cannot be put that way."""
    try:
        return _narrow(schema) if schema.get("type") == "object" else None
    except _InexpressibleError:
        return None


def _narrow(schema: object) -> dict[str, Any]:
    if not isinstance(schema, Mapping) or _INEXPRESSIBLE & schema.keys():
        raise _InexpressibleError
    if "$ref" in schema:
        return {"$ref": schema["$ref"]}
    strict = {keyword: value for keyword, value in schema.items() if keyword in _KEPT}
    for table in {"properties", "$defs"} & schema.keys():
        strict[table] = {name: _narrow(part) for name, part in schema[table].items()}
    if "items" in schema:
        strict["items"] = _narrow(schema["items"])
    if "anyOf" in schema:
        strict["anyOf"] = [_narrow(choice) for choice in schema["anyOf"]]
    if "properties" in schema:
        return {**strict, "required": list(schema["properties"]), "additionalProperties": False}
    if schema.get("type") == "object" or not {"type", "anyOf"} & schema.keys():
        raise _InexpressibleError  # a map with free keys, or a value of any type
    return strict
