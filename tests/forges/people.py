"""What a team does on a forge, in the same words for a real Gitea and for the loopback servers.

`maintainer` reviews and merges. `tester` is the account of the person who asks for the work.
"""

from typing import NamedTuple

from cyberined.forges.rest import PAGE_SIZE
from tests.project import eventually

_OWN = "<!-- cyberine: "


class Pull(NamedTuple):
    target: str
    state: str
    body: str
    is_draft: bool
    reviewers: list
    labels: list


class _People:
    def __init__(self, project, url):
        self.project, self.url = project, url

    def tip(self, branch):
        return self.project.git("ls-remote", self.url, f"refs/heads/{branch}").partition("\t")[0]

    def _fetch(self):
        self.project.git("fetch", "-qfp", self.url, "refs/heads/*:refs/seen/*")

    def read(self, branch, path):
        self._fetch()
        return self.project.read(path, f"refs/seen/{branch}")

    def changes(self, number, branch):
        """List the files that a pull request shows."""
        between = f"refs/seen/{self.pull(number).target}...refs/seen/{branch}"
        self._fetch()
        return self.project.git("diff", "--name-only", between).split()

    def push(self, branch, files):
        """Commit by hand on a branch of the forge, and return the commit."""
        project, clone = self.project, self.project.root / "by-hand"
        if not clone.exists():
            project.git("clone", "-q", self.url, clone)
        project.git("fetch", "-q", cwd=clone)
        project.git("switch", "-q", "--detach", f"origin/{branch}", cwd=clone)
        project.write(files, clone)
        project.git("add", ".", cwd=clone)
        project.git("commit", "-qm", "By hand", cwd=clone)
        project.git("push", "-q", "origin", f"HEAD:{branch}", cwd=clone)
        return project.git("rev-parse", "HEAD", cwd=clone)

    def replies(self, number):
        """List cyberine's comments, each with the file that it is on."""
        return [(path, body) for path, body in self._comments(number) if body.startswith(_OWN)]

    def reply_with(self, number, words):
        def found():
            return next((one for one in self.replies(number) if words in one[1]), None)

        return eventually(found, f"a reply with '{words}'")


class OnLoopback(_People):
    def __init__(self, project, server):
        super().__init__(project, server.remote_url())
        self.server, self.settings = server, {}
        server.access["tester"], server.emails = "write", {"tester@example.com": "tester"}
        server.page_size = PAGE_SIZE  # or a full page would keep its ETag unknown to the client
        server.become_origin(project)

    def protect_main(self):
        self.project.write(
            {"hooks/update": "#!/bin/sh\n[ $1 != refs/heads/main ]\n"}, self.server.bare()
        )

    def pull(self, number):
        one = self.server.pulls[number]
        return Pull(one.target, one.state, one.body, one.draft, one.reviewers, one.labels)

    def comment(self, number, body, path=None):
        place = {"path": path, "line": 1} if path else {}
        return self.server.comment(self.server.pulls[number], body, **place)

    def approve(self, number, by, body=""):
        self.server.approve(self.server.pulls[number], by, body)

    def approval_status(self, number):
        return self.server.approval_status(self.server.pulls[number])

    def ci(self, number, failure=None):
        state = "failed" if failure else "passed"
        self.server.set_job(self.server.pulls[number], "unit", state, failure or "")

    def squash(self, number):
        self.server.merge(self.server.pulls[number], "squash", delete_branch=True)

    def _comments(self, number):
        notes = list(self.server.pulls[number].notes)
        paths = {one.thread: one.path for one in notes if one.thread and one.path}
        return [(paths.get(one.thread), one.body) for one in notes]


class OnGitea(_People):
    def __init__(self, project, gitea):
        self.gitea = gitea
        self.users = {name: gitea.user(name) for name in ("maintainer", "tester", "bot")}
        self.name = gitea.repository(self.users["maintainer"], "app")
        for name in ("tester", "bot"):
            gitea.collaborator(self.name, self.users[name])
        super().__init__(project, gitea.clone_url(self.users["maintainer"], self.name))
        project.git("remote", "add", "origin", gitea.clone_url(self.users["bot"], self.name))
        project.git("push", "-qu", "origin", "main")
        project.env["GITEA_TOKEN"], self.settings = self.users["bot"].token, {"url": gitea.url}
        self.api("POST", "labels", name="agent", color="#00aabb")

    def api(self, method, path, /, by="maintainer", **json):
        return self.gitea.api(self.users[by], method, f"repos/{self.name}/{path}", **json)

    def protect_main(self):
        self.api("POST", "branch_protections", rule_name="main", required_approvals=1)

    def pull(self, number):
        one = self.api("GET", f"pulls/{number}")
        reviewers = [user["login"] for user in one["requested_reviewers"] or ()]
        state, labels = (
            "merged" if one["merged"] else one["state"],
            [x["name"] for x in one["labels"]],
        )
        return Pull(one["base"]["ref"], state, one["body"], one["draft"], reviewers, labels)

    def comment(self, number, body, path=None):
        if path:
            remark = {"path": path, "new_position": 1, "body": body}
            self.api("POST", f"pulls/{number}/reviews", event="COMMENT", comments=[remark])
        else:
            self.api("POST", f"issues/{number}/comments", body=body)

    def approve(self, number, by, body=""):
        self.api("POST", f"pulls/{number}/reviews", by=by, event="APPROVED", body=body)

    def _head(self, number):
        return self.tip(self.api("GET", f"pulls/{number}")["head"]["ref"])

    def approval_status(self, number):
        statuses = self.api("GET", f"commits/{self._head(number)}/status")["statuses"] or ()
        return next((one["status"] for one in statuses if one["context"] != "unit"), None)

    def ci(self, number, failure=None):
        status = {"state": "failure" if failure else "success", "description": failure or ""}
        self.api("POST", f"statuses/{self._head(number)}", context="unit", **status)

    def squash(self, number):
        self.gitea.merge(self.users["maintainer"], self.name, number, "squash", delete_branch=True)

    def _comments(self, number):
        found = self.api("GET", f"issues/{number}/comments")
        for review in self.api("GET", f"pulls/{number}/reviews"):
            found += self.api("GET", f"pulls/{number}/reviews/{review['id']}/comments")
        return [(one.get("path"), one["body"]) for one in found]
