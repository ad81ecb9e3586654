"""Bundles, and packs that `git gc` leaves alone."""

import os
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from pathlib import Path

from cyberined.git.command import Git, newline_terminated
from cyberined.git.commits import object_format
from cyberined.git.repository import Repository
from cyberined.model.names import Oid
from cyberined.system.files import write_atomically

_KEPT_BY = b"cyberine's archive of runs\n"
_FULL_PACK_BYTES = 256 * 2**20
_CRUFT_PACKS, _SET_CRUFT_PACKS = "gc.cruftPacks", "cyberine.hasSetCruftPacks"


async def size_on_disk(git: Git, tips: Iterable[Oid], bases: Iterable[Oid]) -> int:
    """Measure the objects that the tips lead to, and the bases do not."""
    walk = ("rev-list", "--objects", "--disk-usage", "--stdin")
    return int(await git.text(*walk, stdin=_revisions(tips, bases)))


async def make_bundle(git: Git, refs: Mapping[str, Oid], bases: Collection[Oid]) -> bytes:
    """Bundle the refs at the given values. `git bundle` would omit a ref that a base contains."""
    header = [
        "# v3 git bundle",
        f"@object-format={object_format(next(iter(refs.values())))}",
        *(f"-{base}" for base in bases),
        *(f"{oid} {ref}" for ref, oid in refs.items()),
    ]
    options = ("--quiet", "--revs", "--stdout", "--delta-base-offset", "--no-use-bitmap-index")
    packed = await git.run("pack-objects", *options, stdin=_revisions(refs.values(), bases))
    return newline_terminated([*header, ""]) + packed.stdout


async def unbundle(repo: Repository, bundle: bytes, tip: Oid) -> None:
    """Add a bundle's objects, and no ref. They get the two weeks that `git gc` gives new ones."""
    pack = bundle.partition(b"\n\n")[2]
    checksum = pack[-len(tip) // 2 :].hex()
    path = _directory(repo) / f"pack-{checksum}.pack"
    with suppress(OSError):
        os.utime(path)
        if path.with_suffix(".idx").exists():
            return
    await repo.git.run("index-pack", "--stdin", stdin=pack)


async def keep_packed(repo: Repository, blobs: set[Oid]) -> None:
    """Have just these blobs in kept packs, which `git gc` does not copy each time that it runs.

    Small packs are merged, so that there are few. A pack that is replaced only loses its `.keep`
    file, and it is `git gc` that deletes it.
    """
    kept, replaced = dict[Path, set[Oid]](), []
    for marker in _directory(repo).glob("pack-*.keep"):
        with suppress(FileNotFoundError):  # a fetch has one for a moment
            if marker.read_bytes() == _KEPT_BY:
                held = await _objects_in(repo, marker.with_suffix(".idx"))
                if held and held <= blobs:
                    kept[marker] = held
                else:
                    replaced.append(marker)
    wanted, new = blobs.difference(*kept.values()), None
    if wanted:
        for marker, held in sorted(kept.items(), key=lambda pair: len(pair[1])):
            is_full = marker.with_suffix(".pack").stat().st_size > _FULL_PACK_BYTES
            if len(held) < 2 * len(wanted) and not is_full:
                wanted |= held
                replaced.append(marker)
        options = ("--quiet", "--window=0", str(_directory(repo) / "pack"))
        git = repo.git.with_config("pack.packSizeLimit=0")
        name = await git.text("pack-objects", *options, stdin=newline_terminated(sorted(wanted)))
        write_atomically(new := _directory(repo) / f"pack-{name}.keep", _KEPT_BY)
    for marker in replaced:
        if marker != new:
            marker.unlink(missing_ok=True)


async def use_cruft_packs(git: Git) -> None:
    """Keep `git gc` before 2.41 from making a file of each object that loses its ref."""
    if not await git.setting(_CRUFT_PACKS):
        await git.configure(_SET_CRUFT_PACKS, "true")
        await git.configure(_CRUFT_PACKS, "true")


async def undo_cruft_packs(git: Git) -> None:
    """Remove the setting, unless it is the user's own."""
    if await git.setting(_SET_CRUFT_PACKS):
        await git.unset(_CRUFT_PACKS, "true")
        await git.unset(_SET_CRUFT_PACKS)


async def _objects_in(repo: Repository, index: Path) -> set[Oid]:
    listing = await repo.git.text("show-index", stdin=index.read_bytes()) if index.exists() else ""
    return {Oid(line.split()[1]) for line in listing.splitlines()}


def _directory(repo: Repository) -> Path:
    return repo.git_dir / "objects" / "pack"


def _revisions(tips: Iterable[Oid], bases: Iterable[Oid]) -> bytes:
    return newline_terminated([*tips, *(f"^{base}" for base in bases)])
