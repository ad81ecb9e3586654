"""What can be told about a check's test runner from the command alone."""

import re
import shlex
from collections.abc import Iterator, Mapping, Sequence
from pathlib import PurePosixPath
from typing import NamedTuple

from cyberined.model.shell_scripts import simple_commands
from cyberined.runners.options import own_options

_RUNNERS = frozenset(
    {"pytest", "py.test", "unittest", "tox", "nox", "jest", "vitest", "ctest", "react-scripts"}
    | {"mocha"}
)
_PACKAGE_MANAGERS = frozenset({"npm", "pnpm", "yarn", "bun"})
_BUILD_TOOLS = _PACKAGE_MANAGERS | {
    *("make", "gmake", "just", "task", "ninja", "cmake", "cargo", "go", "mvn", "mvnw", "gradle"),
    *("gradlew", "hatch", "pdm", "poe", "turbo", "nx", "lerna", "manage.py"),
}
_LAUNCHERS = _PACKAGE_MANAGERS | {
    *("uv", "uvx", "poetry", "pdm", "pipenv", "hatch", "pixi", "rye", "conda", "micromamba"),
    *("coverage", "npx", "bunx", "node", "tsx", "c8", "nyc", "cross-env", "dotenv"),
    *("env", "exec", "nice", "time", "timeout", "xvfb-run"),
}
_PYTHON = re.compile(r"(python|pypy)[\d.]*")
_ASSIGNMENT = re.compile(r"[A-Za-z_]\w*=")
_TEST_TARGET = re.compile(r"(.*[:_-])?(tests?|check|verify)([:_-].*)?|t")
_LINTER = re.compile(
    r"(^| )(ruff|mypy|pyright|flake8|pylint|black|isort|pre-commit|eslint|prettier|biome|oxlint|xo"
    r"|golangci-lint|staticcheck|gofmt|tsc .*--noEmit|cargo (clippy|fmt)|go vet"
    r"|(make|run|yarn|pnpm) (lint|typecheck))( |$)"
)
_STOPS_EARLY = re.compile(
    r"-[a-z]*x[qsv]*|--(exitfirst|maxfail|stepwise|sw|bail|fail-?fast|stop-on-failure)(=.*)?"
    r"|-[bf]|-failfast"
)
_WORD = re.compile(r"""(?:[^\s'"\\;&|<>()`]|\\[^\n]|'[^']*'|"(?:[^"\\`]|\\.)*")+""")
_TOKEN = re.compile(rf"2>&1|&&|\n|\\\n|{_WORD.pattern}|\S")
_MAX_SCRIPT_DEPTH = 4
_JAVASCRIPT = (".js", ".mjs", ".cjs")
_TYPESCRIPT = (".ts", ".mts", ".cts", ".tsx", ".jsx")


class FileRunner(NamedTuple):
    command: str
    """Runs only the test files that are its arguments, each given from the repository's top."""
    suffixes: tuple[str, ...]
    """Of the files that it can run."""


class _Call(NamedTuple):
    """A command's words, split after the program that its launchers start."""

    start: Sequence[str]
    program: str
    arguments: Sequence[str]

    @property
    def runs_tests(self) -> bool:
        if self.program in _BUILD_TOOLS and self.program not in ("cargo", "go"):
            return any(map(_TEST_TARGET.fullmatch, self.arguments))
        if self.program in ("cargo", "go"):
            return not {"test", "t", "nextest"}.isdisjoint(self.arguments[:3])
        if self.program in ("node", "tsx") and "--test" in self.arguments:
            before = self.arguments[: self.arguments.index("--test")]
            return (
                own_options("node", before) == before
            )  # after a script's name, it is the script's
        return self.program in _RUNNERS


def names_a_runner(check: str) -> bool:
    """Say whether the check plainly starts a test runner, or a build tool that will."""
    calls = map(_call, simple_commands(check))
    return any(call.program in _BUILD_TOOLS or call.runs_tests for call in calls)


