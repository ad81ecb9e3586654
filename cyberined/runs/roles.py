"""Who plans, judges, fixes and reviews, when the settings do not say."""

from collections.abc import Collection

from cyberined.model.engine import Role
from cyberined.model.outcomes import Job
from cyberined.runs.steps import Steps


async def engines_for(role: Role, steps: Steps, authors: Collection[str] = ()) -> list[str]:
    """The fleet, best first: one that has not let this run down, and did not write the work."""
    settings = steps.settings
    if chosen := getattr(settings.roles, role):
        return [chosen]
    attempts = [job for job in await steps.journal.outcomes(Job) if job.role == "implement"]
    broken = {job.engine for job in attempts} - {job.engine for job in attempts if job.ok}
    own = settings.swarm_fleet if steps.run.mode == "swarm" else settings.fleet
    fleet = dict.fromkeys((*own, *settings.fleet, *settings.swarm.fleet))
    return sorted(fleet, key=lambda engine: (engine in broken, engine in authors))
