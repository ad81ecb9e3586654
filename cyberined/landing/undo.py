"""Taking a landing back with a new commit, which faces the check as any other would."""

from cyberined.errors import CyberineError
from cyberined.git.checkout import MovedError
from cyberined.git.history import graft, tree_of
from cyberined.git.obstacles import BusyError
from cyberined.judging.examination import checked_until_unchanged
from cyberined.landing.merge_commit import HeldError, users_commit
from cyberined.landing.mover import move_target
from cyberined.landing.queue import MOST_ROUNDS, Queue
from cyberined.model.commit_message import UNDO_TRAILER, fallbacks, with_trailer
from cyberined.model.ids import Oid
from cyberined.runs.steps import Steps
from cyberined.text import some_of
from cyberined.workers.git_jobs import NewCommit


async def revert(steps: Steps, landed: Oid, *, force: bool) -> Oid:
    repo, run_id, target = steps.repo, steps.run.id, steps.brief.target
    try:
        async with Queue(repo, target).at_the_head() as turn:
            for _ in range(MOST_ROUNDS):
                if (earlier := steps.run.reverting) and await repo.is_on(earlier, target):
                    return earlier
                tip = await repo.branch_tip(target)
                if tip is None or not await repo.is_on(landed, target):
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
        raise HeldError(f"later commits have changed {some_of(merged.conflicts)}")
    if merged.tree == await tree_of(git, tip):
        raise HeldError("its changes are gone already")
    message = f'Revert "{run.title}"\n\nThis reverts commit {landed}.\n'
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
            f"without it {check.phrase()} (`undo --force` skips the check): {check.last_words}"
        )
    if found.unsettled:
        raise HeldError(f"{found.unsettled.detail}; `undo --force` skips the check")
    return found.commit