def ends_with_its_tests(check: str, scripts: Mapping[str, str]) -> bool:
    """Say whether nothing is known to follow a failing test that the failure would skip.

    That may be a further command, or the other tests of a runner that stops at a failure.
    """
    calls = [_call(words) for words in _all_commands(check, scripts)]
    calls = [call for call in calls if call.program not in ("", "cd", "export", ".", "source")]
    first = next((at for at, call in enumerate(calls) if call.runs_tests), None)
    if first is None:  # a runner that is not known: it is the last only if the rest are linters
        return all(_is_linter([*call.start, *call.arguments]) for call in calls[:-1])
    _, program, arguments = calls[first]
    if program == "cargo" and "--no-fail-fast" not in arguments:
        return False
    if program in ("make", "gmake", "just", "mvn", "mvnw", "gradle", "gradlew"):
        targets = [word for word in arguments if re.fullmatch(r"[a-z:][\w:-]*", word)]
        is_last = [word for word in targets if _TEST_TARGET.fullmatch(word)] == targets[-1:]
        has_phases = program not in ("make", "gmake", "just") and not targets[-1].endswith("test")
        return first == len(calls) - 1 and is_last and not has_phases
    return first == len(calls) - 1 and not any(map(_STOPS_EARLY.fullmatch, arguments))


def infer_check_files(check: str, scripts: Mapping[str, str]) -> FileRunner | None:
    """Find how to run single test files. `scripts` are those of the top package.json."""
    chain = _chain(check)
    commands = chain and _with_test_scripts(chain, scripts)
    if not commands:
        return None
    calls = [_call(words) for words in commands]
    runners = [
        at for at, call in enumerate(calls) if call.runs_tests and not _is_linter(commands[at])
    ]
    if len(runners) != 1 or any(call.program in ("cd", "pushd") for call in calls):
        return None
    if (found := _for_files(calls[runners[0]])) is None:
        return None
    before = [" ".join(words) for words in commands[: runners[0]] if not _is_linter(words)]
    whole = f"{{ sh -c {shlex.quote(' && '.join(map(' '.join, chain or ())))}; exit; }}"
    command = " && ".join([*before, found.command])
    if found.pattern:
        has_others = f"printf '%s\\n' \"$@\" | grep -Eqvx {shlex.quote(found.pattern)}"
        command = f"{has_others} && {whole}; {command}"
    if commands != chain:  # as npm does for a script
        command = f'PATH="$PWD/node_modules/.bin:$PATH"; {command}'
    if commands != chain and "yarn" in check:  # Plug'n'Play has no such directory
        command = f"[ -d node_modules/.bin ] || {whole}; {command}"
    return FileRunner(command, found.suffixes)


class _Selection(NamedTuple):
    command: str
    suffixes: tuple[str, ...]
    pattern: str | None = None
    """A regular expression for the files that it can select. With others, the whole check runs."""


def _for_files(call: _Call) -> _Selection | None:
    program, arguments, start = call.program, list(call.arguments), " ".join(call.start)
    if program == "unittest":
        return _unittest(start, arguments)
    if program in ("mvn", "mvnw", "gradle", "gradlew"):
        return _java(start, arguments, is_maven=program.startswith("mvn"))
    if program in ("cargo", "go", "vitest") and arguments[:1] in (["test"], ["run"]):
        start += f" {arguments.pop(0)}"
    elif program in ("cargo", "go"):
        return None
    rest = arguments[arguments.index("--") :] if program == "cargo" and "--" in arguments else []
    options = own_options(program, arguments[: len(arguments) - len(rest)])
    if options is None:
        return None
    flags = "".join(f" {word}" for word in options)
    # Coverage is turned off, as a part of the suite does not reach what is required of the whole.
    if program == "pytest":
        flags += " --no-cov" if " --cov" in flags else ""
        return _Selection(f'CYBERINE_SOME_TESTS=1 {start}{flags} "$@"', (".py",))
    if program == "jest":
        command = f'{start}{flags} --coverage=false --runTestsByPath "$@"'
        return _Selection(command, (*_JAVASCRIPT, *_TYPESCRIPT))
    if program == "vitest":
        flags += "" if " --coverage" in flags else " --coverage.enabled=false"
        return _Selection(f'{start} "$@"{flags}', (*_JAVASCRIPT, *_TYPESCRIPT))
    if program in ("node", "tsx"):
        reads_types = re.search(r"tsx|ts-node|-types|\.[mc]?ts\b", " ".join([start, *arguments]))
        return _Selection(
            f'{start}{flags} "$@"', _JAVASCRIPT + (_TYPESCRIPT if reads_types else ())
        )
    if program == "go":
        packages = _each('d=./$f; set -- "$@" "${d%/*}"')
        return _Selection(f'{packages} && {start}{flags} "$@"', ("_test.go",))
    flags = flags.replace(" --no-fail-fast", "")
    targets = _each('f=${f##*/}; set -- "$@" --test "${f%.rs}"')
    command = " ".join([f'{targets} && {start}{flags} --no-fail-fast "$@"', *rest])
    return _Selection(command, (".rs",), r"tests/[^/]+\.rs")


