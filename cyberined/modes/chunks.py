"""A swarm's work: every chunk, in its lane, as the schedule lets it start."""

import asyncio
from collections.abc import Sequence
from functools import partial
from pathlib import PurePosixPath

from cyberined.git.commits import commit_tree
from cyberined.git.diff import changes, with_changes
from cyberined.judging.check import require_setup
from cyberined.landing.conflicts import ConflictError, merge_mediated
from cyberined.model.names import Oid, lane_name
from cyberined.model.plan import Chunk
from cyberined.model.steps import ChunkResult, JobResult, PlanResult
from cyberined.planning.schedule import Schedule, order
from cyberined.runs.context import RunContext, turn_for
from cyberined.system.tasks import all_of, task_group
from cyberined.text import abbreviate_list, escape_controls, last_lines, one_line


class ChunkRunner:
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
        """What the chunks that follow each one start from."""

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
        ctx, (lane, position) = self._ctx, self._place[chunk.id]
        result = ChunkResult(id=chunk.id, lane=lane_name(ctx.run.id, lane), status="failed")
        if lacking := [one for one in self._schedule.needs[chunk.id] if not self._results[one].ok]:
            detail = f"it comes after {abbreviate_list(lacking)}, which did not finish"
            return result.model_copy(update={"status": "skipped", "detail": detail})
        try:
            start = await merge_mediated(
                ctx,
                f"before-{chunk.id}",
                upstream or [ctx.config.start],
                ours="the work of some chunks",
                theirs="the work of another chunk",
                message=f"Merge what chunk {chunk.id} builds on\n",
            )
        except ConflictError as error:
            return result.model_copy(update={"detail": f"what it builds on has {error}"})
        await ctx.move_lane(lane, start)
        message = f"swarm-lane({result.lane}): chunk {chunk.id} [{chunk.heading}] ({position})\n"
        errors: list[str] = []
        failures = 0
        engines = self._engines(chunk)
        names = (f"chunk-{chunk.id}", f"retry-{chunk.id}")
        settled = await self._first_try_if_second_asked(*names, start)
        for name in names:
            job = settled or await self._work(chunk, name, engines, start, message, errors)
            settled = None
            engines = sorted(engines, key=job.engine.__eq__)  # the second try is the next engine's
            require_setup(ctx, job)
            summary, said, question = ctx.last_message(job)
            about = {"engine": job.engine, "doubts": job.doubts, "summary": summary[-1000:]}
            result = result.model_copy(update=about)
            if question:
                return result.model_copy(
                    update={"question": question, "detail": f"it asks: {question}"}
                )
            if said in ("blocked", "unclear"):
                failures += 1
                errors.append(f"{job.engine} is blocked: {one_line(last_lines(summary, 6), 400)}")
                continue
            commit, left_out = await self._own_part(chunk, job, message)
            if commit or left_out:
                kept = {"left_out": left_out, "left_out_ref": job.ref if left_out else None}
                result = result.model_copy(update=kept)
            # Work that is all in ignored files is taken once the lanes are merged.
            if commit or (job.ok and any(doubt.kind == "ignored" for doubt in job.doubts)):
                await ctx.move_lane(lane, commit or start)
                return result.model_copy(update={"status": "done", "commit": commit})
            failures += not job.ok
            errors.append(f"{job.engine}: {_describe_error(job, left_out)}")
        status = "failed" if failures else "empty"
        return result.model_copy(update={"status": status, "detail": "; ".join(errors)})

    async def _first_try_if_second_asked(
        self, first: str, second: str, start: Oid
    ) -> JobResult | None:
        """Return how the first try ended, which stands: the answer is for the agent that asked."""
        if not self._ctx.run.instructions:
            return None
        jobs = [job for job in await self._ctx.journal.results(JobResult) if job.start == start]
        if not any(job.name == second and self._ctx.last_message(job).question for job in jobs):
            return None
        return next(job for job in reversed(jobs) if job.name == first)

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
    ) -> JobResult:
        """Run one try at a chunk. Its agent goes on after a timeout, and once it has its answer."""
        ctx = self._ctx
        prompt = ctx.prompt(
            "chunk",
            contract=self._plan.shared_contract,
            chunk=chunk,
            alone=len(self._chunks) == 1,
            upstream=[one for one in self._schedule.follows[chunk.id] if self._results[one].commit],
            earlier="\n".join(errors),
        )
        run_job = partial(
            ctx.steps.job,
            name,
            "implement",
            start=start,
            message=message,
            lane=self._place[chunk.id][0],
            chunk=chunk,
        )
        job = await run_job(engines=engines, prompt=prompt)
        timeouts = 0
        while True:
            question = ctx.last_message(job).question
            answers = [
                one.text for one in ctx.run.instructions if question and one.question == question
            ]
            if (
                job.failure
                and job.failure.kind == "timeout"
                and job.commit
                and timeouts < ctx.settings.repairs
            ):
                evidence, timeouts = turn_for(name, "timeout").evidence, timeouts + 1
            elif job.turn - timeouts <= len(ctx.run.instructions) and answers:
                evidence = turn_for(name, "user", text=answers[-1], question=question).evidence
            else:
                return job
            job = await run_job(
                engines=sorted(engines, key=job.engine.__ne__),
                prompt=prompt.followed_by(evidence),
                variant=[job.turn + 1],
                partial=job.commit,
                turn=job.turn + 1,
                follow_up=ctx.follow_up(job.engine, job.session, evidence),
            )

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
