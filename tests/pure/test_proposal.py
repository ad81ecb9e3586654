"""What `plan` writes is what `run --each` reads."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from cyberined.errors import UsageError
from cyberined.model.backlog import parse_backlog
from cyberined.model.commit_message import title_of
from cyberined.model.proposal import Proposal, ProposedItem
from cyberined.model.task_files import convert

MARKUP = ["- [ ] a", "[!] b", "1. c", "• d", "☐", "✅", "~~e~~", "# f", "```", "~~~", "`", "<!--"]
MARKUP += ["<pre>", "---", "(after 1)", "(depends on T9)", "(after", "2)", "\\", "> [ ] g", "\x1b"]
texts = st.lists(st.sampled_from([*MARKUP, " ", "    ", "\t", "\n", "\n\n", "\r"])).map("".join)


@given(
    texts,
    st.lists(
        st.tuples(texts, texts, st.booleans(), st.sets(st.integers(1, 5))), min_size=1, max_size=6
    ),
)
def test_whatever_a_planner_writes_the_backlog_has_its_items_and_their_order(prose, drawn):
    items = [
        ProposedItem(
            title=f"Do{number} {title}",
            details=details,
            state="done" if is_done else "open",
            after=[one for one in after if one < number],
        )
        for number, (title, details, is_done, after) in enumerate(drawn, 1)
    ]
    proposal = Proposal(title=prose, approach=prose, risks=[prose], questions=[prose], items=items)

    backlog = parse_backlog(proposal.markdown, "plan.md")

    numbers = [number for number, item in enumerate(items, 1) if item.state == "open"]
    assert [item.task.split()[:2] for item in backlog.items] == [
        [f"{number}.", f"Do{number}"] for number in numbers
    ]
    assert [{numbers[one] for one in item.after} for item in backlog.items] == [
        set(items[number - 1].after) & set(numbers) for number in numbers
    ]
    assert (backlog.ticked, backlog.warnings) == (len(items) - len(numbers), [])


def test_two_items_that_would_be_read_as_one_are_refused():
    with pytest.raises(UsageError, match="item 2 repeats another"):
        Proposal(items=[ProposedItem(title="Add tests")] * 2).require_readable()


def converted(data, tag=None):
    return convert(json.dumps(data), "tasks.json", tag)


def task(id, *dependencies, **fields):
    return {"id": id, "title": f"Do {id}", "dependencies": dependencies, **fields}


def test_a_prd_s_stories_come_by_priority_and_those_that_pass_are_ticked():
    story = {"description": "For readers.", "acceptanceCriteria": ["It is sorted"], "notes": ""}
    stories = [
        story | {"id": "US-2", "title": "Show tags", "priority": 10, "passes": False},
        story | {"id": "US-1", "title": "Store tags", "priority": 2, "passes": True},
    ]

    proposal = converted({"project": "Blog", "description": "Tags.", "userStories": stories})

    assert proposal.markdown == (
        "# Blog\n\n## Approach\n\nTags.\n\n## Tasks\n\n"
        "- [x] 1. Store tags\n\n  This was task US-1.\n\n"
        "- [ ] 2. Show tags\n\n  For readers.\n\n  Acceptance criteria:\n  - It is sorted\n\n"
        "  This was task US-2.\n"
    )


def test_task_master_s_tasks_keep_their_dependencies_states_and_subtasks():
    subtasks = [
        task(1, status="done"),
        task(2, 1, "8.1", details="With care."),
        task(3, status="deferred"),
    ]
    tasks = [
        task(5, "7", 6, 99, subtasks=subtasks, testStrategy=None, priority="high"),
        task(6, status="done"),
        task(7, status="in-progress", details="- [!] mind this (depends on Task 5)"),
        task(8),
        task(9, status="deferred"),
        task(10, 9),
    ]

    proposal = converted({"master": {"tasks": tasks, "metadata": {}}, "next": {"tasks": []}})

    backlog = parse_backlog(proposal.markdown, "plan.md")
    assert [(title_of(item.task), item.after) for item in backlog.items] == [
        ("Do 7", ()),
        ("Do 8", ()),
        ("Do 5", (0, 1)),
    ]
    for part in ("- [x] Do 1", "- [ ] Do 2\n\n  With care.", "Leave this out (deferred): Do 3"):
        assert part in backlog.items[2].task
    ends = [notice.rpartition(": ")[2] for notice in proposal.notices]
    assert ends[1:] == ["5 on 99", "9 (deferred)"]
    assert "master, next" in ends[0]


def test_a_file_with_no_tags_or_a_chosen_tag_gives_the_same_items():
    listed = {"tasks": [task(1), task(2, 1)]}

    assert converted(listed).items == converted({"a": {"tasks": []}, "b": listed}, "b").items


@pytest.mark.parametrize("text", ["Add tags", "{name} is empty", '{"tasks": [{"label": "make"}]}'])
def test_any_other_text_is_left_to_a_planner(text):
    assert convert(text, "the task") is None


@pytest.mark.parametrize(
    ("data", "error"),
    [
        ({"tasks": []}, "has no tasks"),
        ({"tasks": [task(1), {"id": 2}]}, r"tasks\.2\.title"),
        ({"tasks": [task(1, 2), task(2, 1)]}, "depend on each other"),
        ({"tasks": [task(1), task(1), task(2, 1)]}, "several tasks have that id"),
        ({"a": {"tasks": []}, "b": {"tasks": []}}, "no tag 'master'"),
    ],
)
def test_a_faulty_task_file_is_refused(data, error):
    with pytest.raises(UsageError, match=error):
        converted(data)
