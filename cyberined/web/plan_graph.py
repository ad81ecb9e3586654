"""Laying a swarm's plan out as a graph: each chunk stands right of all that it depends on."""

from collections import defaultdict
from collections.abc import Collection
from graphlib import TopologicalSorter
from statistics import fmean
from typing import NamedTuple

from cyberined.api.client import RunReport
from cyberined.model.plan import Chunk, Plan
from cyberined.model.steps import ChunkResult

_WIDTH, _HEIGHT = 196, 56
_ACROSS, _DOWN = _WIDTH + 44, _HEIGHT + 14


class Node(NamedTuple):
    chunk: Chunk
    state: str
    result: ChunkResult | None
    x: int
    y: int


class Graph(NamedTuple):
    nodes: list[Node]
    edges: list[str]
    """As the data of SVG paths."""
    width: int
    height: int
    node_width: int = _WIDTH
    node_height: int = _HEIGHT


def graph_of(plan: Plan, run: RunReport, at_work: Collection[str | None]) -> Graph:
    needs = {chunk.id: chunk.depends_on for chunk in plan.chunks}
    depth: dict[str, int] = {}
    for name in TopologicalSorter(needs).static_order():
        depth[name] = max((depth[other] + 1 for other in needs[name]), default=0)
    columns = defaultdict[int, list[Chunk]](list)
    for chunk in plan.chunks:
        columns[depth[chunk.id]].append(chunk)
    results, nodes = {result.id: result for result in run.chunks}, dict[str, Node]()
    for number, column in sorted(columns.items()):
        # Near what it depends on, so that few edges cross.
        column.sort(key=lambda one: fmean([nodes[other].y for other in one.depends_on] or [0]))
        for row, chunk in enumerate(column):
            result = results.get(chunk.id)
            state: str = result.status if result else "waiting" if run.active else "not started"
            state = "working" if chunk.id in at_work else state
            nodes[chunk.id] = Node(chunk, state, result, 1 + number * _ACROSS, 1 + row * _DOWN)
    edges = [_edge(nodes[other], nodes[name]) for name in needs for other in needs[name]]
    right, bottom = max(one.x for one in nodes.values()), max(one.y for one in nodes.values())
    return Graph(list(nodes.values()), edges, right + _WIDTH + 1, bottom + _HEIGHT + 1)


def _edge(start: Node, end: Node) -> str:
    x1, y1, x2, y2 = start.x + _WIDTH, start.y + _HEIGHT // 2, end.x, end.y + _HEIGHT // 2
    return f"M{x1},{y1} C{x1 + 24},{y1} {x2 - 30},{y2} {x2 - 6},{y2} H{x2}"
