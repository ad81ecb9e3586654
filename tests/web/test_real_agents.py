"""Steering the real agent CLIs from the page. Their model is a script on loopback."""

import pytest
from playwright.sync_api import expect

from tests.agents.model.script import Rule
from tests.project import eventually
from tests.stories.test_real_agents import lab_for
from tests.web.browser import button, stands


@pytest.fixture
def lab(project, request):
    # Without cyberine's sandbox, each CLI's wrapper joins the network of the scripted model.
    project.configure_user(sandbox="off")
    project.configure(fleet=[request.param], check="true", review=False)
    with lab_for(project, request.param) as lab:
        yield lab


@pytest.mark.long
@pytest.mark.parametrize("lab", ["codex"], indirect=True)
def test_line_comments_reach_a_cli_in_its_resumed_session(project, lab, serve, page):
    lab.script(
        Rule(when="Use a tab", earlier_calls=1, run=["sed -i 's/^  /\\t/' out.txt"]),
        Rule(run=["printf 'first-%s\\n  second\\n' $((6 * 7)) | tee out.txt"]),
    )
    project.run("--no-land", task="Write the file")
    page.goto(serve().link)
    page.locator("#needs-you a").click()
    page.locator("#tab-changes").click()
    for line, words in ((1, "Good"), (2, "Use a tab")):
        page.get_by_label(f"Comment on line {line}").click()
        page.keyboard.type(words)
    button(page, "Send, without landing").click()
    expect(page.locator("#timeline")).to_contain_text("(turn 2) finished")
    stands(page, "ready")
    page.locator("#tab-changes").click()

    expect(page.locator(".removed + .comment")).to_contain_text("outdated")
    assert project.read("out.txt", project.state()["result"]) == "first-42\n\tsecond\n"
    told = next(request for request in lab.requests() if "Use a tab" in request.prompt)
    assert "`out.txt`, line 1:\n\n    first-42\n\nGood\n\n`out.txt`, line 2:" in told.prompt
    assert (told.prompt.count("Write the file"), "first-42" in told.results[0]) == (1, True)


@pytest.mark.long
@pytest.mark.parametrize("lab", ["claude"], indirect=True)
def test_a_cli_is_cancelled_and_corrected_and_its_talk_and_cost_are_shown(
    project, lab, serve, page
):
    first, hangs = "echo first-$((6 * 7)) | tee out.txt", f"touch {project.desk}/began; sleep 600"
    lab.script(
        # The call that was cut off may or may not be in the session.
        Rule(
            when="Use tabs", earlier_calls=1, run=["echo tabs > out.txt"] * 2, say="Now **tabs**."
        ),
        Rule(run=[first, hangs]),
    )
    project.start()
    page.goto(serve().link)
    page.locator("#in-progress a").click()
    page.get_by_role("link", name="Conversation").click()
    expect(page.locator(".log .call", has_text="sleep 600")).to_be_visible()
    expect(page.get_by_label("Add to the task")).to_be_visible()
    project.await_file("began")
    page.keyboard.press("x")
    page.keyboard.press("Enter")
    stands(page, "cancelled")
    eventually(lambda: not project.processes("sleep 600"))
    page.get_by_label("Ask for changes").fill("Use tabs")
    button(page, "Send, then land").click()
    stands(page, "landed")

    parts = page.locator(".said, .step:not([id^=step-check])")
    expect(parts).to_contain_text(["Do the task", "interrupted", "Use tabs", "Now tabs."])
    run = project.json("show", "r")
    costs = [job["usage"]["cost_usd"] for job in run["jobs"]]
    shown = [float(one.strip("~$")) for one in page.locator(".cost").all_inner_texts()]
    assert (min(costs) > 0, shown) == (True, pytest.approx(costs, rel=0.05))
    total = page.locator("#heading .meta > :last-child").inner_text()
    assert float(total.strip("~$")) == pytest.approx(sum(costs), rel=0.05)
    assert project.read("out.txt") == "tabs\n"
