"""Making a mirror clone, such as a restored backup, the owner of the runs that it holds.

It takes the original's identity, so no run is rewritten, and teammates' clones still know it.
"""

from collections import Counter
from collections.abc import AsyncIterator
from pathlib import Path

from cyberined.api.findings import Finding
from cyberined.api.remote_health import unattended
from cyberined.errors import CyberineError, UsageError
from cyberined.git.command import GitError
from cyberined.git.repository import Repository
from cyberined.model.names import CLAIMS, COMMANDS, REQUESTS
from cyberined.model.run import Run
from cyberined.runs.archive import archives
from cyberined.runs.journal import Journal
from cyberined.runs.liveness import is_driven, is_served
from cyberined.runs.lookup import list_runs, unarchived_runs, unclaimed
from cyberined.text import abbreviate_list, count, one_line


async def adopt(repo: Repository, *, force: bool) -> AsyncIterator[str]:
    """Adopt the runs, and yield a line on each part. Doing so twice is harmless."""
    runs = [run for run in await list_runs(repo) if isinstance(run, Run)]
    original = await _original_of(repo)
    own = [run for run in runs if run.owner == repo.identity]
    if original is None and not own:
        raise UsageError(
            "there are no runs to adopt: those that `sync` fetched stay their remote's",
            hint="Restore the repository with `git clone --mirror BACKUP`, and try again there.",
        )
    if original is None:
        yield "the runs are this repository's already"
        return
    if is_served(repo) or any(is_driven(repo, run.id) for run in own):
        raise CyberineError(
            "a daemon or a run is at work here, and would go on under the old identity",
            hint="Stop it, as with `systemctl --user stop cyberined`, and try again.",
        )
    mirrored = await _mirrored_remotes(repo)
    for remote in [] if force else mirrored:
        await _require_no_original(repo, remote, original)

    for remote in mirrored:
        # A fetch from the remote would overwrite the runs, and a landing might be pushed to it.
        await repo.git.run("config", "--remove-section", f"remote.{remote}")
        yield f"removed the remote {remote}, which was mirrored; add the project's own again"
    for run in own:
        if journal := await Journal.open(repo, run.id):
            await journal.update("adopted", lambda run: run.model_copy(update={"owner": original}))
    repo.take_identity(original)
    adopted = [run for run in runs if run.owner == original]
    yield f"adopted {count(len(adopted), 'run')}; the original must never be served again"
    if active := [run.id for run in adopted if run.active]:
        yield f"unfinished runs go on under the daemon: {abbreviate_list(active)}"
    if waiting := [request.run_id for request in await unclaimed(repo)]:
        yield f"queued requests start, without their push options: {abbreviate_list(waiting)}"
    if commands := await repo.refs(COMMANDS):
        yield f"pending commands are carried out: {abbreviate_list(list(commands))}"


async def adoption_finding(repo: Repository) -> Finding | None:
    if not await _mirrored_remotes(repo) or await _original_of(repo) is None:
        return None
    detail = "this mirror holds another repository's runs, which can only be read here"
    return Finding("note", "runs", detail, "If it replaces that one, run `cyberine init --adopt`.")


async def _original_of(repo: Repository) -> str | None:
    """Find the repository that this is a copy of. `sync` fetches runs, but never their requests."""
    requests = await repo.refs(REQUESTS)
    runs = await unarchived_runs(repo)
    owners = Counter(run.owner for run in runs if run.request_ref in requests)
    if not owners and await _mirrored_remotes(repo):
        owners.update({one.owner: len(one.ids) for one in await archives(repo)})
    del owners[repo.identity]
    return next((owner for owner, _ in owners.most_common(1)), None)


async def _mirrored_remotes(repo: Repository) -> list[str]:
    config = await repo.config()
    return [
        name
        for name in config.by_name("remote", "url")
        if config.is_enabled(f"remote.{name}.mirror")
        and config.get(f"remote.{name}.fetch").endswith(":refs/*")
    ]


async def _require_no_original(repo: Repository, remote: str, original: str) -> None:
    """Refuse if the source of the clone is, or may be, the original: both would drive its runs."""
    url = (await repo.config()).get(f"remote.{remote}.url")
    if (path := Path(url.removeprefix("file://"))).is_absolute():
        places = (Repository(one, None).identity_file for one in (path, path / ".git"))
        if not any(one.is_file() and one.read_text().strip() == original for one in places):
            return
        fact = f"the original is still at {one_line(str(path))}"
    else:
        try:
            if not await unattended(repo, remote).refs(f"{CLAIMS}*"):
                return
        except GitError:
            return
        fact = f"{remote} still answers, and may be the original"
    raise CyberineError(
        f"{fact}; if both are served, unfinished runs are paid for twice",
        hint="Run `cyberine init --undo` in the original, if it is still there, and fetch again. "
        "Then run `cyberine init --adopt --force` here.",
    )
