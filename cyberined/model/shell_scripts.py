"""The command line that runs a project's shell command, and the scripts of a package.json."""

import json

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
