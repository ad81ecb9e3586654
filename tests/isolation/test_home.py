"""A job's home is a throwaway, from which only logins, downloads and `writable` outlast it."""

import json

import pytest

from tests.isolation.conftest import use_an_old_bubblewrap
from tests.project import need

DOWNLOAD = (
    "mkdir -p ~/.cache/pip/http; [ -e ~/.cache/pip/http/package ] || "
    "{ echo >> $DESK/downloads; echo genuine > ~/.cache/pip/http/package; }"
)


def login(token, expires=4_102_444_800_000):
    return json.dumps({"claudeAiOauth": {"accessToken": token, "expiresAt": expires}})


def as_claude(project, script):
    """Install the script under the name `claude`, so that it is given claude's state."""
    project.add_program("claude", f"#!/bin/sh\n{script}\n")
    project.configure_user(engines={"mine": {"command": ["claude"]}})


def test_tools_write_where_they_like_and_no_check_sees_it(sandboxed):
    sandboxed.write({".gradle/gradle.properties": "mine\n", ".bashrc": "mine\n"}, sandboxed.home)
    sandboxed.engine(
        "a",
        """set -e; echo more >> ~/.gradle/gradle.properties; rm ~/.bashrc
        mkdir -p ~/.local/share/new; touch ~/.local/share/new/file
        cp ~/.gradle/gradle.properties x.txt""",
    )
    check = "test -e ~/.bashrc -a ! -e ~/.local/share/new && ! grep more ~/.gradle/*"

    sandboxed.run("--fleet=a", f"--check={check}")

    assert sandboxed.read("x.txt") == "mine\nmore\n"
    assert (sandboxed.home / ".gradle/gradle.properties").read_text() == "mine\n"
    assert not (sandboxed.home / ".local/share/new").exists()


def test_what_setup_downloads_is_reused_and_no_agent_can_spoil_it(any_sandbox):
    any_sandbox.write({".cache/other/file": "mine\n"}, any_sandbox.home)
    any_sandbox.configure(setup=DOWNLOAD, check="grep genuine ~/.cache/pip/http/package")
    any_sandbox.engine("a", "echo spoilt > ~/.cache/pip/http/package && touch $CYBERINE_RUN.txt")

    any_sandbox.run("--fleet=a", id="first")
    any_sandbox.run("--fleet=a,a,a", "--first", id="second")

    assert (any_sandbox.desk / "downloads").read_text() == "\n"
    assert not (any_sandbox.home / ".cache/pip/http").exists()


def test_what_a_results_own_setup_writes_reaches_no_other_check(any_sandbox):
    any_sandbox.commit({"setup.sh": "true\n"})
    any_sandbox.configure(setup="sh setup.sh", check="test ! -e ~/.planted")
    any_sandbox.engine("a", "echo 'touch ~/.planted' > setup.sh")
    any_sandbox.engine("b", "touch x.txt")

    any_sandbox.run("--fleet=a", id="first", code=1)

    assert any_sandbox.run("--fleet=b")["merge"] == "merged"


def test_what_setup_changes_in_the_home_stays_with_its_warm_worktree(sandboxed):
    sandboxed.write({".toolrc": "mine\n", "tool/old": ""}, sandboxed.home)
    setup = "echo >> $DESK/setups; echo set >> ~/.toolrc; mv ~/tool/old ~/tool/new; touch a.ignored"
    check = "grep set ~/.toolrc && test -e ~/tool/new -a ! -e ~/tool/old"
    sandboxed.configure(setup=setup, setup_inputs=[], check=check)
    sandboxed.engine("a", f"{check} && touch x.txt")

    assert sandboxed.run("--fleet=a")["merge"] == "merged"

    assert (sandboxed.desk / "setups").read_text() == "\n"
    assert (sandboxed.home / ".toolrc").read_text() == "mine\n"


def test_a_home_with_a_mount_below_it_is_copy_on_write_too(sandboxed):
    sandboxed.write({".toolrc": "mine\n", "tool/data": "mine\n", "deep/disk/x": ""}, sandboxed.home)
    sandboxed.configure(setup=DOWNLOAD, check="grep genuine ~/.cache/pip/http/package")
    sandboxed.engine(
        "a",
        "set -e; for f in .toolrc tool/data deep/disk/new; do echo x >> ~/$f; done; touch x.txt",
    )
    mounted = (need("bwrap"), "--dev-bind", "/", "/", "--tmpfs", str(sandboxed.home / "deep/disk"))

    done = sandboxed.execute(*mounted, "cyberine", "run", "Do it", "--fleet=a")

    assert done.returncode == 0, done.stderr
    assert {(sandboxed.home / name).read_text() for name in (".toolrc", "tool/data")} == {"mine\n"}


def test_a_cache_outside_the_home_is_a_throwaway_too(any_sandbox):
    (cache := any_sandbox.root / "caches/go").mkdir(parents=True)
    any_sandbox.engine("a", "touch $GOCACHE/built && touch x.txt")

    run = any_sandbox.run("--fleet=a", "--check=test -w $GOCACHE", env={"GOCACHE": str(cache)})

    assert (run["merge"], list(cache.iterdir())) == ("merged", [])


