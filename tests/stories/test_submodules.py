"""Jobs have the submodules that the user's checkout has, and those that are new to the user."""

import shutil

import pytest

IS_EMPTY = '[ -d {0} ] && [ -z "$(ls -A {0})" ]'


@pytest.fixture
def project(project):
    project.git("config", "--global", "protocol.file.allow", "always")
    project.engine("a", "echo 1 > $CYBERINE_RUN.txt")
    project.configure(fleet=["a"], repairs=0)
    return project


def library(project, name, *inner):
    project.git("init", "-q", str(path := project.root / name))
    project.write({"code.txt": "code\n"}, path)
    for one in inner:
        project.git("submodule", "-q", "add", str(one), cwd=path)
    project.git("add", ".", cwd=path)
    project.git("commit", "-qm", "Start", cwd=path)
    return path


def add(project, *libraries):
    for one in libraries:
        project.git("submodule", "-q", "add", str(one))
    project.git("commit", "-qm", "Add the libraries")


def clone(project, *options):
    project.git("clone", "-q", *options, ".", str(project.root / "clone"))
    project.path = project.root / "clone"


def test_what_the_user_goes_without_stays_empty_and_is_never_fetched(project):
    never, dropped, skipped, inner = [library(project, name) for name in ("n", "d", "s", "i")]
    add(project, never, dropped, skipped, library(project, "used", inner))
    project.git("config", "-f", ".gitmodules", "submodule.s.update", "none")
    project.git("commit", "-qam", "Skip one")
    clone(project)
    project.git("submodule", "-q", "update", "--init", "d", "s", "used")
    project.run("--check=test -e d/code.txt", id="before")
    project.git("submodule", "-q", "deinit", "d")
    shutil.rmtree(never)
    empty = " && ".join(map(IS_EMPTY.format, ("n", "d", "s", "used/i")))

    assert project.run(f"--check=test -e used/code.txt && {empty}")["merge"] == "merged"

    assert not (project.path / ".git/cyberine/modules").exists()
    assert project.git("diff", "--name-only", "main^", "main") == "r.txt"


@pytest.mark.parametrize("form", ["--no-bare", "--bare"])
def test_a_missing_submodule_is_named_only_if_the_check_fails(project, form):
    add(project, gone := library(project, "gone"), library(project, "there"))
    clone(project, form)
    shutil.rmtree(gone)

    check = "test -e there/code.txt" if form == "--bare" else "true"
    assert "submodule" not in project.run(f"--check={check}")["reason"]
    reason = project.run("--check=test -e gone/code.txt", id="other", code=None)["reason"]

    assert "The submodule gone was left empty" in reason
    assert ("could not be fetched" if form == "--bare" else "update --init") in reason


def test_one_that_is_new_to_the_user_is_fetched_for_this_run_and_later_ones(project):
    project.git("clone", "-q", ".", str(mine := project.root / "mine"))
    add(project, library(project, "new", library(project, "inner")))
    project.git("switch", "-q", "--detach")
    project.path = mine
    project.cli("init", "--upstream=origin")
    check = "--check=test -e new/inner/code.txt"

    assert project.run(check)["merge"] == "merged"
    assert project.run(check, id="later")["merge"] == "merged"


def test_a_target_that_is_not_checked_out_gets_no_more_than_the_user_asked_for(project):
    add(project, library(project, "lib"))
    clone(project)
    project.git("switch", "-qc", "older", "HEAD^")

    assert project.run("--target=main", f"--check={IS_EMPTY.format('lib')}")["merge"] == "merged"


@pytest.mark.parametrize(
    ("script", "kept"),
    [
        ("git submodule -q update --init", None),
        ("git submodule -q update --init; echo mine > lib/code.txt", "lib/code.txt"),
        ("echo mine > lib/patch.txt", "lib/patch.txt"),
    ],
)
def test_what_a_job_writes_in_an_empty_submodule_is_kept(project, script, kept):
    project.configure_user(sandbox="off")
    add(project, library(project, "lib"))
    clone(project)
    project.engine("a", f"set -e; echo 1 > x.txt; {script}")

    run = project.run("--check=true", code=3 if kept else 0)

    if kept:
        assert "lib" in run["reason"]
        assert project.kept(kept) == {"mine\n"}


def test_an_empty_submodule_can_be_removed(project):
    add(project, library(project, "lib"))
    clone(project)
    project.engine("a", "git rm -q lib")

    project.run("--check=true")

    assert "lib" not in project.git("ls-tree", "main")


def test_one_that_the_agent_adds_lands(project):
    project.engine("a", f"git submodule -q add {(lib := library(project, 'lib'))}")

    assert project.run("--check=test -e lib/code.txt")["merge"] == "merged"

    assert project.tip("main:lib") == project.git("rev-parse", "HEAD", cwd=lib)


@pytest.mark.parametrize("then", ["true", "git -C lib commit -qam Mine; git add lib"])
def test_but_not_with_work_that_its_url_does_not_give(project, then):
    adding = f"git submodule -q add {library(project, 'lib')}"
    project.engine("a", f"set -e; {adding}; echo mine > lib/code.txt; {then}")

    assert "left out (lib/)" in project.run("--check=true", code=3)["reason"]

    assert project.kept("lib/code.txt") == {"mine\n"}
