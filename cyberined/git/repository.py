"""A repository: its directories, its effective git configuration, and its refs."""

import asyncio
import hashlib
import itertools
import math
import os
import re
import secrets
import signal
import time
from collections.abc import AsyncIterator, Iterable, Mapping
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import NamedTuple, Self

from cyberined.errors import UsageError
from cyberined.git.command import ANY_EXIT, Git, GitError, KilledError, retried_if_killed
from cyberined.git.commits import Author
from cyberined.git.crash_recovery import WorktreeList, change_refs
from cyberined.git.refs import list_refs
from cyberined.git.store import Store
from cyberined.model.names import BRANCHES, LANES, Oid, escaped
from cyberined.system.files import flush, read_untrusted, state_home, write_atomically
from cyberined.system.locks import Lock, holding
from cyberined.system.process import capture_blocking
from cyberined.system.sharing import Sharing, declare_sharing, share, sharing_below
from cyberined.text import one_line, slug

_CONFIG_MAX_AGE_SECONDS = 1
_STATE_RECORD = "cyberine/state-directory"
_MAX_PATH_BYTES = 4096
_HAS_MANY_VALUES = re.compile(
    r"\.(fetch|push|helper|(push)?insteadof|displayref|active|directory|extraheader|ignorerevsfile)$"
)


class Setting(NamedTuple):
    key: str
    value: str
    scope: str = "local"


@dataclass(frozen=True)
class Config:
    settings: tuple[Setting, ...]
    """All settings, lowest precedence first, with includes resolved."""

    @classmethod
    async def read(cls, git: Git) -> Self:
        fields = await retried_if_killed(git.fields)("config", "-z", "--list", "--show-scope")
        settings = []
        for scope, entry in zip(fields[::2], fields[1::2], strict=True):
            key, has_value, value = entry.partition("\n")
            settings.append(Setting(key, value if has_value else "true", scope))
        return cls(tuple(settings))

    def get(self, key: str) -> str:
        """Return the value, or "". Git lists section and variable names in lower case."""
        return next((one.value for one in reversed(self.settings) if one.key == key), "")

    def is_enabled(self, key: str) -> bool:
        return self.get(key).lower() not in ("", "false", "no", "off", "0")

    def by_name(self, section: str, variable: str) -> dict[str, str]:
        """Return the value of `section.NAME.variable` for each NAME that has one."""
        prefix, suffix = f"{section}.", f".{variable}"
        return {
            key[len(prefix) : -len(suffix)]: value
            for key, value, _ in self.settings
            if key.startswith(prefix) and key[len(prefix) :].endswith(suffix)
        }


def config_file(settings: Iterable[Setting]) -> bytes:
    """Format settings as git would store them, without starting one git for each."""
    # Each key once, or `git config KEY VALUE` would refuse to replace it.
    latest = {one if _HAS_MANY_VALUES.search(one.key) else one.key: one for one in settings}
    lines = []
    for key, value, _ in latest.values():
        section, _, rest = key.partition(".")
        name, has_name, variable = rest.rpartition(".")
        header = f'{section} "{_escaped(name)}"' if has_name else section
        lines.append(f'[{header}]\n\t{variable} = "{_escaped(value)}"\n')
    return os.fsencode("".join(lines))


def _escaped(text: str) -> str:
    return text.replace("\\", "\\\\").replace('"', '\\"').replace("\n", "\\n")


@dataclass
class _ConfigCache:
    """The latest reading of the configuration, which jobs that start together share."""

    config: Config = Config(())
    read_at: float = -math.inf
    reading: asyncio.Event | None = None

    async def get(self, git: Git) -> Config:
        while self.reading:
            await self.reading.wait()
        if time.monotonic() - self.read_at > _CONFIG_MAX_AGE_SECONDS:
            self.reading = done = asyncio.Event()
            try:
                self.config = await Config.read(git)
                self.read_at = time.monotonic()
            finally:
                self.reading = None
                done.set()
        return self.config


class Checkout(NamedTuple):
    path: Path
    branch: str | None


