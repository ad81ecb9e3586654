import re
from datetime import UTC, datetime, timedelta

import pytest
from hypothesis import given
from hypothesis import strategies as st

from cyberined.errors import UsageError
from cyberined.model.backlog import MAX_ITEMS, parse_backlog
from cyberined.model.queue import in_order
from cyberined.model.run import Run
from cyberined.model.run_config import RunConfig
from cyberined.model.settings import Settings

BULLETS = ["- ", "* ", "+ ", "1. ", "7) ", "(2) ", "• ", "•\t", "\u2013 ", "-", " - "]
BOXES = ["- [ ] ", "[ ] ", "-[ ] ", "12. [] ", "☐ ", "* [-] "]
TICKED = ["- [x] ", "* [X] ", "3. [x] ", "[x] ", "- ✅ ", "- [ x ] "]


def read(text):
    return parse_backlog(text, "todo.md")


def tasks(text):
    return [item.task for item in read(text).items]


def order(text):
    return [item.after for item in read(text).items]


@given(
    st.lists(st.sampled_from([*BULLETS, "- ✅ "]), min_size=1, max_size=12)
    | st.lists(st.sampled_from(BOXES + TICKED), min_size=1, max_size=12),
    st.sampled_from(["\n", "\r\n", "\n\n", "\n\n## More\n", "\r\n\r\nSome prose.\r\n\r\n"]),
)
def test_each_open_item_is_one_task_with_one_id_however_it_is_typed(bullets, between):
    typed = between.join(f"{bullet}Task {number}" for number, bullet in enumerate(bullets))
    plain = "".join(f"- Task {n}\n" for n, bullet in enumerate(bullets) if bullet not in TICKED)

    backlog = read(typed)

    expected = read(plain).items if plain else []
    assert [item[:2] for item in backlog.items] == [item[:2] for item in expected]
    assert backlog.ticked == sum(bullet in TICKED for bullet in bullets)


def test_what_is_written_below_an_item_belongs_to_it_and_code_is_no_list():
    text = """\
---
tags:
  - not-a-task
---
# Backlog
<!--
- an example
-->
```yaml
- not a task
```
1. Parse dates
  - also in ISO form
  - ✅ the easy case

   Keep the old form.
2. Fix this:
```
- one
1. two
```
- ✅ Done
  - with all its details
- ~~Dropped~~ (by Bo)
- Shipped ✅
- [the docs](docs/a.md) are wrong
  in two places
-
"""
    assert tasks(text) == [
        "Parse dates\n\n- also in ISO form\n- ✅ the easy case\n\n Keep the old form.",
        "Fix this:\n\n```\n- one\n1. two\n```",
        "[the docs](docs/a.md) are wrong\nin two places",
    ]


def test_the_same_words_are_one_task_unless_their_headings_differ():
    text = "# Lexer\n- Add tests\n- Add tests\n# Parser\n- Add tests\n"

    assert tasks(text) == [f"Add tests\n\nThis is about: {name}" for name in ("Lexer", "Parser")]
    assert len({item.id for item in parse_backlog(text, "").items}) == 2


def test_an_id_outlasts_moving_wrapping_and_ticking_a_detail():
    [before] = parse_backlog("# To do\n1. [ ] Fix the\n   parser\n   - [ ] first\n", "").items
    [after] = parse_backlog("# Doing\n* [-] Fix the parser\n  * [x] first\n", "").items

    assert before.id == after.id


@pytest.mark.parametrize(
    "reference",
    ["(after 1)", "(after 2)", "(after 1, 2)", "(Depends on: #2 and task 1)", "(after 1-2)"],
)
def test_an_id_outlasts_a_change_to_what_the_item_comes_after(reference):
    def third_id(text):
        return parse_backlog(f"1. a\n2. b\n3. {text}\n", "TODO.md").items[2].id

    assert third_id(f"Add a tax {reference}.") == third_id("Add a tax.")
    assert third_id(f"Add a tax (if due, {reference[1:]}") == third_id("Add a tax (if due)")
    assert third_id(f"Print `{reference}`") != third_id("Print ``")
    assert third_id("Stop (after 3 tries)") != third_id("Stop (after 4 tries)")


def test_a_file_with_no_list_is_refused_with_the_cause():
    with pytest.raises(UsageError, match=r"todo\.md:3 is indented"):
        tasks("To do:\n\n    - one\n    - two\n")


def test_ids_are_those_that_earlier_releases_gave():
    text = (
        "# A\n- [ ] T1 Add tests\n- [ ]* 2. Log (after lunch)\n  - [-] b\n# B\n- [ ] T1 Add tests"
    )

    assert [item.id for item in read(text).items] == [
        "t1-add-tests-76e667",
        "2-log-after-lunch-b-02cc9a",
        "t1-add-tests-d5e285",
    ]


