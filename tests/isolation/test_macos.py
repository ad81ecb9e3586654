"""What differs on macOS, with stand-ins on Linux. No Mac has run these."""

import asyncio
import os
import plistlib
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
import truststore

from cyberined.forges.logins import tls_context
from cyberined.system import reaper
from cyberined.system.process import Command, capture, supervise
from tests.project import eventually

SHIM = str(Path(__file__).with_name("macos_reaper.py"))
# An orphan in the command's group, one in a group of its own, and one in a session of its own.
# Each writes its id once it is in place.
ORPHANS = f"""
(sh -c 'trap "" TERM; echo $$ >> pids; exec sleep 100' &)
(bash -c 'set -m; sleep 100 & echo $! >> pids' &)
(setsid {sys.executable} -IS -c 'import os; os.system("echo $PPID >> pids; sleep 100")' &)
until [ "$(cat pids | wc -l)" = 3 ]; do sleep 0.02; done
"""
DRIVER = f"""
import asyncio, os, pathlib, sys
from cyberined.system import process
process.reaper.__file__ = {SHIM!r}
command = process.Command(["sh", "-c", sys.argv[1]], pathlib.Path.cwd(), os.environ)
async def main():
    job = asyncio.create_task(process.supervise(command, print, print, timeout=100))
    asyncio.get_running_loop().add_signal_handler(2, job.cancel)
    await asyncio.wait([job])
asyncio.run(main())
"""
AS_MACOS = """
import sys, runpy, cyberined.system.service_manager as manager
manager.has_launchd = lambda: True
runpy.run_module("cyberined", run_name="__main__")
"""
LAUNCHCTL = """#!/bin/sh
echo "$@" >> $DESK/launchctl
case $1 in
bootstrap) mkdir $DESK/loaded;;
bootout) mv $DESK/loaded $DESK/stopping;;
print) test -d $DESK/loaded || rmdir $DESK/stopping;;
esac
"""


def is_alive(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


@pytest.mark.parametrize("ending", ["exit", "cancel", "driver's death", "reaper's death"])
def test_all_that_a_job_started_ends_with_it(project, ending):
    (project.path / "pids").touch()
    script = ORPHANS.replace('trap "" TERM; ', "") if ending != "exit" else ORPHANS
    rest = "" if ending == "exit" else "echo $PPID > id; mv id reaper; sleep 100"
    driver = project.spawn(sys.executable, "-c", DRIVER, script + rest)

    if ending != "exit":
        eventually((project.path / "reaper").exists)
        if ending == "reaper's death":
            os.kill(int((project.path / "reaper").read_text()), signal.SIGKILL)
        else:
            driver.send_signal(signal.SIGINT if ending == "cancel" else signal.SIGKILL)
    driver.wait()

    pids = [*map(int, (project.path / "pids").read_text().split())]
    assert len(pids) == 3, driver.output.read_text()
    eventually(lambda: not any(map(is_alive, pids)) and not project.processes("sleep 100"))


def test_a_job_starts_and_inherits_no_lock(tmp_path, monkeypatch):
    monkeypatch.setattr(reaper, "__file__", SHIM)
    output = bytearray()
    with (tmp_path / "lock").open("w") as lock:
        argv = ["sh", "-c", "ls -l /proc/$$/fd/"]
        command = Command(argv, tmp_path, os.environ, keep_open=[lock.fileno()])

        assert asyncio.run(supervise(command, output.extend, output.extend, timeout=60)) == 0

    assert b"pipe:" in output
    assert os.fsencode(tmp_path / "lock") not in output


def test_a_group_that_refuses_the_signal_does_not_hide_a_timeout(tmp_path, monkeypatch):
    def killpg(pid, number):
        os.kill(pid, number)
        raise PermissionError

    monkeypatch.setattr(os, "killpg", killpg)

    with pytest.raises(TimeoutError):
        asyncio.run(capture(Command(["sleep", "100"], tmp_path, os.environ), timeout=0.01))


def test_a_forges_certificate_is_checked_by_the_system(monkeypatch):
    tls_context({})  # what it imports must see the real platform
    monkeypatch.setattr(sys, "platform", "darwin")

    assert isinstance(tls_context({}), truststore.SSLContext)


def test_the_caches_include_those_under_library():
    script = (
        "import shutil, sys; sys.platform = 'darwin'\n"
        "from cyberined.system.files import CACHES; print(*CACHES)"
    )

    assert b"Library/Caches" in subprocess.check_output([sys.executable, "-c", script]).split()


def test_the_service_is_a_launchd_agent_whose_daemon_gets_the_keys(project):
    project.write({"launchctl": LAUNCHCTL}, project.root / "a & b")
    project.env["PATH"] = f"{project.root}/a & b:{project.env['PATH']}"
    file = project.home / "Library/LaunchAgents/cyberined.plist"

    for _ in range(2):  # the second replaces a running one
        done = project.execute(sys.executable, "-c", AS_MACOS, "service", "install")
        assert "\nstarted;" in done.stdout, done.stderr
        assert not (project.desk / "stopping").exists()

    agent = plistlib.loads(file.read_bytes())
    assert agent["EnvironmentVariables"]["PATH"] == project.env["PATH"]
    assert f"bootstrap gui/{os.getuid()} {file}" in (project.desk / "launchctl").read_text()
    (project.home / ".config/cyberine/environment").write_text("GREETING='a $b c'\n")
    project.configure_user(sandbox="off")
    project.engine("mine", 'echo "$GREETING" > $DESK/greeting; touch work')
    project.cli("init")
    project.configure(fleet=["mine"])
    project.push("greet")
    daemon = [*agent["ProgramArguments"], "--until-idle", str(project.path)]
    project.execute(*daemon, env=agent["EnvironmentVariables"])
    assert (project.desk / "greeting").read_text() == "a $b c\n"

    project.execute(sys.executable, "-c", AS_MACOS, "service", "uninstall")
    assert not file.exists()
    assert not (project.desk / "loaded").exists()
