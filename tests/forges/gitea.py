"""A real Gitea on a loopback port."""

import os
import socket
import subprocess
from contextlib import contextmanager, suppress
from typing import NamedTuple

import httpx

from cyberined.model.base import now
from tests.project import eventually, need

_PASSWORD = "dummy-password"
_ADMIN = "site-admin"
_SCOPES = ["write:repository", "write:issue", "read:user", "read:organization"]
_SETTINGS = """\
WORK_PATH = {root}
[server]
HTTP_ADDR = 127.0.0.1
HTTP_PORT = {port}
ROOT_URL = http://127.0.0.1:{port}/
DISABLE_SSH = true
OFFLINE_MODE = true
[repository]
ROOT = {root}/repositories
[database]
DB_TYPE = sqlite3
SQLITE_JOURNAL_MODE = WAL
SQLITE_TIMEOUT = 20000
[security]
INSTALL_LOCK = true
PASSWORD_HASH_ALGO = pbkdf2$1$16
[api]
MAX_RESPONSE_ITEMS = {page_size}
[indexer]
ISSUE_INDEXER_TYPE = db
[queue]
TYPE = channel
BATCH_LENGTH = 1
[cron.update_checker]
ENABLED = false
[log]
LEVEL = Warn
"""


class User(NamedTuple):
    name: str
    token: str


class Gitea:
    """Projects are named `owner/name`. Lists have short pages, so that every client must page."""

    page_size = 5

    def __init__(self, url, root):
        self.url, self._root = url, root
        self._http = httpx.Client(base_url=f"{url}/api/v1", trust_env=False, timeout=60)

    def api(self, user, method, path, /, **json):
        """Make a request that must succeed, as the user or, with None, as the site's admin."""
        auth = (user.name if user else _ADMIN, _PASSWORD)
        reply = self._http.request(method, path, auth=auth, json=json or None)
        assert reply.is_success, f"{method} {path}: {reply.status_code} {reply.text}"
        return reply.json() if reply.content else None

    def clear(self):
        """Delete all users but the site's admin, with their repositories and organisations."""
        while names := {one["login"] for one in self.api(None, "GET", "admin/users")} - {_ADMIN}:
            for name in names:
                self.api(None, "DELETE", f"admin/users/{name}?purge=true")

    def user(self, name):
        """Make a user, whose token has just the scopes that docs/forges.md asks for."""
        account = {"username": name, "email": f"{name}@example.com", "password": _PASSWORD}
        self.api(None, "POST", "admin/users", **account, must_change_password=False)
        made = self.api(User(name, ""), "POST", f"users/{name}/tokens", name="t", scopes=_SCOPES)
        return User(name, made["sha1"])

    def repository(self, owner, name, **options):
        """Make an empty repository, or with `auto_init=True` one that has a README on main."""
        made = self.api(owner, "POST", "user/repos", name=name, default_branch="main", **options)
        return self._without_update_hook(made["full_name"])

    def _without_update_hook(self, project):
        """Save each push one start of Gitea's program. This hook guards only `refs/pull/`."""
        (self._root / "repositories" / f"{project}.git" / "hooks" / "update").unlink()
        return project

    def collaborator(self, project, user, permission="write"):
        self.api(None, "PUT", f"repos/{project}/collaborators/{user.name}", permission=permission)

    def fork(self, user, project):
        name = project.partition("/")[2]
        made = self.api(user, "POST", f"repos/{project}/forks", name=name)
        return self._without_update_hook(made["full_name"])

    def upload(self, user, project, number, content):
        """Attach an image to an issue, and return the link to write in its text."""
        path, files = f"repos/{project}/issues/{number}/assets", {"attachment": ("a.png", content)}
        reply = self._http.post(path, auth=(user.name, _PASSWORD), files=files)
        return f"/attachments/{reply.raise_for_status().json()['uuid']}"

    def clone_url(self, user, project):
        return f"{self.url.replace('://', f'://{user.name}:{user.token}@')}/{project}.git"

    def merge(self, user, project, number, how="merge", delete_branch=False):
        """Merge a pull request, as soon as Gitea has checked that it can."""
        path = f"repos/{project}/pulls/{number}"
        eventually(lambda: self.api(user, "GET", path)["mergeable"], "being mergeable")

        def is_merged():
            form = {"Do": how, "delete_branch_after_merge": delete_branch}
            reply = self._http.post(f"{path}/merge", auth=(user.name, _PASSWORD), json=form)
            assert reply.is_success or "try again later" in reply.text, reply.text
            return reply.is_success

        eventually(is_merged, "the merge")

    def fail_actions_job(self, project, log):
        """Act as the runner of the project's next Actions job, which has `runs-on: any`."""
        headers = {}

        def call(method, **message):
            url = f"{self.url}/api/actions/runner.v1.RunnerService/{method}"
            return self._http.post(url, json=message, headers=headers).raise_for_status().json()

        token = self.api(None, "POST", f"repos/{project}/actions/runners/registration-token")
        runner = call("Register", name="runner", labels=["any"], **token)["runner"]
        headers |= {"x-runner-uuid": runner["uuid"], "x-runner-token": runner["token"]}
        task, at = eventually(lambda: call("FetchTask").get("task"))["id"], now().isoformat()
        call("UpdateLog", taskId=task, rows=[{"time": at, "content": log}], noMore=True)
        call("UpdateTask", state={"id": task, "result": "RESULT_FAILURE", "stoppedAt": at})

    def is_up(self):
        with suppress(httpx.TransportError):
            return self._http.get("version").is_success
        return False


@contextmanager
def running_gitea(root):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    (root / "app.ini").write_text(_SETTINGS.format(root=root, port=port, page_size=Gitea.page_size))
    # Gitea refuses to run as root.
    as_user = ["unshare", "--map-user=1000", "--map-group=1000"] if os.geteuid() == 0 else []
    command = [*as_user, os.path.realpath(need("gitea")), "--config", str(root / "app.ini")]
    env = {"HOME": str(root), "USER": "git", "PATH": os.environ["PATH"]}
    env["GOGC"] = "400"  # each hook starts the program, which collects garbage as it starts
    admin = ["admin", "user", "create", "--admin", "--must-change-password=false"]
    admin += [f"--username={_ADMIN}", f"--password={_PASSWORD}", "--email=admin@example.com"]
    with (root / "output").open("w") as output:
        how = {"env": env, "cwd": root, "stdout": output, "stderr": output}
        for arguments in (["migrate"], admin):
            code = subprocess.call([*command, *arguments], **how)
            assert code == 0, (root / "output").read_text()
        with subprocess.Popen([*command, "web"], **how) as server:
            gitea = Gitea(f"http://127.0.0.1:{port}", root)
            try:
                eventually(lambda: server.poll() is not None or gitea.is_up(), "Gitea's start")
                assert server.poll() is None, (root / "output").read_text()
                yield gitea
            finally:
                gitea._http.close()
                server.kill()
