"""Incremental builds: what a job or a check takes over from the check of a trusted tree.

No file time and no project's list of dependencies is believed. Every check starts without any of
the project's own output, and finds only caches that are keyed by content, or dependencies that
cannot change. So each rule, generator, link and test runs as it does in a clean build. Only a
check of single test files takes more, as `cmake_builds` describes.
"""

import os
import re
import shutil
import time
import tomllib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath

from cyberined.git.command import GitError
from cyberined.git.diff import SYMLINK, changes, files_matching
from cyberined.model.names import Oid
from cyberined.model.steps import Incremental, key_of
from cyberined.system.files import is_real_directory, read_untrusted, remove_tree, replace_file
from cyberined.system.log import Log
from cyberined.system.tasks import in_thread
from cyberined.workspace import cmake_builds
from cyberined.workspace.build_store import BuildStore, Entry
from cyberined.workspace.pool import Slot

_OBJECTS, _GO, _CARGO_TARGET = "objects", "go", "CARGO_TARGET_DIR"
"""The caches outside the worktree. The others are named by their paths, which end in a slash."""

_C_SOURCES = (".c", ".cc", ".cpp", ".cxx")
CACHED_SOURCES = (*_C_SOURCES, ".go", ".rs")
"""The suffixes of the sources whose compiling these caches can spare."""
_C_FILES = (*_C_SOURCES, ".h", ".hh", ".hpp", ".hxx", ".inc", ".def", ".a", ".pc")
_COMPILERS = ("cc", "c++", "gcc", "g++", "clang", "clang++")
_TOOLS = (*_COMPILERS, "as", "ld", "rustc", "cargo", "go")
_BUILD_VARIABLE = re.compile(
    r"CC|CXX|AR|CPATH|(CGO|PKG_CONFIG)\w*|(?!MAKE|MFLAGS)\w*(FLAGS|(LIBRARY|INCLUDE)_PATH|_LIB_DIR)"
)
# The preprocessor always runs, so it is the compiler that says which files a source includes.
# Comments count, as warnings depend on them. No file of settings is read.
_CCACHE = {"CCACHE_NODIRECT": "1", "CCACHE_COMMENTS": "1", "CCACHE_CONFIGPATH": os.devnull}
# A compiler's list of the files that it has read has other characters in an escaped form.
_PLAIN_C_SOURCE = re.compile(rf"(.*/)?[\w.+-]+({'|'.join(map(re.escape, _C_SOURCES))})", re.ASCII)
_CARGO_SETTINGS = re.compile(r"(^|/)(\.cargo/|rust-toolchain)")
_CARGO_UNIT = re.compile(r"(.*)-([0-9a-f]{16})(\..*)?")
_CARGO_MARKERS = ("CACHEDIR.TAG", ".rustc_info.json")
_MAX_LOCK_BYTES = 2**24
_HISTORY = 200


