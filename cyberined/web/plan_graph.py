"""Showing a swarm's chunks or a backlog's items: as a graph, and by what holds each chain."""

import re
from collections import Counter
from collections.abc import Collection, Sequence
from pathlib import Path
from textwrap import wrap
from typing import NamedTuple
from urllib.parse import urlencode

from cyberined.api.client import ItemSummary, RunReport
from cyberined.model.plan import Plan
from cyberined.model.states import NEEDS_THE_USER
from cyberined.model.steps import ChunkResult
from cyberined.web.graph_layout import NODE_WIDTH, Edge, Layout, lay_out
from cyberined.web.rendering import visible
from cyberined.web.repositories import run_path

_MAX_ITEMS_DRAWN = 500
_DONE = ("landed", "no changes")
# These follow the sizes in graph.css. The page may have no inline style, so only the server can
# place a node, and it has to estimate how the browser will wrap the text.
_PADDING, _LINE_HEIGHT, _LINE_LETTERS = 16, 18, 25
_WIDE = re.compile(r"[mwA-Z@%&]|[^\x00-\u024f]")


class Node(NamedTuple):
    title: str
    state: str
    status: str
    """The line below the title."""
    path: str = ""
    """The address that it leads to."""
    detail: str | None = None

    @property
    def height(self) -> int:
        texts = (_WIDE.sub("nn", visible(text)) for text in (self.title, self.status))
        return _PADDING + _LINE_HEIGHT * sum(len(wrap(text, _LINE_LETTERS)) for text in texts)


class Graph(NamedTuple):
    nodes: dict[str, Node]
    parts: list[Layout]
    node_width: int = NODE_WIDTH

    @classmethod
    def of(cls, nodes: dict[str, Node], edges: Sequence[Edge]) -> "Graph":
        return cls(nodes, lay_out({name: node.height for name, node in nodes.items()}, edges))


class Hold(NamedTuple):
    """An item that needs the user, or that others wait for, directly or through further items."""

    item: ItemSummary
    waiting: list[str]


class Backlog(NamedTuple):
    items: dict[str, ItemSummary]
    numbers: dict[str, int]
    """Each item's place in the order, from 1."""
    graph: Graph | None
    """None if no item comes after another, or if there are too many to draw."""
    holds: list[Hold]
    standings: list[tuple[str, int]]
    """How many items have each standing, with those that are done first."""

    def cause_of(self, item: ItemSummary) -> str:
        """Say why an item is at rest, and name other items by their numbers, as the page does."""
        cause = item.cause or ""
        for other in self.numbers.keys() & set(item.waits_for):
            cause = cause.replace(other, f"item {self.numbers[other]}")
        return cause


def plan_values(root: Path, run: RunReport, at_work: Collection[str | None]) -> dict[str, object]:
    """Make the `graph` of a swarm, and the `backlog`, for the templates of those names."""
    return {
        "graph": run.plan and _graph_of_chunks(root, run, run.plan.plan, at_work),
        "backlog": backlog_of(run.items, root),
    }


def _graph_of_chunks(
    root: Path, run: RunReport, plan: Plan, at_work: Collection[str | None]
) -> Graph:
    results, nodes = {result.id: result for result in run.chunks}, {}
    for chunk in plan.chunks:
        result = results.get(chunk.id)
        state = "working" if chunk.id in at_work else _state_of_chunk(run, result)
        state = "taken over" if chunk.id in run.replaced_chunks else state
        has_diff = result and result.commit
        query = {"tab": "changes", "name": chunk.id} if has_diff else {"tab": "conversation"}
        path = f"{run_path(root, run.id)}?{urlencode(query)}"
        detail = result.detail if result else None
        nodes[chunk.id] = Node(chunk.heading, state, f"{state} · {chunk.id}", path, detail)
    edges = [Edge(other, chunk.id) for chunk in plan.chunks for other in chunk.depends_on]
    return Graph.of(nodes, edges)


def _state_of_chunk(run: RunReport, result: ChunkResult | None) -> str:
    if result and result.question:
        return "question"
    if result and result.status != "skipped":
        return result.status
    # A chunk that was skipped for want of another's work starts once the question is answered.
    if run.question or (run.active and not run.result):
        return "waiting"
    return result.status if result else "not started"


def backlog_of(items: Sequence[ItemSummary], root: Path | None) -> Backlog:
    """Arrange items that are in their order. With no `root` they are a preview, with no runs."""
    numbers = {item.id: number for number, item in enumerate(items, 1)}
    standings = Counter[str](item.standing for item in items).items()
    return Backlog(
        {item.id: item for item in items},
        numbers,
        _graph_of_items(items, root) if len(items) <= _MAX_ITEMS_DRAWN else None,
        _holds(items),
        sorted(standings, key=lambda one: (one[0] not in _DONE, one[0] == "waiting", one[0])),
    )


def _graph_of_items(items: Sequence[ItemSummary], root: Path | None) -> Graph | None:
    nodes = {}
    for number, item in enumerate(items, 1):
        title = f"{number}. {item.title}"
        if root:
            path = run_path(root, item.id)
            nodes[item.id] = Node(title, item.standing, item.standing, path, item.cause)
        else:
            state = "question" if item.planner_question else ""
            nodes[item.id] = Node(title, state, state, detail=item.planner_question)
    edges = [
        Edge(other, item.id, kind)
        for item in items
        for kind, others in (("", item.builds_on), ("follows", item.follows))
        for other in others
        if other in nodes
    ]
    return Graph.of(nodes, edges) if edges else None


def _holds(items: Sequence[ItemSummary]) -> list[Hold]:
    """Trace each waiting item back to the items at the start of its chains."""
    holds, causes = dict[str, Hold](), dict[str, set[str]]()
    for item in items:
        if item.waits_for:
            others = (*item.waits_for, *item.stands_on)
            causes[item.id] = {cause for other in others for cause in causes.get(other, ())}
            for cause in causes[item.id]:
                holds[cause].waiting.append(item.id)
        elif item.standing not in _DONE:
            holds[item.id], causes[item.id] = Hold(item, []), {item.id}
    return sorted(
        (hold for hold in holds.values() if hold.waiting or hold.item.standing in NEEDS_THE_USER),
        key=lambda hold: (hold.item.standing not in NEEDS_THE_USER, -len(hold.waiting)),
    )
