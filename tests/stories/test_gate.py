"""No tree reaches the target without evidence, and a review or a consent, of its own."""

import copy
import json
import shutil
import subprocess
from contextlib import suppress

import pytest

from tests.api.server import ChatServer, call, calls, says
from tests.project import APPROVE, chunk, eventually

REJECT = "echo It is wrong.; echo VERDICT: reject"
EVERY_TURN = "echo $CYBERINE_TURN > x.txt"
UNITTEST = "python -m unittest discover -s tests"
FIX_MESSAGE = "Escape the user's name\n\nA name with a quote in it could run any query."


@pytest.fixture
def project(project):
    project.commit({"app.txt": "start\n"})
    project.engine("critic")
    configure(project)
    return project


def configure(project, **settings):
    project.configure(**{"fleet": ["a"], "check": "true", "roles": {"review": "critic"}} | settings)


def in_turn(name, *scripts):
    """Make a script that runs the next of these at each call, and then keeps to the last."""
    cases = "".join(f"{number}) {script}\n;;\n" for number, script in enumerate(scripts[:-1], 1))
    count = f'echo >> "$DESK/count-{name}"; case $(($(wc -l < "$DESK/count-{name}"))) in'
    return f"{count}\n{cases}*) {scripts[-1]}\n;;\nesac"


def prints(text):
    return f"cat <<'END'\n{text}\nEND"


def unit_tests(*names, decorator=""):
    methods = "".join(f"    {decorator}\n    def {name}(self):\n        pass\n" for name in names)
    return f"import os, unittest\n\nclass Tests(unittest.TestCase):\n{methods}"


def await_start(project, driver):
    eventually(lambda: (project.desk / "began").exists() or driver.poll() is not None)
    assert driver.poll() is None, driver.output.read_text()


def deliver(project, route, work, files, *, code, later="true", **roles):
    """Have an author do the work, commit the files to main, and let the result try to land.

    The route is `land` for the user's command, or else `auto` or the flag `--land`. `later` is
    what an author or a fixer does in any further turn. Return the report, and the user's commit.
    """
    first = f"touch $DESK/began; await go; {work}"
    project.engine("a", in_turn("author", first, later), **{"fix": later} | roles)
    if route == "land":
        project.signal("go")
        project.run("--no-land")
        tip = project.commit(files, FIX_MESSAGE)
        return project.json("land", "r", code=code), tip
    driver = project.start(*[route] if route == "--land" else [])
    await_start(project, driver)
    tip = project.commit(files, FIX_MESSAGE)
    project.signal("go")
    assert driver.wait() == code, driver.output.read_text()
    return project.json("show", "r"), tip


def deliver_a_conflict(project, route, **how):
    files = {"app.txt": "escaped\n", "later.txt": "later\n"}
    return deliver(project, route, "echo feature > app.txt", files, **how)


