"""Ordering a backlog's items: by what the user has written, and by a planning agent."""

from collections.abc import Collection, Mapping, Sequence
from graphlib import CycleError
from itertools import pairwise

from pydantic import BaseModel, ValidationError

from cyberined.git.command import Git
from cyberined.model.agent_answers import json_object_with
from cyberined.model.base import evolve
from cyberined.model.graph import by_urgency, prerequisites_first
from cyberined.model.items import BacklogPlan, PlannedItem
from cyberined.model.names import RunId
from cyberined.model.parsing import first_problem
from cyberined.model.run import Run
from cyberined.model.schemas import INTEGER, TEXT, list_of, strict_object
from cyberined.model.steps import JobResult
from cyberined.planning.planner import CallPlanner, NoAnswerError, planners, repository_overview
from cyberined.prompts import render
from cyberined.text import one_line, shortened
from cyberined.workers.base import Worker

_ITEMS_CHARACTERS = 200_000
_PROSE_CHARACTERS = 20_000
_MIN_ITEM_CHARACTERS = 100
_MAX_ITEMS = _ITEMS_CHARACTERS // _MIN_ITEM_CHARACTERS
_ENTRY = strict_object(item=INTEGER, after=list_of(INTEGER), apart=list_of(INTEGER), question=TEXT)
_SCHEMA = strict_object(items=list_of(_ENTRY))


class _Entry(BaseModel):
    item: int
    after: list[int] | None = None
    apart: list[int] | None = None
    question: str | None = None


class _Answer(BaseModel):
    items: list[_Entry]


async def order_items(
    git: Git,
    run: Run,
    plan: BacklogPlan,
    tasks: Mapping[RunId, str],
    worker: Worker,
    call: CallPlanner,
    done: Collection[RunId] = (),
) -> BacklogPlan:
    """Order a plan whose items have only the prerequisites that the user wrote."""
    settings, errors = run.config.settings, []
    if settings.order == "any":
        return evolve(plan, items=in_order(plan.items), order="any")
    is_worth_a_call = settings.order == "planned" and len(tasks.keys() - done) > 1
    if is_worth_a_call and len(plan.items) > _MAX_ITEMS:
        errors.append(f"no planner is asked about over {_MAX_ITEMS:,} items")
    elif is_worth_a_call:
        overview = await repository_overview(git, run.config.start, "\n".join(tasks.values()))
        room = _ITEMS_CHARACTERS // len(plan.items)
        prompt = render(
            "order",
            _SCHEMA,
            items=[(one, shortened(tasks[one.id], room), one.id in done) for one in plan.items],
            prose=shortened(plan.prose, _PROSE_CHARACTERS),
            **overview,
        )
        for planner in await planners(settings, worker):
            job = await call("order", planner, prompt)
            try:
                items = in_order(_as_answered(plan.items, job))
                return evolve(plan, items=items, order="planned", planner=job.engine)
            except CycleError as error:
                cycle = " after ".join(reversed(error.args[1]))
                errors.append(f"{planner} ordered them in a cycle, {one_line(cycle)}")
            except NoAnswerError as error:
                errors.append(f"{planner} gave no order: {one_line(str(error))}")
            if job.ok:  # the next planner is asked only if this one could not be called
                break
    return evolve(
        plan, items=as_listed(plan.items), order="list", fallback="; ".join(errors) or None
    )


def as_listed(items: Sequence[PlannedItem]) -> tuple[PlannedItem, ...]:
    """Have each item follow the one before it."""
    listed = in_order(items)
    chained = (evolve(then, follows=(first.id,)) for first, then in pairwise(listed))
    return in_order([*listed[:1], *chained])


def in_order(items: Sequence[PlannedItem]) -> tuple[PlannedItem, ...]:
    """Put each item after the items that it waits for, and rank it. May raise `CycleError`."""
    by_id = {one.id: one for one in items}
    edges = [(first, one.id) for one in items for first in (*one.after, *one.follows)]
    ids = prerequisites_first(list(by_id), edges)
    rank = by_urgency(ids, edges)
    return tuple(evolve(by_id[one], rank=rank[one]) for one in ids)


def _as_answered(items: Sequence[PlannedItem], job: JobResult) -> list[PlannedItem]:
    if job.failure:
        raise NoAnswerError(job.failure.detail)
    try:
        entries = _Answer.model_validate(json_object_with("items", job.answer) or {}).items
    except ValidationError as error:
        raise NoAnswerError(first_problem(error)) from None
    ids, planned = dict(enumerate((one.id for one in items), 1)), {one.id: one for one in items}
    pairs = []
    for entry in entries:
        named = (entry.item, *(entry.after or ()), *(entry.apart or ()))
        if unknown := [number for number in named if number not in ids]:
            raise NoAnswerError(f"there is no item {unknown[0]}")
        own = planned[ids[entry.item]]
        after = dict.fromkeys((*own.after, *map(ids.__getitem__, entry.after or ())))
        question = one_line(entry.question or "", 600) or own.question
        planned[own.id] = evolve(own, after=tuple(after), question=question)
        pairs += [(own.id, ids[other]) for other in entry.apart or () if other != entry.item]
    # Two items that are kept apart stay in the order that they have anyway, so no cycle arises.
    place = {one.id: number for number, one in enumerate(in_order(list(planned.values())))}
    for first, then in (sorted(pair, key=place.__getitem__) for pair in pairs):
        if first not in (*planned[then].after, *planned[then].follows):
            planned[then] = evolve(planned[then], follows=(*planned[then].follows, first))
    return list(planned.values())
