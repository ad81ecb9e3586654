"""Over random plans and all settings: the lane rules and the cap hold, and nothing deadlocks."""

from itertools import combinations

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from cyberined.model.plan import Plan
from cyberined.planning.planner import split
from cyberined.planning.schedule import Schedule, group, order
from tests.project import chunk

# Each glob with files that it matches, so that overlap is known without the code under test.
FILES = {
    "a/x.py": {"a/x.py"},
    "a/y.md": {"a/y.md"},
    "b/x.py": {"b/x.py"},
    "c.txt": {"c.txt"},
    "d.txt": {"d.txt"},
    "a": {"a/x.py", "a/y.md"},
    "a/**": {"a/x.py", "a/y.md"},
    "**/*.py": {"a/x.py", "b/x.py"},
    "*.txt": {"c.txt", "d.txt"},
}


@st.composite
def plans(draw):
    names = [f"c{number}" for number in range(draw(st.integers(1, 12)))]
    chunks = []
    for number, name in enumerate(names):
        owns = draw(
            st.lists(st.sampled_from([*FILES, *[f"own/{name}"] * 9]), min_size=1, max_size=2)
        )
        after = draw(st.lists(st.sampled_from(names[:number]), max_size=3)) if number else []
        chunks.append(chunk(name, *owns, after=after))
    return Plan.model_validate({"chunks": draw(st.permutations(chunks))})


def files_of(one):
    return {path for glob in one.owns_files for path in FILES.get(glob, {glob})}


@settings(max_examples=400)
@given(
    plans(),
    st.sampled_from(["auto", "files", "deps", "both"]),
    st.integers(1, 5),
    st.none() | st.integers(1, 4),
    st.randoms(),
)
def test_the_rules_hold_whichever_chunk_ends_first(plan, group_by, cap, max_lane_size, random):
    lanes = group(order(plan), group_by, max_lane_size)
    schedule = Schedule(order(plan), lanes, cap)
    running, sees = [], {}

    while not schedule.done:
        for name in schedule.start():
            assert not set(schedule.follows[name]) & set(running)
            sees[name] = {seen for one in schedule.follows[name] for seen in (one, *sees[one])}
            running.append(name)
        assert 0 < len(running) <= cap
        assert all(len(set(lane) & set(running)) <= 1 for lane in lanes)
        schedule.finish(running.pop(random.randrange(len(running))))

    assert (
        sorted(sees)
        == sorted(name for lane in lanes for name in lane)
        == sorted(one.id for one in plan.chunks)
    )
    assert all(len(lane) <= (max_lane_size or 99) for lane in lanes)
    assert all(set(one.depends_on) <= sees[one.id] for one in plan.chunks)
    for one, other in combinations(plan.chunks, 2):
        if files_of(one) & files_of(other):
            assert one.id in sees[other.id] or other.id in sees[one.id]


@pytest.mark.parametrize(
    ("group_by", "lanes"),
    [
        ("auto", ["r", "ab", "c", "xy"]),
        ("deps", ["rabc", "x", "y"]),
        ("files", ["r", "a", "b", "c", "xy"]),
        ("both", ["rabc", "xy"]),
    ],
)
def test_group_by_picks_the_edges_that_join_a_lane(group_by, lanes):
    chunks = [chunk("r"), chunk("a", after="r"), chunk("b", after="ar"), chunk("c", after="r")]
    plan = Plan.model_validate({"chunks": [*chunks, chunk("x", "s/**"), chunk("y", "s/y")]})

    assert ["".join(lane) for lane in group(order(plan), group_by, None)] == lanes


def test_the_longest_remaining_path_starts_first():
    plan = Plan.model_validate({"chunks": [chunk("short"), chunk("a"), chunk("b", after="a")]})

    assert Schedule(order(plan), group(order(plan), "auto", None), cap=1).start() == ["a"]


@given(st.lists(st.integers(0, 10_000), min_size=1, max_size=40), st.integers(2, 8))
def test_a_sweep_gives_each_file_to_one_chunk_and_balances_them(sizes, chunks):
    files = {f"f{number}": size for number, size in enumerate(sizes)}

    plan = split(files, chunks)

    assert sorted(path for one in plan.chunks for path in one.owns_files) == sorted(files)
    assert len(plan.chunks) == min(chunks, len(files))
    loads = [sum(files[path] + 200 for path in one.owns_files) for one in plan.chunks]
    assert max(loads) - min(loads) <= max(sizes) + 200
