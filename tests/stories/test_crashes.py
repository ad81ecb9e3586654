import json
import signal

import pytest

from tests.project import IN_A_LANDING, chunk, eventually

STRAY = "setsid sleep 600 & (setsid env -i DESK=$DESK sleep 601 &)"


def hang_once(name):
    return f"if mkdir $DESK/once; then {STRAY}; touch $DESK/{name}; sleep 600; fi"


@pytest.fixture(params=["auto", "off"])
def either(project, request):
    project.configure_user(sandbox=request.param)
    return project


@pytest.mark.parametrize("ending", ["exit", "timeout", "cancel", "ctrl-c", "kill"])
def test_no_child_outlives_its_job_and_its_edits_are_kept(either, ending):
    rest = "" if ending == "exit" else "; touch $DESK/began; sleep 602"
    either.engine("a", f"echo half > x.txt; {STRAY}{rest}")
    driver = either.start("--fleet=a", f"--timeout={'3s' if ending == 'timeout' else '5m'}")
    if ending in ("cancel", "ctrl-c", "kill"):
        either.await_file("began")
        eventually(lambda: len(either.processes("sleep 60")) == 3, "the strays' start")
    if ending == "kill":
        driver.kill()
        eventually(lambda: not either.processes(), "the agents' end")
    if ending == "ctrl-c":
        driver.send_signal(signal.SIGINT)
    elif ending in ("cancel", "kill"):
        either.cli("cancel", "r")

    assert driver.wait() == {"exit": 0, "timeout": 0, "kill": -9}.get(ending, 1)
    assert either.processes() == []
    assert either.kept("x.txt") == {"half\n"}
    assert "+half" in either.cli("diff", "r", "a").stdout
    assert either.state()["state"] == ("ready" if ending in ("exit", "timeout") else "cancelled")


@pytest.mark.parametrize("moment", ["plan", "chunk", "check", "review"])
def test_a_killed_driver_resumes_without_paying_twice(project, moment):
    def at(name):
        return hang_once("now") if name == moment else "true"

    plan = json.dumps({"chunks": [chunk("x"), chunk("y", after="x")]})
    work = f"echo 1 > $CYBERINE_CHUNK.txt; if [ $CYBERINE_CHUNK = y ]; then {at('chunk')}; fi"
    project.engine(
        "a",
        work,
        plan=f"{at('plan')}; echo '{plan}'",
        review=f"{at('review')}; echo VERDICT: approve",
    )
    driver = project.start("--mode=swarm", "--fleet=a", f"--check={at('check')}")
    project.await_file("now")
    interrupted = [] if moment == "check" else project.calls()[-1:]

    driver.kill()
    eventually(lambda: not project.processes(), "the agents' end")
    assert "no driver" in project.cli("status").stdout
    project.cli("resume", "r")

    once_each = ["a plan", "a implement x", "a implement y", "a review"]
    assert sorted(project.calls()) == sorted(once_each + interrupted)
    assert (project.landings(), project.git("status", "--porcelain")) == (["r"], "")


@pytest.mark.parametrize(
    "victims",
    [
        ["cyberine run"],
        ["landing.target"],
        ["read-tree"],
        ["update-ref -m"],
        ["cyberine run", "landing.target", "update-ref -m", "read-tree"],
    ],
)
def test_a_kill_half_way_through_the_landing_leaves_one_merge_and_a_whole_checkout(
    project, victims
):
    # The filter stalls the checkout's update at m.txt: a.txt is new by then, and z.txt still old.
    stall = (
        f"if {IN_A_LANDING} && mkdir $DESK/once; then touch $DESK/now; "
        "until [ -e $DESK/go ]; do sleep 0.05; done; fi; cat"
    )
    project.commit(
        {
            "a.txt": "old\n",
            "z.txt": "old\n",
            "gone.txt": "old\n",
            "mine.txt": "old\n",
            ".gitattributes": "m.txt filter=slow\n",
        }
    )
    project.git("config", "filter.slow.smudge", stall)
    project.write({"mine.txt": "edited\n"})
    project.engine("a", "rm gone.txt; for f in a m z; do echo new > $f.txt; done")
    driver = project.start("--fleet=a", "--check=true")
    project.await_file("now")

    for process in [process for word in victims for process in project.processes(word)]:
        process.kill()
    project.signal("go")
    driver.wait()
    project.cli("resume", "r")

    assert (project.landings(), len(project.calls())) == (["r"], 1)
    assert project.git("status", "--porcelain") == " M mine.txt"
    assert (project.path / "z.txt").read_text() == "new\n"
    assert list((project.path / ".git").glob("**/*.lock")) == []


