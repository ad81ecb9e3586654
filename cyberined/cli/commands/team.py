"""Commands for a shared box and for the shell."""

from enum import StrEnum
from typing import Annotated

from typer import Argument

from cyberined.cli.output import say, say_json
from cyberined.cli.wiring import AsJson, repository


class ServiceAction(StrEnum):
    INSTALL = "install"
    UNINSTALL = "uninstall"


class Shell(StrEnum):
    BASH = "bash"
    ZSH = "zsh"
    FISH = "fish"


async def sync(
    remote: Annotated[
        str | None, Argument(metavar="[REMOTE]", help="Default: the last used, or origin.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Fetch a remote's runs, results and notes, to read them here."""
    from cyberined.remote.sync import Remote
    from cyberined.text import count, some_of

    changed = await (await Remote.named(await repository(), remote)).sync()
    if as_json:
        say_json({"fetched": changed})
    else:
        say(f"fetched {count(len(changed), 'run')}: {some_of(changed)}" if changed else "no news")


async def service(
    action: Annotated[ServiceAction, Argument(metavar="install|uninstall", case_sensitive=False)],
) -> None:
    """Install or uninstall the daemon as a systemd user service."""
    from cyberined.daemon import installation

    async for line in installation.install() if action == "install" else installation.uninstall():
        say(line)


async def completion(
    shell: Annotated[Shell, Argument(metavar="bash|zsh|fish", case_sensitive=False)],
) -> None:
    """Print the script that completes `cyberine` and `git cyberine` in a shell."""
    from importlib.resources import files

    say(files("cyberined.cli").joinpath("completion", shell).read_text(encoding="utf-8"), end="")
