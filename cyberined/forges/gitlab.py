"""GitLab, where a pull request is a merge request.

The role Developer, or a higher one, gives write access. Internal notes are not read, and an issue's
sub-issues are its first 100 child items. Uploads need GitLab 17.4. A group as reviewer stands for
each of its members. A merge request must be up to date under the fast-forward and semi-linear
methods, unless GitLab rebases it.
"""

import re
from collections.abc import Sequence
from datetime import datetime
from urllib.parse import unquote

from cyberined.forges.base import (
    APPROVAL_STATUS,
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
    STATUS_WIDTH,
    Label,
    RestForge,
    given,
    oldest_first,
    segment,
)
from cyberined.forges.gitlab_ci import Pipeline, jobs_of
from cyberined.forges.jobs import failures_in_queue, summarise
from cyberined.forges.rest import GraphReply, Reply
from cyberined.model.names import Oid
from cyberined.text import one_line

_DEVELOPER = 30
_ON_A_TRAIN = ("idle", "fresh", "stale", "merging")
_BOT_NAME = re.compile(r"(project|group)_\d+_bot(_?\w+)?|service_account_\w+")
_UPLOAD = re.compile(r"(?:-/project/\d+/)?uploads/([0-9a-f]{32})/(\w[^/?#]*)")
_CHILDREN = """
query($project: ID!, $iid: String!) {
  project(fullPath: $project) { workItems(iid: $iid) { nodes { widgets {
    ... on WorkItemWidgetHierarchy { children(first: 100) { nodes {
      iid webUrl title description state updatedAt author { username }
    } } }
  } } } }
}"""


class _User(Reply):
    id: int
    username: str
    bot: bool = False
    email: str | None = None
    public_email: str | None = None

    @property
    def is_bot(self) -> bool:
        return self.bot or bool(_BOT_NAME.fullmatch(self.username))


class _Member(Reply):
    access_level: int
    state: str = "active"


class _Project(Reply):
    id: int
    merge_method: str = "merge"
    merge_trains_enabled: bool | None = None
    automatic_rebase_enabled: bool | None = None


class _MergeRequest(Reply):
    iid: int
    web_url: str
    state: str
    title: str
    description: str | None = None
    draft: bool = False
    sha: Oid | None = None
    source_branch: str
    target_branch: str
    source_project_id: int | None = None
    detailed_merge_status: str | None = None
    merge_commit_sha: Oid | None = None
    squash_commit_sha: Oid | None = None
    merge_user: _User | None = None
    merged_at: datetime | None = None
    closed_by: _User | None = None
    closed_at: datetime | None = None
    reviewers: list[_User] | None = None
    head_pipeline: Pipeline | None = None

    def as_pull_request(self) -> PullRequest:
        contents = (self.sha or Oid(""), self.target_branch, self.description or "", self.draft)
        known = PullRequest(self.iid, self.web_url, "open", *contents)
        if self.state == "merged":
            # A fast-forward makes no merge commit.
            tip = self.merge_commit_sha or self.squash_commit_sha or self.sha
            by, at = _name(self.merge_user), self.merged_at
            return known._replace(state="merged", merged_as=tip, ended_by=by, ended_at=at)
        if self.state == "closed":
            by, at = _name(self.closed_by), self.closed_at
            return known._replace(state="closed", ended_by=by, ended_at=at)
        return known


class _Approval(Reply):
    user: _User


class _Approvals(Reply):
    approved_by: tuple[_Approval, ...] = ()


class _Version(Reply):
    """The state of a merge request after a push."""

    head_commit_sha: str | None = None
    created_at: datetime


class _Commit(Reply):
    parent_ids: list[str]


class _Status(Reply):
    """A commit status, or a merge request's place on a merge train."""

    status: str


class _Line(Reply):
    new_line: int | None = None
    old_line: int | None = None


class _Range(Reply):
    start: _Line


class _Position(_Line):
    new_path: str | None = None
    line_range: _Range | None = None


class _Note(Reply):
    id: int
    body: str
    author: _User
    created_at: datetime
    system: bool
    internal: bool | None = None
    confidential: bool | None = None  # the earlier name of `internal`
    resolved: bool | None = None
    position: _Position | None = None

    @property
    def is_shown(self) -> bool:
        """Whether someone wrote it in public. An answer might repeat an internal note."""
        return not (self.system or self.internal or self.confidential)

    def as_comment(self, thread: str | None = None) -> Comment:
        at = self.position or _Position()
        start = at.line_range.start if at.line_range else at
        is_on_old_side = bool(at.old_line and not at.new_line)
        first, last = (one.old_line if is_on_old_side else one.new_line for one in (start, at))
        return Comment(
            *(f"note-{self.id}", self.author.username, self.body, self.created_at),
            path=at.new_path,
            line=last,
            first_line=first if first != last else None,
            is_on_old_side=is_on_old_side,
            thread=thread,
            is_resolved=bool(self.resolved),
            is_by_bot=self.author.is_bot,
        )


