"""The command line of `cyberined`, the daemon."""

from pathlib import Path
from typing import Annotated

import typer

from cyberined.cli.main import VersionFlag, command, launch
from cyberined.cli.output import log_to_stderr
from cyberined.daemon.main import run_daemon

app = typer.Typer(
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)


@app.command()
@command
async def cyberined(
    repositories: Annotated[
        list[Path] | None,
        typer.Argument(metavar="[REPO]...", help="Default: all that `cyberine init` registered."),
    ] = None,
    until_idle: Annotated[
        bool, typer.Option("--until-idle", help="Exit once there is nothing left to do.")
    ] = False,
    _version: VersionFlag = False,
) -> None:
    """Run the requests that are pushed to refs/cyberine/requests/*. Stays in the foreground."""
    log_to_stderr()
    await run_daemon([path.resolve() for path in repositories or []], until_idle=until_idle)


def main() -> None:
    launch(app, "cyberined.cli.daemon", "cyberined")


if __name__ == "__main__":
    main()
