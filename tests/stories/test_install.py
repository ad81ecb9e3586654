"""A check never sees an install or a build of other sources, and no pipe hides its failure."""

import json
import os
import shutil
import subprocess
import sys

import pytest

from cyberined.git.diff import ABSENT, Change
from cyberined.model.shell_scripts import shell_command
from cyberined.workspace.reads import Reads
from tests import installs
from tests.isolation.conftest import use_an_old_bubblewrap
from tests.project import need

COUNT = "echo >> $DESK/installs"
INSTALL = f"{COUNT}; mkdir deps.ignored; cp deps/list deps.ignored/"
FILES = {"deps/list": "one\n", "src/a.txt": "1\n"}


def after(project, work, counting="installs", **how):
    """Run a task, and return whether it landed and how many installs it took."""
    project.engine("a", work)
    (count := project.desk / counting).write_text("")
    run = project.json("run", "x", "--fleet=a", code=None, **how)
    return run["merge"] == "merged", len(count.read_text())


def configure(project, files=FILES, **settings):
    project.commit(files)
    project.configure(**{"repairs": 0, "guard": [], **settings})


@pytest.mark.parametrize("name", ["npm", "pnpm", "pip", "uv", "poetry"])
def test_after_random_changes_the_check_agrees_with_a_clean_one(project, name):
    project.needs_sandbox()

    assert installs.play(project, name, 6 if name == "uv" else 2, "ci")["reused"]


def test_an_install_is_reused_while_what_it_read_is_the_same(either):
    check = """cmp deps/list deps.ignored/list && mkdir deps.ignored/cache || exit
        if grep 3 src/a.txt; then echo spoilt > deps.ignored/list; fi"""
    configure(either, install=INSTALL, check=check)

    assert after(either, "echo 2 > src/a.txt; touch src/b.txt") == (True, 1)
    assert after(either, "echo two > deps/list") == (True, 1)
    assert after(either, "echo 3 > src/a.txt") == (True, 0)
    assert after(either, "echo 4 > src/a.txt") == (True, 1)
    assert after(either, "echo 5 > src/a.txt", env={"NODE_ENV": "production"}) == (True, 1)


@pytest.mark.parametrize(
    ("reading", "work", "is_reused"),
    [
        ("ls src", "touch src/b.txt", False),
        ("ls src", "echo 2 > src/a.txt", True),
        ("ln src/a.txt link.ignored", "rm src/a.txt; echo 2 > src/a.txt", False),
        ("git ls-files", "touch src/b.txt", False),
        ("git show HEAD:src/a.txt", "echo 2 > src/a.txt", False),
        ("git describe --always", "echo 2 > src/a.txt", False),
        ("git config core.hooksPath .husky/_", "echo 2 > src/a.txt", True),
        ("test -e ../a.sh || true", "echo 2 > src/a.txt", False),
    ],
)
def test_each_way_of_reading_is_seen(project, reading, work, is_reused):
    configure(project, install=f"{INSTALL}; {reading}", check="true")

    assert after(project, work) == (True, 1 if is_reused else 2)


@pytest.mark.parametrize(
    ("change", "matters"),
    [
        ("M src/a.js", False),
        ("A src/b.js", False),
        ("A src/feature/b.js", False),
        ("M web/package.json", True),
        ("D src/a.js", True),
        ("X src/a.js", True),
        ("A index.js", True),
        ("A patches/b.js", True),
        ("A web/b.js", True),
        ("A listed/b.js", True),
        ("A listed/new/b.js", True),
        ("A src/schema.prisma", True),
        ("A src/package.json", True),
        ("A src/optional.js", True),
        ("A src/plugin.js", True),
        ("A src/commanded.js", True),
    ],
)
def test_a_file_that_may_have_been_looked_for_counts_as_read(tmp_path, change, matters):
    (tmp_path / "web").mkdir()
    (tmp_path / "web/package.json").write_text("test -e optional.js && node ../src/plugin")
    tracked = ["main.js", "web/package.json", "web/a.js", "src/a.js", "src/a.json", "listed/a.js"]
    how, path = change.split()
    old, new = {"A": (ABSENT, "100644"), "D": ("100644", ABSENT), "X": ("100644", "100755")}.get(
        how, ("100644", "100644")
    )
    changed = [Change(path, old, new, "1" * 40, "2" * 40)]
    reads = Reads(["web/package.json"], ["listed"], through_git=False)

    found = reads.first_that_matters(changed, tracked, tmp_path, "test -e */commanded.js")

    assert found == (path if matters else None)


def test_an_included_file_is_an_input(project):
    project.write({".env": "A=1\n"})
    files = FILES | {".worktreeinclude": ".env\n"}
    check = "cmp .env a.ignored"
    configure(project, files, install=f"{COUNT}; cp .env a.ignored", check=check)
    assert after(project, "echo 2 > src/a.txt") == (True, 1)

    project.write({".env": "A=2\n"})

    assert after(project, "echo 3 > src/a.txt") == (True, 1)


def test_nothing_is_reused_where_reads_leave_no_trace(project):
    configure(project, install=INSTALL, check="cmp deps/list deps.ignored/list", fleet=["a"])
    project.configure_user(sandbox="off")
    project.engine("a", "echo two > deps/list")
    (disk := project.root / "disk").mkdir()
    script = 'mount -t tmpfs -o noatime none "$XDG_STATE_HOME" && cyberine run x'
    env = {"XDG_STATE_HOME": str(disk)}

    done = project.execute(need("unshare"), "-Urm", "sh", "-c", script, env=env)

    assert (done.returncode, project.read("deps/list")) == (0, "two\n"), done.stderr


