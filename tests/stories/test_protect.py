"""No agent changes a protected path without a person's look."""

import copy

from tests.project import APPROVE, chunk

CI = ".github/workflows/ci.yml"


def protected(run):
    return [path for one in run["doubts"] if one["kind"] == "protected" for path in one["paths"]]


def test_every_kind_of_change_is_held_and_the_agent_is_told(project):
    project.commit(
        {CI: "on: push\n", "CODEOWNERS": "* @ann\n", "deploy/run": "", "Jenkinsfile": ""}
    )
    (project.path / ".travis.yml").symlink_to("travis.yml")
    project.git("add", ".travis.yml")
    project.git("commit", "-qm", "Add a link")
    edits = (
        f"mv {CI} ci.yml; rm CODEOWNERS; chmod +x deploy/run; ln -s elsewhere .gitea; "
        "mkdir Docs; echo 1 | tee Docs/codeowners travis.yml Jenkinsfile > app.txt; "
        'cyberine check > "$DESK/told"; true'
    )
    project.engine("a", edits, review=f"echo TESTS: justified; {APPROVE}")
    project.configure_user(protect=["deploy"])
    project.configure(check="true", protect=["!deploy", "!Jenkinsfile"], roles={"review": "a"})
    tip = project.tip()

    run = project.run("--fleet=a", "--land", code=3)

    expected = [".gitea", CI, "CODEOWNERS", "Docs/codeowners", "deploy/run", "travis.yml"]
    assert protected(run) == expected
    assert f"{', '.join(expected)}, which are protected" in (project.desk / "told").read_text()
    project.cli("resume", "r", code=3)
    assert project.tip() == tip
    assert project.json("land", "r")["landed"] == project.tip()


def test_the_requests_own_changes_land_but_not_a_mediators_or_a_swarms(project):
    project.commit({CI: "one\n", "app.txt": "start\n"})
    resolves = 'echo both > app.txt; [ $CYBERINE_RUN = own ] || echo "* @bot" > CODEOWNERS'
    project.engine("a", "echo $CYBERINE_RUN > app.txt", mediate=resolves)
    project.configure(fleet=["a"], review=False)
    project.write({CI: "two\n"})
    project.run("--dirty", "--no-land", id="own")
    project.git("checkout", CI)
    project.run("--no-land", id="other")
    project.commit({"app.txt": "moved on\n"})

    assert project.json("land", "own")["doubts"] == []
    assert project.read(CI) == "two\n"
    assert protected(project.json("land", "other", code=3)) == ["CODEOWNERS"]

    project.engine("a", f"case $CYBERINE_CHUNK in ci) echo 3 > {CI};; *) echo 1 > x.txt;; esac")
    plan = project.plan(chunk("ci", CI), chunk("x"))
    assert protected(project.run(plan, "--land", code=3)) == [CI]


def test_a_merge_that_carries_an_edit_to_a_protected_path_is_held(project):
    steps = "".join(f"step {number}\n" for number in range(9))
    project.commit({"draft.yml": steps})
    project.engine("a", 'touch "$DESK/began"; await moved; echo more >> draft.yml')
    driver = project.start("--fleet=a", "--land")
    project.await_file("began")
    project.git("mv", "draft.yml", ".gitlab-ci.yml")
    project.git("commit", "-qm", "Turn CI on")
    project.signal("moved")

    assert driver.wait() == 3
    assert protected(project.json("show", "r")) == [".gitlab-ci.yml"]
    project.cli("land", "r")
    assert project.read(".gitlab-ci.yml").endswith("more\n")


def test_a_request_cannot_loosen_it_by_its_target_or_its_own_settings(project):
    project.engine("a", "mkdir -p deploy; echo 1 | tee Jenkinsfile > deploy/run")
    project.configure(fleet=["a"])
    project.git("branch", "old")
    project.configure(fleet=["a"], protect=["deploy"])
    box = copy.copy(project)
    box.path = project.root / "box.git"
    project.git("clone", "-q", "--bare", ".", box.path)
    project.git("checkout", "-q", "old")
    project.configure(fleet=["a"], protect=["!**"])
    project.git("push", "-q", box.path, "old")
    message = "Deploy\n\nCyberine-Land: always\nCyberine-Target: old\n"
    request = project.git("commit-tree", "-p", "old", "main^{tree}", stdin=message)
    project.git("push", "-q", box.path, f"{request}:refs/cyberine/requests/r")

    assert protected(box.json("resume", "r", code=3)) == [
        "Jenkinsfile",
        "cyberine.toml",
        "deploy/run",
    ]
    assert protected(project.run("--target=main", "--land", code=3)) == ["deploy/run"]
