"""`init` finds the command that runs a project's tests, and `doctor` says what that shows."""

import asyncio
import json
import re
import tomllib
from pathlib import Path

import pytest

from cyberined.api.speed_advice import speed_advice
from cyberined.config.recipes import suggested_recipe
from cyberined.git.command import Git
from cyberined.model.settings import Settings
from tests.project import need
from tests.trees import tree_of

CORES = '"$(getconf _NPROCESSORS_ONLN)"'
CTEST = (
    f"cmake --build build --parallel {CORES} && "
    "ctest --test-dir build --output-on-failure --no-tests=error"
)
NPM = "npm install --no-package-lock"
VENV = "python3 -m venv .venv && .venv/bin/pip install -q"


def package(extra=None, **scripts):
    named = {name.replace("_", ":"): script for name, script in scripts.items()}
    return json.dumps({"scripts": named, **(extra or {})})


def ci(*commands):
    steps = "".join(f"    - run: {command}\n" for command in commands)
    return {".github/workflows/ci.yml": f"on: push\njobs:\n  test:\n    steps:\n{steps}"}


def built_on_install(dependency):
    return {
        "package.json": package(test="jest", build="tsc", prepare="npm run build"),
        "package-lock.json": json.dumps({"packages": {"node_modules/a": dependency}}),
    }


