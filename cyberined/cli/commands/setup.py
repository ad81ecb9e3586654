"""Commands for getting started, and for keeping house."""

from typing import Annotated

from typer import Argument, Option

from cyberined.cli.output import answer, say, say_json
from cyberined.cli.wiring import AsJson, repository
from cyberined.errors import UsageError


async def init() -> None:
    """Set this repository up. Safe to repeat."""
    from cyberined.operations.initialisation import initialise

    async for line in initialise(await repository()):
        say(line)


async def doctor(
    quick: Annotated[bool, Option("--quick", help="Do not run the check.")] = False,
    as_json: AsJson = False,
) -> int:
    """Test all that a run needs, and say how to mend what is amiss."""
    from cyberined.cli.doctor.examination import examine_everything

    findings = []
    async for finding in examine_everything(run_check=not quick):
        findings.append(finding)
        if not as_json:
            say(finding.in_words())
    if as_json:
        say_json([finding._asdict() for finding in findings])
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

    from cyberined.model.settings import seconds_in
    from cyberined.operations.collect_garbage import collect_garbage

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
    answer(as_json, gone, words or "nothing to remove")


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
