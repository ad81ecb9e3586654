"""Which chunk waits for which, and which share a lane. One plan always gives one answer."""

from collections import Counter
from dataclasses import dataclass
from itertools import pairwise

import networkx as nx

from cyberined.model.plan import Plan
from cyberined.model.settings import GroupBy
from cyberined.planning.overlaps import overlaps

Edge = tuple[str, str]
Lanes = tuple[tuple[str, ...], ...]


@dataclass(frozen=True)
class Ordering:
    chunks: tuple[str, ...]
    """Prerequisites first, and otherwise as in the plan. Every edge points forward in this."""
    dependencies: tuple[Edge, ...]
    overlaps: tuple[Edge, ...]

    def graph(self, *edges: Edge) -> "nx.DiGraph[str]":
        graph: nx.DiGraph[str] = nx.DiGraph()
        graph.add_nodes_from(self.chunks)
        graph.add_edges_from(edges)
        return graph


def order(plan: Plan) -> Ordering:
    position = {chunk.id: number for number, chunk in enumerate(plan.chunks)}
    dependencies = tuple((first, chunk.id) for chunk in plan.chunks for first in chunk.depends_on)
    graph = Ordering(tuple(position), (), ()).graph(*dependencies)
    chunks = tuple(nx.lexicographical_topological_sort(graph, key=position.__getitem__))
    owned = [(name, plan.chunks[position[name]].owns_files) for name in chunks]
    return Ordering(chunks, dependencies, tuple(overlaps(owned)))


def group(ordering: Ordering, group_by: GroupBy, max_lane_size: int | None) -> Lanes:
    both = (*ordering.dependencies, *ordering.overlaps)
    if group_by == "auto":
        links = _chain_links(ordering.graph(*both))
    else:
        links = {"files": ordering.overlaps, "deps": ordering.dependencies, "both": both}[group_by]
    rank = {chunk: number for number, chunk in enumerate(ordering.chunks)}
    lanes = []
    for component in nx.weakly_connected_components(ordering.graph(*links)):
        lane = sorted(component, key=rank.__getitem__)
        size = max_lane_size or len(lane)
        lanes += [tuple(lane[first : first + size]) for first in range(0, len(lane), size)]
    return tuple(sorted(lanes, key=lambda lane: rank[lane[0]]))


def lane_edges(lanes: Lanes) -> tuple[Edge, ...]:
    return tuple(edge for lane in lanes for edge in pairwise(lane))


def _chain_links(graph: "nx.DiGraph[str]") -> tuple[Edge, ...]:
    """The edges where the work neither fans out nor joins: a shared lane costs no time there."""
    # `nx.transitive_reduction` searches the graph anew from each node, which takes cubic time.
    rank = {chunk: number for number, chunk in enumerate(graph)}
    ancestors: dict[str, int] = {}
    direct: list[Edge] = []
    for chunk in graph:
        ancestors[chunk] = 0
        for first in sorted(graph.predecessors(chunk), key=rank.__getitem__, reverse=True):
            if not ancestors[chunk] >> rank[first] & 1:
                direct.append((first, chunk))
                ancestors[chunk] |= ancestors[first] | 1 << rank[first]
    fan_out, fan_in = Counter(a for a, _ in direct), Counter(b for _, b in direct)
    return tuple((a, b) for a, b in direct if fan_out[a] == fan_in[b] == 1)