def _each(action: str) -> str:
    """Return a loop in which `action` appends to the arguments what is to replace each, `$f`."""
    return f"for f; do shift; {action}; done"


def _unittest(start: str, arguments: list[str]) -> _Selection | None:
    discovers = arguments[:1] == ["discover"]
    given = " ".join(arguments[discovers:])
    if not discovers and not re.search(r"(^| )-(s|t|p|-start|-top|-pattern)", given):
        options = own_options("unittest", arguments)
        return (
            None if options is None else _Selection(" ".join([start, *options, '"$@"']), (".py",))
        )
    # Discovery decides what is on the import path, so it is kept, with each file for its pattern.
    given = re.sub(r"^(?=[^-])", "-s ", given)
    given = re.sub(r"(^| )(-p|--pattern)[ =]\S+", "", given)
    options = own_options("unittest", given.split())
    directory = re.search(r"(?:-s|--start-directory)[ =](?:\./?)?(\S*?)/?(?: |$)", given)
    below = f"{directory[1]}/" if directory and directory[1] else ""
    if options != given.split() or not re.fullmatch(r"[\w/-]*", below):
        return None
    each = " ".join([start, "discover", *options, '-p "${f##*/}"'])
    # Status 5 says that a file has no tests.
    loop = f'{{ failed=0; for f; do {each} || [ $? = 5 ] || failed=1; done; exit "$failed"; }}'
    return _Selection(loop, (".py",), f"{below}.*")


def _java(start: str, arguments: list[str], *, is_maven: bool) -> _Selection | None:
    words = [word for word in arguments if not word.startswith("-") and word != "clean"]
    if words != ["test"] or any(word.startswith(("-Dtest", "--tests")) for word in arguments):
        return None
    name = 'f=${f#src/test/*/}; f=$(printf %s "${f%.*}" | tr / .); '
    if is_maven:  # the second pattern is for its nested classes
        each = f'classes=; for f; do {name}classes="$classes,$f,$f\\$*"; done'
        command = " ".join([each, "&&", start, *arguments, '"-Dtest=${classes#,}"'])
    else:
        flags = [word for word in arguments if word != "test"]
        each = _each(f'{name}set -- "$@" --tests "$f" --tests "$f\\$*"')
        command = " ".join([each, "&&", start, *flags, 'test "$@"'])
    return _Selection(command, (".java", ".kt"), r"src/test/(java|kotlin)/.*Tests?\.[a-z]+")


