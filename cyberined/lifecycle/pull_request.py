"""Delivering a result as a pull request, and starting a turn from what is said on it."""

from collections.abc import Sequence
from functools import partial

from cyberined.errors import CyberineError
from cyberined.forges.base import Head, PullRequest
from cyberined.git.checkout import BusyError
from cyberined.git.commits import graft, is_ancestor, merge_base, tree_of
from cyberined.git.upstream import RemoteBranch
from cyberined.landing.commits import (
    HeldError,
    commit_on,
    commit_the_work,
    merged_history,
    users_commit,
    work_branch,
    work_commit,
    work_messages,
)
from cyberined.landing.delivery import Prepared, RunCommit, deliver, evidence_on, merge_with_result
from cyberined.landing.prerequisites import wait_for_prerequisites
from cyberined.landing.upstream import fetch, push, target_tip
from cyberined.lifecycle.forge import (
    forge_of,
    forge_remote,
    head_remote_for,
    project_at,
    through_forge_outage,
)
from cyberined.lifecycle.forge_texts import pull_request_body
from cyberined.model.base import evolve
from cyberined.model.gate import objection_to_result
from cyberined.model.names import Oid
from cyberined.model.result import Proposal
from cyberined.model.run import Run
from cyberined.model.selection import Candidate
from cyberined.model.states import Cancelled, Held, Landed, Proposed, Stop
from cyberined.model.steps import latest_check_of
from cyberined.model.wording import describe_turn
from cyberined.model.work import Turn
from cyberined.runs.context import RunContext
from cyberined.runs.journal import Journal
from cyberined.runs.reports import report
from cyberined.system.tasks import Backoff

_MERGE_SHOWS_SECONDS = 10


def ci_key(head: Oid) -> str:
    return f"ci {head}"


def conflict_key(head: Oid) -> str:
    return f"conflict {head}"


async def propose(ctx: RunContext) -> Stop | None:
    """Open the pull request, or add a revised result to the open one. May raise `HeldError`.

    Return None if the result had to be put on the target first, and is to be checked there.
    """
    try:
        action = _update if ctx.run.delivery.proposal else _open
        return await through_forge_outage(ctx, partial(action, ctx))
    except CyberineError as error:
        return Held(cause="forge", detail=error.in_full())
    except BusyError as error:
        return Held(cause="forge", detail=str(error))


async def _open(ctx: RunContext) -> Stop | None:
    repo, config = ctx.repo, ctx.config
    if reason := objection_to_result(ctx.run):
        return reason
    remote = config.remote or await forge_remote(repo, config.target)
    head_remote = await head_remote_for(repo, remote, config.target)
    tip = await fetch(ctx, target := RemoteBranch(repo, remote, config.target))
    if waiting := await wait_for_prerequisites(ctx):
        return waiting
    if not (tip and await is_ancestor(ctx.git, config.base, tip)):
        if tip and ctx.run.is_stacked:  # the work below it has landed as other commits
            work = await _on_target(ctx, await graft(ctx.git, tip, config.base), tip)
            await ctx.update("the work is put on the target", lambda run: run.offer(work, "git"))
            return None
        detail = f"it would carry commits that {target} lacks; push {config.base[:12]} there"
        return Held(cause="forge", detail=detail)
    head = await _push_result(ctx, head_remote)
    doubts, forge = ctx.result.doubts, await forge_of(repo, remote)
    opened = await forge.open_pull_request(
        Head(await project_at(repo, head_remote), work_branch(ctx.run)),
        config.target,
        ctx.run.title,
        await _body(ctx, remote, head),
        draft=bool(doubts),
    )
    proposal = Proposal(
        remote=remote, number=opened.number, head_remote=head_remote, accepted=doubts
    )
    await ctx.update(f"proposed as {opened.url}", lambda run: run.propose(opened.url, proposal))
    return Proposed()


