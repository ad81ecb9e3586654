"""Reviewing work turn by turn in Chromium."""

import base64
import re
from pathlib import Path

import pytest
from playwright.sync_api import expect

from tests.agents.model.script import PNG
from tests.project import eventually
from tests.web.browser import button, stands

LONG_LINE = "x" * 299 + "🙂🙂"
SUMMARY = (
    "## Done\n\n| a | b |\n|--:|---|\n| **1** | 2 |\n\n![i](http://example.com/i.png) <i>x</i>"
)
AGENT = f"""
case $CYBERINE_TURN in
1) git mv old.py new.py; printf '%s\\n' "kept = 'NAME'" 'wrong = 1' '{LONG_LINE}' >> new.py
   seq 5000 > package-lock.json; echo {PNG} | base64 -d > logo.png; echo '{SUMMARY}' ;;
2) await go; git mv new.py last.py; sed -i -e '1i import os' -e 's/wrong = 1/right = 2/' last.py ;;
*) echo "$CYBERINE_TURN" > later.txt ;;
esac
"""
OLD = "".join(
    f"line_{number} = 'a line that stays as it is, so that git sees a rename'\n"
    for number in range(1, 21)
)


@pytest.mark.long
def test_four_candidates_are_reviewed_by_turn(project, serve, page):
    names = ["ann", "bob", "cy", "di"]
    for name in names:
        project.engine(name, AGENT.replace("NAME", name))
    project.commit({"old.py": OLD})
    project.configure(fleet=names, check="true", review=False)
    worktrees = project.run("--manual", "--no-land", code=3)["worktrees"]
    web = serve()
    page.goto(web.link)
    page.locator("#needs-you a").click()

    all_four_can_be_read(page)
    edits_are_shown_before_a_pick(project, page, Path(worktrees["ann"]))
    comments_keep_their_recipients(project, page)
    a_restart_sends_nothing_twice(project, page, web, serve)
    the_next_turn_is_shown_with_the_comments(project, page)
    a_comment_follows_its_line(project, page)
    the_conversation_has_both_sides(page)

    page.keyboard.press("3")
    expect(page.locator("#candidate-ann")).to_be_focused()
    for key, state in (("p", "ready"), ("l", "landed")):
        page.keyboard.press(key)
        expect(page.get_by_role("dialog")).to_contain_text("comments that are not sent")
        page.keyboard.press("Enter")
        stands(page, state)
    page.keyboard.press("2")
    counts = [
        line.split()[:2] for line in project.git("diff", "--numstat", "main^", "main").splitlines()
    ]
    added, removed = (sum(int(one[side].strip("-") or 0) for one in counts) for side in (0, 1))
    expect(page.locator("#diff-size")).to_have_text(
        f"+{added} \N{MINUS SIGN}{removed} in {len(counts)} files"
    )
    expect(page.locator("#heading .size")).to_have_text(f"+{added} \N{MINUS SIGN}{removed}")


def comment(within, line, words):
    within.locator(".file:has-text('.py')").get_by_label(f"Comment on line {line}").click()
    within.locator("textarea:focus").fill(words)


def below(page, code):
    return page.locator(".line", has_text=code).locator("+ .comment")


def all_four_can_be_read(page):
    expect(page.locator(".candidates > li")).to_have_count(4)
    card, di = page.locator("#candidate-ann"), page.get_by_role("region", name="di")
    expect(card.locator("td strong")).to_have_text("1")
    expect(card).to_contain_text("<i>x</i>")
    assert page.locator("main img, main i").count() == 0
    assert di.bounding_box()["width"] > 500
    assert page.evaluate("document.documentElement.scrollHeight") < 5000
    expect(di.locator(".file:not([open]) summary")).to_contain_text("generated")
    di.scroll_into_view_if_needed()
    width = int.from_bytes(base64.b64decode(PNG)[16:20])
    expect(di.get_by_role("img", name="logo.png")).to_have_attribute("width", str(width))


