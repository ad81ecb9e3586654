"""The GitHub and GitLab clients against loopback servers, with the real `gh` and `glab`."""

import subprocess
import sys
from asyncio import run
from datetime import timedelta

import pytest

from cyberined.errors import UsageError
from cyberined.forges import rest
from cyberined.forges.base import ForgeError, ForgeUnavailableError, Head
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
    assert (opened.number, *opened[2:]) == (1, "open", tip, "main", "Why", False, None, None, None)
    assert run(forge.open_pull_request(head, "main", "Again", "", draft=False)) == opened
    run(forge.update_pull_request(1, body="Because"))
    with pytest.raises(ForgeError):
        run(forge.request_review(1, "nobody"))
    for reviewer in ("visitor", "team/core"):
        run(forge.request_review(1, reviewer))
    run(forge.add_labels(1, ["agent", "needs review"]))
    pull = hosted.pulls[1]
    assert (pull.title, pull.body, pull.labels) == ("Add a", "Because", ["agent", "needs review"])
    assert pull.reviewers == [
        "visitor",
        {"github": "team/core", "gitlab": "maintainer"}[hosted.kind],
    ]
    hosted.emails = {"tester@example.com": "maintainer", "other@example.com": "visitor"}
    addresses = (*hosted.emails, "r@example.com")
    assert [run(forge.user_with_email(one)) for one in addresses] == ["maintainer", "visitor", None]

    # A fork's draft on a branch of the same name
    forked = Head(hosted.fork, head.branch)
    push(project, hosted, head.branch, {"a.txt": "other\n"}, to=hosted.fork)
    for _ in range(2):
        second = run(forge.open_pull_request(forked, "main", "B", "", draft=True))
        assert (second.number, hosted.pulls[2].draft) == (2, True)
    hosted.tests_merged_results = True
    hosted.fail_job(hosted.pulls[2], "lint", "unused import")
    [lint] = run(forge.checks(second, "main")).failed
    assert (run(forge.log_of(lint)), second.is_draft) == ("unused import", True)
    run(forge.mark_ready(2))
    assert (hosted.pulls[2].title, run(forge.pull_request(2)).is_draft) == ("B", False)
    merge = hosted.merge(pull)
    hosted.close(hosted.pulls[2])
    merged, closed = (run(forge.pull_request(number)) for number in (1, 2))
    assert (merged.state, merged.head, merged.merged_as) == ("merged", tip, merge)
    assert (closed.state, closed.head, closed.merged_as) == ("closed", second.head, None)
    assert merged.ended_by == closed.ended_by == "maintainer"
    assert merged.ended_at < closed.ended_at
    for how in ("squash", "fast-forward"):
        project.git("fetch", "--quiet")
        push(project, hosted, how, {how: "\n"}, start="origin/main")
        one = run(forge.open_pull_request(Head(hosted.project, how), "main", how, "", draft=False))
        merge = hosted.merge(hosted.pulls[one.number], how)
        assert run(forge.pull_request(one.number)).merged_as == merge == hosted.tip("main")
    assert not tokens_sent_elsewhere(hosted)


def test_a_stack_is_retargeted_and_reopened_as_the_forge_allows(server):
    forge = with_token(server)
    server.commit("main")
    for below, branch in (("main", "a"), ("a", "b"), ("b", "c")):
        server.commit(branch, below)
        run(forge.open_pull_request(Head(server.project, branch), below, branch, "", draft=False))

    server.merge(server.pulls[1], "squash", delete_branch=True)
    assert run(forge.pull_request(2)).target == "main"
    server.merge(server.pulls[2], "squash")
    server.delete_branch("b")
    if server.kind == "github":
        assert run(forge.pull_request(3)).state == "closed"
        with pytest.raises(ForgeError, match="b branch has been deleted"):
            run(forge.reopen_pull_request(3))
        with pytest.raises(ForgeError, match="closed pull request"):
            run(forge.update_pull_request(3, target="main"))
        server.commit("b", "main")
    else:
        server.close(server.pulls[3])
    run(forge.reopen_pull_request(3))
    run(forge.update_pull_request(3, target="main"))
    assert run(forge.pull_request(3))[2:5] == ("open", server.tip("c"), "main")


