"""The texts that agents get. Each lies in a file beside this one."""

import re
from collections.abc import Mapping
from functools import cache

from jinja2 import Environment, PackageLoader, StrictUndefined
from pydantic import BaseModel

from cyberined.model.schemas import Schema
from cyberined.model.settings import port_variable
from cyberined.model.steps import CheckResult, Prompt, key_of
from cyberined.text import duration, escape_controls

_INLINE_BYTES = 120_000  # over all the diffs of one prompt: about 30,000 tokens
_INLINE_TEXT_BYTES = 40_000


_ADVISORY = (
    "check",
    "earlier_attempts",
    "has_rivals",
    "has_tests",
    "instructions",
    "new_tests",
    "denied",
    "failing_at_start",
    "guarded_files",
    "backlog",
    "setup",
    "limits",
    "rules",
)
"""Values that only advise an agent. Its finished job is not run again when they change."""


def render(name: str, schema: Schema | None = None, **values: object) -> Prompt:
    attachments: dict[str, str] = {}
    room = _INLINE_BYTES

    def diff(text: str, file_name: str, language: str = "diff") -> str:
        nonlocal room
        if len(text) > room:
            attachments[file_name] = text
            return f"This is too large to show here. Read all of it in the attached {file_name}."
        room -= len(text)
        return fenced(text, language)

    def long_text(text: str, file_name: str) -> str:
        if len(text) <= _INLINE_TEXT_BYTES:
            return text
        attachments[file_name] = text
        return f"This is too long to show here. Read all of it in the attached {file_name}."

    template = _templates().get_template(f"{name}.md")
    text = template.render(diff=diff, long_text=long_text, schema=schema, **values)
    # Of the values and not of the text, so that rewording a prompt invalidates no stored job.
    inputs = {key: value for key, value in sorted(values.items()) if key not in _ADVISORY}
    digest = key_of(name, _identifying(inputs))
    return Prompt(text=text, attachments=attachments, answer_schema=schema, digest=digest)


def _identifying(value: object) -> object:
    """Reduce a value to plain data that is the same whenever its run is replayed."""
    match value:
        case CheckResult():  # a failed check runs again on resume, and prints other timings
            return [value.tree, value.status]
        case BaseModel():
            return value.model_dump(mode="json", exclude_defaults=True)
        case Mapping():
            return {key: _identifying(item) for key, item in value.items()}
        case list() | tuple():
            return [_identifying(item) for item in value]
    return value


def fenced(text: str, language: str = "") -> str:
    """Make a block that nothing inside can close, and in which only a line feed starts a line."""
    body = _single_breaks(text).rstrip("\n")
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", body))])
    return f"{fence}{language}\n{body}\n{fence}"


def quoted(text: str) -> str:
    """Put a mark before each line, so that none can pose as a heading or a verdict."""
    return "\n".join(f"| {line}" for line in _single_breaks(text).rstrip().split("\n"))


def _single_breaks(text: str) -> str:
    return escape_controls(text).replace("\u2028", "\\u2028").replace("\u2029", "\\u2029")


@cache
def _templates() -> Environment:
    templates = Environment(
        loader=PackageLoader("cyberined", "prompts"),
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    templates.filters.update(
        fenced=fenced, quoted=quoted, duration=duration, port_variable=port_variable
    )
    return templates
