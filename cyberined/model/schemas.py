"""JSON schemas for agents' answers, in the strict dialect that model providers enforce.

In that dialect an object has every one of its properties and no other, and nothing is a reference.
"""

from typing import Any

Schema = dict[str, Any]

TEXT: Schema = {"type": "string"}
INTEGER: Schema = {"type": "integer"}
BOOLEAN: Schema = {"type": "boolean"}


def one_of(*choices: str) -> Schema:
    return TEXT | {"enum": list(choices)}


def list_of(item: Schema) -> Schema:
    return {"type": "array", "items": item}


def described(schema: Schema, description: str) -> Schema:
    return schema | {"description": description}


def strict_object(**properties: Schema) -> Schema:
    return {
        "type": "object",
        "properties": properties,
        "required": list(properties),
        "additionalProperties": False,
    }
