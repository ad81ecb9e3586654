"""The GitHub and GitLab clients against loopback servers, with the real `gh` and `glab`."""

import subprocess
import sys
from asyncio import run
from datetime import timedelta

import pytest

from cyberined.errors import UsageError
from cyberined.forges import rest
from cyberined.forges.base import ForgeError, ForgeUnavailableError, Head, PullRequest
from cyberined.forges.connect import connect, project_of
from cyberined.model.base import now
from cyberined.model.settings import ForgeSettings
from tests.forges.server import Response


def logged_in(server, project):
    return run(connect(server.remote_url(), ForgeSettings(), project.env))


def with_token(server, remote=None):
    settings = ForgeSettings(url=server.url, token_env="ROBOT")
    env = server.env | {"ROBOT": f"{server.token}\n", "PATH": ""}
    return run(connect(remote or server.remote_url(), settings, env))


def push(project, server, branch, files, *, to=None, start="main"):
    project.git("checkout", "--quiet", "--detach", start)
    project.commit(files)
    project.git("push", "--quiet", server.remote_url(to), f"HEAD:refs/heads/{branch}")
    return project.tip("HEAD")


def tokens_sent_elsewhere(server):
    elsewhere = [one for one in server.requests if one.headers["host"] != server.host]
    return [one for one in elsewhere if server.token in str(one)]


def test_a_pull_request_from_its_opening_to_its_merge(hosted, project):
    forge = logged_in(hosted, project)
    assert (forge.project, hosted.requests) == (hosted.project, [])
    assert run(forge.login()) == "me"
    access = [run(forge.can_write(name)) for name in ("me", "maintainer", "visitor", "nobody")]
    asked = len(hosted.requests)
    assert (access, run(forge.can_write("me"))) == ([True, True, False, False], True)
    assert len(hosted.requests) == asked

    head = Head(hosted.project, "cyberine/a")
    with pytest.raises(ForgeError, match=r"field head, code invalid|source_branch does not exist"):
        run(forge.open_pull_request(head, "main", "Add a", "Why", draft=False))
    tip = push(project, hosted, head.branch, {"a.txt": "one\n"})
    opened = run(forge.open_pull_request(head, "main", "Add a", "Why", draft=False))
    assert (opened.number, *opened[2:]) == (1, "open", tip, None, None)
    assert run(forge.open_pull_request(head, "main", "Again", "", draft=False)) == opened
    run(forge.update_pull_request(1, "Because"))
    pull = hosted.pulls[1]
    assert (pull.title, pull.body, pull.draft) == ("Add a", "Because", False)

    assert run(forge.failed_jobs(opened)) == []
    hosted.fail_job(pull, "tests", "noise\n" * 20_000 + f"using {hosted.token}\n1 failed")
    hosted.set_job(pull, "optional", "failed", may_fail=True)
    for name in ("a", "b", "c", "slow"):
        hosted.set_job(pull, name, "running" if name == "slow" else "passed")
    assert run(forge.failed_jobs(opened)) == []
    hosted.set_job(pull, "slow", "passed")
    hosted.set_job(pull, "scanner", "failed", "2 findings", is_external=True)
    tests, scanner = run(forge.failed_jobs(opened))
    assert (tests.name, scanner.name, scanner.log) == ("tests", "scanner", "2 findings")
    assert tests.log.startswith("noise\nnoise\n")
    assert tests.log.endswith("noise\nusing [redacted]\n1 failed")
    assert len(tests.log) <= rest.LOG_BYTES
    tip = push(project, hosted, head.branch, {"a.txt": "two\n"}, start=tip)
    revised = run(forge.pull_request(1))
    assert (revised.head, run(forge.failed_jobs(revised))) == (tip, [])

    hosted.comment(pull, "Rename this", path="a.txt", line=1)
    hosted.comment(pull, "Coverage fell", hosted.bot)
    for kind in ("system", "approval", "unsubmitted"):
        hosted.comment(pull, "Left out", kind=kind)
    hosted.comment(pull, "Left out", kind="unsubmitted", path="a.txt", line=1)
    hosted.comment(pull, "Not yet", kind="review")
    run(forge.comment_on_pull_request(1, "Done:\n/usr/bin/env"))
    comments = run(forge.pull_request_comments(1))
    assert [(one.author, one.body, one.path, one.line) for one in comments] == [
        ("maintainer", "Rename this", "a.txt", 1),
        ("maintainer", "Not yet", None, None),
        ("me", "Done:\n/usr/bin/env", None, None),
    ]
    run(forge.comment_on_pull_request(1, "An agent wrote:\n/close\n\r/close"))
    assert pull.state == "open"

    # A fork's draft on a branch of the same name
    forked = Head(hosted.fork, head.branch)
    push(project, hosted, head.branch, {"a.txt": "other\n"}, to=hosted.fork)
    for _ in range(2):
        second = run(forge.open_pull_request(forked, "main", "B", "", draft=True))
        assert (second.number, hosted.pulls[2].draft) == (2, True)
    hosted.tests_merged_results = True
    hosted.fail_job(hosted.pulls[2], "lint", "unused import")
    assert [job.log for job in run(forge.failed_jobs(second))] == ["unused import"]
    merge = hosted.merge(pull)
    assert run(forge.pull_request(1))[2:] == ("merged", tip, merge, "maintainer")
    hosted.close(hosted.pulls[2])
    assert run(forge.pull_request(2))[2:] == ("closed", second.head, None, "maintainer")
    for how in ("squash", "fast-forward"):
        project.git("fetch", "--quiet")
        push(project, hosted, how, {how: "\n"}, start="origin/main")
        one = run(forge.open_pull_request(Head(hosted.project, how), "main", how, "", draft=False))
        merge = hosted.merge(hosted.pulls[one.number], how)
        assert run(forge.pull_request(one.number)).merged_as == merge == hosted.tip("main")
    assert not tokens_sent_elsewhere(hosted)
    assert not [one for one in hosted.requests if one.path.startswith("/ci/")]


