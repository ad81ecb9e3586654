"""Keeping a stopped run and its forge in step: posting its outcome, and reading the feedback."""

from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress

from cyberined.config.files import read_user_settings
from cyberined.errors import CyberineError
from cyberined.forges.base import Comment, Forge, ForgeError, ForgeUnavailableError, PullRequest
from cyberined.git.commits import merge_trees
from cyberined.git.upstream import RemoteBranch
from cyberined.landing.commits import work_branch
from cyberined.lifecycle.finish import finish
from cyberined.lifecycle.forge import forge_of
from cyberined.lifecycle.forge_texts import find_marked, is_own, mark, outcome_comment
from cyberined.lifecycle.pull_request import ci_key, conflict_key, stop_if_ended
from cyberined.model.base import evolve
from cyberined.model.names import Oid
from cyberined.model.result import Feedback, Proposal
from cyberined.model.run import Run
from cyberined.model.selection import MERGED
from cyberined.model.states import Active, Held, Stop, Waiting
from cyberined.model.steps import key_of
from cyberined.model.work import Instruction
from cyberined.runs.context import turn_for
from cyberined.runs.journal import Journal
from cyberined.runs.notify import notify
from cyberined.runs.reports import report
from cyberined.text import abbreviate_list

_MAX_FAILED_JOBS = 8


async def conclude(journal: Journal, stop: Stop, task: tuple[Oid, int] | None = None) -> None:
    """Record the outcome, and tell whoever is waiting for it."""
    await finish(journal, stop, task or journal.run.task_version)
    with suppress(CyberineError):  # the daemon tries again
        await post_outcome(journal)
    if not isinstance(stop, Waiting):
        await notify(journal)


async def post_outcome(journal: Journal) -> None:
    """Comment on the run's issue and its pull request, once however often this is called."""
    run = journal.run
    if not run.is_unreported:
        return
    full = await report(journal, run)
    try:
        if issue := run.config.issue:
            forge = await forge_of(journal.repo, issue.remote)
            text = outcome_comment(full, with_summary=not full.pull_request)
            thread = (forge.issue_comments, forge.comment_on_issue, issue.number)
            await comment_once(journal, forge, *thread, _issue_key(run), text)
        if (proposal := run.delivery.proposal) and not proposal.has_ended:
            is_answer = bool(proposal.handled) and not run.held
            if is_answer or full.phase is None:
                forge = await forge_of(journal.repo, proposal.remote)
                text = outcome_comment(full, with_summary=is_answer)
                thread = (
                    forge.pull_request_comments,
                    forge.comment_on_pull_request,
                    proposal.number,
                )
                key = key_of(run.request, run.attempt, _identity_of(run))
                await comment_once(journal, forge, *thread, key, text)
    except ForgeUnavailableError:
        raise
    except ForgeError as error:
        await journal.notice(f"its outcome could not be posted: {error}")
    await journal.update("the forge is up to date", lambda run: evolve(run, reported=True))


def _issue_key(run: Run) -> str:
    # The same question may come again, but an unchanged pull request is no news.
    return key_of(run.request, _identity_of(run), run.attempt if run.question else None)


def _identity_of(run: Run) -> str:
    """Tell one stop of a run from another. An earlier release marked its comments by sentence."""
    assert not isinstance(run.status, Active)
    return (
        run.status.sentence or run.status.model_dump_json(exclude_defaults=True) + run.status.kind
    )


async def comment_once(
    journal: Journal,
    forge: Forge,
    read: Callable[[int], Awaitable[list[Comment]]],
    write: Callable[[int, str], Awaitable[None]],
    number: int,
    key: str,
    text: str,
) -> None:
    if not await find_marked(forge, await read(number), key):
        await write(number, mark(key) + journal.secrets.redact_text(text))


