"""Suggesting an `install` from a `setup` command, and a `check_files` from a check.

Both only save time, and the user reads them before they apply. In doubt, there is no answer.
"""

import re
from collections.abc import Mapping, Sequence
from fnmatch import fnmatchcase
from pathlib import PurePosixPath
from typing import NamedTuple

from cyberined.config.recipes.node import is_build_that_tests_ignore
from cyberined.config.recipes.project import Project, chain
from cyberined.config.shell_parser import Step, simple_commands, steps, unquoted

_INSTALLER = re.compile(
    r"((npm|pnpm|bun) (ci|i|install)|yarn( install|$|(?= -))|uv (sync|venv)|virtualenv|pdm sync"
    r"|(poetry|pdm|bundle|composer) install|pipenv (install|sync)|mix deps\.get|dotnet restore"
    r"|cargo fetch|go mod download|python[\d.]* -m venv|(uv |python[\d.]* -m )?pip3? install)( |$)"
)
_CHANGES_THE_SHELL = re.compile(r"(cd|export|source|\.|set|unset|umask) .*|(\w+=\S* ?)+")
_ASSIGNMENTS = re.compile(r"^(\w+=\S* )+")
_IGNORING = re.compile(r"mkdir -p (\S+) && echo '\*' > \1/\.gitignore")

_LINTER = re.compile(
    r"(^| )(ruff|mypy|pyright|flake8|pylint|black|isort|eslint|prettier|biome|oxlint|xo|standard"
    r"|golangci-lint|ts(c|go) .*--noEmit|cargo (clippy|fmt)|go vet"
    r"|(make|run|pnpm|yarn) (lint|type-?check|check[:-]types|test:types))( |$)"
)
_LAUNCHER = (
    r"(\w+=\S* |(env|cross-env|npx|npm exec|(pnpm|yarn)( exec)?|(c8|nyc)( -\S+)*) "
    r"|(poetry|pdm|pipenv) run "
    r"|uv run( --(with|group|extra) \S+| -\S+)* |(python[\d.]*|coverage run) -m )*"
)
_SCRIPT_CALL = re.compile(r"(CI=true )?(npm|pnpm|yarn|bun(?= run))( run)? ([\w:-]+)( --)?( .+)?")
_MAX_SCRIPT_DEPTH = 4
_TAKES_NO_VALUE = re.compile(
    r"-[qvsxi]+|-r[a-zA-Z]+|-(race|short|cover)|--no-.*|.*=.*"
    r"|--(quiet|verbose|ci|run|test|coverage|recursive|runInBand|exit)"
)
_IS_TEST = re.compile(r"(?i)test|spec")


class _Runner(NamedTuple):
    files: str
    """An extended regular expression for the files that the runner can run singly."""
    command: str
    """The command for the files in "$@". `{}` stands for the check's command, less its paths."""
    refuses_others: bool = False
    """Whether the runner runs no test for another kind of file, so that the whole check runs."""


def _each(replacement: str) -> str:
    """Return shell text that replaces each argument, `$file`, with the given words."""
    return f'for file; do shift; set -- "$@" {replacement}; done && '


_SCRIPTS = r".*\.[cm]?[jt]sx?"
_JAVA = r"src/test/(java|kotlin)/.*Tests?\.(java|kt)"
_CLASSES = _each('"$(echo "${file#src/test/*/}" | sed \'s/[.][a-z]*$//; s,/,.,g\')"')
# Coverage is turned off, as a part of the suite does not reach what is required of the whole.
_RUNNERS = {
    "pytest": _Runner(r".*\.py", '{} "$@"', refuses_others=True),
    "unittest": _Runner(r".*\.py", '{} "$@"'),
    "jest": _Runner(_SCRIPTS, '{} --coverage=false --runTestsByPath "$@"', refuses_others=True),
    "vitest": _Runner(_SCRIPTS, '{} --coverage.enabled=false "$@"', refuses_others=True),
    "mocha": _Runner(_SCRIPTS, '{} "$@"'),
    "node": _Runner(_SCRIPTS, '{} "$@"'),
    "go": _Runner(r".*_test\.go", _each('"./$(dirname "$file")"') + '{} "$@"'),
    "cargo": _Runner(r"tests/[^/]+\.rs", _each('--test "$(basename "$file" .rs)"') + '{} "$@"'),
    # A pattern with a dollar sign is for the nested classes.
    "mvn": _Runner(_JAVA, _CLASSES + """{} "-Dtest=$(printf '%s,' "$@")$(printf '%s$*,' "$@")\""""),
    "gradle": _Runner(_JAVA, _CLASSES + _each('--tests "$file" --tests "$file\\$*"') + '{} "$@"'),
}
_RUNNER_CALL = re.compile(
    _LAUNCHER + r"(?=(?P<program>mvn|gradle|\w+))"
    r"(pytest|unittest|jest|mocha|vitest( run)?|(go|cargo) test"
    r"|(mvn|gradle)w?( -\S+| clean)* test|node( --import \S+| -\S+)* --test)(?= |$)"
)
# With `spec` in its settings, mocha would run those files too. So all others are ignored.
_MOCHA_WITH_SPEC = _Runner(
    r"[A-Za-z0-9_./-]+\.[cm]?[jt]sx?", """{} --ignore "!{$(printf '%s,' "$@")}" "$@\""""
)
_CMAKE_BUILD = re.compile(r"cmake --build \S+( (--parallel|-j ?|--config) ?(\w+|\"?\$\(.*\)\"?)?)*")
_CTEST_CALL = re.compile(
    r"ctest( (--test-dir|-C|-j|--parallel|--timeout) [\w./-]+| -j\d+| --output-on-failure"
    r"| --no-tests=error)+"
)
_CTEST_FILES = r"(.*/)?[A-Za-z0-9_-]+\.(c|cc|cpp|cxx)"
_CTEST = """\
names=$(printf '%s\\n' "$@" | sed 's,.*/,,; s/[.].*//') &&
  only="^($(echo $names | tr ' ' '|'))\\$" &&
  # Each file needs a test and a target of its name, and that target must compile it.
  if {ctest} -N -R "$only" 2>&1 | grep -x "Total Tests: $#" >/dev/null &&
    {build} --target $names &&
    (cd {directory} && for file; do name=$(basename "${{file%.*}}") &&
      find . -name "$name.*.o" | sed -n "s,CMakeFiles/$name[.]dir/,,p" |
        grep -Fx "./$file.o" >/dev/null || exit 1; done)
  then {ctest} -R "$only"
  else {build} && {ctest}
  fi"""
