"""Which files decide what the check checks. An agent could pass the check by editing them."""

import re
from collections.abc import Iterator
from fnmatch import fnmatchcase
from pathlib import PurePosixPath

from cyberined.model.shell import simple_commands
from cyberined.text import literal

_TEST_FOLDERS = (
    *("test", "tests", "testing", "spec", "specs", "testdata", "e2e"),
    *("__tests__", "__snapshots__", "__mocks__"),
)
_TEST_FILES = (
    *("test_*", "test-*", "test.*", "tests.*", "*_test.*", "*_tests.*", "*-test.*", "*.test.*"),
    *("*.spec.*", "*_spec.*", "*Test.*", "*Tests.*", "*.bats", "*.t"),
)
_RUNNER_FILES = (
    *("conftest.py", "pytest.ini", ".pytest.ini", "pytest.toml", ".pytest.toml", "tox.ini"),
    *("noxfile.py", "sitecustomize.py", "usercustomize.py", ".coveragerc"),
    *("mypy.ini", ".mypy.ini", "ruff.toml", ".ruff.toml"),
    *("jest.config.*", "jest.setup.*", "vitest.config.*", "vitest.workspace.*", "vitest.setup.*"),
    *(".mocharc*", "karma.conf.*", "playwright.config.*", "cypress.config.*", "ava.config.*"),
    *("tsconfig*.json", ".npmrc", ".rspec", "phpunit.xml*", "nextest.toml"),
)
# `python -m pytest` would run one of these in place of the real runner.
_SHADOWS = ("pytest.py", "pytest/**", "unittest.py", "unittest/**", ".cargo/config*")
_TASK_RUNNERS = {
    "make": ("Makefile", "makefile", "GNUmakefile"),
    "just": ("justfile", "Justfile", ".justfile"),
    "rake": ("Rakefile",),
    "task": ("Taskfile.y*ml",),
}
_INTERPRETER = re.compile(
    r"(ba|da|z)?sh|python[\d.]*|node|deno|bun|tsx|ruby|perl|php|source|\.|run|env|exec"
)
_CHECKING_NAME = re.compile(
    r"check|(?<![a-z])((run|self|unit)?test|spec|verif|validat|lint|gate\b|ci\b)"
)
_PRODUCT_NAMES = frozenset({"app", "main", "index", "cli", "server"})


def default_guard(check: str) -> tuple[str, ...]:
    return (
        *(f"**/{folder}/**" for folder in _TEST_FOLDERS),
        *(f"**/{name}" for name in (*_TEST_FILES, *_RUNNER_FILES)),
        *_SHADOWS,
        *named_by(check),
    )


def is_plain_test(path: str) -> bool:
    name = PurePosixPath(path).name
    return any(fnmatchcase(name, pattern) for pattern in _TEST_FILES)


def named_task_files(program: str) -> list[str]:
    """Return globs of the files that a task runner such as `make` reads."""
    return [f"**/{name}" for name in _TASK_RUNNERS.get(program, ())]


def runs_its_argument(program: str) -> bool:
    return bool(_INTERPRETER.fullmatch(program))


def named_by(check: str, *, by_name_alone: bool = False) -> Iterator[str]:
    """The scripts that a command runs, unless they look like the product testing itself."""
    for words in simple_commands(check):
        while words and re.match(r"\w+=", words[0]):
            words = words[1:]
        for at, word in enumerate(words):
            yield from named_task_files(word)
            before = [PurePosixPath(other).name for other in words[:at] if other[:1] != "-"]
            is_run = "/" in word if not before else runs_its_argument(before[-1])
            script = PurePosixPath(word)
            if not is_run or word[:1] in "-/" or ".." in script.parts or not script.name:
                continue
            is_glue = script.suffix in ("", ".sh") and script.stem not in _PRODUCT_NAMES
            stands_alone = is_glue and at == len(words) - 1
            is_module = words[at - 1 : at] == ["-m"]
            if _CHECKING_NAME.search(word.lower()) or (
                stands_alone and not is_module and not by_name_alone
            ):
                name = literal(str(script))
                # At any depth, as the command may change folder first.
                yield f"**/{name.replace('.', '/')}.py" if is_module else f"**/{name}"
