"""What cyberine needs of a forge: pull requests, their CI and their comments, and issues."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import datetime
from typing import Literal, NamedTuple

from cyberined.errors import CyberineError, TemporaryError
from cyberined.model.names import Oid


class ForgeError(CyberineError):
    """The forge has refused, and would do so again."""


class ForgeUnavailableError(ForgeError, TemporaryError):
    """An outage or a rate limit."""


class RefusedError(ForgeError):
    """A refusal with its HTTP status."""

    def __init__(self, fact: str, status: int, *, hint: str) -> None:
        super().__init__(fact, hint=hint)
        self.status = status


@contextmanager
def suppress_refusal(*statuses: int) -> Iterator[None]:
    try:
        yield
    except RefusedError as error:
        if error.status not in statuses:
            raise


class Head(NamedTuple):
    """The branch that a pull request proposes."""

    project: str
    """The path of the project that has it, as `owner/name`: the forge's own, or a fork."""
    branch: str


class PullRequest(NamedTuple):
    number: int
    url: str
    state: Literal["open", "merged", "closed"]
    head: Oid
    merged_as: Oid | None = None
    """The commit that the merge left at the target's tip."""
    ended_by: str | None = None
    """Who merged or closed it, if the forge says."""


class FailedJob(NamedTuple):
    name: str
    url: str | None
    log: str
    """The end of its log, or the status's description where the forge has no log."""


class Comment(NamedTuple):
    id: str
    """Unique among all kinds of comment on the project."""
    author: str
    body: str
    created: datetime
    path: str | None = None
    line: int | None = None


class Issue(NamedTuple):
    number: int
    url: str
    title: str
    body: str
    author: str
    is_open: bool
    updated: datetime


class Labelling(NamedTuple):
    """The event in which a label was put on an issue."""

    id: str
    by: str
    at: datetime


class Forge(ABC):
    """One project on a forge. Every method may raise `ForgeError`, and lists are complete."""

    project: str
    """Its path, as `owner/name`."""

    @abstractmethod
    async def login(self) -> str:
        """Return the name of the user who is logged in, having made sure of the project too."""

    @abstractmethod
    async def can_write(self, user: str) -> bool:
        """Say whether the user may push to the project."""

    @abstractmethod
    async def open_pull_request(
        self, head: Head, target: str, title: str, body: str, *, draft: bool
    ) -> PullRequest:
        """Open one, or return the one that is open for this head already."""

    @abstractmethod
    async def update_pull_request(self, number: int, body: str) -> None: ...

    @abstractmethod
    async def pull_request(self, number: int) -> PullRequest: ...

    @abstractmethod
    async def failed_jobs(self, pull_request: PullRequest) -> list[FailedJob]:
        """List what failed on its head, by the latest try of each. Empty while any still runs."""

    @abstractmethod
    async def pull_request_comments(self, number: int) -> list[Comment]:
        """List what people wrote on it, oldest first: on lines, in reviews and in the conversation.

        Left out are bots, the forge's own notes, approvals and reviews that are not yet submitted.
        """

    @abstractmethod
    async def comment_on_pull_request(self, number: int, body: str) -> None: ...

    @abstractmethod
    async def issue(self, number: int) -> Issue:
        """Return the issue. A pull request of that number is an error."""

    @abstractmethod
    async def labelled_issues(self, label: str) -> list[Issue]:
        """List the open issues that have the label, oldest first."""

    @abstractmethod
    async def labelling(self, number: int, label: str) -> Labelling | None:
        """Return the latest event that put the label on the issue."""

    @abstractmethod
    async def issue_comments(self, number: int) -> list[Comment]:
        """List the comments, oldest first, without the forge's own notes."""

    @abstractmethod
    async def comment_on_issue(self, number: int, body: str) -> None: ...
