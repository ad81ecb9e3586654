"""Store runs with a released cyberine, for later ones to open.

    python -m tests.compatibility.make_fixture BIN NAME

BIN is the `bin` directory of a virtualenv with that release: 0.1 is commit 0cf4117, and 0.2 is
commit e6e524c. NAME is a key of `FIXTURES`. This writes NAME.bundle, unless it exists, and
NAME.json, which has what the release's `show --json` says of each run in the bundle.
"""

import json
import os
import shutil
import sys
import tempfile
import time
from pathlib import Path

import tomlkit

from tests.project import Project, chunk, eventually

DIRECTORY = Path(__file__).with_name("format-1")
UNSTABLE = ("format", "reason", "version", "worktrees")
"""Keys whose values a later release may change. They are saved with null for a value."""

CALL = 'echo "$CYBERINE_RUN $0 $CYBERINE_ROLE" >> "$DESK/calls"; '
WORK = 'echo "$0" > "$CYBERINE_RUN$CYBERINE_CHUNK.txt"; echo VERDICT: approve'
WAIT = 'until [ -e "$DESK/go" ]; do sleep 0.05; done; '
ENGINES = {
    "quick": {"command": ["sh", "-c", CALL + WORK, "quick"]},
    "slow": {"command": ["sh", "-c", CALL + WAIT + WORK, "slow"]},
}

# The run's id says what goes wrong. Once the desk has the file `go`, nothing does.
AGENT = """\
run=$CYBERINE_RUN
echo $run $CYBERINE_ROLE $CYBERINE_CHUNK >> "$DESK/calls"
stall() { touch "$DESK/stalled"; sleep 600; }
[ -e "$DESK/go" ] || case "$run $CYBERINE_ROLE $CYBERINE_TURN $CYBERINE_CHUNK" in
"no-changes implement"*) exit 0 ;;
*"failed implement"*) echo No luck.; exit 1 ;;
"risk review"* | "land-given review"*) echo It may be slow.; echo VERDICT: risk; exit ;;
"rejected review"*) echo It is wrong.; echo VERDICT: reject; exit ;;
"ignored implement"*) echo notes > notes.ignored ;;
"conflict mediate"*) exit 1 ;;
"question implement"* | "chunk-question implement"*y) echo QUESTION: Which one?; exit ;;
"in-repair implement 1"*) echo bad > $run.txt; exit ;;
"cancelled "* | "in-job "* | "in-repair "* | "in-tell implement 2"* | "in-review review"*) stall ;;
esac
case $CYBERINE_ROLE in
review) echo VERDICT: approve ;;
mediate) echo both > $run.txt ;;
*) echo "turn ${CYBERINE_TURN:-1}" > $run$CYBERINE_CHUNK.txt; echo Wrote the file. ;;
esac
"""
STALLS = 'touch "$DESK/stalled"; sleep 600'
CHECK = (
    f'[ -e "$DESK/go" ] || if [ -e in-check.txt ]; then {STALLS}; '
    "else [ ! -e red.txt ] && ! grep -qs bad in-repair.txt; fi"
)
SETTINGS = {
    "fleet": ["a"],
    "check": CHECK,
    "roles": {"review": "a"},
    "engines": {"a": {"command": ["sh", "-c", AGENT]}},
}
ARCHIVE = """\
import asyncio, datetime, pathlib
from cyberined.api.maintenance import archive_old_runs
from cyberined.git.repository import Repository

async def main():
    repo = await Repository.discover(pathlib.Path.cwd())
    assert await archive_old_runs(repo, latest=0, recent=datetime.timedelta(0), batch=1)

asyncio.run(main())
"""


def store_first_runs(project):
    """One in each way of resting, and one whose driver died between two jobs' ends."""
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
    kill(project, driver)


def store_swarms(project):
    """Two swarms, an undone run, and one whose driver died during its candidate's check."""
    project.configure(**SETTINGS)
    project.run(plan_for(project, "swarm-landed"), id="swarm-landed")
    project.run(plan_for(project, "swarm-ready"), "--no-land", id="swarm-ready")
    project.run(id="undone")
    project.cli("undo", "undone")
    kill_when_stalled(project, project.start(id="in-check"))


