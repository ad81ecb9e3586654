"""A task's title: its first line of prose, whatever markup comes before that."""

import json
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from textwrap import dedent

from cyberined.text import one_line

_WIDTH = 72
_CHARACTERS_PARSED = 2**15
_MAX_NESTING = 4
_TITLE_KEYS = ("title", "subject", "summary", "task", "prompt", "description", "body", "name")
_FRONT_MATTER = re.compile(r"(---|\+\+\+)[ \t]*\n(.*?)^(?:\1|\.\.\.)[ \t]*$", re.S | re.M)
_LEADING_COMMENTS = re.compile(r"(?:\s*(?:<!--.*?-->|/\*.*?\*/|(?://|#!)[^\n]*))+", re.S)
_SECTION_NAME = re.compile(
    r"(?i)(?:background|context|description|goal|issue|overview|problem|summary|task|title|todo):?"
)


def title_of(task: str) -> str:
    text = task.removeprefix("\ufeff").replace("\r\n", "\n")
    if (first := text.strip().partition("\n")[0].strip()).isalpha():
        return one_line(first, _WIDTH)  # with no markup and no colon, it is not a section's name
    usable = (line for line in _candidates(text, _MAX_NESTING) if re.search(r"[^\W_]", line))
    found = next((line for line in usable if not _SECTION_NAME.fullmatch(line.strip())), None)
    return one_line(found or text.strip().partition("\n")[0].lstrip("# ") or text, _WIDTH)


def without_metadata(task: str) -> str:
    """Remove the front matter, and the comments that an issue template leaves."""
    text = task.removeprefix("\ufeff").strip()
    if (front := _FRONT_MATTER.match(text)) and text[front.end() :].strip():
        text = text[front.end() :]
    return re.sub(r"(?ms)^<!--(?:(?!-->|<!--).)*-->[ \t]*$\n*", "", text)


def _candidates(text: str, depth: int) -> Iterator[str]:
    """The lines that could be the title, best first."""
    text = dedent(text).strip()
    if not text or not depth:
        return
    if text[0].isalpha():  # the usual case, which needs no parser to be loaded
        yield text.partition("\n")[0]
    if comments := _LEADING_COMMENTS.match(text):
        yield from _candidates(text[comments.end() :], depth - 1)
        yield from re.sub(r"<!--|-->|/\*+|\*/|//", "", comments[0]).split("\n")
    elif front := _FRONT_MATTER.match(text):
        fields = _fields(front[2])
        yield fields.get("title", "")
        yield from _candidates(text[front.end() :], depth - 1)
        yield from _from_data(fields, depth)
    elif parsed := _leading_json(text):
        data, rest = parsed
        yield from _candidates(rest, depth - 1)
        yield from _from_data(data, depth)
    else:
        yield from _from_markdown(text[:_CHARACTERS_PARSED], depth)


def _fields(front_matter: str) -> dict[str, str]:
    """The top-level texts of YAML or TOML. People's front matter is too often invalid to parse."""
    pairs = re.findall(r"(?m)^(\w+)[ \t]*[:=](.*(?:\n[ \t]+.*)*)", front_matter)
    values = ((key.lower(), " ".join(value.split()).lstrip(">|-+ ")) for key, value in pairs)
    return {key: re.sub(r"""^(["']+)(.*?)\1(?: #.*)?$""", r"\2", value) for key, value in values}


def _leading_json(text: str) -> tuple[object, str] | None:
    if re.match(r'\{|\[\s*[{"]', text):
        with suppress(ValueError, RecursionError):
            data, end = json.JSONDecoder(strict=False).raw_decode(text)
            return data, text[end:]
    return None


def _from_data(data: object, depth: int) -> Iterator[str]:
    """Breadth first: the values of keys that name a title, then any other text."""
    level, others = [data], list[str]()
    while level:
        tables = [item for item in level if isinstance(item, Mapping)]
        for table in tables:
            by_key = {key.lower(): value for key, value in table.items()}
            for value in map(by_key.get, _TITLE_KEYS):
                if isinstance(value, str):
                    yield from _candidates(value, depth - 1)
        others += (item for item in level if isinstance(item, str))
        level = [inner for item in level if isinstance(item, list) for inner in item]
        level += (value for table in tables for value in table.values())
    for value in sorted(others, key=lambda value: " " not in value):
        yield from _candidates(value, depth - 1)


def _from_markdown(text: str, depth: int) -> Iterator[str]:
    """Prose first, as a code block mostly holds an error or an example."""
    from markdown_it import MarkdownIt

    blocks = MarkdownIt().disable("inline").parse(text)
    for block in blocks:
        if block.type == "inline":
            yield from map(_without_markup, block.content.split("\n"))
        elif block.type == "html_block":
            yield from _candidates(re.sub(r"(?s)<!--.*?-->|<[^<>]*>", "", block.content), depth - 1)
    for block in blocks:
        if block.type in ("fence", "code_block"):
            yield from _candidates(block.content, depth - 1)


def _without_markup(line: str) -> str:
    """Only what cannot be code: `__init__` and `*.py` stay as they are."""
    line = re.sub(r"^\[[ xX]\] |^#+(?=[^\W\d])|!\[[^\]]*\]\([^)]*\)", "", line.strip())
    line = re.sub(r"(?<!\w)\[([^\]]*)\]\([^)]*\)", r"\1", line)
    return re.sub(r"^\*\*(.+?)\*\*", r"\1", line)
