import os
import pty
import re
import socket
import stat
import subprocess
import sys
from contextlib import suppress

import pytest

from contrib.man.generate import page
from tests.project import ROOT, chunk, eventually, need


@pytest.fixture
def project(project):
    project.starts_afresh = True
    project.engine("a", 'echo working hard; ls > "${CYBERINE_CHUNK:-$CYBERINE_RUN}.txt"')
    project.configure(fleet=["a"], check="true")
    return project


def on_a_terminal(project, *argv, **env):
    """Run a command on a terminal. Once that shows "editing", the desk gets the file `seen`."""
    ours, theirs = pty.openpty()
    env = project.env | {"TERM": "xterm", "COLUMNS": "80"} | env
    process = subprocess.Popen(
        argv, cwd=project.path, env=env, stdin=theirs, stdout=theirs, stderr=theirs
    )
    os.close(theirs)
    shown = b""
    with suppress(OSError):  # how Linux ends a terminal's output
        while data := os.read(ours, 65536):
            shown += data
            if b"editing" in shown:
                project.signal("seen")
    os.close(ours)
    assert process.wait() == 0, shown.decode()
    return shown.decode()


def test_progress_is_plain_lines_on_stderr_in_a_pipe(project):
    done = project.cli("run", "Do it", "--id=r")

    assert (
        done.stdout
        == f"r completed (a won): landed on main as {project.tip()[:12]}: the check passed\n"
    )
    assert "a starts" in done.stderr.splitlines()
    assert "\x1b" not in done.stderr


def test_a_terminal_gets_a_live_table_that_fits_and_respects_no_color(project):
    project.engine("a", "echo 1 > $CYBERINE_CHUNK.txt; echo editing $(seq 60); await seen")

    shown = on_a_terminal(
        project, "cyberine", "run", "Do it", project.plan(chunk("x"), chunk("y")), NO_COLOR="1"
    )

    assert not re.search(r"\x1b\[[0-9;]*3[0-8][;m]", shown)
    lines = re.sub(r"\x1b\[[0-9;?]*[A-Za-z]", "", shown).replace("\r", "\n").split("\n")
    assert any(re.match(r"LANE +ENGINE +NOW +TIME +DIFF +COST", line) for line in lines)
    assert any(re.match(r"(1 +a +x|2 +a +y): editing 1 2 .*… +\d+s", line) for line in lines)
    assert any("2/2 chunks" in line for line in lines)
    assert max(len(line) for line in lines if "landed on" not in line) <= 80


def test_with_no_task_a_terminal_opens_the_editor(project):
    project.write(
        {
            "editor": (
                '#!/bin/sh\nprintf "# A heading\\n\\nBody\\n" | cat - "$1" > "$1.new"; '
                'mv "$1.new" "$1"\n'
            )
        },
        project.root,
    )

    on_a_terminal(project, "cyberine", "run", "--id=r", GIT_EDITOR=str(project.root / "editor"))

    assert project.git("log", "-1", "--format=%B", "refs/cyberine/requests/r").startswith(
        "# A heading\n\nBody\n\nCyberine-"
    )
    assert "no task" in project.cli("run", code=2).stderr


def test_any_unique_prefix_is_an_id_and_show_ends_with_the_next_command(project):
    project.run("--no-land", id="fix-one")
    project.run("--no-land", id="fix-two")

    assert project.cli("show", "fix-o").stdout.endswith("Next: cyberine land fix-one\n")
    assert project.json("show")["id"] == "fix-two"
    assert "fix-one, fix-two" in project.cli("show", "fix", code=2).stderr
    assert "taken" in project.cli("run", "x", "--id=fix-one", code=2).stderr


def test_logs_and_status_follow_a_run(project):
    project.engine("a", "echo early; touch $DESK/began; await go; echo late")
    driver = project.start()
    project.await_file("began")
    logs, status = (
        project.spawn("cyberine", "logs", "-f"),
        project.spawn("cyberine", "status", "--watch"),
    )
    eventually(lambda: "a | early" in logs.output.read_text() and status.output.read_text())

    project.signal("go")

    assert (driver.wait(), logs.wait()) == (0, 0)
    assert "a | late" in logs.output.read_text()
    eventually(lambda: status.output.read_text().endswith("r completed\n"))


