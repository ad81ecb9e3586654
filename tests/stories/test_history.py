"""What lands is history that the project's hooks and its maintainers accept."""

import tomllib

import pytest

from tests.project import NODE_TOOLS, chunk, eventually, need

FORMS = pytest.mark.parametrize("form", ["merge", "squash"])
TASK = "Add a greeting\n\nIt should be friendly.\n\nCloses #12"
FIXER = """
repos:
  - repo: local
    hooks:
      - {id: eof, name: eof, entry: end-of-file-fixer, language: system, types: [text]}
"""


@pytest.fixture
def project(project):
    project.engine("a", "echo hello > $CYBERINE_RUN.txt")
    project.configure(fleet=["a"], check="true")
    return project


BY_TESTER = "\nCyberine-Requester: Tester <tester@example.com>"


def lands_as(project, form, **settings):
    project.configure(**{"fleet": ["a"], "check": "true", "landing": form} | settings)
    return project.tip()


def message(project, commit="main"):
    return project.git("log", "-1", "--no-notes", "--format=%B", commit).strip()


def added_since(project, before):
    return project.git("rev-list", f"{before}..main").split()


def hook(project, name, script):
    project.write({f".git/hooks/{name}": f"#!/bin/sh\n{script}\n"})


def requires_a_ticket(project, skipped="none"):
    ticket = "$(git branch --show-current | grep -oE '[A-Z]+-[0-9]+')"
    hook(project, "prepare-commit-msg", f'[ "$2" = {skipped} ] || sed -i "1s/^/{ticket} /" "$1"')
    hook(project, "commit-msg", 'head -n 1 "$1" | grep -qE "^[A-Z]+-[0-9]+ "')


class TestMessages:
    @FORMS
    def test_the_agents_message_and_the_tasks_text_are_kept(self, project, form):
        project.commit({"old.txt": ""}, "greeter: lay the ground")
        before = lands_as(project, form)
        project.engine("a", "echo hi > hi.txt; git add .; git commit -qm 'greeter: say hi'")

        project.run(task=TASK)

        assert "greeter: lay the ground" in project.prompt("a implement")
        commits = added_since(project, before)
        assert len(commits) == {"merge": 2, "squash": 1}[form]
        assert message(project, commits[-1]).startswith("greeter: say hi\n")
        assert "It should be friendly." in message(project)
        assert [message(project, one).count("Closes #12") for one in commits] == [1] * len(commits)
        assert project.landings() == ["r"]
        assert project.note("verdicts", "main")["state"] == "completed"

    def test_a_swarm_is_squashed_into_one_commit_of_the_task(self, project):
        before = project.tip()
        project.engine("a", "echo 1 > $CYBERINE_CHUNK.txt")

        project.run(
            project.plan(chunk("x"), chunk("y")), "--squash", task=f"---\nid: 3\n---\n{TASK}"
        )

        assert added_since(project, before) == [project.tip()]
        assert message(project).startswith("Add a greeting\n\n")
        assert "Closes #12" in message(project)

    def test_land_takes_the_users_message(self, project):
        before = lands_as(project, "merge")
        project.run("--no-land")

        project.cli("land", "r", "-m", "My subject", "-m", "My reason")

        assert message(project, added_since(project, before)[-1]).startswith(
            "My subject\n\nMy reason"
        )

    def test_a_clone_asks_for_a_squash_and_gives_the_message(self, project):
        before = project.tip()
        project.cli("init")
        project.daemon()
        project.git("clone", "-q", ".", str(clone := project.root / "clone"))
        request = "Do it\n\nCyberine-Landing: squash\nCyberine-Land: never"
        project.push("r", request, "origin", cwd=clone)
        project.rested()
        project.cli("sync", cwd=clone)

        project.cli("land", "r", "-m", 'It\'s 100% "done" = über', "-m", "--force", cwd=clone)

        assert added_since(project, before) == [project.tip()]
        assert (
            message(project) == 'It\'s 100% "done" = über\n\n--force\n\nCyberine-Run: r' + BY_TESTER
        )
        assert not project.state()["forced"]


