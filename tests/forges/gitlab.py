"""A loopback GitLab, after the pages of its REST API."""

import re
import time

from tests.forges.server import ForgeServer, Response, route

_PROJECT = "projects/team%2Ftools%2Fapp"
_LEVELS = {"read": 20, "write": 30, "admin": 40}
_STATES = {"passed": "success", "timed_out": "failed", "cancelled": "canceled"}
_DRAFT = re.compile(r"\s*(draft:|\[draft\]|\(draft\))", re.IGNORECASE)


class GitLabServer(ForgeServer):
    """Each commit that has jobs has one pipeline."""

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

    def link_to_upload(self, name):
        return f"/uploads/{name.hex}/image.png"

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
        head, is_blocked = self.head(pull), self.must_be_up_to_date and self.is_behind(pull)
        return self._item(pull) | {
            "sha": head,
            "draft": pull.draft,
            "source_branch": pull.branch,
            "target_branch": pull.target,
            "source_project_id": self._id(pull.source),
            "reviewers": [self._user(name) for name in pull.reviewers],
            "detailed_merge_status": "need_rebase" if is_blocked else "mergeable",
            "merge_commit_sha": pull.merged_as if pull.merged_how == "merge" else None,
            "squash_commit_sha": pull.merged_as if pull.merged_how == "squash" else None,
            "merge_user": self._user(pull.ended_by) if pull.merged_as else None,
            "merged_at": pull.ended_at if pull.merged_as else None,
            "closed_at": None if pull.merged_as else pull.ended_at,
        }

    def _head_pipeline(self, pull):
        """Its latest pipeline, which stays its head pipeline until another starts."""
        tested = next((one for one in reversed(pull.pushes) if self.jobs_of(one)), None)
        if pull.dequeued and tested in (None, pull.dequeued[0]):
            _, commit, at = pull.dequeued
            train = {"ref": f"refs/merge-requests/{pull.number}/train", "created_at": at}
            return self._pipeline(commit) | train
        if not tested:
            return None
        pipeline = self._pipeline(tested, pull.source) | {"ref": pull.branch}
        if self.tests_merged_results:
            parents = ("-p", f"refs/heads/{pull.target}", "-p", tested)
            merge = self.git("commit-tree", *parents, "-m", "Merge", f"{tested}^{{tree}}")
            pipeline |= {"sha": merge, "ref": f"refs/merge-requests/{pull.number}/merge"}
        return pipeline

    def _pipeline(self, commit, project=None):
        states = {self._job(job)["status"] for job in self.jobs_of(commit) if not job.may_fail}
        order = ("running", "pending", "manual", "failed", "canceled")
        number, project = int(commit[:7], 16), project or self.project
        return {
            "id": number,
            "project_id": self._id(project),
            "sha": commit,
            "ref": "main",
            "source": "push",
            "created_at": "2026-01-01T00:00:00.000Z",
            "status": next((one for one in order if one in states), "success"),
            "web_url": f"{self.url}/{project}/-/pipelines/{number}",
        }

    def _pipeline_jobs(self, number):
        return [job for job in self.jobs if int(job.commit[:7], 16) == number]

    def _job(self, job):
        status = _STATES.get(job.state, job.state)
        if job.is_external and status in ("running", "manual"):
            status = "pending"
        return {"id": job.id, "name": job.name, "status": status, "allow_failure": job.may_fail}

    def _note(self, note):
        def on(line):
            old, new = (line, None) if note.is_on_old_side else (None, line)
            return {"old_line": old, "new_line": new}

        ends = note.first_line and {"start": on(note.first_line), "end": on(note.line)}
        position = {"old_path": note.path, "new_path": note.path, "line_range": ends}
        return (
            {"id": note.id, "body": note.body, "author": self._user(note.author)}
            | {"type": "DiffNote" if note.path else note.thread and "DiscussionNote"}
            | {"created_at": note.at, "system": note.kind == "system"}
            | ({"resolved": note.is_resolved} if note.thread else {})
            | ({"position": position | on(note.line)} if note.path else {})
        )

    def _notes(self, item):
        """An approval has no text of its own: what is written with it is an ordinary note."""
        return [one for one in item.notes if one.kind != "unsubmitted" and one.body]

    def _add_note(self, item, body, **more):
        if "/close" in body.replace("\r", "").split("\n"):  # a quick action
            self.close(item, self.me)
        return Response(201, self._note(self.comment(item, body, self.me, **more)))

    def _name_of(self, number):
        return {self.user_id(name): name for name in self.access}[number]

    def graphql(self, _, variables):
        def child(issue):
            item = self._item(issue)
            return {
                "iid": str(issue.number),
                "webUrl": item["web_url"],
                "title": issue.title,
                "description": item["description"],
                "state": issue.state.upper(),
                "updatedAt": issue.updated,
                "author": {"username": issue.author},
            }

        children = [child(one) for one in self.issues[int(variables["iid"])].sub_issues]
        item = {"widgets": [{}, {"children": {"nodes": children}}]}
        return {"data": {"project": {"workItems": {"nodes": [item]}}}}

    def _either(self, kind, number):
        return (self.issues if kind == "issues" else self.pulls)[number]

    @route("GET", "user")
    def on_user(self, _):
        return self._user(self.me)

    @route("GET", "users")
    def on_users(self, request):
        if "search" in request.query:  # it finds similar names too
            return [self._user(name) for name in self.access][: int(request.query["per_page"])]
        return [self._user(name) for name in self.access if name == request.query["username"]]

    @route("GET", r"users/(\d+)")
    def on_profile(self, _, number):
        name = self._name_of(number)
        email = next((one for one, login in self.emails.items() if login == name), None)
        return self._user(name) | {"public_email": email}

    @route("GET", "groups/([^/]+)/members")
    def on_group_members(self, request, group):
        return self.page(request, [self._user(name) for name in self.teams[group]])

    @route("GET", "projects/([^/]+)")
    def on_project(self, _, path):
        method = "rebase_merge" if self.must_be_up_to_date else "merge"
        return {"id": self._id(path), "path_with_namespace": path, "merge_method": method}

    @route("GET", rf"{_PROJECT}/members/all/(\d+)")
    def on_member(self, _, number):
        name = self._name_of(number)
        return self._user(name) | {"access_level": _LEVELS[self.access[name]]}

    @route("GET", rf"{_PROJECT}/uploads/(\w+)/image\.png")
    def on_upload(self, _, secret):
        return Response(200, self.uploads[secret], {"Content-Type": "application/octet-stream"})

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
        texts, draft = (asked["title"], asked["description"]), bool(_DRAFT.match(asked["title"]))
        pull = self.add_pull(*texts, source, branch, asked["target_branch"], draft=draft)
        return Response(201, self._merge_request(pull) | {"detailed_merge_status": "preparing"})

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
        return self._merge_request(pull) | {"head_pipeline": self._head_pipeline(pull)}

    @route("PUT", rf"{_PROJECT}/merge_requests/(\d+)")
    def on_edit(self, request, number):
        pull, asked = self.pulls[number], request.body
        self.head(pull)
        if asked.get("state_event") == "reopen" and pull.state == "closed":
            self.reopen(pull)
        if "title" in asked:
            self.edit(pull, title=asked["title"], draft=bool(_DRAFT.match(asked["title"])))
        if "reviewer_ids" in asked:
            self.edit(pull, reviewers=[self._name_of(one) for one in asked["reviewer_ids"]])
        for name in filter(None, asked.get("add_labels", "").split(",")):
            self.label(pull, name, self.me)
        self.edit(pull, body=asked.get("description"), target=asked.get("target_branch"))
        return self.on_merge_request(request, number)

    @route("GET", rf"{_PROJECT}/merge_requests/(\d+)/approvals")
    def on_approvals(self, _, number):
        verdicts = {
            one.author: one.kind
            for one in self.pulls[number].notes
            if one.kind in ("approval", "review")
        }
        names = (name for name, kind in verdicts.items() if kind == "approval")
        return {"approved_by": [{"user": self._user(name)} for name in names]}

    @route("GET", rf"{_PROJECT}/merge_requests/(\d+)/versions")
    def on_versions(self, request, number):
        pushes = reversed(self.pulls[number].pushes.items())
        return self.page(
            request, [{"head_commit_sha": one, "created_at": at} for one, at in pushes]
        )

    @route("GET", rf"{_PROJECT}/merge_trains/merge_requests/(\d+)")
    def on_merge_train(self, _, number):
        return {"status": "fresh"} if self.pulls[number].is_queued else self.not_found

    @route("GET", rf"{_PROJECT}/merge_requests/(\d+)/discussions")
    def on_discussions(self, request, number):
        threads = {}
        for note in self._notes(self.pulls[number]):
            threads.setdefault(note.thread or note.id, []).append(note)
        discussions = [
            {"id": f"{first:040x}", "individual_note": not notes[0].thread}
            | {"notes": [self._note(one) for one in notes]}
            for first, notes in threads.items()
        ]
        return self.page(request, discussions)

    @route("POST", rf"{_PROJECT}/merge_requests/(\d+)/discussions/(\w{{40}})/notes")
    def on_reply(self, request, number, thread):
        first = {f"{one.id:040x}": one for one in self.pulls[number].notes}[thread]
        return self._add_note(self.pulls[number], request.body["body"], reply_to=first)

    @route("GET", rf"{_PROJECT}/issues/(\d+)/notes")
    def on_notes(self, request, number):
        notes = self._notes(self.issues[number])
        ordered = notes if request.query.get("sort") == "asc" else notes[::-1]
        return self.page(request, [self._note(one) for one in ordered])

    @route("POST", rf"{_PROJECT}/(issues|merge_requests)/(\d+)/notes")
    def on_new_note(self, request, kind, number):
        return self._add_note(self._either(kind, number), request.body["body"])

    @route("PUT", rf"{_PROJECT}/issues/(\d+)")
    def on_issue_edit(self, request, number):
        if request.body["state_event"] == "close":
            self.close(self.issues[number], self.me)
        return self._item(self.issues[number])

    @route("GET", rf"{_PROJECT}/issues/(\d+)/links")
    def on_links(self, _, number):
        issue = self.issues[number]
        blocked = [one for one in self.issues.values() if issue in one.blockers]
        links = {"is_blocked_by": issue.blockers, "blocks": blocked}
        return [self._item(one) | {"link_type": kind} for kind in links for one in links[kind]]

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

    @route("GET", r"projects/\d+/repository/commits/(\w+)/statuses")
    def on_statuses(self, request, commit):
        number = request.query.get("pipeline_id")
        statuses = [
            self._job(job)
            | {"description": job.log if job.is_external else None}
            | {"target_url": f"https://{self.other_host}/ci/{job.id}"}
            for job in (self._pipeline_jobs(int(number)) if number else self.jobs_of(commit))
            if request.query.get("name", job.name) == job.name
        ]
        return self.page(request, statuses)

    @route("POST", r"projects/\d+/statuses/(\w+)")
    def on_new_status(self, request, commit):
        name, state = (
            request.body["name"],
            {"pending": "running", "success": "passed"}[request.body["state"]],
        )
        if any(
            (one.name, one.state) == (name, state) == (name, "running")
            for one in self.jobs_of(commit)
        ):
            return Response(400, {"message": "Cannot transition status via :enqueue from :pending"})
        self.set_job(commit, name, state, request.body["description"], is_external=True)
        return Response(201, self._job(self.jobs[-1]))

    @route("GET", f"{_PROJECT}/pipelines")
    def on_pipelines(self, request):
        commit = request.query["sha"]
        return self.page(request, [self._pipeline(commit)] if self.jobs_of(commit) else [])

    @route("GET", r"projects/\d+/pipelines/(\d+)/(jobs|bridges)")
    def on_jobs(self, request, number, kind):
        reasons = {"failed": "script_failure", "timed_out": "job_execution_timeout"}
        jobs = [
            self._job(job)
            | {"web_url": f"{self.url}/{self.project}/-/jobs/{job.id}"}
            | ({"failure_reason": reasons[job.state]} if job.state in reasons else {})
            for job in reversed(self._pipeline_jobs(number))
            if kind == "jobs" and not job.is_external
        ]
        return self.page(request, jobs)

    @route("GET", r"projects/\d+/jobs/(\d+)/trace")
    def on_trace(self, _, number):
        log = {job.id: job for job in self.jobs}[number].log
        marks = [f"section_{end}:1700000000:step_script\r\x1b[0K" for end in ("start", "end")]
        return Response(200, f"{marks[0]}\x1b[31;1m{log}\x1b[0;m\n{marks[1]}".encode())