def test_after_starts_from_the_tip_that_the_other_run_leaves(project):
    project.run("--no-land", id="first")
    project.run("--check=false", id="broken", code=1)
    driver = project.start("--after=fir", id="second")
    eventually(lambda: "waiting for first" in driver.output.read_text())

    project.cli("land", "first")

    assert driver.wait() == 0
    assert "first.txt" in project.read("second.txt")
    assert "ended as failed" in project.run("--after=broken", code=1)["reason"]


def test_a_dry_runs_sweep_can_be_saved_edited_and_given_back(project):
    project.commit(
        {"src/big.py": "#" * 9000, "src/a b.py": "#", "src/[id].py": "#", "src/no.md": ""}
    )
    project.engine("a", 'echo "$CYBERINE_FILES" | while read -r f; do echo swept > "$f"; done')
    env = {"CYBERINE_SWARM_MAX_CHUNKS": "2"}

    done = project.cli("run", "Sweep", "--split-by=**/*.py", "--dry-run", env=env)

    assert "lane 2" in done.stderr
    assert (project.calls(), project.refs("refs/cyberine"), project.refs("refs/notes")) == (
        [],
        [],
        [],
    )
    project.write({"plan.toml": done.stdout.replace("part-1", "big")}, project.root)
    run = project.run("--plan=../plan.toml")
    assert [one["ownsFiles"] for one in run["plan"]["plan"]["chunks"]] == [
        ["src/big.py"],
        ["src/[id].py", "src/a b.py"],
    ]
    assert [project.read(f"src/{name}") for name in ("big.py", "[id].py", "no.md")] == [
        "swept\n",
        "swept\n",
        "",
    ]
    assert "no committed file matches" in project.cli("run", "x", "--split-by=*.rs", code=2).stderr


@pytest.mark.parametrize(
    ("shell", "script"),
    [
        (
            "bash",
            'eval "$(cyberine completion bash)"; '
            "COMP_WORDS=(cyberine show fi) COMP_CWORD=2; _cyberine; echo $COMPREPLY",
        ),
        (
            "bash",
            'eval "$(cyberine completion bash)"; '
            'COMP_WORDS=(git cyberine land "") COMP_CWORD=3; _git_cyberine; echo $COMPREPLY',
        ),
        (
            "zsh",
            "compdef() { : }; compadd() { echo $offers }; "
            'eval "$(cyberine completion zsh)"; words=(cyberine show fi) CURRENT=3; '
            "_git-cyberine",
        ),
        ("fish", "cyberine completion fish | source; complete -C 'git cyberine show fix'"),
    ],
)
def test_shells_complete_run_ids(project, shell, script):
    project.git("update-ref", "refs/cyberine/runs/fix-one", "HEAD")

    assert project.execute(need(shell), "-c", script).stdout.split() == ["fix-one"]


def test_the_man_page_is_up_to_date():
    assert (ROOT / "contrib/man/git-cyberine.1").read_text() == page(), "run `make man`"


@pytest.mark.parametrize("program", ["cyberine", "cyberined"])
def test_the_version_is_that_of_the_man_page_and_the_changelog(blank, program):
    printed = blank.execute(program, "--version").stdout.strip()
    [latest, *_] = re.findall(r"(?m)^## (.*)", (ROOT / "CHANGELOG.md").read_text())

    assert printed.startswith(f"cyberine {latest}.")
    assert f'"{printed}"' in page()


def test_the_demo_lands_a_run_in_each_mode(blank):
    done = blank.cli("demo")
    shown = done.stdout

    assert "scripted stand-ins" in shown
    landed = re.findall(r"Merge branch 'cyberine/(\w+)'", shown)
    assert landed == ["loop", "fusion", "compete", "swarm"]
    items = re.findall(r"Merge branch 'cyberine/add-(\w+)-case", shown)
    assert (items, "todo finished: 3 of 3 items done" in shown) == (["constant", "snake"], True)
    assert "it lands by itself after add-snake-case" in shown
    assert shown.count('state = "completed"') == 4
    assert 'steady asks: "Should a word' in shown
    assert "steady gets a further turn: it fails the check" in done.stderr


