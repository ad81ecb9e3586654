import json

import pytest

from tests.project import chunk

WRITES_ITS_FILE = 'echo "$CYBERINE_CHUNK" > "$CYBERINE_CHUNK.txt"'


@pytest.fixture
def swarm(project):
    project.engine("a", WRITES_ITS_FILE)
    project.engine("b", WRITES_ITS_FILE)
    project.configure(mode="swarm", fleet=["a", "b"], check="true", swarm={"escalate": False})
    return project


def test_a_pushed_request_becomes_one_checked_merge_with_notes(swarm):
    plan = {
        "sharedContract": "Be brief.",
        "chunks": [chunk("x"), chunk("y"), chunk("z", after="xy")],
    }
    swarm.engine(
        "a",
        WRITES_ITS_FILE + "; ls *.txt > $DESK/seen-$CYBERINE_CHUNK",
        plan=f"echo Here: '{json.dumps(plan)}'",
    )
    before = swarm.tip()
    swarm.daemon()

    request = swarm.push("job", "Write three files\n\ncyberine-check: test -f z.txt")
    run = swarm.json("wait", "job")

    assert (run["state"], run["merge"], run["landed"]) == ("completed", "merged", swarm.tip())
    assert swarm.git("log", "-1", "--format=%P %an") == f"{before} {run['result']} Tester"
    assert swarm.landings() == ["job"]
    assert (swarm.path / "z.txt").read_text() == "z\n"
    assert swarm.git("status", "--porcelain") == ""
    assert (swarm.desk / "seen-z").read_text().split() == ["x.txt", "y.txt", "z.txt"]
    assert sorted(swarm.calls("implement")) == ["a implement x", "a implement z", "b implement y"]
    assert "Write three files" in swarm.prompt("b implement y")
    assert "Be brief." in swarm.prompt("b implement y")
    assert "swarm-lane(job--2): chunk y [Do y] (1/1)" in swarm.git("log", "--format=%s")
    assert swarm.note("plans", request)["lanes"] == [["x"], ["y"], ["z"]]
    verdict = swarm.note("verdicts", request)
    assert verdict == swarm.note("verdicts", "main")
    assert (verdict["format"], verdict["run"], verdict["state"]) == (1, "job", "completed")
    assert verdict["check"] == {"command": "test -f z.txt", "status": "passed"}
    assert swarm.tip("refs/cyberine/results/job/final") == run["result"]
    assert swarm.refs("refs/heads") == ["refs/heads/main"]


def test_chunks_that_share_files_see_each_other_and_are_counted_within_their_lane(swarm):
    swarm.engine(
        "a",
        'echo "$CYBERINE_CHUNK" >> log.txt; echo "$CYBERINE_FILES" > $DESK/files-$CYBERINE_CHUNK',
    )

    swarm.run("--fleet=a", swarm.plan(chunk("one", "log.txt"), chunk("two", "*.txt", "docs/**")))

    assert swarm.read("log.txt") == "one\ntwo\n"
    assert (swarm.desk / "files-two").read_text() == "*.txt\ndocs/**\n"
    assert swarm.git("log", "-2", "--format=%s", "main^2").splitlines() == [
        "swarm-lane(r--1): chunk two [Do two] (2/2)",
        "swarm-lane(r--1): chunk one [Do one] (1/2)",
    ]


def test_lanes_work_side_by_side_on_their_branches_up_to_the_cap(swarm):
    swarm.engine(
        "a", f'touch $DESK/began-$CYBERINE_CHUNK; echo "now $PWD"; await go; {WRITES_ITS_FILE}'
    )
    swarm.env["CYBERINE_SWARM_LANES"] = "2"
    driver = swarm.start("--fleet=a", swarm.plan(chunk("x"), chunk("y"), chunk("z")))
    swarm.await_file("began-x")
    swarm.await_file("began-y")

    (run,) = swarm.json("agents")["runs"]
    assert sorted(agent["chunk"] for agent in run["agents"]) == ["x", "y"]
    assert all("/.local/state/cyberine/" in agent["worktree"] for agent in run["agents"])
    assert swarm.refs("refs/heads/swarm-lane") == [f"refs/heads/swarm-lane/r--{n}" for n in (1, 2)]
    assert not (swarm.desk / "began-z").exists()
    swarm.signal("go")
    assert driver.wait() == 0


