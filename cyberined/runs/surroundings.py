"""Failures that no agent can mend. They end a run at once, so that none is paid to try."""

from cyberined.errors import CyberineError
from cyberined.model.outcomes import Check, Job
from cyberined.runs.steps import Steps
from cyberined.text import one_line


def require_setup(steps: Steps, job: Job) -> None:
    """Raise if a worktree cannot be made ready even before any agent has changed anything."""
    if job.failure and job.failure.kind == "setup" and job.start == steps.brief.start:
        raise CyberineError(
            f"no agent started: {one_line(job.failure.detail, 600)}",
            hint=f"Mend that, then run `cyberine resume {steps.run.id}`.",
        )


async def require_runnable_check(steps: Steps, check: Check) -> None:
    """Raise if the check could not run, and it was not an agent's change that broke it."""
    if check.status not in ("not-found", "setup-failed"):
        return
    at_start = await steps.check("check-at-start", steps.brief.start)
    if at_start and at_start.status == check.status:
        raise CyberineError(
            f"{check.phrase()}, at the start commit too: {check.last_words}",
            hint=f"The agents' work is kept. Mend that, then run `cyberine resume {steps.run.id}`.",
        )


async def how_the_start_fares(steps: Steps, failures: list[Check]) -> str:
    """A sentence on whether the check was failing all along."""
    at_start = await steps.check("check-at-start", steps.brief.start)
    if at_start is None or not failures:
        return ""
    if at_start.ok:
        return " The check passes at the start commit."
    alike = all(
        (one.status, one.exit_code) == (at_start.status, at_start.exit_code) for one in failures
    )
    return f" The check fails {'the same way' if alike else 'in another way'} at the start commit."
