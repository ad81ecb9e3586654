"""Making a backlog's items into runs, and updating those runs for each version of its file."""

import re
from collections.abc import Callable, Collection, Iterable, Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from typing import Literal

from cyberined.git.commits import tree_of
from cyberined.git.repository import Repository
from cyberined.lifecycle.admit import new_run, open_run
from cyberined.model.backlog import Item, backlog_in
from cyberined.model.backlog_policy import shortfall_of
from cyberined.model.backlog_references import without_numbers
from cyberined.model.base import evolve
from cyberined.model.commit_message import title_of
from cyberined.model.items import BacklogPlan, ItemState, PlannedItem, is_unnamed
from cyberined.model.names import REQUESTS, RunId, titled_run_id
from cyberined.model.request import Request, SubTask
from cyberined.model.run import Run
from cyberined.model.run_config import IssueLink, RunConfig
from cyberined.model.states import Waiting
from cyberined.model.steps import Attached, key_of
from cyberined.runs.backlogs import plan_of, runs_named
from cyberined.runs.context import RunContext
from cyberined.runs.journal import Journal
from cyberined.runs.liveness import ensure_daemon
from cyberined.runs.lookup import taken_ids, unarchived_runs
from cyberined.system.locks import try_lock
from cyberined.system.tasks import Backoff
from cyberined.text import abbreviate_list, count

_DRIVERS_STOP_SECONDS = 100


async def read_file_of(
    repo: Repository, backlog: Run, request: Request
) -> tuple[BacklogPlan, dict[RunId, str]]:
    """Return the file's open items, with only the order that the user wrote, and their tasks."""
    parsed = backlog_in(request)
    forms = {one for item in parsed.items for one in _ids_for(item, backlog.id)}
    taken = await taken_ids(repo, forms)
    runs, notices = await runs_named(repo, taken), list(parsed.warnings)
    ids, elsewhere = [], set()
    for item in parsed.items:
        if request.sub_tasks:  # an issue whose run has failed gets a new one in a new backlog
            run_id = _ids_for(item, backlog.id)[-1]
        else:
            run_id = _id_of(item, backlog.id, taken, runs, notices)
        ids.append(run_id)
        if run_id in taken and not _is_item_of(runs.get(run_id), backlog.id):
            elsewhere.add(run_id)
    own = {one: item for one, item in zip(ids, parsed.items, strict=True) if one not in elsewhere}
    notices += [f"skipped {count(parsed.ticked, 'ticked item')}"] if parsed.ticked else []
    tasks = {
        run_id: item.task if request.sub_tasks else _without_numbers_in_title(item.task)
        for run_id, item in own.items()
    }
    items = (
        PlannedItem(
            id=run_id,
            title=title_of(tasks[run_id]),
            headings=item.headings,
            number=number,
            after=tuple(ids[at] for at in item.after if ids[at] in own and ids[at] != run_id),
        )
        for number, (run_id, item) in enumerate(own.items(), 1)
    )
    plan = BacklogPlan(
        request=backlog.request,
        items=tuple(items),
        prose=parsed.prose,
        listed=tuple(dict.fromkeys(ids)),
        notices=tuple(notices),
    )
    return plan, tasks


def _without_numbers_in_title(task: str) -> str:
    """Drop an `(after 2, 7)` from a task's first line, as it means nothing outside the file."""
    title, line_end, details = task.partition("\n")
    return f"{without_numbers(title) or title}{line_end}{details}"


def _ids_for(item: Item, backlog: RunId) -> tuple[RunId, RunId, RunId]:
    """List an item's id, its form with or without the heading, and one for this backlog alone."""
    own = RunId(f"{item.id.rpartition('-')[0]}-{key_of(item.id, backlog)[:6]}")
    return item.id, item.other_id, own


