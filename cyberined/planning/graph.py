"""The graph of what must come before what, among a swarm's chunks or a backlog's items."""

from collections.abc import Hashable, Iterable, Sequence
from typing import TypeVar

N = TypeVar("N", bound=Hashable)


class CycleError(Exception):
    pass


def prerequisites_first(nodes: Sequence[N], edges: Iterable[tuple[N, N]]) -> list[N]:
    """Sort so that every edge points forward, and otherwise keep the order that is given."""
    position, edges = {node: number for number, node in enumerate(nodes)}, list(edges)
    if all(position[first] < position[then] for first, then in edges):
        return list(nodes)
    import networkx  # slow to import, and most plans are written in order

    graph: networkx.DiGraph[N] = networkx.DiGraph(edges)
    graph.add_nodes_from(nodes)
    try:
        return list(networkx.lexicographical_topological_sort(graph, position.__getitem__))
    except networkx.NetworkXUnfeasible:
        cycle = " after ".join(str(edge[0]) for edge in reversed(networkx.find_cycle(graph)))
        raise CycleError(cycle) from None


def by_urgency(nodes: Sequence[N], edges: Iterable[tuple[N, N]]) -> dict[N, int]:
    """Rank sorted nodes. The longest remaining path goes first, as it decides when all is done."""
    later: dict[N, set[N]] = {node: set() for node in nodes}
    for first, then in edges:
        later[first].add(then)
    length: dict[N, int] = {}
    for node in reversed(nodes):
        length[node] = 1 + max(map(length.__getitem__, later[node]), default=0)
    ranked = sorted(nodes, key=lambda node: (-length[node], -len(later[node])))
    return {node: rank for rank, node in enumerate(ranked)}
