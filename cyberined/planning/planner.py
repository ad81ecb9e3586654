"""Getting a plan: from the request, from a model, or failing both, the plan that splits nothing."""

from cyberined.engines.api.providers import BUILT_IN
from cyberined.errors import UsageError
from cyberined.git.changes import list_files
from cyberined.model.answers import json_object_with
from cyberined.model.documents import validate
from cyberined.model.names import PLAN_NOTES
from cyberined.model.outcomes import Job, Planned
from cyberined.model.plan import Plan, plan_schema
from cyberined.model.verdict import plan_note
from cyberined.planning.lanes import group, order
from cyberined.planning.repository_map import excerpts, outline
from cyberined.planning.sweep import sizes_of, split
from cyberined.prompts import render
from cyberined.runs.steps import Steps
from cyberined.runs.surroundings import require_setup
from cyberined.text import one_line


async def make_plan(steps: Steps) -> Planned:
    planned = await steps.once(("plan",), Planned, lambda: _plan(steps))
    note = plan_note(steps.run.id, planned)
    await steps.journal.attach_note(PLAN_NOTES, steps.run.request, note)
    return planned


async def _plan(steps: Steps) -> Planned:
    plan, planner, faults = steps.request.plan, "given", []
    if glob := steps.brief.split_by:
        sizes = await sizes_of(steps.git, steps.brief.start, glob)
        plan, planner = split(sizes, steps.settings.max_chunks), "split-by"
    for planner in [] if plan else await _planners(steps):
        try:
            plan = await _ask(steps, planner)
            break
        except _NoPlanError as fault:
            faults.append(f"{planner}: {one_line(str(fault))}")
    swarm, whole = steps.settings.swarm, Plan.whole(steps.request.title)
    return Planned(
        plan=plan or whole,
        lanes=group(order(plan or whole), swarm.group_by, swarm.max_lane_size),
        planner=planner if plan else None,
        fallback="; ".join(faults) or None,
    )


async def _planners(steps: Steps) -> list[str]:
    if steps.settings.roles.plan:
        return [steps.settings.roles.plan]
    with_key = [name for name in BUILT_IN if await steps.worker.can_call(name)]
    return [*(f"api:{name}" for name in with_key), steps.settings.swarm_fleet[0]]


class _NoPlanError(Exception):
    pass


async def _ask(steps: Steps, planner: str) -> Plan:
    """A planner whose plan has a fault is told so once. One that gave none is not asked again."""
    start, task, limit = steps.brief.start, steps.request.task, steps.settings.max_chunks
    files = await list_files(steps.git, start)
    values = {
        "task": task,
        "check": steps.settings.check,
        "max_chunks": limit,
        "repository_map": outline(files, task),
        "excerpts": await excerpts(steps.git, start, files, task),
    }
    fault = ""
    for name in ("plan", "plan-again"):
        prompt = render("plan", plan_schema(limit), fault=fault, **values)
        job = await steps.job(name, "plan", [planner], start, prompt, given=[planner], patience=1)
        require_setup(steps, job)
        try:
            return _plan_in(job, limit)
        except UsageError as error:
            fault = str(error)
    raise _NoPlanError(fault)


def _plan_in(job: Job, max_chunks: int) -> Plan:
    if job.failure:
        raise _NoPlanError(job.failure.detail)
    data = json_object_with("chunks", job.answer)
    if data is None:
        raise _NoPlanError("its answer holds no plan as JSON")
    plan = validate(Plan, data, "the plan")
    if len(plan.chunks) > max_chunks:
        fault = f"the plan has {len(plan.chunks)} chunks, and max_chunks is {max_chunks}"
        raise UsageError(fault, hint="")
    return plan
