"""A run's logs, each line under the name of its step."""

import asyncio
import json
import re
from pathlib import Path
from urllib.parse import unquote

from cyberined.cli.output import print_err, print_out
from cyberined.daemon.liveness import until_at_rest
from cyberined.runs.journal import Journal
from cyberined.system.tasks import first_of
from cyberined.text import plain
from cyberined.workspace.pool import log_directory

_POLL_SECONDS = 0.2
_GAP = re.compile(b"\0{16,}")  # what a worker wrote while no driver was listening


async def print_logs(journal: Journal, *, follow: bool, as_json: bool) -> None:
    directory = log_directory(journal.repo, journal.run.id)
    read_up_to: dict[Path, int] = {}

    def print_new(*, whole_lines: bool) -> None:
        for path in sorted(directory.glob("*.log")):
            with path.open("rb") as file:
                file.seek(read_up_to.get(path, 0))
                data = file.read()
            data = data[: data.rfind(b"\n") + 1] if whole_lines else data
            read_up_to[path] = read_up_to.get(path, 0) + len(data)
            if data:
                step = unquote(path.stem.partition("-")[2])
                data = _GAP.sub(b"[left out here; the worker sends it when the step ends]\n", data)
                lines = plain(data.decode(errors="replace")).removesuffix("\n").split("\n")
                print_out("\n".join(_line(step, line, as_json) for line in lines))

    async def keep_printing() -> None:
        while True:
            print_new(whole_lines=True)
            await asyncio.sleep(_POLL_SECONDS)

    if follow:
        await first_of(until_at_rest(journal), keep_printing())
    print_new(whole_lines=False)
    if not read_up_to:
        print_err(
            f"This machine has no logs of {journal.run.id}. See `cyberine show {journal.run.id}`."
        )


def _line(step: str, text: str, as_json: bool) -> str:
    return json.dumps({"step": step, "line": text}) if as_json else f"{step} | {text}"
