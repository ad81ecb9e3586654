"""Tasks that come from a forge's issues, and starting a daemon for what is queued."""

import logging
from contextlib import suppress
from dataclasses import replace
from datetime import datetime, timedelta

from cyberined.api.submit import draft, target_of
from cyberined.errors import CyberineError, UsageError
from cyberined.forges.base import Comment, Forge, ForgeError, Issue
from cyberined.git.command import Git
from cyberined.git.repository import Repository
from cyberined.lifecycle.forge import by_writers, find_marked, forge_of, forge_remote, may_write
from cyberined.lifecycle.forge_texts import block, mark
from cyberined.model.names import RunId
from cyberined.model.request import Request
from cyberined.model.steps import key_of
from cyberined.runs.liveness import ensure_daemon
from cyberined.runs.lookup import taken_ids

_SAME_MOMENT = timedelta(seconds=5)
_log = logging.getLogger(__name__)


async def start_daemon(repo: Repository) -> list[str]:
    """Start a daemon if none is serving, and return a notice if one was started."""
    log = await ensure_daemon(repo)
    return [f"started a daemon, which logs to {log}"] if log else []


async def request_from_issue(repo: Repository, here: Git, number: int, like: Request) -> Request:
    forge = await forge_of(repo, await forge_remote(repo, await target_of(repo, here, like)))
    issue = await forge.issue(number)
    if not issue.is_open:
        raise UsageError(f"{issue.url} is closed", hint="Reopen it first.")
    task = await _task_of(forge, issue, await forge.issue_comments(number))
    return replace(like, task=task, issue=number)


async def _task_of(forge: Forge, issue: Issue, comments: list[Comment]) -> str:
    said = [f"{one.author} adds:\n{one.body}" for one in await by_writers(forge, comments)]
    text = "\n\n".join(filter(None, [issue.title, issue.body.strip(), *said]))
    return text.replace("\r\n", "\n").replace("\0", "")


class LabelledIssues:
    """Makes a run each time that someone with write access puts the label on an issue."""

    def __init__(self, repo: Repository) -> None:
        self._repo = repo
        self._settled: set[tuple[str, int, datetime]] = set()
        """The issues that need nothing until they change."""

    async def take_new(self, label: str) -> None:
        repo = self._repo
        target = await target_of(repo, repo.git, Request(label))
        forge = await forge_of(repo, await forge_remote(repo, target))
        if not await may_write(forge):  # or a stranger's project could spend the user's money
            raise UsageError(
                f"the login may not push to {forge.project}, so its issues are not taken",
                hint="Use `cyberine run --issue N`.",
            )
        listed = {
            (label, one.number, one.updated): one for one in await forge.labelled_issues(label)
        }
        self._settled &= listed.keys()
        for key, issue in listed.items():
            if key not in self._settled and await self._take(forge, issue, label):
                self._settled.add(key)

    async def _take(self, forge: Forge, issue: Issue, label: str) -> bool:
        """Return False if it is to be tried again."""
        labelling = await forge.labelling(issue.number, label)
        if labelling is None or not await forge.can_write(labelling.by):
            return labelling is not None
        key = key_of(issue.url, labelling.id)
        run_id = RunId(f"issue-{issue.number}-{key[:4]}")
        if await taken_ids(self._repo, [run_id]):
            return True
        comments = await forge.issue_comments(issue.number)
        for topic in ("taken", "changed"):  # perhaps by another machine's daemon
            if await find_marked(forge, comments, f"{topic} {key}"):
                return True

        async def say(topic: str, text: str) -> None:
            if not await find_marked(forge, comments, f"{topic} {key}"):
                with suppress(ForgeError):
                    await forge.comment_on_issue(issue.number, mark(f"{topic} {key}") + text)

        # No forge says when the text was last edited, only when anything about the issue changed.
        if issue.updated > labelling.at + _SAME_MOMENT and not await forge.can_write(issue.author):
            await say(
                "changed",
                "This issue has changed since it got the label, and its author has no write "
                "access. To have it taken as it reads now, remove the label and set it again.",
            )
            return True
        try:
            request = Request(await _task_of(forge, issue, comments), issue=issue.number)
            await (await draft(self._repo, self._repo.git, request, run_id, labelling.by)).submit()
        except CyberineError as error:
            await say("refused", f"No run has started yet:\n\n{block(error.in_full())}")
            return False
        _log.info("%s: taken from %s", run_id, issue.url)
        await say("taken", f"Queued as run `{run_id}`.")
        return True