class TestHooks:
    @FORMS
    def test_commitlint_under_husky_accepts_every_commit(self, project, form):
        project.needs_node_tools()
        (project.path / "node_modules").symlink_to(NODE_TOOLS)
        project.commit(
            {
                ".gitignore": "node_modules\n",
                ".commitlintrc.json": '{"extends": ["@commitlint/config-conventional"]}',
                ".husky/commit-msg": 'commitlint --edit "$1"\n',
            }
        )
        assert project.execute("husky").returncode == 0
        assert project.execute("git", "commit", "--allow-empty", "-m", "Plain").returncode == 1
        setup = f"ln -sfn '{NODE_TOOLS}' node_modules"
        before = lands_as(project, form, setup=setup)

        project.run(task=f"{TASK}\n\nSee https://example.com/{'long' * 30}")
        if form == "squash":
            project.cli("undo", "r")

        linted = project.execute("commitlint", "--from", before)
        assert linted.returncode == 0, linted.stdout
        first = message(project, added_since(project, before)[-1])
        assert first.startswith("feat: add a greeting\n")
        assert "Closes #12" in first

    @pytest.mark.parametrize(("form", "is_swarm"), [("squash", False), ("merge", True)])
    def test_what_pre_commit_fixes_is_checked_and_lands(self, project, form, is_swarm):
        project.commit({".pre-commit-config.yaml": FIXER})
        assert project.execute("pre-commit", "install").returncode == 0
        lands_as(project, form)
        project.engine("a", "printf unfinished > x.txt")

        run = project.run(*[project.plan(chunk("x"))] * is_swarm)

        assert project.read("x.txt") == "unfinished\n"
        assert run["checks"][-1]["tree"] == project.tip("main^{tree}")
        assert project.git("status", "--porcelain") == ""

    def test_a_hooks_fix_that_breaks_the_check_does_not_land(self, project):
        lands_as(project, "merge", check="grep -q hello r.txt")
        hook(project, "pre-commit", "echo broken > r.txt")

        assert "check failed" in project.run(code=3)["reason"]
        assert project.landings() == []
        hook(project, "pre-commit", "true")
        project.cli("land", "r")
        assert project.read("r.txt") == "hello\n"

    @FORMS
    def test_hooks_see_what_they_would_in_git(self, project, form):
        lands_as(project, form)
        seen = (
            'echo "${0##*/} $2|$(git branch --show-current)|$(git diff --cached --name-only)|'
            '$(git rev-parse -q --verify MERGE_HEAD >/dev/null && echo merging)" >> "$DESK/seen"'
        )
        for name in ("pre-commit", "pre-merge-commit", "prepare-commit-msg", "commit-msg"):
            hook(project, name, seen)

        project.run()

        commit = ["pre-commit ", "prepare-commit-msg message", "commit-msg "]
        merge = ["pre-merge-commit ", "prepare-commit-msg merge", "commit-msg "]
        assert (project.desk / "seen").read_text().splitlines() == [
            *(f"{call}|main|r.txt|" for call in commit),
            *(f"{call}|main|r.txt|merging" for call in merge if form == "merge"),
        ]

    @pytest.mark.parametrize(
        ("form", "skipped"), [("merge", "none"), ("merge", "merge"), ("squash", "none")]
    )
    def test_a_ticket_is_copied_from_the_branchs_name(self, project, form, skipped):
        before = lands_as(project, form)
        project.git("switch", "-qc", "feature/ABC-12-export")
        requires_a_ticket(project, skipped)

        project.run()
        project.cli("undo", "r")

        subjects = project.git("log", "--format=%s", f"{before}..").splitlines()
        assert [one[:7] for one in subjects] == ["ABC-12 "] * (3 if form == "merge" else 2)
        assert not any("ABC-12 ABC-12" in one for one in subjects)
        assert project.calls("fix") == []

    def test_hooks_that_a_result_edits_are_run_again_on_the_same_branch(self, project):
        project.git("switch", "-qc", "feature/ABC-12-export")
        requires_a_ticket(project)
        project.commit({"hooks/pre-commit": "#!/bin/sh\ngit branch --show-current | grep ABC\n"})
        (project.path / ".git/hooks/pre-commit").symlink_to("../../hooks/pre-commit")
        project.engine("a", "echo '# A comment' >> hooks/pre-commit")

        assert project.run()["merge"] == "merged"
        assert project.calls("fix") == []

    def test_a_hook_that_forbids_direct_commits_lets_a_merge_through(self, project):
        config = FIXER.replace("end-of-file-fixer", "no-commit-to-branch -b main")
        config = config.replace("types: [text]", "pass_filenames: false")
        project.commit({".pre-commit-config.yaml": config})
        project.execute("pre-commit", "install")
        project.write({"mine.txt": ""})
        project.git("add", "mine.txt")
        assert project.execute("git", "commit", "-m", "Mine").returncode

        assert project.run()["merge"] == "merged"
        assert project.calls("fix") == []

    def test_a_fault_that_only_a_topic_branch_shows_is_named(self, project):
        lands_as(project, "merge", repairs=0)
        on_main = '[ "$(git branch --show-current)" = main ]'
        hook(project, "pre-commit", f"if {on_main}; then echo not here; else echo tabs; fi; exit 1")

        reason = project.run(code=3)["reason"]

        assert ("not here" in reason, "tabs" in reason) == (True, True)

    def test_a_trailer_that_a_hook_adds_is_kept(self, project):
        before = lands_as(project, "merge")
        hook(
            project,
            "commit-msg",
            'git interpret-trailers --in-place --trailer "Change-Id: I1" "$1"',
        )

        project.run()

        assert all("Change-Id: I1" in message(project, one) for one in added_since(project, before))
        assert project.landings() == ["r"]

    def test_force_skips_a_hook_that_refuses(self, project):
        lands_as(project, "merge")
        hook(project, "commit-msg", "echo no step_id >&2; exit 1")
        assert "the commit-msg hook refused: no step_id" in project.run(code=3)["reason"]

        project.cli("land", "r", "--force")

        assert "the hooks were skipped" in project.note("verdicts", "main")["reason"]


