"""The git repository of one job. It borrows the user's objects, and has its own refs and config.

The job can write all of it, its config and hooks too, so cyberine never runs git there. It reads
the job's refs, index and objects as plain data, through a second repository that the job cannot
reach.
"""

import hashlib
import os
import re
import shutil
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, Self

from cyberined.git.command import ANY_EXIT, Git, GitError
from cyberined.git.commits import (
    CYBERINE,
    independent,
    is_ancestor,
    merge_base,
    merge_trees,
    object_format,
    temporary_commit,
)
from cyberined.git.diff import changes, files_matching, with_changes
from cyberined.git.refs import parse_refs
from cyberined.git.remote import Transport
from cyberined.git.repository import Config, Repository, Setting, config_file
from cyberined.git.secret_scan import history_of, holding_secrets
from cyberined.git.store import NoSuchObjectError
from cyberined.model.names import BRANCHES, Oid, RunId
from cyberined.redaction import Secrets, without_login
from cyberined.system.files import read_untrusted, remove_tree, replace_file, write_atomically
from cyberined.system.locks import holding
from cyberined.system.sharing import make_directory
from cyberined.system.tasks import in_thread, task_group

# These describe the user's own git directory and checkout, or let git log in somewhere.
_NOT_COPIED = re.compile(
    r"(include|includeif|extensions|gc|maintenance|feature|trace2)\..*|index\.sparse|lfs\.storage"
    r"|core\.(repositoryformatversion|bare|worktree|hookspath|fsmonitor|sparsecheckout\w*"
    r"|splitindex|untrackedcache|ignorestat)"
    r"|remote\..*\.(pushurl|mirror)|url\..*\.pushinsteadof|http\.(.*\.)?extraheader"
    r"|.*https?://[^/]*@.*|(sendemail\.(.*\.)?smtppass|.*token)"
)
_UNREACHABLE_URL = "/dev/null/a-cyberine-job-cannot-push/"
# An agent's commits need no signer, and must start nothing in the background.
_JOB_SETTINGS = (
    Setting("commit.gpgsign", "false"),
    Setting("tag.gpgsign", "false"),
    Setting("gc.auto", "0"),
    Setting("maintenance.auto", "false"),
    Setting("core.fsmonitor", "false"),
    Setting("core.splitindex", "false"),
    Setting("index.skiphash", "false"),
    Setting("core.sparsecheckout", "false"),
    Setting(f"url.{_UNREACHABLE_URL}.pushinsteadof", ""),
)
_MAX_REF_BYTES = 4096
_MAX_INDEX_BYTES = 2**30
_SNAPSHOT_TIMEOUT = 600


