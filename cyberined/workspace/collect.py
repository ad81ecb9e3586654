"""Turning what is in a job's worktree and repository into commits under `results/`.

A worktree that is kept for the user to edit is read again later.
"""

import itertools
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Literal

from cyberined.errors import CyberineError
from cyberined.git.command import GitError
from cyberined.git.commits import commit_tree, merge_base, merge_trees, temporary_commit, tree_of
from cyberined.git.diff import (
    ABSENT,
    GITLINK,
    Change,
    changes,
    read_files,
    staged_changes,
    store_blob,
    with_changes,
)
from cyberined.git.leftovers import SetupOutputs
from cyberined.git.private_repository import (
    AgentHistory,
    PrivateRepository,
    side_work,
    without_rewind,
)
from cyberined.git.repository import Repository
from cyberined.git.secret_scan import Content, is_key_file, is_key_store, new_secrets, not_copies
from cyberined.git.snapshot import Snapshot, snapshot, write_redacted
from cyberined.git.store import create_ref
from cyberined.git.untracked import MAX_FILE_BYTES, File, names_of
from cyberined.git.worktree import check_out_submodules
from cyberined.model.base import evolve
from cyberined.model.commit_message import work_message
from cyberined.model.doubts import Doubt
from cyberined.model.engine import READ_ONLY_ROLES, Failure
from cyberined.model.names import FINAL, OUTPUT_SUFFIX, Oid, RunId, escaped, result_ref
from cyberined.model.steps import BuildOutputKept, JobResult, JobSpec
from cyberined.redaction import Secrets
from cyberined.system.tasks import in_thread
from cyberined.text import abbreviate_list, escape_controls, utf8_safe
from cyberined.workspace.kept_files import generated_kinds, keep_files, kept_directory
from cyberined.workspace.pool import Lease, Pool, Slot

MAX_IGNORED_PATHS = 200
"""How many ignored paths a job or a check records. Those that both made are build output."""

_REWOUND = Failure(
    kind="other", detail="it went back in history, and its work conflicts with what came after"
)


class CollectionError(CyberineError):
    pass


async def collect(slot: Slot, lease: Lease, secrets: Secrets) -> JobResult:
    """Store a job's work, whether the job has just ended or its driver died."""
    secrets.add_fingerprints(lease.secrets)
    try:
        return await _collect(slot, lease, secrets)
    except GitError as error:
        raise CollectionError(
            f"the work of {lease.job.name} stays in {slot.worktree.path}, as {error}",
            hint=f"Fix that there, then run `cyberine resume {lease.step_id.run}`.",
        ) from None


async def _collect(slot: Slot, lease: Lease, secrets: Secrets) -> JobResult:
    job, worktree, git = lease.job, slot.worktree, slot.repo.git
    if job.role in READ_ONLY_ROLES:
        return job
    if not (worktree.path.is_dir() and worktree.pristine_index.exists()):
        gone = Failure(kind="other", detail="its worktree was deleted")
        return evolve(job, failure=job.failure or gone)
    history, files, tree = await _read_work(slot, lease, secrets)
    directory = kept_directory(slot.repo, lease.step_id.run, job)
    await in_thread(keep_files, worktree.path, files.not_stored, directory)
    commit = None
    if tree and (history.merged or tree != await tree_of(git, job.start)):
        commit = await _commit_work(slot.repo, tree, lease, history, secrets)
    kept = commit
    if tree is None or files.everything != files.tree:
        message = f"What {job.name} left that is not part of its result\n"
        kept = await commit_tree(git, files.everything, [commit or job.start], message)
    left_out = list(files.leftovers.left_out)
    if _has_history(slot, lease):
        left_out += await _pin_side_work(slot, lease, history, commit or job.start, secrets)
    doubts = await _doubts_about(slot.repo, lease, files, commit or job.start, directory, secrets)
    if tree and (lease.keeps_worktree or lease.kept_at):
        # The lease first: once the files are clean, only it knows that they held a secret.
        slot.write_lease(lease.with_doubts(doubts))
        await in_thread(write_redacted, worktree, files.redacted)
        if not lease.kept_at:
            await worktree.stage(tree, in_place_of=files.tree)
    update = {
        "commit": commit,
        "ref": kept and await pin(slot.repo, lease.owner, job.name, kept),
        "merged": (await slot.repo.store.read_commit(commit)).parents[1:] if commit else (),
        "left_out": tuple(escape_controls(secrets.redact_text(path)) for path in left_out),
        "doubts": doubts,
        "build_output": await _keep_output(slot.repo, lease, files, directory, secrets),
        "failure": job.failure or (None if tree else _REWOUND),
    }
    return job.model_copy(update=update)