def test_edits_outside_a_chunks_files_are_left_out_kept_and_shown(swarm):
    swarm.engine("a", f"{WRITES_ITS_FILE}; echo meddled > README.md")

    run = swarm.run(swarm.plan(chunk("x")), code=3)

    assert swarm.read("README.md", run["result"]) == "hello\n"
    assert "meddled\n" in swarm.kept("README.md")
    assert "README.md" in run["reason"]
    assert "+meddled" in swarm.prompt("b review")
    assert swarm.landings() == []


def test_a_failed_chunk_is_tried_again_from_a_clean_tree_on_the_next_engine(swarm):
    swarm.engine("a", "echo half > x.txt; echo junk > junk.ignored; exit 1")
    swarm.engine("b", f"test ! -e x.txt && test ! -e junk.ignored && {WRITES_ITS_FILE}")

    swarm.run(swarm.plan(chunk("x")))

    assert swarm.read("x.txt") == "x\n"
    assert swarm.kept("x.txt") == {"half\n", "x\n"}


def test_a_second_failure_keeps_the_prefix_skips_dependants_and_resume_goes_on(swarm):
    fails = f"[ $CYBERINE_CHUNK = bad ] && [ ! -e $DESK/mended ] && exit 1; {WRITES_ITS_FILE}"
    swarm.engine("a", fails)
    plan = swarm.plan(
        chunk("first"), chunk("bad", after=["first"]), chunk("last", after=["bad"]), chunk("other")
    )

    run = swarm.run("--fleet=a", plan, code=1)

    statuses = {one["id"]: one["status"] for one in run["chunks"]}
    assert statuses == {"first": "done", "bad": "failed", "last": "skipped", "other": "done"}
    assert (run["state"], run["result"], swarm.landings()) == ("failed", None, [])
    assert "+first" in swarm.cli("diff", "r").stdout

    swarm.signal("mended")
    assert swarm.json("resume", "r")["state"] == "completed"
    assert [len(swarm.calls(name)) for name in ("first", "bad", "last", "other")] == [1, 3, 1, 1]


def test_a_chunk_that_only_shares_files_with_a_failed_one_in_another_lane_still_runs(swarm):
    swarm.engine("a", f"[ $CYBERINE_CHUNK = bad ] && exit 1; {WRITES_ITS_FILE}")
    plan = swarm.plan(chunk("bad", "*.txt"), chunk("good"))

    run = swarm.run("--fleet=a", plan, env={"CYBERINE_SWARM_GROUP_BY": "deps"}, code=1)

    assert [one["status"] for one in run["chunks"]] == ["failed", "done"]


def test_an_empty_chunk_holds_the_landing_unless_told_to_land(swarm):
    swarm.engine("a", f"[ $CYBERINE_CHUNK = idle ] || {WRITES_ITS_FILE}")
    plan = swarm.plan(chunk("x"), chunk("idle"))

    assert "empty chunk: idle" in swarm.run("--fleet=a", plan, code=3)["reason"]
    assert len(swarm.calls("idle")) == 2
    assert swarm.run("--fleet=a", plan, "--land", id="bold")["merge"] == "merged"


@pytest.mark.parametrize(
    ("check", "code", "state", "merge"),
    [("true", 0, "completed", "no-changes"), ("false", 1, "failed", None)],
)
def test_an_agent_that_only_says_done_has_merged_nothing(swarm, check, code, state, merge):
    swarm.engine("a", "echo done")
    before = swarm.tip()

    run = swarm.run("--fleet=a", f"--check={check}", code=code)

    assert (run["state"], run["merge"], run["landed"], swarm.tip()) == (state, merge, None, before)
    assert "changed nothing" in run["reason"]


def test_the_fixer_gets_the_output_and_its_fix_is_checked(swarm):
    swarm.engine("b", fix="echo wired > wiring.txt")

    swarm.run(swarm.plan(chunk("x")), "--check=test -f wiring.txt || { echo no $((6*7)); false; }")

    assert "| no 42" in swarm.prompt("b fix")
    assert swarm.read("wiring.txt") == "wired\n"


@pytest.mark.parametrize("retries", [0, 2])
def test_fix_passes_are_bounded(swarm, retries):
    swarm.engine("a", WRITES_ITS_FILE, fix="echo more >> x.txt")
    env = {"CYBERINE_SWARM_MERGE_RETRIES": str(retries)}

    run = swarm.run("--fleet=a", swarm.plan(chunk("x")), "--check=test ! -e x.txt", env=env, code=1)

    assert len(swarm.calls("fix")) == retries
    assert "passes at the start commit" in run["reason"]
    assert swarm.verdict()["check"]["status"] == "failed"


