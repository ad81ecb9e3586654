"""GitLab, where a pull request is a merge request."""

import re
from datetime import datetime

from cyberined.forges.base import (
    Comment,
    FailedJob,
    Head,
    Issue,
    Labelling,
    PullRequest,
    suppress_refusal,
)
from cyberined.forges.common import DELETED_USER, Label, RestForge, oldest_first, segment
from cyberined.forges.rest import Reply
from cyberined.model.names import Oid

_DEVELOPER = 30
_ENDED = ("success", "failed", "canceled", "skipped", "manual")
_MAX_DEPTH = 3  # of pipelines that trigger others
_BOT_NAME = re.compile(r"(project|group)_\d+_bot(_?\w+)?|service_account_\w+")
_SECTION_MARK = re.compile(r"section_(start|end):\d+:[\w.-]+(\[[^\]\n]*\])?(\\r|\r)?")


class _User(Reply):
    id: int
    username: str
    bot: bool = False


class _Member(Reply):
    access_level: int
    state: str = "active"


class _Project(Reply):
    id: int


class _Pipeline(Reply):
    id: int
    project_id: int
    sha: str
    status: str
    web_url: str | None = None


class _MergeRequest(Reply):
    iid: int
    web_url: str
    state: str
    sha: Oid | None = None
    source_project_id: int | None = None
    merge_commit_sha: Oid | None = None
    squash_commit_sha: Oid | None = None
    merge_user: _User | None = None
    closed_by: _User | None = None
    head_pipeline: _Pipeline | None = None

    def as_pull_request(self) -> PullRequest:
        known = PullRequest(self.iid, self.web_url, "open", self.sha or Oid(""))
        if self.state == "merged":
            # A fast-forward makes no merge commit.
            tip = self.merge_commit_sha or self.squash_commit_sha or self.sha
            return known._replace(state="merged", merged_as=tip, ended_by=_name(self.merge_user))
        if self.state == "closed":
            return known._replace(state="closed", ended_by=_name(self.closed_by))
        return known


class _Commit(Reply):
    parent_ids: list[str]


class _Job(Reply):
    """A job, a trigger of another pipeline, or the status that an outside service has set."""

    id: int
    name: str
    status: str
    allow_failure: bool | None = None
    web_url: str | None = None
    target_url: str | None = None
    description: str | None = None
    failure_reason: str | None = None
    downstream_pipeline: _Pipeline | None = None


class _Position(Reply):
    new_path: str | None = None
    new_line: int | None = None
    old_line: int | None = None


class _Note(Reply):
    id: int
    body: str
    author: _User
    created_at: datetime
    system: bool
    internal: bool | None = None
    confidential: bool | None = None  # the earlier name of `internal`
    position: _Position | None = None

    def as_comment(self) -> Comment:
        at = self.position or _Position()
        said = (f"note-{self.id}", self.author.username, self.body, self.created_at)
        return Comment(*said, at.new_path, at.new_line or at.old_line)


class _Issue(Reply):
    iid: int
    web_url: str
    title: str
    description: str | None = None
    author: _User
    state: str
    updated_at: datetime
    labels: list[str]

    def as_issue(self) -> Issue:
        texts = (self.web_url, self.title, self.description or "", self.author.username)
        return Issue(self.iid, *texts, self.state == "opened", self.updated_at)


class _LabelEvent(Reply):
    id: int
    action: str
    created_at: datetime
    user: _User | None = None
    label: Label | None = None


