"""A swarm's work: every chunk, in its lane, as the schedule lets it start."""

import asyncio
from collections.abc import Sequence
from functools import partial
from pathlib import PurePosixPath

from cyberined.git.commits import commit_tree
from cyberined.git.diff import changes, with_changes
from cyberined.judging.check import require_setup
from cyberined.landing.conflicts import ConflictError, merge_mediated
from cyberined.model.base import evolve
from cyberined.model.names import Oid, lane_name
from cyberined.model.plan import Chunk
from cyberined.model.selection import Candidate
from cyberined.model.steps import ChunkResult, JobResult, PlanResult
from cyberined.model.work import Turn
from cyberined.modes.candidates import candidate_from
from cyberined.modes.turns import take_turn, turn_to_finish
from cyberined.planning.schedule import Schedule, order
from cyberined.runs.context import RunContext, turn_for
from cyberined.system.tasks import all_of, task_group
from cyberined.text import abbreviate_list, escape_controls, one_line


class ChunkRunner:
    """Runs the chunks of a plan, as many at once as the schedule allows."""

    def __init__(self, ctx: RunContext, planned: PlanResult) -> None:
        self._ctx, self._plan = ctx, planned.plan
        self._chunks = {chunk.id: chunk for chunk in planned.plan.chunks}
        ordering = order(planned.plan)
        self._schedule = Schedule(ordering, planned.lanes, ctx.settings.lane_cap)
        self._rank = {chunk: rank for rank, chunk in enumerate(ordering.chunks)}
        self._place = {
            chunk: (str(number), f"{position}/{len(lane)}")
            for number, lane in enumerate(planned.lanes, 1)
            for position, chunk in enumerate(lane, 1)
        }
        self._results: dict[str, ChunkResult] = {}
        self._tips: dict[str, list[Oid]] = {}
        """For each chunk, the commits from which the chunks after it start."""

    async def run_all(self) -> list[ChunkResult]:
        """Run every chunk, and return the results in the plan's order."""
        ended: asyncio.Queue[str] = asyncio.Queue()

        async def work(chunk: Chunk) -> None:
            await self._run(chunk)
            ended.put_nowait(chunk.id)

        async with task_group() as tasks:
            while not self._schedule.done:
                for chunk in self._schedule.start():
                    tasks.create_task(work(self._chunks[chunk]))
                self._schedule.finish(await ended.get())
        return [self._results[chunk] for chunk in self._chunks]

    async def _run(self, chunk: Chunk) -> None:
        before = self._schedule.follows[chunk.id]
        upstream = list(dict.fromkeys(tip for other in before for tip in self._tips[other]))
        result = await self._ctx.steps.once(
            ("chunk", chunk.id), ChunkResult, lambda: self._attempt(chunk, upstream)
        )
        self._results[chunk.id] = result
        self._tips[chunk.id] = [result.commit] if result.commit else upstream

    async def _attempt(self, chunk: Chunk, upstream: Sequence[Oid]) -> ChunkResult:
        """Merge what a chunk builds on, and try the chunk with up to two engines."""
        ctx, (lane, position) = self._ctx, self._place[chunk.id]
        result = ChunkResult(id=chunk.id, lane=lane_name(ctx.run.id, lane), status="failed")
        if lacking := [one for one in self._schedule.needs[chunk.id] if not self._results[one].ok]:
            detail = f"it comes after {abbreviate_list(lacking)}, which did not finish"
            return evolve(result, status="skipped", detail=detail)
        try:
            start = await merge_mediated(
                ctx,
                f"before-{chunk.id}",
                upstream or [ctx.config.start],
                ours="the work of some chunks",
                message=f"Merge what chunk {chunk.id} builds on\n",
            )
        except ConflictError as error:
            return evolve(result, detail=f"what it builds on has {error}")
        await ctx.move_lane(lane, start)
        message = f"swarm-lane({result.lane}): chunk {chunk.id} [{chunk.heading}] ({position})\n"
        errors: list[str] = []
        failures = 0
        engines, names = self._engines(chunk), [f"chunk-{chunk.id}", f"retry-{chunk.id}"]
        if (second := ctx.work.find(names[1])) and (second.question or second.heard):
            del names[0]  # the answer is for the agent that asked
        for name in names:
            work, job = await self._work(chunk, name, engines, start, message, errors)
            engines = sorted(engines, key=job.engine.__eq__)  # the second try is the next engine's
            require_setup(ctx.run, job)
            result = evolve(result, engine=job.engine, doubts=job.doubts, summary=work.summary)
            if work.question:
                detail = f"it asks: {one_line(work.question)}"
                return evolve(result, question=work.question, detail=detail)
            if work.gave_up:
                failures += 1
                errors.append(f"{job.engine} is blocked: {one_line(str(work.unfinished), 400)}")
                continue
            commit, left_out = await self._own_part(chunk, job, message)
            if commit or left_out:
                result = evolve(
                    result, left_out=left_out, left_out_ref=job.ref if left_out else None
                )
            # Work that is all in ignored files is taken once the lanes are merged.
            if commit or (job.ok and any(doubt.kind == "ignored" for doubt in job.doubts)):
                await ctx.move_lane(lane, commit or start)
                return evolve(result, status="done", commit=commit)
            failures += not job.ok
            errors.append(f"{job.engine}: {_describe_error(job, left_out)}")
        return evolve(result, status="failed" if failures else "empty", detail="; ".join(errors))

    def _engines(self, chunk: Chunk) -> list[str]:
        """List the fleet, rotated so that chunks go round-robin."""
        fleet = self._ctx.settings.swarm_fleet
        first = self._rank[chunk.id] % len(fleet)
        return list(dict.fromkeys((*fleet[first:], *fleet[:first])))

    async def _work(
        self,
        chunk: Chunk,
        name: str,
        engines: list[str],
        start: Oid,
        message: str,
        errors: list[str],
    ) -> tuple[Candidate, JobResult]:
        """Run one try at a chunk with all its turns. Return its work, and its latest job."""
        ctx = self._ctx
        prompt = ctx.prompt(
            "chunk",
            contract=self._plan.shared_contract,
            chunk=chunk,
            alone=len(self._chunks) == 1,
            upstream=[one for one in self._schedule.follows[chunk.id] if self._results[one].commit],
            earlier="\n".join(errors),
        )
        lane = self._place[chunk.id][0]
        run_job = partial(
            ctx.steps.job, name, "implement", start=start, message=message, lane=lane, chunk=chunk
        )

        work = ctx.work.find(name)
        if work and work.base == start:
            jobs = reversed(await ctx.journal.results(JobResult))
            job = next(one for one in jobs if (one.name, one.turn) == (name, work.turns))
        else:
            job = await run_job(engines=engines, prompt=prompt)
            work = evolve(candidate_from(ctx, name, job), base=start)

        async def call(turn: Turn, work: Candidate) -> JobResult:
            nonlocal job
            job = await run_job(
                engines=sorted(engines, key=job.engine.__ne__),
                prompt=prompt.followed_by(turn.evidence),
                variant=[work.turns + 1],
                partial=work.commit,
                turn=work.turns + 1,
                follow_up=ctx.follow_up(job.engine, job.session, turn.evidence),
            )
            return job

        while turn := self._turn_due(work):
            await self._keep_open(work)
            work = (await take_turn(ctx, turn, work, call)).work
            work = evolve(work, heard=len(ctx.run.instructions))
        if work.question or work.amended:
            await self._keep_open(work)
        return work, job

    def _turn_due(self, work: Candidate) -> Turn | None:
        """Return a turn for a chunk whose question is answered, or that has not ended properly."""
        told = self._ctx.run.instructions
        answers = [one.text for one in told[work.heard :] if one.question == work.question]
        if work.question and answers:
            return turn_for(work.name, "user", text=answers[-1], question=work.question)
        repairs = self._ctx.settings.repairs + work.heard
        return turn_to_finish(work, has_repair=bool(work.commit) and work.turns <= repairs)

    async def _keep_open(self, piece: Candidate) -> None:
        """Record a chunk's work, so that a later driver goes on from its latest turn."""
        event = f"{piece.name}: turn {piece.turns} has ended"
        await self._ctx.update_work(event, lambda work: work.with_open_chunk(piece))

    async def _own_part(
        self, chunk: Chunk, job: JobResult, message: str
    ) -> tuple[Oid | None, tuple[str, ...]]:
        """Return a commit of a finished job's edits to its own files, and the paths of the rest."""
        git = self._ctx.git
        if not job.ok or job.commit is None:
            return None, job.left_out if job.ok else ()
        owned, made = await all_of(
            changes(git, job.start, job.commit, globs) for globs in (chunk.owns_files, ["**"])
        )
        # A file must go where a directory of the chunk's own is to be.
        directories = {
            str(directory) for one in owned for directory in PurePosixPath(one.path).parents
        }
        strays = {
            one for one in set(made) - set(owned) if not (one.deleted and one.path in directories)
        }
        left_out = (*sorted(escape_controls(change.path) for change in strays), *job.left_out)
        if not strays:
            return job.commit if owned or job.merged else None, left_out
        if not owned:
            return None, left_out
        tree = await with_changes(git, job.start, owned)
        commit = await commit_tree(git, tree, [job.start], message)
        await self._ctx.keep(f"{job.name}-owned", commit)
        return commit, left_out


def _describe_error(job: JobResult, left_out: Sequence[str]) -> str:
    if job.failure:
        return one_line(job.failure.detail, 400)
    return (
        f"it changed only files of others ({abbreviate_list(left_out)})"
        if left_out
        else "it changed nothing"
    )