@dataclass
class IncrementalBuild:
    slot: Slot
    cwd: Path
    """Where programs see the worktree."""
    log: Log
    restored: Entry | None = None
    in_worktree: list[str] = field(default_factory=list)
    """The directories that were restored among the project's files."""
    _places: dict[str, Path] = field(default_factory=dict)
    _locks: list[Path] = field(default_factory=list)
    _earlier_builds: set[Path] = field(default_factory=set)
    """CMake's directories that are tracked, included, or kept from setup."""
    _toolchain: str = ""
    _started_at: float = field(default_factory=time.time)

    async def start(
        self, commit: Oid, sources: Incremental, env: Mapping[str, str]
    ) -> dict[str, str]:
        """Fill the caches that the project can use, and return the variables that lead to them."""
        variables = await self._choose_caches(env)
        if not self._places:
            return {}
        self._toolchain = await in_thread(_toolchain, env)
        if sources.trusted:
            with suppress(GitError):  # a worker may lack the history
                await self._restore(commit, sources.trusted, takes_build=sources.takes_build)
                for other in sources.objects_of if _OBJECTS in self._places else ():
                    if found := await self._latest_stored(other):
                        _, entry = found
                        names = entry.caches.get(_OBJECTS, ())
                        await in_thread(entry.fill_in, _OBJECTS, self._places[_OBJECTS], names)
        for cache in self._places.keys() & {_OBJECTS, _GO, _CARGO_TARGET}:
            self._places[cache].mkdir(exist_ok=True)
        if _GO in self._places:
            # Go does not notice what a test's child processes read, so no test result is reused.
            replace_file(self._places[_GO] / "testexpire.txt", f"{time.time_ns()}\n".encode())
        return variables

    def hide_from_git(self) -> None:
        """Keep what was restored out of an agent's `git status`. A check may be about that."""
        for path in self.in_worktree:
            replace_file(self._places[path] / ".gitignore", b"*\n")

    def save(self, tree: Oid) -> None:
        """Store the caches, which a whole check of the tree has filled and no longer needs."""
        filled = {}
        with suppress(OSError):
            if (place := self._places.get(self._cmake)) and not self._earlier_builds:
                remove_tree(place)  # a job could have written there
                for build in cmake_builds.build_directories(top := self.slot.worktree.path):
                    cmake_builds.move_out(build, place / build.relative_to(top), self._own)
            for cache, place in self._places.items():
                if place.resolve() == place and place.is_dir() and self._prune(cache, place):
                    filled[cache] = place
            if filled:
                since = self.restored.since if self.restored else time.time()
                BuildStore(self.slot.repo).put(self._name_of(tree), filled, since)

    @property
    def _own(self) -> Path:
        return self.slot.scratch.resolve() / "build"

    @property
    def _cmake(self) -> str:
        """The name of the cache of CMake's builds, which hold for one path of the worktree."""
        return f"CMake in {key_of(str(self.cwd))}"

    def _name_of(self, tree: str) -> str:
        return f"{tree}-{self._toolchain}"

    async def _choose_caches(self, env: Mapping[str, str]) -> dict[str, str]:
        worktree, own = self.slot.worktree, self._own
        # The index has each path, and reading it spares most projects a call of git.
        index = await in_thread(worktree.pristine_index.read_bytes)
        variables: dict[str, str] = {}
        if any(f"{suffix}\0".encode() in index for suffix in _C_SOURCES):
            variables |= await in_thread(self._use_ccache, own, env)
            if b"CMakeLists.txt\0" in index:
                self._places[self._cmake] = own / "cmake"
                self._earlier_builds = cmake_builds.build_directories(worktree.path)
        if b"go.mod\0" in index and env.get("GOCACHE") != "off":
            self._places[_GO] = own / _GO
            variables["GOCACHE"] = str(own / _GO)
        if b"Cargo.toml\0" in index:
            listing = ("ls-files", "-z", "--", ":(glob)**/Cargo.toml")
            for manifest in map(PurePosixPath, await (await worktree.git()).fields(*listing)):
                self._locks.append(worktree.path / manifest.with_name("Cargo.lock"))
                place = worktree.path / (target := manifest.with_name("target"))
                if not os.path.lexists(place):  # else it is tracked, included, or kept from setup
                    self._places[f"{target}/"] = place
            if (shared := own / _CARGO_TARGET).is_dir() and not any(shared.iterdir()):
                self._places[_CARGO_TARGET] = shared
        return variables

    def _use_ccache(self, own: Path, env: Mapping[str, str]) -> dict[str, str]:
        path, directory = env.get("PATH", os.defpath), own / "compilers"
        ccache = shutil.which("ccache", path=path)
        if not ccache or "CCACHE_DISABLE" in env or os.pathsep in str(directory):
            return {}
        # A relative entry, or one within the project, may find another compiler in the job.
        entries = [Path(entry) for entry in path.split(os.pathsep)]
        inner = [self.cwd / one for one in entries if (self.cwd / one).is_relative_to(self.cwd)]
        inner = [self.slot.worktree.path / one.relative_to(self.cwd) for one in inner]
        named = (word for name in ("CC", "CXX") for word in env.get(name, "").split()[:1])
        names = {*_COMPILERS, *(one for one in named if re.fullmatch(r"(g|clang)[\w+]*-\d+", one))}
        directory.mkdir()
        for name in names:
            if shutil.which(name, path=path) and not any((one / name).exists() for one in inner):
                (directory / name).symlink_to(Path(ccache).absolute())
        self._places[_OBJECTS] = own / _OBJECTS
        places = {"CCACHE_DIR": str(own / _OBJECTS), "CCACHE_TEMPDIR": str(own / "ccache")}
        return _CCACHE | places | {"PATH": f"{directory}{os.pathsep}{path}"}

    async def _latest_stored(self, commit: Oid) -> tuple[Oid, Entry] | None:
        """Find the latest tree in the commit's history whose check has left its caches."""
        store, git = BuildStore(self.slot.repo), self.slot.repo.git
        if not (stored := store.names()):
            return None
        history = await git.text("rev-list", f"-{_HISTORY}", "--format=%T", commit)
        for tree in (line for line in history.splitlines() if self._name_of(line) in stored):
            if entry := await in_thread(store.get, self._name_of(tree)):
                return Oid(tree), entry
        return None

    async def _restore(self, commit: Oid, trusted: Oid, *, takes_build: bool) -> None:
        if found := await self._latest_stored(trusted):
            tree, entry = found
            changed = [one.path for one in await changes(self.slot.repo.git, tree, commit)]
            await in_thread(self._copy, entry, changed)
            if takes_build and await self._may_take_build(entry, commit, changed):
                with suppress(OSError):
                    top, own = self.slot.worktree.path, self._own
                    await in_thread(cmake_builds.restore, entry, self._cmake, top, changed, own)
                    self.log.write_line(f"the CMake build is that of the tree {tree[:12]}")
            if self.restored:
                self.log.write_line(f"the build caches are those of the tree {tree[:12]}")

    async def _may_take_build(self, entry: Entry, commit: Oid, changed: Sequence[str]) -> bool:
        """Say whether the entry has a build whose compiler has named all that changes affect."""
        has_build = self._cmake in entry.caches and not self._earlier_builds
        if not (has_build and all(map(_PLAIN_C_SOURCE.fullmatch, changed))):
            return False
        # Through a link, a compiler reads a file under another name.
        globs = [f"**/*{suffix}" for suffix in _C_SOURCES]
        sources = await files_matching(self.slot.repo.git, commit, globs)
        return all(one.new_mode != SYMLINK for one in sources)

    def _copy(self, entry: Entry, changed: Sequence[str]) -> None:
        for cache, place in self._places.items():
            if cache in entry.caches.keys() - {self._cmake} and not self._may_miss(cache, changed):
                remove_tree(place)
                if entry.copy(cache, place):
                    self.restored = entry
                    if cache.endswith("/"):
                        self.in_worktree.append(cache)

    def _may_miss(self, cache: str, changed: Sequence[str]) -> bool:
        """Say whether the changes have one that the cache's own tool would not notice."""
        if cache == _OBJECTS:
            return False
        if cache == _GO:  # cgo tracks only the files in a package's own directory
            return any(path.endswith(_C_FILES) for path in changed)
        # Cargo takes vendored crates never to change, and settings can point a crate at any file.
        top = self.slot.worktree.path
        directories = {up for path in changed for up in PurePosixPath(path).parents}
        return any(map(_CARGO_SETTINGS.search, changed)) or any(
            os.path.lexists(top / directory / ".cargo-checksum.json") for directory in directories
        )

    def _prune(self, cache: str, place: Path) -> bool:
        """Remove what may not or need not be reused, and say whether anything is left."""
        if cache == _OBJECTS:
            # ccache renews the time of each result that it uses.
            for file in list(place.glob("*/*/*")):
                if file.lstat().st_mtime < self._started_at - 1:
                    remove_tree(file)
            return any(place.glob("*/*/*"))
        if cache == _GO:
            return any(place.glob("*/*-a"))
        if cache == self._cmake:
            return True
        profiles = [
            one.parent for glob in ("*", "*/*") for one in place.glob(f"{glob}/.fingerprint")
        ]
        return bool(profiles) and _prune_cargo(place, profiles, _published_crates(self._locks))


