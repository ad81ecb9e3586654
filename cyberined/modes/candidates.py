"""What the modes share: running and checking candidates, and the ending when none passes."""

from collections.abc import Sequence

from cyberined.git.diff import size
from cyberined.judging.check import examine, how_the_start_fares, require_runnable_check
from cyberined.model.candidates import SYNTHESIS, Candidate, Contest
from cyberined.model.decision import Decider, HoldReason, RunOutcome, Selection
from cyberined.model.run import Run
from cyberined.model.steps import CheckResult, JobResult, Prompt
from cyberined.prompts import render
from cyberined.runs.steps import Steps
from cyberined.system.tasks import all_of
from cyberined.text import last_lines, one_line


async def nothing_changed(
    steps: Steps, doubts: tuple[HoldReason, ...] = ()
) -> Selection | RunOutcome:
    start = steps.brief.start
    examination = await examine(steps, "at-start", start)
    if failure := examination.failure:
        await require_runnable_check(steps, failure)
        return RunOutcome(
            "failed",
            f"the agents changed nothing, and {failure.phrase()} as it does at the start commit: "
            f"{failure.output_tail}. See what they said with `cyberine logs {steps.run.id}`.",
        )
    # There is still something to land if the request itself changed files.
    doubts = (*doubts, *examination.doubts)
    return Selection(start, "check", "the agents changed nothing", doubts=doubts)


async def attempt(steps: Steps, contest: Contest) -> list[Candidate]:
    """Every competitor's work, each checked as soon as it settles. In fleet order."""
    limits = steps.settings.limits
    # A usage limit that lasts for hours is only waited for if no rival has come through.
    for patience in (min(limits.timeout, limits.reset_timeout), limits.reset_timeout):
        candidates = await all_of(
            race(steps, contest, name, patience) for name in contest.competitors()
        )
        if any(not candidate.unfinished for candidate in candidates):
            break
    return candidates


async def race(
    steps: Steps, contest: Contest, name: str, patience: float | None = None
) -> Candidate:
    if amended := [one for one in steps.run.candidates if one.name == name and one.amended]:
        return await enter(steps, contest, amended[0])
    await steps.move_lane(name, contest.start)
    job = await steps.job(
        name,
        "implement",
        [contest.competitors()[name]],
        contest.start,
        attempt_prompt(steps, contest),
        lane=name,
        keep_worktree=steps.settings.manual,
        has_rivals=len(contest.fleet) > 1,
        patience=patience,
    )
    return await enter(steps, contest, candidate_from(name, job))


def attempt_prompt(steps: Steps, contest: Contest, instruction: str | None = None) -> Prompt:
    task, check = steps.request.task, steps.settings.check
    return render(
        "attempt", task=task, check=check, lessons=contest.lessons, instruction=instruction
    )


def candidate_from(name: str, job: JobResult) -> Candidate:
    left_out = (
        (HoldReason.of_left_out("this candidate", job.left_out, None),) if job.left_out else ()
    )
    return Candidate(
        name=name,
        engine=job.engine,
        commit=job.commit,
        ref=job.ref,
        degraded=bool(job.failure and job.failure.kind == "setup"),
        unfinished=one_line(job.failure.detail, 400) if job.failure else None,
        doubts=(*left_out, *job.doubts),
        seconds=round(job.seconds, 1),
        tokens=job.usage.tokens,
        cost_usd=job.usage.cost_usd,
    )


async def enter(steps: Steps, contest: Contest, candidate: Candidate) -> Candidate:
    """Put a candidate through the gate, and into the run's table."""
    found: dict[str, object] = {"check": None, "files": 0, "added": 0, "removed": 0}
    doubts = [doubt for doubt in candidate.doubts if doubt.is_about_the_job]
    if candidate.commit or any(doubt.files for doubt in doubts):
        work = candidate.commit or contest.start
        await steps.move_lane(candidate.name, work)
        examination = await examine(steps, candidate.name, work, doubts=doubts)
        found["doubts"] = examination.doubts
        if examination.commit != contest.start:
            found |= {
                "commit": examination.commit,
                "check": examination.check and examination.check.status,
                **(await size(steps.git, contest.start, examination.commit))._asdict(),
            }
    entered = candidate.model_copy(update=found)

    def listed(run: Run) -> Run:
        table = {one.name: one for one in (*run.candidates, entered)}
        names = (*contest.competitors(), SYNTHESIS)
        return run.with_(candidates=[table[name] for name in names if name in table])

    await steps.journal.update(f"candidate {entered.name}: {entered.standing}", listed)
    return entered


def choose(contest: Contest, winner: Candidate, by: Decider, explanation: str) -> Selection:
    assert winner.commit
    doubts = (*contest.doubts, *winner.all_doubts())
    return Selection(winner.commit, by, explanation, winner=winner.name, doubts=doubts)


def left_to_the_user(run: Run, why: str) -> RunOutcome:
    return RunOutcome(
        "awaiting-decision",
        f"{why}. Compare with `cyberine diff {run.id}`, then run `cyberine pick {run.id} NAME`, "
        "`judge` or `synthesize`.",
    )


async def require_a_fair_gate(steps: Steps, candidates: Sequence[Candidate]) -> list[CheckResult]:
    """The failed checks. Raises if they failed for a cause that lies with no candidate."""
    checks = [await steps.check(f"check-{c.name}", c.commit) for c in candidates if c.commit]
    failures = [check for check in checks if check and not check.ok]
    if failures and len(failures) == len(checks):
        await require_runnable_check(steps, failures[0])
    return failures


def _fate(candidate: Candidate) -> str:
    left_out = (doubt.detail for doubt in candidate.doubts if doubt.kind == "left-out")
    why = "; ".join(filter(None, (candidate.unfinished, *left_out)))
    return f"{candidate.name}: {candidate.standing}" + (f" ({why})" if why else "")


async def nothing_eligible(
    steps: Steps, contest: Contest, candidates: Sequence[Candidate]
) -> Selection | RunOutcome:
    run = steps.run
    fates = "; ".join(map(_fate, candidates))
    if run.asked:
        return left_to_the_user(run, f"no candidate is eligible ({fates})")
    untouched = not any(one.commit or one.unfinished or one.doubts for one in candidates)
    if untouched and not contest.escalated_because:
        return await nothing_changed(steps)
    failures = await require_a_fair_gate(steps, candidates)
    start = (
        f" The output of {failures[0].name} ends: {one_line(last_lines(failures[0].output, 1))}."
        if failures and failures[0].output.strip()
        else ""
    )
    start += await how_the_start_fares(steps, failures)
    why = "no candidate changed anything" if untouched else f"no candidate is eligible ({fates})"
    if contest.escalated_because:
        why = f"{contest.escalated_because}; after escalation to compete, {why}"
    advice = f"All work is kept: see `cyberine show {run.id}`."
    if any(one.unfinished or one.commit for one in candidates):
        advice += f" `cyberine resume {run.id}` runs the failed agents and checks again."
    if any(one.commit for one in candidates):
        advice += f" `cyberine pick {run.id} NAME --force` takes a candidate as it is."
    return RunOutcome("failed", f"{why}.{start} {advice}")