def edits_are_shown_before_a_pick(project, page, worktree):
    (worktree / "mine.txt").write_text("by hand\n")
    button(page, "Pick ann, without landing").click()
    expect(page.get_by_role("alert")).to_contain_text("edits that this page has not shown")
    button(page, "Show the new version").click()
    expect(page.get_by_role("region", name="ann")).to_contain_text("by hand")
    page.locator("#candidate-ann").focus()
    page.keyboard.press("p")
    stands(page, "ready")
    assert project.read("mine.txt", project.state()["result"]) == "by hand\n"


def comments_keep_their_recipients(project, page):
    page.keyboard.press("3")
    page.get_by_label("Ask for changes").fill("For the winner")
    comment(page.get_by_role("region", name="bob"), 21, "For bob")
    comment(page.get_by_role("region", name="ann"), 21, "Keep this")
    expect(page.get_by_label("Candidate")).to_have_value("ann")
    page.locator("#tab-changes").click()
    expect(page.locator("#changes")).to_be_visible()
    expect(below(page, "kept =").locator("textarea")).to_have_value("Keep this")
    comment(page, 22, "This is **wrong**")
    comment(page, 23, "Long")
    button(page, "Review and send").click()
    page.keyboard.press("Control+Enter")
    eventually(lambda: len(project.calls("ann implement")) == 2)
    prompt = project.prompt("ann implement")
    assert "For the winner" in prompt
    assert "`new.py`, line 22:\n\n    wrong = 1\n\nThis is **wrong**" in prompt
    assert f"{LONG_LINE[:300]}\n\nLong" in prompt
    assert ("Keep this" in prompt, "For bob" in prompt) == (True, False)


def a_restart_sends_nothing_twice(project, page, web, serve):
    web.terminate()
    web.wait()
    expect(page.locator("#offline")).to_contain_text("open its new link")
    port, place = re.search(r":(\d+)/", web.link)[1], page.url.partition("#")[2]
    link = serve(f"--port={port}").link
    with page.expect_response(f"{link.partition('#')[0]}runs/*/r/commands/*") as asked:
        page.goto(link)
    assert asked.value.json()["ended"]
    page.evaluate("place => { location.hash = place }", place)
    expect(page.locator("#comments li")).to_have_text([re.compile("For bob.*it is for bob")])
    expect(page.locator("#tell textarea")).to_have_value("")
    expect(page.locator("#messages .red")).to_have_count(0)
    project.signal("go")
    stands(page, "decision")
    assert len(project.state()["instructions"]) == 1


def the_next_turn_is_shown_with_the_comments(project, page):
    page.keyboard.press("2")
    for _ in range(2):
        expect(page.locator(".segments [aria-current]")).to_have_text("Since you last looked")
        expect(page.locator(".added code")).to_have_text(["import os", "right = 2"])
        expect(below(page, "wrong = 1")).to_contain_text("outdated")
        expect(below(page, "wrong = 1").locator("strong")).to_have_text("wrong")
        expect(below(page, "kept =")).to_have_text(re.compile(r"^\s*You\s*Keep this\s*$"))
        page.reload()
    page.get_by_role("link", name="All changes").click()
    expect(below(page, "right = 2")).to_have_text(re.compile(r"outdated.*wrong = 1", re.DOTALL))


def a_comment_follows_its_line(project, page):
    page.get_by_role("link", name="Turn 1").click()
    expect(page.locator("#diff-size")).to_contain_text("first attempt")
    comment(page, 21, "From the first turn")
    button(page, "Send, without landing").click()
    eventually(lambda: len(project.calls("ann implement")) == 3)
    assert "`last.py`, line 22:\n\n    kept = 'ann'\n\nFrom the" in project.prompt("ann implement")
    project.rested()
    page.reload()
    stands(page, "decision")


def the_conversation_has_both_sides(page):
    page.keyboard.press("4")
    expect(page.locator("#step-check-ann .state")).to_have_text("passed")
    titles = page.locator(".said > h2, .step summary b", has_text=re.compile("Your|ann, turn"))
    expect(titles).to_have_text(
        [
            "Your task",
            "ann, turn 1: first attempt",
            "Your message to ann",
            "ann, turn 2: your message",
            "Your message to ann",
            "ann, turn 3: your message",
        ]
    )
