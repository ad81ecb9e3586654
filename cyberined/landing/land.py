"""Landing and undoing: make the commit, check that very commit, then move the target to it."""

from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial

from cyberined.errors import CyberineError
from cyberined.git.branch_update import MovedError
from cyberined.git.checkout import BusyError, uncommitted_ref
from cyberined.git.commits import commit_tree, graft, is_ancestor, latest_subjects, tree_of
from cyberined.git.snapshot import missing_files
from cyberined.git.upstream import UnreachableError
from cyberined.judging.baseline import check_at, why_failures_hold
from cyberined.judging.check import checked_until_unchanged, verify
from cyberined.landing.commits import (
    HeldError,
    Remedy,
    commit_the_work,
    landed_as,
    landing_commit,
    merged_history,
    squashes,
    take_left_out_files,
    users_commit,
    work_branch,
    work_messages,
)
from cyberined.landing.conflicts import ConflictError, merge_mediated
from cyberined.landing.merge_queue import BatchEntry, MergeQueue, batch_on, passing_part
from cyberined.landing.target import move_target
from cyberined.landing.upstream import (
    describe_unrecorded_landing,
    follow_locally,
    land_on_remote,
    target_tip,
)
from cyberined.model.commit_message import UNDO_TRAILER, fallbacks, with_trailer
from cyberined.model.names import FINAL, RESULTS, Oid, result_ref
from cyberined.model.run import DecidedRun, Run, Turn
from cyberined.model.selection import MERGED, RunOutcome
from cyberined.model.steps import CheckResult, latest_check_of
from cyberined.runs.context import RunContext, turn_for
from cyberined.system.locks import Lock
from cyberined.text import abbreviate_list, escape_controls, one_line
from cyberined.workspace.hooks_and_drivers import NewCommit

_NOT_DONE = ("risk", "reject", "blocked", "unfinished")
_LAST_LOOK_SECONDS = 10
_MAX_ROUNDS = 10
"""How often a landing starts over because the target moved during its check."""


def hold_outcome(run: DecidedRun) -> RunOutcome | None:
    """Return the outcome of a run whose result must wait for the user; None if it may land."""
    config, policy, doubts = run.config, run.config.settings.land, run.doubts
    if run.land_requested:
        new = [
            one.detail
            for one in doubts
            if run.accepted is not None and one.detail not in run.accepted
        ]
        return ready_outcome(run, f"held after a fix: {'; '.join(new)}", held=True) if new else None
    concerns = "; ".join(doubt.detail for doubt in doubts)
    if run.review and not run.review.error and any(doubt.kind == "guarded" for doubt in doubts):
        concerns += "; the reviewer did not call those edits justified"
    if policy == "never":
        return ready_outcome(
            run,
            "not landed, as asked" + (f" (note: {concerns})" if doubts else ""),
            held=any(doubt.kind in ("blocked", "reject") for doubt in doubts),
        )
    if policy == "verified" and not run.forced:
        if config.settings.check is None or config.check_is_default:
            lack = "only the default check ran" if config.settings.check else "no check is set"
            return ready_outcome(run, f"not landed: {lack}" + (f"; {concerns}" if doubts else ""))
        if doubts:
            return ready_outcome(run, f"held: {concerns}", held=True)
    if any(doubt.needs_the_user for doubt in doubts):
        return ready_outcome(run, f"held: {concerns}", held=True)
    return None


def ready_outcome(
    run: DecidedRun, why: str, *, held: bool = False, remedy: Remedy = "look"
) -> RunOutcome:
    if remedy == "look" and any(doubt.kind == "unsettled" for doubt in run.doubts):
        remedy = "fix or force"
    land = f"cyberine land {run.id}"
    is_not_done = any(doubt.kind in _NOT_DONE for doubt in run.doubts)
    next_step = {
        "look": f"See `cyberine diff {run.id}`, then `{land}`"
        + (f", or ask for more with `cyberine tell {run.id} TEXT`." if is_not_done else "."),
        "fix": f"Fix that and run `{land}`.",
        "fix or propose": f"Fix that and run `{land}`, or open a pull request with `{land} --pr`.",
        "fix or force": f"Fix that and run `{land}`, "
        f"or skip the check and the hooks with `{land} --force`. If the result is at fault, "
        f"`cyberine resume {run.id}` gives an agent a new turn, and "
        f"`cyberine apply {run.id}` puts it in your working tree, to correct and commit.",
        "merge": f"`{land}` asks a mediator again. To resolve it yourself, "
        f"run `git merge {result_ref(run.id, FINAL)}`.",
    }[remedy]
    return RunOutcome("ready", f"{why}. {next_step}", held=held)


