"""Landing and undoing: make the commit, check that very commit, then move the target to it."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial

from cyberined.errors import CyberineError
from cyberined.git.branch_update import MovedError
from cyberined.git.checkout import BusyError
from cyberined.git.commits import graft, is_ancestor, tree_of
from cyberined.git.snapshot import missing_files
from cyberined.judging.check import checked_until_unchanged, examine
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
)
from cyberined.landing.conflicts import ConflictError, merge_mediated
from cyberined.landing.merge_queue import MAX_ROUNDS, BatchEntry, MergeQueue, batch_on, passing_part
from cyberined.landing.target import move_target
from cyberined.model.commit_message import UNDO_TRAILER, fallbacks, with_trailer
from cyberined.model.decision import RunOutcome
from cyberined.model.names import FINAL, RESULTS, Oid, result_ref
from cyberined.model.run import Run, RunConfig
from cyberined.runs.steps import Steps
from cyberined.system.locks import Lock
from cyberined.text import abbreviate_list, escape_controls
from cyberined.workspace.hooks_and_drivers import NewCommit


def withheld(run: Run, brief: RunConfig) -> RunOutcome | None:
    """The ending of a run whose result must wait for the user; None if it may land."""
    if run.land_requested:
        return None
    policy, doubts = brief.settings.land, run.doubts
    concerns = "; ".join(doubt.detail for doubt in doubts)
    if policy == "never":
        return waiting(run, "not landed, as asked" + (f" (note: {concerns})" if doubts else ""))
    if policy == "verified" and not run.forced:
        if brief.settings.check is None or brief.check_is_default:
            lack = "only the default check ran" if brief.settings.check else "no check is set"
            return waiting(run, f"not landed: {lack}" + (f"; {concerns}" if doubts else ""))
        if doubts:
            return waiting(run, f"held: {concerns}", held=True)
    if any(doubt.needs_the_user for doubt in doubts):
        return waiting(run, f"held: {concerns}", held=True)
    return None


def waiting(run: Run, why: str, *, held: bool = False, remedy: Remedy = "look") -> RunOutcome:
    if remedy == "look" and any(doubt.kind == "unsettled" for doubt in run.doubts):
        remedy = "fix or force"
    land = f"cyberine land {run.id}"
    next_step = {
        "look": f"See `cyberine diff {run.id}`, then `{land}`.",
        "fix": f"Fix that and run `{land}`.",
        "fix or force": f"Fix that and run `{land}`, "
        f"or skip the check and the hooks with `{land} --force`. If the result is at fault, "
        f"`cyberine apply {run.id}` puts it in your working tree, to correct and commit.",
        "merge": f"`{land}` asks a mediator again. To resolve it yourself, "
        f"run `git merge {result_ref(run.id, FINAL)}`.",
    }[remedy]
    return RunOutcome("ready", f"{why}. {next_step}", held=held)


async def land_result(steps: Steps) -> RunOutcome:
    """Land the result if it is to land, and say how the run ends."""
    await take_left_out_files(steps)
    run, brief = steps.run, steps.brief
    assert run.result
    if not await has_anything_to_land(steps):
        return RunOutcome("completed", "no changes: the agents changed nothing", merge="no-changes")
    if ending := withheld(run, brief):
        return ending
    queue = MergeQueue(steps.repo, brief.target)
    try:
        if ending := await _if_landed(steps):
            return ending
        if not await squashes(steps.journal, brief.base):
            await commit_the_work(steps)
        async with queue.at_the_head(run.id) as turn:
            return await _land(steps, queue, turn)
    except ConflictError as error:
        return replace(waiting(run, f"held: {error}", held=True, remedy="merge"), merge="conflict")
    except BusyError as error:
        why = f"held: {error}. Once that is out of the way, run `cyberine land {run.id}`."
        return RunOutcome("ready", why, held=True, waits_for_checkout=True)
    except HeldError as error:
        return waiting(run, f"held: {error}", held=True, remedy=error.remedy)


async def has_anything_to_land(steps: Steps) -> bool:
    result, base = steps.run.result, steps.brief.base
    assert result
    is_same = await tree_of(steps.git, result) == await tree_of(steps.git, base)
    return not is_same or bool(await merged_history(steps.journal, base))


async def finished_landing(steps: Steps) -> RunOutcome | None:
    """Return how an interrupted run ends, if the landing that was under way went through."""
    if (await steps.journal.refresh()).landing is None:
        return None
    with suppress(BusyError):
        async with MergeQueue(steps.repo, steps.brief.target).at_the_head():
            pass
    return await _if_landed(steps)


async def _land(steps: Steps, queue: MergeQueue, turn: Lock) -> RunOutcome:
    target = steps.brief.target
    for _ in range(MAX_ROUNDS):
        if ending := await _if_landed(steps):
            return ending
        tip = await steps.repo.branch_tip(target)
        if tip is None:
            raise HeldError(f"the branch {target} no longer exists", remedy="fix")
        own = await _own_commit(steps, tip)
        if own is None:
            reason = f"no changes: {target} already holds all of the result"
            return RunOutcome("completed", reason, merge="no-changes")
        stack: Sequence[BatchEntry] = await batch_on(
            steps, own, tip, await queue.others_waiting(steps.run.id)
        )
        if not steps.run.forced and not (stack := await passing_part(steps, stack)):
            own = await _checked_alone(steps, own, tip)
            stack = [BatchEntry(steps.journal, own)]
        try:
            await _announce(steps, stack)
            await move_target(
                steps.repo, target, tip, stack[-1].commit, f"cyberine: land {steps.run.id}", turn
            )
        except MovedError:
            continue
        return await _landed(steps, own)
    raise BusyError(f"{target} moved each of the {MAX_ROUNDS} times that the merge was checked")


async def _own_commit(steps: Steps, tip: Oid) -> Oid | None:
    """Make the run's merge or squash commit. None if the target has nothing to gain."""
    git, brief, result = steps.git, steps.brief, steps.run.result
    assert result
    replays = not await is_ancestor(git, brief.base, tip)
    if replays and not steps.run.land_requested:
        raise HeldError(f"the commit that the run began from is no longer part of {brief.target}")
    # On the base, so that only the run's own changes are merged and no dropped commit comes back.
    ours = await graft(git, tip, brief.base) if replays else tip
    merged = await steps.merge_trees(ours, result)
    tree = await _mediated(steps, ours, result) if merged.conflicts else merged.tree
    history = await merged_history(steps.journal, tip)
    if tree == await tree_of(git, tip) and not history:
        return None
    if replays:
        message = (await steps.repo.store.read_commit(result)).message
        replayed = NewCommit(tree, [tip, *history], [message], work_branch(steps.run))
        result = await users_commit(steps, replayed, skip_hooks=True)
    return await landing_commit(steps, steps.journal, tree, tip, result)


