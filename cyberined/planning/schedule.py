"""Ordering a plan's chunks, grouping them into lanes, and deciding which starts next."""

import heapq
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from graphlib import TopologicalSorter
from itertools import pairwise

from cyberined.model.graph import by_urgency, prerequisites_first
from cyberined.model.plan import Plan
from cyberined.model.settings import GroupBy
from cyberined.planning.overlaps import overlaps

Edge = tuple[str, str]
Lanes = tuple[tuple[str, ...], ...]
Graph = dict[str, list[str]]
"""For each chunk, the chunks that come directly before it."""


@dataclass(frozen=True)
class Ordering:
    chunks: tuple[str, ...]
    """Prerequisites first, and otherwise as in the plan. Every edge points forward in this."""
    dependencies: tuple[Edge, ...]
    overlaps: tuple[Edge, ...]


def _graph(chunks: Iterable[str], *edges: Edge) -> Graph:
    graph: Graph = {chunk: [] for chunk in chunks}
    for first, then in dict.fromkeys(edges):
        graph[then].append(first)
    return graph


def order(plan: Plan) -> Ordering:
    by_id = {chunk.id: chunk for chunk in plan.chunks}
    dependencies = tuple((first, chunk.id) for chunk in plan.chunks for first in chunk.depends_on)
    chunks = [by_id[name] for name in prerequisites_first(list(by_id), dependencies)]
    shared = overlaps([(chunk.id, chunk.owns_files) for chunk in chunks])
    return Ordering(tuple(chunk.id for chunk in chunks), dependencies, tuple(shared))


def group(ordering: Ordering, group_by: GroupBy, max_lane_size: int | None) -> Lanes:
    """Put linked chunks into one lane, and cut the lanes that are too long."""
    both = (*ordering.dependencies, *ordering.overlaps)
    if group_by == "auto":
        links = _chain_links(_graph(ordering.chunks, *both))
    else:
        links = {"files": ordering.overlaps, "deps": ordering.dependencies, "both": both}[group_by]
    linked = {chunk: [chunk] for chunk in ordering.chunks}
    for edge in links:
        smaller, larger = sorted((linked[chunk] for chunk in edge), key=len)
        if smaller is not larger:
            larger += smaller
            linked |= dict.fromkeys(smaller, larger)
    rank = {chunk: number for number, chunk in enumerate(ordering.chunks)}
    lanes = []
    for component in {members[0]: members for members in linked.values()}.values():
        lane = sorted(component, key=rank.__getitem__)
        size = max_lane_size or len(lane)
        lanes += [tuple(lane[first : first + size]) for first in range(0, len(lane), size)]
    return tuple(sorted(lanes, key=lambda lane: rank[lane[0]]))


def _chain_links(graph: Graph) -> tuple[Edge, ...]:
    """Find the edges where work neither fans out nor joins, so a shared lane costs no time."""
    # A transitive reduction, with bit sets: a search from each node would take cubic time.
    rank = {chunk: number for number, chunk in enumerate(graph)}
    ancestors: dict[str, int] = {}
    direct: list[Edge] = []
    for chunk in graph:
        ancestors[chunk] = 0
        for first in sorted(graph[chunk], key=rank.__getitem__, reverse=True):
            if not ancestors[chunk] >> rank[first] & 1:
                direct.append((first, chunk))
                ancestors[chunk] |= ancestors[first] | 1 << rank[first]
    fan_out, fan_in = Counter(a for a, _ in direct), Counter(b for _, b in direct)
    return tuple((a, b) for a, b in direct if fan_out[a] == fan_in[b] == 1)


class Schedule:
    """Says which chunks may start, as others finish, with at most `cap` at work."""

    def __init__(self, ordering: Ordering, lanes: Lanes, cap: int) -> None:
        needed = (*ordering.dependencies, *(edge for lane in lanes for edge in pairwise(lane)))
        self.needs = _graph(ordering.chunks, *needed)
        """The chunks without whose success this one is skipped."""
        self.follows = _graph(ordering.chunks, *needed, *ordering.overlaps)
        """The chunks that must have ended first: those that it needs, or shares files with."""
        self._priority = by_urgency(ordering.chunks, (*needed, *ordering.overlaps))
        self._sorter = TopologicalSorter(self.follows)
        self._sorter.prepare()
        self._ready: list[tuple[int, str]] = []
        self._free_slots = cap

    @property
    def done(self) -> bool:
        return not self._sorter.is_active()

    def start(self) -> list[str]:
        for chunk in self._sorter.get_ready():
            heapq.heappush(self._ready, (self._priority[chunk], chunk))
        starting = min(self._free_slots, len(self._ready))
        self._free_slots -= starting
        return [heapq.heappop(self._ready)[1] for _ in range(starting)]

    def finish(self, chunk: str) -> None:
        self._free_slots += 1
        self._sorter.done(chunk)