def _id_of(
    item: Item, backlog: RunId, taken: Collection[RunId], runs: dict[RunId, Run], notices: list[str]
) -> RunId:
    """Choose the id of the run that an item has had, or is to get."""
    run_id, other, own = _ids_for(item, backlog)
    if own in taken:
        return own
    if run_id not in taken and other in taken and item.twins != "ticked":
        run_id = other
        if item.twins == "open":
            notices.append(
                f"'{title_of(item.task)}' was given before, and now stands under several "
                "headings. Tick the one that was given, and the others will run."
            )
    # In another file, the same words are another task, such as "Write the tests".
    first = run.item.backlog if (run := runs.get(run_id)) and run.item else backlog
    is_other_file = len({re.sub(r"-\d+$", "", name) for name in (first, backlog)}) > 1
    return own if is_other_file and not (is_unnamed(first) or is_unnamed(backlog)) else run_id


def _is_item_of(run: Run | None, backlog: RunId) -> bool:
    return bool(run and run.item and run.item.backlog == backlog)


async def take_in(ctx: RunContext) -> BacklogPlan:
    """Give new items a run, withdraw the items that the file has lost, and retry failed items."""
    repo, earlier = ctx.repo, await plan_of(ctx.journal)
    plan, tasks = await read_file_of(repo, ctx.run, ctx.request)
    of_review = [one for one in (earlier.items if earlier else ()) if one.from_review]
    plan = evolve(plan, items=(*plan.items, *of_review))
    runs = await _items_of(ctx.journal)
    # An item that the last version has withdrawn may be back, and still be stopping.
    runs |= await _once_stopped(repo, [one for one in runs if runs[one].cancel_requested])
    places, before = plan.places(), earlier.places() if earlier else {}
    gone = [run for run in runs.values() if run.id not in places]
    withdrawn = await _cancel(repo, gone, "withdrawn")
    queued = tasks.keys() - (before & runs.keys())  # a previewed plan has items with no run
    for number, item in enumerate(plan.items, 1):
        if not (run := runs.get(item.id)):
            if item.id in tasks:
                await _create(ctx, item.id, tasks[item.id], number)
        elif change := _change_for(run, _config_of_item(ctx, number)):
            await _update(repo, run.id, "its backlog is given again", change)
            queued |= {run.id} if _is_tried_again(run) else set()
    notices = []
    if withdrawn:
        notices.append(f"withdrew what the file no longer has open: {abbreviate_list(withdrawn)}")
    if known := len(set(plan.listed) - queued):
        notices.append(f"skipped {count(known, 'item')} given before")
    return evolve(
        plan,
        queued=tuple(one for one in plan.listed if one in queued),
        notices=(*plan.notices, *notices),
        spent_before_usd=sum(run.usage.cost_usd or 0 for run in gone),
    )


async def _items_of(backlog: Journal) -> dict[RunId, Run]:
    """Read every item that a backlog has had, also one that a crash has kept out of its plan."""
    repo, plans = backlog.repo, await backlog.results(BacklogPlan)
    runs = {run.id: run for run in await unarchived_runs(repo)}
    runs |= await runs_named(repo, {one for plan in plans for one in plan.places()} - runs.keys())
    return {one: run for one, run in runs.items() if _is_item_of(run, backlog.run.id)}


def _is_tried_again(run: Run) -> bool:
    was_stopped_with_it = run.item and run.item.cancelled_as and run.state == "cancelled"
    return bool(was_stopped_with_it or run.state == "failed" or shortfall_of(run))


def _change_for(seen: Run, config: RunConfig) -> Callable[[Run], Run] | None:
    """Return what a new version of the backlog does to an item that it had before."""
    is_untouched = seen.is_waiting and not seen.started

    def change(run: Run) -> Run:
        if run.status != seen.status:
            return run
        if is_untouched:
            return run.admit(config)
        base, start = run.config.base, run.config.start
        own = evolve(config, base=base, start=start, starts_at_tip=run.config.starts_at_tip)
        run = run.retry(own)
        return run.start_again(None) if shortfall_of(seen) else run.stop(Waiting())

    is_changed = is_untouched and seen.config.settings != config.settings
    return change if is_changed or _is_tried_again(seen) else None


