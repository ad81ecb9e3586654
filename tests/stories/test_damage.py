"""What a full disk, a crash or a power loss leaves behind."""

import asyncio
import sys

import pytest

from cyberined.api.crash_damage import damage
from cyberined.git.branch_update import recover_branch_update
from cyberined.git.repository import Repository
from tests.project import IN_A_LANDING, eventually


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
    repair(project)
    assert project.json("land", "r")["merge"] == "merged"
    assert len(project.calls("implement")) == 2
    project.git("fsck")


@pytest.mark.parametrize(
    "name", ["refs/cyberine/runs/r~2", "refs/cyberine/results/r/a", "cyberine-identity"]
)
def test_other_damage_is_repaired_with_nothing_lost(project, name):
    project.run("--no-land")
    results = project.git("for-each-ref", "refs/cyberine/results")
    truncate(file_of(project, name))
    project.cli("show", "r", code=None)

    repair(project)

    assert "r ready" in project.cli("show", "r").stdout
    assert project.git("for-each-ref", "refs/cyberine/results") == results
    assert project.json("land", "r")["merge"] == "merged"


@pytest.mark.parametrize("content", ["", '["half', "\0\0\0"])
def test_damaged_records_of_interrupted_work_stop_no_landing(project, content):
    records = ("moving/main", "changing-refs", "adding-worktree")
    project.write({f".git/cyberine/{name}": content for name in records})
    debris = ("packed-refs.lock", "refs/heads/main.lock", "index.lock", "worktrees/half/locked")
    project.write({f".git/{name}": "" for name in debris})
    assert len(found(project)) == 3

    assert project.run()["merge"] == "merged"

    assert found(project) == []
    assert [name for name in debris if (project.path / ".git" / name).exists()] == []


@pytest.mark.parametrize("repaired", [False, True])
def test_a_half_updated_checkout_is_restored_though_the_record_is_empty(project, repaired):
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

    if repaired:
        repair(project)
        assert project.git("status", "--porcelain") == "M  mine.txt"
    project.cli("resume", "r")

    assert (project.landings(), project.git("status", "--porcelain")) == (["r"], "M  mine.txt")


def test_a_request_is_not_run_without_its_damaged_push_options(project):
    project.cli("init")
    project.git("config", "receive.advertisePushOptions", "true")
    commit = project.request("Do the task")
    project.git("push", "-o", "land=never", ".", f"{commit}:refs/cyberine/requests/r")
    truncate(*(project.path / ".git/cyberine/push-options").iterdir())
    project.daemon()

    assert "pushed with are damaged" in project.rested()["reason"]
    assert project.calls() == []
    repair(project)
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
def test_a_disk_that_fills_during_a_landing_is_named_with_the_checkouts_state(project, stays_full):
    if project.execute("unshare", "-rm", "true").returncode:
        pytest.skip("no mount namespace is to be had for a small disk")
    project.configure_user(sandbox="off")
    project.commit({"a.txt": "old\n", "gone.txt": "old\n", ".gitattributes": "*.txt filter=fill\n"})
    if stays_full:  # another program takes whatever is freed
        fill = f'{IN_A_LANDING} && cat /dev/zero >> "$DISK/filler" 2>/dev/null; cat'
        project.git("config", "filter.fill.smudge", f'[ -e "$DESK/freed" ] && exec cat; {fill}')
    project.engine("a", "rm gone.txt; echo new > a.txt; yes | head -c 6000000 > big.bin")
    story = """
        mount -t tmpfs -o size=12m small "$DISK" && cp -a . "$DISK/repo" && cd "$DISK/repo" || exit
        head -c 8000000 /dev/zero > "$DISK/filler"
        cyberine run task --id=r > "$DESK/said" 2>&1
        git status --porcelain > "$DESK/status"
        rm "$DISK/filler"; touch "$DESK/freed"
        $(grep -oE 'cyberine (land|resume) r' "$DESK/said" | tail -n 1) >&2 &&
        cat a.txt && wc -c < big.bin && git status --porcelain
    """
    (project.root / "disk").mkdir()

    done = project.execute(
        "unshare", "-rm", "sh", "-c", story, env={"DISK": str(project.root / "disk")}
    )

    said = (project.desk / "said").read_text()
    assert "is full" in said
    assert not any(word in said for word in ("Traceback", "notes", "moved each"))
    if stays_full:
        assert "is partly updated" in said
    else:
        assert "as it was before the landing" in said
        assert (project.desk / "status").read_text() == ""
    assert done.stdout == "new\n6000000\n", done.stderr


def test_a_move_with_no_record_is_rolled_back_whichever_commit_it_was_to(project):
    old, *commits = [project.commit({"file": f"{number}\n"}) for number in range(3)]
    # The files and the index are those of the last commit, and the branch has not moved yet.
    project.git("reset", "--quiet", "--soft", old)
    project.write({".git/index.lock": "", ".git/cyberine/moving/main": ""})

    async def recover():
        async def candidates():
            return commits

        await recover_branch_update(await Repository.discover(project.path), "main", candidates)

    asyncio.run(recover())

    assert (project.git("status", "--porcelain"), project.tip()) == ("", old)
