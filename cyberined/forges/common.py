"""What the forges' clients share. Gitea's API is modelled on GitHub's, so those two share more."""

import time
from abc import abstractmethod
from collections.abc import Iterable
from datetime import datetime
from typing import TypeVar
from urllib.parse import quote

from cyberined.forges.base import (
    Comment,
    Forge,
    ForgeError,
    Head,
    Issue,
    PullRequest,
    RefusedError,
)
from cyberined.forges.rest import Reply, RestClient
from cyberined.model.names import Oid
from cyberined.text import one_line

T = TypeVar("T")

DELETED_USER = "ghost"
_ACCESS_SECONDS = 60
_TITLE_WIDTH = 240  # each forge takes 255 characters, with the prefix of a draft


class RestForge(Forge):
    def __init__(self, api: RestClient, project: str) -> None:
        self.api, self.project = api, project
        self._access: dict[str, bool] = {}
        self._access_since = time.monotonic()

    async def can_write(self, user: str) -> bool:
        if time.monotonic() - self._access_since > _ACCESS_SECONDS:
            self._access, self._access_since = {}, time.monotonic()
        if (known := self._access.get(user)) is None:
            known = self._access[user] = await self._has_write_access(user)
        return known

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

    @abstractmethod
    async def _create(
        self, head: Head, target: str, title: str, body: str, draft: bool
    ) -> PullRequest: ...

    @abstractmethod
    async def _open_for(self, head: Head) -> int | None:
        """Return the number of the open pull request that proposes this branch."""


def segment(text: str) -> str:
    return quote(text, safe="")


def oldest_first(comments: Iterable[Comment]) -> list[Comment]:
    """Sort the comments, and leave out those that say nothing."""
    return sorted((one for one in comments if one.body.strip()), key=lambda one: one.created)


class User(Reply):
    id: int = 0
    login: str = DELETED_USER
    type: str = "User"

    @property
    def is_bot(self) -> bool:
        return self.type == "Bot" or self.id < 0  # Gitea's own users have negative ids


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
        return Comment(f"{kind}-{self.id}", self.author, self.body or "", self.created_at)


class Review(Authored):
    id: int
    state: str
    submitted_at: datetime | None = None
    dismissed: bool = False
    comments_count: int = 0

    def as_comments(self) -> list[Comment]:
        is_left_out = self.state in ("PENDING", "APPROVED", "DISMISSED") or self.dismissed
        if is_left_out or self.is_by_bot or not self.submitted_at:
            return []
        return [Comment(f"review-{self.id}", self.author, self.body or "", self.submitted_at)]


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
    head: Branch
    base: Branch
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

    async def update_pull_request(self, number: int, body: str) -> None:
        await self.api.send(Reply, "PATCH", f"{self._repo}/pulls/{number}", body=body)

    async def pull_request(self, number: int) -> PullRequest:
        return await self._convert(await self.api.get(Pull, f"{self._repo}/pulls/{number}"))

    async def comment_on_pull_request(self, number: int, body: str) -> None:
        await self.comment_on_issue(number, body)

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

    async def _conversation(self, number: int) -> list[CommentReply]:
        return await self._list(CommentReply, f"issues/{number}/comments")

    async def _comments_by_people(self, number: int) -> list[Comment]:
        return [one.as_comment() for one in await self._conversation(number) if not one.is_by_bot]

    async def _convert(self, pull: Pull) -> PullRequest:
        known = PullRequest(pull.number, pull.html_url, "open", pull.head.sha)
        if pull.merged_at:
            by = pull.merged_by.login if pull.merged_by else None
            return known._replace(state="merged", merged_as=pull.merge_commit_sha, ended_by=by)
        if pull.state == "closed":
            return known._replace(state="closed", ended_by=await self._closer(pull.number))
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
