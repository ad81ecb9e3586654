"""The tables of working agents and of each engine's record."""

from collections.abc import Sequence

from cyberined.cli.output import print_json, print_out
from cyberined.cli.views import formatting
from cyberined.cli.views.formatting import money
from cyberined.cli.views.live import run_view
from cyberined.git.repository import Repository
from cyberined.model.run import Run
from cyberined.runs.journal import Journal
from cyberined.runs.lookup import list_runs
from cyberined.runs.reports import EngineStats, Report, brief_report
from cyberined.text import duration
from cyberined.workers.engine_health import Health, paused_engines
from cyberined.workers.progress import Progress, in_flight_steps


async def print_agents(repo: Repository, *, as_json: bool) -> None:
    at_work = [step for step in in_flight_steps(repo) if step.at_work]
    busy = {step.ticket.run for step in at_work}
    runs = [r for r in await list_runs(repo) if isinstance(r, Run) and (r.active or r.id in busy)]
    if as_json:
        listed = [
            brief_report(repo, run)
            | {"agents": [_agent(step) for step in at_work if step.ticket.run == run.id]}
            for run in runs
        ]
        return print_json({"runs": listed, "paused": [_paused(one) for one in paused_engines()]})
    screen = formatting.console()
    for run in runs:
        if journal := await Journal.open(repo, run.id):
            formatting.print_trimmed(screen, await run_view(journal))
    if not runs:
        print_out("No run is in progress.")
    for health in paused_engines():
        print_out(health.in_words())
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


def print_standings(engine_stats: Sequence[EngineStats]) -> None:
    if not engine_stats:
        print_out("No contest has ended yet.")
        return
    table = formatting.table(
        "ENGINE", "ATTEMPTS", "PASS", "WIN", "UNDONE", "MEDIAN TIME", "MEDIAN COST"
    )
    for one in engine_stats:
        rates = ("-" if rate is None else f"{rate:.0%}" for rate in (one.pass_rate, one.win_rate))
        figures = (str(one.undone), duration(one.median_seconds), money(one.median_cost_usd))
        table.add_row(formatting.clipped(one.engine, "bold"), str(one.attempts), *rates, *figures)
    formatting.print_trimmed(formatting.console(), table)
