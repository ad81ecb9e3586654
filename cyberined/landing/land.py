"""Landing a result on its target, and undoing that."""

from collections.abc import AsyncIterator, Sequence
from contextlib import AsyncExitStack, asynccontextmanager, nullcontext, suppress
from functools import partial

from cyberined.errors import CyberineError
from cyberined.git.branch_update import MovedError
from cyberined.git.checkout import BusyError, FilesInTheWayError, uncommitted_ref
from cyberined.git.commits import graft, is_ancestor, latest_subjects, tree_of
from cyberined.git.leftovers import missing_files
from cyberined.git.upstream import UnreachableError
from cyberined.judging.baseline import check_at, tests_at
from cyberined.judging.check import CheckVerdict, checked_until_unchanged, names_a_full_disk
from cyberined.landing.commits import (
    HeldError,
    commit_on,
    commit_the_work,
    landed_as,
    landing_commit,
    landing_on,
    merged_history,
    squashes,
    take_left_out_files,
    unrecorded_landing,
    users_commit,
)
from cyberined.landing.delivery import Prepared, RunCommit, deliver, evidence_on, merge_with_result
from cyberined.landing.merge_queue import MergeQueue, batch_on, may_wait_for_a_batch, passing_part
from cyberined.landing.prerequisites import ReadyDependants, wait_for_prerequisites
from cyberined.landing.target import move_target
from cyberined.landing.upstream import follow_locally, land_on_remote, target_tip
from cyberined.model.base import evolve
from cyberined.model.commit_message import UNDO_TRAILER, fallbacks, with_trailer
from cyberined.model.gate import Evidence, objection_to_result
from cyberined.model.names import Oid
from cyberined.model.run import Run
from cyberined.model.selection import MERGED
from cyberined.model.states import Failed, Held, Landed, NoChanges, Stop
from cyberined.model.steps import CheckResult, JobResult, latest_check_of
from cyberined.model.wording import why_not_undone
from cyberined.model.work import Turn
from cyberined.runs.context import RunContext, turn_for
from cyberined.system.locks import Lock
from cyberined.text import abbreviate_list, escape_controls
from cyberined.workspace.hooks_and_drivers import NewCommit

_LAST_LOOK_SECONDS = 10
_CHECKS_TO_WAIT = 2
"""An item waits for others to land with as long as its review took, or this many of its checks."""


class Lander:
    """Lands one run's result.

    After a conflict, the run keeps its place at the head of the queue until `leave_queue`.
    Otherwise each run that lands meanwhile could conflict with the resolution, and cost another
    mediation.
    """

    def __init__(self, ctx: RunContext) -> None:
        self._ctx, self._queue = ctx, MergeQueue(ctx.repo, ctx.config.target)
        self._place = AsyncExitStack()
        self._lock: Lock | None = None

    @asynccontextmanager
    async def expected(self) -> AsyncIterator[None]:
        """Let other items know that this item may land soon, and leave the queue at the end."""
        run = self._ctx.run
        async with self._queue.listed_as("in-progress", run.id) if run.item else nullcontext():
            try:
                yield
            finally:
                await self.leave_queue()

    async def land(self) -> Stop:
        """Land the result if it is to land, and say how the run ends. May raise `HeldError`."""
        ctx = self._ctx
        await take_left_out_files(ctx)
        if not await has_anything_to_land(ctx):
            is_doubted = any(doubt.rule.is_about_the_task for doubt in ctx.result.doubts)
            if is_doubted and not ctx.result.is_consented:
                return Failed(cause="unchanged")
            no_changes = NoChanges(is_on_target=ctx.run.result_work.base is not None)
            return await wait_for_prerequisites(ctx) or no_changes
        if reason := objection_to_result(ctx.run):
            return reason
        try:
            # A landing on a remote may have left the local branch half moved, which the lock mends.
            if not ctx.config.remote and (landed := await _if_landed(ctx)):
                return landed
            if not await squashes(ctx.journal, ctx.config.base):
                await commit_the_work(ctx)
            if not ctx.run.delivery.landings and (
                waiting := await wait_for_prerequisites(ctx, is_ready=True)
            ):
                return waiting
            self._lock = self._lock or await self._place.enter_async_context(
                self._queue.lock(ctx.run.id)
            )
            async with AsyncExitStack() as locks:
                dependants = ReadyDependants(ctx.repo, locks)
                await deliver(route := _Landing(ctx, self._lock, self._queue, dependants))
        except UnreachableError as error:
            return Held(cause="remote", detail=str(error))
        except BusyError as error:
            own_edits = await ctx.repo.store.resolve(uncommitted_ref(ctx.run.id))
            is_own = own_edits and isinstance(error, FilesInTheWayError)
            return Held(cause="own-edits" if is_own else "checkout", detail=str(error))
        return await _landed(ctx, route.commit) if route.commit else NoChanges(is_on_target=True)

    async def leave_queue(self) -> None:
        self._lock = None
        await self._place.aclose()