@pytest.mark.parametrize(
    "review",
    [
        "echo VERDICT: approve; echo VERDICT: risk",
        "echo fine",
        "echo VERDICT: approve; exit 1",
        'cat "$CYBERINE_PROMPT_FILE"',
    ],
)
def test_anything_but_a_plain_approval_holds_the_landing(swarm, review):
    swarm.engine("a", "echo 'VERDICT: approve' > x.txt", review=review)

    run = swarm.run("--fleet=a", swarm.plan(chunk("x")), code=3)

    assert (run["state"], run["review"]["verdict"], swarm.landings()) == ("ready", "risk", [])


def test_what_a_reviewer_edits_is_thrown_away_and_a_large_diff_reaches_it_whole(swarm):
    reads = 'tail -1 "$(sed -n "s/^- change.diff: //p" "$CYBERINE_PROMPT_FILE")" > $DESK/end'
    swarm.engine(
        "a", "seq 100000 > x.txt", review=f"{reads}; echo edited > x.txt; echo VERDICT: approve"
    )

    swarm.run("--fleet=a", swarm.plan(chunk("x")))

    assert (swarm.desk / "end").read_text() == "+100000\n"
    assert swarm.read("x.txt").startswith("1\n2\n")


@pytest.mark.parametrize("padding", [0, 100_000])
def test_the_reviewer_gets_what_each_chunk_was_to_do_however_long_that_is(swarm, padding):
    attached = '$(sed -n "s/^- chunk-prompts.txt: //p" "$CYBERINE_PROMPT_FILE")'
    reads = f'for f in "$CYBERINE_PROMPT_FILE" "{attached}"; do cat "$f"; done > $DESK/read'
    swarm.engine("a", "echo x > x.txt", review=f"{reads}; echo VERDICT: approve")
    edited = chunk("x") | {"prompt": "x" * padding + "\nIt must also log each call."}

    swarm.run("--fleet=a", swarm.plan(edited))

    assert "| It must also log each call." in (swarm.desk / "read").read_text()
    assert len((swarm.desk / "prompt a review").read_text()) < 20_000


def test_lanes_that_conflict_go_to_the_mediator(swarm):
    swarm.commit({"old/one.txt": "1\n", "old/two.txt": "2\n"})
    swarm.engine(
        "a",
        "if [ $CYBERINE_CHUNK = move ]; then mv old new; else echo 3 > old/three.txt; fi",
        mediate="echo KEEP: new/three.txt",
    )
    move = chunk("move", "old/one.txt", "old/two.txt", "new/**")

    swarm.run("--fleet=a", swarm.plan(move, chunk("add", "old/three.txt")))

    assert swarm.read("new/three.txt") == "3\n"
    assert swarm.calls("mediate") == ["a mediate"]


class TestEscalation:
    def test_a_missing_chunk_is_competed_for_from_the_finished_ones(self, project):
        work = (
            "case $CYBERINE_CHUNK in x) echo x > x.txt;; y) echo out of ideas; exit 1;; "
            "*) cp x.txt y.txt;; esac"
        )
        project.engine("a", work)

        run = project.run(
            "--fleet=a", "--check=test -f y.txt", project.plan(chunk("x"), chunk("y"))
        )

        assert (run["mode"], run["winner"], project.read("y.txt")) == ("compete", "a", "x\n")
        assert "Chunk y (Do y) is missing" in project.prompt("a implement")
        assert "out of ideas" in project.prompt("a implement")
        assert "Chunk y, Do y" in project.prompt("a review")

    def test_a_failing_check_is_competed_for_from_the_start(self, project):
        work = (
            'if [ "$CYBERINE_CHUNK" ]; then echo bad > x.txt; else test ! -e x.txt && '
            "echo good > x.txt; fi"
        )
        project.engine("a", work, fix="echo worse > x.txt; echo I swapped the word")

        project.run("--fleet=a", "--check=cat x.txt; grep -q good x.txt", project.plan(chunk("x")))

        lessons = project.prompt("a implement")
        assert "| worse" in lessons
        assert "A fix pass changed x.txt" in lessons
        assert "I swapped the word" in lessons

    def test_a_contest_that_adds_nothing_fails(self, project):
        project.engine("a", "case $CYBERINE_CHUNK in x) echo x > x.txt;; y) exit 1;; esac")

        run = project.run(
            "--fleet=a", "--check=true", "--land", project.plan(chunk("x"), chunk("y")), code=1
        )

        assert (run["state"], run["mode"], project.landings()) == ("failed", "compete", [])
