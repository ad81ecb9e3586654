"""Reading ctest's lines in a check's output.

`make test` starts ctest by its full path, and the build directory may be anywhere, so neither an
option nor a file would always reach it.
"""

import re
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from cyberined.runners.records import Record, Status, UnreadableReportError, text_of

_START = "Test project "
_END = re.compile(r"\d+% tests passed|Total Tests: \d|No tests were found")
# A failure that quotes a regular expression has its time on a later line.
_RESULT = re.compile(
    r" *(?:\d+/\d+ +)?Test +#\d+: (.+?) \.+(?:   |\*\*\*)(\w.*?)(?: +[\d.]+ sec|\. Regex=\[.*)$"
)
_NEXT = re.compile(r" +Start +\d+: ")
_LOGGED = re.compile(r"^\d+/\d+ Test: ", re.MULTILINE)
_KEPT_LINES = 30
_MAX_LINE = 4096


@dataclass
class _Run:
    directory: str
    outcomes: dict[str, tuple[str, deque[str] | None]] = field(default_factory=dict)


@dataclass
class CtestOutput:
    _runs: list[_Run] = field(default_factory=list)
    _depth: int = 0
    """Over 1 in the output of a ctest that a test has started."""
    _output: deque[str] | None = None

    @property
    def has_started(self) -> bool:
        return bool(self._runs)

    def read(self, lines: bytes) -> None:
        if self._depth or _START.encode() in lines:
            for line in lines.splitlines():
                self._read_line(text_of(line))

    def records(self, log_in: Callable[[str], str]) -> Iterator[Record]:
        """`log_in` returns the text of a build directory's LastTest.log."""
        if self._depth and self._runs[-1].outcomes:  # with no tests, it ends on stderr
            raise UnreadableReportError("ctest did not finish")
        for run in self._runs:
            has_failure = any(output is not None for _, output in run.outcomes.values())
            logged = _outputs_in(log_in(run.directory)) if has_failure else {}
            for name, (result, output) in run.outcomes.items():
                lines = [*filter(None, output or logged.get(name) or [])]
                cause = f"{result}: {lines[-1]}" if lines else result
                yield Record(name, _status(result), None, "\n".join([cause, *lines]))

    def _read_line(self, line: str) -> None:
        if line.startswith(_START):
            if not (self._depth and self._runs[-1].outcomes):
                self._runs.append(_Run(line.removeprefix(_START)))
                self._depth, self._output = 0, None
            self._depth += 1
        elif self._depth and _END.match(line):
            self._depth -= 1
            if line.startswith("Total Tests") and not self._depth:
                self._runs.pop()  # it only listed them
        elif self._depth == 1 and (found := _RESULT.match(line[:_MAX_LINE])):
            has_failed = _status(found[2]) in ("failed", "unloadable")
            self._output = deque(maxlen=_KEPT_LINES) if has_failed else None
            self._runs[-1].outcomes[found[1]] = found[2], self._output
        elif self._depth == 1 and _NEXT.match(line):
            self._output = None
        elif self._depth and self._output is not None and line:
            self._output.append(line)


def _status(result: str) -> Status:
    if result == "Passed":
        return "passed"
    if result in ("Skipped", "Not Run (Disabled)"):
        return "skipped"
    return "unloadable" if result == "Not Run" else "failed"


def _outputs_in(log: str) -> dict[str, list[str]]:
    outputs = {}
    for entry in _LOGGED.split(log)[1:]:
        output = entry.partition("\nOutput:\n")[2].partition("<end of output>")[0]
        outputs[entry.partition("\n")[0]] = output.split("\n")[1:][-_KEPT_LINES:]
    return outputs
