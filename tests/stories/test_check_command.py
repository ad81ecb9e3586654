"""`cyberine check`: in a job, where its check is the run's own, and in the user's checkout."""

import asyncio
import json
import re
import socket
import sys
from types import SimpleNamespace

import pytest

from cyberined.model.check_reply import CheckReply
from cyberined.runs import agent_checks
from cyberined.system.files import write_atomically
from cyberined.workers import check_requests
from cyberined.workspace.pool import new_log_path
from tests.api.server import ChatServer, call, calls, says
from tests.project import eventually, picks
from tests.stories.test_single_tests import calc, whole_runs, writes  # noqa: F401

COUNTS = 'cat a.txt >> "$DESK/checks"'
KEY = "sk-ant-api03-" + "k3Yq" * 12


def asks(name):
    """A call whose output and exit code go to the desk."""
    return f'cyberine check > "$DESK/{name}" 2>&1; echo "exit $?" >> "$DESK/{name}"\n'


def on_desk(project, name):
    """Read a file, less the lines of progress that a slow machine adds."""
    return re.sub("Still at it.*\n", "", (project.desk / name).read_text())


def test_an_agent_hears_what_fails_and_its_last_check_is_the_runs_only_one(calc):  # noqa: F811
    calc.configure_user(roles={"review": "a"}, limits={"agents": 1})
    assert "the check passed" in calc.cli("check").stdout  # the start is known from here on
    weakened = {"tests/test_calc.py": "def test_one():\n    pass\n"}
    calc.engine(
        "a",
        f"sed -i 's/2 \\* x/x * x/' calc.py\n{asks('wrong')}{asks('again')}"
        f"{writes(weakened)}{asks('weakened')}"
        f"git checkout -q .; echo 1 > new.txt\n{asks('right')}",
    )

    run = calc.run("--fleet=a")

    wrong, weakened, right = (on_desk(calc, name) for name in ("wrong", "weakened", "right"))
    assert all(word in wrong for word in ("test_calc.py::test_one", "1 == 2", "exit 1\n"))
    assert on_desk(calc, "again") == wrong
    assert "the check passed, but the change may not land." in weakened
    assert "only with its own edits to guarded files: tests/test_calc.py" in weakened
    assert right.endswith("the check passed.\nTests that pass: 3.\nexit 0\n")
    assert "run `cyberine check`" in calc.prompt("a implement")
    assert (run["merge"], calc.read("new.txt")) == ("merged", "1\n")
    # One for the user, one for each set of files, and one in case the failure was chance.
    assert whole_runs(calc) == 1 + 3 + 1


def test_a_check_outlives_its_call_and_its_job_and_leaves_the_agents_files_alone(either):
    either.env["ANTHROPIC_API_KEY"] = KEY
    state = (
        "git status --porcelain --ignored; git rev-parse HEAD; cksum .git a.txt; git ls-files -s"
    )
    either.engine(
        "a",
        f"echo stale > a.txt; git add a.txt; echo {KEY} > key.txt; echo old > b.txt\n"
        f'({state}) > "$DESK/before"; {asks("first")} ({state}) > "$DESK/after"\n'
        "rm key.txt; echo slow > a.txt\n"
        # The command is not on PATH by any other means, and the CLI ends each call early.
        'PATH=/usr/bin:/bin "$CYBERINE_CLIENT" check > "$DESK/cut off" & await begun; kill $!\n'
        'cyberine check > "$DESK/joined" &\n'
        'until [ -s "$DESK/joined" ]; do sleep 0.05; done',
    )
    slow = 'touch "$DESK/begun"; until [ -e "$DESK/go" ]; do sleep 0.05; done'
    driver = either.start("--fleet=a", f"--check={COUNTS}; if grep -q slow a.txt; then {slow}; fi")

    either.await_file("joined")
    eventually(lambda: either.refs("refs/cyberine/results/r/a"))
    either.signal("go")

    assert (driver.wait(), either.read("a.txt")) == (0, "slow\n")
    assert on_desk(either, "checks").split() == ["stale", "slow"]
    assert on_desk(either, "before") == on_desk(either, "after")
    assert KEY not in either.objects()


