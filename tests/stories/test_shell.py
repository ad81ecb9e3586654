"""`shell`: working on a result by hand."""

import json
import os
import select
import signal
import subprocess
from pathlib import Path

import pytest

from tests.project import chunk, eventually

CHECK = "date > report.txt; grep -q good out.txt"
FINAL = "refs/cyberine/results/r/final"
SAVED = "refs/cyberine/edits/r/final"


def shell(project, script, *words, **how):
    return project.cli("shell", "r", *words, "--", "sh", "-ec", script, **how)


class Terminal:
    """`cyberine shell r` on a terminal of its own."""

    def __init__(self, project):
        self.fd, inner = os.openpty()
        self.seen = ""
        # Tests that a shell has started in the background inherit an ignored SIGINT.
        self.process = subprocess.Popen(
            ["setsid", "--ctty", "env", "--default-signal=INT", "cyberine", "shell", "r"],
            cwd=project.path,
            env=project.env | {"SHELL": "sh", "PS1": "ready> "},
            stdin=inner,
            stdout=inner,
            stderr=inner,
        )
        os.close(inner)

    def answer(self, awaited, keys):
        while awaited not in self.seen:
            assert select.select([self.fd], [], [], 100)[0], self.seen
            self.seen += os.read(self.fd, 4096).decode()
        self.seen = self.seen.partition(awaited)[2]
        os.write(self.fd, keys.encode())


def test_edits_are_saved_then_kept_checked_and_reviewed_and_wait_for_land(project):
    project.needs_sandbox()
    project.engine(
        "a",
        "echo good > out.txt",
        review='if grep -q "^+by hand" "$DESK/prompt $call"; then echo VERDICT: risk; '
        "else echo VERDICT: approve; fi",
    )
    project.commit({".worktreeinclude": ".env\n"})
    project.write({".env": "API_TOKEN=hunter2hunter2\n"})
    setup = 'echo "test -s \\"$PWD/.env\\"" > tool.sh'
    project.configure(setup=setup, check=CHECK, fleet=["a"], roles={"review": "a"})
    project.write({"out.txt": "in the way\n"})
    before = project.run("--land", code=3)["result"]
    (project.path / "out.txt").unlink()

    looked = shell(
        project, f"sh tool.sh; {CHECK}; mkdir __pycache__; touch __pycache__/a; exit 7", code=7
    )
    assert "edited" not in looked.stderr

    saved = shell(
        project, "echo by hand >> out.txt; git commit -qa --amend -m Mine; cp .env new.txt"
    )
    assert "2 files: new.txt, out.txt" in saved.stderr
    assert "hunter2" not in project.read("new.txt", SAVED)
    assert project.tip(FINAL) == before
    assert "not part of the result" in project.json("show", "r")["notices"][-1]

    broken = shell(project, "rm new.txt; sed -i s/good/bad/ out.txt", "--keep", code=1)
    assert "the check failed" in broken.stderr
    assert (project.tip(FINAL), project.state()["state"]) == (before, "ready")

    shell(project, "sed -i s/bad/good/ out.txt", "--keep")
    run = project.state()
    assert (run["state"], run["review"]["verdict"], project.landings()) == ("ready", "risk", [])
    assert project.calls("implement") == ["a implement"]
    assert project.refs("refs/cyberine/edits") == []

    project.cli("land", "r")
    assert project.git("diff", "--name-only", "main^", "main") == "out.txt"
    assert project.read("out.txt") == "good\nby hand\n"

    late = shell(project, "echo late >> out.txt", "--keep", code=1)
    assert f"`git cherry-pick {SAVED}`" in late.stderr
    project.cli("gc", "r")
    project.git("cherry-pick", SAVED)
    assert project.read("out.txt") == "good\nby hand\nlate\n"


