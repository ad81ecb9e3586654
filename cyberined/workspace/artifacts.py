"""Storing what a job has left in `$CYBERINE_ARTIFACTS`, as a commit under the run's results.

The ref takes the files to workers, clones and the archive, and `gc` removes it with the run.
"""

import os
import stat
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path, PurePosixPath

from cyberined.git.secret_scan import is_key_file, is_key_store
from cyberined.git.store import with_files
from cyberined.model.artifacts import (
    ARTIFACTS_SUFFIX,
    MAX_ARTIFACT_BYTES,
    MAX_ARTIFACTS,
    Artifact,
    StepArtifacts,
    plain_path,
)
from cyberined.model.names import RunId
from cyberined.redaction import Secrets
from cyberined.system.files import read_untrusted
from cyberined.system.tasks import in_thread
from cyberined.workspace.collect import pin
from cyberined.workspace.pool import Slot

_MAX_DEPTH = 8
_OVER_THE_LIMIT = f"over the limit of {MAX_ARTIFACTS} files and {MAX_ARTIFACT_BYTES >> 20} MiB"


async def keep_artifacts(
    slot: Slot, owner: RunId, step: str, secrets: Secrets
) -> StepArtifacts | None:
    """Store the artifacts of the step that ran in the slot. Return None if it left none."""
    contents, left_out = await in_thread(read_artifacts, slot.artifacts, secrets)
    if not contents:
        return StepArtifacts(left_out=tuple(left_out)) if left_out else None
    store = slot.repo.store
    blobs = {path: await store.write_blob(content) for path, content in contents.items()}
    tree = await with_files(store, None, blobs)
    commit = await store.write_commit(tree, [], f"The artifacts of {step}\n")
    await pin(slot.repo, owner, step + ARTIFACTS_SUFFIX, commit)
    files = (
        Artifact(step=step, path=path, commit=commit, size=len(content))
        for path, content in contents.items()
    )
    return StepArtifacts(files=tuple(files), left_out=tuple(left_out))


def read_artifacts(top: Path, secrets: Secrets) -> tuple[dict[str, bytes], list[str]]:
    """Return the redacted files by their plain paths, and list those left out, with why."""
    contents, left_out, room = dict[str, bytes](), list[str](), MAX_ARTIFACT_BYTES
    for found, directory, status in islice(_entries(top), 2 * MAX_ARTIFACTS):
        path, content = plain_path(secrets.redact_text(found)), b""
        if not stat.S_ISREG(status.st_mode):
            reason = "too deep" if stat.S_ISDIR(status.st_mode) else "not a regular file"
        elif status.st_size > room or len(contents) == MAX_ARTIFACTS:
            reason = _OVER_THE_LIMIT
        elif any(_collide(path, other) for other in contents):
            reason = "another has that name"
        else:
            content = read_untrusted(Path(Path(found).name), room, dir_fd=directory)
            has_keys = is_key_file(found) or is_key_store(found, content)
            reason = "may hold keys" if has_keys else ""
            reason = "cannot be read" if status.st_size and not content else reason
        if reason:
            left_out.append(f"{path} ({reason})")
        else:
            contents[path], room = secrets.redact(content), room - len(content)
    return contents, left_out


def _entries(top: Path) -> Iterator[tuple[str, int, os.stat_result]]:
    """Yield the path of each entry that is not descended into, with its open directory.

    A job's services still run, and could swap a directory for a link. `fwalk` never follows one.
    """
    with suppress(OSError):  # the job has removed the directory
        for parent, directories, files, directory in os.fwalk(top):
            place, names = Path(parent).relative_to(top), sorted([*directories, *files])
            directories.clear()
            for name in names:
                with suppress(OSError):
                    status = os.stat(name, dir_fd=directory, follow_symlinks=False)
                    if stat.S_ISDIR(status.st_mode) and len(place.parts) < _MAX_DEPTH:
                        directories.append(name)
                    else:
                        yield str(place / name), directory, status


def _collide(one: str, other: str) -> bool:
    """Say whether two files cannot both exist, on a file system that ignores case."""
    first, second = PurePosixPath(one.casefold()), PurePosixPath(other.casefold())
    return first.is_relative_to(second) or second.is_relative_to(first)