@dataclass(frozen=True)
class PrivateRepository:
    source: Repository
    directory: Path
    """Holds the job's git directory, and beside it what the job must not change."""

    @property
    def git_dir(self) -> Path:
        return self.directory / "job"

    @property
    def borrowed(self) -> Path:
        """A link to the directory that has `objects` and `lfs`. The sandbox mounts those here."""
        return self.directory / "borrowed"

    @property
    def gitfile(self) -> Path:
        """What the worktree's `.git` is to the job."""
        return self.directory / "gitfile"

    @property
    def reader_dir(self) -> Path:
        return self.directory / "reader"

    @property
    def exists(self) -> bool:
        return self.gitfile.exists()

    async def create(self, head: Oid, contest: RunId | None = None) -> None:
        """Create it anew, with a detached HEAD. A contest's jobs share one object snapshot."""
        async with task_group() as tasks:
            tasks.create_task(in_thread(remove_tree, self.directory))
            config = await self.source.config()
            if contest:
                objects_root, first = await _snapshot_objects(self.source, contest, head)
                refs = (objects_root / "refs").read_bytes()
            else:
                objects_root, first = self.source.git_dir, head
                refs = await self.source.packed_user_refs()
        self.directory.mkdir(parents=True)
        self.borrowed.symlink_to(objects_root)
        (self.directory / "refs-at-start").write_bytes(refs)
        base = _format_settings(head)
        alternates = [self.borrowed / "objects", *_alternates_of(self.source.git_dir / "objects")]
        self._initialise(self.git_dir, head, [*base, *self._job_settings(config)], alternates)
        for name in ("refs/heads", "refs/tags", "hooks", "info"):
            (self.git_dir / name).mkdir(parents=True)
        (self.git_dir / "packed-refs").write_bytes(refs)
        await in_thread(self._copy_repository_files, config)
        self._initialise(self.reader_dir, head, base, [self.git_dir / "objects", *alternates])
        for name in ("refs", "packed-refs"):
            (self.reader_dir / name).symlink_to(self.git_dir / name)
        if first != head:
            pack = ("pack-objects", "--quiet", "--revs", "--stdout")
            missing = await self.source.git.run(*pack, stdin=f"{head}\n^{first}\n".encode())
            untouched = Git(self.git_dir, {"GIT_DIR": str(self.git_dir)})
            await untouched.run("unpack-objects", "-q", stdin=missing.stdout)
        self.gitfile.write_bytes(gitfile_for(self.git_dir))

    def put(self, name: str, content: bytes) -> None:
        """Write one file of the job's git directory, whatever the job has left at that name."""
        self.git_dir.chmod(0o700)
        replace_file(self.git_dir / name, content)

    def put_index(self, index: Path) -> None:
        # With its mtime, by which git detects racily clean entries.
        self.put("index", index.read_bytes())
        shutil.copystat(index, self.git_dir / "index")

    def has_other_index_than(self, index: Path) -> bool:
        own = read_untrusted(self.git_dir / "index", _MAX_INDEX_BYTES)
        return own != index.read_bytes() and is_intact_index(own)

    def switch_to(self, branch: str, commit: Oid) -> None:
        """Put HEAD on a branch, before any program has run here."""
        clashing = re.compile(rf"refs/heads/{re.escape(branch.partition('/')[0])}(/|$)")
        refs = {ref: oid for ref, oid in self.refs_at_start().items() if not clashing.match(ref)}
        lines = (f"{oid} {ref}\n" for ref, oid in {**refs, BRANCHES + branch: commit}.items())
        self.put("packed-refs", os.fsencode("".join(lines)))
        self.put("HEAD", os.fsencode(f"ref: {BRANCHES}{branch}\n"))

    async def user_config_copy(self) -> dict[str, str]:
        """Return the variables that send `git config --global` and `--system` to private copies."""
        settings, variables = (await self.source.config()).settings, {}
        for scope in ("system", "global"):
            own = (one for one in settings if one.scope == scope and one.key[:7] != "include")
            (path := self.directory / f"{scope}-config").write_bytes(config_file(own))
            variables[f"GIT_CONFIG_{scope.upper()}"] = str(path)
        return variables

    @property
    def reader(self) -> Git:
        """Git on the job's refs, index and objects. What it writes stays out of both others."""
        env = {
            "GIT_DIR": str(self.reader_dir),
            "GIT_INDEX_FILE": str(self.git_dir / "index"),
            "GIT_NO_REPLACE_OBJECTS": "1",
        }
        return Git(self.reader_dir, env | CYBERINE.variables(), ("core.commitGraph=false",))

    async def head(self) -> Oid | None:
        content = self.read("HEAD").strip()
        if branch := re.fullmatch(r"ref: (refs/[^\s\0]+)", content):
            # This is polled while an agent works, and a branch that it made is mostly a loose ref.
            content = "" if ".." in branch[1] else self.read(branch[1]).strip()
            if not re.fullmatch(_OID, content):
                return await self.resolve(branch[1])
        return Oid(content) if re.fullmatch(_OID, content) else None

    async def resolve(self, revision: str) -> Oid | None:
        found = await self.reader.text("rev-parse", "-q", "--verify", revision, ok=ANY_EXIT)
        return Oid(found) or None

    def read(self, name: str, limit: int = _MAX_REF_BYTES) -> str:
        return os.fsdecode(read_untrusted(self.git_dir / name, limit))

    def refs_at_start(self) -> dict[str, Oid]:
        return parse_refs(os.fsdecode((self.directory / "refs-at-start").read_bytes()))

    async def changed_refs(self) -> dict[str, Oid]:
        """Return the refs that the job has made or moved."""
        at_start = (self.directory / "refs-at-start").read_bytes()
        has_loose = any(names for _, _, names in os.walk(self.git_dir / "refs"))
        packed = read_untrusted(self.git_dir / "packed-refs", len(at_start) + 1)
        if not has_loose and packed == at_start:
            return {}
        listing = ("for-each-ref", "--format=%(objectname) %(refname)")
        found = parse_refs(await self.reader.text(*listing, ok=ANY_EXIT))
        return dict(sorted(found.items() - self.refs_at_start().items()))

    async def export(self, commit: Oid) -> None:
        """Copy a commit into the user's repository. Fetching verifies every object."""
        git = self.source.git.with_config("protocol.file.allow=always", "protocol.version=2")
        replace_file(self.reader_dir / "HEAD", f"{commit}\n".encode())
        await Transport(git, str(self.reader_dir)).fetch("HEAD")

    def _initialise(
        self, git_dir: Path, head: Oid, settings: list[Setting], alternates: list[Path]
    ) -> None:
        for name in ("info", "pack"):
            (git_dir / "objects" / name).mkdir(parents=True)
        lines = "".join(f"{path}\n" for path in alternates)
        (git_dir / "objects/info/alternates").write_bytes(os.fsencode(lines))
        (git_dir / "config").write_bytes(config_file(settings))
        (git_dir / "HEAD").write_text(f"{head}\n")
        with suppress(FileNotFoundError):
            shutil.copyfile(self.source.git_dir / "shallow", git_dir / "shallow")

    def _job_settings(self, config: Config) -> Iterator[Setting]:
        yield from (Setting(*pair) for pair in CYBERINE.settings().items())
        # The user's own file too, as its conditional includes do not match this git directory.
        for key, value, scope in config.settings:
            has_password = key.endswith(".helper") and "password=" in value
            if scope != "command" and not (has_password or _NOT_COPIED.fullmatch(key)):
                yield Setting(key, without_login(value))
        yield from _JOB_SETTINGS
        for remote in config.by_name("remote", "url"):
            yield Setting(f"remote.{remote}.pushurl", _UNREACHABLE_URL)
        if promisor := config.get("extensions.partialclone"):
            yield Setting(f"remote.{promisor}.promisor", "true")
        user_wide = (one.key for one in config.settings if one.scope in ("system", "global"))
        if "core.hookspath" in user_wide:  # where a tool in the job would install its hooks
            yield Setting("core.hookspath", str(self.git_dir / "hooks"))

    def _copy_repository_files(self, config: Config) -> None:
        source = self.source.git_dir
        for name in ("info/exclude", "info/attributes"):
            with suppress(FileNotFoundError):
                shutil.copyfile(source / name, self.git_dir / name)
        # Filters such as git-crypt keep their keys in a directory named after them.
        filters = tuple(config.by_name("filter", "clean").keys() - {"lfs"})
        for entry in source.iterdir() if filters else ():
            is_filters = any(f"{name}-".startswith(f"{entry.name}-") for name in filters)
            if is_filters and entry.is_dir() and not (self.git_dir / entry.name).exists():
                shutil.copytree(entry, self.git_dir / entry.name)


