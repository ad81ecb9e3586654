"""A loopback GitHub Enterprise Server, after GitHub's OpenAPI description."""

import time

from tests.forges.server import ForgeServer, Response, route

_REPO = "repos/team/app"
_REVIEW_STATES = {"review": "CHANGES_REQUESTED", "approval": "APPROVED", "unsubmitted": "PENDING"}


def _invalid(**error):
    errors = [{"resource": "PullRequest", **error}]
    return Response(422, {"message": "Validation Failed", "errors": errors})


class GitHubServer(ForgeServer):
    kind, program, api_path = "github", "gh", "/api/v3/"
    project, fork, bot = "team/app", "me/app", "helper[bot]"
    unauthorized = Response(401, {"message": "Bad credentials"})
    not_found = Response(404, {"message": "Not Found"})
    allows_drafts = True
    workflow_runs = None
    """If set, the workflow runs in place of the one that has all jobs."""

    def login_files(self):
        account = f"oauth_token: {self.token}"
        hosts = f'"{self.host}":\n  user: me\n  {account}\n  users:\n    me:\n      {account}\n'
        return {".config/gh/hosts.yml": hosts, ".config/gh/config.yml": 'version: "1"\n'}

    def rate_limit(self, seconds):
        headers = {"X-RateLimit-Remaining": 0, "X-RateLimit-Reset": int(time.time() + seconds)}
        return Response(403, {"message": "API rate limit exceeded for user ID 1."}, headers)

    def next_number(self, _):
        return len(self.pulls) + len(self.issues) + 1

    def _user(self, name):
        kind = "Bot" if name == self.bot else "User"
        return name and {"login": name, "id": self.user_id(name), "type": kind}

    def _item(self, item):
        return {
            "number": item.number,
            "html_url": f"{self.url}/team/app/{'pull' if item.branch else 'issues'}/{item.number}",
            "state": "open" if item.state == "open" else "closed",
            "title": item.title,
            "body": item.body or None,
            "user": self._user(item.author),
            "updated_at": item.updated,
        }

    def _issue(self, item):
        labels = [{"name": name} for name in item.labels]
        issue = self._item(item) | {"labels": labels, "closed_by": self._user(item.ended_by)}
        return issue | ({"pull_request": {"html_url": issue["html_url"]}} if item.branch else {})

    def _listed_pull(self, pull):
        def branch(name, tip, project):
            return {"ref": name, "sha": tip, "repo": {"full_name": project}}

        return self._item(pull) | {
            "draft": pull.draft,
            "head": branch(pull.branch, self.head(pull), pull.source),
            "base": branch(pull.target, self.tip(pull.target), self.project),
            "merged_at": pull.updated if pull.merged_as else None,
            "merge_commit_sha": pull.merged_as or "e" * 40,  # until then, that of a trial merge
        }

    def _note(self, note):
        user = self._user(note.author)
        return {"id": note.id, "user": user, "body": note.body, "created_at": note.at}

    def _either(self, number):
        return (self.pulls | self.issues)[number]

    def _jobs(self, commit, *, is_external):
        return [job for job in self.jobs if (job.commit, job.is_external) == (commit, is_external)]

    @route("GET", "user")
    def on_user(self, _):
        return self._user("me")

    @route("GET", _REPO)
    def on_repository(self, _):
        return {"id": 1, "full_name": self.project}

    @route("GET", rf"{_REPO}/collaborators/([^/]+)/permission")
    def on_permission(self, _, name):
        return {"permission": self.access[name], "user": self._user(name)}

    @route("POST", f"{_REPO}/pulls")
    def on_new_pull(self, request):
        asked = request.body
        owner, _, branch = asked["head"].rpartition(":")
        source, draft = f"{owner or 'team'}/app", asked.get("draft", False)
        if not self.tip(branch, source):
            return _invalid(field="head", code="invalid")
        if self.open_pull(source, branch):
            said = f"A pull request already exists for {asked['head']}."
            return _invalid(code="custom", message=said)
        if draft and not self.allows_drafts:
            said = "Draft pull requests are not supported in this repository."
            return _invalid(code="custom", message=said)
        texts = (asked["title"], asked["body"])
        pull = self.add_pull(*texts, source, branch, asked["base"], draft=draft)
        return Response(201, self._listed_pull(pull) | {"mergeable": None, "merged_by": None})

    @route("GET", f"{_REPO}/pulls")
    def on_pulls(self, request):
        owner, _, branch = request.query["head"].partition(":")
        pull = self.open_pull(f"{owner}/app", branch)
        return self.page(request, [self._listed_pull(pull)] if pull else [])

    @route("GET", rf"{_REPO}/pulls/(\d+)")
    def on_pull(self, _, number):
        pull = self.pulls[number]
        return self._listed_pull(pull) | {
            "mergeable": not self.conflicts(pull) if pull.state == "open" else None,
            "merged_by": self._user(pull.ended_by) if pull.merged_as else None,
        }

    @route("PATCH", rf"{_REPO}/pulls/(\d+)")
    def on_edit(self, request, number):
        self.pulls[number].body = request.body["body"]
        return self.on_pull(request, number)

    @route("GET", rf"{_REPO}/pulls/(\d+)/comments")
    def on_line_comments(self, request, number):
        comments = [
            self._note(one) | {"path": one.path, "line": one.line, "pull_request_review_id": one.id}
            for one in self.pulls[number].notes
            if one.path
        ]
        return self.page(request, comments)

    @route("GET", rf"{_REPO}/pulls/(\d+)/reviews")
    def on_reviews(self, request, number):
        reviews = [
            {
                "id": note.id,
                "user": self._user(note.author),
                "body": "" if note.path else note.body,
                "state": _REVIEW_STATES.get(note.kind, "COMMENTED"),
            }
            | ({} if note.kind == "unsubmitted" else {"submitted_at": note.at})
            for note in self.pulls[number].notes
            if note.path or note.kind in _REVIEW_STATES
        ]
        return self.page(request, reviews)

    @route("GET", f"{_REPO}/issues")
    def on_issues(self, request):
        found = [
            self._issue(item)
            for _, item in sorted((self.pulls | self.issues).items(), reverse=True)
            if item.state == request.query["state"] and request.query["labels"] in item.labels
        ]
        return self.page(request, found)

    @route("GET", rf"{_REPO}/issues/(\d+)")
    def on_issue(self, _, number):
        return self._issue(self._either(number))

    @route("GET", rf"{_REPO}/issues/(\d+)/events")
    def on_events(self, request, number):
        events = [
            {"id": one.id, "event": "labeled", "created_at": one.at}
            | {"actor": self._user(one.author), "label": {"name": one.body, "color": "000000"}}
            for one in self._either(number).labellings
        ]
        return self.page(request, events)

    @route("GET", rf"{_REPO}/issues/(\d+)/comments")
    def on_comments(self, request, number):
        notes = (one for one in self._either(number).notes if one.kind == "comment")
        return self.page(request, [self._note(one) for one in notes if not one.path])

    @route("POST", rf"{_REPO}/issues/(\d+)/comments")
    def on_new_comment(self, request, number):
        note = self.comment(self._either(number), request.body["body"], "me")
        return Response(201, self._note(note))

    @route("GET", rf"{_REPO}/commits/(\w+)/status")
    def on_status(self, request, commit):
        states = {"running": "pending", "passed": "success", "failed": "failure"}
        statuses = [
            {"context": job.name, "state": states[job.state], "description": job.log}
            | {"target_url": f"https://{self.other_host}/ci/{job.id}"}
            for job in self._jobs(commit, is_external=True)
        ]
        return self.page(request, statuses, lambda page: {"sha": commit, "statuses": page})

    @route("GET", rf"{_REPO}/commits/(\w+)/check-runs")
    def on_check_runs(self, request, commit):
        ends = {"running": None, "passed": "success", "failed": "failure"}
        runs = [
            {
                "id": job.id,
                "name": job.name,
                "status": "in_progress" if job.state == "running" else "completed",
                "conclusion": "neutral" if job.may_fail else ends[job.state],
                "html_url": f"{self.url}/team/app/actions/runs/1/job/{job.id}",
                "app": {"slug": "github-actions"},
                "check_suite": {"id": 1},
                "output": {"title": None, "summary": None, "text": None},
            }
            for job in self._jobs(commit, is_external=False)
        ]
        return self.page(request, runs, lambda page: {"total_count": len(runs), "check_runs": page})

    @route("GET", f"{_REPO}/actions/runs")
    def on_workflow_runs(self, request):
        run = {"id": 1, "workflow_id": 1, "event": "push", "status": "completed"}
        runs = [run | {"check_suite_id": 1} | one for one in self.workflow_runs or [{}]]
        return self.page(request, runs, lambda page: {"workflow_runs": page})

    @route("GET", rf"{_REPO}/actions/jobs/(\d+)/logs")
    def on_log(self, _, number):
        lines = {job.id: job for job in self.jobs}[number].log.splitlines()
        log = "".join(f"2026-01-01T00:00:00.0000000Z {line}\n" for line in lines)
        self.files[f"/logs/{number}"] = log.encode("utf-8-sig")
        return Response(302, b"", {"Location": f"https://{self.other_host}/logs/{number}?sig=x"})
