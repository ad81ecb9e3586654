"""One run in full, as JSON."""

from cyberined.model.outcomes import Check, ChunkResult, Job, Planned
from cyberined.operations.listing import Report, brief_report
from cyberined.runs.dropped import current
from cyberined.runs.journal import Journal

_IN_FULL = {
    *("input_tokens", "output_tokens", "unpriced_jobs", "decided_by", "explanation", "matrix"),
    *("new_tests", "doubts", "notices", "pull_request", "review", "analysis", "candidates"),
}


async def full_report(journal: Journal) -> Report:
    run = await current(journal.repo, journal.run)
    planned = (await journal.outcomes(Planned))[-1:]
    chunks = {chunk.id: chunk for chunk in await journal.outcomes(ChunkResult)}
    jobs, checks = await journal.outcomes(Job), await journal.outcomes(Check)
    return {
        **brief_report(journal.repo, run),
        **run.model_dump(mode="json", include=_IN_FULL),
        "base": run.brief and run.brief.base,
        "plan": planned[0].model_dump(mode="json", exclude={"kind"}) if planned else None,
        "chunks": [chunk.model_dump(mode="json", exclude={"kind"}) for chunk in chunks.values()],
        "jobs": [job.model_dump(mode="json", exclude={"kind", "answer"}) for job in jobs],
        "checks": [check.model_dump(mode="json", exclude={"kind"}) for check in checks],
    }
