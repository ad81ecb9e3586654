"""Gitea and Forgejo.

A draft's title starts with `WIP:`, a thread is the comments on one line, and there are no sub-
issues. The logs of Actions need Gitea 1.25, and a token whose user owns the repository or its
organisation. If an organisation has teams that may not push, the token's user must be an owner or a
member of those teams to tell their members from writers. A user whose access is unknown gives no
orders.
"""

import logging
import re
from collections.abc import Sequence
from contextlib import suppress
from fnmatch import fnmatchcase
from urllib.parse import quote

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
    UUID,
    CommentReply,
    GitHubStyleForge,
    Label,
    Permission,
    Pull,
    Review,
    T,
    User,
    oldest_first,
    segment,
)
from cyberined.forges.jobs import Job, State, state_of_status, summarise
from cyberined.forges.rest import Reply
from cyberined.model.names import Oid

_log = logging.getLogger(__name__)

_LABEL_COLOUR = "#ededed"


class _Event(CommentReply):
    type: str
    label: Label | None = None


class _LineComment(CommentReply):
    path: str
    position: int = 0
    original_position: int = 0
    """The line on the old side, for a comment that has no `position` on the new one."""
    diff_hunk: str = ""
    resolver: User | None = None

    @property
    def thread(self) -> str:
        return f"{self.position or -self.original_position}:{self.path}"


class _Status(Reply):
    id: int
    context: str
    status: str
    description: str = ""
    target_url: str = ""

    @property
    def is_of_actions(self) -> bool:
        return "/actions/runs/" in self.target_url

    @property
    def state(self) -> State:
        state = state_of_status(self.status)
        # Only its description, which is never translated, says that a job is blocked or cancelled.
        if not self.is_of_actions or self.description == "Blocked by required conditions":
            return state
        if self.description == "Has been cancelled":
            return "ended"
        return "running" if state == "waiting" else state


class _Branch(Reply):
    protected: bool = False
    enable_status_check: bool = False
    status_check_contexts: list[str] | None = None
    effective_branch_protection_name: str = ""
    """Told to the repository's administrators alone."""

    @property
    def required(self) -> list[str]:
        patterns = (self.enable_status_check and self.status_check_contexts) or []
        is_understood = not any(set(one) & set("{\\") for one in patterns)
        return patterns if is_understood else []


class _Protection(Reply):
    block_on_outdated_branch: bool = False


class _Asset(Reply):
    uuid: str


class _WithAssets(Reply):
    id: int
    assets: list[_Asset] | None = None


class _ActionsItem(Reply):
    """A workflow's run, or a job of one."""

    id: int
    html_url: str


class _Team(Reply):
    id: int
    permission: str
    units_map: dict[str, str] | None = None

    @property
    def can_write(self) -> bool:
        code = (self.units_map or {}).get("repo.code", "none")
        return self.permission in ("admin", "owner") or Permission(permission=code).can_write