@pytest.mark.parametrize("killed_release", ["this", "0.2"])
def test_on_a_terminal_the_sandboxed_shell_asks_and_no_kill_loses_an_edit(project, killed_release):
    project.needs_sandbox()
    project.engine("a", "echo bad > out.txt")
    project.run("--fleet=a", f"--check={CHECK}", "--repairs=0", code=1)

    closed = Terminal(project)
    closed.answer("ready> ", "echo 1 > closed.txt\n")
    closed.answer("ready> ", "")
    assert "open on that work already" in shell(project, "true", code=1).stderr
    os.close(closed.fd)
    closed.process.wait()
    assert project.read("closed.txt", "refs/cyberine/edits/r/a") == "1\n"

    killed = Terminal(project)
    killed.answer("ready> ", "echo 2 > killed.txt\n")
    killed.answer("ready> ", "")
    killed.process.send_signal(signal.SIGKILL)
    killed.process.wait()
    os.close(killed.fd)
    eventually(lambda: not project.processes())
    if killed_release == "0.2":
        [path] = project.root.rglob("lease.json")
        lease = json.loads(path.read_text())
        lease["ticket"] = lease.pop("step_id") | {"key": lease.pop("shell_base")}
        path.write_text(json.dumps(lease))

    last = Terminal(project)
    last.answer(
        "ready> ", "touch ~/escaped; echo good > out.txt; sh -c 'echo a$0; exec sleep 999' sleep\n"
    )
    last.answer("asleep", "\x03")
    last.answer("ready> ", "exit\n")
    last.answer("Keep them", "y\n")
    last.answer("cyberine land r", "")
    assert last.process.wait() == 0
    os.close(last.fd)

    assert (project.state()["state"], project.landings()) == ("ready", [])
    assert [project.read(f"{name}.txt", FINAL) for name in ("closed", "killed", "out")] == [
        "1\n",
        "2\n",
        "good\n",
    ]
    assert not (project.home / "escaped").exists()


def test_a_manual_candidate_has_the_edits_of_both_its_worktrees(project):
    project.configure_user(sandbox="off")
    project.engine("a", "echo good a > out.txt")
    project.engine("b", "echo bad > out.txt")
    kept = Path(
        project.run("--manual", "--fleet=a,b", f"--check={CHECK}", code=3)["worktrees"]["b"]
    )
    assert "several candidates: a, b" in shell(project, "true", code=2).stderr
    project.write({"before.txt": "1\n"}, kept)

    shell(project, "echo no > out.txt", "b", "--discard")
    done = shell(
        project, "test -e before.txt; grep bad out.txt; echo good b > out.txt", "b", "--keep"
    )
    assert "kept in b: passed" in done.stderr
    project.write({"after.txt": "2\n"}, kept)
    project.cli("pick", "r", "b")

    assert [project.read(f"{name}.txt") for name in ("before", "out", "after")] == [
        "1\n",
        "good b\n",
        "2\n",
    ]
    assert "no\n" in project.kept("out.txt")


def test_edits_follow_a_result_that_changes_while_the_shell_is_open(project):
    project.configure_user(sandbox="off")
    project.engine("a", 'echo "$CYBERINE_CHUNK" > "$CYBERINE_CHUNK.txt"', fix="echo told > one.txt")
    project.run("--fleet=a", "--check=true", "--no-land", project.plan(chunk("one"), chunk("two")))
    shell(project, "echo more >> two.txt", "two", "--keep")
    script = "echo mine > one.txt; touch $DESK/open; until [ -e $DESK/go ]; do sleep 0.05; done"
    opened = project.spawn("cyberine", "shell", "r", "--keep", "--", "sh", "-c", script)
    project.await_file("open")

    project.cli("tell", "r", "Change one")
    project.signal("go")

    assert opened.wait() == 1
    assert "conflict" in opened.output.read_text()
    assert "conflict" in shell(project, "grep '<<<' one.txt", "--keep", code=1).stderr
    shell(project, "echo both > one.txt", "--keep")
    project.cli("land", "r")
    assert (project.read("one.txt"), project.read("two.txt")) == ("both\n", "two\nmore\n")
