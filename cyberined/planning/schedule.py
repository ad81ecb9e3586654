"""Which chunks to start now.

The cap counts chunks at work, not lanes begun. A lane that waits for another so holds no slot, and
no plan can deadlock.
"""

import heapq
from graphlib import TopologicalSorter

from cyberined.planning.lanes import Lanes, Ordering, lane_edges


class Schedule:
    def __init__(self, ordering: Ordering, lanes: Lanes, cap: int) -> None:
        needed = ordering.graph(*ordering.dependencies, *lane_edges(lanes))
        graph = ordering.graph(*needed.edges, *ordering.overlaps)
        self.needs = {chunk: list(needed.predecessors(chunk)) for chunk in ordering.chunks}
        """The chunks without whose success this one is skipped."""
        self.follows = {chunk: list(graph.predecessors(chunk)) for chunk in ordering.chunks}
        """The chunks that must have ended first: those above, and those that share its files."""
        path_length: dict[str, int] = {}
        for chunk in reversed(ordering.chunks):
            path_length[chunk] = 1 + max(map(path_length.__getitem__, graph[chunk]), default=0)
        # The longest remaining path goes first, as it decides when the whole is done.
        self._priority = {
            chunk: (-path_length[chunk], -graph.out_degree(chunk), rank)
            for rank, chunk in enumerate(ordering.chunks)
        }
        self._sorter = TopologicalSorter(self.follows)
        self._sorter.prepare()
        self._ready: list[tuple[tuple[int, int, int], str]] = []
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
