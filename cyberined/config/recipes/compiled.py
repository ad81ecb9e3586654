"""The test commands of Rust, Go, JVM, C and C++ projects."""

import re
import shlex

from cyberined.config.recipes.project import ALL_CORES, Project, Recipe, chain

_CMAKE_FILES = ("**/CMakeLists.txt", "**/*.cmake")
_CMAKE_TEST = r"^[^#]*(add_test|_discover_tests|gtest_add_tests) *\("
_CMAKE_OPTION = re.compile(r'(?im)^\s*\w*option\s*\(\s*(\w+)(?:\s+"[^"]*")?\s*([^\s)]*)')
# Not such as FOO_SLOW_TESTS or FOO_TEST_CUDA, which need more than a compiler.
_BUILDS_TESTS = re.compile(
    r"(?i)([a-z\d]+_|\w+_(?=build|enable|with))?((build|enable|with)_([a-z\d]+_)?)?"
    r"(unit_?)?test(s|ing)?"
)


async def cargo(project: Project) -> Recipe | None:
    if "Cargo.toml" not in project.files or not await project.grep(r"#\[.*test|```", "**/*.rs"):
        return None
    scope = ["--workspace"] if "workspace" in await project.toml("Cargo.toml") else []
    features = project.ci_options("cargo", "test", r"--all-features|--features[ =][\w,/-]+")
    check = " ".join(["cargo test", *scope, *features, "--no-fail-fast"])
    return Recipe(check, "cargo fetch", ("cargo",), setup=await project.ignoring("target"))


async def go(project: Project) -> Recipe | None:
    if not (project.files & {"go.mod", "go.work"} and project.matching(r".*_test\.go")):
        return None
    # `./...` stops at the directory of another module.
    used = re.findall(r"(?m)^\s*(?:use\s+)?(\.(?:/[\w./-]*)?)\s*$", await project.text("go.work"))
    packages = [f"{directory.rstrip('/')}/..." for directory in used or ["."]]
    tags = project.ci_options("go", "test", r"-tags[ =][\w,]+")
    return Recipe(" ".join(["go test", *tags, *packages]), "go mod download", ("go", "gotestsum"))


async def jvm(project: Project) -> Recipe | None:
    if not project.matching(r"(.*/)?\w*[tT]ests?/.*\.(java|kt|groovy|scala)"):
        return None
    found = []
    if project.matching(r"gradlew|(build|settings)\.gradle(\.kts)?"):
        gradle = "./gradlew" if "gradlew" in project.files else "gradle"
        setup = chain(await project.ignoring("build"), await project.ignoring(".gradle"))
        found.append(
            Recipe(f"{gradle} test --continue", setup=setup, programs=("gradle", "gradlew"))
        )
    if "pom.xml" in project.files:
        maven = "./mvnw" if "mvnw" in project.files else "mvn"
        check = f"{maven} -B -q --fail-at-end test"
        found.append(
            Recipe(check, setup=await project.ignoring("target"), programs=("mvn", "mvnw"))
        )
    return _preferred(project, found)


async def native(project: Project) -> Recipe | None:
    """Choose one of a C or C++ project's build systems. A Makefile beside them does not count."""
    found = [await find(project) for find in (_cmake, _meson, _autotools, _bazel)]
    return _preferred(project, [recipe for recipe in found if recipe])


def _preferred(project: Project, recipes: list[Recipe]) -> Recipe | None:
    in_ci = [one for one in recipes if project.ci_commands(*one.programs)]
    return next(iter(in_ci or recipes), None)


def _build_directory(project: Project) -> str:
    return "build-tests" if "build" in {*project.directories(), *project.files} else "build"


async def _cmake(project: Project) -> Recipe | None:
    if "CMakeLists.txt" not in project.files or not await project.grep(_CMAKE_TEST, *_CMAKE_FILES):
        return None
    options = [
        f"-D{name}=ON"
        for name, default in _CMAKE_OPTION.findall(await project.text("CMakeLists.txt"))
        if _BUILDS_TESTS.fullmatch(name) and default.upper() in ("", "OFF", "FALSE", "NO", "0")
    ]
    options += project.ci_options("cmake", "-B", r"-D\w*(?i:test)\w*=(?:ON|1|TRUE)")
    build = _build_directory(project)
    check = chain(
        " ".join([f"cmake -S . -B {build}", *dict.fromkeys(options)]),
        f"cmake --build {build} --parallel {ALL_CORES}",
        f"ctest --test-dir {build} --output-on-failure --no-tests=error",
    )
    return Recipe(check, setup=await project.ignoring(build), programs=("cmake", "ctest"))


async def _meson(project: Project) -> Recipe | None:
    if "meson.build" not in project.files or not await project.grep(
        r"^\s*test *\(", "**/meson.build"
    ):
        return None
    declared = await project.text("meson.options") + await project.text("meson_options.txt")
    options = [
        f"-D{name}={'enabled' if 'feature' in rest else 'true'}"
        for name, rest in re.findall(r"option\(\s*'([\w-]+)'([^)]*)", declared)
        if _BUILDS_TESTS.fullmatch(name.replace("-", "_"))
        and re.search(r"value\s*:\s*'?(false|disabled)", rest)
    ]
    build = _build_directory(project)  # Meson has git ignore it
    configure = shlex.join(["meson", "setup", build, *options])
    check = f"{configure} && meson test -C {build} --print-errorlogs"
    return Recipe(check, programs=("meson",), check_report=f"{build}/meson-logs/testlog.junit.xml")


async def _autotools(project: Project) -> Recipe | None:
    if "configure.ac" not in project.files or not await project.grep(
        r"^(TESTS *\+?=|check-local *:)", "**/*.am"
    ):
        return None
    build = _build_directory(project)
    generate = None if "configure" in project.files else "autoreconf --install"
    check = f"mkdir -p {build} && cd {build} && ../configure && make -k -j {ALL_CORES} check"
    setup = chain(await project.ignoring(build), generate)
    return Recipe(f"({check})", setup=setup, programs=("configure", "autoreconf", "autogen.sh"))


async def _bazel(project: Project) -> Recipe | None:
    is_bazel = project.matching(r"MODULE\.bazel|WORKSPACE(\.bazel)?")
    if not (is_bazel and await project.grep(r"_test *\(", "**/BUILD", "**/BUILD.bazel")):
        return None
    check = "bazel test --keep_going --test_output=errors --symlink_prefix=/ //..."
    return Recipe(check, programs=("bazel", "bazelisk"))
