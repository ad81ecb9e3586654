"""The failures that cyberine expects. Any other exception is a bug, and keeps its traceback."""

from collections.abc import Iterable
from datetime import datetime
from difflib import get_close_matches


class CyberineError(Exception):
    """A fact, and what to do about it."""

    exit_code = 1

    def __init__(self, fact: str, *, hint: str) -> None:
        super().__init__(fact)
        self.hint = hint

    def in_full(self) -> str:
        return f"{str(self).rstrip('.')}. {self.hint}"


class UsageError(CyberineError):
    """A wrong call, a bad setting or a malformed request."""

    exit_code = 2


class TemporaryError(CyberineError):
    """A failure that may pass. `retry_at` is set if the other side has said when to come back."""

    def __init__(
        self, fact: str, *, hint: str = "Try again later.", retry_at: datetime | None = None
    ) -> None:
        super().__init__(fact, hint=hint)
        self.retry_at = retry_at


def conflicting_values(name: str, first: str, second: str) -> UsageError:
    fact = f"{name} is given twice, as {first[:60]!r} and as {second[:60]!r}"
    return UsageError(fact, hint="It takes one value, so give it once.")


def suggest(word: str, known: Iterable[str], *, kind: str) -> str:
    """Make the hint for a misspelt name: the nearest known one, then all of them."""
    by_lower = {name.lower(): name for name in known}
    nearest = get_close_matches(word.lower(), by_lower, n=1)
    guess = f"Did you mean '{by_lower[nearest[0]]}'? " if nearest else ""
    return f"{guess}Valid {kind}: {', '.join(by_lower.values())}."