async def replies_to_question(journal: Journal) -> list[Comment]:
    """List what writers have said on the run's issue since its question was posted."""
    run = journal.run
    if not (run.question and (issue := run.config.issue)):
        return []
    forge = await forge_of(journal.repo, issue.remote)
    comments = await forge.issue_comments(issue.number)
    asked = await find_marked(forge, comments, _issue_key(run))
    return await by_writers(forge, comments[comments.index(asked) + 1 :] if asked else [])


async def by_writers(forge: Forge, comments: Sequence[Comment]) -> list[Comment]:
    return [one for one in comments if not is_own(one) and await forge.can_write(one.author)]


async def look_at_pull_request(journal: Journal) -> None:
    """End the run, or make it active, if its pull request calls for that.

    The caller holds the run's lock.
    """
    run = journal.run
    if not (proposal := run.open_proposal) or run.active:
        return
    forge = await forge_of(journal.repo, proposal.remote)
    pull = await forge.pull_request(proposal.number)
    if stop := await stop_if_ended(journal, pull):
        await conclude(journal, stop)
        return
    may_have_turn = run.allowance.has_forge_turn(run.config.settings) or run.question
    if run.state == "failed" or (run.held and not may_have_turn):
        return
    comments = await forge.pull_request_comments(proposal.number)
    comments = await by_writers(forge, [one for one in comments if one.id not in proposal.handled])
    found = _of_comments(run, comments)
    if not (found or run.question):
        found = await _of_branch(journal, forge, proposal, pull)
    if found is None:
        return
    feedback, event = found
    if not may_have_turn:
        await conclude(journal, Held(cause="no-turns", detail=event))
        return
    told = [Instruction(id=one.id, text=_in_words(one), question=run.question) for one in comments]
    await journal.update(
        event, lambda run: run if run.active else run.take_feedback(feedback, told)
    )


def _of_comments(run: Run, comments: Sequence[Comment]) -> tuple[Feedback, str] | None:
    if not comments:
        return None
    text = "\n\n".join(map(_in_words, comments))
    evidence = turn_for(MERGED, "user", text=text, question=run.question).evidence
    authors = abbreviate_list(list(dict.fromkeys(one.author for one in comments)))
    feedback = Feedback(keys=tuple(one.id for one in comments), cause="user", evidence=evidence)
    return feedback, f"{authors} commented on {run.delivery.pull_request}"


def _in_words(comment: Comment) -> str:
    place = ":".join(map(str, filter(None, (comment.path, comment.line))))
    return f"{comment.author} comments on {place or 'the pull request'}:\n{comment.body.strip()}"


async def _of_branch(
    journal: Journal, forge: Forge, proposal: Proposal, pull: PullRequest
) -> tuple[Feedback, str] | None:
    """Find a conflict, or else failed CI, that has not had its turn."""
    repo, run = journal.repo, journal.run
    conflict, ci = conflict_key(pull.head), ci_key(pull.head)
    branch = RemoteBranch(repo, proposal.head_remote, work_branch(run))
    if await repo.store.resolve(branch.ref) != pull.head != await branch.fetch():
        return None  # the forge has not caught up with the latest push
    # Git is asked, as a forge works conflicts out late, and names other obstacles alike.
    poll = read_user_settings().user_only.forge.poll
    tip = await RemoteBranch(repo, proposal.remote, run.config.target).fetch(max_age=poll)
    may_conflict = tip and tip != run.config.base and conflict not in proposal.handled
    if (
        tip
        and may_conflict
        and (await merge_trees(await repo.merging_git(), tip, pull.head)).conflicts
    ):
        feedback = Feedback(keys=(conflict,), cause="conflict")
        return feedback, f"{pull.url} conflicts with {run.config.target}"
    if ci in proposal.handled or not (failed := await forge.failed_jobs(pull)):
        return None
    evidence = turn_for(MERGED, "ci", failed=failed[:_MAX_FAILED_JOBS]).evidence
    event = f"CI fails on {pull.url} ({abbreviate_list([job.name for job in failed])})"
    return Feedback(keys=(ci,), cause="ci", evidence=evidence), event
