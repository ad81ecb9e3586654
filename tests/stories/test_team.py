"""A bare repository on a box, and a laptop that reaches it over HTTP on loopback."""

import subprocess
import threading
import tomllib
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from tests.project import Project, eventually, need


class GitOverHttp(BaseHTTPRequestHandler):
    def do_GET(self):
        path, _, query = self.path.partition("?")
        cgi = {
            "GIT_PROJECT_ROOT": str(self.server.box.root),
            "GIT_HTTP_EXPORT_ALL": "1",
            "REMOTE_USER": "tester",
            "REQUEST_METHOD": self.command,
            "PATH_INFO": path,
            "QUERY_STRING": query,
            "CONTENT_TYPE": self.headers.get("Content-Type", ""),
            "HTTP_CONTENT_ENCODING": self.headers.get("Content-Encoding", ""),
        }
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        done = subprocess.run(
            ["git", "http-backend"],
            input=body,
            env=self.server.box.env | cgi,
            stdout=subprocess.PIPE,
        )
        self.wfile.write(b"HTTP/1.0 200 OK\r\n" + done.stdout)

    def do_POST(self):
        self.do_GET()

    def log_message(self, *_):
        pass


@pytest.fixture
def box(project):
    project.engine("a", 'echo a > "$CYBERINE_RUN.txt"')
    project.engine("b", 'echo b > "$CYBERINE_RUN.txt"')
    project.configure(fleet=["a"], check="true")
    project.git("clone", "-q", "--bare", ".", "../box.git")
    project.path = project.root / "box.git"
    project.cli("init")
    project.daemon()
    return project


@pytest.fixture
def laptop(box, programs):
    with ThreadingHTTPServer(("127.0.0.1", 0), GitOverHttp) as server:
        server.box = box
        threading.Thread(target=server.serve_forever, daemon=True).start()
        (box.root / "laptop").mkdir()
        laptop = Project(box.root / "laptop", programs)
        laptop.git("clone", "-q", f"http://127.0.0.1:{server.server_port}/box.git", ".")
        yield laptop
        laptop.end_processes()
        server.shutdown()


def push(laptop, message, *options, ref="refs/cyberine/requests/r"):
    return laptop.execute("git", "push", *options, "origin", f"{laptop.request(message)}:{ref}")


def test_a_laptop_with_nothing_but_git_submits_and_reads_the_verdict(box, laptop, programs):
    laptop.env["PATH"] = programs.partition(":")[2]
    assert laptop.execute("sh", "-c", "command -v cyberine").returncode

    assert "queued as r; follow it with `cyberine wait r`" in push(laptop, "Do it").stderr
    box.rested()
    laptop.git("pull", "-q")
    laptop.git("fetch", "-q", "origin", "refs/notes/cyberine/*:refs/notes/cyberine/*")

    verdict = tomllib.loads(laptop.git("notes", "--ref=cyberine/verdicts", "show", "HEAD"))
    assert (verdict["state"], (laptop.path / "r.txt").read_text()) == ("completed", "a\n")

    said = push(
        laptop, "Again", "--force", "-o", "wait", "-o", "Fleet=b", "-o", "land=never"
    ).stderr
    assert all(words in said for words in ("queued as r-2", "b starts", "r-2 ready (b won)")), said


def test_the_hook_refuses_at_once_what_would_fail_and_what_is_cyberines(box, laptop):
    refusals = {
        "Did you mean 'Cyberine-Mode'?": push(laptop, "Task\n\nCyberine-Mood: swarm"),
        "'verified', 'always' or 'never'": push(laptop, "Task", "-o", "land=maybe"),
        "Did you mean 'codex'?": push(laptop, "Task\n\nCyberine-Fleet: a, codx"),
        "runs/r is written by cyberine alone": push(laptop, "x", ref="refs/cyberine/runs/r"),
        "results/r/final is written": push(laptop, "x", ref="refs/cyberine/results/r/final"),
        "verdicts is written": push(laptop, "x", ref="refs/notes/cyberine/verdicts"),
    }

    for cause, pushed in refusals.items():
        assert (pushed.returncode, cause in pushed.stderr) == (1, True), pushed.stderr
    assert box.refs("refs/cyberine") == []


def test_a_run_is_submitted_followed_and_decided_from_a_clone(box, laptop):
    run = laptop.run("--remote=origin", "--fleet=a,b", "--manual", "--no-land", code=3)
    assert run["state"] == "awaiting-decision"
    assert "+b" in laptop.cli("diff", "r", "b").stdout

    assert "no candidate 'c'" in laptop.cli("pick", "r", "c", code=1).stderr
    assert laptop.json("pick", "r", "b")["state"] == "ready"
    assert laptop.json("land", "r")["landed"] == box.tip() == laptop.tip("origin/main")

    assert laptop.verdict()["winner"] == "b"
    assert box.refs("refs/cyberine/commands") + box.refs("refs/cyberine/replies") == []


