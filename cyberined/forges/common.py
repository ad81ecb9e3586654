"""What the forges' clients share. Gitea's API is modelled on GitHub's, so those two share more."""

import re
from abc import abstractmethod
from collections.abc import Iterable, Sequence
from datetime import datetime
from functools import partial
from typing import ClassVar, TypeVar
from urllib.parse import quote

from cyberined.forges.base import (
    APPROVAL_STATUS,
    Comment,
    FailedJob,
    Forge,
    ForgeError,
    Head,
    Issue,
    PullRequest,
    RefusedError,
    suppress_refusal,
)
from cyberined.forges.memo import Memo
from cyberined.forges.rest import Reply, RestClient
from cyberined.model.names import Oid
from cyberined.text import one_line

T = TypeVar("T")

DELETED_USER = "ghost"
UUID = r"[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}"
STATUS_WIDTH = 140  # of a status's description on GitHub; the others take more
_ACCESS_SECONDS = 60
_VERDICTS = ("APPROVED", "CHANGES_REQUESTED", "REQUEST_CHANGES", "DISMISSED")
_TITLE_WIDTH = 240  # each forge takes 255 characters, with the prefix of a draft


class RestForge(Forge):
    _draft_prefix: ClassVar[re.Pattern[str]]
    """Matches what marks a title as a draft's."""

    def __init__(self, api: RestClient, project: str) -> None:
        self.api, self.project = api, project
        self._access = Memo[bool](_ACCESS_SECONDS, settling_seconds=0)

    @property
    def _home(self) -> str:
        """The URL of the forge's pages, with a slash at its end."""
        return str(self.api.url.join("../../"))

    async def can_write(self, user: str) -> bool:
        return await self._access.get(user, partial(self._has_write_access, user))

    async def mark_ready(self, number: int) -> None:
        title = await self._title(number)
        if self._draft_prefix.match(title):
            await self._edit(number, title=self._draft_prefix.sub("", title))

    async def log_of(self, job: FailedJob) -> str:
        return await self.api.log(job.log_path) if job.log_path else ""

    async def open_pull_request(
        self, head: Head, target: str, title: str, body: str, *, draft: bool
    ) -> PullRequest:
        try:
            return await self._create(head, target, one_line(title, _TITLE_WIDTH), body, draft)
        except RefusedError as error:
            if error.status in (409, 422) and (number := await self._open_for(head)):
                return await self.pull_request(number)
            raise

    @abstractmethod
    async def _has_write_access(self, user: str) -> bool: ...

    def _path_in_project(self, link: str) -> str:
        """Take the forge's address and the project's path off the start of a link."""
        return link.removeprefix(self._home).removeprefix("/").removeprefix(f"{self.project}/")

    @abstractmethod
    async def _title(self, number: int) -> str: ...

    @abstractmethod
    async def _edit(self, number: int, **fields: object) -> None:
        """Change fields of a pull request."""

    @abstractmethod
    async def _create(
        self, head: Head, target: str, title: str, body: str, draft: bool
    ) -> PullRequest: ...

    @abstractmethod
    async def _open_for(self, head: Head) -> int | None:
        """Return the number of the open pull request that proposes this branch."""


def segment(text: str) -> str:
    return quote(text, safe="")


def given(**fields: str | None) -> dict[str, str]:
    return {name: value for name, value in fields.items() if value is not None}


def oldest_first(comments: Iterable[Comment]) -> list[Comment]:
    """Sort the comments by age, and leave out the empty ones."""
    return sorted((one for one in comments if one.body.strip()), key=lambda one: one.created)


class User(Reply):
    id: int = 0
    login: str = DELETED_USER
    type: str = "User"
    email: str | None = None

    @property
    def is_bot(self) -> bool:
        return self.type == "Bot" or self.id < 0  # Gitea's own users have negative ids

    def has_email(self, email: str) -> bool:
        return bool(self.email and self.email.lower() == email.lower())


class Label(Reply):
    name: str

    def is_named(self, name: str) -> bool:
        return self.name.casefold() == name.casefold()


class Authored(Reply):
    user: User | None = None
    body: str | None = None

    @property
    def author(self) -> str:
        return self.user.login if self.user else DELETED_USER

    @property
    def is_by_bot(self) -> bool:
        return bool(self.user and self.user.is_bot)


class CommentReply(Authored):
    id: int
    created_at: datetime

    def as_comment(self, kind: str = "comment") -> Comment:
        said = (f"{kind}-{self.id}", self.author, self.body or "", self.created_at)
        return Comment(*said, is_by_bot=self.is_by_bot)


class Review(Authored):
    id: int
    state: str
    submitted_at: datetime | None = None
    dismissed: bool = False
    comments_count: int = 0

    def as_comments(self) -> list[Comment]:
        if self.state in ("PENDING", "DISMISSED") or self.dismissed or not self.submitted_at:
            return []
        said = (f"review-{self.id}", self.author, self.body or "", self.submitted_at)
        return [Comment(*said, is_approval=self.state == "APPROVED", is_by_bot=self.is_by_bot)]


class IssueReply(Authored):
    number: int
    html_url: str
    title: str
    state: str
    updated_at: datetime
    labels: list[Label] | None = None
    pull_request: object = None
    closed_by: User | None = None

    def as_issue(self) -> Issue:
        texts = (self.html_url, self.title, self.body or "", self.author)
        return Issue(self.number, *texts, self.state == "open", self.updated_at)


class Repository(Reply):
    full_name: str


class Branch(Reply):
    ref: str
    sha: Oid
    repo: Repository | None = None


