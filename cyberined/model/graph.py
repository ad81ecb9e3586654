"""The graph of what must come before what, among chunks, items or a task file's tasks."""

from collections.abc import Hashable, Iterable, Sequence
from graphlib import TopologicalSorter
from heapq import heappop, heappush
from typing import TypeVar

N = TypeVar("N", bound=Hashable)


def prerequisites_first(nodes: Sequence[N], edges: Iterable[tuple[N, N]]) -> list[N]:
    """Sort so that every edge points forward, and otherwise keep the order that is given.

    Raise graphlib's `CycleError` if there is no such order.
    """
    position = {node: number for number, node in enumerate(nodes)}
    sorter = TopologicalSorter[N](dict.fromkeys(nodes, ()))
    for first, then in edges:
        sorter.add(then, first)
    sorter.prepare()
    ready, order = list[int](), list[N]()
    while sorter.is_active():
        for node in sorter.get_ready():
            heappush(ready, position[node])
        order.append(nodes[heappop(ready)])
        sorter.done(order[-1])
    return order


def by_urgency(nodes: Sequence[N], edges: Iterable[tuple[N, N]]) -> dict[N, int]:
    """Rank nodes that are sorted already. The longest remaining path goes first.

    That path decides when all the work is done.
    """
    later: dict[N, set[N]] = {node: set() for node in nodes}
    for first, then in edges:
        later[first].add(then)
    length: dict[N, int] = {}
    for node in reversed(nodes):
        length[node] = 1 + max(map(length.__getitem__, later[node]), default=0)
    ranked = sorted(nodes, key=lambda node: (-length[node], -len(later[node])))
    return {node: rank for rank, node in enumerate(ranked)}
