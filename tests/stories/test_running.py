"""Looking after an installation: remotes, the daemon's health, sharing, backups and removal."""

import asyncio
import json
import os
import shutil
import signal
import stat
from datetime import timedelta
from pathlib import Path
from unittest.mock import patch

import psutil
import pytest

from cyberined.api.maintenance import archive_old_runs
from cyberined.git.repository import Repository
from cyberined.system.files import write_atomically
from tests.project import eventually
from tests.stories.test_archive import archive_all


def findings(project, *flags, **how):
    return {one["subject"]: one for one in project.json("doctor", *flags, code=None, **how)}


def test_init_and_doctor_compare_the_target_with_its_remote(project):
    project.engine("a")
    project.configure(check="test -e theirs", fleet=["a"])
    clone, bare = project.root / "clone", project.root / "bare.git"
    project.git("clone", "--quiet", ".", str(clone))
    project.git("clone", "--quiet", "--bare", ".", str(bare))
    assert "`cyberine init --upstream origin`" in project.cli("init", cwd=clone).stdout
    assert "origin" in project.cli("init", "--upstream=orign", cwd=clone, code=2).stderr
    project.git("remote", "add", "gone", str(project.root / "gone"), cwd=clone)
    assert "does not answer" in project.cli("init", "--upstream=gone", cwd=clone, code=1).stderr
    assert "upstream" not in (clone / ".git/config").read_text()

    project.git("commit", "--quiet", "--allow-empty", "-m", "Ours", cwd=clone)
    said = project.cli("init", "--upstream=origin", cwd=clone).stdout
    assert "main has 1 commit that runs will not see" in said
    project.commit({"theirs": ""})
    found = findings(project, cwd=clone)
    assert found["upstream"]["status"] == "problem"
    assert "diverged, by 1 commit here and 1 there" in found["upstream"]["detail"]
    assert "passes in a fresh worktree of origin/main" in found["check"]["detail"]

    project.git("push", "--quiet", str(bare), "main", cwd=clone)
    assert "have diverged" in project.cli("init", cwd=bare).stdout
    project.git("remote", "set-url", "origin", str(project.root / "gone"), cwd=clone)
    assert "cannot fetch" in findings(project, "--quick", cwd=clone)["upstream"]["detail"]
    project.cli("init", "--no-upstream", cwd=clone)
    assert "upstream" not in (clone / ".git/config").read_text()
    # Only cyberine has fetched the remote's commit, so git's own origin/main lacks it.
    detail = findings(project, "--quick", cwd=clone)["upstream"]["detail"]
    assert "as last fetched, main and origin/main have diverged" in detail
    project.configure_user(pull_request=True)
    detail = findings(project, "--quick", cwd=clone)["upstream"]["detail"]
    assert detail == "runs start from origin/main, and are proposed there"


def test_undo_takes_back_what_init_did_and_says_how_to_remove_the_rest(project):
    git_dir, registry = project.path / ".git", project.home / ".config/cyberine/repositories"
    project.write({"hooks/pre-receive": "#!/bin/sh\necho mine\n"}, git_dir)
    project.git("config", "receive.advertisePushOptions", "false")
    project.git("config", "notes.displayRef", "refs/notes/mine")
    project.git("remote", "add", "self", str(project.path))
    registry.write_text("# mine\n/elsewhere\n")

    def snapshot():
        paths = (git_dir / "config", registry, *(git_dir / "hooks").iterdir())
        return {path: (path.read_text(), path.stat().st_mode) for path in paths}

    before = snapshot()
    project.engine("a", "echo 1 > x.txt")
    project.cli("init")
    project.run("--fleet=a", id="old")
    assert archive_all(project) == ["old"]
    assert project.git("config", "gc.cruftPacks") == "true"
    project.run("--fleet=a", "--manual", code=3)
    project.cli("init", "--upstream=self")
    for _ in range(2):
        said = project.cli("init", "--undo").stdout
        assert snapshot() == before
    assert project.verdict()["run"] == project.state()["id"] == "r"
    assert (project.path / "cyberine.toml").exists()

    removal = project.execute("sh", "-ec", said.partition("run here:\n")[2])
    assert removal.returncode == 0, removal.stderr
    assert project.refs("refs") == ["refs/heads/main"]
    assert project.git("worktree", "list").count("\n") == 0
    assert not [
        *project.path.glob("cyberine*"),
        *git_dir.glob("cyberine*"),
        *project.home.glob(".local/state/*/my-repo*"),
    ]


def test_hooks_that_serve_another_repository_too_outlast_an_undo(project):
    other, hook = project.root / "other", project.home / "hooks/pre-receive"
    project.git("config", "--global", "core.hooksPath", str(hook.parent))
    project.git("init", "--quiet", "--bare", str(other))
    project.cli("init")
    project.cli("init", cwd=other)
    assert f"also serve {other}" in project.cli("init", "--undo").stdout
    assert hook.exists()
    project.cli("init", "--undo", cwd=other)
    assert not hook.exists()