def is_intact_index(content: bytes) -> bool:
    """Verify an index's checksum. Git does not, and misreads a half-written index."""
    return any(
        digest(content[: -digest().digest_size]).digest() == content[-digest().digest_size :]
        for digest in (hashlib.sha1, hashlib.sha256)
    )


def gitfile_for(git_dir: Path) -> bytes:
    return os.fsencode(f"gitdir: {git_dir}\n")


def _alternates_of(objects: Path) -> list[Path]:
    """List the object directories that one borrows from in turn, at any depth."""
    found = [objects]
    for directory in found:
        with suppress(FileNotFoundError):
            lines = os.fsdecode((directory / "info/alternates").read_bytes()).splitlines()
            named = ((directory / line).resolve() for line in lines if line and line[0] != "#")
            found += [path for path in named if path not in found]
    return found[1:]


def snapshots_dir(repo: Repository) -> Path:
    # Hard links need the file system of the objects.
    return repo.git_dir / "cyberine" / "snapshots"


async def _snapshot_objects(repo: Repository, contest: RunId, start: Oid) -> tuple[Path, Oid]:
    """Link the objects as they are before a contest, so that none of its results is among them.

    Return where they are, and the commit that the contest began from.
    """
    objects_root = snapshots_dir(repo) / contest
    async with holding(repo.lock_path("snapshots"), _SNAPSHOT_TIMEOUT, what="the objects"):
        first = os.fsdecode(read_untrusted(objects_root / "start", _MAX_REF_BYTES))
        if len(first) != len(start):
            first = start
            await in_thread(remove_tree, objects_root)
            refs = await repo.packed_user_refs()
            await in_thread(_link_objects, repo.git_dir, objects_root)
            write_atomically(objects_root / "refs", refs, durably=True)
            write_atomically(objects_root / "start", start, durably=True)
    return objects_root, Oid(first)


