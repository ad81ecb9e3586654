"""The command line that runs a project's shell command, and the scripts of a package.json."""

import json

SHELL_CANNOT_RUN = (126, 127)
"""The exit codes of a shell that did not find a program, or could not start it."""

# Without `pipefail`, `tests | tail` passes whatever the tests do. So a shell that lacks the option
# is given no pipeline. The arguments are a program, the script, and a word if that has a pipe.
_CHOOSE_A_SHELL = r"""
command -v bash >/dev/null && exec bash --norc -o pipefail -c "$1" bash "$2"
(set -o pipefail) 2>/dev/null && exec sh -o pipefail -c "$1" sh "$2"
[ -z "$3" ] && exec sh -c "$1" sh "$2"
echo "bash: not found. Install it: this sh cannot tell whether a command before a | failed." >&2
exit 127
"""
# SIGPIPE is a failure, as in `tests | head` it ends the tests. Only `yes` has no other end.
_PRELUDE = r"""
yes() { command yes "$@" || :; }
trap '[ $? != 141 ] || echo "Exit code 141: a program such as head or grep -q has closed" \
    "a pipe early, which fails the pipeline. Use tail, or grep without -q." >&2' EXIT
"""
_ONE_LINE = '_command=$1; shift; eval "$_command"'
# `set -e` alone goes on after a failure within `a && b`, so each command is evaluated by itself.
# Lines make a whole command once they parse, unless a here-document would swallow one more.
_LINE_BY_LINE = r"""
_shell=${BASH:-sh} _rest=$1 _command= _end='
'
shift
set -e
while [ -n "$_rest" ]; do
    _command=$_command${_rest%%"$_end"*}$_end _rest=${_rest#*"$_end"}
    if [ -n "$_rest" ]; then
        case $_command in *\\"$_end") continue ;; esac
        { "$_shell" -nc "$_command" && ! "$_shell" -nc "$_command)"; } 2>/dev/null || continue
    fi
    (exit "${_status:-0}") && :
    eval "$_command"
    _status=$? _command=
done
exit "${_status:-0}"
"""


def shell_command(script: str) -> list[str]:
    """Return the command line for one of the project's commands, such as the check.

    A pipeline fails if any part of it does, and a script of several lines stops at a failure.
    """
    program, text = (_LINE_BY_LINE, f"{script}\n") if "\n" in script else (_ONE_LINE, script)
    pipe = "pipe" if "|" in script.replace("||", "") else ""
    return ["sh", "-c", _CHOOSE_A_SHELL, "sh", _PRELUDE + program, text, pipe]


def scripts_in(package_json: bytes | None) -> dict[str, str]:
    """Read the scripts by name. A file that is missing or cannot be read has none."""
    text = (package_json or b"").decode("utf-8-sig", errors="replace")
    try:
        return {name: str(script) for name, script in json.loads(text)["scripts"].items()}
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
        return {}
