"""Who may ask the server, and what becomes of a command when it stops."""

import re
import signal
import sys
from contextlib import suppress

import httpx
import psutil

from tests.project import eventually
from tests.stories.test_backlogs import Night


def test_only_the_holder_of_the_token_gets_in_and_a_command_outlives_the_server(project, serve):
    project.engine("a", "[ $CYBERINE_TURN = 1 ] || await go; echo $CYBERINE_TURN > out.txt")
    version = project.run("--fleet=a", "--check=true", "--no-land")["version"]
    web = serve()
    origin, port, prefix, first = re.fullmatch(r"(.*:(\d+))(/\w+)/#link=(\w+)", web.link).groups()
    http = httpx.Client(base_url=origin + prefix, trust_env=False, timeout=60)

    def status(path, token="", method="GET", **headers):
        headers = {name.replace("_", "-"): value for name, value in headers.items()}
        reply = http.request(method, path, headers={"authorization": token, **headers})
        assert "frame-ancestors 'none'" in reply.headers["content-security-policy"]
        assert "unsafe" not in reply.headers["content-security-policy"]
        assert reply.headers["referrer-policy"] == "no-referrer"
        assert "set-cookie" not in reply.headers
        return reply.status_code

    listening = psutil.Process(web.pid).net_connections()
    assert {one.laddr.ip for one in listening} == {"127.0.0.1"}
    print(file=web.stdin, flush=True)
    link = web.stdout.readline().strip().rpartition("=")[2]
    assert status("/session", first, "POST", origin=origin) == 401
    assert status("/board", link) == 401
    token = http.post("/session", headers={"authorization": link, "origin": origin}).json()
    assert status("/session", link, "POST", origin=origin) == 401

    run = re.search(
        r'href="#(/runs/\w+/r)"', http.get("/board", headers={"authorization": token}).text
    )[1]
    for path in ("/board", "/new", run, f"{run}/logs", run.removesuffix("/r")):
        assert [status(path, one) for one in ("", link, token)] == [401, 401, 200], path
    assert status("/static/page.js") == 200
    for path in ("/", "/static/page.js", "/board", f"{prefix}/static/%2e%2e/app.py"):
        assert status(origin + path) == 401
    assert status(run, method="POST", origin=origin) == 401
    assert status(run, token, "POST") == status(run, token, "POST", origin="null") == 403
    assert status("/board", token, origin="http://127.0.0.1:21000") == 403
    assert status("/static/page.js", sec_fetch_site="same-site") == 403
    for host in ("example.com", f"localhost:{port}", f"127.0.0.1.example.com:{port}"):
        assert status("/board", token, host=host) == 403
    assert (
        status("/board", token, host="127.0.0.1:9", origin="http://127.0.0.1:9") == 200
    )  # a tunnel

    http.headers.update({"authorization": token, "origin": origin})
    for bad in (b"\xff", b"[]", b'{"verb": "land"}', b'{"verb": "land", "version": ""}'):
        assert (reply := http.post(run, content=bad)).status_code == 400
        assert reply.json()["hint"]
    assert "no run" in http.get(f"{run}x").json()["error"]
    assert "has changed" in http.get(f"{run}/part?digest=0").json()["error"]
    assert "already in use" in project.execute("cyberine", "web", f"--port={port}").stderr
    assert "to a file" in project.cli("web", code=2).stderr

    assert http.post(run, json={"verb": "tell", "version": version, "text": "Again"}).is_success
    eventually(lambda: len(project.calls("implement")) == 2)
    readable = []
    for process in project.processes():
        with suppress(psutil.NoSuchProcess):  # the agent waits in short sleeps
            readable.append(str((process.cmdline(), process.environ())).encode())
    assert readable
    readable += [path.read_bytes() for path in project.home.rglob("*") if path.is_file()]
    assert not any(secret.encode() in one for one in readable for secret in (token, link))
    with http.stream("GET", f"{run}/logs"):
        web.send_signal(signal.SIGINT)
        assert web.wait() == 0
    project.signal("go")
    assert project.read("out.txt", project.rested()["result"]) == "2\n"


def test_without_the_extra_the_error_says_how_to_get_it(project):
    script = "import sys; sys.modules['uvicorn'] = None; import cyberined.__main__"

    done = project.execute(sys.executable, "-c", script, "web")

    assert (done.returncode, "pip install '.[web]'" in done.stderr) == (2, True)


def test_the_page_shows_a_backlog_with_its_items(project, serve):
    night = Night(project)
    night.put(verdict_a="VERDICT: risk")
    night.give("a b", "--order=list")
    night.wait(code=3)
    origin, prefix, link = re.fullmatch(r"(.*:\d+)(/\w+)/#link=(\w+)", serve().link).groups()
    http = httpx.Client(base_url=origin + prefix, trust_env=False, timeout=60)
    token = http.post("/session", headers={"authorization": link, "origin": origin}).json()

    def page(path):
        return http.get(path, headers={"authorization": token}).raise_for_status().text

    board = page("/board")
    assert ("0 of 2 items done" in board, f'/{night.ids["b"]}"' in board) == (True, False)
    assert f"{night.ids['b']} waits for {night.ids['a']}" in board
    runs = re.search(r'href="#(/runs/\w+)/todo"', board)[1]
    # The backlog's page names an item by its place in the list.
    for name, first in (("todo", "item 1"), (night.ids["b"], night.ids["a"])):
        assert f"It lands by itself after {first}" in page(f"{runs}/{name}")
        assert page(f"{runs}/{name}?tab=changes")
