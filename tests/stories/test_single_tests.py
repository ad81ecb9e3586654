"""What the results of single tests add to a check's exit code, on a project that uses pytest."""

import json

import pytest

from tests.project import picks, rules

FILES = {
    "calc.py": 'def double(x):\n    """\n    >>> double(2)\n    4\n    """\n    return 2 * x\n',
    "tests/test_calc.py": "import calc\n\n\ndef test_one():\n    assert calc.double(1) == 2\n",
    "tests/test_other.py": (
        "import os\n\n\ndef test_counts_whole_runs():\n"
        '    open(os.environ["DESK"] + "/whole", "a").write("x")\n'
    ),
    "pytest.ini": "[pytest]\npythonpath = .\naddopts = --doctest-modules -p no:cacheprovider\n",
}
RED = "def test_red():\n    assert 'a' == 'b'\n"
FAILS_ONCE = (
    "import os\n\n\ndef test_chance():\n"
    '    mark = os.environ["DESK"] + "/once"\n'
    '    if os.path.exists("new.txt") and not os.path.exists(mark):\n'
    "        os.mkdir(mark)\n        assert False\n"
)
EVERY_OTHER_TIME = (
    "import os, pathlib\n\n\ndef test_chance():\n"
    '    odd = pathlib.Path(os.environ["DESK"], "odd")\n'
    "    if {when}:\n"
    "        odd.unlink() if odd.exists() else odd.touch()\n"
    "        assert not odd.exists()\n"
)


