"""Ending a run: its verdict, its last event and the notification.

The last event comes after the verdict and the cleanup, so whoever sees it finds those done.
"""

import asyncio
import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from cyberined.config.files import read_user_settings
from cyberined.errors import CyberineError
from cyberined.git.branch_update import interrupted_moves
from cyberined.git.commits import tree_of
from cyberined.git.private_repository import snapshots_dir
from cyberined.model.decision import RunOutcome
from cyberined.model.engine import Failure
from cyberined.model.names import LANES, RESULTS, VERDICT_NOTES, lane_name
from cyberined.model.run import Run
from cyberined.model.steps import CheckResult, JobResult
from cyberined.model.verdict import verdict_note
from cyberined.runs.journal import Journal
from cyberined.runs.reports import full_report
from cyberined.system.files import describe_full_disk, remove_tree
from cyberined.system.process import Command, supervise
from cyberined.text import escape_controls
from cyberined.workspace.collect import collect_kept_worktrees, pin
from cyberined.workspace.pool import Pool
from cyberined.workspace.variables import without_keys

_TIMEOUT_SECONDS = 30


class ResultChangedError(Exception):
    """The user has picked a result in the meantime, so the run goes on."""


async def finish(journal: Journal, ending: RunOutcome) -> None:
    result = journal.run.result
    if hint := await _hint(journal, ending):
        ending = replace(ending, reason=f"{ending.reason} {hint}")
    if ending.state == "awaiting-decision" and result:
        raise ResultChangedError

    def at_rest(run: Run) -> Run:
        if run.result != result:
            raise ResultChangedError
        return run.with_(
            **vars(ending) | {"reason": escape_controls(ending.reason)}, cancel_requested=False
        )

    if ending.state != "awaiting-decision":
        await collect_kept_worktrees(journal.repo, journal.run.id, journal.secrets, release=True)
        await _remove_lanes(journal)
    if result:
        await asyncio.to_thread(remove_tree, snapshots_dir(journal.repo) / journal.run.id)
    await Pool(journal.repo).clean_up()
    await journal.repo.clean_up_after_killed_gits()
    await write_verdict(journal, at_rest(journal.run))
    await journal.update(f"{ending.state}: {ending.reason}", at_rest)


async def write_verdict(journal: Journal, run: Run) -> None:
    outcomes = [record.outcome for record in await journal.records()]
    checks = [one for one in outcomes if isinstance(one, CheckResult)]
    note = verdict_note(run, outcomes, await _telling_check(journal, run, checks))
    for commit in filter(None, (run.request, run.landed)):
        await journal.attach_note(VERDICT_NOTES, commit, note)


async def _hint(journal: Journal, ending: RunOutcome) -> str | None:
    """Say what the steps that failed may have lacked."""
    if ending.state != "failed" and not ending.held:
        return None
    latest = {(type(one.outcome), one.key): one.outcome for one in await journal.records()}.values()
    failed: list[CheckResult | Failure] = [one for one in latest if isinstance(one, CheckResult)]
    failed += [one.failure for one in latest if isinstance(one, JobResult) and one.failure]
    if ending.state != "failed":  # the work passed, so only what the reason speaks of counts
        failed = [
            one for one in failed if isinstance(one, CheckResult) and one.phrase() in ending.reason
        ]
    hints = (sentence for one in failed for sentence in (one.hint or "").split("\n"))
    return " ".join(dict.fromkeys(filter(None, hints)))


async def _telling_check(
    journal: Journal, run: Run, checks: list[CheckResult]
) -> CheckResult | None:
    """The latest check of what landed, or else of the work as it stands."""
    for commit in filter(None, (run.landed, run.work)):
        tree = await tree_of(journal.repo.git, commit)
        if of_it := [check for check in checks if check.tree == tree]:
            return of_it[-1]
    return None


async def _remove_lanes(journal: Journal) -> None:
    repo, run = journal.repo, journal.run
    prefix = LANES + lane_name(run.id, "")
    lanes = await repo.refs(f"{prefix}*")
    if not lanes:
        return
    kept = {*(await repo.refs(f"{RESULTS}{run.id}/")).values(), run.brief and run.brief.start}
    for ref, commit in lanes.items():
        if commit not in kept:  # the user has committed to it
            await pin(repo, run.id, f"lane-{ref.removeprefix(prefix)}", commit)
    await repo.delete_unused_branches(lanes)


async def notify(journal: Journal) -> None:
    """A failure becomes a notice on the run, and changes nothing else."""
    try:
        trust = read_user_settings().user_only
    except CyberineError:
        return  # the run's own reason says what is wrong with the file
    if not trust.notify:
        return
    body = json.dumps(await full_report(journal)).encode()
    try:
        if trust.notify.startswith(("http://", "https://")):
            trouble = await _post(trust.notify, body)
        else:
            command = Command(
                ["sh", "-c", trust.notify], journal.repo.root, without_keys(trust), body
            )
            code = await supervise(command, _discard, _discard, timeout=_TIMEOUT_SECONDS)
            trouble = f"exit {code}" if code else None
    except TimeoutError:
        trouble = f"no answer within {_TIMEOUT_SECONDS} s"
    if trouble:
        await journal.notice(f"notify failed: {trouble}")


async def _post(url: str, body: bytes) -> str | None:
    """Why it failed, without the URL: that is often a secret, and the run's record is not."""
    import httpx

    try:
        async with asyncio.timeout(_TIMEOUT_SECONDS), httpx.AsyncClient(timeout=None) as client:
            reply = await client.post(
                url, content=body, headers={"Content-Type": "application/json"}
            )
    except (httpx.HTTPError, httpx.InvalidURL) as error:
        return type(error).__name__
    return None if reply.is_success else f"HTTP {reply.status_code}"


def _discard(_: bytes) -> None:
    pass


@contextmanager
def reporting_if_unrecorded(journal: Journal, ending: RunOutcome) -> Iterator[None]:
    """An error in recording the ending must not hide the ending itself."""
    try:
        yield
    except (CyberineError, OSError) as error:
        repo, run = journal.repo, journal.run
        cause = describe_full_disk(repo.git_dir, repo.state_dir) or str(error)
        said = ending.reason.rstrip(".")
        if ending.state == "failed" and repo.checkout and not interrupted_moves(repo):
            said += ". Your checkout is unchanged"
        raise CyberineError(
            f"run {run.id}: {said}. This could not be recorded: {cause}",
            hint=f"Fix that, then run `cyberine resume {run.id}`.",
        ) from None
