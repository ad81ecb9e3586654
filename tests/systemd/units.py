"""The units under a real systemd. `make systemd` runs this; it needs root, and is not in CI."""

import json
import shlex
import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path

import pytest

from tests.project import eventually, need
from tests.systemd.container import booted, install
from tests.systemd.image import VENV, cached_image

pytestmark = pytest.mark.timeout(1200)  # the first builds the image

# It writes half of its work, and the rest once the gate is open.
AGENT = """\
[ "$CYBERINE_ROLE" = implement ] || { echo VERDICT: approve; exit; }
echo half >> "$CYBERINE_RUN.txt"
echo $$ >> "/desk/$CYBERINE_RUN.started"
until [ -e "/desk/$CYBERINE_RUN.gate" ]; do sleep 0.1; done
echo done >> "$CYBERINE_RUN.txt"
"""
SETTINGS = """\
check = "true"
fleet = ["a"]
engines.a.command = ["sh", "/usr/local/bin/agent"]
engines.b.command = ["sh", "/usr/local/bin/agent"]
"""
OWN_SETTINGS = 'sandbox = "required"\nwritable = ["/desk"]\n'
QUICK_WATCHDOG = "[Service]\nWatchdogSec=6\nRestartSec=1\nTimeoutAbortSec=2\n"


def writing(path, text):
    return f'mkdir -p "$(dirname {path})"; printf %s {shlex.quote(text)} > {path}'


@pytest.fixture(scope="module")
def root():
    image = cached_image()
    with tempfile.TemporaryDirectory() as directory:
        Path(directory).chmod(0o711)
        install(image, root := Path(directory, "root"), [need("temporal")])
        with booted(root) as box:
            box.sh(writing("/usr/local/bin/agent", AGENT))
            box.sh("mkdir -m 777 /desk; ssh-keygen -q -t ed25519 -N '' -f /root/.ssh/id_ed25519")
        yield root


@pytest.fixture
def box(root):
    with booted(root) as container:
        yield container


def add_user(box, name, settings=""):
    box.sh(
        f"useradd --create-home --password '*' {name}; chmod 700 ~{name}; mkdir ~{name}/.ssh\n"
        f"cp /root/.ssh/id_ed25519.pub ~{name}/.ssh/authorized_keys"
    )
    box.sh(
        f"""
        git config --global user.name {name}; git config --global user.email {name}@example.com
        {writing("~/.config/cyberine/cyberine.toml", OWN_SETTINGS + settings)}
        git init --quiet --initial-branch=main app; cd app
        {writing("cyberine.toml", SETTINGS)}
        git add .; git commit --quiet -m Start; cyberine init
        """,
        name,
    )


@contextmanager
def logged_in(box, user):
    with subprocess.Popen(box.ssh(user, "echo; cat"), stdin=-1, stdout=-1) as session:
        session.stdout.readline()
        yield


class Service:
    def __init__(self, box, user, unit, *, of_user):
        self.box, self.user, self.unit, self.of_user = box, user, unit, of_user

    def systemctl(self, words):
        scope, user = ("--user", self.user) if self.of_user else ("", None)
        return self.box.sh(f"systemctl {scope} {words} {self.unit}", user)

    def property(self, name):
        return self.systemctl(f"show --value --property={name}")

    def in_repository(self, script, **how):
        return self.box.sh(f"cd app\n{script}", self.user, **how)

    def findings(self):
        found = json.loads(self.in_repository("cyberine doctor --quick --json", check=False))
        return {one["subject"]: one for one in found}

    def submit(self, run):
        request = f"$(git commit-tree -p HEAD -m 'Do {run}' 'HEAD^{{tree}}')"
        self.in_repository(f"git push --quiet . {request}:refs/cyberine/requests/{run}")

    def starts(self, run):
        return len(self.box.sh(f"cat /desk/{run}.started", check=False).split())

    def finish(self, run):
        self.box.sh(f"touch /desk/{run}.gate")
        assert json.loads(self.in_repository(f"cyberine wait {run} --json"))["merge"] == "merged"
        landings = self.in_repository("git log --format='%(trailers:key=Cyberine-Run,valueonly)'")
        assert landings.split().count(run) == 1
        return self.in_repository(f"git show main:{run}.txt").split()

    def kept(self, run):
        """Return each version of the run's file under its results."""
        refs = self.in_repository(
            f"git for-each-ref --format='%(refname)' refs/cyberine/results/{run}/"
        )
        return [self.in_repository(f"git show {ref}:{run}.txt") for ref in refs.split()]

    def shorten_watchdog(self):
        directory = "~/.config/systemd/user" if self.of_user else "/etc/systemd/system"
        scope, user = ("--user", self.user) if self.of_user else ("", None)
        drop_in = writing(f"{directory}/{self.unit}.service.d/test.conf", QUICK_WATCHDOG)
        self.box.sh(f"{drop_in}; systemctl {scope} daemon-reload", user)

    def survives_faults(self):
        """Restart it, kill it and freeze it, each with an agent in mid-job."""
        assert (self.property("Type"), self.property("ActiveState")) == ("notify", "active")
        self.shorten_watchdog()
        faults = {
            "restart": lambda pid: self.systemctl("restart"),
            "kill": lambda pid: self.box.sh(f"kill -KILL {pid}"),
            "freeze": lambda pid: self.box.sh(f"kill -STOP {pid}"),
        }
        for name, fault in faults.items():
            self.submit(run := f"{self.user}-{name}")
            eventually(lambda run=run: self.starts(run) == 1, f"the start of {run}")
            fault(pid := self.property("MainPID"))
            eventually(lambda run=run: self.starts(run) == 2, f"the second start of {run}")
            assert self.property("MainPID") not in (pid, "0")
            assert self.finish(run) == ["half", "done"]
            # A worker that is killed has delivered nothing.
            if name == "restart" or "worker" not in self.unit:
                assert "half" in self.kept(run)
            assert self.box.sh("pgrep --full 'bin/[a]gent'", check=False) == ""
        log = self.box.sh("journalctl --boot --output=cat")
        assert log.count(f"{self.unit}.service: Watchdog timeout") == 1
        assert "Traceback" not in log