async def land_result(ctx: RunContext) -> RunOutcome | Turn:
    """Land the result if it is to land, and say how the run ends or what is to be repaired."""
    await take_left_out_files(ctx)
    run, config = ctx.decided, ctx.config
    if not await has_anything_to_land(ctx):
        objections = "; ".join(doubt.detail for doubt in run.doubts if doubt.kind in _NOT_DONE)
        if objections and not run.land_requested:
            return RunOutcome(
                "failed",
                f"the agents changed nothing, and {objections}. See `cyberine show {run.id}`, "
                f"then `cyberine tell {run.id} TEXT` or `cyberine resume {run.id}`.",
            )
        return RunOutcome("completed", "no changes: the agents changed nothing", merge="no-changes")
    if outcome := hold_outcome(run):
        return outcome
    queue = MergeQueue(ctx.repo, config.target)
    try:
        # A landing on a remote may have left the local branch half moved, which the lock mends.
        if not config.remote and (outcome := await _if_landed(ctx)):
            return outcome
        if not await squashes(ctx.journal, config.base):
            await commit_the_work(ctx)
        async with queue.lock(run.id) as lock:
            return await _land(ctx, queue, lock)
    except ConflictError as error:
        return replace(
            ready_outcome(run, f"held: {error}", held=True, remedy="merge"), merge="conflict"
        )
    except UnreachableError as error:
        return ready_outcome(run, f"held: {error}", held=True, remedy="fix")
    except BusyError as error:
        why = f"held: {error}. Once that is out of the way, run `cyberine land {run.id}`."
        if "in the way" in str(error) and await ctx.repo.store.resolve(uncommitted_ref(run.id)):
            why = (
                f"held: {error}. Commit those files as they are now, then run "
                f"`cyberine land {run.id}`, which merges the result with them."
            )
        return RunOutcome("ready", why, held=True, waits_for_checkout=True)
    except HeldError as error:
        return error.repair or ready_outcome(run, f"held: {error}", held=True, remedy=error.remedy)


async def has_anything_to_land(ctx: RunContext) -> bool:
    result, base = ctx.decided.result, ctx.config.base
    is_same = await tree_of(ctx.git, result) == await tree_of(ctx.git, base)
    return not is_same or bool(await merged_history(ctx.journal, base))


async def finished_landing(ctx: RunContext) -> RunOutcome | None:
    """Return how an interrupted run ends, if the landing that was under way went through."""
    if not (isinstance(run := await ctx.journal.refresh(), DecidedRun) and run.landing):
        return None
    with suppress(BusyError):
        async with MergeQueue(ctx.repo, ctx.config.target).lock():
            pass
    if outcome := await _if_landed(ctx):
        return outcome
    try:
        await target_tip(ctx, _LAST_LOOK_SECONDS)
    except UnreachableError:
        await ctx.journal.notice(
            f"{ctx.config.remote} could not be asked whether it took the last push; "
            f"`cyberine land {run.id}` finds out, and lands nothing twice"
        )
    return await _if_landed(ctx)


async def _advance_target(
    ctx: RunContext, lock: Lock, action: str, prepare: Callable[[Oid], Awaitable[Oid | None]]
) -> None:
    """Move the target to the commit that `prepare` makes on its tip, if it makes one."""
    target, remote = ctx.config.target_name, ctx.config.remote
    for _ in range(_MAX_ROUNDS):
        tip = await target_tip(ctx)
        if tip is None:
            raise HeldError(f"the branch {target} no longer exists", remedy="fix")
        with suppress(MovedError):
            new = await prepare(tip)
            if remote:
                if new:
                    await land_on_remote(ctx, remote, tip, new, lock)
                await follow_locally(ctx, remote, lock)
            elif new:
                reason = f"cyberine: {action} {ctx.run.id}"
                await move_target(ctx.repo, target, tip, new, reason, lock)
            return
    raise BusyError(f"{target} moved each of the {_MAX_ROUNDS} times that the merge was checked")


async def _land(ctx: RunContext, queue: MergeQueue, lock: Lock) -> RunOutcome:
    own: Oid | None = None

    async def prepare(tip: Oid) -> Oid | None:
        nonlocal own
        if own := await landed_as(ctx.repo, (await ctx.journal.refresh()).as_decided()):
            return None  # in another run's batch
        if not (own := await _own_commit(ctx, tip)):
            return None
        if not ctx.decided.land_requested and (why := await describe_unrecorded_landing(ctx, tip)):
            raise HeldError(why)
        waiting = await queue.others_waiting(ctx.run.id)
        batch: Sequence[BatchEntry] = await batch_on(ctx, own, tip, waiting)
        if not ctx.decided.forced and not (batch := await passing_part(ctx, batch, tip)):
            own = await _checked_alone(ctx, own, tip)
            batch = [BatchEntry(ctx.journal, own)]
        await _record_landings(ctx, batch)
        return batch[-1].commit

    await _advance_target(ctx, lock, "land", prepare)
    if own:
        return await _landed(ctx, own)
    reason = f"no changes: {ctx.config.target_name} already holds all of the result"
    return RunOutcome("completed", reason, merge="no-changes")


