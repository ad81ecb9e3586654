"""`cyberine`, which is also `git cyberine`."""

import os
import sys
from typing import Annotated

import typer

from cyberined.cli.commands import contest, control, look, setup, start, team
from cyberined.cli.parsing import StrictCommand
from cyberined.cli.wiring import command, launch

_COMMANDS = (
    start.run,
    look.status,
    look.show,
    look.logs,
    look.diff,
    look.agents,
    look.stats,
    control.wait,
    contest.pick,
    contest.judge,
    contest.synthesize,
    contest.tell,
    control.land,
    control.apply,
    control.undo,
    control.cancel,
    control.resume,
    control.repair,
    setup.init,
    setup.doctor,
    setup.demo,
    setup.gc,
    team.sync,
    team.service,
    team.worker,
    team.completion,
)


def _print_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        print(f"cyberine {version('cyberine')}")
        raise typer.Exit


def _cyberine(
    _version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    """Hand a task to coding agents, and get back a checked merge."""


def build(only: str | None = None) -> typer.Typer:
    """Typer takes a while over each command, so it is given just the one that is called for."""
    app = typer.Typer(
        name="cyberine",
        no_args_is_help=True,
        add_completion="_CYBERINE_COMPLETE" in os.environ,  # only to answer `completion`'s scripts
        rich_markup_mode=None,
        pretty_exceptions_enable=False,
        context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
    )
    app.callback()(_cyberine)
    for operation in [one for one in _COMMANDS if one.__name__ == only] or _COMMANDS:
        app.command(cls=StrictCommand)(command(operation))
    return app


def main() -> None:
    launch(build(*sys.argv[1:2]), "cyberined", "cyberine")