def test_issues_with_a_token_and_every_page_of_them(hosted, monkeypatch):
    monkeypatch.setattr(rest, "PAGE_SIZE", hosted.page_size)
    forge = with_token(hosted, f"ssh://git@127.0.0.1:2222/{hosted.project}.git")
    issues = [hosted.add_issue(f"Task {number}", "Text") for number in range(9)]
    for issue in issues[1:]:
        hosted.label(issue, "for agents")
    hosted.close(issues[1])
    found = run(forge.labelled_issues("for agents"))
    assert [one.number for one in found] == [3, 4, 5, 6, 7, 8, 9]
    assert run(forge.issue(3)) == found[0]
    assert found[0][2:6] == ("Task 2", "Text", "visitor", True)
    assert not run(forge.issue(2)).is_open
    with pytest.raises(ForgeError, match="404"):
        run(forge.issue(99))
    hosted.statuses.clear()
    assert run(forge.labelled_issues("for agents")) == found
    assert hosted.statuses == [304, 304, 304]

    assert run(forge.labelling(1, "for agents")) is None
    first = run(forge.labelling(3, "for agents"))
    for name, by in (("a", "me"), ("b", "me"), ("for agents", "visitor"), ("c", "me")):
        hosted.label(issues[2], name, by)
    assert (first.by, run(forge.labelling(3, "for agents")).by) == ("maintainer", "visitor")
    said = []
    for number in range(hosted.page_size + 1):  # the last is alone on a page after a full one
        said.append(f"Comment {number}")
        run(forge.comment_on_issue(3, said[-1]))
        assert [one.body for one in run(forge.issue_comments(3))] == said
    assert {one.headers["host"] for one in hosted.requests} == {hosted.host}

    monkeypatch.setattr(rest, "_CACHE_BYTES", 0)
    for _ in range(2):
        run(forge.issue(4))
    assert hosted.statuses[-2:] == [200, 200]


