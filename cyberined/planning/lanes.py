"""Which chunk waits for which, and which share a lane. One plan always gives one answer."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise

import networkx as nx

from cyberined.model.globs import can_overlap, literal_prefix
from cyberined.model.plan import Plan
from cyberined.model.settings import GroupBy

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
    return Ordering(chunks, dependencies, tuple(dict.fromkeys(_overlaps(owned))))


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
    direct = nx.transitive_reduction(graph)
    return tuple(
        (a, b) for a, b in direct.edges if direct.out_degree(a) == direct.in_degree(b) == 1
    )


def _overlaps(owned: Sequence[tuple[str, Sequence[str]]]) -> Iterator[Edge]:
    rivals = _rival_globs({glob for _, globs in owned for glob in globs})
    # The owners of one glob form a chain, so waiting for its latest is waiting for them all.
    latest_owner: dict[str, str] = {}
    for chunk, globs in owned:
        for glob in globs:
            yield from ((latest_owner[g], chunk) for g in rivals[glob] if g in latest_owner)
        latest_owner |= dict.fromkeys(globs, chunk)


def _rival_globs(globs: set[str]) -> dict[str, list[str]]:
    """Two globs can only meet if the fixed start of one begins the other's, and those sort near."""
    by_prefix = sorted((literal_prefix(glob), glob) for glob in globs)
    rivals = {glob: [glob] for glob in globs}
    for at, (prefix, glob) in enumerate(by_prefix):
        for other_prefix, other in map(by_prefix.__getitem__, range(at + 1, len(by_prefix))):
            if not other_prefix.startswith(prefix):
                break
            if can_overlap(glob, other):
                rivals[glob].append(other)
                rivals[other].append(glob)
    return rivals
