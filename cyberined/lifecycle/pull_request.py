"""Delivering a result as a pull request, and starting a turn from what is said on it."""

from contextlib import suppress
from functools import partial

from cyberined.errors import CyberineError
from cyberined.forges.base import Head, PullRequest
from cyberined.git.branch_update import MovedError
from cyberined.git.commits import commit_tree, graft, is_ancestor, merge_base, tree_of
from cyberined.git.upstream import RemoteBranch
from cyberined.judging.baseline import run_check
from cyberined.landing.commits import (
    HeldError,
    commit_the_work,
    merged_history,
    users_commit,
    work_branch,
    work_messages,
)
from cyberined.landing.conflicts import ConflictError, merge_mediated
from cyberined.landing.land import ready_outcome
from cyberined.landing.upstream import fetch_patiently, push, target_tip
from cyberined.lifecycle.forge import forge_of, forge_remote, head_remote_for, patiently, project_at
from cyberined.lifecycle.forge_texts import pull_request_body
from cyberined.model.names import Oid
from cyberined.model.run import DecidedRun, Feedback, Proposal, Turn
from cyberined.model.selection import Candidate, RunOutcome
from cyberined.runs.context import RunContext
from cyberined.runs.journal import Journal
from cyberined.runs.reports import report
from cyberined.system.tasks import Backoff
from cyberined.workspace.hooks_and_drivers import NewCommit

_MAX_ROUNDS = 10
_MERGE_SHOWS_SECONDS = 10


def ci_key(head: Oid) -> str:
    return f"ci {head}"


def conflict_key(head: Oid) -> str:
    return f"conflict {head}"


async def propose(ctx: RunContext) -> RunOutcome | Turn:
    """Open the pull request, or add a revised result to the one that is open."""
    run = ctx.decided
    if secret := next((doubt for doubt in run.doubts if doubt.kind == "secret"), None):
        return ready_outcome(run, f"held: {secret.detail}", held=True)
    try:
        return await patiently(ctx, partial(_update if run.proposal else _open, ctx))
    except (CyberineError, HeldError, ConflictError) as error:
        if isinstance(error, HeldError) and error.repair:
            return error.repair
        what = (
            f"{run.pull_request} was not updated" if run.proposal else "no pull request was opened"
        )
        why = error.in_full() if isinstance(error, CyberineError) else f"{error}."
        return _held(run, f"{what}: {why}", "tries again")


def _held(run: DecidedRun, why: str, resuming: str) -> RunOutcome:
    return RunOutcome("ready", f"held: {why} `cyberine resume {run.id}` {resuming}.", held=True)


async def _open(ctx: RunContext) -> RunOutcome:
    repo, config = ctx.repo, ctx.config
    remote = config.remote or await forge_remote(repo, config.target)
    head_remote = await head_remote_for(repo, remote, config.target)
    tip = await fetch_patiently(ctx, target := RemoteBranch(repo, remote, config.target))
    if not (tip and await is_ancestor(ctx.git, config.base, tip)):
        raise HeldError(
            f"it would carry commits that {target} lacks; push {config.base[:12]} there"
        )
    await _push_result(ctx, head_remote)
    run, forge = ctx.decided, await forge_of(repo, remote)
    opened = await forge.open_pull_request(
        Head(await project_at(repo, head_remote), work_branch(run)),
        config.target,
        run.title,
        await _body(ctx, remote),
        draft=bool(run.doubts),
    )
    proposal = Proposal(
        remote=remote,
        number=opened.number,
        head_remote=head_remote,
        turns_left=ctx.settings.repairs,
        doubts=tuple(doubt.detail for doubt in run.doubts),
    )
    event = f"proposed as {opened.url}"
    await ctx.update(event, lambda run: run.as_decided().propose(opened.url, proposal))
    return _proposed(ctx.decided)


