"""A backlog from pasted text to its page, and the graph that it shares with a swarm."""

import json
from pathlib import Path

import pytest
from playwright.sync_api import expect

from cyberined.api.client import RunReport
from cyberined.runs.backlog_reports import BacklogProgress
from cyberined.web.plan_graph import plan_values
from cyberined.web.rendering import render
from tests.project import chunk
from tests.web.browser import button, stands

LONG = "Show <b>WWW-Authenticate</b> & 日本語の名前 for MEMBERS_WITH_MANY_WORDS"
PASTED = f"\ufeff# Tags\r\n\r\n1. {LONG}\r\n2. Store tags\r\n3) Add a licence\r\n4. Find tags\r\n"
ORDER = [{"item": 1, "after": [2], "question": "Which **page**?"}, {"item": 4, "after": [1, 2]}]
AGENT = """
case "$CYBERINE_RUN $CYBERINE_CHUNK" in
store-tags* | *asks) echo 'QUESTION: In which table?' ;;
*) echo done > "${CYBERINE_CHUNK:-licence}.txt" ;;
esac
"""


def shown(template, **fields):
    run = RunReport(id="r", state="completed", standing="landed", **fields)
    return render(template, run=run, root=Path("/shop"), **plan_values(Path("/shop"), run, ()))


def test_chunks_that_competitors_took_over_are_not_drawn_as_done():
    plan = {
        "plan": {"chunks": [chunk("a"), chunk("b", after=["a"])]},
        "lanes": [],
        "planner": "ann",
    }
    results = [{"id": name, "lane": "1", "status": "done"} for name in "ab"]
    contest = {"start": "0" * 40, "fleet": ["ann"], "unfinished_chunks": ["b"]}

    html = shown("graph", plan=plan, chunks=results, contest=contest)

    assert ("done · a" in html, "taken over · b" in html) == (True, True)


def test_items_link_to_their_pull_requests_and_findings_are_rendered():
    items = [
        {"id": "a", "title": "A", "standing": "proposed", "pull_request": "https://forge.test/7"},
        {"id": "b", "title": "B", "standing": "proposed", "pull_request": "javascript:alert(1)"},
    ]
    progress = dict.fromkeys(BacklogProgress.model_fields, 0) | {"items": 2, "decision": None}
    review = {"engine": "ann", "findings": ["Use **one** name"]}

    html = shown("backlog", items=items, progress=progress, closing_review=review)

    assert 'href="https://forge.test/7"' in html
    assert "javascript" not in html
    assert "<strong>one</strong>" in html


@pytest.mark.long
def test_a_pasted_list_starts_in_the_order_shown_and_its_graph_can_be_followed(
    project, serve, page
):
    project.engine("ann", AGENT, order=f"await order; echo '{json.dumps({'items': ORDER})}'")
    project.configure(fleet=["ann"], check="true", review=False)
    page.goto(serve().link)

    order_and_start(project, page)
    see_what_holds_it(project, page)
    open_a_swarms_chunks(project, page)


def order_and_start(project, page):
    page.get_by_role("link", name="New run").click()
    page.get_by_label("A backlog").check()
    tasks = page.get_by_role("textbox", name="Tasks")
    tasks.fill("- One (after 9)")
    button(page, "Show the order").click()
    expect(page.get_by_role("alert")).to_contain_text("'9', which is no item")
    tasks.fill(PASTED)
    button(page, "Show the order").click()
    expect(page.locator("#ordering-time")).not_to_be_empty()
    page.reload()  # the planner goes on
    expect(page.locator("#ordering")).to_be_visible()
    expect(button(page, "Start")).to_be_hidden()
    project.signal("order")

    expect(page.locator("#questions strong")).to_have_text("page")
    expect(page.locator(".order li")).to_contain_text(["Store", "builds on 1", "licence", "Find"])
    expect(page.locator(".arrow")).to_have_count(2)  # the third edge is implied
    project.commit({"later.txt": "The branch moves on.\n"})
    page.get_by_label("Total budget").fill("40")
    button(page, "Start").click()


def see_what_holds_it(project, page):
    stands(page, "unfinished")
    assert project.calls("order") == ["ann order"]
    expect(page.get_by_role("heading", level=1)).to_have_text("Tags")
    expect(page.locator("#items .grow > a")).to_have_text(
        ["Store tags", LONG, "Add a licence", "Find tags"]
    )
    expect(page.locator("#progress li")).to_have_text(["landed: 1", "question: 1", "waiting: 2"])
    expect(page.locator("#overview")).to_contain_text("the total budget is $40.00")
    expect(page.locator(".best")).to_contain_text("Store tags would release the most: 2 items")
    expect(page.locator("#holds li")).to_contain_text("Holds up 2 items: 2, 4")
    expect(page.locator(".node .name").nth(1)).to_have_text(f"2. {LONG}")
    is_cut = "nodes => nodes.some(one => one.scrollHeight > one.clientHeight)"
    assert not page.locator(".node").evaluate_all(is_cut)

    page.locator(".graph").focus()
    page.keyboard.press("Tab")
    page.keyboard.press("Enter")
    stands(page, "question")


def open_a_swarms_chunks(project, page):
    plan = project.plan(chunk("base"), chunk("asks"), chunk("top", after=["base", "asks"]))
    project.run(plan, id="swarm", code=3)
    page.goto(f"{page.url.rpartition('/')[0]}/swarm")
    statuses = ["done · base", "question · asks", "waiting · top"]
    expect(page.locator(".node .status")).to_have_text(statuses)
    expect(page.locator(".node.red")).to_have_count(0)
    page.get_by_role("link", name="Do asks").click()
    expect(page.locator("#tab-conversation")).to_have_attribute("aria-current", "page")
    page.go_back()
    page.get_by_role("link", name="Do base").click()
    expect(page.locator(".added code")).to_have_text("done")
