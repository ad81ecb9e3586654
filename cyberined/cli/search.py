"""Printing the runs that a search has found, under their repositories."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from cyberined.api.inbox import Entry
from cyberined.cli.output import print_err, print_out
from cyberined.text import one_line


def print_found(entries: Sequence[Entry], here: Path, *, is_cut: bool) -> None:
    """Print the runs of the directory's own repository first."""
    rows = defaultdict[Path, list[tuple[str, ...]]](list)
    for repository, run, _ in entries:
        day = f"{run.updated.astimezone():%Y-%m-%d}" if run.updated else ""
        about = (run.id, run.standing, day, (run.landed or "")[:12], run.title or "")
        rows[repository].append(tuple(map(one_line, about)))
    is_within = (one for one in rows if here.resolve().is_relative_to(one))
    own = max(is_within, key=lambda one: len(one.parts), default=None)
    for number, repository in enumerate(sorted(rows, key=lambda one: one != own)):
        if repository != own:
            print_out("\n" * bool(number) + f"In {one_line(str(repository), 600)}:")
        widths = [max(map(len, column)) for column in zip(*rows[repository], strict=True)]
        for row in rows[repository]:
            print_out("  ".join(filter(None, map(str.ljust, row, widths))).rstrip())
    if not entries:
        print_err("No run has all of those words. Try fewer, or see `cyberine status --all`.")
    elif is_cut:
        print_err("Older runs have those words too. Add a word, or --all.")
