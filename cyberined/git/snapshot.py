"""Reading a job's work out of its worktree.

The files are what counts, whether the agent committed them, staged them or did neither. Its own
commits are not taken over, so neither is a secret that one of them held for a moment.
"""

import os
import stat
from collections.abc import AsyncIterator, Collection, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from cyberined.git.checkout import ignored_among
from cyberined.git.command import Git, GitError, index_removals, nul_terminated
from cyberined.git.commits import graft, merge_trees, temporary_commit, tree_of
from cyberined.git.diff import (
    EXECUTABLE,
    GITLINK,
    REGULAR,
    Change,
    Size,
    blob_sizes,
    changes,
    with_changes,
)
from cyberined.git.index import Index, Status, is_as_committed, own_index, read_status
from cyberined.git.leftovers import (
    Leftovers,
    SetupOutputs,
    bulky_directories,
    digest_of,
    may_be_bulky,
    sort_untracked,
)
from cyberined.git.private_repository import PrivateRepository
from cyberined.git.secret_scan import copies_of_tracked, is_key_file
from cyberined.git.untracked import (
    MAX_FILE_BYTES,
    BuildOutput,
    File,
    files_at,
    is_cache,
    is_within,
    names_of,
)
from cyberined.git.worktree import Worktree, all_submodules_of, fetch_submodule
from cyberined.model.names import Oid
from cyberined.redaction import Secrets
from cyberined.system.files import is_real_directory, replace_file
from cyberined.system.tasks import in_thread
from cyberined.text import utf8_safe


@dataclass(frozen=True)
class Snapshot:
    tree: Oid
    everything: Oid
    """`tree`, and the leftovers that are left out, ignored or bulky."""
    output: Oid | None
    """A tree with some of the build output."""
    leftovers: Leftovers
    redacted: dict[str, bytes]
    """The content as it was stored, of each file that held a secret and may land."""
    not_stored: Sequence[str]
    """The files that git does not have as they were written."""


class _InnerRepositories(NamedTuple):
    """What a job did in the submodules and the nested repositories of its worktree."""

    entries: list[str]
    """Index entries for the submodules that it has added, moved or removed."""
    work: dict[str, list[str]]
    """By repository, the files that it wrote there, to which no result can point."""
    places: list[str]
    """The paths below which any other file that it wrote counts as build output."""


async def record_setup_outputs(worktree: Worktree, start: Oid, secrets: Secrets) -> SetupOutputs:
    """Record what is in a worktree beside the files of its commit."""
    async with own_index(worktree, start, secrets) as index:
        status = await read_status(index.git)
        await index.add(status.modified, status.modified)
        tree = await index.tree() if status.modified else None
    files = (path for path in status.untracked if path[-1] != "/")
    return SetupOutputs(
        paths=tuple(map(utf8_safe, status.untracked + status.ignored)),
        tree=tree,
        stamps={utf8_safe(path): (worktree.path / path).lstat().st_mtime_ns for path in files},
        key_stores={utf8_safe(one): digest_of(worktree.path / one) for one in index.key_stores},
    )


