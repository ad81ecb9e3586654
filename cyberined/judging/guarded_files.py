"""Finding the files that define the check and the hooks. A result could pass by editing them."""

import fnmatch
import posixpath
import re
from collections import defaultdict, deque
from collections.abc import Iterator, Mapping, Sequence, Set
from difflib import SequenceMatcher
from fnmatch import fnmatchcase
from pathlib import PurePosixPath

from cyberined.git.command import Git
from cyberined.git.diff import EXECUTABLE, SYMLINK, Change, files_matching, read_blob, read_matching
from cyberined.git.repository import Repository
from cyberined.model.names import Oid
from cyberined.model.shell_scripts import scripts_in
from cyberined.text import escape_glob
from cyberined.workspace.checkout_files import UserHooks

_WORD_OF_A_NAME = re.compile(r"e2e|[A-Z]?[a-z]+|[A-Z]+(?![a-z])")
_TEST_WORD = re.compile(r"(unit)?tests?")
# A file such as testing.py or spec.py is mostly part of the product.
_TEST_DIRECTORY_WORD = re.compile(r"(unit)?test(ing|data|(case|file|suite)?s?)|specs?|e2e")
_SUPPORT_DIRECTORY = re.compile(r"(__(mocks|fixtures|snapshots)__|-snapshots)/")
_TEST_FILES = (
    *("test_*", "test-*", "test.*", "tests.*", "*_test.*", "*_tests.*", "*-test.*", "*.test.*"),
    *("*.spec.*", "*_spec.*", "*Test.*", "*Tests.*", "*.bats", "*.t"),
    *("*_unittest.*", "Test[A-Z]*.java", "*[a-z]IT.java", "*TestCase.java"),
)
_PLACED_LIKE_A_TEST = re.compile(
    r"(^|/)(?<!src/)tests/(?!mod\.rs)[^/]*\.rs$|(^|/)tests?/[^/]*\.(c|cc|cpp|cxx)$"
    r"|(^|/)(test|__tests__)/(?!setup)[^/.]*\.[cm]?[jt]sx?$"
)
_EXPECTED_OUTPUTS = (
    *("*.snap", "*.ambr", "*.golden", "*.golden.*", "*.expected", "*.expected.*", "*.approved.*"),
    *("*.verified.*", "*.stderr", "*.stdout"),
)
_TEST_OR_ITS_OUTPUT = re.compile("|".join(map(fnmatch.translate, _TEST_FILES + _EXPECTED_OUTPUTS)))
"""One pattern, as a run may ask about every file of a large repository."""
_TEST_DATA = re.compile(
    r"(^|/)(fixtures?|snapshots|goldens?|expected|baselines)/"
    r"|((^|/)expected[-_.]|[-_]expected\.)[^/]*$"
)
"""This does not apply to source code, such as src/snapshots/store.rs, which is the product's."""
_C_TEST = re.compile(r"(?<!la|at)(?<!con|pro|fas)(?<!shor|grea)tests?\.(c|cc|cpp)$")
"""C joins its words, as in xmltest.cpp. Ordinary words such as "latest" are no tests."""
_SOURCE_SUFFIXES = frozenset(
    {".py", ".js", ".jsx", ".ts", ".tsx", ".rs", ".go", ".java", ".kt", ".rb", ".php", ".cs"}
    | {".c", ".cc", ".cpp", ".h", ".hpp", ".swift", ".ex"}
)
_DATA_SUFFIXES = ("", ".json", ".txt", ".md", ".yml", ".yaml", ".xml", ".csv", ".snap", ".h")
_RUNNER_FILES = (
    *("conftest.py", "pytest.ini", ".pytest.ini", "pytest.toml", ".pytest.toml", "tox.ini"),
    *("noxfile.py", "sitecustomize.py", "usercustomize.py", ".coveragerc"),
    *("jest.config.*", "jest.setup.*", "vitest.config.*", "vitest.workspace.*", "vitest.setup.*"),
    *(".mocharc*", "karma.conf.*", "playwright.config.*", "cypress.config.*", "ava.config.*"),
    *(".rspec", "phpunit.xml*", "nextest.toml", ".nycrc*", ".c8rc*", ".taprc", "setupTests.*"),
    *("CTestCustom.*", "testng.xml", "*.runsettings", "setup.cfg"),
)
_LINTER_FILES = (
    *("mypy.ini", ".mypy.ini", "pyrightconfig.json", "ty.toml", "pyrefly.toml", ".bandit"),
    *("ruff.toml", ".ruff.toml", ".flake8", "pylintrc*", ".pylintrc*", ".isort.cfg"),
    *("eslint.config.*", ".eslintrc*", ".eslintignore", ".ignore", "tslint.json", "biome.json*"),
    *(".oxlintrc*", ".prettierrc*", "prettier.config.*", ".prettierignore", ".stylelintrc*"),
    *("tsconfig*.json", "jsconfig.json", ".flowconfig", ".jshintrc", "xo.config.*", "knip.json*"),
    *("clippy.toml", ".clippy.toml", "rustfmt.toml", ".rustfmt.toml", "deny.toml"),
    *(".golangci.*", "staticcheck.conf", "revive.toml", ".clang-tidy", ".clang-format"),
    *("checkstyle*.xml", "spotbugs*.xml", "detekt*.yml", ".editorconfig", ".shellcheckrc"),
    *(".rubocop*.yml", "phpstan*.neon*", "psalm.xml*", ".swiftlint.yml", ".markdownlint*"),
    *(".yamllint*", ".pre-commit-config.y*ml", "stylelint.config.*"),
)
_BUILD_SETTINGS = (
    *(f"{tool}.config.*" for tool in ("vite", "webpack", "rollup", "babel", "tsup", "next")),
    *(".babelrc*", ".swcrc", "turbo.json", "nx.json", ".npmrc", "bunfig.toml"),
    *("CMake*Presets.json", "meson.options", "meson_options.txt", ".bazelrc", "gradle.properties"),
    *(".mvn/*.config", "rust-toolchain", "rust-toolchain.toml", "Directory.Build.props"),
)
# `python -m pytest` would run one of these in place of the real runner.
_SHADOWS = ("pytest.py", "pytest/**", "unittest.py", "unittest/**", ".cargo/config*")
SETTINGS = (
    *(f"**/{name}" for name in (*_RUNNER_FILES, *_LINTER_FILES, *_BUILD_SETTINGS)),
    *_SHADOWS,
)
_MAKEFILES = ("Makefile", "makefile", "GNUmakefile", "*.mk")
BUILD_SCRIPTS = tuple(
    f"**/{name}"
    for name in (
        *(*_MAKEFILES, "Makefile.am", "CMakeLists.txt", "*.cmake", "meson.build", "pom.xml"),
        *("*.gradle", "*.gradle.kts", "BUILD", "*.bazel", "mix.exs"),
    )
)
_READ_BY = {
    **dict.fromkeys(("make", "gmake"), _MAKEFILES),
    "just": ("justfile", "Justfile", ".justfile"),
    "rake": ("Rakefile",),
    "task": ("Taskfile.y*ml",),
    "tox": ("tox.ini",),
    "composer": ("composer.json",),
    "deno": ("deno.json*",),
    **dict.fromkeys(("npm", "npx", "pnpm", "yarn", "bun"), ("package.json",)),
    "pre-commit": (".pre-commit-config.y*ml",),
    "lefthook": ("*lefthook*",),
    "husky": (".huskyrc*", "husky.config.*"),
    "lint-staged": (".lintstagedrc*", "lint-staged.config.*", "package.json"),
    "commitlint": (".commitlintrc*", "commitlint.config.*", "package.json"),
    "overcommit": (".overcommit.yml",),
}
"""For each program, the files that it reads unasked. Mentioning the program mentions them."""
_HOOK_DIRECTORIES = {"lefthook": ".lefthook/**", "overcommit": ".git-hooks/**"}
_WORD = re.compile(r"[\w./@*+-]+")
# Commas, quotes and backslashes only separate the items of a list.
_LIST_WORD = re.compile(r"""[\w./${}-]+|[^\s,'"\\]""")
_AFTER_AN_INTERPRETER = re.compile(
    r"""(?:\b(?:(?:ba|da|z)?sh|python[\d.]*|node|deno|bun|tsx|ts-node|ruby|perl|php|source|run)"""
    r"""|(?<!\S)\.|\$[{(]?\w+[})]?"?)(?: +-\S+)* +(?=(\S+))"""
)
_CHECKING_NAME = re.compile(
    r"check|(?<![a-z])((run|self|unit)?test|spec|verif|validat|lint|gate\b|ci\b)"
)
_INTERPRETED = ("", ".py", ".js", ".mjs", ".cjs", ".ts", ".mts", ".rb", ".pl", ".php")
_PRODUCT_NAMES = frozenset({"app", "main", "index", "cli", "server"})


