import subprocess

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from cyberined.runners.commands import ends_with_its_tests, infer_check_files, names_a_runner

SCRIPTS = {
    "lint": "eslint .",
    "build": "tsc",
    "test": "npm run lint && npm run build && npm run unit",
    "unit": "jest --ci --coverage src",
    "all": "vitest run",
    "postall": "eslint .",
    "loop": "npm run loop",
}


def test_which_checks_name_a_runner():
    runners = ("make", "npm test", "cd a && ./gradlew build", "uv run --with x python -m pytest")
    others = ("true", "grep pytest a", "test -e x", "sh check.sh --test", "node a.js --test", "")

    assert all(map(names_a_runner, (*runners, "cargo test", "A=b node --test", ".venv/bin/tox")))
    assert not any(map(names_a_runner, (*others, "python -m pip install pytest")))


def test_which_checks_end_with_their_tests():
    ending = ("ruff check . && pytest", "make && ctest", "npm test", "make all test", "mvn test")
    ending += ("cargo build && cargo test --no-fail-fast", "cd a && ./run-tests", "go test ./...")
    others = ("pytest; mypy", "npm run all", "pytest -x", "cargo test", "make test lint")
    others += ("mvn verify", "./run-tests && ./other", "pytest a && pytest b")

    assert [check for check in ending if not ends_with_its_tests(check, SCRIPTS)] == []
    assert [check for check in others if ends_with_its_tests(check, SCRIPTS)] == []


@pytest.mark.parametrize(
    ("check", "file", "calls"),
    [
        (
            "ruff check . && uv run --with pytest pytest -k 'a or b' -q tests --cov src && mypy",
            "t/a b.py",
            "uv|run|--with|pytest|pytest|-k|a or b|-q|--cov|src|--no-cov|t/a b.py|",
        ),
        ("make\npython -m unittest -v a.b", "a.py", "make||python|-m|unittest|-v|a.py|"),
        ("npm test", "a.ts", "npm|run|build|jest|--ci|--coverage=false|--runTestsByPath|a.ts|"),
        ("npm run all", "a.ts", "vitest|run|a.ts|--coverage.enabled=false|"),
        ("node --import tsx --test 't/*.ts'", "a.ts", "node|--import|tsx|--test|a.ts|"),
        ("go test -race -count 1 ./...", "a_test.go", "go|test|-race|-count|1|.|"),
        (
            "cargo test --all-targets -- -q",
            "tests/a.rs",
            "cargo|test|--no-fail-fast|--test|a|--|-q|",
        ),
        ("cargo test", "tests/common/mod.rs", "cargo|test|"),
        ("mvn -q test", "src/test/java/p/ATest.java", "mvn|-q|test|-Dtest=p.ATest,p.ATest$*|"),
    ],
)
def test_the_inferred_command_runs_only_the_files(tmp_path, check, file, calls):
    for name in ("uv", "make", "python", "npm", "jest", "vitest", "node", "go", "cargo", "mvn"):
        (tmp_path / name).write_text(f"#!/bin/sh\nprintf '{name}|'; printf '%s|' \"$@\"")
        (tmp_path / name).chmod(0o755)
    runner = infer_check_files(check, SCRIPTS)

    argv, env = ["sh", "-c", runner.command, "sh", file], {"PATH": f"{tmp_path}:/usr/bin:/bin"}
    assert subprocess.check_output(argv, env=env, text=True) == calls
    assert file.endswith(runner.suffixes)


def test_in_doubt_nothing_is_inferred():
    checks = ("make test", "tox", "cd a && pytest", "pytest | tee log", "pytest --unknown word")
    checks += ("pytest $ARGS", "pytest && npm test", "cargo test name", "npm run loop", "ctest")

    assert [check for check in checks if infer_check_files(check, SCRIPTS)] == []


WORDS = "pytest python -m unittest discover -s npm run test loop cargo go mvn make node --test"


@settings(max_examples=150)
@given(
    st.lists(st.sampled_from([*WORDS.split(), "verify", "--", "A=b", "&&", ";", "'", "\n", "''"]))
)
def test_any_check_gets_an_answer(words):
    check = " ".join(words)

    ends_with_its_tests(check, SCRIPTS)
    assert infer_check_files(check, SCRIPTS) is None or names_a_runner(check)
