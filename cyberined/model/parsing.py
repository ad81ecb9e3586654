"""Parsing users' files, with errors that say where; and writing TOML."""

import codecs
import io
import json
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import reduce
from typing import Any, TypeVar, get_args

from pydantic import BaseModel, ValidationError

from cyberined.errors import UsageError, suggest
from cyberined.text import one_line, plain

M = TypeVar("M", bound=BaseModel)
Location = Sequence[str | int]
_ASSIGNMENT = re.compile(
    r"""^[ \t]*(?:export[ \t]+)?(\w+)[ \t]*=[ \t]*(["']?)(.*?)\2(?:[ \t]+#.*|[ \t\r]*)$""",
    re.MULTILINE,
)


def decode(data: bytes, source: str) -> str:
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        raise UsageError(f"{source}:1: not UTF-8 text, but UTF-16", hint="Save it as UTF-8.")
    try:
        return io.StringIO(data.decode("utf-8-sig"), newline=None).read()
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise UsageError(f"{source}:{line}: not UTF-8 text", hint="Save it as UTF-8.") from None


def parse_dotenv(text: str) -> dict[str, str]:
    """Read the plain assignments of a `.env` file. A later one wins, and nothing is expanded."""
    return {name: value for name, _, value in _ASSIGNMENT.findall(text)}


def parse_toml(text: str, source: str) -> dict[str, Any]:
    import tomlkit
    from tomlkit.parser import Parser

    parser = Parser(text)
    try:
        return parser.parse().unwrap()
    except tomlkit.exceptions.TOMLKitError as error:
        # An error such as a repeated key carries no line; the parser still stands at the spot.
        line = getattr(error, "line", None) or parser.parse_error().line
        cause = re.sub(r" at line \d+ col \d+$", "", str(error))
        raise UsageError(
            f"{source}:{line}: not valid TOML: {cause}",
            hint=_fix(text, line, 'Text goes in straight quotes, as in key = "text".'),
        ) from None


def parse_json(text: str, source: str) -> Any:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        raise UsageError(
            f"{source}:{error.lineno}: not valid JSON: {error.msg}",
            hint=_fix(text, error.lineno, "JSON has no comments, and no comma after a last item."),
        ) from None
    except RecursionError:
        raise UsageError(f"{source}: nested too deeply", hint="Check the file.") from None
    except ValueError:  # Python refuses to read a number of thousands of digits
        raise UsageError(f"{source}: a number is too long", hint="Check the file.") from None


def _fix(text: str, line: int, rule: str) -> str:
    """Make a hint that quotes the line in ASCII, to reveal a no-break space or a curly quote."""
    spelt_out = ascii("".join(text.split("\n")[line - 1 : line]).strip(" \t")[:80])
    return f"Fix the line {spelt_out}. {rule}" if text.strip() else "The file is empty."


def validate(model: type[M], data: object, source: str, *, toml: str = "") -> M:
    """Build the model, or raise the first error: with its line, if the TOML text is given."""
    try:
        return model.model_validate(data, extra="forbid")
    except ValidationError as error:
        # A misspelt key is also a missing one, and the spelling is the more useful message.
        first = min(error.errors(), key=lambda first: first["type"] != "extra_forbidden")
    location = first["loc"]
    key, place = _dotted(location), place_of(location, source, toml)
    if first["type"] == "extra_forbidden":
        raise UsageError(f"{place}: unknown key '{key}'", hint=_key_hint(model, location))
    cause = explain(first["msg"])
    if location and isinstance(first["input"], str | int | float):
        key += f" = {one_line(repr(first['input']), 60)}"
    raise UsageError(
        f"{place}: {key}: {cause}" if key else f"{place}: {cause}",
        hint="Correct it and try again.",
    )


def first_problem(error: ValidationError) -> str:
    """Word the first of the errors, as in `items.2.title: field required`."""
    first = error.errors()[0]
    return f"{_dotted(first['loc'])}: {explain(first['msg'])}"


def _dotted(location: Location) -> str:
    return ".".join(str(part + 1 if isinstance(part, int) else part) for part in location)


def explain(pydantic_message: str) -> str:
    message = pydantic_message.removeprefix("Value error, ").replace("Input should be", "expected")
    message = re.sub(r"a valid dictionary.*", "a table", message.replace("valid tuple", "list"))
    return message[:1].lower() + message[1:]


def place_of(location: Location, source: str, toml: str) -> str:
    """Return `source:line` of a key. No parser keeps lines, so this searches the text."""
    keys = list(location)
    while keys and not (toml and isinstance(keys[-1], str) and _holds(toml, keys)):
        keys.pop()
    if keys:
        # The key stands where changing the text makes the value disappear.
        for found in re.finditer(rf"{re.escape(str(keys[-1]))}(?=[\"']?\s*[=.\]])", toml):
            if not _holds(f"{toml[: found.end()]}_{toml[found.end() :]}", keys):
                return f"{source}:{_line_at(toml, found.start())}"
        if header := re.search(rf"^\s*?\[+{re.escape(str(keys[-1]))}\b", toml, re.MULTILINE):
            return f"{source}:{_line_at(toml, header.end())}"
    return source


def _line_at(text: str, offset: int) -> int:
    return text.count("\n", 0, offset) + 1


def _holds(toml: str, location: Location) -> bool:
    """Say whether the text is valid TOML that has a value at the location."""
    import tomllib  # an order of magnitude faster than tomlkit, and this is called per guess

    with suppress(LookupError, TypeError, tomllib.TOMLDecodeError):
        reduce(lambda table, key: table[key], location, tomllib.loads(toml))  # type: ignore[index]
        return True
    return False


def _key_hint(model: type[BaseModel], location: Location) -> str:
    *path, unknown = location
    tables = {name: _table(field.annotation) for name, field in model.model_fields.items()}
    here = model
    for part in path:
        field = here.model_fields.get(str(part))
        here = (field and _table(field.annotation)) or here
    if here is not model and unknown in model.model_fields:
        return f"'{unknown}' is a top-level key: move it above the first [table]."
    for name, table in tables.items():
        if table and table is not here and unknown in table.model_fields:
            return f"'{unknown}' belongs under [{name}]."
    known = (field.alias or name for name, field in here.model_fields.items())
    return suggest(str(unknown), known, kind="keys")


def _table(annotation: object) -> type[BaseModel] | None:
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        return annotation
    return next(filter(None, map(_table, get_args(annotation))), None)


def to_toml(data: Mapping[str, object]) -> str:
    """Write TOML that `git log` can print: texts keep their lines, and hold no control codes."""
    import tomlkit

    def readable(value: object) -> object:
        if isinstance(value, Mapping):
            return {key: readable(item) for key, item in value.items() if item is not None}
        if isinstance(value, list | tuple):
            return [readable(item) for item in value]
        if isinstance(value, str):
            text = plain(value).strip("\n")
            return tomlkit.string(text, multiline="\n" in text)
        return value

    return tomlkit.dumps({key: readable(item) for key, item in data.items() if item is not None})