class TestAResolution:
    @pytest.mark.parametrize("route", ["auto", "land"])
    def test_a_blocked_mediator_holds_the_run_with_its_earlier_result(self, project, route):
        gives_up = "echo feature > app.txt; echo I dropped the escaping.; echo STATUS: blocked"

        run, tip = deliver_a_conflict(project, route, mediate=gives_up, code=3)

        assert (project.tip(), run["state"]) == (tip, "ready")
        assert project.read("app.txt", run["result"]) == "feature\n"
        assert project.read("later.txt", run["result"]) is None
        assert "I dropped the escaping." in project.cli("show", "r").stdout
        assert "could run any query" in project.prompt("a mediate")

    @pytest.mark.parametrize("route", ["--land", "land"])
    def test_one_that_silently_drops_a_side_is_reviewed_and_held(self, project, route):
        drops = "[ -e later.txt ] && ! grep -q escaped app.txt"
        project.engine("critic", review=f"if {drops}; then {REJECT}; else {APPROVE}; fi")

        run, tip = deliver_a_conflict(project, route, mediate="echo feature > app.txt", code=3)

        assert (project.tip(), run["review"]["verdict"]) == (tip, "reject")
        assert "-escaped" in project.prompt("critic review")

        project.cli("land", "r")

        assert (project.read("app.txt"), len(project.calls("mediate"))) == ("feature\n", 1)

    def test_one_that_fails_the_check_never_replaces_the_result_even_after_force(self, project):
        configure(project, check="! grep -q broken app.txt")
        project.engine("a", "echo feature > app.txt", mediate="echo broken > app.txt", fix="true")
        result = project.run("--no-land")["result"]
        tip = project.commit({"app.txt": "escaped\n"})

        run = project.json("land", "r", "--force", code=3)

        assert (project.tip(), run["result"], run["merge"]) == (tip, result, "conflict")

    def test_a_mediators_question_is_answered_with_tell(self, project):
        asks = (
            'if grep -q "Keep them both" "$CYBERINE_PROMPT_FILE"; '
            "then echo escaped feature > app.txt; else echo QUESTION: Which side wins?; fi"
        )
        run, tip = deliver_a_conflict(project, "auto", mediate=asks, later=asks, code=3)
        assert (run["question"], project.tip()) == ("Which side wins?", tip)

        project.cli("tell", "r", "Keep them both")

        assert project.read("app.txt") == "escaped feature\n"
        assert project.read("later.txt") == "later\n"

    @pytest.mark.parametrize(
        ("route", "loses", "missing"),
        [
            ("land", ": > tests/test_old.py", "test_login"),
            ("--land", "sed -i 's/def test_quotes/def quotes/' tests/test_new.py", "test_quotes"),
        ],
        ids=["empties another file", "renames the target's test"],
    )
    def test_tests_that_it_loses_hold_it_and_are_named(self, project, route, loses, missing):
        project.commit({f"tests/test_{name}.py": unit_tests("test_login") for name in ("a", "old")})
        configure(project, check=UNITTEST)
        files = {"app.txt": "escaped\n", "tests/test_new.py": unit_tests("test_quotes")}
        mediate = f"echo escaped feature > app.txt; {loses}"

        run, tip = deliver(project, route, "echo feature > app.txt", files, mediate=mediate, code=3)

        assert (project.tip(), missing in run["reason"]) == (tip, True), run["reason"]
        assert [name.rpartition("::")[2] for name in run["tests"]["missing"]] == [missing]
        assert run["tests"]["passed"] == 2

    def test_land_does_not_cover_a_conflict_that_is_resolved_by_emptying_a_test_file(self, project):
        project.commit({f"tests/test_{name}.py": unit_tests("test_login") for name in "ab"})
        configure(project, check=UNITTEST)
        work = "printf '    def test_feature(self):\\n        pass\\n' >> tests/test_b.py"
        files = {"tests/test_b.py": unit_tests("test_login", "test_quotes")}

        run, tip = deliver(project, "land", work, files, mediate=": > tests/test_b.py", code=3)

        assert (project.tip(), run["tests"]["passed"]) == (tip, 1)
        assert all(name in run["reason"] for name in ("test_login", "test_quotes")), run["reason"]

    @pytest.mark.parametrize(
        ("edit", "named"),
        [
            ("echo feature > app.txt; echo true > tests/check.sh", "tests/check.sh"),
            ("echo escaped feature > app.txt; echo '# mine' >> cyberine.toml", "cyberine.toml"),
        ],
    )
    def test_its_edits_to_guarded_files_hold_it(self, project, edit, named):
        project.commit({"tests/check.sh": "test ! -e later.txt || grep -q escaped app.txt\n"})
        configure(project, check="sh tests/check.sh")

        run, tip = deliver_a_conflict(project, "land", mediate=edit, code=3)

        assert (project.tip(), len(project.calls("mediate"))) == (tip, 1)
        assert named in " ".join(doubt["detail"] for doubt in run["doubts"])

    def test_it_may_edit_any_file_and_lands_as_one_reviewed_commit(self, project):
        adds = "echo start > $CYBERINE_RUN.parent; echo $CYBERINE_RUN > app.txt"
        project.engine("a", adds, mediate="echo second > app.txt; echo first > second.parent")
        task = "Add a migration\n\nIt gives each user a time zone."
        project.run("--no-land", id="first", task=task)
        project.run("--no-land", id="second")
        tip = project.json("land", "first")["landed"]

        run = project.json("land", "second")

        assert (project.read("app.txt"), project.read("second.parent")) == ("second\n", "first\n")
        assert project.git("log", "-1", "--format=%P", run["result"]) == tip
        assert project.tip("main^{tree}") == project.tip(f"{run['result']}^{{tree}}")
        assert project.calls()[4:] == ["a mediate", "critic review"]
        assert "It gives each user a time zone." in project.prompt("a mediate")
        shown = project.prompt("critic review")
        assert ("+first" in shown, "both" in shown.lower()) == (True, True)

    @pytest.mark.parametrize("upstream", [False, True])
    def test_it_is_paid_for_once_however_often_the_target_moves(self, project, upstream):
        project.configure_user(sandbox="off")
        mate, publish = copy.copy(project), "true"
        if upstream:
            mate.path, publish = project.root / "mate", "git push -q"
        move = f'cd "{mate.path}"; git add "$(mktemp other-XXXXXX)"; git commit -qm More; {publish}'
        project.write({"move.sh": in_turn("moves", move, move, move, "true")}, project.desk)
        configure(project, check='test ! -e later.txt || sh "$DESK/move.sh"')
        if upstream:
            project.git("clone", "-q", "--bare", ".", origin := project.root / "origin.git")
            project.git("clone", "-q", origin, mate.path)
            project.git("remote", "add", "origin", origin)
            project.git("config", "cyberine.upstream", "origin")
        project.engine("a", "echo feature > app.txt", mediate="echo escaped feature > app.txt")
        project.run("--no-land")
        mate.commit({"app.txt": "escaped\n", "later.txt": "later\n"})
        assert mate.execute("sh", "-c", publish).returncode == 0

        project.cli("land", "r")

        assert project.read("app.txt") == "escaped feature\n"
        assert project.git("ls-tree", "--name-only", "main").count("other-") == 3
        assert project.calls()[2:] == ["a mediate", "critic review"]

    @pytest.mark.parametrize(
        ("edit", "mediations"),
        [("s/^- Old/- Feature\\n&/", 0), ("s/^- Old/- Feature, and old/", 1)],
        ids=["both add", "one rewrites"],
    )
    def test_entries_that_both_sides_add_to_a_changelog_need_no_mediator(
        self, project, edit, mediations
    ):
        project.commit({"CHANGELOG.md": "# Changes\n\n- Old\n"})
        files = {"CHANGELOG.md": "# Changes\n\n- Escaping\n- Old\n"}
        mediate = "printf '# Changes\\n\\n- Escaping\\n- Feature\\n- Old\\n' > CHANGELOG.md"

        deliver(project, "auto", f"sed -i '{edit}' CHANGELOG.md", files, mediate=mediate, code=0)

        lines = project.read("CHANGELOG.md").splitlines()
        assert sorted(lines) == ["", "# Changes", "- Escaping", "- Feature", "- Old"]
        assert len(project.calls("mediate")) == mediations


