"""The lines that `init` and `doctor` derive from commands do what those commands do, in bash."""

import asyncio
import json
import random
import subprocess
import tomllib

import pytest

from cyberined.config.recipes import setting_line
from cyberined.config.recipes.from_commands import check_files_for, split_setup
from cyberined.config.recipes.project import Project
from cyberined.config.shell_parser import simple_commands
from cyberined.git.command import Git
from tests.trees import tree_of

SCRIPTS = {
    "lint": "eslint .",
    "build": "tsc",
    "test": "npm run lint && npm run build && npm run unit",
    "unit": "jest --ci --coverage tests",
    "all": "vitest run",
    "types": "c8 --reporter=lcov mocha -r ts-node/register tests/**/*.ts",
    "loop": "npm run loop",
}
JAVA = "src/test/java/p/ATest.java"
TESTS = ("tests/test_a.py", "tests/a.ts", "tests/a.js", "tests/a.rs", "a_test.go", JAVA)
PROGRAMS = "uv make python pytest npm pnpm jest vitest mocha node go cargo mvn gradle pip ruff"
VENV = "mkdir -p .venv && echo '*' > .venv/.gitignore && python3 -m venv .venv"
TARGET = "mkdir -p target && echo '*' > target/.gitignore"


@pytest.fixture
def check_files(tmp_path):
    files = dict.fromkeys(TESTS, "") | {"package.json": json.dumps({"scripts": SCRIPTS})}
    with asyncio.Runner() as runner:
        project = runner.run(Project.read(Git(tmp_path), tree_of(tmp_path, files)))
        yield lambda check: runner.run(check_files_for(project, check))


@pytest.fixture
def calls(tmp_path):
    """Run a script in which each program only reports its call. None if the script fails."""
    (tmp_path / "a").mkdir()
    report = 'printf "%s|" "$FUNCNAME" "$@" ${V:+"V=$V"} ${OLDPWD:+"in $PWD"} >&3; echo >&3'
    stubs = "".join(f"{name}() {{ {report}; }}\n" for name in PROGRAMS.split())

    def run(script, *files):
        argv = ["bash", "-e", "-c", f"exec 3>&1 >/dev/null\n{stubs}{script}", "bash", *files]
        env = {"PATH": "/usr/bin:/bin"}
        done = subprocess.run(argv, cwd=tmp_path, env=env, capture_output=True, text=True, input="")
        return None if done.returncode or done.stderr else done.stdout.splitlines()

    return run


@pytest.mark.parametrize(
    ("check", "file", "expected"),
    [
        (
            "ruff check . && uv run --with pytest pytest -k 'a or b' -q tests --cov lib && ruff .",
            "t/a b.py",
            "uv|run|--with|pytest|pytest|-k|a or b|-q|--cov|lib|--no-cov|t/a b.py|",
        ),
        ("make  # first\npython -m unittest -v", "a.py", "make|python|-m|unittest|-v|a.py|"),
        (
            "python -m unittest discover -s tests",
            "tests/test_a.py",
            "python|-m|unittest|discover|-s|tests|-p|test_a.py|",
        ),
        ("npm test", "a.ts", "npm|run|build|jest|--ci|--coverage=false|--runTestsByPath|a.ts|"),
        ("npm run all", "a.ts", "vitest|run|--coverage.enabled=false|a.ts|"),
        ("pnpm lint && pnpm vitest run", "a.ts", "pnpm|vitest|run|--coverage.enabled=false|a.ts|"),
        ("npm run types", "a.ts", "mocha|-r|ts-node/register|a.ts|"),
        ("node --import tsx --test 'tests/*.ts'", "a.ts", "node|--import|tsx|--test|a.ts|"),
        ("node --test", "a.ts", "node|--test|"),
        ("pytest && make other", "a.js", "pytest|make|other|"),
        ("go test -race -count 1 ./...", "p/a_test.go", "go|test|-race|-count|1|./p|"),
        ("cargo test --all-targets -F x", "tests/a.rs", "cargo|test|-F|x|--test|a|"),
        ("cargo test", "tests/common/mod.rs", "cargo|test|"),
        ("mvn -q test", JAVA, "mvn|-q|test|-Dtest=p.ATest,p.ATest$*,|"),
        (
            "gradle test --continue",
            JAVA,
            "gradle|test|--continue|--tests|p.ATest|--tests|p.ATest$*|",
        ),
    ],
)
def test_check_files_runs_only_the_files_or_else_all(check_files, calls, check, file, expected):
    assert "".join(calls(check_files(check), file)) == expected