async def has_anything_to_land(ctx: RunContext) -> bool:
    result, base = ctx.result.commit, ctx.config.base
    is_same = await tree_of(ctx.git, result) == await tree_of(ctx.git, base)
    return not is_same or bool(await merged_history(ctx.journal, base))


async def finished_landing(ctx: RunContext) -> Landed | None:
    """Return how an interrupted run ends, if the landing that was under way went through."""
    if not (await ctx.journal.refresh()).delivery.landings:
        return None
    with suppress(BusyError):
        async with MergeQueue(ctx.repo, ctx.config.target).lock():
            pass  # taking the lock waits for the move, or finishes one that was interrupted
    if (landed := await _if_landed(ctx)) or not ctx.config.remote:
        return landed
    try:
        await target_tip(ctx, _LAST_LOOK_SECONDS)
    except UnreachableError:
        await ctx.journal.notice(
            f"{ctx.config.remote} could not be asked whether it took the last push; "
            f"`cyberine land {ctx.run.id}` finds out, and lands nothing twice"
        )
    return await _if_landed(ctx)


async def revert(ctx: RunContext, landed: Oid, *, force: bool) -> Oid:
    """Add a commit to the target that undoes the landing, and return it."""
    try:
        async with MergeQueue(ctx.repo, ctx.config.target).lock() as lock:
            await deliver(_Revert(ctx, lock, landed, force=force))
    except (HeldError, BusyError, UnreachableError, _CannotRevertError) as error:
        why = why_not_undone(ctx.run, error.stop) if isinstance(error, HeldError) else error
        raise CyberineError(
            f"run {ctx.run.id} was not undone: {why}",
            hint=f"Fix that and try again, or use `git revert -m 1 {landed[:12]}`.",
        ) from None
    assert ctx.run.delivery.reverting
    return ctx.run.delivery.reverting


class _ToTarget:
    """What the routes to the target share. The caller holds the lock of its queue."""

    def __init__(self, ctx: RunContext, lock: Lock, action: str) -> None:
        self._ctx, self._lock, self._action = ctx, lock, action
        self.branch = ctx.config.target_name

    async def tip(self) -> Oid:
        if tip := await target_tip(self._ctx):
            return tip
        raise HeldError(Held(cause="no-branch", detail=self.branch))

    async def _move(self, tip: Oid, entries: Sequence[RunCommit]) -> None:
        ctx, lock = self._ctx, self._lock
        if remote := ctx.config.remote:
            if entries:
                await land_on_remote(ctx, remote, tip, entries[-1].commit, lock)
            await follow_locally(ctx, remote, lock)
        elif entries:
            reason = f"cyberine: {self._action} {ctx.run.id}"
            await move_target(ctx.repo, self.branch, tip, entries[-1].commit, reason, lock)


