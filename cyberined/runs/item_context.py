"""What an item's authors and reviewers are told of its backlog. Its size has a bound."""

from cyberined.git.repository import Repository
from cyberined.model.run import Run
from cyberined.prompts import render
from cyberined.runs.backlogs import backlog_of, plan_of, runs_named
from cyberined.text import one_line, shortened

_NEIGHBOURS = 15
"""How many items before an item are listed, and how many after it."""
_MAX_SUMMARIES = 8
_PROSE_CHARACTERS = 12_000
_SUMMARY_CHARACTERS = 1500


async def context_of(repo: Repository, run: Run) -> str:
    backlog = await backlog_of(repo, run)
    plan = backlog and await plan_of(backlog)
    if not plan or (at := plan.places().get(run.id)) is None:
        return ""
    near = plan.items[max(0, at - _NEIGHBOURS) : at + _NEIGHBOURS + 1]
    direct = dict.fromkeys((*((run.item and run.item.needs) or ()), *plan.items[at].follows))
    below = list(direct)[-_MAX_SUMMARIES:]
    runs = await runs_named(repo, {*(one.id for one in near), *below} - {run.id})
    return render(
        "item_context",
        number=at + 1,
        total=len(plan.items),
        headings=[one_line(heading) for heading in plan.items[at].headings],
        prose=shortened(plan.prose, _PROSE_CHARACTERS),
        others=[
            f"{one_line(one.title, 120)} ({_state(run, runs[one.id])})"
            for one in near
            if one.id in runs
        ],
        below=[
            (other.title, shortened(other.result_work.summary, _SUMMARY_CHARACTERS))
            for one in below
            if (other := runs.get(one)) and other.result and _is_below(run, other)
        ],
    ).text


def _is_below(run: Run, other: Run) -> bool:
    return other.id in run.lands_after or other.is_completed


def _state(run: Run, other: Run) -> str:
    if other.id in run.lands_after and not other.landed:
        return "done, and in the directory"
    if not other.started and other.state == "queued":
        return "not started"
    return "in progress" if other.active or other.is_waiting else other.status.standing
