"""Reading another program's JSON, whose shape may change with any release."""

import json
import re
import tomllib
from collections.abc import Iterable
from typing import Any, Self

from pydantic import (
    BaseModel,
    ConfigDict,
    ValidationError,
    ValidatorFunctionWrapHandler,
    field_validator,
)
from pydantic_core import PydanticUseDefault

_STRING = r'("(?:[^"\\]|\\.)*")'
_COMMENT = re.compile(rf"{_STRING}|//[^\n]*|/\*.*?\*/", re.DOTALL)
_TRAILING_COMMA = re.compile(rf"{_STRING}|,(?=\s*[}}\]])")


class Shape(BaseModel):
    """Every field has a default, which also stands in for a value of an unexpected type."""

    model_config = ConfigDict(frozen=True, defer_build=True, allow_inf_nan=False)

    @field_validator("*", mode="wrap")
    @classmethod
    def _or_default(cls, value: object, validate: ValidatorFunctionWrapHandler) -> object:
        try:
            return validate(value)
        except ValidationError:
            raise PydanticUseDefault from None

    @classmethod
    def parse(cls, text: str) -> Self:
        return cls.model_validate(json_object(text))


def json_object(text: str) -> dict[str, Any]:
    """The object in `text`, or an empty one if it holds anything else."""
    try:
        value = json.loads(text)
    except (ValueError, RecursionError):
        return {}
    return value if isinstance(value, dict) else {}


def toml_table(text: str) -> dict[str, Any]:
    """The table in `text`, or an empty one if it is not TOML."""
    try:
        return tomllib.loads(text)
    except (ValueError, RecursionError):
        return {}


def strings(values: Iterable[object]) -> list[str]:
    """Keep the strings, so that one faulty entry does not void a whole list of rules."""
    return [value for value in values if isinstance(value, str)]


def plain_json(commented: str) -> str:
    """Drop the comments and trailing commas that settings files may have."""
    return _TRAILING_COMMA.sub(r"\1", _COMMENT.sub(r"\1", commented))