class _Landing(_ToTarget):
    def __init__(
        self, ctx: RunContext, lock: Lock, queue: MergeQueue, dependants: ReadyDependants
    ) -> None:
        super().__init__(ctx, lock, "land")
        self._queue, self._dependants = queue, dependants
        self.commit: Oid | None = None
        """The run's own merge or squash commit."""

    async def prepare(self, tip: Oid) -> Prepared | None:
        ctx = self._ctx
        self.commit = await landed_as(ctx.repo, await ctx.journal.refresh())
        # Asked again under the lock, as an `undo` may have come between.
        if not self.commit and (waiting := await wait_for_prerequisites(ctx, is_ready=True)):
            raise HeldError(waiting)
        if self.commit or not (own := await self._own_commit(tip)):
            return None  # it has landed in another run's batch, or the target has nothing to gain
        if not ctx.run.delivery.request and (
            found := await unrecorded_landing(ctx.git, ctx.run, tip)
        ):
            raise HeldError(Held(cause="landed-before", detail=found[:12]))
        await self._wait_for_a_batch(own)
        others = await self._queue.others("waiting", ctx.run.id)
        others += await self._dependants.of([ctx.run, *(journal.run for journal in others)])
        batch = await batch_on(ctx, own, tip, others)
        if len(batch) > 1 and (passing := await passing_part(ctx, batch, tip)):
            return passing
        work = (await ctx.repo.store.read_commit(own)).parents[-1]
        remake = partial(landing_commit, ctx, ctx.journal, tip=tip, work=work)
        own, evidence = await evidence_on(ctx, "check-landing", own, tip, remake)
        return Prepared([RunCommit(ctx.journal, own)], evidence)

    async def repair(self, tip: Oid, refused: Prepared) -> Turn | None:
        """Return a turn that adapts the result to the target, if the merge is what fails."""
        ctx, failure = self._ctx, refused.evidence.check
        if failure is None or failure.ok or names_a_full_disk(failure.output):
            return None
        if not ctx.run.has_repair:
            return None
        at_tip = await check_at(ctx, tip)
        if at_tip is None or not (at_tip.ok or (at_tip.failed_tests and failure.failed_tests)):
            return None
        before = await tests_at(ctx, tip, failure)
        turn = turn_for(
            MERGED,
            "merge",
            failure=failure,
            target=ctx.config.target,
            newer=await latest_subjects(ctx.git, tip, not_in=ctx.config.base),
            failing_at_start=before.failed_names if before else [],
        )
        return evolve(turn, rebased=ctx.run.rebased(await commit_on(ctx, failure.tree, tip), tip))

    async def move(self, tip: Oid, entries: Sequence[RunCommit]) -> None:
        try:
            await self._record_and_move(tip, entries)
        except MovedError:
            for journal, _ in entries:
                await journal.update("that landing is made anew", Run.after_lost_race)
            raise

    async def _wait_for_a_batch(self, own: Oid) -> None:
        """If an item's merge needs another check, wait for the items that could share that check.

        They would land after it in any case, and each would then need a check of its own.
        """
        ctx, checks = self._ctx, await self._ctx.journal.results(CheckResult)
        is_checked = latest_check_of(checks, await tree_of(ctx.git, own))
        if may_wait_for_a_batch(ctx.run) and not is_checked:
            jobs = await ctx.journal.results(JobResult)
            limits = [job.seconds for job in jobs if job.role == "review"]
            limits += [_CHECKS_TO_WAIT * check.seconds for check in checks]
            await self._queue.wait_for_others(ctx.run.id, max(limits, default=0))

    async def _record_and_move(self, tip: Oid, entries: Sequence[RunCommit]) -> None:
        # Each commit is recorded first, so a command either comes before this, or too late.
        for journal, commit in entries:
            event = f"landing on {self.branch} as {commit[:12]}"
            await journal.update(event, partial(_unless_overtaken, commit, journal.run))
        self.commit = entries[0].commit if entries else self.commit
        try:
            await self._move(tip, entries)
        except FilesInTheWayError:
            if len(entries) < 2:
                raise
            # The files may concern only one run, which must not hold up the others each time.
            for journal, _ in entries:
                await journal.update("files are in its batch's way", Run.leave_batches)
            raise MovedError from None

    async def _own_commit(self, tip: Oid) -> Oid | None:
        """Make the run's merge or squash commit. None if the target has nothing to gain."""
        ctx = self._ctx
        replays = not await is_ancestor(ctx.git, ctx.config.base, tip)
        if replays and not (ctx.result.is_consented or ctx.run.is_stacked):
            raise HeldError(Held(cause="base-dropped"))
        branch = f"the branch {ctx.config.target}"
        merge = partial(merge_with_result, ctx, branch=branch, base=tip, tip=tip)
        return await landing_on(ctx, ctx.journal, tip, merge, replays=replays)


