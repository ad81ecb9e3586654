import os
import subprocess
from collections.abc import Iterator
from pathlib import Path

import pytest

from cyberined.redaction import Secrets
from cyberined.system.log import open_log
from cyberined.workspace.workspace import LocalEnvironment
from tests.api.job import KEY, Job, job_on
from tests.api.server import ChatServer


@pytest.fixture
def job(tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> Iterator[Job]:
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)
    home, worktree, scratch = tmp_path / "home", tmp_path / "worktree", tmp_path / "scratch"
    for directory in (home, worktree, scratch):
        directory.mkdir()
    env = {"PATH": os.environ["PATH"], "HOME": str(home), "GIT_CONFIG_NOSYSTEM": "1"}
    (worktree / "app.py").write_text("def greet():\n    return 'hello'\n")
    for command in (["init", "--quiet", "--template="], ["add", "app.py"]):
        subprocess.run(["git", *command], cwd=worktree, env=env, check=True)
    # The log is told no secret, so that it shows whatever the engine lets slip.
    with (
        ChatServer() as server,
        open_log(tmp_path / "job.log", Secrets(), has_conversation=True) as log,
    ):
        yield job_on(LocalEnvironment(worktree, scratch, env, {"LOCAL_KEY": KEY}, log, 60), server)
