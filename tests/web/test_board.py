"""The board, the search and the list of all runs, in Chromium."""

import copy
import json
import re

from playwright.sync_api import expect

AGENT = """
case $CYBERINE_RUN in
asks) echo 'QUESTION: Use **tabs** or <i>spaces</i>?' ;;
fails) exit 1 ;;
*) seq 3 > new.txt; echo 'NOTE: Purge the `CDN` <img src=x>' ;;
esac
"""
OLD = 55
INBOX = "async () => (await (await import('./static/connection.js')).request('/inbox')).json()"


def add_old_copies(project, run):
    """Record that the run has also failed under other names, one a minute, long ago."""
    stream = ""
    for number in range(OLD):
        times = dict.fromkeys(("created", "updated", "stopped"), f"2020-03-02T12:{number:02}:00Z")
        text = json.dumps(project.state(run) | times | {"id": f"old{number}"})
        stream += f"commit refs/cyberine/runs/old{number}\ncommitter A <a@b> 0 +0000\ndata 0\n"
        stream += f"M 644 inline run.json\ndata {len(text)}\n{text}\n"
    project.git("fast-import", "--quiet", stdin=stream)


def test_every_run_can_be_told_apart_and_reached(project, serve, page):
    project.engine("a", AGENT)
    project.configure(fleet=["a"], check="false", repairs=0)
    twin = copy.copy(project)
    twin.path = project.home / project.path.name
    project.git("clone", "-q", ".", twin.path)
    landed = twin.run("--check=true", id="lands", task="Serve images as WebP")["landed"]
    twin.run(id="asks", code=3)
    project.run(id="fails", code=1)
    add_old_copies(project, "fails")
    link = serve().link
    page.goto(link)

    expect(page.locator("#notes code")).to_have_text("CDN")
    expect(page.locator("#notes")).to_contain_text("<img src=x>")
    landing, needing = page.locator("#landed .run"), page.locator("[data-needs-you]")
    expect(landing).to_contain_text("Doubtful: the request replaced the project's check")
    expect(landing.locator(".size")).to_have_text("+3 \N{MINUS SIGN}0")
    expect(landing.locator(".repository")).to_have_text("home/my repo")
    expect(needing.first.locator(".cause")).to_have_text("Use tabs or <i>spaces</i>?")
    total = str(OLD + 2)
    expect(page.locator("#totals dd").first).to_have_text(total)
    expect(page.locator("#needs-you .count")).to_have_text(total)
    page.get_by_role("link", name="Show 6 more").click()
    expect(needing).to_have_count(OLD + 2)
    assert needing.evaluate_all("all => all.map(one => one.hash.slice(1))") == page.evaluate(INBOX)

    page.locator("#repositories a").first.click()
    expect(page.locator(".lists h2")).to_have_text(["Today", re.compile("March 2020")])
    page.get_by_role("link", name="Older").click()
    expect(page.locator(".run")).to_have_count(6)
    page.get_by_role("link", name="Completed").click()
    expect(page.locator(".empty")).to_contain_text("No completed runs")

    for words, found in (("webp images", 1), ("zebra", 0), (landed[:8], 1), ("task", 50)):
        page.goto(f"{link.partition('#')[0]}#/search?q={words}")
        expect(page.locator("h1")).to_contain_text(words)
        expect(page.locator("#found .run")).to_have_count(found)
    page.get_by_role("link", name="Show older ones").click()
    expect(page.locator("#found .run")).to_have_count(OLD + 2)