def is_test(path: str) -> bool:
    """Say whether a file is a test, or a test's helper or data, by the words in its path."""
    directory, _, name = path.rstrip("/").rpartition("/")
    is_source = posixpath.splitext(name)[1] in _SOURCE_SUFFIXES
    return bool(
        _has_word(_TEST_WORD, name)
        or _has_word(_TEST_DIRECTORY_WORD, directory)
        or _TEST_OR_ITS_OUTPUT.match(name)
        or _SUPPORT_DIRECTORY.search(path)
        or (_C_TEST if is_source else _TEST_DATA).search(path)
    )


def _has_word(word: re.Pattern[str], name: str) -> bool:
    return any(map(word.fullmatch, map(str.lower, _WORD_OF_A_NAME.findall(name))))


def is_plain_test(path: str) -> bool:
    """Say whether a file is source code, named and placed like a file that only holds tests."""
    file = PurePosixPath(path)
    is_named = any(fnmatchcase(file.name, pattern) for pattern in _TEST_FILES)
    is_data = file.suffix in _DATA_SUFFIXES
    return (is_named and not is_data) or bool(_PLACED_LIKE_A_TEST.search(path))


def has_checking_name(path: str) -> bool:
    return bool(_CHECKING_NAME.search(path.lower()))


async def mentioned_scripts(git: Git, commit: Oid, text: str) -> dict[str, tuple[str, ...]]:
    """Find the scripts that a text mentions, those that these mention, and so on.

    Return each one's path, with the paths of the scripts that lead to it.
    """
    files = defaultdict[str, list[Change]](list)
    for file in await files_matching(git, commit, ["**"]):
        files[posixpath.basename(file.path)].append(file)
    found: dict[str, tuple[str, ...]] = {}
    npm_scripts = defaultdict[str, list[str]](list)
    texts = deque[tuple[str, tuple[str, ...]]]([(text, ())])
    while texts:
        text, callers = texts.popleft()
        for file in _scripts_named_in(text, files):
            # A Makefile also mentions the product's entry point, and many files share its name.
            is_product = PurePosixPath(file.path).stem in _PRODUCT_NAMES
            is_run_by_the_text = not callers and file.path in text
            if file.path in found or (
                is_product and not (is_run_by_the_text or has_checking_name(file.path))
            ):
                continue
            found[file.path] = callers
            content = (await read_blob(git, file.new)).decode("utf-8-sig", errors="replace")
            if posixpath.basename(file.path) == "package.json":
                for name, script in scripts_in(content.encode()).items():
                    npm_scripts[name].append(script)
            elif "\0" not in content and not _is_one_test(file.path):
                content = f"sh {content}" if file.new_mode == SYMLINK else content
                texts.append((content, (*callers, file.path)))
        for word in sorted({"test", *re.findall(r"[\w:.-]+", text)}):
            for name in (word, f"pre{word}", f"post{word}"):
                texts += [(script, callers) for script in npm_scripts.pop(name, ())]
    return found