async def _update(ctx: RunContext) -> RunOutcome:
    run, proposal = ctx.decided, _proposal(ctx.decided)
    forge = await forge_of(ctx.repo, proposal.remote)
    if outcome := await outcome_if_ended(ctx.journal, await forge.pull_request(proposal.number)):
        return outcome
    # Someone may have approved it already, or set it to merge by itself.
    if new := [doubt.detail for doubt in run.doubts if doubt.detail not in proposal.doubts]:
        why = f"the latest turn is not in {run.pull_request}: {'; '.join(new)}."
        return _held(run, f"{why} See `cyberine diff {run.id}`.", "pushes it as it is")
    head = await _push_result(ctx, proposal.head_remote)
    await forge.update_pull_request(proposal.number, await _body(ctx, proposal.remote))
    problems = {ci_key(head): "CI still fails on", conflict_key(head): "a conflict remains in"}
    if problem := next((text for key, text in problems.items() if key in proposal.handled), None):
        why = f"{problem} {run.pull_request}, as the turn for that gave no change that passes."
        return RunOutcome(
            "ready",
            f"held: {why} See `cyberine show {run.id}`, then push a fix or use `tell`.",
            held=True,
        )
    return _proposed(ctx.decided)


def _proposed(run: DecidedRun) -> RunOutcome:
    doubts = "; ".join(doubt.detail for doubt in run.doubts)
    how = f"proposed as a draft ({doubts})" if doubts else "proposed"
    return RunOutcome("ready", f"{how}: {run.pull_request}")


def _proposal(run: DecidedRun) -> Proposal:
    assert run.proposal
    return run.proposal


async def _body(ctx: RunContext, remote: str) -> str:
    issue = ctx.config.issue
    closes = issue.number if issue and issue.remote == remote else None
    body = pull_request_body(await report(ctx.journal, ctx.run), ctx.request.task, closes)
    return ctx.journal.secrets.redact_text(body)


async def _push_result(ctx: RunContext, remote: str) -> Oid:
    """Bring the result into the branch, which is never rewritten, and return the branch's tip."""
    branch, result = (
        RemoteBranch(ctx.repo, remote, work_branch(ctx.run)),
        await commit_the_work(ctx),
    )
    for _ in range(_MAX_ROUNDS):
        head, run = await fetch_patiently(ctx, branch), ctx.decided
        if head is None and run.proposal:
            raise HeldError(f"the branch {branch} is gone")
        if head and not run.proposed:
            raise HeldError(f"the branch {branch} exists already, and is not this run's")
        with suppress(MovedError):
            if head is None:
                await _mark_proposed(ctx, branch)  # first, so that a crash leaves it this run's
                await push(ctx, branch, None, result)
                return result
            if (new := await _revision_on(ctx, head)) != head:
                await push(ctx, branch, head, new)
            await _mark_proposed(ctx, branch)
            return new
    raise HeldError(f"{branch} moved each of the {_MAX_ROUNDS} times that a push was prepared")


async def _mark_proposed(ctx: RunContext, branch: RemoteBranch) -> None:
    await ctx.update(f"the result goes to {branch}", lambda run: run.as_decided().mark_proposed())


async def _revision_on(ctx: RunContext, head: Oid) -> Oid:
    """Commit what has changed in the result since it was last pushed, on whatever others pushed."""
    git, run = ctx.git, ctx.decided
    assert run.proposed
    tree, before = await tree_of(git, run.result), await tree_of(git, run.proposed)
    if tree == before and await is_ancestor(git, run.config.base, head):
        return head
    if await tree_of(git, head) != before:
        merged = await merge_mediated(
            ctx,
            "revision",
            [await graft(git, one, run.proposed) for one in (head, run.result)],
            ours="what others have pushed to the pull request",
            theirs="the latest turn's work",
            message="Merge the latest turn into the pull request\n",
        )
        tree = await tree_of(git, merged)
    base = [] if await is_ancestor(git, run.config.base, head) else [run.config.base]
    parents = [head, *base, *await merged_history(ctx.journal, head)]
    if tree == await tree_of(git, head) and len(parents) == 1:
        return head
    revision = NewCommit(tree, parents, await work_messages(ctx.journal), work_branch(run))
    is_result = tree == await tree_of(git, run.result)  # which has passed the hooks and the check
    commit = await users_commit(ctx, revision, skip_hooks=is_result)
    check = None if is_result else await run_check(ctx, "check-revision", commit)
    if check and not check.ok:
        raise HeldError(f"with what others have pushed, {check.phrase()}: {check.output_tail}")
    return commit


