"""A proposed backlog, which `plan` writes as Markdown for the user to edit."""

import textwrap
from collections.abc import Iterator
from typing import Any, Self

from pydantic import Field, model_validator

from cyberined.errors import UsageError
from cyberined.model.backlog import TaskState, as_plain_text, as_prose, parse_backlog
from cyberined.model.base import FORMAT, FrozenModel
from cyberined.text import plain

_BOXES: dict[TaskState, str] = {"open": "[ ]", "begun": "[-]", "blocked": "[!]", "done": "[x]"}


class Subtask(FrozenModel):
    title: str = Field(pattern=r"\w")
    details: str = ""
    state: TaskState = "open"


class ProposedItem(Subtask):
    after: tuple[int, ...] = ()
    """The earlier items that it builds on, counted from 1."""
    subtasks: tuple[Subtask, ...] = ()


class Proposal(FrozenModel):
    title: str = ""
    approach: str = ""
    risks: tuple[str, ...] = ()
    questions: tuple[str, ...] = ()
    items: tuple[ProposedItem, ...] = Field(min_length=1)
    planner: str | None = None
    """The engine that wrote it. None is needed to convert a task file."""
    notices: tuple[str, ...] = ()

    @model_validator(mode="after")
    def _is_in_order(self) -> Self:
        for number, item in enumerate(self.items, 1):
            if wrong := [one for one in item.after if not 0 < one < number]:
                raise ValueError(f"item {number} is after {wrong[0]}, which is no earlier item")
        return self

    @property
    def markdown(self) -> str:
        """The backlog, as `run --each` reads it."""
        blocks = [f"# {as_prose(plain(self.title)) or 'Backlog'}"]
        # Paragraphs, because a list without checkboxes would be named in a warning on each run.
        for heading, texts in (
            ("Approach", plain(self.approach).split("\n\n")),
            ("Risks", self.risks),
            ("Open questions", self.questions),
        ):
            if paragraphs := [as_prose(plain(text)) for text in texts if text.strip()]:
                blocks += [f"## {heading}", *paragraphs]
        blocks.append("## Tasks")
        for number, item in enumerate(self.items, 1):
            subtasks = [_checkbox(one, "", (), []) for one in item.subtasks]
            blocks.append(_checkbox(item, f"{number}. ", item.after, subtasks))
        return "\n\n".join(blocks) + "\n"

    def to_json(self) -> dict[str, Any]:
        return {"format": FORMAT, **self.model_dump(mode="json"), "markdown": self.markdown}

    def require_readable(self) -> None:
        """Raise unless `run --each` would find just these items in the Markdown, in this order."""
        read = parse_backlog(self.markdown, "the backlog").items
        numbers = [item.task.partition(".")[0] for item in read]
        found = {
            number: {numbers[one] for one in item.after}
            for number, item in zip(numbers, read, strict=True)
        }
        expected = dict(self._runnable())
        for number in sorted(found.keys() | expected.keys()):
            if found.get(number) != expected.get(number):
                raise UsageError(
                    f"item {number} repeats another, or has markup that changes how it is read",
                    hint="Reword that task.",
                )

    def _runnable(self) -> Iterator[tuple[str, set[str]]]:
        """Yield the number of each item that would be run, with those that it waits for."""
        runnable: set[int] = set()
        for number, item in enumerate(self.items, 1):
            after = {one for one in item.after if self.items[one - 1].state != "done"}
            if item.state in ("open", "begun") and after <= runnable:
                runnable.add(number)
                yield str(number), set(map(str, after))


def _checkbox(task: Subtask, label: str, after: tuple[int, ...], subtasks: list[str]) -> str:
    title = as_plain_text(_line(task.title))
    if title.endswith(("✅", "✓", "✔", "\ufe0f")):  # which would tick the item
        title += "."
    # The order has a line of its own, so that it is no part of the commit's subject.
    order = f"(after {', '.join(map(str, sorted(set(after))))})" if after else ""
    below = filter(str.strip, [order, as_plain_text(plain(task.details).strip()), *subtasks])
    indented = (textwrap.indent(block, "  ") for block in below)
    return "\n\n".join([f"- {_BOXES[task.state]} {label}{title}", *indented])


def _line(text: str) -> str:
    return " ".join(plain(text).split())
