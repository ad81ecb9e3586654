import sys

import pytest

from tests.project import eventually


@pytest.fixture
def project(project):
    project.engine("a", "echo agent > new.txt")
    project.configure(fleet=["a"], check="true")
    return project


def test_the_process_that_moves_the_target_starts_without_the_slow_libraries(blank):
    listing = "import sys, cyberined.landing.target; print(*sys.modules)"

    loaded = set(blank.execute(sys.executable, "-c", listing).stdout.split())

    assert loaded & {"asyncio", "pydantic", "pygit2"} == {"asyncio"}


def meanwhile(project, work, *flags, **roles):
    """Start a run whose agent waits, so that the test can act in between."""
    project.engine("a", f"touch $DESK/began; await go; {work}", **roles)
    driver = project.start(*flags)
    project.await_file("began")

    def finish():
        project.signal("go")
        return driver.wait(), project.state()

    return finish


class TestPolicy:
    def test_with_no_check_only_a_person_lands_it(self, project):
        assert project.run("--check=")["state"] == "ready"
        assert project.landings() == []
        assert project.json("land", "r")["merge"] == "merged"
        assert project.json("land", "r")["landed"] == project.tip()
        assert project.landings() == ["r"]

    def test_the_default_check_gates_but_does_not_land(self, project):
        project.write({"bin/npm": '#!/bin/sh\necho "$@" >> $DESK/npm\n'}, project.root)
        project.configure(fleet=["a"])
        project.commit(
            {"package.json": '{"scripts": {"typecheck": "tsc"}}', "package-lock.json": "{}"}
        )

        run = project.run(env={"PATH": f"{project.root}/bin:{project.env['PATH']}"})

        assert (run["state"], run["held"]) == ("ready", False)
        assert (project.desk / "npm").read_text().splitlines() == ["ci", "ci", "run typecheck"]

    def test_apply_leaves_the_result_uncommitted_and_never_overwrites(self, project):
        project.run("--no-land")
        before = project.commit({"later.txt": "later\n"})
        project.write({"new.txt": "mine\n"})

        assert "new.txt" in project.cli("apply", "r", code=1).stderr
        assert (project.path / "new.txt").read_text() == "mine\n"
        (project.path / "new.txt").unlink()
        project.cli("apply", "r")

        assert (project.git("status", "--porcelain"), project.tip()) == ("?? new.txt", before)
        assert "nothing to apply" in project.cli("apply", "r").stdout

    @pytest.mark.parametrize("obstacle", ["untracked", "ignored", "staged"])
    def test_a_refused_apply_or_landing_touches_none_of_the_users_files(self, project, obstacle):
        project.commit({"d/x": "x\n", "z": "1\n"})
        project.engine("a", "mkdir e; echo 1 > e/x; rm -r d; echo file > d; echo 2 >> README.md")
        project.run("--no-land")
        mine = "d/x.ignored" if obstacle == "ignored" else "e"
        project.write({mine: "mine\n", "z": "precious\n"})
        if obstacle == "staged":
            project.git("add", "e")
        before = project.git("status", "--porcelain", "--ignored")

        assert f"in the way: {mine}" in project.cli("apply", "r", code=1).stderr
        assert f"in the way: {mine}" in project.json("land", "r", code=3)["reason"]

        assert project.git("status", "--porcelain", "--ignored") == before

    def test_files_in_the_request_are_started_from_and_land(self, project):
        project.engine("a", "cp spec.txt new.txt")
        project.git("switch", "-qc", "ask")
        project.commit({"spec.txt": "wanted\n"}, "Meet the spec")
        project.git("switch", "-q", "main")
        project.git("push", ".", "ask:refs/cyberine/requests/r")

        project.cli("resume", "r")

        assert (project.read("spec.txt"), project.read("new.txt")) == ("wanted\n", "wanted\n")


