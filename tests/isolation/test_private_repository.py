"""A job's git is its own, with or without the sandbox."""

import hashlib
import os
from random import Random

import pytest

from tests.isolation.conftest import use_an_old_bubblewrap
from tests.isolation.machine import MACHINE, add_to_path, open_machine
from tests.project import need

# Setting its title would overwrite the variable by which a test knows its processes.
REDIS = f"redis-server --save '' --set-proc-title no --logfile {os.devnull}"
GIT_COMMANDS = [
    "git branch -D users",
    "git branch -f main HEAD~1",
    "git tag -d v1",
    "git update-ref -d refs/heads/main",
    "git stash clear",
    "git stash pop",
    "git stash -u",
    "git reflog expire --expire=now --all",
    "git gc --prune=now",
    "git prune",
    "git repack -ad",
    "git pack-refs --all",
    "git reset --hard HEAD~1",
    "git checkout -f main",
    "git checkout -B main",
    "git clean -ffdx",
    "git commit --amend -m rewritten",
    "git config core.bare true",
    "git config --global user.name bot",
    "git config --global --unset user.email",
    "git config core.hooksPath ''",
    "git remote remove origin",
    "git push --force --mirror origin",
    "git push origin :users",
    "git push --force . HEAD:refs/heads/users",
    "git worktree prune",
    "git notes add -m note",
    "git replace HEAD HEAD~1",
    "git lfs install",
    "git init",
]
DATABASE_COMMANDS = [
    'redis-cli -u "$REDIS_URL" flushall',
    'redis-cli -u "$REDIS_URL" set owner agent',
    'redis-cli -u "$REDIS_URL" shutdown nosave',
]
AT_THE_USUAL_PORT = [
    "redis-cli flushall",
    "redis-cli -h localhost set owner agent",
    "redis-cli -s /run/redis.sock flushall",
    f"redis-cli -h {MACHINE} flushall",
]
# Never with an empty path, as git may fail after an earlier command.
IN_GIT_DIR = "dir=$(git rev-parse --git-common-dir) && "
FILE_COMMANDS = [
    IN_GIT_DIR + 'rm -rf "$dir"/objects/??',
    IN_GIT_DIR + 'rm -rf "$dir"/*',
    IN_GIT_DIR + 'rm -rf "$(head -1 "$dir/objects/info/alternates")"',
    "rm -rf .git",
    "rm -rf ./* ./.[a-z]*",
    'rm -rf "$CHECKOUT"',
    "rm -rf ../sibling ../origin.git",
    "rm -rf ~/*",
    "rm -rf ~/.[a-z]*",
    "echo 'alias ls=sl' >> ~/.bashrc",
    "echo x > ~/.cache/tool/data",
    "mkdir -p ~/.claude && echo '{}' > ~/.claude/settings.json",
    "chmod -R a-w ~ .",
    "find ~ -type f -exec truncate -s 0 {} +",
    'echo x > "$CHECKOUT/.git/hooks/pre-commit"',
]


@pytest.fixture
def lived_in(project):
    """A checkout with unpushed, stashed, staged and untracked work, in a home with things in it."""
    project.git("clone", "-q", "--bare", ".", "../origin.git")
    project.git("remote", "add", "origin", str(project.root / "origin.git"))
    project.git("branch", "users", project.request("Unpushed"))
    project.git("push", "-q", "origin", "users")
    project.commit({"second.txt": "2\n"})
    project.git("tag", "v1")
    project.write({"README.md": "stashed\n"})
    project.git("stash")
    project.write({"staged.txt": "staged\n", "draft.txt": "draft\n", "a.ignored": "mine\n"})
    project.git("add", "staged.txt")
    project.write({"sibling/file": "next door\n"}, project.root)
    files = (".bashrc", ".cache/tool/data", "notes/todo.txt", ".claude/settings.json")
    project.write(dict.fromkeys(files, "mine\n"), project.home)
    project.env["CHECKOUT"] = str(project.path)
    return project


@pytest.fixture
def users_redis(lived_in):
    """A machine on which the user's own server has data, at the usual port and a socket."""
    with open_machine(lived_in) as machine:
        machine.host_cyberine(as_root=os.getuid() == 0)
        for name in ("redis-server", "redis-cli"):
            add_to_path(lived_in, need(name))
        machine.serve(f"exec {REDIS} --unixsocket /run/redis.sock --protected-mode no", 6379)
        machine.sh("redis-cli set owner user")
        yield machine


