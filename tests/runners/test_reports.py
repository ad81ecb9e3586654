"""Reports as untrusted input: stale, hostile, malformed and very large."""

import json
import sys
import tracemalloc
from contextlib import suppress
from pathlib import Path

from hypothesis import given, settings
from hypothesis import strategies as st

from cyberined.model.evidence import SuiteResults
from cyberined.runners.cargo import CargoTest
from cyberined.runners.collector import MAX_REPORT_BYTES
from cyberined.runners.ctest import CtestOutput
from cyberined.runners.go import GoTest
from cyberined.runners.junit import read_junit
from cyberined.runners.records import END, UnreadableReportError
from cyberined.runners.results import MAX_ALL_MESSAGES, MAX_MESSAGE, read_records, suite_results
from tests.runners.conftest import outcomes

JUNIT = f"""<testsuites><testsuite name="outer"><testsuite name="inner">
<testcase name="a"/><testcase name="a"/>
<testcase classname="C" name="b()"><skipped/></testcase>
<testcase classname="C" name="c" file="./t/c.rb"><failure message="2 is
not 3">{"x" * (MAX_MESSAGE - 20)} hunter2hunter2</failure></testcase>
<testcase classname="C" name="d" file="../d.rb"><error>Boom</error></testcase>
<testcase classname="C" name="e"><flakyFailure message="once"/></testcase>
</testsuite></testsuite></testsuites>"""


def test_only_a_report_that_this_check_wrote_and_that_is_safe_is_read(checks, blank):
    entity = '<!DOCTYPE a [<!ENTITY e "x">]><testsuite><testcase name="&e;"/></testsuite>'
    blank.write({"junit": JUNIT, "entity": entity, "out/keep": ""})

    def after(command):
        return checks.run(command, report="out/*.xml", secrets=["hunter2hunter2"])

    results = after("cp -p junit out/a.xml")
    assert outcomes(results) == {
        **dict.fromkeys(("inner::a", "inner::a[2]", "C::e"), "passed"),
        "C::b": "skipped",
        "C::c": ("t/c.rb", "2 is not 3"),
        "C::d": (None, "Boom"),
    }
    assert "hunter" not in results.model_dump_json()
    assert after("true") is None
    assert after("cp -p junit out/a.xml") == results
    assert after("echo '<testsuites/>' >out/a.xml") == SuiteResults()
    assert after("cp junit out/a.xml; cp entity out/b.xml") is None
    assert after("head -c 200 junit >out/a.xml") is None
    assert after(f"cp junit out/a.xml; truncate -s {MAX_REPORT_BYTES + 1} out/a.xml") is None
    assert after("rm out/*; mkfifo out/a.xml") is None
    assert after("rm out/*; ln -s ../junit out/a.xml") is None
    assert after("rm -r out; mkdir real; cp junit real/a.xml; ln -s real out") is None


def read_with(kind, lines):
    run = kind.of(
        [kind.__name__[:-4].lower(), "test", "-q"], Path("/a"), Path("/a"), lambda *_: None
    )
    for line in lines:
        run.read(line, False)
    return run.records(1)


def read_ctest(lines):
    (output := CtestOutput()).read(b"".join(lines))
    return output.records(lambda _: b"".join(lines).decode(errors="replace"))


def go_event(action, **more):
    return json.dumps({"Action": action, "Package": "p", **more})