async def _own_commit(ctx: RunContext, tip: Oid) -> Oid | None:
    """Make the run's merge or squash commit. None if the target has nothing to gain."""
    git, config, result = ctx.git, ctx.config, ctx.decided.result
    replays = not await is_ancestor(git, config.base, tip)
    if replays and not ctx.decided.land_requested:
        raise HeldError(
            f"the commit that the run began from is no longer part of {config.target_name}"
        )
    # On the base, so that only the run's own changes are merged and no dropped commit comes back.
    ours = await graft(git, tip, config.base) if replays else tip
    merged = await ctx.steps.merge_trees(ours, result)
    tree = await _mediated(ctx, ours, result) if merged.conflicts else merged.tree
    history = await merged_history(ctx.journal, tip)
    if tree == await tree_of(git, tip) and not history:
        return None
    if replays:
        message = (await ctx.repo.store.read_commit(result)).message
        replayed = NewCommit(tree, [tip, *history], [message], work_branch(ctx.run))
        result = await users_commit(ctx, replayed, skip_hooks=True)
    return await landing_commit(ctx, ctx.journal, tree, tip, result)


async def _checked_alone(ctx: RunContext, own: Oid, tip: Oid) -> Oid:
    """Return the run's commit with what the check rewrites in it. Raises if the check fails."""
    target, work = ctx.config.target_name, (await ctx.repo.store.read_commit(own)).parents[-1]
    remake = partial(landing_commit, ctx, ctx.journal, tip=tip, work=work)
    found = await checked_until_unchanged(ctx, "check-landing", own, tip, remake)
    if check := found.failure:
        why = f"merged with {target} as it is now, {check.phrase()}: {check.output_tail}"
        raise HeldError(why, remedy="fix or force", repair=await _merge_repair(ctx, tip, check))
    if found.unsettled:
        raise HeldError(found.unsettled.detail, remedy="fix or force")
    check, is_asked_for = found.check, ctx.decided.land_requested
    if check and not is_asked_for and (cause := await why_failures_hold(ctx, check, tip)):
        raise HeldError(f"on {target} as it is now, {cause}: {check.output_tail}")
    return found.commit


async def _merge_repair(ctx: RunContext, tip: Oid, failure: CheckResult) -> Turn | None:
    """Return a turn that adapts the result to the target, unless that fails the check by itself."""
    run, git = ctx.decided, ctx.git
    if not run.has_repairs_left or failure.status != "failed":
        return None
    at_tip = await check_at(ctx, tip)
    failing = at_tip.tests.failed_names if at_tip and at_tip.tests else []
    if at_tip is None or not (at_tip.ok or (failing and failure.failed_tests)):
        return None
    parents = [tip, *await merged_history(ctx.journal, tip)]
    commit = await commit_tree(git, failure.tree, parents, (await work_messages(ctx.journal))[0])
    await ctx.keep("rebased", commit)
    newer = await latest_subjects(git, tip, not_in=run.config.base)
    turn = turn_for(
        MERGED,
        "merge",
        failure=failure,
        target=run.config.target,
        newer=newer,
        failing_at_start=failing,
    )
    return turn.model_copy(update={"rebased": run.rebased(commit, tip)})


async def _mediated(ctx: RunContext, tip: Oid, result: Oid) -> Oid:
    target = ctx.config.target
    resolved = await merge_mediated(
        ctx,
        "landing",
        [tip, result],
        ours=f"the branch {target}, which has moved on",
        theirs="the finished result",
        message=f"Merge the result into {target}\n",
    )
    if not (ctx.decided.forced or ctx.decided.land_requested):
        # The conflict may have been in a test, and the mediator may have gutted it.
        verdict = await verify(ctx, "mediated", resolved, start=tip)
        if failure := verdict.failure:
            if repair := await _merge_repair(ctx, tip, failure):
                raise HeldError("the mediated merge fails the check", repair=repair)
            raise ConflictError(f"after mediation {failure.phrase()}: {failure.output_tail}")
        if verdict.doubts:
            raise HeldError(f"after mediation {verdict.doubts[0].detail}")
    return await tree_of(ctx.git, resolved)


