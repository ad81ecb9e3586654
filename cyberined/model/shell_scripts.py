"""Shell commands and package.json scripts: looking into one, and the command line that runs one."""

import json
import re
import shlex
from collections.abc import Iterator, Sequence
from contextlib import suppress

# `sh -e` alone goes on after a failure within `a && b`, so each command is evaluated by itself.
# Lines make a whole command once they parse, unless a here-document would swallow one more.
_LINE_BY_LINE = r"""
_rest=$1 _command= _end='
'
shift
set -e
while [ -n "$_rest" ]; do
    _command=$_command${_rest%%"$_end"*}$_end _rest=${_rest#*"$_end"}
    if [ -n "$_rest" ]; then
        case $_command in *\\"$_end") continue ;; esac
        { sh -nc "$_command" && ! sh -nc "$_command)"; } 2>/dev/null || continue
    fi
    (exit "${_status:-0}") && :
    eval "$_command"
    _status=$? _command=
done
exit "${_status:-0}"
"""


def simple_commands(line: str) -> Iterator[list[str]]:
    """Yield the words of each command in a line, without redirections."""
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


def shell_command(script: str) -> list[str]:
    """Return the command line for a check or a setup. One of several lines stops at a failure."""
    if "\n" not in script:
        return ["sh", "-c", script]
    return ["sh", "-c", _LINE_BY_LINE, "sh", f"{script}\n"]


def scripts_in(package_json: bytes | None) -> dict[str, str]:
    """Read the scripts by name. A file that is missing or cannot be read has none."""
    text = (package_json or b"").decode("utf-8-sig", errors="replace")
    try:
        return {name: str(script) for name, script in json.loads(text)["scripts"].items()}
    except (ValueError, LookupError, TypeError, AttributeError):
        return {}


def recipe_lines(makefile: str, targets: Sequence[str]) -> list[str]:
    """Return what `make` runs for targets that are spelt out in a Makefile, prerequisites first."""
    rules = re.findall(
        r"(?m)^([\w./-]+) *::?(?!=)(.*)\n((?:\t.*\n?)*)", makefile.replace("\\\n", " ")
    )
    unvisited = {name: (before.split(), recipe) for name, before, recipe in rules}

    def lines_of(target: str) -> list[str]:
        before, recipe = unvisited.pop(target, ([], ""))
        own = (line.strip().lstrip("@-") for line in recipe.splitlines())
        return [*(line for one in before for line in lines_of(one)), *own]

    return [line for target in targets for line in lines_of(target)]
