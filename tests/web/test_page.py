"""A morning at the page, in Chromium. It is one story, as a browser takes seconds to start."""

import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from playwright.sync_api import expect

from tests.agents.model.script import PNG
from tests.project import chunk, eventually, picks
from tests.web.browser import button, stands

HOSTILE = '<img src=x onerror="document.title=1"></code></textarea>\u202e'
SHOWN = HOSTILE.replace("\u202e", "\\u202e")
AGENT = f"""
case "$CYBERINE_RUN $CYBERINE_TURN" in
"asks 1") echo 'QUESTION: Tabs or spaces?' ;;
asks*)
    echo $CYBERINE_TURN > answer.txt; echo 'NOTE: {HOSTILE}'; cd "$CYBERINE_ARTIFACTS"
    echo {PNG} | base64 -d > shot.png; echo '{HOSTILE}' > report.html ;;
blend*) echo NAME > blend.txt ;;
swarm*) await never ;;
*" 1")
    echo 'NAME is thinking {HOSTILE}'; await go
    printf '%s\\n' 'def NAME():' '    return "{HOSTILE}"' > '<b>code.py'
    seq 1000 > long.txt ;;
*) echo '# second' >> '<b>code.py' ;;
esac
"""


@pytest.mark.long
def test_a_morning_at_the_page(project, serve, page):
    for name in ("ann", "bob"):
        roles = {"judge": picks("second"), "synthesize": "echo both > blend.txt"}
        project.engine(name, AGENT.replace("NAME", name), **roles)
    project.configure(fleet=["ann"], check="true")
    link, requests = serve().link, []
    page.on("request", lambda request: requests.append(request))
    page.goto(link)
    expect(page.get_by_text("Nothing needs you")).to_be_visible()

    start_and_watch(project, page)
    compare_and_comment(project, page)
    judge_and_land(project, page)
    answer_and_meet_a_change(project, page)
    autopilot(project, page)
    follow_a_swarm(project, page)
    other_pages_get_nothing(page.context, page, link)

    boards = [one for one in requests if one.url.endswith("/board")]
    token = next(filter(None, (one.headers.get("authorization") for one in boards))).split()[1]
    page.context.close()  # which writes out the profile
    stored = [path.read_bytes() for path in (project.root / "profile").rglob("*") if path.is_file()]
    for code in ("utf-8", "utf-16-le"):
        assert not any(token.encode(code) in one for one in stored)


def is_text(page, selector):
    expect(page.locator(selector).first).to_contain_text(SHOWN)
    assert page.locator("main img, main b:text('code.py')").count() == 0


def start_and_watch(project, page):
    page.keyboard.press("n")
    page.get_by_role("textbox", name="Task").fill(f"Greet\n\nAs in {HOSTILE}")
    page.get_by_label("Landing").select_option("manual")
    page.get_by_label("Fleet").fill("ann,nobody")
    button(page, "Start").click()
    expect(page.get_by_role("alert")).to_contain_text("nobody")

    page.reload()  # the tab stays signed in, and keeps the task
    page.get_by_label("Fleet").fill("ann,bob")
    page.keyboard.press("Control+Enter")
    is_text(page, "#task")
    page.get_by_role("link", name="Conversation").click()
    expect(page.get_by_text("is thinking")).to_have_count(2)
    is_text(page, ".log:has-text('bob is')")
    stands(page, "running")
    project.signal("go")
    stands(page, "decision")


def compare_and_comment(project, page):
    page.get_by_role("link", name="Compare").click()
    ann, bob = (page.get_by_role("region", name=name) for name in ("ann", "bob"))
    expect(bob.locator(".k").first).to_have_text("def")
    is_text(page, ".lines")
    assert ann.bounding_box()["y"] == bob.bounding_box()["y"]
    page.set_viewport_size({"width": 360, "height": 700})
    assert page.evaluate("document.documentElement.scrollWidth") == 360

    bob.locator(".lines").first.focus()
    for key in ("ArrowDown", "j", "Enter"):
        page.keyboard.press(key)
    page.keyboard.type("Say hi")
    with page.expect_response("**live"):  # an update leaves the comment and the focus alone
        page.evaluate("document.dispatchEvent(new Event('visibilitychange'))")
    page.keyboard.type(" here")
    bob.locator(".part").last.scroll_into_view_if_needed()
    bob.get_by_label("Comment on line 1000").click()
    page.keyboard.type("Too long")
    button(page, "Review and send").click()
    page.keyboard.type("Nearly")
    page.keyboard.press("Control+Enter")
    eventually(lambda: len(project.calls("bob implement")) == 2)
    assert (
        "Nearly\n\nAddress these comments.\n\n"
        f'`<b>code.py`, line 2:\n\n        return "{SHOWN}"\n\nSay hi here\n\n'
        "`long.txt`, line 1000:\n\n    1000\n\nToo long"
    ) in project.prompt("bob implement")
    page.set_viewport_size({"width": 1280, "height": 800})
    expect(page.locator("#timeline li:has-text('awaiting-decision')")).to_have_count(2)
    expect(page.get_by_label("Candidate")).to_have_value("")  # or bob would get the next one too


