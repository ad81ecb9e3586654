"""Starting, steering and following a run from a terminal, and reading the task for it."""

import asyncio
import os
import shutil
import signal
import sys
import textwrap
from collections.abc import Awaitable, Callable, Coroutine, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from typer import Exit

import cyberined
from cyberined.api import phrases
from cyberined.api.client import Client, Event, OnStart, RunReport
from cyberined.api.phrases import outcome
from cyberined.cli.output import (
    print_err,
    print_error,
    print_json,
    print_notices,
    print_out,
    print_result,
)
from cyberined.cli.views.live import ProgressView
from cyberined.config.files import read_bounded
from cyberined.errors import CyberineError, UsageError
from cyberined.git.checkout import editor_of
from cyberined.git.repository import Repository
from cyberined.model.options import TASK_VARIABLE
from cyberined.model.parsing import decode
from cyberined.model.request import MAX_TASK_BYTES, Request, task_too_long
from cyberined.system.files import write_atomically
from cyberined.system.process import run_interactively
from cyberined.text import both_ends

if TYPE_CHECKING:
    from cyberined.api.commands import Command
    from cyberined.api.shell import Edits

_SUMMARY_CHARACTERS = 4000
_SCISSORS = "# ------------------------ >8 ------------------------"
_GUIDANCE = "# Write the task above this line. Its first line is its title. An empty one aborts.\n"


async def run(
    client: Client, request: Request, run_id: str | None, remote: str | None, *, as_json: bool
) -> int:
    async def work(on_start: OnStart) -> RunReport:
        def started(run: str) -> None:
            print_err(
                f"run {run} on {remote}: it goes on there if you stop watching"
                if remote
                else f"run {run}"
            )
            on_start(run)

        return await client.run(request, run_id, remote_name=remote, on_start=started)

    return _print_outcome(await _follow(client, work, None, drives=not remote), as_json=as_json)


async def submit(
    client: Client, request: Request, run_id: str | None, remote: str | None, *, as_json: bool
) -> None:
    _print_id(await client.submit(request, run_id, remote_name=remote), as_json=as_json)


async def execute(command: "Command", *, as_json: bool, client: Client | None = None) -> int:
    report = await _execute(client or await Client.open(), command)
    if command.bg:
        return _print_id(report, as_json=as_json)
    is_told = (
        command.verb() == "tell"
        and report.manual
        and report.state == "awaiting-decision"
        and report.instructions
        and report.instructions[-1].name
        and not report.question
    )
    return (_print_told if is_told else _print_outcome)(report, as_json=as_json)


async def keep_edits(client: Client, edits: "Edits") -> None:
    since = await client.latest_event(edits.run)
    report = await _follow(client, partial(client.keep_edits, edits), since, drives=True)
    edited = next((one for one in report.candidates if one.name == edits.name), None)
    if edited and not report.result:
        print_err(f"kept in {edited.name}: {edited.status}")
    print_err(outcome(report))
    if report.state in ("failed", "cancelled") and report.result:
        raise Exit(1)


async def execute_all(commands: Sequence["Command"], *, as_json: bool) -> int:
    client = await Client.open()
    await _find_all(client, [command.run for command in commands])
    steps = [partial(_execute, client, command) for command in commands]
    if commands[0].bg:
        return await _each(steps, _print_id, as_json=as_json, counts_outcomes=False)
    return await _each(steps, _print_outcome, as_json=as_json)


async def cancel_all(names: Sequence[str], *, as_json: bool) -> int:
    client = await Client.open()
    runs = await _find_all(client, names)
    for run in runs if len(runs) > 1 else ():  # all first, or each run's end would start the next
        if run.active and run.driven is not None:
            with suppress(CyberineError):
                await client.request_cancellation(run.id)
    steps = [partial(_execute, client, cyberined.Cancel.of(run=run.id)) for run in runs]
    return await _each(steps, _print_outcome, as_json=as_json, counts_outcomes=False)


async def watch_all(client: Client, names: Sequence[str], *, as_json: bool) -> int:
    runs = await _find_all(client, names)
    steps = [partial(_watch, client, run.id) for run in runs]
    return await _each(steps, _print_outcome, as_json=as_json)


async def watch(client: Client, run: str, *, as_json: bool, from_the_start: bool = False) -> int:
    """Follow a run that someone else drives."""
    return _print_outcome(await _watch(client, run, from_the_start), as_json=as_json)


async def _find_all(client: Client, names: Sequence[str]) -> list[RunReport]:
    """Find all the runs first, so that a mistyped id changes nothing."""
    for name in names:
        await client.fetch_if_unknown(name)
    return [await client.get(name) for name in names]


async def _each(
    steps: Sequence[Callable[[], Awaitable[RunReport]]],
    show: Callable[..., int],
    *,
    as_json: bool,
    counts_outcomes: bool = True,
) -> int:
    """Take a step for each run, even after an error, and return the gravest exit code.

    Without `counts_outcomes`, only errors decide that code, and not how the runs have ended.
    """
    if len(steps) == 1:
        code = show(await steps[0](), as_json=as_json)
        return code if counts_outcomes else 0
    codes, reports = {0}, []
    for step in steps:
        try:
            reports.append(report := await step())
        except CyberineError as error:
            codes.add(print_error(error))
            continue
        codes.add(report.exit_code if counts_outcomes else 0)
        if not as_json:
            show(report, as_json=False)
    if as_json:
        print_json([report.to_json() for report in reports])
    return next(code for code in (1, 2, 3, 0) if code in codes)


