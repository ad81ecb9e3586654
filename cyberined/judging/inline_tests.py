"""Putting back the test modules of a Rust source file, which no rule on paths can guard."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from cyberined.judging.build_scripts import FileEdits

_TOKEN = re.compile(
    r"""(?P<comment>//.*|/\*[\s\S]*?\*/)|b?r(?P<marks>#*)"[\s\S]*?"(?P=marks)"""
    r"""|b?"(?:\\[\s\S]|[^"\\])*"|b?'(?:\\.[^']*|[^'\\])'|\w+|\S"""
)
_TEST_MODULE = re.compile(
    r"# \[ cfg \( (?:all \( )?test\b[^]]*\] (?:# \[[^]]*\] )*(?:pub )?mod (\w+) \{"
)
_DEFINITION = re.compile(r"\b(?:fn|struct|enum|const|static|type|mod|macro_rules !|as) (\w+)")


class _Item(NamedTuple):
    start: int
    end: int
    code: str
    """Its tokens, joined by spaces."""


def _items(text: str, start: int, end: int) -> Iterator[_Item]:
    """Yield the outermost items, each with its attributes."""
    tokens: list[re.Match[str]] = []
    depth = 0
    for token in _TOKEN.finditer(text, start, end):
        if token["comment"]:
            continue
        tokens.append(token)
        depth += (token[0] in ("(", "[", "{")) - (token[0] in (")", "]", "}"))
        if depth <= 0 and token[0] in ("}", ";"):
            yield _Item(tokens[0].start(), token.end(), " ".join(one[0] for one in tokens))
            tokens, depth = [], 0


def _test_modules(text: str) -> dict[str, _Item]:
    found = ((_TEST_MODULE.match(item.code), item) for item in _items(text, 0, len(text)))
    return {match[1]: item for match, item in found if match}


def _inside(text: str, module: _Item) -> set[str]:
    items = _items(text, text.index("{", module.start) + 1, module.end - 1)
    return {item.code for item in items} - {";"}


def _only_adds(old: set[str], new: set[str]) -> bool:
    if not all(item.startswith("use ") for item in old - new):
        return False
    # A new helper could take the place of what the old tests call.
    helpers = (
        _DEFINITION.search(item) for item in new - old if not re.match(r"# \[[^]]*test \]", item)
    )
    return {word for item in old for word in item.split()}.isdisjoint(
        one[1] for one in helpers if one
    )


def restore_test_modules(old_text: str, new_text: str, files: FileEdits) -> str | None:
    """Return the new source with the old version of each test module that it does more than add to.

    A module that is gone stays so, as its tests then show as missing.
    """
    old, text = _test_modules(old_text), new_text
    for name, module in reversed(_test_modules(new_text).items() if old else ()):
        was = old.get(name)
        if was and not _only_adds(_inside(old_text, was), _inside(new_text, module)):
            text = text[: module.start] + old_text[was.start : was.end] + text[module.end :]
    return None if text == new_text else text
