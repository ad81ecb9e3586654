"""Keeping a run and its forge in step: posting its outcome, and looking at its pull request."""

import asyncio
from collections.abc import Sequence
from contextlib import suppress
from functools import partial

from cyberined.errors import CyberineError
from cyberined.forges.base import Forge, PullRequest
from cyberined.lifecycle.approval_status import set_approval_status
from cyberined.lifecycle.finish import finish
from cyberined.lifecycle.forge import comment_once, forge_of, identity_of, refusal_as_notice
from cyberined.lifecycle.forge_texts import outcome_comment
from cyberined.lifecycle.issues import post_to_issue, stop_if_issue_closed
from cyberined.lifecycle.pull_request import open_pull_or_stop
from cyberined.lifecycle.pull_request_needs import Need, need_of
from cyberined.lifecycle.review_talk import (
    Order,
    new_comments,
    new_orders,
    post_replies,
    with_orders,
)
from cyberined.lifecycle.stacks import (
    base_of_open,
    branch_of,
    head_of,
    retarget,
    with_place_in_stack,
)
from cyberined.model.base import evolve
from cyberined.model.names import Oid
from cyberined.model.result import Base, Feedback
from cyberined.model.run import Run
from cyberined.model.states import Held, Proposed, Stop, Waiting
from cyberined.model.steps import key_of
from cyberined.modes.turns import resumed
from cyberined.runs.journal import Journal
from cyberined.runs.notify import notify
from cyberined.runs.reports import RunReport, report
from cyberined.text import abbreviate_list


async def conclude(journal: Journal, stop: Stop, task: tuple[Oid, int] | None = None) -> None:
    """Record the outcome, and tell whoever is waiting for it."""
    await finish(journal, stop, task or journal.run.task_version)
    is_news = _is_news(journal.run)
    with suppress(CyberineError):  # the daemon tries again
        await post_outcome(journal)
    if is_news and not isinstance(stop, Waiting):
        await notify(journal)


def _stop_key(run: Run) -> str:
    return key_of(run.request, identity_of(run), run.work.turns)


def _is_news(run: Run) -> bool:
    """Say whether the run's stop differs from the last one announced on its pull request."""
    return not run.open_proposal or run.proposal.announced != _stop_key(run)


async def post_outcome(journal: Journal) -> None:
    """Comment on the run's issue and its pull request, once however often this is called."""
    run = journal.run
    if not run.is_unreported:
        return
    full = await report(journal, run)
    async with refusal_as_notice(journal, "its outcome could not be posted"):
        await post_to_issue(journal, full)
        if run.delivery.proposal and not run.proposal.has_ended:
            await _post_to_pull_request(journal, full)
    key, turns = _stop_key(run), run.work.turns
    await journal.update(
        "the forge is up to date",
        lambda run: evolve(run, reported=True).with_proposal(
            lambda old: evolve(
                old, announced=key, announced_turns=turns, has_announced_hold=run.held
            )
        ),
    )


async def _post_to_pull_request(journal: Journal, full: RunReport) -> None:
    run, proposal = journal.run, journal.run.proposal
    forge = await forge_of(journal.repo, proposal.remote)
    has_replied = await post_replies(journal, forge)
    tells_of_turn = proposal.announced_turns != run.work.turns and not has_replied
    ends_hold = proposal.has_announced_hold and not has_replied
    if _is_news(run) and (tells_of_turn or ends_hold or not isinstance(run.status, Proposed)):
        text = outcome_comment(full, with_summary=tells_of_turn and run.rests_in_pull_request)
        if isinstance(run.status, Proposed) and not tells_of_turn:
            text = f"Run `{run.id}` is no longer held."
        comments = await forge.pull_request_comments(proposal.number)
        write = partial(forge.comment_on_pull_request, proposal.number)
        key = key_of(proposal.announced, _stop_key(run))
        await comment_once(journal, forge, comments, key, text, write)


