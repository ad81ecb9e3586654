"""The test command of a JavaScript or TypeScript project, from the scripts of its package.json."""

import json
import posixpath
import re
import shlex
from collections.abc import Mapping
from contextlib import suppress
from fnmatch import fnmatchcase
from typing import Any

from cyberined.config.detect import node_install
from cyberined.config.recipes.project import Project, Recipe, chain, table
from cyberined.config.shell_parser import programs_run_by

_MANAGERS = ("npm", "pnpm", "yarn", "bun")
_PROGRAMS = (*_MANAGERS, "node", "jest", "vitest", "mocha", "playwright", "turbo", "nx", "lerna")
_TEST_SCRIPT = re.compile(r"(test|tests|unit|specs?)([:_-](ci|run|once|all|unit|node))?|ci[:-]test")
_TYPE_CHECKS = ("typecheck", "type-check", "check-types", "check:types", "test:types")
_TESTS_NOTHING = frozenset(
    {"echo", "exit", "true", "false", ":", "cd", "rm", "rimraf", "tsc", "eslint", "tslint"}
    | {"prettier", "standard", "xo", "biome", "oxlint", "jshint", "stylelint"}
)
_WATCHES = re.compile(r"--watch(All)?(=true)?|--ui|--headed|--debug|nodemon")
_REWRITES = re.compile(r"--(fix|write)")
_RUN_ONCE = (
    (r"vitest(?! run| bench)(?!.* --run)", "--run"),
    (r"(react-scripts|craco) test(?!.* --watchAll=false)", "--watchAll=false"),
    (r"ng test(?!.* --(watch=false|no-watch))", "--watch=false"),
    (r"karma start(?!.* --single-run)", "--single-run"),
)
_IN_ALL_WORKSPACES = {
    "npm": "npm run {} --workspaces --if-present",
    "pnpm": "pnpm --recursive --no-bail run {}",
    "yarn": "yarn workspaces run {}",
    "yarn 2": "yarn workspaces foreach --all --topological run {}",
    "bun": "bun run --filter '*' {}",
}
_EXECUTE = {"npm": "npx", "pnpm": "pnpm exec", "yarn": "yarn", "bun": "bunx"}
_BROWSER_TESTS = re.compile(r"\b(playwright test|cypress run)\b")
_STARTS_A_SERVER = re.compile(r"start-server-and-test|start-test|server-test")
_UPDATES = re.compile(r"-u|--update-snapshots.*")
_BROWSERS = {
    "chromium": r"(?i)chrom|Pixel|Galaxy",
    "firefox": r"(?i)firefox",
    "webkit": r"(?i)webkit|Safari|iPhone|iPad",
}
_OUTPUT_DIRECTORIES = "dist|lib|build|out"
_TEST_FILES = ("**/test/**", "**/tests/**", "**/__tests__/**", "**/*.test.*", "**/*.spec.*")
_MAX_PACKAGES = 200
_OTHER_INSTALL_SCRIPTS = frozenset(
    {"preinstall", "install", "postinstall", "prepublish", "preprepare", "postprepare"}
)
_PREPARE = "npm run prepare"


async def recipe(project: Project) -> Recipe | None:
    if "package.json" not in project.files:
        return None
    scripts, install = await project.scripts(), node_install(project.files)
    manager, in_ci = install.split()[0], _scripts_in_ci(project)
    packages = await _workspaces(project)
    everywhere = _IN_ALL_WORKSPACES["yarn 2" if ".yarnrc.yml" in project.files else manager]
    inner = [await project.scripts(path) for path in packages]
    name, test = _test_command(manager, scripts, in_ci) or ("", None)
    if not test and any(_runs_tests("test", one) for one in inner):
        # Every runner that watches by default runs once in CI.
        waits = any(_once_option("test", one) for one in inner)
        if not any(_has(_WATCHES, "test", one) for one in inner):
            test = "CI=true " * waits + everywhere.format("test")
    in_browser = await _browser_tests(project, manager, scripts, name, is_alone=not test)
    if not (test := chain(test, in_browser)):
        return None
    already = set(_reached(name, scripts))
    wanted = [one for one in _TYPE_CHECKS if one in scripts][:1] + ["lint"] * ("lint" in in_ci)
    before = [
        f"{manager} run {one}"
        for one in wanted
        if one in scripts.keys() - already
        and not (_has(_WATCHES, one, scripts) or _has(_REWRITES, one, scripts))
    ]
    builds_first = "build" in in_ci[: in_ci.index(name)] if name in in_ci else False
    if "build" not in already and (builds_first or await _tests_use_a_build(project, packages)):
        if "build" in scripts and not _has(_WATCHES, "build", scripts):
            before.insert(0, f"{manager} run build")
        elif any("build" in one for one in inner):
            before.insert(0, everywhere.format("build"))
    if await _install_scripts_only_build(project):
        # An install that compiles the sources would have to run again for every change.
        install += " --ignore-scripts"
        if "build" not in already and "npm run build" not in before:
            before.insert(0, _PREPARE)
    download = None
    if in_browser or _uses_a_browser(name, scripts) or await _has_vitest_browsers(project):
        download = await _browser_download(project, manager)
    return Recipe(chain(*before, test), chain(install, download), _PROGRAMS)