def _config_of_item(ctx: RunContext, number: int) -> RunConfig:
    epic, part = ctx.config.issue, _sub_task(ctx, number)
    config = evolve(
        ctx.config, is_backlog=False, after=(), starts_at_tip=True, item=number, issue=None
    )
    if epic and part and part.issue:
        link = IssueLink(remote=epic.remote, number=part.issue, between=part.between)
        config = evolve(config, issue=link)
    if part and part.attached:
        paths = (*ctx.request.attached, *part.attached)
        config = evolve(config, attached=Attached(commit=ctx.run.request, paths=paths))
    return config


def _sub_task(ctx: RunContext, number: int) -> SubTask | None:
    """Return an epic's sub-task for an item. An item that the closing review added has none."""
    parts = ctx.request.sub_tasks
    return parts[number - 1] if number <= len(parts) else None


async def _create(ctx: RunContext, run_id: RunId, task: str, number: int) -> None:
    config, backlog = _config_of_item(ctx, number), ctx.run
    request = replace(
        ctx.request,
        task=task,
        each=False,
        after=(),
        attached=(),
        item=number,
        issue=config.issue.number if config.issue else None,
        sub_tasks=(),
    )
    tree, message = await tree_of(ctx.git, config.base), request.message(run_id)
    oid = await ctx.repo.store.write_commit(tree, [config.base], message)
    run = new_run(ctx.repo, run_id, REQUESTS + run_id, oid, request.title, backlog.requester)
    await open_run(
        ctx.repo, evolve(run.admit(config), item=ItemState(backlog=backlog.id), status=Waiting())
    )


async def add_items(
    ctx: RunContext, tasks: Sequence[str], known: Collection[RunId]
) -> list[PlannedItem]:
    """Give each of the closing review's findings a run, unless it has one."""
    added = {}
    for number, task in enumerate(tasks, len(known) + 1):
        title = title_of(task := ctx.journal.secrets.redact_text(task))
        run_id = titled_run_id(title, key_of(task, ctx.run.request)[:6])
        await _create(ctx, run_id, task, number)
        added[run_id] = PlannedItem(id=run_id, title=title, from_review=True)
    return [item for item in added.values() if item.id not in known]


async def cancel_items(backlog: Journal) -> None:
    """Cancel the items of a backlog that is being cancelled, and wait for their agents to end."""
    runs = [run for run in (await _items_of(backlog)).values() if run.state != "failed"]
    await _once_stopped(backlog.repo, await _cancel(backlog.repo, runs, "backlog"))


async def _once_stopped(repo: Repository, ids: Sequence[RunId]) -> dict[RunId, Run]:
    """Wait for items that are being cancelled, and read them."""
    runs, retry = dict[RunId, Run](), Backoff(_DRIVERS_STOP_SECONDS, 0.05)
    while ids and await retry.wait():
        await ensure_daemon(repo)
        runs |= (latest := await runs_named(repo, ids))
        ids = [run.id for run in latest.values() if run.cancel_requested]
    return runs


async def _cancel(
    repo: Repository, runs: Iterable[Run], why: Literal["withdrawn", "backlog"]
) -> list[RunId]:
    """Cancel the items that have not ended, and return their ids."""
    event = "it is withdrawn from its backlog" if why == "withdrawn" else "its backlog is cancelled"
    going = [run for run in runs if run.state not in ("completed", "cancelled")]
    # Items that have not started go first, or the daemon's queue would let them start.
    for run in sorted(going, key=lambda run: run.started is not None):
        with try_lock(repo.lock_path("runs", run.id)) or nullcontext() as lock:
            cancel = partial(Run.cancel_as, why=why, is_driven=lock is None)
            await _update(repo, run.id, event, cancel)
    return [run.id for run in going]


async def _update(
    repo: Repository, run_id: RunId, event: str, change: Callable[[Run], Run]
) -> None:
    if journal := await Journal.open(repo, run_id):
        await journal.update(event, change)