@dataclass(frozen=True)
class Repository:
    git_dir: Path
    """The git directory that all worktrees share."""
    checkout: Path | None
    """The main checkout; None if the repository is bare."""
    author: Author | None = None
    """The author of new commits, if that is not this machine's user."""

    def __post_init__(self) -> None:
        declare_sharing(self.git_dir, partial(_read_sharing, self.git_dir))

    @classmethod
    async def discover(cls, directory: Path) -> "Repository":
        options = ("--git-common-dir", "--git-dir", "--is-inside-work-tree", "--show-cdup")
        try:
            output = await Git(directory).text("rev-parse", "--path-format=absolute", *options)
        except GitError as error:
            raise UsageError(
                f"no git repository at {directory}: {one_line(error.output)}",
                hint="Go to a repository, or make one with `git init`.",
            ) from None
        common, own, inside, up = [*output.split("\n"), ""][:4]
        git_dir = Path(common).resolve()
        if inside == "true" and common == own:
            return cls(git_dir, (directory / up).resolve())
        git = Git(git_dir, {"GIT_DIR": str(git_dir)})
        if await git.setting("core.bare", "bool") == "true":
            return cls(git_dir, None)
        return cls(git_dir, (git_dir / (await git.setting("core.worktree") or "..")).resolve())

    async def create(self, settings: Mapping[str, str], *options: str) -> None:
        """Initialise the repository in a directory that exists. Doing so twice is harmless."""
        layout = ["--initial-branch=main"] if self.checkout else ["--bare"]
        if outer := sharing_below(self.git_dir.parent):  # as for the copy of a submodule
            layout.append(f"--shared=0{outer.bits | 0o600:o}")
            share(self.git_dir.parent)
        await Git(self.root).run("init", "--quiet", "--template=", *layout, *options)
        for key, value in settings.items():
            await self.git.configure(key, value)

    @property
    def root(self) -> Path:
        return self.checkout or self.git_dir

    @cached_property
    def git(self) -> Git:
        # With safe.bareRepository set, git finds a bare repository only if told where it is.
        env = {} if self.checkout else {"GIT_DIR": str(self.git_dir)}
        git = Git(self.root, env, read_object=lambda oid: self.store.read_object(oid))
        return git.with_env(**self.author.variables()) if self.author else git

    @property
    def users_git(self) -> Git:
        return replace(self.git, hooks=True)

    async def config(self) -> Config:
        """Read all of the git configuration. Jobs that start together share one reading."""
        return await self._config.get(self.users_git)

    async def merging_git(self) -> Git:
        """Return git that reports a conflict wherever it would have run a merge driver."""
        drivers = (await self.config()).by_name("merge", "driver")
        return self.git.with_config(*(f"merge.{name}.driver=false" for name in drivers))

    @cached_property
    def _config(self) -> _ConfigCache:
        return _ConfigCache()

    @cached_property
    def store(self) -> Store:
        # Slow to import, and the process that moves a branch mostly reads no object.
        from cyberined.git.store_pygit2 import open_store

        return open_store(self.git, self.git_dir)

    @cached_property
    def name(self) -> str:
        return slug(self.root.name.removesuffix(".git")) or "repository"

    @cached_property
    def state_dir(self) -> Path:
        """The directory of logs and worktrees. It follows a moved repository, but not a copy."""
        recorded = _text_of(self.git_dir / _STATE_RECORD)
        if re.fullmatch(r"[a-z0-9-]+", recorded):
            owner = _text_of(state_home() / recorded / "repository")
            if owner == str(self.git_dir) or (owner and not _uses(owner, recorded)):
                return state_home() / recorded
        for number in itertools.count():
            digest = hashlib.sha256(os.fsencode(self.git_dir) + b"+" * number).hexdigest()[:10]
            directory = state_home() / f"{self.name}-{digest}"
            owner = _text_of(directory / "repository")
            if owner == str(self.git_dir) or not _uses(owner, directory.name):
                break
        return directory

    def claim_state_dir(self) -> None:
        """Record the state directory's owner, so that it is found if the repository moves."""
        records = {
            self.state_dir / "repository": str(self.git_dir),
            self.git_dir / _STATE_RECORD: self.state_dir.name,
        }
        for path, text in records.items():
            if _text_of(path) != text:
                write_atomically(path, text, durably=True)

    @cached_property
    def identity(self) -> str:
        """An id that tells this repository from its clones, which fetch its runs but not the id."""
        path = self.identity_file
        if not path.exists():
            draft = path.with_name(f"{path.name}.{secrets.token_hex(4)}")
            write_atomically(draft, secrets.token_hex(8), durably=True)
            with suppress(FileExistsError):
                path.hardlink_to(draft)  # whole or absent, and the first writer wins
            draft.unlink()
            flush(path.parent)
        return path.read_text().strip()

    @property
    def identity_file(self) -> Path:
        return self.git_dir / "cyberine-identity"

    def take_identity(self, identity: str) -> None:
        write_atomically(self.identity_file, identity, durably=True)
        vars(self).pop("identity", None)

    def lock_path(self, kind: str, name: str = "all") -> Path:
        # Inside the repository, as two users or two XDG_STATE_HOMEs must exclude each other too.
        return self.git_dir / "cyberine" / "locks" / kind / escaped(name)

    @asynccontextmanager
    async def worktree_list_lock(self) -> AsyncIterator[Lock]:
        """Lock the list of worktrees, as git fails if it reads one that is being changed."""
        async with holding(self.lock_path("worktrees"), 300, what="the list of worktrees") as lock:
            WorktreeList(self.git_dir).recover()
            yield lock

    async def refs(self, *patterns: str) -> dict[str, Oid]:
        # Not through the store: while git packs refs, libgit2 leaves some out of a listing.
        return (await list_refs(self.git, *patterns)).tips

    async def packed_user_refs(self) -> bytes:
        """List the branches and tags as `packed-refs` does, without the lanes of any run."""
        listing = ("for-each-ref", "--format=%(objectname) %(refname)")
        found = await self.git.run(*listing, BRANCHES, "refs/tags/", "refs/remotes/")
        lanes = LANES.removeprefix("refs/heads").encode()
        return b"".join(one for one in found.stdout.splitlines(keepends=True) if lanes not in one)

    async def delete_refs(self, refs: dict[str, Oid]) -> None:
        """Delete all the refs, or fail if any has moved. Only the git CLI does this safely."""
        git = self.git.with_config("core.packedRefsTimeout=15000")
        git = git.with_config("core.filesRefLockTimeout=15000")

        async def delete() -> None:
            nonlocal refs
            instructions = "".join(f"delete {ref} {oid}\n" for ref, oid in refs.items())
            try:
                await change_refs(git, self.git_dir, instructions, refs)
            except KilledError:
                refs = {ref: oid for ref, oid in refs.items() if await self.store.resolve(ref)}
                raise

        await retried_if_killed(delete)()

    async def clean_up_after_killed_gits(self) -> None:
        """Remove the locks and worktree entries of killed gits, which would block the user."""
        await self.delete_refs({})
        async with self.worktree_list_lock():
            pass

    async def delete_unused_branches(self, refs: dict[str, Oid]) -> None:
        """Delete the branches that are not checked out.

        Errors are ignored, as their work is kept elsewhere.
        """
        with suppress(GitError):
            in_use = {f"{BRANCHES}{checkout.branch}" for checkout in await self.checkouts()}
            await self.delete_refs({ref: oid for ref, oid in refs.items() if ref not in in_use})

    async def branch_tip(self, branch: str) -> Oid | None:
        return await self.store.resolve(BRANCHES + branch)

    async def is_part_of(self, commit: Oid, ref: str) -> bool:
        # A commit that never landed may since have been pruned, which git answers with 128.
        command = ("merge-base", "--is-ancestor", commit, ref)
        return (await self.git.run(*command, ok=(0, 1, 128))).code == 0

    async def repack_if_due(self) -> None:
        """Run `gc --auto` in a repository of cyberine's own, as its other gits never do."""
        git = self.git.with_config("gc.auto=6700", "gc.autoDetach=false")
        await git.run("gc", "--auto", "--quiet", ok=ANY_EXIT)

    async def hooks_directory(self) -> Path:
        configured = (await self.config()).get("core.hookspath")
        return self.root / Path(configured).expanduser() if configured else self.git_dir / "hooks"

    async def checkouts(self) -> list[Checkout]:
        """List every worktree that exists on disk, the user's and cyberine's."""
        async with self.worktree_list_lock():
            listing = await self.git.look_up("worktree", "list", "--porcelain", "-z")
        found = []
        for number, block in enumerate(listing.removesuffix("\0\0").split("\0\0")):
            attributes = dict(line.partition(" ")[::2] for line in block.split("\0"))
            # Git names a submodule's main worktree by its git directory.
            path = self.checkout if number == 0 else Path(attributes["worktree"])
            branch = attributes.get("branch", "").removeprefix(BRANCHES) or None
            try:
                exists = path is not None and (path / ".git").exists()
            except PermissionError:  # another user's, whose branch must still not move under it
                exists = branch is not None
            if path and exists:
                found.append(Checkout(path, branch))
        return found


