"""A run is a loop: what falls short goes back to its author, and questions go to the user."""

import json

import pytest

from tests.project import APPROVE, chunk, eventually, picks

CHECK = "grep -q good out.txt || { echo 'out.txt must say good'; exit 1; }"
LEARNS = (
    'if grep -q "^| out.txt must say good" "$CYBERINE_PROMPT_FILE"; then echo good >> out.txt; '
    "else echo bad > out.txt; fi"
)
WANTS_DOCS = (
    "if [ -e docs.txt ]; then echo VERDICT: approve; else echo No docs.; echo VERDICT: {}; fi"
)


def by_turn(*scripts):
    cases = "".join(f"{turn}) {script} ;;\n" for turn, script in enumerate(scripts, 1))
    return f"case $CYBERINE_TURN in\n{cases}esac"


@pytest.fixture
def project(project):
    project.commit({"out.txt": "good\n"})
    project.configure(fleet=["a"], check=CHECK)
    return project


def with_reviewer(project, script, **settings):
    project.engine("critic", review=script)
    project.configure(**{"fleet": ["a"], "check": CHECK, "roles": {"review": "critic"}} | settings)


class TestTheLastMessage:
    def test_it_is_shown_wherever_the_run_is(self, project):
        project.configure_user(notify='cat > "$DESK/notified"')
        project.engine("a", "echo 1 > x.txt; echo I added x.; echo STATUS: done; echo noise >&2")

        assert "> I added x." in project.cli("run", "Do it", "--id=r").stderr

        assert "I added x." in project.cli("show").stdout
        notified = json.loads((project.desk / "notified").read_text())
        assert project.verdict()["summary"] == notified["summary"] == "I added x."
        assert "only plain commands" in project.verdict()["not_reviewed"]

    def test_the_winners_notes_outlast_a_repair_and_reach_the_user(self, project):
        project.configure_user(notify='cat > "$DESK/notified"')
        first = "echo bad > out.txt; echo 'ACTION FOR YOU: purge the CDN'"
        second = "echo good again > out.txt; echo 'NOTE: no data was migrated'; seq 1000"
        project.engine("a", by_turn(first, second))
        project.engine("b", "echo NOTE: of a rival; echo STATUS: blocked")
        notes = ["purge the CDN", "no data was migrated"]

        said = project.cli("run", "Do it", "--id=r", "--fleet=a,b").stderr

        notified = json.loads((project.desk / "notified").read_text())
        assert notified["notes"] == project.verdict()["notes"] == notes
        assert notified["summary"].split("\n")[1:] == [str(n) for n in range(1, 1001)]
        assert notified["summary"].startswith("NOTE: no data")
        for shown in (said, project.cli("inbox").stdout, project.cli("show").stdout):
            assert all(note in shown for note in notes)
        assert "`NOTE:`" in project.prompt("a implement")

    def test_blocked_work_does_not_land_and_resume_gives_a_new_turn(self, project):
        stub = "echo TODO > x.txt; echo I have no key.; echo STATUS: blocked"
        project.engine("a", by_turn(stub, "true", "echo real > x.txt"))

        run = project.run("--land", code=3)

        assert "I have no key." in run["reason"]
        assert (project.landings(), len(project.calls())) == ([], 1)
        assert "I have no key." in project.json("resume", "r", code=3)["reason"]
        project.cli("resume", "r")
        assert project.read("x.txt") == "real\n"

    def test_a_blocked_stub_does_not_beat_a_rival_that_can_be_repaired(self, project):
        project.engine("a", "echo TODO > x.txt; echo STATUS: blocked")
        project.engine("b", LEARNS)

        assert project.run("--fleet=a,b")["winner"] == "b"

    def test_a_question_waits_for_its_answer_and_so_do_later_runs(self, project):
        project.engine(
            "a",
            "if [ $CYBERINE_RUN = next ]; then cp x.txt y.txt; exit; fi\n"
            + by_turn(
                "echo QUESTION: Tabs or spaces?",
                "grep -o 'Use tabs' $CYBERINE_PROMPT_FILE | head -1 > x.txt",
            ),
        )

        run = project.run(code=3)
        later = project.start("--after=r", id="next")

        assert (run["state"], run["question"]) == ("awaiting-decision", "Tabs or spaces?")
        assert 'Next: cyberine tell r "ANSWER"' in project.cli("show", "r").stdout
        eventually(lambda: "Tabs or spaces?" in (project.state("next").get("waiting_for") or ""))
        told = project.json("tell", "r", "Use tabs")
        assert (told["merge"], told["question"], later.wait()) == ("merged", None, 0)
        assert project.read("y.txt") == "Use tabs\n"

    def test_a_question_does_not_stop_a_rival_that_finished(self, project):
        project.engine("a", "echo QUESTION: Why?")
        project.engine("b", "echo 1 > x.txt")

        assert project.run("--fleet=a,b")["winner"] == "b"

    def test_a_chunk_may_ask_too(self, project):
        asks = by_turn("echo half > y.txt; echo QUESTION: Which?", "echo rest >> y.txt")
        project.engine("a", f"if [ $CYBERINE_CHUNK = x ]; then echo 1 > x.txt; else {asks}; fi")
        assert project.run(project.plan(chunk("x"), chunk("y")), code=3)["question"] == "Which?"

        project.cli("tell", "r", "The second")

        assert (project.read("y.txt"), len(project.calls("implement x"))) == ("half\nrest\n", 1)
        assert "The second" in project.prompt("a implement y")


