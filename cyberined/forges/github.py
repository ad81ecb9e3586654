"""GitHub, with GitHub Enterprise."""

from datetime import datetime

from cyberined.forges.base import Comment, FailedJob, Head, Labelling, PullRequest, RefusedError
from cyberined.forges.common import (
    DELETED_USER,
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
from cyberined.forges.rest import LOG_BYTES, Reply

HEADERS = {"Accept": "application/vnd.github+json", "X-GitHub-Api-Version": "2022-11-28"}
_ACTIONS = "github-actions"
_AT_REST = ("completed", "waiting", "action_required")  # the last two wait for an approval


class _Event(Reply):
    id: int
    event: str
    created_at: datetime
    actor: User | None = None
    label: Label | None = None


class _LineComment(CommentReply):
    path: str
    pull_request_review_id: int | None = None
    line: int | None = None
    original_line: int | None = None


class _Status(Reply):
    context: str
    state: str
    description: str | None = None
    target_url: str | None = None


class _App(Reply):
    slug: str = ""


class _Output(Reply):
    title: str | None = None
    summary: str | None = None
    text: str | None = None


class _Suite(Reply):
    id: int


class _CheckRun(Reply):
    id: int
    name: str
    status: str
    conclusion: str | None = None
    html_url: str | None = None
    app: _App | None = None
    check_suite: _Suite | None = None
    output: _Output

    @property
    def is_of_actions(self) -> bool:
        return bool(self.app and self.app.slug == _ACTIONS)


class _WorkflowRun(Reply):
    id: int
    workflow_id: int
    event: str
    status: str | None = None
    check_suite_id: int | None = None


class _Viewer(Reply):
    data: dict[str, User]


class GitHub(GitHubStyleForge):
    async def login(self) -> str:
        try:
            return await super().login()
        except RefusedError as error:
            if error.status != 403 or "by integration" not in str(error):
                raise
        # An app's token, such as that of a workflow, has no user in the REST API.
        await self.api.get(Repository, self._repo)
        query = "{ viewer { login } }"
        path = "../graphql" if self.api.url.path.endswith("/v3/") else "graphql"
        return (await self.api.send(_Viewer, "POST", path, query=query)).data["viewer"].login

    async def failed_jobs(self, pull_request: PullRequest) -> list[FailedJob]:
        commit = f"commits/{pull_request.head}"
        statuses = await self._list(_Status, f"{commit}/status", "statuses")
        checks = await self._list(_CheckRun, f"{commit}/check-runs", "check_runs", filter="latest")
        if any(one.state == "pending" for one in statuses) or any(
            one.status not in _AT_REST for one in checks
        ):
            return []
        failed = [one for one in checks if one.conclusion in ("failure", "timed_out")]
        if any(one.is_of_actions for one in failed):
            # A job that needs another has no check run until it starts.
            runs = await self._workflow_runs(pull_request.head)
            latest = {(run.workflow_id, run.event): run for run in runs}.values()
            if any(run.status not in _AT_REST for run in latest):
                return []
            outdated = {_Suite(id=run.check_suite_id or 0) for run in runs if run not in latest}
            failed = [one for one in failed if one.check_suite not in outdated]
        return [await self._failed_job(one) for one in failed] + [
            FailedJob(one.context, one.target_url or None, one.description or "")
            for one in statuses
            if one.state in ("failure", "error")
        ]

    async def pull_request_comments(self, number: int) -> list[Comment]:
        comments = await self._comments_by_people(number)
        on_lines = await self._list(_LineComment, f"pulls/{number}/comments")
        reviews = {one.id: one for one in await self._list(Review, f"pulls/{number}/reviews")}
        for one in on_lines:
            review = reviews.get(one.pull_request_review_id or 0)
            if not one.is_by_bot and not (review and review.state == "PENDING"):
                created = max(one.created_at, (review and review.submitted_at) or one.created_at)
                line = one.line or one.original_line
                comments += [
                    one.as_comment("line")._replace(created=created, path=one.path, line=line)
                ]
        return oldest_first(
            [*comments, *(one for review in reviews.values() for one in review.as_comments())]
        )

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
        path = f"{self._repo}/collaborators/{segment(user)}/permission"
        try:
            found = await self.api.find(Permission, path)
        except RefusedError as error:
            if error.status != 403 or "push access" not in str(error):
                raise
            # Who proposes from a fork is told nobody's access, but an owner's is certain.
            return user.lower() == self.project.partition("/")[0].lower()
        return bool(found and found.can_write)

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

    async def _workflow_runs(self, commit: str) -> list[_WorkflowRun]:
        try:
            runs = await self._list(_WorkflowRun, "actions/runs", "workflow_runs", head_sha=commit)
        except RefusedError:  # the token may not read Actions
            return []
        return sorted(runs, key=lambda run: run.id)

    async def _failed_job(self, check: _CheckRun) -> FailedJob:
        # An Actions job has the id of its check run.
        path = f"{self._repo}/actions/jobs/{check.id}/logs"
        log = await self.api.log(path) if check.is_of_actions else ""
        output = (check.output.title, check.output.summary, check.output.text)
        log = log or "\n".join(filter(None, output))[-LOG_BYTES:]
        return FailedJob(check.name, check.html_url, log)
