"""What the page sends: a run to start, or a command."""

from typing import Literal

from pydantic import Field

from cyberined.api.commands import COMMANDS, Command
from cyberined.model.base import FrozenModel
from cyberined.model.request import Request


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
