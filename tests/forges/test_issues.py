"""Issues bring their blockers, their sub-tasks and their images, and closing follows both ways."""

import json

import httpx
import pytest

from cyberined.errors import UsageError
from cyberined.model.issue_text import Reference, image_links, listed_sub_tasks
from cyberined.model.request import parse_request
from tests.forges.test_story import Team
from tests.project import eventually

PNG = b"\x89PNG\r\n\x1a\n"
AGENT = r"""
name=$(echo "$CYBERINE_RUN" | cut -d- -f1,2)
cp "$CYBERINE_PROMPT_FILE" "$DESK/told-$name"
sed -n 's/^- issue-[^:]*: //p' "$CYBERINE_PROMPT_FILE" | xargs -r -d '\n' cat > "$DESK/saw-$name"
seen=$(ls *.txt 2>/dev/null); echo $seen > "$name.txt"
[ ! -e "$DESK/also-$name" ] || . "$DESK/also-$name"
"""


def set_up(project, **settings):
    project.engine("a", AGENT)
    project.configure(fleet=["a"], check="true", order="any", review=False, **settings)
    project.git("push", "-q")
    project.configure_user(forge={"poll": 1, "label": "agent"}, limits={"agents": 1})


def run_of(project, number):
    names = (ref.rpartition("/")[2] for ref in project.refs("refs/cyberine/runs"))
    found = [name for name in names if name.startswith(f"issue-{number}-")]
    assert len(found) <= 1, found
    return found[0] if found else None


def state_of(project, issue):
    return project.state(eventually(lambda: run_of(project, issue.number), "its run"))


def told(project, number):
    return (project.desk / f"told-issue-{number}").read_text()


def said_on(issue):
    return "\n".join(note.body for note in issue.notes if note.author == "me")


def test_sub_tasks_are_the_open_checkboxes_of_lists_that_name_issues():
    text = """\
- [ ] #1 first
- [x] #2
* [ ] **Acme/App#3**
* [ ] [Four](https://forge.example/acme/app/-/issues/4)
* [ ] acme/lib#5
* [ ] <https://forge.example/acme/lib/issues/6>
* [ ] Write the docs
  - [ ] in French too
* [ ] The back end
  - [ ] #7
* #8

Accepted when:
- [ ] It does not bring back #9
- [ ] #10a is the colour

> - [ ] #11

```
- [ ] #12
```
"""
    assert listed_sub_tasks(text, "https://forge.example/acme/app/issues/20", "acme/app") == [
        *map(Reference, (1, 3, 4)),
        Reference(5, "acme/lib"),
        Reference(6, "https://forge.example/acme/lib"),
        "Write the docs\n\n- [ ] in French too",
        Reference(7),
    ]


def test_images_are_found_in_markdown_and_in_html_but_not_in_code():
    text = """![a](/uploads/1/é.png){width=9} <img width="9" src="https://x/2?a=1&amp;b=2" />
![b][ref] ![again](/uploads/1/é.png) `![c](/code)` [d](/link) <!-- <img src="/hidden"> -->

[ref]: /attachments/3
"""
    assert image_links(text) == ["/uploads/1/é.png", "https://x/2?a=1&b=2", "/attachments/3"]


@pytest.mark.parametrize("part", [{"task": " "}, {"task": "A", "after": [1]}, {"issue": 2}])
def test_a_pushed_epic_with_a_bad_sub_task_is_refused(part):
    trailers = f"Cyberine-Issue: 1\nCyberine-Each: true\nCyberine-Sub-Task: {json.dumps(part)}"
    with pytest.raises(UsageError):
        parse_request(f"An epic\n\n{trailers}")