def test_coverage_that_the_projects_settings_require_is_turned_off(tmp_path):
    files = {"test_a.py": "", "pytest.ini": "[pytest]\naddopts = --cov --cov-fail-under=90"}
    project = asyncio.run(Project.read(Git(tmp_path), tree_of(tmp_path, files)))

    assert asyncio.run(check_files_for(project, "pytest")) == 'pytest --no-cov "$@"'


@pytest.mark.parametrize(("imported", "builds"), [("../src/a", False), ("../dist/a", True)])
def test_a_few_files_go_without_the_build_only_if_no_test_loads_it(tmp_path, imported, builds):
    files = {
        "package.json": json.dumps({"scripts": {"build": "tsc", "prepare": "npm run build"}}),
        "package-lock.json": json.dumps({"packages": {"node_modules/a": {}}}),
        "test/a.test.js": f"require('{imported}')",
    }
    project = asyncio.run(Project.read(Git(tmp_path), tree_of(tmp_path, files)))

    command = asyncio.run(check_files_for(project, "npm run prepare && npx jest"))

    assert command.startswith("npm run prepare && npx jest" if builds else "npx jest")


def test_in_doubt_there_is_no_check_files(check_files):
    checks = ("make test", "tox", "cd a && pytest", "pytest | tee log", "pytest --unknown tests")
    checks += ("pytest $ARGS", "pytest && npm test", "cargo test name", "npm run loop", "ctest")
    checks += ("./gradlew :lib.core:test", "pip install pytest", "pytest || true", "mvn verify")

    assert [check for check in checks if check_files(check)] == []


@pytest.mark.parametrize(
    ("setup", "parts"),
    [
        ("npm ci", ("npm ci", None)),
        ("npm ci  # exactly\nnpm run build | tail", ("npm ci", "npm run build | tail")),
        ("yarn && yarn build", ("yarn", "yarn build")),
        (f"{VENV} && .venv/bin/pip install -q -e '.[test]' pytest", ...),
        ("(cd api && go mod download) && (cd 'web app' && npm install)", ...),
        (f"{TARGET} && cargo fetch", ("cargo fetch", TARGET)),
        ("cd a && uv sync && make", ("cd a && uv sync", "cd a && make")),
        (TARGET, None),
        ("./start-database && npm ci", None),
        ("npm ci || npm install", None),
        ("npm ci && cat <<END\nmake\nEND", None),
    ],
)
def test_the_install_is_taken_out_of_a_setup(setup, parts):
    assert split_setup(setup) == ((setup, None) if parts is ... else parts)


COMMANDS = (
    *("npm ci", "uv sync", "pip install -r 'a && b'", "(cd a && npm ci)", "make", "export V=1"),
    *("cd a", "V=2 npm install", "pytest -q tests", "npm test", "cargo test", "gradle :a.b:test"),
)
NOISE = (
    *("'", '"', "''", "\\", "\\\n", "#", "# a && b", "(", ")", "$(", "${", "`", "{", "}", "<<E"),
    *("> log", "2>&1", "--", "-k", "test", "discover", "if", "é\U0001f600", "\r", "\t", "$V", "."),
)


def test_advice_on_random_shell_text_keeps_its_meaning(check_files, calls):
    rng, compared = random.Random(1), [0, 0]
    for _ in range(400):
        words = []
        for _ in range(rng.randint(1, 4)):
            words += [rng.choice(COMMANDS), *rng.choices(NOISE, k=rng.choice((0, 0, 0, 1, 2)))]
            words.append(rng.choice(["&&"] * 8 + ["\n"] * 4 + [";", "||", ""]))
        text = " ".join(words[:-1])

        assert all(simple_commands(text))
        assert tomllib.loads(setting_line("a", text))["a"].strip() == text.strip()
        if (parts := split_setup(text)) and (whole := calls(text)) is not None:
            assert [call for part in parts for call in calls(part or "")] == whole, text
            compared[0] += 1
        if (command := check_files(text)) and (whole := calls(text)) is not None:
            alone = calls(command, "x.py")
            assert alone == whole or "|x.py|" in alone[-1], text
            compared[1] += 1
    assert min(compared) > 25
