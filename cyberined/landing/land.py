"""A landing: merge onto the target's tip, check that very commit, then move the target to it."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial

from cyberined.git.checkout import MovedError
from cyberined.git.history import graft, is_ancestor, tree_of
from cyberined.git.left_out import missing_files
from cyberined.git.obstacles import BusyError
from cyberined.judging.examination import checked_until_unchanged, examine
from cyberined.landing.mediation import ConflictError, merge_mediated
from cyberined.landing.merge_commit import (
    HeldError,
    commit_the_work,
    landed_as,
    landing_commit,
    merged_history,
    squashes,
    take_left_out_files,
    users_commit,
    work_branch,
)
from cyberined.landing.mover import move_target
from cyberined.landing.policy import waiting, withheld
from cyberined.landing.queue import MOST_ROUNDS, Queue
from cyberined.landing.stack import Layer, passing_part, stack_on
from cyberined.model.decision import Ending
from cyberined.model.ids import Oid
from cyberined.model.names import RESULTS
from cyberined.model.run import Run
from cyberined.runs.steps import Steps
from cyberined.system.locks import Lock
from cyberined.text import harmless, some_of
from cyberined.workers.git_jobs import NewCommit


async def deliver(steps: Steps) -> Ending:
    """Land the result if it is to land, and say how the run ends."""
    await take_left_out_files(steps)
    run, brief = steps.run, steps.brief
    assert run.result
    if not await has_anything_to_land(steps):
        return Ending("completed", "no changes: the agents changed nothing", merge="no-changes")
    if ending := withheld(run, brief):
        return ending
    queue = Queue(steps.repo, brief.target)
    try:
        if ending := await _if_landed(steps):
            return ending
        if not await squashes(steps.journal, brief.base):
            await commit_the_work(steps)
        async with queue.at_the_head(run.id) as turn:
            return await _land(steps, queue, turn)
    except ConflictError as error:
        return replace(waiting(run, f"held: {error}", held=True), merge="conflict")
    except BusyError as error:
        why = f"held: {error}. Once that is out of the way, run `cyberine land {run.id}`."
        return Ending("ready", why, held=True, waits_for_checkout=True)
    except HeldError as error:
        return waiting(run, f"held: {error}", held=True, remedy=error.remedy)


async def has_anything_to_land(steps: Steps) -> bool:
    result, base = steps.run.result, steps.brief.base
    assert result
    is_same = await tree_of(steps.git, result) == await tree_of(steps.git, base)
    return not is_same or bool(await merged_history(steps.journal, base))


async def finished_landing(steps: Steps) -> Ending | None:
    """For a run that is cut short: how it ends if a landing that was under way has gone through."""
    if (await steps.journal.refresh()).landing is None:
        return None
    with suppress(BusyError):
        async with Queue(steps.repo, steps.brief.target).at_the_head():
            pass
    return await _if_landed(steps)


async def _land(steps: Steps, queue: Queue, turn: Lock) -> Ending:
    target = steps.brief.target
    for _ in range(MOST_ROUNDS):
        if ending := await _if_landed(steps):
            return ending
        tip = await steps.repo.branch_tip(target)
        if tip is None:
            raise HeldError(f"the branch {target} no longer exists", remedy="fix")
        own = await _own_commit(steps, tip)
        if own is None:
            reason = f"no changes: {target} already holds all of the result"
            return Ending("completed", reason, merge="no-changes")
        stack: Sequence[Layer] = await stack_on(
            steps, own, tip, await queue.others_waiting(steps.run.id)
        )
        if not steps.run.forced and not (stack := await passing_part(steps, stack)):
            own = await _checked_alone(steps, own, tip)
            stack = [Layer(steps.journal, own)]
        try:
            await _announce(steps, stack)
            await move_target(
                steps.repo, target, tip, stack[-1].commit, f"cyberine: land {steps.run.id}", turn
            )
        except MovedError:
            continue
        return await _landed(steps, own)
    raise BusyError(f"{target} moved each of the {MOST_ROUNDS} times that the merge was checked")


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
        why = f"merged with {steps.brief.target} as it is now, {check.phrase()}: {check.last_words}"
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
            raise ConflictError(f"after mediation {failure.phrase()}: {failure.last_words}")
        if examination.doubts:
            raise HeldError(f"after mediation {examination.doubts[0].detail}")
    return await tree_of(steps.git, resolved)


async def _announce(steps: Steps, stack: Sequence[Layer]) -> None:
    """Record each merge in its run. A cancellation either comes before this, or too late."""
    for journal, commit in stack:

        def intend(run: Run, commit: Oid = commit) -> Run:
            if run.cancel_requested:
                raise MovedError  # so the stack is built again, without this run
            return run.with_(landing=commit)

        await journal.update(f"landing on {steps.brief.target} as {commit[:12]}", intend)


async def _if_landed(steps: Steps) -> Ending | None:
    commit = await landed_as(steps.repo, await steps.journal.refresh(), steps.brief.target)
    return await _landed(steps, commit) if commit else None


async def _landed(steps: Steps, commit: Oid) -> Ending:
    if steps.run.forced:
        basis = "forced by a person, so the check and the hooks were skipped"
    else:
        basis = "the check passed" if steps.settings.check else "no check is set"
    reason = f"landed on {steps.brief.target} as {commit[:12]}: {basis}"
    if missing := await missing_files(steps.git, commit, steps.run.doubts):
        paths = some_of([harmless(one.path) for one in missing])
        reason += f". Left out, and kept under {RESULTS}{steps.run.id}/: {paths}"
    return Ending("completed", reason, merge="merged", landed=commit)
