"""What readers are told of a backlog. It is worked out from its items' runs as they are now."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Literal, NamedTuple

from cyberined.model.backlog_policy import ItemFacts, shortfall_to_retry, tally
from cyberined.model.base import FrozenModel, evolve
from cyberined.model.engine import Usage
from cyberined.model.items import BacklogPlan, PlannedItem
from cyberined.model.names import Oid, RunId
from cyberined.model.run import Run
from cyberined.model.states import ACTIVE, Active, Finished, Standing, Unfinished, Waiting
from cyberined.model.wording import cause_of, landing_doubts
from cyberined.runs.backlogs import facts_about, plan_of, runs_named
from cyberined.runs.journal import Journal
from cyberined.runs.lookup import all_current


class ItemSummary(FrozenModel):
    id: str
    title: str
    standing: Literal[Standing, "missing"] = "missing"
    """`missing` if its run is removed or damaged, or a clone has not fetched it."""
    cause: str | None = None
    """Why it is at rest."""
    builds_on: tuple[str, ...] = ()
    follows: tuple[str, ...] = ()
    """The items that it is not to run beside."""
    stands_on: tuple[str, ...] = ()
    """The items whose work had not landed when it started on top of that."""
    waits_for: tuple[str, ...] = ()
    may_start_again: bool = False
    planner_question: str | None = None
    from_review: bool = False
    notes: tuple[str, ...] = ()
    pull_request: str | None = None
    landed: Oid | None = None
    doubtful: str | None = None
    cost_usd: float | None = None


class BacklogProgress(FrozenModel):
    items: int
    done: int
    in_progress: int
    queued: int
    waiting: int
    undecided: int
    decision: str | None
    """Of the items that need the user, the one for which the most others wait."""
    releases: int
    cost_usd: float | None
    """Of the items, the order and the closing review together."""
    cost_estimated: bool
    unpriced_jobs: int


class BacklogView(NamedTuple):
    run: Run
    """The backlog, with its status counted afresh from its items."""
    plan: BacklogPlan
    progress: BacklogProgress
    items: list[ItemSummary]


def may_start_again(item: Run, backlog: Run | None) -> bool:
    """Say whether an item has failed or given up, and its backlog may yet start it again."""
    return bool(backlog and backlog.active and shortfall_to_retry(item))


async def view_of(backlog: Journal, known: Mapping[RunId, Run]) -> BacklogView | None:
    """Read a backlog's items, but for the runs that are `known`. None until it has a plan."""
    if not (plan := await plan_of(backlog)):
        return None
    repo, run, ids = backlog.repo, backlog.run, plan.places()
    runs = {one: known[one] for one in ids if one in known}
    runs |= await runs_named(repo, ids.keys() - runs.keys())
    facts = await facts_about(backlog, ids, runs)
    changed = [
        one for one in runs.values() if one.undone or (one.landed and not facts[one.id].landed_at)
    ]
    runs |= {one.id: one for one in await all_current(repo, changed)}
    for one in runs.values():
        if may_start_again(one, run):  # so it needs no decision yet
            facts[one.id] = facts[one.id]._replace(position="moving")
    counts = tally(plan.items, facts)
    if isinstance(run.status, Finished):  # `gc` may have removed its items since
        done = counts.items - sum(facts[one].is_dismissed for one in runs)
        done = done if len(runs) == len(ids) else min(done, run.status.done)
        counts = evolve(counts, done=done)
        run = evolve(run, status=evolve(run.status, done=done))
    elif isinstance(run.status, Unfinished) and (backlog.is_local or len(runs) == len(ids)):
        run = evolve(run, status=counts)
    items = [_summary(one, runs.get(one.id), run, facts) for one in plan.items]
    return BacklogView(run, plan, _progress(counts, items, [run, *runs.values()], plan), items)


def _progress(
    counts: Unfinished, items: Sequence[ItemSummary], runs: Sequence[Run], plan: BacklogPlan
) -> BacklogProgress:
    usage = sum((one.usage for one in runs), Usage(cost_usd=plan.spent_before_usd or None))
    standings = Counter[str](one.standing for one in items)
    now = {
        "in_progress": sum(standings[one] for one in ACTIVE - {"queued"}),
        "queued": standings["queued"],
        "waiting": standings["waiting"],
        "unpriced_jobs": sum(one.unpriced_jobs for one in runs),
    }
    return BacklogProgress.model_validate(dict(counts) | dict(usage) | now, extra="ignore")


def _summary(
    item: PlannedItem, run: Run | None, backlog: Run, facts: Mapping[RunId, ItemFacts]
) -> ItemSummary:
    planned = {
        "id": item.id,
        "title": item.title,
        "builds_on": item.after,
        "follows": item.follows,
        "planner_question": item.question,
        "from_review": item.from_review,
    }
    if run is None:
        return ItemSummary.model_validate(planned)
    if isinstance(run.status, Waiting):  # its record is not rewritten as each of those lands
        pending = (one for one in run.status.on if one in facts and facts[one].position != "done")
        run = evolve(run, status=evolve(run.status, on=tuple(pending) or run.status.on))
    is_open = may_start_again(run, backlog)
    has_cause = not (isinstance(run.status, Active) or run.is_completed)
    now = {
        "standing": "waiting" if is_open else run.status.standing,
        "cause": cause_of(run, may_start_again=is_open) if has_cause else None,
        "may_start_again": is_open,
        "notes": run.notes,
        "pull_request": run.delivery.pull_request,
        "landed": run.landed,
        "doubtful": landing_doubts(run),
        "cost_usd": run.usage.cost_usd,
    }
    return ItemSummary.model_validate(planned | now | links_of(run))


def links_of(run: Run) -> dict[str, tuple[RunId, ...]]:
    """Name the items whose work an item has started on, and those that it waits for."""
    return {
        "stands_on": tuple(one.run for one in run.item.stands_on) if run.item else (),
        "waits_for": run.status.on if isinstance(run.status, Waiting) else (),
    }
