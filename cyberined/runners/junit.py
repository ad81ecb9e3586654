"""Reading JUnit XML, and finding the files that Maven and Gradle write."""

import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NoReturn
from xml.etree.ElementTree import Element, TreeBuilder
from xml.parsers import expat

from cyberined.runners.records import Record, UnreadableReportError, numbered

_OUTPUT_DIRECTORIES = {
    "target": ("surefire-reports/TEST-*.xml", "failsafe-reports/TEST-*.xml"),
    "build": ("test-results/*/TEST-*.xml",),
}
_NO_MODULES = ("src", "node_modules", *_OUTPUT_DIRECTORIES)
_NOT_TESTED = re.compile(
    r"Failed to execute goal \S+:(?:testC|c)ompile \S+ on project ([^\s:]+)"
    r"|on project ([^\s:]+): .*The forked VM terminated"
    r"|Execution failed for task '((?::[\w.-]+)*:compile\w+)'"
)


def read_junit(report: bytes, *, check_failed: bool = False) -> list[Record]:
    """Read one test case at a time, so that the document is never in memory as a tree."""
    parser, records = expat.ParserCreate(), list[Record]()
    suites: list[dict[str, str]] = []
    builder, depth = TreeBuilder(), 0

    def start(tag: str, attributes: dict[str, str]) -> None:
        nonlocal builder, depth
        if depth or (suites and tag == "testcase"):
            builder, depth = builder if depth else TreeBuilder(), depth + 1
            builder.start(tag, attributes)
        elif tag in ("testsuites", "testsuite"):
            suites.append(attributes if tag == "testsuite" else {})
        elif not suites:
            raise UnreadableReportError("the report is not JUnit XML")

    def end(tag: str) -> None:
        nonlocal depth
        if depth:
            element, depth = builder.end(tag), depth - 1
            if not depth:
                records.append(_record(element, suites[-1]))
        elif tag in ("testsuites", "testsuite"):
            suites.pop()

    def refuse(*_: object) -> NoReturn:
        raise UnreadableReportError("the report has a DTD, which could declare entities")

    parser.buffer_text = True
    parser.StartDoctypeDeclHandler = refuse
    parser.StartElementHandler, parser.EndElementHandler = start, end
    parser.CharacterDataHandler = lambda text: builder.data(text) if depth else None
    try:
        parser.Parse(report, True)
    except (expat.ExpatError, ValueError, LookupError):  # the last two for its encoding
        raise UnreadableReportError("the report is not well-formed XML") from None
    final = _without_retried(records)
    # If nothing else explains a failed check, they were separate tests that share a name.
    is_unexplained = check_failed and not any(record.status == "failed" for record in final)
    return list(numbered(records if is_unexplained else final))


def _without_retried(records: list[Record]) -> list[Record]:
    """Drop each failure that a pass of the same name follows: the runner has retried the test."""
    passed_at = {one.name: at for at, one in enumerate(records) if one.status == "passed"}
    return [
        one
        for at, one in enumerate(records)
        if one.status != "failed" or passed_at.get(one.name, -1) < at
    ]


def _record(element: Element, suite: dict[str, str]) -> Record:
    from junitparser import Skipped, TestCase  # most checks do without

    case = TestCase.fromelem(element)  # type: ignore[no-untyped-call]
    group = case.classname or suite.get("name")
    # Gradle names a parametrised case `[1] its arguments`, and those may differ on each run.
    own = re.sub(r"^(\[\d+\]) .*", r"\1", case.name or "", flags=re.DOTALL).removesuffix("()")
    name = f"{group}::{own}" if group and group != own else own
    file, results = element.get("file") or suite.get("file"), case.result
    for result in results:
        if not isinstance(result, Skipped):
            trace = (result.text or "").strip()
            cause = " ".join((result.message or "").split()) or ("" if trace else result.type)
            return Record(name, "failed", file, f"{cause or ''}\n{trace}")
    has_run = not results and element.get("status") not in ("notrun", "disabled")
    return Record(name, "passed" if has_run else "skipped", file)


def java_reports(top: Path) -> Iterator[tuple[Path, Path]]:
    """Yield each report that Maven or Gradle has left, and the directory of its module."""
    for directory, names, _ in os.walk(top):
        for name in _OUTPUT_DIRECTORIES.keys() & names:
            for pattern in _OUTPUT_DIRECTORIES[name]:
                yield from ((one, Path(directory)) for one in Path(directory, name).glob(pattern))
        names[:] = [name for name in names if name not in _NO_MODULES and name[0] != "."]


def with_java_source(record: Record, module: Path, top: Path) -> Record:
    """Add a failed test's file, if that is where its class's name suggests."""
    if record.status != "failed":
        return record
    stem = re.split(r"::|\$", record.name)[0].replace(".", "/").lstrip("/")
    sources = (module / f"src/test/{one.format(stem)}" for one in ("java/{}.java", "kotlin/{}.kt"))
    found = next(filter(os.path.isfile, sources), None)
    return record._replace(file=str(found.relative_to(top))) if found else record


def untested_modules(output: str) -> Iterator[Record]:
    """Find the modules that did not compile or whose tests crashed, as those write no report."""
    for found in _NOT_TESTED.finditer(output):
        errors = re.findall(r"(?m)^.*\.(?:java|kt):.*$", output) or [found[0]]
        yield Record(found[1] or found[2] or found[3], "unloadable", None, "\n".join(errors))