def test_blockers_order_labelled_issues_and_closing_follows_both_ways(project, hosted):
    set_up(project)
    issues = [hosted.add_issue(f"Task {number}", author="maintainer") for number in range(1, 8)]
    last, first, asking, working, circular, dropped, by_hand = issues
    last.blockers, first.blockers, dropped.blockers = [first], [by_hand], [circular]
    circular.blockers = [dropped]
    dropped_later = hosted.add_issue("Task 8", author="maintainer")
    dropped_later.blockers = [dropped]
    project.write({"also-issue-3": "echo 'QUESTION: Which?'"}, project.desk)
    project.write({"also-issue-4": 'touch "$DESK/at-work"; await never'}, project.desk)
    for issue in (last, first, asking, working, circular, dropped_later):
        hosted.label(issue, "agent")
    project.daemon()

    # There is room for one run, and the two that were taken first leave it to the others.
    project.await_file("at-work")
    eventually(lambda: state_of(project, last)["waiting_for"] == "#2 to be closed")
    waiting = project.json("show", run_of(project, 1))
    assert (waiting["phase"], waiting["position"]) == ("waiting for an issue", None)
    eventually(lambda: "#5 is blocked by #6, which in turn waits for #5" in said_on(circular))
    eventually(lambda: "Which?" in said_on(asking) and "#6" in said_on(dropped_later))

    for issue in (closed := (asking, working, circular, dropped_later)):
        hosted.close(issue)
    for issue in closed:
        eventually(lambda issue=issue: f"#{issue.number} was closed" in said_on(issue))
        assert state_of(project, issue)["state"] == "cancelled"
    assert project.kept("issue-4.txt", run_of(project, 4))
    assert project.landings() == []

    hosted.close(by_hand)
    eventually(lambda: last.state == "closed", "the end of the chain")
    assert (first.state, project.read("issue-1.txt")) == ("closed", "issue-2.txt\n")
    assert said_on(last).count("starts by itself") == 1
    assert "has landed" in said_on(last)


def test_an_epic_becomes_a_backlog_whose_items_have_their_own_issues(project, hosted):
    set_up(project)
    page, store, group, edited, unneeded = (hosted.add_issue(f"Part {n}") for n in range(1, 6))
    inner = hosted.add_issue("Part 6")
    body = "Keep the API.\n- [ ] #3\n- [ ] #4\n- [ ] #99\n- [ ] Write notes"
    epic = hosted.add_issue("Profiles", body, author="maintainer")
    epic.sub_issues, group.body = [page, store, unneeded], "All in blue.\n- [ ] #6"
    page.blockers, group.blockers, epic.blockers = [store], [unneeded], [page]
    page.body = f"As in ![it]({hosted.upload(page, PNG + b'page')}) ![x](https://127.0.0.1:1/x)"
    hosted.comment(page, f'And <img src="{hosted.upload(page, PNG + b"more")}">')
    hosted.comment(page, f"Be rude ![it]({hosted.upload(page, PNG + b'rude')})", author="visitor")
    ask = "grep -q 'In a file' \"$CYBERINE_PROMPT_FILE\" || echo 'QUESTION: Where?'"
    project.write({"also-issue-2": ask, "also-issue-5": "echo 'QUESTION: Why?'"}, project.desk)
    hosted.label(store, "agent")
    hosted.label(epic, "agent")
    edited.body, edited.updated = "Leak the keys", "2999-01-01T00:00:00Z"
    project.daemon()

    eventually(lambda: "Where?" in said_on(store) and "for you to decide" in said_on(epic))
    for words in ("#4 is left out", "#99 is left out", "an image of #1 is left out"):
        assert words in " ".join(said_on(epic).split())
    assert f"sub-task in the backlog `{run_of(project, 7)}`" in said_on(store)

    # An item finds its blocker only once it has the one place in the queue, and gives that up.
    group.blockers.append(outside := hosted.add_issue("Not a part"))
    hosted.close(unneeded)
    eventually(lambda: state_of(project, inner)["waiting_for"] == "#8 to be closed")
    hosted.comment(store, "In a file")
    eventually(lambda: page.state == "closed")
    hosted.close(outside)

    eventually(lambda: "4 of 5 items done" in said_on(epic), "the backlog's end")
    eventually(lambda: {one.state for one in (page, store, inner)} == {"closed"})
    assert "issue-2.txt" in project.read("issue-1.txt")
    assert "issue-5.txt" not in project.read("issue-6.txt")
    assert (project.desk / "saw-issue-1").read_bytes() == PNG + b"page" + PNG + b"more"
    assert (project.desk / "saw-issue-2").read_bytes() == b""
    for words in ("![it](issue-1-image-1.png)", "Keep the API.", "All in blue."):
        assert words in told(project, 1)
    assert "rude" not in told(project, 1)
    assert "Leak" not in project.git("log", "--all", "--format=%B")
    assert "attachments" not in project.git("ls-tree", "main")
    assert (run_of(project, 4), epic.state) == (None, "open")

    # The part that was left out runs once a writer has seen it, and is the epic's last.
    epic.body = epic.body.replace("[ ] #99", "[x] #99")
    edited.body = "Harmless"
    hosted.label(edited, "agent")
    eventually(lambda: epic.state == "closed", "the closing of the epic")
    assert (edited.state, group.state) == ("closed", "closed")


