"""Gathering the results of one check's tests from all the places where its runners leave them."""

import os
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from cyberined.model.evidence import SuiteResults
from cyberined.redaction import Secrets
from cyberined.runners.asking import CheckedProject, ask_for_reports
from cyberined.runners.ctest import CtestOutput
from cyberined.runners.junit import java_reports, read_junit, untested_modules, with_java_source
from cyberined.runners.records import Record, UnreadableReportError
from cyberined.runners.results import read_records, suite_results
from cyberined.system.files import read_untrusted, remove_tree

MAX_REPORT_BYTES = 128 * 2**20
"""The limit for all the reports of one check together."""
TESTABLE_FILES = (
    *("**/*.py", "**/*.[jt]s", "**/*.[cm][jt]s", "**/*.[jt]sx", "**/package.json", "**/Cargo.toml"),
    *("**/*.go", "**/CMakeLists.txt", "**/pom.xml", "**/*.gradle*", ".gitmodules"),
)
"""A tree with none of these files has no tests for any of the runners that can be read."""
_MAX_CTEST_LOG_BYTES = 16 * 2**20
_JAVA_MANIFESTS = (
    *("pom.xml", "build.gradle", "build.gradle.kts", "settings.gradle", "settings.gradle.kts"),
)


@dataclass
class ReportCollector:
    command: str
    report: str | None
    """A glob of JUnit XML files."""
    worktree: Path
    cwd: Path
    """Where the check sees the worktree."""
    scratch: Path
    """A new directory that the check may write to."""
    _ctest: CtestOutput = field(default_factory=CtestOutput)
    _earlier: dict[Path, tuple[int, int]] = field(default_factory=dict)
    _room: int = MAX_REPORT_BYTES
    _uses_java: bool = False
    _uses_ctest: bool = False

    def prepare(self, env: Mapping[str, str]) -> dict[str, str]:
        """Note which reports are there from before, and return the check's environment."""
        self.worktree, self.scratch = self.worktree.resolve(), self.scratch.resolve()
        project = CheckedProject(self.worktree, self.command)
        self._uses_java = project.uses("mvn", *_JAVA_MANIFESTS) or project.uses("gradle")
        self._uses_ctest = project.uses("ctest", "CMakeLists.txt") or project.uses("cmake")
        self._earlier = {path: _version(path) for path in self._xml_reports()}
        for directory in {path.parent for path in self._earlier}:
            if directory.parent.name == "test-results":
                # Without this output, Gradle does not take the tests for up to date.
                remove_tree(directory / "binary")
        return {**env, **ask_for_reports(project, self.cwd, self.scratch, env)}

    def read_output(self, lines: bytes) -> None:
        if self._uses_ctest:  # else it is the output of some test
            self._ctest.read(lines)

    def results(self, secrets: Secrets, failure: str) -> SuiteResults | None:
        """Read the results. `failure` is the end of the check's output, if the check failed."""

        def clean(text: str) -> str:
            return secrets.redact_text(text).replace(f"{self.cwd}/", "")

        try:
            sources = list(self._sources(failure))
            records = (record for source in sources for record in source)
            return suite_results(records, clean) if sources else None
        except (UnreadableReportError, OSError):
            return None

    def _sources(self, failure: str) -> Iterator[Iterator[Record]]:
        """Yield the records of each runner that has started."""
        for path in sorted(self.scratch.glob("reports/*.jsonl")):
            yield read_records(self._read(path))
        if self._ctest.has_started:
            yield self._ctest.records(self._ctest_log)
        for path, module in sorted(self._xml_reports().items()):
            if self._earlier.get(path) != _version(path):
                yield self._read_xml(path, module, bool(failure))
        if self._uses_java and (errors := list(untested_modules(failure))):
            yield iter(errors)

    def _read_xml(self, path: Path, module: Path | None, check_failed: bool) -> Iterator[Record]:
        for record in read_junit(self._read(path), check_failed=check_failed):
            yield with_java_source(record, module, self.worktree) if module else record

    def _xml_reports(self) -> dict[Path, Path | None]:
        """Find the JUnit files, each with its Java module. None is reached through a link."""
        found: dict[Path, Path | None] = {}
        for path in self._named_reports():
            found |= dict.fromkeys(path.glob("**/*.xml") if path.is_dir() else [path])
        if self._uses_java:
            found |= dict(java_reports(self.worktree))
        return {path: module for path, module in found.items() if _has_no_link(path)}

    def _named_reports(self) -> list[Path]:
        # Git reads `a**b` as `a*b`, and Python refuses it.
        glob = re.sub(r"(?<=[^/*])\*{2,}|\*{2,}(?=[^/*])|\*{3,}", "*", self.report or "")
        return list(filter(_has_no_link, self.worktree.glob(glob))) if glob else []

    def _read(self, path: Path) -> bytes:
        size = path.lstat().st_size
        self._room -= size
        if self._room < 0 or not _has_no_link(path):
            raise UnreadableReportError("the reports are too large, or behind a link")
        return read_untrusted(path, size)

    def _ctest_log(self, directory: str) -> str:
        """Read the log that ctest has just replaced, if the build directory is in the worktree."""
        if "\0" in directory or not Path(directory).is_relative_to(self.cwd):
            return ""
        log = (
            self.worktree / Path(directory).relative_to(self.cwd) / "Testing/Temporary/LastTest.log"
        )
        if not (_has_no_link(log) and _version(log)[1] >= _version(self.scratch / "hooks")[1]):
            return ""
        return read_untrusted(log, _MAX_CTEST_LOG_BYTES).decode(errors="replace")


def _has_no_link(path: Path) -> bool:
    return os.path.realpath(path) == str(path)


def _version(path: Path) -> tuple[int, int]:
    """Identify a file's content by its change time, which no copy or `touch` can set back."""
    try:
        status = path.lstat()
    except OSError:
        return 0, 0
    return status.st_ino, status.st_ctime_ns
