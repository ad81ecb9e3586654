"""Ending a run: its verdict and its last event.

The last event comes after the verdict and the cleanup, so whoever sees it finds both done.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from cyberined.errors import CyberineError
from cyberined.git.branch_update import interrupted_moves
from cyberined.git.commits import tree_of
from cyberined.git.private_repository import snapshots_dir
from cyberined.git.repository import Repository
from cyberined.model.base import FORMAT, evolve, now
from cyberined.model.engine import Failure, Usage
from cyberined.model.names import LANES, RESULTS, VERDICT_NOTES, Oid, lane_name
from cyberined.model.parsing import to_toml
from cyberined.model.run import Run
from cyberined.model.states import Failed, Stop
from cyberined.model.steps import CheckResult, JobResult, latest_check_of
from cyberined.model.wording import describe
from cyberined.runs.journal import Journal
from cyberined.runs.reports import RunReport, report
from cyberined.system.files import describe_full_disk, remove_tree
from cyberined.system.tasks import in_thread
from cyberined.text import last_lines
from cyberined.workspace.collect import collect_kept_worktrees, pin
from cyberined.workspace.pool import Pool

_RUN_FIELDS = (
    "state",
    "reason",
    "requester",
    "summary",
    "question",
    "follows",
    "mode",
    "merge",
    "winner",
    "decided_by",
    "explanation",
    "new_tests",
    "not_reviewed",
    "result",
    "landed",
    "undone",
    "pull_request",
    "cost_usd",
    "input_tokens",
    "cached_tokens",
    "output_tokens",
)
_NOT_LISTED: Any = {"summary": True, "told": True, "tests": True, "doubts": {"__all__": {"output"}}}
_CHUNKS_LISTED = 50


class ResultChangedError(Exception):
    """The user has picked a result, changed the task or cancelled meanwhile, so the run goes on."""


async def finish(journal: Journal, stop: Stop, task: tuple[Oid, int]) -> None:
    """Record why the work on this version of the run's task has stopped."""
    run, result = journal.run, _result_of(journal.run)
    is_open = stop.state == "awaiting-decision"
    if is_open and run.result and not (run.result.revision or run.work.turn):
        raise ResultChangedError
    if isinstance(stop, Failed):
        stop = evolve(stop, hints=await _hints(journal))

    def stopped(run: Run) -> Run:
        if _result_of(run) != result or run.task_version != task:
            raise ResultChangedError
        # A backlog or an item at rest may go on by itself, so a cancellation must not be lost.
        is_at_rest = stop.state not in ("completed", "cancelled", "failed")
        if run.cancel_requested and is_at_rest and (run.item or run.backlog):
            raise ResultChangedError
        return evolve(run.stop(stop), stopped=now())

    if not is_open:
        await collect_kept_worktrees(journal.repo, run.id, journal.secrets, release=True)
        await _remove_lanes(journal)
    if result:
        await in_thread(remove_tree, snapshots_dir(journal.repo) / run.id)
    await Pool(journal.repo).clean_up()
    await journal.repo.clean_up_after_killed_gits()
    await write_verdict(journal, stopped(journal.run))
    await journal.update(f"{stop.state}: {describe(journal.run, stop)}", stopped)


def _result_of(run: Run) -> Oid | None:
    return run.result.commit if run.result else None


async def write_verdict(journal: Journal, run: Run) -> None:
    """Attach the verdict on `run`, which may be a state that is about to be recorded."""
    full = await report(journal, run)
    check = await _latest_check(journal.repo, full)
    note = _verdict(evolve(full, instructions=run.followed_instructions), check)
    for commit in filter(None, (full.request, full.landed)):
        await journal.attach_note(VERDICT_NOTES, commit, note)


async def _hints(journal: Journal) -> tuple[str, ...]:
    """Say what the steps that failed may have lacked."""
    latest = {(type(one.outcome), one.key): one.outcome for one in await journal.records()}.values()
    failed: list[CheckResult | Failure] = [one for one in latest if isinstance(one, CheckResult)]
    failed += [one.failure for one in latest if isinstance(one, JobResult) and one.failure]
    return tuple(dict.fromkeys(line for one in failed for line in (one.hint or "").splitlines()))


