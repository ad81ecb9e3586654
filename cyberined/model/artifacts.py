"""The files that jobs and checks leave as evidence. They are kept with the run, and never land."""

from cyberined.model.base import FrozenModel
from cyberined.model.names import Oid, plain_file_name

ARTIFACTS_VARIABLE = "CYBERINE_ARTIFACTS"
ARTIFACTS_DIRECTORY = "artifacts"
"""The name of their directory within a job's scratch directory, where every engine may write."""
ARTIFACTS_SUFFIX = "-artifacts"
"""Ends the name of the ref under `results/` that has a step's artifacts."""
MAX_ARTIFACTS, MAX_ARTIFACT_BYTES = 100, 25 * 2**20
"""The limits for one job or check, over all its files."""


def plain_path(path: str) -> str:
    """Make a path that prints as it is, stays in its directory, and has no `.git` in it.

    All else is kept, as the files of a report refer to each other by name.
    """
    printable = "".join(one if one.isprintable() and one not in "\\:~`" else "_" for one in path)
    names = printable.split("/")
    return "/".join(f"_{one}" if one.lower().rstrip(". ") in ("", ".git") else one for one in names)


class Artifact(FrozenModel):
    step: str
    """The name of the job or the check that left it."""
    path: str
    commit: Oid
    """The commit that has the file at `path`."""
    size: int

    @property
    def name(self) -> str:
        """A name that is unique in the run. It is safe as a path, whoever recorded it."""
        return f"{plain_file_name(self.step)}/{plain_path(self.path)}"


class StepArtifacts(FrozenModel):
    files: tuple[Artifact, ...] = ()
    left_out: tuple[str, ...] = ()
    """The files that are not kept, each with the reason."""