_SELECTS_OTHERWISE = re.compile(
    r"--|--(pyargs|watch.*|shard|changed.*|root|dir|package|manifest-path|lib|doc|bins?|tests)"
    r"|-C|-args|-Dtest|--test"
)


def split_setup(setup: str) -> tuple[str, str | None] | None:
    """Return the commands at the start that install dependencies, and the setup that is left."""
    # A virtualenv is ignored by whatever makes it, but a build directory is no part of an install.
    ignoring = [found[0] for found in _IGNORING.finditer(setup)]
    found = steps(setup)
    leading: list[Step] = []
    for step in found:
        is_ignoring = any(step.text in one.split(" && ") for one in ignoring)
        if not (installs(step) or is_ignoring or _changes_the_shell(step)):
            break
        leading.append(step)
    while leading and not installs(leading[-1]):
        leading.pop()
    if not leading:
        return None
    later = [text for one in ignoring if "venv" not in one for text in one.split(" && ")]
    rest = [step.text for step in leading if step.text in later or _changes_the_shell(step)]
    rest += [step.text for step in found[len(leading) :]]
    is_needed = len(found) > len(leading) or any(step.text in later for step in leading)
    install = " && ".join(step.text for step in leading if step.text not in later)
    return install, chain(*rest) if is_needed else None


def installs(step: Step) -> bool:
    if step.text.startswith("(") and step.text.endswith(")"):
        return (parts := split_setup(step.text[1:-1])) is not None and parts[1] is None
    commands = list(simple_commands(step.text))
    return len(commands) == 1 and bool(_INSTALLER.match(_ASSIGNMENTS.sub("", _names(commands[0]))))


def _changes_the_shell(step: Step) -> bool:
    return bool(step.words and _CHANGES_THE_SHELL.fullmatch(" ".join(step.words)))


def is_linter(step: Step) -> bool:
    return bool(_LINTER.search(_names(step.words))) and not installs(step)


def _names(words: Sequence[str]) -> str:
    """Join words for matching, each as one word, and `.venv/bin/pip` as `pip`."""
    names = (word if "=" in word else PurePosixPath(word).name or word for word in words)
    return " ".join(re.sub(r"\s", "_", name) or "_" for name in names)


async def check_files_for(project: Project, check: str) -> str | None:
    """Return a command that runs the test files in "$@" as the check does."""
    written = steps(check)
    found = _expanded(written, await project.scripts())
    calls = [
        (at, call)
        for at, one in enumerate(found)
        if (call := _RUNNER_CALL.match(_names(one.words)) or _CTEST_CALL.fullmatch(one.text))
    ]
    has_no_binaries = ".yarnrc.yml" in project.files and not await project.grep(
        "node-modules", ".yarnrc.yml"
    )
    if (
        len(calls) != 1
        or (found != written and has_no_binaries)
        or any(re.search(r"^(cd|pushd|set) |\$(\{?npm_|[@*\d])", step.text) for step in found)
    ):
        return None
    ((at, call),) = calls
    before = [
        step.text
        for step in found[:at]
        if not (is_linter(step) or await is_build_that_tests_ignore(project, step.text))
    ]
    if call.re is _CTEST_CALL:
        if not (before and _CMAKE_BUILD.fullmatch(before[-1]) and await _has_targets(project)):
            return None
        build = before.pop()
        by_target = _CTEST.format(build=build, directory=build.split()[2], ctest=call[0])
        runner = _Runner(_CTEST_FILES, by_target)
    elif of_files := await _for_files(project, found[at].words, call):
        runner = of_files
    else:
        return None
    if found != written:  # as the package manager does for a script
        before.insert(0, 'export PATH="$PWD/node_modules/.bin:$PATH"')
    command = " && ".join([*before, runner.command])
    if runner.refuses_others and all(map(is_linter, found[at + 1 :])):
        return command
    whole = " && ".join(step.text for step in written)
    return (
        f"if printf '%s\\n' \"$@\" | grep -Evx '{runner.files}' >/dev/null; then\n"
        f"  {whole}\nelse\n  {command}\nfi"
    )


