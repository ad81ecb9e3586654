"""The three things that `run` can do with a request."""

import textwrap
from pathlib import Path

from cyberined.cli.foreground import attend, report_outcome, watch
from cyberined.cli.output import answer, say, say_json, tell
from cyberined.daemon.presence import daemon_log, ensure_daemon
from cyberined.git.command import Git
from cyberined.git.repository import Repository
from cyberined.model.documents import to_toml
from cyberined.model.request import Request
from cyberined.operations.control import resume
from cyberined.operations.driver import drive
from cyberined.operations.dry_run import dry_run
from cyberined.operations.listing import waiting_report
from cyberined.operations.submission import draft, has_uncommitted_changes
from cyberined.remote import client
from cyberined.remote.sync import Remote
from cyberined.runs.wheel import wheel


async def here(
    repo: Repository, request: Request, name: str | None, background: bool, *, as_json: bool
) -> int:
    drafted = await draft(repo, await _worktree(), request, name)
    if background:
        journal = await drafted.submit()
        if await ensure_daemon(repo):
            tell(f"started a daemon, which logs to {daemon_log(repo)}")
        if as_json:
            await report_outcome(journal, as_json=True)
        else:
            say(journal.run.id)
        return 0
    async with wheel(repo, drafted.run.id) as taken:
        journal = await drafted.submit()
        tell(f"run {journal.run.id}: {journal.run.mode}")
        return await attend(journal, drive(journal) if taken else resume(journal), as_json=as_json)


async def there(
    repo: Repository,
    where: str,
    request: Request,
    name: str | None,
    background: bool,
    *,
    as_json: bool,
) -> int:
    remote = await Remote.named(repo, where)
    run_id, is_ahead, is_served = await client.submit(remote, await _worktree(), request, name)
    if is_ahead:
        tell(f"note: commits that you have not pushed to {where} are not part of the request")
    if background:
        if not is_served:
            tell(f"note: {client.no_daemon(remote, run_id).in_full()}")
        answer(as_json, waiting_report(run_id, f"pushed to {where}"), run_id)
        return 0
    if not is_served:
        raise client.no_daemon(remote, f"the request {run_id}")
    tell(f"run {run_id} on {where}: it goes on there if you stop watching")
    return await watch(await client.claimed(remote, run_id), as_json=as_json, from_the_start=True)


async def preview(repo: Repository, request: Request, *, as_json: bool) -> int:
    """All that goes to stdout can be saved, edited and given back with `--plan`."""
    about, planned = await dry_run(await draft(repo, await _worktree(), request, None))
    if planned:
        from cyberined.cli.views import style
        from cyberined.cli.views.details import plan_graph

        style.print_trimmed(style.console(stderr=True), plan_graph(planned))
    if as_json:
        say_json(about)
    elif planned:
        plan = planned.plan.model_dump()
        rest = to_toml({key: value for key, value in about.items() if key not in plan})
        say("# For your information: --plan reads none of this. Flags and settings decide it.")
        say(textwrap.indent(rest, "# ") + f"\n{to_toml(plan)}", end="")
    else:
        say(to_toml(about), end="")
    return 0


async def _worktree() -> Git:
    git = Git(Path.cwd())
    if await has_uncommitted_changes(git):
        tell("note: uncommitted changes are not part of the request; agents will not see them")
    return git
