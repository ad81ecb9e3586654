"""Laying a graph out from top to bottom, so that no edge runs behind a node.

The nodes stand in rows, each below all that it depends on. An edge curves only in the gap between
two rows. Where it passes a row, it runs straight down a narrow lane that is kept free for it.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from math import isqrt
from statistics import fmean
from typing import NamedTuple

from cyberined.model.graph import prerequisites_first

NODE_WIDTH = 204
_SPACING = 14
_ROW_GAP = 40
_MIN_NODES_IN_A_ROW = 4


class Edge(NamedTuple):
    start: str
    end: str
    kind: str = ""


class Box(NamedTuple):
    x: int
    y: int
    height: int


class Line(NamedTuple):
    """The part of an edge that crosses one gap, and then ends at a node or passes the next row."""

    kind: str
    x1: int
    y1: int
    x2: int
    y2: int
    passes: int
    """The height of the row that it passes, or 0."""


class Layout(NamedTuple):
    boxes: dict[str, Box]
    """Row by row, from left to right."""
    lines: list[Line]
    width: int
    height: int


class _Slot(NamedTuple):
    """A place in a row: a node's, or the lane that the edges of one kind from a node share."""

    row: int
    node: str
    lane: str | None = None

    @property
    def width(self) -> int:
        return NODE_WIDTH if self.lane is None else 0


def lay_out(heights: Mapping[str, int], edges: Sequence[Edge]) -> list[Layout]:
    """Lay each connected part of a graph out. `heights` has the least height of each node."""
    nodes = prerequisites_first(list(heights), (edge[:2] for edge in edges))
    into = _direct_edges(nodes, edges)
    return [_lay_out_part(part, into, heights) for part in _connected_parts(nodes, into)]


def _direct_edges(nodes: Sequence[str], edges: Iterable[Edge]) -> dict[str, list[Edge]]:
    """List the edges that end at each node, but for those that other edges imply."""
    place = {node: number for number, node in enumerate(nodes)}
    into: dict[str, list[Edge]] = {node: [] for node in nodes}
    ancestors = dict.fromkeys(nodes, 0)  # as sets of bits, one for each place
    for edge in sorted(edges, key=lambda edge: (place[edge.end], -place[edge.start])):
        if not ancestors[edge.end] >> place[edge.start] & 1:
            ancestors[edge.end] |= ancestors[edge.start] | 1 << place[edge.start]
            into[edge.end].append(edge)
    return into


def _connected_parts(nodes: Sequence[str], into: Mapping[str, list[Edge]]) -> list[list[str]]:
    """Group the nodes that edges connect. Those that have no edge come last."""
    leader = {node: node for node in nodes}

    def leader_of(node: str) -> str:
        while leader[node] != node:
            leader[node] = leader[leader[node]]
            node = leader[node]
        return node

    for node in nodes:
        for edge in into[node]:
            leader[leader_of(node)] = leader_of(edge.start)
    parts = defaultdict[str, list[str]](list)
    for node in nodes:
        parts[leader_of(node)].append(node)
    return sorted(parts.values(), key=lambda part: len(part) == 1)


def _lay_out_part(
    nodes: Sequence[str], into: Mapping[str, list[Edge]], heights: Mapping[str, int]
) -> Layout:
    slots = _slots_of(nodes, into)
    links = _links(slots, (edge for node in nodes for edge in into[node]))
    rows: list[list[_Slot]] = [[] for _ in range(1 + max(one.row for one in slots.values()))]
    for slot in dict.fromkeys((*slots.values(), *(lower for _, lower in links))):
        rows[slot.row].append(slot)
    x = _centres(rows, links)
    boxes, tops, bottoms = dict[str, Box](), list[int](), list[int]()
    for row in rows:
        in_row = [slot for slot in row if slot.lane is None]
        top = bottoms[-1] + _ROW_GAP if bottoms else 0
        height = max(heights[slot.node] for slot in in_row)
        boxes |= {slot.node: Box(x[slot] - NODE_WIDTH // 2, top, height) for slot in in_row}
        tops.append(top)
        bottoms.append(top + height)
    lines = []
    for (upper, lower), kind in links.items():
        passes = 0 if lower.lane is None else bottoms[lower.row] - tops[lower.row]
        lines.append(Line(kind, x[upper], bottoms[upper.row], x[lower], tops[lower.row], passes))
    return Layout(boxes, lines, max(x[slot] + slot.width // 2 for slot in x), bottoms[-1])


def _slots_of(nodes: Sequence[str], into: Mapping[str, list[Edge]]) -> dict[str, _Slot]:
    """Put each node in the first row that is below all that it depends on, and has room."""
    room = max(_MIN_NODES_IN_A_ROW, isqrt(len(nodes)))
    slots, taken = dict[str, _Slot](), Counter[int]()
    for node in nodes:
        row = max((slots[edge.start].row + 1 for edge in into[node]), default=0)
        while taken[row] == room:
            row += 1
        slots[node] = _Slot(row, node)
        taken[row] += 1
    return slots


def _links(slots: Mapping[str, _Slot], edges: Iterable[Edge]) -> dict[tuple[_Slot, _Slot], str]:
    """Cut the edges into links from a slot to one in the next row, each with its edge's kind."""
    links = {}
    for edge in edges:
        start, lower = slots[edge.start], slots[edge.end]
        while lower != start:
            row = lower.row - 1
            upper = start if row == start.row else _Slot(row, edge.start, edge.kind)
            links[upper, lower] = edge.kind
            lower = upper
    return links


def _centres(rows: list[list[_Slot]], links: Iterable[tuple[_Slot, _Slot]]) -> dict[_Slot, int]:
    """Sort the rows and place their slots, each near those that it is linked to."""
    above, below = defaultdict[_Slot, list[_Slot]](list), defaultdict[_Slot, list[_Slot]](list)
    for upper, lower in links:
        above[lower].append(upper)
        below[upper].append(lower)
    x = {slot: 0.0 for row in rows for slot in row}
    for neighbours, sweep in ((above, rows), (below, rows[::-1])) * 2 + ((above, rows),):
        for row in sweep:
            wanted = {one: fmean([x[other] for other in neighbours[one] or [one]]) for one in row}
            row.sort(key=wanted.__getitem__)
            x |= _spread(row, wanted)
    left = min(x[slot] - slot.width / 2 for slot in x)
    return {slot: round(x[slot] - left) for slot in x}


def _spread(row: Sequence[_Slot], wanted: Mapping[_Slot, float]) -> dict[_Slot, float]:
    """Place a row's slots as near to where they are wanted as they can be with no overlap.

    Slots that would overlap are pushed together into a group, which moves by their mean shift.
    """
    packed, end = dict[_Slot, float](), 0
    groups: list[tuple[float, int]] = []  # the mean shift, and the number of slots
    for slot in row:
        packed[slot], end = end + slot.width / 2, end + slot.width + _SPACING
        shift, size = wanted[slot] - packed[slot], 1
        while groups and groups[-1][0] > shift:
            other, more = groups.pop()
            shift, size = (shift * size + other * more) / (size + more), size + more
        groups.append((shift, size))
    shifts = (shift for shift, size in groups for _ in range(size))
    return {slot: packed[slot] + shift for slot, shift in zip(row, shifts, strict=True)}