class TestACleanMerge:
    SKIPPED_BY_Z = '@unittest.skipIf(os.path.exists("z.txt"), "z")'

    def test_it_needs_no_new_review(self, project):
        deliver(project, "auto", "echo 1 > x.txt", {"later.txt": ""}, code=0)

        assert project.calls() == ["a implement", "critic review"]

    def test_it_is_held_if_the_result_hides_a_test_of_the_target(self, project):
        project.commit({"tests/test_a.py": unit_tests("test_login")})
        configure(project, check=UNITTEST)
        files = {"tests/test_new.py": unit_tests("test_quotes", decorator=self.SKIPPED_BY_Z)}

        run, tip = deliver(project, "--land", "echo 1 > z.txt", files, code=3)

        assert (project.tip(), "test_quotes" in run["reason"]) == (tip, True), run["reason"]

    def test_a_test_that_the_target_itself_removed_holds_nothing(self, project):
        project.commit({"tests/test_a.py": unit_tests("test_login", "test_logout")})
        configure(project, check=UNITTEST)
        files = {"tests/test_a.py": unit_tests("test_login")}

        deliver(project, "auto", "echo 1 > z.txt", files, code=0)

    def test_in_a_batch_only_the_run_that_hides_a_test_is_held(self, project):
        project.commit({"tests/test_a.py": unit_tests("test_login")})
        stall = 'touch "$DESK/checking"; until [ -e "$DESK/go" ]; do sleep 0.05; done'
        check = f"if [ -e x.txt ] && [ -e tests/test_new.py ]; then {stall}; fi; {UNITTEST}"
        configure(project, check=check, limits={"agents": 6})
        project.engine("a", "await $CYBERINE_RUN; echo 1 > $CYBERINE_RUN.txt", fix="true")
        drivers = [project.start(id=name) for name in "xyz"]
        eventually(lambda: len(project.calls()) == 3)
        hidden = unit_tests("test_quotes", decorator=self.SKIPPED_BY_Z)
        project.commit({"tests/test_new.py": hidden})
        project.signal("x")
        project.await_file("checking")
        for name in "yz":
            project.signal(name)
            eventually(lambda name=name: is_queued_to_land(project.json("show", name)))

        project.signal("go")

        assert [driver.wait() for driver in drivers] == [0, 0, 3]
        assert project.landings() == ["x", "y"]
        assert "test_quotes" in project.json("show", "z")["reason"]

    @pytest.mark.parametrize(
        ("library", "use"),
        [
            ({"lib.sh": "NAME() { :; }\n"}, ". ./lib.sh; NAME"),
            ({"NAME": "#!/bin/sh\n"}, "./NAME"),
        ],
        ids=["a shell function", "a script"],
    )
    def test_a_command_that_the_target_renamed_goes_to_the_fixer(self, project, library, use):
        def named(name):
            return json.loads(json.dumps(library).replace("NAME", name))

        def calling(name):
            return f"echo '{use.replace('NAME', name)}' > caller.sh"

        project.commit(named("old_name"))
        configure(project, check="test ! -e caller.sh || sh caller.sh")
        project.engine("a", calling("old_name"), fix=calling("new_name"))
        project.run("--no-land")
        project.git("rm", "-q", *named("old_name"))
        project.git("commit", "-qm", "Remove the old name")
        project.commit(named("new_name"))

        project.cli("land", "r")

        assert "new_name" in project.read("caller.sh")
        assert project.calls()[2:] == ["a fix", "critic review"]


