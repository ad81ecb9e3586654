"""Driving a backlog: taking in its file, ordering its items, letting them go on, and closing it."""

from collections.abc import Mapping
from datetime import datetime
from functools import partial

from cyberined.judging.closing_review import review_together
from cyberined.landing.upstream import target_tip
from cyberined.lifecycle.items import add_items, read_file_of, take_in
from cyberined.lifecycle.scheduler import Scheduler
from cyberined.lifecycle.start import start_run
from cyberined.model.backlog_policy import ItemFacts, decide, tally
from cyberined.model.base import FORMAT, evolve
from cyberined.model.items import BacklogPlan, BacklogState, ClosingReview
from cyberined.model.names import PLAN_NOTES, RunId
from cyberined.model.parsing import to_toml
from cyberined.model.run import Run
from cyberined.model.states import Active, Finished, Unfinished
from cyberined.planning.order import as_listed, in_order, order_items
from cyberined.planning.planner import planner_calls
from cyberined.runs.backlogs import backlog_of, facts_for_deciding, plan_of, runs_named
from cyberined.runs.context import RunContext
from cyberined.runs.journal import Journal
from cyberined.runs.liveness import ensure_daemon
from cyberined.text import count


async def drive_backlog(ctx: RunContext) -> Finished | Unfinished:
    """Work on a backlog until nothing more can happen without the user."""
    version = (ctx.run.request, ctx.run.attempt)
    listed = await ctx.steps.once(("items", *version), BacklogPlan, partial(take_in, ctx))
    await start_run(ctx, None)
    plan = await ctx.steps.once(("order", *version), BacklogPlan, partial(_ordered, ctx, listed))
    await ensure_daemon(ctx.repo)  # which drives the items
    while True:
        plan = await plan_of(ctx.journal) or plan
        await _attach_plan(ctx, plan)
        await ctx.enter("working")
        facts = await Scheduler(ctx.journal, plan).run()
        if _is_review_due(ctx, plan, facts):
            await _review(ctx, plan, facts)
        closing = _state(ctx.run).closing
        if not (closing and closing.findings) or _state(ctx.run).has_added_items:
            return _stop_for(ctx.run, plan, facts)
        await _add_findings(ctx, plan, closing)


async def _ordered(ctx: RunContext, listed: BacklogPlan) -> BacklogPlan:
    """Order the file's items. The planner is asked only if its last plan does not cover them."""
    of_file = evolve(listed, items=tuple(one for one in listed.items if not one.from_review))
    plans = reversed(await ctx.journal.results(BacklogPlan))
    earlier = next((one for one in plans if one.order), None)
    is_planned = earlier and earlier.order == ctx.settings.order == "planned"
    if earlier and is_planned and _covers(earlier, of_file):
        ordered = _as_planned_in(earlier, of_file)
    else:
        await ctx.enter("planning")
        ordered = await _ask_planner(ctx, of_file)
    added = as_listed([one for one in listed.items if one.from_review])
    for item in (one for one in ordered.items if one.question):
        await ctx.journal.notice(f"the planner asks about {item.id}: {item.question}")
    if ordered.fallback:
        await ctx.journal.notice(f"the items run in the file's order: {ordered.fallback}")
    return evolve(ordered, items=(*ordered.items, *added))


def _covers(earlier: BacklogPlan, listed: BacklogPlan) -> bool:
    """Say whether an earlier plan has all the file's items, and each order that the file states.

    The order is compared too, as an unchanged `(after 1)` may now mean another item.
    """
    known = {one.id: set(one.after) for one in earlier.items}
    return all(one.id in known and known[one.id].issuperset(one.after) for one in listed.items)


def _as_planned_in(earlier: BacklogPlan, listed: BacklogPlan) -> BacklogPlan:
    """Give the file's items the order of an earlier plan, less the items that are gone."""
    places = listed.places()

    def kept(ids: tuple[RunId, ...]) -> tuple[RunId, ...]:
        return tuple(one for one in ids if one in places)

    items = (one for one in earlier.items if one.id in places)
    ordered = [evolve(one, after=kept(one.after), follows=kept(one.follows)) for one in items]
    return evolve(listed, items=in_order(ordered), order="planned", planner=earlier.planner)


async def _ask_planner(ctx: RunContext, listed: BacklogPlan) -> BacklogPlan:
    call = planner_calls(ctx, "order")
    _, tasks = await read_file_of(ctx.repo, ctx.run, ctx.request)
    runs = await runs_named(ctx.repo, listed.places())
    done = {one for one, run in runs.items() if run.is_completed}
    return await order_items(ctx.git, ctx.run, listed, tasks, ctx.steps.worker, call, done)


