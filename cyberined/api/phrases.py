"""The words and colours in which the terminal and the web page describe runs."""

from datetime import UTC, datetime
from typing import Protocol

from cyberined.git.diff import Size
from cyberined.model.items import ClosingReview
from cyberined.model.states import ACTIVE
from cyberined.model.steps import CheckResult
from cyberined.runs.backlog_reports import BacklogProgress, ItemSummary
from cyberined.runs.reports import RunReport, RunSummary
from cyberined.text import abbreviate_list, count, one_line

_WAITS_SHOWN = 3
_LINE_WIDTH = 300
_COLOURS = {
    "green": ("completed", "landed", "passed", "done", "approve", "merged", "finished"),
    "yellow": (
        "ready",
        "awaiting-decision",
        *("question", "decision", "held", "stalled", "no changes", "undone", "unfinished"),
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


class _Spent(_Priced, Protocol):
    @property
    def unpriced_jobs(self) -> int: ...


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


def short_cost(spent: _Spent) -> str:
    """Write a cost for a table, with a plus sign if some jobs' cost is unknown."""
    return cost(spent) + "+" * bool(spent.cost_usd is not None and spent.unpriced_jobs)


def cost_in_full(spent: _Spent) -> str:
    words = cost(spent) + (", estimated from list prices" if spent.cost_estimated else "")
    if spent.cost_usd is not None and spent.unpriced_jobs:
        words += f", and {count(spent.unpriced_jobs, 'job')} of unknown cost"
    return words


def spending(run: RunReport) -> str:
    """Describe a run's cost, with a backlog's total budget or a task's tokens."""
    words = cost_in_full(run.spent)
    if run.total_budget_usd:
        words += f"; the total budget is {money(run.total_budget_usd)}"
    if not run.is_backlog and (run.input_tokens is not None or run.output_tokens is not None):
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
    """List what is worth adding to a run's standing, each in a few words."""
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
    if run.progress and run.active:
        return progress(run.progress)
    why = f"choose a candidate, as {run.cause}" if run.standing == "decision" else run.cause
    return (
        f"{why.rstrip('.')}. It says: {run.finding}"
        if why and run.finding
        else why or run.reason or ""
    )


def explanation(run: RunSummary) -> str:
    """Say what a list adds to a run's standing: why it waits, or why its landing is doubtful."""
    if run.doubtful:
        return f"doubtful: {run.doubtful}"
    if run.waiting_for and not run.pause:  # a list describes each pause once, for all its runs
        return f"waiting for {run.waiting_for}"
    is_due = run.needs_the_user or run.is_backlog or run.standing == "waiting" or not run.title
    return cause(run) if is_due else ""


def unexplained_remarks(run: RunSummary) -> list[str]:
    """List the remarks, but for a phase that `explanation` says in full."""
    is_explained = run.waiting_for and not run.pause
    return [one for one in remarks(run) if not (is_explained and one == run.phase)]


def holds(run: RunSummary) -> list[str]:
    """Say what holds a backlog: the decision that releases the most, and the first items' waits."""
    waiting = [one for one in run.items if one.standing == "waiting"]
    lines = [best_decision(run), *map(wait_of, waiting[:_WAITS_SHOWN])]
    if more := len(waiting[_WAITS_SHOWN:]):
        lines.append(f"… and {more:,} more: `cyberine show {run.id}`")
    return [one_line(line, _LINE_WIDTH) for line in lines if line]


def check_status(check: CheckResult) -> str:
    return "as expected" if check.fails_as_expected else check.status


def plan_outcome(run: RunReport) -> str:
    """Say how much of a run's work has come from the chunks of its plan."""
    planned = {one.id for one in run.plan.plan.chunks} if run.plan else set()
    done = {one.id for one in run.chunks if one.ok} & planned - set(run.replaced_chunks)
    if not run.replaced_chunks:
        return f"{len(done)} of {count(len(planned), 'chunk')} done"
    if not done:
        return "the chunks' work was set aside, and competitors took over the whole task"
    rest = abbreviate_list(run.replaced_chunks)
    return f"competitors went on from the work of {count(len(done), 'chunk')}, and took over {rest}"


def progress(of: BacklogProgress) -> str:
    counts = {
        "in progress": of.in_progress,
        "queued": of.queued,
        "for you to decide": of.undecided,
        "waiting": of.waiting,
    }
    others = (f"{number} {words}" for words, number in counts.items() if number)
    return ", ".join([f"{of.done} of {count(of.items, 'item')} done", *others])


def best_decision(run: RunSummary) -> str:
    if not (run.progress and run.progress.releases):
        return ""
    return (
        f"deciding on {run.progress.decision} would release {count(run.progress.releases, 'item')}"
    )


def wait_of(item: ItemSummary) -> str:
    """Say in a few words what a waiting item waits for."""
    if item.may_start_again:
        return f"{item.id} stopped short, and may start again"
    if item.waits_for:
        return f"{item.id} waits for {abbreviate_list(item.waits_for, 2)}"
    return f"{item.id}: {item.cause}"


def item_notes(item: ItemSummary) -> list[str]:
    """Say what an item comes after, why it is at rest, and what the planner asks about it."""
    # The cause of a wait names the items that it is for.
    links = [
        f"{words} {abbreviate_list(others)}"
        for words, named in (("builds on", item.builds_on), ("follows", item.follows))
        if (others := [one for one in named if one not in item.waits_for])
    ]
    question = item.planner_question and f"the planner asks: {item.planner_question}"
    doubt = item.doubtful and f"doubtful: {item.doubtful}"
    notes = ("added by the closing review" * item.from_review, *links, item.cause, doubt, question)
    return list(filter(None, notes))


def closing_verdict(review: ClosingReview) -> str:
    if review.error or not review.findings:
        return f"It {review.error}." if review.error else "The items fit together."
    findings = "\n".join(f"- {one}" for one in review.findings)
    return findings + "\nThese have become items." * review.became_items


def item_news(item: ItemSummary) -> str | None:
    """Say that an item has started, landed or stopped. None while it only waits for its turn."""
    if item.standing in ACTIVE - {"queued"}:
        below = f" on the work of {abbreviate_list(item.stands_on[-1:])}" if item.stands_on else ""
        return f"{item.id} is in progress{below}"
    if item.standing in ("queued", "waiting"):
        return wait_of(item) if item.may_start_again or (item.stands_on and item.cause) else None
    if item.standing == "landed":
        return f"{item.id} landed as {(item.landed or '')[:12]}"
    return f"{item.id} {item.standing}" + (f": {item.cause}" if item.cause else "")


def artifacts(run: RunSummary) -> str:
    """Name a run's artifacts, with the command that writes them out."""
    names = abbreviate_list([one.name for one in run.artifacts])
    return f"artifacts: {names}; see `cyberine artifacts {run.id}`"


def size(diff: Size) -> str:
    return f"+{diff.added} -{diff.removed} in {count(diff.files, 'file')}"


def outcome(run: RunReport) -> str:
    winner = f" ({run.winner} won)" if run.winner else ""
    word = run.standing if run.is_backlog or run.standing == "waiting" else run.state
    return f"{run.id} {word}{winner}" + (f": {run.reason}" if run.reason else "")