@pytest.mark.parametrize("case", ["swarm", "squash", "merged", "request"])
def test_every_commit_that_reaches_the_target_is_signed(project, case):
    key, signers = project.home / "key", project.home / "signers"
    project.execute(need("ssh-keygen"), "-q", "-t", "ed25519", "-N", "", "-f", key)
    signers.write_text(f"tester@example.com {key.with_suffix('.pub').read_text()}")
    settings = {"gpg.format": "ssh", "user.signingKey": key, "gpg.ssh.allowedSignersFile": signers}
    for name, value in (settings | {"commit.gpgsign": "true"}).items():
        project.git("config", name, str(value))
    project.git("switch", "-qc", "side")
    project.commit({"side.txt": "side\n"})
    project.git("switch", "-q", "main")
    before = project.commit({"main.txt": "main\n"})
    merge = "git merge -q --no-edit side; " * (case == "merged")
    project.engine("a", f"{merge}echo 1 > ${{CYBERINE_CHUNK:-new}}.txt")
    flags = {"swarm": [project.plan(chunk("x"), chunk("y"))], "squash": ["--squash"]}

    if case == "request":
        project.git("push", "-q", ".", "side:refs/cyberine/requests/r")
        project.git("reset", "-q", "--hard", before := project.tip("main^"))
        project.cli("resume", "r")
    else:
        project.run(*flags.get(case, []))
    project.cli("undo", "r")

    assert set(project.git("log", "--no-notes", "--format=%G?", f"{before}..main").split()) == {"G"}