def test_outages_rate_limits_and_redirects(hosted, monkeypatch):
    monkeypatch.setattr(rest, "FIRST_PAUSE_SECONDS", 0)
    forge, issue = with_token(hosted), hosted.add_issue("Task")
    hosted.next_responses = [Response(502, b"Bad gateway"), Response(429, b"", {"Retry-After": 0})]
    assert run(forge.issue(1)).title == "Task"

    # A comment may have been made despite the error, but not if a rate limit has refused it.
    hosted.next_responses = [Response(502, b"Bad gateway")]
    with pytest.raises(ForgeUnavailableError, match="502"):
        run(forge.comment_on_issue(1, "Lost"))
    hosted.next_responses = [Response(429, b"", {"Retry-After": 0})]
    run(forge.comment_on_issue(1, "Once"))
    assert [note.body for note in issue.notes] == ["Once"]

    hosted.is_down = True
    with pytest.raises(ForgeUnavailableError, match="503") as outage:
        run(forge.issue(1))
    assert outage.value.retry_at is None
    hosted.is_down = False
    for response, error, words in (
        (Response(200, b"<html>"), ForgeUnavailableError, "no JSON"),
        (Response(200, {}), ForgeError, "unexpected reply"),
        (Response(403, {"message": f"{hosted.token} may not"}), ForgeError, r"\[redacted] may not"),
        (Response(302, b"", {"Location": f"https://{hosted.other_host}/x"}), ForgeError, "moved"),
    ):
        hosted.next_responses = [response]
        with pytest.raises(ForgeError, match=words) as failure:
            run(forge.issue(1))
        assert isinstance(failure.value, ForgeUnavailableError) == (error is not ForgeError)
    hosted.next_responses = [Response(301, b"", {"Location": hosted.requests[-1].path})]
    assert run(forge.issue(2)).title == "Task"
    assert {one.headers["host"] for one in hosted.requests} == {hosted.host}

    secondary = {"message": "You have exceeded a secondary rate limit."}
    for response, seconds in (
        (hosted.rate_limit(900), 900),
        (Response(403, secondary, {"Retry-After": 120}), 120),
        (Response(403, secondary), 60),
    ):
        forge = with_token(hosted)
        hosted.next_responses, before = [response], len(hosted.requests)
        for _ in range(2):
            with pytest.raises(ForgeUnavailableError) as limit:
                run(forge.issue(1))
            wait = limit.value.retry_at - now()
            assert abs(wait - timedelta(seconds=seconds)) < timedelta(seconds=25)
        assert len(hosted.requests) == before + 1

    forge = with_token(hosted)
    hosted.__exit__()
    with pytest.raises(ForgeUnavailableError, match="could not be reached"):
        run(forge.login())


def test_what_only_github_does(github, project):
    github.become_origin(project)
    forge, github.allows_drafts = with_token(github), False
    push(project, github, "a", {"a.txt": "\n"})
    opened = run(forge.open_pull_request(Head(github.project, "a"), "main", "A", "", draft=True))
    assert github.pulls[1].title == "Draft: A"
    github.label(github.pulls[1], "agent")
    assert run(forge.labelled_issues("agent")) == []
    with pytest.raises(ForgeError, match="is a pull request"):
        run(forge.issue(1))

    github.fail_job(github.pulls[1], "tests", "1 failed")
    other = {"id": 2, "check_suite_id": 2}
    for later, failures in (
        (other | {"workflow_id": 2, "status": "queued"}, 0),
        (other | {"workflow_id": 2, "status": "waiting"}, 1),
        (other, 0),  # the same workflow has run again, and passed
    ):
        github.workflow_runs = [{}, later]
        assert len(run(forge.failed_jobs(opened))) == failures

    refusal = Response(403, {"message": "Resource not accessible by integration"})
    viewer = Response(200, {"data": {"viewer": {"login": "app[bot]"}}})
    github.next_responses = [refusal, Response(200, {"full_name": "team/app"}), viewer]
    assert (run(forge.login()), github.requests[-1].path) == ("app[bot]", "/api/graphql")


def test_gitlab_reports_the_jobs_of_a_triggered_pipeline(gitlab):
    forge, pull = with_token(gitlab), PullRequest(1, "", "open", "a" * 40)
    pipeline = {"id": 1, "project_id": 1, "sha": pull.head, "status": "failed"}
    request = {"iid": 1, "web_url": "", "state": "opened", "head_pipeline": pipeline}
    trigger, job = ({"id": 1, "name": name, "status": "failed"} for name in ("child", "tests"))
    for status, below, expected in (
        ("running", [], []),
        ("failed", [[job], b"1 failed", [], [job], [trigger]], [("tests", None, "1 failed")]),
    ):
        bridge = trigger | {"downstream_pipeline": pipeline | {"id": 2, "status": status}}
        gitlab.next_responses = [Response(200, body) for body in (request, [], [bridge], *below)]
        assert (run(forge.failed_jobs(pull)), gitlab.next_responses) == (expected, [])
    assert "/api/v4/projects/1/pipelines/2/jobs" in [one.path for one in gitlab.requests]