async def _attach_plan(ctx: RunContext, plan: BacklogPlan) -> None:
    about = plan.model_dump(include={"order", "planner", "fallback"})
    items = [
        one.model_dump(exclude_defaults=True, exclude={"number", "rank"}) for one in plan.items
    ]
    note = to_toml({"format": FORMAT, "run": ctx.run.id, **about, "items": items or None})
    await ctx.journal.attach_note(PLAN_NOTES, ctx.run.request, note)


def _state(run: Run) -> BacklogState:
    assert run.backlog
    return run.backlog


def _is_review_due(ctx: RunContext, plan: BacklogPlan, facts: Mapping[RunId, ItemFacts]) -> bool:
    """Say whether the closing review is due: at the first rest, and once all items have ended."""
    times, state = _landing_times(plan, facts), _state(ctx.run)
    if len(times) < 2 or (state.reviewed_until and max(times) <= state.reviewed_until):
        return False
    if ctx.settings.why_not_reviewed(is_empty=True) or ctx.run.total_budget_left <= 0:
        return False
    is_open = any(one.waits or one.work for one in facts.values() if one.position != "done")
    return state.closing is None or not is_open


def _landing_times(plan: BacklogPlan, facts: Mapping[RunId, ItemFacts]) -> list[datetime]:
    times = (facts[one.id].landed_at for one in plan.items if not one.from_review)
    return list(filter(None, times))


async def _review(ctx: RunContext, plan: BacklogPlan, facts: Mapping[RunId, ItemFacts]) -> None:
    await ctx.enter("in review")
    runs = await runs_named(ctx.repo, [one for one in facts if facts[one].landed_at])
    landings = [run.landed for run in runs.values() if run.landed]
    others = [one.title for one in plan.items if facts[one.id].position != "done"]
    if not (tip := await target_tip(ctx)):
        return
    review = await review_together(ctx, landings, others, tip)
    until = max(_landing_times(plan, facts))
    verdict = review.error or f"has {count(len(review.findings), 'finding')}"
    await ctx.update(
        f"the closing review {verdict}",
        lambda run: evolve(run, backlog=evolve(_state(run), closing=review, reviewed_until=until)),
    )


async def _add_findings(ctx: RunContext, plan: BacklogPlan, review: ClosingReview) -> None:
    async def with_findings() -> BacklogPlan:
        added = await add_items(ctx, review.findings, plan.places())
        return evolve(plan, items=(*plan.items, *as_listed(added)))

    version = (ctx.run.request, review.findings)
    await ctx.steps.once(("findings", *version), BacklogPlan, with_findings)
    closing = evolve(review, became_items=True)
    await ctx.update(
        "its findings are further items",
        lambda run: evolve(run, backlog=evolve(_state(run), closing=closing, has_added_items=True)),
    )


def _stop_for(
    run: Run, plan: BacklogPlan, facts: Mapping[RunId, ItemFacts]
) -> Finished | Unfinished:
    counts, closing = tally(plan.items, facts), _state(run).closing
    is_in_doubt = closing and (closing.error or (closing.findings and not closing.became_items))
    if counts.undecided or counts.waiting or is_in_doubt:
        return counts
    return Finished(items=counts.items, done=counts.done)


async def wake_backlog(journal: Journal) -> bool:
    """Make a backlog at rest active if its items have changed, and say whether it is active.

    `journal` is the backlog's own, or that of one of its items.
    """
    backlog = journal if journal.run.backlog else await backlog_of(journal.repo, journal.run)
    if not (backlog and backlog.is_local):
        return False
    stop = backlog.run.status
    if isinstance(stop, Finished | Unfinished) and (plan := await plan_of(backlog)):
        _, facts = await facts_for_deciding(backlog, plan.places())
        # An item that updates its pull request counts as resting. Otherwise each update would
        # wake the backlog, and the user would be notified again when it stops.
        proposed = (one for one in facts if facts[one].is_proposed and not facts[one].waits)
        facts |= {one: facts[one]._replace(position="resting") for one in proposed}
        moves, is_moving = decide(plan.items, facts, has_budget=backlog.run.total_budget_left > 0)
        if moves or is_moving or _stop_for(backlog.run, plan, facts) != stop:
            await backlog.update(
                "an item has changed",
                lambda run: (
                    evolve(run, status=Active(stage="working")) if run.status == stop else run
                ),
            )
    return backlog.run.active
