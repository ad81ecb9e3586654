"""The answer to `cyberine check`."""

from collections.abc import Awaitable, Callable
from typing import Literal, Self

from cyberined.model.base import FrozenModel
from cyberined.model.names import Oid

CLIENT_VARIABLE = "CYBERINE_CLIENT"
"""Holds the path of the script that stands for `cyberine` in a job that may ask for the check."""


class CheckReply(FrozenModel):
    """The outcome, for the agent or the user who has asked. A run goes by its recorded check."""

    status: Literal["passed", "failed", "unchecked"]
    text: str
    failed_tests: tuple[str, ...] = ()
    guarded_edits: tuple[str, ...] = ()
    """The guarded files that were added, edited or removed."""

    @classmethod
    def refusal(cls, reason: str) -> Self:
        advice = "Run the tests directly. Your files are checked when you finish."
        return cls(status="unchecked", text=f"Not checked: {reason.rstrip('.')}.\n{advice}")

    @property
    def exit_code(self) -> int:
        return {"passed": 0, "failed": 1, "unchecked": 2}[self.status]


Checker = Callable[[Oid], Awaitable[CheckReply]]
"""Checks a commit of a job's files. The check goes on even if the call is cancelled."""


def check_name(work: str) -> str:
    """Name the step that checks a piece of work."""
    return f"check-{work}"
