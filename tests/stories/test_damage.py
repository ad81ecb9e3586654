"""What a full disk, a crash or a power loss leaves behind."""

import asyncio
import json
import sys

import pytest

from cyberined.api.crash_damage import damage
from cyberined.git.repository import Repository
from tests.project import IN_A_LANDING, chunk, eventually


@pytest.fixture
def project(project, monkeypatch):
    monkeypatch.setenv("HOME", str(project.home))
    project.engine("a", 'echo 1 > "$CYBERINE_RUN.txt"')
    project.configure(fleet=["a"], check="true")
    return project


def found(project):
    async def look():
        return await damage(await Repository.discover(project.path))

    return asyncio.run(look())


def repair(project):
    problems = found(project)
    assert problems
    for problem in problems:
        done = project.execute("sh", "-c", problem.repair)
        assert done.returncode == 0, (problem, done.stderr)
    assert found(project) == []


def truncate(path, share=0.0):
    path.chmod(0o644)
    data = path.read_bytes()
    path.write_bytes(data[: int(len(data) * share)])


def file_of(project, name):
    if (ref := project.path / ".git" / name).exists():
        return ref
    oid = project.tip(name)
    return project.path / ".git/objects" / oid[:2] / oid[2:]


def states(project):
    return {row["id"]: row["state"] for row in project.json("status")}


@pytest.mark.parametrize(
    ("name", "share"),
    [
        ("refs/cyberine/runs/r", 0),
        ("refs/cyberine/requests/r", 0),
        ("refs/cyberine/claims/r", 0.5),
        ("refs/cyberine/runs/r^0", 0),
        ("refs/cyberine/runs/r^{tree}", 0),
        ("refs/cyberine/runs/r:run.json", 0.5),
    ],
)
def test_a_damaged_ref_or_object_harms_only_its_run_and_can_be_repaired(project, name, share):
    project.run("--no-land")
    assert found(project) == []
    truncate(file_of(project, name), share)

    daemon = project.daemon()
    commit = project.request("Do the task")
    project.git("update-ref", "refs/cyberine/requests/other", commit)

    assert project.rested("other")["merge"] == "merged"
    assert states(project) == {"r": "unreadable", "other": "completed"}
    assert "unreadable" in project.cli("status").stdout
    project.cli("show", "r", code=None)
    daemon.terminate()
    daemon.wait()
    results = project.git("for-each-ref", "refs/cyberine/results")
    repair(project)

    assert project.git("for-each-ref", "refs/cyberine/results") == results
    assert len(project.calls("implement")) == 2
    if "/runs/" in name:
        assert states(project) == {"other": "completed"}
        project.git("merge", "refs/cyberine/results/r/final")
    else:
        project.cli("land", "r")
    assert project.read("r.txt") == "1\n"


def test_a_damaged_identity_is_restored(project):
    project.run("--no-land")
    truncate(file_of(project, "cyberine-identity"))

    repair(project)

    assert project.json("land", "r")["merge"] == "merged"


def test_the_work_beside_a_damaged_lease_is_kept(project):
    project.engine("a", 'echo 1 > "$CYBERINE_RUN.txt"; touch "$DESK/now"; await go')
    project.start()
    project.await_file("now")
    project.end_processes()
    eventually(lambda: not project.processes())
    for lease in project.home.glob(".local/state/cyberine/*/worktrees/*/lease*.json"):
        truncate(lease)
    project.signal("go")

    assert project.run(id="other")["merge"] == "merged"
    repair(project)

    assert len(list(project.home.glob("cyberine-work-*/r.txt"))) == 1
    assert project.json("resume", "r")["merge"] == "merged"


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_each_record_is_flushed_with_its_directory(project):
    spy = (
        "import os\nflush = os.fsync\ndef fsync(fd):\n"
        "    with open(os.environ['DESK'] + '/flushed', 'a') as log:\n"
        "        print(os.readlink(f'/proc/self/fd/{fd}'), file=log)\n"
        "    flush(fd)\nos.fsync = fsync\n"
    )
    project.write({"sitecustomize.py": spy}, project.root / "site")
    project.cli("init")
    project.git("config", "receive.advertisePushOptions", "true")
    request = f"{project.request('Do the task')}:refs/cyberine/requests/r"
    project.env["PYTHONPATH"] = str(project.root / "site")
    project.git("push", "-o", "mode=swarm", ".", request)
    project.engine("a", "echo 1 > x.txt", plan=f"echo '{json.dumps({'chunks': [chunk('x')]})}'")
    project.cli("resume", "r")

    flushed = (project.desk / "flushed").read_text()
    records = (
        "moving/.main",
        "push-options/.",
        ".changing-refs",
        ".adding-worktree",
        ".lease-flushed.json",
    )
    others = (".cyberine-identity", "cyberine-index", "locks/refs", "moving\n", "push-options\n")
    assert [name for name in (*records, *others) if f"/{name}" not in flushed] == []


@pytest.mark.parametrize("content", ["", '["half', "\0\0\0"])
def test_damaged_records_of_interrupted_work_stop_no_landing(project, content):
    records = ("moving/main", "changing-refs", "adding-worktree")
    project.write({f".git/cyberine/{name}": content for name in records})
    debris = ("packed-refs.lock", "refs/heads/main.lock")
    project.write({f".git/{name}": "" for name in debris})

    assert project.run()["merge"] == "merged"

    left = [*debris, *(f"cyberine/{name}" for name in records)]
    assert [name for name in left if (project.path / ".git" / name).exists()] == []


