"""The repository, the agents and the check of a fault test."""

import copy
import re
import shutil
import sys
from pathlib import Path
from typing import NamedTuple

from cyberined.model.engine import CLIS
from tests.project import IN_A_LANDING, ROOT, Project, tool

HERE = Path(__file__).parent
_TOOLS = ("bwrap", "redis-server", "redis-cli")
ENGINES = ("first", "second", "careless")
# Setting its title would overwrite the variable by which victims are known.
_REDIS = (
    'echo "$CYBERINE_JOB" >>"$DESK/began"; exec redis-server --set-proc-title no '
    "--save '' --bind 127.0.0.1 --port $CYBERINE_PORT_REDIS"
)


class Entry(NamedTuple):
    """A line of the ledger that the agents keep."""

    deed: str
    token: str
    run: str
    role: str
    job: str


def rival_of(run):
    """The run that wants the same port, so that only one of the two can land."""
    number = int(run.removeprefix("r"))
    return {3: f"r{number + 1}", 4: f"r{number - 1}"}.get(number % 5)


def squashes(run):
    return _number_of(run) % 2 == 1


def is_turned_down(item):
    """The second item of two backlogs in three is held as a risk. The user lands one of those."""
    return "x2-" in item and _number_of(item) % 3 == 1


def _number_of(run):
    """Of a run, or of an item's backlog."""
    return int(re.search(r"\d+", run)[0])


class Scene(Project):
    def __init__(self, root, *, sandbox, ref_format):
        super().__init__(root, _programs(root / "bin"))
        self.target = self
        """The repository in which runs land."""
        (root / "tmp").mkdir()
        self.env |= {"PYTHONPATH": str(ROOT), "TMPDIR": str(root / "tmp")}
        for script in ("agent.sh", "check.sh", "teardown.sh"):
            shutil.copy(HERE / script, self.desk)
        engines = {name: {"command": ["sh", f"{self.desk}/agent.sh", name]} for name in ENGINES}
        self.configure_user(sandbox=sandbox, engines=engines)
        init = ("init", "--quiet", "--initial-branch=main")
        self.git(*init, env={"GIT_DEFAULT_REF_FORMAT": ref_format})
        # A gc in the background would hold locks that the audit takes for cyberine's.
        self.git("config", "gc.auto", "0")
        self.git("config", "maintenance.auto", "false")
        # As LFS would, this keeps the checkout's update half done for long enough to be hit.
        self.git("config", "filter.slow.smudge", f"if {IN_A_LANDING}; then sleep 0.04; fi; cat")
        self.commit({".gitattributes": "4 filter=slow\n"})
        self.commit({".gitignore": "*.ignored\n", "common/0.txt": "0\n", "common/1.txt": "1\n"})
        self.configure(
            check='sh "$DESK/check.sh"',
            teardown='sh "$DESK/teardown.sh"',
            services={"redis": {"command": _REDIS, "port": "any", "timeout": "10s"}},
            env={"REDIS_URL": "redis://127.0.0.1:$CYBERINE_PORT_REDIS"},
            fleet=list(ENGINES),
            swarm={"fleet": list(ENGINES[:2])},
            roles={"synthesize": "first", "plan": "second", "review": "second"},
        )

    def follow_upstream(self):
        """Make `target` a bare repository that this one follows, through a link that can go."""
        self.target = copy.copy(self)
        self.target.path, self.link = self.root / "origin.git", self.root / "link.git"
        self.git("clone", "--quiet", "--bare", ".", self.target.path)
        for key, value in (("core.logAllRefUpdates", "true"), ("receive.autogc", "false")):
            self.target.git("config", key, value)
        # These keep a push under way for long enough to be hit, before and after the ref moves.
        pause = "#!/bin/sh\nsleep 0.04\n"
        self.target.write({"hooks/pre-receive": pause, "hooks/post-receive": pause})
        self.link.symlink_to(self.target.path)
        self.git("remote", "add", "origin", self.link)
        self.git("config", "cyberine.upstream", "origin")

    def execute(self, *argv, env=None, **how):
        """The user's own commands go without the variable by which victims are known."""
        return super().execute(*argv, env={"DESK": "", **(env or {})}, **how)

    def lines(self, name):
        path = self.desk / name
        return path.read_text().splitlines() if path.exists() else []

    def items_of(self, backlog):
        return [ref.rpartition("/")[2] for ref in self.refs(f"refs/cyberine/runs/{backlog}x*")]

    def ledger(self):
        return [Entry(*line.split()) for line in self.lines("ledger")]


def _programs(directory):
    """A PATH with this machine's programs, but none of its agents."""
    directory.mkdir()
    found = {path.name: path for place in ("/bin", "/usr/bin") for path in Path(place).iterdir()}
    found |= {"git": shutil.which("git"), **{name: tool(name) for name in _TOOLS}}
    for name, path in found.items():
        if path and name not in CLIS:
            (directory / name).symlink_to(path)
    return f"{Path(sys.executable).parent}:{directory}"
