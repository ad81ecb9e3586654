"""Merging with an agent's help, for the conflicts that git and the user's merge drivers leave."""

import re
from collections.abc import Sequence
from pathlib import PurePosixPath

from cyberined.git.commits import latest_subjects, messages_touching, tree_of
from cyberined.git.diff import changes, read_file
from cyberined.judging.manifests import is_lock_file
from cyberined.model.names import Oid
from cyberined.model.selection import MERGED, Conflict
from cyberined.model.steps import JobResult, MergeResult
from cyberined.runs.context import RunContext
from cyberined.text import abbreviate_list, escape_controls, one_line

_MARKER = re.compile(rb"^(?:<{7,} |>{7,} |\|{7,} |={7}\r?$)", re.MULTILINE)
_MAX_MESSAGES = 8000  # characters


class ConflictError(Exception):
    """The mediator has given no resolution. It may have asked a question instead."""

    def __init__(self, conflict: Conflict, problem: str, question: str | None = None) -> None:
        super().__init__(f"a conflict in {abbreviate_list(conflict.paths)}; the mediator {problem}")
        self.question = question


async def conflict_in(
    ctx: RunContext, merge: MergeResult, ours: str, our_tip: Oid | None = None
) -> Conflict:
    """Describe a merge's conflicts.

    `our_tip` is the commit whose history to quote, if the merge's first side is only a temporary
    commit with the same files.
    """
    sides = (await ctx.repo.store.read_commit(merge.commit)).parents
    said = await messages_touching(ctx.git, our_tip or sides[0], merge.conflicts, not_in=sides[1])
    said = said or await latest_subjects(ctx.git, our_tip or sides[0], not_in=sides[1])
    return Conflict(
        merge=merge.commit, paths=merge.conflicts, ours=ours, our_messages=said[:_MAX_MESSAGES]
    )


async def merge_mediated(
    ctx: RunContext, name: str, commits: Sequence[Oid], *, ours: str, message: str
) -> Oid:
    """Merge parts of a swarm's work. They are checked and reviewed later, as a whole."""
    merge = await ctx.steps.merge(name, commits, message)
    while merge.conflicts:
        await ctx.journal.note(f"conflict in {abbreviate_list(merge.conflicts)}")
        conflict = await conflict_in(ctx, merge, ours)
        job = await mediate(ctx, conflict)
        if ctx.last_message(job).status == "unclear":
            raise ConflictError(conflict, "did not say whether it is done")
        resolved = await _as_merge(ctx, merge, job, message)
        merge = await ctx.steps.merge(name, [resolved, *merge.remaining], message)
    return merge.commit


async def mediate(ctx: RunContext, conflict: Conflict) -> JobResult:
    """Have an agent resolve the conflict, and return its job. Raise if it has not."""
    sides = (await ctx.repo.store.read_commit(conflict.merge)).parents
    names = (PurePosixPath(path).name for path in conflict.paths)
    theirs = await messages_touching(ctx.git, sides[1], conflict.paths, not_in=sides[0])
    prompt = ctx.prompt(
        "mediate",
        to=MERGED,
        conflict=conflict,
        their_messages=theirs[:_MAX_MESSAGES],
        lock_files=[name for name in names if is_lock_file(name)],
    )
    engines = await ctx.engines_for("mediate", await ctx.authors())
    # A job that succeeds may still be refused below, so each attempt gets a job of its own.
    job = await ctx.steps.job(
        "mediate", "mediate", engines, conflict.merge, prompt, variant=[ctx.run.attempt]
    )
    said = ctx.last_message(job)
    if said.question:
        raise ConflictError(conflict, f'asks: "{one_line(said.question)}"', said.question)
    if said.status == "blocked":
        raise ConflictError(conflict, f'says that it is not done: "{said.reason}"')
    if problem := await _problem_in(ctx, conflict, sides, job):
        raise ConflictError(conflict, problem)
    return job


async def _as_merge(ctx: RunContext, merge: MergeResult, job: JobResult, message: str) -> Oid:
    sides = (await ctx.repo.store.read_commit(merge.commit)).parents
    name, tree = f"{merge.name}-resolved", await tree_of(ctx.git, job.tip)
    return await ctx.steps.commit_once(("resolved", job.tip), name, tree, sides, message)


async def _problem_in(
    ctx: RunContext, conflict: Conflict, sides: Sequence[Oid], job: JobResult
) -> str | None:
    if job.failure:
        return f"did not finish: {one_line(job.failure.detail)}"
    edited = {
        escape_controls(one.path): one.path for one in await changes(ctx.git, job.start, job.tip)
    }
    kept = set(re.findall(r"^\W*KEEP: *`?(.+?)`? *$", job.answer, re.MULTILINE))
    for path in conflict.paths:
        counts = [
            len(_MARKER.findall(await read_file(ctx.git, commit, edited.get(path, path)) or b""))
            for commit in (job.tip, *sides)
        ]
        if counts[0] > sum(counts[1:]):  # some files hold such lines by right
            return f"left conflict markers in {path}"
        if path not in edited and path not in kept:
            return f"left {path} unresolved"
    return None
