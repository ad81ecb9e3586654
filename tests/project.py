"""A user's repository in a home of its own, with shell scripts for agents."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import time
import tomllib
from contextlib import suppress
from pathlib import Path

import psutil
import pytest
import tomlkit

from tests.forked import CAN_FORK, PROGRAMS, Forked, run_forked

ROOT = Path(__file__).parents[1]
NODE_TOOLS = ROOT / "tests/tools/node_modules"
APPROVE = "echo VERDICT: approve"
IN_A_LANDING = '[ "${GIT_INDEX_FILE##*/}" = cyberine-index ]'
"""A shell test, for a filter that is to stall only while the user's checkout is updated."""
_TIMEOUT_SECONDS = 120
# Each commit and push would else start one more git, which finds nothing to do.
_GIT_CONFIG = """\
[maintenance]
auto = false
[receive]
autogc = false
[user]
name = Tester
email = tester@example.com
"""


def tool(name):
    """A program that .ci/run installs, or else the machine's."""
    return shutil.which(name, path=f"{ROOT / '.tools/bin'}{os.pathsep}{os.environ['PATH']}")


def need(name):
    return tool(name) or pytest.skip(f"{name} is not installed")


def eventually(condition, what="the condition"):
    began_at = time.monotonic()
    while True:
        asked_at = time.monotonic()
        if found := condition():
            return found
        now = time.monotonic()
        assert now - began_at < _TIMEOUT_SECONDS, f"{what} never held"
        # A condition that starts a program must not take the processor from what it waits for.
        time.sleep(min(0.03 + 6 * (now - asked_at) + (now - began_at) / 10, 1))


def chunk(name, *owns, after=()):
    owned = list(owns or [f"{name}.txt"])
    return {
        "id": name,
        "title": f"Do {name}",
        "prompt": f"Write {name}.",
        "ownsFiles": owned,
        "dependsOn": list(after),
    }


def picks(word):
    """A judge that picks the candidate whose diff has the word."""
    letter = (
        f"$(awk '/^## Candidate /{{c=$3}} /^[+].*{word}/{{print c; exit}}' "
        '"$CYBERINE_PROMPT_FILE")'
    )
    topics = (
        '"consensus": "alike", "disagreement": "little", "unique": "one", "blind_spots": "none"'
    )
    return f"""printf 'I think so:\\n```json\\n{{"winner": "%s", {topics}}}\\n```\\n' "{letter}" """


def rules(word, ruling):
    """A judge that picks the candidate with the word, and rules alike on the first dispute."""
    rulings = json.dumps([{"dispute": 1, "ruling": ruling}])
    return f"""{picks(word)} | sed 's/^{{/{{"rulings": {rulings}, /'"""


