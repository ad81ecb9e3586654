"""Who plans, judges, fixes and reviews, when the settings do not say."""

from collections.abc import Collection

from cyberined.model.engine import Role
from cyberined.model.outcomes import Job
from cyberined.runs.steps import Steps


async def engine_in(role: Role, steps: Steps, authors: Collection[str] = ()) -> str:
    """A fleet engine that has not let this run down, and did not write the work if one did not."""
    settings = steps.settings
    if chosen := getattr(settings.roles, role):
        return str(chosen)
    attempts = [job for job in await steps.journal.outcomes(Job) if job.role == "implement"]
    # Only the attempts count: they are over by now, so a resumed run comes to the same choice.
    broken = {job.engine for job in attempts} - {job.engine for job in attempts if job.ok}
    own = settings.swarm_fleet if steps.run.mode == "swarm" else settings.fleet
    fleet = (*own, *settings.fleet, *settings.swarm.fleet)
    return min(fleet, key=lambda engine: (engine in broken, engine in authors))
