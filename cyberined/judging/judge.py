"""Asking the judge to rule on disputed tests, and to choose among anonymous candidates."""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, get_args

from cyberined.git.diff import ABSENT, REGULAR, Change, diff_text, store_blob, with_changes
from cyberined.judging.baseline import run_check
from cyberined.judging.cross_test import disputes_in, try_tests
from cyberined.judging.guarded_files import is_plain_test
from cyberined.model.agent_answers import json_object_with
from cyberined.model.base import evolve
from cyberined.model.check_reply import check_name
from cyberined.model.evidence import JUDGE, Dispute, Ruling
from cyberined.model.schemas import INTEGER, TEXT, Schema, list_of, one_of, strict_object
from cyberined.model.selection import Analysis, Candidate, Cell, Contest, anonymous
from cyberined.model.steps import CheckResult
from cyberined.runs.context import RunContext
from cyberined.text import escape_controls, one_line

_TOPICS = ("consensus", "disagreement", "unique", "blind_spots")
_TOPIC_CHARACTERS = 4000
_RULINGS: tuple[Ruling, ...] = get_args(Ruling)
_MAX_TEST_ROUNDS = 2
_MAX_TEST_FILES = 5
_PLAIN_PATH = re.compile(r"(\w[\w.+-]*/)*\w[\w.+-]*")


class Entry(NamedTuple):
    """What the judge is shown of a candidate."""

    candidate: Candidate
    check: CheckResult | None
    diff: str
    under_rivals_tests: dict[str, Cell]
    """How it fares under each rival's tests, by that rival's letter."""


class UnusableJudgementError(Exception):
    pass


async def entries_for(
    ctx: RunContext, contest: Contest, candidates: Sequence[Candidate]
) -> dict[str, Entry]:
    entries, lettered = {}, anonymous(candidates, ctx.run.request)
    for letter, candidate in lettered.items():
        assert candidate.commit
        check = await run_check(ctx, check_name(candidate.name), candidate.commit)
        diff = await diff_text(ctx.git, contest.start, candidate.commit)
        row = ctx.work.matrix.get(candidate.name, {})
        entries[letter] = Entry(
            candidate,
            check,
            diff,
            {by: row[one.name] for by, one in lettered.items() if one.name in row},
        )
    return entries


def judgement_variant(ctx: RunContext, candidates: Sequence[Candidate]) -> list[object]:
    """Identify a judgement. There is a new one if a candidate changes or the user asks again."""
    return [len(ctx.work.asked), *(candidate.commit for candidate in candidates)]


class Judgement(NamedTuple):
    winner: Candidate
    analysis: Analysis


class _WrittenTests(NamedTuple):
    files: dict[str, str]
    failures: dict[str, list[str]]
    """By a candidate's letter, the names of the judge's tests that it fails."""


def lettered_disputes(ctx: RunContext, entries: Mapping[str, Entry]) -> list[Dispute]:
    """Return the run's disputes, with letters in place of the candidates' names."""
    letters = {entry.candidate.name: letter for letter, entry in entries.items()}

    def lettered(names: Sequence[str]) -> tuple[str, ...]:
        return tuple(sorted(letters[name] for name in names if name in letters))

    return [
        evolve(
            one,
            author=letters.get(one.author, "you"),
            passed_by=lettered(one.passed_by),
            failed_by=lettered(one.failed_by),
        )
        for one in ctx.work.disputes
    ]


