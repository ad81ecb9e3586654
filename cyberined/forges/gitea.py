"""Gitea and Forgejo."""

import logging
from contextlib import suppress

from cyberined.forges.base import (
    Comment,
    FailedJob,
    Head,
    Labelling,
    PullRequest,
    RefusedError,
    suppress_refusal,
)
from cyberined.forges.common import (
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
from cyberined.forges.rest import Reply

_log = logging.getLogger(__name__)


class _Event(CommentReply):
    type: str
    label: Label | None = None


class _LineComment(CommentReply):
    path: str
    position: int = 0
    original_position: int = 0


class _Status(Reply):
    id: int
    context: str
    status: str
    description: str = ""
    target_url: str = ""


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
    async def failed_jobs(self, pull_request: PullRequest) -> list[FailedJob]:
        statuses = await self._list(_Status, f"commits/{pull_request.head}/statuses")
        latest = {one.context: one for one in sorted(statuses, key=lambda one: one.id)}.values()
        if any(one.status == "pending" for one in latest):
            return []
        failed = [one for one in latest if one.status in ("failure", "error")]
        has_actions = any("/actions/runs/" in one.target_url for one in failed)
        jobs = await self._actions_jobs(pull_request.head) if has_actions else []
        return [await self._failed_job(status, jobs) for status in failed]

    async def pull_request_comments(self, number: int) -> list[Comment]:
        comments = await self._comments_by_people(number)
        for review in await self._list(Review, f"pulls/{number}/reviews"):
            comments += review.as_comments()
            if review.comments_count and review.state != "PENDING" and not review.is_by_bot:
                path = f"{self._repo}/pulls/{number}/reviews/{review.id}/comments"
                comments += [
                    one.as_comment()._replace(
                        created=max(one.created_at, review.submitted_at or one.created_at),
                        path=one.path,
                        line=one.position or one.original_position or None,
                    )
                    for one in await self.api.get(list[_LineComment], path)
                ]
        return oldest_first(comments)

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

    async def _actions_jobs(self, commit: str) -> list[_ActionsItem]:
        jobs = []
        with suppress(RefusedError):  # Gitea lists runs since 1.25, and to owners alone
            runs = await self._list(_ActionsItem, "actions/runs", "workflow_runs", head_sha=commit)
            for run in runs:
                jobs += await self._list(_ActionsItem, f"actions/runs/{run.id}/jobs", "jobs")
        return jobs

    async def _failed_job(self, status: _Status, jobs: list[_ActionsItem]) -> FailedJob:
        url, log = status.target_url, ""
        if url.startswith("/"):
            url = f"{self.api.url.scheme}://{self.api.url.netloc.decode()}{url}"
        for job in jobs:
            if status.target_url and job.html_url.endswith(status.target_url):
                log = await self.api.log(f"{self._repo}/actions/jobs/{job.id}/logs")
        return FailedJob(status.context, url or None, log or status.description)


def _has(users: list[User], name: str) -> bool:
    return any(user.login.lower() == name.lower() for user in users)
