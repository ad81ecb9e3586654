import pytest

from tests.api.server import ChatServer, call, calls, says
from tests.project import chunk, eventually, picks, rules

CHECK = 'for test in tests/*.sh; do [ ! -e "$test" ] || sh "$test" || exit 1; done'


def writes(behaviour, tested=None, name="test_it"):
    test = f"; mkdir -p tests; echo 'grep -q {tested} app.txt' > tests/{name}.sh" if tested else ""
    return f"echo {behaviour} > app.txt{test}"


def contest(project, judge, *flags, code=0, **works):
    project.configure(check=CHECK)
    for name, work in works.items():
        project.engine(name, work, judge=judge, synthesize=writes("blend"))
    return project.run(f"--fleet={','.join(works)}", *flags, code=code)


class TestCrossExamination:
    def test_a_winner_that_fails_a_test_on_which_nobody_ruled_is_held(self, project):
        run = contest(
            project,
            picks("plausible"),
            code=3,
            a=writes("plausible"),
            b=writes("edge one", "edge"),
            c=writes("edge two"),
        )

        assert run["matrix"] == {"a": {"b": "failed"}, "b": {}, "c": {"b": "passed"}}
        assert (run["winner"], run["new_tests"], project.landings()) == ("a", "none", [])
        assert "on which nobody ruled: its tests as a whole (by b)" in run["reason"]
        assert project.prompt(project.calls("judge")[0]).count("\nDispute ") == 1
        assert project.verdict()["matrix"]["a"] == {"b": "failed"}
        assert "by b; failed by a; no ruling" in project.cli("show").stdout

    def test_a_test_that_the_judge_does_not_uphold_counts_against_no_one(self, project):
        judge = rules("one", "unspecified")

        run = contest(
            project, judge, a=writes("private", "private"), b=writes("one"), c=writes("two")
        )

        assert (run["winner"], run["merge"]) == ("b", "merged")
        assert run["disputes"][0]["failed_by"] == ["b", "c"]

    @pytest.mark.parametrize("judge", [rules("plausible", "upheld"), "echo no idea"])
    def test_if_no_repair_helps_or_no_judge_rules_the_ranking_decides(self, project, judge):
        works = {"a": writes("plausible"), "b": writes("edge", "edge")}

        run = contest(project, judge, **works)

        assert (run["winner"], run["merge"], run["new_tests"]) == ("b", "merged", "fail-at-start")

    def test_with_two_it_only_informs_the_synthesizer_or_judge(self, project):
        contest(project, "true", "--mode=fusion", a=writes("one", "one"), b=writes("two"))

        assert "With the tests of" in project.prompt(project.calls("synthesize")[0])

    def test_a_failure_that_does_not_happen_again_is_flaky_and_no_evidence(self, project):
        flaky = (
            "mkdir -p tests; echo '! grep -q unlucky app.txt || ! mkdir $DESK/once' > "
            "tests/test_it.sh"
        )

        run = contest(
            project,
            picks("chosen"),
            a=writes("unlucky chosen"),
            b=f"{writes('b')}; {flaky}",
            c=writes("c"),
        )

        assert (run["winner"], run["matrix"]["a"]) == ("a", {"b": "flaky"})

    def test_identical_candidates_are_checked_once(self, project):
        same = f"{writes('x')}; mkdir tests; echo true > tests/test_it.sh"

        run = contest(project, picks("x"), a=same, b=same, c=same)

        assert (len(run["checks"]), run["new_tests"]) == (3, "pass-at-start")


@pytest.mark.parametrize(
    ("check", "said"),
    [
        ("test ! -e c.txt", "chunk c fails the check by itself"),
        ("test ! -e b.txt -o ! -e d.txt", "chunks b and d pass the check apart"),
    ],
)
def test_the_fixer_and_the_lessons_name_the_chunks_that_break_the_check(project, check, said):
    project.engine("a", "echo 1 > ${CYBERINE_CHUNK:-other}.txt", fix="true")

    project.run("--fleet=a", f"--check={check}", project.plan(*map(chunk, "abcde")))

    assert said in project.prompt("a fix")
    assert said in project.prompt("a implement")


class TestCheaperRaces:
    def test_the_first_clean_pass_wins_and_the_rest_are_stopped_and_kept(self, project):
        run = contest(
            project,
            "true",
            "--first",
            slow="echo half > app.txt; touch $DESK/began; sleep 600",
            quitter="echo x > app.txt; exit 1",
            quick=f"await began; {writes('quick')}",
        )

        assert (run["winner"], project.calls("judge"), project.processes()) == ("quick", [], [])
        assert "half\n" in project.kept("app.txt")

    def test_a_ladder_tells_each_why_the_last_failed_and_stops_at_a_pass(self, project):
        failing = "mkdir tests; echo 'echo off by $((0+1)); false' > tests/test_it.sh"

        run = contest(project, "true", "--ladder", a=failing, b=writes("b"), c=writes("c"))

        assert (run["winner"], project.calls()) == ("b", ["a implement", "b implement"])
        assert "| off by 1" in project.prompt("b implement")


