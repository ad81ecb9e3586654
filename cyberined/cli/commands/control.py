"""Commands on a run as a whole."""

import os
from pathlib import Path
from typing import Annotated

from typer import Option

from cyberined.cli.output import answer
from cyberined.cli.wiring import AsJson, Id, journal_of, repository


async def wait(run: Id, as_json: AsJson = False) -> int:
    """Follow a run until it rests, and exit as `run` would."""
    from cyberined.cli.foreground import watch
    from cyberined.daemon.waiting import find_claimed

    return await watch(await journal_of(run, find_claimed), as_json=as_json)


async def land(
    run: Id,
    message: Annotated[
        list[str] | None,
        Option("-m", "--message", metavar="TEXT", help="The commit's message; each a paragraph."),
    ] = None,
    take: Annotated[
        str | None,
        Option(metavar="WHICH", help="Of the files left out: ignored (the default), all or none."),
    ] = None,
    force: Annotated[
        bool, Option("--force", help="Skip the check and the hooks; the verdict says so.")
    ] = False,
    as_json: AsJson = False,
) -> int:
    """Merge a result with its target, check the merge, and land it."""
    from cyberined.cli.foreground import act
    from cyberined.operations import control

    journal = await journal_of(run)
    options = control.LandOptions.of(
        force=force, take=take, message=message and "\n\n".join(message)
    )
    words = ["land", journal.run.id, *options.words()]
    return await act(journal, words, lambda: control.land(journal, options), as_json=as_json)


async def apply(run: Id, as_json: AsJson = False) -> None:
    """Put a result into your working tree, uncommitted."""
    from cyberined.git.command import Git
    from cyberined.operations import apply
    from cyberined.text import count, some_of

    journal = await journal_of(run)
    paths = await apply.apply(journal, Git(Path.cwd()))
    applied = f"applied {count(len(paths), 'file')}, uncommitted: {some_of(paths)}"
    words = applied if paths else "nothing to apply: your files hold all of the result"
    answer(as_json, {"id": journal.run.id, "applied": paths}, words)


async def undo(
    run: Id,
    force: Annotated[bool, Option("--force", help="Skip the check and the hooks.")] = False,
    as_json: AsJson = False,
) -> None:
    """Revert a landing with a new commit."""
    from cyberined.cli.foreground import act
    from cyberined.operations import control

    journal = await journal_of(run)
    words = ["undo", journal.run.id, *(["--force"] if force else [])]
    await act(journal, words, lambda: control.undo(journal, force=force), as_json=as_json)


async def cancel(run: Id, as_json: AsJson = False) -> None:
    """Stop a run and its agents. All work so far is kept."""
    from cyberined.cli.foreground import act
    from cyberined.operations import control
    from cyberined.operations.claims import find_or_claim

    journal = await journal_of(run, find_or_claim)
    await act(journal, ["cancel", journal.run.id], lambda: control.cancel(journal), as_json=as_json)


async def repair() -> None:
    """Finish or take back a landing that a crash interrupted, and remove its locks."""
    from cyberined.operations.damage import repair_interrupted

    await repair_interrupted(await repository())


async def resume(
    run: Id,
    check: Annotated[str | None, Option(metavar="CMD", help="Go on with this check.")] = None,
    budget: Annotated[str | None, Option(metavar="USD", help="The run's new total.")] = None,
    as_json: AsJson = False,
) -> int:
    """Go on with an interrupted run, or try a failed step again."""
    from cyberined.cli.foreground import act
    from cyberined.model.options import BUDGET, CHECK, from_variables
    from cyberined.model.settings import Settings
    from cyberined.operations import control
    from cyberined.operations.claims import find_or_claim

    journal = await journal_of(run, find_or_claim)
    check = from_variables(os.environ).get(CHECK) if check is None else check
    usd = Settings(**BUDGET.layer(budget, "--budget")).limits.budget_usd if budget else None
    if check is not None or usd:
        control.require_ours(journal)
    words = ["resume", journal.run.id]
    return await act(journal, words, lambda: control.resume(journal, check, usd), as_json=as_json)
