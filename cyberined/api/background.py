"""Carrying a command out in a process of its own, which outlives the one that gave it."""

import asyncio
import json
import os
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

from cyberined.api.client import Client
from cyberined.api.commands import COMMANDS, Command
from cyberined.errors import CyberineError
from cyberined.system import process
from cyberined.system.interpreter import run_event_loop
from cyberined.text import last_lines, one_line

_POLL_SECONDS = 0.05


class Outcome(NamedTuple):
    run: str
    """The run that it acted on. After a `tell` to a run that has landed, this is a new one."""
    error: str | None = None
    hint: str = ""


class BackgroundCommand:
    """Starts a command at once. It goes on to its end even if this process stops."""

    def __init__(self, directory: Path, command: Command) -> None:
        self.command = command
        # The files have no name, so no job can change them, and none is left behind.
        self._exchange, self._output = tempfile.TemporaryFile(), tempfile.TemporaryFile()  # noqa: SIM115
        self._exchange.write(command.model_dump_json().encode())
        self._exchange.seek(0)
        number = self._exchange.fileno()
        argv = [*process.module_command(__name__), command.verb(), str(number)]
        program = process.Command(argv, directory, process.inherited_env(), keep_open=[number])
        self._process = process.detach(program, self._output)

    async def wait(self) -> Outcome:
        with self._exchange, self._output:
            while (code := self._process.poll()) is None:
                await asyncio.sleep(_POLL_SECONDS)
            self._exchange.seek(0)
            self._output.seek(0)
            if code == 0:
                return Outcome(*json.load(self._exchange))
            said = one_line(last_lines(self._output.read().decode(errors="replace"), 3), 600)
        run, verb = self.command.run, self.command.verb()
        fact = f"the process for `{verb}` stopped with status {code}" + f": {said}" * bool(said)
        return Outcome(run, fact, f"See `cyberine show {run}`, then try again.")


async def _carry_out(command: Command) -> Outcome:
    try:
        return Outcome((await (await Client.open()).execute(command)).id)
    except CyberineError as error:
        return Outcome(command.run, str(error), error.hint)
    except OSError as error:
        return Outcome(command.run, str(error), "Fix that, then try again.")


def _main(verb: str, number: str) -> None:
    with os.fdopen(int(number), "r+b") as exchange:
        outcome = run_event_loop(_carry_out(COMMANDS[verb].model_validate_json(exchange.read())))
        exchange.seek(0)
        exchange.truncate()
        exchange.write(json.dumps(outcome).encode())


if __name__ == "__main__":
    _main(*sys.argv[1:])