def test_a_move_whose_record_is_damaged_overwrites_nothing_and_holds_only_its_run(project):
    stall = f"if {IN_A_LANDING} && mkdir $DESK/now; then sleep 600; fi; cat"
    old = dict.fromkeys(["a.txt", "gone.txt", "mine.txt", "z.txt"], "old\n")
    project.commit(old | {".gitattributes": "m.txt filter=slow\n"})
    project.git("config", "filter.slow.smudge", stall)
    project.write({"mine.txt": "staged\n"})
    project.git("add", "mine.txt")
    project.engine("a", "rm gone.txt; mkdir d; for f in a d/e m z; do echo new > $f.txt; done")
    project.start()
    project.await_file("now")
    project.end_processes()
    eventually(lambda: not project.processes())
    truncate(project.path / ".git/cyberine/moving/main")
    project.write({"a.txt": "the user's\n"})
    project.engine("b", "echo 1 > other.txt")

    assert project.run("--fleet=b", id="other")["merge"] == "merged"
    reason = project.json("resume", "r", code=3)["reason"]

    assert "in the way: d/e.txt" in reason
    assert (project.path / "a.txt").read_text() == "the user's\n"
    project.git("stash", "--include-untracked", "--keep-index")
    project.cli("land", "r")
    assert sorted(project.landings()) == ["other", "r"]
    assert project.git("status", "--porcelain") == "M  mine.txt"


def test_a_request_is_not_run_without_its_damaged_push_options(project):
    project.cli("init")
    project.git("config", "receive.advertisePushOptions", "true")
    commit = project.request("Do the task")
    project.git("push", "-o", "land=never", ".", f"{commit}:refs/cyberine/requests/r")
    truncate(*(project.path / ".git/cyberine/push-options").iterdir())
    project.daemon()

    reason = project.rested()["reason"]
    assert "pushed with are damaged" in reason
    assert project.calls() == []
    project.execute("sh", "-c", reason.split("`")[1])
    assert project.json("resume", "r")["merge"] == "merged"


@pytest.mark.parametrize(
    ("deed", "said"),
    [("raise MemoryError('none left')", "MemoryError: none left"), ("os.abort()", "signal 6")],
)
def test_a_crash_of_the_process_that_moves_the_target_is_named(project, deed, said):
    crash = (
        f"import asyncio, os, sys\ndef crash(work): work.close(); {deed}\n"
        "if 'cyberined.landing.target' in sys.orig_argv: asyncio.run = crash\n"
    )
    project.write({"sitecustomize.py": crash}, project.root / "site")

    reason = project.run(code=3, env={"PYTHONPATH": str(project.root / "site")})["reason"]

    assert said in reason
    assert "Your checkout is unchanged" in reason
    assert project.json("land", "r")["merge"] == "merged"


@pytest.mark.skipif(sys.platform != "linux", reason="it needs a mount namespace")
@pytest.mark.parametrize("stays_full", [False, True])
def test_a_disk_that_fills_during_a_landing_holds_or_pauses_it_and_loses_nothing(
    project, stays_full
):
    if project.execute("unshare", "-rm", "true").returncode:
        pytest.skip("no mount namespace is to be had for a small disk")
    project.configure_user(sandbox="off", notify='cat > "$DESK/new"; mv "$DESK/new" "$DESK/told"')
    project.commit({"a.txt": "old\n", "gone.txt": "old\n", ".gitattributes": "*.txt filter=fill\n"})
    if stays_full:  # another program takes whatever is freed
        fill = f'{IN_A_LANDING} && cat /dev/zero >> "$DISK/filler" 2>/dev/null; cat'
        project.git("config", "filter.fill.smudge", f'[ -e "$DESK/freed" ] && exec cat; {fill}')
    project.engine("a", "rm gone.txt; echo new > a.txt; yes | head -c 6000000 > big.bin")
    story = """
        mount -t tmpfs -o size=12m small "$DISK" && cp -a . "$DISK/repo" && cd "$DISK/repo" || exit
        head -c 8000000 /dev/zero > "$DISK/filler"
        cyberine run task --id=r > "$DESK/said" 2>&1 &
        until [ -e "$DESK/told" ] || ! kill -0 $!; do sleep 0.1; done
        cp "$DESK/told" "$DESK/first told"; git status --porcelain > "$DESK/status"
        touch "$DESK/freed"; rm "$DISK/filler"; wait
        $(grep -oE 'cyberine (land|resume) r' "$DESK/said" | tail -n 1) >&2 &&
        cat a.txt && wc -c < big.bin && git status --porcelain
    """
    (project.root / "disk").mkdir()

    done = project.execute(
        "unshare", "-rm", "sh", "-c", story, env={"DISK": str(project.root / "disk")}
    )

    said = (project.desk / "said").read_text()
    told = json.loads((project.desk / "first told").read_text())
    assert "is full" in told["reason"]
    assert not any(word in said for word in ("Traceback", "notes", "moved each"))
    if stays_full:
        assert (told["pause"]["kind"], "cyberine resume" in said) == ("disk", False)
    else:
        assert "as it was before the landing" in said
        assert (project.desk / "status").read_text() == ""
    assert done.stdout == "new\n6000000\n", done.stderr