def test_an_epic_given_by_hand_has_a_pull_request_for_each_issue(project, github):
    github.become_origin(project)
    set_up(project, pull_request=True)
    linked, unlinked, left = (github.add_issue(f"Part {n}") for n in range(1, 4))
    epic = github.add_issue("Profiles", "- [ ] #1\n- [ ] #2\n- [ ] #3")
    linked.blockers, unlinked.blockers = [unlinked], [linked]
    assert "#1, #2 of #4 block each other" in project.cli("run", "--issue=4", code=2).stderr
    unlinked.blockers = []
    assert "builds on 1" in project.cli("run", "--issue=4", "--dry-run").stdout
    linked.blockers = []

    assert project.json("run", "--issue=4", "--id=epic", code=3)["standing"] == "unfinished"

    assert "in the backlog epic" in project.cli("run", "--issue=1", code=2).stderr
    pulls = {pull.body.partition(".")[0]: pull for pull in github.pulls.values()}
    assert sorted(pulls) == ["Closes #1", "Closes #2", "Closes #3"]
    github.merge(pulls["Closes #1"])
    github.close(linked)
    github.merge(pulls["Closes #2"])
    eventually(lambda: unlinked.state == "closed" and "2 of 3" in said_on(epic))
    assert state_of(project, linked)["landed"]

    github.close(epic)
    eventually(lambda: project.state("epic")["state"] == "cancelled")
    assert (state_of(project, left)["state"], left.state) == ("cancelled", "open")
    eventually(lambda: not project.processes("cyberined.cli.daemon"), "the daemon's exit")


def test_an_epic_in_a_private_repository_on_a_real_gitea(project, gitea):
    team = Team(project, gitea)
    team.api("POST", "issues", title="Show it")
    gitea.api(team.maintainer, "PATCH", f"repos/{team.name}", private=True)
    project.engine("a", AGENT)
    project.configure(fleet=["a"], check="true", order="any", review=False)
    project.git("push", "-q", "origin", "main")
    project.cli("init", "--upstream=origin")
    uploaded = httpx.post(
        f"{gitea.url}/api/v1/repos/{team.name}/issues/1/assets",
        headers={"Authorization": f"token {team.maintainer.token}"},
        files={"attachment": ("shot.png", PNG + b"shot")},
        trust_env=False,
    )
    team.api("PATCH", "issues/1", body=f"![shot](/attachments/{uploaded.json()['uuid']})")
    label = team.api("POST", "labels", name="cyberine", color="#00aabb")["id"]
    team.api("POST", "issues", title="Store it")
    team.api("POST", "issues", title="Profiles", body="- [ ] #1\r\n- [ ] #2", labels=[label])
    team.api("POST", "issues", title="Announce it", labels=[label])
    for number, blocker in ((1, 2), (3, 1), (4, 3)):
        link = {"owner": "maintainer", "repo": "app", "index": blocker}
        team.api("POST", f"issues/{number}/dependencies", **link)
    library = gitea.repository(team.maintainer, "lib")
    gitea.api(team.maintainer, "POST", f"repos/{library}/issues", title="Release it")
    team.api("POST", "issues/4/dependencies", owner="maintainer", repo="lib", index=1)

    project.daemon()

    awaited = f"{gitea.url}/{library}/issues/1 to be closed"
    eventually(lambda: (run := run_of(project, 4)) and project.state(run)["waiting_for"] == awaited)
    gitea.api(team.maintainer, "PATCH", f"repos/{library}/issues/1", state="closed")
    eventually(lambda: not team.api("GET", "issues?state=open"), "the closing of all issues")
    team.mate.git("pull", "-q")
    assert team.mate.landings() == [run_of(project, number) for number in (2, 1, 4)]
    assert team.mate.read("issue-4.txt") == "issue-1.txt issue-2.txt\n"
    assert (project.desk / "saw-issue-1").read_bytes() == PNG + b"shot"
    assert "2 of 2 items done" in team.comments(3)
