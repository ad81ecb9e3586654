"""Reading a command's arguments more carefully than typer does by itself."""

import copy
import re
from typing import Any

import typer
from typer.core import TyperCommand, TyperOption

from cyberined.cli.output import complain
from cyberined.errors import conflicting_values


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
                raise typer.Exit(complain(conflicting_values(option.opts[-1], *values[:2])))

    def _with_text_as_argument(self, args: list[str]) -> list[str]:
        """Move a text that starts with front matter or a list's dash behind `--`."""
        take_values = {name for one in self._options if not one.is_flag for name in one.opts}
        for at, arg in enumerate([] if "--" in args else args):
            if re.match(r"-+\s", arg) and not (at and args[at - 1] in take_values):
                return [*args[:at], *args[at + 1 :], "--", arg]
        return args
