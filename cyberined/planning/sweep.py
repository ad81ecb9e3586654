"""A plan without a model, for a task that is the same for every file."""

import heapq
import math
import re
from collections.abc import Mapping

from cyberined.errors import UsageError
from cyberined.git.changes import GITLINK, blob_sizes, files_matching
from cyberined.git.command import Git
from cyberined.model.ids import Oid
from cyberined.model.plan import MAX_CHUNKS, Chunk, Plan
from cyberined.text import count, harmless

_NAME_BYTES_A_CHUNK = 50_000  # CYBERINE_FILES must fit into one variable, of at most 128 KiB
_WEIGHT_OF_ANY_FILE = 200  # so that empty files are spread too


async def sizes_of(git: Git, commit: Oid, glob: str) -> dict[str, int]:
    files = [one for one in await files_matching(git, commit, [glob]) if one.new_mode != GITLINK]
    if not files:
        raise UsageError(
            f"no committed file matches '{glob}'",
            hint="`*` stays within one folder: for all folders, write as in '**/*.py'.",
        )
    sizes = await blob_sizes(git, [file.new for file in files])
    return {file.path: size for file, size in zip(files, sizes, strict=True)}


def split(sizes: Mapping[str, int], chunks: int) -> Plan:
    """Largest file first, each to the chunk that has the least so far."""
    needed = math.ceil(sum(len(path) + 1 for path in sizes) / _NAME_BYTES_A_CHUNK)
    number = min(max(chunks, needed), len(sizes), MAX_CHUNKS)
    parts: list[tuple[int, int, list[str]]] = [(0, index, []) for index in range(number)]
    for path in sorted(sizes, key=lambda path: (-sizes[path], path)):
        load, index, paths = parts[0]
        paths.append(path)
        heapq.heapreplace(parts, (load + sizes[path] + _WEIGHT_OF_ANY_FILE, index, paths))
    return Plan(
        chunks=tuple(
            Chunk(
                id=f"part-{index + 1}",
                title=count(len(paths), "file"),
                prompt="Carry out the task in each of the files that you own.",
                owns_files=tuple(map(_naming, sorted(paths))),
            )
            for _, index, paths in sorted(parts, key=lambda part: part[1])
        )
    )


def _naming(path: str) -> str:
    """Git tries a pathspec as a plain name first, so most names can stand as they are."""
    if harmless(path) == path == path.strip() and not re.search(r"[\\\n\t]", path):
        return path
    return re.sub(r"[^\w./-]+", "*", path, flags=re.ASCII)