async def snapshot(
    worktree: Worktree,
    private: PrivateRepository,
    start: Oid,
    setup_outputs: SetupOutputs,
    secrets: Secrets,
    staged: Sequence[Change],
    *,
    began: float,
    merged: Sequence[Oid],
    generated: Collection[str],
    is_at_work: bool = False,
) -> Snapshot:
    """Store the files of a job that began at the given time, and that merged the given commits.

    `staged` is how the job's own index differs from `start`. `generated` has the kinds of ignored
    files of which the check is known to make many. Of a job that `is_at_work`, only what belongs
    to its result is stored.
    """
    top = worktree.path
    async with own_index(worktree, start, secrets, merged, is_at_work=is_at_work) as index:
        links = [one for one in staged if one.new_mode == GITLINK != one.old_mode]
        status = (await read_status(index.git)).with_repositories(one.path for one in links)
        forced = {one.path for one in staged if one.added} - set(status.untracked)
        new, leftovers = await in_thread(
            sort_untracked, top, status, forced, setup_outputs, began, generated
        )
        too_large = await _too_large_for_git(index.git, status, new, start)
        leftovers.too_large += too_large
        taken = {*status.modified, *(one.path for one in new)} - {one.path for one in too_large}
        taken -= setup_outputs.key_stores_among(top, status.modified)
        await index.add(sorted(taken), status.modified)

        inner = await _inner_repositories(worktree, private, index, status, links, setup_outputs)
        untracked = await _untracked_by_the_job(index.git, staged)
        modes = await _staged_modes(index.git, staged)
        entries = [*inner.entries, *index_removals(untracked, start), *modes]
        await index.git.set_index_entries(entries)
        tree = await index.tree() if taken or entries else await tree_of(worktree.repo.git, start)

        leftovers.left_out += await in_thread(_edited_among, worktree, status, untracked)
        inner_work = {path for paths in inner.work.values() for path in paths}
        around = await in_thread(list, files_at(top, inner.places))
        leftovers.output += [
            one for one in around if one.path not in inner_work and one.is_written_since(began)
        ]
        unmeasured = files_at(top, [*leftovers.left_out, *inner_work])
        leftovers.too_large += [one for one in unmeasured if one.size > MAX_FILE_BYTES]
        aside = [] if is_at_work else leftovers.paths_to_store(inner_work)
        await index.git.set_index_entries(index_removals(inner.work, start))
        await index.add([path for path in aside if not is_key_file(path)])
        redacted = {path: text for path, text in index.redacted.items() if path not in inner_work}
        leftovers.set_apart({*index.key_stores, *filter(is_key_file, aside)})
        everything = await index.tree() if aside or inner.work else tree

        chosen = [] if is_at_work else leftovers.output_for_git(top)
        output = await _tree_of_only(index, chosen)
        stored_output = {one.path for one in chosen} - index.key_stores
        not_stored = leftovers.not_stored(stored_output, index.redacted)
    if setup_outputs.tree or may_be_bulky([one.path for one in new if one.path in taken]):
        git = await worktree.repo.merging_git()
        made = wanted = await changes(git, start, tree)
        if setup_outputs.tree:
            wanted = await _without_setup(git, start, setup_outputs.tree, tree, made)
        bulky = await bulky_directories(git, start, wanted)
        leftovers.bulky += await in_thread(list, files_at(top, bulky))
        wanted = [one for one in wanted if not is_within(one.path, bulky)]
        tree = tree if wanted == made else await with_changes(git, start, wanted)
        may_land = {*aside, *(one.path for one in wanted)}
        redacted = {path: content for path, content in redacted.items() if path in may_land}
    leftovers.left_out += [f"{directory}/" for directory in inner.work]
    return Snapshot(tree, everything, output, leftovers, redacted, not_stored)


async def _tree_of_only(index: Index, files: Sequence[File]) -> Oid | None:
    """Empty the index, and store a tree of just these files, if there are any."""
    if not files:
        return None
    await index.git.run("read-tree", "--empty")
    await index.add(sorted({one.path for one in files}))
    return await index.tree()


async def _grown_too_large(git: Git, status: Status) -> list[File]:
    files = files_at(git.cwd, status.modified, skips=lambda _: True)
    large = [one for one in files if one.size > MAX_FILE_BYTES]
    sizes = (
        await blob_sizes(git, (status.modified[one.path].blob for one in large)) if large else []
    )
    return [one for one, before in zip(large, sizes, strict=True) if before <= MAX_FILE_BYTES]


async def _too_large_for_git(
    git: Git, status: Status, new: Sequence[File], start: Oid
) -> list[File]:
    """List the new or grown files over the limit, but for copies of tracked files and LFS files."""
    large = [one for one in new if one.size > MAX_FILE_BYTES] + await _grown_too_large(git, status)
    if not (paths := [one.path for one in large]):
        return []
    allowed = await copies_of_tracked(git, paths, [start])
    said = await git.fields("check-attr", "-z", "--stdin", "filter", stdin=nul_terminated(paths))
    allowed |= {path for path, name in zip(said[::3], said[2::3], strict=True) if name == "lfs"}
    return [one for one in large if one.path not in allowed]


async def tracked_files(
    worktree: Worktree, start: Oid, secrets: Secrets, also: Collection[str] = ()
) -> tuple[Oid, list[str]]:
    """Return a tree of the tracked files as they now are, and the names of other new files.

    The tree has the files in `also` too. Caches and what looks like build output are not named.
    """
    async with own_index(worktree, start, secrets) as index:
        status = await read_status(index.git)
        added = [path for path in also if _is_file(worktree.path, path)]
        # A file that `setup` fills with a token stays as it was committed.
        await index.add([*status.modified, *added], status.modified, or_redacted=False)
        is_changed = status.modified or added
        tree = await index.tree() if is_changed else await tree_of(worktree.repo.git, start)
    return tree, await in_thread(_looking_written, worktree.path, status)


