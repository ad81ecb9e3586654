"""Reading a task from the user, and starting its run here or in a remote."""

import os
import sys
import textwrap
from pathlib import Path

from cyberined.api.control import resume
from cyberined.api.remote import Remote, claimed, no_daemon, submit
from cyberined.api.submit import draft, dry_run, has_uncommitted_changes
from cyberined.cli.foreground import drive_and_show, report_outcome, watch
from cyberined.cli.output import print_err, print_json, print_out, print_result
from cyberined.config.files import read_bounded
from cyberined.daemon.liveness import daemon_log, ensure_daemon
from cyberined.errors import UsageError
from cyberined.git.checkout import editor_of
from cyberined.git.command import Git
from cyberined.git.repository import Repository
from cyberined.lifecycle.runner import drive
from cyberined.model.options import TASK_VARIABLE
from cyberined.model.parsing import decode, to_toml
from cyberined.model.request import MAX_TASK_BYTES, Request, task_too_long
from cyberined.runs.lock import run_lock
from cyberined.runs.reports import waiting_report
from cyberined.system.process import run_interactively

_SCISSORS = "# ------------------------ >8 ------------------------"
_GUIDANCE = "# Write the task above this line. Its first line is its title. An empty one aborts.\n"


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
    """The file stays, and is offered again, so that a refused run costs none of the typing."""
    path = repo.git_dir / "CYBERINE_EDITMSG"
    earlier = _typed(path) if path.exists() else ""
    path.write_text(
        f"\n{_SCISSORS}\n{_GUIDANCE}"
        + (f"# Your last task was:\n{earlier}" if earlier.strip() else ""),
        encoding="utf-8",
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


async def run_local(
    repo: Repository, request: Request, name: str | None, background: bool, *, as_json: bool
) -> int:
    drafted = await draft(repo, await _worktree(), request, name)
    if background:
        journal = await drafted.submit()
        if await ensure_daemon(repo):
            print_err(f"started a daemon, which logs to {daemon_log(repo)}")
        if as_json:
            await report_outcome(journal, as_json=True)
        else:
            print_out(journal.run.id)
        return 0
    async with run_lock(repo, drafted.run.id) as taken:
        journal = await drafted.submit()
        print_err(f"run {journal.run.id}: {journal.run.mode}")
        return await drive_and_show(
            journal, drive(journal) if taken else resume(journal), as_json=as_json
        )


async def run_remote(
    repo: Repository,
    where: str,
    request: Request,
    name: str | None,
    background: bool,
    *,
    as_json: bool,
) -> int:
    remote = await Remote.named(repo, where)
    run_id, is_ahead, is_served = await submit(remote, await _worktree(), request, name)
    if is_ahead:
        print_err(f"note: commits that you have not pushed to {where} are not part of the request")
    if background:
        if not is_served:
            print_err(f"note: {no_daemon(remote, run_id).in_full()}")
        print_result(as_json, waiting_report(run_id, f"pushed to {where}"), run_id)
        return 0
    if not is_served:
        raise no_daemon(remote, f"the request {run_id}")
    print_err(f"run {run_id} on {where}: it goes on there if you stop watching")
    return await watch(await claimed(remote, run_id), as_json=as_json, from_the_start=True)


async def preview(repo: Repository, request: Request, *, as_json: bool) -> int:
    """All that goes to stdout can be saved, edited and given back with `--plan`."""
    about, planned = await dry_run(await draft(repo, await _worktree(), request, None))
    if planned:
        from cyberined.cli.views import formatting
        from cyberined.cli.views.run_detail import plan_graph

        formatting.print_trimmed(formatting.console(stderr=True), plan_graph(planned))
    if as_json:
        print_json(about)
    elif planned:
        plan = planned.plan.model_dump()
        rest = to_toml({key: value for key, value in about.items() if key not in plan})
        print_out(
            "# For your information: --plan reads none of this. Flags and settings decide it."
        )
        print_out(textwrap.indent(rest, "# ") + f"\n{to_toml(plan)}", end="")
    else:
        print_out(to_toml(about), end="")
    return 0


async def _worktree() -> Git:
    git = Git(Path.cwd())
    if await has_uncommitted_changes(git):
        print_err("note: uncommitted changes are not part of the request; agents will not see them")
    return git