async def ask_judge(ctx: RunContext, contest: Contest, eligible: Sequence[Candidate]) -> Judgement:
    """Have the judge rule on the disputes and choose, once it has seen its own tests run."""
    entries = await entries_for(ctx, contest, eligible)
    engines = await ctx.engines_for("judge", {candidate.engine for candidate in eligible})
    variant = judgement_variant(ctx, eligible)
    written: list[_WrittenTests] = []
    while True:
        may_test = (
            bool(ctx.settings.check and ctx.settings.cross_examine)
            and len(written) < _MAX_TEST_ROUNDS
        )
        disputes = lettered_disputes(ctx, entries)
        prompt = ctx.prompt(
            "judge",
            _schema(entries),
            entries=entries,
            disputes=disputes,
            written=written,
            may_test=may_test,
        )
        job = await ctx.steps.job("judge", "judge", engines, contest.start, prompt, variant=variant)
        if job.failure:
            raise UnusableJudgementError(
                f"the judge did not finish: {one_line(job.failure.detail)}"
            )
        answer = json_object_with("winner", job.answer) or json_object_with("tests", job.answer)
        if answer is None:
            raise UnusableJudgementError("the judge's answer could not be read")
        files = _test_files(answer.get("tests")) if may_test else {}
        if not files or any(files == earlier.files for earlier in written):
            break
        written.append(await _run_judges_tests(ctx, contest, entries, files))
    if disputes:
        rulings = _rulings(answer.get("rulings"))
        ruled = [
            evolve(one, ruling=rulings.get(number))
            for number, one in enumerate(ctx.work.disputes, 1)
        ]
        await ctx.update_work(
            "the judge has ruled on the disputes", lambda work: work.with_disputes(ruled)
        )
    letter = re.sub(r"^CANDIDATE\s+", "", str(answer.get("winner")).strip().upper())
    if letter not in entries:
        named = one_line(repr(answer.get("winner")), 40)
        raise UnusableJudgementError(f"the judge named {named}, which is no eligible candidate")
    analysis = Analysis(
        engine=job.engine,
        letters={letter: entry.candidate.name for letter, entry in entries.items()},
        **{topic: _as_text(answer.get(topic) or "") for topic in _TOPICS},
    )
    return Judgement(entries[letter].candidate, analysis)


def _schema(entries: Mapping[str, Entry]) -> Schema:
    # The winner comes last, so that a model reasons before it commits itself.
    return strict_object(
        **dict.fromkeys(_TOPICS, TEXT),
        tests=list_of(strict_object(path=TEXT, content=TEXT)),
        rulings=list_of(strict_object(dispute=INTEGER, ruling=one_of(*_RULINGS))),
        winner=one_of(*entries),
    )


def _objects(value: object) -> list[dict[str, Any]]:
    return [one for one in value if isinstance(one, dict)] if isinstance(value, list) else []


def _rulings(value: object) -> dict[int, Ruling]:
    by_name = {str(ruling): ruling for ruling in _RULINGS}
    given = (
        (str(one.get("dispute")), str(one.get("ruling")).strip().lower()) for one in _objects(value)
    )
    return {
        int(number): by_name[ruling]
        for number, ruling in given
        if re.fullmatch("[0-9]{1,6}", number) and ruling in by_name
    }


def _test_files(value: object) -> dict[str, str]:
    """Keep the files that are plainly tests, at a plain path."""
    files = (
        (str(one.get("path")).removeprefix("./"), one.get("content")) for one in _objects(value)
    )
    tests = [
        (path, content)
        for path, content in files
        if isinstance(content, str) and _PLAIN_PATH.fullmatch(path) and is_plain_test(path)
    ]
    return dict(tests[:_MAX_TEST_FILES])


async def _run_judges_tests(
    ctx: RunContext, contest: Contest, entries: Mapping[str, Entry], files: dict[str, str]
) -> _WrittenTests:
    """Run the judge's tests on every candidate. They replace those that it wrote before."""
    added = []
    for path, content in files.items():
        blob = await store_blob(
            ctx.git, ctx.journal.secrets.redact_text(content).encode(errors="replace")
        )
        added.append(Change(path, ABSENT, REGULAR, blob, blob))
    tree = await with_changes(ctx.git, contest.start, added)
    tests = await ctx.steps.commit_once(
        ("judge's tests", tree), "judge-tests", tree, [contest.start], "Add the judge's tests\n"
    )
    commits = {
        one.candidate.name: one.candidate.commit for one in entries.values() if one.candidate.commit
    }
    trials = await try_tests(ctx, contest.start, JUDGE, tests, commits)
    disputes = [
        *(one for one in ctx.work.disputes if one.author != JUDGE),
        *disputes_in(trials, JUDGE, tests),
    ]
    await ctx.update_work("the judge's tests have run", lambda work: work.with_disputes(disputes))
    failures = {
        letter: list(trials[one.candidate.name].failures) for letter, one in entries.items()
    }
    return _WrittenTests(files, failures)


def _as_text(value: object) -> str:
    return escape_controls(value if isinstance(value, str) else json.dumps(value))[
        :_TOPIC_CHARACTERS
    ]
