"""Reading what other programs define: the CLIs' settings files and their JSON output."""

import json
import re
import tomllib
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any, Self, TypeVar

from pydantic import (
    AliasPath,
    BaseModel,
    ConfigDict,
    Field,
    ValidationError,
    ValidatorFunctionWrapHandler,
    field_validator,
)
from pydantic_core import PydanticUseDefault

from cyberined.engines.base import Environment
from cyberined.model.parsing import parse_dotenv

T = TypeVar("T")

_STRING = r'("(?:[^"\\]|\\.)*")'
_COMMENT = re.compile(rf"{_STRING}|//[^\n]*|/\*.*?\*/", re.DOTALL)
_TRAILING_COMMA = re.compile(rf"{_STRING}|,(?=\s*[}}\]])")


class LenientModel(BaseModel):
    """A model whose fields fall back to their defaults if a value has an unexpected type."""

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

    @classmethod
    def read(cls, path: Path) -> Self:
        return cls.model_validate(read_settings(path))


def nested(path: str, default: T) -> T:
    """Declare a model's field whose value lies deeper, at a path such as `tools.exclude`."""
    return Field(default=default, validation_alias=AliasPath(*path.split(".")))


def json_object(text: str) -> dict[str, Any]:
    """Parse a JSON object. Return an empty one if `text` holds anything else."""
    try:
        value = json.loads(text)
    except (ValueError, RecursionError):
        return {}
    return value if isinstance(value, dict) else {}


def read_settings(path: Path) -> dict[str, Any]:
    """Read a file in the format that its name tells. A missing or invalid one is empty."""
    if path.name.endswith(".env"):
        return dotenv_variables(path)
    text = read_or_empty(path)
    with suppress(ValueError, RecursionError):
        if path.suffix == ".toml":
            return tomllib.loads(text)
        return _yaml_object(text) if path.suffix in (".yml", ".yaml") else jsonc_object(text)
    return {}


def _yaml_object(text: str) -> dict[str, Any]:
    from ruamel.yaml import YAML  # slow to import, and few CLIs use it
    from ruamel.yaml.error import YAMLError

    try:
        value = YAML(typ="safe", pure=True).load(text)
    except YAMLError:
        return {}
    return value if isinstance(value, dict) else {"items": value}


def merged(*layers: dict[str, Any], added_up: str | None = None) -> dict[str, Any]:
    """Merge a CLI's settings, table by table. A later layer's value replaces an earlier one's.

    Lists whose key matches the pattern `added_up` are joined instead.
    """
    result: dict[str, Any] = {}
    for key, value in (item for layer in layers for item in layer.items()):
        earlier = result.get(key)
        if isinstance(earlier, dict) and isinstance(value, dict):
            value = merged(earlier, value, added_up=added_up)
        elif isinstance(earlier, list) and isinstance(value, list):
            value = earlier + value if added_up and re.fullmatch(added_up, key) else value
        result[key] = value
    return result


def strings(values: Iterable[object]) -> list[str]:
    """Keep only the strings, so that one bad entry does not invalidate a whole list of rules."""
    return [value for value in values if isinstance(value, str)]


def jsonc_object(text: str) -> dict[str, Any]:
    """Parse a JSON object that may have comments and trailing commas, as settings files do."""
    return json_object(_TRAILING_COMMA.sub(r"\1", _COMMENT.sub(r"\1", text)))


class PermissionRules(LenientModel):
    deny: tuple[object, ...] = ()
    ask: tuple[object, ...] = ()

    @property
    def denied(self) -> list[str]:
        """The `deny` and the `ask` rules, since nobody is there to answer a question."""
        return strings([*self.deny, *self.ask])


def read_or_empty(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig", errors="replace") if path.is_file() else ""
    except OSError:
        return ""


def project_roots(environment: Environment) -> list[Path]:
    """Return the directories that hold the project's deny rules, the most trusted first.

    The checkout counts too: it has the untracked settings, and a result cannot edit it.
    """
    return [root for root in (environment.checkout, environment.worktree) if root]


def dotenv_variables(*paths: Path) -> dict[str, str]:
    """Read the plain assignments of `.env` files. A later file wins."""
    return parse_dotenv("\n".join(map(read_or_empty, paths)))


def dotenv_setting(names: str) -> str:
    """Return a pattern for a `.env` line that sets one of `names`, itself a pattern."""
    return rf"""(?i)^[ \t]*(?:export[ \t]+)?['"]?({names})['"]?[ \t]*[=:]"""
