"""A loopback GitLab, after the pages of its REST API."""

import time

from tests.forges.server import ForgeServer, Response, route

_PROJECT = "projects/team%2Ftools%2Fapp"
_LEVELS = {"read": 20, "write": 30, "admin": 40}
_STATES = {"running": "running", "passed": "success", "failed": "failed"}


class GitLabServer(ForgeServer):
    """A pipeline has the number of its merge request, and runs in the project of the branch."""

    kind, program, api_path = "gitlab", "glab", "/api/v4/"
    project, fork, bot = "team/tools/app", "me/app", "project_1_bot_4f2a"
    unauthorized = Response(401, {"message": "401 Unauthorized"})
    not_found = Response(404, {"message": "404 Not found"})
    tests_merged_results = False

    def login_files(self):
        host = f'"{self.host}":\n    token: {self.token}\n    user: me\n'
        return {".config/glab-cli/config.yml": f"check_update: false\nhosts:\n  {host}"}

    def rate_limit(self, seconds):
        headers = {"RateLimit-Remaining": 0, "RateLimit-Reset": int(time.time() + seconds)}
        return Response(429, b"Retry later\n", headers | {"Retry-After": seconds})

    def next_number(self, items):
        return len(items) + 1

    def _id(self, project):
        return {self.project: 1, self.fork: 2}[project]

    def _user(self, name):
        return name and {"id": self.user_id(name), "username": name, "state": "active"}

    def _item(self, item):
        kind = "merge_requests" if item.branch else "issues"
        return {
            "id": 500 + item.number,
            "iid": item.number,
            "web_url": f"{self.url}/{self.project}/-/{kind}/{item.number}",
            "title": item.title,
            "description": item.body or None,
            "author": self._user(item.author),
            "state": "opened" if item.state == "open" else item.state,
            "updated_at": item.updated,
            "labels": item.labels,
            "closed_by": self._user(item.ended_by) if item.state == "closed" else None,
        }

    def _merge_request(self, pull):
        conflicts = self.conflicts(pull)
        return self._item(pull) | {
            "sha": self.head(pull),
            "draft": pull.draft,
            "source_branch": pull.branch,
            "source_project_id": self._id(pull.source),
            "has_conflicts": conflicts,
            "merge_status": "cannot_be_merged" if conflicts else "can_be_merged",
            "detailed_merge_status": "conflict" if conflicts else "mergeable",
            "merge_commit_sha": pull.merged_as if pull.merged_how == "merge" else None,
            "squash_commit_sha": pull.merged_as if pull.merged_how == "squash" else None,
            "merge_user": self._user(pull.ended_by) if pull.merged_as else None,
        }

    def _jobs(self, pull):
        """Those of its latest pipeline, which stays its head pipeline until another starts."""
        head = self.head(pull)
        own = self.git("rev-list", head, f"^refs/heads/{pull.target}").split() if self.jobs else []
        tested = next((one for one in own if any(job.commit == one for job in self.jobs)), None)
        return [job for job in self.jobs if job.commit == tested]

    def _pipeline(self, pull):
        if not (jobs := self._jobs(pull)):
            return None
        states = {job.state for job in jobs if not job.may_fail}
        commit = jobs[0].commit
        if self.tests_merged_results:
            parents = ("-p", f"refs/heads/{pull.target}", "-p", commit)
            commit = self.git("commit-tree", *parents, "-m", "Merge", f"{commit}^{{tree}}")
        return {
            "id": pull.number,
            "project_id": self._id(pull.source),
            "sha": commit,
            "status": next((one for one in ("running", "failed") if one in states), "success"),
            "web_url": f"{self.url}/{pull.source}/-/pipelines/{pull.number}",
        }

    def _pipeline_jobs(self, project, number):
        pull = {(self._id(one.source), one.number): one for one in self.pulls.values()}
        return self._jobs(pull[project, number])

    def _job(self, job):
        status = _STATES[job.state]
        return {"id": job.id, "name": job.name, "status": status, "allow_failure": job.may_fail}

    def _note(self, note):
        position = {"old_path": note.path, "new_path": note.path, "new_line": note.line}
        return {
            "id": note.id,
            "type": "DiffNote" if note.path else None,
            "body": note.body,
            "author": self._user(note.author),
            "created_at": note.at,
            "system": note.kind in ("system", "approval"),
        } | ({"position": position} if note.path else {})

    def _either(self, kind, number):
        return (self.issues if kind == "issues" else self.pulls)[number]

    @route("GET", "user")
    def on_user(self, _):
        return self._user("me")

    @route("GET", "users")
    def on_users(self, request):
        return [self._user(name) for name in self.access if name == request.query["username"]]

    @route("GET", "projects/([^/]+)")
    def on_project(self, _, path):
        return {"id": self._id(path), "path_with_namespace": path}

    @route("GET", rf"{_PROJECT}/members/all/(\d+)")
    def on_member(self, _, number):
        name = {self.user_id(name): name for name in self.access}[number]
        return self._user(name) | {"access_level": _LEVELS[self.access[name]]}

    @route("POST", "projects/([^/]+)/merge_requests")
    def on_new_merge_request(self, request, source):
        asked, branch = request.body, request.body["source_branch"]
        if asked.get("target_project_id", self._id(source)) != self._id(self.project):
            return self.not_found
        if not self.tip(branch, source):
            return Response(400, {"message": {"source_branch": ["does not exist"]}})
        if other := self.open_pull(source, branch):
            said = "Another open merge request already exists for this source branch"
            return Response(409, {"message": [f"{said}: !{other.number}"]})
        texts, draft = (asked["title"], asked["description"]), asked["title"].startswith("Draft:")
        pull = self.add_pull(*texts, source, branch, asked["target_branch"], draft=draft)
        checking = {"merge_status": "checking", "detailed_merge_status": "preparing"}
        return Response(201, self._merge_request(pull) | checking | {"has_conflicts": False})

    @route("GET", f"{_PROJECT}/merge_requests")
    def on_merge_requests(self, request):
        found = [
            self._merge_request(pull)
            for pull in reversed(self.pulls.values())
            if (pull.state, pull.branch) == ("open", request.query["source_branch"])
        ]
        return self.page(request, found)

    @route("GET", rf"{_PROJECT}/merge_requests/(\d+)")
    def on_merge_request(self, _, number):
        pull = self.pulls[number]
        return self._merge_request(pull) | {"head_pipeline": self._pipeline(pull)}

    @route("PUT", rf"{_PROJECT}/merge_requests/(\d+)")
    def on_edit(self, request, number):
        self.pulls[number].body = request.body["description"]
        return self.on_merge_request(request, number)

    @route("GET", rf"{_PROJECT}/(issues|merge_requests)/(\d+)/notes")
    def on_notes(self, request, kind, number):
        notes = [one for one in self._either(kind, number).notes if one.kind != "unsubmitted"]
        ordered = notes if request.query.get("sort") == "asc" else notes[::-1]
        return self.page(request, [self._note(one) for one in ordered])

    @route("POST", rf"{_PROJECT}/(issues|merge_requests)/(\d+)/notes")
    def on_new_note(self, request, kind, number):
        item, body = self._either(kind, number), request.body["body"]
        if "/close" in body.replace("\r", "").split("\n"):  # a quick action
            self.close(item, "me")
        return Response(201, self._note(self.comment(item, body, "me")))

    @route("GET", f"{_PROJECT}/issues")
    def on_issues(self, request):
        found = [
            self._item(issue)
            for issue in reversed(self.issues.values())
            if issue.state == "open" and request.query["labels"] in issue.labels
        ]
        return self.page(request, found)

    @route("GET", rf"{_PROJECT}/issues/(\d+)")
    def on_issue(self, _, number):
        return self._item(self.issues[number])

    @route("GET", rf"{_PROJECT}/issues/(\d+)/resource_label_events")
    def on_label_events(self, request, number):
        events = [
            {"id": one.id, "action": "add", "created_at": one.at}
            | {"user": self._user(one.author), "label": {"name": one.body}}
            for one in self.issues[number].labellings
        ]
        return self.page(request, events)

    @route("GET", r"projects/\d+/repository/commits/(\w+)")
    def on_commit(self, _, commit):
        return {"id": commit, "parent_ids": self.git("rev-parse", f"{commit}^@").split()}

    @route("GET", r"projects/(\d+)/repository/commits/\w+/statuses")
    def on_statuses(self, request, project):
        statuses = [
            self._job(job)
            | {"description": job.log if job.is_external else None}
            | {"target_url": f"https://{self.other_host}/ci/{job.id}"}
            for job in self._pipeline_jobs(project, int(request.query["pipeline_id"]))
        ]
        return self.page(request, statuses)

    @route("GET", r"projects/(\d+)/pipelines/(\d+)/(jobs|bridges)")
    def on_jobs(self, request, project, number, kind):
        jobs = [
            self._job(job) | {"web_url": f"{self.url}/{self.project}/-/jobs/{job.id}"}
            for job in reversed(self._pipeline_jobs(project, number))
            if kind == "jobs" and not job.is_external
        ]
        return self.page(request, jobs)

    @route("GET", r"projects/\d+/jobs/(\d+)/trace")
    def on_trace(self, _, number):
        log = {job.id: job for job in self.jobs}[number].log
        marks = [f"section_{end}:1700000000:step_script\r\x1b[0K" for end in ("start", "end")]
        return Response(200, f"{marks[0]}\x1b[31;1m{log}\x1b[0;m\n{marks[1]}".encode())