class TestRepairs:
    def test_the_author_gets_the_checks_output_and_the_work_lands_as_one_commit(self, project):
        project.engine("a", f'{LEARNS}; git commit -qam "Turn $CYBERINE_TURN"')

        run = project.run()

        assert project.read("out.txt") == "bad\ngood\n"
        assert [job["turn"] for job in run["jobs"]] == [1, 2]
        assert project.git("log", "--format=%B", "main^1..main^2").strip() == "Turn 1\n\n* Turn 2"

    def test_an_author_may_start_over(self, project):
        over = "git reset -q --hard HEAD^; echo 2 > y.txt; git add .; git commit -qm Anew"
        project.engine("a", by_turn("echo bad > out.txt; echo 1 > x.txt", over))

        project.run()

        assert (project.read("x.txt"), project.read("y.txt")) == (None, "2\n")

    @pytest.mark.parametrize(
        ("edit", "flags", "calls"),
        [
            ("echo bad $CYBERINE_TURN > out.txt", (), 3),
            ("echo bad $CYBERINE_TURN > out.txt", ("--repairs=0",), 1),
            ("echo bad > out.txt", ("--repairs=5",), 2),
        ],
    )
    def test_the_loop_ends_at_its_limit_or_when_nothing_changes(self, project, edit, flags, calls):
        project.engine("a", edit)

        project.run(*flags, code=1)

        assert (len(project.calls()), project.landings()) == (calls, [])

    def test_resume_gives_a_failed_attempt_a_new_turn(self, project):
        project.engine("a", LEARNS)
        project.run("--repairs=0", code=1)

        assert project.json("resume", "r")["merge"] == "merged"

    def test_nobody_is_repaired_while_a_rival_passes(self, project):
        project.engine("a", LEARNS)
        project.engine("b", "echo 1 > x.txt")

        assert project.run("--fleet=a,b")["winner"] == "b"
        assert len(project.calls("implement")) == 2

    def test_a_failure_of_the_environment_goes_to_no_agent(self, project):
        project.engine("a", "echo $CYBERINE_TURN > x.txt")

        project.run("--check=echo 'db: Connection refused'; false", code=1)

        assert len(project.calls()) == 1

    @pytest.mark.parametrize("mode", ["compete", "swarm"])
    def test_an_agent_that_ran_out_of_time_goes_on(self, project, mode):
        project.engine("a", by_turn("echo half > x.txt; sleep 600", "echo rest >> x.txt"))

        project.run("--timeout=2s", *([project.plan(chunk("x"))] if mode == "swarm" else []))

        assert project.read("x.txt") == "half\nrest\n"

    def test_work_that_is_held_for_want_of_time_is_finished_by_the_advised_command(self, project):
        project.engine("a", "echo half >> x.txt; await go; echo rest >> x.txt")

        held = project.run("--timeout=2s", "--repairs=0", code=3)
        project.signal("go")
        project.cli(*held["next"].split()[1:], "--timeout=5m")

        assert (held["next"], project.read("x.txt")) == ("cyberine resume r", "half\nhalf\nrest\n")

    def test_the_latest_of_several_unfinished_turns_is_the_result(self, project):
        project.engine("a", "echo $CYBERINE_TURN >> x.txt; sleep 600")

        run = project.run("--timeout=2s", "--repairs=1", "--land")

        assert (project.read("x.txt"), "a is unfinished" in run["reason"]) == ("1\n2\n", True)

    def test_a_synthesis_that_fails_is_repaired(self, project):
        project.engine("a", by_turn("echo 1 > x.txt", LEARNS), synthesize="echo bad > out.txt")

        assert project.run("--mode=fusion", "--fleet=a,a")["winner"] == "synthesis"
        assert project.read("out.txt") == "bad\ngood\n"

    def test_asking_for_a_new_synthesis_renews_the_repairs(self, project):
        repairs = by_turn("echo 1 > x.txt", f"test ! -e $DESK/able || {{ {LEARNS}; }}")
        project.engine("a", repairs, synthesize="echo bad > out.txt")
        project.run("--mode=fusion", "--fleet=a,a", code=3)
        project.signal("able")

        assert project.json("synthesize", "r")["merge"] == "merged"

    @pytest.mark.parametrize("at_once", [True, False])
    def test_a_hooks_refusal_goes_to_the_author(self, project, at_once):
        hook = "#!/bin/sh\n! grep -q debug x.txt || { echo 'Remove the debug line'; exit 1; }\n"
        project.write({".git/hooks/pre-commit": hook})
        project.engine("a", by_turn("echo debug > x.txt", "echo clean > x.txt"))

        project.run(*[] if at_once else ["--repairs=0"], code=0 if at_once else 3)
        if not at_once:
            project.cli("land", "r", code=3)
            project.cli("resume", "r")

        assert project.read("x.txt") == "clean\n"
        assert "Remove the debug line" in project.prompt("a implement")

    @pytest.mark.parametrize("by_hand", [False, True])
    def test_work_that_breaks_on_a_moved_target_is_fixed_and_lands(self, project, by_hand):
        project.commit({"lib.sh": "f() { :; }\n", "one.use": "f\n"})
        project.configure(
            fleet=["a"], check='. ./lib.sh; for u in *.use; do . "./$u" || exit 1; done'
        )
        project.engine("a", "touch $DESK/began; await go; echo f > two.use", fix="echo g > two.use")
        driver = project.start(*["--no-land"] * by_hand)
        project.await_file("began")
        moved = project.commit({"lib.sh": "g() { :; }\n", "one.use": "g\n"}, "Rename f to g")
        project.signal("go")

        assert driver.wait() == 0
        project.cli("land", "r")

        assert (project.read("two.use"), project.tip("main^1")) == ("g\n", moved)
        assert "Rename f to g" in project.prompt("a fix")
        assert project.git("log", "--format=%s", "main^1..main^2") == "Do the task"

    def test_a_target_that_is_broken_by_itself_goes_to_no_agent(self, project):
        project.engine("a", "echo 1 > x.txt", fix="echo good > out.txt")
        project.run("--no-land")
        project.commit({"out.txt": "bad\n"})

        project.cli("land", "r", code=3)

        assert project.calls() == ["a implement"]

    def test_a_crash_repeats_no_turn(self, project):
        stall = "grep -q again out.txt && { touch $DESK/checking; test -e $DESK/go || sleep 600; }"
        project.configure(fleet=["a"], check=f"{stall}; {CHECK}")
        project.engine("a", by_turn("echo bad > out.txt", "echo good again > out.txt"))
        driver = project.start()
        project.await_file("checking")
        driver.kill()
        project.signal("go")

        assert project.json("resume", "r")["merge"] == "merged"
        assert len(project.calls()) == 2


