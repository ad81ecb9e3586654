"""Having a planning agent turn a task or a specification into a backlog."""

from cyberined.errors import CyberineError, UsageError
from cyberined.git.diff import list_files
from cyberined.git.repository import Repository
from cyberined.model.agent_answers import json_object_with
from cyberined.model.parsing import validate
from cyberined.model.plan import strict_object
from cyberined.model.proposal import Proposal
from cyberined.model.request import Request
from cyberined.model.run import Run
from cyberined.planning.planner import excerpts, outline, planners
from cyberined.planning.unrecorded import unrecorded_jobs
from cyberined.runs.jobs import task_prompt
from cyberined.text import one_line

_TEXT = {"type": "string"}
_TEXTS = {"type": "array", "items": _TEXT}
_ITEM = strict_object(
    title=_TEXT,
    details=_TEXT,
    after={"type": "array", "items": {"type": "integer"}},
    state={"type": "string", "enum": ["open", "done", "blocked"]},
)
_SCHEMA = strict_object(
    title=_TEXT,
    approach=_TEXT,
    risks=_TEXTS,
    questions=_TEXTS,
    items={"type": "array", "items": _ITEM},
)


async def propose(repo: Repository, run: Run, request: Request) -> Proposal:
    """Ask the engine that plans, and once more after a bad answer. Then ask the next, if any."""
    files = await list_files(repo.git, run.config.start)
    values = {
        "repository_map": outline(files, request.task),
        "excerpts": await excerpts(repo.git, run.config.start, files, request.task),
    }
    errors: list[str] = []
    async with unrecorded_jobs(repo, run, request) as (worker, call):
        for planner in await planners(run.config.settings, worker):
            mistake = ""
            for name in ("plan", "plan-again"):
                prompt = task_prompt(
                    run, request, "propose", _SCHEMA, None, mistake=mistake, **values
                )
                job = await call(name, planner, prompt)
                if job.failure:
                    mistake = job.failure.detail
                    break
                try:
                    return _proposal_in(job.answer, planner, [*run.notices, *errors])
                except UsageError as error:
                    mistake = str(error)
            errors.append(f"{planner} gave no backlog: {one_line(mistake, 600)}")
    raise CyberineError(
        "; ".join(errors),
        hint="Try again, or name another engine as `plan` under [roles] in cyberine.toml.",
    )


def _proposal_in(answer: str, planner: str, notices: list[str]) -> Proposal:
    data = json_object_with("items", answer)
    if data is None:
        raise UsageError("the answer holds no JSON object with `items`", hint="")
    proposal = validate(Proposal, data | {"planner": planner, "notices": notices}, "the answer")
    proposal.require_readable()
    return proposal
