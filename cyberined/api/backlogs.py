"""Giving a backlog, here or in a remote, and previewing its order."""

import itertools
import time
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from cyberined.api.intake import start_daemon
from cyberined.api.remote import Remote, fetch_once_claimed, push_request
from cyberined.api.submit import Draft, draft, target_of, warnings_of
from cyberined.errors import CyberineError, UsageError
from cyberined.git.checkout import top_of
from cyberined.git.command import Git
from cyberined.git.commits import CYBERINE, user_of
from cyberined.git.repository import Repository
from cyberined.lifecycle.items import read_file_of
from cyberined.lifecycle.requests import read_request
from cyberined.model.backlog import backlog_in, parse_backlog
from cyberined.model.base import evolve
from cyberined.model.items import BacklogPlan, unnamed_backlog
from cyberined.model.names import REQUESTS, Oid, RunId, chosen_run_id, numbered
from cyberined.model.options import ORDER
from cyberined.model.request import Request
from cyberined.model.states import Standing
from cyberined.model.steps import JobResult, Prompt, Record, StepResult, key_of
from cyberined.model.wording import reason_of
from cyberined.planning.order import order_items
from cyberined.planning.unrecorded import unrecorded_jobs
from cyberined.runs.backlogs import runs_named
from cyberined.runs.journal import Journal
from cyberined.runs.liveness import DAEMON_START_SECONDS, is_driven, is_served, run_lock
from cyberined.runs.lookup import run_for, taken_ids
from cyberined.system.tasks import Backoff
from cyberined.text import slug

_TAKEN_IN_SECONDS = 600
_MAX_NAMED = 20


class Submitted(NamedTuple):
    """What has become of a backlog's open items."""

    queued: list[RunId]
    known: list[RunId]
    """The items that were given before, and are not run again."""
    notices: list[str]
    backlog: RunId


def request_of(text: str, like: Request, source: str) -> Request:
    if like.dirty:
        raise UsageError("each run would land the same uncommitted work", hint="Commit it first.")
    if like.sub_tasks:
        return like
    try:
        parse_backlog(text)
    except UsageError:
        parse_backlog(text, source)  # for the same error, with the name of the user's file
    return replace(like, task=text.removeprefix("\ufeff"), each=True)


async def name_for(
    repo: Repository,
    here: Git,
    request: Request,
    name: str | None,
    file: Path | None,
    there: Remote | None = None,
) -> RunId:
    """Name a backlog as the user says, or after its file. It replaces no one else's by chance."""
    stem = await _stem(here, request, file) if name is None else chosen_run_id(name)
    if there:
        await there.fetch_run(stem)
    user = (await user_of(here) or CYBERINE).email.lower()
    target = await target_of(repo, here, request)
    for run_id in (RunId(numbered(stem, number)) for number in itertools.count(1)):
        if not await (there.taken_ids([run_id]) if there else taken_ids(repo, [run_id])):
            break
        run = (await runs_named(repo, [run_id])).get(run_id)
        if run and run.backlog and run.config.target == target:
            if name or user in str(run.requester).lower():
                break
        elif name:
            fact = f"the id {run_id} is taken, and is no backlog for {target}"
            raise UsageError(fact, hint=f"Choose another, or see `cyberine show {run_id}`.")
    return run_id


async def _stem(here: Git, request: Request, file: Path | None) -> RunId:
    if file is None:
        return unnamed_backlog(key_of(request.task))
    path, top = file.resolve(), await top_of(here)
    if top and path.is_relative_to(top):
        words = slug(inner := str(path.relative_to(top).with_suffix("")), 60)
        if words and len(inner) <= 60:
            return RunId(words)
    return RunId(f"{slug(path.stem, 40) or 'list'}-{key_of(str(path))[:3]}x")


async def submit(
    repo: Repository, here: Git, request: Request, name: RunId, there: Remote | None
) -> Submitted:
    """Record the backlog, and wait until a daemon has given each of its items a run."""
    earlier = await Journal.open(repo, name)
    if there is None:
        journal = await (await draft(repo, here, request, name)).submit()
        notices, plan = await _hand_to_daemon(journal)
    else:
        pushed = await push_request(there, here, name, request)
        notices = list(pushed.notices)
        if not pushed.is_served:
            ids = [item.id for item in backlog_in(request).items]
            return Submitted(ids, [], notices, name)
        journal = await fetch_once_claimed(there, name)
        plan = await _taken_in(journal, pushed.request, there)
        await there.sync()
    # The same file, given again within a second, is the same commit, and so has the same plan.
    queued = () if earlier and earlier.run.request == plan.request else plan.queued
    return _submitted(name, plan, queued, [*notices, *plan.notices])


def _submitted(
    name: RunId, plan: BacklogPlan, queued: Collection[RunId], notices: list[str]
) -> Submitted:
    new = set(queued)
    known = [one for one in plan.listed if one not in new]
    return Submitted(list(queued), known, list(dict.fromkeys(notices)), name)


