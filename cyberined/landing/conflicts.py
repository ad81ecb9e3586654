"""Merging with an agent's help, for the conflicts that git and the user's merge drivers leave."""

import re
from collections.abc import Sequence
from pathlib import PurePosixPath

from cyberined.git.commits import commit_tree, latest_subjects, tree_of
from cyberined.git.diff import changes, read_file
from cyberined.model.names import Oid
from cyberined.model.steps import JobResult, MergeResult
from cyberined.runs.context import RunContext
from cyberined.text import abbreviate_list, escape_controls, one_line

_MARKER = re.compile(rb"^(?:<{7,} |>{7,} |\|{7,} |={7}\r?$)", re.MULTILINE)
_LOCK_FILE = re.compile(r".*[.-]lock(\.json|\.yaml|b|file)?|go\.sum|npm-shrinkwrap\.json")


class ConflictError(Exception):
    pass


async def merge_mediated(
    ctx: RunContext, name: str, commits: Sequence[Oid], *, ours: str, theirs: str, message: str
) -> Oid:
    """Make one commit that holds them all, for the caller to check."""
    merge = await ctx.steps.merge(name, commits, message)
    while merge.conflicts:
        event = f"conflict in {abbreviate_list(merge.conflicts)}"
        await ctx.update(event, lambda run: run.set_conflict(has_one=True))
        resolved = await _mediate(ctx, merge, ours, theirs, message)
        event = "the mediator has resolved the conflict"
        await ctx.update(event, lambda run: run.set_conflict(has_one=False))
        merge = await ctx.steps.merge(name, [resolved, *merge.remaining], message)
    return merge.commit


async def _mediate(
    ctx: RunContext, merge: MergeResult, ours: str, theirs: str, message: str
) -> Oid:
    git = ctx.git
    sides = (await ctx.repo.store.read_commit(merge.commit)).parents
    names = (PurePosixPath(path).name for path in merge.conflicts)
    prompt = ctx.prompt(
        "mediate",
        conflicts=merge.conflicts,
        lock_files=[name for name in names if _LOCK_FILE.fullmatch(name)],
        ours=ours,
        theirs=theirs,
        our_log=await latest_subjects(git, sides[0], not_in=sides[1]),
    )
    engines = await ctx.engines_for("mediate", await ctx.authors())
    # What it made may be refused below, so it runs anew each time the user asks again.
    job = await ctx.steps.job(
        "mediate", "mediate", engines, merge.commit, prompt, variant=[ctx.run.attempt]
    )
    if error := await _error_in(ctx, merge, sides, job):
        raise ConflictError(
            f"a conflict in {abbreviate_list(merge.conflicts)}; the mediator {error}"
        )

    async def commit() -> MergeResult:
        resolved = await commit_tree(git, await tree_of(git, job.tip), sides, message)
        await ctx.keep(f"{merge.name}-resolved", resolved)
        return MergeResult(name=merge.name, commit=resolved)

    return (await ctx.steps.once(("resolved", job.tip), MergeResult, commit)).commit


async def _error_in(
    ctx: RunContext, merge: MergeResult, sides: Sequence[Oid], job: JobResult
) -> str | None:
    if job.failure:
        return f"did not finish ({one_line(job.failure.detail)})"
    edited = {
        escape_controls(one.path): one.path for one in await changes(ctx.git, job.start, job.tip)
    }
    if strays := [path for path in edited if path not in merge.conflicts]:
        return f"also changed files that had none ({abbreviate_list(strays)})"
    kept = set(re.findall(r"^\W*KEEP: *`?(.+?)`? *$", job.answer, re.MULTILINE))
    for path in merge.conflicts:
        counts = [
            len(_MARKER.findall(await read_file(ctx.git, commit, edited.get(path, path)) or b""))
            for commit in (job.tip, *sides)
        ]
        if counts[0] > sum(counts[1:]):  # some files hold such lines by right
            return f"left conflict markers in {path}"
        if path not in edited and path not in kept:
            return f"left {path} unresolved"
    return None