async def _record_landings(ctx: RunContext, batch: Sequence[BatchEntry]) -> None:
    """Record each merge in its run. A cancellation either comes before this, or too late."""
    for journal, commit in batch:

        def intend(run: Run, commit: Oid = commit) -> Run:
            if run.cancel_requested:
                raise MovedError  # so the batch is built again, without this run
            return run.as_decided().begin_landing(commit)

        await journal.update(f"landing on {ctx.config.target_name} as {commit[:12]}", intend)


async def _if_landed(ctx: RunContext) -> RunOutcome | None:
    commit = await landed_as(ctx.repo, (await ctx.journal.refresh()).as_decided())
    return await _landed(ctx, commit) if commit else None


async def _landed(ctx: RunContext, commit: Oid) -> RunOutcome:
    if ctx.decided.forced:
        basis = "forced by the user, so the check and the hooks were skipped"
    else:
        basis = "the check passed" if ctx.settings.check else "no check is set"
        check = latest_check_of(
            await ctx.journal.results(CheckResult), await tree_of(ctx.git, commit)
        )
        if check and not check.ok and check.failed_tests:
            basis = f"{check.output_tail}, as before; the rest of the tests passed"
        if replaced := ctx.config.replaced_check:
            basis += f"; the request replaced the project's check, `{one_line(replaced, 80)}`"
    reason = f"landed on {ctx.config.target_name} as {commit[:12]}: {basis}"
    if despite := "; ".join(one.detail for one in ctx.decided.doubts if one.kind in _NOT_DONE):
        reason += f" (note: {despite})"
    if missing := await missing_files(ctx.git, commit, ctx.decided.doubts):
        paths = abbreviate_list([escape_controls(one.path) for one in missing])
        reason += f". Left out, and kept under {RESULTS}{ctx.run.id}/: {paths}"
    return RunOutcome("completed", reason, merge="merged", landed=commit)


async def revert(ctx: RunContext, *, force: bool) -> Oid:
    """Add a commit to the target that undoes the landing, and return it."""
    repo, target = ctx.repo, ctx.config.target_name
    run = ctx.run.as_landed()
    landed, commit = run.landed, run.reverting
    if run.proposal and run.proposal.has_ended:
        raise CyberineError(
            f"run {run.id} was merged on the forge", hint=f"Revert {run.pull_request} there."
        )

    async def prepare(tip: Oid) -> Oid | None:
        nonlocal commit
        if commit and await repo.is_part_of(commit, ctx.config.target_ref):
            return None
        if not await repo.is_part_of(landed, ctx.config.target_ref):
            raise HeldError(f"its landing is no longer part of {target}")
        commit = new = await _checked_revert(ctx, landed, tip, force=force)
        await ctx.update(f"reverting as {new[:12]}", lambda run: run.as_landed().begin_undo(new))
        return new

    try:
        async with MergeQueue(repo, ctx.config.target).lock() as lock:
            await _advance_target(ctx, lock, "undo", prepare)
    except (HeldError, BusyError, UnreachableError) as error:
        raise CyberineError(
            f"run {ctx.run.id} was not undone: {error}",
            hint=f"Fix that and try again, or use `git revert -m 1 {landed[:12]}`.",
        ) from None
    assert commit
    return commit


async def _checked_revert(ctx: RunContext, landed: Oid, tip: Oid, *, force: bool) -> Oid:
    git, run = ctx.git, ctx.run
    landing = await ctx.repo.store.read_commit(landed)
    merged = await ctx.steps.merge_trees(tip, await graft(git, landing.parents[0], landed))
    if merged.conflicts:
        raise HeldError(f"later commits have changed {abbreviate_list(merged.conflicts)}")
    if merged.tree == await tree_of(git, tip):
        raise HeldError("its changes are gone already")
    subject = run.title if len(landing.parents) > 1 else landing.message.partition("\n")[0]
    message = f'Revert "{subject}"\n\nThis reverts commit {landed}.\n'
    messages = [with_trailer(one, UNDO_TRAILER, run.id) for one in fallbacks(message)]

    async def make(tree: Oid) -> Oid:
        commit = NewCommit(tree, [tip], messages, ctx.config.target)
        return await users_commit(ctx, commit, skip_hooks=force)

    first = await make(merged.tree)
    if force:
        return first
    found = await checked_until_unchanged(ctx, "check-undo", first, tip, make, again=run.steps)
    if check := found.failure:
        raise HeldError(
            f"without it {check.phrase()} (`undo --force` skips the check): {check.output_tail}"
        )
    if found.unsettled:
        raise HeldError(f"{found.unsettled.detail}; `undo --force` skips the check")
    return found.commit