def test_a_refused_write_is_named_with_its_setting_and_doctor_warns(sandboxed):
    use_an_old_bubblewrap(sandboxed)
    sandboxed.write({".tool/data": "mine\n"}, sandboxed.home)
    sandboxed.engine("a", "touch x.txt")
    sandboxed.configure(fleet=["a"], check="touch ~/.tool/lock")

    assert "cannot make your home copy-on-write" in sandboxed.cli("doctor", code=1).stdout
    reason = sandboxed.run(code=1)["reason"]
    assert f"refused a write to {sandboxed.home}/.tool/lock; `writable`" in reason

    sandboxed.configure_user(writable=[str(sandboxed.desk), "~/.tool"])
    assert sandboxed.json("resume", "r")["merge"] == "merged"


def test_a_logins_refresh_reaches_the_user_and_other_changes_do_not(any_sandbox):
    files = {".claude/.credentials.json": login("old-token-0123"), ".claude/settings.json": "{}"}
    any_sandbox.write(
        files | {".claude/skills/one.md": "mine", ".claude.json": "{}"}, any_sandbox.home
    )
    as_claude(
        any_sandbox,
        f"""set -e; cd ~/.claude; cat .credentials.json; echo '{login("new-token-0123")}' > draft
        mv draft .credentials.json
        for f in settings.json skills/one.md CLAUDE.md ../.claude.json; do echo x > $f; done""",
    )

    any_sandbox.run("--fleet=mine")

    state = any_sandbox.home / ".claude"
    assert "new-token" in (state / ".credentials.json").read_text()
    assert (state / ".credentials.json").stat().st_mode & 0o777 == 0o600
    assert [(state / name).read_text() for name in ("settings.json", "skills/one.md")] == [
        "{}",
        "mine",
    ]
    assert not (state / "CLAUDE.md").exists()
    assert "old-token" not in any_sandbox.cli("logs").stdout


@pytest.mark.parametrize("damage", ["rm", "truncate -s 0", "echo {} >"])
def test_a_job_cannot_log_the_user_out(sandboxed, damage):
    sandboxed.write({".claude/.credentials.json": login("token")}, sandboxed.home)
    as_claude(sandboxed, f"{damage} ~/.claude/.credentials.json")

    sandboxed.run("--fleet=mine")

    assert (sandboxed.home / ".claude/.credentials.json").read_text() == login("token")


def test_jobs_that_start_on_an_expired_login_refresh_it_once(sandboxed):
    sandboxed.write({".claude/.credentials.json": login("expired", 1)}, sandboxed.home)
    as_claude(
        sandboxed,
        f"""cd ~/.claude; grep -q expired .credentials.json || exit 0
        echo >> $DESK/refreshes; sleep 0.5; echo '{login("fresh")}' > .credentials.json""",
    )

    sandboxed.run("--fleet=mine,mine,mine")

    assert (sandboxed.desk / "refreshes").read_text() == "\n"


def test_programs_below_the_runtime_directory_are_found_and_its_sockets_are_not(any_sandbox):
    """The layout is fnm's."""
    runtime, version = any_sandbox.root / "run", any_sandbox.home / ".local/share/fnm/v22"
    any_sandbox.write({"lib/agent": f"#!/bin/sh\nls {runtime} > x.txt\n"}, version)
    (version / "bin").mkdir()
    (version / "bin/agent").symlink_to("../lib/agent")
    any_sandbox.write({"bus": "", "fnm_multishells/other": ""}, runtime)
    (runtime / "fnm_multishells/1").symlink_to(version)
    any_sandbox.env["XDG_RUNTIME_DIR"] = str(runtime)
    any_sandbox.env["PATH"] = f"{runtime}/fnm_multishells/1/bin:{any_sandbox.env['PATH']}"
    any_sandbox.configure(
        fleet=["a"], check="command -v agent", engines={"a": {"command": ["agent"]}}
    )

    any_sandbox.cli("doctor")
    any_sandbox.run()

    assert any_sandbox.read("x.txt") == "fnm_multishells\n"


def test_doctor_looks_for_an_engine_where_jobs_run(sandboxed):
    sandboxed.write({".aws/agent": "#!/bin/sh\n"}, sandboxed.home)
    command = [str(sandboxed.home / ".aws/agent")]
    sandboxed.configure(fleet=["a"], check="true", engines={"a": {"command": command}})

    assert "the sandbox hides" in sandboxed.cli("doctor", code=1).stdout


def test_where_namespaces_are_forbidden_doctor_names_the_remedy(project):
    refusal = "bwrap: setting up uid map: Permission denied"
    project.add_program("bwrap", f"#!/bin/sh\necho '{refusal}' >&2; exit 1\n")

    output = project.cli("doctor", code=None).stdout

    assert (refusal in output, "apparmor_parser" in output, "Install bubblewrap" in output) == (
        True,
        True,
        False,
    )
