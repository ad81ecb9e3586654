"""Each job has its own services and variables, and leaves none of them behind."""

import os
import signal
import sys

import pytest

from tests.isolation.machine import get, needs_databases
from tests.project import eventually

POSTGRES = (
    'initdb --no-sync -A trust -U app -D "$CYBERINE_SERVICE_DIR" >/dev/null && '
    'exec postgres -F -D "$CYBERINE_SERVICE_DIR" -k ""'
)
PSQL = "psql -qAt -v ON_ERROR_STOP=1 postgresql://app@localhost/postgres"
WEB = (
    f'cd "$CYBERINE_SERVICE_DIR"; echo "$CYBERINE_JOB" > page; exec {sys.executable} -m http.server'
)
ON_ANY_PORT = {"command": f'{WEB} -b 127.0.0.1 "$CYBERINE_PORT_WEB"', "port": "any"}
FETCH = get("URL").replace("URL", "'\"$WEB_URL\"'")


def with_web_service(project, **settings):
    env = {"WEB_URL": "http://127.0.0.1:${CYBERINE_PORT_WEB}/page"}
    project.configure(services={"web": ON_ANY_PORT}, env=env, **settings)


@pytest.mark.parametrize("as_root", [True, False])
def test_four_tasks_reset_their_own_databases_while_the_users_hold_the_ports(
    machine, project, as_root
):
    machine.host_cyberine(as_root=as_root)
    needs_databases(project)
    machine.serve(f"export CYBERINE_SERVICE_DIR={project.root}/pg; {POSTGRES}", 5432)
    machine.serve(f"exec redis-server --save '' --logfile {os.devnull}", 6379)
    machine.sh(
        "until pg_isready -qh localhost; do sleep 0.1; done; redis-cli set owner user\n"
        f"{PSQL} -c \"create table owners as select 'user' as name\""
    )
    empties = 'psql -q "$DATABASE_URL" -c "delete from owners"; redis-cli flushall'
    writes = (
        'psql -q "$DATABASE_URL" -c "insert into owners values (\'$CYBERINE_JOB\')"\n'
        'redis-cli append owner "$CYBERINE_JOB"\n'
    )
    is_alone = (
        '[ "$(psql -At "$DATABASE_URL" -c "table owners")" = "$CYBERINE_JOB" ] &&\n'
        '[ "$(redis-cli get owner)" = "$CYBERINE_JOB" ]'
    )
    project.configure(
        fleet=["a"],
        setup='psql -q "$DATABASE_URL" -c "create table owners (name text)"',
        check=writes + is_alone,
        env={"DATABASE_URL": "postgresql://app@localhost:5432/postgres"},
        services={
            "postgres": {"command": POSTGRES, "port": 5432, "ready": "pg_isready -h localhost"},
            "redis": {"command": "exec redis-server", "port": 6379},
        },
    )
    meets = "touch $DESK/$CYBERINE_RUN; for run in r0 r1 r2 r3; do await $run; done"
    project.engine("a", f"{empties}\n{writes}{meets}\n{is_alone} && echo 1 > $CYBERINE_RUN.txt")

    drivers = [project.start(id=f"r{number}") for number in range(4)]

    assert [driver.wait() for driver in drivers] == [0] * 4, drivers[0].output.read_text()
    added = project.git("diff", "--name-only", "main~4", "main").split()
    assert added == ["r0.txt", "r1.txt", "r2.txt", "r3.txt"]
    assert machine.sh(f"{PSQL} -c 'table owners'; redis-cli get owner").split() == ["user"] * 2
    assert "running for you alone, with data that you may change: postgres, redis" in (
        project.prompt("a implement")
    )
    assert (project.processes(), project.calls("implement")) == ([], ["a implement"] * 4)