def test_a_comment_comes_with_its_thread_and_is_answered_there(server):
    forge, is_github = with_token(server), server.kind == "github"
    server.commit("main")
    server.commit("a", "main")
    pull = server.add_pull("A", "", server.project, "a", "main", draft=False)
    for line in range(1, 4):
        server.comment(pull, "Earlier", path="b.txt", line=line, is_on_old_side=True)
    server.resolve(server.comment(pull, "Settled", path="b.txt", line=4))
    found = server.comment(pull, "Suggestion", server.bot, path="a.txt", line=5, first_line=3)
    server.comment(pull, "Yes, please", reply_to=found)
    for kind in ("system", "unsubmitted"):
        server.comment(pull, "Left out", kind=kind)
    server.comment(pull, "Left out", kind="unsubmitted", path="a.txt", line=1)
    server.approve(pull, "visitor")
    server.comment(pull, "Not yet", "visitor", kind="review")
    server.approve(pull, "maintainer", "Add a note too")
    server.approve(pull, server.bot)

    *_, old, settled, first, reply, refusal, approval = run(forge.pull_request_comments(1))

    assert (old.line, old.is_on_old_side, old.is_resolved) == (3, True, False)
    assert (settled.is_resolved, settled.is_on_old_side, settled.first_line) == (True, False, None)
    assert (first.path, first.first_line, first.line) == ("a.txt", 3, 5)
    assert (first.is_by_bot, reply.is_by_bot, bool(first.hunk)) == (True, False, is_github)
    assert (reply.body, reply.thread) == ("Yes, please", first.thread)
    assert len({old.thread, settled.thread, first.thread, None}) == 4
    assert (refusal.body, refusal.thread, refusal.is_approval) == ("Not yet", None, False)
    assert (approval.body, approval.is_approval) == ("Add a note too", is_github)
    assert run(forge.approvers(1)) == {"maintainer"}
    for thread in (reply.thread, None, "404"):  # the last was deleted
        run(forge.comment_on_pull_request(1, "An agent wrote:\n/close\n\r/close", thread))
    assert [one.thread for one in pull.notes[-3:]] == [found.thread, None, None]
    run(forge.comment_on_pull_request(1, "Done:\n/usr/bin/env"))
    assert (pull.state, pull.notes[-1].body) == ("open", "Done:\n/usr/bin/env")


def test_an_issue_brings_its_blockers_its_parts_and_only_its_own_uploads(server, monkeypatch):
    forge = with_token(server)
    epic, first, second = (server.add_issue(title) for title in ("Epic", "First", "Second"))
    epic.sub_issues, second.blockers = [second, first], [first]
    run(forge.close_issue(2))
    issues = [run(forge.issue(number)) for number in (3, 2)]
    assert [one.is_open for one in issues] == [True, False]
    assert [run(forge.sub_issues(number)) for number in (1, 2)] == [issues, []]
    assert [run(forge.blockers(number)) for number in (3, 2)] == [issues[1:], []]
    for ask in (forge.blockers, forge.sub_issues):
        server.next_responses = [server.not_found]
        assert run(ask(1)) == []

    monkeypatch.setattr(rest, "MAX_FILE_BYTES", 100)
    in_text, in_comment, large = (server.upload(epic, one) for one in (b"one", b"two", b"x" * 101))
    epic.body = f"![]({in_text}) ![]({large})"
    server.comment(epic, f"![]({in_comment})")
    images = [run(forge.image(1, link)) for link in (in_text, in_comment, large)]
    assert images == [b"one", b"two", None]
    signed = [one for one in server.requests if one.path in server.files]
    assert not any(server.token in str(one) for one in signed)
    server.requests.clear()
    path = in_text.removeprefix(server.url)
    for link in (
        *(f"https://{server.other_host}{path}", f"{server.url}/other/project{path}"),
        *(
            f"{in_text}/../x",
            in_text.replace("image.png", "%2e%2e") + "/",
            f"{server.url}/logo.png",
        ),
    ):
        assert (run(forge.image(1, link)), server.requests) == (None, [])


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
        with pytest.raises(error, match=words) as failure:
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

    run(forge.mark_ready(1))
    assert (opened.is_draft, github.pulls[1].title) == (True, "A")

    for may_push in (False, True):
        github.become_app(may_push=may_push)
        forge = with_token(github)
        login = run(forge.login())
        assert [run(forge.can_write(one)) for one in (login, github.bot)] == [may_push, False]
    run(forge.comment_on_pull_request(1, "Done"))
    assert [one.author for one in run(forge.pull_request_comments(1))] == [login]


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
    paced = run(connect("git@github.com:a/b", ForgeSettings(token_env="ROBOT"), env))
    assert paced.api.requests_per_minute < 900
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