class TestTheUsersCheckout:
    @pytest.mark.parametrize("name", ["new.txt", "new.ignored", "folder"])
    def test_a_file_in_the_way_holds_the_landing_and_both_survive(self, project, name):
        mine = "folder" if name == "folder" else "new.txt"
        finish = meanwhile(
            project, "echo agent > new.txt; mkdir folder; echo agent > folder/inner.txt"
        )
        if name == "new.ignored":  # ignored in the checkout alone
            project.write({".gitignore": "new.txt\n"})
        project.write({mine: "mine\n"})

        code, run = finish()

        assert (code, run["state"]) == (3, "ready")
        assert mine in run["reason"]
        assert (project.path / mine).read_text() == "mine\n"
        (project.path / mine).unlink()
        project.cli("land", "r")
        assert (project.read("new.txt"), len(project.calls())) == ("agent\n", 1)

    def test_staged_unstaged_and_untracked_work_stays_as_it_is(self, project):
        project.commit({"staged.txt": "1\n", "unstaged.txt": "1\n"})
        project.git("config", "merge.autoStash", "true")
        project.write({"staged.txt": "2\n"})
        project.git("add", "staged.txt")
        project.write({"staged.txt": "3\n", "unstaged.txt": "2\n", "untracked.txt": "1\n"})
        before = [project.git(*look.split()) for look in ("status -s", "diff", "diff --cached")]

        assert "uncommitted changes are not part" in project.cli("run", "x").stderr

        assert (project.path / "new.txt").read_text() == "agent\n"
        assert [
            project.git(*look.split()) for look in ("status -s", "diff", "diff --cached")
        ] == before

    def test_the_daemon_lands_a_held_run_once_the_checkout_is_free(self, project):
        project.engine("a", "echo agent > README.md")
        project.write({"README.md": "mine\n"})
        assert "uncommitted changes are in the way: README.md" in project.run(code=3)["reason"]
        project.daemon()

        project.git("restore", "README.md")

        eventually(lambda: project.state()["state"] == "completed")
        assert (project.path / "README.md").read_text() == "agent\n"

    @pytest.mark.parametrize("operation", ["rebase", "merge", "bisect"])
    def test_an_operation_in_progress_holds_it(self, project, operation):
        finish = meanwhile(project, "echo agent > new.txt")
        if operation == "rebase":
            project.git(
                "rebase", "-i", "HEAD~1", env={"GIT_SEQUENCE_EDITOR": "sed -i.bak s/pick/edit/"}
            )
        elif operation == "merge":
            project.git("merge", "--no-commit", "--no-ff", project.request("side"))
        else:
            project.commit({"more.txt": ""})
            project.git("bisect", "start", "HEAD", "HEAD~2")

        code, run = finish()

        assert (code, project.landings()) == (3, [])
        assert operation in run["reason"]

    def test_after_a_switch_of_branch_it_lands_without_touching_files(self, project):
        finish = meanwhile(project, "echo agent > new.txt")
        project.git("switch", "-qc", "elsewhere")

        assert finish()[0] == 0
        assert project.read("new.txt") == "agent\n"
        assert not (project.path / "new.txt").exists()

    def test_a_dropped_commit_never_comes_back(self, project):
        dropped = project.commit({"secret.txt": "oops\n"})
        finish = meanwhile(project, "echo agent > new.txt")
        project.git("reset", "--hard", "HEAD~1")

        code, run = finish()
        assert (code, "no longer part of main" in run["reason"]) == (3, True)
        project.cli("land", "r")

        assert (project.read("new.txt"), project.read("secret.txt")) == ("agent\n", None)
        assert dropped not in project.git("rev-list", "main")

    @pytest.mark.parametrize("lock", ["index.lock", "refs/heads/main.lock"])
    def test_a_lock_that_is_not_ours_is_left_alone(self, project, lock):
        project.write({f".git/{lock}": ""})

        assert ".lock" in project.run(code=3)["reason"]

        (project.path / ".git" / lock).unlink()
        assert project.json("resume", "r")["merge"] == "merged"


class TestAMovedTarget:
    def test_the_new_merge_is_checked_before_the_target_moves(self, project):
        finish = meanwhile(
            project, "echo f > caller.txt", "--check=test ! -e caller.txt -o ! -e renamed.txt"
        )
        tip = project.commit({"renamed.txt": "g\n"})

        code, run = finish()

        assert (code, project.tip()) == (3, tip)
        assert "the check failed" in run["reason"]
        assert project.json("land", "r", code=3)["state"] == "ready"
        project.cli("land", "r", "--force")
        assert "skipped" in project.verdict()["reason"]

    def test_a_commit_during_the_check_starts_the_landing_over(self, project):
        check = (
            "--check=ls > $DESK/checked; if [ -e one.txt ]; then touch $DESK/checking; "
            "until [ -e $DESK/on ]; do sleep 0.05; done; fi"
        )
        finish = meanwhile(project, "echo agent > new.txt", check)
        project.commit({"one.txt": "1\n"})
        project.signal("go")
        project.await_file("checking")
        tip = project.commit({"two.txt": "2\n"})
        project.signal("on")

        assert finish()[0] == 0
        assert project.tip("main^1") == tip
        assert "two.txt" in (project.desk / "checked").read_text()

    @pytest.mark.parametrize("rewind", ["git reset -q --soft main", "git reset -q --hard HEAD~2"])
    def test_an_agent_that_rewinds_reverts_nothing(self, project, rewind):
        project.commit({"older.txt": "1\n"})
        finish = meanwhile(project, f"{rewind}; echo agent > new.txt; git add -A; git commit -qm x")
        project.commit({"newer.txt": "1\n"})

        assert finish()[0] == 0
        assert project.git("diff", "--name-status", "main^1", "main") == "A\tnew.txt"

    def test_the_mediator_is_told_to_regenerate_a_lock_file_and_both_changes_land(self, project):
        project.commit({"deps/base": "", "deps.lock": "base\n"})
        mediate = "git diff --name-only --diff-filter=U > $DESK/unmerged; ls deps > deps.lock"
        finish = meanwhile(
            project,
            "touch deps/theirs; ls deps > deps.lock",
            '--check=test "$(ls deps)" = "$(cat deps.lock)"',
            mediate=mediate,
        )
        tip = project.commit({"deps/ours": "", "deps.lock": "base\nours\n"})

        code, run = finish()

        assert (code, run["merge"], project.read("deps.lock")) == (
            0,
            "merged",
            "base\nours\ntheirs\n",
        )
        assert "regenerate" in project.prompt("a mediate")
        assert (project.desk / "unmerged").read_text() == "deps.lock\n"
        assert project.git("log", "-1", "--format=%P") == f"{tip} {run['result']}"

    @pytest.mark.parametrize(
        ("mediate", "said"),
        [
            ("echo more >> README.md", "left conflict markers"),
            ("true", "left conflict markers"),
            ("echo both > README.md; exit 1", "did not finish"),
            ("echo broken > README.md", "the check failed"),
        ],
    )
    def test_a_bad_mediation_does_not_land(self, project, mediate, said):
        finish = meanwhile(
            project, "echo theirs > README.md", "--check=! grep broken README.md", mediate=mediate
        )
        tip = project.commit({"README.md": "ours\n"})

        code, run = finish()

        assert (code, run["merge"], project.tip()) == (3, "conflict", tip)
        assert said in run["reason"]

    def test_a_conflict_without_markers_is_not_resolved_by_doing_nothing(self, project):
        finish = meanwhile(project, "rm README.md", mediate="true")
        project.commit({"README.md": "ours\n"})

        assert "left README.md unresolved" in finish()[1]["reason"]

    def test_the_users_merge_driver_comes_before_the_mediator(self, project):
        project.commit({".gitattributes": "README.md merge=union\n"})
        finish = meanwhile(project, "echo theirs >> README.md")
        project.commit({"README.md": "hello\nours\n"})

        assert finish()[0] == 0
        assert (project.read("README.md"), project.calls("mediate")) == (
            "hello\nours\ntheirs\n",
            [],
        )

    def test_a_result_that_the_target_already_holds_is_no_changes(self, project):
        finish = meanwhile(project, "echo same > new.txt")
        project.commit({"new.txt": "same\n"})

        assert (finish()[1]["merge"], project.landings()) == ("no-changes", [])