def _looking_written(top: Path, status: Status) -> list[str]:
    output = BuildOutput(top)
    ignored = files_at(top, status.ignored, skips=output.has_directory)
    untracked = [path for path in status.untracked if not is_cache(path)]
    return [*names_of(one for one in ignored if not output.has_file(one.path)), *untracked]


def write_redacted(worktree: Worktree, redacted: dict[str, bytes]) -> None:
    """Take the secrets out of the files too, for a worktree that will be read again."""
    for path, content in redacted.items():
        on_disk = worktree.path / path
        if on_disk.is_symlink():
            on_disk.unlink()
            on_disk.symlink_to(os.fsdecode(content))
        else:
            replace_file(on_disk, content, stat.S_IMODE(on_disk.stat().st_mode))


async def size_so_far(worktree: Worktree, setup_outputs: SetupOutputs) -> Size | None:
    """Measure an agent's diff so far, storing nothing. Return None if the worktree is reset."""
    with suppress(GitError, OSError):
        async with own_index(worktree, Oid("HEAD"), Secrets()) as index:
            await _intend_to_add_new_files(index.git, setup_outputs)
            numstat = await index.git.text("diff-files", "--numstat", "--ignore-submodules=all")
            return Size.of_numstat(numstat)
    return None


async def diff_if_edited(
    worktree: Worktree, setup_outputs: SetupOutputs, collected: Oid, start: Oid
) -> tuple[Size, str] | None:
    """Compare a worktree with `start` if it is not as it was collected, storing nothing."""
    async with own_index(worktree, collected, Secrets()) as index:
        git = index.git.with_config("core.quotePath=false")
        await git.run("read-tree", "--reset", collected)
        await _intend_to_add_new_files(git, setup_outputs)
        compare = ("diff-index", "-M", "--ignore-submodules=all")
        if not await git.text(*compare, "--patch", collected):
            return None
        size = Size.of_numstat(await git.text(*compare, "--numstat", start))
        return size, (await git.run(*compare, "--patch", start)).stdout.decode(errors="replace")


async def _intend_to_add_new_files(git: Git, setup_outputs: SetupOutputs) -> None:
    """Have diffs show the untracked files, without storing their content."""
    git = git.with_env(GIT_LITERAL_PATHSPECS="1")
    others = await git.fields("ls-files", "-z", "--others", "--exclude-standard")
    if new := {path for path in others if path[-1] != "/"} - setup_outputs.includes(others):
        adding = ("add", "--intent-to-add", "--pathspec-from-file=-", "--pathspec-file-nul")
        await git.run(*adding, stdin=nul_terminated(new))


def _is_file(top: Path, path: str) -> bool:
    """Say whether a path from a job's index names a file or a link that lies in the worktree."""
    on_disk = top / path
    is_inside = on_disk.parent.resolve() == top / PurePosixPath(path).parent
    return (
        is_inside and ".git" not in path.split("/") and (on_disk.is_symlink() or on_disk.is_file())
    )


def _edited_among(worktree: Worktree, status: Status, paths: Iterable[str]) -> list[str]:
    return [
        path
        for path in sorted(paths)
        if path in status.modified
        and not is_as_committed(worktree.path / path, status.modified[path])
    ]


async def _untracked_by_the_job(git: Git, staged: Sequence[Change]) -> set[str]:
    """Return the files that are still there, but were taken out of the index and are ignored."""
    removed = [one.path for one in staged if one.deleted and _is_file(git.cwd, one.path)]
    return set(await ignored_among(git, removed, "--no-index")) if removed else set()


async def _staged_modes(git: Git, staged: Sequence[Change]) -> list[str]:
    """Return index entries for files whose mode was set in the index alone, with `--chmod`."""
    wanted = {
        f"{REGULAR if one.new_mode == EXECUTABLE else EXECUTABLE} {one.new} 0\t{one.path}": one
        for one in staged
        if (one.new_mode == EXECUTABLE) != (one.old_mode == EXECUTABLE)
        and one.new_mode in (REGULAR, EXECUTABLE)
    }
    present = await git.fields("ls-files", "--stage", "-z") if wanted else []
    return [one.index_entry for one in map(wanted.get, present) if one]


