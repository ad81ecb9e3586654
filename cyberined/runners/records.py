"""The form in which every runner's outcomes arrive.

A hook in a runner writes a file of JSON lines: a `Record` as an array for each outcome, and then
`END`. A file without that line is of a runner that crashed, or whose output was not understood.
"""

import re
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Literal, NamedTuple

REPORTS_VARIABLE = "CYBERINE_TEST_REPORTS"
"""The directory for those files. A runner unsets it for its tests, so that theirs do not count."""
TOP_VARIABLE = "CYBERINE_TEST_TOP"
GO_ON_VARIABLE = "CYBERINE_TEST_GO_ON"
"""If it is set, a runner that has run all its tests and failed only in tests exits 0."""
END = b'"end"'
MAX_KEPT_LINES = 200
"""The most lines that are kept of one test's output."""

_COLOUR = re.compile(r"\x1b(\[[0-9;]*m|\(B)")

Status = Literal["skipped", "passed", "failed", "unloadable"]


class UnreadableReportError(Exception):
    """Some tests ran whose outcomes are not known."""


class Record(NamedTuple):
    name: str
    status: Status
    file: str | None = None
    message: str = ""


def numbered(records: Iterable[Record]) -> Iterator[Record]:
    """Tell tests of one name apart, as the cases of a parametrised test: `a`, `a[2]`, `a[3]`."""
    seen = Counter[str]()
    for record in records:
        seen[record.name] += 1
        number = seen[record.name]
        yield record if number == 1 else record._replace(name=f"{record.name}[{number}]")


def text_of(line: bytes) -> str:
    """Return a line of a program's output without its colours and its line end."""
    return _COLOUR.sub("", line.decode(errors="replace")).rstrip("\r\n")