CHECKLIST = """\
---
title: Exports
labels:
  - backend
---
# Exports
Keep the public API.

## Phase 1
### Model
- [x] T001 Add the table
- [ ] T002 [P] Add the model (depends on T001)
  - with a test

**Checkpoint**: it can be stored.

## Phase 2
- Server
  - Routes
    - [ ] T003 Add the route (depends on T001-T002)
      It streams.
  - [ ] T004 Add a limit

  Both are behind a flag.

## Notes
- Commit after each task
<!-- - [ ] an example -->
"""


def test_in_a_checklist_only_the_boxes_are_tasks_and_the_rest_is_their_context():
    backlog = read(CHECKLIST)

    assert [(item.task, item.headings[1:], item.after) for item in backlog.items] == [
        ("T002 [P] Add the model (depends on T001)\n\n- with a test", ("Phase 1", "Model"), ()),
        (
            "T003 Add the route (depends on T001-T002)\nIt streams.",
            ("Phase 2", "Server", "Routes"),
            (0,),
        ),
        ("T004 Add a limit", ("Phase 2", "Server"), ()),
    ]
    for context in ("title: Exports", "Keep the", "Checkpoint", "behind a flag", "- Commit after"):
        assert context in backlog.prose
    assert "T00" not in backlog.prose
    assert backlog.warnings == [
        "todo.md: read as context, for want of a checkbox: 'Commit after each task' (line 27)"
    ]


def test_a_checklist_with_every_box_ticked_has_nothing_to_run():
    backlog = read(CHECKLIST.replace("[ ]", "[x]"))

    assert (backlog.items, backlog.ticked) == ([], 4)


@pytest.mark.parametrize(
    ("text", "run", "warning"),
    [
        ("- [-] A", ["A"], "begun.*'A' \\(line 1"),
        ("- [/] A", ["A"], "begun.*'A'"),
        ("- [!] A\n- [ ] B", ["B"], "not run.*'A' \\(line 1"),
        ("[?] A\n[~] B", [], "not run.*'A'.*'B'"),
        ("- [x] A\n  - [x] B\n  - [ ] C", [], "above it is ticked: 'C' \\(line 3\\)$"),
        ("- ~~A~~\n  - [ ] C", [], "above it is ticked: 'C' \\(line 2"),
        ("- [ ] A\n  - [!] B\n- [ ] C", ["C"], "subtask is blocked: 'A'"),
        ("- [ ] A (after 2)\n- [ ] B (after 3)\n- [!] C", [], "after a blocked item: 'A.*'B"),
        ("- [ ] A\n- [ ] A", ["A"], "repetition: 'A' \\(line 2"),
        ("- [ ] A\n- [ ]", ["A"], "empty.*line 2"),
        ("- [ ] A\n\n> - [ ] B\n\n### [ ] C", ["A"], "starts no list item.*line 3.*line 5"),
        ("- [ ] A\n- B", ["A"], "context.*'B'"),
    ],
)
def test_whatever_is_not_simply_run_is_named(text, run, warning):
    assert tasks(text) == run
    assert re.search(warning, "\n".join(read(text).warnings))


@pytest.mark.parametrize(
    ("text", "after"),
    [
        ("- A\n- B\n- C (after 1, 2)", [(), (), (0, 1)]),
        ("1. A\n2. B (Depends on #1)", [(), (0,)]),
        ("1. A\n1. B\n1. C (after 2)", [(), (), (1,)]),
        ("5. A (after 7)\n6. B\n7. C", [(2,), (), ()]),
        ("- [x] A\n- [ ] B\n- [ ] C (after 1 and 2)", [(), (0,)]),
        ("- **Task 2:** A\n- **Task 1:** B\n- C (after task 1)", [(), (), (1,)]),
        ("- T9 A\n- T4 B\n- C (small; depends on `t4` for its types)", [(), (), (1,)]),
        ("- US-1 A\n- US-2 B\n- US-3 C\n- D (after US-1\u2013US-3)", [(), (), (), (0, 1, 2)]),
        ("- A\n- B\n  (after 1 and\n  the refactor)", [(), (0,)]),
        ("- 2 links are dead\n- B\n- C (after 2)", [(), (), (1,)]),
        ("# X\n1. A\n2. B\n# Y\n1. C\n2. D (after 1)", [(), (), (), (2,)]),
        ("# Task 1\n- A\n- B\n# Task 2\n- C (after Task 1)", [(), (), (0, 1)]),
        ("- [ ] 2. A\n  - [ ] 2.1 a\n  - [ ] 2.2 b (after 2.1)\n- [ ] B (after 2.1)", [(), (0,)]),
        ("- [ ] 2. A\n  - [x] 2.1 a (after 9)\n- [ ] B (after 2.1)", [(), ()]),
        ("- [ ] A\n- [ ] B\n  - [ ] b (after 1)", [(), (0,)]),
        ("- A\n- A\n- B (after 2)", [(), (0,)]),
        ("- [x] A (after 99)\n- [ ] B", [()]),
    ],
)
def test_an_item_comes_after_those_that_it_names(text, after):
    assert order(text) == after