def test_an_edit_made_after_a_landing_was_cut_short_is_not_overwritten(project):
    stall = f"if {IN_A_LANDING} && mkdir $DESK/once; then touch $DESK/now; sleep 600; fi; cat"
    project.commit({"z.txt": "old\n", ".gitattributes": "m.txt filter=slow\n"})
    project.git("config", "filter.slow.smudge", stall)
    project.engine("a", "for f in m z; do echo new > $f.txt; done")
    project.start("--fleet=a", "--check=true")
    project.await_file("now")
    project.end_processes()
    project.write({"z.txt": "mine\n"})

    project.cli("resume", "r")

    assert (project.read("z.txt"), (project.path / "z.txt").read_text()) == ("new\n", "mine\n")


def test_a_lock_on_the_runs_ref_fails_clearly_and_resume_works_afterwards(project):
    project.engine("a", "touch $DESK/began; await go; echo 1 > x.txt")
    driver = project.start("--fleet=a", "--check=true")
    project.await_file("began")
    project.write({".git/refs/cyberine/runs/r.lock": ""})
    project.signal("go")

    assert driver.wait() == 1
    assert "r.lock" in driver.output.read_text()

    (project.path / ".git/refs/cyberine/runs/r.lock").unlink()
    project.cli("resume", "r")
    assert (project.landings(), len(project.calls())) == (["r"], 1)


def test_a_full_disk_pauses_the_run_until_there_is_space(project):
    if project.execute("unshare", "-rm", "true").returncode:
        pytest.skip("no mount namespace is to be had for a small disk")
    project.configure_user(sandbox="off", notify='touch "$DESK/notified"')
    project.engine("a", 'echo 1 > x.txt; cat /dev/zero > "$DISK/filler" 2>/dev/null; true')
    story = """
        mount -t tmpfs -o size=8m small "$DISK" && cp -a . "$DISK/repo" && cd "$DISK/repo" || exit
        cyberine run task --id=r --fleet=a --check=true >&2 &
        until [ -e "$DESK/notified" ] || ! kill -0 $!; do sleep 0.1; done
        cyberine status; rm "$DISK/filler"; wait $! && cat x.txt
    """
    (project.root / "disk").mkdir()

    done = project.execute(
        "unshare", "-rm", "sh", "-c", story, env={"DISK": str(project.root / "disk")}
    )

    assert "Traceback" not in done.stderr
    assert "work is paused (full disk)" in done.stdout
    assert (done.stdout.splitlines()[-1], len(project.calls())) == ("1", 1)


def test_work_that_git_cannot_take_stays_in_its_worktree_and_the_run_ends(project):
    project.commit({".gitattributes": "x.txt filter=picky\n"})
    for key, value in {
        "clean": "test -e $DESK/mended && cat",
        "smudge": "cat",
        "required": "true",
    }.items():
        project.git("config", f"filter.picky.{key}", value)
    project.engine("a", "echo 1 > x.txt")

    assert "stays in" in project.run("--fleet=a", "--check=true", code=1)["reason"]
    project.cli("gc", "--older-than=0")

    project.signal("mended")
    assert project.json("resume", "r")["merge"] == "merged"
    assert len(project.calls()) == 1
