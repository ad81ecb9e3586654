"""Reading the text of `cargo test`, as stable Rust has no other report."""

import os
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

from cyberined.runners.records import (
    MAX_KEPT_LINES,
    Record,
    Status,
    UnreadableReportError,
    numbered,
    text_of,
)

_QUIET = ("-q", "--quiet")
_RUNS_NO_TESTS = ("--no-run", "--list", "-h", "--help")
_PROGRESS = re.compile(r"(?=.{12} ) {0,11}[A-Z][a-z-]+ ")
_BINARY = re.compile(
    r" {5}Running (?:(?:unittests )?(?P<source>[^`(]+) \((?P<binary>.+)\)$"
    r"|`(?:.*? )??'?(?P<verbose>/[^=]*?/deps/[\w-]+-[0-9a-f]{16})['` ])"
)
_START = re.compile(r"running (\d{1,9}) tests?$")
# Not only at a line's start, as a test's own output may stand before it.
_TEST = re.compile(
    r"test ([^\s]{1,999}|\S{1,999} - .{0,999}?\(line \d{1,9}\))(?: - [a-z _]{1,20})? \.\.\. (\w*)"
)
_DOCTEST = re.compile(r"(.*?) - (.*?) ?\(line (\d{1,9})\)")
_SECTION = re.compile(r"---- (.+) stdout ----$")
_PANIC = re.compile(r"thread '.*panicked at ")


@dataclass
class _Target:
    """A test program, or a crate's doctests."""

    source: str | None
    binary: str = ""
    announced: int | None = None
    """None for a program with `harness = false`, which counts as one test."""
    depth: int = 0
    """Over 1 in the output of a test program that a test has started."""
    outcomes: dict[str, Status] = field(default_factory=dict)
    outputs: dict[str, list[str]] = field(default_factory=dict)
    section: list[str] | None = None
    listed: list[str] | None = None
    """The names under the latest `failures:`."""
    error: list[str] = field(default_factory=list)
    has_crashed: bool = False


