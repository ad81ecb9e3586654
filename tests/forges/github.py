"""A loopback GitHub Enterprise Server, after GitHub's OpenAPI description."""

import base64
import re
import time
import uuid

from cyberined.forges.base import APPROVAL_STATUS
from tests.forges.server import ForgeServer, Note, Response, route

_REPO = "repos/team/app"
_REVIEW_STATES = {"review": "CHANGES_REQUESTED", "approval": "APPROVED", "unsubmitted": "PENDING"}
_CONCLUSIONS = {
    "passed": "success",
    "failed": "failure",
    **dict.fromkeys(("timed_out", "cancelled"), "cancelled"),
}
_STARTED_AT = "2026-01-01T00:00:00Z"
_WORKFLOW = (
    b"on: push\njobs:\n  tests:\n    timeout-minutes: 10\n    steps: [{timeout-minutes: 3}]\n"
)
_ADDRESSES = ("avatar", "html", "followers", "following", "gists", "starred", "subscriptions")
_ACTIONS = {
    "slug": "github-actions",
    "description": "Automate your workflow from idea to production",
    "owner": {f"{name}_url": f"https://api.github.com/users/github/{name}" for name in _ADDRESSES},
    "permissions": {f"permission_{number}": "write" for number in range(40)},
    "events": [f"name_of_event_{number}" for number in range(85)],
}
"""With the rest of a check run, this takes about 3.7 kB, so that 50 lists of 45 exceed 8 MB."""


