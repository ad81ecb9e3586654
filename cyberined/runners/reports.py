"""Asking a check's test runners for their results, and reading those once it has ended."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from importlib.resources import files
from itertools import chain
from pathlib import Path

from cyberined.model.evidence import SuiteResults
from cyberined.redaction import Secrets
from cyberined.runners.records import UnreadableReportError, read_records, suite_results
from cyberined.system.files import read_untrusted

MAX_REPORT_BYTES = 128 * 2**20


@dataclass
class ReportCollector:
    scratch: Path
    cwd: Path

    def prepare(self, env: Mapping[str, str]) -> dict[str, str]:
        hooks = self.scratch / "hooks"
        for directory in (hooks, self.scratch / "reports"):
            directory.mkdir(parents=True)
        for hook in files(__package__).joinpath("hooks").iterdir():
            (hooks / hook.name.removesuffix(".in")).write_bytes(hook.read_bytes())
        return {
            "CYBERINE_TEST_REPORTS": str(self.scratch / "reports"),
            "CYBERINE_TEST_ROOT": str(self.cwd),
            "PYTHONPATH": os.pathsep.join(filter(None, [str(hooks), env.get("PYTHONPATH")])),
        }

    def results(self, secrets: Secrets) -> SuiteResults | None:
        paths = sorted(self.scratch.glob("reports/*.jsonl"))
        reports = (read_records(read_untrusted(path, MAX_REPORT_BYTES)) for path in paths)
        try:
            return (
                suite_results(chain.from_iterable(reports), secrets.redact_text) if paths else None
            )
        except UnreadableReportError:
            return None
