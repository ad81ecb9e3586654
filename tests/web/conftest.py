import subprocess

import pytest


@pytest.fixture
def serve(project):
    """Start `cyberine web`. The process has the link that it printed as `link`."""
    started = []

    def start():
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        web = subprocess.Popen(
            ["cyberine", "web"], cwd=project.path, env=project.env, text=True, **pipes
        )
        started.append(web)
        web.link = web.stdout.readline().strip()
        assert web.link, web.stderr.read()
        return web

    yield start
    for web in started:
        web.terminate()
        assert "Traceback" not in web.communicate()[1]
