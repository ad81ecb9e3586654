"""Commands for other machines and for the shell."""

from enum import StrEnum
from typing import Annotated

from typer import Argument, Option

from cyberined.cli.output import answer, log_to_stderr, say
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
    words = f"fetched {count(len(changed), 'run')}: {some_of(changed)}" if changed else "no news"
    answer(as_json, {"fetched": changed}, words)


async def service(
    action: Annotated[ServiceAction, Argument(metavar="install|uninstall", case_sensitive=False)],
    worker: Annotated[bool, Option("--worker", help="A worker, in place of the daemon.")] = False,
) -> None:
    """Install or uninstall the daemon as a systemd user service."""
    from cyberined.daemon.installation import DAEMON, WORKER

    unit = WORKER if worker else DAEMON
    async for line in unit.install() if action == "install" else unit.uninstall():
        say(line)


async def worker(
    name: Annotated[
        str | None,
        Option("--name", metavar="NAME", help="As `agents` shows it. Default: HOST:PID."),
    ] = None,
) -> None:
    """Run the jobs and checks that drivers send through Temporal. Stays in the foreground."""
    from cyberined.daemon.worker import run_worker

    log_to_stderr()
    await run_worker(name)


async def completion(
    shell: Annotated[Shell, Argument(metavar="bash|zsh|fish", case_sensitive=False)],
) -> None:
    """Print the script that completes `cyberine` and `git cyberine` in a shell."""
    from importlib.resources import files

    say(files("cyberined.cli").joinpath("completion", shell).read_text(encoding="utf-8"), end="")