def _unless_overtaken(commit: Oid, seen: Run, run: Run) -> Run:
    """Record a run's landing, unless a command has changed the run since it was `seen`."""
    if run.cancel_requested or run.uninstructed or run.task_version != seen.task_version:
        raise MovedError  # so the batch is built again, without this run
    # A dependant becomes active, so that a driver records its landing, or finds that it failed.
    return run.begin_landing(commit)


async def _if_landed(ctx: RunContext) -> Landed | None:
    commit = await landed_as(ctx.repo, await ctx.journal.refresh())
    return await _landed(ctx, commit) if commit else None


async def _landed(ctx: RunContext, commit: Oid) -> Landed:
    checks, tree = await ctx.journal.results(CheckResult), await tree_of(ctx.git, commit)
    check = latest_check_of(checks, tree)
    trials = (one for one in checks if one.tree == tree and one.is_trial and not one.files)
    failed = check.tests.failed_names if check and check.tests else []
    missing = await missing_files(ctx.git, commit, ctx.result.doubts)
    rest_passed = any(one.ok and one.tests and one.tests.failed_names == failed for one in trials)
    return Landed(
        commit=commit,
        known_failures=check.tail() if check and not check.ok and check.failed_tests else None,
        rest_passed=bool(failed) and rest_passed,
        left_out=abbreviate_list([escape_controls(one.path) for one in missing]) or None,
    )


class _CannotRevertError(Exception):
    pass


class _Revert(_ToTarget):
    def __init__(self, ctx: RunContext, lock: Lock, landed: Oid, *, force: bool) -> None:
        super().__init__(ctx, lock, "undo")
        self._landed, self._force = landed, force

    async def prepare(self, tip: Oid) -> Prepared | None:
        ctx, repo, git = self._ctx, self._ctx.repo, self._ctx.git
        earlier = ctx.run.delivery.reverting
        if earlier and await repo.is_part_of(earlier, ctx.config.target_ref):
            return None
        if not await repo.is_part_of(self._landed, ctx.config.target_ref):
            raise _CannotRevertError(f"its landing is no longer part of {self.branch}")
        landing = await repo.store.read_commit(self._landed)
        merged = await ctx.steps.merge_trees(
            tip, await graft(git, landing.parents[0], self._landed)
        )
        if merged.conflicts:
            raise _CannotRevertError(
                f"later commits have changed {abbreviate_list(merged.conflicts)}"
            )
        if merged.tree == await tree_of(git, tip):
            raise _CannotRevertError("its changes are gone already")
        subject = ctx.run.title if len(landing.parents) > 1 else landing.message.partition("\n")[0]
        make = partial(self._commit, subject, tip)
        found = CheckVerdict(await make(merged.tree), None)
        if not self._force:
            again = ctx.run.steps  # an `undo` that is given again is checked again
            found = await checked_until_unchanged(ctx, "check-undo", found.commit, tip, make, again)
        tree = await tree_of(git, found.commit)
        evidence = Evidence(tree, None, found.check, found.doubts, is_forced=self._force)
        return Prepared([RunCommit(ctx.journal, found.commit)], evidence)

    async def repair(self, tip: Oid, refused: Prepared) -> None:
        """Ask for no turn, as no agent works on a revert."""

    async def move(self, tip: Oid, entries: Sequence[RunCommit]) -> None:
        for journal, commit in entries:
            await journal.update(f"reverting as {commit[:12]}", partial(_reverting, commit))
        await self._move(tip, entries)

    async def _commit(self, subject: str, tip: Oid, tree: Oid) -> Oid:
        ctx = self._ctx
        message = f'Revert "{subject}"\n\nThis reverts commit {self._landed}.\n'
        messages = [with_trailer(one, UNDO_TRAILER, ctx.run.id) for one in fallbacks(message)]
        commit = NewCommit(tree, [tip], messages, ctx.config.target)
        return await users_commit(ctx, commit, skip_hooks=self._force)


def _reverting(commit: Oid, run: Run) -> Run:
    return evolve(run, delivery=evolve(run.delivery, reverting=commit))