def _link_objects(git_dir: Path, objects_root: Path) -> None:
    # Packs last, and until they stay the same: `git gc` may be moving objects into them.
    _link_tree(git_dir / "lfs/objects", objects_root / "lfs/objects")
    for directory in git_dir.glob("objects/[0-9a-f][0-9a-f]"):
        _link_tree(directory, objects_root / "objects" / directory.name)
    packs, linked = git_dir / "objects/pack", None
    while linked != (listed := set(packs.glob("*.idx"))):
        _link_tree(packs, objects_root / "objects/pack")
        linked = listed


def _link_tree(source: Path, copy: Path) -> None:
    for parent, _, names in os.walk(source):
        make_directory(target := copy / os.path.relpath(parent, source))
        for name in (name for name in names if not name.startswith(("tmp_", "multi-pack"))):
            with suppress(FileNotFoundError, FileExistsError):
                try:
                    os.link(f"{parent}/{name}", f"{target}/{name}")
                except PermissionError:  # another user's file, or a file system without links
                    shutil.copy(f"{parent}/{name}", f"{target}/{name}")


def _format_settings(commit: Oid) -> list[Setting]:
    is_sha1 = object_format(commit) == "sha1"
    return [
        Setting("core.repositoryformatversion", "0" if is_sha1 else "1"),
        Setting("core.bare", "false"),
        *([] if is_sha1 else [Setting("extensions.objectformat", "sha256")]),
    ]


_OID = r"\b(?:[0-9a-f]{40}|[0-9a-f]{64})\b"
_MAX_LOG_BYTES = 2**20
_MAX_SIDE_WORK = 50


class SideWork(NamedTuple):
    name: str
    base: Oid
    """A commit of the user's repository."""
    tree: Oid


@dataclass(frozen=True)
class AgentHistory:
    """What an agent did with git in its private repository: commits, merges and resets."""

    head: Oid | None = None
    messages: Sequence[str] = ()
    """The messages of its own commits, oldest first."""
    merged: Sequence[Oid] = ()
    """The tips of others' history that it merged. They are in the user's repository."""
    fork: Oid | None = None
    """The commit that it went back to, if its HEAD no longer descends from the start."""
    rewrites_start: bool = False
    """Whether it amended or dropped the commit that it started from."""

    @classmethod
    async def read(cls, private: PrivateRepository, start: Oid, secrets: Secrets) -> Self:
        """Read the history. If the agent damaged its repository, only the files count."""
        with suppress(GitError):
            return await cls._read(private, start, secrets)
        return cls()

    @classmethod
    async def _read(cls, private: PrivateRepository, start: Oid, secrets: Secrets) -> Self:
        git, head = private.reader, await private.head()
        tips = [*filter(None, [head]), *re.findall(_OID, private.read("MERGE_HEAD"))]
        if set(tips) <= {start}:
            return cls(head)
        log = ("log", "-z", "--reverse", "--no-show-signature", "--format=%H %P%n%B")
        commits = {}
        for entry in await git.fields(*log, *tips, f"^{start}"):
            ids, _, message = entry.partition("\n")
            commit, *parents = map(Oid, ids.split())
            commits[commit] = (parents, message)
        await _export_fetched(private, start, list(commits), secrets)
        theirs = {commit for commit in commits if await _has_commit(private.source, commit)}
        below = {parent for commit in theirs for parent in commits[commit][0]}
        merged = [commit for commit in commits if commit in theirs - below]
        if len(merged) > 1:
            merged = await independent(private.source.git, merged)
        own = [message for commit, (_, message) in commits.items() if commit not in theirs]
        fork = None
        descends = any(start in parents for parents, _ in commits.values()) or start in tips
        # An amended commit leaves the files as they are.
        moves = set(re.findall(r"\t(reset|checkout|rebase|commit \(amend)", _reflog(private)))
        if head and not descends and moves != {"commit (amend"}:
            fork = await merge_base(git, start, head)
            # If it amended the commit that it went back to, it has the files of that one.
            amended = _before_amending(private, next((c for c in commits if c not in theirs), head))
            if amended not in commits and await is_ancestor(git, amended, start):
                fork = None if amended == start else amended
        return cls(head, own, merged, fork, rewrites_start=not descends)


