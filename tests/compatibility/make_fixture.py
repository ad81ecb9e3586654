"""Store runs with a released cyberine, for later ones to open.

    python -m tests.compatibility.make_fixture BIN DESTINATION

BIN is the directory of that release's `cyberine`. Format 1 is commit 0cf4117.
"""

import os
import shutil
import sys
import tempfile
from pathlib import Path

import tomlkit

from tests.project import Project, eventually

CALL = 'echo "$CYBERINE_RUN $0 $CYBERINE_ROLE" >> "$DESK/calls"; '
WORK = 'echo "$0" > "$CYBERINE_RUN$CYBERINE_CHUNK.txt"; echo VERDICT: approve'
WAIT = 'until [ -e "$DESK/go" ]; do sleep 0.05; done; '
ENGINES = {
    "quick": {"command": ["sh", "-c", CALL + WORK, "quick"]},
    "slow": {"command": ["sh", "-c", CALL + WAIT + WORK, "slow"]},
}


def store_runs(project):
    """One in each way of resting, and one whose driver died between two jobs' ends."""
    project.git("init", "--quiet", "--initial-branch=main")
    settings = {"fleet": ["quick"], "check": "test ! -e $DESK/broken", "engines": ENGINES}
    project.commit({"cyberine.toml": tomlkit.dumps(settings)})
    project.run(id="landed")
    project.write({"held.txt": "in the way\n"})
    project.run(id="held", code=3)
    (project.path / "held.txt").unlink()
    project.run("--manual", "--fleet=quick,quick", id="manual", code=3)
    project.signal("broken")
    project.run(id="failed", code=1)
    (project.desk / "broken").unlink()
    driver = project.start("--fleet=quick,slow", id="interrupted")
    eventually(lambda: "candidate quick: passed" in driver.output.read_text())
    driver.kill()
    eventually(lambda: not project.processes())


def main(programs, destination):
    with tempfile.TemporaryDirectory() as root:
        project = Project(Path(root), f"{programs}{os.pathsep}{os.defpath}")
        store_runs(project)
        project.git("bundle", "create", str(destination / "repository.bundle"), "--glob=refs/*")
        shutil.copy(project.path / ".git/cyberine-identity", destination)


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve(), Path(sys.argv[2]).resolve())