def test_agents_checks_hooks_and_shells_each_get_the_service_and_a_teardown(either):
    def sees(who):
        return f'[ "$({FETCH})" = "$CYBERINE_JOB" ] && echo "{who} $CYBERINE_JOB $CI" >> $DESK/saw'

    with_web_service(either, teardown=f"{FETCH} >> $DESK/torn")
    either.write({".git/hooks/pre-commit": f"#!/bin/sh\n{sees('hook')}\n"})
    either.engine("a", f"{sees('agent')}; echo 1 > x.txt")

    either.run("--fleet=a", "--no-land", f"--check={sees('check')}")
    either.cli("shell", "r", "--", "sh", "-c", sees("shell"))
    either.cli("land", "r")

    saw = [line.split() for line in (either.desk / "saw").read_text().splitlines()]
    kinds = {(who, *in_ci) for who, _, *in_ci in saw}
    assert kinds == {("agent",), ("check", "true"), ("hook",), ("shell",)}
    assert sorted(job for _, job, *_ in saw) == sorted((either.desk / "torn").read_text().split())
    assert (len({job for _, job, *_ in saw}), either.processes()) == (len(saw), [])


def test_a_service_starts_beside_the_install_or_after_what_it_needs(either):
    early = {"command": "touch $DESK/early; exec sleep 600", "ready": "true"}
    late = {"command": "cp built.ignored $DESK/late && exec sleep 600", "after": "setup"}
    either.configure(
        install="until [ -e $DESK/early ]; do sleep 0.05; done",
        setup="echo built > built.ignored",
        services={"early": early, "late": late | {"ready": "test -s $DESK/late"}},
    )
    either.engine("a", "cp $DESK/late x.txt")

    either.run("--fleet=a", "--check=true")

    assert either.read("x.txt") == "built\n"


def test_setup_fills_each_jobs_service_although_its_inputs_are_the_same(sandboxed):
    setup = "touch made.ignored; echo >> $DESK/setups"
    with_web_service(sandboxed, setup=setup, setup_inputs=["README.md"])
    sandboxed.engine("a", "echo 1 > x.txt")

    sandboxed.run("--fleet=a", "--check=true")

    assert (sandboxed.desk / "setups").read_text() == "\n\n"


@pytest.mark.parametrize(
    ("service", "said"),
    [
        ({"command": "echo no such locale; exit 3"}, "db failed (exit 3): no such locale"),
        ({"command": "node_modules/.bin/db"}, 'add after = "install"'),
        ({"command": "seq 1000 1100 | tr 0 ' '; exec postgress"}, "postgress: not found"),
        ({"command": "echo forking"}, "must stay in the foreground: forking"),
        ({"command": "echo recovering; sleep 600", "timeout": "1s"}, "ready within 1"),
    ],
)
def test_a_service_that_does_not_start_is_shown_and_no_agent_is_paid(sandboxed, service, said):
    sandboxed.configure(services={"db": service | {"port": "any"}})
    sandboxed.engine("a", "echo 1 > x.txt")

    run = sandboxed.run("--fleet=a", "--check=true", code=1)

    assert (said in run["reason"], sandboxed.calls(), sandboxed.processes()) == (True, [], [])


def test_on_the_machines_network_jobs_take_turns_at_a_port_and_never_use_the_users(
    machine, project
):
    project.configure_user(sandbox="off")
    project.configure(services={"web": {"command": f"{WEB} 8000", "port": 8000}})
    is_own = f'[ "$({get("http://127.0.0.1:8000/page")})" = "$CYBERINE_JOB" ]'
    for name in "ab":
        project.engine(name, f"{is_own} && echo {name} > x.txt")

    run = project.run("--fleet=a,b", "--manual", f"--check={is_own}", code=3)
    machine.serve_text("the user's", 8000)
    refused = project.run("--fleet=a", id="second", code=1)

    assert [one["check"] for one in run["candidates"]] == ["passed", "passed"]
    assert "another program has its port, 8000" in refused["reason"]
    assert len(project.calls()) == 2


@pytest.mark.parametrize("sandbox", ["off", "required"])
def test_a_variable_that_leads_past_the_services_to_the_users_server_is_named(
    machine, project, sandbox
):
    project.configure_user(sandbox=sandbox)
    machine.serve_text("the user's", 8000)
    project.configure(services={"web": ON_ANY_PORT}, env={"WEB_URL": "http://localhost:8000/page"})
    project.engine("a", "echo 1 > x.txt")

    run = project.run("--fleet=a", f"--check={FETCH} > $DESK/seen", code=1)

    assert "WEB_URL in [env] names the port 8000, which no service has" in run["reason"]
    assert "write $CYBERINE_PORT_WEB there" in run["reason"]
    assert not any(one.read_text() for one in project.desk.glob("seen"))


