"""The adversarial review, which looks for what a check misses."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

from cyberined.git.changes import diff_text
from cyberined.model.answers import verdict_in
from cyberined.model.decision import Choice, Doubt, Review
from cyberined.model.plan import Chunk, Plan
from cyberined.prompts import render
from cyberined.runs.roles import engines_for
from cyberined.runs.steps import Steps
from cyberined.text import one_line

_KEPT_CHARACTERS = 8000  # the whole answer stays in the run's record


async def reviewed(
    steps: Steps,
    choice: Choice,
    plan: Plan,
    authors: Collection[str],
    *,
    left_out: Mapping[str, str] | None = None,
    unfinished: Sequence[Chunk] = (),
) -> Choice:
    """The choice with its review, and with a doubt unless the reviewer plainly approves."""
    if not steps.settings.swarm.review:
        return choice
    await steps.enter("judging")
    prompt = render(
        "review",
        task=steps.request.task,
        plan=plan,
        change=await diff_text(steps.git, steps.brief.start, choice.result),
        checked=steps.settings.check is not None,
        doubts=choice.doubts,
        left_out=left_out,
        unfinished=unfinished,
    )
    engines = await engines_for("review", steps, authors)
    job = await steps.job("review", "review", engines, choice.result, prompt)
    verdict = verdict_in(job.answer)
    text = job.failure.detail if job.failure else job.answer[-_KEPT_CHARACTERS:]
    choice = replace(choice, review=Review(engine=job.engine, verdict=verdict or "risk", text=text))
    if verdict == "approve":
        return choice
    if job.failure:
        detail = f"the review failed, which counts as risk: {one_line(job.failure.detail)}"
    elif verdict is None:
        detail = "the reviewer gave no readable verdict, which counts as risk"
    else:
        detail = "the reviewer's verdict is risk"
    return replace(choice, doubts=(*choice.doubts, Doubt(kind="risk", detail=detail)))
