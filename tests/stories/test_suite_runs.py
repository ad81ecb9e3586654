"""How often the whole suite runs for a backlog, and what goes on meanwhile."""

import asyncio

import pytest

from cyberined.landing.merge_queue import MergeQueue
from tests.project import eventually
from tests.stories.test_backlogs import Night
from tests.stories.test_store import repo  # noqa: F401 - a fixture

# Each file is a test. The log has the files of each tree that is checked.
SUITE = """\
#!/bin/sh
echo tree $(ls *.txt | sed s/.txt//) >> "$DESK/suites"
[ ! -e "$DESK/hold" ] || until [ -e "$DESK/$(cat "$DESK/hold")" ]; do sleep 0.05; done
{ echo '<testsuite>'; printf '<testcase name="%s"/>' *.txt; echo '</testsuite>'; } > report.ignored
"""


@pytest.fixture
def night(project):
    night = Night(project)
    project.add_program("suite", SUITE)
    project.commit({"0.txt": "", ".gitignore": "*.ignored\n"})
    night.configure(check="suite", check_report="report.ignored")
    return night


def suites(night):
    lines = (night.project.desk / "suites").read_text().splitlines()
    return ["".join(word for word in line.split()[1:] if word.islower()) for line in lines]


def test_no_tree_is_checked_twice_and_no_start_but_the_first(night, project):
    night.put(slow_a="", stall_a="", needs_c="a b", needs_d="c")

    night.give("- a\n- b\n- c (after 1, 2)\n- d (after 3)\n", "--order=any")
    eventually(lambda: night.show("b")["landed"] and "a" in night.called())
    project.signal("go-a")
    eventually(lambda: all(project.state(night.ids[one])["status"].get("is_ready") for one in "cd"))
    project.signal("review-a")
    night.wait()

    # c starts on b and a together, and the batch of a, c and d ends in the tree that d has checked.
    assert night.landed() == list("bacd")
    assert sorted(suites(night)) == ["", "a", "abc", "abcd", "b"]


def test_a_test_of_the_work_below_is_missed_although_the_start_was_not_checked(night, project):
    night.put(slow_a="", stall_a="", also_c="rm a.txt")

    night.give("- a\n- b\n- c (after 1, 2)\n", "--order=any")
    eventually(lambda: night.show("b")["landed"] and "a" in night.called())
    project.signal("go-a")
    eventually(lambda: night.show("c")["standing"] == "held")
    project.signal("review-a")
    night.wait(code=3)

    assert "gone or skipped: a.txt" in night.show("c")["reason"]
    assert night.landed() == list("ba")


def test_the_next_item_starts_during_a_review_that_began_beside_the_check(night, project):
    night.put(slow_a="", hold="review")

    night.give("a b", "--order=list")
    eventually(lambda: night.called() == list("ab"))
    assert night.show("a")["review"] is None
    project.signal("review-a")
    night.wait()

    assert (night.landed(), night.called("review").count("a")) == (list("ab"), 1)
    assert sorted(suites(night)) == ["", "a", "ab"]


def test_a_landing_waits_for_items_in_review_and_not_for_authors(night, project, repo):  # noqa: F811
    night.put(slow_a="", stall_b="")
    night.give("a b", "--order=any")
    eventually(lambda: night.called("review") == ["a"] and "b" in night.called())

    async def wait_for_others():
        queue = MergeQueue(repo, "main")
        async with queue.lock():
            waiting = asyncio.create_task(queue.wait_for_others("other", 3600))
            assert not (await asyncio.wait([waiting], timeout=0.2))[0]
            project.signal("review-a")
            await asyncio.wait_for(waiting, 120)
            return [one.run.id for one in await queue.others("waiting", "other")]

    assert asyncio.run(wait_for_others()) == [night.ids["a"]]
    project.signal("go-b")
    night.wait()


def test_work_that_changes_what_a_test_expects_is_built_on_during_its_review(night, project):
    project.commit({"tests/expected": "old\n", "value": "old\n"})
    night.configure(check="cmp value tests/expected")
    night.put(slow_a="", also_a="echo new | tee value > tests/expected")
    night.put(verdict_a="TESTS: justified\nVERDICT: approve")

    night.give("a b", "--order=list")
    eventually(lambda: night.called() == list("ab"))
    assert [one["kind"] for one in night.show("a")["doubts"]] == ["guarded"]
    project.signal("review-a")
    night.wait()

    assert night.landed() == list("ab")


def test_an_item_starts_again_as_soon_as_the_work_below_it_is_repaired(night, project):
    night.configure(repairs=1)
    night.put(slow_a="", verdict_a="It is half done.\nVERDICT: reject", stall_b="", needs_c="rest")

    night.give("- a\n- b\n- c (after 1)\n", "--order=any")
    eventually(lambda: "c" in night.called() and night.show("c")["may_start_again"])
    night.put(also_a='touch rest.txt; rm "$DESK/verdict-a"')
    project.signal("review-a")
    eventually(lambda: night.show("c")["landed"])
    project.signal("go-b")
    night.wait()

    assert (night.landed(), night.called().count("c")) == (list("acb"), 2)


def test_a_run_that_is_no_item_ends_the_wait_for_a_batch(night, project, repo):  # noqa: F811
    night.put(slow_a="")
    night.give("a", "--order=any")
    eventually(lambda: night.called("review") == ["a"])

    async def wait_for_others():
        queue = MergeQueue(repo, "main")
        async with queue.lock():
            project.start("--land")
            await asyncio.wait_for(queue.wait_for_others("other", 3600), 120)
            return [one.run.id for one in await queue.others("waiting", "other")]

    assert asyncio.run(wait_for_others()) == ["r"]
    project.signal("review-a")
    night.wait()


def test_an_item_says_which_others_it_waits_for_to_land_with(night, project):
    night.put(slow_b="", slow_c="")
    night.give("a b c", "--order=any")
    eventually(lambda: night.landed() == ["a"] and len(night.called("review")) == 3)

    project.signal("review-b")
    awaited = f"waiting for {night.ids['c']}, to land together"
    eventually(lambda: awaited in project.git("log", f"refs/cyberine/runs/{night.ids['b']}"))
    project.signal("review-c")
    night.wait()
