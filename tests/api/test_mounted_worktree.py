"""The tools where the worktree is mounted at the checkout's path, as it is in the sandbox."""

import shutil
import subprocess
from dataclasses import fields
from pathlib import Path

import pytest

from cyberined.workspace.workspace import LocalEnvironment
from tests.api.job import Job
from tests.api.server import call


def test_paths_that_commands_print_lead_to_the_worktree(job: Job, tmp_path: Path) -> None:
    checkout = tmp_path / "checkout"
    checkout.mkdir()
    (checkout / "app.py").write_text("the user's own\n")
    mounts = [
        *("bwrap", "--dev-bind", "/", "/", "--bind", str(job.worktree), str(checkout)),
        *("--tmpfs", str(job.worktree), "--chdir", str(checkout), "--"),
    ]
    if not shutil.which("bwrap") or subprocess.run([*mounts, "true"], check=False).returncode:
        pytest.skip("bubblewrap does not work here")

    class MountedEnvironment(LocalEnvironment):
        cwd = checkout

        async def execute(self, argv, **options):
            return await super().execute([*mounts, *argv], **options)

    given = (field.name for field in fields(job.environment) if field.init)
    job.environment = MountedEnvironment(**{name: getattr(job.environment, name) for name in given})

    printed, read, _, listed, found, escaped = job.results_of(
        call("run", command="pwd"),
        call("read", path=f"{checkout}/app.py"),
        call("write", path=f"{checkout}/new.txt", content="a zebra\n"),
        call("list", path=str(checkout)),
        call("search", pattern="zebra"),
        call("read", path=f"{checkout}/../checkout/app.py"),
    )

    assert printed.splitlines()[0] == str(checkout)
    assert "def greet" in read
    assert sorted(listed.split()) == ["app.py", "new.txt"]
    assert found.strip() == "new.txt:1:a zebra"
    assert "the user's own" not in escaped
    assert [path.name for path in checkout.iterdir()] == ["app.py"]