async def _update(ctx: RunContext) -> Stop:
    proposal = _proposal(ctx.run)
    forge = await forge_of(ctx.repo, proposal.remote)
    pull = await forge.pull_request(proposal.number)
    if stop := await stop_if_ended(ctx.journal, pull) or objection_to_result(ctx.run):
        return stop
    head = await _push_result(ctx, proposal.head_remote)
    await forge.update_pull_request(proposal.number, await _body(ctx, proposal.remote, head))
    if ci_key(head) in proposal.handled:
        return Held(cause="ci-fails")
    return Held(cause="still-conflicts") if conflict_key(head) in proposal.handled else Proposed()


def _proposal(run: Run) -> Proposal:
    assert run.delivery.proposal
    return run.delivery.proposal


async def _body(ctx: RunContext, remote: str, head: Oid) -> str:
    issue, full = ctx.config.issue, await report(ctx.journal, ctx.run)
    closes = issue.number if issue and issue.remote == remote else None
    check = latest_check_of(full.checks, await tree_of(ctx.git, head))
    return ctx.journal.secrets.redact_text(pull_request_body(full, ctx.request.task, check, closes))


async def _push_result(ctx: RunContext, remote: str) -> Oid:
    """Bring the result into the pull request's branch, and return the branch's tip."""
    await commit_the_work(ctx)
    await deliver(route := _Push(ctx, RemoteBranch(ctx.repo, remote, work_branch(ctx.run))))
    assert route.head
    return route.head


class _Push:
    """The route to a pull request's branch, which is never rewritten."""

    def __init__(self, ctx: RunContext, branch: RemoteBranch) -> None:
        self._ctx, self._branch, self.branch = ctx, branch, str(branch)
        self.head: Oid | None = None

    async def tip(self) -> Oid | None:
        head, delivery = await fetch(self._ctx, self._branch), self._ctx.run.delivery
        if head is None and delivery.proposal:
            raise HeldError(Held(cause="no-branch", detail=self.branch))
        if head and not delivery.proposed:
            detail = f"the branch {self.branch} exists already, and is not this run's"
            raise HeldError(Held(cause="forge", detail=detail))
        return head

    async def prepare(self, tip: Oid | None) -> Prepared | None:
        ctx = self._ctx
        commit = await self._revision_on(tip) if tip else ctx.result.commit
        if commit == tip:
            return None
        _, evidence = await evidence_on(ctx, "check-revision", commit, ctx.config.start)
        return Prepared([RunCommit(ctx.journal, commit)], evidence)

    async def repair(self, tip: Oid | None, refused: Prepared) -> None:
        """Ask for no turn, as the cause lies in what others have pushed, or in a hook."""

    async def move(self, tip: Oid | None, entries: Sequence[RunCommit]) -> None:
        event = f"the result goes to {self.branch}"
        if tip is None:  # first, so that a crash leaves the branch this run's
            await self._ctx.update(event, Run.mark_proposed)
        self.head = entries[-1].commit if entries else tip
        if self.head and self.head != tip:
            await push(self._ctx, self._branch, tip, self.head)
        await self._ctx.update(event, Run.mark_proposed)

    async def _revision_on(self, head: Oid) -> Oid:
        """Commit on the head what has changed in the result since that was last pushed."""
        ctx, git = self._ctx, self._ctx.git
        result, proposed, base = ctx.result.commit, ctx.run.delivery.proposed, ctx.config.base
        assert proposed
        own, before, theirs = [await tree_of(git, one) for one in (result, proposed, head)]
        has_base = await is_ancestor(git, base, head)
        if own == before and has_base:
            return head
        tree = own if theirs == before else await self._with_others_pushes(head, proposed)
        parents = [head, *([] if has_base else [base]), *await merged_history(ctx.journal, head)]
        if tree == theirs and len(parents) == 1:
            return head
        messages = await work_messages(ctx.journal)
        if tree == own and ctx.result.is_committed:
            messages = [(await ctx.repo.store.read_commit(result)).message]
        revision = work_commit(ctx.run, tree, parents, messages)
        return await users_commit(ctx, revision, skip_hooks=tree == own)  # it has passed them

    async def _with_others_pushes(self, head: Oid, proposed: Oid) -> Oid:
        ctx, git, base = self._ctx, self._ctx.git, self._ctx.config.base
        ours, theirs = [await graft(git, one, proposed) for one in (head, ctx.result.commit)]
        # Others may have merged a later state of the target into the branch.
        target = await ctx.repo.store.resolve(ctx.config.target_ref)
        if target and await is_ancestor(git, base, head):
            base = await merge_base(git, head, target) or base
        branch = "what others have pushed to the pull request"
        return await merge_with_result(
            ctx, ours, theirs, branch=branch, base=base, tip=head, is_pushed=True
        )


