"""Prints the man page, from the program's own help: `make man` saves it."""

import tomllib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import typer

from cyberined.cli.main import build
from cyberined.model.options import OPTIONS

_PYPROJECT = Path(__file__).parents[2] / "pyproject.toml"

_INTRODUCTION = """\
.SH NAME
git-cyberine \\- hand a task to coding agents, and get back a checked merge
.SH SYNOPSIS
.B git cyberine
.I COMMAND
[\\fIARGUMENTS\\fR]
.SH DESCRIPTION
Agents work on the task in linked worktrees. What passes your check lands as one merge commit.
Runs are refs under refs/cyberine/, and plans and verdicts are notes.
\\fBrun \\-\\-each\\fR makes a backlog of a Markdown list: its items are ordered, and each
lands after what it builds on.
\\fBshow\\fR, \\fBwait\\fR, \\fBcancel\\fR and \\fBresume\\fR take its name.
\\fBcyberine\\fR is the same program, and \\fBcyberined\\fR [\\fIREPO\\fR...] is the daemon,
which runs the requests that are pushed to refs/cyberine/requests/*.
.SH COMMANDS"""

_END = """\
.SH EXIT STATUS
0: landed, nothing to land, or no landing was due. 1: failed or cancelled.
2: a wrong call or a bad setting. 3: a landing was held, or the user must choose.
.SH FILES
cyberine.toml in the main checkout, and $XDG_CONFIG_HOME/cyberine/cyberine.toml.
Logs and worktrees lie under $XDG_STATE_HOME/cyberine/."""


def _roff(text: str) -> str:
    return "\\&" + text.replace("\\", "\\e").replace("-", "\\-")


def _command(name: str, command: Any) -> Iterator[str]:
    arguments = [one for one in command.params if one.param_type_name == "argument"]
    usage = [one.metavar for one in arguments]
    yield from (f".SS {_roff(' '.join([name, *usage]))}", _roff(command.help))
    for option in (one for one in command.params if one not in arguments):
        value = "" if option.is_flag else f" {option.metavar}"
        yield from (".TP", f".B {_roff(', '.join([*option.opts, *option.secondary_opts]) + value)}")
        yield _roff(option.help)


def page() -> str:
    program: Any = typer.main.get_command(build())
    version = tomllib.loads(_PYPROJECT.read_text())["project"]["version"]
    lines = [f'.TH GIT-CYBERINE 1 "" "cyberine {version}"', _INTRODUCTION]
    for name, command in program.commands.items():
        lines += _command(name, command)
    lines.append(".SH ENVIRONMENT")
    for option in (option for option in OPTIONS if option.variable):
        lines += [".TP", f".B {option.variable}", f"Outranks the setting {option.setting}."]
    return "\n".join([*lines, _END, ""])


if __name__ == "__main__":
    print(page(), end="")