class Project:
    starts_afresh = False
    """Whether `cli` and `spawn` start the installed program, and do not fork."""
    joins = None
    """The id of a process, in whose namespaces the forked programs run."""

    def __init__(self, root, programs):
        self.root, self.home = root, root / "home"
        self.path = root / "my repo"
        self.desk = root / "desk"
        """Where agents may leave word, even from the sandbox. They know it as $DESK."""
        for directory in (self.home, self.path, self.desk):
            directory.mkdir()
        (self.home / ".gitconfig").write_text(_GIT_CONFIG)
        self.env = {
            "HOME": str(self.home),
            "PATH": programs,
            "LANG": "C.UTF-8",
            "GIT_CONFIG_NOSYSTEM": "1",
            "DESK": str(self.desk),
            # Or each start of cyberine searches the metadata of all the tests' packages.
            "PYDANTIC_DISABLE_PLUGINS": "1",
        }
        self.user = {"writable": [str(self.desk)], "engines": {}}
        self.configure_user()

    # Setting the scene

    def configure_user(self, **settings):
        self.user |= settings
        path = self.home / ".config/cyberine/cyberine.toml"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(tomlkit.dumps(self.user))

    def configure(self, **settings):
        self.commit({"cyberine.toml": tomlkit.dumps(settings)})

    def engine(self, name, implement="true", *, settles_on="exit", **roles):
        """Define an engine by what it does in each role. `await FILE` waits for the desk."""
        roles = {"implement": implement, "review": APPROVE, **roles}
        script = self.root / f"{name}.sh"
        script.write_text(
            f'call="{name} $CYBERINE_ROLE${{CYBERINE_CHUNK:+ $CYBERINE_CHUNK}}"\n'
            'cat >"$DESK/prompt $call"; echo "$call" >>"$DESK/calls"\n'
            'await() { until [ -e "$DESK/$1" ]; do sleep 0.05; done; }\n'
            'case "$CYBERINE_ROLE" in\n'
            + "".join(f"{role})\n{body}\n;;\n" for role, body in roles.items())
            + "*) exit 1 ;;\nesac\n"
        )
        self.user["engines"][name] = {"command": ["sh", str(script)], "settles_on": settles_on}
        self.configure_user()

    def plan(self, *chunks, contract=""):
        path = self.root / "plan.json"
        path.write_text(json.dumps({"sharedContract": contract, "chunks": chunks}))
        return f"--plan={path}"

    def write(self, files, where=None):
        for name, content in files.items():
            path = (where or self.path) / name
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(content if isinstance(content, bytes) else content.encode())
            if content[:2] == "#!":
                path.chmod(0o755)

    def commit(self, files, message="A change of the user's"):
        self.write(files)
        self.git("add", "--", *files)
        self.git("commit", "--quiet", "--allow-empty", "--no-verify", "-m", message, "--", *files)
        return self.git("rev-parse", "HEAD")

    def add_program(self, name, script):
        """Put a script first on PATH."""
        self.write({name: script}, self.root / "programs")
        self.env["PATH"] = f"{self.root / 'programs'}:{self.env['PATH']}"

    def signal(self, name):
        (self.desk / name).touch()

    # Acting

    def execute(self, *argv, cwd=None, env=None, stdin=""):
        return subprocess.run(
            argv,
            cwd=cwd or self.path,
            env=self.env | (env or {}),
            input=stdin,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=200,
        )

    def git(self, *args, **how):
        done = self.execute("git", *args, **how)
        assert done.returncode == 0, done.stderr
        return done.stdout.removesuffix("\n")

    def _may_fork(self, env):
        sets_python = any(name.startswith("PYTHON") for name in env)
        return CAN_FORK and not (self.starts_afresh or sets_python)

    def cli(self, *args, code=0, cwd=None, env=None, stdin="", joins=None):
        argv, env = ("cyberine", *args), self.env | (env or {})
        if joins or self._may_fork(env):
            done = run_forked(argv, cwd or self.path, env, stdin, 200, joins or self.joins)
        else:
            done = self.execute(*argv, cwd=cwd, env=env, stdin=stdin)
        assert "Traceback" not in done.stderr, done.stderr
        assert code is None or done.returncode == code, done.stdout + done.stderr
        return done

    def json(self, *args, **how):
        return json.loads(self.cli(*args, "--json", **how).stdout)

    def run(self, *flags, task="Do the task", id="r", **how):
        return self.json("run", task, f"--id={id}", *flags, **how)

    def spawn(self, *argv, cwd=None, env=None, joins=None):
        cwd, env = cwd or self.path, self.env | (env or {})
        output = self.root / f"output-{len(list(self.root.glob('output-*')))}"
        with output.open("ab") as sink, Path(os.devnull).open() as nothing:
            if joins or (argv[0] in PROGRAMS and self._may_fork(env)):
                streams = [file.fileno() for file in (nothing, sink, sink)]
                process = Forked(argv, cwd, env, streams, joins=joins or self.joins)
            else:
                streams = {"stdin": nothing, "stdout": sink, "stderr": sink}
                process = subprocess.Popen(argv, cwd=cwd, env=env, **streams)
        process.output = output
        return process

    def start(self, *flags, id="r"):
        return self.spawn("cyberine", "run", "Do the task", f"--id={id}", *flags)

    def daemon(self, *repositories):
        daemon = self.spawn("cyberined", *(repositories or [self.path]))
        eventually(lambda: "serving" in daemon.output.read_text(), "the daemon's start")
        return daemon

    def request(self, message, **how):
        return self.git("commit-tree", "-p", "HEAD", "HEAD^{tree}", stdin=message, **how)

    def push(self, name, message="Do the task", to=".", **how):
        commit = self.request(message, **how)
        self.git("push", "--quiet", "--force", to, f"{commit}:refs/cyberine/requests/{name}", **how)
        return commit

    # Looking

    def calls(self, containing=""):
        path = self.desk / "calls"
        return [
            call
            for call in (path.read_text().splitlines() if path.exists() else [])
            if containing in call
        ]

    def prompt(self, call):
        return (self.desk / f"prompt {call}").read_text()

    def await_file(self, name):
        eventually((self.desk / name).exists, name)

    def read(self, path, revision="main"):
        done = self.execute("git", "show", f"{revision}:{path}")
        return done.stdout if done.returncode == 0 else None

    def tip(self, revision="main"):
        return self.git("rev-parse", revision)

    def refs(self, prefix):
        return self.git("for-each-ref", "--format=%(refname)", prefix).split()

    def kept(self, path, run="r"):
        """Every version of the file under the run's results."""
        versions = (self.read(path, ref) for ref in self.refs(f"refs/cyberine/results/{run}/"))
        return {version for version in versions if version is not None}

    def kept_on_disk(self, path, run="r"):
        """Every version of the file that is kept outside git."""
        directories = self.home.glob(f".local/state/cyberine/*/kept/{run}/*")
        return [one / path for one in directories if os.path.lexists(one / path)]

    def objects(self):
        """The content of every git object, reachable or not."""
        return self.git("cat-file", "--batch-all-objects", "--batch")

    def landings(self, revision="main"):
        trailers = "--format=%(trailers:key=Cyberine-Run,valueonly)"
        return self.git("log", "--reverse", trailers, revision).split()

    def state(self, run="r"):
        text = self.read("run.json", f"refs/cyberine/runs/{run}")
        return json.loads(text) if text else {"state": None}

    def rested(self, run="r"):
        active = (None, "queued", "planning", "running", "judging")
        eventually(lambda: self.state(run)["state"] not in active, f"the end of {run}")
        return self.state(run)

    def note(self, kind, commit):
        return tomllib.loads(self.git("notes", f"--ref=cyberine/{kind}", "show", commit))

    def verdict(self, run="r"):
        return self.note("verdicts", f"refs/cyberine/claims/{run}")

    def processes(self, word=""):
        """The living processes that descend from this test, known by their environment."""
        found = []
        for process in psutil.process_iter():
            with suppress(psutil.Error):
                if self._owns(process) and word in shlex.join(process.cmdline()):
                    found.append(process)
        return found

    def _owns(self, process):
        environment = process.environ()
        # /proc shows neither of these for a process that is in the middle of an exec.
        if not (environment or process.cmdline()):
            return Path(process.cwd()).is_relative_to(self.root)
        return (environment or process.environ()).get("DESK") == str(self.desk)

    def end_processes(self):
        def none_is_left():
            for process in (living := self.processes()):
                with suppress(psutil.Error):
                    process.kill()
            return not living

        # A process may start another between its listing and its end.
        eventually(none_is_left, "the end of the test's processes")

    def needs_node_tools(self):
        """Put node, npm and the programs of tests/tools on PATH."""
        if not NODE_TOOLS.is_dir():
            pytest.skip("run `npm install` in tests/tools")
        (directory := self.root / "node").mkdir()
        for name in ("node", "npm", "npx"):
            (directory / name).symlink_to(Path(need(name)).resolve())
        self.env["PATH"] = f"{NODE_TOOLS / '.bin'}:{directory}:{self.env['PATH']}"
        self.env |= {"npm_config_offline": "true", "npm_config_update_notifier": "false"}

    def needs_sandbox(self, *, real_pasta=True):
        if (
            sys.platform != "linux"
            or self.execute(
                need("bwrap"), "--ro-bind", "/", "/", "--unshare-pid", "true"
            ).returncode
        ):
            pytest.skip("bubblewrap does not work here")
        self.configure_user(sandbox="required")
        self.env["USE_REAL_PASTA"] = "1" if real_pasta else ""

    def needs_recent_git(self):
        git = need("git")
        version = tuple(map(int, re.findall(r"\d+", self.execute(git, "version").stdout)[:2]))
        if version < (2, 45):
            pytest.skip("reftable needs git 2.45")
        self.add_program("git", f'#!/bin/sh\nexec "{git}" "$@"\n')