def test_the_user_unit(root):
    def is_running():
        return box.sh("pgrep --uid ann --full '[c]li.daemon'", check=False)

    with booted(root) as box:
        add_user(box, "ann")
        service = Service(box, "ann", "cyberined", of_user=True)
        with logged_in(box, "ann"):
            assert "run `loginctl enable-linger`" in box.sh("cyberine service install", "ann")
            assert "enable-linger" in service.findings()["linger"]["remedy"]

            service.systemctl("kill --kill-whom=main --signal=STOP")
            assert "frozen" in service.findings()["daemon"]["detail"]
            service.systemctl("kill --kill-whom=main --signal=CONT")
            box.sh(f"cd /{VENV}/lib/*/site-packages; echo >> cyberined/text.py")
            outdated = service.findings()["daemon"]
            assert "outdated" in outdated["detail"]
            box.sh(outdated["remedy"].split("`")[1], "ann")
            eventually(lambda: service.findings()["daemon"]["status"] == "ok")

            service.survives_faults()
        eventually(lambda: not is_running(), "the daemon's end after the logout")
        box.sh("loginctl enable-linger", "ann")
        assert "linger" not in service.findings()
        service.submit("reboot")
        eventually(lambda: service.starts("reboot") == 1)

    with booted(root) as box:
        service.box = box
        eventually(lambda: service.starts("reboot") == 2, "the run's going on with no login")
        assert service.finish("reboot") == ["half", "done"]
        box.sh("cyberine service uninstall; loginctl disable-linger", "ann")
        assert not is_running()


def test_the_system_unit(box):
    add_user(box, "bob")
    box.sh(
        f"cp /{VENV}/lib/*/site-packages/cyberined/daemon/systemd/cyberined@.service "
        "/etc/systemd/system/\nsystemctl enable --now cyberined@bob"
    )
    service = Service(box, "bob", "cyberined@bob", of_user=False)
    service.survives_faults()
    service.systemctl("disable --now")


def test_the_workers_unit(box):
    box.sh("systemd-run -E HOME=/root temporal server start-dev --headless --ip=127.0.0.1")
    eventually(
        lambda: (
            "SERVING"
            in box.sh(
                "HOME=/root temporal operator cluster health --address=127.0.0.1:7233", check=False
            )
        )
    )
    add_user(box, "cy", '[temporal]\naddress = "127.0.0.1:7233"\nremote = "~/hub.git"\n')
    with logged_in(box, "cy"):
        box.sh("git init --quiet --bare hub.git; cyberine service install --worker", "cy")
        box.sh("cyberine service install", "cy")
        Service(box, "cy", "cyberine-worker", of_user=True).survives_faults()
        box.sh("cyberine service uninstall; cyberine service uninstall --worker", "cy")


def test_two_users_share_a_repository(box):
    def as_user(user, script):
        return box.sh(f"umask 077; cd /srv/app.git\n{script}", user)

    for user in ("di", "ed"):
        add_user(box, user)
    box.sh(
        """
        groupadd team; usermod -aG team di; usermod -aG team ed
        install -d -o di -g team -m 2770 /srv/app.git
        git config --system --add safe.directory /srv/app.git
        touch /desk/one.gate /desk/two.gate /desk/three.gate /desk/four.gate
        """
    )
    as_user("di", "git init --quiet --bare --shared=group --initial-branch=main .")
    as_user("di", "git -C ~/app push --quiet /srv/app.git main; cyberine init")
    as_user("ed", "cyberine init")
    as_user("di", "cyberine run One --id=one --no-land --fleet=a,b")
    as_user("ed", "cyberine run Two --id=two --fleet=a,b; cyberine land one; git gc --quiet")
    as_user("di", "cyberine undo two; cyberine run Three --id=three; git fsck; cyberine doctor")
    as_user("ed", "cyberine doctor; cyberine status; cyberine gc --older-than=0s; git fsck")
    request = "$(git commit-tree -p main -m Four 'main^{tree}'):refs/cyberine/requests/four"
    as_user("ed", f"git push --quiet -o land=never /srv/app.git {request}")
    as_user("di", "cyberined --until-idle .")
    as_user("ed", "cyberine status | grep 'four  *ready'; cyberine land four")
    assert as_user("di", "git ls-tree --name-only main").split() == [
        "cyberine.toml",
        "four.txt",
        "one.txt",
        "three.txt",
    ]