def judge_and_land(project, page):
    button(page, "Ask the judge, then land").click()
    stands(page, "landed")
    assert project.read("<b>code.py").endswith("# second\n")
    page.keyboard.press("3")
    expect(page.locator("#analysis")).to_contain_text("alike")
    expect(page.locator(".winner h2")).to_contain_text("bob")
    button(page, "Undo").click()
    page.get_by_role("dialog").get_by_role("button", name="Undo").click()
    stands(page, "undone")
    assert project.read("long.txt") is None


def answer_and_meet_a_change(project, page):
    page.keyboard.press("b")
    project.run("--no-land", id="asks", task=f"Indent {HOSTILE[:30]}", code=3)
    expect(page.locator("#needs-you")).to_contain_text("Tabs or spaces?")
    page.locator("#needs-you a").click()
    page.get_by_label("Your answer").fill("Tabs")
    button(page, "Answer, without landing").click()
    stands(page, "ready")
    look_at_notes_and_artifacts(page)
    assert "Tabs" in project.state("asks")["instructions"][0]["text"]
    page.locator("#tab-changes").click()
    line = page.locator(".added code")
    expect(line).to_have_text("2")

    project.cli("tell", "asks", "From a terminal")
    expect(page.locator("#changed")).to_be_visible()
    expect(line).to_have_text("2")
    stands(page, "ready")
    button(page, "Land").click()
    expect(page.get_by_role("alert")).to_contain_text("has changed since you looked")
    page.get_by_label("Ask for changes").fill("Keep these words")
    button(page, "Send, without landing").click()
    expect(page.get_by_role("alert").locator(".red")).to_have_count(1)
    expect(page.get_by_label("Ask for changes")).to_have_value("Keep these words")
    assert project.read("answer.txt") is None

    button(page, "Show the new version").click()
    expect(line).to_have_text("3")
    button(page, "Land").click()
    stands(page, "landed")
    assert project.read("answer.txt") == "3\n"


def look_at_notes_and_artifacts(page):
    is_text(page, "#notes")
    expect(page.get_by_role("img", name="ann/shot.png")).to_have_attribute("width", "1")
    with page.expect_download() as saved, page.expect_response("**/artifact?*html") as reply:
        button(page, "Save").first.click()
    assert saved.value.path().read_text() == f"{HOSTILE}\n"
    assert saved.value.suggested_filename == "report.html"
    assert reply.value.headers["content-type"] == "application/octet-stream"


def autopilot(project, page):
    page.keyboard.press("n")
    page.get_by_role("textbox", name="Task").fill("Blend")
    page.get_by_label("Fleet").fill("ann,bob")
    button(page, "Autopilot").click()
    stands(page, "landed")
    assert project.read("blend.txt") == "both\n"


def follow_a_swarm(project, page):
    plan = project.plan(chunk("one"), chunk("two", after=["one"]))
    project.cli("run", "Swarm", "--id=swarm", "--bg", plan)
    page.get_by_role("link", name="my repo").click()
    page.get_by_role("link", name="Swarm").click()
    expect(page.locator(".node .status")).to_have_text(["working · one", "waiting · two"])
    expect(page.locator(".edge")).to_have_count(1)
    button(page, "Cancel run").click()
    page.get_by_role("dialog").get_by_role("button", name="Cancel run").click()
    stands(page, "cancelled")


def other_pages_get_nothing(context, page, link):
    """A job's own server on another port, which knows all that the browser's history does."""
    heard, base = [], link.partition("#")[0]

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            heard.extend(name.lower() for name in self.headers)
            self.send_response(200)
            self.send_header("Content-Type", "text/html")
            self.end_headers()
            # Else the browser asks this server for an icon, with this page as the Referer.
            self.wfile.write(b'<link rel="icon" href="data:,">')
            self.wfile.write(f'<iframe src="{base}"></iframe>'.encode())

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        other, address = context.new_page(), f"http://127.0.0.1:{server.server_port}/"
        other.goto(page.url)  # a second tab of the user's own is signed in
        stands(other, "cancelled")
        # The page itself leads there, as an address that is typed never has a Referer.
        with other.expect_navigation(url=address):
            other.evaluate("url => { location.href = url }", address)
        server.shutdown()
    assert {"cookie", "authorization", "referer"}.isdisjoint(heard)
    assert other.frames[1].locator(".brand").count() == 0
    asking = "url => fetch(url, {credentials: 'include'}).then(() => 'read', () => 'refused')"
    assert other.evaluate(asking, f"{base}board") == "refused"