@pytest.mark.parametrize(
    ("env", "said"),
    [
        ({"teardown": "true"}, "teardown is a setting"),
        (
            {"URL": "localhost:$CYBERINE_PORT_POSTGRES"},
            "$CYBERINE_PORT_POSTGRES, which jobs do not",
        ),
    ],
)
def test_a_mistake_in_the_variables_is_named_before_an_agent_is_paid(project, env, said):
    project.configure(services={"web": ON_ANY_PORT}, env=env)
    project.engine("a", "echo 1 > x.txt")

    done = project.cli("run", "Do it", "--fleet=a", code=None)

    assert (said in done.stdout + done.stderr, project.calls()) == (True, [])


@pytest.mark.parametrize("command", [("resume", "r"), ("gc",)])
def test_after_a_crash_no_service_is_left_and_teardown_runs(either, command):
    with_web_service(either, teardown='echo "$CYBERINE_JOB $(cat README.md)" >> $DESK/torn')
    either.engine("a", "echo 1 > x.txt")
    hangs = "[ -e $DESK/job ] || { echo $CYBERINE_JOB > $DESK/job; sleep 600; }"
    driver = either.start("--fleet=a", f"--check={hangs}")
    job = eventually(lambda: (either.desk / "job").exists() and (either.desk / "job").read_text())

    driver.send_signal(signal.SIGKILL)
    eventually(lambda: not either.processes(), "the end of the job's processes")
    either.cli(*command)

    assert (either.desk / "torn").read_text().splitlines().count(f"{job.strip()} hello") == 1


def test_variables_of_the_project_reach_neither_the_sandbox_itself_nor_the_engine(sandboxed):
    sandboxed.write({".aws/bin/tool": "secret"}, sandboxed.home)
    env = {
        "PATH": "$HOME/.aws/bin:$PATH",
        "LD_PRELOAD": "missing.so",
        "OPENAI_BASE_URL": "http://mock.test",
        "ODD": "it's `a` $(b) $$5 $UNKNOWN\n",
        "WORKERS": 2,
    }
    sandboxed.configure(env=env)
    shows = 'printf %s "$ODD$WORKERS $OPENAI_BASE_URL $(ls ~/.aws)"'
    sandboxed.engine("a", f"{shows} > by-agent")

    sandboxed.run("--fleet=a", f"--check=({shows}) > $DESK/by-check")

    text = "it's `a` $(b) $5 $UNKNOWN\n2"
    assert sandboxed.read("by-agent") == f"{text}  "
    assert (sandboxed.desk / "by-check").read_text() == f"{text} http://mock.test "


def test_a_ready_command_does_not_bury_the_services_own_error(sandboxed):
    service = {"command": "echo no locale; sleep 600", "ready": "seq 20; false", "timeout": "3s"}
    sandboxed.configure(services={"db": service})
    sandboxed.engine("a")

    assert "(`ready` says: 20): no locale" in sandboxed.run("--fleet=a", code=1)["reason"]


def test_a_services_port_never_stands_for_the_users_server_and_resume_takes_the_fix(
    machine, project
):
    machine.serve_text("the user's", 8000)
    project.configure_user(host_ports=[8000])
    broken = '[ -z "$(ls x.txt)$(ls $DESK/down)" ] || { seq 9; exit 3; }'
    project.configure(services={"web": {"command": f"{broken}; {WEB} 8000", "port": 8000}})
    project.engine("a", "echo 1 > x.txt; touch $DESK/down")
    check = f'--check=[ "$({get("http://127.0.0.1:8000/page")})$FIXED" = "$CYBERINE_JOB yes" ]'

    run = project.run("--fleet=a", check, code=1)

    assert "at the start commit too: the service web failed (exit 3): 7 8 9" in run["reason"]
    assert ("host_ports" in str(run), "setup failed" in str(run)) == (False, False)
    project.configure(
        services={"web": {"command": f"{WEB} 8000", "port": 8000}},
        env={"FIXED": " yes"},
        teardown="touch $DESK/torn",
    )
    project.cli("resume", "r")
    assert (project.read("x.txt"), project.calls()) == ("1\n", ["a implement"])
    assert (project.desk / "torn").exists()


