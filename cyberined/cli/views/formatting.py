"""The colours, tables and phrases that all views share."""

import re
from datetime import UTC, datetime
from typing import Protocol

from rich.console import Console, Group
from rich.table import Column, Table
from rich.text import Text

from cyberined.api.client import RunReport, RunSummary
from cyberined.git.diff import Size
from cyberined.text import count, escape_controls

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
_WIDTH_OF_A_PIPE = 10_000  # a script must not meet an id that was cut or wrapped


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
    reason = re.sub(r"^(held|dropped): ", "", run.reason or "")
    return re.split(rf"(?<=[.;]) (?=[^.]*`cyberine \w+ {re.escape(run.id)}\b)", reason)[0].rstrip(
        ";"
    )


def size(diff: Size) -> str:
    return f"+{diff.added} -{diff.removed} in {count(diff.files, 'file')}"


def outcome(run: RunReport) -> str:
    winner = f" ({run.winner} won)" if run.winner else ""
    return f"{run.id} {run.state}{winner}" + (f": {run.reason}" if run.reason else "")


def console(*, stderr: bool = False) -> Console:
    """Make a console with markup off, so that brackets in users' text stay as they are."""
    screen = Console(stderr=stderr, markup=False, highlight=False, emoji=False)
    if not screen.is_terminal:
        screen.width = _WIDTH_OF_A_PIPE
    return screen


def state(words: str) -> Text:
    return Text(escape_controls(words), style=colour_of(words))


def table(*headings: str, elastic: str = "") -> Table:
    """Make a table in which only the `elastic` column shrinks on a narrow terminal."""
    columns = (Column(heading, no_wrap=heading != elastic) for heading in headings)
    return Table(*columns, box=None, pad_edge=False, header_style="dim")


def clipped(text: str, style: str = "") -> Text:
    return Text(escape_controls(text), style=style, no_wrap=True, overflow="ellipsis")


def print_lines(screen: Console, text: Text) -> None:
    """Print each line as one, cut to the terminal's width."""
    print_trimmed(screen, Group(text))


def print_trimmed(screen: Console, renderable: object) -> None:
    """Print without the spaces that rich pads a table's last column with."""
    with screen.capture() as captured:
        screen.print(renderable)
    screen.file.write("".join(f"{line.rstrip()}\n" for line in captured.get().splitlines()))
