"""What can be told about a check's test runner from the command alone."""

from collections.abc import Mapping
from pathlib import PurePosixPath
from typing import NamedTuple

from cyberined.model.shell_scripts import simple_commands


class FileRunner(NamedTuple):
    command: str
    """Runs only the test files that are its arguments, each given from the repository's top."""
    suffixes: tuple[str, ...]
    """Of the files that it can run."""


def names_a_runner(check: str) -> bool:
    """Say whether the check plainly starts a test runner, or a build tool that will."""
    words = (word for command in simple_commands(check) for word in command)
    return any(PurePosixPath(word).name in ("pytest", "unittest") for word in words)


def ends_with_its_tests(check: str, scripts: Mapping[str, str]) -> bool:
    """Say whether no further command is known to follow the tests, which a failure would skip."""
    commands = [" ".join(words) for words in simple_commands(check) if words]
    return not any(map(names_a_runner, commands[:-1]))


def infer_check_files(check: str, scripts: Mapping[str, str]) -> FileRunner | None:
    """Find how to run single test files. `scripts` are those of the top package.json."""
    commands = [words for words in simple_commands(check) if words]
    is_pytest = len(commands) == 1 and commands[0][-2:] == ["pytest", "-q"]
    return FileRunner(f'{check} "$@"', (".py",)) if is_pytest else None
