import random
from itertools import combinations

import networkx as nx

from cyberined.web.graph_layout import NODE_WIDTH, Edge, lay_out


def random_graph(seed):
    chance = random.Random(seed)
    names = [f"n{number}" for number in range(chance.choice([1, 2, 5, 8, 20, 40]))]
    density = chance.choice([0.03, 0.1, 0.3, 1])
    pairs = [pair for pair in combinations(names, 2) if chance.random() < density]
    chance.shuffle(names)
    edges = [Edge(*pair, chance.choice(["", "follows"])) for pair in pairs]
    return {name: chance.randrange(40, 150) for name in names}, edges


def followed_edges(part):
    """Read the edges off the drawing, as an eye does: from a node down the lines to others."""
    tops = {(box.x + NODE_WIDTH // 2, box.y): name for name, box in part.boxes.items()}
    for name, box in part.boxes.items():
        points = [(box.x + NODE_WIDTH // 2, box.y + box.height)]
        for point in points:
            for line in (one for one in part.lines if (one.x1, one.y1) == point):
                if line.passes:
                    points.append((line.x2, line.y2 + line.passes))
                else:
                    yield Edge(name, tops[line.x2, line.y2], line.kind)


def test_nothing_overlaps_and_the_lines_are_the_edges_that_no_others_imply():
    for seed in range(150):
        heights, edges = random_graph(seed)
        parts = lay_out(heights, edges)

        assert sorted(name for part in parts for name in part.boxes) == sorted(heights), seed
        direct = nx.transitive_reduction(nx.DiGraph([edge[:2] for edge in edges])).edges
        drawn = [edge for part in parts for edge in followed_edges(part)]
        assert sorted(drawn) == sorted(edge for edge in edges if edge[:2] in direct), seed
        for part in parts:
            assert all(box.height >= heights[name] for name, box in part.boxes.items()), seed
            areas = [(x, y, x + NODE_WIDTH, y + height) for x, y, height in part.boxes.values()]
            assert not any(overlap(*pair) for pair in combinations(areas, 2)), seed
            for _, x1, y1, x2, y2, passes in part.lines:
                curve = min(x1, x2), y1, max(x1, x2), y2
                lane = x2 - 5, y2, x2 + 5, y2 + passes
                assert not any(overlap(curve, one) or overlap(lane, one) for one in areas), seed
                assert 0 <= x2 <= part.width, seed
            for left, top, right, bottom in areas:
                assert 0 <= left < right <= part.width, seed
                assert 0 <= top < bottom <= part.height, seed


def overlap(one, other):
    return all(one[axis] < other[axis + 2] and other[axis] < one[axis + 2] for axis in (0, 1))
