"""Commands on the candidates of a contest."""

from typing import Annotated

from typer import Argument, Option

from cyberined.cli.output import answer
from cyberined.cli.wiring import AsJson, Id, Name, journal_of


async def pick(
    run: Id,
    name: Name,
    force: Annotated[bool, Option("--force", help="Even if it fails the check.")] = False,
    as_json: AsJson = False,
) -> int:
    """Choose a candidate yourself, and go on to the landing."""
    from cyberined.cli.foreground import act
    from cyberined.operations import manual

    journal = await journal_of(run)
    words = ["pick", journal.run.id, name, *(["--force"] if force else [])]
    return await act(
        journal, words, lambda: manual.pick(journal, name, force=force), as_json=as_json
    )


async def judge(run: Id, as_json: AsJson = False) -> int:
    """Have the judge choose, and go on to the landing."""
    from cyberined.cli.foreground import act
    from cyberined.operations.manual import ask_for

    journal = await journal_of(run)
    words = ["judge", journal.run.id]
    return await act(journal, words, lambda: ask_for(journal, "judge"), as_json=as_json)


async def synthesize(run: Id, as_json: AsJson = False) -> int:
    """Have the candidates blended, and go on to the landing."""
    from cyberined.cli.foreground import act
    from cyberined.operations.manual import ask_for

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
    from cyberined.cli.views.progress import progress
    from cyberined.operations import manual

    journal = await journal_of(run)
    async with progress(journal):
        candidate = await manual.tell(journal, name, text)
    words = f"{candidate.name}: {candidate.standing}. See `cyberine diff {journal.run.id}`."
    answer(as_json, candidate.model_dump(mode="json"), words)
    return 1 if candidate.unfinished else 0
