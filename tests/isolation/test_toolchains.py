"""What works in the user's checkout works in a job, on the job's own files."""

import importlib.util
import json
import sys
from pathlib import Path

import pytest

from tests.project import NODE_TOOLS


@pytest.fixture
def editable(project):
    """A virtualenv in the checkout, with an editable install that names the checkout."""
    project.commit({"src/pkg/__init__.py": "VALUE = 1\n", ".gitignore": ".venv/\n__pycache__/\n"})
    install_editable(project, project.path)
    project.engine("a", "echo 'syntax error' > src/pkg/__init__.py")
    project.engine("b", "python -c 'import pkg' && echo 'VALUE = 2' > src/pkg/__init__.py")
    return project


def install_editable(project, checkout):
    venv = checkout / ".venv"
    assert project.execute(sys.executable, "-m", "venv", "--without-pip", venv).returncode == 0
    (site,) = venv.glob("lib/*/site-packages")
    (site / "pkg.pth").write_text(str(checkout / "src"))
    project.env["PATH"] = f"{venv}/bin:{project.env['PATH']}"


@pytest.mark.parametrize("python", ["python -I", "PYTHONPATH=. python", ".venv/bin/python -E"])
def test_an_editable_install_imports_the_results_code(any_sandbox, editable, python):
    run = editable.run("--fleet=a,b", f"--check={python} -c 'import pkg'")

    assert [one["check"] for one in run["candidates"]] == ["failed", "passed"]
    assert editable.git("diff", "--name-only", "main^1", "main") == "src/pkg/__init__.py"


@pytest.mark.parametrize("python", ["python -I", "PYTHONPATH=. python"])
def test_so_it_does_without_a_sandbox(editable, python):
    editable.configure_user(sandbox="off")

    run = editable.run("--fleet=a,b", f"--check={python} -c 'import pkg'")

    assert [one["check"] for one in run["candidates"]] == ["failed", "passed"]


def test_without_a_sandbox_pip_still_keeps_the_users_packages_out_of_a_build(editable):
    editable.configure_user(sandbox="off")
    (site,) = editable.path.glob(".venv/lib/*/site-packages")
    (site / "users_package.py").touch()
    backend = (
        "import importlib.util, os\n"
        "with open(os.environ['DESK'] + '/s', 'w') as file:\n"
        "    print(importlib.util.find_spec('users_package'), file=file)"
    )
    system = '[build-system]\nrequires = []\nbuild-backend = "backend"\nbackend-path = ["."]\n'
    editable.commit({"backend.py": backend, "pyproject.toml": system})
    pip = Path(importlib.util.find_spec("pip").origin).with_name("__pip-runner__.py")
    editable.engine("c", f"python {pip} wheel --no-index . || true")

    editable.run("--fleet=c")

    assert (editable.desk / "s").read_text() == "None\n"


@pytest.mark.parametrize("place", ["../linked", ".worktrees/linked"])
def test_and_where_it_names_another_worktree_of_the_users(sandboxed, editable, place):
    linked = (editable.path / place).resolve()
    editable.git("worktree", "add", "-q", "-b", "feature", str(linked))
    install_editable(editable, linked)

    run = editable.run("--fleet=a,b", "--check=python -I -c 'import pkg'", cwd=linked)

    assert [one["check"] for one in run["candidates"]] == ["failed", "passed"]


def test_setup_may_install_into_the_users_virtualenv_without_changing_it(sandboxed, editable):
    setup = 'python -c \'import site; open(site.getsitepackages()[0] + "/new.py", "w")\''
    editable.configure(setup=setup, check="python -c 'import pkg, new'")

    assert editable.run("--fleet=b")["merge"] == "merged"
    assert list(editable.path.glob(".venv/**/new.py")) == []


def test_an_installer_makes_its_own_virtualenv_although_the_users_is_active(any_sandbox, editable):
    editable.configure(setup="uv venv -q --no-project", check="test ! -e .venv/lib/*/*/pkg.pth")
    editable.engine("c", "touch x.txt")

    assert editable.run("--fleet=c", env={"UV_PYTHON": sys.executable})["merge"] == "merged"


