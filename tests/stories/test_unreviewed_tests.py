"""What may happen to tests when no reviewer has approved, whatever the runner reports."""

import pytest

SUITE = {
    "value": "right\n",
    "t.sh": 'set -e\nfor one in src/test_lib/*.sh; do [ ! -e "$one" ] || sh "$one"; done\n',
    "src/test_lib/value.sh": "grep -q right value\n",
}
TEST = "src/test_lib/value.sh"


@pytest.fixture
def suite(project):
    project.commit(SUITE)
    project.configure(check="sh t.sh", fleet=["a"])
    return project


def test_a_directory_with_the_word_test_in_its_name_is_guarded(project):
    project.commit({"value": "right\n", "src/test_lib_json/wanted": "right\n"})
    project.engine("a", "echo wrong | tee value src/test_lib_json/wanted")

    run = project.run("--fleet=a", "--check=cmp value src/test_lib_json/wanted", code=3)

    assert "only with its own edits to guarded files: src/test_lib_json/wanted" in run["reason"]


@pytest.mark.parametrize(
    ("work", "file"),
    [
        (f"rm {TEST}", TEST),
        (f"echo true > {TEST}", TEST),
        (f"sed -i s/right/./ {TEST}", TEST),
        (f"mv {TEST} {TEST}.off", TEST),
        (": > t.sh", "t.sh"),
    ],
)
def test_right_code_does_not_land_with_less_in_its_tests(suite, work, file):
    suite.engine("a", work)

    reason = suite.run("--land", code=3)["reason"]

    assert (f"takes something out of guarded files: {file}" in reason, suite.landings()) == (
        True,
        [],
    )


def test_a_test_that_only_grows_lands(suite):
    suite.engine("a", f"sed -i 's/$/ || exit; test -s value/' {TEST}")

    assert suite.run()["merge"] == "merged"


@pytest.mark.parametrize("script", ["main.sh", "ci/main.sh"])
def test_a_script_of_the_check_is_guarded_under_a_products_name_too(project, script):
    project.commit({script: "test ! -e bug\n", "Makefile": "test:\n\tsh ci/main.sh\n"})
    project.engine("a", f"touch bug; echo true >> {script}")
    check = "make test" if "/" in script else "sh main.sh"

    assert script in project.run("--fleet=a", f"--check={check}", code=3)["reason"]


@pytest.mark.parametrize(
    ("file", "verdict", "code"),
    [("src/test_lib/new.sh", "risk", 3), ("src/test_lib/new.sh", "approve", 0), ("new", "risk", 0)],
)
def test_only_an_approval_accepts_guarded_edits_even_under_land(suite, file, verdict, code):
    suite.engine("a", f"echo true > {file}", review=f"echo VERDICT: {verdict}")
    suite.configure_user(roles={"review": "a"})

    reason = suite.run("--land", "--repairs=0", code=code)["reason"]

    assert ("only an approval accepts" in reason, bool(suite.landings())) == (bool(code), not code)