async def without_rewind(
    repo: Repository, start: Oid, history: AgentHistory, tree: Oid
) -> Oid | None:
    """Return `start` plus the agent's own changes, or None if the two conflict.

    An agent that went back in history did not mean to revert what came after.
    """
    if history.fork is None:
        return tree
    git = await repo.merging_git()
    later = {change.path for change in await changes(git, history.fork, start)}
    if not later <= {change.path for change in await changes(git, start, tree)}:
        return tree  # as after `reset --soft`, which leaves the files alone
    merged = await merge_trees(git, start, await temporary_commit(git, tree, history.fork))
    return None if merged.conflicts else merged.tree


async def side_work(
    private: PrivateRepository, start: Oid, history: AgentHistory
) -> AsyncIterator[SideWork]:
    """Yield the agent's work that is not in its HEAD's history."""
    git = private.reader
    with suppress(GitError):
        refs = await private.changed_refs()
        tips = {
            ref.split("/", 2)[2]: commit
            for ref, commit in refs.items()
            if ref.startswith(("refs/heads/", "refs/tags/"))
        }
        left = re.findall(rf"(?m)^({_OID}) .*\tcheckout: moving from \1 ", _reflog(private))
        tips |= {f"commit {commit[:12]}": Oid(commit) for commit in left}
        stashes = re.findall(rf"^\w+ ({_OID})", _reflog(private, "refs/stash"), re.MULTILINE)
        for number, stash in enumerate(reversed(stashes)):
            tips[f"stash-{number}"] = Oid(stash)
        for name, tip in list(tips.items())[:_MAX_SIDE_WORK]:
            commit = await private.resolve(f"{tip}^{{commit}}")
            if not commit or await _has_commit(private.source, commit):
                continue
            if history.head and await is_ancestor(git, commit, history.head):
                continue
            untracked = await private.resolve(f"{tip}^3") if tip in stashes else None
            files = await files_matching(git, untracked, ["**"]) if untracked else []
            base = await merge_base(git, start, commit) or start
            yield SideWork(name, base, await with_changes(git, commit, files))


async def _export_fetched(
    private: PrivateRepository, start: Oid, commits: Sequence[Oid], secrets: Secrets
) -> None:
    """Copy the history that the agent fetched from a remote and merged, unless it has a secret."""
    refs = await private.changed_refs()
    fetched = {commit for ref, commit in refs.items() if ref.startswith("refs/remotes/")}
    fetched.update(re.findall(rf"^{_OID}", private.read("FETCH_HEAD", _MAX_LOG_BYTES), re.M))
    for commit in (commit for commit in commits if commit in fetched):
        if not await _has_commit(private.source, commit):
            history = await history_of(private.reader, commit, [start])
            if not await holding_secrets(private.source.git, history, [start], secrets):
                await private.export(commit)


def _before_amending(private: PrivateRepository, commit: Oid) -> Oid:
    amendment = rf"(?m)^({_OID}) ({_OID}) .*\tcommit \(amend\)"
    for old, new in reversed(re.findall(amendment, _reflog(private))):
        commit = Oid(old) if new == commit else commit
    return commit


def _reflog(private: PrivateRepository, ref: str = "HEAD") -> str:
    return private.read(f"logs/{ref}", _MAX_LOG_BYTES)


async def _has_commit(repo: Repository, commit: Oid) -> bool:
    with suppress(NoSuchObjectError):
        return bool(await repo.store.read_commit(commit))
    return False
