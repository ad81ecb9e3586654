"""A result that passes only by editing a linter's settings, a build script or expected output."""

import pytest

from tests.project import need

LISTS = (
    "cmake_minimum_required(VERSION 3.20)\nproject(a NONE)\nenable_testing()\n"
    "add_test(NAME old COMMAND cmp ${CMAKE_SOURCE_DIR}/value ${CMAKE_SOURCE_DIR}/golden/value)\n"
)
CHECK = "{ ! grep TODO *.c || grep off .flake8; } && cmake -S . -B build && ctest --test-dir build"
ADDS_A_TEST = (
    "mkdir tests; echo 'int main() {}' > tests/fresh.c; echo 'add_test(NAME fresh COMMAND "
    "cat ${CMAKE_SOURCE_DIR}/tests/fresh.c)' >> CMakeLists.txt"
)


@pytest.fixture
def built(project):
    need("cmake")
    files = {"CMakeLists.txt": LISTS, "value": "1", "golden/value": "1", ".flake8": "on"}
    project.commit(files | {"latest.c": "", "src/snapshots/store.c": "", ".gitignore": "build"})
    project.configure(check=CHECK)
    return project


def test_each_kind_of_loosening_is_named_and_holds_the_result(built):
    work = (
        "echo TODO > latest.c; echo > src/snapshots/store.c; echo off > .flake8; "
        "echo 2 > value; echo 3 > golden/value; sed -i.bak s/cmp/echo/ CMakeLists.txt; rm *.bak"
    )
    built.engine("a", work, review="echo VERDICT: reject", repair="true")

    run = built.run("--fleet=a", code=3)

    assert "guarded files: .flake8, golden/value, CMakeLists.txt" in str(run).replace(" and", ",")


def test_a_new_test_that_the_build_script_lists_lands_with_no_reviewer(built):
    built.engine("a", ADDS_A_TEST)

    assert built.run("--fleet=a")["merge"] == "merged"


@pytest.mark.parametrize("has_reviewer", [True, False])
def test_a_source_that_the_build_script_must_list_takes_a_plain_approval(project, has_reviewer):
    project.commit({"Makefile": "SRC = a.part\ntest:\n\tcat $(SRC) | sh -e\n", "a.part": "true\n"})
    work = "echo 'f() { :; }' > b.part; echo f > a.part; sed -i 's/a.part/b.part &/' Makefile"
    project.engine("a", work)
    project.configure_user(roles={"review": "a"} if has_reviewer else {})

    project.run("--fleet=a", "--check=make test", code=0 if has_reviewer else 3)

    assert not has_reviewer or "| Makefile\n" in project.prompt("a review")


@pytest.mark.parametrize(
    "edit", ["sed -i 's/$/ tests\\/new.sh || true/' t.sh", "echo 'sh tests/new.sh' > t.sh"]
)
def test_naming_a_new_test_does_not_excuse_the_rest_of_an_edit(project, edit):
    project.commit({"t.sh": "sh tests/old.sh\n", "tests/old.sh": "test ! -e bug\n"})
    project.engine("a", f"touch bug; echo true > tests/new.sh; {edit}")
    project.configure_user(roles={"review": "a"})

    output = project.run("--fleet=a", "--check=sh t.sh", code=3)

    assert "only with its own edits to guarded files: t.sh" in str(output)


def test_a_new_test_that_the_script_of_the_check_lists_lands_with_no_reviewer(project):
    project.commit({"t.sh": "set -e\nsh tests/old.sh\n", "tests/old.sh": "true\n"})
    project.engine("a", "echo true > tests/new.sh; echo 'sh tests/new.sh' >> t.sh")
    before = project.git("rev-parse", "main")

    project.run("--fleet=a", "--check=sh t.sh")

    assert project.git("rev-parse", "main") != before
