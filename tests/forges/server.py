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
import uuid
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import UTC, datetime
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple
from urllib.parse import parse_qsl, unquote, urlencode

import trustme

from cyberined.forges.base import APPROVAL_STATUS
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
    first_line: int | None = None
    is_on_old_side: bool = False
    thread: int | None = None
    """The id of the first note of its thread."""
    is_resolved: bool = False


@dataclass(eq=False)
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
    ended_at: str | None = None
    pushes: dict = field(default_factory=dict)
    """When each commit became its head."""
    reviewers: list = field(default_factory=list)
    is_queued: bool = False
    queue_events: list = field(default_factory=list)
    """Each is a note whose body is `added` or `removed`."""
    dequeued: tuple | None = None
    """Its head when it failed in the merge queue, the commit that was tested, and the time."""
    blockers: list = field(default_factory=list)
    sub_issues: list = field(default_factory=list)

    @property
    def labels(self):
        return sorted({one.body for one in self.labellings})


@dataclass
class Job:
    id: int
    name: str
    commit: str
    state: str
    """`running`, `passed`, `failed`, `timed_out`, `cancelled`, or `manual` if it needs a person."""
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
    me = "me"
    token = "dummy-forge-token-0123456789"
    page_size = 3
    must_be_up_to_date = False
    required = ()
    """The names of the jobs that `main` requires. GitLab has `may_fail` for the others instead."""
    closes_pulls_into_deleted_branches = False

    def __init__(self, root):
        self.root = root
        self.access = {"me": "write", "maintainer": "admin", "visitor": "read"}
        self.pulls, self.issues, self.jobs = {}, {}, []
        self.emails, self.uploads = {}, {}
        self.teams = {"team/core": ["maintainer"]}
        self.requests, self.statuses = [], []
        self.next_responses = []
        """Each is sent in place of one reply."""
        self.is_down = False
        self._is_behind = {}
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
            # Or a call that is cancelled before its handshake would keep all others from an answer.
            server.socket = context.wrap_socket(
                server.socket, server_side=True, do_handshake_on_connect=False
            )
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

    def commit(self, branch, parent=None):
        """Put an empty commit on the branch, on top of the branch `parent`, and return it."""
        empty_tree = "4b825dc642cb6eb9a060e54bf8d69288fbee4904"
        parents = ("-p", self.tip(parent)) if parent else ()
        tree = f"{self.tip(parent)}^{{tree}}" if parent else empty_tree
        made = self.git("commit-tree", *parents, "-m", f"Change {next(self._ids)}", tree)
        self.git("update-ref", f"refs/heads/{branch}", made)
        return made

    def at_once(self):
        """Return a context in which no request is answered."""
        return self._lock

    def comment(self, item, body, author="maintainer", *, reply_to=None, **more):
        """Comment on one of `pulls` or `issues`; with `path` and `line`, on a line."""
        with self._lock:
            note = Note(next(self._ids), author, body, _now(), **more)
            if reply_to:
                place = ("path", "line", "first_line", "is_on_old_side", "is_resolved")
                vars(note).update({name: getattr(reply_to, name) for name in place})
                note.thread = reply_to.thread = reply_to.thread or reply_to.id
            elif note.path:
                note.thread = note.id
            item.notes.append(note)
            item.updated = note.at
            return note

    def approve(self, pull, by="maintainer", body=""):
        return self.comment(pull, body, by, kind="approval")

    def resolve(self, note):
        with self._lock:
            for pull in self.pulls.values():
                for one in pull.notes:
                    one.is_resolved |= one.thread is not None and one.thread == note.thread

    def upload(self, issue, content):
        """Upload an image, and return the link to write in the issue's text or in a comment."""
        name = uuid.uuid4()
        self.uploads[name.hex] = content
        return self.link_to_upload(name)

    def add_issue(self, title, body="", author="visitor"):
        number = self.next_number(self.issues)
        self.issues[number] = Item(number, title, body, author, _now())
        return self.issues[number]

    def label(self, issue, name, by="maintainer"):
        issue.labellings.append(Note(next(self._ids), by, name, _now()))
        issue.updated = _now()

    def set_job(self, pull, name, state, log="", *, is_external=False, may_fail=False):
        """Report a job on a commit, or on a pull request's head, in place of its earlier try."""
        with self._lock:
            head = pull if isinstance(pull, str) else self.head(pull)
            self.jobs = [job for job in self.jobs if (job.commit, job.name) != (head, name)]
            self.jobs.append(Job(next(self._ids), name, head, state, log, is_external, may_fail))

    def fail_job(self, pull, name, log):
        self.set_job(pull, name, "failed", log)

    def fail_in_queue(self, pull, name, log):
        """Test its squashed commit in the merge queue, and drop it for a job's failure."""
        with self._lock:
            head, target = self.head(pull), f"refs/heads/{pull.target}"
            tested = self.git("commit-tree", "-p", target, "-m", "Queued", f"{head}^{{tree}}")
            self.set_job(tested, name, "failed", log)
            pull.is_queued, pull.dequeued = False, (head, tested, _now())
            for event in ("added", "removed"):
                pull.queue_events.append(Note(next(self._ids), "maintainer", event, _now()))

    def approval_status(self, pull):
        with self._lock:
            jobs = (job for job in self.jobs_of(self.head(pull)) if job.name == APPROVAL_STATUS)
            return next(("success" if job.state == "passed" else "pending" for job in jobs), None)

    def merge(self, pull, how="merge", by="maintainer", delete_branch=False):
        """Merge by `merge`, `squash` or `fast-forward`, and return the target's new tip.

        If the merge itself deletes the branch, the pull requests into that go to the target.
        """
        with self._lock:
            head, target = self.head(pull), f"refs/heads/{pull.target}"
            tip = head
            if how != "fast-forward":
                tree = self.git("merge-tree", "--write-tree", target, head)
                parents = ["-p", target, *(["-p", head] if how == "merge" else [])]
                tip = self.git("commit-tree", *parents, "-m", pull.title, tree)
            self.git("update-ref", target, tip)
            pull.merged_as, pull.merged_how, pull.is_queued = tip, how, False
            self._end(pull, "merged", by)
            if delete_branch:
                for child in self.pulls.values():
                    above = (self.project, child.target, child.state)
                    if above == (pull.source, pull.branch, "open"):
                        child.target, child.updated = pull.target, _now()
                self.delete_branch(pull.branch, pull.source)
            return tip

    def delete_branch(self, name, project=None):
        with self._lock:
            for pull in self.pulls.values():
                self.head(pull)
            self.git("update-ref", "-d", f"refs/heads/{name}", project=project)
            for pull in self.pulls.values():
                self.head(pull)

    def close(self, item, by="maintainer"):
        with self._lock:
            if item.branch:
                self.head(item)
            self._end(item, "closed", by)

    def reopen(self, item):
        with self._lock:
            item.state, item.ended_by, item.ended_at, item.updated = "open", None, None, _now()

    def _end(self, item, state, by):
        item.state, item.ended_by = state, by
        item.updated = item.ended_at = _now()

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
        # Starting git for each request would take most of the server's time.
        if not (self.bare(project) / "packed-refs").exists():
            with suppress(FileNotFoundError):
                return (self.bare(project) / "refs/heads" / branch).read_text().strip()
        ref = f"refs/heads/{branch}"
        return self.git("rev-parse", "--verify", ref, project=project, check=False)

    def head(self, pull):
        """Return its head, having taken note of pushes to its branches and of their deletion."""
        with self._lock:
            if pull.state != "open":
                return pull.last_head
            tip = self.tip(pull.branch, pull.source)
            if tip and tip != pull.last_head:
                pull.last_head = tip
                pull.updated = pull.pushes[tip] = _now()
                if pull.source != self.project:
                    self.git("fetch", "--quiet", self.bare(pull.source), pull.branch)
            if not tip or (self.closes_pulls_into_deleted_branches and not self.tip(pull.target)):
                self._end(pull, "closed", "maintainer")
            return pull.last_head

    def is_behind(self, pull):
        pair = (self.tip(pull.target), self.head(pull))
        if all(pair) and pair not in self._is_behind:
            self._is_behind[pair] = self.git("merge-base", *pair, check=False) != pair[0]
        return self._is_behind.get(pair, False)

    def jobs_of(self, commit):
        return [job for job in self.jobs if job.commit == commit]

    def edit(self, item, **changes):
        vars(item).update({name: new for name, new in changes.items() if new is not None})
        item.updated = _now()

    def open_pull(self, source, branch):
        found = (one for one in self.pulls.values() if (one.source, one.branch) == (source, branch))
        return next((one for one in found if one.state == "open"), None)

    def add_pull(self, title, body, source, branch, target, *, draft):
        number = self.next_number(self.pulls)
        pull = self.pulls[number] = Item(
            number, title, body, self.me, _now(), branch, source, target
        )
        pull.draft = draft
        self.head(pull)
        return pull

    def user_id(self, name):
        return [self.bot, self.me, *self.access].index(name) + 1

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
            if request.headers["host"] == self.other_host or request.path in self.files:
                return Response(200, self.files[request.path])
            if self.is_down:
                return Response(503, b"<html>Down for maintenance</html>")
            if self.next_responses:
                return self.next_responses.pop(0)
            if not request.path.startswith((self.api_path, "/api/graphql")):
                return Response(404, b"<html>Not found</html>")
            token = request.headers.get("authorization", "").removeprefix("Bearer ")
            if self.token not in (token, request.headers.get("private-token")):
                return self.unauthorized
            return self.dispatch(request)

    def dispatch(self, request):
        if request.path == "/api/graphql":
            return Response(200, self.graphql(request.body["query"], request.body["variables"]))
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

    def exchange(self, method, target, headers, sent):
        """Answer a request of HTTP with its status, its content and its headers."""
        path, _, query = target.partition("?")
        headers = {name.lower(): value for name, value in headers.items()}
        is_json = sent and "json" in headers.get("content-type", "")
        body = json.loads(sent) if is_json else dict(parse_qsl(sent.decode())) or None
        request = Request(method, path, dict(parse_qsl(query)), headers, body)
        status, content, extra = self.respond(request)
        extra = {"Content-Type": "text/plain"} | (extra or {})
        if not isinstance(content, bytes):
            content, extra["Content-Type"] = json.dumps(content).encode(), "application/json"
        if status == 200 and method == "GET":
            extra["ETag"] = f'W/"{hashlib.sha256(content).hexdigest()}"'
            if headers.get("if-none-match") == extra["ETag"]:
                status, content, extra = 304, b"", {"ETag": extra["ETag"]}
        self.statuses.append(status)
        return status, content, extra


class _Handler(BaseHTTPRequestHandler):
    disable_nagle_algorithm = True

    def answer(self):
        sent = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        status, content, extra = self.server.forge.exchange(
            self.command, self.path, self.headers, sent
        )
        self.send_response(status)
        for name, value in (extra | {"Content-Length": len(content)}).items():
            self.send_header(name, value)
        self.end_headers()
        with suppress(OSError):  # the client has had enough
            self.wfile.write(content)

    do_GET = do_POST = do_PUT = do_PATCH = answer  # noqa: N815

    def log_message(self, *_):
        pass


def _number_or_text(word):
    return int(word) if word.isdigit() and len(word) < 10 else word


def _now():
    return datetime.now(UTC).isoformat().replace("+00:00", "Z")
