"""Keeping a run and its issue in step: questions, outcomes, and closing in both directions."""

from cyberined.forges.base import Comment, Forge, ForgeError, Issue
from cyberined.git.repository import Repository
from cyberined.git.upstream import RemoteBranch
from cyberined.lifecycle.forge import (
    by_writers,
    comment_once_on_issue,
    find_marked,
    forge_of,
    identity_of,
)
from cyberined.lifecycle.forge_texts import outcome_comment
from cyberined.lifecycle.issue_links import open_parts
from cyberined.lifecycle.items import cancel_items
from cyberined.model.run import Run
from cyberined.model.run_config import IssueLink
from cyberined.model.states import Cancelled, Finished, Landed, NoChanges, Stop
from cyberined.model.steps import key_of
from cyberined.runs.backlogs import on_target, plan_of, runs_named
from cyberined.runs.journal import Journal
from cyberined.runs.lookup import unarchived_runs
from cyberined.runs.reports import RunReport


async def post_to_issue(journal: Journal, full: RunReport) -> None:
    """Post why the run has stopped, once however often this is called. Close what is done."""
    run = journal.run
    if not (link := run.admitted and run.admitted.issue) or run.is_waiting:
        return
    forge = await forge_of(journal.repo, link.remote)
    text = outcome_comment(full, with_summary=not full.pull_request)
    await comment_once_on_issue(journal, forge, link.number, _key_of_stop(run), text)
    if _is_done(run):
        await journal.update(
            f"#{link.number} is to be closed",
            lambda run: run.admit(run.config.with_issue(closing=link.closing or "due")),
        )
        await _close_due_issues(journal, link.remote)


def _key_of_stop(run: Run) -> str:
    # The same question may come again, but an unchanged pull request is no news.
    return key_of(run.request, identity_of(run), run.attempt if run.question else None)


def _is_done(run: Run) -> bool:
    status = run.status
    return (
        status.is_on_target
        if isinstance(status, NoChanges)
        else isinstance(status, Landed | Finished)
    )


async def replies_to_question(journal: Journal) -> list[Comment]:
    """List what writers have said on the run's issue since its question was posted."""
    run = journal.run
    if not (run.question and (link := run.config.issue)):
        return []
    forge = await forge_of(journal.repo, link.remote)
    comments = await forge.issue_comments(link.number)
    asked = await find_marked(forge, comments, _key_of_stop(run))
    return await by_writers(forge, comments[comments.index(asked) + 1 :] if asked else [])


async def stop_if_issue_closed(journal: Journal) -> Stop | None:
    """Return how the run ends if its issue is closed, unless its own work has closed that.

    The items of a backlog at rest are cancelled here, as it has no driver to do so.
    """
    if not (journal.run.follows_issue and (link := journal.run.config.issue)):
        return None
    forge = await forge_of(journal.repo, link.remote)
    if (await forge.issue(link.number)).is_open:
        return None
    # The run is read after the issue, so that a landing which has closed the issue is seen.
    run = await journal.refresh()
    is_users_landing = run.active and run.delivery.request
    if is_users_landing or run.moves_target or await _has_landed(journal.repo, run):
        return None
    if run.backlog and not run.active:
        await cancel_items(journal)
    return Cancelled(cause="issue-closed")


async def _has_landed(repo: Repository, run: Run) -> bool:
    """Say whether the run's work is merged, though its record may not have that yet."""
    if proposal := run.delivery.proposal:
        forge = await forge_of(repo, proposal.remote)
        if (await forge.pull_request(proposal.number)).state == "merged":
            return True
    if not run.delivery.landings:
        return False
    if remote := run.config.remote:
        await RemoteBranch(repo, remote, run.config.target).fetch()
    return bool(await on_target(repo, [run], await repo.store.resolve(run.config.target_ref)))


async def _close_due_issues(own: Journal, remote: str) -> None:
    """Close the run's issue, and then other runs' issues that could not be closed before.

    An epic waits for its sub-issues, and Gitea closes no issue that has an open blocker.
    """
    repo, forge = own.repo, await forge_of(own.repo, remote)
    has_closed = await _close(forge, own)
    while has_closed:
        has_closed = False
        for run in await unarchived_runs(repo):
            link = run.admitted and run.admitted.issue
            is_due = link and (link.remote, link.closing) == (remote, "due") and _is_done(run)
            if is_due and (journal := await Journal.open(repo, run.id)) and journal.is_local:
                has_closed |= await _close(forge, journal)


async def _close(forge: Forge, journal: Journal) -> bool:
    """Close a run's issue unless a part of it is open, and say whether it is closed now."""
    link = journal.run.config.issue
    assert link
    if link.closing == "done":  # someone may have opened it again
        return True
    try:
        if (issue := await forge.issue(link.number)).is_open:
            if journal.run.backlog and not (
                await _are_plain_items_done(journal) and await _close_groups(forge, issue, link)
            ):
                return False
            await forge.close_issue(link.number)
    except ForgeError as error:
        await journal.notice(f"#{link.number} could not be closed: {error}")
        return False
    await journal.update(
        f"#{link.number} is closed", lambda run: run.admit(run.config.with_issue(closing="done"))
    )
    return True


async def _are_plain_items_done(backlog: Journal) -> bool:
    """Say whether all items without an issue are done, which the forge cannot tell."""
    plan = await plan_of(backlog)
    runs = await runs_named(backlog.repo, plan.places() if plan else ())
    return all(run.config.issue or run.is_completed for run in runs.values())


async def _close_groups(
    forge: Forge, issue: Issue, epic: IssueLink, above: frozenset[int] = frozenset()
) -> bool:
    """Close the sub-issues that merely group closed issues. Say whether no sub-issue stays open."""
    parts, above = await open_parts(forge, issue), above | {issue.number}
    is_finished = not (parts.elsewhere or parts.unknown)
    for part in (one for one in parts.issues if one.number not in above):
        if part.number in epic.between and await _close_groups(forge, part, epic, above):
            await forge.close_issue(part.number)
        else:
            is_finished = False
    return is_finished