def is_queued_to_land(run):
    return run["phase"] == "landing" and run["waiting_for"]


class TestConsent:
    def test_land_is_refused_while_a_tell_is_running(self, project):
        stalls = "touch $DESK/began; await go; echo unseen > x.txt"
        project.engine("a", in_turn("author", "echo seen > x.txt", stalls))
        project.engine("critic", review=in_turn("critic", APPROVE, REJECT))
        project.run("--no-land")
        teller = project.spawn("cyberine", "tell", "r", "Once more")
        project.await_file("began")

        lander = project.spawn("cyberine", "land", "r")
        with suppress(subprocess.TimeoutExpired):
            lander.wait(20)
        project.signal("go")

        assert (teller.wait(), lander.wait() in (1, 2), project.landings()) == (3, True, [])

    def test_land_does_not_cover_a_later_fix_even_with_the_same_finding(self, project):
        configure(project, check="test ! -e later.txt -o ! -e x.txt -o -e fixed.txt")
        project.engine("critic", review="echo It is slow.; echo VERDICT: risk")
        project.engine("a", "echo 1 > x.txt", fix="echo 1 > fixed.txt")
        project.run(code=3)
        tip = project.commit({"later.txt": ""})

        project.cli("land", "r", code=3)

        assert project.tip() == tip
        assert "critic review" in project.calls()[project.calls().index("a fix") :]
        project.cli("land", "r")
        assert project.read("fixed.txt") == "1\n"

    def test_a_held_land_does_not_cover_what_a_later_tell_makes(self, project):
        project.engine("a", EVERY_TURN)
        project.engine("critic", review=in_turn("critic", APPROVE, REJECT))
        project.run("--no-land")
        project.write({"x.txt": "in the way\n"})
        project.cli("land", "r", code=3)
        (project.path / "x.txt").unlink()

        project.cli("tell", "r", "Once more", code=3)

        assert project.landings() == []