async def _inner_repositories(
    worktree: Worktree,
    private: PrivateRepository,
    index: Index,
    status: Status,
    links: Sequence[Change],
    setup_outputs: SetupOutputs,
) -> _InnerRepositories:
    """Look into the submodules and nested repositories. `links` are those that the job staged."""
    edited, ignored, entries = await _submodule_changes(worktree, private)
    nested = [path[:-1] for path in status.untracked if path.endswith("/")]
    nested = [path for path in nested if not setup_outputs.includes([f"{path}/"])]
    links = [one for one in links if one.path in nested]
    async for link, others in _added_submodules(index, private, links):
        nested.remove(link.path)
        entries.append(link.index_entry)
        ignored += others
    work = await _inner_files(worktree, nested, edited)
    return _InnerRepositories(entries, work, [*(f"{path}/" for path in nested), *ignored])


async def _submodule_changes(
    worktree: Worktree, private: PrivateRepository
) -> tuple[dict[str, list[str]], list[str], list[str]]:
    """Return each submodule's edits, all ignored paths, and entries for those moved or removed."""
    edited, ignored, entries = {}, [], []
    submodules = all_submodules_of(private)
    for submodule in submodules:
        path, on_disk = submodule.path, worktree.path / submodule.path
        is_outermost = not any(path.startswith(f"{other.path}/") for other in submodules)
        if not is_real_directory(on_disk) or on_disk.resolve() != on_disk:
            entries += index_removals([path], submodule.commit) if is_outermost else []
            continue
        git = await submodule.git(worktree.path)
        status = await read_status(git)
        files = [*status.modified, *(one for one in status.untracked if not is_cache(one))]
        ignored += [
            f"{path}/{one}" for one in (*status.ignored, *filter(is_cache, status.untracked))
        ]
        if is_outermost and (head := await submodule.moved_to(git)):
            entries.append(f"{GITLINK} {head}\t{path}")
        elif files:
            edited[path] = files
    return edited, ignored, entries


async def _added_submodules(
    index: Index, private: PrivateRepository, links: Sequence[Change]
) -> AsyncIterator[tuple[Change, list[str]]]:
    """Yield each new submodule that a result can point to, with the paths that its commit lacks.

    The submodule must have exactly the files of a commit that can be fetched from its URL. So no
    file is lost, and a job cannot have a repository fetched that it could not read itself.
    """
    if not links:
        return
    tree = await with_changes(index.git, await index.tree(), links)
    for link in links:
        if submodule := await fetch_submodule(private, tree, link.path):
            git = await submodule.git(index.git.cwd)
            status = await read_status(git)
            if not status.modified and all(map(is_cache, status.untracked)):
                listed = await git.fields("ls-files", "-z", "--stage")
                inner = [one.partition("\t")[2] for one in listed if one.startswith(GITLINK)]
                others = (*status.ignored, *status.untracked, *inner)
                yield link, [f"{link.path}/{one}" for one in others]


async def _inner_files(
    worktree: Worktree, nested: list[str], in_submodules: dict[str, list[str]]
) -> dict[str, list[str]]:
    """List the files of each nested repository, and the edited files of each submodule."""
    found = dict(in_submodules)
    listing = ("ls-files", "-z", "--others", "--exclude-standard")
    pending = list(nested)
    for directory in pending:
        on_disk = worktree.path / directory
        no_index = str(worktree.path.parent / "-")
        unindexed = {"GIT_WORK_TREE": str(on_disk), "GIT_INDEX_FILE": no_index}
        git = Git(on_disk, {"GIT_DIR": str(worktree.repo.git_dir), **unindexed})
        found[directory] = await git.fields(*listing)
        pending += [f"{directory}/{one[:-1]}" for one in found[directory] if one.endswith("/")]
    return {
        directory: [path for one in paths if _is_file(worktree.path, path := f"{directory}/{one}")]
        for directory, paths in found.items()
    }


async def _without_setup(
    git: Git, start: Oid, set_up: Oid, tree: Oid, made: list[Change]
) -> list[Change]:
    """Take setup's edits out of the changes. Where they overlap, the agent's version stays."""
    by_setup = set(await changes(git, start, set_up))
    made = [one for one in made if one not in by_setup]
    if {one.path for one in made}.isdisjoint(one.path for one in by_setup):
        return made
    base = await temporary_commit(git, set_up, start)
    work = await temporary_commit(git, tree, base)
    merged = await merge_trees(git, await graft(git, start, base), work)
    own = {change.path: change for change in await changes(git, start, merged.tree)}
    own |= {change.path: change for change in made if change.path in merged.conflicts}
    return [own[change.path] for change in made if change.path in own]