async def stop_if_ended(journal: Journal, pull: PullRequest) -> Stop | None:
    """Return how the run ends, if its pull request is merged or closed."""
    if pull.state == "open":
        return None
    run, git, by = journal.run, journal.repo.git, pull.ended_by
    target = RemoteBranch(journal.repo, _proposal(run).remote, run.config.target)
    landed = await _merge_on(target, pull) if pull.state == "merged" else None
    await journal.update(
        f"{pull.url} was {pull.state}" + (f" by {by}" if by else ""), Run.end_proposal
    )
    if not landed:
        return Cancelled(cause="closed" if pull.state == "closed" else "merged-elsewhere", by=by)
    result = run.decided.commit
    is_whole = await tree_of(git, run.delivery.proposed or result) == await tree_of(git, result)
    return Landed(commit=landed, on_forge=True, by=by, lacks_last_turn=not is_whole)


async def _merge_on(target: RemoteBranch, pull: PullRequest) -> Oid | None:
    """Return the merge, once it shows on the target: a forge's git may lag behind its API."""
    retry, commit = Backoff(_MERGE_SHOWS_SECONDS, 0.5, 4), pull.merged_as or pull.head
    while True:
        await target.fetch()
        if await target.repo.is_part_of(commit, target.ref):
            return commit
        if not await retry.wait():
            return None


async def take_up_feedback(ctx: RunContext) -> None:
    """Go on from the pull request's branch as it is now, with a turn or a merge of the target."""
    feedback = ctx.run.delivery.feedback
    assert feedback
    branch = RemoteBranch(ctx.repo, _proposal(ctx.run).head_remote, work_branch(ctx.run))
    head, tip = await fetch(ctx, branch), await target_tip(ctx)
    answer: Turn | Candidate | None = None
    if head and tip:
        await _adopt(ctx, head, tip)
        if feedback.cause == "conflict":
            answer = await _merged_with_target(ctx, tip)
        elif feedback.evidence and (work := ctx.run.leader):
            answer = Turn(name=work.name, cause=feedback.cause, evidence=feedback.evidence)

    def answered(run: Run) -> Run:
        run = evolve(run, delivery=evolve(run.delivery, feedback=None))
        if isinstance(answer, Turn):
            return run.begin_turn(answer)
        return run.offer(answer, "git") if answer else run

    event = "the target is merged into the work" if answer else "a branch is gone"
    await ctx.update(describe_turn(answer) if isinstance(answer, Turn) else event, answered)


async def _adopt(ctx: RunContext, head: Oid, tip: Oid) -> None:
    """Make what others have pushed part of the result, unless that has work of its own to push."""
    git, result, proposed = ctx.git, ctx.result, ctx.run.delivery.proposed
    assert proposed
    pushed, own, theirs = [await tree_of(git, one) for one in (proposed, result.commit, head)]
    if own == pushed != theirs and not result.revision:
        base = await merge_base(git, head, tip) or ctx.config.base
        work = ctx.run.rebased(await commit_on(ctx, theirs, base), base)
        await ctx.update(
            f"others have pushed to the pull request; the work goes on from {head[:12]}",
            lambda run: run.offer(work, "git").revise(work, work.doubts, "").mark_proposed(),
        )


async def _merged_with_target(ctx: RunContext, tip: Oid) -> Candidate | Turn | None:
    try:
        return await _on_target(ctx, tip, tip)
    except HeldError as conflict:
        return conflict.repair


async def _on_target(ctx: RunContext, ours: Oid, tip: Oid) -> Candidate:
    """Merge the result with a commit that has the tip's files, and commit that on the tip."""
    branch, result = f"the branch {ctx.config.target}", ctx.result.commit
    tree = await merge_with_result(ctx, ours, result, branch=branch, base=tip, tip=tip)
    return ctx.run.rebased(await commit_on(ctx, tree, tip), tip)