async def work_so_far(slot: Slot, lease: Lease, secrets: Secrets) -> tuple[Oid, list[str]]:
    """Commit what a job's result would be if it ended now, and name the files that this lacks.

    Nothing of the job's is changed, and the commit gets no ref.
    """
    _, files, tree = await _read_work(slot, lease, secrets, is_at_work=True)
    if tree is None:
        fact = "your HEAD is behind the start, and your work conflicts with what came after"
        raise CollectionError(fact, hint="Merge the start commit.")
    message, rest = secrets.redact_text(lease.message), files.leftovers
    commit = await commit_tree(slot.repo.git, tree, [lease.job.start], message)
    return commit, [*names_of([*rest.ignored, *rest.bulky, *rest.too_large]), *rest.key_stores]


def _has_history(slot: Slot, lease: Lease) -> bool:
    # A mediator's HEAD is one side of the merge, and a kept worktree has the user's own.
    return slot.private.exists and not lease.kept_at and lease.job.role != "mediate"


async def _read_work(
    slot: Slot, lease: Lease, secrets: Secrets, *, is_at_work: bool = False
) -> tuple[AgentHistory, Snapshot, Oid | None]:
    """Return a job's history, its files, and its result's tree unless that has conflicts."""
    job, worktree, git = lease.job, slot.worktree, slot.repo.git
    history, staged = AgentHistory(), list[Change]()
    if _has_history(slot, lease):
        history = await AgentHistory.read(slot.private, lease.checked_out, secrets)
        if await in_thread(slot.private.has_other_index_than, worktree.pristine_index):
            staged = await staged_changes(slot.private.reader, lease.checked_out, submodules=True)
    elif lease.kept_at and (head := await worktree.head()):
        fork = await merge_base(git, lease.checked_out, head)
        history = AgentHistory(head, fork=None if fork == lease.checked_out else fork)
        staged = await staged_changes(await worktree.git(), lease.checked_out, submodules=True)
    files = await snapshot(
        worktree,
        slot.private,
        lease.checked_out,
        lease.setup_outputs,
        secrets,
        staged,
        began=job.started.timestamp(),
        merged=history.merged,
        generated=generated_kinds(slot.repo),
        is_at_work=is_at_work,
    )
    # On a further turn, going back to the start discards the agent's own work, as it means to.
    if history.fork == job.start:
        return history, files, files.tree
    return history, files, await without_rewind(slot.repo, job.start, history, files.tree)


async def _keep_output(
    repo: Repository, lease: Lease, files: Snapshot, directory: Path, secrets: Secrets
) -> BuildOutputKept | None:
    """Give the stored build output a ref, and say where all of it is."""
    small = [one for one in files.leftovers.output if one.size <= MAX_FILE_BYTES]
    ref, name = None, f"{lease.job.name}{OUTPUT_SUFFIX}"
    if files.output:
        # A kept worktree is read again and again.
        earlier = await repo.refs(f"{result_ref(lease.owner, escaped(name))}*")
        same = [one for one in earlier if await tree_of(repo.git, earlier[one]) == files.output]
        ref = next(iter(same), None)
        if ref is None:
            message = f"The build output of {lease.job.name}\n"
            commit = await repo.store.write_commit(files.output, [], message)
            ref = await pin(repo, lease.owner, name, commit)
    is_on_disk = not set(files.not_stored).isdisjoint(one.path for one in small)
    names = (
        escape_controls(secrets.redact_text(one)) for one in names_of(small)[:MAX_IGNORED_PATHS]
    )
    place = utf8_safe(str(directory)) if is_on_disk else None
    return BuildOutputKept(paths=tuple(names), ref=ref, directory=place) if small else None


