"""What an open pull request's branch and its CI call for: an update, a turn, a wait, or nothing."""

from datetime import timedelta
from typing import NamedTuple

from cyberined.forges.base import Checks, FailedJob, Forge, PullRequest
from cyberined.git.commits import is_ancestor, merge_trees
from cyberined.lifecycle.stacks import last_base
from cyberined.model.base import now
from cyberined.model.result import Base, Feedback
from cyberined.model.selection import MERGED
from cyberined.model.states import Held, Obstacle, Proposed
from cyberined.runs.context import turn_for
from cyberined.runs.journal import Journal
from cyberined.text import abbreviate_list

_MAX_FAILED_JOBS = 8
_MAX_WAIT_FOR_JOBS = timedelta(minutes=30)
"""How long a failure waits for the other jobs: one may be queued for a runner that never comes."""


class Need(NamedTuple):
    feedback: Feedback
    event: str


Finding = Need | Held | Proposed
"""Work for the run, or how it is to rest."""


async def need_of(journal: Journal, forge: Forge, pull: PullRequest, base: Base) -> Finding:
    """Look at the branch, and then at CI. `pull.head` must have been fetched."""
    is_behind = not await is_ancestor(journal.repo.git, base.commit, pull.head)
    look = _Look(journal, forge, pull, base, is_behind)
    return await look.at_branch() or await look.at_ci()


class _Look(NamedTuple):
    journal: Journal
    forge: Forge
    pull: PullRequest
    base: Base
    is_behind: bool

    async def at_branch(self) -> Need | Held | None:
        repo, run, base, pull = self.journal.repo, self.journal.run, self.base, self.pull
        is_stacked = base.branch != run.config.target
        has_other_work = not await is_ancestor(repo.git, run.config.base, base.commit)
        is_moved = base.branch != last_base(run).branch or (is_stacked and self.is_behind)
        if has_other_work or is_moved:
            return self._update(f"the base of {pull.url} has changed")
        git = await repo.merging_git()
        if self.is_behind and (await merge_trees(git, base.commit, pull.head)).conflicts:
            # A conflict gets one turn, however often the target moves.
            feedback = Feedback(keys=(f"conflict {pull.head}",), cause="conflict")
            return self._turn(
                feedback, f"{pull.url} conflicts with {base.branch}", "still-conflicts"
            )
        if run.is_mediating:
            return self._update(f"{pull.url} no longer conflicts")
        if self.is_behind and (why := await self._why_catch_up()):
            is_broken = (await self.forge.checks_of(base.commit)).failed
            return None if is_broken else self._update(why)
        return None

    async def _why_catch_up(self) -> str | None:
        branch = self.base.branch
        if any(doubt.kind == "failing-tests" for doubt in self.journal.run.doubts):
            return f"{branch} may no longer fail the tests that it did"
        if await self.forge.must_be_up_to_date(self.pull):
            return f"{self.pull.url} must be up to date with {branch}"
        return None

    async def at_ci(self) -> Finding:
        run, pull, base = self.journal.run, self.pull, self.base
        checks = await self.forge.checks(pull, run.config.target)
        if not checks.failed:
            return Proposed()
        waiting = Proposed(failing=abbreviate_list([job.name for job in checks.failed]))
        is_waiting = isinstance(run.status, Proposed) and run.status.failing
        is_overdue = is_waiting and now() - run.updated > _MAX_WAIT_FOR_JOBS
        key = f"ci {pull.head}"
        may_wait = not (is_overdue or key in run.proposal.tried or run.held)
        if checks.is_running and may_wait:  # so that one turn gets all failures
            return waiting
        on_base = [await self.forge.checks_of(commit) for commit in base.parts or [base.commit]]
        if not (own := _beyond(checks.failed, *on_base)):
            return Held(cause="target-fails", detail=f"{base.branch} ({waiting.failing})")
        if self.is_behind and await self._has_inherited(own):
            return self._update(f"{base.branch} no longer fails as {pull.url} does")
        is_undecided = any(job.name in one.pending for job in own for one in on_base)
        if is_undecided and may_wait:
            return waiting
        event = f"CI fails on {pull.url} ({abbreviate_list([job.name for job in own])})"
        found = self._turn(Feedback(keys=(key,), cause="ci"), event, "ci-fails")
        if not isinstance(found, Need):
            return found
        failed = [await self._with_log(job) for job in own[:_MAX_FAILED_JOBS]]
        evidence = turn_for(MERGED, "ci", failed=failed).evidence
        return Need(Feedback(keys=(key,), cause="ci", evidence=evidence), event)

    async def _has_inherited(self, failed: list[FailedJob]) -> bool:
        """Say whether one of the failures may have come from an earlier state of the base."""
        run = self.journal.run
        if isinstance(run.status, Held) and run.status.cause == "target-fails":
            return True
        return _beyond(tuple(failed), await self.forge.checks_of(run.config.base)) != failed

    async def _with_log(self, job: FailedJob) -> dict[str, str]:
        log = "\n".join(filter(None, (job.summary, await self.forge.log_of(job))))
        return {"name": job.name, "log": log}

    def _update(self, event: str) -> Need | Held:
        key = f"base {self.base.branch} {self.base.commit} {self.pull.head}"
        if key in self.journal.run.proposal.tried:
            return Held(cause="not-updated", detail=self.base.branch)
        return Need(Feedback(keys=(key,), cause="base"), event)

    def _turn(self, feedback: Feedback, event: str, if_tried: Obstacle) -> Need | Held:
        run = self.journal.run
        if set(feedback.keys) <= set(run.proposal.tried):
            return Held(cause=if_tried)
        if not run.allowance.has_forge_turn(run.config.settings):
            return Held(cause="no-turns", detail=event)
        return Need(feedback, event)


def _beyond(failed: tuple[FailedJob, ...], *others: Checks) -> list[FailedJob]:
    """Keep the failed jobs that do not also fail in any of the other commits' checks."""
    names = {job.name for checks in others for job in checks.failed}
    return [job for job in failed if job.name not in names]
