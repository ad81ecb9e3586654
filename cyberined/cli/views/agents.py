"""Who is at work."""

from cyberined.cli.output import say, say_json
from cyberined.cli.views import style
from cyberined.cli.views.live import run_view
from cyberined.git.repository import Repository
from cyberined.model.run import Run
from cyberined.operations.listing import Report, brief_report
from cyberined.runs.index import list_runs
from cyberined.runs.journal import Journal
from cyberined.workers.health import Health, paused_engines
from cyberined.workers.progress import Progress, unsettled


async def print_agents(repo: Repository, *, as_json: bool) -> None:
    at_work = [step for step in unsettled(repo) if step.at_work]
    busy = {step.ticket.run for step in at_work}
    runs = [r for r in await list_runs(repo) if isinstance(r, Run) and (r.active or r.id in busy)]
    if as_json:
        listed = [
            brief_report(repo, run)
            | {"agents": [_agent(step) for step in at_work if step.ticket.run == run.id]}
            for run in runs
        ]
        return say_json({"runs": listed, "paused": [_paused(one) for one in paused_engines()]})
    screen = style.console()
    for run in runs:
        if journal := await Journal.open(repo, run.id):
            style.print_trimmed(screen, await run_view(journal))
    if not runs:
        say("No run is in progress.")
    for health in paused_engines():
        say(health.in_words())
    return None


def _paused(health: Health) -> Report:
    assert health.pause
    about = health.pause.model_dump(mode="json")
    return {
        "engine": health.engine,
        "kind": about["kind"],
        "reason": about["detail"],
        "until": about["resets_at"],
    }


def _agent(step: Progress) -> Report:
    about = step.model_dump(
        mode="json", include={"name", "started", "lane", "activity", "worker", "heard", "worktree"}
    )
    if step.job is None:
        return about | {"role": "check", "engine": None, "chunk": None, "usage": None}
    return about | step.job.model_dump(mode="json", include={"role", "engine", "chunk", "usage"})
