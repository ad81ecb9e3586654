"""Asking the judge to choose among anonymous candidates."""

import json
import re
from collections.abc import Sequence
from typing import NamedTuple

from cyberined.git.diff import diff_text
from cyberined.model.agent_answers import json_object_with
from cyberined.model.plan import strict_object
from cyberined.model.selection import (
    Analysis,
    Candidate,
    Cell,
    Contest,
    anonymous,
)
from cyberined.model.steps import CheckResult
from cyberined.runs.context import RunContext
from cyberined.text import escape_controls, one_line

_TOPICS = ("consensus", "disagreement", "unique", "blind_spots")
_TOPIC_CHARACTERS = 4000


class Entry(NamedTuple):
    candidate: Candidate
    check: CheckResult | None
    diff: str
    under_rivals_tests: dict[str, Cell]
    """By the letter of the tests' author."""


class UnusableJudgementError(Exception):
    pass


async def entries_for(
    ctx: RunContext, contest: Contest, candidates: Sequence[Candidate]
) -> dict[str, Entry]:
    entries, lettered = {}, anonymous(candidates, ctx.run.request)
    for letter, candidate in lettered.items():
        assert candidate.commit
        check = await ctx.steps.check(f"check-{candidate.name}", candidate.commit)
        diff = await diff_text(ctx.git, contest.start, candidate.commit)
        row = ctx.run.matrix.get(candidate.name, {})
        entries[letter] = Entry(
            candidate,
            check,
            diff,
            {by: row[one.name] for by, one in lettered.items() if one.name in row},
        )
    return entries


def judgement_variant(ctx: RunContext, candidates: Sequence[Candidate]) -> list[object]:
    """Identify a judgement, which is a new one if the candidates change or the user asks again."""
    return [len(ctx.run.asked), *(candidate.commit for candidate in candidates)]


async def ask_judge(
    ctx: RunContext, contest: Contest, eligible: Sequence[Candidate]
) -> tuple[Candidate, Analysis]:
    entries = await entries_for(ctx, contest, eligible)
    # The winner comes last, so that a model reasons before it commits itself.
    texts = {topic: {"type": "string"} for topic in _TOPICS}
    schema = strict_object(**texts, winner={"type": "string", "enum": list(entries)})
    prompt = ctx.prompt("judge", schema, entries=entries)
    engines = await ctx.engines_for("judge", {candidate.engine for candidate in eligible})
    given = judgement_variant(ctx, eligible)
    job = await ctx.steps.job("judge", "judge", engines, contest.start, prompt, variant=given)
    if job.failure:
        raise UnusableJudgementError(f"the judge did not finish ({one_line(job.failure.detail)})")
    answer = json_object_with("winner", job.answer)
    if answer is None:
        raise UnusableJudgementError("the judge's answer could not be read")
    letter = re.sub(r"^CANDIDATE\s+", "", str(answer["winner"]).strip().upper())
    if letter not in entries:
        named = one_line(repr(answer["winner"]), 40)
        raise UnusableJudgementError(f"the judge named {named}, which is no eligible candidate")
    analysis = Analysis(
        engine=job.engine,
        letters={letter: entry.candidate.name for letter, entry in entries.items()},
        **{topic: _as_text(answer.get(topic) or "") for topic in _TOPICS},
    )
    return entries[letter].candidate, analysis


def _as_text(value: object) -> str:
    return escape_controls(value if isinstance(value, str) else json.dumps(value))[
        :_TOPIC_CHARACTERS
    ]
