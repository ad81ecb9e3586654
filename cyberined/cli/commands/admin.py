"""The commands that set up and maintain a repository or a machine."""

from enum import StrEnum
from typing import Annotated

from typer import Argument, Option

from cyberined.cli.common import AsJson, repository
from cyberined.cli.output import log_to_stderr, print_json, print_out, print_result
from cyberined.errors import UsageError


async def init() -> None:
    """Set this repository up. Safe to repeat."""
    from cyberined.api.init import initialise

    async for line in initialise(await repository()):
        print_out(line)


async def doctor(
    quick: Annotated[bool, Option("--quick", help="Do not run the check.")] = False,
    as_json: AsJson = False,
) -> int:
    """Test all that a run needs, and say how to fix what is amiss."""
    from cyberined.cli.doctor import examine_everything

    findings = []
    async for finding in examine_everything(run_check=not quick):
        findings.append(finding)
        if not as_json:
            print_out(finding.in_words())
    if as_json:
        print_json([finding._asdict() for finding in findings])
    return int(any(finding.status == "problem" for finding in findings))


async def gc(
    runs: Annotated[
        list[str] | None, Argument(metavar="[ID]...", help="Drop these runs, landed or not.")
    ] = None,
    older_than: Annotated[str, Option(metavar="14d", help="What counts as old.")] = "14d",
    unlanded: Annotated[
        bool, Option("--unlanded", help="Also drop old work that never landed.")
    ] = False,
    dry_run: Annotated[bool, Option("--dry-run", help="Only list what would go.")] = False,
    as_json: AsJson = False,
) -> None:
    """Free idle worktrees, old logs and old landed runs. Notes stay."""
    from datetime import timedelta

    from cyberined.api.gc import collect_garbage
    from cyberined.model.settings import seconds_in

    try:
        if older_than.strip().replace(".", "").isdigit() and float(older_than):
            raise ValueError  # days would be meant, and seconds would drop far too much
        age = timedelta(seconds=float(str(seconds_in(older_than))))
    except (ValueError, OverflowError):
        raise UsageError(
            f"--older-than is {older_than!r}", hint="Give it with a unit, as in 14d or 12h."
        ) from None
    going = collect_garbage(
        await repository(), runs or [], older_than=age, unlanded=unlanded, dry_run=dry_run
    )
    gone = [{"kind": kind, "name": name} async for kind, name in going]
    verb = "would remove" if dry_run else "removed"
    words = "\n".join(f"{verb} {one['kind']} {one['name']}" for one in gone)
    print_result(as_json, gone, words or "nothing to remove")


async def demo(
    mode: Annotated[
        str | None, Option("--mode", metavar="MODE", help="Show only this mode.")
    ] = None,
    fleet: Annotated[
        str | None, Option(metavar="A,B", help="Use real agents, which costs money.")
    ] = None,
) -> int:
    """Watch real runs on a small sample repository. Needs no agent and no key."""
    from cyberined.cli.demo.tour import tour

    return await tour(mode, fleet)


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
    from cyberined.api.remote import Remote
    from cyberined.text import abbreviate_list, count

    changed = await (await Remote.named(await repository(), remote)).sync()
    words = (
        f"fetched {count(len(changed), 'run')}: {abbreviate_list(changed)}"
        if changed
        else "no news"
    )
    print_result(as_json, {"fetched": changed}, words)


async def service(
    action: Annotated[ServiceAction, Argument(metavar="install|uninstall", case_sensitive=False)],
    worker: Annotated[bool, Option("--worker", help="A worker, in place of the daemon.")] = False,
) -> None:
    """Install or uninstall the daemon as a systemd user service."""
    from cyberined.daemon.systemd_unit import DAEMON, WORKER

    unit = WORKER if worker else DAEMON
    async for line in unit.install() if action == "install" else unit.uninstall():
        print_out(line)


async def worker(
    name: Annotated[
        str | None,
        Option("--name", metavar="NAME", help="As `agents` shows it. Default: HOST:PID."),
    ] = None,
) -> None:
    """Run the jobs and checks that drivers send through Temporal. Stays in the foreground."""
    from cyberined.daemon.main import run_worker

    log_to_stderr()
    await run_worker(name)


async def completion(
    shell: Annotated[Shell, Argument(metavar="bash|zsh|fish", case_sensitive=False)],
) -> None:
    """Print the script that completes `cyberine` and `git cyberine` in a shell."""
    from importlib.resources import files

    print_out(
        files("cyberined.cli").joinpath("completion", shell).read_text(encoding="utf-8"), end=""
    )
