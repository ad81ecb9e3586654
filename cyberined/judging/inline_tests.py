"""Putting back the tests inside a source file, which no rule on paths can guard."""

import ast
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
_RUST_DOCTEST = re.compile(
    r"^[ \t]*//[/!] *```.*\n(?:[ \t]*//[/!].*\n)*?[ \t]*//[/!] *``` *\r?\n", re.M
)
_RUST_DOC_MARK = re.compile(r"^[ \t]*//[/!]", re.M)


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


def restore_rust_tests(old_text: str, new_text: str, files: FileEdits) -> str | None:
    text = _with_old_test_modules(old_text, new_text)
    old, new = (
        [_RUST_DOC_MARK.sub("///", one) for one in _RUST_DOCTEST.findall(side)]
        for side in (old_text, new_text)
    )
    # An example runs alike on any item. Where none is new, those that are gone show as missing.
    for number, example in enumerate(one for one in old if one not in new and set(new) - set(old)):
        text += f"\n{example}#[cfg(doctest)]\npub struct EarlierExample{number};\n"
    return None if text == new_text else text


def _with_old_test_modules(old_text: str, new_text: str) -> str:
    """Return the new source with the old version of each test module that it does more than add to.

    A module that is gone stays so, as its tests then show as missing.
    """
    old, text = _test_modules(old_text), new_text
    for name, module in reversed(_test_modules(new_text).items() if old else ()):
        was = old.get(name)
        if was and not _only_adds(_inside(old_text, was), _inside(new_text, module)):
            text = text[: module.start] + old_text[was.start : was.end] + text[module.end :]
    return text


def restore_doctests(old_text: str, new_text: str, files: FileEdits) -> str | None:
    """Return Python source with the old version of each docstring whose examples it has changed."""
    if ">>>" not in old_text or ">>>" not in new_text:
        return None
    try:
        old, new = (dict(_docstrings(ast.parse(text))) for text in (old_text, new_text))
        edited = [name for name in new if name in old and old[name].value != new[name].value]
        edited = [name for name in edited if _loses_examples(old[name], new[name])]
    except (SyntaxError, ValueError, RecursionError):  # the project's Python may be a later one
        return None
    old_lines, lines = old_text.split("\n"), new_text.split("\n")
    for name in sorted(edited, key=lambda name: -new[name].lineno):
        was, now = old[name], new[name]
        lines[now.lineno - 1 : now.end_lineno] = old_lines[was.lineno - 1 : was.end_lineno]
    return "\n".join(lines) if edited else None


def _docstrings(node: ast.AST, name: str = "") -> Iterator[tuple[str, ast.Constant]]:
    for child in ast.iter_child_nodes(node):
        if isinstance(child, ast.ClassDef | ast.FunctionDef | ast.AsyncFunctionDef):
            yield from _docstrings(child, f"{name}.{child.name}")
        elif isinstance(child, ast.Expr) and isinstance(child.value, ast.Constant):
            if ">>>" in str(child.value.value):
                yield name, child.value
        elif isinstance(child, ast.stmt):
            yield from _docstrings(child, name)


def _loses_examples(old: ast.Constant, new: ast.Constant) -> bool:
    import doctest  # it loads pdb and unittest, which only a changed docstring is worth

    before, after = (
        {
            (one.source, one.want, *one.options.items())
            for one in doctest.DocTestParser().get_examples(str(side.value))
        }
        for side in (old, new)
    )
    return not before <= after
