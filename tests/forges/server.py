"""What the loopback servers for GitHub and GitLab share: HTTPS, a project's state, and its git."""

import hashlib
import itertools
import json
import os
import re
import shlex
import ssl
import subprocess
import threading
from dataclasses import dataclass, field
from datetime import UTC, datetime
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple
from urllib.parse import parse_qsl, unquote, urlencode

import trustme

from tests.project import need


class Request(NamedTuple):
    method: str
    path: str
    query: dict
    headers: dict
    body: dict | None


class Response(NamedTuple):
    status: int
    body: object = None
    """JSON, or bytes to be sent as they are."""
    headers: dict | None = None


@dataclass
class Note:
    id: int
    author: str
    body: str
    at: str
    path: str | None = None
    line: int | None = None
    kind: str = "comment"
    """Or `review`, `approval`, `unsubmitted`, or `system` for the forge's own."""


@dataclass
class Item:
    """A pull request if it has a branch, and else an issue."""

    number: int
    title: str
    body: str
    author: str
    updated: str
    branch: str | None = None
    source: str | None = None
    target: str | None = None
    draft: bool = False
    state: str = "open"
    last_head: str | None = None
    merged_as: str | None = None
    merged_how: str | None = None
    ended_by: str | None = None
    notes: list = field(default_factory=list)
    labellings: list = field(default_factory=list)
    """Each is a note whose body is the label."""

    @property
    def labels(self):
        return sorted({one.body for one in self.labellings})


@dataclass
class Job:
    id: int
    name: str
    commit: str
    state: str
    """`running`, `passed` or `failed`."""
    log: str
    is_external: bool
    may_fail: bool


def route(method, pattern):
    def mark(function):
        function.route = (method, re.compile(pattern))
        return function

    return mark