def _expanded(found: list[Step], scripts: Mapping[str, str], depth: int = 0) -> list[Step]:
    """Put the steps of each script of package.json that runs tests in the place of its call."""
    result = []
    for step in found:
        call, inner = _SCRIPT_CALL.fullmatch(" ".join(step.words)), []
        if call and (name := call[4]) in scripts and depth < _MAX_SCRIPT_DEPTH:
            lines = (call[1] and "export CI=true", scripts.get(f"pre{name}"))
            inner = steps(chain(*lines, scripts[name] + (call[6] or "")) or "")
            inner = _expanded(inner, scripts, depth + 1)
        result += inner if any(_RUNNER_CALL.match(_names(one.words)) for one in inner) else [step]
    return result


async def _for_files(project: Project, words: list[str], call: re.Match[str]) -> _Runner | None:
    """Adapt the check's call of a runner to single files. Return None if that is in doubt."""
    program, end = call["program"], len(call[0].split())
    start, arguments = " ".join(words[:end]), words[end:]
    start = re.sub(r"\b(c8|nyc)( -\S+)* ", "", start)
    runner = _RUNNERS[program]
    if any(_SELECTS_OTHERWISE.fullmatch(word.partition("=")[0]) for word in arguments):
        return None
    configured = await _mocha_settings(project) if program == "mocha" else ""
    loads_types = re.search(r"tsx|ts-node|-types", " ".join([*words, configured]))
    if re.search(r"\bspec[\"']?\s*:", configured):
        runner = _MOCHA_WITH_SPEC
    if program in ("node", "mocha") and not loads_types:
        runner = runner._replace(files=runner.files.replace("[jt]sx?", "js"))
    discovery = re.fullmatch(r"discover (?:-s )?(\w[\w/-]*?)/?((?: -[vqb])*)", " ".join(arguments))
    if program == "unittest" and discovery:
        # Discovery decides what is on the import path, so it stays. Status 5 means no tests.
        each = f'{start} discover -s {discovery[1]}{discovery[2]} -p "${{file##*/}}"'
        loop = f'for file; do {each} || [ $? = 5 ] || failed=1; done; exit "$failed"'
        return _Runner(rf"{discovery[1]}/.*\.py", f"{{ failed=0; {loop}; }}")
    options = _without_paths(arguments, project)
    if options is None or not project.matching(runner.files):
        return None
    if program == "unittest" and any(not re.fullmatch("-[vqb]", word) for word in arguments):
        return None
    if program == "cargo" and "-p" in options:
        return None
    options = [word for word in options if word not in ("--coverage", "--all-targets")]
    settings = ("pyproject.toml", "setup.cfg", "tox.ini", "pytest.ini")
    if program == "pytest" and (
        "--cov" in "".join(options) or await project.grep(r"^ *(addopts.*|[\"']?)--cov", *settings)
    ):
        options.append("--no-cov")
    return runner._replace(command=runner.command.replace("{}", " ".join([start, *options])))


async def _has_targets(project: Project) -> bool:
    """Say whether several test files seem to have a CMake target of their own name."""
    tests = filter(_IS_TEST.search, project.matching(_CTEST_FILES))
    words = await project.grep("[[:alnum:]_.-]+", "**/CMakeLists.txt")
    return len({PurePosixPath(path).stem for path in tests}.intersection(words)) > 1


async def _mocha_settings(project: Project) -> str:
    texts = [await project.text(path) for path in project.matching(r"\.mocharc\.\w+")]
    return " ".join(
        [*texts, *re.findall(r'"mocha"\s*:\s*\{[^}]*', await project.text("package.json"))]
    )


def _without_paths(arguments: list[str], project: Project) -> list[str] | None:
    """Drop the arguments that name the project's tests. Return None if one is in doubt."""
    tests, kept = [path for path in project.files if _IS_TEST.search(path)], []
    for previous, word in zip(["", *arguments], arguments, strict=False):
        path = str(PurePosixPath(unquoted(word).removesuffix("..."))).replace("**/", "*")
        holds_tests = path == "." or any(fnmatchcase(one, f"{path}/*") for one in tests)
        is_test = any(fnmatchcase(one, path) for one in tests)
        may_be_value = previous.startswith("-") and not _TAKES_NO_VALUE.fullmatch(previous)
        if word.startswith("-") or (may_be_value and not holds_tests and "*" not in path):
            kept.append(word)
        elif may_be_value or not (holds_tests or is_test):
            return None
    return kept