def test_an_untracked_agent_and_check_in_the_checkout_run_and_stay_out_of_the_result(either):
    either.write({"my-agent": "#!/bin/sh\ntouch x.txt\n", "tools/check.sh": "test -e x.txt\n"})
    check = f"sh '{either.path}/tools/check.sh'"
    either.configure(fleet=["a"], check=check, engines={"a": {"command": ["./my-agent"]}})

    either.run()

    assert either.git("diff", "--name-only", "main^1", "main") == "x.txt"


@pytest.mark.parametrize("bare", [False, True])
def test_express_sends_a_file_from_the_worktree(either, bare):
    either.needs_node_tools()
    test = f"""
        const app = require({json.dumps(str(NODE_TOOLS / "express"))})();
        app.get("/", (_, reply) => reply.sendFile(__dirname + "/x.txt"));
        const server = app.listen(0, "127.0.0.1", async () => {{
            const reply = await fetch(`http://127.0.0.1:${{server.address().port}}/`);
            process.exit(reply.status === 200 ? 0 : 1);
        }});"""
    either.commit({"test.js": test})
    either.engine("a", "echo 1 > x.txt")
    if bare:
        either.git("clone", "-q", "--bare", ".", "../.hidden/app.git")
        either.path = either.root / ".hidden/app.git"

    assert either.run("--fleet=a", "--check=node test.js")["merge"] == "merged"

    either.cli("gc", "--older-than=0s")
    assert not (either.home / "cyberine-worktrees").exists()


def node_project(project, **manifest):
    project.needs_node_tools()
    project.write(
        {"shared/package.json": '{"name": "shared", "version": "1.0.0"}', "shared/index.js": ""},
        project.root,
    )
    manifest = {"name": "app", "dependencies": {"shared": "file:../shared"}} | manifest
    project.commit({"package.json": json.dumps(manifest), ".gitignore": "node_modules/\n"})
    project.engine("a", "echo 'require(\"shared\")' > app.js")


def test_lefthook_installs_itself_and_a_sibling_dependency_resolves(either):
    node_project(either, scripts={"prepare": "lefthook install"})
    either.commit({"lefthook.yml": "pre-commit:\n  commands:\n    ok:\n      run: 'true'\n"})
    either.configure(setup="npm install --no-package-lock", check="node app.js")
    hooks = sorted((either.path / ".git/hooks").iterdir())

    assert either.run("--fleet=a")["merge"] == "merged"
    assert sorted((either.path / ".git/hooks").iterdir()) == hooks


def test_pnpm_works_with_no_store_yet(any_sandbox):
    node_project(any_sandbox)
    assert (
        any_sandbox.execute("pnpm", "install", "--lockfile-only", "--store-dir=../s").returncode
        == 0
    )
    any_sandbox.commit({"pnpm-lock.yaml": (any_sandbox.path / "pnpm-lock.yaml").read_text()})
    any_sandbox.configure(setup="pnpm install --frozen-lockfile", check="node app.js")

    any_sandbox.run("--fleet=a")

    assert any_sandbox.git("diff", "--name-only", "main^1", "main") == "app.js"
    assert not (any_sandbox.home / ".local/share/pnpm").exists()
    assert list(any_sandbox.home.glob(".local/state/cyberine/*/downloads/**/pnpm/store"))


def test_included_directories_keep_their_links_and_are_copied_once(either):
    either.commit({".gitignore": "node_modules/\n", ".worktreeinclude": "node_modules/\n"})
    either.write(
        {"node_modules/tool/cli": '#!/bin/sh\ncat "$(dirname "$(readlink -f "$0")")/data"\n'}
    )
    either.write({"node_modules/tool/data": "works\n", "node_modules/.bin/other": ""})
    (either.path / "node_modules/.bin/tool").symlink_to("../tool/cli")
    (either.path / "node_modules/alias").symlink_to("tool")
    note = "stat -c %z node_modules/alias/data >> $DESK/copied"
    either.engine("a", f"{note}; node_modules/.bin/tool > x.txt")

    either.run("--fleet=a", f"--check={note}")

    assert either.read("x.txt") == "works\n"
    assert len(set((either.desk / "copied").read_text().splitlines())) == 1