@dataclass
class CargoTest:
    argv: list[str]
    directory: Path
    top: Path
    show: Callable[[bytes, bool], None]
    is_quiet: bool
    """Whether `--quiet` was given. It names no test, so it is dropped and imitated here."""
    needs_one_stream = True  # a program's name is on stderr, and its tests follow on stdout
    _targets: list[_Target] = field(default_factory=list)
    _build_errors: list[str] = field(default_factory=list)

    @classmethod
    def of(
        cls, argv: Sequence[str], cwd: Path, top: Path, show: Callable[[bytes, bool], None]
    ) -> Self | None:
        """Return None unless the command runs tests, and prints their usual text."""
        words = [word for word in argv[1:] if not word.startswith(("+", "-"))]
        has_format = any(word.startswith(("--format", "--message-format")) for word in argv)
        if words[:1] not in (["test"], ["t"]) or has_format or set(argv) & set(_RUNS_NO_TESTS):
            return None
        manifest = re.search(r"\0--manifest-path[=\0]([^\0]+)", "\0".join(argv))
        directory = (cwd / manifest[1]).parent.resolve() if manifest else cwd
        loud = [word for word in argv if word not in _QUIET]
        return cls(loud, directory, top, show, is_quiet=len(loud) < len(argv))

    def read(self, line: bytes, _is_stderr: bool) -> None:
        text, target = text_of(line), self._targets[-1] if self._targets else None
        if target and target.depth:
            if target.binary and "didn't exit successfully" in text and target.binary in text:
                target.depth, target.error = 0, [text.rpartition("` ")[2].strip("()")]
                target.has_crashed = True
            self.show(self._read_test_output(target, text) or line, False)
            return
        is_progress = bool(_PROGRESS.match(text))
        if (found := _BINARY.match(text[:4096])) and "--crate-name" not in text:
            binary = found["binary"] or found["verbose"]
            source = self._source_of(binary) or found["source"] or Path(binary).name[:-17]
            self._targets.append(_Target(self._from_the_top(source), Path(binary).name))
        elif text.startswith("   Doc-tests "):
            self._targets.append(_Target(None))
        elif target and (started := _START.match(text)):
            target.announced, target.depth = (target.announced or 0) + int(started[1]), 1
            target.section = target.listed = None
        elif target and text.startswith(("error: test failed", "error: doctest failed")):
            target.error.append(text)
        elif not target and (self._build_errors or text.startswith("error")):
            self._build_errors += [text][: MAX_KEPT_LINES - len(self._build_errors)]
        if not (is_progress and self.is_quiet):
            self.show(line, is_progress or not target or text.startswith("error"))

    @property
    def has_run_all_tests(self) -> bool:
        return "--no-fail-fast" in self.argv

    def records(self, code: int) -> Iterator[Record]:
        records = [record for target in self._targets for record in self._records_of(target)]
        yield from records
        if code and all(record.status in ("passed", "skipped") for record in records):
            output = "\n".join(self._build_errors)
            crate = re.search(r"could not compile `([\w-]+)`", output)
            yield Record(crate[1] if crate else "cargo test", "unloadable", None, output)

    def _read_test_output(self, target: _Target, text: str) -> bytes | None:
        """Note what a line says, and return what `--quiet` shows in its place."""
        if _START.match(text):
            target.depth += 1
        elif text.startswith("test result: "):
            target.depth -= 1
            if not target.depth:
                for name in target.listed or ():
                    target.outcomes[name] = "failed"
                return None
        if target.depth == 1 and text in ("failures:", "successes:"):
            target.section, target.listed = [], [] if text == "failures:" else None
        elif target.depth == 1 and (section := _SECTION.match(text)):
            target.section = target.outputs[_without_mode(section[1])] = []
            target.listed = None
        elif target.listed is not None and _without_mode(text[4:]) in target.outcomes:
            target.listed.append(_without_mode(text[4:]))
        elif target.section is not None:
            target.section += [text][: MAX_KEPT_LINES - len(target.section)]
        elif target.depth == 1 and " ... " in text:
            for name, word in _TEST.findall(text[-4096:]):
                target.outcomes[name] = "skipped" if word == "ignored" else "passed"
                if self.is_quiet and text.startswith("test ") and word in ("ok", "ignored"):
                    return b"." if word == "ok" else b"i"
        return None

    def _records_of(self, target: _Target) -> Iterator[Record]:
        source, error = target.source, "\n".join(target.error)
        if target.has_crashed:  # before it listed the tests that failed
            yield Record(source or "doctests", "unloadable", None, f"it crashed: {error}")
            return
        if target.depth or len(target.outcomes) < (target.announced or 0):
            raise UnreadableReportError("cargo did not name all its tests")
        if target.announced is None and source:
            yield Record(source, "failed" if error else "passed", source, error)
        elif error and "failed" not in target.outcomes.values():
            yield Record(source or "doctests", "unloadable", None, error)
        # A unit test stands in one of the crate's modules, and the text does not say in which.
        file = source if source and Path(source).parent.name == "tests" else None
        doctests = []
        for name, status in target.outcomes.items():
            message = _cause_first(target.outputs.get(name, [])) if status == "failed" else ""
            if doctest := _DOCTEST.fullmatch(name):
                stable = f"{self._from_the_top(doctest[1])}::{doctest[2] or 'crate'} (doctest)"
                doctests.append((int(doctest[3]), Record(stable, status, None, message)))
            else:
                yield Record(f"{source}::{name}", status, file, message)
        yield from numbered(record for _, record in sorted(doctests, key=lambda one: one[0]))

    def _source_of(self, binary: str) -> str | None:
        """Find a program's source from the workspace's top, as two crates may have `src/lib.rs`."""
        with suppress(OSError, ValueError), Path(f"{binary}.d").open(errors="replace") as rules:
            found = re.search(r": ((?:\\ |\S)+)", rules.readline(2**16))
            return found[1].replace("\\ ", " ") if found else None
        return None

    def _from_the_top(self, source: str) -> str:
        places = (place / source for place in (self.directory, *self.directory.parents))
        found = next(filter(os.path.isfile, places), None)
        return os.path.relpath(found, self.top) if found else source


def _without_mode(name: str) -> str:
    return re.sub(r" - (should panic|compile fail|compile)$", "", name)


def _cause_first(output: Sequence[str]) -> str:
    """Put a panic's message on the first line, without the place, which any edit may move."""
    start = next((at + 1 for at, line in enumerate(output) if _PANIC.match(line)), 0)
    cause = re.split(r"\n(?:note: run|stack backtrace|\n)", "\n".join(output[start:]).strip())[0]
    return "\n".join([" ".join(cause.split()), *filter(None, output)])
