"""A job's throwaway home directory, as arguments for bubblewrap.

The job sees five layers, of which each lies over the one before:

    downloads   packages that were fetched for the run's own commit; shared by the repository
    the real directory, which never changes
    install     the rest of what `install` wrote; kept for as long as that install is
    setup       the same for `setup`
    job         what the job's earlier programs wrote

Each layer but the real one is a directory that mirrors absolute paths. Without overlay mounts, the
job gets a copy of the layers, and the user's own directories read-only.
"""

import os
import shutil
import stat
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from typing import Literal

from cyberined.system.files import (
    CACHES,
    is_in_any,
    is_real_directory,
    remove_tree,
)
from cyberined.system.locks import holding
from cyberined.system.tasks import in_thread

Stage = Literal["install", "setup"]
STAGES: tuple[Stage, ...] = ("install", "setup")

# Nothing tells a cache of downloads from an environment or a build, so only these are shared. A
# tool that is missing here fetches its packages again for each install, which is only slower.
_DOWNLOADS = (
    *("_cacache", "pnpm/store", "pnpm/metadata*", "berry/cache", ".cache/yarn", "install/cache"),
    *("node/corepack", ".cache/node-gyp", ".cache/ms-playwright", ".cache/Cypress"),
    *("pip/http*", "pip/wheels", "pypoetry/artifacts", "pypoetry/cache", "uv/python"),
    *("simple-v*", "wheels-v*", "archive-v*", "git-v*", "sdists-v*/pypi", "sdists-v*/index"),  # uv
    *("registry/cache", "registry/index", "registry/src", "git/db", "git/checkouts", "pkg/mod"),
    *(".m2/repository", "caches/modules-2", "wrapper/dists", ".hex/packages", ".bundle/cache"),
    *(".nuget/packages", "composer/files", "composer/repo", ".pub-cache/hosted"),
)
_MAX_COPIED_BYTES = 2**20
_OPAQUE = "user.overlay.opaque"


@dataclass(frozen=True)
class Home:
    directory: Path
    """The directory that holds the layers of one worktree."""
    downloads: Path
    job_layer: Path
    overlays: bool
    """Whether bubblewrap can make overlay mounts here, so that the home is copy-on-write."""

    def layer_of(self, stage: Stage) -> Path:
        return self.directory / stage

    def has_files_of(self, stage: Stage) -> bool:
        return any(files for _, _, files in os.walk(self.layer_of(stage)))

    def clear(self, keep: Collection[Stage] = STAGES) -> None:
        for layer in (self.job_layer, *(self.layer_of(one) for one in STAGES if one not in keep)):
            remove_tree(layer)

    def plan(self, uppers: Path, hidden: Collection[Path], keep: Path | None) -> "MountPlan":
        """Begin the mounts for one program. Its writes go to the layer `keep`, or end with it."""
        top = keep or self.job_layer
        if not (self.overlays or top.exists()):
            # The last stage's layer began as a copy of the one before.
            last = [layer for layer in map(self.layer_of, STAGES) if layer.exists()][-1:]
            for layer in (self.downloads, *last):
                _copy_over(layer, top)
        return MountPlan(self, top, uppers, hidden, mount_points())

    def hide_replaced_virtualenvs(self, stage: Stage) -> bool:
        """Hide each virtualenv of the user's that a stage made again, and say if there was one.

        `python -m venv` leaves the packages that it finds. So the stage must run once more.
        """
        layer = self.layer_of(stage)
        made = [Path(directory) for directory, _, files in os.walk(layer) if "pyvenv.cfg" in files]
        real = [one for one in made if ("/" / one.relative_to(layer) / "pyvenv.cfg").is_file()]
        replaced = [one for one in real if self.overlays and not _is_opaque(one)]
        for virtualenv in replaced:
            remove_tree(virtualenv)
            virtualenv.mkdir()
            os.setxattr(virtualenv, _OPAQUE, b"y")
        return bool(replaced)

    async def share_downloads(self, stage: Stage) -> None:
        """Move the new downloads of a stage to where every later job finds them."""
        async with holding(self.downloads.with_suffix(".lock"), 600, what="the downloads"):
            await in_thread(self._share_downloads_in, self.layer_of(stage))

    def _share_downloads_in(self, layer: Path) -> None:
        for directory, inner, files in os.walk(layer):
            source = Path(directory)
            real = "/" / source.relative_to(layer)
            if "pyvenv.cfg" in files or source.name == "node_modules":
                inner.clear()
            elif any(map(real.match, _DOWNLOADS)):
                inner.clear()
                # `mvn install` puts the project's own builds among the downloads.
                if ".m2" not in real.parts or not any(source.rglob("maven-metadata-local.xml")):
                    self._share(source, real)

    def _share(self, source: Path, real: Path) -> None:
        """Move to the downloads what `source` adds to the user's own directory, `real`."""
        if _is_whiteout(source):
            return
        if not (self.overlays and os.path.lexists(real)):
            _move_into(source, _within(self.downloads, real))
        elif is_real_directory(source) and not _is_opaque(source):
            entries = list(source.iterdir())
            # Where something was removed, as in an upgrade, the new files make no sense alone.
            if not any(map(_is_whiteout, entries)):
                for entry in entries:
                    self._share(entry, real / entry.name)


