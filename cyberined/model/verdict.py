"""The two notes, as TOML. Both can be made again from the run's record."""

from collections.abc import Sequence

from cyberined.model.base import FORMAT
from cyberined.model.engine import Usage
from cyberined.model.names import RunId
from cyberined.model.parsing import to_toml
from cyberined.model.run import Run
from cyberined.model.steps import CheckResult, ChunkResult, JobResult, PlanResult, StepResult
from cyberined.text import last_lines

_RUN_FIELDS = (
    "state",
    "reason",
    "mode",
    "merge",
    "winner",
    "decided_by",
    "explanation",
    "new_tests",
    "result",
    "landed",
    "undone",
    "pull_request",
    "cost_usd",
    "input_tokens",
    "output_tokens",
)
_CHUNKS_LISTED = 50


def plan_note(run_id: RunId, planned: PlanResult) -> str:
    about = planned.model_dump(include={"planner", "fallback", "lanes"})
    return to_toml({"format": FORMAT, "run": run_id, **about, **planned.plan.model_dump()})


def verdict_note(run: Run, outcomes: Sequence[StepResult], check: CheckResult | None) -> str:
    chunks = list({one.id: one for one in outcomes if isinstance(one, ChunkResult)}.values())
    metered = [one for one in outcomes if isinstance(one, JobResult) and one.usage != Usage()]
    if len(chunks) > _CHUNKS_LISTED:  # the note is printed by every `git log`
        chunks = [chunk for chunk in chunks if chunk.status != "done" or chunk.left_out]
    return to_toml(
        {
            "format": FORMAT,
            "run": run.id,
            **{name: getattr(run, name) for name in _RUN_FIELDS},
            "unpriced_jobs": run.unpriced_jobs or None,
            "target": run.brief and run.brief.target,
            "forced": run.forced or None,
            "doubts": [doubt.detail for doubt in run.doubts] or None,
            "notices": run.notices or None,
            "check": check and _check_table(check),
            "escalated": run.contest and run.contest.escalated_because,
            "analysis": run.analysis and run.analysis.model_dump(),
            "candidates": [one.model_dump(exclude_defaults=True) for one in run.candidates] or None,
            "matrix": run.matrix or None,
            "jobs": [
                {"name": job.name, "engine": job.engine, **dict(job.usage)}
                for job in metered[-_CHUNKS_LISTED:]
            ]
            or None,
            "review": run.review and run.review.model_dump(),
            "chunks": [
                chunk.model_dump(exclude={"kind", "commit"}, exclude_defaults=True)
                for chunk in chunks
            ]
            or None,
        }
    )


def _check_table(check: CheckResult) -> dict[str, object]:
    output = None if check.ok else last_lines(check.output, 30)
    return {"command": check.command, "status": check.status, "output": output}