def store_every_state(project):
    """One in each way of resting and of being in progress, and three in the archive."""
    project.commit({".gitignore": "*.ignored\n"})
    project.configure(**SETTINGS)
    project.run(id="archived-landed")
    project.run("--no-land", id="archived-ready")
    project.run(id="archived-failed", code=1)
    done = project.execute("python", "-c", ARCHIVE)
    assert done.returncode == 0, done.stderr

    for name in ("landed", "undone", "no-changes"):
        project.run(id=name)
    project.cli("undo", "undone")
    project.push("refused", "Do the task\n\nCyberine-Mode: sworm")
    project.cli("resume", "refused", code=1)
    project.run(id="failed", code=1)
    project.run("--repairs=0", id="red", code=1)
    project.run("--no-land", id="unasked")
    for name in ("risk", "rejected", "ignored", "question", "land-given"):
        project.run(id=name, code=3)
    project.run("--manual", "--fleet=a,a", id="manual", code=3)
    project.run(plan_for(project, "chunk-question"), id="chunk-question", code=3)

    project.write({"checkout.txt": "in the way\n", "land-given.txt": "in the way\n"})
    project.run(id="checkout", code=3)
    project.cli("land", "land-given", "-m", "A subject of the user's", code=3)
    project.git("clean", "--quiet", "--force")
    project.run("--no-land", id="conflict")
    project.commit({"conflict.txt": "the user's\n"})
    project.cli("land", "conflict", code=3)

    driver = project.start(id="cancelled")
    await_stall(project)
    project.cli("cancel", "cancelled")
    driver.wait()
    for name in ("in-job", "in-repair", "in-review"):
        kill_when_stalled(project, project.start(id=name))
    project.run("--no-land", id="in-tell")
    kill_when_stalled(project, project.spawn("cyberine", "tell", "in-tell", "Once more"))
    driver = project.start("--after=unasked", id="queued")
    eventually(lambda: project.state("queued").get("waiting_for"))
    kill(project, driver)


FIXTURES = {"0.1": store_first_runs, "0.1-swarms": store_swarms, "0.2": store_every_state}


def plan_for(project, run):
    return project.plan(chunk("x", f"{run}x.txt"), chunk("y", f"{run}y.txt", after="x"))


def await_stall(project):
    project.await_file("stalled")
    (project.desk / "stalled").unlink()


def kill(project, driver):
    driver.kill()
    eventually(lambda: not project.processes())


def kill_when_stalled(project, driver):
    await_stall(project)
    kill(project, driver)


def create_repository(project):
    project.git("init", "--quiet", "--initial-branch=main")
    shutil.copy(DIRECTORY / "cyberine-identity", project.path / ".git")


def restore(project, name):
    """Give a blank project the repository that a fixture holds."""
    create_repository(project)
    bundle = str(DIRECTORY / f"{name}.bundle")
    project.git("fetch", "--quiet", "--update-head-ok", bundle, "refs/*:refs/*")
    project.git("reset", "--quiet", "--hard")


def released_project(root, programs):
    project = Project(Path(root), f"{programs}{os.pathsep}{os.defpath}")
    project.starts_afresh = True
    return project


def save_bundle(project, name):
    create_repository(project)
    try:
        FIXTURES[name](project)
    finally:
        project.end_processes()
    project.git("bundle", "create", str(DIRECTORY / f"{name}.bundle"), "--glob=refs/*")
    time.sleep(10)  # for that long, a queued run that has no driver is not shown as stalled


def save_reports(project, name):
    restore(project, name)
    lines = []
    for run in sorted(row["id"] for row in project.json("status", "--all")):
        shown = project.json("show", run)
        shown |= dict.fromkeys(shown.keys() & UNSTABLE)
        lines.append(f'"{run}":{json.dumps(shown, separators=(",", ":"))}')
    (DIRECTORY / f"{name}.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")


def main(programs, name):
    if not (DIRECTORY / f"{name}.bundle").exists():
        with tempfile.TemporaryDirectory() as root:
            save_bundle(released_project(root, programs), name)
    with tempfile.TemporaryDirectory() as root:
        save_reports(released_project(root, programs), name)


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve(), sys.argv[2])
