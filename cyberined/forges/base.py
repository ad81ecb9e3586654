"""What cyberine needs of a forge: pull requests, their CI and their comments, and issues."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import datetime
from typing import ClassVar, Literal, NamedTuple

from cyberined.errors import CyberineError, TemporaryError
from cyberined.model.names import Oid

APPROVAL_STATUS = "cyberine/second-person"
"""The commit status that says whether someone other than the requester has approved."""


class ForgeError(CyberineError):
    """The forge has refused, and would do so again."""


class ForgeUnavailableError(TemporaryError):
    """An outage or a rate limit. It is no `ForgeError`, so handlers of refusals let it pass."""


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
    target: str
    """The branch that it is proposed into."""
    body: str = ""
    is_draft: bool = False
    merged_as: Oid | None = None
    """The commit that the merge left at the target's tip."""
    ended_by: str | None = None
    """Who merged or closed it, if the forge says."""
    ended_at: datetime | None = None


class FailedJob(NamedTuple):
    name: str
    """The same for a pull request and for a push to a branch."""
    url: str | None
    summary: str = ""
    """What the forge says of the failure, apart from the log."""
    log_path: str | None = None
    """Where the API has its log."""


class Checks(NamedTuple):
    """What CI says of a commit, by the latest try of each job. `APPROVAL_STATUS` is left out."""

    failed: tuple[FailedJob, ...] = ()
    pending: frozenset[str] = frozenset()
    """The names of the jobs and statuses that have no outcome yet."""
    is_running: bool = False
    """Whether the forge's own CI is at work. A pending status may wait for a person for ever."""


class Comment(NamedTuple):
    id: str
    """Unique among all kinds of comment on the project."""
    author: str
    body: str
    created: datetime
    path: str | None = None
    line: int | None = None
    """The last line of its range."""
    first_line: int | None = None
    is_on_old_side: bool = False
    """Whether its lines are counted in the file as it was before the change."""
    hunk: str = ""
    """The part of the diff on which it was made, if the forge says."""
    thread: str | None = None
    """The id of its thread of comments. None in the plain conversation."""
    is_resolved: bool = False
    is_approval: bool = False
    is_by_bot: bool = False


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
    """One project on a forge. Its methods return complete lists.

    Each may raise `ForgeError` or `ForgeUnavailableError`.
    """

    project: str
    """Its path, as `owner/name`."""
    has_optional_statuses: ClassVar[bool] = True
    """Whether a commit status decides nothing about a merge unless the project requires it."""

    # People

    @abstractmethod
    async def login(self) -> str:
        """Return the name that the token's comments bear. Raise if it cannot see the project."""

    @abstractmethod
    async def can_write(self, user: str) -> bool:
        """Say whether a user may push to the project. The user may be the token's own app."""

    @abstractmethod
    async def user_with_email(self, email: str) -> str | None:
        """Name the one user to whom the forge ascribes this address, if it tells."""

    # Pull requests

    @abstractmethod
    async def open_pull_request(
        self, head: Head, target: str, title: str, body: str, *, draft: bool
    ) -> PullRequest:
        """Open a pull request, or return the one that is open for this head already."""

    @abstractmethod
    async def update_pull_request(
        self, number: int, *, body: str | None = None, target: str | None = None
    ) -> None: ...

    @abstractmethod
    async def reopen_pull_request(self, number: int) -> None: ...

    @abstractmethod
    async def mark_ready(self, number: int) -> None:
        """Make a draft an ordinary pull request."""

    @abstractmethod
    async def request_review(self, number: int, reviewer: str) -> None:
        """Add a reviewer: a user, or a team as `owner/team`."""

    @abstractmethod
    async def add_labels(self, number: int, labels: Sequence[str]) -> None: ...

    @abstractmethod
    async def pull_request(self, number: int) -> PullRequest: ...

    @abstractmethod
    async def is_queued(self, pull: PullRequest) -> bool:
        """Say whether a pull request is in a merge queue, so that its branch must be left alone."""

    @abstractmethod
    async def must_be_up_to_date(self, pull: PullRequest) -> bool:
        """For a pull request that is behind its target, say whether that blocks its merge."""

    @abstractmethod
    async def approvers(self, number: int) -> set[str]:
        """Name the people whose approval stands."""

    # CI

    @abstractmethod
    async def checks(self, pull: PullRequest, branch: str) -> Checks:
        """Return what CI says of a pull request's head, also in a merge queue.

        `branch` is where the work lands in the end. If it requires some jobs, no others count.
        """

    @abstractmethod
    async def checks_of(self, commit: Oid) -> Checks:
        """Return what CI says of any commit of the project, such as a branch's tip."""

    @abstractmethod
    async def log_of(self, job: FailedJob) -> str:
        """Return the part of the log that shows the failure, or nothing if it cannot be read."""

    @abstractmethod
    async def set_approval_status(self, pull: PullRequest, passes: bool, description: str) -> None:
        """Set `APPROVAL_STATUS` on a pull request's head, to success or to pending."""

    # Comments

    @abstractmethod
    async def pull_request_comments(self, number: int) -> list[Comment]:
        """List a pull request's comments, oldest first: on lines, in reviews, in the conversation.

        Left out are the forge's own notes, and reviews that are dismissed or not yet submitted.
        """

    @abstractmethod
    async def comment_on_pull_request(
        self, number: int, body: str, thread: str | None = None
    ) -> None: ...

    # Issues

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
    async def blockers(self, number: int) -> list[Issue]:
        """List the issues that are linked as blocking an issue, open or not, of any project."""

    @abstractmethod
    async def sub_issues(self, number: int) -> list[Issue]:
        """List an issue's sub-issues, in their order, of any project."""

    @abstractmethod
    async def image(self, number: int, link: str) -> bytes | None:
        """Fetch what a link in an issue's text or comments names, if that was uploaded here.

        Any other link gives None, and no request.
        """

    @abstractmethod
    async def issue_comments(self, number: int) -> list[Comment]:
        """List the comments, oldest first, without the forge's own notes."""

    @abstractmethod
    async def comment_on_issue(self, number: int, body: str) -> None: ...

    @abstractmethod
    async def close_issue(self, number: int) -> None: ...