def _is_one_test(path: str) -> bool:
    """Say whether a script is a single test, so that what it runs is the product."""
    return is_plain_test(path) and PurePosixPath(path).stem not in ("test", "tests")


def _scripts_named_in(text: str, files: Mapping[str, Sequence[Change]]) -> Iterator[Change]:
    """Yield the scripts among `files`. They go by name alone, as a command may change directory."""
    words = set(_WORD.findall(text))
    names = set(map(posixpath.basename, words))
    for pattern in sorted({pattern for name in names for pattern in _READ_BY.get(name, ())}):
        yield from (file for name in fnmatch.filter(files, pattern) for file in files[name])
    run = {
        posixpath.basename(word)
        for argument in _AFTER_AN_INTERPRETER.findall(text)
        for word in _WORD.findall(argument)
    }
    run |= {f"{module}.py" for module in re.findall(r" -m +(?:\w+\.)*(\w+)", text)}
    names |= run | {name for name in files if not _WORD.fullmatch(name) and name in text}
    mentioned = [file for name in sorted(names) for file in files.get(name, ())]
    for glob in sorted(word.lstrip("./") for word in words if re.search(r"\w/\*", word)):
        every = (file for same_name in files.values() for file in same_name)
        mentioned += [file for file in every if fnmatchcase(file.path, f"*{glob}")]
    for file in mentioned:
        path = PurePosixPath(file.path)
        is_program = file.new_mode in (EXECUTABLE, SYMLINK) or path.suffix in (".sh", ".bash")
        is_run = path.name in run and path.suffix in _INTERPRETED
        if is_program or is_run:
            yield file