async def _latest_check(repo: Repository, run: RunReport) -> CheckResult | None:
    """Find the latest check of what landed, or else of the work so far."""
    for commit in filter(None, (run.landed, run.work)):
        if check := latest_check_of(run.checks, await tree_of(repo.git, commit)):
            return check
    return None


async def _remove_lanes(journal: Journal) -> None:
    repo, run = journal.repo, journal.run
    prefix = LANES + lane_name(run.id, "")
    refs = await repo.refs(f"{prefix}*", f"{RESULTS}{run.id}/")
    lanes = {ref: commit for ref, commit in refs.items() if ref.startswith(prefix)}
    if not lanes:
        return
    kept = {*(refs[ref] for ref in refs.keys() - lanes), run.config.start}
    for ref, commit in lanes.items():
        if commit not in kept:  # the user has committed to it
            await pin(repo, run.id, f"lane-{ref.removeprefix(prefix)}", commit)
    await repo.delete_unused_branches(lanes)


@contextmanager
def reporting_if_unrecorded(journal: Journal, stop: Stop) -> Iterator[None]:
    """Make an error in recording why a run has stopped tell the user that reason too."""
    try:
        yield
    except (CyberineError, OSError) as error:
        repo, run = journal.repo, journal.run
        cause = describe_full_disk(repo.git_dir, repo.state_dir) or str(error)
        said = str(describe(run, stop)).rstrip(".")
        if isinstance(stop, Failed) and repo.checkout and not interrupted_moves(repo):
            said += ". Your checkout is unchanged"
        raise CyberineError(
            f"run {run.id}: {said}. This could not be recorded: {cause}",
            hint=f"Fix that, then run `cyberine resume {run.id}`.",
        ) from None


def _verdict(run: RunReport, check: CheckResult | None) -> str:
    chunks, metered = list(run.chunks), [job for job in run.jobs if job.usage != Usage()]
    if len(chunks) > _CHUNKS_LISTED:  # the note is printed by every `git log`
        chunks = [chunk for chunk in chunks if chunk.status != "done" or chunk.left_out]
    return to_toml(
        {
            "format": FORMAT,
            "run": run.id,
            **{name: getattr(run, name) for name in _RUN_FIELDS},
            "cost_estimated": run.cost_estimated or None,
            "unpriced_jobs": run.unpriced_jobs or None,
            "target": run.target,
            "forced": run.forced or None,
            "doubts": [doubt.detail for doubt in run.doubts] or None,
            "denied": run.denied[-_CHUNKS_LISTED:] or None,
            "instructions": [one.text for one in run.instructions] or None,
            "notes": run.notes or None,
            "notices": run.notices or None,
            "replaced_check": run.replaced_check,
            "check": check and _check_table(check),
            "escalated": run.contest and run.contest.escalated_because,
            "analysis": run.analysis and run.analysis.model_dump(),
            "candidates": [
                one.model_dump(exclude_defaults=True, exclude=_NOT_LISTED) for one in run.candidates
            ]
            or None,
            "tests": run.tests and run.tests.model_dump(),
            "disputes": [one.model_dump(exclude={"commit", "message"}) for one in run.disputes]
            or None,
            "matrix": run.matrix or None,
            "jobs": [
                {
                    "name": job.name,
                    "engine": job.engine,
                    **job.usage.model_dump(exclude_defaults=True),
                }
                for job in metered[-_CHUNKS_LISTED:]
            ]
            or None,
            "review": run.review and run.review.model_dump(exclude_defaults=True),
            "chunks": [
                chunk.model_dump(exclude={"kind", "commit", "summary"}, exclude_defaults=True)
                for chunk in chunks
            ]
            or None,
        }
    )


def _check_table(check: CheckResult) -> dict[str, object]:
    output = None if check.ok else last_lines(check.output, 30)
    return {"command": check.command, "status": check.status, "output": output}