class ForgeServer:
    """One project, whose pull requests follow the branches of the bare repository `bare()`.

    The user who is logged in is `me`. `maintainer` may write too, and `visitor` may not.
    """

    kind = program = api_path = project = fork = bot = ""
    token = "dummy-forge-token-0123456789"
    page_size = 3

    def __init__(self, root):
        self.root = root
        self.access = {"me": "write", "maintainer": "admin", "visitor": "read"}
        self.pulls, self.issues, self.jobs = {}, {}, []
        self.requests, self.statuses = [], []
        self.next_responses = []
        """Each is sent in place of one reply."""
        self.is_down = False
        self._ids = itertools.count(1000)
        self._lock = threading.RLock()
        self._routes = [getattr(self, name) for name in dir(type(self))[::-1] if name[:3] == "on_"]
        for project in (self.project, self.fork):
            self.bare(project).mkdir(parents=True)
            self.git("init", "--quiet", "--bare", "--initial-branch=main", project=project)
        authority = trustme.CA()
        authority.cert_pem.write_to_path(root / "authority.pem")
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        authority.issue_cert("127.0.0.1").configure_cert(context)
        # The second stands for another host, such as the one that keeps logs.
        self._servers = [ThreadingHTTPServer(("127.0.0.1", 0), _Handler) for _ in range(2)]
        for server in self._servers:
            server.forge = self
            server.socket = context.wrap_socket(server.socket, server_side=True)
            threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        self.host, self.other_host = (f"127.0.0.1:{one.server_port}" for one in self._servers)
        self.url = f"https://{self.host}"
        self.files = {}
        """What the other host serves, by path."""
        self.env = {"SSL_CERT_FILE": str(root / "authority.pem")}

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for server in self._servers:
            server.shutdown()
            server.server_close()

    # Setting the scene

    def remote_url(self, project=None):
        return f"{self.url}/{project or self.project}.git"

    def bare(self, project=None):
        return self.root / "git" / f"{project or self.project}.git"

    def install(self, project):
        """Give a test's `Project` the real `gh` and `glab`, with no network, and no login yet."""
        for name in ("gh", "glab"):
            real = shlex.quote(os.path.realpath(need(name)))
            script = f'#!/bin/sh\nexec unshare --net --map-current-user {real} "$@"\n'
            project.add_program(name, script)
        project.env |= self.env

    def log_in(self, project):
        project.write(self.login_files(), project.home)
        for name in self.login_files():
            (project.home / name).chmod(0o600)

    def become_origin(self, project):
        """Log the `Project` in, make this its `origin`, and push its `main`."""
        self.install(project)
        self.log_in(project)
        project.git("config", "--global", f"url.{self.root}/git/.insteadOf", f"{self.url}/")
        project.git("remote", "add", "origin", self.remote_url())
        project.git("push", "--quiet", "--set-upstream", "origin", "main")
        project.git("push", "--quiet", self.remote_url(self.fork), "main")

    # What people and CI do

    def comment(self, item, body, author="maintainer", **more):
        """Comment on one of `pulls` or `issues`; with `path` and `line`, on a line."""
        item.notes.append(note := Note(next(self._ids), author, body, _now(), **more))
        item.updated = note.at
        return note

    def add_issue(self, title, body="", author="visitor"):
        number = self.next_number(self.issues)
        self.issues[number] = Item(number, title, body, author, _now())
        return self.issues[number]

    def label(self, issue, name, by="maintainer"):
        issue.labellings.append(Note(next(self._ids), by, name, _now()))
        issue.updated = _now()

    def set_job(self, pull, name, state, log="", *, is_external=False, may_fail=False):
        """Report a job on the pull request's head. It replaces an earlier try of that name."""
        with self._lock:
            head = self.head(pull)
            self.jobs = [job for job in self.jobs if (job.commit, job.name) != (head, name)]
            self.jobs.append(Job(next(self._ids), name, head, state, log, is_external, may_fail))

    def fail_job(self, pull, name, log):
        self.set_job(pull, name, "failed", log)

    def merge(self, pull, how="merge", by="maintainer"):
        """Merge by `merge`, `squash` or `fast-forward`, and return the target's new tip."""
        with self._lock:
            head, target = self.head(pull), f"refs/heads/{pull.target}"
            tip = head
            if how != "fast-forward":
                tree = self.git("merge-tree", "--write-tree", target, head)
                parents = ["-p", target, *(["-p", head] if how == "merge" else [])]
                tip = self.git("commit-tree", *parents, "-m", pull.title, tree)
            self.git("update-ref", target, tip)
            pull.state, pull.merged_as, pull.merged_how, pull.ended_by = "merged", tip, how, by
            return tip

    def close(self, item, by="maintainer"):
        with self._lock:
            item.state, item.ended_by = "closed", by

    # For the two APIs

    def git(self, *args, project=None, check=True):
        identity = ["-c", "user.name=Forge", "-c", "user.email=forge@example.com"]
        done = subprocess.run(
            [need("git"), *identity, "-C", self.bare(project), *args],
            env={"PATH": os.environ["PATH"], "HOME": str(self.root), "GIT_CONFIG_NOSYSTEM": "1"},
            capture_output=True,
            text=True,
            check=check,
        )
        return None if done.returncode else done.stdout.strip()

    def tip(self, branch, project=None):
        return self.git(
            "rev-parse", "--verify", f"refs/heads/{branch}", project=project, check=False
        )

    def head(self, pull):
        tip = self.tip(pull.branch, pull.source) if pull.state == "open" else None
        if tip and tip != pull.last_head:
            pull.last_head = tip
            if pull.source != self.project:
                self.git("fetch", "--quiet", self.bare(pull.source), pull.branch)
        return pull.last_head

    def conflicts(self, pull):
        merge = ("merge-tree", "--write-tree", f"refs/heads/{pull.target}", self.head(pull))
        return pull.state == "open" and self.git(*merge, check=False) is None

    def open_pull(self, source, branch):
        found = (one for one in self.pulls.values() if (one.source, one.branch) == (source, branch))
        return next((one for one in found if one.state == "open"), None)

    def add_pull(self, title, body, source, branch, target, *, draft):
        number = self.next_number(self.pulls)
        pull = self.pulls[number] = Item(number, title, body, "me", _now(), branch, source, target)
        pull.draft = draft
        self.head(pull)
        return pull

    def user_id(self, name):
        return [*self.access, self.bot].index(name) + 1

    def page(self, request, items, wrap=lambda items: items):
        number = int(request.query.get("page", 1))
        size = min(int(request.query.get("per_page", 20)), self.page_size)
        # As a forge behind a proxy may, it names a host that is not the one that was asked.
        query = urlencode(request.query | {"page": number + 1})
        link = f'<https://{self.other_host}{request.path}?{query}>; rel="next"'
        headers = {"Link": link} if number * size < len(items) else {}
        return Response(200, wrap(items[(number - 1) * size : number * size]), headers)

    def respond(self, request):
        with self._lock:
            self.requests.append(request)
            if request.headers["host"] == self.other_host:
                return Response(200, self.files[request.path])
            if self.is_down:
                return Response(503, b"<html>Down for maintenance</html>")
            if self.next_responses:
                return self.next_responses.pop(0)
            if not request.path.startswith(self.api_path):
                return Response(404, b"<html>Not found</html>")
            token = request.headers.get("authorization", "").removeprefix("Bearer ")
            if self.token not in (token, request.headers.get("private-token")):
                return self.unauthorized
            for handler in self._routes:
                method, pattern = handler.route
                found = pattern.fullmatch(request.path.removeprefix(self.api_path))
                if found and method == request.method:
                    words = (unquote(word) for word in found.groups())
                    try:
                        reply = handler(request, *(_number_or_text(word) for word in words))
                    except KeyError:
                        break
                    return reply if isinstance(reply, Response) else Response(200, reply)
            return self.not_found


class _Handler(BaseHTTPRequestHandler):
    disable_nagle_algorithm = True

    def answer(self):
        path, _, query = self.path.partition("?")
        sent = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        headers = {name.lower(): value for name, value in self.headers.items()}
        is_json = sent and "json" in headers.get("content-type", "")
        body = json.loads(sent) if is_json else dict(parse_qsl(sent.decode())) or None
        request = Request(self.command, path, dict(parse_qsl(query)), headers, body)
        status, content, extra = self.server.forge.respond(request)
        extra = {"Content-Type": "text/plain"} | (extra or {})
        if not isinstance(content, bytes):
            content, extra["Content-Type"] = json.dumps(content).encode(), "application/json"
        if status == 200 and self.command == "GET":
            extra["ETag"] = f'W/"{hashlib.sha256(content).hexdigest()}"'
            if headers.get("if-none-match") == extra["ETag"]:
                status, content, extra = 304, b"", {"ETag": extra["ETag"]}
        self.server.forge.statuses.append(status)
        self.send_response(status)
        for name, value in (extra | {"Content-Length": len(content)}).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(content)

    do_GET = do_POST = do_PUT = do_PATCH = answer  # noqa: N815

    def log_message(self, *_):
        pass


def _number_or_text(word):
    return int(word) if word.isdigit() and len(word) < 10 else word


def _now():
    return datetime.now(UTC).isoformat().replace("+00:00", "Z")