class TestHooksAndSigning:
    def test_a_refusing_hook_holds_it_with_its_output(self, project):
        project.write(
            {
                ".git/hooks/pre-commit": "#!/bin/sh\n"
                "! git diff --cached | grep BAD || { echo no bad words; exit 1; }\n"
            }
        )
        project.engine("a", "echo BAD > new.txt; git add .; git commit -qm x")

        assert "no bad words" in project.run("--land", code=3)["reason"]
        assert project.landings() == []

    def test_what_a_hook_rewrites_is_checked_and_lands(self, project):
        hooks = {
            "pre-commit": "#!/bin/sh\necho tidy > new.txt; git add new.txt\n",
            "commit-msg": '#!/bin/sh\necho "Ticket: 7" >> "$1"\n',
        }
        project.write(hooks, project.path / ".githooks")
        project.git("config", "core.hooksPath", ".githooks")

        project.run("--check=cat new.txt >> $DESK/checked")

        assert (project.read("new.txt"), (project.desk / "checked").read_text()) == (
            "tidy\n",
            "agent\ntidy\n",
        )
        assert "Ticket: 7" in project.git("log", "-1")

    def test_the_landing_is_signed_or_held_and_nothing_else_needs_the_signer(self, project):
        project.engine("a", "echo agent > new.txt; git add . && git commit -qm x")
        project.git("config", "commit.gpgsign", "true")
        project.git("config", "gpg.program", "false")
        assert "could not be signed" in project.run(code=3)["reason"]

        signer = (
            "#!/bin/sh\ncat >/dev/null; printf '\\n[GNUPG:] SIG_CREATED \\n' >&2; "
            "echo '-----BEGIN PGP SIGNATURE-----'\n"
        )
        project.write({"signer": signer}, project.root)
        project.git("config", "gpg.program", str(project.root / "signer"))
        project.cli("land", "r")

        assert "\ngpgsig " in project.git("cat-file", "commit", "main")


class TestUndo:
    def test_it_reverts_with_a_new_commit_once(self, project):
        landed = project.run()["landed"]
        project.commit({"later.txt": "later\n"})

        project.cli("undo", "r")

        assert (project.read("new.txt"), project.read("later.txt")) == (None, "later\n")
        assert not (project.path / "new.txt").exists()
        assert (project.tip("main~2"), project.verdict()["undone"]) == (landed, project.tip())
        assert "git revert" in project.cli("land", "r", code=2).stderr
        assert "undone already" in project.cli("undo", "r", code=2).stderr

    def test_it_refuses_to_overwrite_or_to_break_the_check(self, project):
        project.run("--check=test -e new.txt")
        project.write({"new.txt": "mine\n"})

        assert "the check failed" in project.cli("undo", "r", code=1).stderr
        assert "in the way: new.txt" in project.cli("undo", "r", "--force", code=1).stderr
        assert (project.path / "new.txt").read_text() == "mine\n"