def _refusal(token):
    return Response(403, {"message": f"Resource not accessible by {token}"})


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
    closes_pulls_into_deleted_branches = True
    uses_rulesets = True
    """Or else the branch's classic protection."""
    has_merge_queue = False
    is_fine_grained = False
    app_may_push = None
    pushed_at = _STARTED_AT

    def become_app(self, *, may_push=True):
        """Make the token that of an app's installation."""
        self.me, self.app_may_push = "robot[bot]", may_push

    def link_to_upload(self, name):
        return f"{self.url}/user-attachments/assets/{name}"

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
        kind = "Bot" if name and name.endswith("[bot]") else "User"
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
        if item.branch:
            self.head(item)
        labels = [{"name": name} for name in item.labels]
        issue = self._item(item) | {"labels": labels, "closed_by": self._user(item.ended_by)}
        return issue | ({"pull_request": {"html_url": issue["html_url"]}} if item.branch else {})

    def _listed_pull(self, pull):
        def branch(name, tip, project):
            repository = {"full_name": project, "pushed_at": self.pushed_at}
            return {"ref": name, "sha": tip, "repo": repository}

        head = self.head(pull)
        return self._item(pull) | {
            "node_id": f"PR_{pull.number}",
            "draft": pull.draft,
            "head": branch(pull.branch, head, pull.source),
            "base": branch(pull.target, self.tip(pull.target) or "b" * 40, self.project),
            "closed_at": pull.ended_at,
            "merged_at": pull.ended_at if pull.merged_as else None,
            "merge_commit_sha": pull.merged_as or "e" * 40,  # until then, that of a trial merge
        }

    def _note(self, note):
        user = self._user(note.author)
        return {"id": note.id, "user": user, "body": note.body, "created_at": note.at}

    def _line_comment(self, note):
        return (
            self._note(note)
            | {"node_id": f"PRRC_{note.id}", "pull_request_review_id": note.id}
            | {"path": note.path, "line": note.line, "start_line": note.first_line}
            | {"side": "LEFT" if note.is_on_old_side else "RIGHT", "diff_hunk": "@@ -0,0 +1 @@"}
            | ({"in_reply_to_id": note.thread} if note.thread != note.id else {})
        )

    def _rendered(self, request, reply):
        """Give `body_html` in place of `body` if that is asked for, with links that are signed."""
        if ".html" not in request.headers["accept"]:
            return reply
        images = ""
        for name in re.findall(r"/assets/([0-9a-f-]{36})", reply.pop("body") or ""):
            if content := self.uploads.get(uuid.UUID(name).hex):
                self.files[path := f"/storage/user/1/files/{name}"] = content
                images += f'<img alt="Image" src="{self.url}{path}?a=1&amp;token=signed">'
        return reply | {"body_html": images}

    def _job(self, job):
        status = {"running": "in_progress", "manual": "waiting"}.get(job.state, "completed")
        ended_at = f"2026-01-01T00:{'10:15' if job.state == 'timed_out' else '03:20'}Z"
        return {
            "id": job.id,
            "name": job.name,
            "status": status,
            "conclusion": "neutral" if job.may_fail else _CONCLUSIONS.get(job.state),
            "html_url": f"{self.url}/team/app/actions/runs/1/job/{job.id}",
            "started_at": _STARTED_AT,
            "completed_at": ended_at if status == "completed" else None,
        }

    def _run_id(self, commit):
        return int(commit[:7], 16)

    def _required(self, branch):
        # Only a rule that requires some check can be strict.
        names = self.required or ([APPROVAL_STATUS] if self.must_be_up_to_date else [])
        return list(names) if branch == "main" else []

    def graphql(self, query, variables):
        if "viewer" in query:
            return {"data": {"viewer": {"login": self.me}}}
        if "markPullRequestReadyForReview" in query:
            self.edit(self.pulls[int(variables["id"].removeprefix("PR_"))], draft=False)
            return {"data": {"markPullRequestReadyForReview": {"clientMutationId": None}}}
        if "mergeQueue" in query:
            is_used = any(pull.is_queued or pull.queue_events for pull in self.pulls.values())
            has_queue = (self.has_merge_queue or is_used) and variables["branch"] == "main"
            return {"data": {"repository": {"mergeQueue": {"id": "MQ_1"} if has_queue else None}}}
        pull = self.pulls[variables["number"]]
        if "timelineItems" in query:
            head, tested, _ = pull.dequeued or (None, None, None)
            last = {"beforeCommit": {"oid": tested}} if head == self.head(pull) else {}
            found = {"timelineItems": {"nodes": [last]}}
        else:
            threads = [
                {"isResolved": one.is_resolved, "comments": {"nodes": [{"id": f"PRRC_{one.id}"}]}}
                for one in pull.notes
                if one.path and one.thread == one.id
            ]
            start = int(variables["after"] or 0)
            end = start + self.page_size
            page = {"hasNextPage": end < len(threads), "endCursor": str(end)}
            found = {"reviewThreads": {"pageInfo": page, "nodes": threads[start:end]}}
        return {"data": {"repository": {"pullRequest": found}}}

    def _either(self, number):
        return (self.pulls | self.issues)[number]

    def _jobs(self, commit, *, is_external):
        return [job for job in self.jobs_of(commit) if job.is_external == is_external]

    @route("GET", "user")
    def on_user(self, _):
        return self._user(self.me) if self.app_may_push is None else _refusal("integration")

    @route("GET", "users/([^/]+)")
    def on_profile(self, _, name):
        email = next((one for one, login in self.emails.items() if login == name), None)
        return self._user(name) | {"email": email}

    @route("GET", "search/users")
    def on_search(self, request):
        wanted = request.query["q"].split('"')[1]
        found = [self._user(login) for email, login in self.emails.items() if wanted in email]
        return {"total_count": len(found), "items": found}

    @route("GET", f"{_REPO}/commits")
    def on_commits(self, request):
        email = request.query["author"]
        if not self.git("log", "-1", "-F", f"--author=<{email}>", "main", check=False):
            return []
        return [
            {"commit": {"author": {"email": email}}, "author": self._user(self.emails.get(email))}
        ]

    @route("POST", f"{_REPO}/git/blobs")
    def on_new_blob(self, _):
        if not self.app_may_push:
            return _refusal("integration")
        return Response(201, {"sha": "e69de29bb2d1d6434b8b29ae775ad8c2e48c5391"})

    @route("GET", f"{_REPO}/contents/(.+)")
    def on_file(self, *_):
        return {"type": "file", "content": base64.encodebytes(_WORKFLOW).decode()}

    @route("GET", f"{_REPO}/branches/(.+)")
    def on_branch(self, _, name):
        if not (tip := self.tip(name)):
            return self.not_found
        names = [] if self.uses_rulesets else self._required(name)
        checks = {"enforcement_level": "everyone" if names else "off", "contexts": names}
        return {
            "name": name,
            "commit": {"sha": tip},
            "protection": {"required_status_checks": checks},
        }

    @route("GET", f"{_REPO}/rules/branches/(.+)")
    def on_rules(self, request, name):
        checks = [{"context": one} for one in self._required(name) if self.uses_rulesets]
        policy = {"strict_required_status_checks_policy": self.must_be_up_to_date}
        parameters = {"required_status_checks": checks} | policy
        rules = [{"type": "deletion"}, {"type": "required_status_checks", "parameters": parameters}]
        return self.page(request, rules if checks else [])

    @route("GET", _REPO)
    def on_repository(self, _):
        return {"id": 1, "full_name": self.project}

    @route("GET", rf"{_REPO}/collaborators/([^/]+)/permission")
    def on_permission(self, _, name):
        permission = "none" if name.endswith("[bot]") else self.access[name]
        return {"permission": permission, "user": self._user(name)}

    @route("POST", f"{_REPO}/pulls")
    def on_new_pull(self, request):
        asked = request.body
        owner, _, branch = asked["head"].rpartition(":")
        source, draft = f"{owner or 'team'}/app", asked.get("draft", False)
        if not self.tip(branch, source):
            return _invalid(field="head", code="invalid")
        if not self.tip(asked["base"]):
            return _invalid(field="base", code="invalid")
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
        is_blocked = self.must_be_up_to_date and pull.target == "main" and self.is_behind(pull)
        return self._listed_pull(pull) | {
            "mergeable_state": "behind" if is_blocked else "clean",
            "merged_by": self._user(pull.ended_by) if pull.merged_as else None,
        }

    @route("PATCH", rf"{_REPO}/pulls/(\d+)")
    def on_edit(self, request, number):
        pull, asked = self.pulls[number], request.body
        self.head(pull)
        if "base" in asked and pull.state != "open":
            said = "Cannot change the base branch of a closed pull request."
            return _invalid(field="base", code="invalid", message=said)
        if "base" in asked and not self.tip(asked["base"]):
            said = f"Proposed base branch '{asked['base']}' was not found"
            return _invalid(field="base", code="invalid", message=said)
        if asked.get("state") == "open" and pull.state != "open":
            if obstacle := self._obstacle_to_reopening(pull):
                return _invalid(
                    field="state", code="custom", message=f"state cannot be changed. {obstacle}"
                )
            self.reopen(pull)
        self.edit(pull, title=asked.get("title"), body=asked.get("body"), target=asked.get("base"))
        return self.on_pull(request, number)

    def _obstacle_to_reopening(self, pull):
        tip = self.tip(pull.branch, pull.source)
        if pull.merged_as:
            return "The pull request has been merged."
        if not (tip and self.tip(pull.target)):
            return f"The {pull.target if tip else pull.branch} branch has been deleted."
        if (
            self.git("merge-base", pull.last_head, tip, project=pull.source, check=False)
            != pull.last_head
        ):
            return f"The {pull.branch} branch was force-pushed or recreated."
        return None

    @route("POST", rf"{_REPO}/pulls/(\d+)/requested_reviewers")
    def on_review_request(self, request, number):
        pull = self.pulls[number]
        teams = [f"team/{slug}" for slug in request.body.get("team_reviewers", ())]
        asked = [*request.body.get("reviewers", ()), *teams]
        if not set(asked) <= {*self.access, *self.teams} - {pull.author}:
            return Response(422, {"message": "Reviews may only be requested from collaborators."})
        self.edit(pull, reviewers=list(dict.fromkeys(pull.reviewers + asked)))
        return Response(201, self._listed_pull(pull))

    @route("GET", rf"{_REPO}/pulls/(\d+)/comments")
    def on_line_comments(self, request, number):
        notes = (one for one in self.pulls[number].notes if one.path)
        return self.page(request, [self._line_comment(one) for one in notes])

    @route("POST", rf"{_REPO}/pulls/(\d+)/comments/(\d+)/replies")
    def on_reply(self, request, number, thread):
        pull = self.pulls[number]
        first = {one.id: one for one in pull.notes if one.path and one.thread == one.id}[thread]
        reply = self.comment(pull, request.body["body"], self.me, reply_to=first)
        return Response(201, self._line_comment(reply))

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
    def on_issue(self, request, number):
        return self._rendered(request, self._issue(self._either(number)))

    @route("PATCH", rf"{_REPO}/issues/(\d+)")
    def on_issue_edit(self, request, number):
        if request.body["state"] == "closed":
            self.close(self.issues[number], self.me)
        return self._issue(self.issues[number])

    @route("POST", rf"{_REPO}/issues/(\d+)/labels")
    def on_new_labels(self, request, number):
        for name in request.body["labels"]:
            self.label(self._either(number), name, self.me)
        return self._issue(self._either(number))["labels"]

    @route("GET", rf"{_REPO}/issues/(\d+)/(dependencies/blocked_by|sub_issues)")
    def on_related(self, request, number, relation):
        issue = self.issues[number]
        related = issue.sub_issues if relation == "sub_issues" else issue.blockers
        return self.page(request, [self._issue(one) for one in related])

    @route("GET", rf"{_REPO}/issues/(\d+)/events")
    def on_events(self, request, number):
        item = self._either(number)
        if item.is_queued != (len(item.queue_events) % 2 == 1):
            change = "added" if item.is_queued else "removed"
            item.queue_events.append(Note(next(self._ids), "maintainer", change, item.updated))

        def event(note, name):
            return {
                "id": note.id,
                "event": name,
                "created_at": note.at,
                "actor": self._user(note.author),
            }

        names = {"added": "added_to_merge_queue", "removed": "removed_from_merge_queue"}
        events = [
            event(one, "labeled") | {"label": {"name": one.body, "color": "000000"}}
            for one in item.labellings
        ]
        return self.page(
            request, events + [event(one, names[one.body]) for one in item.queue_events]
        )

    @route("GET", rf"{_REPO}/issues/(\d+)/comments")
    def on_comments(self, request, number):
        notes = (
            one for one in self._either(number).notes if one.kind == "comment" and not one.path
        )
        return self.page(request, [self._rendered(request, self._note(one)) for one in notes])

    @route("POST", rf"{_REPO}/issues/(\d+)/comments")
    def on_new_comment(self, request, number):
        note = self.comment(self._either(number), request.body["body"], self.me)
        return Response(201, self._note(note))

    @route("POST", rf"{_REPO}/statuses/(\w+)")
    def on_new_status(self, request, commit):
        asked = request.body
        if len(asked["description"]) > 140:
            return _invalid(field="description", code="custom", message="description is too long")
        state = {"pending": "running", "success": "passed"}[asked["state"]]
        self.set_job(commit, asked["context"], state, asked["description"], is_external=True)
        return Response(201, asked)

    @route("GET", rf"{_REPO}/commits/(\w+)/status")
    def on_status(self, request, commit):
        states = {"running": "pending", "manual": "pending", "passed": "success"}
        statuses = [
            {"context": job.name, "state": states.get(job.state, "failure"), "description": job.log}
            | {"target_url": f"https://{self.other_host}/ci/{job.id}"}
            for job in self._jobs(commit, is_external=True)
        ]
        return self.page(request, statuses, lambda page: {"sha": commit, "statuses": page})

    @route("GET", rf"{_REPO}/commits/(\w+)/check-runs")
    def on_check_runs(self, request, commit):
        if self.is_fine_grained:
            return _refusal("personal access token")
        runs = [
            self._job(job)
            | {"head_sha": commit, "external_id": str(uuid.uuid5(uuid.NAMESPACE_OID, str(job.id)))}
            | {"app": _ACTIONS, "check_suite": {"id": self._run_id(commit)}}
            | {"output": {"title": None, "summary": None, "text": None}}
            for job in self._jobs(commit, is_external=False)
        ]
        return self.page(request, runs, lambda page: {"total_count": len(runs), "check_runs": page})

    @route("GET", rf"{_REPO}/check-runs/(\d+)/annotations")
    def on_annotations(self, request, number):
        said = "The run was canceled by @maintainer."
        if {job.id: job for job in self.jobs}[number].state == "timed_out":
            said = "The job has exceeded the maximum execution time of 10m0s"
        return self.page(request, [{"message": "The operation was canceled."}, {"message": said}])

    @route("GET", f"{_REPO}/actions/runs")
    def on_workflow_runs(self, request):
        commit = request.query["head_sha"]
        jobs = self._jobs(commit, is_external=False)
        shown = [self._job(job) for job in jobs]
        statuses, ends = ({one[key] for one in shown} for key in ("status", "conclusion"))
        status = next((one for one in ("in_progress", "waiting") if one in statuses), "completed")
        end = next((one for one in ("failure", "cancelled") if one in ends), "success")
        run = {
            "id": self._run_id(commit),
            "check_suite_id": self._run_id(commit),
            "workflow_id": 1,
            "path": ".github/workflows/ci.yml",
            "event": "pull_request",
            "status": status,
            "conclusion": end if status == "completed" else None,
            "head_sha": commit,
            "html_url": f"{self.url}/team/app/actions/runs/1",
            "updated_at": time.strftime("%FT%TZ", time.gmtime(jobs[-1].id if jobs else 0)),
        }
        runs = [run | one for one in self.workflow_runs or ([{}] if jobs else [])]
        return self.page(request, runs, lambda page: {"workflow_runs": page})

    @route("GET", rf"{_REPO}/actions/runs/(\d+)/jobs")
    def on_jobs(self, request, number):
        own = (job for job in self.jobs if self._run_id(job.commit) == number)
        jobs = [self._job(job) for job in own if not job.is_external]
        return self.page(request, jobs, lambda page: {"total_count": len(jobs), "jobs": page})

    @route("GET", rf"{_REPO}/actions/jobs/(\d+)/logs")
    def on_log(self, _, number):
        lines = {job.id: job for job in self.jobs}[number].log.splitlines()
        log = "".join(f"2026-01-01T00:00:00.0000000Z {line}\n" for line in lines)
        self.files[f"/logs/{number}"] = log.encode("utf-8-sig")
        return Response(302, b"", {"Location": f"https://{self.other_host}/logs/{number}?sig=x"})
