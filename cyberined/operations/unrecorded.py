"""Telling the user how a run ended when that cannot be written down, as on a full disk."""

from collections.abc import Iterator
from contextlib import contextmanager

from cyberined.errors import CyberineError
from cyberined.git.checkout import interrupted_moves
from cyberined.model.decision import Ending
from cyberined.runs.journal import Journal
from cyberined.system.disk import full_disk


@contextmanager
def reporting_if_unrecorded(journal: Journal, ending: Ending) -> Iterator[None]:
    """An error in recording the ending must not hide the ending itself."""
    try:
        yield
    except (CyberineError, OSError) as error:
        repo, run = journal.repo, journal.run
        cause = full_disk(repo.git_dir, repo.state_dir) or str(error)
        said = ending.reason.rstrip(".")
        if ending.state == "failed" and repo.checkout and not interrupted_moves(repo):
            said += ". Your checkout is unchanged"
        raise CyberineError(
            f"run {run.id}: {said}. This could not be recorded: {cause}",
            hint=f"Fix that, then run `cyberine resume {run.id}`.",
        ) from None
