"""`cyberine`, which is also `git cyberine`: strict option parsing, and the error handler."""

import copy
import functools
import os
import re
import sys
from collections.abc import Callable, Coroutine
from typing import Annotated, Any

import typer
from typer.core import TyperCommand, TyperOption

from cyberined.cli.commands import COMMANDS
from cyberined.cli.output import print_error
from cyberined.cli.reading_commands import READING_COMMANDS
from cyberined.cli.setup_commands import SETUP_COMMANDS
from cyberined.cli.web_command import web
from cyberined.errors import CyberineError, conflicting_values
from cyberined.system.interpreter import collect_garbage_less_often, run_event_loop


def command(operation: Callable[..., Coroutine[Any, Any, int | None]]) -> Callable[..., None]:
    """Make a command of a coroutine that returns its exit code."""

    @functools.wraps(operation)
    def run(**arguments: object) -> None:
        try:
            code = run_event_loop(operation(**arguments))
        except CyberineError as error:
            code = print_error(error)
        except BrokenPipeError:
            raise  # typer ends quietly on it
        except OSError as error:
            code = print_error(CyberineError(str(error), hint="Fix that, then try again."))
        raise typer.Exit(code or 0)

    return run


def launch(app: typer.Typer, module: str, name: str) -> None:
    if sys.getfilesystemencoding() != "utf-8":  # git's texts are UTF-8 in any locale
        from cyberined.system.process import restart  # seldom needed

        restart(module)  # in UTF-8 mode
    collect_garbage_less_often()
    app(prog_name=name)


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


def _print_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version  # slow to import

        print(f"cyberine {version('cyberine')}")
        raise typer.Exit


VersionFlag = Annotated[
    bool, typer.Option("--version", callback=_print_version, help="Print the version.")
]


def _cyberine(_version: VersionFlag = False) -> None:
    """Hand a task to coding agents, and get back a checked merge."""


def build(wanted: str | None = None) -> typer.Typer:
    """Return the program, with just the wanted command if it has one of that name."""
    app = typer.Typer(
        name="cyberine",
        no_args_is_help=True,
        add_completion="_CYBERINE_COMPLETE" in os.environ,  # only to answer `completion`'s scripts
        rich_markup_mode=None,
        pretty_exceptions_enable=False,
        context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
    )
    app.callback()(_cyberine)
    operations = (*COMMANDS, *READING_COMMANDS, web, *SETUP_COMMANDS)
    for operation in [one for one in operations if one.__name__ == wanted] or operations:
        app.command(cls=StrictCommand)(command(operation))
    return app


def main() -> None:
    launch(build(*sys.argv[1:2]), "cyberined", "cyberine")
