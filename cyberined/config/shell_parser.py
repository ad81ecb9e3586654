"""Reading shell text, for what `init` writes down and `doctor` suggests. No run depends on it."""

import re
import shlex
from collections.abc import Iterator
from itertools import dropwhile, groupby
from typing import NamedTuple

_TOKEN = re.compile(
    r"""(?P<blank>[ \t]+|\\\n|\#[^\n]*)
    |(?P<redirection>\d*>>?&?|<)
    |(?P<word>(?:[^ \t\n'"\\;&|<>()`]|\\.|'[^']*'|"(?:[^"\\]|\\.)*")+)
    |(?P<operator>&&|\|\||.)""",
    re.VERBOSE | re.DOTALL,
)
_KEYWORDS = frozenset(
    {"if", "for", "while", "until", "case", "select", "function", "{", "!", "[[", "coproc"}
    | {"eval", "exec", "exit", "trap"}
)
_WRAPPER = re.compile(r"(?s)\w+=.*|env|cross-env|time|xvfb-run|npx")
# In these, an operator may be part of a word or of a document.
_NESTED_TEXT = re.compile(r"<<|`|\$'|\$\[|\$\((?![\w -]*\))|\$\{(?!\w+\})")


class Step(NamedTuple):
    """One link of `a && b`, or one line: a command, a pipeline or a subshell."""

    text: str
    words: list[str]
    """The words with their quotes. Empty unless the step is one command with no redirection."""


def simple_commands(text: str) -> Iterator[list[str]]:
    """Yield the words of every command in any text, without quotes and redirections."""
    for is_operator, tokens in groupby(_tokens(text), lambda one: one.lastgroup == "operator"):
        words, is_target = [], False
        for token in () if is_operator else tokens:
            if token.lastgroup == "word" and not is_target:
                words.append(unquoted(token[0]))
            is_target = token.lastgroup == "redirection"
        if words:
            yield words


def programs_run_by(text: str) -> Iterator[list[str]]:
    """Yield the words of every command, less the assignments and wrappers before its program."""
    commands = (list(dropwhile(_WRAPPER.fullmatch, words)) for words in simple_commands(text))
    return filter(None, commands)


def steps(text: str) -> list[Step]:
    """Split commands that run in turn until one fails. Return none for any other control flow."""
    groups: list[list[re.Match[str]]] = [[]]
    depth = 0
    for token in _tokens(text):
        depth += (token[0] == "(") - (token[0] == ")")
        is_unknown = token.lastgroup == "operator" and token[0] not in ("&&", "\n", "|", "(", ")")
        if is_unknown or depth < 0:
            return []
        if depth or token[0] not in ("&&", "\n"):
            groups[-1].append(token)
        else:
            groups.append([])
    groups = list(filter(None, groups))
    is_open = any(group[0][0] in _KEYWORDS or group[-1][0] == "|" for group in groups)
    if depth or is_open or _NESTED_TEXT.search(text):
        return []
    return [
        Step(
            text[group[0].start() : group[-1].end()],
            [token[0] for token in group] if all(token["word"] for token in group) else [],
        )
        for group in groups
    ]


def unquoted(word: str) -> str:
    return " ".join(shlex.split(word))


def _tokens(text: str) -> Iterator[re.Match[str]]:
    return (token for token in _TOKEN.finditer(text) if token.lastgroup != "blank")
