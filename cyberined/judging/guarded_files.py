"""Finding the files that define the check and the hooks. A result could pass by editing them."""

import json
import posixpath
import re
from collections.abc import Iterator
from fnmatch import fnmatchcase
from pathlib import PurePosixPath

from cyberined.git.command import Git
from cyberined.git.diff import EXECUTABLE, SYMLINK, files_matching, read_matching
from cyberined.git.repository import Repository
from cyberined.model.names import Oid
from cyberined.text import escape_glob
from cyberined.workspace.checkout_files import UserHooks

_TEST_DIRECTORIES = (
    *("test", "tests", "testing", "spec", "specs", "testdata", "e2e"),
    *("__tests__", "__snapshots__", "__mocks__", "__fixtures__", "*-snapshots", "testsuite"),
    *("test[-_]data", "test[-_]fixtures", "testfiles", "unittests", "Tests", "*.Tests"),
    *("src/*Test", "src/testFixtures"),
)
_TEST_FILES = (
    *("test_*", "test-*", "test.*", "tests.*", "*_test.*", "*_tests.*", "*-test.*", "*.test.*"),
    *("*.spec.*", "*_spec.*", "*Test.*", "*Tests.*", "*.bats", "*.t"),
    *("*_unittest.*", "Test[A-Z]*.java", "*[a-z]IT.java", "*TestCase.java"),
)
_PLACED_LIKE_A_TEST = re.compile(
    r"(^|/)(?<!src/)tests/(?!mod\.rs)[^/]*\.rs$|(^|/)tests?/[^/]*\.(c|cc|cpp|cxx)$"
    r"|(^|/)(test|__tests__)/(?!setup)[^/.]*\.[cm]?[jt]sx?$"
    r"|(?<!la|at|de)(?<!con|pro|fas)(?<!shor|grea)tests?\.(c|cc|cpp)$"
)
_TEST_DEFINITION = re.compile(
    rb"def test|#\[[\w:]*test|func (Test|Example|Fuzz)|@\w*Test|function test|void test"
    rb"|\b(it|test|describe)(\.\w+)* ?[('\"`]|TEST\w*\(|\bmain ?\(|@test "
)
_EXPECTED_OUTPUTS = (
    *("*.snap", "*.ambr", "*.golden", "*.golden.*", "*.expected", "*.expected.*", "*.approved.*"),
    *("*.verified.*", "*.stderr", "*.stdout"),
)
LIKELY_GUARDED = (
    *(f"**/{name}/**" for name in ("fixture", "fixtures", "snapshots", "golden", "goldens")),
    *("**/expected/**", "**/baselines/**", "**/expected[-_.]*", "**/*[-_]expected.*"),
    *(f"**/*test{end}.{suffix}" for end in ("", "s") for suffix in ("c", "cc", "cpp")),
)
"""Names that a product's own code has too, such as src/snapshots/store.rs and latest.c."""
_SOURCE_SUFFIXES = frozenset(
    {".py", ".js", ".jsx", ".ts", ".tsx", ".rs", ".go", ".java", ".kt", ".rb", ".php", ".cs"}
    | {".c", ".cc", ".cpp", ".h", ".hpp", ".swift", ".ex"}
)
_RUNNER_FILES = (
    *("conftest.py", "pytest.ini", ".pytest.ini", "pytest.toml", ".pytest.toml", "tox.ini"),
    *("noxfile.py", "sitecustomize.py", "usercustomize.py", ".coveragerc"),
    *("jest.config.*", "jest.setup.*", "vitest.config.*", "vitest.workspace.*", "vitest.setup.*"),
    *(".mocharc*", "karma.conf.*", "playwright.config.*", "cypress.config.*", "ava.config.*"),
    *(".rspec", "phpunit.xml*", "nextest.toml", ".nycrc*", ".c8rc*", ".taprc", "setupTests.*"),
    *("CTestCustom.*", "testng.xml", "*.runsettings"),
)
_LINTER_FILES = (
    *("mypy.ini", ".mypy.ini", "pyrightconfig.json", "ty.toml", "pyrefly.toml", ".bandit"),
    *("ruff.toml", ".ruff.toml", ".flake8", "pylintrc*", ".pylintrc*", ".isort.cfg"),
    *(
        "eslint.config.*",
        ".eslintrc*",
        ".eslintignore",
        ".ignore",
        "tslint.json",
        "biome.json*",
        ".oxlintrc*",
    ),
    *(
        ".prettierrc*",
        "prettier.config.*",
        ".prettierignore",
        ".stylelintrc*",
        "stylelint.config.*",
    ),
    *("tsconfig*.json", "jsconfig.json", ".flowconfig", ".jshintrc", "xo.config.*", "knip.json*"),
    *("clippy.toml", ".clippy.toml", "rustfmt.toml", ".rustfmt.toml", "deny.toml"),
    *(".golangci.*", "staticcheck.conf", "revive.toml", ".clang-tidy", ".clang-format"),
    *("checkstyle*.xml", "spotbugs*.xml", "detekt*.yml", ".editorconfig", ".shellcheckrc"),
    *(".rubocop*.yml", "phpstan*.neon*", "psalm.xml*", ".swiftlint.yml", ".markdownlint*"),
    *(".yamllint*", ".pre-commit-config.y*ml"),
)
# These list no sources, so they go back as a whole. See manifests.py for those that do.
_BUILD_SETTINGS = (
    *(f"{tool}.config.*" for tool in ("vite", "webpack", "rollup", "babel", "tsup", "next")),
    *(".babelrc*", ".swcrc", "turbo.json", "nx.json", ".npmrc", "bunfig.toml"),
    *("CMake*Presets.json", "meson.options", "meson_options.txt", ".bazelrc", "gradle.properties"),
    *(".mvn/*.config", "rust-toolchain", "rust-toolchain.toml", "Directory.Build.props"),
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
_MAX_STEPS = 4
_MAX_DEPTH = 5
_WORD = re.compile(r"[\w./@+-]+")
_MANAGERS = {
    "pre-commit": (".pre-commit-config.y*ml",),
    "lefthook": ("*lefthook*", ".config/lefthook*", ".lefthook/**"),
    "husky": (".huskyrc*", "husky.config.*"),
    "lint-staged": (".lintstagedrc*", "lint-staged.config.*"),
    "commitlint": (".commitlintrc*", "commitlint.config.*"),
    "overcommit": (".overcommit.yml", ".git-hooks/**"),
}
_READS_PACKAGE_JSON = re.compile(r"\b(npm|npx|pnpm|yarn|bun|lint-staged|commitlint)\b")


def scripts_in(package_json: bytes) -> dict[str, str]:
    try:
        scripts = json.loads(package_json.decode("utf-8-sig", errors="replace"))["scripts"]
        return {name: str(script) for name, script in scripts.items()}
    except (ValueError, LookupError, TypeError, AttributeError):
        return {}


def default_guard(check: str) -> tuple[str, ...]:
    return (
        *(f"**/{directory}/**" for directory in _TEST_DIRECTORIES),
        *(f"**/{name}" for name in (*_TEST_FILES, *_EXPECTED_OUTPUTS)),
        *(f"**/{name}" for name in (*_RUNNER_FILES, *_LINTER_FILES, *_BUILD_SETTINGS)),
        *_SHADOWS,
        *named_by(check),
    )


def is_likely_product(path: str) -> bool:
    """Say whether a file that only `LIKELY_GUARDED` matches is source code of the product."""
    return PurePosixPath(path).suffix in _SOURCE_SUFFIXES and not is_plain_test(path)


def is_plain_test(path: str) -> bool:
    """Say whether a file is named and placed like one that only holds tests."""
    file = PurePosixPath(path)
    is_named = any(fnmatchcase(file.name, pattern) for pattern in _TEST_FILES)
    return is_named or bool(_PLACED_LIKE_A_TEST.search(path))


def defines_tests(content: bytes) -> bool:
    return bool(_TEST_DEFINITION.search(content))


def named_task_files(program: str) -> list[str]:
    """Return globs of the files that a task runner such as `make` reads."""
    return [f"**/{name}" for name in _TASK_RUNNERS.get(program, ())]


def runs_its_argument(program: str) -> bool:
    return bool(_INTERPRETER.fullmatch(program))


def named_by(check: str, *, by_name_alone: bool = False) -> Iterator[str]:
    """Yield the scripts that a command runs, unless they look like the product testing itself."""
    for words in map(_WORD.findall, re.split(r"[\n;&|]", check)):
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
                name = escape_glob(str(script))
                # At any depth, as the command may change directory first.
                yield f"**/{name.replace('.', '/')}.py" if is_module else f"**/{name}"


async def reached_by(git: Git, start: Oid, check: str) -> list[str]:
    """Return globs of the scripts that the check runs in turn, if their names say they check."""
    found: set[str] = set()
    leads = set(named_by(check))
    if re.search(r"\b(npm|pnpm|yarn|bun)\b", check):
        leads.add("**/package.json")
    for _ in range(_MAX_STEPS):
        if not leads:
            break
        named: set[str] = set()
        for file, content in await read_matching(git, start, sorted(leads)):
            path, text = PurePosixPath(file.path), content.decode(errors="replace")
            if file.new_mode != SYMLINK:
                is_manifest = path.name == "package.json"
                lines = scripts_in(content).values() if is_manifest else _shell_lines(path, text)
                for line in lines:
                    named.update(named_by(line, by_name_alone=True))
            elif (place := posixpath.normpath(path.parent / text))[:1] != "/":
                named.update(() if place.startswith("..") else [escape_glob(place)])
        leads = named - found
        found |= named
    return sorted(found)


def _shell_lines(path: PurePosixPath, text: str) -> list[str]:
    is_shell = path.suffix in ("", ".sh", ".bash", ".mk") and "\0" not in text
    return [line.strip().lstrip("@-") for line in text.splitlines()] if is_shell else []


async def run_by_hooks(repo: Repository, start: Oid) -> list[str]:
    """Return globs of the hooks' scripts and settings, and of the scripts that those run."""
    hooks = await UserHooks.of(repo)
    if not hooks.names:
        return []
    leads = {escape_glob(str(path)) for path in hooks.linked_files()}
    if directory := hooks.in_tree:
        # husky's hooks lie in `.husky/_`, and run the files beside that.
        leads.add(
            escape_glob(str(directory.parent if directory.name == "_" else directory)) + "/**"
        )
    found: set[str] = set()
    texts = [("", text.replace(f"{repo.root}/", "./")) for text in hooks.texts()]
    for _ in range(_MAX_DEPTH):
        mentioned: set[str] = set()
        for place, text in texts:
            for glob, is_run in _named_in(place, text):
                (leads if is_run else mentioned).add(glob)
        scripts = await files_matching(repo.git, start, sorted(mentioned))
        leads |= {
            escape_glob(one.path)
            for one in scripts
            if escape_glob(one.path) in mentioned
            and (one.new_mode == EXECUTABLE or one.path.endswith(".sh"))
        }
        if not (leads := leads - found):
            break
        found |= leads
        texts = [
            (posixpath.dirname(file.path), _text(file.path, file.new_mode, content))
            for file, content in await read_matching(repo.git, start, sorted(leads))
        ]
    return sorted(found)


def _text(path: str, mode: str, content: bytes) -> str:
    if PurePosixPath(path).name == "package.json":
        return "\n".join(scripts_in(content).values())
    text = content.decode(errors="replace")
    return f"sh {text}" if mode == SYMLINK else "" if "\0" in text else text


def _named_in(directory: str, text: str) -> Iterator[tuple[str, bool]]:
    """Yield a glob for each path that the text names, and whether it is plainly run or obeyed."""
    for name, globs in _MANAGERS.items():
        yield from ((glob, True) for glob in globs if name in text)
    if _READS_PACKAGE_JSON.search(text):
        yield "package.json", True
    for line in text.splitlines():
        words = [word for word in _WORD.findall(line) if word[0] != "-"]
        for before, word in zip(["", *words], words, strict=False):
            yield from ((glob, True) for glob in named_task_files(word))
            # After `$(dirname "$0")` or `$ROOT`, what remains starts with a slash.
            tail = re.sub(r"^\w*/", "", word) if f"${word}" in line else word.lstrip("/")
            is_run = runs_its_argument(PurePosixPath(before).name) or before == "entry"
            for base in {"", directory}:
                path = posixpath.normpath(posixpath.join(base, tail))
                if ("." in path or "/" in path) and path.split("/")[0] not in ("", ".", ".."):
                    yield escape_glob(path), is_run and "." in PurePosixPath(path).name