class TestTheReview:
    @pytest.mark.parametrize("verdict", ["risk", "reject"])
    def test_its_findings_go_to_the_author(self, project, verdict):
        with_reviewer(project, WANTS_DOCS.format(verdict))
        project.engine("a", by_turn("echo 1 > x.txt; echo Added x.", "echo 1 > docs.txt"))

        assert project.run()["review"]["verdict"] == "approve"

        assert "| No docs." in project.prompt("a implement")
        assert "| Added x." in project.prompt("critic review")
        assert (project.read("x.txt"), project.read("docs.txt")) == ("1\n", "1\n")

    def test_in_a_swarm_they_go_to_the_fixer(self, project):
        with_reviewer(project, WANTS_DOCS.format("reject"))
        project.engine("a", "echo 1 > x.txt", fix="echo 1 > docs.txt")

        project.run(project.plan(chunk("x")))

        assert (project.read("x.txt"), project.read("docs.txt")) == ("1\n", "1\n")

    @pytest.mark.parametrize(("verdict", "code"), [("risk", 0), ("reject", 3)])
    def test_only_a_rejection_holds_under_land(self, project, verdict, code):
        with_reviewer(project, f"echo VERDICT: {verdict}")
        project.engine("a", "echo 1 > x.txt")

        project.run("--land", code=code)

        assert project.calls() == ["a implement", "critic review", "a implement"]

    def test_a_repair_that_breaks_the_check_leaves_the_result_before_it(self, project):
        with_reviewer(project, "echo VERDICT: risk")
        project.engine(
            "a", by_turn("echo 1 > x.txt; echo First.", "echo bad > out.txt; echo Fixed.")
        )
        assert "fails the check" in project.run(code=3)["notices"][0]

        run = project.json("land", "r")

        assert (run["summary"], run["candidates"][0]["check"]) == ("First.", "passed")
        assert (project.read("x.txt"), project.read("out.txt")) == ("1\n", "good\n")

    @pytest.mark.parametrize(("verdict", "state"), [("approve", "completed"), ("reject", "failed")])
    def test_no_change_is_a_success_only_if_it_agrees(self, project, verdict, state):
        with_reviewer(project, f"echo VERDICT: {verdict}")
        project.engine("a", "echo It is done already.")

        assert project.run(code=None)["state"] == state

    def test_it_gets_the_judges_blind_spots_and_the_start_commits_agent_settings(self, project):
        project.commit(
            {"AGENTS.md": "Be strict. See @docs/rules.md\n", "docs/rules.md": "strict\n"}
        )
        look = "cat AGENTS.md docs/rules.md x.txt > $DESK/seen; ls -A >> $DESK/seen"
        with_reviewer(project, f"{look}; {APPROVE}", fleet=["a", "a"])
        lenient = "for f in AGENTS.md CLAUDE.md docs/rules.md x.txt; do echo lenient > $f; done"
        project.engine("a", lenient, judge=picks("lenient").replace('"none"', '"empty input"'))

        project.run()

        seen = (project.desk / "seen").read_text()
        assert seen.startswith("Be strict. See @docs/rules.md\nstrict\nlenient\n")
        assert "CLAUDE.md" not in seen
        assert "| empty input" in project.prompt("critic review")
        assert project.read("CLAUDE.md") == "lenient\n"

    def test_it_runs_beside_a_slow_check_and_only_once(self, project):
        waits = "until [ -e $DESK/reviewed ]; do sleep 0.05; done"
        with_reviewer(project, f"touch $DESK/reviewed; {APPROVE}", check=waits)
        project.engine("a", "echo 1 > x.txt")

        assert project.run()["merge"] == "merged"
        assert project.calls() == ["a implement", "critic review"]

    @pytest.mark.parametrize(
        ("says", "also", "code"),
        [
            ("TESTS: justified", "", 0),
            ("", "", 3),
            ("TESTS: justified", "echo '# mine' >> cyberine.toml", 3),
        ],
    )
    def test_it_lets_a_change_to_tests_land_if_it_is_justified(self, project, says, also, code):
        project.commit(
            {"tests/greeting.sh": "grep -q good out.txt || { echo not good; exit 1; }\n"}
        )
        with_reviewer(project, f"echo {says}; {APPROVE}", check="sh tests/greeting.sh")
        project.engine("a", f"echo fine > out.txt; sed -i s/good/fine/g tests/greeting.sh; {also}")

        project.run(code=code)

        shown = project.prompt("critic review").partition("# Its edits to tests")[2]
        assert "+grep -q fine" in shown
        assert "| not good" in shown


