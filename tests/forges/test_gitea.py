"""The Gitea client against a real Gitea."""

import base64
from asyncio import run

import pytest

from cyberined.forges.base import APPROVAL_STATUS, Checks, FailedJob, ForgeError, Head
from cyberined.forges.connect import connect
from cyberined.model.settings import ForgeSettings
from tests.project import eventually


def connected(gitea, user, project):
    remote, env = gitea.clone_url(user, project), {"GITEA_TOKEN": user.token, "PATH": ""}
    return run(connect(remote, ForgeSettings(url=gitea.url), env))


def add_file(gitea, user, project, name, text, **branches):
    content = base64.b64encode(text.encode()).decode()
    made = gitea.api(user, "POST", f"repos/{project}/contents/{name}", content=content, **branches)
    return made["commit"]["sha"]


def test_pull_requests_and_issues_on_a_real_gitea(gitea, caplog):
    owner, bot, reader = map(gitea.user, ("owner", "bot", "reader"))
    project = gitea.repository(owner, "app", auto_init=True)
    repo = f"repos/{project}"
    fork = gitea.fork(reader, project)
    gitea.collaborator(project, bot)
    gitea.collaborator(project, reader, "read")
    forge, owners = connected(gitea, bot, project), connected(gitea, owner, project)
    assert (run(forge.login()), forge.project) == ("bot", "owner/app")
    for asker in (forge, owners):
        access = [run(asker.can_write(name)) for name in ("owner", "bot", "reader", "nobody")]
        assert access == [True, True, False, False]
    with pytest.raises(ForgeError, match="401") as refusal:
        run(connected(gitea, bot._replace(token="f" * 40), project).login())
    assert "GITEA_TOKEN" in refusal.value.hint
    assert "f" * 40 not in str(refusal.value)

    # A pull request, its statuses and its comments
    tip = add_file(gitea, bot, project, "a.txt", "one\ntwo\n", new_branch="cyberine/a")
    head = Head(project, "cyberine/a")
    pull = run(forge.open_pull_request(head, "main", "Add a", "Why", draft=False))
    assert pull[:4] == (1, f"{gitea.url}/{project}/pulls/1", "open", tip)
    assert run(forge.open_pull_request(head, "main", "Again", "", draft=False)) == pull
    run(forge.update_pull_request(1, body="Because"))
    with pytest.raises(ForgeError):
        run(forge.request_review(1, "nobody"))
    run(forge.request_review(1, "owner"))
    run(forge.add_labels(1, ["new"]))
    shown = gitea.api(bot, "GET", f"{repo}/pulls/1")
    assert (shown["body"], shown["requested_reviewers"][0]["login"]) == ("Because", "owner")
    assert [one["name"] for one in shown["labels"]] == ["new"]
    addresses = ("Owner@example.com", "wner@example.com", "owner")
    assert [run(forge.user_with_email(one)) for one in addresses] == ["owner", None, None]

    def status(context, state, **more):
        gitea.api(owner, "POST", f"{repo}/statuses/{tip}", context=context, state=state, **more)

    status("tests", "failure", description="1 failed", target_url=f"{gitea.url}/ci/1")
    status("flaky", "failure")
    for number in range(gitea.page_size):
        status(f"lint {number}", "success")
    status("flaky", "pending")
    for passes in (True, False):
        run(forge.set_approval_status(pull, passes, "Why"))
    statuses = gitea.api(bot, "GET", f"{repo}/commits/{tip}/statuses?state=pending&sort=leastindex")
    assert [one["context"] for one in statuses].count(APPROVAL_STATUS) == 1
    tests = FailedJob("tests", f"{gitea.url}/ci/1", "1 failed")
    assert run(forge.checks(pull, "main")) == Checks((tests,), {"flaky"}, is_running=False)

    assert not run(forge.must_be_up_to_date(pull))
    rule = {"enable_status_check": True, "status_check_contexts": ["lint *", "fla*"]}
    gitea.api(owner, "POST", f"{repo}/branch_protections", rule_name="main", **rule)
    assert run(forge.checks(pull, "main")) == Checks((), {"flaky"})
    assert run(forge.checks_of(tip)).failed == (tests,)
    assert [run(asker.must_be_up_to_date(pull)) for asker in (forge, owners)] == [True, False]
    gitea.api(owner, "PATCH", f"{repo}/branch_protections/main", block_on_outdated_branch=True)
    assert [run(asker.must_be_up_to_date(pull)) for asker in (forge, owners)] == [True, True]
    gitea.api(owner, "DELETE", f"{repo}/branch_protections/main")

    def review(user, event, body, *lines):
        comments = [{"path": "a.txt", "new_position": 2, "body": line} for line in lines]
        gitea.api(
            user, "POST", f"{repo}/pulls/1/reviews", event=event, body=body, comments=comments
        )

    run(forge.comment_on_pull_request(1, "Ready"))
    for _ in range(gitea.page_size):
        review(owner, "APPROVED", "Fine")
    assert run(forge.approvers(1)) == {"owner"}
    assert run(forge.pull_request_comments(1))[-1].is_approval
    review(owner, "REQUEST_CHANGES", "Not yet", "Rename this")
    assert run(forge.approvers(1)) == set()
    run(forge.comment_on_pull_request(1, "Done", run(forge.pull_request_comments(1))[-1].thread))
    review(bot, "PENDING", "Unsent", "Unsent too")
    comments = run(forge.pull_request_comments(1))
    assert [(one.author, one.body, one.path, one.line) for one in comments] == [
        ("bot", "Ready", None, None),
        ("owner", "Fine", None, None),  # each approval has dismissed the one before
        ("owner", "Not yet", None, None),
        ("owner", "Rename this", "a.txt", 2),
        ("bot", "Done", "a.txt", 2),
    ]
    assert len({one.id for one in comments}) == 5
    assert (comments[3].thread, "+two" in comments[3].hunk) == (comments[4].thread, True)

    # A fork's draft, which conflicts once the first is merged
    add_file(gitea, reader, fork, "a.txt", "other\n", new_branch="cyberine/a")
    readers, forked = connected(gitea, reader, project), Head(fork, "cyberine/a")
    for _ in range(2):
        assert run(readers.open_pull_request(forked, "main", "B", "", draft=True)).number == 2
    assert gitea.api(bot, "GET", f"{repo}/pulls/2")["title"] == "WIP: B"
    assert run(forge.pull_request(2)).is_draft
    run(readers.mark_ready(2))
    run(readers.update_pull_request(2, target="cyberine/a"))
    assert run(forge.pull_request(2))[4:7] == ("cyberine/a", "", False)
    gitea.merge(owner, project, 1, "squash", delete_branch=True)
    merged, main = run(forge.pull_request(1)), gitea.api(bot, "GET", f"{repo}/branches/main")
    assert (merged.state, merged.merged_as, merged.ended_by) == (
        "merged",
        main["commit"]["id"],
        "owner",
    )
    eventually(lambda: run(forge.pull_request(2)).target == "main", "Gitea's retargeting")
    gitea.api(owner, "PATCH", f"{repo}/pulls/2", state="closed")
    closed = run(forge.pull_request(2))
    assert (closed.state, closed.ended_by) == ("closed", "owner")
    assert merged.ended_at <= closed.ended_at
    run(forge.reopen_pull_request(2))
    assert run(forge.pull_request(2)).state == "open"

    # Issues
    gitea.api(reader, "POST", f"{repo}/issues", title="Plain", body="Text")
    assert run(forge.labelled_issues("agent")) == []
    label = gitea.api(owner, "POST", f"{repo}/labels", name="agent", color="#000000")["id"]
    for number in range(gitea.page_size + 1):
        gitea.api(owner, "POST", f"{repo}/issues", title=f"Task {number}", labels=[label])
    assert [one.number for one in run(forge.labelled_issues("agent"))] == [4, 5, 6, 7, 8, 9]
    assert run(forge.issue(3))[2:6] == ("Plain", "Text", "reader", True)
    with pytest.raises(ForgeError, match="is a pull request"):
        run(forge.issue(1))
    assert run(forge.labelling(3, "agent")) is None
    first = run(forge.labelling(4, "agent"))
    said = [f"Comment {number}" for number in range(gitea.page_size + 1)]
    for body in said:
        run(forge.comment_on_issue(4, body))
    gitea.api(owner, "DELETE", f"{repo}/issues/4/labels/{label}")
    assert run(forge.labelling(4, "agent")) == first
    gitea.api(bot, "POST", f"{repo}/issues/4/labels", labels=[label])
    assert (first.by, run(forge.labelling(4, "agent")).by) == ("owner", "bot")
    assert [one.body for one in run(forge.issue_comments(4))] == said
    gitea.api(owner, "POST", f"{repo}/issues/4/dependencies", owner="owner", repo="app", index=3)
    run(forge.close_issue(3))
    assert [(one.number, one.is_open) for one in run(forge.blockers(4))] == [(3, False)]
    assert run(forge.blockers(3)) == run(forge.sub_issues(4)) == []
    link = gitea.upload(owner, project, 4, b"\x89PNG\r\n\x1a\n")
    gitea.api(owner, "PATCH", repo, private=True)
    for one in (link, f"{gitea.url}{link}", f"{gitea.url}/{project}{link}"):
        assert run(forge.image(4, one)) == b"\x89PNG\r\n\x1a\n"
    assert run(forge.image(5, link)) is run(forge.image(4, f"{gitea.url}/user/login")) is None

    # An organisation's teams, and a job of Actions
    gitea.api(owner, "POST", "orgs", username="team")
    gitea.api(owner, "POST", "orgs/team/repos", name="app", auto_init=True, default_branch="main")
    for user, code in ((bot, "write"), (reader, "read")):
        units = {"repo.code": code, "repo.pulls": code, "repo.issues": "write"}
        access = {"includes_all_repositories": True, "permission": "read", "units_map": units}
        team = gitea.api(owner, "POST", "orgs/team/teams", name=code, **access)
        gitea.api(owner, "PUT", f"teams/{team['id']}/members/{user.name}")
    forge, owners = connected(gitea, bot, "team/app"), connected(gitea, owner, "team/app")
    assert [run(owners.can_write(name)) for name in ("bot", "reader")] == [True, False]
    assert run(forge.can_write("bot"))
    assert not run(forge.can_write("reader"))
    assert "reader is ignored" in caplog.text
    workflow = "name: ci\non: pull_request\njobs: {tests: {runs-on: any, steps: [run: make]}}\n"
    add_file(gitea, bot, "team/app", ".gitea/workflows/ci.yml", workflow, new_branch="ci")
    pull = run(forge.open_pull_request(Head("team/app", "ci"), "main", "CI", "", draft=False))
    eventually(lambda: run(forge.checks(pull, "main")).is_running, "the queued job")
    gitea.fail_actions_job("team/app", "2 failed")
    url = f"{gitea.url}/team/app/actions/runs/1/jobs/0"
    [job] = run(owners.checks(pull, "main")).failed
    assert (job.name, job.url, run(owners.log_of(job))) == ("ci / tests", url, "2 failed")
    assert run(forge.checks(pull, "main")).failed[0].summary.startswith("Failing after")
