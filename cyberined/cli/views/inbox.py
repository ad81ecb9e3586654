"""The inbox: first what needs the user, then what has landed, and the cost."""

from collections import Counter
from collections.abc import Sequence

from rich.console import Console, Group
from rich.padding import Padding
from rich.text import Text

from cyberined.api import phrases
from cyberined.api.client import RunSummary
from cyberined.api.inbox import Entry, Inbox
from cyberined.cli.views import backlog, formatting
from cyberined.cli.views.formatting import clipped
from cyberined.text import count, escape_controls, one_line

_ENDED_SHOWN = 20
_IN_PROGRESS_SHOWN = 5
_REASON_WIDTH = 300


def print_inbox(inbox: Inbox, *, everything: bool) -> None:
    screen = formatting.console()
    entries = (*inbox.needs_you, *inbox.in_progress, *inbox.ended)
    several = len({one.repository for one in entries}) > 1
    waiting = len(inbox.needs_you) + inbox.left_out
    screen.print(Text(f"Needs you ({waiting})" if waiting else "Nothing needs you.", "bold"))
    for entry in inbox.needs_you:
        _print_in_full(screen, entry, with_repository=several)
    if any(one.run.standing == "failed" for one in inbox.needs_you):
        screen.print(Text("\n  `cyberine cancel ID` dismisses a run, and keeps its work.", "dim"))
    if inbox.left_out:
        screen.print(f"\n  … and {inbox.left_out:,} older; `cyberine inbox --all` lists them.")
    _print_notes(screen, entries, with_repository=several)
    if inbox.paused:
        screen.print(Text("\nPaused", "bold"))
    for pause in inbox.paused:
        formatting.print_trimmed(screen, Padding.indent(Text(str(pause), "yellow"), 2))
    since = f"since {inbox.since.astimezone():%a %d %b %H:%M}"
    landed = [one for one in inbox.ended if one.run.standing == "landed"]
    others = [one for one in inbox.ended if one.run.standing not in ("landed", "finished")]
    going = [one for one in inbox.in_progress if not one.run.is_backlog]
    backlogs = [one for one in inbox.in_progress if one.run.is_backlog]
    if backlogs := backlogs + [one for one in inbox.ended if one.run.standing == "finished"]:
        screen.print(Text(f"\nBacklogs ({len(backlogs)})", "bold"))
    for entry in backlogs:
        _print_in_full(screen, entry._replace(command=None), with_repository=several)
    for heading, listed, limit in (
        ("In progress", going, _IN_PROGRESS_SHOWN),
        (f"Landed {since}", landed, _ENDED_SHOWN),
        ("Ended without landing", others, _ENDED_SHOWN),
    ):
        if listed:
            screen.print(Text(f"\n{heading} ({len(listed)})", "bold"))
            _print_rows(screen, listed, None if everything else limit, with_repository=several)
    if inbox.in_period:
        unknown = f", and {count(inbox.unpriced_jobs, 'job')} of unknown cost"
        cost = phrases.cost(inbox) + unknown * bool(inbox.cost_usd and inbox.unpriced_jobs)
        screen.print(Text.assemble((f"\nCost {since}: ", "bold"), cost))
    else:
        screen.print(f"\nNo run was active {since}. `--since 7d` looks further back.")
    for problem in inbox.problems:
        screen.print(Text(escape_controls(f"note: {problem}"), "yellow"))


def _name(entry: Entry, *, with_repository: bool) -> str:
    return one_line(f"{entry.repository.name}: " * with_repository + entry.run.id)


def _print_in_full(screen: Console, entry: Entry, *, with_repository: bool) -> None:
    run = entry.run
    facts = [phrases.size(run.size)] if run.size else []
    facts += [phrases.cost(run.spent)] if run.spent.cost_usd is not None else []
    facts += [f"{phrases.age(run.updated)} ago"] if run.updated else []
    heading = Text.assemble(
        "\n  ",
        formatting.state(run.standing),
        (f"  {_name(entry, with_repository=with_repository)}", "bold"),
        (f"  {', '.join(facts)}", "dim"),
    )
    formatting.print_trimmed(screen, heading)
    lines = [clipped(one_line(run.title))] if run.title else []
    causes = (one_line(phrases.cause(run), _REASON_WIDTH), *backlog.details(run))
    lines += [Text(cause, "dim") for cause in causes if cause]
    for line in lines:
        formatting.print_trimmed(screen, Padding.indent(line, 4))
    if entry.command:  # never broken, so that it can be copied
        screen.print(Text(escape_controls(f"    → {entry.command}"), "cyan"), soft_wrap=True)


def _print_notes(screen: Console, entries: Sequence[Entry], *, with_repository: bool) -> None:
    """Print all notes and name all artifacts, also of runs for which the lists have no room."""
    noted = [one for one in entries if _notes_of(one.run)]
    if noted:
        screen.print(Text(f"\nNotes and artifacts ({len(noted)})", "bold"))
    for entry in noted:
        name = _name(entry, with_repository=with_repository)
        screen.print(Text.assemble("  ", formatting.state(entry.run.standing), f"  {name}"))
        for note in _notes_of(entry.run):
            formatting.print_trimmed(screen, Padding.indent(Text(escape_controls(note)), 4))


def _notes_of(run: RunSummary) -> list[str]:
    notes = () if run.is_backlog else run.notes  # its items are listed with their own
    return [*notes, phrases.artifacts(run)] if run.artifacts else list(notes)


def _print_rows(
    screen: Console, entries: Sequence[Entry], limit: int | None, *, with_repository: bool
) -> None:
    shown = entries[:limit]
    names = [_name(one, with_repository=with_repository) for one in shown]
    marks = [
        (one.run.landed or "")[:8] if one.run.standing == "landed" else phrases.standing(one.run)
        for one in shown
    ]
    widths = max(map(len, names)), max(map(len, marks))
    rows = [
        f"  {name:{widths[0]}}  {mark:{widths[1]}}  {one_line(one.run.title or '')}"
        for name, mark, one in zip(names, marks, shown, strict=True)
    ]
    lines = Group(clipped("\n".join(rows)))  # each stays one line, cut to the terminal's width
    formatting.print_trimmed(screen, lines)
    if rest := Counter(one.run.standing for one in entries[len(shown) :]):
        screen.print(f"  … and {', '.join(f'{n:,} more {word}' for word, n in rest.items())}")
