"""The closing review: whether the changes of a backlog's items fit together."""

from collections.abc import Sequence
from contextlib import suppress

from cyberined.errors import UsageError
from cyberined.git.diff import changes, diff_text, paths_changed_by, with_changes
from cyberined.judging.review import agent_settings_among, reviewers, with_edits_undone
from cyberined.model.agent_answers import REVIEW_SCHEMA, read_review
from cyberined.model.backlog import parse_backlog
from cyberined.model.items import ClosingReview
from cyberined.model.names import Oid
from cyberined.prompts import render
from cyberined.runs.context import RunContext
from cyberined.text import one_line, shortened

_MAX_FINDINGS = 10
_FINDING_CHARACTERS = 4000
_MAX_NOT_LANDED = 200


async def review_together(
    ctx: RunContext, landings: Sequence[Oid], not_landed: Sequence[str], tip: Oid
) -> ClosingReview:
    """Have the landings reviewed as one change. With no single verdict, ask once more."""
    git, first = ctx.git, await ctx.git.text("merge-base", "--octopus", *landings)
    base = (await ctx.repo.store.read_commit(Oid(first))).parents[0]
    # Others may have committed to the target meanwhile.
    paths = await paths_changed_by(git, landings)
    edits = [one for one in await changes(git, base, tip) if one.path in paths]
    prompt = render(
        "closing_review",
        REVIEW_SCHEMA,
        file=ctx.request.task,
        not_landed=list(not_landed[:_MAX_NOT_LANDED]),
        change=await diff_text(git, base, await with_changes(git, base, edits)),
        limits=ctx.settings.limits,
        max_findings=_MAX_FINDINGS,
    )
    commit = await with_edits_undone(ctx, tip, await agent_settings_among(ctx, base, tip, edits))
    engines = await reviewers(ctx, ())
    for again in range(2):
        more = render("review_again", earlier="", verdict=None)
        asked = prompt.followed_by(more) if again else prompt
        variant = [ctx.run.attempt, again]
        job = await ctx.steps.job(
            "closing-review", "review", engines, commit, asked, variant=variant
        )
        if (answer := read_review(job.answer)).verdict:
            findings = () if answer.verdict == "approve" else _as_tasks(answer.findings)
            return ClosingReview(engine=job.engine, findings=findings)
        engines = sorted(engines, key=job.engine.__eq__)
    error = f"failed: {one_line(job.failure.detail)}" if job.failure else "gave no readable verdict"
    return ClosingReview(engine=job.engine, error=error)


def _as_tasks(findings: str) -> tuple[str, ...]:
    tasks = []
    with suppress(UsageError):  # it has written no list
        tasks = [item.task for item in parse_backlog(findings, "the review").items]
    if not 0 < len(tasks) <= _MAX_FINDINGS:
        tasks = [f"Make the backlog's items fit together\n\nIts closing review says:\n\n{findings}"]
    return tuple(shortened(task, _FINDING_CHARACTERS) for task in tasks)