class TestAnswers:
    def test_a_rejection_stands_until_an_approval(self, project):
        project.engine("a", EVERY_TURN)
        then = "echo It is slow.; echo VERDICT: risk"
        later = f"if [ -e $DESK/content ]; then {APPROVE}; else {then}; fi"
        project.engine("critic", review=in_turn("critic", REJECT, later))

        project.run("--land", "--repairs=1", code=3)

        assert project.landings() == []
        project.signal("content")
        project.cli("tell", "r", "Once more")
        assert project.landings() == ["r"]

    @pytest.mark.parametrize(("then", "code"), [(APPROVE, 0), ("echo VERDICT: maybe", 3)])
    def test_an_unreadable_review_is_asked_for_once_more(self, project, then, code):
        project.engine("a", EVERY_TURN)
        project.engine("critic", review=in_turn("critic", "echo I have had a look.", then))

        project.run("--land", code=code)

        assert project.calls() == ["a implement", "critic review", "critic review"]
        assert project.landings() == ([] if code else ["r"])

    def test_an_approval_of_one_point_does_not_outweigh_the_overall_rejection(self, project):
        review = "1. Names\nVerdict: approve\n\n2. It loses data.\n\n**Overall verdict: REJECT**"
        project.engine("a", EVERY_TURN)
        project.engine("critic", review=prints(review))

        run = project.run("--land", "--repairs=0", code=3)

        assert (run["review"]["verdict"], project.landings()) == ("reject", [])

    def test_decorated_verdicts_are_read_as_meant(self, project):
        reviews = ("Add docs.\nVERDICT: REQUEST_CHANGES", "## Verdict\n\n**APPROVE**")
        project.engine("a", EVERY_TURN)
        project.engine("critic", review=in_turn("critic", *map(prints, reviews)))

        project.run()

        assert project.calls() == ["a implement", "critic review"] * 2
        assert project.read("x.txt") == "2\n"

    @pytest.mark.parametrize(
        ("endings", "code", "turns"),
        [
            (["- `STATUS: blocked`"], 3, 1),
            (["STATUS: almost there"], 3, 2),
            (["STATUS: almost there", "STATUS: done"], 0, 2),
        ],
        ids=["blocked", "unknown twice", "unknown and then done"],
    )
    def test_only_an_author_that_is_done_lands(self, project, endings, code, turns):
        project.engine("a", f"{EVERY_TURN}; {in_turn('author', *map(prints, endings))}")

        project.run("--land", code=code)

        assert len(project.calls("implement")) == turns
        assert project.landings() == ([] if code else ["r"])

    @pytest.mark.parametrize(
        ("verdict", "then", "code"),
        [("reject", "approve", 0), ("risk", "approve", 0), ("reject", "reject", 3)],
    )
    def test_a_reply_that_changes_no_code_goes_to_the_reviewer(self, project, verdict, then, code):
        reply = "The caller has checked that already."
        project.engine("a", in_turn("author", "echo 1 > x.txt", f"echo {reply}"))
        reviews = (f"echo It may be null.; echo VERDICT: {one}" for one in (verdict, then))
        project.engine("critic", review=in_turn("critic", *reviews))

        project.run("--repairs=1", code=code)

        assert project.calls() == ["a implement", "critic review"] * 2
        assert reply in project.prompt("critic review")
        assert project.landings() == ([] if code else ["r"])


class TestTheAllowance:
    @pytest.mark.parametrize("command", [("resume", "r"), ("tell", "r", "Go on")])
    def test_it_bounds_a_run_until_the_user_acts(self, project, command):
        configure(project, check="test ! -e x.txt || grep -q 5 x.txt", repairs=9, review=False)
        project.configure_user(limits={"calls": 3})
        project.engine("a", in_turn("author", *(f"echo {n} > x.txt" for n in range(1, 6))))

        run = project.run(code=None)

        assert (len(project.calls()), project.landings()) == (3, [])
        assert "limits.calls" in run["reason"]
        project.cli(*command)
        assert (len(project.calls()), project.read("x.txt")) == (5, "5\n")

    def test_it_counts_reviews_and_mediations_and_land_renews_it(self, project):
        configure(project, limits={"calls": 2})

        deliver_a_conflict(project, "auto", mediate="echo escaped feature > app.txt", code=3)

        assert project.calls() == ["a implement", "critic review"]
        project.cli("land", "r")
        assert project.read("app.txt") == "escaped feature\n"

    def test_a_daemon_that_takes_over_does_not_renew_it(self, project):
        configure(project, repairs=9, limits={"calls": 5})
        stalls = "touch $DESK/began; sleep 600"
        project.engine("a", in_turn("author", EVERY_TURN, stalls, EVERY_TURN))
        project.engine("critic", review=REJECT)
        driver = project.start()
        await_start(project, driver)
        driver.kill()
        driver.wait()

        project.daemon()

        eventually(lambda: len(project.calls()) > 3)
        project.cli("wait", "r", code=None)
        assert (len(project.calls()), project.landings()) == (5, [])

    @pytest.mark.parametrize(
        ("flags", "limits"),
        [((), {}), (("--budget=10",), {"daily_budget_usd": 100})],
        ids=["removed", "raised above the run's own"],
    )
    def test_a_job_goes_on_when_the_daily_budget_that_stopped_it_changes(
        self, project, flags, limits
    ):
        project.configure_user(limits={"daily_budget_usd": 1})
        # This rival reports no cost and is never stopped, so the stopped job waits for its end.
        project.engine("a", "touch $DESK/began; await go")
        waits = calls(call("run", command='until [ -e "$DESK/began" ]; do sleep 0.1; done'))
        spends = calls(call("run", command="sleep 600"), usage={"cost": 2.0})
        replies = waits, spends, calls(call("write", path="x.txt", content="1"))
        with ChatServer(*replies, otherwise=lambda _: says("Done.")) as server:
            project.configure_user(providers={"local": {"base_url": server.url}})
            driver = project.start("--fleet=a,api:local/m", *flags)
            eventually(lambda: len(server.requests) == 2)
            eventually(lambda: "api:local/m" not in str(project.json("agents")), "the job's stop")

            project.configure_user(limits=limits)
            project.signal("go")

            assert driver.wait() == 0, driver.output.read_text()
        assert project.read("x.txt") == "1"


