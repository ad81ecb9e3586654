"""Finding in a branch's history the landings that were reverted, by anyone and in any way.

The number of git commands does not depend on the number of runs. Only the history since the oldest
run is read, and only the diffs of the commits that name a run.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from datetime import timedelta

from cyberined.git.commits import history, missing_from
from cyberined.git.diff import net_edits
from cyberined.git.repository import Repository
from cyberined.model.names import Oid, RunId
from cyberined.model.reverts import name_of_commit, names_in, names_of, repeats, takes_back
from cyberined.model.run import Run

_CLOCKS_DIFFER_BY = timedelta(minutes=10)


async def with_reverts(repo: Repository, runs: Sequence[Run], tip: Oid | None) -> list[Run]:
    """Have each landed run read as `undone` if it is reverted at this tip, and else as `landed`."""
    landed = {run.landed: run for run in runs if run.landed}
    if tip is None or not landed.keys() - {tip}:
        return list(runs)
    claims = defaultdict[RunId, list[Oid]](list)
    for run, commit in _claims(landed, await _history_with(repo, landed, tip)):
        claims[run.id].append(commit)
    # The commit of an `undo` needs no diff.
    named = {one: run for one, run in landed.items() if set(claims[run.id]) - {run.undone}}
    wanted = {*named, *(commit for run in named.values() for commit in claims[run.id])}
    edits = await net_edits(repo.git, wanted)
    updated = {}
    for landing, run in named.items():
        revert = restored_by = None
        for commit in claims[run.id]:
            # A revert that was merged counts from its merge, if that names the run too.
            if commit == run.undone or takes_back(edits[commit], edits[landing]):
                revert, restored_by = commit, None
            elif revert and repeats(edits[commit], edits[landing]):
                revert, restored_by = None, commit
        updated[run.id] = run.reverted(revert) if revert else run.restored(restored_by)
    return [updated.get(run.id, run) for run in runs]


async def _history_with(repo: Repository, landed: Mapping[Oid, Run], tip: Oid) -> dict[Oid, str]:
    """Read the messages back to the oldest of the landings that the tip has."""
    since = min(run.created for run in landed.values()) - _CLOCKS_DIFFER_BY
    messages = await history(repo.git, tip, since)
    unseen = landed.keys() - messages.keys()
    if unseen and unseen != (await missing_from(repo.git, {tip: unseen})).get(tip, unseen):
        return await history(repo.git, tip)  # a commit with an older date has ended the walk
    return messages


def _claims(landed: Mapping[Oid, Run], messages: Mapping[Oid, str]) -> Iterator[tuple[Run, Oid]]:
    """Yield each run with each commit that names its landing, directly or through other commits."""
    known: dict[str, list[Run]] = {}
    for commit, message in messages.items():
        named = {run.id: run for name in names_in(message) for run in known.get(name, ())}
        yield from ((run, commit) for run in named.values())
        if own := landed.get(commit):
            known |= {name: [own] for name in names_of(own, message)}
        if named:
            known.setdefault(name_of_commit(commit), []).extend(named.values())