class Gitea(GitHubStyleForge):
    _draft_prefix = re.compile(r"^((WIP:|\[WIP\]:?)\s*)+", re.IGNORECASE)

    async def user_with_email(self, email: str) -> str | None:
        with suppress_refusal(403, 404):
            found = await self.api.numbered_pages(User, "users/search", "data", q=email)
            return next((one.login for one in found if one.has_email(email)), None)
        return None

    async def add_labels(self, number: int, labels: Sequence[str]) -> None:
        added = await self._add_labels(number, labels)
        # Gitea ignores a label that does not exist, where the other forges make it.
        if new := [name for name in labels if not any(one.is_named(name) for one in added)]:
            for name in new:
                path = f"{self._repo}/labels"
                await self.api.send(Reply, "POST", path, name=name, color=_LABEL_COLOUR)
            await self._add_labels(number, new)

    async def is_queued(self, pull: PullRequest) -> bool:
        return False

    async def must_be_up_to_date(self, pull: PullRequest) -> bool:
        """Read the target's protection rule. If that is hidden, assume so for a protected branch.

        Anyone but an administrator learns of the rule only by trying to merge.
        """
        branch = await self._branch(pull.target)
        if rule := branch.effective_branch_protection_name:
            with suppress_refusal(403, 404):
                path = f"{self._repo}/branch_protections/{segment(rule)}"
                return (await self.api.get(_Protection, path)).block_on_outdated_branch
        return branch.protected

    async def checks(self, pull: PullRequest, branch: str) -> Checks:
        required = (await self._branch(branch)).required
        return summarise(await self._jobs(pull.head), required, fnmatchcase)

    async def checks_of(self, commit: Oid) -> Checks:
        return summarise(await self._jobs(commit))

    async def pull_request_comments(self, number: int) -> list[Comment]:
        comments = [one.as_comment() for one in await self._conversation(number)]
        for review in await self._reviews(number):
            comments += review.as_comments()
            if review.comments_count and review.state != "PENDING":
                comments += await self._line_comments(number, review)
        return oldest_first(comments)

    async def comment_on_pull_request(
        self, number: int, body: str, thread: str | None = None
    ) -> None:
        if not thread:
            await self.comment_on_issue(number, body)
            return
        line, _, file = thread.partition(":")
        side = "old_position" if int(line) < 0 else "new_position"
        reply = {"path": file, side: abs(int(line)), "body": body}
        path = f"{self._repo}/pulls/{number}/reviews"
        await self.api.send(Reply, "POST", path, event="COMMENT", comments=[reply])

    async def blockers(self, number: int) -> list[Issue]:
        return await self._related(number, "dependencies")

    async def sub_issues(self, number: int) -> list[Issue]:
        return []

    async def image(self, number: int, link: str) -> bytes | None:
        place = self._path_in_project(link)
        if not (upload := re.fullmatch(f"attachments/({UUID})", place)):
            return None
        # The link does not name the project, and the token may open those of others.
        texts = [await self.api.get(_WithAssets, f"{self._repo}/issues/{number}")]
        texts += await self._list(_WithAssets, f"issues/{number}/comments")
        is_attached = any(one.uuid == upload[1] for text in texts for one in text.assets or ())
        return await self.api.file(f"{self._home}{place}") if is_attached else None

    async def labelling(self, number: int, label: str) -> Labelling | None:
        for event in reversed(await self._timeline(number)):
            # The body is "1" where the label was added, and empty where it was removed.
            if event.type == "label" and event.body and event.label and event.label.is_named(label):
                return Labelling(str(event.id), event.author, event.created_at)
        return None

    async def _list(self, shape: type[T], path: str, key: str = "", /, **query: str) -> list[T]:
        return await self.api.numbered_pages(shape, f"{self._repo}/{path}", key, **query)

    async def _timeline(self, number: int) -> list[_Event]:
        return await self._list(_Event, f"issues/{number}/timeline")

    async def _has_write_access(self, user: str) -> bool:
        """Work out the access from what the token's user may see.

        Only a repository's administrators are told another's permission, and it leaves out teams
        that may write to the code but not to all else. Everyone is told the assignees: those who
        may write, and the members of some teams that may not.
        """
        path = f"{self._repo}/collaborators/{segment(user)}/permission"
        told = None
        with suppress_refusal(403):
            told = await self.api.find(Permission, path)
            if told is None or told.can_write:
                return told is not None
        if not _has(await self.api.get(list[User], f"{self._repo}/assignees"), user):
            return False
        teams: list[_Team] = []
        with suppress_refusal(405):  # which says that no organisation owns the repository
            teams = await self.api.get(list[_Team], f"{self._repo}/teams")
        memberships = [(team.can_write, await self._is_member(team, user)) for team in teams]
        in_others = {is_member for can_write, is_member in memberships if not can_write}
        if (True, True) in memberships or in_others <= {False}:
            return True
        if not told and None in {is_member for _, is_member in memberships}:
            _log.warning(
                "%s is ignored, as the token's user is not told whether they may write to %s; "
                "make it an owner of the organisation, or a member of its teams",
                *(user, self.project),
            )
        return False

    async def _is_member(self, team: _Team, user: str) -> bool | None:
        """Say whether the user is in the team, or return None if its members are not shown."""
        with suppress_refusal(403, 404):
            return _has(await self.api.numbered_pages(User, f"teams/{team.id}/members"), user)
        return None

    async def _create(
        self, head: Head, target: str, title: str, body: str, draft: bool
    ) -> PullRequest:
        pull = await self.api.send(
            Pull,
            "POST",
            f"{self._repo}/pulls",
            head=self._qualified(head) if self._is_fork(head) else head.branch,
            base=target,
            title=f"WIP: {title}" if draft else title,
            body=body,
        )
        return await self._convert(pull)

    async def _open_for(self, head: Head) -> int | None:
        wanted = (self._full_name(head).lower(), head.branch)
        for pull in await self._list(Pull, "pulls", state="open"):
            if pull.head.repo and (pull.head.repo.full_name.lower(), pull.head.ref) == wanted:
                return pull.number
        return None

    async def _closer(self, number: int) -> str | None:
        events = reversed(await self._timeline(number))
        return next((event.author for event in events if event.type == "close"), None)

    async def _line_comments(self, number: int, review: Review) -> list[Comment]:
        path = f"{self._repo}/pulls/{number}/reviews/{review.id}/comments"
        found = sorted(await self.api.get(list[_LineComment], path), key=lambda one: one.id)
        # Only a thread's first comment is marked. A later review of the same line is not resolved.
        resolved = {one.thread for one in found if one.resolver}
        return [
            one.as_comment()._replace(
                created=max(one.created_at, review.submitted_at or one.created_at),
                path=one.path,
                line=one.position or one.original_position or None,
                is_on_old_side=bool(one.original_position and not one.position),
                hunk=one.diff_hunk,
                thread=one.thread,
                is_resolved=one.thread in resolved,
            )
            for one in found
        ]

    async def _branch(self, name: str) -> _Branch:
        with suppress_refusal(403, 404):
            return await self.api.get(_Branch, f"{self._repo}/branches/{quote(name)}")
        return _Branch()

    async def _jobs(self, commit: Oid) -> list[Job]:
        """Make a job of the latest status of each name."""
        listed = await self._list(_Status, f"commits/{commit}/statuses")
        statuses = {one.context: one for one in sorted(listed, key=lambda one: one.id)}.values()
        has_logs = any(one.is_of_actions and one.state == "failed" for one in statuses)
        of_actions = await self._actions_jobs(commit) if has_logs else []
        return [self._job(status, of_actions) for status in statuses]

    async def _actions_jobs(self, commit: str) -> list[_ActionsItem]:
        jobs = []
        with suppress(RefusedError):  # Gitea lists runs since 1.25, and to owners alone
            runs = await self._list(_ActionsItem, "actions/runs", "workflow_runs", head_sha=commit)
            for run in runs:
                jobs += await self._list(_ActionsItem, f"actions/runs/{run.id}/jobs", "jobs")
        return jobs

    def _job(self, status: _Status, of_actions: list[_ActionsItem]) -> Job:
        url, log_path = status.target_url, None
        for job in of_actions:
            if url and job.html_url.endswith(url):
                log_path = f"{self._repo}/actions/jobs/{job.id}/logs"
        if url.startswith("/"):
            url = f"{self.api.url.scheme}://{self.api.url.netloc.decode()}{url}"
        return Job(status.context, status.state, url or None, status.description, log_path)


def _has(users: list[User], name: str) -> bool:
    return any(user.login.lower() == name.lower() for user in users)