@pytest.mark.parametrize(
    "words",
    [
        *("(after the refactor)", "(after 1 retry)", "(after 1,000 requests)", "(after 5s)"),
        *("(after 1-2 days)", "(after 2030-01-01)", "(depends on S3)", "(after 1:30)"),
        *("`(after 1)`", "\\(after 1)", "\n```\n(after 1)\n```", "after 1", "(not after 1)"),
    ],
)
def test_prose_about_order_is_left_to_the_planner(words):
    assert order(f"- A\n- B {words}") == [(), ()]


@pytest.mark.parametrize(
    ("text", "error"),
    [
        ("- A\n- B (after 3)", "todo.md:2: .* '3', which is no item"),
        ("- A\n- B (after 0)", "todo.md:2: .* '0'"),
        ("- A\n- B (after T004)", "todo.md:2: .* 'T004'"),
        ("- US-1 A\n- B (depends on US-7 being done)", "todo.md:2: .* 'US-7'"),
        ("- [ ] A\n- [ ] B\n  - [ ] b (after 1.4)", "todo.md:3: .* '1.4'"),
        ("- [ ] 1. A\n- [ ] 3. C\n- [ ] 4. D (after 2)", "todo.md:3: .* '2'"),
        ("# X\n- T1 A\n# Y\n- T1 B\n# Z\n- C (after T1)", "todo.md:6: 'T1' could mean any of 2"),
        ("- A\n- B (after 2)", "todo.md:2: this item waits for itself"),
        ("- A\n- B (after 3)\n- C (after 2)", "todo.md:2: the items on lines 2, 3 wait"),
    ],
)
def test_a_reference_that_cannot_hold_is_refused_with_its_line(text, error):
    with pytest.raises(UsageError, match=error):
        read(text)


@given(
    st.lists(
        st.tuples(st.sampled_from(" x!"), st.sets(st.integers(0, 9))), min_size=1, max_size=10
    ),
    st.sampled_from(
        [("- [{box}] Do", "{n}"), ("{n}0. [{box}] Do", "#{n}0"), ("- [{box}] T0{n} Do", "T0{n}")]
    ),
)
def test_ticking_or_blocking_an_item_changes_what_no_reference_means(items, style):
    lines, expected = [], {}
    for at, (box, named) in enumerate(items):
        earlier = sorted(one for one in named if one < at)
        names = ", ".join(style[1].format(n=one + 1) for one in earlier)
        lines.append(f"{style[0].format(box=box, n=at + 1)} (after {names}) ={at}")
        waits_for = [one for one in earlier if items[one][0] != "x"]
        if box == " " and all(one in expected for one in waits_for):
            expected[at] = waits_for

    found = read("\n".join(lines)).items

    numbers = [int(item.task.rpartition("=")[2]) for item in found]
    after = [[numbers[one] for one in item.after] for item in found]
    assert dict(zip(numbers, after, strict=True)) == expected


def test_a_chain_of_the_most_items_is_read_and_its_warnings_stay_short():
    chain = "".join(f"- [ ] Step (after {number})\n" for number in range(1, MAX_ITEMS))

    blocked = read(f"- [!] First\n{chain}")

    assert (blocked.items, len(blocked.warnings)) == ([], 2)
    assert blocked.warnings[1].endswith("(line 6) and 9994 more")


def queued(number, requester, priority=0):
    at, commit = datetime(2030, 1, 1, tzinfo=UTC) + timedelta(seconds=number), "0" * 40
    run = Run(
        id=f"r{number}",
        title="",
        request=commit,
        request_ref="",
        owner="",
        created=at,
        requester=requester,
    )
    settings = Settings(priority=priority)
    return run.admit(RunConfig(base=commit, start=commit, target="main", settings=settings))


@given(st.lists(st.tuples(st.sampled_from("abc"), st.integers(0, 2)), max_size=15))
def test_the_positions_shown_are_the_order_in_which_runs_start(requests):
    waiting = [queued(number, *request) for number, request in enumerate(requests)]
    shown, last_started, started = list(in_order(waiting, {})), {}, []

    while waiting:
        waiting.remove(run := next(in_order(waiting, last_started)))
        last_started[run.requester] = datetime(2031, 1, 1 + len(started), tzinfo=UTC)
        started.append(run)

    assert started == shown
    priorities = [run.config.settings.priority for run in shown]
    assert priorities == sorted(priorities, reverse=True)
