"""What all commands share: their common parameters, and the one place where errors are handled."""

import functools
import gc
import sys
from collections.abc import Awaitable, Callable, Coroutine
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from cyberined.cli.output import complain
from cyberined.errors import CyberineError

if TYPE_CHECKING:
    from cyberined.git.repository import Repository
    from cyberined.runs.journal import Journal


def _run_ids(incomplete: str) -> list[str]:
    import asyncio

    from cyberined.model.names import RUNS

    async def listed() -> list[str]:
        return [ref.removeprefix(RUNS) for ref in await (await repository()).refs(RUNS)]

    try:
        return [run_id for run_id in asyncio.run(listed()) if run_id.startswith(incomplete)]
    except CyberineError:
        return []


_ID_HELP = "A run's id, or any unique start of it."
Id = Annotated[str, typer.Argument(metavar="ID", help=_ID_HELP, autocompletion=_run_ids)]
OptionalId = Annotated[
    str | None,
    typer.Argument(
        metavar="[ID]", help=f"{_ID_HELP} Default: the latest.", autocompletion=_run_ids
    ),
]
Name = Annotated[str, typer.Argument(metavar="NAME", help="A candidate, as `show` lists it.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]


def command(operation: Callable[..., Coroutine[Any, Any, int | None]]) -> Callable[..., None]:
    """Make a command of a coroutine that returns its exit code."""

    @functools.wraps(operation)
    def run(**arguments: object) -> None:
        import asyncio

        try:
            code = asyncio.run(operation(**arguments))
        except CyberineError as error:
            code = complain(error)
        except BrokenPipeError:
            raise  # typer ends quietly on it
        except OSError as error:
            code = complain(CyberineError(str(error), hint="Mend that, then try again."))
        raise typer.Exit(code or 0)

    return run


def launch(app: typer.Typer, module: str, name: str) -> None:
    if sys.getfilesystemencoding() != "utf-8":
        from cyberined.system.process import restart_in_utf8

        restart_in_utf8(module)
    try:
        app(prog_name=name)
    finally:
        gc.freeze()  # a last collection on the way out would only cost time


async def repository() -> "Repository":
    from cyberined.git.repository import Repository

    return await Repository.discover(Path.cwd())


async def journal_of(
    prefix: str | None, find: "Callable[[Repository, str], Awaitable[Journal]] | None" = None
) -> "Journal":
    """The run here, or else in the remote that was last used."""
    from cyberined.operations.lookup import NoSuchRunError, find_run

    repo = await repository()
    try:
        return await (find(repo, prefix) if find and prefix else find_run(repo, prefix))
    except NoSuchRunError:
        from cyberined.remote.client import find_there
        from cyberined.remote.sync import Remote

        if prefix and (remote := Remote.latest(repo)):
            return await find_there(remote, prefix)
        raise
