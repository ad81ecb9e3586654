"""Reading the events of `go test -json`, and showing them as the command would have without it."""

import json
import os
import re
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

from cyberined.runners.records import MAX_KEPT_LINES, Record, Status, text_of

_OTHER_MODES = {"c", "n", "list", "bench", "fuzz", "h", "help"}
_STATUSES: dict[str, Status] = {"pass": "passed", "skip": "skipped", "fail": "failed"}
_FRAMING = re.compile(r"=== [A-Z]+ | *--- (PASS|FAIL|SKIP): ")
_NOT_BUILT = re.compile(r"FAIL\s+(\S+) \[(build|setup) failed\]")
_LOCATION = re.compile(r"\s+[\w.-]+\.go:\d+: ?")


@dataclass
class _Test:
    status: Status | None = None
    heading: str = ""
    output: list[str] = field(default_factory=list)


@dataclass
class GoTest:
    argv: list[str]
    directory: Path
    top: Path
    show: Callable[[bytes, bool], None]
    flags: set[str]
    names_packages: bool
    """Whether the command names packages. go then shows one line for each that passes."""
    needs_one_stream = False
    _packages: dict[str, dict[str, _Test]] = field(default_factory=dict)
    """The tests of each package. The entry with an empty name is for the package itself."""
    _build_output: deque[str] = field(default_factory=lambda: deque(maxlen=MAX_KEPT_LINES))

    @classmethod
    def of(
        cls, argv: Sequence[str], cwd: Path, top: Path, show: Callable[[bytes, bool], None]
    ) -> Self | None:
        """Return None unless the command runs tests, and nothing else."""
        head = re.match(
            r"go(?:\0-C[=\0]([^\0]+))?\0test(?:\0-C[=\0]([^\0]+))?(?=\0|$)", "\0".join(argv)
        )
        if head is None:
            return None
        at = head[0].count("\0") + 1
        given = [*os.environ.get("GOFLAGS", "").split(), *argv[at:]]
        flags = {
            word.lstrip("-").removeprefix("test.").partition("=")[0]
            for word in given
            if word.startswith("-") and not word.endswith("=false")
        }
        if flags & _OTHER_MODES:
            return None
        names_packages = any(re.match(r"\.|\w[\w.-]*/|all$", word) for word in argv[at:])
        directory = cwd / (head[1] or head[2] or "")
        return cls([*argv[:at], "-json", *argv[at:]], directory, top, show, flags, names_packages)

    def read(self, line: bytes, is_stderr: bool) -> None:
        event = None if is_stderr else _event(line)
        if event is None or "json" in self.flags:
            self.show(line, is_stderr)
        if event is None:
            self._build_output.append(text_of(line))
            if not_built := _NOT_BUILT.match(text_of(line)):  # before Go 1.24
                self._packages[not_built[1]] = {"": _Test("failed")}
            return
        action, package, name, output = event
        if action == "build-output":
            self._build_output.append(output.rstrip("\n"))
            self._show_text(output, is_stderr=True)
        if not package:
            return
        tests = self._packages.setdefault(package, {"": _Test()})
        test = tests.setdefault(name, _Test())
        if "v" in self.flags:
            self._show_text(output)
        if output.lstrip().startswith("--- FAIL: "):
            test.heading = output.lstrip()
        elif output and not _FRAMING.match(output):
            test.output.append(output)
        if action in _STATUSES and test.status != "failed":  # `-count` repeats a test
            test.status = _STATUSES[action]
        if action in _STATUSES and not name and "v" not in self.flags:
            self._show_text("".join(self._short_output(tests)))

    def show_ending(self, code: int) -> None:
        has_failed = any(tests[""].status == "failed" for tests in self._packages.values())
        if code and has_failed and self.names_packages:
            self._show_text("FAIL\n")

    @property
    def has_run_all_tests(self) -> bool:
        """A package's program prints a bare `FAIL` only if it has not panicked or exited."""
        packages = (tests[""] for tests in self._packages.values())
        has_ended = (
            one.status in ("passed", "skipped") or "FAIL\n" in one.output for one in packages
        )
        return "failfast" not in self.flags and all(has_ended)

    def records(self, code: int) -> Iterator[Record]:
        records = [one for name in self._packages for one in self._records_of(name)]
        yield from records
        if code and all(record.status in ("passed", "skipped") for record in records):
            yield Record("go test", "unloadable", None, _cause_first(list(self._build_output)))

    def _show_text(self, text: str, *, is_stderr: bool = False) -> None:
        if text and "json" not in self.flags:
            self.show(text.encode(errors="replace"), is_stderr)

    def _short_output(self, tests: dict[str, _Test]) -> Iterator[str]:
        package = tests[""]
        if package.status != "failed" and self.names_packages:
            yield from package.output[-1:]
            return
        for name, test in list(tests.items())[1:]:
            if test.status in ("passed", "skipped"):  # what it printed, but not what it logged
                yield from (line for line in test.output if not line.startswith("    "))
            else:
                lines = filter(None, (test.heading, *test.output))
                yield from ("    " * name.count("/") + line for line in lines)
        yield from package.output

    def _records_of(self, package: str) -> Iterator[Record]:
        tests = dict(self._packages[package])
        whole = tests.pop("")
        # A test that never ended was running when the program crashed or ran out of time.
        unfinished: Status = "passed" if whole.status == "passed" else "failed"
        statuses = {name: test.status or unfinished for name, test in tests.items()}
        has_failure = "failed" in statuses.values()
        files = self._files_in(package) if has_failure else {}
        for name, status in statuses.items():
            function, _, case = name.partition("/")
            message = _cause_first(tests[name].output) if status == "failed" else ""
            label = f"{package}::{function}" + (f"[{case}]" if case else "")
            yield Record(label, status, files.get(function), message)
        if whole.status in ("failed", None) and not has_failure:
            is_built = whole.output and not _NOT_BUILT.match(whole.output[-1])
            output = whole.output if is_built else list(self._build_output)
            yield Record(package, "unloadable", None, _cause_first(output))

    def _files_in(self, package: str) -> dict[str, str]:
        """Find the file of each test function, in a package of the module that is at hand."""
        for place in (self.directory, *self.directory.parents):
            with suppress(OSError, ValueError):
                module = re.search(r'(?m)^module\s+"?([^\s"]+)', (place / "go.mod").read_text())
                if module and f"{package}/".startswith(f"{module[1]}/"):
                    return {
                        name: os.path.relpath(file, self.top)
                        for file in (place / package[len(module[1]) + 1 :]).glob("*_test.go")
                        for name in re.findall(r"(?m)^func (\w+)\(", file.read_text())
                    }
        return {}


def _event(line: bytes) -> tuple[str, str, str, str] | None:
    with suppress(ValueError, RecursionError):
        event = json.loads(line)
        if isinstance(event, dict) and "Action" in event:
            keys = ("Action", "Package", "Test", "Output")
            action, package, name, output = (str(event.get(key, "")) for key in keys)
            return action, package, name, output
    return None


def _cause_first(output: Sequence[str]) -> str:
    """Begin with a panic, or else with the last thing logged, without its line number."""
    lines = [line.rstrip("\n") for line in output if not line.startswith("# ")]
    panics = [line for line in lines if line.startswith("panic: ")]
    logged = [_LOCATION.sub("", line, 1) for line in lines if _LOCATION.match(line)]
    return "\n".join([*(panics[:1] or logged[-1:]), *lines[:MAX_KEPT_LINES]])
