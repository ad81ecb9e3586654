"""Turning a check's records into its results: each name once, and every text bounded."""

import hashlib
import json
import re
from collections.abc import Callable, Iterable, Iterator
from pathlib import PurePosixPath

from pydantic import TypeAdapter

from cyberined.model.evidence import FailedTest, SuiteResults
from cyberined.runners.records import END, Record, Status, UnreadableReportError
from cyberined.text import plain

MAX_MESSAGE = 2000
MAX_ALL_MESSAGES = 200_000
"""Once the messages are this long together, further tests get only their cause."""
_MAX_CAUSE = 200
_MAX_NAME = 1000
_ADDRESS = re.compile(r"(?<= at )0x[0-9a-fA-F]+|(?<=:)0x[0-9a-f]{8,}")

_WEIGHT: dict[Status, int] = {"skipped": 0, "passed": 1, "failed": 2, "unloadable": 3}
_RECORD = TypeAdapter(Record)


def read_records(report: bytes) -> Iterator[Record]:
    *lines, last = report.rstrip(b"\n").split(b"\n")
    if last != END:
        raise UnreadableReportError("a runner did not finish its report")
    try:
        for line in lines:
            # Pydantic's own parser refuses the lone surrogates of names that are not UTF-8.
            yield _RECORD.validate_python(json.loads(line))
    except (ValueError, RecursionError):
        raise UnreadableReportError("a runner's report is malformed") from None


def suite_results(records: Iterable[Record], clean: Callable[[str], str]) -> SuiteResults:
    """Give each name one outcome: a test that ran several times has failed if it failed once.

    `clean` removes secrets and the worktree's path. It sees each text before that is cut.
    """
    outcomes: dict[str, Record] = {}
    for record in records:
        name = _name(clean(record.name))
        if name not in outcomes or _WEIGHT[record.status] > _WEIGHT[outcomes[name].status]:
            outcomes[name] = record
    failed, room = [], MAX_ALL_MESSAGES
    for name, (_, status, file, message) in outcomes.items():
        if status in ("failed", "unloadable"):
            message = plain(clean(message)).strip()
            cause = message.partition("\n")[0][:_MAX_CAUSE]
            message = message[:MAX_MESSAGE] if room > 0 else cause
            room -= len(message)
            file = _inside_the_tree(plain(clean(file or "")))
            failed.append(
                FailedTest(name=name, file=file, message=message, is_load_error=status != "failed")
            )
    return SuiteResults(
        passed=tuple(name for name, one in outcomes.items() if one.status == "passed"),
        skipped=tuple(name for name, one in outcomes.items() if one.status == "skipped"),
        failed=tuple(failed),
    )


def _name(text: str) -> str:
    name = _ADDRESS.sub("0x", plain(text)).replace("\n", "\\n")
    if len(name) <= _MAX_NAME:
        return name
    digest = hashlib.sha256(name.encode()).hexdigest()[:12]
    return f"{name[:_MAX_NAME]}…{digest}{']' if name.endswith(']') else ''}"


def _inside_the_tree(file: str) -> str | None:
    path = PurePosixPath(file)
    is_inside = path.parts and not path.is_absolute() and ".." not in path.parts
    return str(path) if is_inside and len(file) <= _MAX_NAME else None