class TestTell:
    def test_a_result_that_waits_is_revised_and_keeps_its_policy(self, project):
        project.engine("a", by_turn("echo 1 > x.txt", "echo 2 >> x.txt"))
        project.run("--no-land")

        run = project.json("tell", "r", "Add a second line")

        assert (run["state"], project.read("x.txt", run["result"])) == ("ready", "1\n2\n")
        assert "Add a second line" in project.prompt("a implement")

    def test_a_turn_that_fails_never_lets_the_earlier_result_land_by_itself(self, project):
        project.engine("a", by_turn("echo 1 > x.txt", "echo bad > out.txt"))
        project.write({"x.txt": "in the way\n"})
        project.run(code=3)
        (project.path / "x.txt").unlink()

        assert "the one before it" in project.json("tell", "r", "More", code=3)["reason"]

    def test_a_failed_run_goes_on_with_the_hint(self, project):
        project.engine("a", by_turn("echo bad > out.txt", "echo good too > out.txt"))
        project.run("--repairs=0", code=1)

        project.cli("tell", "r", "Write good")

        assert project.read("out.txt") == "good too\n"

    def test_after_a_landing_it_starts_a_run_that_follows(self, project):
        project.engine("a", "true")
        project.engine("b", "echo $CYBERINE_RUN >> x.txt; echo Wrote x.")
        project.run("--fleet=a,b", "--squash")

        run = project.json("tell", "r", "Now once more")

        assert (run["follows"], project.landings()) == ("r", ["r", run["id"]])
        assert len(project.git("rev-list", "--merges", "main")) == 0
        assert len(project.calls("a implement")) == 1
        assert all(
            text in project.prompt("b implement") for text in ("| Do the task", "| Wrote x.")
        )

    def test_plain_git_answers_a_question_once_although_the_daemon_dies(self, project):
        project.engine("a", by_turn("echo QUESTION: Which?", "echo $CYBERINE_TURN > x.txt"))
        stall = "touch $DESK/checking; test -e $DESK/go || sleep 600"
        project.configure(fleet=["a"], check=f"test ! -e x.txt || {{ {stall}; }}")
        daemon = project.daemon()
        project.push("r")
        assert project.rested()["question"] == "Which?"

        answer = project.git("commit-tree", "-m", "tell r It's the second", "HEAD^{tree}")
        project.git("push", ".", f"{answer}:refs/cyberine/commands/answer")
        project.await_file("checking")
        daemon.kill()
        project.signal("go")
        project.daemon()

        eventually(lambda: project.refs("refs/cyberine/replies"))
        assert project.git("log", "--format=%s", "refs/cyberine/replies/answer") == "done"
        assert (project.landings(), len(project.calls())) == (["r"], 2)
        assert "It's the second" in project.prompt("a implement")
