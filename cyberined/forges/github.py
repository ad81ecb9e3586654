"""GitHub, with GitHub Enterprise.

GitHub does not tell an App's access. The token's own App is tested by storing the empty blob, and
other Apps never count as writers. If the token's user may not push, only the project's owner is
known to. An address belongs to an account by the project's commits or by a public profile. On a
plan without drafts, a draft's title starts with `Draft:`. It can take ten minutes to notice that a
comment on a line was edited or resolved.
"""

import html
import re
from collections.abc import Sequence
from contextlib import suppress
from datetime import datetime
from functools import partial
from urllib.parse import urlsplit

from cyberined.forges.base import (
    Checks,
    Comment,
    Head,
    Issue,
    Labelling,
    PullRequest,
    RefusedError,
    suppress_refusal,
)
from cyberined.forges.common import (
    DELETED_USER,
    UUID,
    CommentReply,
    GitHubStyleForge,
    IssueReply,
    Label,
    Permission,
    Pull,
    Repository,
    Review,
    T,
    User,
    oldest_first,
    segment,
)
from cyberined.forges.github_ci import KEPT_SECONDS, GitHubCI
from cyberined.forges.github_rules import GitHubRules
from cyberined.forges.jobs import failures_in_queue, summarise
from cyberined.forges.memo import Memo
from cyberined.forges.rest import GraphReply, Reply, RestClient
from cyberined.model.names import Oid

HEADERS = {"Accept": "application/vnd.github+json", "X-GitHub-Api-Version": "2022-11-28"}
REQUESTS_PER_MINUTE = 800
"""Below github.com's secondary limit of 900 points, which counts conditional requests too."""
_AS_HTML = "application/vnd.github.html+json"
_BOT_SUFFIX = "[bot]"
_PULL_SECONDS = 3600
_IMAGE_SOURCE = re.compile(r'<img\b[^<>]*?\ssrc="([^"]+)"')
_THREADS = """
query($owner: String!, $name: String!, $number: Int!, $after: String) {
  repository(owner: $owner, name: $name) { pullRequest(number: $number) {
    reviewThreads(first: 100, after: $after) {
      pageInfo { hasNextPage endCursor }
      nodes { isResolved comments(first: 1) { nodes { id } } }
    }
  } }
}"""
_MARK_READY = """
mutation($id: ID!) {
  markPullRequestReadyForReview(input: {pullRequestId: $id}) { clientMutationId }
}"""


class _Event(Reply):
    id: int
    event: str
    created_at: datetime
    actor: User | None = None
    label: Label | None = None


class _LineComment(CommentReply):
    node_id: str
    path: str
    diff_hunk: str = ""
    pull_request_review_id: int | None = None
    in_reply_to_id: int | None = None
    line: int | None = None
    start_line: int | None = None
    original_line: int | None = None
    original_start_line: int | None = None
    side: str | None = None

    @property
    def thread(self) -> int:
        return self.in_reply_to_id or self.id

    def as_line_comment(self, submitted_at: datetime | None) -> Comment:
        # A comment has no `line` once a push has changed the lines that it is on.
        return self.as_comment("line")._replace(
            created=max(self.created_at, submitted_at or self.created_at),
            path=self.path,
            line=self.line or self.original_line,
            first_line=self.start_line if self.line else self.original_start_line,
            is_on_old_side=self.side == "LEFT",
            hunk=self.diff_hunk,
            thread=str(self.thread),
        )


class _Draft(Reply):
    node_id: str
    draft: bool = False


class _Rendered(Reply):
    body_html: str | None = None


class _Signature(Reply):
    email: str | None = None


class _GitCommit(Reply):
    author: _Signature | None = None


class _Commit(Reply):
    commit: _GitCommit
    author: User | None = None


class _Users(Reply):
    items: list[User]


class _Node(Reply):
    id: str


class _Nodes(Reply):
    nodes: list[_Node]


class _Thread(GraphReply):
    is_resolved: bool
    comments: _Nodes


class _Page(GraphReply):
    has_next_page: bool
    end_cursor: str | None = None


class _Threads(GraphReply):
    page_info: _Page
    nodes: list[_Thread]


