"""Whether the inbox and the web page stay quick with many runs, and with a long diff."""

import re
import threading
from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import httpx
from playwright.sync_api import Page

from benchmarks.interfaces import signed_in, web_page
from benchmarks.old_runs import many_and_few_runs, ratio_row
from benchmarks.rig import Row, medians, rig, timed
from tests.web.browser import browser

_FILES, _LINES_EACH = 40, 500
# Notes when the frame with the first element of a kind has been drawn, in the page's own time.
_WATCH_FOR_PAINT = """
window.painted = () => new Promise((resolve) => {
  const observer = new MutationObserver(() => {
    if (!document.querySelector(".line.added, #bare")) return;
    observer.disconnect();
    requestAnimationFrame(() => setTimeout(() => resolve(performance.now() / 1000)));
  });
  observer.observe(document, { childList: true, subtree: true });
});
window.firstPaint = painted();
"""
_OPEN_CHANGES = """async () => {
  const began = performance.now() / 1000, end = painted();
  document.querySelector("#tab-changes").click();
  return (await end) - began;
}"""


def _get(http: httpx.Client, path: str) -> float:
    return timed(lambda: http.get(path).raise_for_status())


def reading() -> Iterator[Row]:
    with many_and_few_runs() as (many, few), ExitStack() as servers:
        inboxes = (partial(timed, partial(one.run, "cyberine", "inbox")) for one in (many, few))
        yield ratio_row("`inbox`", *medians(9, *inboxes), 2)
        boards, pages = [], []
        for one in (many, few):
            http = signed_in(servers.enter_context(web_page(one)))
            repository = re.findall(r'href="#(/runs/\w+)"', http.get("/board").text)[0]
            boards.append(partial(_get, http, "/board"))
            pages.append(partial(_get, http, f"{repository}/old4"))
        yield ratio_row("the board", *medians(21, *boards), 2)
        yield ratio_row("a run's page", *medians(21, *pages), 2)


class _QuietFiles(SimpleHTTPRequestHandler):
    def log_message(self, *_: object, **__: object) -> None:
        pass


def _load(page: Page, address: str) -> float:
    page.bring_to_front()  # Chromium draws a tab in the background only now and then
    page.goto("about:blank")
    page.goto(address, wait_until="commit")
    return float(page.evaluate("firstPaint"))


def _click(page: Page, address: str) -> float:
    page.bring_to_front()
    page.goto(address)
    page.wait_for_selector("#overview")
    return float(page.evaluate(_OPEN_CHANGES))


def long_diff() -> Iterator[Row]:
    with rig() as bench:
        line = 'def f&(text): return text.split("&")[&]  # the word after number &'
        bench.configure(
            f"for n in $(seq {_FILES}); do seq {_LINES_EACH} | sed 's/.*/{line}/' > m$n.py; done"
        )
        bench.run("cyberine", "run", "Task", "--id=long", "--no-land")
        git_diff = partial(bench.run, "git", "diff", "main", bench.state("long")["result"])
        bench.write(bench.root / "bare.html", '<!doctype html><p id="bare">Hello')
        files = ThreadingHTTPServer(("127.0.0.1", 0), partial(_QuietFiles, directory=bench.root))
        threading.Thread(target=files.serve_forever, daemon=True).start()
        with web_page(bench) as link, browser(bench.root / "profile") as context:
            context.add_init_script(_WATCH_FOR_PAINT)
            (page := context.new_page()).goto(link)
            page.click("#needs-you a")
            page.wait_for_selector("#overview")
            run, other = page.url, context.new_page()
            clicked, loaded, bare, git = medians(
                15,
                partial(_click, page, run),
                partial(_load, other, f"{run}?tab=changes"),
                partial(_load, other, f"http://127.0.0.1:{files.server_port}/bare.html"),
                partial(timed, git_diff),
            )
        files.shutdown()
    for how, seconds in (("after a click", clicked), ("in a new tab", loaded)):
        ratio = seconds / (git + bare)
        measured = (
            f"{seconds * 1000:.0f} ms; `git diff` {git * 1000:.0f} ms "
            f"and a bare page {bare * 1000:.0f} ms: {ratio:.1f}x"
        )
        work = f"first paint of a diff of {_FILES * _LINES_EACH:,} lines, {how}"
        yield Row(work, measured, "at most 3x", ratio <= 3)
