"""`cyberine`, which is also `git cyberine`."""

import os
from typing import Annotated

import typer

from cyberined.cli.commands import admin, control, inspect, run
from cyberined.cli.common import StrictCommand, command, launch

_COMMANDS = (
    run.run,
    inspect.status,
    inspect.show,
    inspect.logs,
    inspect.diff,
    inspect.agents,
    inspect.stats,
    control.wait,
    control.pick,
    control.judge,
    control.synthesize,
    control.tell,
    control.land,
    control.apply,
    control.undo,
    control.cancel,
    control.resume,
    control.repair,
    admin.init,
    admin.doctor,
    admin.demo,
    admin.gc,
    admin.sync,
    admin.service,
    admin.worker,
    admin.completion,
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


def build() -> typer.Typer:
    app = typer.Typer(
        name="cyberine",
        no_args_is_help=True,
        add_completion="_CYBERINE_COMPLETE" in os.environ,  # only to answer `completion`'s scripts
        rich_markup_mode=None,
        pretty_exceptions_enable=False,
        context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
    )
    app.callback()(_cyberine)
    for operation in _COMMANDS:
        app.command(cls=StrictCommand)(command(operation))
    return app


def main() -> None:
    launch(build(), "cyberined", "cyberine")