class GitLab(RestForge):
    @property
    def _project(self) -> str:
        return f"projects/{segment(self.project)}"

    async def login(self) -> str:
        user = await self.api.get(_User, "user")
        await self.api.get(_Project, self._project)
        return user.username

    async def update_pull_request(self, number: int, body: str) -> None:
        path = f"{self._project}/merge_requests/{number}"
        await self.api.send(Reply, "PUT", path, description=_without_quick_actions(body))

    async def pull_request(self, number: int) -> PullRequest:
        return (await self._merge_request(number)).as_pull_request()

    async def failed_jobs(self, pull_request: PullRequest) -> list[FailedJob]:
        pipeline = (await self._merge_request(pull_request.number)).head_pipeline
        if not pipeline or pipeline.status != "failed":
            return []
        if pipeline.sha != pull_request.head:
            # Either it is of an earlier head, or it has tested the head's merge with the target.
            path = f"projects/{pipeline.project_id}/repository/commits/{pipeline.sha}"
            commit = await self.api.find(_Commit, path)
            if not commit or pull_request.head not in commit.parent_ids[1:]:
                return []
        return await self._failures(pipeline, _MAX_DEPTH) or []

    async def pull_request_comments(self, number: int) -> list[Comment]:
        return oldest_first(
            note.as_comment()
            for note in await self._notes(f"merge_requests/{number}")
            if not (note.author.bot or _BOT_NAME.fullmatch(note.author.username))
        )

    async def comment_on_pull_request(self, number: int, body: str) -> None:
        await self._add_note(f"merge_requests/{number}", body)

    async def issue(self, number: int) -> Issue:
        return (await self.api.get(_Issue, f"{self._project}/issues/{number}")).as_issue()

    async def labelled_issues(self, label: str) -> list[Issue]:
        path = f"{self._project}/issues"
        issues = await self.api.linked_pages(_Issue, path, state="opened", labels=label)
        labelled = {one.iid: one.as_issue() for one in issues if label in one.labels}
        return [labelled[number] for number in sorted(labelled)]

    async def labelling(self, number: int, label: str) -> Labelling | None:
        path = f"{self._project}/issues/{number}/resource_label_events"
        events = await self.api.linked_pages(_LabelEvent, path)
        for event in sorted(events, key=lambda one: one.id, reverse=True):
            if event.action == "add" and event.label and event.label.name == label:
                return Labelling(str(event.id), _name(event.user) or DELETED_USER, event.created_at)
        return None

    async def issue_comments(self, number: int) -> list[Comment]:
        return oldest_first(note.as_comment() for note in await self._notes(f"issues/{number}"))

    async def comment_on_issue(self, number: int, body: str) -> None:
        await self._add_note(f"issues/{number}", body)

    async def _has_write_access(self, user: str) -> bool:
        for found in await self.api.get(list[_User], "users", username=user):
            if found.username.lower() == user.lower():
                member = await self.api.find(_Member, f"{self._project}/members/all/{found.id}")
                return bool(
                    member and member.state == "active" and member.access_level >= _DEVELOPER
                )
        return False

    async def _create(
        self, head: Head, target: str, title: str, body: str, draft: bool
    ) -> PullRequest:
        created = await self.api.send(
            _MergeRequest,
            "POST",
            f"{self._source(head)}/merge_requests",
            source_branch=head.branch,
            target_branch=target,
            target_project_id=(await self.api.get(_Project, self._project)).id,
            title=f"Draft: {title}" if draft else title,
            description=_without_quick_actions(body),
        )
        return created.as_pull_request()

    async def _open_for(self, head: Head) -> int | None:
        source = await self.api.get(_Project, self._source(head))
        found = await self.api.linked_pages(
            _MergeRequest,
            f"{self._project}/merge_requests",
            state="opened",
            source_branch=head.branch,
        )
        return next((one.iid for one in found if one.source_project_id == source.id), None)

    def _source(self, head: Head) -> str:
        """Return the API path of the head's project, whose path may start with the forge's own."""
        inner = head.project.removeprefix(self.api.url.path.removesuffix("api/v4/").lstrip("/"))
        is_whole = head.project == self.project or "/" not in inner
        return f"projects/{segment(head.project if is_whole else inner)}"

    async def _merge_request(self, number: int) -> _MergeRequest:
        return await self.api.get(_MergeRequest, f"{self._project}/merge_requests/{number}")

    async def _notes(self, item: str) -> list[_Note]:
        """List the notes, but for internal ones, which an answer might repeat in public."""
        path = f"{self._project}/{item}/notes"
        notes = await self.api.linked_pages(_Note, path, order_by="created_at", sort="asc")
        return [note for note in notes if not (note.system or note.internal or note.confidential)]

    async def _add_note(self, item: str, body: str) -> None:
        path = f"{self._project}/{item}/notes"
        await self.api.send(Reply, "POST", path, body=_without_quick_actions(body))

    async def _failures(self, pipeline: _Pipeline, depth: int) -> list[FailedJob] | None:
        """List what failed in a pipeline and in those that it triggered, or None if one runs."""
        if pipeline.status not in _ENDED:
            return None
        # A fork's pipeline runs in the fork, or in the target if a member has started it.
        project = f"projects/{pipeline.project_id}"
        failures, triggers = [], set()
        for job in await self._failed(f"{project}/pipelines/{pipeline.id}/jobs"):
            trace = await self.api.log(f"{project}/jobs/{job.id}/trace")
            log = _SECTION_MARK.sub("", trace).strip()
            failures.append(FailedJob(job.name, job.web_url, log or job.failure_reason or ""))
        for job in await self._failed(f"{project}/pipelines/{pipeline.id}/bridges"):
            triggers.add(job.name)
            below: list[FailedJob] | None = []
            if job.downstream_pipeline and depth:
                below = await self._failures(job.downstream_pipeline, depth - 1)
            if below is None:
                return None
            failures += below or [FailedJob(job.name, job.web_url, job.failure_reason or "")]
        known = {failure.name for failure in failures} | triggers
        path = f"{project}/repository/commits/{pipeline.sha}/statuses"
        failures += [
            FailedJob(status.name, status.target_url, status.description or "")
            for status in await self._failed(path, pipeline_id=pipeline.id)
            if status.name not in known
        ]
        return failures or [
            FailedJob("pipeline", pipeline.web_url, "It failed with no job to show.")
        ]

    async def _failed(self, path: str, **query: int) -> list[_Job]:
        jobs: list[_Job] = []
        with suppress_refusal(403, 404):  # another project's pipeline may be closed to us
            jobs = await self.api.linked_pages(_Job, path, **query)
        latest = {job.name: job for job in sorted(jobs, key=lambda job: job.id)}.values()
        return [job for job in latest if job.status == "failed" and not job.allow_failure]


def _name(user: _User | None) -> str | None:
    return user.username if user else None


def _without_quick_actions(text: str) -> str:
    """Keep GitLab from running a line such as `/merge` as a command of the token's user."""
    return re.sub(r"(?m)^(\s*)/(?=\r*[A-Za-z][\w\r]*(\s|$))", "\\1\u200b/", text)