# For each format: its reader, and a report's first lines, the lines of one test, and its last.
FORMATS = {
    "records": (
        lambda lines: read_records(b"".join(lines)),
        [[], ['["t@", "passed", null, ""]', '["u@", "failed", "f", "\\ud800"]'], [END.decode()]],
    ),
    "junit": (
        lambda lines: read_junit(b"".join(lines)),
        [
            ['<?xml version="1.0" encoding="utf-8"?>', "<testsuite>"],
            ['<testcase name="t@"/>', '<testcase name="u@"><error/></testcase>'],
            ["</testsuite>"],
        ],
    ),
    "cargo": (
        lambda lines: read_with(CargoTest, lines),
        [
            ["     Running tests/a.rs (deps/a-0123456789abcdef)", "running 2 tests"],
            ["test t@ ... ok", "test a.rs - u@ (line 1) ... FAILED"],
            ["failures:", "---- t0 stdout ----", "failures:", "    t0", "test result: FAILED."],
        ],
    ),
    "go": (
        lambda lines: read_with(GoTest, lines),
        [
            [go_event("output", Test="t0", Output="    a.go:1: x\n")],
            [go_event("pass", Test="t@"), go_event("fail", Test="u@/v")],
            [go_event("fail")],
        ],
    ),
    "ctest": (
        read_ctest,
        [
            ["Test project /a"],
            ["1/2 Test #1: t@ ...   Passed  0.1 sec", "2/2 Test #2: u@ ...***Failed  0.1 sec"],
            ["50% tests passed"],
        ],
    ),
}


def report(kind, tests):
    first, each, last = FORMATS[kind][1]
    middle = (line.replace("@", str(number)) for number in range(tests // 2) for line in each)
    return [f"{line}\n".encode() for line in (*first, *middle, *last)]


_PLACE = st.integers(0, 60)


@settings(max_examples=400)
@given(
    st.sampled_from(sorted(FORMATS)),
    st.lists(st.tuples(_PLACE, _PLACE, _PLACE, st.none() | st.binary(max_size=6)), max_size=5),
)
def test_a_damaged_report_gives_sound_results_or_none(kind, damages):
    lines = report(kind, 4)
    for one, other, column, noise in damages:
        one, other = one % len(lines), other % len(lines)
        damaged = lines[one][:column] + (noise or b"") + lines[one][column + other % 3 :]
        lines[one] = lines[other] if noise is None else damaged

    with suppress(UnreadableReportError):
        results = suite_results(FORMATS[kind][0](lines), str)
        names = [*results.passed, *results.skipped, *results.failed_names]
        assert len(set(names)) == len(names)
        assert SuiteResults.model_validate_json(results.model_dump_json()) == results


def cost(kind, tests):
    """Count the calls and the peak memory that reading a report takes."""
    lines, calls = report(kind, tests), 0

    def count(*_):
        nonlocal calls
        calls += 1

    tracemalloc.start()
    sys.setprofile(count)
    try:
        results = suite_results(FORMATS[kind][0](lines), str)
    finally:
        sys.setprofile(None)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    assert len(results.executed) == tests
    return calls, peak


def test_work_and_memory_grow_in_proportion():
    for kind in FORMATS:
        cost(kind, 2)  # for the imports
        for small, large in zip(cost(kind, 100), cost(kind, 800), strict=True):
            assert large < 10 * small, kind


def test_messages_are_bounded_in_total():
    records = ((f"t{number}", "failed", None, "cause\n" + "x" * 9999) for number in range(300))
    lines = [json.dumps(record).encode() for record in records]

    failed = suite_results(read_records(b"\n".join([*lines, END])), str).failed

    assert (len(failed[0].message), failed[-1].message) == (MAX_MESSAGE, "cause")
    assert sum(len(test.message) for test in failed) < 1.1 * MAX_ALL_MESSAGES


def test_a_run_reads_100_000_tests_and_several_runners_in_one_check(project):
    project.needs_sandbox()
    project.needs_node_tools()
    cases = "seq 100000 | sed 's|.*|<testcase name=\"t&\"/>|'"
    project.commit(
        {
            ".gitignore": "*.xml\n__pycache__/\n",
            "check.sh": f"(echo '<testsuite>'; {cases}; echo '</testsuite>') >big.xml\n"
            "node --test && python -m unittest",
            "a.test.js": 'require("node:test")("works", () => {});',
            "test_a.py": "import unittest\nclass T(unittest.TestCase):\n def test_a(self): pass",
        }
    )
    project.configure(check="sh check.sh", check_report="*.xml")
    project.engine("a", "echo x >x")

    project.run("--fleet=a")

    assert project.landings() == ["r"]
    shown = project.cli("show", "r").stdout
    assert "100002 passed" in shown.replace(",", "")
    assert len(shown) < 5000
