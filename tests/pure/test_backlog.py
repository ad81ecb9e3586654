from datetime import UTC, datetime, timedelta

import pytest
from hypothesis import given
from hypothesis import strategies as st

from cyberined.errors import UsageError
from cyberined.model.backlog import parse_backlog
from cyberined.model.queue import in_order
from cyberined.model.run import Run
from cyberined.model.run_config import RunConfig
from cyberined.model.settings import Settings

BULLETS = [
    "- ",
    "* ",
    "+ ",
    "1. ",
    "7) ",
    "(2) ",
    "• ",
    "•\t",
    "\u2013 ",
    "- [ ] ",
    "[ ] ",
    "-[ ] ",
]
BULLETS += ["-", "12. [] ", "☐ ", " - "]
TICKED = ["- [x] ", "* [X] ", "3. [x] ", "[x] ", "- ✅ ", "- [ x ] "]


def tasks(text):
    return [item.task for item in parse_backlog(text, "todo.md").items]


@given(
    st.lists(st.sampled_from(BULLETS + TICKED), min_size=1, max_size=12),
    st.sampled_from(["\n", "\r\n", "\n\n", "\n\n## More\n", "\r\n\r\nSome prose.\r\n\r\n"]),
)
def test_each_open_item_is_one_task_with_one_id_however_it_is_typed(bullets, between):
    typed = between.join(f"{bullet}Task {number}" for number, bullet in enumerate(bullets))
    plain = "".join(f"- Task {n}\n" for n, bullet in enumerate(bullets) if bullet not in TICKED)

    backlog = parse_backlog(typed, "todo.md")

    expected = parse_backlog(plain, "todo.md").items if plain else []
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
  - [x] the easy case

   Keep the old form.
2. Fix this:
```
- one
1. two
```
- [x] Done
  - with all its details
- ~~Dropped~~ (by Bo)
- Shipped ✅
- [the docs](docs/a.md) are wrong
  in two places
-
"""
    assert tasks(text) == [
        "Parse dates\n\n- also in ISO form\n- [x] the easy case\n\n Keep the old form.",
        "Fix this:\n\n```\n- one\n1. two\n```",
        "[the docs](docs/a.md) are wrong\nin two places",
    ]


def test_the_same_words_are_one_task_unless_their_headings_differ():
    text = "# Lexer\n- Add tests\n- Add tests\n# Parser\n- Add tests\n"

    assert tasks(text) == [f"Add tests\n\nThis is about: {name}" for name in ("Lexer", "Parser")]
    assert len({item.id for item in parse_backlog(text, "").items}) == 2


def test_an_id_outlasts_moving_wrapping_and_ticking_a_detail():
    [before] = parse_backlog("# To do\n1. Fix the\n   parser\n   - [ ] first\n", "").items
    [after] = parse_backlog("# Doing\n* Fix the parser\n  * [x] first\n", "").items

    assert before.id == after.id


def test_a_file_with_no_list_is_refused_with_the_cause():
    with pytest.raises(UsageError, match=r"todo\.md:3 is indented"):
        tasks("To do:\n\n    - one\n    - two\n")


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
