"""Headless Chromium that can reach nothing but the loopback address."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from playwright.sync_api import BrowserContext, sync_playwright

# The full browser first, as it makes requests that the headless shell does not, such as for icons.
CHROMIUM = shutil.which("chromium") or shutil.which("chromium-headless-shell")
_OFFLINE = ["--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1", "--no-proxy-server"]


@contextmanager
def browser(profile: Path) -> Iterator[BrowserContext]:
    with sync_playwright() as playwright:
        context = playwright.chromium.launch_persistent_context(
            profile, executable_path=CHROMIUM, args=[*_OFFLINE, "--disable-gpu"]
        )
        try:
            yield context
        finally:
            context.close()