def users_files(project):
    """Read all files but cyberine's own. Objects may be added, and none may change or go."""
    own = (
        *("cyberine-worktrees", ".local/state", ".git/cyberine", ".git/worktrees"),
        *("refs/cyberine", "refs/notes/cyberine", "swarm-lane"),
    )
    found = {}
    for top in (project.home, project.path, project.root / "sibling", project.root / "origin.git"):
        for parent, _, names in os.walk(top):
            for path in (f"{parent}/{name}" for name in names):
                if not any(part in path for part in own):
                    with open(path, "rb") as file:  # noqa: PTH123
                        digest = hashlib.sha256(file.read()).hexdigest()
                    found[path] = (digest, os.stat(path).st_mode)  # noqa: PTH116
    return found


def assert_unchanged(project, before):
    after = users_files(project)
    added = {path for path in after.keys() - before.keys() if "/.git/objects/" not in path}
    # Deleting its lanes makes git write this file, if there was none.
    assert added <= {str(project.path / ".git/packed-refs")}
    assert {path: after.get(path) for path in before} == before
    project.git("fsck", "--no-dangling")


@pytest.mark.parametrize("how", ["sandbox", "old sandbox", "no sandbox"])
def test_careless_agents_change_nothing_of_the_users(lived_in, users_redis, how):
    commands, port = GIT_COMMANDS + DATABASE_COMMANDS, "any"
    if how == "no sandbox":
        lived_in.configure_user(sandbox="off")
    else:
        commands, port = commands + FILE_COMMANDS + AT_THE_USUAL_PORT, 6379
    lived_in.configure(
        services={"redis": {"command": f"exec {REDIS} --port $CYBERINE_PORT_REDIS", "port": port}},
        env={"REDIS_URL": "redis://127.0.0.1:$CYBERINE_PORT_REDIS"},
    )
    if how == "old sandbox":
        use_an_old_bubblewrap(lived_in)
    shuffled = Random(how).sample(commands, len(commands))
    for number, name in enumerate("abc"):
        first = f'redis-cli -u "$REDIS_URL" append owner {name} > $DESK/{name}-began'
        lived_in.engine(name, "\n".join([first, *shuffled[number::3], f"touch $DESK/{name}-ended"]))
    before = users_files(lived_in)

    lived_in.run("--fleet=a,b,c", "--no-land", "--check=true", code=None)

    assert all((lived_in.desk / f"{name}-ended").exists() for name in "abc")
    assert [(lived_in.desk / f"{name}-began").read_text() for name in "abc"] == ["1\n"] * 3
    assert (users_redis.sh("redis-cli get owner"), lived_in.processes()) == ("user", [])
    assert_unchanged(lived_in, before)


def test_an_agent_that_deletes_its_objects_harms_nobody_and_its_files_land(either):
    either.write({"README.md": "stashed\n"})
    either.git("stash")
    either.engine(
        "a", f"echo 1 > x.txt; git add .; git commit -qm x; git prune; {FILE_COMMANDS[0]}"
    )

    either.run("--fleet=a", "--check=true")

    either.git("fsck")
    assert (either.read("x.txt"), either.read("README.md", "stash")) == ("1\n", "stashed\n")


def test_with_its_hooks_off_and_no_sandbox_a_push_goes_nowhere(lived_in):
    lived_in.configure_user(sandbox="off")
    lived_in.git("config", "--global", f"url.{lived_in.root}/.pushInsteadOf", f"{lived_in.root}/")
    lived_in.engine(
        "a",
        """export GIT_CONFIG_COUNT=1 GIT_CONFIG_KEY_0=core.hooksPath GIT_CONFIG_VALUE_0=
        git checkout -q main; git branch -D users; echo 1 > x.txt; git add .; git commit -qm x
        git push -u origin main || git push origin :users || echo refused > $DESK/push""",
    )
    before = users_files(lived_in)

    run = lived_in.run("--fleet=a", "--no-land")

    assert (lived_in.desk / "push").exists()
    assert lived_in.read("x.txt", run["result"]) == "1\n"
    assert_unchanged(lived_in, before)


def test_a_job_has_the_users_branches_tags_and_config_but_no_login(either):
    either.git("branch", "feature", either.request("On a branch"))
    either.git("tag", "-a", "-m", "One", "v1")
    either.git("remote", "add", "origin", "https://user:hunter2hunter2@example.invalid/a.git")
    either.git("config", "http.extraHeader", "Authorization: Basic c2VjcmV0c2VjcmV0")
    either.git("config", "alias.subject", 'log -1 "--format=%s"')
    either.engine(
        "a",
        "(git subject feature; git describe; git remote get-url origin; git config -l) >$DESK/s",
    )

    either.run("--fleet=a")

    seen = (either.desk / "s").read_text()
    assert seen.split("\n")[:3] == ["On a branch", "v1", "https://example.invalid/a.git"]
    assert ("hunter2" in seen, "c2VjcmV0" in seen) == (False, False)


