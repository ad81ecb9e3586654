"""The kinds of build cache, each with the rules under which another build may start from it."""

import os
import re
import shutil
import time
import tomllib
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path, PurePosixPath
from typing import ClassVar, NamedTuple

from cyberined.git.diff import SYMLINK, files_matching
from cyberined.git.worktree import Worktree
from cyberined.model.names import Oid
from cyberined.model.steps import key_of
from cyberined.system.files import is_real_directory, read_untrusted, remove_tree, replace_file
from cyberined.system.tasks import in_thread
from cyberined.workspace.build_store import Entry

COMPILERS = ("cc", "c++", "gcc", "g++", "clang", "clang++")
_C_SOURCES = (".c", ".cc", ".cpp", ".cxx")
CACHED_SOURCES = (*_C_SOURCES, ".go", ".rs")
"""The suffixes of the sources whose compiling these caches can spare."""
_C_FILES = (*_C_SOURCES, ".h", ".hh", ".hpp", ".hxx", ".inc", ".def", ".a", ".pc")
_MAX_FILE_BYTES = 2**26


class BuildSite(NamedTuple):
    """Where a job builds."""

    worktree: Worktree
    cwd: Path
    """Where the job's programs see the worktree."""
    scratch: Path
    """The job's directory for what it builds outside the worktree."""
    env: Mapping[str, str]


class BuildCache(ABC):
    """A directory that a tool fills as it builds, and that a whole check leaves to later jobs."""

    is_additive: ClassVar[bool] = False
    """Whether the files of several stored versions may be used together."""
    has_project_output: ClassVar[bool] = False
    """Whether it holds output that a clean build would make again, so that few checks take it."""

    def __init__(self, site: BuildSite, name: str, place: Path) -> None:
        self.site, self.name, self.place = site, name, place
        self.variables: dict[str, str] = {}
        """The variables that lead the tool to the cache."""

    @property
    def is_in_worktree(self) -> bool:
        return self.place.is_relative_to(self.site.worktree.path)

    @abstractmethod
    async def is_valid_after(self, changed: Sequence[str], commit: Oid) -> bool:
        """Say whether the tool notices all of the changes that lead to the commit."""

    def restore(self, entry: Entry, changed: Sequence[str]) -> bool:
        """Fill the cache from a stored entry, and say whether that worked."""
        remove_tree(self.place)
        return entry.copy(self.name, self.place)

    def open(self) -> None:
        """Make the cache ready for its tool, whether or not it was restored."""
        if not self.is_in_worktree:
            self.place.mkdir(exist_ok=True)

    @abstractmethod
    def pack(self) -> bool:
        """Leave in `place` only what later jobs may reuse, and say whether there is any."""

    @property
    def _is_intact(self) -> bool:
        """Whether the job has left a real directory, and no link to somewhere else."""
        return self.place.resolve() == self.place and self.place.is_dir()


async def caches_for(site: BuildSite) -> list[BuildCache]:
    """Return the caches that the project's languages can use."""
    # The index has each path, and reading it spares most projects a call of git.
    index = await in_thread(site.worktree.pristine_index.read_bytes)
    caches: list[BuildCache] = []
    if any(f"{suffix}\0".encode() in index for suffix in _C_SOURCES):
        caches += await in_thread(_Ccache.find, site)
        caches += _CmakeBuilds.find(site) if b"CMakeLists.txt\0" in index else []
    if b"go.mod\0" in index and site.env.get("GOCACHE") != "off":
        caches.append(_GoCache(site))
    if b"Cargo.toml\0" in index:
        caches += await _CargoTarget.find(site)
    return caches