async def look_at_pull_request(journal: Journal) -> None:
    """End the run, make it active, or change how it rests, as its pull request calls for.

    The caller holds the run's lock.
    """
    if not journal.run.open_proposal or journal.run.active:
        return
    forge = await forge_of(journal.repo, journal.run.proposal.remote)
    pull = await open_pull_or_stop(journal, forge)
    if not isinstance(pull, PullRequest):
        await _rest_as(journal, pull)
        return
    base = await base_of_open(journal, forge, pull)
    # Retargeted before any update, as CI may run only for some targets. But a branch that still
    # has the work of a closed pull request would then propose that too.
    if base and not base.without:
        pull = await retarget(journal, forge, pull, base)
    if (body := await with_place_in_stack(journal, pull.body)) != pull.body:
        await forge.update_pull_request(pull.number, body=body)
    await set_approval_status(journal, forge, pull)
    comments = await forge.pull_request_comments(pull.number)
    if orders := await new_orders(journal.run, forge, comments):
        await _obey(journal, orders)
    run = journal.run
    if stopper := run.proposal.stopped_by:
        await _rest_as(journal, Held(cause="stopped", detail=stopper))
    elif run.active or run.state == "failed":
        return
    elif found := await new_comments(run, forge, comments):
        if not await forge.is_queued(pull):
            event = f"{abbreviate_list(found[0])} commented on {pull.url}"
            await journal.update(
                event, lambda run: run if run.active else run.read_comments(found[1])
            )
    elif again := _second_try(run, pull):
        await _take(journal, Need(again, f"it tries again to update {pull.url}"))
    elif base and not _has_work_due(run):
        await _look_at_branch(journal, forge, pull, base)


def _second_try(run: Run, pull: PullRequest) -> Feedback | None:
    """Have a refused update tried once more, as someone may have been changing the pull request."""
    key = f"again {pull.target} {pull.head}"
    if (
        isinstance(run.status, Held)
        and run.status.cause == "forge"
        and key not in run.proposal.tried
    ):
        return evolve(run.delivery.feedback or Feedback(cause="user"), keys=(key,))
    return None


async def _take(journal: Journal, need: Need) -> None:
    await journal.update(
        need.event, lambda run: run if run.active else run.take_feedback(need.feedback)
    )


def _has_work_due(run: Run) -> bool:
    """Say whether the run has stopped in the middle of something that only a person can end."""
    has_turn = run.work.turn and not run.is_mediating
    is_unfinished = run.decided.revision or run.uninstructed or run.delivery.feedback
    return bool(run.question or has_turn or is_unfinished)


async def _look_at_branch(journal: Journal, forge: Forge, pull: PullRequest, base: Base) -> None:
    if await head_of(branch_of(journal), pull) != pull.head:
        return  # the forge has not caught up with the latest push
    found = await need_of(journal, forge, pull, base)
    if isinstance(found, Need):
        if not await forge.is_queued(pull):
            await _take(journal, found)
    elif journal.run.rests_in_pull_request:
        await _rest_as(journal, found)


async def _rest_as(journal: Journal, stop: Stop) -> None:
    if stop != journal.run.status and not journal.run.active:
        await conclude(journal, stop)


async def _obey(journal: Journal, orders: Sequence[Order]) -> None:
    def obeyed(run: Run) -> Run:
        is_resumed = not (orders[-1].stops or run.active or run.question)
        run = with_orders(run, orders)
        return resumed(run, run.config) if is_resumed else run

    last = orders[-1]
    await journal.update(f"{'stopped' if last.stops else 'resumed'} by {last.by}", obeyed)


async def until_stopped_on_forge(journal: Journal, poll: float) -> Stop:
    """While a run is active, wait for an order to stop it, or for its issue to be closed."""
    while True:
        if (proposal := journal.run.delivery.proposal) and proposal.stopped_by:
            return Held(cause="stopped", detail=proposal.stopped_by)
        await asyncio.sleep(poll)
        with suppress(CyberineError):  # the run's own calls report an outage
            if stop := await stop_if_issue_closed(journal):
                return stop
            if proposal := journal.run.open_proposal:
                forge = await forge_of(journal.repo, proposal.remote)
                await post_replies(journal, forge)
                comments = await forge.pull_request_comments(proposal.number)
                orders = await new_orders(journal.run, forge, comments)
                if orders and orders[-1].stops:
                    await _obey(journal, orders)
