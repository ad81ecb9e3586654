"""A run's diffs: of a whole piece of work, of one of its turns, or since an earlier look."""

import re
from contextlib import suppress
from typing import NamedTuple

from cyberined.config.files import read_user_settings
from cyberined.errors import CyberineError, UsageError, suggest
from cyberined.git.command import Git, GitError
from cyberined.git.commits import independent, is_ancestor, merge_trees, tree_of
from cyberined.git.diff import (
    Size,
    attribute_at,
    changes,
    diff_text,
    read_small_file,
    reproducible_commit,
)
from cyberined.git.leftovers import as_it_would_land
from cyberined.git.repository import Repository
from cyberined.git.snapshot import diff_if_edited
from cyberined.judging.manifests import is_lock_file
from cyberined.model.names import FINAL, Oid
from cyberined.model.run import Run
from cyberined.model.steps import JobResult, unfinished_work
from cyberined.model.wording import is_a_backlog
from cyberined.runs.conversation import read_steps
from cyberined.runs.journal import Journal
from cyberined.runs.landed import landed_sides
from cyberined.runs.lookup import current
from cyberined.runs.turn_history import Turn, TurnHistory, Version
from cyberined.text import abbreviate_list, count, one_line
from cyberined.workspace.checkout_files import secrets_of
from cyberined.workspace.collect import CollectionError, work_so_far
from cyberined.workspace.pool import Lease, Pool, Slot

__all__ = ["Diff", "Turn"]

MAX_FILE_BYTES = 10 * 2**20


class Diff(NamedTuple):
    """`old` and `new` are commits whose files are exactly the two sides of `text`."""

    old: Oid
    new: Oid | None
    """None for an edited worktree of which no commit can be made."""
    text: str
    is_unfinished: bool = False
    """Whether it is the work of an agent that was cut off, which no command lands."""
    is_edited: bool = False
    """Whether it has edits that the user has made in a kept worktree since the last check."""
    generated: tuple[str, ...] = ()
    """The paths of its lock files, and of those that are marked `linguist-generated`."""


class KeptEdits(NamedTuple):
    """A kept worktree that the user has edited, and its whole diff from the run's start."""

    slot: Slot
    lease: Lease
    size: Size
    text: str


async def diff(
    journal: Journal, name: str | None, *, turn: int | None = None, since: str | None = None
) -> Diff:
    """Show the result, a candidate, a chunk or a job: whole, in one turn, or since a commit."""
    repo, run = journal.repo, journal.run
    if run.backlog:
        raise is_a_backlog(run)
    if turn is not None and since is not None:
        raise UsageError("a diff is of one turn, or since a commit", hint="Give one of the two.")
    if turn is not None:
        chosen = _turn_numbered(run, await turns(journal, name), turn)
        return await _compare(journal, chosen.before, chosen.after)
    if job := await _unfinished(journal, name):
        before, after = Version(job.start, job.start), Version(job.start, job.tip)
    else:
        before, after = await _sides(journal, name)
    edits = await _edits_of(journal, name)
    if edits:
        if not (commit := await _commit_of(repo, edits)):
            return Diff(before.commit, None, edits.text, is_edited=True)
        after = after._replace(commit=commit)
    if since is not None:
        before, after = await _since(journal, object_id(since), after)
    found = await _compare(journal, before, after)
    return found._replace(is_unfinished=bool(job), is_edited=bool(edits))


async def turns(journal: Journal, name: str | None) -> list[Turn]:
    """List the turns of the result, or of the named candidate or chunk."""
    run = journal.run
    if run.backlog:
        raise is_a_backlog(run)
    history = TurnHistory(await journal.states(), await read_steps(journal))
    if name is None or name == FINAL:
        return history.of_result()
    if name in await journal.chunks() and not run.work.find(name):
        return history.of_chunk(name)
    return history.of_candidate(await _candidate_name(journal, name))


