"""Bringing a run to rest. Its last event comes last, so whoever sees that finds the rest done."""

from cyberined.git.history import tree_of
from cyberined.model.decision import Ending
from cyberined.model.names import LANES, RESULTS, VERDICT_NOTES, lane_name
from cyberined.model.outcomes import Check
from cyberined.model.run import Run
from cyberined.model.verdict import verdict_note
from cyberined.runs.journal import Journal
from cyberined.text import harmless
from cyberined.workers.collection import pin
from cyberined.workers.kept import read_kept
from cyberined.workers.pool import Pool


class OvertakenError(Exception):
    """A person has picked a result in the meantime, so the run goes on."""


async def conclude(journal: Journal, ending: Ending) -> None:
    result = journal.run.result
    if ending.state == "awaiting-decision" and result:
        raise OvertakenError

    def at_rest(run: Run) -> Run:
        if run.result != result:
            raise OvertakenError
        return run.with_(
            **vars(ending) | {"reason": harmless(ending.reason)}, cancel_requested=False
        )

    if ending.state != "awaiting-decision":
        await read_kept(journal.repo, journal.run.id, release=True)
        await _remove_lanes(journal)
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