@dataclass
class MountPlan:
    """The mounts for one program."""

    home: Home
    top: Path
    """The layer that keeps the program's writes, if any does."""
    directory: Path
    """The directory that takes the program's writes while it runs."""
    hidden: Collection[Path]
    mount_points: Mapping[Path, str]
    uppers: list[tuple[Path, Path]] = field(default_factory=list)
    bound_files: list[Path] = field(default_factory=list)

    def cover(self, path: Path, *, is_root: bool = False) -> Iterator[str]:
        """Yield the mounts that show a directory with its layers, and protect the real one."""
        if not self.home.overlays:
            if path in _caches() or (is_root and path != Path.home().resolve()):
                yield from self._private(path)
            elif is_root or any(cache.is_relative_to(path) for cache in _caches()):
                yield from self._entry_by_entry(path)
            else:
                yield from ("--ro-bind-try", str(path), str(path))
        elif self.mount_points.get(path, "").startswith(("fuse", "autofs", "vfat", "exfat")):
            yield from ("--ro-bind-try", str(path), str(path))
        elif any(is_in_any(point, [path]) and point != path for point in self.mount_points):
            # The kernel makes no overlay of a directory with a mount below it.
            yield from self._entry_by_entry(path)
        elif self.home.downloads.is_relative_to(path):
            # The kernel makes no overlay whose layers lie inside each other.
            yield from self._overlay(path, [path])
            yield from self._layers_below(path)
        else:
            yield from self._overlay(path, [one for one in self._layers(path) if one.is_dir()])

    def save_writes(self) -> None:
        """Move what the program wrote into the layer `top`."""
        for upper, path in self.uppers:
            if upper.exists():  # unless it was removed to free the disk
                for bound in self.bound_files:
                    if bound.is_relative_to(path):  # bubblewrap made an empty file to mount on
                        remove_tree(upper / bound.relative_to(path))
                _move_into(upper, _within(self.top, path))

    def _layers(self, path: Path) -> list[Path]:
        """List where each layer has its version of a path, from the lowest up."""
        home = self.home
        own = (_within(layer, path) for layer in (*map(home.layer_of, STAGES), home.job_layer))
        below, *above = (
            one if one.resolve() == one else Path(os.devnull)  # a job may have left a link there
            for one in (_within(home.downloads, path), *own)
        )
        return [below, path, *above]

    def _overlay(self, path: Path, layers: list[Path]) -> Iterator[str]:
        for layer in layers:
            yield from ("--overlay-src", str(layer))
        self.uppers.append((upper := self.directory / str(len(self.uppers)), path))
        yield from overlay_at(path, upper)

    def _entries(self, path: Path, *, real_too: bool) -> Iterator[tuple[Path, Path]]:
        """Yield each name in the layers, with its topmost version."""
        layers = [one for one in self._layers(path) if one.is_dir() and (real_too or one != path)]
        for name in sorted({entry.name for layer in layers for entry in layer.iterdir()}):
            versions = [one for one in self._layers(path / name) if os.path.lexists(one)]
            versions = [one for one in versions if one != Path(os.devnull)]
            if versions and path / name not in self.hidden:
                yield path / name, versions[-1]

    def _layers_below(self, path: Path) -> Iterator[str]:
        """Mount the layers' entries one by one, in a directory that contains the layers."""
        for entry, source in self._entries(path, real_too=False):
            if source == entry and not is_real_directory(entry):
                continue
            if self.home.downloads.is_relative_to(entry):
                yield from self._layers_below(entry)
            elif is_real_directory(source) and (entry.is_dir() or not os.path.lexists(entry)):
                yield from () if entry.is_symlink() else self.cover(entry)
            elif source.is_file() and not (entry.is_symlink() or entry.is_dir()):
                self.bound_files.append(entry)
                yield from ("--bind", str(self._copy_up(source, entry)), str(entry))

    def _entry_by_entry(self, path: Path) -> Iterator[str]:
        """Put a private directory at the path, and mount or copy each entry into that."""
        yield from self._private(path)
        for entry, source in list(self._entries(path, real_too=True)):
            if is_real_directory(source):
                if self.home.overlays or entry.is_dir():
                    yield from self.cover(entry)
            elif source.is_symlink() or (
                source.is_file()
                and (source != entry or entry.name.startswith("."))
                and source.stat().st_size <= _MAX_COPIED_BYTES
                and os.access(source, os.R_OK)
            ):
                self._copy_up(source, entry)
            elif entry.is_file():
                yield from ("--ro-bind-try", str(entry), str(entry))

    def _private(self, path: Path) -> Iterator[str]:
        if not is_real_directory(private := _within(self.top, path)):
            remove_tree(private)
            private.mkdir(parents=True)
        yield from ("--bind", str(private), str(path))

    def _copy_up(self, source: Path, entry: Path) -> Path:
        if source != (copy := _within(self.top, entry)):
            copy.parent.mkdir(parents=True, exist_ok=True)
            remove_tree(copy)
            shutil.copy2(source, copy, follow_symlinks=False)
        return copy


