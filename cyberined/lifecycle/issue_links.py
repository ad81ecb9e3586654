"""How a project's issues are linked on its forge: which block which, and which are parts."""

from collections.abc import Collection
from typing import NamedTuple

from cyberined.forges.base import Forge, ForgeError, Issue
from cyberined.model.issue_text import Reference, listed_sub_tasks, project_url


def is_same_project(one: Issue, other: Issue) -> bool:
    return project_url(one.url) == project_url(other.url)


def name_of(issue: Issue, seen_from: Issue) -> str:
    return f"#{issue.number}" if is_same_project(issue, seen_from) else issue.url


def text_of(markdown: str) -> str:
    """Give a forge's text Unix line ends, and drop its NULs, which git refuses in a message."""
    return markdown.replace("\r\n", "\n").replace("\r", "\n").replace("\0", "")


async def open_blockers(forge: Forge, number: int) -> list[Issue]:
    return [one for one in await forge.blockers(number) if one.is_open]


async def blockers_among(forge: Forge, issue: Issue, ends: Collection[int]) -> set[int]:
    """Find which of the `ends` block an issue, directly or through others of its project."""
    seen, pending = set[int](), [issue.number]
    while pending:
        for one in await open_blockers(forge, pending.pop()):
            if is_same_project(one, issue) and one.number not in seen:
                seen.add(one.number)
                pending += [] if one.number in ends else [one.number]
    return seen.intersection(ends)


class OpenParts(NamedTuple):
    """The sub-tasks of an issue that are neither closed nor ticked."""

    own: list[Issue | str]
    """The project's own sub-issues, and the texts of the checkboxes that name no issue."""
    elsewhere: list[str]
    """The names of the issues of other projects."""
    unknown: list[str]
    """The references in a task list that lead to no issue which the login can read."""

    @property
    def issues(self) -> list[Issue]:
        return [one for one in self.own if isinstance(one, Issue)]

    @property
    def make_an_epic(self) -> bool:
        return bool(self.issues or self.elsewhere)


async def names_parts(forge: Forge, issue: Issue) -> bool:
    """Say whether an issue may be an epic, without reading the issues that it lists."""
    listed = listed_sub_tasks(text_of(issue.body), issue.url, forge.project)
    return bool(listed or await forge.sub_issues(issue.number))


async def open_parts(forge: Forge, issue: Issue) -> OpenParts:
    """List the forge's own sub-issues, and then those of the issue's task lists."""
    parts, seen = OpenParts([], [], []), {issue.number}
    for one in await forge.sub_issues(issue.number):
        if is_same_project(one, issue):
            seen.add(one.number)
            parts.own.extend([one] if one.is_open else [])
        elif one.is_open:
            parts.elsewhere.append(one.url)
    for listed in listed_sub_tasks(text_of(issue.body), issue.url, forge.project):
        if not isinstance(listed, Reference):
            parts.own.append(listed)
        elif listed.project:
            parts.elsewhere.append(str(listed))
        elif listed.number not in seen:
            try:
                one = await forge.issue(listed.number)
                parts.own.extend([one] if one.is_open else [])
            except ForgeError:
                parts.unknown.append(str(listed))
    return parts
