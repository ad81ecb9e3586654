import subprocess

import pytest

from tests.web.browser import CHROMIUM, browser


@pytest.fixture
def serve(project):
    """Start `cyberine web`. The process has the link that it printed as `link`."""
    started = []

    def start(*flags):
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        web = subprocess.Popen(
            ["cyberine", "web", *flags], cwd=project.path, env=project.env, text=True, **pipes
        )
        started.append(web)
        web.link = web.stdout.readline().strip()
        assert web.link, web.stderr.read()
        return web

    yield start
    for web in started:
        web.terminate()
        said = web.communicate()[1]
        assert "Traceback" not in said, said


@pytest.fixture
def page(project):
    """Give a tab of Chromium. An error in a script, or a request to elsewhere, fails the test."""
    if not CHROMIUM:
        pytest.skip("chromium is not installed")
    with browser(project.root / "profile") as context:
        page, problems, urls = context.pages[0], [], []
        page.on("pageerror", lambda error: problems.append(error))
        page.on("console", lambda one: "Content Security" in one.text and problems.append(one.text))
        page.on("request", lambda request: urls.append(request.url))
        yield page
    assert problems == []
    assert all(url.startswith("http://127.0.0.1:") for url in urls)