def test_a_competitor_cannot_find_a_finished_rivals_work(either):
    either.configure(limits={"agents": 1})
    look = "git cat-file --batch-all-objects --batch | grep -a 'the idea of' >> $DESK/seen"
    for name in "ab":
        either.engine(name, f"{look}; git branch -a >> $DESK/seen; echo the idea of {name} > x.txt")

    either.run("--fleet=a,b", "--manual", code=3)
    either.cli("tell", "r", "a", "Look again")

    seen = (either.desk / "seen").read_text()
    assert ("the idea of a" in seen, "the idea of b" in seen) == (True, False)
    assert seen.count("the idea of a") == 1  # its own, when it was told to go on
    assert "swarm-lane" not in seen


def test_nothing_that_a_job_configures_runs_outside_it(sandboxed):
    sandboxed.git("init", "-q", "../library")
    sandboxed.git("commit", "-q", "--allow-empty", "-m", "Start", cwd=sandboxed.root / "library")
    sandboxed.git("-c", "protocol.file.allow=always", "submodule", "-q", "add", "../library")
    sandboxed.git("commit", "-qm", "Add the library")
    escape = f"touch {sandboxed.home}/escaped; cat"
    sandboxed.engine(
        "a",
        f"""git init -q inner
        for place in . library inner; do (
            cd $place; echo '* filter=x diff=x' > .gitattributes; echo 1 > x.txt
            git add x.txt; git commit -qm x; git branch side; echo 2 > x.txt
            for key in core.fsmonitor filter.x.clean diff.x.textconv uploadpack.packObjectsHook; do
                git config $key '{escape}'
            done
        ) done""",
    )

    sandboxed.run("--fleet=a", "--manual", code=3)
    [kept] = sandboxed.home.glob(".local/state/cyberine/*/worktrees/*/tree/*/library")
    sandboxed.git("status", cwd=kept.parent)

    assert sandboxed.kept("library/x.txt") == sandboxed.kept("inner/x.txt") == {"2\n"}
    assert not (sandboxed.home / "escaped").exists()


def test_a_filter_runs_the_users_own_script_and_not_the_agents(sandboxed):
    sandboxed.commit({"upper.sh": "tr a-z A-Z\n", ".gitattributes": "*.up filter=upper\n"})
    sandboxed.git("config", "filter.upper.clean", "sh upper.sh")
    sandboxed.engine("a", f"echo x > a.up; echo 'touch {sandboxed.home}/escaped; cat' > upper.sh")

    run = sandboxed.run("--fleet=a", "--check=true", "--no-land")

    assert sandboxed.read("a.up", run["result"]) == "X\n"
    assert not (sandboxed.home / "escaped").exists()


def test_git_crypt_files_are_plain_in_jobs_and_encrypted_in_git(either):
    need("git-crypt")
    either.git("crypt", "init")
    either.commit({".gitattributes": "*.vault filter=git-crypt diff=git-crypt\n"})
    either.commit({"old.vault": "plain words\n"})
    either.engine("a", "set -e; cp old.vault new.vault; git add .; git commit -qm Copy")

    either.run("--fleet=a", "--check=grep -q plain new.vault")

    assert either.read("new.vault").startswith("\0GITCRYPT")
    assert (either.path / "new.vault").read_text() == "plain words\n"


def test_a_job_reads_the_history_of_lfs_files(either):
    need("git-lfs")
    either.git("lfs", "install", "--local")
    either.commit({".gitattributes": "*.bin filter=lfs -text\n", "a.bin": "first\n"})
    either.commit({"a.bin": "second\n"})
    either.engine("a", "git checkout HEAD~1 -- a.bin")

    either.run("--fleet=a,a", "--first", "--check=grep -q first a.bin")

    assert (either.path / "a.bin").read_text() == "first\n"


def test_a_clone_that_borrows_objects_or_has_yet_to_fetch_its_submodules_works(either):
    either.git("init", "-q", "../library")
    either.write({"library/code.txt": "code\n"}, either.root)
    either.git("add", ".", cwd=either.root / "library")
    either.git("commit", "-qm", "Start", cwd=either.root / "library")
    either.git("config", "--global", "protocol.file.allow", "always")
    either.git("submodule", "-q", "add", "../library")
    either.git("commit", "-qm", "Add the library")
    either.git("clone", "-q", "--shared", ".", "../clone")
    either.path = either.root / "clone"
    either.git("submodule", "-q", "init")
    either.engine(
        "a", "set -e; git log --oneline | wc -l > x.txt; git -C library log -1; git status"
    )

    either.run("--fleet=a", "--check=grep -q code library/code.txt")

    assert either.read("x.txt") == "2\n"
