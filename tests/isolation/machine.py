"""A user's machine as a network namespace, so that tests may use any port and see no real server.

A second namespace stands for the internet, and is the machine's default gateway.
"""

import os
import shlex
import subprocess
import sys
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pytest

from tests.project import eventually, need, tool

OUTSIDE = "198.51.100.7"
MACHINE = "192.0.2.2"
AS_USER = ("unshare", "--map-user=1000", "--map-group=1000")

_WIRING = f"""
ip link set lo up
ip link add eth0 type veth peer name eth0 netns $1
ip address add {MACHINE}/24 dev eth0
ip link set eth0 up
ip route add default via 192.0.2.1
nsenter --net --target=$1 sh -ec '
ip link set lo up; ip address add {OUTSIDE}/32 dev lo
ip address add 192.0.2.1/24 dev eth0; ip link set eth0 up'
mount -t tmpfs run /run
"""


class Machine:
    def __init__(self, project, stack):
        self.project, self._stack = project, stack
        self._holder = self._hold("unshare", "--map-root-user", "--net", "--mount")
        self.entering = [
            "nsenter",
            f"--target={self._holder}",
            "-U",
            "-n",
            "-m",
            "--preserve-credentials",
        ]
        outside = self._hold(*self.entering, "unshare", "--net")
        self.in_outside = ["nsenter", f"--target={outside}", "-U", "-n", "--preserve-credentials"]
        subprocess.run([*self.entering, "sh", "-ec", _WIRING, "sh", str(outside)], check=True)

    def _hold(self, *prefix):
        argv = [*prefix, "sh", "-c", "echo; exec cat"]
        holder = subprocess.Popen(argv, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        self._stack.enter_context(holder).stdout.readline()
        return holder.pid

    def host_cyberine(self, *, as_root):
        """Make every later `cyberine` of the project run on this machine."""
        program = Path(sys.executable).with_name("cyberine")
        words = [*self.entering, *([] if as_root else AS_USER)]
        script = f'exec {shlex.join(words)} sh -c \'cd "$0" && exec "$@"\' "$PWD" {program} "$@"'
        self.project.add_program("cyberine", f"#!/bin/sh\n{script}\n")
        self.project.joins = self._hold(*words)

    def sh(self, script, *, as_root=False):
        done = self.project.execute(
            *self.entering, *([] if as_root else AS_USER), "sh", "-ec", script
        )
        assert done.returncode == 0, done.stderr
        return done.stdout.strip()

    def serve(self, script, port, *, outside=False, as_root=False):
        """Start a server of the user's, or one on the internet. It is no process of the test's."""
        prefix = self.in_outside if outside else [*self.entering, *([] if as_root else AS_USER)]
        env = {name: value for name, value in self.project.env.items() if name != "DESK"}
        server = subprocess.Popen(
            [*prefix, "sh", "-ec", script], env=env, stderr=subprocess.DEVNULL
        )
        self._stack.enter_context(server)
        self._stack.callback(server.terminate)
        tables = [Path(f"/proc/{server.pid}/net/{name}") for name in ("tcp", "udp")]
        own = Path("/proc/self/ns/net").readlink()

        def is_open():
            assert server.poll() is None, f"{script} has ended"
            has_entered = Path(f"/proc/{server.pid}/ns/net").readlink() != own
            return has_entered and any(f":{port:04X} 0" in one.read_text() for one in tables)

        eventually(is_open, f"port {port}")

    def serve_text(self, text, port, address="127.0.0.1", **how):
        """Start a web server whose /page has the text."""
        self.project.write(
            {"page": text}, directory := self.project.root / f"site-{address}-{port}"
        )
        command = f"{sys.executable} -m http.server -b {address} -d {directory} {port}"
        self.serve(f"exec {command}", port, **how)


@contextmanager
def open_machine(project):
    project.needs_sandbox()
    for name in ("pasta", "ip", "nsenter"):
        add_to_path(project, need(name))
    if not os.access("/dev/net/tun", os.R_OK | os.W_OK):
        pytest.skip("pasta needs /dev/net/tun")
    with ExitStack() as stack:
        yield Machine(project, stack)


def add_to_path(project, program):
    project.add_program(Path(program).name, f'#!/bin/sh\nexec {program} "$@"\n')


def needs_databases(project):
    """Put the programs of PostgreSQL and Redis on PATH. Debian keeps the former elsewhere."""
    postgres = tool("initdb") or max(Path("/usr/lib/postgresql").glob("*/bin/initdb"), default=None)
    if not postgres:
        pytest.skip("PostgreSQL is not installed")
    for name in ("initdb", "postgres", "pg_isready", "psql"):
        add_to_path(project, Path(postgres).resolve().with_name(name))
    for name in ("redis-server", "redis-cli"):
        add_to_path(project, need(name))


def get(url):
    """Return a shell command that prints a page, and names no port if it fails."""
    code = f"import urllib.request as r; print(r.urlopen('{url}', timeout=60).read().decode())"
    return f"{sys.executable} -c {shlex.quote(code)}"