def _turn_numbered(run: Run, taken: list[Turn], number: int) -> Turn:
    if 1 <= number <= len(taken):
        return taken[number - 1]
    if not taken:
        hint = f"Name a candidate or a chunk, as `cyberine show {run.id}` lists them."
        raise UsageError(f"run {run.id} has no such work yet", hint=hint)
    listed = "; ".join(f"{one.number}: {one.reason}" for one in taken)
    raise UsageError(
        f"there is no turn {number}, as that work has had {count(len(taken), 'turn')}",
        hint=f"Give one of these. {listed}.",
    )


async def _unfinished(journal: Journal, name: str | None) -> JobResult | None:
    """Find the named agent's work if it was cut off; with no name, if the run has no other."""
    run = journal.run
    if run.state == "completed" or (name is None and run.latest_work):
        return None
    jobs = unfinished_work(await journal.results(JobResult))
    if name is None and len(jobs) > 1:
        raise CyberineError(
            f"run {run.id} has no result, but unfinished work of {abbreviate_list(list(jobs))}",
            hint=f"`cyberine diff {run.id} NAME` shows one.",
        )
    return next((job for job in jobs.values() if name in (None, job.name, job.chunk)), None)


async def _sides(journal: Journal, name: str | None) -> tuple[Version, Version]:
    """Return what the named work started from, and what it has become."""
    run = journal.run
    chunk = (await journal.chunks()).get(name or "")
    jobs = {job.name: job for job in await journal.results(JobResult) if job.commit}
    if chunk and chunk.commit:
        start = (await journal.repo.store.read_commit(chunk.commit)).parents[0]
        work = Version(start, chunk.commit, chunk.doubts)
    elif name is None or name == FINAL or not run.admitted:
        work = await _result(journal)
    elif name in jobs and name not in (one.name for one in run.work.candidates):
        work = Version(jobs[name].start, jobs[name].tip)
    elif not run.work.find(name) and (sides := await _sides_of_step(journal, name)):
        return sides
    else:
        piece = run.work.named(await _candidate_name(journal, name))
        start = run.start_of(piece)
        work = Version(start, piece.commit or start, () if run.landed else piece.doubts)
    return Version(work.start, work.start), work


async def _result(journal: Journal) -> Version:
    """Return what has landed, or else what `land` would take."""
    repo, run = journal.repo, journal.run
    if run.landed and (sides := await landed_sides(repo, await current(repo, run))):
        return Version(*sides)
    if not (run.admitted and run.latest_work):
        raise CyberineError(f"run {run.id} has no result", hint=f"See `cyberine show {run.id}`.")
    return Version(run.config.base, run.latest_work, run.doubts)


async def _sides_of_step(journal: Journal, label: str) -> tuple[Version, Version] | None:
    """Return the work before and after the job that the logs show as `ann.2`, or the like."""
    steps = await read_steps(journal)
    step = next((one for one in steps if one.label == label != one.name), None)
    if not (step and (job := step.job) and step.record is not None):
        return None
    history = TurnHistory(await journal.states(), steps)
    own = history.of_chunk(job.chunk) if job.chunk else history.of_candidate(job.name)
    if turn := next((one for one in (*own, *history.of_result()) if one.job == label), None):
        return turn.before, turn.after
    return Version(job.start, job.start), Version(job.start, job.tip)


async def _candidate_name(journal: Journal, name: str) -> str:
    """Resolve a name that is no chunk's, or say which names there are."""
    run = journal.run
    if run.work.contest:
        return run.candidate_name(name)
    done = [chunk.id for chunk in (await journal.chunks()).values() if chunk.commit]
    hint = suggest(name, done, kind="chunks") if done else f"See `cyberine show {run.id}`."
    raise UsageError(f"run {run.id} has no finished chunk '{name}'", hint=hint)


async def _since(journal: Journal, seen: Oid, work: Version) -> tuple[Version, Version]:
    """Pair a commit that was seen earlier with the work, each on the target as it was then."""
    repo, run = journal.repo, journal.run
    bases = [state.config.base for state in await journal.states() if state.admitted]
    if landed := await landed_sides(repo, run):
        bases.append(landed[0])
    then, now = [await _latest_below(repo.git, bases, one) for one in (seen, work.commit)]
    if then is None:
        hint = "Look at the whole diff."
        raise UsageError(f"{seen[:12]} is no version of the work of {run.id}", hint=hint)
    return Version(then, seen), work._replace(start=now or then)


