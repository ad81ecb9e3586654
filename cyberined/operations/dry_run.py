"""What a run would do. Only a swarm's planner is called, and nothing is recorded."""

from collections.abc import Callable
from typing import Any

from cyberined.model.base import FORMAT
from cyberined.model.ids import Oid
from cyberined.model.outcomes import Planned, Record
from cyberined.model.run import Run
from cyberined.operations.driver import steps_of
from cyberined.operations.submission import Draft
from cyberined.runs.journal import Journal
from cyberined.system.folders import remove_tree
from cyberined.workers.logs import log_folder


class _Unrecorded(Journal):
    async def update(
        self, event: str, change: Callable[[Run], Run], record: Record | None = None
    ) -> Run:
        self.run = change(self.run)
        self._records += [record] if record else []
        return self.run

    async def attach_note(self, ref: str, commit: Oid, text: str) -> None:
        pass


async def dry_run(drafted: Draft) -> tuple[dict[str, Any], Planned | None]:
    """A description that `--plan` takes back, and the plan in it."""
    steps = await steps_of(_Unrecorded(drafted.repo, drafted.run.request, drafted.run))
    settings, planned = steps.settings, None
    about: dict[str, Any] = {
        "format": FORMAT,
        "mode": settings.mode,
        "target": steps.brief.target,
        "check": settings.check,
        "fleet": settings.swarm_fleet if settings.mode == "swarm" else settings.fleet,
    }
    if settings.mode == "swarm":
        from cyberined.planning.planner import make_plan

        try:
            planned = await make_plan(steps)
        finally:
            await steps.recover()
            remove_tree(log_folder(steps.repo, steps.run.id))
        about |= planned.model_dump(include={"planner", "fallback", "lanes"})
        about |= planned.plan.model_dump()
    return about, planned