async def _hand_to_daemon(journal: Journal) -> tuple[list[str], BacklogPlan]:
    """Have a daemon take in a backlog of this repository. Return the notices, and the plan."""
    run = journal.run
    notices = [*run.notices, *await warnings_of(run), *await start_daemon(journal.repo)]
    return notices, await _taken_in(journal, run.request, None)


async def _taken_in(journal: Journal, request: Oid, there: Remote | None) -> BacklogPlan:
    """Wait for the plan that lists the items of this version of the file."""
    retry = Backoff(_TAKEN_IN_SECONDS, 0.02, 1 if there else 0.1)
    repo, name, last_served = journal.repo, journal.run.id, time.monotonic()
    was_current = there is None
    while await retry.wait() and time.monotonic() - last_served < DAEMON_START_SECONDS:
        if there:
            await there.fetch_run(name)
        if there or is_served(repo) or is_driven(repo, name):
            last_served = time.monotonic()
        run, plans = await journal.refresh(), await journal.results(BacklogPlan)
        if plan := next((one for one in plans if one.request == request and not one.order), None):
            return plan
        if run.request == request and not run.active:
            raise CyberineError(f"the backlog {name} has stopped", hint=str(reason_of(run)))
        if run.request != request and was_current:
            hint = f"See `cyberine show {name}`."
            raise CyberineError(f"a later version of {name} has replaced this one", hint=hint)
        if not (was_current := run.request == request):
            await _require_not_refused(repo, name, request)
    raise CyberineError(
        f"no daemon has taken in the backlog {name}",
        hint=f"Start `cyberined`, or run `cyberine resume {name}`. `cyberine doctor` may say why.",
    )


async def _require_not_refused(repo: Repository, name: RunId, request: Oid) -> None:
    """Raise if a pushed version has got a run of its own, as one that is refused does."""
    run_id, is_claimed = await run_for(repo, REQUESTS + name, request)
    if is_claimed and run_id != name and (other := await Journal.open(repo, run_id)):
        raise UsageError(f"the backlog {name} stays as it was", hint=str(reason_of(other.run)))


class OrderPreview(NamedTuple):
    plan: BacklogPlan
    tasks: dict[RunId, str]
    standings: dict[RunId, Standing]
    """Of the items that were given before, and so have a run."""
    backlog: RunId
    jobs: list[JobResult]
    """The planner's calls."""


async def preview(drafted: Draft) -> OrderPreview:
    repo, run = drafted.repo, drafted.run
    _, request = await read_request(repo.store, run.request)
    plan, tasks = await read_file_of(repo, run, request)
    runs = await runs_named(repo, tasks)
    done = {one for one, item in runs.items() if item.is_completed}
    jobs = list[JobResult]()
    async with unrecorded_jobs(repo, run, request, "order") as (worker, call):

        async def call_and_keep(name: str, engine: str, prompt: Prompt) -> JobResult:
            jobs.append(job := await call(name, engine, prompt))
            return job

        plan = await order_items(repo.git, run, plan, tasks, worker, call_and_keep, done)
    known = [f"given before, and not run again: {one}" for one in plan.listed if one not in tasks]
    notices = (*run.notices, *await warnings_of(run), *plan.notices, *known[:_MAX_NAMED])
    standings = {one: item.status.standing for one, item in runs.items()}
    return OrderPreview(evolve(plan, notices=notices), tasks, standings, run.id, jobs)


async def submit_previewed(
    repo: Repository, here: Git, text: str, like: Request, shown: OrderPreview
) -> Submitted:
    """Start a new backlog in the order that its preview has shown, and call no planner again.

    A driver keeps a planned order that its backlog has recorded. So the preview's order is recorded
    before any driver can start, together with the planner's calls, whose cost then counts.
    """
    assert shown.plan.order
    like = replace(like, options={**like.options, ORDER: shown.plan.order})
    request, name = request_of(text, like, "the backlog"), shown.backlog
    drafted = await draft(repo, here, request, name)
    listed, _ = await read_file_of(repo, drafted.run, request)
    if listed.places().keys() != shown.plan.places().keys():
        raise UsageError("the items are not those that were ordered", hint="Order them again.")
    async with run_lock(repo, name) as is_locked:
        if not is_locked or await taken_ids(repo, [name]):
            raise UsageError(f"this list was given before, as {name}", hint="Go on with that one.")
        journal = await drafted.submit()
        steps: list[StepResult] = [*shown.jobs, evolve(shown.plan, request=listed.request)]
        for number, step in enumerate(steps):
            key = key_of("preview", number)
            await journal.record(Record(key=key, attempt=journal.run.attempt, outcome=step))
    notices, _ = await _hand_to_daemon(journal)
    return _submitted(name, listed, listed.places(), notices)