async def _latest_below(git: Git, bases: list[Oid], commit: Oid) -> Oid | None:
    below = []
    for base in dict.fromkeys(bases):
        with suppress(GitError):  # `git gc` may have pruned either
            below += [base] if await is_ancestor(git, base, commit) else []
    return (await independent(git, below))[-1] if below else None


async def _compare(journal: Journal, before: Version, after: Version) -> Diff:
    """Compare two versions on the start of the later one, which leaves the target's changes out."""
    git, run = journal.repo.git, journal.run
    old, new = [await _with_ignored_files(git, one) for one in (before, after)]
    if before.start != after.start:
        old = await _put_on(journal.repo, old, before.start, after.start)
    # The run's base holds no attribute that one of its own agents has set.
    generated = await _generated(git, old, new, trusted=run.config.base)
    return Diff(old, new, await diff_text(git, old, new), generated=generated)


async def _with_ignored_files(git: Git, work: Version) -> Oid:
    whole = await as_it_would_land(git, work.commit, work.doubts)
    return whole if whole == work.commit else await reproducible_commit(git, whole, work.commit)


async def _put_on(repo: Repository, commit: Oid, start: Oid, onto: Oid) -> Oid:
    """Commit on `onto` what has changed since `start`. Conflicts get git's markers."""
    git = await repo.merging_git()
    sides = [
        await reproducible_commit(git, await tree_of(git, one), start) for one in (onto, commit)
    ]
    return await reproducible_commit(git, (await merge_trees(git, *sides)).tree, onto)


async def _generated(git: Git, old: Oid, new: Oid, *, trusted: Oid) -> tuple[str, ...]:
    paths = [change.path for change in await changes(git, old, new)]
    marks = await attribute_at(git, trusted, "linguist-generated", paths)
    return tuple(path for path in paths if marks.get(path, is_lock_file(path)))


async def uncollected_edits(journal: Journal, name: str | None = None) -> dict[str, KeptEdits]:
    """Find, by candidate, the kept worktrees that have been edited: all, or the named one."""
    repo, run, found = journal.repo, journal.run, {}
    for slot, lease in Pool(repo).leases(run.id):
        if not (run.work.contest and lease.kept_at and lease.lane):
            continue
        if name and name.lower() != lease.lane.lower():
            continue
        outputs, start = lease.setup_outputs, run.work.contest.start
        if slot.worktree.path.is_dir() and (
            edits := await diff_if_edited(slot.worktree, outputs, lease.kept_at, start)
        ):
            secrets = await secrets_of(repo, read_user_settings().user_only)
            found[lease.lane] = KeptEdits(slot, lease, edits[0], secrets.redact_text(edits[1]))
    return found


async def _edits_of(journal: Journal, name: str | None) -> KeptEdits | None:
    return next(iter((await uncollected_edits(journal, name)).values()), None) if name else None


async def _commit_of(repo: Repository, edits: KeptEdits) -> Oid | None:
    """Commit an edited worktree as a `pick` would take it, and so without its secrets."""
    secrets = await secrets_of(repo, read_user_settings().user_only)
    secrets.add_fingerprints(edits.lease.secrets)
    try:
        commit, _ = await work_so_far(edits.slot, edits.lease, secrets)
    except (CollectionError, GitError, OSError):  # the user may be changing it just now
        return None
    tree = await tree_of(repo.git, commit)
    return await reproducible_commit(repo.git, tree, edits.lease.job.start)


def object_id(text: str) -> Oid:
    """Accept a whole object id, and no other name that git would resolve."""
    if not re.fullmatch(r"[0-9a-f]{40}|[0-9a-f]{64}", text):
        hint = "Give one of a diff's two sides, in full."
        raise UsageError(f"'{one_line(text, 80)}' is not an object id", hint=hint)
    return Oid(text)


async def read_file(git: Git, tree_ish: str, path: str) -> bytes | None:
    return await read_small_file(git, object_id(tree_ish), path, MAX_FILE_BYTES)


async def diff_between(git: Git, old: str, new: str) -> str:
    return await diff_text(git, object_id(old), object_id(new), "-U0")