def overlay_at(path: Path, upper: Path) -> list[str]:
    """Return the arguments that end an overlay mount, whose writes go to `upper`, on disk."""
    work = upper.with_name(f"{upper.name}-work")
    for directory in (upper, work):
        directory.mkdir(parents=True, exist_ok=True)
    return ["--overlay", str(upper), str(work), str(path)]


def _within(layer: Path, path: Path) -> Path:
    return layer / path.relative_to("/")


def _caches() -> list[Path]:
    """List the caches that start empty without overlay mounts, as tools must write to them."""
    home = Path.home().resolve()
    return [home / name for name in CACHES]


def _is_whiteout(path: Path) -> bool:
    """Say whether an entry of a layer only records that a program removed a file."""
    return stat.S_ISCHR(path.lstat().st_mode)


def _is_opaque(directory: Path) -> bool:
    """Say whether a program replaced the directory, which then hides the layers below it."""
    with suppress(OSError):
        return os.getxattr(directory, _OPAQUE) == b"y"
    return False


def mount_points() -> Mapping[Path, str]:
    """Return the type of the file system at each mount point."""
    return _parse_mounts(Path("/proc/self/mounts").read_bytes())


@lru_cache(maxsize=1)
def _parse_mounts(table: bytes) -> Mapping[Path, str]:
    fields = (line.split() for line in table.splitlines())
    return {
        Path(os.fsdecode(point.decode("unicode_escape").encode("latin-1"))): kind.decode()
        for _, point, kind, *_ in fields
    }


def _move_into(source: Path, destination: Path) -> None:
    if is_real_directory(source):
        source.chmod(source.stat().st_mode | stat.S_IRWXU)  # Go makes its downloads read-only
    if is_real_directory(source) and is_real_directory(destination):
        destination.chmod(destination.stat().st_mode | stat.S_IRWXU)
        for entry in list(source.iterdir()):
            _move_into(entry, destination / entry.name)
        source.rmdir()
        return
    destination.parent.mkdir(parents=True, exist_ok=True)
    if is_real_directory(source) or is_real_directory(destination):
        remove_tree(destination)
    source.replace(destination)


def _copy_over(source: Path, destination: Path) -> None:
    if is_real_directory(source):
        if not is_real_directory(destination):
            remove_tree(destination)
            destination.mkdir(parents=True)
        for entry in source.iterdir():
            _copy_over(entry, destination / entry.name)
    elif source.is_symlink() or source.is_file():
        remove_tree(destination)
        shutil.copy2(source, destination, follow_symlinks=False)
