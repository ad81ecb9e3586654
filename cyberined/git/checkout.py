"""A checkout of the user's: its state, and what in it would block an update of its branch."""

import os
import tempfile
from collections.abc import Collection, Sequence
from pathlib import Path, PurePosixPath

from cyberined.git.command import ANY_EXIT, Git, nul_terminated, temporary_index
from cyberined.git.diff import Change, changes, patch, read_files, staged_changes
from cyberined.git.repository import Repository
from cyberined.model.commit_message import RUN_TRAILER
from cyberined.model.names import BRANCHES, Oid, RunId, is_run_id, result_ref
from cyberined.system.files import is_real_directory
from cyberined.text import abbreviate_list

_NO_WORKING_TREE = 128


async def top_of(git: Git) -> Path | None:
    top = await git.text("rev-parse", "--show-toplevel", ok=(0, _NO_WORKING_TREE))
    return Path(top) if top else None


async def head_of(git: Git) -> Oid | None:
    return Oid(await git.text("rev-parse", "--verify", "--quiet", "HEAD", ok=(0, 1))) or None


async def current_branch(git: Git) -> str | None:
    ref = await git.look_up("symbolic-ref", "--quiet", "HEAD", ok=(0, 1))
    return ref.removeprefix(BRANCHES) or None


async def uncommitted(git: Git, *, untracked: bool = True) -> list[str]:
    """List the paths that differ from HEAD, staged or not."""
    listing = ("status", "--porcelain", "-z", "--no-renames", "-unormal" if untracked else "-uno")
    return [entry[3:] for entry in await git.fields(*listing)]


async def has_applied(git: Git, old: Oid, new: Oid) -> bool:
    """Say whether the files hold all that differs between the two trees."""
    difference = await patch(git, old, new, "--binary", "--no-renames")
    reverse_check = await git.run("apply", "--reverse", "--check", stdin=difference, ok=ANY_EXIT)
    return reverse_check.code == 0


async def ignored_among(git: Git, paths: list[str], *options: str) -> list[str]:
    command = ("check-ignore", "-z", "--stdin", *options)
    return await git.fields(*command, stdin=nul_terminated(paths), ok=(0, 1))


async def untracked_named_in(git: Git, patterns_file: str, *below: str) -> list[str]:
    """List the untracked paths that a file of ignore patterns matches.

    A whole directory is listed with a slash. With `below`, each file under those paths is listed.
    """
    listing = ("ls-files", "-z", "--others", "--ignored", f"--exclude-from={patterns_file}")
    scope = ("--", *(f":(literal){path}" for path in below)) if below else ("--directory",)
    return await git.fields(*listing, *scope)


async def editor_of(git: Git) -> str:
    """Return the user's editor, as a shell command."""
    return await git.text("var", "GIT_EDITOR")


_OPERATIONS = {
    "rebase-merge": "a rebase",
    "rebase-apply": "a rebase or `git am`",
    "BISECT_START": "a bisection",
    "MERGE_HEAD": "a merge",
    "CHERRY_PICK_HEAD": "a cherry-pick",
    "REVERT_HEAD": "a revert",
}
# While these are under way HEAD is detached, and aborting them would put the branch back.
_BRANCH_RECORDS = {
    "rebase-merge/head-name": "a rebase",
    "rebase-merge/update-refs": "a rebase",
    "rebase-apply/head-name": "a rebase",
    "BISECT_START": "a bisection",
}


class BusyError(Exception):
    """The branch cannot be moved just now. Nothing has been changed."""


class FilesInTheWayError(BusyError):
    """The move would overwrite files of the user's."""


async def can_update_branch(repo: Repository, branch: str, old: Oid, new: Oid) -> bool:
    """Say whether a move with these changes could succeed now. Lock and write nothing."""
    try:
        require_no_detached_operation(repo, branch)
        for path in await checkouts_of(repo, branch):
            await require_no_obstacles(Git(path), await git_dir_of(Git(path), repo), old, new)
    except BusyError:
        return False
    return True


async def checkouts_of(repo: Repository, branch: str) -> list[Path]:
    return [checkout.path for checkout in await repo.checkouts() if checkout.branch == branch]


def require_no_detached_operation(repo: Repository, branch: str) -> None:
    for git_dir in (repo.git_dir, *repo.git_dir.glob("worktrees/*")):
        for name, operation in _BRANCH_RECORDS.items():
            record = git_dir / name
            named = os.fsdecode(record.read_bytes()).split() if record.exists() else []
            if branch in named or BRANCHES + branch in named:
                raise BusyError(f"{operation} of {branch} is in progress")


async def git_dir_of(git: Git, repo: Repository | None = None) -> Path:
    """Return the git directory of the worktree in which `git` runs."""
    if repo and git.cwd == repo.root:
        return repo.git_dir
    return Path(await git.text("rev-parse", "--absolute-git-dir"))


async def require_no_obstacles(
    git: Git, git_dir: Path, old: Oid, new: Oid, stored: Collection[str] = ()
) -> set[Change]:
    """Raise `BusyError` if the user's work is in the way. Return the `newly_ignored` files.

    `stored` names the uncommitted changes that `old` has too, and that may be replaced.
    """
    for name, operation in _OPERATIONS.items():
        if (git_dir / name).exists():
            raise BusyError(f"{operation} is in progress in {git.cwd}")
    incoming = await changes(git, old, new)
    staying = await newly_ignored(git, new, incoming)
    incoming = [change for change in incoming if change not in staying]
    if in_the_way := await _untracked_at(git, [change.path for change in incoming if change.added]):
        listed = abbreviate_list(in_the_way)
        raise FilesInTheWayError(f"untracked or ignored files are in the way: {listed}")
    edited = set(await uncommitted(git, untracked=False)) - set(stored)
    if overlap := sorted(_in_the_way(edited, {change.path for change in incoming})):
        raise FilesInTheWayError(f"uncommitted changes are in the way: {abbreviate_list(overlap)}")
    return staying


