"""Delivering a result as a pull request, and taking further turns from its branch."""

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import replace
from functools import partial

from cyberined.config.files import read_user_settings
from cyberined.errors import CyberineError
from cyberined.forges.base import Forge, Head, PullRequest
from cyberined.git.checkout import BusyError
from cyberined.git.commits import graft, is_ancestor, merge_base, tree_of
from cyberined.git.upstream import RemoteBranch
from cyberined.judging.baseline import run_check
from cyberined.landing.commits import (
    WORK_BRANCHES,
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
from cyberined.landing.upstream import fetch, push
from cyberined.lifecycle.forge import (
    forge_of,
    forge_remote,
    head_remote_for,
    login_at,
    project_at,
    refusal_as_notice,
    through_forge_outage,
)
from cyberined.lifecycle.forge_texts import pull_request_body
from cyberined.lifecycle.pull_request_needs import need_of
from cyberined.lifecycle.review_talk import read_comments
from cyberined.lifecycle.stacks import (
    JOINING_BRANCHES,
    base_for,
    base_of_open,
    branch_of,
    carrier_of,
    delete_former_joins,
    last_base,
    reopened,
    retarget,
    with_place_in_stack,
)
from cyberined.model.base import evolve
from cyberined.model.gate import objection_to_result
from cyberined.model.names import Oid
from cyberined.model.result import Base, Feedback, Proposal
from cyberined.model.run import Run
from cyberined.model.selection import Candidate
from cyberined.model.states import Cancelled, Held, Landed, Proposed, Stop, Waiting
from cyberined.model.steps import key_of, latest_check_of
from cyberined.model.wording import describe_turn
from cyberined.model.work import Turn
from cyberined.runs.context import RunContext
from cyberined.runs.journal import Journal
from cyberined.runs.lookup import target_has_changes
from cyberined.runs.reports import report
from cyberined.system.tasks import Backoff
from cyberined.text import abbreviate_list

_MERGE_SHOWS_SECONDS = 10


async def propose(ctx: RunContext) -> Stop | None:
    """Open the pull request, or add a revised result to the open one. May raise `HeldError`.

    Return None if the result had to be put on its base first, and is to be checked there.
    """
    return await _on_forge(ctx, partial(_update if ctx.run.delivery.proposal else _open, ctx))


async def _on_forge(ctx: RunContext, action: Callable[[], Awaitable[Stop | None]]) -> Stop | None:
    try:
        return await through_forge_outage(ctx, action)
    except CyberineError as error:
        return Held(cause="forge", detail=error.in_full())
    except BusyError as error:
        return Held(cause="forge", detail=str(error))


async def _open(ctx: RunContext) -> Stop | None:
    repo = ctx.repo
    if reason := objection_to_result(ctx.run):
        return reason
    remote = ctx.config.remote or await forge_remote(repo, ctx.config.target)
    head_remote = await head_remote_for(repo, remote, ctx.config.target)
    forge = await forge_of(repo, remote)
    base = await _first_base(ctx, forge, remote, is_fork=head_remote != remote)
    if not isinstance(base, Base):
        return base
    has_other_work = not await is_ancestor(ctx.git, ctx.config.base, base.commit)
    if has_other_work and not ctx.run.is_stacked:
        lacking = f"{remote}/{base.branch} lacks; push {ctx.config.base[:12]} there"
        return Held(cause="forge", detail=f"it would carry commits that {lacking}")
    if has_other_work or (base.branch != ctx.config.target and base.commit != ctx.config.base):
        return await _put_on_first_base(ctx, base)
    head = await _push_result(ctx, head_remote)
    doubts = ctx.result.doubts
    is_draft = bool(doubts or base.parts)  # a draft cannot be merged into a joining branch
    opened = await forge.open_pull_request(
        Head(await project_at(repo, head_remote), work_branch(ctx.run)),
        base.branch,
        ctx.run.title,
        await _body(ctx, remote, head),
        draft=is_draft,
    )
    await _assign(ctx.journal, forge, opened.number)
    proposal = Proposal(
        remote=remote,
        number=opened.number,
        head_remote=head_remote,
        base=evolve(base, commit=ctx.config.base),
        is_draft=is_draft,
        accepted=doubts,
        announced_turns=ctx.work.turns,
    )
    await ctx.update(f"proposed as {opened.url}", lambda run: run.propose(opened.url, proposal))
    return Proposed()


async def _first_base(ctx: RunContext, forge: Forge, remote: str, *, is_fork: bool) -> Base | Stop:
    """Return what to open the pull request against, or why it cannot be opened yet."""
    if is_fork and (waiting := await wait_for_prerequisites(ctx)):
        await ctx.journal.notice(
            "a pull request from a fork cannot be stacked, so the work is kept ready until "
            "the pull requests that it builds on are merged"
        )
        return waiting
    base = await base_for(ctx.journal, forge, remote)
    if base is None:
        return Held(cause="no-branch", detail=f"{remote}/{ctx.config.target}")
    if isinstance(base, Waiting) and not ctx.run.item:
        return Held(cause="forge", detail=f"it cannot be stacked on {abbreviate_list(base.on)}")
    if (
        isinstance(base, Base) and base.without and ctx.run.item
    ):  # its backlog decides what comes next
        return Waiting(cause="landing", on=base.without)
    return base


async def _put_on_first_base(ctx: RunContext, base: Base) -> Held | None:
    work, key = await _on_base(ctx, base), key_of(base.commit, ctx.run.attempt)
    if ctx.run.delivery.tried_on == key:
        check = await run_check(ctx, "check-rebased", work.commit or base.commit, base.commit)
        return Held(cause="check", check=check.summary if check else None)
    await ctx.update(
        f"the work is put on {base.branch}",
        lambda run: evolve(run, delivery=evolve(run.delivery, tried_on=key)).offer(work, "git"),
    )
    return None


async def _assign(journal: Journal, forge: Forge, number: int) -> None:
    """Set a new pull request's reviewers and labels. A refusal is only a notice on the run."""
    settings = read_user_settings().user_only.forge
    for reviewer in (name.removeprefix("@") for name in settings.reviewers):
        if reviewer.lower() != login_at(forge).lower():
            async with refusal_as_notice(journal, f"{reviewer} could not be asked for a review"):
                await forge.request_review(number, reviewer)
    if settings.labels:
        async with refusal_as_notice(journal, "not all of `forge.labels` could be set"):
            await forge.add_labels(number, settings.labels)


async def _update(ctx: RunContext) -> Stop:
    journal, forge = ctx.journal, await forge_of(ctx.repo, ctx.run.proposal.remote)
    pull = await open_pull_or_stop(journal, forge)
    if not isinstance(pull, PullRequest):
        return pull
    if reason := objection_to_result(ctx.run):
        return reason
    head = await _push_result(ctx, ctx.run.proposal.head_remote)
    await forge.update_pull_request(
        pull.number, body=await _body(ctx, ctx.run.proposal.remote, head)
    )
    if not (base := await base_of_open(journal, forge, pull)):
        return Proposed()
    if await is_ancestor(ctx.git, ctx.config.base, base.commit):
        pull = await retarget(journal, forge, pull, base)
        await _record_base(ctx, forge, evolve(base, commit=ctx.config.base))
        await delete_former_joins(journal)
    found = await need_of(journal, forge, pull._replace(head=head), base)
    return found if isinstance(found, Held) else Proposed()


async def _record_base(ctx: RunContext, forge: Forge, base: Base) -> None:
    """Record what the branch now stands on, and end a draft whose cause has gone."""
    old = ctx.run.proposal
    new = evolve(old, base=base, closed_with_base=None)
    if old.is_draft and not (ctx.result.doubts or base.parts):
        await forge.mark_ready(old.number)
        new = evolve(new, is_draft=False, accepted=())
    changed = {name: value for name, value in new if value != getattr(old, name)}
    await ctx.update(
        f"its pull request stands on {base.branch} at {base.commit[:12]}",
        lambda run: run.with_proposal(lambda latest: latest.model_copy(update=changed)),
    )


async def _body(ctx: RunContext, remote: str, head: Oid) -> str:
    issue, full = ctx.config.issue, await report(ctx.journal, ctx.run)
    closes = issue.number if issue and issue.remote == remote else None
    check = latest_check_of(full.checks, await tree_of(ctx.git, head))
    body = ctx.journal.secrets.redact_text(pull_request_body(full, ctx.request.task, check, closes))
    return await with_place_in_stack(ctx.journal, body)


async def _push_result(ctx: RunContext, remote: str) -> Oid:
    """Bring the result into the pull request's branch, and return the branch's tip."""
    await commit_the_work(ctx)
    await deliver(route := _Push(ctx, RemoteBranch(ctx.repo, remote, work_branch(ctx.run))))
    assert route.head
    return route.head


class _Push:
    """The route to a pull request's branch.

    The branch is rewritten only to take out commits of a former base, such as one that was squashed
    or closed, and never once someone else has pushed to it.
    """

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
        builds_on_it = tip and not await self._is_rewritten(tip)
        commit = await self._revision_on(tip) if tip and builds_on_it else ctx.result.commit
        if commit == tip:
            return None
        _, evidence = await evidence_on(ctx, "check-revision", commit, ctx.config.start)
        # The pull request's base keeps it behind the work that it builds on.
        evidence = replace(evidence, landed=frozenset(ctx.run.lands_after))
        return Prepared([RunCommit(ctx.journal, commit)], evidence)

    async def _is_rewritten(self, tip: Oid) -> bool:
        run = self._ctx.run
        if tip not in run.delivery.own_heads:
            return False
        if not run.delivery.proposal:
            return True
        return not await is_ancestor(self._ctx.git, last_base(run).commit, run.config.base)

    async def repair(self, tip: Oid | None, refused: Prepared) -> None:
        """Ask for no turn, as the cause lies in what others have pushed, or in a hook."""

    async def move(self, tip: Oid | None, entries: Sequence[RunCommit]) -> None:
        self.head = head = entries[-1].commit if entries else tip
        event = f"the result goes to {self.branch}"

        def pushing(run: Run) -> Run:
            is_own = tip is None or tip in run.delivery.own_heads
            heads = tuple(filter(None, (tip, head))) if is_own else ()
            run = evolve(run, delivery=evolve(run.delivery, own_heads=heads))
            return run if tip else run.mark_proposed()

        if head and head != tip:
            await self._ctx.update(event, pushing)  # first, so that a crash leaves it this run's
            await push(self._ctx, self._branch, tip, head)
        await self._ctx.update(event, Run.mark_proposed)

    async def _revision_on(self, head: Oid) -> Oid:
        """Commit on the branch's head what has changed in the result since its last push."""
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
        if not has_base:
            messages = [f"Merge {base[:12]} into {work_branch(ctx.run)}\n", *messages]
        revision = work_commit(ctx.run, tree, parents, messages)
        return await users_commit(
            ctx, revision, skip_hooks=tree == own
        )  # that tree has passed them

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


async def open_pull_or_stop(journal: Journal, forge: Forge) -> PullRequest | Stop:
    """Return the run's pull request if it is open, and else what has become of the run."""
    own = await reopened(journal, forge, await forge.pull_request(journal.run.proposal.number))
    if own.state == "open":
        return own
    pull = await carrier_of(journal, forge, own)
    if pull.state == "open":
        return Proposed(merged_into=pull.url)
    run, git, by, landed = journal.run, journal.repo.git, pull.ended_by, None
    if pull.state == "merged" and not pull.target.startswith((WORK_BRANCHES, JOINING_BRANCHES)):
        landed = await _merge_on(RemoteBranch(journal.repo, run.proposal.remote, pull.target), pull)

    def ended(run: Run) -> Run:
        is_elsewhere = landed and pull.target != run.config.target
        return (run.retargeted(pull.target) if is_elsewhere else run).end_proposal()

    await journal.update(f"{pull.url} was {pull.state}" + (f" by {by}" if by else ""), ended)
    if not landed:
        return Cancelled(cause="closed" if own.state == "closed" else "merged-elsewhere", by=by)
    result = run.decided.commit
    is_whole = await tree_of(git, run.delivery.proposed or result) == await tree_of(git, result)
    # The unpushed change may be only an update to a newer base, which the target has anyway.
    is_whole = is_whole or await target_has_changes(journal.repo, journal.run)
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


async def take_up_feedback(ctx: RunContext, feedback: Feedback) -> Stop | None:
    """Read a pull request's comments, or go on from its branch with a turn or on a new base."""
    branch = branch_of(ctx.journal)
    if not (head := await fetch(ctx, branch)):
        return Held(cause="no-branch", detail=str(branch))
    if feedback.cause == "comments":
        return await read_comments(ctx, feedback, head)
    return await _on_forge(ctx, partial(_go_on_from, ctx, feedback, head))


async def _go_on_from(ctx: RunContext, feedback: Feedback, head: Oid) -> Stop | None:
    forge = await forge_of(ctx.repo, ctx.run.proposal.remote)
    pull = await open_pull_or_stop(ctx.journal, forge)
    if not isinstance(pull, PullRequest):
        return pull
    found = await base_of_open(ctx.journal, forge, pull)
    if not found and feedback.cause in ("base", "conflict"):  # a later look tries again
        await ctx.update(
            "its base is changing",
            lambda run: run.with_feedback(None).with_proposal(lambda old: evolve(old, tried=())),
        )
        return None
    base = found or last_base(ctx.run)
    await _adopt(ctx, head, base)
    answer: Turn | Candidate | None = None
    if feedback.evidence and feedback.cause in ("ci", "user") and (work := ctx.run.leader):
        answer = Turn(name=work.name, cause=feedback.cause, evidence=feedback.evidence)
    elif feedback.cause != "user" and base.commit != ctx.config.base:
        try:
            answer = await _on_base(ctx, base)
        except HeldError as conflict:
            answer = conflict.repair

    def answered(run: Run) -> Run:
        run = run.with_feedback(None)
        if isinstance(answer, Turn):
            return run.begin_turn(answer)
        return run.offer(answer, "git") if answer else run

    event = f"the work is put on {base.branch}" if answer else f"it goes on from {head[:12]}"
    await ctx.update(describe_turn(answer) if isinstance(answer, Turn) else event, answered)
    return None


async def _adopt(ctx: RunContext, head: Oid, base: Base) -> None:
    """Make what others have pushed part of the result, unless the result has unpushed work."""
    git, result, proposed = ctx.git, ctx.result, ctx.run.delivery.proposed
    assert proposed
    pushed, own, theirs = [await tree_of(git, one) for one in (proposed, result.commit, head)]
    if own == pushed != theirs and not result.revision:
        old = ctx.config.base
        below = await merge_base(git, head, base.commit) or old
        # A former base's commits are not the run's own work, even if the new base lacks them.
        if await is_ancestor(git, old, head) and not await is_ancestor(git, old, below):
            below = old
        work = ctx.run.rebased(await commit_on(ctx, theirs, below), below)
        await ctx.update(
            f"others have pushed to the pull request; the work goes on from {head[:12]}",
            lambda run: run.offer(work, "git").revise(work, work.doubts, "").mark_proposed(),
        )


async def _on_base(ctx: RunContext, base: Base) -> Candidate:
    """Commit the result's own change on a new base. A conflict raises `HeldError` with a turn."""
    tip, old = base.commit, ctx.config.base
    ours = tip if await is_ancestor(ctx.git, old, tip) else await graft(ctx.git, tip, old)
    branch = f"the branch {base.branch}"
    tree = await merge_with_result(ctx, ours, ctx.result.commit, branch=branch, base=tip, tip=tip)
    return ctx.run.rebased(await commit_on(ctx, tree, tip), tip)