async def outcome_if_ended(journal: Journal, pull: PullRequest) -> RunOutcome | None:
    """Return how the run ends, if its pull request is merged or closed."""
    if pull.state == "open":
        return None
    run, by = journal.run.as_decided(), f" by {pull.ended_by}" if pull.ended_by else ""
    target = RemoteBranch(journal.repo, _proposal(run).remote, run.config.target)
    landed = await _merge_on(target, pull) if pull.state == "merged" else None
    await journal.update(
        f"{pull.url} was {pull.state}{by}", lambda run: run.as_decided().end_proposal()
    )
    if landed:
        reason = f"landed on {target} as {landed[:12]}: {pull.url} was merged{by}"
        git = journal.repo.git
        if run.proposed and await tree_of(git, run.proposed) != await tree_of(git, run.result):
            reason += f", without the latest turn's work, which `cyberine diff {run.id}` shows"
        return RunOutcome("completed", reason, merge="merged", landed=landed)
    how = "closed" if pull.state == "closed" else f"merged, but not into {target},"
    return RunOutcome(
        "cancelled",
        f"{pull.url} was {how}{by}".rstrip(",") + ". The work is kept; "
        f"once it is open again, `cyberine resume {run.id}` goes on.",
    )


async def _merge_on(target: RemoteBranch, pull: PullRequest) -> Oid | None:
    """Return the merge, once it shows on the target: a forge's git may lag behind its API."""
    retry, commit = Backoff(_MERGE_SHOWS_SECONDS, 0.5, 4), pull.merged_as or pull.head
    while True:
        await target.fetch()
        if await target.repo.is_part_of(commit, target.ref):
            return commit
        if not await retry.wait():
            return None


async def take_up(ctx: RunContext, feedback: Feedback) -> None:
    """Go on from the branch as it is now, with a turn or with a merge of the target."""
    branch = RemoteBranch(ctx.repo, _proposal(ctx.decided).head_remote, work_branch(ctx.run))
    head, tip = await fetch_patiently(ctx, branch), await target_tip(ctx)
    answer: Turn | Candidate | None = None
    if head and tip:
        await _adopt(ctx, head, tip)
        if feedback.cause == "conflict":
            answer = await _merged_with_target(ctx, tip)
        elif feedback.evidence and (work := ctx.decided.leader):
            answer = Turn(name=work.name, cause=feedback.cause, evidence=feedback.evidence)
    event = {
        "ci": "a further turn: CI fails on the pull request",
        "user": "a further turn: there are comments on the pull request",
        "conflict": f"the target is {'' if answer else 'not '}merged into the work",
    }[feedback.cause]
    await ctx.update(event, lambda run: run.as_decided().answer_feedback(answer))


async def _adopt(ctx: RunContext, head: Oid, tip: Oid) -> None:
    """Make what others have pushed part of the result, unless that has work of its own to push."""
    git, run = ctx.git, ctx.decided
    assert run.proposed
    pushed, own, theirs = [await tree_of(git, one) for one in (run.proposed, run.result, head)]
    if own == pushed != theirs and not run.revision:
        base = await merge_base(git, head, tip) or run.config.base
        work = await _as_work(ctx, theirs, base)
        event = f"others have pushed to the pull request; the work goes on from {head[:12]}"
        await ctx.update(event, lambda run: run.as_decided().adopt(work))


async def _merged_with_target(ctx: RunContext, tip: Oid) -> Candidate | None:
    try:
        merged = await merge_mediated(
            ctx,
            "target",
            [tip, ctx.decided.result],
            ours=f"the branch {ctx.config.target}, which has moved on",
            theirs="the pull request",
            message=f"Merge {ctx.config.target} into the pull request\n",
        )
    except ConflictError as error:
        await ctx.journal.notice(str(error))
        return None
    return await _as_work(ctx, await tree_of(ctx.git, merged), tip)


async def _as_work(ctx: RunContext, tree: Oid, base: Oid) -> Candidate:
    parents = [base, *await merged_history(ctx.journal, base)]
    commit = await commit_tree(ctx.git, tree, parents, (await work_messages(ctx.journal))[0])
    await ctx.keep("rebased", commit)
    return ctx.decided.rebased(commit, base)