def drop_a_landing(project):
    project.run()
    project.git("reset", "--hard", "HEAD~1")


class TestActions:
    @pytest.mark.parametrize(
        ("scene", "offered", "withheld"),
        [
            (drop_a_landing, {"land"}, {"undo"}),
            (lambda project: project.run("--manual", code=3), {"pick", "cancel"}, {"land", "undo"}),
        ],
        ids=["dropped", "manual"],
    )
    def test_each_one_that_is_offered_works(self, project, scene, offered, withheld):
        project.engine("a", "echo $CYBERINE_RUN $CYBERINE_TURN > x.txt")
        scene(project)

        actions = project.json("show", "r")["actions"]

        verbs = {action["verb"] for action in actions}
        assert (offered - verbs, withheld & verbs) == (set(), set())
        for number, action in enumerate(actions):
            twin = copy.copy(project)
            twin.path = shutil.copytree(project.path, project.root / f"twin-{number}")
            verb, name = action["verb"], action["name"]
            words = [verb, "r", *[name] * bool(name), *["Once more"] * (verb == "tell")]
            done = twin.cli(*words, code=None)
            assert done.returncode in (0, 3), (action, done.stderr)
            assert twin.git("for-each-ref") != project.git("for-each-ref"), action
            assert (twin.json("show", "r")["state"] == "cancelled") == (verb == "cancel"), action

    def test_a_command_from_before_a_cancellation_is_refused(self, project):
        project.engine("a", EVERY_TURN)
        contest = project.run("--manual", id="contest", code=3)["version"]
        ready = project.run("--no-land", id="ready")["version"]
        project.cli("cancel", "contest", "ready")
        before = project.calls()
        project.daemon()

        def is_done(command, version):
            name = str(len(project.refs("refs/cyberine/replies")))
            text = f"{command} --if_version={version}"
            commit = project.git("commit-tree", "-m", text, "HEAD^{tree}")
            project.git("push", "-q", ".", f"{commit}:refs/cyberine/commands/{name}")
            [reply] = eventually(lambda: project.refs(f"refs/cyberine/replies/{name}"))
            return project.git("log", "-1", "--format=%s", reply).startswith("done")

        assert not is_done("pick contest a", contest)
        for command in ("land ready", "tell ready More", "resume ready"):
            assert not is_done(command, ready), command
        assert (project.landings(), project.calls()) == ([], before)
        assert is_done("resume ready", project.json("show", "ready")["version"])


def test_judge_is_not_offered_when_no_candidate_passes(project):
    project.engine("a", "echo 1 > x.txt")
    run = project.run("--check=test ! -e x.txt", code=1)

    assert "judge" not in [action["verb"] for action in run["actions"]]
    assert "no candidate of run r passes" in project.cli("judge", "r", code=1).stderr
    assert project.json("show", "r")["reason"] == run["reason"]


def test_a_chunk_that_no_agent_finishes_holds_a_swarm_even_under_land(project):
    work = 'echo 1 > "${CYBERINE_CHUNK:-rest}.txt"; [ "$CYBERINE_CHUNK" = one ]'
    project.engine("a", work)

    run = project.run("--land", project.plan(chunk("one"), chunk("two")), code=3)

    assert project.landings() == []
    assert "no agent has finished these chunks: two" in run["reason"]
