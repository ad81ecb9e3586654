"""`cyberine plan`: reading its input, and printing or saving the backlog."""

import os
import shlex
from pathlib import Path

from cyberined.api.client import Client
from cyberined.cli.foreground import read_task
from cyberined.cli.output import print_err, print_json, print_notices, print_out
from cyberined.config.files import read_bounded
from cyberined.errors import CyberineError, UsageError
from cyberined.model import options
from cyberined.model.parsing import decode
from cyberined.model.request import Request
from cyberined.model.task_files import MAX_TASK_FILE_BYTES
from cyberined.text import count


async def plan(
    client: Client,
    task: str | None,
    file: Path | None,
    output: Path | None,
    tag: str | None,
    *,
    as_json: bool,
) -> None:
    output = None if str(output) == "-" else output
    if output:  # before a planner is paid
        _require_new(output)
    if file and task is None and str(file) != "-":
        source = str(file)
        text = decode(read_bounded(file, MAX_TASK_FILE_BYTES, "a task file"), source)
    else:
        text, source = await read_task(client.repo, task, file), "the task"
    like = Request("Plan", options.from_variables(os.environ))
    proposal = await client.plan(text, like, source=source, tag=tag)
    print_notices(proposal.notices)
    if proposal.planner and await client.has_uncommitted_changes():
        print_notices(["the planner saw the last commit, without your uncommitted changes"])
    if as_json:
        print_json(proposal.to_json())
    elif not output:
        print_out(proposal.markdown, end="")
    if output:
        try:
            with output.open("x", encoding="utf-8") as stream:
                stream.write(proposal.markdown)
        except OSError as error:
            if not as_json:
                print_out(proposal.markdown, end="")
            fact = f"{output} could not be written: {error.strerror}"
            raise CyberineError(fact, hint="The backlog is on standard output instead.") from None
        asks = f" and {count(len(proposal.questions), 'question')}" if proposal.questions else ""
        print_err(
            f"wrote {count(len(proposal.items), 'item')}{asks}. Read and edit them, then run "
            f"`cyberine run --each -F {shlex.quote(str(output))}`."
        )


def _require_new(output: Path) -> None:
    if os.path.lexists(output):
        raise UsageError(f"{output} exists already", hint="Remove it, or choose another name.")
    if not output.parent.is_dir():
        raise UsageError(f"there is no directory {output.parent}", hint="Make it first.")
