"""Headless Chromium that can reach nothing but the loopback address."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from playwright.sync_api import BrowserContext, expect, sync_playwright

# The full browser first, as it makes requests that the headless shell does not, such as for icons.
CHROMIUM = shutil.which("chromium") or shutil.which("chromium-headless-shell")
_OFFLINE = ["--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1", "--no-proxy-server"]
_TIMEOUT_MS = 100_000


@contextmanager
def browser(profile: Path) -> Iterator[BrowserContext]:
    expect.set_options(timeout=_TIMEOUT_MS)
    with sync_playwright() as playwright:
        context = playwright.chromium.launch_persistent_context(
            profile, executable_path=CHROMIUM, args=[*_OFFLINE, "--disable-gpu"]
        )
        context.set_default_timeout(_TIMEOUT_MS)
        try:
            yield context
        finally:
            context.close()


def button(page, name):
    return page.get_by_role("button", name=name, exact=True)


def stands(page, words):
    """Wait until the run on the page is in that state."""
    expect(page.locator("#heading .state")).to_have_text(words)
