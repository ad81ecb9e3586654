"""A worktree's submodules, each behind a private repository. They need no network if the user
already has their commits.
"""

import asyncio
import json
import posixpath
from collections.abc import AsyncIterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from cyberined.git.command import ANY_EXIT, Git
from cyberined.git.diff import GITLINK, files_matching
from cyberined.git.private_repository import PrivateRepository, gitfile_for
from cyberined.git.repository import Repository
from cyberined.git.worktree import git_on_files
from cyberined.model.names import Oid
from cyberined.model.steps import key_of
from cyberined.system.files import remove_tree
from cyberined.system.locks import holding
from cyberined.text import escape_glob

_FETCH_TIMEOUT = 3600
_SHA1_DIGITS = 40


@dataclass(frozen=True)
class Submodule:
    path: str
    """From the top of the outermost worktree."""
    commit: Oid
    private: PrivateRepository

    @property
    def index(self) -> Path:
        """The index as it was checked out."""
        return self.private.reader_dir / "index"

    async def git(self, worktree: Path) -> Git:
        git = await git_on_files(self.private.source, worktree / self.path)
        return git.with_env(GIT_INDEX_FILE=str(self.index))

    async def holds(self, commit: Oid, git: Git) -> bool:
        """Say whether its files are just those of a commit that others can get too."""
        reader = self.private.reader
        remotes = ("for-each-ref", "--count=1", f"--contains={commit}", "refs/remotes/")
        if not (
            await _has(self.private.source, commit) or await reader.text(*remotes, ok=ANY_EXIT)
        ):
            return False
        git = git.with_env(
            GIT_INDEX_FILE=str(self.private.reader_dir / "other-index"),
            GIT_ALTERNATE_OBJECT_DIRECTORIES=str(self.private.git_dir / "objects"),
        )
        await git.run("read-tree", commit)
        listing = ("ls-files", "--modified", "--others", "--exclude-standard")
        return not await git.text(*listing)


async def check_out_submodules(outer: PrivateRepository, worktree: Path, commit: Oid) -> None:
    """Fill in the submodules of a worktree that has just been reset, at any depth."""
    done: list[tuple[str, Oid, str]] = []
    pending = [(outer.source, "", commit, outer.source)]
    while pending:
        parent, prefix, parent_commit, owner = pending.pop()
        if not (worktree / prefix / ".gitmodules").is_file():
            continue
        async for name, path, url, pinned in _listed(parent, parent_commit):
            source = await _source(parent, owner, name, url, pinned)
            private = PrivateRepository(source, outer.directory / "modules" / str(len(done)))
            submodule = Submodule(prefix + path, pinned, private)
            await private.create(pinned)
            await asyncio.to_thread(remove_tree, place := worktree / submodule.path)
            place.mkdir(parents=True)
            await (await submodule.git(worktree)).run("read-tree", "--reset", "-u", pinned)
            private.put_index(submodule.index)
            (place / ".git").write_bytes(gitfile_for(private.git_dir))
            done.append((submodule.path, pinned, str(source.git_dir)))
            pending.append((source, f"{submodule.path}/", pinned, owner))
    if done:
        (outer.directory / "submodules.json").write_text(json.dumps(done))


def submodules_of(outer: PrivateRepository) -> list[Submodule]:
    with suppress(FileNotFoundError, ValueError):
        listed = json.loads((outer.directory / "submodules.json").read_bytes())
        directory = outer.directory / "modules"
        return [
            Submodule(
                path, commit, PrivateRepository(Repository(Path(at), None), directory / str(n))
            )
            for n, (path, commit, at) in enumerate(listed)
        ]
    return []


async def _listed(repo: Repository, commit: Oid) -> AsyncIterator[tuple[str, str, str, Oid]]:
    """Yield the name, path, URL and commit of each submodule that is in the tree."""
    listing = ("config", "-z", f"--blob={commit}:.gitmodules", "--get-regexp", r"^submodule\.")
    entries = dict(one.partition("\n")[::2] for one in await repo.git.fields(*listing, ok=ANY_EXIT))
    sections = {path: key[:-5] for key, path in entries.items() if key.endswith(".path")}
    inside = [
        escape_glob(path) for path in sections if path[:1] != "/" and ".." not in path.split("/")
    ]
    for entry in await files_matching(repo.git, commit, inside):
        if entry.new_mode == GITLINK and (section := sections.get(entry.path)):
            name = section.removeprefix("submodule.")
            yield name, entry.path, entries.get(f"{section}.url", ""), entry.new


async def _source(
    parent: Repository, owner: Repository, name: str, url: str, commit: Oid
) -> Repository:
    """Find a repository that has the commit: the user's own, or else a copy that is fetched."""
    own = Repository(parent.git_dir / "modules" / name, None)
    if ".." not in own.git_dir.parts and own.git_dir.is_dir() and await _has(own, commit):
        return own
    config = await parent.config()
    url = config.get(f"submodule.{name}.url") or url
    if url.startswith(("./", "../")):
        scheme, separator, path = (config.get("remote.origin.url") or str(parent.root)).rpartition(
            ":"
        )
        slashes = "//" if path.startswith("//") else ""
        url = f"{scheme}{separator}{slashes}{posixpath.normpath(f'{path[len(slashes) :]}/{url}')}"
    copy = Repository(owner.git_dir / "cyberine" / "modules" / key_of(url), None)
    async with holding(owner.lock_path("modules"), _FETCH_TIMEOUT, what="the submodules"):
        copy.git_dir.mkdir(parents=True, exist_ok=True)
        if not await _has(copy, commit):
            algorithm = "sha1" if len(commit) == _SHA1_DIGITS else "sha256"
            await copy.create({"remote.origin.url": url}, f"--object-format={algorithm}")
            # As git marks a URL that comes from .gitmodules, which limits its protocols.
            git = copy.git.with_env(GIT_PROTOCOL_FROM_USER="0", GIT_TERMINAL_PROMPT="0")
            await git.run("fetch", "--quiet", "origin", "+refs/heads/*:refs/heads/*")
            if not await _has(copy, commit):
                await git.run("fetch", "--quiet", "origin", f"{commit}:refs/pinned/{commit}")
    return copy


async def _has(repo: Repository, commit: Oid) -> bool:
    return (await repo.git.run("cat-file", "-e", commit, ok=ANY_EXIT)).code == 0