class _Discussion(Reply):
    id: str
    individual_note: bool
    notes: list[_Note]


class _Issue(Reply):
    iid: int
    web_url: str
    title: str
    description: str | None = None
    author: _User
    state: str
    updated_at: datetime
    labels: list[str]
    link_type: str | None = None

    def as_issue(self) -> Issue:
        texts = (self.web_url, self.title, self.description or "", self.author.username)
        return Issue(self.iid, *texts, self.state == "opened", self.updated_at)


class _Author(Reply):
    username: str = DELETED_USER


class _Child(GraphReply):
    iid: int
    web_url: str
    title: str
    description: str | None = None
    author: _Author | None = None
    state: str
    updated_at: datetime

    def as_issue(self) -> Issue:
        author = (self.author or _Author()).username
        texts = (self.web_url, self.title, self.description or "", author)
        return Issue(self.iid, *texts, self.state == "OPEN", self.updated_at)


class _Children(Reply):
    nodes: list[_Child]


class _Widget(Reply):
    children: _Children | None = None


class _WorkItem(Reply):
    widgets: list[_Widget] | None = None


class _LabelEvent(Reply):
    id: int
    action: str
    created_at: datetime
    user: _User | None = None
    label: Label | None = None


class GitLab(RestForge):
    has_optional_statuses = False  # each joins the pipeline, and decides its outcome
    _draft_prefix = re.compile(r"^(\s*(Draft:|\[Draft\]|\(Draft\))\s*)+", re.IGNORECASE)

    @property
    def _project(self) -> str:
        return f"projects/{segment(self.project)}"

    async def login(self) -> str:
        user = await self.api.get(_User, "user")
        await self.api.get(_Project, self._project)
        return user.username

    async def user_with_email(self, email: str) -> str | None:
        # The search also finds names that are like the address.
        for found in await self.api.get(list[_User], "users", search=email, per_page="5"):
            user = await self.api.get(_User, f"users/{found.id}")
            if email.lower() in (one.lower() for one in (user.public_email, user.email) if one):
                return user.username
        return None

    async def update_pull_request(
        self, number: int, *, body: str | None = None, target: str | None = None
    ) -> None:
        description = body and _without_quick_actions(body)
        await self._edit(number, **given(description=description, target_branch=target))

    async def reopen_pull_request(self, number: int) -> None:
        await self._edit(number, state_event="reopen")

    async def request_review(self, number: int, reviewer: str) -> None:
        if "/" in reviewer:  # only users can be reviewers
            users = await self.api.linked_pages(_User, f"groups/{segment(reviewer)}/members")
        elif user := await self._user_named(reviewer):
            users = [user]
        else:
            raise RefusedError("there is no such user", 404, hint="Correct the name.")
        users = [*((await self._merge_request(number)).reviewers or ()), *users]
        await self._edit(number, reviewer_ids=list(dict.fromkeys(one.id for one in users)))

    async def add_labels(self, number: int, labels: Sequence[str]) -> None:
        await self._edit(number, add_labels=",".join(labels))

    async def pull_request(self, number: int) -> PullRequest:
        return (await self._merge_request(number)).as_pull_request()

    async def is_queued(self, pull: PullRequest) -> bool:
        with suppress_refusal(403, 404):  # it is on no train, or the tier has none
            path = f"{self._project}/merge_trains/merge_requests/{pull.number}"
            return (await self.api.get(_Status, path)).status in _ON_A_TRAIN
        return False

    async def must_be_up_to_date(self, pull: PullRequest) -> bool:
        project = await self.api.get(_Project, self._project)
        if project.merge_method == "merge":
            return False
        if not (project.merge_trains_enabled or project.automatic_rebase_enabled):
            return True
        # This names only the first obstacle, such as a missing approval.
        return (await self._merge_request(pull.number)).detailed_merge_status == "need_rebase"

    async def approvers(self, number: int) -> set[str]:
        found = await self.api.get(_Approvals, f"{self._project}/merge_requests/{number}/approvals")
        return {one.user.username for one in found.approved_by if not one.user.is_bot}

    async def checks(self, pull: PullRequest, branch: str) -> Checks:
        pipeline = (await self._merge_request(pull.number)).head_pipeline
        if not pipeline or not await self._has_tested(pipeline, pull):
            return Checks()
        jobs = await jobs_of(self.api, pipeline)
        if pipeline.is_of_a_train:
            jobs = [job for job in jobs if job.state != "failed"] + failures_in_queue(jobs)
        return summarise(jobs)

    async def checks_of(self, commit: Oid) -> Checks:
        pipelines: list[Pipeline] = []
        with suppress_refusal(403):  # CI is switched off
            pipelines = await self.api.get(list[Pipeline], f"{self._project}/pipelines", sha=commit)
        # A schedule often runs other jobs than a push does.
        latest = max(pipelines, key=lambda one: (one.source != "schedule", one.id), default=None)
        return summarise(await jobs_of(self.api, latest)) if latest else Checks()

    async def set_approval_status(self, pull: PullRequest, passes: bool, description: str) -> None:
        request, state = await self._merge_request(pull.number), "success" if passes else "pending"
        project = f"projects/{request.source_project_id}"
        which = {"name": APPROVAL_STATUS, "ref": request.source_branch}
        path = f"{project}/repository/commits/{pull.head}/statuses"
        # GitLab refuses to set a status to the state that it has.
        if state not in (one.status for one in await self.api.get(list[_Status], path, **which)):
            status = {"state": state, "description": one_line(description, STATUS_WIDTH)}
            await self.api.send(Reply, "POST", f"{project}/statuses/{pull.head}", **which, **status)

    async def pull_request_comments(self, number: int) -> list[Comment]:
        path = f"{self._project}/merge_requests/{number}/discussions"
        return oldest_first(
            note.as_comment(None if discussion.individual_note else discussion.id)
            for discussion in await self.api.linked_pages(_Discussion, path)
            for note in discussion.notes
            if note.is_shown
        )

    async def comment_on_pull_request(
        self, number: int, body: str, thread: str | None = None
    ) -> None:
        if thread:
            with suppress_refusal(404):  # the thread was deleted
                await self._add_note(f"merge_requests/{number}/discussions/{segment(thread)}", body)
                return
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

    async def blockers(self, number: int) -> list[Issue]:
        with suppress_refusal(403, 404):
            linked = await self.api.get(list[_Issue], f"{self._project}/issues/{number}/links")
            return [one.as_issue() for one in linked if one.link_type == "is_blocked_by"]
        return []

    async def sub_issues(self, number: int) -> list[Issue]:
        path, which = (
            ("project", "workItems", "nodes"),
            {"project": self.project, "iid": str(number)},
        )
        with suppress_refusal(403, 404, 422):  # it has no work items
            items = await self.api.graphql(list[_WorkItem], _CHILDREN, *path, **which)
            lists = (widget.children for item in items for widget in item.widgets or ())
            return [child.as_issue() for children in lists if children for child in children.nodes]
        return []

    async def image(self, number: int, link: str) -> bytes | None:
        place = self._path_in_project(link)
        if not (upload := _UPLOAD.fullmatch(unquote(place))):
            return None
        path = f"{self._project}/uploads/{upload[1]}/{segment(upload[2])}"
        return await self.api.file(f"{self.api.url}{path}")

    async def issue_comments(self, number: int) -> list[Comment]:
        path = f"{self._project}/issues/{number}/notes"
        notes = await self.api.linked_pages(_Note, path, order_by="created_at", sort="asc")
        return oldest_first(note.as_comment() for note in notes if note.is_shown)

    async def comment_on_issue(self, number: int, body: str) -> None:
        await self._add_note(f"issues/{number}", body)

    async def close_issue(self, number: int) -> None:
        await self.api.send(Reply, "PUT", f"{self._project}/issues/{number}", state_event="close")

    async def _user_named(self, name: str) -> _User | None:
        found = await self.api.get(list[_User], "users", username=name)
        return next((one for one in found if one.username.lower() == name.lower()), None)

    async def _has_write_access(self, user: str) -> bool:
        if not (found := await self._user_named(user)):
            return False
        member = await self.api.find(_Member, f"{self._project}/members/all/{found.id}")
        return bool(member and member.state == "active" and member.access_level >= _DEVELOPER)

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

    async def _title(self, number: int) -> str:
        return (await self._merge_request(number)).title

    async def _edit(self, number: int, **fields: object) -> None:
        await self.api.send(Reply, "PUT", f"{self._project}/merge_requests/{number}", **fields)

    async def _add_note(self, item: str, body: str) -> None:
        path = f"{self._project}/{item}/notes"
        await self.api.send(Reply, "POST", path, body=_without_quick_actions(body))

    async def _has_tested(self, pipeline: Pipeline, pull: PullRequest) -> bool:
        """Say whether a pipeline is of this head, or of its merge, and not of an earlier one."""
        if pipeline.sha == pull.head:
            return True
        if pipeline.is_of_a_train:  # which may have squashed or rebased the head
            path = f"{self._project}/merge_requests/{pull.number}/versions"
            return any(
                one.head_commit_sha == pull.head and one.created_at <= pipeline.created_at
                for one in await self.api.linked_pages(_Version, path)
            )
        path = f"projects/{pipeline.project_id}/repository/commits/{pipeline.sha}"
        commit = await self.api.find(_Commit, path)
        return bool(commit and pull.head in commit.parent_ids[1:])


def _name(user: _User | None) -> str | None:
    return user.username if user else None


def _without_quick_actions(text: str) -> str:
    """Keep GitLab from running a line such as `/merge` as a command of the token's user."""
    return re.sub(r"(?m)^(\s*)/(?=\r*[A-Za-z][\w\r]*(\s|$))", "\\1\u200b/", text)