async def is_build_that_tests_ignore(project: Project, command: str) -> bool:
    """Say whether a check's command is the build from `npm ci`, and no test loads its output."""
    return (
        command == _PREPARE
        and await _install_scripts_only_build(project)
        and not await _tests_use_a_build(project, [])
    )


async def _install_scripts_only_build(project: Project) -> bool:
    """Say whether the install is `npm ci`, and its only script a `prepare` that calls `build`."""
    if node_install(project.files) != "npm ci" or await _workspaces(project):
        return False
    scripts = await project.scripts()
    locked = table(await _manifest(project, "package-lock.json"), "packages")
    # npm prepares linked and git dependencies too. fsevents is only for macOS, and is prebuilt.
    has_others = scripts.keys() & _OTHER_INSTALL_SCRIPTS or any(
        table(one).keys() & {"hasInstallScript", "link"}
        or str(table(one).get("resolved")).startswith("git")
        for path, one in locked.items()
        if not path.endswith("/fsevents")
    )
    is_plain = locked and not has_others and "binding.gyp" not in project.files
    return bool(is_plain) and scripts.get("prepare") == "npm run build"


def _uses_a_browser(name: str, scripts: Mapping[str, str]) -> bool:
    return any(_BROWSER_TESTS.search(" ".join(words)) for words in _commands(name, scripts))


async def _has_vitest_browsers(project: Project) -> bool:
    return "@vitest/browser-playwright" in await project.text("package.json")


async def _playwright_settings(project: Project) -> str:
    """Return Playwright's configuration without its comments, or nothing if there is none."""
    texts = [await project.text(one) for one in project.matching(r"playwright\.config\.[cm]?[jt]s")]
    return re.sub(r"(?ms)^\s*(//[^\n]*|/\*.*?\*/)", "", "\n".join(texts))


async def _browser_tests(
    project: Project, manager: str, scripts: Mapping[str, str], chosen: str, *, is_alone: bool
) -> str | None:
    """Return the command for browser tests that the `chosen` script leaves out.

    They must start their own server. Unless they are the only tests, CI must run them too, if the
    project has one.
    """
    if _uses_a_browser(chosen, scripts):
        return None
    settings, in_ci = await _playwright_settings(project), _scripts_in_ci(project)
    names = [
        name
        for name in dict.fromkeys([*in_ci, *sorted(scripts, key=len)])
        if re.search(r"test|e2e|playwright|cy|browser", name)
        and _uses_a_browser(name, scripts)
        and not (_has(_WATCHES, name, scripts) or _has(_UPDATES, name, scripts))
    ]
    has_server = settings and ("webServer" in settings or "baseURL" not in settings)
    names = [name for name in names if has_server or _has(_STARTS_A_SERVER, name, scripts)]
    ci_runs_them = {*names} & {*in_ci} or any(
        _BROWSER_TESTS.search(" ".join(w)) for w in project.ci
    )
    if project.ci and not (ci_runs_them or is_alone):
        return None
    if names:
        return f"{manager} run {names[0]}"
    return f"{_EXECUTE[manager]} playwright test" if has_server else None


async def _browser_download(project: Project, manager: str) -> str | None:
    """Return the command that fetches Playwright's browsers, unless the machine's own are used."""
    settings = await _playwright_settings(project)
    if not (settings or await _has_vitest_browsers(project)) or "executablePath" in settings:
        return None
    browsers = [name for name, sign in _BROWSERS.items() if re.search(sign, settings)]
    return f"{_EXECUTE[manager]} playwright install {' '.join(browsers) or 'chromium'}"


async def type_check(project: Project) -> Recipe | None:
    """Return the default check, for a project that has a `typecheck` script and no tests."""
    if "typecheck" not in await project.scripts():
        return None
    install = node_install(project.files)
    return Recipe(f"{install.split()[0]} run typecheck", install)


async def _manifest(project: Project, path: str) -> dict[str, Any]:
    with suppress(ValueError):
        return table(json.loads(await project.text(path)))
    return {}


