"""What the page sends: a run to start, or a command."""

import os
from typing import Literal

from pydantic import Field

from cyberined.api.commands import COMMANDS, Command
from cyberined.model import options
from cyberined.model.base import FrozenModel
from cyberined.model.request import Request


class StartForm(FrozenModel):
    repository: str
    task: str
    mode: str = ""
    fleet: str = ""
    check: str = ""
    landing: Literal["", "never", "manual"] = ""
    autopilot: bool = False

    def request(self) -> Request:
        """A blank field leaves its setting as it is."""
        mode, landing = ("fusion", "always") if self.autopilot else (self.mode, self.landing)
        fields = {
            options.MODE: ("the mode", mode),
            options.FLEET: ("the fleet", self.fleet),
            options.CHECK: ("the check", self.check),
            options.LAND: ("the landing", "" if landing == "manual" else landing),
            options.MANUAL: ("the landing", "true" if landing == "manual" else ""),
        }
        given = {option: (name, text.strip() or None) for option, (name, text) in fields.items()}
        return Request(self.task, options.from_variables(os.environ) | options.from_flags(given))


class LineComment(FrozenModel):
    path: str
    line: int
    removed: bool
    code: str
    text: str

    def in_words(self) -> str:
        where = f"{'removed line' if self.removed else 'line'} {self.line}"
        return f"{self.path}, {where}:\n> {self.code}\n{self.text.strip()}"


class CommandForm(FrozenModel):
    verb: Literal["pick", "judge", "synthesize", "land", "undo", "cancel", "resume", "tell"]
    version: str
    """Of the run as it was shown. It is empty for a request that has no run yet."""
    name: str = ""
    budget: str = ""
    text: str = ""
    comments: list[LineComment] = Field(default_factory=list)

    def command(self, run: str) -> Command:
        given = {"if_version": self.version, "name": self.name, "budget": self.budget}
        fields = {name: value for name, value in given.items() if value}
        if self.verb == "tell":
            parts = [self.text.strip(), *(["Address these comments."] if self.comments else [])]
            parts += [one.in_words() for one in self.comments]
            fields["text"] = Request("\n\n".join(filter(None, parts))).task
        return COMMANDS[self.verb].of(run=run, **fields)