class GitHub(GitHubStyleForge):
    _draft_prefix = re.compile(r"^(Draft:\s*)+")

    def __init__(self, api: RestClient, project: str) -> None:
        super().__init__(api, project)
        self._ci, self._rules = GitHubCI(api, project), GitHubRules(api, project)
        self._pulls = Memo[PullRequest](_PULL_SECONDS)
        self._on_lines = Memo[list[Comment]](KEPT_SECONDS)
        self._apps = Memo[bool](KEPT_SECONDS, settling_seconds=0)
        self._emails = Memo[str | None](KEPT_SECONDS, settling_seconds=0)

    @property
    def _home(self) -> str:
        is_cloud = self.api.url.path == "/"
        return f"https://{self.api.url.host.removeprefix('api.')}/" if is_cloud else super()._home

    async def login(self) -> str:
        try:
            return await super().login()
        except RefusedError as error:
            if error.status != 403 or "by integration" not in str(error):
                raise
        # An app's token, such as that of a workflow, has no user in the REST API.
        await self.api.get(Repository, self._repo)
        viewer = await self.api.graphql(User, "{ viewer { login } }", "viewer")
        return viewer.login.removesuffix(_BOT_SUFFIX) + _BOT_SUFFIX

    async def user_with_email(self, email: str) -> str | None:
        return await self._emails.get(email, partial(self._user_with_email, email))

    async def mark_ready(self, number: int) -> None:
        await super().mark_ready(number)
        pull = await self.api.get(_Draft, f"{self._repo}/pulls/{number}")
        if pull.draft:
            await self.api.graphql(object, _MARK_READY, id=pull.node_id)

    async def add_labels(self, number: int, labels: Sequence[str]) -> None:
        await self._add_labels(number, labels)

    async def pull_request(self, number: int) -> PullRequest:
        # A pull request's reply includes the repository's, so every push to any branch changes its
        # ETag. The reply for the same number as an issue changes only with the pull request.
        read = partial(super().pull_request, number)
        with suppress_refusal(403, 404, 410):
            issue = await self.api.get(IssueReply, f"{self._repo}/issues/{number}")
            return await self._pulls.get(number, read, version=issue)
        return await read()

    async def is_queued(self, pull: PullRequest) -> bool:
        return await self._rules.is_queued(pull)

    async def must_be_up_to_date(self, pull: PullRequest) -> bool:
        return await self._rules.must_be_up_to_date(pull)

    async def checks(self, pull: PullRequest, branch: str) -> Checks:
        jobs = await self._ci.jobs(pull.head)
        if pull.target == branch and (tested := await self._rules.dequeued_commit(pull)):
            jobs += failures_in_queue(await self._ci.jobs(tested))
        return summarise(jobs, await self._rules.required_checks(branch))

    async def checks_of(self, commit: Oid) -> Checks:
        return summarise(await self._ci.jobs(commit))

    async def pull_request_comments(self, number: int) -> list[Comment]:
        conversation, reviews = await self._conversation(number), await self._reviews(number)
        # Each comment on a line, even a reply, comes with a review.
        read = partial(self._line_comments, number, reviews)
        on_lines = await self._on_lines.get(number, read, version=(conversation, reviews))
        summaries = (one for review in reviews for one in review.as_comments())
        return oldest_first([*(one.as_comment() for one in conversation), *summaries, *on_lines])

    async def comment_on_pull_request(
        self, number: int, body: str, thread: str | None = None
    ) -> None:
        if thread:
            path = f"{self._repo}/pulls/{number}/comments/{segment(thread)}/replies"
            with suppress_refusal(404):  # the thread was deleted
                await self.api.send(Reply, "POST", path, body=body)
                return
        await self.comment_on_issue(number, body)

    async def blockers(self, number: int) -> list[Issue]:
        return await self._related(number, "dependencies/blocked_by")

    async def sub_issues(self, number: int) -> list[Issue]:
        return await self._related(number, "sub_issues")

    async def image(self, number: int, link: str) -> bytes | None:
        if not (upload := self._upload_named_by(link)):
            return None
        # No token opens a private upload, but the rendered text links to it with a signature.
        path = f"{self._repo}/issues/{number}"
        texts = [await self.api.get(_Rendered, path, accept=_AS_HTML)]
        texts += await self.api.linked_pages(_Rendered, f"{path}/comments", accept=_AS_HTML)
        for text in texts:
            for source in map(html.unescape, _IMAGE_SOURCE.findall(text.body_html or "")):
                if self._upload_named_by(source) == upload:
                    return await self.api.file(source, is_anonymous=True)
        return None

    async def labelling(self, number: int, label: str) -> Labelling | None:
        events = await self._list(_Event, f"issues/{number}/events")
        for event in sorted(events, key=lambda one: (one.created_at, one.id), reverse=True):
            if event.event == "labeled" and event.label and event.label.is_named(label):
                by = event.actor.login if event.actor else DELETED_USER
                return Labelling(str(event.id), by, event.created_at)
        return None

    async def _list(self, shape: type[T], path: str, key: str = "", /, **query: str) -> list[T]:
        return await self.api.linked_pages(shape, f"{self._repo}/{path}", key, **query)

    async def _has_write_access(self, user: str) -> bool:
        if user.endswith(_BOT_SUFFIX):
            return await self._apps.get(user, partial(self._is_own_app_with_write_access, user))
        path = f"{self._repo}/collaborators/{segment(user)}/permission"
        try:
            found = await self.api.find(Permission, path)
        except RefusedError as error:
            if error.status != 403 or "push access" not in str(error):
                raise
            # Who proposes from a fork is told nobody's access, but an owner's is certain.
            return user.lower() == self.project.partition("/")[0].lower()
        return bool(found and found.can_write)

    async def _is_own_app_with_write_access(self, user: str) -> bool:
        """Try to store the empty blob, which changes nothing. No reply tells an app's access."""
        if user == await self.login():
            with suppress_refusal(403, 404, 409):
                await self.api.send(Reply, "POST", f"{self._repo}/git/blobs", content="")
                return True
        return False

    async def _user_with_email(self, email: str) -> str | None:
        """Ask whose commits have the address, and else whose profile shows it."""
        with suppress_refusal(409):  # the repository is empty
            path = f"{self._repo}/commits"
            for one in await self.api.get(list[_Commit], path, author=email, per_page="1"):
                written = (one.commit.author and one.commit.author.email) or ""
                if one.author and one.author.id and written.lower() == email.lower():
                    return one.author.login
        with suppress_refusal(403, 422):
            query = f'"{email}" in:email type:user'
            for found in (await self.api.get(_Users, "search/users", q=query, per_page="5")).items:
                if (await self.api.get(User, f"users/{segment(found.login)}")).has_email(email):
                    return found.login
        return None

    async def _create(
        self, head: Head, target: str, title: str, body: str, draft: bool
    ) -> PullRequest:
        fields = {"head": self._qualified(head), "base": target, "title": title, "body": body}
        owner = self._full_name(head).partition("/")[0]
        if self._is_fork(head) and self.project.lower().startswith(f"{owner.lower()}/"):
            fields["head_repo"] = self._full_name(head)
        # GitHub refuses to let maintainers change a branch in an organisation's fork.
        options = {"draft": draft, "maintainer_can_modify": False}
        try:
            pull = await self.api.send(Pull, "POST", f"{self._repo}/pulls", **fields, **options)
        except RefusedError as error:
            if not (draft and error.status == 422 and "draft pull requests" in str(error).lower()):
                raise
            return await self._create(head, target, f"Draft: {title}", body, draft=False)
        return await self._convert(pull)

    async def _open_for(self, head: Head) -> int | None:
        pulls = await self._list(Pull, "pulls", state="open", head=self._qualified(head))
        return next((pull.number for pull in pulls if pull.head.ref == head.branch), None)

    async def _closer(self, number: int) -> str | None:
        by = (await self.api.get(IssueReply, f"{self._repo}/issues/{number}")).closed_by
        return by.login if by else None

    async def _line_comments(self, number: int, reviews: list[Review]) -> list[Comment]:
        found = await self._list(_LineComment, f"pulls/{number}/comments") if reviews else []
        unsubmitted = {one.id for one in reviews if one.state == "PENDING"}
        submitted_at = {one.id: one.submitted_at for one in reviews}
        starts = await self._starts_of_resolved_threads(number) if found else set()
        resolved = {one.thread for one in found if one.node_id in starts}
        return [
            one.as_line_comment(submitted_at.get(one.pull_request_review_id or 0))._replace(
                is_resolved=one.thread in resolved
            )
            for one in found
            if one.pull_request_review_id not in unsubmitted
        ]

    async def _starts_of_resolved_threads(self, number: int) -> set[str]:
        owner, _, name = self.project.partition("/")
        path = ("repository", "pullRequest", "reviewThreads")
        ask = partial(self.api.graphql, _Threads, _THREADS, *path, owner=owner, name=name)
        threads: list[_Thread] = []
        page = _Page(has_next_page=True)
        with suppress(RefusedError):
            while page.has_next_page:
                found = await ask(number=number, after=page.end_cursor)
                threads, page = threads + found.nodes, found.page_info
        return {first.id for one in threads if one.is_resolved for first in one.comments.nodes}

    def _upload_named_by(self, link: str) -> str | None:
        """Return the upload's id, if the link is one that this forge gives to uploads."""
        host, project = re.escape(urlsplit(self._home).netloc), re.escape(self.project)
        places = [
            rf"{host}/(user-attachments/assets|{project}/assets/\d+|storage/user/\d+/files)/",
            rf"media\.{host}/user/\d+/files/",
        ]
        if self.api.url.path == "/":
            places.append(r"(private-)?user-images\.githubusercontent\.com/\d+/\d+-")
        pattern = rf"https://({'|'.join(places)})(?P<id>{UUID})(\.\w+)?(\?\S*)?"
        found = re.fullmatch(pattern, link, re.IGNORECASE | re.ASCII)
        return found["id"] if found else None