CASES = {
    "nothing": ({"notes.txt": "", ".travis.yml": "a: [b"}, None, None),
    "a build on install": (
        built_on_install({}),
        "npm run prepare && npm run test",
        "npm ci --ignore-scripts",
    ),
    "the same with a dependency's script": (
        built_on_install({"hasInstallScript": True}),
        "npm run test",
        "npm ci",
    ),
    "no tests in any language": (
        {
            "package.json": package(test='echo "Error: no test specified" && exit 1'),
            "Cargo.toml": "",
            "go.mod": "",
            "pyproject.toml": "not toml",
            "CMakeLists.txt": "# add_test(a)",
            "Makefile": "test:\n\t@echo none yet\n",
        },
        None,
        None,
    ),
    "cmake beside a makefile": (
        {
            "CMakeLists.txt": 'cmake_dependent_option(X_BUILD_TESTS\n "" OFF "A" OFF)\n'
            'option(X_CUDA_TESTS "" OFF)',
            "tests/CMakeLists.txt": "add_test(a a)",
            "Makefile": "test: demo\n",
        },
        f"cmake -S . -B build -DX_BUILD_TESTS=ON && {CTEST}",
        None,
    ),
    "meson, as its ci prefers": (
        {
            "CMakeLists.txt": "add_test(a a)",
            "meson.build": "test('a', a)",
            "meson_options.txt": "option('tests', type: 'boolean', value: false)",
            "build/release.sh": "",
            **ci("meson setup b"),
        },
        "meson setup build-tests -Dtests=true && meson test -C build-tests --print-errorlogs",
        None,
    ),
    "make": (
        {"Makefile": "all: a\ncheck: a\n\t./a\n", "a.c": ""},
        f"make -j {CORES} all && make -k check",
        None,
    ),
    "browser tests beside others, with their own server": (
        {
            "package.json": package(
                test="jest", test_ui="playwright test --ui", test_browser="playwright test"
            ),
            "playwright.config.ts": "webServer: {},\nuse: devices['Desktop Firefox']\n// webkit",
        },
        "npm run test && npm run test:browser",
        f"{NPM} && npx playwright install firefox",
    ),
    "browser tests with no script, on the machine's browser": (
        {"package.json": "{}", "pnpm-lock.yaml": "", "playwright.config.js": "executablePath: a"},
        "pnpm exec playwright test",
        "pnpm install --frozen-lockfile",
    ),
    "browser tests of a site that something else serves": (
        {
            "package.json": package(test="jest", e2e="playwright test"),
            "playwright.config.js": "baseURL: 'https://example.com'\n/* webServer: {} */",
        },
        "npm run test",
        NPM,
    ),
    "browser tests that ci does not run": (
        {
            "package.json": package(test="jest", e2e="playwright test"),
            "playwright.config.js": "webServer: {}",
            **ci("npm test"),
        },
        "npm run test",
        NPM,
    ),
    "cypress with its server": (
        {"package.json": package(e2e="start-server-and-test dev 3000 'cypress run'", dev="vite")},
        "npm run e2e",
        NPM,
    ),
    "cargo workspace": (
        {
            "Cargo.toml": "[workspace]",
            "a/src/lib.rs": "#[test]",
            ".gitignore": "/target\n",
            **ci("cargo test --all-features", "cargo test --all-features --features nightly"),
        },
        "cargo test --workspace --all-features --no-fail-fast",
        "cargo fetch",
    ),
    "go workspace": (
        {"go.work": "go 1.21\nuse (\n\t./a\n\t./b\n)\n", "a/a_test.go": ""},
        "go test ./a/... ./b/...",
        "go mod download",
    ),
    "maven": (
        {"pom.xml": "", "mvnw": "", "src/test/java/ATest.java": "", ".gitignore": "target/"},
        "./mvnw -B -q --fail-at-end test",
        None,
    ),
    "a build that ci runs first": (
        {
            "package.json": package(test="jest", build="tsc", lint="eslint .", deploy="x"),
            "pnpm-lock.yaml": "",
            **ci("pnpm install", "pnpm build", "pnpm lint", "pnpm test", "pnpm deploy"),
        },
        "pnpm run build && pnpm run lint && pnpm run test",
        "pnpm install --frozen-lockfile",
    ),
    "workspaces that import each other's build": (
        {
            "package.json": package({"workspaces": ["p/*"]}, build="tsc -b", test="vitest"),
            "p/a/package.json": '{"main": "lib/index.js"}',
            "yarn.lock": "",
        },
        "yarn run build && yarn run test --run",
        "yarn install --frozen-lockfile",
    ),
    "tests only in workspaces": (
        {"package.json": '{"workspaces": ["p/*"]}', "p/a/package.json": package(test="mocha")},
        "npm run test --workspaces --if-present",
        NPM,
    ),
    "tests of a build": (
        {"package.json": package(test="mocha", build="tsc"), "test/a.js": "require('../dist')"},
        "npm run build && npm run test",
        NPM,
    ),
    "another script than the one that watches": (
        {"package.json": package(test="jest --watch", test_ci="jest", typecheck="tsc")},
        "npm run typecheck && npm run test:ci",
        NPM,
    ),
    "scripts that are run by a pattern": (
        {"package.json": package(test="pnpm run /^test:/", test_types="tsc", test_a="jest")},
        "npm run test",
        NPM,
    ),
    "only a script that watches": (
        {"package.json": package(test="jest --watchAll -i")},
        "CI=true npx -c 'jest -i'",
        NPM,
    ),
    "a test script that only lints": (
        {"package.json": package(test="npm run lint", lint="eslint .", unit="node --test")},
        "npm run unit",
        NPM,
    ),
    "uv": (
        {
            "pyproject.toml": "[project.optional-dependencies]\ntest = ['pytest']",
            "uv.lock": "",
            "tests/test_a.py": "",
        },
        "uv run pytest -q",
        "uv sync --extra test",
    ),
    "a python package, with a site that ci does not test": (
        {
            "pyproject.toml": "[project]",
            "requirements/tests.txt": "pytest==8",
            "tests/test_a.py": "",
            ".gitignore": ".venv/",
            "package.json": package(test="jest"),
            **ci("tox"),
        },
        ".venv/bin/python -m pytest -q",
        f"{VENV} -e . -r requirements/tests.txt pytest",
    ),
    "unittest": (
        {"tests/test_a.py": "import unittest"},
        "python3 -m unittest discover -s tests",
        None,
    ),
    "two projects side by side": (
        {"api/go.mod": "", "api/a_test.go": "", "web app/package.json": package(test="jest")},
        "(cd api && go test ./...) && (cd 'web app' && npm run test)",
        f"(cd api && go mod download) && (cd 'web app' && {NPM})",
    ),
    "a script that ci runs": (
        {"run_tests.sh": "", **ci("sh run_tests.sh")},
        "sh run_tests.sh",
        None,
    ),
}


@pytest.mark.parametrize(("files", "check", "install"), CASES.values(), ids=CASES)
def test_the_suggested_check_runs_the_projects_tests(tmp_path, files, check, install):
    recipe = asyncio.run(suggested_recipe(Git(tmp_path), tree_of(tmp_path, files)))

    assert (recipe.check, recipe.install) == (check, install)


def test_what_is_no_install_stays_in_setup_and_a_report_is_named(tmp_path):
    files = {"a/Cargo.toml": "", "a/src/lib.rs": "#[test]", "b/meson.build": "test('a', a)"}

    recipe = asyncio.run(suggested_recipe(Git(tmp_path), tree_of(tmp_path, files)))

    assert recipe.install == "(cd a && cargo fetch)"
    assert recipe.setup == "(cd a && mkdir -p target && echo '*' > target/.gitignore)"
    assert recipe.check_report == "b/build/meson-logs/testlog.junit.xml"