class TestSquashes:
    @pytest.fixture(autouse=True)
    def _squashing(self, project):
        lands_as(project, "squash")

    def test_undo_reverts_one_and_land_brings_back_a_dropped_one(self, project):
        before = project.tip()
        project.run()
        project.git("reset", "-q", "--hard", before)
        assert project.json("show", "r")["state"] == "ready"

        project.cli("land", "r")
        project.cli("undo", "r")

        assert (len(added_since(project, before)), project.landings()) == (2, ["r"])
        assert project.tip("main^{tree}") == project.tip(f"{before}^{{tree}}")

    def test_those_that_wait_together_are_stacked(self, project):
        check = 'if [ -e later.txt ]; then touch "$DESK/checking"; '
        check += 'until [ -e "$DESK/go" ]; do sleep 0.05; done; fi'
        for name in "xyz":
            project.run("--no-land", f"--check={check}", id=name)
        before = project.commit({"later.txt": ""})
        drivers = [project.spawn("cyberine", "land", "x")]
        project.await_file("checking")
        drivers += [project.spawn("cyberine", "land", name) for name in "yz"]
        eventually(lambda: all(project.state(name)["waiting_for"] for name in "yz"))

        project.signal("go")

        assert [driver.wait() for driver in drivers] == [0, 0, 0]
        assert {project.state(name)["landed"] for name in "xyz"} == set(
            added_since(project, before)
        )
        assert project.git("reflog", "main").count("cyberine: land") == 2

    def test_a_driver_that_dies_after_the_move_lands_nothing_twice(self, project):
        before = project.tip()
        stall = 'if [ "$1" = committed ] && grep -q refs/heads/main; then touch "$DESK/moved"; '
        stall += 'until [ -e "$DESK/go" ]; do sleep 0.05; done; fi'
        hook(project, "reference-transaction", stall)
        driver = project.start()
        project.await_file("moved")
        driver.kill()
        driver.wait()
        project.signal("go")

        run = project.json("resume", "r")

        assert added_since(project, before) == [run["landed"]]
        assert project.git("status", "--porcelain") == ""


@pytest.mark.parametrize("history", ["short", "linear", "merged", "ff-only"])
def test_init_picks_squash_for_a_linear_project(project, history):
    project.git("rm", "-q", "cyberine.toml")
    for _ in range(1 if history in ("short", "ff-only") else 5):
        project.git("commit", "-q", "--allow-empty", "-m", "More")
    if history == "merged":
        project.git("merge", "-q", "--no-ff", "--no-edit", project.request("Aside"))
    if history == "ff-only":
        project.git("config", "merge.ff", "only")

    project.cli("init")

    landing = tomllib.loads((project.path / "cyberine.toml").read_text()).get("landing")
    assert landing == ("squash" if history in ("linear", "ff-only") else None)


def test_a_squash_has_the_tasks_prose_and_undo_quotes_its_subject(project):
    commits = ("feat: add x", "docs: mention x")
    project.engine(
        "a", "".join(f"echo >> x; git add x; git commit -m '{one}'; " for one in commits)
    )
    task = "---\ntitle: Add x\nlabels: [bug]\n---\n<!-- A template. -->\n\nWe need x.\n"
    project.write({"task.md": task}, project.root)

    project.cli("run", "-F../task.md", "--id=r", "--fleet=a", "--check=true", "--squash")
    project.cli("undo", "r")

    assert project.git("log", "-1", "--format=%B", "main^") == (
        "feat: add x\n\n* docs: mention x\n\nWe need x.\n\nCyberine-Run: r" + f"{BY_TESTER}\n"
    )
    assert project.git("log", "-1", "--format=%s") == 'Revert "feat: add x"'


def test_a_message_that_a_hook_refused_is_not_tried_again(project):
    project.write({".git/hooks/commit-msg": '#!/bin/sh\n! grep Bad "$1"\n'})
    project.engine("a", "touch x.txt")
    project.run("--fleet=a", "--check=true", "--no-land")

    project.cli("land", "r", "-m", "Bad message", code=3)

    assert project.json("land", "r")["merge"] == "merged"