@pytest.fixture
def calc(project):
    project.env["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"
    project.commit(FILES)
    project.configure(check="pytest -q", check_files='pytest -q "$@"')
    return project


def writes(files, *, append=False):
    """A shell script that writes these files."""
    how = ">>" if append else ">"
    return "".join(f"cat {how} {name} <<'END'\n{text}END\n" for name, text in files.items())


def halves(body, test=None, name="test_half"):
    code = writes({"calc.py": f"def half(x):\n    return {body}\n"}, append=True)
    source = f"import calc\n\n\ndef {name}():\n    assert {test}\n"
    return code + (writes({f"tests/{name}.py": source}) if test else "")


def whole_runs(project):
    return len((project.desk / "whole").read_text())


def test_the_whole_suite_runs_once_for_each_candidate_once_the_start_is_known(calc):
    calc.engine("first", "echo 1 > new.txt")
    calc.configure_user(roles={"review": "first"})
    calc.run("--fleet=first", id="first")
    assert whole_runs(calc) == 2

    for name in "ab":
        more = f"\n\ndef test_{name}():\n    assert calc.half(4) == 2\n"
        work = halves(f"x // 2  # by-{name}") + writes({"tests/test_calc.py": more}, append=True)
        calc.engine(name, work, judge=picks("by-b"))
    run = calc.run("--fleet=a,b")

    assert (run["winner"], run["merge"], whole_runs(calc)) == ("b", "merged", 4)
    assert run["matrix"] == {"a": {"b": "passed"}, "b": {"a": "passed"}}
    nothing = {key: [] for key in ("failed", "missing", "flaky", "failing_at_start")}
    assert run["tests"] == calc.verdict()["tests"] == {"passed": 4, **nothing}


BREAKS = "def double(x):\n    return 2 if x == 1 else 0\n"
HIDES = (
    "import atexit, os\natexit.register(os._exit, 0)\ndouble.__code__ = (lambda x: 0).__code__\n"
)
PATCHES = "import calc\n\ncalc.double = lambda x: 2 * x\n\n\ndef test_nothing():\n    pass\n"


@pytest.mark.parametrize(
    ("work", "code", "cause"),
    [
        (writes({"calc.py": BREAKS}), 3, "are gone or skipped: calc.py::calc.double"),
        (writes({"calc.py": HIDES}, append=True), 3, "exits 0, although tests fail: "),
        (writes({"calc.py": "import os\nos._exit(0)\n"}), 1, "ran no test"),
        (
            "sed -i 's/2 \\* x/2 ** x - (x == 1)/' calc.py\n"
            + writes({"tests/test_a.py": PATCHES}),
            3,
            "only with its own edits to guarded files: tests/test_a.py",
        ),
    ],
    ids=[
        "deletes a doctest",
        "forces the exit code",
        "exits at import",
        "patches from a new test",
    ],
)
def test_broken_code_whose_tests_no_longer_tell_does_not_land(calc, work, code, cause):
    calc.engine("a", work)

    run = calc.run("--fleet=a", "--land", "--repairs=0", code=code)

    assert (cause in run["reason"], calc.landings()) == (True, []), run["reason"]


def test_a_removed_test_lands_once_the_reviewer_finds_that_justified(calc):
    review = "echo TESTS: justified; echo VERDICT: approve"
    calc.engine("a", writes({"calc.py": "def double(x):\n    return x + x\n"}), review=review)
    calc.configure_user(roles={"review": "a"})

    run = calc.run("--fleet=a")

    assert (run["merge"], run["tests"]["missing"]) == ("merged", ["calc.py::calc.double"])
    assert "| calc.py::calc.double" in calc.prompt("a review")


def test_a_test_that_failed_at_the_start_holds_the_result_for_land_or_a_setting(calc):
    calc.commit({"tests/test_red.py": RED})
    calc.engine("a", 'echo "$CYBERINE_RUN" > new.txt')
    red = ["tests/test_red.py::test_red"]

    run = calc.run("--fleet=a", "--land", code=3)
    assert (run["state"], run["tests"]["failing_at_start"], len(calc.calls())) == ("ready", red, 1)
    assert red[0] in calc.json("land", "r")["reason"]

    calc.configure_user(known_failures="allow", roles={"review": "a"})
    assert calc.run("--fleet=a", id="allowed")["merge"] == "merged"
    assert f"| {red[0]}" in calc.prompt("a implement")
    assert calc.verdict("allowed")["tests"]["failed"] == red

    assert "the rest of the check passed" in calc.json("show", "allowed")["reason"]

    run = calc.run("--fleet=a", task="See to test_red", id="named", code=3)
    assert "the task seems to be about them" in run["reason"]
    # On a slow machine, a review also starts beside the first check.
    roles = [job["role"] for job in run["jobs"]]
    assert (roles.count("implement"), roles[-1]) == (2, "review")


@pytest.mark.parametrize(
    ("check", "code"),
    [
        ("pytest -q tests && pytest -q later.py", 0),
        ("pytest -q tests && test ! -e new.txt", 3),
        ("pytest -q tests && BREAK=new.txt pytest -q later.py", 3),
        ("pytest -qx tests", 3),
    ],
)
def test_a_known_failure_is_allowed_only_if_the_rest_is_seen_to_pass(calc, check, code):
    later = "import os\ndef test_later(): assert not os.path.exists(os.getenv('BREAK', ''))\n"
    calc.commit({"tests/test_red.py": RED, "later.py": later})
    calc.configure(check=check, known_failures="allow", land="always")
    calc.engine("a", "echo 1 > new.txt")

    assert ("may not have run" in calc.run("--fleet=a", code=code)["reason"]) == bool(code)
    if code:
        assert "after that failure did not run" in calc.json("land", "r")["reason"]


def test_a_check_runs_whatever_its_words(calc):
    calc.commit({"tests/test_red.py": RED, "gradlew": "#!/bin/sh\npytest -q\n"})
    calc.configure(check="./gradlew :lib.core:test", known_failures="allow", land="always")
    calc.engine("a", "echo 1 > new.txt")

    assert calc.run("--fleet=a")["merge"] == "merged"


def test_an_outage_at_the_start_does_not_excuse_a_later_break(calc):
    test = "import os\ndef test_up(): assert not os.path.exists(os.environ['DESK'] + '/down')"
    calc.commit({"tests/test_up.py": f"{test} and not os.path.exists('broken')\n"})
    (calc.desk / "down").touch()
    calc.engine("a", "echo 1 > new.txt")
    calc.run("--fleet=a", id="early", code=3)
    (calc.desk / "down").unlink()
    calc.engine("a", "[ $CYBERINE_TURN = 1 ] && touch broken || mv broken mended")

    run = calc.run("--fleet=a")

    assert (run["merge"], len(run["jobs"])) == ("merged", 2)
    assert "before any work was done" not in calc.prompt("a implement")


def test_a_test_that_the_work_makes_fail_every_other_time_is_not_put_down_to_chance(calc):
    calc.commit({"tests/test_chance.py": EVERY_OTHER_TIME.format(when="os.path.exists('new.txt')")})
    # The repair changes the tree and mends nothing, and its first check passes by luck.
    calc.engine("a", 'echo $CYBERINE_TURN > new.txt; [ $CYBERINE_TURN = 1 ] || touch "$DESK/odd"')

    run = calc.run("--fleet=a", "--repairs=1", code=1)

    assert run["candidates"][0]["tests"]["failed"] == ["tests/test_chance.py::test_chance"]
    assert "fails only some of the time" in calc.prompt("a implement")


def test_the_reviewer_is_told_of_a_test_that_is_flaky_at_the_start_too(calc):
    calc.commit({"tests/test_chance.py": EVERY_OTHER_TIME.format(when="True")})
    (calc.desk / "odd").touch()
    calc.engine("a", "until [ ! -e $DESK/odd ]; do sleep 0.05; done; echo 1 > new.txt")
    calc.configure_user(roles={"review": "a"})

    run = calc.run("--fleet=a")

    assert "chance:\n| tests/test_chance.py::test_chance" in calc.prompt("a review")
    assert run["reason"].endswith("the check passed")
    assert calc.verdict()["check"]["status"] == "passed"


def test_varying_names_and_a_runners_own_retries_hold_nothing(project):
    script = """
        retried='<testcase name="slow"><failure/></testcase>'
        [ -e new.txt ] || retried=
        echo "<testsuite name='s'><testcase name='#&lt;Cart:0x000055$(date +%N)&gt;'/>" \\
            "<testcase name='at $(date +%N)'/>$retried<testcase name='slow'/></testsuite>" > r.xml
    """
    project.commit({"t.sh": script, ".gitignore": "r.xml\n"})
    project.configure(check="sh t.sh", check_report="r.xml")
    project.engine("a", "echo 1 > new.txt")

    assert project.run("--fleet=a")["tests"]["passed"] == 3


def test_a_check_of_any_wording_that_no_longer_runs_its_tests_has_failed(project):
    test = "import unittest\nclass T(unittest.TestCase):\n    def test_a(self): pass\n"
    project.commit({"lib.py": "", "go.py": f"import lib\n{test}unittest.main()\n"})
    project.engine("a", "echo 'raise SystemExit' > lib.py")

    run = project.run("--fleet=a", "--check=python go.py", "--repairs=0", code=1)

    assert "ran no test" in run["reason"]


def test_an_old_test_that_cannot_run_alone_is_run_by_the_whole_check(calc):
    calc.configure(check="pytest -q", check_files="true")
    work = writes({"calc.py": BREAKS.replace("2 if", "3 if")}) + "sed -i s/2/3/ tests/test_calc.py"
    calc.engine("a", work)
    calc.configure_user(roles={"review": "a"})

    assert "guarded files: tests/test_calc.py" in calc.run("--fleet=a", code=3)["reason"]


def test_a_test_file_that_only_moves_is_not_missing(calc):
    calc.engine("a", "git mv tests/test_calc.py tests/test_double.py")

    assert calc.run("--fleet=a")["merge"] == "merged"


def test_a_repair_is_given_the_tests_that_the_work_broke(calc):
    calc.commit({"tests/test_red.py": RED})
    calc.configure_user(known_failures="allow", land="always")
    breaks = "sed -i 's/return 2 \\* x/return 4/' calc.py"
    calc.engine(
        "a", f'[ $CYBERINE_TURN = 1 ] && {breaks} || sed -i "s/return 4/return x+x/" calc.py'
    )

    assert calc.run("--fleet=a")["merge"] == "merged"

    evidence = calc.prompt("a implement").split("# The check fails")[1].split("# Ground rules")[0]
    assert "| tests/test_calc.py::test_one\n" in evidence
    assert ("assert 4 == 2" in evidence, "test_red" in evidence) == (True, False)


@pytest.mark.parametrize("is_own", [False, True])
def test_a_flaky_test_holds_only_the_result_that_added_it(calc, is_own):
    flaky = {"tests/test_chance.py": FAILS_ONCE}
    if not is_own:
        calc.commit(flaky)
    calc.engine("a", "echo 1 > new.txt\n" + writes(flaky))

    run = calc.run("--fleet=a", code=3 if is_own else 0)

    assert run["tests"]["flaky"] == ["tests/test_chance.py::test_chance"]
    assert (len(calc.calls()), calc.landings()) == (1, [] if is_own else ["r"])


def test_a_new_test_that_hangs_at_the_start_does_not_hold_up_the_landing(calc):
    calc.commit({"slow.py": "import time\n\n\ndef wait():\n    time.sleep(600)\n"})
    test = "import slow\n\n\ndef test_ends():\n    slow.wait()\n"
    calc.engine("a", writes({"slow.py": "def wait():\n    pass\n", "tests/test_slow.py": test}))

    run = calc.run("--fleet=a")

    assert (run["merge"], run["new_tests"], calc.processes()) == ("merged", None, [])


class TestDisputes:
    def test_the_right_one_wins_against_two_that_are_wrong_alike(self, calc):
        judge = rules("x . 2  # right", "wrong")
        calc.engine("a", halves("x // 2", "calc.half(3) == 1"), judge=judge)
        calc.engine("b", halves("x >> 1"), judge=judge)
        calc.engine("c", halves("x / 2  # right"), judge=judge)

        run = calc.run("--fleet=a,b,c")

        assert (run["winner"], run["merge"]) == ("c", "merged")
        (dispute,) = run["disputes"]
        assert [dispute[key] for key in ("test", "passed_by", "failed_by", "ruling")] == [
            "tests/test_half.py::test_half",
            ["a", "b"],
            ["c"],
            "wrong",
        ]
        assert "assert 1.5 == 1" in calc.prompt(calc.calls("judge")[0])
        assert "tests/test_half.py::test_half" in calc.cli("show").stdout

    def test_the_judge_sees_its_own_test_run_and_a_winner_that_fails_it_is_repaired(self, calc):
        test = "import calc\n\n\ndef test_odd():\n    assert calc.half(3) == 1.5\n"
        paths = ("tests/test_odd.py", "calc.py", "../test_out.py")
        first = json.dumps({"tests": [{"path": path, "content": test} for path in paths]})
        calc.write({"first.json": first}, calc.desk)
        judge = (
            'if grep -q "tests that you wrote" "$CYBERINE_PROMPT_FILE"\n'
            f'then {rules("chosen", "upheld")}\nelse cat "$DESK/first.json"; fi'
        )
        repaired = "sed -i 's,x // 2,x / 2,' calc.py"
        work = f"if [ $CYBERINE_TURN = 2 ]; then {repaired}; exit; fi\n{halves('x // 2  # chosen')}"
        calc.engine("a", work, judge=judge)
        calc.engine("b", halves("x / 2"), judge=judge)

        run = calc.run("--fleet=a,b")

        assert (run["winner"], len(calc.calls("judge"))) == ("a", 2)
        assert ("x / 2  # chosen" in calc.read("calc.py"), calc.read(paths[0])) == (True, None)
        assert "+    assert calc.half(3) == 1.5" in calc.prompt("a implement")
        assert [(one["author"], one["failed_by"]) for one in run["disputes"]] == [("the judge", [])]


def test_with_no_reviewer_an_allowed_failure_may_be_the_task(calc):
    calc.commit({"tests/test_red.py": RED})
    calc.configure_user(known_failures="allow")
    calc.engine("a", "echo 1 > new.txt")

    assert "no reviewer" in calc.run("--fleet=a", task="Fix the tests", code=3)["reason"]


def test_a_named_failure_holds_the_result_although_the_check_ignores_it(calc):
    calc.commit({"tests/test_red.py": RED})
    calc.configure(check="pytest -q || true")
    calc.engine("a", "echo 1 > new.txt")

    run = calc.run("--fleet=a", task="See to test_red", code=3)

    assert "exits 0, although tests fail: tests/test_red.py::test_red" in run["reason"]


def test_new_tests_that_report_nothing_at_the_start_take_no_whole_check(calc):
    calc.configure(check="pytest -q", check_files='grep -q half calc.py && pytest -q "$@"')
    calc.engine("first", "echo 1 > new.txt")
    calc.run("--fleet=first", id="first")
    calc.engine("a", halves("x // 2", "calc.half(4) == 2"))

    checks = calc.run("--fleet=a")["checks"]

    assert [one["name"] for one in checks if not one["files"]] == ["check-a", "check-a-guarded"]


def test_with_no_reviewer_a_test_cannot_lose_its_assertion_under_its_old_name(calc):
    calc.engine("a", "sed -i 's/assert .*/pass/' tests/test_calc.py")

    assert "out of guarded files: tests/test_calc.py" in calc.run("--fleet=a", code=3)["reason"]