async def _execute(client: Client, command: "Command") -> RunReport:
    await client.fetch_if_unknown(command.run)
    if command.bg:
        return await client.execute(command)
    before = await client.get(command.run)
    is_local = before.driven is not None or before.created is None
    only_watches = command.verb() == "tell" and before.active and before.standing != "stalled"
    since = await client.latest_event(before.id) if before.created else None
    drives = is_local and not only_watches
    return await _follow(client, partial(client.execute, command), since, drives=drives)


async def _watch(client: Client, run: str, from_the_start: bool = False) -> RunReport:
    is_under_way = not from_the_start and (await client.get(run)).created
    since = await client.latest_event(run) if is_under_way else None
    return await _follow(client, partial(client.wait, run), since, drives=False)


async def _follow(
    client: Client,
    work: Callable[[OnStart], Coroutine[Any, Any, RunReport]],
    since: Event | None,
    *,
    drives: bool,
) -> RunReport:
    """Show a run's progress until it is at rest.

    If this process drives the run, Ctrl-C cancels it, and SIGTERM leaves it to be resumed.
    """
    loop = asyncio.get_running_loop()
    signals: list[int] = []
    cancellations: list[asyncio.Task[None]] = []

    async def cancel(run: str) -> None:
        print_err("cancelling: stopping the agents and keeping their work")
        with suppress(CyberineError):  # it has just ended by itself
            await client.request_cancellation(run)

    def leave(number: int) -> None:
        if not signals:
            signals.append(number)
            task.cancel()

    def started(run: str) -> None:
        view.follow(run)
        if drives:
            loop.add_signal_handler(
                signal.SIGINT, lambda: cancellations.append(loop.create_task(cancel(run)))
            )
            for number in (signal.SIGTERM, signal.SIGHUP):
                if signal.getsignal(number) is not signal.SIG_IGN:  # as under nohup
                    loop.add_signal_handler(number, leave, number)

    async with ProgressView(client, since) as view:
        await asyncio.wait([task := asyncio.create_task(work(started))])
    if task.cancelled():
        print_err(f"stopped; `cyberine resume {view.run}` or a daemon goes on from here")
        raise Exit(128 + signals[0])
    return task.result()


def _print_id(report: RunReport, *, as_json: bool) -> int:
    """Report on a run that is left to the daemon."""
    print_notices(report.notices)
    print_result(as_json, report.to_json(), report.id)
    return 0


def _print_told(report: RunReport, *, as_json: bool) -> int:
    """Report on the candidate of a manual run that has had a turn."""
    told = next(one for one in report.candidates if one.name == report.instructions[-1].name)
    if not as_json:
        _print_summary(told.summary)
    words = f"{told.name}: {told.status}. See `cyberine diff {report.id}`."
    print_result(as_json, report.to_json() | told.model_dump(mode="json"), words)
    return 1 if told.unfinished else 0


def _print_summary(summary: str | None) -> None:
    if summary:
        lines = both_ends(summary, _SUMMARY_CHARACTERS).split("\n")
        if sys.stderr.isatty():
            width = shutil.get_terminal_size().columns - 2
            lines = [part for line in lines for part in textwrap.wrap(line, width) or [""]]
        print_err("\n".join(f"> {line}" for line in lines))


def _print_outcome(report: RunReport, *, as_json: bool) -> int:
    if as_json:
        print_json(report.to_json())
        return report.exit_code
    _print_summary(report.summary)
    text = outcome(report)
    if sys.stdout.isatty():
        text = textwrap.fill(text, shutil.get_terminal_size().columns, break_on_hyphens=False)
    print_out(text)
    left = [phrases.artifacts(report)] if report.artifacts else []
    print_notices((*report.notes, *left, *report.notices))
    return report.exit_code


async def note_uncommitted_changes(client: Client) -> None:
    if await client.has_uncommitted_changes():
        print_err(
            "note: uncommitted changes are not part of the request; agents will not see them "
            "unless you give --dirty"
        )


async def read_task(repo: Repository, argument: str | None, file: Path | None) -> str:
    if argument is not None and file is not None:
        raise UsageError("the task is given twice", hint="Give it as an argument or with -F.")
    if file is not None:
        if str(file) == "-":
            return decode(_from_stdin(), "standard input")
        return decode(read_bounded(file, MAX_TASK_BYTES, "a task"), str(file))
    if (task := os.environ.get(TASK_VARIABLE) if argument is None else argument) is not None:
        return task
    if sys.stdin.isatty() and sys.stderr.isatty():
        return await _from_editor(repo)
    raise UsageError("no task is given", hint='Run `cyberine run "TASK"`, or give it with -F FILE.')


async def _from_editor(repo: Repository) -> str:
    """Open the user's editor. The text is offered again next time, in case the run is refused."""
    path = repo.git_dir / "CYBERINE_EDITMSG"
    earlier = _typed(path) if os.access(path, os.R_OK) else ""
    write_atomically(
        path,
        f"\n{_SCISSORS}\n{_GUIDANCE}"
        + (f"# Your last task was:\n{earlier}" if earlier.strip() else ""),
    )
    editor = await editor_of(repo.git)
    if run_interactively(["sh", "-c", f'{editor} "$@"', editor, str(path)]):
        raise UsageError(f"the editor ({editor}) failed", hint="Give the task with -F FILE.")
    return _typed(path)


def _typed(path: Path) -> str:
    # Only what is below the line goes: a line that starts with # may be a Markdown heading.
    text = decode(read_bounded(path, 2 * MAX_TASK_BYTES, "a task"), str(path))
    return text.partition(_SCISSORS)[0]


def _from_stdin() -> bytes:
    data = sys.stdin.buffer.read(MAX_TASK_BYTES + 1)
    if len(data) > MAX_TASK_BYTES:
        raise task_too_long()
    return data
