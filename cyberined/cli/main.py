"""`cyberine`, which is also `git cyberine`."""

import os
from typing import Annotated

import typer

from cyberined.cli.commands import contest, control, look, setup, start, team
from cyberined.cli.wiring import command, launch

app = typer.Typer(
    name="cyberine",
    no_args_is_help=True,
    add_completion="_CYBERINE_COMPLETE" in os.environ,  # only to answer `completion`'s scripts
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)

for operation in (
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
    setup.init,
    setup.doctor,
    setup.demo,
    setup.gc,
    team.sync,
    team.service,
    team.completion,
):
    app.command()(command(operation))


def _print_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        print(f"cyberine {version('cyberine')}")
        raise typer.Exit


@app.callback()
def _cyberine(
    _version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    """Hand a task to coding agents, and get back a checked merge."""


def main() -> None:
    launch(app, "cyberined", "cyberine")