def test_doctors_lines_are_those_of_init_and_can_be_pasted(project):
    script = package(test="node --test")
    project.commit({"package.json": script, "a.test.js": "", ".gitignore": "deps\nbuilt\n"})
    project.add_program("npm", '#!/bin/sh\n[ "$1" = install ] && touch deps; test -e deps\n')
    settings = project.path / "cyberine.toml"
    settings.unlink(missing_ok=True)
    project.cli("init")
    written = tomllib.loads(settings.read_text())
    settings.write_text(f'check = "npm run test"\nsetup = "{NPM} && touch built"\n')

    advice = project.json("doctor", "--quick", code=None)
    lines = [one["remedy"].partition("\n")[2] for one in advice if "\n" in (one["remedy"] or "")]
    settings.write_text("\n".join(['check = "npm run test"', *lines]))

    assert tomllib.loads(settings.read_text()) == written | {"setup": "touch built"}
    after = project.json("doctor", code=None)
    assert not {"install", "check_files", "ccache"} & {one["subject"] for one in after}
    assert after[-1]["detail"].startswith("passes")  # only after the install


def test_doctor_suggests_a_check_for_settings_that_have_none(project):
    settings = project.path / "cyberine.toml"
    settings.write_text('install = "true"\n')
    assert "No tests were found" in project.json("doctor", code=None)[-1]["remedy"]
    project.commit({"Makefile": "test:\n\t./run-tests\n"})
    project.add_program("make", "#!/bin/sh\n")

    lines = project.json("doctor", code=None)[-1]["remedy"].partition("\n")[2]
    settings.write_text(f"{lines}\n{settings.read_text()}")

    assert tomllib.loads(settings.read_text()) == {"check": "make -k test", "install": "true"}
    assert project.json("doctor", code=None)[-1]["detail"].startswith("passes")


def test_doctor_suggests_ccache_only_while_a_c_project_has_none(project, monkeypatch):
    async def subjects():
        advice = speed_advice(Git(project.path), commit, Settings(), builds_here=True)
        return [finding.subject async for finding in advice]

    commit = project.commit({"Makefile": "", "a.c": ""})
    (programs := project.root / "only").mkdir()
    (programs / "git").symlink_to(need("git"))
    monkeypatch.setenv("PATH", str(programs))

    assert asyncio.run(subjects()) == ["ccache"]
    (programs / "ccache").touch(0o755)
    assert asyncio.run(subjects()) == []


def test_a_cmake_project_goes_from_init_to_a_fix_without_its_build_directory(project):
    need("cmake")
    project.commit(
        {
            "CMakeLists.txt": "cmake_minimum_required(VERSION 3.20)\nproject(a NONE)\n"
            "enable_testing()\n"
            "add_test(NAME answer COMMAND grep 42 ${CMAKE_SOURCE_DIR}/answer)\n",
            "Makefile": "test:\n\tcat answer\n",
            "answer": "41\n",
        }
    )
    project.cli("init")
    project.git("add", "cyberine.toml")
    project.git("commit", "-qm", "Settings")
    check = tomllib.loads((project.path / "cyberine.toml").read_text())["check"]
    project.engine("a", f"echo 42 > answer; {check}")

    assert "ctest" in check
    assert project.run("--fleet=a")["merge"] == "merged"
    assert project.git("diff", "--name-only", "HEAD^") == "answer"
    assert project.git("status", "--porcelain", "--ignored") == ""


def test_doctor_counts_the_tests_and_shows_a_failure_in_full(project):
    def finding(check, tests):
        project.commit({"test_a.py": f"import unittest\nclass A(unittest.TestCase):\n{tests}\n"})
        project.configure(check=check, fleet=["a"])
        return project.json("doctor", code=None)[-1]

    project.engine("a", "echo 1 > x.txt")
    check = 'echo >> "$DESK/checks"; seq 9000; python3 -m unittest'
    unknown = finding("true", " pass")
    assert (unknown["status"], "not known to run any test" in unknown["detail"]) == ("note", True)
    empty = finding(check, " @unittest.skip('')\n def test_a(self): pass")
    assert (empty["status"], "runs no test" in empty["detail"]) == ("problem", True)

    red = finding(check, " def test_a(self): pass\n def test_b(self): self.fail('the cause')")
    assert red["status"] == "problem"
    assert "1 test passed, 1 failed" in red["detail"]
    assert re.search(r"failed: .*test_b: .*the cause", red["detail"])
    assert " 8000\n" in red["detail"]
    assert "\n1\n2\n" in Path(red["detail"].rpartition(" is in ")[2]).read_text()

    green = finding(check, " def test_a(self): pass\n def test_b(self): pass")
    assert (green["status"], "2 tests passed" in green["detail"]) == ("ok", True)
    (project.desk / "checks").unlink()
    assert project.run()["merge"] == "merged"
    assert (project.desk / "checks").read_text() == "\n"  # none at the start commit
