"""Showing candidates, without their names, to a judge or a synthesizer."""

import json
import re
from collections.abc import Sequence
from typing import NamedTuple

from cyberined.git.changes import diff_text
from cyberined.model.answers import json_object_with
from cyberined.model.contest import Candidate, Contest, anonymous
from cyberined.model.decision import Analysis
from cyberined.model.evidence import Cell
from cyberined.model.outcomes import Check
from cyberined.model.plan import strict_object
from cyberined.prompts import render
from cyberined.runs.roles import engines_for
from cyberined.runs.steps import Steps
from cyberined.text import harmless, one_line

_TOPICS = ("consensus", "disagreement", "unique", "blind_spots")
_TOPIC_CHARACTERS = 4000


class Entry(NamedTuple):
    candidate: Candidate
    check: Check | None
    diff: str
    under_rivals_tests: dict[str, Cell]
    """By the letter of the tests' author."""


class UnusableJudgementError(Exception):
    pass


async def entries_for(
    steps: Steps, contest: Contest, candidates: Sequence[Candidate]
) -> dict[str, Entry]:
    entries, lettered = {}, anonymous(candidates, steps.run.request)
    for letter, candidate in lettered.items():
        assert candidate.commit
        check = await steps.check(f"check-{candidate.name}", candidate.commit)
        diff = await diff_text(steps.git, contest.start, candidate.commit)
        row = steps.run.matrix.get(candidate.name, {})
        entries[letter] = Entry(
            candidate,
            check,
            diff,
            {by: row[one.name] for by, one in lettered.items() if one.name in row},
        )
    return entries


def what_is_judged(steps: Steps, candidates: Sequence[Candidate]) -> list[object]:
    """A judgement is a new one if the candidates have changed, or a person asks again."""
    return [len(steps.run.asked), *(candidate.commit for candidate in candidates)]


async def ask_judge(
    steps: Steps, contest: Contest, eligible: Sequence[Candidate]
) -> tuple[Candidate, Analysis]:
    entries = await entries_for(steps, contest, eligible)
    # The winner comes last, so that a model reasons before it commits itself.
    texts = {topic: {"type": "string"} for topic in _TOPICS}
    schema = strict_object(**texts, winner={"type": "string", "enum": list(entries)})
    prompt = render("judge", schema, task=steps.request.task, entries=entries)
    engines = await engines_for("judge", steps, {candidate.engine for candidate in eligible})
    given = what_is_judged(steps, eligible)
    job = await steps.job("judge", "judge", engines, contest.start, prompt, given=given)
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
    return harmless(value if isinstance(value, str) else json.dumps(value))[:_TOPIC_CHARACTERS]