def test_a_cancelled_jobs_work_is_saved_before_its_teardown(either):
    either.configure(teardown="rm x.txt && echo >> $DESK/torn")
    either.engine("a", "echo 1 > x.txt; touch $DESK/now; sleep 600")
    driver = either.start("--fleet=a")
    either.await_file("now")

    driver.send_signal(signal.SIGINT)
    driver.wait()

    assert (either.kept("x.txt"), (either.desk / "torn").read_text()) == ({"1\n"}, "\n")
    assert either.processes() == []


def test_a_teardown_that_has_begun_runs_once_and_to_its_end_although_its_job_is_cancelled(project):
    waits = "touch $DESK/tearing; until [ -e $DESK/go ]; do sleep 0.05; done"
    project.configure(teardown=f"[ ! -e a.txt ] || {{ echo >> $DESK/torn; {waits}; }}")
    project.engine("a", "touch a.txt")
    project.engine("b", "await tearing; touch $DESK/now; sleep 600")
    driver = project.start("--fleet=a,b")
    project.await_file("now")

    driver.send_signal(signal.SIGINT)
    eventually(lambda: not project.processes("b.sh"), "the end of the other job")
    project.signal("go")
    driver.wait()

    assert (project.desk / "torn").read_text() == "\n"


def test_a_killed_teardown_runs_again_and_one_that_fails_is_reported(either):
    either.configure(teardown="mkdir $DESK/once 2>&- && kill -KILL $$; echo still in use; exit 4")
    either.engine("a", "echo 1 > x.txt")

    run = either.run("--fleet=a", "--no-land")

    said = [one for one in run["notices"] if "teardown" in one]
    assert said == ["a job of r was not cleaned up: teardown failed (exit 4): still in use"]


def test_a_job_that_is_prepared_twice_takes_its_port_twice(machine, project):
    project.configure_user(sandbox="off")
    project.configure(services={"web": {"command": f"{WEB} 8000", "port": 8000}})
    hooks = {"post-checkout": "true", "pre-commit": '[ "$(git branch --show-current)" != main ]'}
    project.write({f".git/hooks/{name}": f"#!/bin/sh\n{text}\n" for name, text in hooks.items()})
    project.engine("a", "echo 1 > x.txt")

    assert project.run("--fleet=a", "--check=true")["merge"] == "merged"


@pytest.mark.parametrize("locked", [[], ["env", "services"]])
def test_both_settings_files_give_variables_and_a_service_comes_whole_from_one(project, locked):
    def service(whose):
        return {"command": f"echo {whose} > $DESK/db; sleep 600", "ready": "test -s $DESK/db"}

    users = service("user") | ({} if locked else {"port": 9, "timeout": "1s"})
    repositorys = service("repository") | ({"port": 9, "timeout": "1s"} if locked else {})
    env = {"URL": "user:$HOST", "NAME": "user"}
    project.configure_user(services={"db": users}, env=env, locked=locked)
    env = {"HOST": "here", "URL": "repository:$HOST", "LABEL": "$NAME", "LANG": "$LANG!"}
    project.configure(services={"db": repositorys}, env=env)
    project.engine("a", "echo $(cat $DESK/db) $URL $LABEL $LANG > x.txt")

    project.run("--fleet=a", "--check=true")

    whose = "user" if locked else "repository"
    assert project.read("x.txt") == f"{whose} {whose}:here user C.UTF-8!\n"


@pytest.mark.parametrize(
    ("settings", "said"),
    [
        ({"env": {"PATH": "node_modules/.bin"}}, 'end it with ":$PATH"'),
        ({"env": {"PYTHON": 3.10}}, "env.PYTHON = 3.1: expected a valid string"),
        ({"env": {"A B": "1"}}, "expected a variable's name"),
        (
            {"services": dict.fromkeys("ab", ON_ANY_PORT | {"port": 9})},
            "two services have the port",
        ),
        ({"services": {"db": {"command": "db"}}}, "needs a 'port' or a 'ready' command"),
    ],
)
def test_bad_services_and_variables_are_named_and_no_agent_is_paid(project, settings, said):
    project.configure(teardown="true", **settings)
    project.engine("a")

    done = project.cli("run", "Do the task", "--fleet=a", code=None)

    assert (said in done.stdout + done.stderr, project.calls()) == (True, []), done
    assert done.returncode