def _call(words: Sequence[str]) -> _Call:
    at = next((at for at, word in enumerate(words) if not _ASSIGNMENT.match(word)), len(words))
    names = [PurePosixPath(word).name for word in words]
    if at == len(words):
        return _Call(words, "", ())
    is_launcher = names[at] in _LAUNCHERS or _PYTHON.fullmatch(names[at])
    if is_launcher and {"install", "add", "sync"}.isdisjoint(words):
        for inner in range(at + 1, len(words)):
            name = names[inner].removesuffix(".js").removesuffix(".mjs")
            is_node = name in ("node", "tsx") and "--test" in words[inner:] and names[at] != "node"
            is_tool = name in _RUNNERS or name in _BUILD_TOOLS or is_node
            is_value = words[inner - 1] in ("--with", "--from", "--group", "--extra", "-p", "-n")
            if is_tool and not is_value and not _ASSIGNMENT.match(words[inner]):
                at, names[inner] = inner, name
                if name not in _LAUNCHERS:
                    break
    return _Call(words[: at + 1], names[at].replace("py.test", "pytest"), words[at + 1 :])


def _is_linter(words: Sequence[str]) -> bool:
    text = " ".join(PurePosixPath(word).name for word in words)
    return bool(_LINTER.search(text)) and not _call(words).runs_tests and "install" not in words


def _script_call(words: Sequence[str], scripts: Mapping[str, str]) -> tuple[str, list[str]] | None:
    """Return the name of the script of package.json that a command runs, and its arguments."""
    rest = [word for word in words[1:] if word not in ("-s", "--silent")]
    if words[0] not in _PACKAGE_MANAGERS or (words[0], rest[:1]) == ("bun", ["test"]):
        return None
    name, *arguments = (rest[1:] if rest[:1] in (["run"], ["run-script"]) else rest) or [""]
    name = "test" if name == "t" else name
    if name not in scripts or (words[0] == "npm" and arguments[:1] not in ([], ["--"])):
        return None
    return name, arguments[arguments[:1] == ["--"] :]


def _script_lines(name: str, arguments: Sequence[str], scripts: Mapping[str, str]) -> list[str]:
    lines = (
        scripts.get(f"pre{name}"),
        " ".join([scripts[name], *arguments]),
        scripts.get(f"post{name}"),
    )
    return [line for line in lines if line]


def _all_commands(line: str, scripts: Mapping[str, str], depth: int = 0) -> Iterator[list[str]]:
    """Yield a line's commands, with those of a script in the place of the call to it."""
    for words in filter(None, simple_commands(line)):
        bare = [word for word in words if not _ASSIGNMENT.match(word)] or words
        called = _script_call(bare, scripts) if depth < _MAX_SCRIPT_DEPTH else None
        if called is None:
            yield words
        for inner in _script_lines(*called, scripts) if called else ():
            yield from _all_commands(inner, scripts, depth + 1)


def _chain(line: str) -> list[list[str]] | None:
    """Split `a && b` into commands whose words keep their quotes. None if it has other syntax."""
    commands: list[list[str]] = [[]]
    for token in _TOKEN.findall(line):
        if token in ("&&", "\n"):
            commands.append([])
        elif token not in ("2>&1", "\\\n"):
            if not _WORD.fullmatch(token) or re.search(r"^#|\$[(@*\d]|\$\{?npm_", token):
                return None
            commands[-1].append(token)
    keywords = ("if", "for", "while", "until", "case", "{", "!", "set")
    return (
        None
        if any(words[0] in keywords for words in commands if words)
        else list(filter(None, commands))
    )


def _with_test_scripts(
    commands: list[list[str]], scripts: Mapping[str, str], depth: int = 0
) -> list[list[str]] | None:
    """Put the commands of each script that runs tests in the place of the call to it."""
    expanded = []
    for words in commands:
        at = next((at for at, word in enumerate(words) if not _ASSIGNMENT.match(word)), 0)
        called = _script_call(words[at:], scripts)
        inner = _all_commands(" ".join(words), scripts)
        if called is None or not any(_call(one).runs_tests for one in inner):
            expanded.append(words)
            continue
        chain = _chain(" && ".join(_script_lines(*called, scripts)))
        if not chain or depth >= _MAX_SCRIPT_DEPTH:
            return None
        if (script := _with_test_scripts(chain, scripts, depth + 1)) is None:
            return None
        expanded += [["export", *words[:at]], *script] if at else script
    return expanded