def _toolchain(env: Mapping[str, str]) -> str:
    """Digest the tools and the variables that go into a build unseen by some cache."""
    tools = filter(None, (shutil.which(name, path=env.get("PATH")) for name in _TOOLS))
    stamps = [(status.st_size, status.st_mtime_ns) for status in map(os.stat, tools)]
    return key_of(
        stamps, [(one, env[one]) for one in sorted(env) if _BUILD_VARIABLE.fullmatch(one)]
    )


def _published_crates(locks: Sequence[Path]) -> set[str]:
    """Name the crates that come from a registry or from git, and from no path."""
    published, local = set[str](), set[str]()
    for lock in locks:
        with suppress(ValueError, LookupError, TypeError):
            for crate in tomllib.loads(read_untrusted(lock, _MAX_LOCK_BYTES).decode())["package"]:
                (published if "source" in crate else local).add(crate["name"])
    return published - local


def _prune_cargo(target: Path, profiles: Sequence[Path], published: set[str]) -> bool:
    """Keep the published crates, and rustc's own cache, which is keyed by content.

    Without their fingerprints the project's crates are all compiled again, so a build script or a
    macro that reads more than it declares does no harm.
    """
    profiles = [one for one in profiles if one.resolve() == one]
    kept = {target / name for name in _CARGO_MARKERS}
    for profile in profiles:
        units = {
            unit for _, name, unit in _cargo_units(profile / ".fingerprint") if name in published
        }
        for name in (".fingerprint", "build", "deps"):
            kept |= {path for path, _, unit in _cargo_units(profile / name) if unit in units}
        if is_real_directory(profile / "incremental"):
            kept.add(profile / "incremental")
    above = {up for path in kept for up in path.parents}
    pending = [target]
    for directory in pending:
        for entry in directory.iterdir():
            if entry in above:
                pending.append(entry)
            elif entry not in kept:
                remove_tree(entry)
    return len(kept) > len(_CARGO_MARKERS)


def _cargo_units(directory: Path) -> Iterator[tuple[Path, str, str]]:
    """Yield each entry with the name and the hash that cargo has put into its name."""
    for entry in directory.iterdir() if is_real_directory(directory) else ():
        if unit := _CARGO_UNIT.fullmatch(entry.name):
            yield entry, unit[1], unit[2]
