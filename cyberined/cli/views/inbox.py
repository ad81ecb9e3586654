"""The inbox: first what needs the user, then what has landed, and the cost."""

from collections import Counter
from collections.abc import Sequence

from rich.console import Group
from rich.padding import Padding
from rich.text import Text

from cyberined.api import phrases
from cyberined.api.inbox import Entry, Inbox
from cyberined.cli.views import formatting
from cyberined.cli.views.formatting import clipped
from cyberined.text import escape_controls, one_line

_ENDED_SHOWN = 20
_IN_PROGRESS_SHOWN = 5
_REASON_WIDTH = 300


def print_inbox(inbox: Inbox, *, everything: bool) -> None:
    view, since = _View(inbox), f"since {inbox.since.astimezone():%a %d %b %H:%M}"
    view.print_needs_you()
    view.print_notes()
    if inbox.paused:
        view.print_heading("Paused")
    for pause in inbox.paused:
        view.print_indented(Text(str(pause), "yellow"), 2)
    if inbox.backlogs:
        view.print_heading(f"Backlogs ({len(inbox.backlogs)})")
    for entry in inbox.backlogs:
        view.print_in_full(entry._replace(command=None))
    for heading, entries, limit in (
        ("In progress", inbox.tasks_in_progress, _IN_PROGRESS_SHOWN),
        (f"Landed {since}", inbox.landed, _ENDED_SHOWN),
        ("Ended without landing", inbox.not_landed, _ENDED_SHOWN),
    ):
        if entries:
            view.print_heading(f"{heading} ({len(entries)})")
            view.print_rows(entries, None if everything else limit)
    if inbox.has_cost:
        view.screen.print(Text.assemble((f"\nCost {since}: ", "bold"), phrases.cost_in_full(inbox)))
    else:
        view.screen.print(f"\nNo agent has started {since}. `--since 7d` looks further back.")
    for problem in inbox.problems:
        view.screen.print(Text(escape_controls(f"note: {problem}"), "yellow"))


class _View:
    def __init__(self, inbox: Inbox) -> None:
        self.screen, self._inbox = formatting.console(), inbox
        self._has_several = len({one.repository for one in inbox.entries}) > 1

    def print_heading(self, words: str) -> None:
        self.screen.print(Text(f"\n{words}", "bold"))

    def print_indented(self, line: Text, indent: int) -> None:
        formatting.print_trimmed(self.screen, Padding.indent(line, indent))

    def print_needs_you(self) -> None:
        inbox, screen, total = self._inbox, self.screen, self._inbox.needs_you_total
        screen.print(Text(f"Needs you ({total})" if total else "Nothing needs you.", "bold"))
        for entry in inbox.needs_you:
            self.print_in_full(entry)
        if any(one.run.standing == "failed" for one in inbox.needs_you):
            screen.print(
                "\n  `cyberine cancel ID` dismisses a run, and keeps its work.", style="dim"
            )
        if inbox.left_out:
            screen.print(f"\n  … and {inbox.left_out:,} older; `cyberine inbox --all` lists them.")

    def print_in_full(self, entry: Entry) -> None:
        run = entry.run
        facts = [phrases.size(run.size)] if run.size else []
        facts += [phrases.cost(run.spent)] if run.spent.cost_usd is not None else []
        facts += [f"{phrases.age(run.dated)} ago"] if run.dated else []
        heading = Text.assemble(
            "\n  ",
            formatting.state(run.standing),
            (f"  {self._name(entry)}", "bold"),
            (f"  {', '.join(facts)}", "dim"),
        )
        formatting.print_trimmed(self.screen, heading)
        if run.title:
            self.print_indented(clipped(one_line(run.title)), 4)
        explanation = one_line(phrases.explanation(run), _REASON_WIDTH)
        for line in filter(None, (explanation, *phrases.holds(run))):
            self.print_indented(Text(line, "dim"), 4)
        if entry.command:  # never broken, so that it can be copied
            command = Text(escape_controls(f"    → {entry.command}"), "cyan")
            self.screen.print(command, soft_wrap=True)

    def print_notes(self) -> None:
        """Print all notes and name all artifacts, also of runs for which the lists have no room."""
        others = (one for one in self._inbox.entries if one.run.artifacts and not one.run.notes)
        if entries := [*self._inbox.noted, *others]:
            self.print_heading(f"Notes and artifacts ({len(entries)})")
        for entry in entries:
            run = entry.run
            heading = Text.assemble(formatting.state(run.standing), f"  {self._name(entry)}")
            self.print_indented(heading, 2)
            for line in (*run.notes, phrases.artifacts(run)) if run.artifacts else run.notes:
                self.print_indented(Text(escape_controls(line)), 4)

    def print_rows(self, entries: Sequence[Entry], limit: int | None) -> None:
        """Print a line for each run, cut to the terminal's width, and one for each doubt."""
        shown = entries[:limit]
        names, marks = list(map(self._name, shown)), list(map(_mark, shown))
        widths, text = (max(map(len, names)), max(map(len, marks))), clipped("")
        for name, mark, (_, run, _) in zip(names, marks, shown, strict=True):
            text.append(f"  {name:{widths[0]}}  {mark:{widths[1]}}  {one_line(run.title or '')}\n")
            if run.doubtful:
                text.append(f"    {one_line(phrases.explanation(run), _REASON_WIDTH)}\n", "yellow")
        text.rstrip()
        formatting.print_trimmed(self.screen, Group(text))
        if rest := Counter(one.run.standing for one in entries[len(shown) :]):
            counts = ", ".join(f"{number:,} more {word}" for word, number in rest.items())
            self.screen.print(f"  … and {counts}")

    def _name(self, entry: Entry) -> str:
        label = f"{self._inbox.labels[entry.repository]}: " if self._has_several else ""
        return one_line(label + entry.run.id)


def _mark(entry: Entry) -> str:
    run = entry.run
    return run.landed[:8] if run.landed and not run.undone else phrases.standing(run)
