"""Each test runner, run for real on a small project that has every kind of outcome."""

import json
import re
from pathlib import Path
from unittest.mock import ANY

import pytest

from cyberined.model.evidence import SuiteResults
from tests.project import NODE_TOOLS
from tests.runners.conftest import outcomes
from tests.stories.test_init import CTEST


def without_times(output):
    return re.sub(r"\d+\.\d+ ?m?s|\(cached\)|0x\w+", "", output)


PYTEST = """
import pytest, lib

def test_ok(): pass
def test_bad(): assert lib.two() == 3
@pytest.mark.parametrize("n", [1, 2])
def test_case(n): pass
@pytest.mark.xfail
def test_expected(): assert False
@pytest.fixture
def broken():
    yield
    raise OSError("hunter2hunter2")
def test_teardown(broken): pass
def test_sub(subtests):
    with subtests.test(n=1): pass
def test_nested(tmp_path):
    (tmp_path / "test_inner.py").write_text("def test_inner(): assert False")
    assert pytest.main([str(tmp_path), "-q", f"--confcutdir={tmp_path}"]) == 1
"""


def test_pytest_behind_make_reports_without_changing_what_is_printed(checks, blank):
    blank.write(
        {
            "Makefile": "test:\n\t@PYTHONPATH=src python -m pytest -q --doctest-modules "
            "--junitxml=own.xml tests src\n",
            "src/lib.py": 'def two():\n    """\n    >>> two()\n    2\n    """\n    return 2\n',
            "tests/test_a.py": PYTEST,
        }
    )
    blank.env["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"

    results = checks.run("make test", secrets=["hunter2hunter2"])

    assert outcomes(results) == {
        "src/lib.py::lib.two": "passed",
        **{f"tests/test_a.py::test_{name}": "passed" for name in ("ok", "sub", "sub[n=1]")},
        **{f"tests/test_a.py::test_{name}": "passed" for name in ("case[1]", "case[2]", "nested")},
        "tests/test_a.py::test_expected": "skipped",
        "tests/test_a.py::test_bad": ("tests/test_a.py", "assert 2 == 3"),
        "tests/test_a.py::test_teardown": ("tests/test_a.py", "OSError: [redacted]"),
    }
    assert "hunter2" not in results.model_dump_json()
    assert (blank.path / "own.xml").exists()
    plain = blank.execute("make", "test")
    assert without_times(checks.output) == without_times(plain.stdout + plain.stderr)


def test_pytest_reports_when_a_script_behind_make_replaces_pythonpath(checks, blank):
    blank.write(
        {
            "Makefile": "test:\n\tsh scripts/t.sh\n",
            "scripts/t.sh": "PYTHONPATH=src pytest",
            "src/lib.py": "",
            "tests/test_a.py": "import lib\ndef test_a(): pass",
        }
    )
    blank.env["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"

    assert outcomes(checks.run("make test")) == {"tests/test_a.py::test_a": "passed"}


def test_pytest_names_tests_from_the_top_and_tells_nothing_from_unknown(checks, blank):
    blank.write(
        {
            "a/pytest.ini": "",
            "a/test_a.py": "def test_a(): pass",
            "b/test_b.py": "import absent",
            "c/conftest.py": "1 / 0",
            "d/test_d.py": "import os\ndef test_a(): assert 0\ndef test_b(): os._exit(1)",
        }
    )
    blank.env["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"

    assert outcomes(checks.run("(cd a && pytest -p xdist -n1); pytest b; pytest c")) == {
        "a/test_a.py::test_a": "passed",
        "b/test_b.py": ("unloadable", "ModuleNotFoundError: No module named 'absent'"),
        "c/conftest.py": ("unloadable", "ZeroDivisionError: division by zero"),
    }
    assert checks.run_files("pytest -q -k nothing b", "a/test_a.py") == SuiteResults()
    assert checks.run("pytest d") is None
    assert checks.run("python -c 'import unittest'") is None


UNITTEST = """
import unittest, helper

class Test(unittest.TestCase):
    def test_ok(self):
        inner = unittest.FunctionTestCase(self.fail)
        unittest.TextTestRunner().run(inner)
    def test_sub(self):
        for n in (1, 2):
            with self.subTest(n=n): self.assertEqual(n, 1)
    @unittest.expectedFailure
    def test_expected(self): self.fail()
"""


def test_unittest(checks, blank):
    blank.write({"t/test_a.py": UNITTEST, "t/helper.py": "", "t/test_b.py": "import absent"})
    check, failure = "python -m unittest discover -s t", ("t/test_a.py", "AssertionError: 2 != 1")
    own = {
        "t/test_a.py::Test::test_ok": "passed",
        "t/test_a.py::Test::test_expected": "skipped",
        "t/test_a.py::Test::test_sub[n=1]": "passed",
        "t/test_a.py::Test::test_sub[n=2]": failure,
        "t/test_a.py::Test::test_sub": failure,
    }
    whole = own | {"test_b": ("unloadable", "ModuleNotFoundError: No module named 'absent'")}

    assert outcomes(checks.run(check)) == whole
    assert (outcomes(checks.run_files(check, "t/test_a.py")), checks.code) == (own, 1)
    assert outcomes(checks.run_files(check, "elsewhere/test_a.py")) == whole
    assert (checks.goes_on(check), checks.goes_on(f"{check} --failfast")) == (True, False)


JAVASCRIPT = """
describe("sum", () => {
  it("adds", () => {});
  it("adds", () => {});
  it("carries", () => { %s; });
  it.skip("waits", () => {});
});
it("starts another", () => {
  const { spawnSync } = require("child_process");
  spawnSync(process.execPath, ["--test", "inner.js"]);
});
"""


@pytest.mark.parametrize(
    ("script", "head", "assertion"),
    [
        ("NODE_OPTIONS=--no-warnings jest -i", "", "expect(2).toBe(3)"),
        ("vitest run --globals", "", "expect(2).toBe(3)"),
        (
            "node --test",
            'const { describe, it } = require("node:test");',
            'require("assert").strictEqual(2, 3)',
        ),
    ],
    ids=["jest", "vitest", "node"],
)
def test_javascript_runners_behind_npm(checks, blank, script, head, assertion):
    blank.needs_node_tools()
    scripts = {"pretest": "touch built", "test": script}
    blank.write(
        {
            "package.json": json.dumps({"scripts": scripts}),
            "a.test.js": head + JAVASCRIPT % assertion,
            "b.test.js": 'throw new TypeError("at the top");',
            "inner.js": 'require("node:test")("inner", () => {});',
        }
    )
    own = {
        "a.test.js > sum > adds": "passed",
        "a.test.js > sum > adds[2]": "passed",
        "a.test.js > sum > carries": ("a.test.js", ANY),
        "a.test.js > sum > waits": "skipped",
        "a.test.js > starts another": "passed",
    }

    whole = outcomes(checks.run("npm test"))

    assert whole == own | {"b.test.js": ("unloadable", ANY)}
    assert {"2", "3"} <= set(re.findall(r"\d", whole["a.test.js > sum > carries"][1]))
    assert "at the top" in whole["b.test.js"][1]
    assert "carries" in checks.output
    assert not re.search("deprecated|results.cjs", checks.output)
    (blank.path / "built").unlink()
    assert outcomes(checks.run_files("npm test", "a.test.js")) == own
    assert (blank.path / "built").exists()
    assert checks.goes_on("npm test")


def test_node_reports_when_a_script_behind_make_replaces_its_options(checks, blank):
    blank.needs_node_tools()
    blank.write(
        {
            "Makefile": "test:\n\tsh scripts/t.sh\n",
            "scripts/t.sh": "NODE_OPTIONS=--no-warnings node --test",
            "a.test.js": 'require("node:test")("adds", () => {});',
        }
    )

    assert outcomes(checks.run("make test")) == {"a.test.js > adds": "passed"}


def test_mocha(checks, blank):
    blank.needs_node_tools()
    tests = 'it("adds", () => {}); it("waits"); it("carries", () => { throw Error("no"); });'
    blank.write({"test/a.js": f'describe("sum", () => {{ {tests} }});'})

    assert (checks.goes_on("mocha"), checks.goes_on("mocha --bail")) == (True, False)
    for check in ("mocha", "mocha --node-option=no-warnings"):
        assert outcomes(checks.run(check)) == {
            "test/a.js > sum > adds": "passed",
            "test/a.js > sum > waits": "skipped",
            "test/a.js > sum > carries": ("test/a.js", ANY),
        }

    blank.write({f"test/{name}.js": 'it("works", () => {});' for name in "bc"})
    blank.write({".mocharc.json": '{"spec": "./test/**/*.js"}'})
    for files in (["test/b.js"], ["test/b.js", "test/c.js"]):
        results = checks.run_files("mocha", *files)
        assert outcomes(results) == {f"{file} > works": "passed" for file in files}


PLAYWRIGHT = """
const { test, expect } = require(process.env.LIBRARY);
test.describe("page", () => {
  test("opens", () => {});
  test.skip("waits", () => {});
  test("closes", () => expect(1).toBe(2));
  test("passes when it is retried", () => expect(test.info().retry).toBe(1));
});
"""


def test_playwright_reports_beside_the_projects_own_reporter(checks, blank):
    blank.needs_node_tools()
    if not (library := NODE_TOOLS / "@playwright/test").is_dir():
        pytest.skip("run `npm install` in tests/tools")
    blank.env["LIBRARY"] = str(library)
    settings = "module.exports = { testDir: 'e2e', retries: 1, reporter: 'dot', workers: 1 };"
    blank.write({"e2e/a.spec.js": PLAYWRIGHT, "playwright.config.js": settings})

    assert outcomes(checks.run("playwright test")) == {
        "e2e/a.spec.js > page > opens": "passed",
        "e2e/a.spec.js > page > waits": "skipped",
        "e2e/a.spec.js > page > closes": ("e2e/a.spec.js", ANY),
        "e2e/a.spec.js > page > passes when it is retried": "passed",
    }
    assert "1 flaky" in checks.output
    blank.write({"e2e/a.spec.js": "throw Error('broken');"})
    assert outcomes(checks.run("playwright test"))["e2e/a.spec.js"] == ("unloadable", ANY)


def test_tests_that_a_task_runner_may_replay_from_its_cache_are_not_counted(checks, blank):
    blank.needs_node_tools()
    blank.write({"nx.json": "{}", "check.sh": "node --test"})

    assert checks.run("sh check.sh") is None
    assert checks.run("node --test") == SuiteResults()


RUST = """
/// ```
/// assert_eq!(one::two(), 2);
/// ```
/// ```no_run
/// loop {}
/// ```
pub fn two() -> u8 { 2 }

#[cfg(test)]
mod tests {
    #[test] #[should_panic] fn panics() { panic!() }
    #[test] #[ignore = "slow"] fn waits() {}
    #[test] fn bad() {
        println!("running 1 test\\ntest inner ... ok\\ntest result: ok.");
        assert_eq!(super::two(), 3)
    }
}
"""


def test_cargo_names_tests_even_when_it_is_quiet(checks, blank):
    checks.needs("cargo", "rustc", "rustdoc")
    crate = '[package]\nname = "{}"\nversion = "0.1.0"\nedition = "2021"\n'
    blank.write(
        {
            "Cargo.toml": crate.format("one") + '[workspace]\nmembers = ["two"]\n',
            "src/lib.rs": RUST,
            "tests/it.rs": "#[test] fn works() {}",
            "two/Cargo.toml": crate.format("two"),
            "two/src/main.rs": "fn main() {}\n#[test] fn aborts() { std::process::abort() }",
        }
    )
    check = "cargo test -q --offline --workspace --no-fail-fast"
    cause = "assertion `left == right` failed left: 2 right: 3"

    assert outcomes(checks.run(check)) == {
        "src/lib.rs::tests::panics": "passed",
        "src/lib.rs::tests::waits": "skipped",
        "src/lib.rs::tests::bad": (None, cause),
        "src/lib.rs::two (doctest)": "passed",
        "src/lib.rs::two (doctest)[2]": "passed",
        "tests/it.rs::works": "passed",
        "two/src/main.rs": ("unloadable", ANY),
    }
    assert not re.search("Compiling|Running|works", checks.output)
    assert checks.code == 101
    assert (checks.goes_on(check), checks.goes_on("cargo test --offline")) == (True, False)
    alone = checks.run_files("cargo test -v --offline", "tests/it.rs")
    assert outcomes(alone) == {"tests/it.rs::works": "passed"}
    blank.write({"tests/it.rs": "#[test] fn works() { absent() }"})
    assert outcomes(checks.run_files(check, "tests/it.rs")) == {
        "one": ("unloadable", "error[E0425]: cannot find function `absent` in this scope")
    }


CMAKE = """
cmake_minimum_required(VERSION 3.16)
project(p NONE)
enable_testing()
add_test(NAME ok COMMAND true)
add_test(NAME a.bad COMMAND sh -c "echo 2 is not 3; false")
foreach(name expected off skips)
  add_test(NAME ${name} COMMAND false)
endforeach()
add_test(NAME unbuilt COMMAND absent)
set_tests_properties(expected PROPERTIES WILL_FAIL ON)
set_tests_properties(off PROPERTIES DISABLED ON)
set_tests_properties(skips PROPERTIES SKIP_RETURN_CODE 1)
add_test(NAME silent COMMAND true)
set_tests_properties(silent PROPERTIES PASS_REGULAR_EXPRESSION "done")
"""


def test_ctest(checks, blank):
    checks.needs("cmake", "ctest")
    blank.write({"CMakeLists.txt": CMAKE})
    expected = {
        **dict.fromkeys(("ok", "expected"), "passed"),
        **dict.fromkeys(("off", "skips"), "skipped"),
        "a.bad": (None, "Failed: 2 is not 3"),
        "unbuilt": ("unloadable", ANY),
        "silent": (None, ANY),
    }

    assert outcomes(checks.run("cmake -B build && make -C build test")) == expected
    assert outcomes(checks.run("ctest --test-dir build -j2 --output-on-failure")) == expected
    assert checks.run("ctest --test-dir build -R nothing") == SuiteResults()
    assert checks.run("ctest --test-dir build -N") is None


def test_ctest_builds_and_runs_only_the_files_that_have_a_test_of_their_name(checks, blank):
    checks.needs("cmake", "ctest", "make", "cc")
    sources = {"one": "tests/one.c", "two": "tests/two.c", "other": "tests/three.c"}
    sources |= {"twin": "tests/twin.c", "second": "test/twin.c"}
    rules = (f"add_executable({one} {sources[one]})\nadd_test({one} {one})" for one in sources)
    start = "cmake_minimum_required(VERSION 3.10)\nproject(p C)\nenable_testing()"
    blank.write(dict.fromkeys(sources.values(), "int main(void) { return 0; }\n"))
    blank.write({"CMakeLists.txt": "\n".join([start, *rules])})
    blank.execute("sh", "-c", "git init -q && git add .")
    check = f"cmake -S . -B build && {CTEST}"

    assert checks.run_files(check, "tests/one.c", "tests/two.c").passed == ("one", "two")
    assert not (blank.path / "build/other").exists()
    for unmatched in ("tests/three.c", "test/twin.c"):
        assert set(checks.run_files(check, "tests/one.c", unmatched).passed) == set(sources)


GO = """package a
import ("os/exec"; "testing")
func TestOk(t *testing.T) { t.Log("hidden"); exec.Command("go", "test", "../c").Run() }
func TestSkips(t *testing.T) { t.Skip() }
func TestSub(t *testing.T) {
    t.Run("one", func(t *testing.T) {})
    t.Run("two", func(t *testing.T) { t.Errorf("got %d", 2) })
}
"""


def test_go(checks, blank):
    checks.needs("go")
    blank.env |= {"GOPROXY": "off", "CGO_ENABLED": "0"}
    blank.write(
        {
            "go.mod": "module example.com/m\ngo 1.19\n",
            "a/a_test.go": GO,
            "b/b_test.go": 'package b\nimport "testing"\nfunc TestB(t *testing.T) { absent() }',
            "c/c_test.go": 'package c\nimport "testing"\nfunc TestC(t *testing.T) {}',
        }
    )
    own = {
        "example.com/m/a::TestOk": "passed",
        "example.com/m/a::TestSkips": "skipped",
        "example.com/m/a::TestSub": ("a/a_test.go", ""),
        "example.com/m/a::TestSub[one]": "passed",
        "example.com/m/a::TestSub[two]": ("a/a_test.go", "got 2"),
    }
    whole = own | {
        "example.com/m/b": ("unloadable", "b/b_test.go:3:28: undefined: absent"),
        "example.com/m/c::TestC": "passed",
    }

    assert outcomes(checks.run("go test ./...")) == whole
    assert outcomes(checks.run("go test ./...")) == whole
    assert "(cached)" in checks.output
    plain = blank.execute("go", "test", "./...")
    shown, usual = (without_times(one) for one in (checks.output, plain.stdout + plain.stderr))
    assert sorted(shown.split("\n")) == sorted(usual.split("\n"))
    assert outcomes(checks.run("go test -v ./...")) == whole
    assert outcomes(checks.run("go test -json ./...")) == whole
    assert (checks.goes_on("go test ./a"), checks.goes_on("go test ./...")) == (True, False)
    assert outcomes(checks.run_files("go vet ./... && go test ./...", "a/a_test.go")) == own


_PLUGIN = "<plugin><artifactId>maven-{}-plugin</artifactId><version>{}</version></plugin>"
_PLUGINS = {"resources": "3.3.0", "compiler": "3.10.1", "surefire": "2.22.3"}
_DEBIANS_PLUGINS = Path("/usr/share/maven-repo/org/apache/maven/plugins")
POM = f"""<project><modelVersion>4.0.0</modelVersion>
<groupId>p</groupId><artifactId>p</artifactId><version>1</version>
<properties><maven.compiler.source>8</maven.compiler.source>
<maven.compiler.target>8</maven.compiler.target></properties>
<dependencies><dependency><groupId>junit</groupId><artifactId>junit</artifactId>
<version>4.x</version></dependency></dependencies>
<build><plugins>{"".join(_PLUGIN.format(*plugin) for plugin in _PLUGINS.items())}
</plugins></build></project>"""
GRADLE = """apply plugin: 'java'
dependencies {
    testImplementation files('/usr/share/java/junit4.jar', '/usr/share/java/hamcrest.jar')
}
"""
JAVA = "package p; import org.junit.*; public class %s { @Test public void ok() {} %s }"


@pytest.mark.long
@pytest.mark.parametrize(
    "check",
    [
        "mvn -q -o -Dmaven.repo.local=/usr/share/maven-repo test",
        "gradle --offline --no-daemon test",
    ],
    ids=["maven", "gradle"],
)
def test_maven_and_gradle_with_debians_libraries(checks, blank, check):
    checks.needs(check.split()[0])
    plugins = [_DEBIANS_PLUGINS / f"maven-{name}-plugin/{at}" for name, at in _PLUGINS.items()]
    if not all(path.exists() for path in (Path("/usr/share/java/junit4.jar"), *plugins)):
        pytest.skip("Debian 12's JUnit and Maven plugins are not installed: see .ci/run")
    blank.env["GRADLE_USER_HOME"] = str(blank.home / ".gradle")
    # A JVM that runs for seconds spends half of them on its optimising compiler.
    blank.env["JAVA_TOOL_OPTIONS"] = "-XX:TieredStopAtLevel=1 -XX:+UseSerialGC"
    bad = (
        "@Test public void bad() { Assert.assertEquals(3, 2); } @Ignore @Test public void off() {}"
    )
    a, b = "src/test/java/p/ATest.java", "src/test/java/p/BTest.java"
    blank.write({"pom.xml": POM, "build.gradle": GRADLE, b: JAVA % ("BTest", "")})
    own = {"p.BTest::ok": "passed"}

    assert outcomes(checks.run(check)) == own
    assert outcomes(checks.run(check)) == own, "it was taken for up to date"
    blank.write({a: JAVA % ("ATest", bad)})
    assert outcomes(checks.run(check)) == own | {
        "p.ATest::ok": "passed",
        "p.ATest::off": "skipped",
        "p.ATest::bad": (a, ANY),
    }
    assert outcomes(checks.run_files(check, b)) == own
    blank.write({a: JAVA % ("ATest", "Absent absent;")})
    assert list(outcomes(checks.run(check)).values()) == [("unloadable", ANY)]


def test_tox(checks, blank):
    blank.write(
        {
            "tox.ini": "[testenv]\nskip_install = true\ncommands = python -m unittest\n",
            "test_a.py": UNITTEST,
            "helper.py": "",
        }
    )

    assert outcomes(checks.run("tox -e py"))["test_a.py::Test::test_ok"] == "passed"