def test_doctor_notices_a_frozen_or_outdated_daemon_and_missing_linger(project):
    def daemon_finding():
        found = findings(project, "--quick")["daemon"]
        return f"{found['status']}: {found['detail']}"

    daemon = project.daemon()
    project.write({".config/systemd/user/cyberined.service": ""}, project.home)
    project.add_program("loginctl", "#!/bin/sh\necho Linger=no\n")
    found = eventually(lambda: (f := findings(project))["daemon"]["status"] == "ok" and f)
    assert found["linger"]["remedy"] == "Run `loginctl enable-linger`."

    daemon.send_signal(signal.SIGSTOP)
    eventually(lambda: psutil.Process(daemon.pid).status() == psutil.STATUS_STOPPED)
    assert daemon_finding() == f"problem: frozen: process {daemon.pid} is suspended"

    # The stopped daemon holds the locks, and its record now names a process that runs.
    [record] = (project.path / ".git/cyberine/locks/daemons").iterdir()
    _, package, digest = json.loads(record.read_text())
    record.write_text(json.dumps([os.getpid(), package, f"not {digest}"]))
    assert "problem: outdated: cyberine has changed" in daemon_finding()
    os.utime(record, (0, 0))
    assert "has done nothing for" in daemon_finding()
    record.unlink()  # the first release kept none
    assert "problem: outdated" in daemon_finding()


@pytest.fixture
def private_umask():
    earlier = os.umask(0o077)
    yield
    os.umask(earlier)


@pytest.mark.parametrize("value", ["group", "true", "2", "0640", "0600", "umask", "false"])
def test_a_file_gets_the_mode_that_git_would_give_it(tmp_path, blank, private_umask, value):
    blank.git("init", "--quiet", "--bare", "--template=", f"--shared={value}")
    blank.git("config", "core.sharedRepository", value)
    blank.git("update-ref", "refs/a/b", blank.git("hash-object", "-w", "--stdin"))

    write_atomically(Repository(blank.path, None).git_dir / "ours/b", "")

    for name in ("", "b"):
        ours, gits = blank.path / "ours" / name, blank.path / "refs/a" / name
        assert oct(ours.stat().st_mode) == oct(gits.stat().st_mode)


def test_all_that_is_written_in_a_shared_repository_is_open_to_the_group(project, private_umask):
    box = project.root / "box.git"
    project.git(
        "init", "--quiet", "--bare", "--initial-branch=main", "--template=", "--shared", box
    )
    project.git("push", "--quiet", str(box), "main")
    project.engine("a", "echo 1 > x.txt")
    project.cli("init", cwd=box)
    commit = project.request("Do it\n\nCyberine-Fleet: a,a\nCyberine-Check: true")
    project.git("push", "--quiet", "-o", "repairs=0", box, f"{commit}:refs/cyberine/requests/r")
    assert project.json("resume", "r", cwd=box)["merge"] == "merged"

    def closed(path):
        mode = path.stat().st_mode
        return mode & 0o070 != (mode & 0o700) >> 3 or (path.is_dir() and not mode & stat.S_ISGID)

    assert [str(path.relative_to(box)) for path in box.rglob("*") if closed(path)] == []


def test_a_restored_backup_adopts_its_runs_and_a_clone_cannot(project):
    project.engine("a", '[ $CYBERINE_RUN != cut ] || await gate; echo 1 > "$CYBERINE_RUN.txt"')
    project.configure(check="true", fleet=["a"])
    project.run(id="landed")
    with patch.dict(os.environ, project.env, clear=True):
        repo = Repository(project.path / ".git", project.path)
        assert asyncio.run(archive_old_runs(repo, latest=0, recent=timedelta(0), batch=1))
    project.git("clone", "--quiet", "--mirror", ".", archived := project.root / "archived")
    assert "adopted 1 run;" in project.cli("init", "--adopt", "--force", cwd=archived).stdout
    project.run("--no-land", id="ready")
    driver = project.start(id="cut")
    eventually(lambda: len(project.calls("implement")) == 3)
    driver.terminate()
    driver.wait()
    project.signal("gate")
    project.push("queued")
    clone, backup, restored = (project.root / name for name in ("clone", "backup", "restored"))
    project.git("clone", "--quiet", ".", clone)
    project.cli("sync", cwd=clone)
    assert "no runs to adopt" in project.cli("init", "--adopt", "--force", cwd=clone, code=2).stderr

    project.git("clone", "--quiet", "--mirror", ".", backup)
    assert "init --adopt" in findings(project, "--quick", cwd=backup)["runs"]["remedy"]
    assert "the original is still at" in project.cli("init", "--adopt", cwd=backup, code=1).stderr
    shutil.rmtree(project.path)
    shutil.rmtree(project.home / ".local/state")
    project.git("clone", "--quiet", "--mirror", backup, restored, cwd=project.root)
    project.path = Path(restored)

    said = project.cli("init", "--adopt").stdout
    assert "adopted 3 runs" in said
    assert "without their push options: queued" in said
    assert "already" in project.cli("init", "--adopt").stdout
    assert project.json("land", "ready")["merge"] == "merged"
    assert project.json("undo", "landed")["undone"] == project.tip()
    assert project.json("resume", "cut")["merge"] == "merged"
    project.daemon()
    assert project.rested("queued")["state"] == "completed"
    assert project.git("remote") == ""
    assert project.landings() == ["landed", "ready", "cut", "queued"]
    assert len(project.calls("implement")) == 5  # twice only for the job that was interrupted