def test_stats_count_passes_wins_and_regrets(project):
    contest(project, "true", a=writes("a"), b="mkdir tests; echo false > tests/test_it.sh")
    project.cli("undo", "r")

    a, b = project.json("stats")

    assert [a[key] for key in ("engine", "attempts", "pass_rate", "win_rate", "undone")] == [
        "a",
        1,
        1,
        1,
        1,
    ]
    assert [b[key] for key in ("pass_rate", "win_rate", "median_cost_usd")] == [0, 0, None]
    assert "unknown" in project.cli("stats").stdout


def test_the_automatic_line_up_goes_by_the_record_and_gives_a_new_engine_its_turn(project):
    project.engine("claude", "true")
    project.engine("codex", writes("x"), judge=picks("x"))
    project.run("--fleet=claude,claude,claude,codex,codex,codex", "--check=true")
    fakes = {"claude": """echo '{"loggedIn": true}'""", "codex": "true", "zulu": "true"}
    project.write(
        {name: f"#!/bin/sh\n{body}\n" for name, body in fakes.items()}, project.root / "bin"
    )

    shown = project.json(
        "run", "x", "--dry-run", env={"PATH": f"{project.root}/bin:{project.env['PATH']}"}
    )

    assert shown["fleet"] == ["codex", "zulu", "claude"]


class TestBudget:
    def serving(self, project, server):
        project.configure_user(providers={"local": {"base_url": server.url}})
        project.configure(fleet=["api:local/m"], check="true", swarm={"review": False, "lanes": 1})

    def test_no_further_job_starts_and_resume_goes_on_with_more(self, project):
        def agent(request):
            name = "x" if "Write x." in request.prompt else "y"
            if request.results:
                return says("Done.", usage={"cost": 1.0})
            return calls(call("write", path=f"{name}.txt", content="1"), usage={"cost": 0.25})

        with ChatServer(otherwise=agent) as server:
            self.serving(project, server)
            run = project.run(project.plan(chunk("x"), chunk("y")), "--budget=1", code=1)
            assert (run["cost_usd"], len(server.requests)) == (1.25, 2)
            assert "resume r --budget" in run["reason"]

            run = project.json("resume", "r", "--budget=$5")

        assert (run["merge"], run["cost_usd"], len(server.requests)) == ("merged", 2.5, 4)
        assert [job["cost_usd"] for job in project.verdict()["jobs"]] == [1.25, 1.25]

    def test_a_job_that_reports_as_it_goes_is_stopped_and_its_work_kept(self, project):
        works = call("write", path="x.txt", content="half"), call("run", command="sleep 600")
        with ChatServer(calls(*works, usage={"cost": 2.0})) as server:
            self.serving(project, server)
            run = project.run("--budget=1", code=1)

        assert (run["cost_usd"], project.kept("x.txt"), project.processes()) == (2.0, {"half"}, [])

    def test_the_daily_budget_stops_a_job_and_runs_wait_until_it_is_raised(self, project):
        works = call("write", path="x.txt", content="half"), call("run", command="sleep 600")
        rest = says("Done.", usage={"cost": 0.25})
        project.engine("free", "echo 1 > y.txt")
        project.configure_user(limits={"daily_budget_usd": 1})
        with ChatServer(calls(*works, usage={"cost": 2.0}), rest) as server:
            self.serving(project, server)
            project.configure(fleet=["api:local/m"], check="true", review=False)
            drivers = [project.start()]
            eventually(lambda: project.state().get("phase") == "waiting for the daily budget")
            drivers.append(project.start("--fleet=free", id="s"))
            eventually(lambda: project.state("s").get("phase") == "waiting for the daily budget")
            assert (len(server.requests), project.calls()) == (1, [])

            project.configure_user(limits={"daily_budget_usd": 5})

            assert [driver.wait() for driver in drivers] == [0, 0]
        assert (project.read("x.txt"), project.state()["cost_usd"]) == ("half", 2.25)
        project.configure(limits={"daily_budget_usd": 99})
        assert "cannot be set by a repository" in project.cli("run", "Task", code=2).stderr

    def test_a_candidate_that_passed_before_the_money_ran_out_can_be_picked(self, project):
        project.engine("a", "echo cheap > x.txt")
        first = calls(call("run", command='until [ -e "$DESK/passed" ]; do sleep 0.1; done'))
        dear = calls(call("run", command="sleep 600"), usage={"cost": 2.0})
        with ChatServer(first, dear) as server:
            self.serving(project, server)
            flags = ("--fleet=a,api:local/m", "--check=true")
            driver = project.start("--budget=1", *flags)
            eventually(lambda: project.state().get("candidates"))
            project.signal("passed")
            assert driver.wait() == 1

        assert "Next: cyberine resume r --budget USD" in project.cli("show").stdout
        assert project.json("pick", "r", "a")["merge"] == "merged"
        assert project.read("x.txt") == "cheap\n"