async def _checked_alone(steps: Steps, own: Oid, tip: Oid) -> Oid:
    """Return the run's commit with what the check rewrites in it. Raises if the check fails."""
    work = (await steps.repo.store.read_commit(own)).parents[-1]
    remake = partial(landing_commit, steps, steps.journal, tip=tip, work=work)
    found = await checked_until_unchanged(steps, "check-landing", own, remake)
    if check := found.failure:
        why = (
            f"merged with {steps.brief.target} as it is now, {check.phrase()}: {check.output_tail}"
        )
        raise HeldError(why, remedy="fix or force")
    if found.unsettled:
        raise HeldError(found.unsettled.detail, remedy="fix or force")
    return found.commit


async def _mediated(steps: Steps, tip: Oid, result: Oid) -> Oid:
    target = steps.brief.target
    resolved = await merge_mediated(
        steps,
        "landing",
        [tip, result],
        ours=f"the branch {target}, which has moved on",
        theirs="the finished result",
        message=f"Merge the result into {target}\n",
    )
    if not (steps.run.forced or steps.run.land_requested):
        # The conflict may have been in a test, and the mediator may have gutted it.
        examination = await examine(steps, "mediated", resolved, start=tip)
        if failure := examination.failure:
            raise ConflictError(f"after mediation {failure.phrase()}: {failure.output_tail}")
        if examination.doubts:
            raise HeldError(f"after mediation {examination.doubts[0].detail}")
    return await tree_of(steps.git, resolved)


