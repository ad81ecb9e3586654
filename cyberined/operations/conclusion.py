"""Bringing a run to rest. Its last event comes last, so whoever sees that finds the rest done."""

import asyncio
from dataclasses import replace

from cyberined.git.history import tree_of
from cyberined.git.private import snapshots_dir
from cyberined.model.decision import Ending
from cyberined.model.engine import Failure
from cyberined.model.names import LANES, RESULTS, VERDICT_NOTES, lane_name
from cyberined.model.outcomes import Check, Job
from cyberined.model.run import Run
from cyberined.model.verdict import verdict_note
from cyberined.runs.journal import Journal
from cyberined.system.folders import remove_tree
from cyberined.text import harmless
from cyberined.workers.collection import pin
from cyberined.workers.kept import read_kept
from cyberined.workers.pool import Pool


class OvertakenError(Exception):
    """A person has picked a result in the meantime, so the run goes on."""


async def conclude(journal: Journal, ending: Ending) -> None:
    result = journal.run.result
    if hint := await _hint(journal, ending):
        ending = replace(ending, reason=f"{ending.reason} {hint}")
    if ending.state == "awaiting-decision" and result:
        raise OvertakenError

    def at_rest(run: Run) -> Run:
        if run.result != result:
            raise OvertakenError
        return run.with_(
            **vars(ending) | {"reason": harmless(ending.reason)}, cancel_requested=False
        )

    if ending.state != "awaiting-decision":
        await read_kept(journal.repo, journal.run.id, journal.secrets, release=True)
        await _remove_lanes(journal)
    if result:
        await asyncio.to_thread(remove_tree, snapshots_dir(journal.repo) / journal.run.id)
    await Pool(journal.repo).clear_up()
    await journal.repo.clear_up_after_killed_gits()
    await write_verdict(journal, at_rest(journal.run))
    await journal.update(f"{ending.state}: {ending.reason}", at_rest)


async def write_verdict(journal: Journal, run: Run) -> None:
    outcomes = [record.outcome for record in await journal.records()]
    checks = [one for one in outcomes if isinstance(one, Check)]
    note = verdict_note(run, outcomes, await _telling_check(journal, run, checks))
    for commit in filter(None, (run.request, run.landed)):
        await journal.attach_note(VERDICT_NOTES, commit, note)


async def _hint(journal: Journal, ending: Ending) -> str | None:
    """Say what the steps that failed may have lacked."""
    if ending.state != "failed" and not ending.held:
        return None
    latest = {(type(one.outcome), one.key): one.outcome for one in await journal.records()}.values()
    failed: list[Check | Failure] = [one for one in latest if isinstance(one, Check)]
    failed += [one.failure for one in latest if isinstance(one, Job) and one.failure]
    if ending.state != "failed":  # the work passed, so only what the reason speaks of counts
        failed = [one for one in failed if isinstance(one, Check) and one.phrase() in ending.reason]
    hints = (sentence for one in failed for sentence in (one.hint or "").split("\n"))
    return " ".join(dict.fromkeys(filter(None, hints)))


async def _telling_check(journal: Journal, run: Run, checks: list[Check]) -> Check | None:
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
        if commit not in kept:  # a person has committed to it
            await pin(repo, run.id, f"lane-{ref.removeprefix(prefix)}", commit)
    await repo.delete_unused_branches(lanes)