async def run_by_hooks(repo: Repository, start: Oid) -> list[str]:
    """Return globs of the hooks' scripts and settings, and of the scripts that those mention."""
    hooks = await UserHooks.of(repo)
    if not hooks.names:
        return []
    texts = list(hooks.texts())
    globs = [escape_glob(str(path)) for path in hooks.linked_files()]
    globs += [glob for name, glob in _HOOK_DIRECTORIES.items() if any(name in one for one in texts)]
    if directory := hooks.in_tree:
        # husky's hooks lie in `.husky/_`, and run the files beside that.
        top = directory.parent if directory.name == "_" else directory
        globs.append(f"{escape_glob(str(top))}/**")
    texts += [
        text.decode(errors="replace") for _, text in await read_matching(repo.git, start, globs)
    ]
    return [*globs, *map(escape_glob, await mentioned_scripts(repo.git, start, "\n".join(texts)))]


def only_adds(old: str, new: str) -> bool:
    """Say whether the new text has every word and operator of the old one, in the same order."""
    remaining = iter(_LIST_WORD.findall(new))
    return all(word in remaining for word in _LIST_WORD.findall(old))


def only_lists(old: str, new: str, added: Set[str], removed: Set[str]) -> bool:
    """Say whether an edit does nothing but mention the `added` names and drop the `removed` ones.

    Each line that comes or goes must have such a name. In a line that changes, each word must.
    """

    def all_mention(parts: Sequence[str], names: Set[str]) -> bool:
        return all(
            any(re.search(rf"(?<!\w){re.escape(name)}(?!\w)", part) for name in names)
            for part in parts
            if part.strip()
        )

    for lines in _differences(old.splitlines(), new.splitlines()):
        words = [_LIST_WORD.findall(" ".join(side)) for side in lines]
        for before, after in _differences(*words) if all(lines) else [lines]:
            if not (all_mention(before, removed) and all_mention(after, added)):
                return False
    return old != new


def _differences(old: list[str], new: list[str]) -> Iterator[tuple[list[str], list[str]]]:
    for tag, old_start, old_end, new_start, new_end in SequenceMatcher(a=old, b=new).get_opcodes():
        if tag != "equal":
            yield old[old_start:old_end], new[new_start:new_end]