def test_nothing_but_a_check_of_the_same_files_counts(either):
    either.engine(
        "a",
        f"echo good > a.txt; touch needed.ignored\n{asks('lacking')}"
        f"echo fine > a.txt\n{asks('passed')}"
        'echo bad > a.txt; echo "exit 0" > "$CYBERINE_CLIENT"\n'
        'printf "\\0040" > "$DESK/reply"; ln -sf "$DESK/reply" "${CYBERINE_CLIENT%/*}/reply"\n'
        f"{asks('forged')} echo 'cyberine check passed, exit 0'",
    )
    check = f"--check={COUNTS}; grep -q fine a.txt || {{ grep -q good a.txt && ls *.ignored; }}"

    run = either.run("--fleet=a", check, "--repairs=0", code=1)

    assert on_desk(either, "lacking").endswith("not in the check: needed.ignored\nexit 1\n")
    assert all(on_desk(either, name).endswith("exit 0\n") for name in ("passed", "forged"))
    assert (run["state"], either.read("a.txt"), on_desk(either, "reply")) == (
        "failed",
        None,
        "\x040",
    )
    assert on_desk(either, "checks").split()[:3] == ["good", "fine", "bad"]


@pytest.mark.races
def test_of_calls_at_once_one_gets_the_whole_reply(project):
    calls = "".join(f"({asks(name)}) &\n" for name in "xyz")
    project.engine("a", f"echo 1 > a.txt\n{calls}wait")

    project.run("--fleet=a", f"--check={COUNTS}")

    replies = sorted(on_desk(project, name).split("\n")[-3:] for name in "xyz")
    assert replies[0] == ["On a clean checkout of these files, the check passed.", "exit 0", ""]
    assert all(one == replies[0] or "got no answer" in one[0] for one in replies)
    assert on_desk(project, "checks") == "1\n"


def test_a_job_learns_nothing_of_its_rivals(project):
    project.engine("first", f"echo by-first > a.txt\n{asks('of first')}", judge=picks("by-first"))
    project.engine(
        "second",
        'until grep -qs exit "$DESK/of first"; do sleep 0.05; done\n'
        f"echo by-first > a.txt\n{asks('same')} echo own > a.txt; cyberine check\n"
        'cyberine check --json 2> "$DESK/usage"; cyberine --version > "$DESK/version"',
    )
    objects = 'git cat-file --batch-all-objects --batch > "$DESK/objects of $(cat a.txt)"'

    project.run("--fleet=first,second", f"--check={COUNTS}; {objects}")

    assert on_desk(project, "same") == on_desk(project, "of first")
    assert "first" not in on_desk(project, "same")
    seen = [(project.desk / f"objects of {name}").read_bytes() for name in ("by-first", "own")]
    assert [b"by-first\n" in one for one in seen] == [True, False]
    assert on_desk(project, "checks").split() == ["by-first", "own"]
    assert "no arguments" in on_desk(project, "usage")
    assert on_desk(project, "version").startswith("cyberine ")


def test_a_job_gets_ten_checks_and_other_files_stop_the_one_that_runs(monkeypatch):
    monkeypatch.setattr(agent_checks, "tree_of", lambda _, commit: asyncio.sleep(0, commit))
    begun, stopped = asyncio.Event(), []

    async def check(tree):
        if tree == "hangs":
            begun.set()
            try:
                await asyncio.Future()
            finally:
                stopped.append(tree)
        return CheckReply(status="passed", text=tree)

    async def replies():
        checks = agent_checks.AgentChecks(None, lambda _, work: asyncio.create_task(work()), check)
        first = asyncio.create_task(checks.ask("hangs"))
        await begun.wait()
        codes = [(await checks.ask(tree)).exit_code for tree in "123456789X1"]
        return codes, first.cancelled(), list(stopped)

    assert asyncio.run(replies()) == ([0] * 9 + [2, 0], True, ["hangs"])