async def _doubts_about(
    repo: Repository, lease: Lease, files: Snapshot, result: Oid, directory: Path, secrets: Secrets
) -> tuple[Doubt, ...]:
    """Return a doubt for each kind of file that was redacted or left out of the result."""
    leftovers, place = files.leftovers, utf8_safe(str(directory))

    def listed(paths: Sequence[str]) -> str:
        return abbreviate_list([escape_controls(secrets.redact_text(path)) for path in paths])

    async def pin_files(
        kind: Literal["ignored", "large"], kept: Sequence[File], what: str, how: str
    ) -> Doubt:
        aside, paths = await changes(repo.git, files.tree, files.everything), names_of(kept)
        wanted = {one.path for one in kept}
        added = [one for one in aside if one.path in wanted]
        tree = await with_changes(repo.git, result, added)
        # A kept worktree is read again and again, and only a new doubt marks it as edited.
        for earlier in lease.job.doubts:
            if earlier.files and await tree_of(repo.git, earlier.files) == tree:
                return earlier
        commit = await commit_tree(repo.git, tree, [result], f"Add the {kind} files\n")
        ref = await pin(repo, lease.owner, f"{lease.job.name}-{kind}", commit)
        fact = f"{what} ({listed(paths)}), and are kept at {ref}"
        return Doubt(
            kind=kind,
            detail=f"{fact} ({how})",
            fact=fact,
            files=commit,
            paths=_recorded(paths),
        )

    doubts = [doubt for doubt in lease.job.doubts if doubt.kind == "secret"]
    if files.redacted:
        detail = f"a secret was written to {listed(list(files.redacted))}, and is redacted there"
        detail += f" (the originals are in {place})"
        doubts = [Doubt(kind="secret", detail=detail)]
    if stores := [utf8_safe(path) for path in leftovers.key_stores]:
        detail = f"files with keys or state were left out ({listed(stores)}), and are in {place}"
        doubts.append(Doubt(kind="left-out", detail=detail, paths=_recorded(stores)))
    if leftovers.ignored:
        how = "`land` takes them, unless given --take=none"
        doubts.append(
            await pin_files("ignored", leftovers.ignored, "ignored files were written", how)
        )
    if leftovers.bulky:
        how = "`land --take=all` takes them"
        doubts.append(
            await pin_files("large", leftovers.bulky, "very large additions were left out", how)
        )
    if names := names_of(leftovers.too_large):
        detail = f"what is over {MAX_FILE_BYTES >> 20} MiB was left out ({listed(names)})"
        detail += f", and is in {place}"
        doubts.append(Doubt(kind="large", detail=detail, paths=_recorded(names)))
    return tuple(doubts)


def _recorded(paths: Sequence[str]) -> tuple[str, ...]:
    """Cut a long list short, and end it with an entry that no check makes.

    A doubt is cleared when a check makes all its paths, which a part of the list cannot show.
    """
    return (*paths[:MAX_IGNORED_PATHS], *(["…"] if paths[MAX_IGNORED_PATHS:] else []))


async def _pin_side_work(
    slot: Slot, lease: Lease, history: AgentHistory, result: Oid, secrets: Secrets
) -> list[str]:
    """Keep what is on the agent's other branches and in its stash. Name what the result lacks."""
    lacking, git = [], await slot.repo.merging_git()
    async for name, base, tree in side_work(slot.private, lease.checked_out, history):
        if lease.checked_out != lease.job.start:  # side work builds on the earlier turn's commit
            result = await temporary_commit(git, await tree_of(git, result), lease.checked_out)
        name = secrets.redact_text(name)
        directory = kept_directory(slot.repo, lease.step_id.run, lease.job)
        message = f"What is in {name}\n"
        commit, originals = await export_redacted(
            slot.private, base, tree, message, secrets, result
        )
        for change, content in originals:
            directory.mkdir(mode=0o700, parents=True, exist_ok=True)
            (copy := directory / change.new).write_bytes(content)
            lacking.append(f"{change.path} in {name} (kept outside git as {copy})")
        label = f"{lease.job.name}-{name.rpartition('/')[2]}"
        ref = await pin(slot.repo, lease.owner, label, commit)
        merged = await merge_trees(git, result, commit)
        lacked = merged.conflicts or [one.path for one in await changes(git, result, merged.tree)]
        lacking += [f"{path} in {name} (kept at {ref})" for path in lacked]
    return lacking


