"""Tasks that come from a forge's issues, and starting a daemon for what is queued."""

import logging
from contextlib import suppress
from datetime import UTC, datetime, timedelta

from cyberined.api.issue_requests import IssueReader
from cyberined.api.submit import draft, target_of
from cyberined.config.files import read_user_settings
from cyberined.errors import CyberineError, UsageError
from cyberined.forges.base import Forge, ForgeError, ForgeUnavailableError, Issue, Labelling
from cyberined.git.command import Git
from cyberined.git.repository import Repository
from cyberined.lifecycle.forge import find_marked, forge_of, forge_remote, may_write
from cyberined.lifecycle.forge_texts import block, mark
from cyberined.lifecycle.issue_links import names_parts
from cyberined.model.base import now
from cyberined.model.names import RunId
from cyberined.model.request import Request
from cyberined.model.run import Run
from cyberined.model.steps import key_of
from cyberined.runs.liveness import ensure_daemon
from cyberined.runs.lookup import taken_ids, unarchived_runs

_SAME_MOMENT = timedelta(seconds=5)
_NEVER = datetime.max.replace(tzinfo=UTC)
_POLLS_BETWEEN_TRIES = 10
_log = logging.getLogger(__name__)


async def start_daemon(repo: Repository) -> list[str]:
    """Start a daemon if none is serving, and return a notice if one was started."""
    log = await ensure_daemon(repo)
    return [f"started a daemon, which logs to {log}"] if log else []


async def request_from_issue(repo: Repository, here: Git, number: int, like: Request) -> Request:
    remote = await forge_remote(repo, await target_of(repo, here, like))
    forge = await forge_of(repo, remote)
    issue = await forge.issue(number)
    if not issue.is_open:
        raise UsageError(f"{issue.url} is closed", hint="Reopen it first.")
    runs = await _runs_by_issue(repo, remote)
    if epic := _backlog_with(number, runs):
        raise UsageError(
            f"#{number} is a sub-task in the backlog {epic}", hint=f"See `cyberine show {epic}`."
        )
    return await IssueReader(forge, {one: runs[one].id for one in runs}).request(issue, like)


async def _runs_by_issue(repo: Repository, remote: str) -> dict[int, Run]:
    """Map issues to their runs that have not ended. A backlog stands for its unmade items."""
    links = [
        (run, link)
        for run in await unarchived_runs(repo)
        if (link := run.admitted and run.admitted.issue) and link.remote == remote
    ]
    made = {(run.item.backlog, link.number) for run, link in links if run.item}
    found: dict[int, Run] = {}
    for run, link in links:
        if run.state not in ("completed", "cancelled", "failed"):
            numbers = link.numbers if run.backlog else [link.number]
            found |= {number: run for number in numbers if (run.id, number) not in made}
    return found


def _backlog_with(number: int, runs: dict[int, Run]) -> RunId | None:
    """Name the backlog that is going to do an issue as a sub-task."""
    if not ((run := runs.get(number)) and (link := run.config.issue)):
        return None
    return run.item.backlog if run.item else run.id if link.number != number else None


class LabelledIssues:
    """Makes a run each time that someone with write access puts the label on an issue."""

    def __init__(self, repo: Repository) -> None:
        self._repo = repo
        self._next_try: dict[tuple[str, int, datetime], datetime] = {}
        """When an issue needs another look, unless it changes before."""

    async def take_new(self, label: str) -> None:
        repo = self._repo
        remote = await forge_remote(repo, await target_of(repo, repo.git, Request(label)))
        forge = await forge_of(repo, remote)
        if not await may_write(forge):  # or a stranger's project could spend the user's money
            raise UsageError(
                f"the login may not push to {forge.project}, so its issues are not taken",
                hint="Use `cyberine run --issue N`.",
            )
        listed = {
            (label, one.number, one.updated): one for one in await forge.labelled_issues(label)
        }
        self._next_try = {key: self._next_try.get(key, now()) for key in listed}
        due = [key for key in listed if self._next_try[key] <= now()]
        if len(due) > 1:  # epics go first, so that their labelled sub-issues become their items
            is_epic = {key: await names_parts(forge, listed[key]) for key in due}
            due.sort(key=lambda key: not is_epic[key])
        pause = timedelta(seconds=read_user_settings().user_only.forge.poll * _POLLS_BETWEEN_TRIES)
        for key in due:
            is_settled = await self._take(forge, remote, listed[key], label)
            self._next_try[key] = _NEVER if is_settled else now() + pause

    async def _take(self, forge: Forge, remote: str, issue: Issue, label: str) -> bool:
        """Make a run of a labelled issue if one is due. Return False to have it tried again."""
        repo, labelling = self._repo, await forge.labelling(issue.number, label)
        if labelling is None or not await forge.can_write(labelling.by):
            return labelling is not None
        key = key_of(issue.url, labelling.id)
        run_id = RunId(f"issue-{issue.number}-{key[:4]}")
        if await taken_ids(repo, [run_id]):
            return True
        comments = await forge.issue_comments(issue.number)
        for topic in ("taken", "changed"):  # perhaps by another machine's daemon
            if await find_marked(forge, comments, f"{topic} {key}"):
                return True

        async def say(topic: str, text: str) -> None:
            if not await find_marked(forge, comments, f"{topic} {key}"):
                with suppress(ForgeError, ForgeUnavailableError):
                    await forge.comment_on_issue(issue.number, mark(f"{topic} {key}") + text)

        async def is_approved(part: Issue) -> bool:
            return await _covers(forge, labelling, part) or await _covers(
                forge, await forge.labelling(part.number, label), part
            )

        runs = await _runs_by_issue(repo, remote)
        if epic := _backlog_with(issue.number, runs):
            await say("taken", f"This is a sub-task in the backlog `{epic}`, and runs there.")
            return True
        if not await _covers(forge, labelling, issue):
            await say(
                "changed",
                "This issue has changed since it got the label, and its author has no write "
                "access. To have it taken as it reads now, remove the label and set it again.",
            )
            return True
        try:
            reader = IssueReader(forge, {one: runs[one].id for one in runs}, is_approved)
            request = await reader.request(issue, Request(label))
            journal = await (await draft(repo, repo.git, request, run_id, labelling.by)).submit()
        except ForgeUnavailableError:
            raise
        except CyberineError as error:
            await say("refused", f"No run has started yet:\n\n{block(error.in_full())}")
            return False
        _log.info("%s: taken from %s", run_id, issue.url)
        notices = "\n".join(journal.run.notices)
        await say("taken", f"Queued as run `{run_id}`." + (notices and f"\n\n{block(notices)}"))
        return True


async def _covers(forge: Forge, labelling: Labelling | None, issue: Issue) -> bool:
    """Say whether an issue's text is a writer's, or was there when a writer set the label."""
    if not (labelling and await forge.can_write(labelling.by)):
        return False
    # No forge says when the text was last edited, only when anything about the issue changed.
    return issue.updated <= labelling.at + _SAME_MOMENT or await forge.can_write(issue.author)
