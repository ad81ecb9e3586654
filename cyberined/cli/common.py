"""What all commands share: common parameters, strict option parsing and the error handler."""

import copy
import functools
import re
import sys
from collections.abc import Awaitable, Callable, Coroutine
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer.core import TyperCommand, TyperOption

from cyberined.cli.output import print_error
from cyberined.errors import CyberineError, conflicting_values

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
            code = print_error(error)
        except BrokenPipeError:
            raise  # typer ends quietly on it
        except OSError as error:
            code = print_error(CyberineError(str(error), hint="Fix that, then try again."))
        raise typer.Exit(code or 0)

    return run


def launch(app: typer.Typer, module: str, name: str) -> None:
    if sys.getfilesystemencoding() != "utf-8":
        from cyberined.system.process import restart_in_utf8

        restart_in_utf8(module)
    app(prog_name=name)


async def repository() -> "Repository":
    from cyberined.git.repository import Repository

    return await Repository.discover(Path.cwd())


async def journal_of(
    prefix: str | None, find: "Callable[[Repository, str], Awaitable[Journal]] | None" = None
) -> "Journal":
    """The run here, or else in the remote that was last used."""
    from cyberined.runs.lookup import NoSuchRunError, find_run

    repo = await repository()
    try:
        return await (find(repo, prefix) if find and prefix else find_run(repo, prefix))
    except NoSuchRunError:
        from cyberined.api.remote import Remote, find_there

        if prefix and (remote := Remote.latest(repo)):
            return await find_there(remote, prefix)
        raise


class StrictCommand(TyperCommand):
    """Refuses an option that is given two values, where typer would keep the last in silence."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        args = self._with_text_as_argument(args)
        if not ctx.resilient_parsing:
            self._refuse_conflicts(ctx, args)
        return super().parse_args(ctx, args)

    @property
    def _options(self) -> list[TyperOption]:
        return [param for param in self.params if isinstance(param, TyperOption)]

    def _refuse_conflicts(self, ctx: Any, args: list[str]) -> None:
        collecting = copy.copy(self)
        collecting.params = [copy.copy(param) for param in self.params]
        for option in collecting._options:
            option.multiple = True
        given, _, _ = collecting.make_parser(ctx).parse_args(list(args))
        for option in self._options:
            values = list(dict.fromkeys(given.get(option.name or "", ())))
            if len(values) > 1 and not option.multiple:
                if option.is_flag:
                    values = [option.opts[0], option.secondary_opts[0]]
                raise typer.Exit(print_error(conflicting_values(option.opts[-1], *values[:2])))

    def _with_text_as_argument(self, args: list[str]) -> list[str]:
        """Move a text that starts with front matter or a list's dash behind `--`."""
        take_values = {name for one in self._options if not one.is_flag for name in one.opts}
        for at, arg in enumerate([] if "--" in args else args):
            if re.match(r"-+\s", arg) and not (at and args[at - 1] in take_values):
                return [*args[:at], *args[at + 1 :], "--", arg]
        return args
