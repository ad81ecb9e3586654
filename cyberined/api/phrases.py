"""The words and colours in which the terminal and the web page describe runs."""

from datetime import UTC, datetime
from typing import Protocol

from cyberined.git.diff import Size
from cyberined.runs.reports import RunReport, RunSummary
from cyberined.text import count

_COLOURS = {
    "green": ("completed", "landed", "passed", "done", "approve", "merged"),
    "yellow": (
        "ready",
        "awaiting-decision",
        *("question", "decision", "held", "stalled", "no changes", "undone"),
        "empty",
        "risk",
        "blocked",
        "unchecked",
        "interrupted",
        "flaky",
    ),
    "red": ("failed", "reject", "timeout", "not-found", "setup-failed", "degraded", "unreadable"),
    "cyan": ("planning", "running", "judging", "working", "checking", "proposed"),
    "dim": ("queued", "cancelled", "skipped", "waiting", "own"),
}
_COLOUR_OF = {word: colour for colour, words in _COLOURS.items() for word in words}
NEW_TESTS = {
    "fail-at-start": "fail at the start commit, so they show something",
    "pass-at-start": "pass at the start commit too, so they show nothing",
    "inconclusive": "cannot be weighed: the check fails at the start commit without them too",
    "none": "it wrote none",
}


def colour_of(state: str) -> str:
    """Choose a state's colour. A success with a remark after it is yellow."""
    first, *remarks = state.split(",")
    colour = _COLOUR_OF.get(first, "")
    return "yellow" if remarks and colour == "green" else colour


class _Priced(Protocol):
    @property
    def cost_usd(self) -> float | None: ...

    @property
    def cost_estimated(self) -> bool: ...


def money(cost_usd: float | None) -> str:
    if cost_usd is None:
        return "unknown"
    if cost_usd >= 0.1 or cost_usd == 0:
        return f"${cost_usd:.2f}"
    return f"${max(cost_usd, 0.0001):.2g}"


def cost(priced: _Priced) -> str:
    return "~" * priced.cost_estimated + money(priced.cost_usd)


def cost_and_tokens(priced: _Priced, tokens: int | None) -> str:
    if tokens is None:
        return cost(priced)
    return f"{'$?' if priced.cost_usd is None else cost(priced)}, {tokens / 1000:.1f}k tok"


def spending(run: RunReport) -> str:
    words = cost(run) + (", estimated from list prices" if run.cost_estimated else "")
    if run.cost_usd is not None and run.unpriced_jobs:
        words += f", and {count(run.unpriced_jobs, 'job')} of unknown cost"
    if run.input_tokens is not None or run.output_tokens is not None:
        words += f" ({tokens(run.input_tokens, run.output_tokens)})"
    return words


def tokens(sent: int | None, received: int | None) -> str:
    figures = ("?" if number is None else f"{number:,}" for number in (sent, received))
    return "tokens: {} in, {} out".format(*figures)


def age(moment: datetime) -> str:
    seconds = max(0, (datetime.now(UTC) - moment).total_seconds())
    for unit, size in (("d", 86400), ("h", 3600), ("m", 60)):
        if seconds >= size:
            return f"{seconds // size:.0f}{unit}"
    return f"{seconds:.0f}s"


def standing(run: RunSummary) -> str:
    """Describe where a run is, as in "running, in setup" or "queued, position 3"."""
    return ", ".join([run.standing, *remarks(run)])


def remarks(run: RunSummary) -> list[str]:
    says_more = run.active and run.phase not in (None, "working", run.state) and not run.position
    marks = {
        f"position {run.position}": run.position,
        run.phase: says_more,
        "no driver": run.active and run.state != "queued" and run.driven is False,
        "suspended": run.suspended,
        "dropped": run.dropped,
    }
    return [mark for mark, applies in marks.items() if mark and applies]


def cause(run: RunSummary) -> str:
    """Say why a run is at rest, without the advice that its reason ends in."""
    if run.question:
        return run.question
    if run.standing == "stalled":
        return "nothing is driving it, and no daemon is serving its repository"
    why = f"choose a candidate, as {run.cause}" if run.standing == "decision" else run.cause
    return (
        f"{why.rstrip('.')}. It says: {run.finding}"
        if why and run.finding
        else why or run.reason or ""
    )


def size(diff: Size) -> str:
    return f"+{diff.added} -{diff.removed} in {count(diff.files, 'file')}"


def outcome(run: RunReport) -> str:
    winner = f" ({run.winner} won)" if run.winner else ""
    return f"{run.id} {run.state}{winner}" + (f": {run.reason}" if run.reason else "")
