"""Having a planning agent turn a task or a specification into a backlog."""

from functools import partial

from cyberined.errors import CyberineError, UsageError
from cyberined.git.repository import Repository
from cyberined.model.agent_answers import json_object_with
from cyberined.model.base import evolve
from cyberined.model.parsing import validate
from cyberined.model.proposal import Proposal
from cyberined.model.request import Request
from cyberined.model.run import Run
from cyberined.model.schemas import INTEGER, TEXT, list_of, one_of, strict_object
from cyberined.model.steps import JobResult
from cyberined.planning.planner import NoAnswerError, ask_planner, planners, repository_overview
from cyberined.planning.unrecorded import unrecorded_jobs
from cyberined.runs.jobs import task_prompt
from cyberined.text import one_line

_ITEM = strict_object(
    title=TEXT, details=TEXT, after=list_of(INTEGER), state=one_of("open", "done", "blocked")
)
_SCHEMA = strict_object(
    title=TEXT, approach=TEXT, risks=list_of(TEXT), questions=list_of(TEXT), items=list_of(_ITEM)
)


async def propose(repo: Repository, run: Run, request: Request) -> Proposal:
    """Ask each planner in turn, until one gives a backlog."""
    overview = await repository_overview(repo.git, run.config.start, request.task)
    prompt = partial(task_prompt, run, request, "propose", _SCHEMA, None, **overview)
    errors: list[str] = []
    async with unrecorded_jobs(repo, run, request) as (worker, call):
        for planner in await planners(run.config.settings, worker):
            try:
                proposal = await ask_planner(call, planner, prompt, _proposal_in)
                return evolve(proposal, notices=(*run.notices, *errors))
            except NoAnswerError as error:
                errors.append(f"{planner} gave no backlog: {one_line(str(error), 600)}")
    raise CyberineError(
        "; ".join(errors),
        hint="Try again, or name another engine as `plan` under [roles] in cyberine.toml.",
    )


def _proposal_in(job: JobResult) -> Proposal:
    data = json_object_with("items", job.answer)
    if data is None:
        raise UsageError("the answer holds no JSON object with `items`", hint="")
    proposal = validate(Proposal, data | {"planner": job.engine}, "the answer")
    proposal.require_readable()
    return proposal