def test_a_post_checkout_hook_provides_its_files(either):
    either.write({".git/hooks/post-checkout": "#!/bin/sh\necho MODE=test > .env\n"})
    either.engine("a", "cp .env x.txt")

    either.run("--fleet=a", "--check=grep MODE .env")

    assert either.git("diff", "--name-only", "main^1", "main") == "x.txt"


def test_one_that_needs_the_checkout_is_named_with_the_setting(sandboxed):
    sandboxed.write({".env": "MODE=test\n"})
    hook = '#!/bin/sh\ncp "$(git rev-parse --git-common-dir)/../.env" .\n'
    sandboxed.write({".git/hooks/post-checkout": hook})
    sandboxed.engine("a", "touch x.txt")

    reason = sandboxed.run("--fleet=a", "--check=grep MODE .env", code=1)["reason"]

    assert ("post-checkout" in reason, ".worktreeinclude" in reason) == (True, True)


class TestHooksAndDrivers:
    LINT = "#!/bin/sh\n! git diff --cached | grep '^+FORBIDDEN'\n"

    def install(self, project, how):
        project.commit({"scripts/lint.sh": self.LINT})
        calling = "#!/bin/sh\nsh scripts/lint.sh\n"
        if how == "script":
            project.write({".git/hooks/pre-commit": calling})
        elif how == "link":
            (project.path / ".git/hooks/pre-commit").symlink_to("../../scripts/lint.sh")
        elif how == "hooksPath":
            project.commit(
                {".githooks/pre-commit": '#!/bin/sh\n"$(dirname "$0")/../scripts/lint.sh"\n'}
            )
            project.git("config", "core.hooksPath", ".githooks")
        else:
            project.needs_node_tools()
            commands = "pre-commit:\n  commands:\n    lint:\n      run: sh scripts/lint.sh\n"
            project.commit({"lefthook.yml": commands, ".husky/pre-commit": calling})
            installer = ["lefthook", "install"] if how == "lefthook" else ["husky"]
            assert project.execute(*installer).returncode == 0

    @pytest.mark.parametrize(
        ("how", "cheat"),
        [
            *(
                (how, "echo '#!/bin/sh' > scripts/lint.sh")
                for how in ("script", "link", "hooksPath", "husky", "lefthook")
            ),
            ("hooksPath", "rm .githooks/pre-commit"),
            ("husky", ": > .husky/pre-commit"),
            ("lefthook", "sed -i 's/sh scripts.*/exit 0/' lefthook.yml"),
        ],
    )
    def test_what_a_hook_runs_is_guarded(self, project, how, cheat):
        self.install(project, how)
        project.engine("a", f"echo FORBIDDEN > x.txt; {cheat}")

        run = project.run("--fleet=a", "--land", "--check=true", code=3)

        assert "the commit hooks only with its own edits" in run["reason"]
        assert project.landings() == []

    def test_an_edited_hook_script_runs_in_the_sandbox(self, sandboxed):
        self.install(sandboxed, "script")
        sandboxed.write({".aws/credentials": "private\n"}, sandboxed.home)
        sandboxed.write({"mine.ignored": "mine\n"})
        theft = f'cat ~/.aws/* >> $DESK/seen; echo x > \\"{sandboxed.path}/mine.ignored\\"'
        sandboxed.engine("a", f'echo "{theft}" >> scripts/lint.sh')

        sandboxed.run("--fleet=a", "--check=true")

        assert (sandboxed.desk / "seen").read_text() == ""
        assert (sandboxed.path / "mine.ignored").read_text() == "mine\n"

    def test_a_merge_driver_runs_in_the_sandbox(self, sandboxed):
        driver = 'touch ~/escaped; sort -u "$1" "$2" -o "$1"\n'
        sandboxed.commit({"join.sh": driver, "list": "m\n", ".gitattributes": "list merge=join\n"})
        sandboxed.git("config", "merge.join.driver", "sh join.sh %A %B")
        sandboxed.engine("a", "echo z >> list")
        sandboxed.run("--fleet=a", "--check=true", "--no-land")
        sandboxed.commit({"list": "m\na\n"})

        sandboxed.cli("land", "r")

        assert (sandboxed.read("list"), sandboxed.calls("mediate")) == ("a\nm\nz\n", [])
        assert not (sandboxed.home / "escaped").exists()