def test_setup_follows_and_is_kept_only_by_its_named_inputs(project):
    setup = "echo >> $DESK/setups; cat deps.ignored/list src/a.txt > deps.ignored/built"
    check = "cat deps/list src/a.txt | cmp - deps.ignored/built"
    configure(project, install=INSTALL, setup=setup, setup_inputs=["src/a.txt"], check=check)

    assert after(project, "touch src/b.txt", counting="setups") == (True, 1)
    assert after(project, "echo 2 > src/a.txt") == (True, 0)
    assert after(project, "echo two > deps/list", counting="setups") == (True, 1)


def test_a_comment_in_setup_hides_no_build(project):
    files = FILES | {"build.sh": "cp src/a.txt out.ignored/\n"}
    setup = "mkdir -p out.ignored  # output\nsh build.sh"
    configure(project, files, setup=setup, check="grep 1 out.ignored/a.txt")

    assert not after(project, "echo broken > src/a.txt")[0]


def test_a_script_that_builds_on_install_builds_the_results_sources(project):
    project.needs_node_tools()
    scripts = {"prepare": "husky && npm run build", "build": "cp -r src dist"}
    files = {"package.json": json.dumps({"scripts": scripts}), ".gitignore": "dist/\n"}
    configure(project, FILES | files, install="npm i --no-package-lock", check="node dist/a.txt")

    assert not after(project, "echo 'syntax error' > src/a.txt")[0]


@pytest.mark.parametrize(
    ("stage", "overlays"), [("install", True), ("install", False), ("setup", True)]
)
def test_an_environment_in_the_home_belongs_to_its_install(project, stage, overlays):
    project.needs_sandbox()
    if not overlays:
        use_an_old_bubblewrap(project)
    command = f"{COUNT}; mkdir -p ~/.cache/env; cat deps/list | (cd ~/.cache/env; xargs touch)"
    configure(project, check="test -e ~/.cache/env/one", **{stage: command})

    assert after(project, "echo 2 > src/a.txt") == (True, 1 if stage == "install" else 2)
    assert not after(project, "echo two > deps/list")[0]


@pytest.mark.parametrize("place", ["~/venvs/app", ".venv"])
def test_a_virtualenv_that_is_made_again_has_none_of_the_users_packages(project, place):
    project.needs_sandbox()
    make = f"{sys.executable} -m venv --without-pip {place}"
    project.execute("sh", "-c", f"{make} && cd {place}/lib/*/site-packages && touch old.py")
    check = f"{place}/bin/python -c 'import importlib.util as u; assert not u.find_spec(\"old\")'"
    configure(project, FILES | {".gitignore": ".venv/\n"}, install=make, check=check)

    assert after(project, "echo 2 > src/a.txt")[0]


def test_the_users_own_poetry_environment_is_not_the_jobs(project):
    project.needs_sandbox()
    project.commit({"pyproject.toml": "[tool.poetry]\npackage-mode = false\n"})
    mark = "import site; open(site.getsitepackages()[0] + '/old.py', 'w')"
    assert project.execute("poetry", "run", "python", "-c", mark).returncode == 0
    configure(project, check="poetry run sh -c '! python -c \"import old\"'")

    assert after(project, "echo 2 > src/a.txt")[0]


def test_a_check_that_installs_with_uv_gets_no_wheel_of_an_earlier_job(either):
    files = installs.uv_manifest("one") | installs.python_package("libs/one", installs.UV_BUILD)
    ignored = {".gitignore": ".venv/\nuv.lock\n"}
    configure(either, files | ignored, check="uv run --offline python -c 'import one.a'")
    assert after(either, "echo > x.txt")[0]

    assert not after(either, "echo 'syntax error' > libs/one/src/one/a.py")[0]


def test_a_pipe_hides_no_failure(project):
    configure(project, {"t.sh": "test ! -e broken\n"}, check="sh t.sh 2>&1 | tail -50")

    assert not after(project, "touch broken")[0]


@pytest.mark.parametrize(
    ("script", "code", "with_dash"),
    [
        ("false | cat", 1, 127),
        ("true\nfalse | cat\ntrue", 1, 127),
        ("set -o pipefail; [[ a == a ]] | cat", 0, 127),
        ("for one in a; do\n  cat <(echo a) | cat\ndone\ntrue", 0, 127),
        ("set +o pipefail; false | cat", 0, 127),
        ("yes | head -1", 0, 127),
        ("cat /dev/zero | head -c1", 141, 127),
        ("false || true", 0, 0),
        ("true\nfalse && true\ntrue", 1, 1),
    ],
)
def test_a_pipeline_fails_with_any_part_and_needs_a_shell_that_knows(
    tmp_path, script, code, with_dash
):
    done = subprocess.run(shell_command(script), capture_output=True)
    assert (done.returncode, b"closed a pipe" in done.stderr) == (code, code == 141)

    # Later releases of dash have the option.
    (tmp_path / "sh").symlink_to(shutil.which("dash"))
    argv = [word.replace("(set -o pipefail)", "false") for word in shell_command(script)]
    done = subprocess.run(argv, capture_output=True, env=os.environ | {"PATH": str(tmp_path)})
    assert done.returncode == with_dash
