"""The commands that set cyberine up and look after it."""

from datetime import timedelta
from enum import StrEnum
from importlib.resources import files
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import cyberined
from cyberined.cli.arguments import AsJson, InstallOrUninstall, Text
from cyberined.cli.output import log_to_stderr, print_json, print_out, print_result
from cyberined.errors import UsageError
from cyberined.lazy import lazy_imports

with lazy_imports():  # `--help` needs none of these
    from cyberined.cli.demo import main as demo_main
    from cyberined.daemon import main as daemon_main
    from cyberined.daemon import user_service
    from cyberined.model import settings


async def repair() -> None:
    """Finish or take back a landing that a crash interrupted, and remove its locks."""
    await (await cyberined.Client.open()).repair()


async def init(
    upstream: Annotated[
        Text, Option(metavar="REMOTE", help="Start runs from this remote, and push each landing.")
    ] = None,
    no_upstream: Annotated[bool, Option("--no-upstream", help="Stop following it.")] = False,
    adopt: Annotated[
        bool, Option("--adopt", help="In a mirror clone: take over the original's runs.")
    ] = False,
    force: Annotated[
        bool, Option("--force", help="Adopt them although the original may still be there.")
    ] = False,
    undo: Annotated[
        bool, Option("--undo", help="Take back what `init` did. Runs and notes stay.")
    ] = False,
) -> None:
    """Set this repository up. Safe to repeat."""
    if upstream is not None and no_upstream:
        raise UsageError("--upstream and --no-upstream contradict each other", hint="Drop one.")
    if undo and (upstream is not None or no_upstream or adopt):
        raise UsageError("--undo takes no other option", hint="Give it alone.")
    if force and not adopt:
        raise UsageError("--force is for --adopt", hint="Add that, or drop it.")
    client = await cyberined.Client.open()
    if adopt:
        async for line in client.adopt(force=force):
            print_out(line)
    if upstream is not None or no_upstream:
        print_out(await client.set_upstream(upstream))
    async for line in client.undo_init() if undo else client.init():
        print_out(line)


async def doctor(
    quick: Annotated[bool, Option("--quick", help="Do not run the check.")] = False,
    as_json: AsJson = False,
) -> int:
    """Test all that a run needs, and say how to fix what is wrong."""
    findings = []
    async for finding in cyberined.Client.doctor(Path.cwd(), run_check=not quick):
        findings.append(finding)
        if not as_json:
            print_out(finding.in_words())
    if as_json:
        print_json([finding._asdict() for finding in findings])
    return int(any(finding.status == "problem" for finding in findings))


async def demo(
    mode: Annotated[Text, Option("--mode", metavar="MODE", help="Show only this mode.")] = None,
    fleet: Annotated[
        Text, Option(metavar="A,B", help="Use real agents, which costs money.")
    ] = None,
    keep: Annotated[
        bool, Option("--keep", help="Leave runs in every state, to try `inbox` and `web` on.")
    ] = False,
) -> int:
    """Watch real runs on a small sample repository. Needs no agent and no key."""
    return await demo_main.run_demo(mode, fleet, keep=keep)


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
    try:
        if older_than.strip().replace(".", "").isdigit() and float(older_than):
            raise ValueError  # days would be meant, and seconds would drop far too much
        age = timedelta(seconds=float(str(settings.seconds_in(older_than))))
    except (ValueError, OverflowError):
        raise UsageError(
            f"--older-than is {older_than!r}", hint="Give it with a unit, as in 14d or 12h."
        ) from None
    going = (await cyberined.Client.open()).gc(runs or [], age, unlanded=unlanded, dry_run=dry_run)
    gone = [{"kind": kind, "name": name} async for kind, name in going]
    verb = "would remove" if dry_run else "removed"
    words = "\n".join(f"{verb} {one['kind']} {one['name']}" for one in gone)
    print_result(as_json, gone, words or "nothing to remove")


async def service(
    action: InstallOrUninstall,
    worker: Annotated[bool, Option("--worker", help="A worker, in place of the daemon.")] = False,
) -> None:
    """Install or uninstall the daemon as your service, under systemd or launchd."""
    unit = user_service.user_service(is_worker=worker)
    async for line in unit.install() if action == "install" else unit.uninstall():
        print_out(line)


async def worker(
    name: Annotated[
        Text, Option("--name", metavar="NAME", help="As `agents` shows it. Default: HOST:PID.")
    ] = None,
) -> None:
    """Run the jobs and checks that drivers send through Temporal. Stays in the foreground."""
    log_to_stderr()
    await daemon_main.run_worker(name)


class Shell(StrEnum):
    BASH = "bash"
    ZSH = "zsh"
    FISH = "fish"


async def completion(
    shell: Annotated[Shell, Argument(metavar="bash|zsh|fish", case_sensitive=False)],
) -> None:
    """Print the script that completes `cyberine` and `git cyberine` in a shell."""
    print_out(files("cyberined.cli").joinpath("completion", shell).read_text("utf-8"), end="")


SETUP_COMMANDS = (init, doctor, demo, gc, repair, service, worker, completion)
