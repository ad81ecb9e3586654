"""Running cyberine with a wall clock that a test can put forward, as a sleeping machine does.

python tests/clock.py MODULE ARGUMENT...
"""

import os
import runpy
import sys
from datetime import datetime, timedelta
from pathlib import Path


def _lead(desk):
    path = Path(desk, "clock")
    return timedelta(seconds=float(path.read_text()) if path.exists() else 0)


class Clock:
    def __init__(self, project):
        self._desk = project.desk
        self.cyberine = (sys.executable, "-P", __file__, "cyberined")
        self.cyberined = (sys.executable, "-P", __file__, "cyberined.cli.daemon")

    def now(self):
        return datetime.now().astimezone() + _lead(self._desk)

    def advance(self, **duration):
        lead = _lead(self._desk) + timedelta(**duration)
        (draft := self._desk / "clock.new").write_text(str(lead.total_seconds()))
        draft.replace(self._desk / "clock")


class _Datetime(datetime):
    @classmethod
    def now(cls, tz=None):
        return datetime.now(tz) + _lead(os.environ["DESK"])


if __name__ == "__main__":
    from cyberined.model import base

    base.datetime = _Datetime
    del sys.argv[0]
    runpy.run_module(sys.argv[0], run_name="__main__")