class _Ccache(BuildCache):
    """The object files of C and C++, which ccache keys by the preprocessed source."""

    is_additive = True

    @classmethod
    def find(cls, site: BuildSite) -> list[BuildCache]:
        ccache = shutil.which("ccache", path=site.env.get("PATH", os.defpath))
        is_off = "CCACHE_DISABLE" in site.env or os.pathsep in str(site.scratch)
        return [cls(site, Path(ccache).absolute())] if ccache and not is_off else []

    def __init__(self, site: BuildSite, ccache: Path) -> None:
        super().__init__(site, "objects", site.scratch / "objects")
        self._started_at = time.time()
        (links := site.scratch / "compilers").mkdir()
        path = site.env.get("PATH", os.defpath)
        for name in self._compilers(path):
            (links / name).symlink_to(ccache)
        self.variables = {
            "PATH": f"{links}{os.pathsep}{path}",
            "CCACHE_DIR": str(self.place),
            "CCACHE_TEMPDIR": str(site.scratch / "ccache"),
            "CCACHE_NODIRECT": "1",  # so that the compiler says which files a source includes
            "CCACHE_COMMENTS": "1",  # as warnings depend on them
            "CCACHE_CONFIGPATH": os.devnull,
        }

    def _compilers(self, path: str) -> list[str]:
        """Name the compilers on PATH that ccache is to stand in for."""
        worktree, cwd, _, env = self.site
        named = (word for name in ("CC", "CXX") for word in env.get(name, "").split()[:1])
        names = {*COMPILERS, *(one for one in named if re.fullmatch(r"(g|clang)[\w+]*-\d+", one))}
        # A relative entry, or one within the project, may find another compiler in the job.
        entries = (cwd / entry for entry in path.split(os.pathsep))
        inner = [worktree.path / one.relative_to(cwd) for one in entries if one.is_relative_to(cwd)]
        return [
            name
            for name in names
            if shutil.which(name, path=path) and not any((one / name).exists() for one in inner)
        ]

    async def is_valid_after(self, changed: Sequence[str], commit: Oid) -> bool:
        return True

    def pack(self) -> bool:
        """Keep the results that this check used, whose times ccache has renewed."""
        if not self._is_intact:
            return False
        for file in list(self.place.glob("*/*/*")):
            if file.lstat().st_mtime < self._started_at - 1:
                remove_tree(file)
        return any(self.place.glob("*/*/*"))


class _GoCache(BuildCache):
    def __init__(self, site: BuildSite) -> None:
        super().__init__(site, "go", site.scratch / "go")
        self.variables = {"GOCACHE": str(self.place)}

    async def is_valid_after(self, changed: Sequence[str], commit: Oid) -> bool:
        # cgo tracks only the files in a package's own directory.
        return not any(path.endswith(_C_FILES) for path in changed)

    def open(self) -> None:
        super().open()
        # Go does not notice what a test's child processes read, so no test result is reused.
        replace_file(self.place / "testexpire.txt", f"{time.time_ns()}\n".encode())

    def pack(self) -> bool:
        return self._is_intact and any(self.place.glob("*/*-a"))


class _CargoTarget(BuildCache):
    """The published crates in a target directory, and rustc's own cache, which is keyed by content.

    Without their fingerprints the project's crates are all compiled again, so a build script or a
    macro that reads more than it declares does no harm.
    """

    _SETTINGS = re.compile(r"(^|/)(\.cargo/|rust-toolchain)")
    _UNIT = re.compile(r"(.*)-([0-9a-f]{16})(\..*)?")
    _MARKERS = ("CACHEDIR.TAG", ".rustc_info.json")

    @classmethod
    async def find(cls, site: BuildSite) -> list[BuildCache]:
        top, git = site.worktree.path, await site.worktree.git()
        manifests = await git.fields("ls-files", "-z", "--", ":(glob)**/Cargo.toml")
        crates = [PurePosixPath(manifest).parent for manifest in manifests]
        locks = [top / crate / "Cargo.lock" for crate in crates]
        # A target directory that exists already is tracked, included, or kept from setup.
        targets = (crate / "target" for crate in crates)
        places = {f"{one}/": top / one for one in targets if not os.path.lexists(top / one)}
        if (shared := site.scratch / "CARGO_TARGET_DIR").is_dir() and not any(shared.iterdir()):
            places[shared.name] = shared
        return [cls(site, name, place, locks) for name, place in places.items()]

    def __init__(self, site: BuildSite, name: str, place: Path, locks: Sequence[Path]) -> None:
        super().__init__(site, name, place)
        self._locks = locks

    async def is_valid_after(self, changed: Sequence[str], commit: Oid) -> bool:
        # Cargo takes vendored crates never to change, and settings can point a crate at any file.
        directories = {up for path in changed for up in PurePosixPath(path).parents}
        checksums = (self.site.worktree.path / one / ".cargo-checksum.json" for one in directories)
        return not (
            any(map(self._SETTINGS.search, changed)) or any(map(os.path.lexists, checksums))
        )

    def pack(self) -> bool:
        if not (self._is_intact and (kept := set(self._reusable()))):
            return False
        kept |= {self.place / name for name in self._MARKERS}
        above = {up for path in kept for up in path.parents}
        pending = [self.place]
        for directory in pending:
            for entry in directory.iterdir():
                if entry in above:
                    pending.append(entry)
                elif entry not in kept:
                    remove_tree(entry)
        return True

    def _reusable(self) -> Iterator[Path]:
        found = [one for glob in ("*", "*/*") for one in self.place.glob(f"{glob}/.fingerprint")]
        published = self._published_crates() if found else set()
        for profile in (one.parent for one in found if one.parent.resolve() == one.parent):
            fingerprints = self._units(profile / ".fingerprint")
            hashes = {digest for _, crate, digest in fingerprints if crate in published}
            for name in (".fingerprint", "build", "deps"):
                yield from (
                    one for one, _, digest in self._units(profile / name) if digest in hashes
                )
            if is_real_directory(profile / "incremental"):
                yield profile / "incremental"

    def _published_crates(self) -> set[str]:
        """Name the crates that come from a registry or from git, and from no path."""
        published, local = set[str](), set[str]()
        for lock in self._locks:
            with suppress(ValueError, LookupError, TypeError):
                for one in tomllib.loads(read_untrusted(lock, _MAX_FILE_BYTES).decode())["package"]:
                    (published if "source" in one else local).add(one["name"])
        return published - local

    def _units(self, directory: Path) -> Iterator[tuple[Path, str, str]]:
        """Yield each entry with the crate's name and the hash that cargo has put into its name."""
        for entry in directory.iterdir() if is_real_directory(directory) else ():
            if unit := self._UNIT.fullmatch(entry.name):
                yield entry, unit[1], unit[2]