def test_the_demo_can_leave_runs_in_every_state_to_try_commands_on(blank):
    demo = blank.home / ".local/state/cyberine/demo/textkit"
    assert f"cd {demo}" in blank.cli("demo", "--keep").stdout

    standings = {run["standing"] for run in blank.json("status", cwd=demo)}

    at_rest = {
        "question",
        "decision",
        "held",
        "ready",
        "failed",
        "cancelled",
        "unfinished",
        "waiting",
    }
    assert standings >= {*at_rest, "landed", "undone", "no changes", "queued"}
    assert blank.json("show", "fix-truncate", cwd=demo)["disputes"][0]["ruling"] == "upheld"
    assert "no script" in blank.json("tell", "cache-results", "More", cwd=demo, code=3)["summary"]
    assert blank.json("inbox", cwd=blank.home)["needs_you"] == []


def test_a_wheel_works_outside_the_checkout(project):
    built, prefix = project.root / "dist", project.root / "prefix"
    subprocess.run(
        [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", built],
        cwd=ROOT,
        check=True,
    )
    install = (
        "-m",
        "pip",
        "install",
        "-q",
        "--no-deps",
        "--no-index",
        "--ignore-installed",
        "--prefix",
        prefix,
    )
    assert project.execute(sys.executable, *install, *built.glob("*.whl")).returncode == 0
    (site,) = prefix.glob("lib/*/site-packages")
    project.env |= {"PYTHONPATH": str(site), "PATH": f"{prefix}/bin:{project.env['PATH']}"}
    assert str(site) in project.execute("python", "-c", "import cyberined; print(cyberined)").stdout

    project.cli("init")
    project.cli("completion", "bash")

    assert project.run()["merge"] == "merged"
    assert (project.path / ".git/hooks/pre-receive").exists()
    need("man")
    assert "hand a task to coding agents" in " ".join(project.git("cyberine", "--help").split())


class TestService:
    def verify(self, project, unit):
        env = {"XDG_RUNTIME_DIR": str(project.desk)}
        done = project.execute(need("systemd-analyze"), "verify", "--man=no", str(unit), env=env)
        assert (done.returncode, done.stderr) == (0, "")

    @pytest.mark.parametrize(
        "unit", ["cyberined.service", "cyberined@.service", "cyberine-worker.service"]
    )
    def test_the_units_pass_verification(self, project, unit):
        self.verify(project, ROOT / "contrib/systemd" / unit)

    @pytest.mark.parametrize(
        ("flags", "name"), [((), "cyberined.service"), (("--worker",), "cyberine-worker.service")]
    )
    def test_install_writes_a_unit_for_this_program_and_path(self, project, flags, name):
        project.write(
            {"systemctl": '#!/bin/sh\necho "$@" >> $DESK/systemctl\n'}, project.root / "100% bin"
        )
        project.env["PATH"] = f"{project.root}/100% bin:{project.env['PATH']}"
        unit = project.home / ".config/systemd/user" / name

        project.cli("service", "install", *flags)

        self.verify(project, unit)
        assert f'Environment="PATH={project.root}/100%% bin:' in unit.read_text()
        assert stat.S_IMODE((project.home / ".config/cyberine/environment").stat().st_mode) == 0o600
        assert f"--user restart {name}" in (project.desk / "systemctl").read_text()
        project.cli("service", "uninstall", *flags)
        assert not unit.exists()

    def test_the_daemon_signals_readiness_feeds_the_watchdog_and_says_when_it_stops(self, project):
        with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as systemd:
            systemd.bind(f"\0cyberine-test-{os.getpid()}")
            systemd.settimeout(60)
            project.env |= {
                "NOTIFY_SOCKET": f"@cyberine-test-{os.getpid()}",
                "WATCHDOG_USEC": "300000",
            }
            daemon = project.daemon()

            assert [systemd.recv(99) for _ in range(3)] == [
                b"READY=1",
                b"WATCHDOG=1",
                b"WATCHDOG=1",
            ]
            daemon.terminate()
            eventually(lambda: systemd.recv(99) == b"STOPPING=1")
        assert daemon.wait() == 0
