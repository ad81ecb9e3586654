"""A real Temporal server, a git server, and workers that can see nothing of one another."""

import socket
import subprocess
from contextlib import suppress

import tomlkit

from tests.project import eventually, need


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def _listens(port):
    with suppress(OSError), socket.create_connection(("127.0.0.1", port)):
        return True


class Worker:
    def __init__(self, cluster, name):
        self.cluster, self.name = cluster, name
        self.home = cluster.machines / name
        self.home.mkdir()
        self.settings, self.env = {}, {}

    def start(self):
        """Start in a mount namespace that hides the driver's and the other workers' files."""
        project = self.cluster.project
        settings = {"writable": [str(project.desk)], "temporal": project.user["temporal"]}
        project.write(
            {".config/cyberine/cyberine.toml": tomlkit.dumps(settings | self.settings)}, self.home
        )
        hidden = (project.path, project.home, self.cluster.machines)
        isolation = [need("bwrap"), "--dev-bind", "/", "/"]
        isolation += [word for directory in hidden for word in ("--tmpfs", directory)]
        isolation += ["--bind", self.home, self.home]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        with subprocess.Popen([*isolation, "sh", "-c", "echo $$; exec cat"], **pipes) as holder:
            self.process = project.spawn(
                *("cyberine", "worker", f"--name={self.name}"),
                cwd=self.home,
                env={"HOME": self.home, "WORKER": self.name} | self.env,
                joins=int(holder.stdout.readline()),
            )
        return self

    def ready(self):
        eventually(lambda: "is serving" in self.output or self.process.poll() is not None)
        assert "is serving" in self.output, self.output
        return self

    @property
    def output(self):
        return self.process.output.read_text()

    def end(self, number):
        self.process.send_signal(number)
        return self.process.wait(60)


class Cluster:
    def __init__(self, project):
        self.project = project
        self.machines = project.root / "machines"
        self.remote = self.machines / "hub" / "app.git"
        self.remote.mkdir(parents=True)
        project.git("init", "--quiet", "--bare", str(self.remote))
        self.port, git_port = free_port(), free_port()
        project.spawn(
            *("git", "daemon", "--listen=127.0.0.1", f"--port={git_port}", "--export-all"),
            *("--enable=receive-pack", f"--base-path={self.remote.parent}"),
        )
        eventually(lambda: _listens(git_port), "git's start")
        self.configure(
            address=f"127.0.0.1:{self.port}", remote=f"git://127.0.0.1:{git_port}/app.git"
        )
        self.workers = {}

    def configure(self, **settings):
        self.project.configure_user(temporal=self.project.user.get("temporal", {}) | settings)

    def start_server(self, *, on_disk=False):
        database = ("--db-filename", self.machines / "hub" / "temporal.db") if on_disk else ()
        self.server = self.project.spawn(
            *(need("temporal"), "server", "start-dev", "--headless", "--ip=127.0.0.1"),
            *(f"--port={self.port}", *database),
            env={"GOGC": "400", "GOMAXPROCS": "1"},  # which spare a third of its processor time
        )
        eventually(lambda: "Server:" in self.server.output.read_text(), "Temporal's start")

    def kill_server(self):
        self.server.kill()
        self.server.wait()

    def worker(self, name, *, agents=8, env=None, **settings):
        worker = self.workers[name] = Worker(self, name)
        worker.settings, worker.env = {"limits": {"agents": agents}} | settings, env or {}
        return worker.start()

    def two_workers(self, **options):
        return [
            worker.ready() for worker in [self.worker(name, **options) for name in ("w1", "w2")]
        ]

    def temporal(self, *args):
        argv = [need("temporal"), *args, f"--address=127.0.0.1:{self.port}"]
        return subprocess.check_output(argv, env=self.project.env, text=True)

    def refs(self):
        """Return the remote's refs, except the one that holds the history."""
        refs = self.project.git("for-each-ref", "--format=%(refname)", cwd=self.remote).split()
        return [ref for ref in refs if "--" in ref]

    def running_steps(self):
        runs = self.project.json("agents")["runs"]
        return {one["name"]: one for run in runs for one in run["agents"]}

    def busy_with(self, name):
        """Return the worker that is running the step, once the driver knows it."""
        return self.workers[eventually(lambda: self.running_steps().get(name), name)["worker"]]

    def end(self):
        for worker in self.workers.values():
            assert "Traceback" not in worker.output, worker.output