async def _workspaces(project: Project) -> list[str]:
    has_some = "pnpm-workspace.yaml" in project.files or "workspaces" in await _manifest(
        project, "package.json"
    )
    nested = project.matching(r"(?!(.*/)?(_*fixtures_*|node_modules|examples?)/).+/package\.json")
    return nested[:_MAX_PACKAGES] if has_some else []


def _scripts_in_ci(project: Project) -> list[str]:
    return [name for words in project.ci_commands(*_MANAGERS) for name in _called_by(words)]


def _called_by(words: list[str]) -> list[str]:
    """List the names that a command may run as scripts."""
    names = [word for word in words[1:] if word[:1] != "-" and word not in ("run", "run-script")]
    if words[0] in _MANAGERS:
        return names[:1]
    return names if words[0] in ("run-s", "run-p", "npm-run-all") else []


def _reached(name: str, scripts: Mapping[str, str]) -> list[str]:
    """List a script and all the scripts that it calls, directly or not."""
    found = [name] if name in scripts else []
    for one in found:
        patterns = (other for words in programs_run_by(scripts[one]) for other in _called_by(words))
        called = (other for pattern in patterns for other in scripts if _selects(pattern, other))
        for other in (f"pre{one}", *called, f"post{one}"):
            if other in scripts and other not in found:
                found.append(other)
    return found


def _selects(pattern: str, name: str) -> bool:
    """Match a script's name as `run-s test:*` and `pnpm run /^test:/` do."""
    if expression := re.fullmatch(r"/(.+)/", pattern):
        with suppress(re.error):
            return bool(re.search(expression[1], name))
    return pattern == name or fnmatchcase(name, pattern)


def _commands(name: str, scripts: Mapping[str, str]) -> list[list[str]]:
    """List the commands that a script runs, with each call of another script expanded."""
    every = (words for one in _reached(name, scripts) for words in programs_run_by(scripts[one]))
    return [words for words in every if not (scripts.keys() - {name}) & {*_called_by(words)}]


def _runs_tests(name: str, scripts: Mapping[str, str]) -> bool:
    return any(words[0] not in _TESTS_NOTHING for words in _commands(name, scripts))


def _has(option: re.Pattern[str], name: str, scripts: Mapping[str, str]) -> bool:
    return any(option.fullmatch(word) for words in _commands(name, scripts) for word in words)


def _once_option(name: str, scripts: Mapping[str, str]) -> str | None:
    """Return the option that a script's runner needs so as not to watch."""
    lines = [" ".join(words) for words in _commands(name, scripts)]
    return next(
        (flag for start, flag in _RUN_ONCE for line in lines if re.match(start, line)), None
    )


def _test_command(
    manager: str, scripts: Mapping[str, str], in_ci: list[str]
) -> tuple[str, str] | None:
    """Choose a script that runs tests and then ends. Return its name and the command."""
    names = [
        name
        for name in dict.fromkeys(["test", *in_ci, *scripts])
        if _TEST_SCRIPT.fullmatch(name) and _runs_tests(name, scripts)
    ]
    for name in names:
        if _has(_WATCHES, name, scripts):
            continue
        command = f"{manager} run {name}"
        if not (option := _once_option(name, scripts)):
            return name, command
        if len(_commands(name, scripts)) > 1 or len(_reached(name, scripts)) > 1:
            return name, f"CI=true {command}"
        return name, f"{command}{' --' * (manager == 'npm')} {option}"
    for name in names:
        words, *others = _commands(name, scripts)
        if not others and words[0] in ("jest", "mocha", "ava", "vitest"):
            once = " ".join(word for word in scripts[name].split() if not _WATCHES.fullmatch(word))
            return name, f"CI=true npx -c {shlex.quote(once)}"
    return None


async def _tests_use_a_build(project: Project, packages: list[str]) -> bool:
    """Say whether the tests, or packages that import each other, load untracked files."""
    for path in packages:
        manifest = await _manifest(project, path)
        entries = json.dumps([manifest.get("main"), manifest.get("exports")])
        for directory in re.findall(rf'"(?:\./)?({_OUTPUT_DIRECTORIES})/', entries):
            if not project.inside(posixpath.join(posixpath.dirname(path), directory)).files:
                return True
    imports = await project.grep(rf"""['"](\.\./)+({_OUTPUT_DIRECTORIES})['"/]""", *_TEST_FILES)
    named = {one.strip("'\"./") for one in imports}
    return any(not project.matching(rf"(.*/)?{re.escape(name)}(/.*|\.\w+)") for name in named)