class Pull(Reply):
    number: int
    html_url: str
    state: str
    title: str
    body: str | None = None
    draft: bool = False
    head: Branch
    base: Branch
    closed_at: datetime | None = None
    merged_at: datetime | None = None
    merge_commit_sha: Oid | None = None
    merged_by: User | None = None


class Permission(Reply):
    permission: str

    @property
    def can_write(self) -> bool:
        return self.permission in ("write", "admin", "owner")


class GitHubStyleForge(RestForge):
    @property
    def _repo(self) -> str:
        return f"repos/{quote(self.project)}"

    async def login(self) -> str:
        user = await self.api.get(User, "user")
        await self.api.get(Repository, self._repo)
        return user.login

    async def update_pull_request(
        self, number: int, *, body: str | None = None, target: str | None = None
    ) -> None:
        await self._edit(number, **given(body=body, base=target))

    async def reopen_pull_request(self, number: int) -> None:
        await self._edit(number, state="open")

    async def request_review(self, number: int, reviewer: str) -> None:
        owner, _, name = reviewer.rpartition("/")
        asked = {"team_reviewers" if owner else "reviewers": [name]}
        path = f"{self._repo}/pulls/{number}/requested_reviewers"
        await self.api.send(object, "POST", path, **asked)

    async def pull_request(self, number: int) -> PullRequest:
        return await self._convert(await self.api.get(Pull, f"{self._repo}/pulls/{number}"))

    async def approvers(self, number: int) -> set[str]:
        reviews = sorted(await self._reviews(number), key=lambda one: one.id)
        verdicts = {one.author: one for one in reviews if one.state in _VERDICTS}.values()
        standing = (one for one in verdicts if one.state == "APPROVED" and not one.dismissed)
        return {one.author for one in standing if one.user and not one.is_by_bot}

    async def set_approval_status(self, pull: PullRequest, passes: bool, description: str) -> None:
        await self.api.send(
            Reply,
            "POST",
            f"{self._repo}/statuses/{pull.head}",
            context=APPROVAL_STATUS,
            state="success" if passes else "pending",
            description=one_line(description, STATUS_WIDTH),
        )

    async def issue(self, number: int) -> Issue:
        found = await self.api.get(IssueReply, f"{self._repo}/issues/{number}")
        if found.pull_request is not None:
            fact = f"#{number} of {self.project} is a pull request"
            raise ForgeError(fact, hint="Give the number of an issue.")
        return found.as_issue()

    async def labelled_issues(self, label: str) -> list[Issue]:
        # A comma would separate two labels, and Gitea ignores a label that does not exist.
        query = {"state": "open"} | ({} if "," in label else {"labels": label})
        labelled = {
            found.number: found.as_issue()
            for found in await self._list(IssueReply, "issues", **query)
            if found.pull_request is None and any(one.is_named(label) for one in found.labels or ())
        }
        return [labelled[number] for number in sorted(labelled)]

    async def issue_comments(self, number: int) -> list[Comment]:
        return oldest_first(one.as_comment() for one in await self._conversation(number))

    async def comment_on_issue(self, number: int, body: str) -> None:
        await self.api.send(Reply, "POST", f"{self._repo}/issues/{number}/comments", body=body)

    async def close_issue(self, number: int) -> None:
        await self.api.send(Reply, "PATCH", f"{self._repo}/issues/{number}", state="closed")

    async def _title(self, number: int) -> str:
        return (await self.api.get(Pull, f"{self._repo}/pulls/{number}")).title

    async def _edit(self, number: int, **fields: object) -> None:
        await self.api.send(Reply, "PATCH", f"{self._repo}/pulls/{number}", **fields)

    async def _add_labels(self, number: int, labels: Sequence[str]) -> list[Label]:
        """Add labels to a pull request, and return all its labels."""
        path = f"{self._repo}/issues/{number}/labels"
        return await self.api.send(list[Label], "POST", path, labels=list(labels))

    async def _conversation(self, number: int) -> list[CommentReply]:
        return await self._list(CommentReply, f"issues/{number}/comments")

    async def _reviews(self, number: int) -> list[Review]:
        return await self._list(Review, f"pulls/{number}/reviews")

    async def _related(self, number: int, relation: str) -> list[Issue]:
        with suppress_refusal(404, 410):  # it is switched off, or newer than the forge
            found = await self._list(IssueReply, f"issues/{number}/{relation}")
            return [one.as_issue() for one in found]
        return []

    async def _convert(self, pull: Pull) -> PullRequest:
        is_draft = pull.draft or bool(self._draft_prefix.match(pull.title))
        contents = (pull.head.sha, pull.base.ref, pull.body or "", is_draft)
        known = PullRequest(pull.number, pull.html_url, "open", *contents)
        if pull.merged_at:
            by = pull.merged_by.login if pull.merged_by else None
            return known._replace(
                state="merged",
                merged_as=pull.merge_commit_sha,
                ended_by=by,
                ended_at=pull.merged_at,
            )
        if pull.state == "closed":
            by = await self._closer(pull.number)
            return known._replace(state="closed", ended_by=by, ended_at=pull.closed_at)
        return known

    def _full_name(self, head: Head) -> str:
        """Return `owner/name`, without the path under which the forge may be served."""
        return "/".join(head.project.split("/")[-2:])

    def _is_fork(self, head: Head) -> bool:
        return self._full_name(head).lower() != self.project.lower()

    def _qualified(self, head: Head) -> str:
        return f"{self._full_name(head).partition('/')[0]}:{head.branch}"

    @abstractmethod
    async def _list(self, shape: type[T], path: str, key: str = "", /, **query: str) -> list[T]:
        """Return all pages of a list under the repository's path."""

    @abstractmethod
    async def _closer(self, number: int) -> str | None: ...