def _read_sharing(git_dir: Path) -> Sharing | None:
    """Read `core.sharedRepository`. Git itself refuses a value that is not valid."""
    git = Git(Path("/"), {"GIT_DIR": str(git_dir)})
    command = git.command("config", "--get-regexp", r"^core\.sharedrepository$")
    while (finished := capture_blocking(command, timeout=git.timeout)).code == -signal.SIGKILL:
        pass
    if finished.code:
        return None
    _, has_value, value = os.fsdecode(finished.stdout).splitlines()[-1].lower().partition(" ")
    if re.fullmatch("[0-7]+", value):
        if int(value, 8) > 2:
            return Sharing(int(value, 8) & 0o666, is_exact=True)
        value = ("umask", "group", "all")[int(value, 8)]
    if value in ("all", "world", "everybody"):
        return Sharing(0o664)
    return Sharing(0o660) if value in ("group", "true", "yes", "on") or not has_value else None


def _uses(git_dir: str, state_name: str) -> bool:
    """Say whether the repository at `git_dir` still names this state directory as its own."""
    return bool(git_dir) and _text_of(Path(git_dir, _STATE_RECORD)) == state_name


def _text_of(path: Path) -> str:
    return os.fsdecode(read_untrusted(path, _MAX_PATH_BYTES)).strip("\0")