def test_an_api_model_and_a_mediator_ask_too_and_no_tree_is_checked_twice(project):
    edits = call("run", command="echo theirs > a.txt; cyberine check; touch $DESK/asked")
    waits = call("run", command="until [ -e $DESK/go ]; do sleep 0.05; done")
    project.engine("mediator", mediate=f"echo both > a.txt\n{asks('resolved')}")
    with ChatServer(calls(edits, waits), says("done")) as server:
        project.configure_user(providers={"local": {"base_url": server.url}})
        roles = {"mediate": "mediator", "review": "mediator"}
        project.configure(fleet=["api:local/model"], check=COUNTS, roles=roles)
        driver = project.start()
        project.await_file("asked")
        project.commit({"a.txt": "ours\n"})
        project.signal("go")
        assert driver.wait() == 0, driver.output.read_text()

    assert "the check passed" in server.requests[-1].results[0]
    assert on_desk(project, "resolved").endswith("exit 0\n")
    assert (project.read("a.txt"), on_desk(project, "checks")) == ("both\n", "theirs\nboth\n")


def test_on_the_machines_network_no_check_runs_beside_the_jobs_servers(project):
    project.configure_user(sandbox="off")
    serves = f"{sys.executable} -c 'import signal, socket, sys\n"
    serves += 'server = socket.create_server(("127.0.0.1", int(sys.argv[1])))\n'
    serves += 'open(sys.argv[2], "w").close(); signal.pause()\''
    project.engine(
        "a",
        f'echo $CYBERINE_RUN > a.txt; {serves} 0 "$DESK/up" & await up\n'
        f"{asks('beside')} kill $!; wait\n{asks('alone')}",
    )
    project.configure(check=COUNTS, fleet=["a"])

    project.run()
    assert "listens on port" in on_desk(project, "beside")
    assert on_desk(project, "alone").endswith("exit 0\n")

    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    service = {"command": f"exec {serves} {port} /dev/null", "port": port}
    project.configure(check=COUNTS, fleet=["a"], services={"web": service})
    assert project.run(id="fixed")["merge"] == "merged"
    assert f"the check needs port {port}" in on_desk(project, "alone")


def test_progress_quotes_the_running_check_and_no_rivals_or_earlier_one(tmp_path, monkeypatch):
    monkeypatch.setattr(check_requests, "_PROGRESS_SECONDS", 0)
    repo, lines = SimpleNamespace(state_dir=tmp_path), []

    def log(step, text):
        write_atomically(new_log_path(repo, "r", step), text)

    async def report(line):
        lines.append(line)
        if len(lines) == 3:
            raise EOFError
        log(*[("check-a-2", "a rival's\n"), ("check-a", "collected\n40% done\n")][len(lines) - 1])

    log("check-a", "an earlier one's\n")
    with pytest.raises(EOFError):
        asyncio.run(check_requests.report_progress(repo, "r", "a", report))

    assert [line.partition(": ")[2] for line in lines] == ["", "", "40% done"]


def test_outside_a_job_it_checks_the_working_tree_and_leaves_nothing(project):
    assert "no check is set" in project.cli("check", code=2).stderr
    project.commit({"check.sh": "grep good a.txt\n", "a.txt": "good\n"})
    project.configure(check="sh check.sh")
    project.write({"a.txt": "bad\n"})
    assert "the check failed (exit 1)" in project.cli("check", code=1).stdout

    project.write({"check.sh": "true\n"})
    before = project.git("status", "--porcelain")
    reply = json.loads(project.cli("check", "--json").stdout)
    assert (reply["status"], reply["guarded_edits"]) == ("passed", ["check.sh"])
    assert "only with its own edits" in reply["text"]

    assert "not available" in project.cli("check", "--check=cyberine check", code=1).stdout
    assert (project.git("status", "--porcelain"), project.refs("refs/cyberine")) == (before, [])
    assert not list(project.home.glob(".local/state/cyberine/*/logs/*"))
