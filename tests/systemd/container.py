"""Booting the image with systemd as PID 1, in namespaces and a cgroup of its own."""

import os
import shutil
import subprocess
import time
from contextlib import contextmanager
from pathlib import Path

import psutil

from tests.project import eventually
from tests.systemd.image import FIRST_ID, SOURCE, VENV, run, shift_owners

_BOOT = """
root=$1
mount --bind "$root" "$root"
cd "$root"
mount -t proc proc proc
mount -t sysfs -o ro sysfs sys
mount -t cgroup2 cgroup2 sys/fs/cgroup
mount -t tmpfs -o mode=755 dev dev
for name in null zero full random urandom tty; do
    touch "dev/$name"
    mount --bind "/dev/$name" "dev/$name"
done
mkdir -p dev/pts dev/shm old
mount -t devpts -o newinstance,ptmxmode=0666 devpts dev/pts
ln -s pts/ptmx dev/ptmx
pivot_root . old
umount --lazy /old
exec env -i container=other /lib/systemd/systemd
"""
_PROGRAMS = {"cyberine": "cyberined.cli.main", "cyberined": "cyberined.cli.daemon"}


def install(image, root, programs):
    """Copy the image, and put this checkout's cyberine and the given programs into it."""
    run("cp", "--archive", "--reflink=auto", image, root)
    packages = next((root / VENV).glob("lib/python*/site-packages"))
    without = shutil.ignore_patterns("__pycache__")
    shutil.copytree(SOURCE / "cyberined", packages / "cyberined", ignore=without)
    run(
        "chroot",
        root,
        f"/{VENV}/bin/python",
        "-m",
        "compileall",
        "-q",
        "/" / packages.relative_to(root) / "cyberined",
    )
    for name, module in _PROGRAMS.items():
        script = root / "usr/local/bin" / name
        script.write_text(f"#!/{VENV}/bin/python\nfrom {module} import main\nmain()\n")
        script.chmod(0o755)
    for program in programs:
        shutil.copy(program, root / "usr/local/bin")
    shift_owners(root)


class Container:
    def __init__(self, pid):
        self._pid = pid

    def enter(self, *argv):
        path = "PATH=/usr/local/bin:/usr/sbin:/usr/bin"
        return [
            "nsenter",
            "--all",
            f"--target={self._pid}",
            "env",
            "-i",
            path,
            "LANG=C.UTF-8",
            *argv,
        ]

    def sh(self, script, user=None, *, check=True):
        """Run a script as root, or as a user who logs in over SSH."""
        argv = self.ssh(user, "sh", "-es") if user else self.enter("sh", "-es")
        done = subprocess.run(
            argv, input=f"{{\n{script}\n}} </dev/null", capture_output=True, text=True, timeout=200
        )
        assert not (check and done.returncode), f"{script}\n{done.stdout}{done.stderr}"
        return done.stdout.strip()

    def ssh(self, user, *argv):
        options = ("-oBatchMode=yes", "-oStrictHostKeyChecking=accept-new")
        return self.enter("ssh", *options, f"{user}@127.0.0.1", *argv)


@contextmanager
def booted(root):
    mounts = psutil.disk_partitions(all=True)
    cgroup = Path(next(one.mountpoint for one in mounts if one.fstype == "cgroup2"))
    cgroup /= f"cyberine-test-{os.getpid()}"
    cgroup.mkdir()
    for name in ("", "cgroup.procs", "cgroup.threads", "cgroup.subtree_control"):
        os.chown(cgroup / name, FIRST_ID, FIRST_ID)
    namespaces = ("--mount", "--pid", "--net", "--uts", "--ipc", "--cgroup")
    outer = subprocess.Popen(
        [
            *("unshare", "--user", "--keep-caps", "sh", "-c", 'echo; read _ && exec "$@"', "-"),
            *("unshare", *namespaces, "--setuid=0", "--setgid=0", "--fork"),
            *("sh", "-ec", _BOOT, "-", root),
        ],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        env={"PATH": "/usr/sbin:/usr/bin:/sbin:/bin"},
    )
    try:
        outer.stdout.readline()
        for name in ("uid_map", "gid_map"):
            Path(f"/proc/{outer.pid}/{name}").write_text(f"0 {FIRST_ID} 65536\n")
        (cgroup / "cgroup.procs").write_text(str(outer.pid))
        outer.stdin.write(b"\n")
        outer.stdin.close()

        def systemd():
            assert outer.poll() is None, "the container did not boot"
            children = psutil.Process(outer.pid).children()
            return next((child for child in children if child.name() == "systemd"), None)

        container = Container(eventually(systemd, "the start of systemd").pid)
        wait = "systemctl is-system-running --wait"
        eventually(lambda: container.sh(wait, check=False) in ("running", "degraded"), "the boot")
        yield container
        container.sh("systemctl poweroff", check=False)
        outer.wait(120)
    finally:
        if outer.poll() is None:
            for first in psutil.Process(outer.pid).children():
                first.kill()  # the end of PID 1 ends all in its namespace
            outer.kill()
        outer.wait()
        while "populated 1" in (cgroup / "cgroup.events").read_text():
            time.sleep(0.1)
        for directory, _, _ in os.walk(cgroup, topdown=False):
            Path(directory).rmdir()
