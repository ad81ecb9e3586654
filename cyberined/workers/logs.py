"""Where a run's logs lie."""

from pathlib import Path

from cyberined.git.repository import Repository
from cyberined.model.base import now
from cyberined.model.ids import RunId
from cyberined.model.names import escaped


def log_folder(repo: Repository, run: RunId) -> Path:
    return repo.state_dir / "logs" / run


def new_log_path(repo: Repository, run: RunId, step: str) -> Path:
    """Named so that logs sort by their start, and a step that runs again keeps its earlier log."""
    return log_folder(repo, run) / f"{now():%Y%m%dT%H%M%S%f}-{escaped(step)}.log"