async def export_redacted(
    private: PrivateRepository, base: Oid, tree: Oid, message: str, secrets: Secrets, *merged: Oid
) -> tuple[Oid, list[tuple[Change, bytes]]]:
    """Copy a tree from a job's repository to the user's, as one commit on `base`.

    Secrets are redacted, and key files and very large new files are left out, unless `base` or a
    merged commit has them already. Return the commit, and the files that it lacks as they were.
    """
    git, source, tracked = private.reader, private.source.git, [base, *merged]
    made = [one for one in await changes(git, base, tree) if one.new_mode not in (ABSENT, GITLINK)]
    contents = await read_files(git, [(tree, one.path) for one in made])
    files = {one: Content(one.path, data or b"") for one, data in zip(made, contents, strict=True)}
    suspects = [
        file
        for change, file in files.items()
        if is_key_store(*file)
        or (change.added and (is_key_file(file.path) or len(file.data) > MAX_FILE_BYTES))
    ]
    left_out, replaced = await not_copies(source, suspects, tracked), {}
    found = await new_secrets(source, list(files.values()), tracked, secrets)
    for (change, file), new in zip(files.items(), found, strict=True):
        if file in left_out or (change.added and secrets.found_in(os.fsencode(file.path))):
            replaced[change] = change.undone()
        elif new:
            blob = await store_blob(git, secrets.remove(new, file.data))
            replaced[change] = change._replace(new=blob)
    clean = await with_changes(git, tree, replaced.values()) if replaced else tree
    await private.export(commit := await commit_tree(git, clean, [base], message))
    return commit, [(change, files[change].data) for change in replaced]


async def release_slot(slot: Slot, lease: Lease) -> None:
    """Free the slot, whose work is in git."""
    if lease.kept_at:
        await slot.worktree.detach(lease.job.start)
    slot.clear_lease()


async def _commit_work(
    repo: Repository, tree: Oid, lease: Lease, history: AgentHistory, secrets: Secrets
) -> Oid:
    start, merged = lease.job.start, history.merged
    message = lease.message if lease.job.chunk else work_message(history.messages, lease.message)
    if lease.kept_at and await tree_of(repo.git, lease.kept_at) == tree:
        return lease.kept_at
    if (earlier := lease.kept_at or lease.checked_out) != start:
        commit = await repo.store.read_commit(earlier)
        merged = (*commit.parents[1:], *merged)
        if not history.messages:
            message = commit.message
        elif not (history.rewrites_start or lease.job.chunk or commit.message == lease.message):
            message = work_message([commit.message, *history.messages], lease.message)
    parents = list(dict.fromkeys([start, *merged]))
    return await commit_tree(repo.git, tree, parents, secrets.redact_text(message))


async def pin(repo: Repository, run: RunId, name: str, commit: Oid) -> str:
    """Keep a commit under `results/`, and return its ref. A name that is taken gets a number."""
    for number in itertools.count(2 if name == FINAL else 1):
        ref = result_ref(run, escaped(name) + (f".{number}" if number > 1 else ""))
        if await create_ref(repo.store, ref, commit):
            break
    return ref


async def create_kept_worktree(repo: Repository, spec: JobSpec, job: JobResult) -> None:
    """Check out a job that ran on another machine, for the user to edit here."""
    async with Pool(repo).borrow() as slot:
        await slot.worktree.reset(job.tip)
        await slot.private.create(job.tip)
        await check_out_submodules(slot.private, slot.worktree.path, job.tip)
        slot.unlink_private_repository()
        kept = {"job": job, "checked_out": job.tip, "kept_at": job.tip, "keeps_worktree": True}
        slot.write_lease(Lease.of(spec, spec.step_id.run, SetupOutputs()).model_copy(update=kept))


async def collect_kept_worktrees(
    repo: Repository,
    run: RunId,
    secrets: Secrets,
    *,
    release: bool = False,
    lane: str | None = None,
) -> dict[str, JobResult]:
    """Return, by lane, the work in each kept worktree that changed since it was last collected."""
    edited = {}
    async for slot, lease in Pool(repo).reclaim(run):
        if lease.kept_at and lease.lane and lane in (None, lease.lane):
            job = await collect(slot, lease, secrets) if slot.worktree.path.is_dir() else None
            if job and (job.tip, job.doubts) != (lease.kept_at, lease.job.doubts):
                edited[lease.lane] = job
            if release:
                await release_slot(slot, lease)
    return edited


async def mark_collected(repo: Repository, run: RunId, edited: dict[str, JobResult]) -> None:
    async for slot, lease in Pool(repo).reclaim(run):
        if lease.kept_at and lease.lane in edited:
            slot.write_lease(evolve(lease, kept_at=edited[lease.lane].tip))