async def _announce(steps: Steps, stack: Sequence[BatchEntry]) -> None:
    """Record each merge in its run. A cancellation either comes before this, or too late."""
    for journal, commit in stack:

        def intend(run: Run, commit: Oid = commit) -> Run:
            if run.cancel_requested:
                raise MovedError  # so the stack is built again, without this run
            return run.with_(landing=commit)

        await journal.update(f"landing on {steps.brief.target} as {commit[:12]}", intend)


async def _if_landed(steps: Steps) -> RunOutcome | None:
    commit = await landed_as(steps.repo, await steps.journal.refresh(), steps.brief.target)
    return await _landed(steps, commit) if commit else None


async def _landed(steps: Steps, commit: Oid) -> RunOutcome:
    if steps.run.forced:
        basis = "forced by the user, so the check and the hooks were skipped"
    else:
        basis = "the check passed" if steps.settings.check else "no check is set"
    reason = f"landed on {steps.brief.target} as {commit[:12]}: {basis}"
    if missing := await missing_files(steps.git, commit, steps.run.doubts):
        paths = abbreviate_list([escape_controls(one.path) for one in missing])
        reason += f". Left out, and kept under {RESULTS}{steps.run.id}/: {paths}"
    return RunOutcome("completed", reason, merge="merged", landed=commit)


async def revert(steps: Steps, landed: Oid, *, force: bool) -> Oid:
    repo, run_id, target = steps.repo, steps.run.id, steps.brief.target
    try:
        async with MergeQueue(repo, target).at_the_head() as turn:
            for _ in range(MAX_ROUNDS):
                if (earlier := steps.run.reverting) and await repo.is_on_branch(earlier, target):
                    return earlier
                tip = await repo.branch_tip(target)
                if tip is None or not await repo.is_on_branch(landed, target):
                    raise HeldError(f"its landing is no longer part of {target}")
                commit = await _checked_revert(steps, landed, tip, force=force)
                await steps.journal.set(f"reverting as {commit[:12]}", reverting=commit)
                try:
                    await move_target(repo, target, tip, commit, f"cyberine: undo {run_id}", turn)
                except MovedError:
                    continue
                return commit
            raise BusyError(f"{target} keeps moving")
    except (HeldError, BusyError) as error:
        raise CyberineError(
            f"run {run_id} was not undone: {error}",
            hint=f"Fix that and try again, or use `git revert -m 1 {landed[:12]}`.",
        ) from None


async def _checked_revert(steps: Steps, landed: Oid, tip: Oid, *, force: bool) -> Oid:
    git, run = steps.git, steps.run
    before = (await steps.repo.store.read_commit(landed)).parents[0]
    merged = await steps.merge_trees(tip, await graft(git, before, landed))
    if merged.conflicts:
        raise HeldError(f"later commits have changed {abbreviate_list(merged.conflicts)}")
    if merged.tree == await tree_of(git, tip):
        raise HeldError("its changes are gone already")
    landing = await steps.repo.store.read_commit(landed)
    subject = run.title if len(landing.parents) > 1 else landing.message.partition("\n")[0]
    message = f'Revert "{subject}"\n\nThis reverts commit {landed}.\n'
    messages = [with_trailer(one, UNDO_TRAILER, run.id) for one in fallbacks(message)]

    async def make(tree: Oid) -> Oid:
        commit = NewCommit(tree, [tip], messages, steps.brief.target)
        return await users_commit(steps, commit, skip_hooks=force)

    if force:
        return await make(merged.tree)
    first = await make(merged.tree)
    found = await checked_until_unchanged(steps, "check-undo", first, make, again=run.steps)
    if check := found.failure:
        raise HeldError(
            f"without it {check.phrase()} (`undo --force` skips the check): {check.output_tail}"
        )
    if found.unsettled:
        raise HeldError(f"{found.unsettled.detail}; `undo --force` skips the check")
    return found.commit