async def newly_ignored(git: Git, new: Oid, incoming: Sequence[Change]) -> set[Change]:
    """Pick the deletions of files that `new` ignores. The user's copies of those stay on disk."""
    deleted = {change.path: change for change in incoming if change.deleted}
    added = {change.path for change in incoming if change.added}
    if not deleted:
        return set()
    directories = {up for path in deleted for up in PurePosixPath(path).parents}
    rules = [str(directory / ".gitignore") for directory in directories]
    with tempfile.TemporaryDirectory(prefix="cyberine-") as top:
        for path, text in zip(
            rules, await read_files(git, [(new, one) for one in rules]), strict=True
        ):
            if text:
                Path(top, path).parent.mkdir(parents=True, exist_ok=True)
                Path(top, path).write_bytes(text)
        with_new_rules = Git(
            Path(top), {"GIT_DIR": str(await git_dir_of(git)), "GIT_WORK_TREE": top}
        )
        ignored = await ignored_among(with_new_rules, list(deleted), "--no-index")
    return {deleted[path] for path in set(ignored) - _in_the_way(ignored, added)}


def _in_the_way(files: Collection[str], paths: set[str]) -> set[str]:
    """Pick the files that are at one of the paths, where its directory is to be, or within it."""
    taken = paths | {str(up) for path in paths for up in PurePosixPath(path).parents}
    inside = {one for one in files if not paths.isdisjoint(map(str, PurePosixPath(one).parents))}
    return taken.intersection(files) | inside


async def _untracked_at(git: Git, added: list[str]) -> list[str]:
    """List the untracked files in the way, as `read-tree` silently overwrites ignored ones."""
    suspects = {path for path in added if os.path.lexists(git.cwd / path)}
    for directory in {parent for path in added for parent in PurePosixPath(path).parents}:
        location = git.cwd / directory
        if location.is_symlink() or (location.exists() and not location.is_dir()):
            suspects.add(str(directory))
    if not suspects:
        return []
    # With core.ignoreCase, the file in the way may be spelt in another case.
    magic = "literal,icase" if await git.setting("core.ignoreCase", "bool") == "true" else "literal"
    pathspecs = (f":({magic}){path}" for path in sorted(suspects))
    return await git.fields("ls-files", "-z", "--others", "--", *pathspecs)


def uncommitted_ref(run: RunId) -> str:
    return result_ref(run, "uncommitted")


async def runs_between(git: Git, old: Oid, new: Oid) -> list[RunId]:
    trailers = f"--format=%(trailers:key={RUN_TRAILER},valueonly)"
    runs = await git.text("log", "--no-show-signature", trailers, f"{old}..{new}", "--")
    return [RunId(run) for run in runs.split() if is_run_id(run)]


async def replaceable_edits(git: Git, runs: Sequence[RunId], old: Oid, new: Oid) -> list[Change]:
    """List the checkout's uncommitted changes that the runs have started from.

    Git has stored every byte of these changes, so `new` may replace them.
    """
    refs = [uncommitted_ref(run) for run in runs]
    stored = await git.text("for-each-ref", "--format=%(objectname)", *refs) if refs else ""
    found: dict[str, Change] = {}
    for commit in stored.split():
        found |= {one.path: one for one in await _replaceable(git, Oid(commit), old, new)}
    return list(found.values())


async def _replaceable(git: Git, stored: Oid, old: Oid, new: Oid) -> list[Change]:
    """List the changes of a stored commit that the checkout still has, unedited since."""
    own = {one.path for one in await changes(git, Oid(f"{stored}^"), stored)}
    was_staged = {one.index_entry for one in await changes(git, old, Oid(f"{stored}^2"))}
    made = [one for one in await changes(git, old, stored) if one.path in own]
    known = was_staged | {one.index_entry for one in made}
    restaged = {one.path for one in await staged_changes(git, old) if one.index_entry not in known}
    made = [one for one in made if one.path not in restaged]
    edited = await _differing_on_disk(git, made)
    # A file that lands just as it was stored is not written, so later edits stay in it.
    rewritten = {one.path for one in await changes(git, stored, new)}
    rewritten |= {one.path for one in made} - await _differing_on_disk(
        git, [one.undone() for one in made]
    )
    return [one for one in made if one.path not in edited & rewritten]


async def _differing_on_disk(git: Git, wanted: Sequence[Change]) -> set[str]:
    """List the paths whose files are not as the changes leave them."""
    async with temporary_index(git) as scratch:
        await scratch.set_index_entries(one.index_entry for one in wanted if not one.deleted)
        await scratch.refresh_index()
        differing = await scratch.fields("diff-files", "--name-only", "-z")
    gone = (git.cwd / one.path for one in wanted if one.deleted)
    back = (path for path in gone if os.path.lexists(path) and not is_real_directory(path))
    return {*differing, *(str(path.relative_to(git.cwd)) for path in back)}
