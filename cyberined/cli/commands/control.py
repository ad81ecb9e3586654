"""The commands that act on a run: land, undo, cancel, resume, pick, tell and the like."""

import os
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from cyberined.cli.common import AsJson, Id, Name, journal_of, repository
from cyberined.cli.output import print_result


async def wait(run: Id, as_json: AsJson = False) -> int:
    """Follow a run until it rests, and exit as `run` would."""
    from cyberined.cli.foreground import watch
    from cyberined.daemon.liveness import find_claimed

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
    from cyberined.api import control
    from cyberined.cli.foreground import act

    journal = await journal_of(run)
    options = control.LandOptions.of(
        force=force, take=take, message=message and "\n\n".join(message)
    )
    words = ["land", journal.run.id, *options.words()]
    return await act(journal, words, lambda: control.land(journal, options), as_json=as_json)


async def apply(run: Id, as_json: AsJson = False) -> None:
    """Put a result into your working tree, uncommitted."""
    from cyberined.api import control
    from cyberined.git.command import Git
    from cyberined.text import abbreviate_list, count

    journal = await journal_of(run)
    paths = await control.apply(journal, Git(Path.cwd()))
    applied = f"applied {count(len(paths), 'file')}, uncommitted: {abbreviate_list(paths)}"
    words = applied if paths else "nothing to apply: your files hold all of the result"
    print_result(as_json, {"id": journal.run.id, "applied": paths}, words)


async def undo(
    run: Id,
    force: Annotated[bool, Option("--force", help="Skip the check and the hooks.")] = False,
    as_json: AsJson = False,
) -> None:
    """Revert a landing with a new commit."""
    from cyberined.api import control
    from cyberined.cli.foreground import act

    journal = await journal_of(run)
    words = ["undo", journal.run.id, *(["--force"] if force else [])]
    await act(journal, words, lambda: control.undo(journal, force=force), as_json=as_json)


async def cancel(run: Id, as_json: AsJson = False) -> None:
    """Stop a run and its agents. All work so far is kept."""
    from cyberined.api import control
    from cyberined.cli.foreground import act
    from cyberined.lifecycle.admit import find_or_claim

    journal = await journal_of(run, find_or_claim)
    await act(journal, ["cancel", journal.run.id], lambda: control.cancel(journal), as_json=as_json)


async def repair() -> None:
    """Finish or take back a landing that a crash interrupted, and remove its locks."""
    from cyberined.api.damage import repair_interrupted

    await repair_interrupted(await repository())


async def resume(
    run: Id,
    check: Annotated[str | None, Option(metavar="CMD", help="Go on with this check.")] = None,
    budget: Annotated[str | None, Option(metavar="USD", help="The run's new total.")] = None,
    as_json: AsJson = False,
) -> int:
    """Go on with an interrupted run, or try a failed step again."""
    from cyberined.api import control
    from cyberined.cli.foreground import act
    from cyberined.lifecycle.admit import find_or_claim
    from cyberined.model.options import BUDGET, CHECK, from_variables
    from cyberined.model.settings import Settings

    journal = await journal_of(run, find_or_claim)
    check = from_variables(os.environ).get(CHECK) if check is None else check
    usd = Settings(**BUDGET.layer(budget, "--budget")).limits.budget_usd if budget else None
    if check is not None or usd:
        control.require_ours(journal)
    words = ["resume", journal.run.id]
    return await act(journal, words, lambda: control.resume(journal, check, usd), as_json=as_json)


async def pick(
    run: Id,
    name: Name,
    force: Annotated[bool, Option("--force", help="Even if it fails the check.")] = False,
    as_json: AsJson = False,
) -> int:
    """Choose a candidate yourself, and go on to the landing."""
    from cyberined.api import contest
    from cyberined.cli.foreground import act

    journal = await journal_of(run)
    words = ["pick", journal.run.id, name, *(["--force"] if force else [])]
    return await act(
        journal, words, lambda: contest.pick(journal, name, force=force), as_json=as_json
    )


async def judge(run: Id, as_json: AsJson = False) -> int:
    """Have the judge choose, and go on to the landing."""
    from cyberined.api.contest import ask_for
    from cyberined.cli.foreground import act

    journal = await journal_of(run)
    words = ["judge", journal.run.id]
    return await act(journal, words, lambda: ask_for(journal, "judge"), as_json=as_json)


async def synthesize(run: Id, as_json: AsJson = False) -> int:
    """Have the candidates blended, and go on to the landing."""
    from cyberined.api.contest import ask_for
    from cyberined.cli.foreground import act

    journal = await journal_of(run)
    words = ["synthesize", journal.run.id]
    return await act(journal, words, lambda: ask_for(journal, "synthesize"), as_json=as_json)


async def tell(
    run: Id,
    name: Name,
    text: Annotated[str, Argument(metavar="TEXT", help="The instruction.")],
    as_json: AsJson = False,
) -> int:
    """Give one competitor of a --manual run a further instruction."""
    from cyberined.api import contest
    from cyberined.cli.views.live import progress

    journal = await journal_of(run)
    async with progress(journal):
        candidate = await contest.tell(journal, name, text)
    words = f"{candidate.name}: {candidate.standing}. See `cyberine diff {journal.run.id}`."
    print_result(as_json, candidate.model_dump(mode="json"), words)
    return 1 if candidate.unfinished else 0