class _CmakeBuilds(BuildCache):
    """The answers of CMake's configuration, and the objects whose compiler listed what it read.

    They are restored into the worktree. Configuring still runs, as does each generator and link.
    """

    has_project_output = True
    _CACHE = "CMakeCache.txt"
    # Each object of a Makefile depends on the last two, which CMake rewrites only to change them.
    _SETTINGS = (_CACHE, "CMakeFiles/[0-9]*/*.cmake", "**/flags.make", "**/compiler_depend.ts")
    _OBJECTS = (".o", ".o.d")
    _SCRATCH = b"@CYBERINE_JOB_DIRECTORY@"
    """Stands for the directory with a job's links to ccache, which CMake takes for compilers."""
    # A compiler's list of the files that it has read has other characters in an escaped form.
    _PLAIN_SOURCE = re.compile(rf"(.*/)?[\w.+-]+({'|'.join(map(re.escape, _C_SOURCES))})", re.ASCII)

    @classmethod
    def find(cls, site: BuildSite) -> list[BuildCache]:
        # CMake writes down full paths, so a build holds for one path of the worktree.
        cache = cls(site, f"CMake in {key_of(str(site.cwd))}", site.scratch / "cmake")
        # A build directory that exists already is tracked, included, or kept from setup.
        return [] if cache._build_directories() else [cache]

    async def is_valid_after(self, changed: Sequence[str], commit: Oid) -> bool:
        if not all(map(self._PLAIN_SOURCE.fullmatch, changed)):
            return False
        # Through a link, a compiler reads a file under another name.
        globs = [f"**/*{suffix}" for suffix in _C_SOURCES]
        sources = await files_matching(self.site.worktree.repo.git, commit, globs)
        return all(one.new_mode != SYMLINK for one in sources)

    def restore(self, entry: Entry, changed: Sequence[str]) -> bool:
        """Copy the builds into the worktree, less the objects made from a changed file."""
        moment = time.time_ns()  # one for all, so that no file is older than one that it depends on
        with suppress(OSError):
            names = list(self._unaffected(entry, changed))
            for file in entry.fill_in(self.name, self.site.worktree.path, names):
                self._replace_in(file, self._SCRATCH, os.fsencode(self.site.scratch))
                os.utime(file, ns=(moment, moment))
            return True
        return False

    def pack(self) -> bool:
        remove_tree(self.place)  # a job could have written there
        for build in self._build_directories():
            files = [file for glob in self._SETTINGS for file in build.glob(glob)]
            for listed in build.glob("**/*.o.d"):
                files += [listed.with_suffix(""), listed]
            for file in files:
                target = self.place / file.relative_to(self.site.worktree.path)
                if file.resolve() == file and file.is_file() and target.resolve() == target:
                    target.parent.mkdir(parents=True, exist_ok=True)
                    file.rename(target)
                    self._replace_in(target, os.fsencode(self.site.scratch), self._SCRATCH)
        return self._is_intact

    def _build_directories(self) -> set[Path]:
        top = self.site.worktree.path
        return {one.parent for glob in ("*", "*/*") for one in top.glob(f"{glob}/{self._CACHE}")}

    def _replace_in(self, file: Path, old: bytes, new: bytes) -> None:
        if not file.name.endswith(self._OBJECTS):
            replace_file(file, read_untrusted(file, _MAX_FILE_BYTES).replace(old, new))

    def _unaffected(self, entry: Entry, changed: Sequence[str]) -> Iterator[str]:
        names = [os.fsencode(PurePosixPath(path).name) for path in changed]
        for file in entry.caches[self.name]:
            if file.endswith(".o.d"):
                read = (entry.path_of(self.name) / file).read_bytes()
                if not any(name in read for name in names):
                    yield from (file, file.removesuffix(".d"))
            elif not file.endswith(self._OBJECTS):
                yield file
