"""The index of globs against comparing every pair."""

import random
from itertools import combinations

import networkx as nx
import pytest

from cyberined.planning.overlaps import overlaps
from tests.pure.test_globs import PIECES, can_overlap


def drawn(draw):
    pieces = [*PIECES, "ba", "a*b", "*a*", "**b", "a?", "é*", "\\*", "a\\[", "c", "abc"]
    return "/".join(draw.choices(pieces, k=draw.randint(1, 4)))


def test_two_chunks_overlap_if_and_only_if_their_globs_can():
    draw = random.Random(1)
    for one, other in ((drawn(draw), drawn(draw)) for _ in range(3000)):
        found = bool(list(overlaps([("one", [one]), ("other", [other])])))
        assert found == can_overlap(one, other), (one, other)


@pytest.mark.parametrize("seed", range(10))
def test_a_plan_gets_the_fewest_edges_that_order_all_overlaps(seed):
    draw = random.Random(seed)
    owned = [(str(number), [drawn(draw), drawn(draw)]) for number in range(25)]
    every_pair = nx.DiGraph(
        (first, then)
        for (first, ours), (then, theirs) in combinations(owned, 2)
        if any(can_overlap(one, other) for one in ours for other in theirs)
    )

    assert sorted(overlaps(owned)) == sorted(nx.transitive_reduction(every_pair).edges)