def test_a_clone_can_tell_an_agent_and_change_the_check(box, laptop):
    box.engine(
        "a", 'grep -m1 -o "it.s [0-9]*%" "$CYBERINE_PROMPT_FILE" > told.txt || echo no > told.txt'
    )
    laptop.run("--remote=origin", "--manual", code=3)
    laptop.run("--remote=origin", "--check=false", id="s", code=1)

    laptop.cli("tell", "r", "a", "Say so:\n\n--force it's 100%", code=None)
    laptop.cli("pick", "r", "a")
    assert box.read("told.txt") == "it's 100%\n"

    box.git("update-ref", "refs/heads/main", "main^")
    assert laptop.json("resume", "s", "--check=true\ntest -e told.txt")["merge"] == "merged"


def test_a_background_run_is_found_in_the_remote_that_it_went_to(box, laptop):
    laptop.git("remote", "rename", "origin", "box")
    laptop.git("remote", "add", "origin", ".")

    assert laptop.cli("run", "x", "--remote=box", "--bg", "--id=r", "--no-land").stdout == "r\n"
    assert laptop.json("wait", "r")["state"] == "ready"

    for daemon in box.processes("cyberined"):
        daemon.kill()
    eventually(lambda: not box.processes("cyberined"))
    assert "no daemon is serving" in laptop.cli("land", "r", code=1).stderr
    assert box.refs("refs/cyberine/commands") == []


def test_a_trailer_that_is_not_in_the_last_paragraph_gets_a_warning(box, laptop):
    said = push(laptop, "Task\n\nCyberine-Land: never\n\nSee-Also: this").stderr

    assert "'Cyberine-Land: never' sets nothing" in said
    assert "sets nothing" in box.rested()["notices"][0]


def test_sync_is_for_reading_spares_local_runs_and_lets_a_clone_cancel(box, laptop):
    box.engine("slow", "touch $DESK/began; sleep 600")
    laptop.engine("a", "echo local > local.txt")
    local = laptop.run("--no-land", id="twin")
    box.push("twin")
    box.rested("twin")
    box.push("r", "Slowly\n\nCyberine-Fleet: slow")
    box.await_file("began")

    assert laptop.json("sync") == {"fetched": ["r"]}
    assert laptop.execute("cyberined", "--until-idle", ".").returncode == 0

    assert laptop.json("cancel", "r")["state"] == "cancelled"
    assert (box.processes("sleep"), laptop.calls()) == ([], ["a implement"])
    assert (
        laptop.json("show", "twin")["result"] == laptop.verdict("twin")["result"] == local["result"]
    )


def test_with_allowed_signers_only_their_requests_and_commands_run(box, laptop):
    for name in ("trusted", "stranger"):
        laptop.execute(
            need("ssh-keygen"), "-q", "-t", "ed25519", "-N", "", "-f", str(laptop.home / name)
        )
    box.write(
        {"signers": f"tester@example.com {(laptop.home / 'trusted.pub').read_text()}"}, box.home
    )
    box.configure_user(allowed_signers="~/signers")
    laptop.git("config", "gpg.format", "ssh")

    assert "not signed" in push(laptop, "Unsigned").stderr
    box.git("update-ref", "refs/cyberine/requests/past-the-hook", box.request("Unsigned"))
    assert "not signed" in box.rested("past-the-hook")["reason"]
    assert "not signed" in box.cli("resume", "past-the-hook", code=2).stderr
    laptop.git("config", "user.signingKey", str(laptop.home / "trusted"))
    assert laptop.run("--remote=origin", "--no-land")["state"] == "ready"
    laptop.git("config", "user.signingKey", str(laptop.home / "stranger"))

    assert "not signed" in laptop.cli("land", "r", code=1).stderr
    assert (box.calls(), box.landings()) == (["a implement"], [])


@pytest.mark.parametrize("hooks_path", [None, "relative", "absolute"])
def test_the_users_own_hooks_go_on_working_beside_ours(project, hooks_path):
    directory = {None: project.path / ".git/hooks", "relative": project.path / ".git/own"}.get(
        hooks_path, project.root / "own"
    )
    theirs = "#!/bin/sh\ncat >> $DESK/heard; ! grep -q forbidden $DESK/heard\n"
    project.write({"pre-receive": theirs}, directory)
    if hooks_path:
        project.git(
            "config", "core.hooksPath", "own" if hooks_path == "relative" else str(directory)
        )
    project.cli("init")
    project.cli("init")

    def pushed(name):
        return project.execute(
            "git", "push", ".", f"{project.request('x')}:refs/cyberine/requests/{name}"
        )

    assert "no daemon is serving" in pushed("fine").stderr
    assert pushed("forbidden").returncode == 1
    assert (directory / "pre-receive.local").read_text() == theirs
