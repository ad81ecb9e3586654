"""Looking into a shell line, without running it."""

import shlex
from collections.abc import Iterator
from contextlib import suppress


def simple_commands(line: str) -> Iterator[list[str]]:
    """The words between its operators. Where output is sent is left out."""
    lexer = shlex.shlex(line.replace("\n", " ; "), posix=True, punctuation_chars=True)
    lexer.whitespace_split = True
    words: list[str] = []
    with suppress(ValueError):  # an open quote: the shell will have its own say on that
        for word in lexer:
            if word in (">", ">>", ">&"):
                lexer.get_token()
                continue
            if word and set(word) <= set(lexer.punctuation_chars):
                yield words
                words = []
            else:
                words.append(word)
    yield words