def test_a_token_goes_only_to_the_host_that_it_is_for(gitlab, github, project):
    gitlab.install(project)
    names = ("ROBOT", "GITEA_TOKEN", "GITLAB_TOKEN", "GH_TOKEN", "GH_ENTERPRISE_TOKEN")
    env = project.env | dict.fromkeys(names, gitlab.token)
    for url in (None, "https://localhost"):
        settings = ForgeSettings(url=url, kind="gitlab", token_env="ROBOT")
        with pytest.raises(UsageError, match=f"no login for {gitlab.host}") as missing:
            run(connect(gitlab.remote_url(), settings, env))
        for program in ("gh", "glab"):
            assert f"`{program} auth login --hostname {gitlab.host}`" in missing.value.hint
    assert gitlab.requests == []
    for server, variable in ((github, "GH_HOST"), (gitlab, "GITLAB_HOST")):
        own = env | server.env | {variable: server.host}
        assert run(run(connect(server.remote_url(), ForgeSettings(), own)).login()) == "me"

    # A login that is replaced while the daemon runs
    gitlab.log_in(project)
    forge = logged_in(gitlab, project)
    gitlab.token = "dummy-replaced-token-0123456789"
    with pytest.raises(ForgeError, match="401") as refusal:
        run(forge.login())
    assert "glab auth login" in refusal.value.hint
    gitlab.log_in(project)
    assert run(forge.login()) == "me"


def test_where_each_remote_leads(blank):
    blank.add_program("ssh", '#!/bin/sh\n[ "$3" = work ] && echo hostname ssh.github.com\n')
    env = {"PATH": str(blank.root / "programs"), "ROBOT": "dummy"}

    def api(remote, more=None, **settings):
        forge = run(connect(remote, ForgeSettings(**settings), env | (more or {})))
        return str(forge.api.url), forge.project

    on_github = ("https://api.github.com/", "a/b")
    assert api("git@work:a/b.git", token_env="ROBOT") == on_github
    assert api("http://github.com/a/b", {"GITHUB_TOKEN": "dummy"}) == on_github
    own = {"url": "https://forge.example/code/", "token_env": "ROBOT", "kind": "gitlab"}
    for remote in ("https://forge.example/code/a/b/c.git", "git@forge.example:a/b/c"):
        assert api(remote, **own) == ("https://forge.example/code/api/v4/", "a/b/c")
    for remote, settings, words in (
        ("git@github.com:a/b", own, "install gh first"),
        ("git@gitlab.com:a/b", {"kind": "github", "token_env": "ROBOT"}, "glab auth login"),
        ("git@forge.example:a/b", own | {"token_env": "UNSET"}, "UNSET"),
        ("git@forge.example:a/b", {"url": own["url"], "kind": "forgejo"}, "FORGEJO_TOKEN"),
        ("git@forge.example:a/b", own | {"url": "https://a:b@forge.example"}, "plain URL"),
        ("/srv/git/a/b.git", own, "git remote set-url"),
    ):
        with pytest.raises(UsageError) as error:
            api(remote, **settings)
        assert words in error.value.in_full()

    for url in (
        *("https://h/a/b", "https://u:p@h:8443/a/b.git/", "ssh://git@h:22/a/b.git", "h:a/b"),
        *("git@h:/a/b.git", "git://h/a/b", "git@[::1]:a/b.git", "ssh://git@[::1]:22/a/b"),
    ):
        assert project_of(url) == "a/b"
    assert project_of("https://h/code/a/b/c.git", "https://h/code") == "a/b/c"
    for url in ("../a/b", "./h:a/b", "file:///a/b", "https://u:secret@h/a", "h:a/../b", "x::a/b"):
        with pytest.raises(UsageError) as error:
            project_of(url)
        assert "secret" not in str(error.value)
    probe = "import sys, cyberined.forges.connect; sys.exit('httpx' in sys.modules)"
    assert subprocess.call([sys.executable, "-c", probe]) == 0
