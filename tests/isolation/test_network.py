"""A job has its own loopback. It reaches the outside, but not the machine's own servers."""

import os
import re
import signal
import sys
from contextlib import suppress

import psutil
import pytest

from tests.isolation.machine import AS_USER, MACHINE, OUTSIDE, get
from tests.project import ROOT, eventually, need

REUSES_A_SERVER = """
import http.server, socket, threading, urllib.request
if socket.socket().connect_ex(("127.0.0.1", 3000)):
    server = http.server.HTTPServer(("127.0.0.1", 3000), http.server.SimpleHTTPRequestHandler)
    threading.Thread(target=server.serve_forever, daemon=True).start()
assert urllib.request.urlopen("http://127.0.0.1:3000/page").read().startswith(b"good")
"""
RESOLVER = f"""
import socket, sys
server = socket.socket(type=socket.SOCK_DGRAM)
server.bind((sys.argv[1], 53))
while True:
    query, client = server.recvfrom(512)
    question = query[12 : query.index(0, 12) + 5]
    record = bytes.fromhex("c00c 0001 0001 0000003c 0004") + socket.inet_aton("{OUTSIDE}")
    answers = [record] if question[-3] == 1 else []
    header = query[:2] + bytes([0x81, 0x80, 0, 1, 0, len(answers), 0, 0, 0, 0])
    server.sendto(b"".join([header, question, *answers]), client)
"""


def break_pasta(project):
    project.add_program("pasta", "#!/bin/sh\necho 'Failed to open tun socket' >&2; exit 1\n")


@pytest.mark.parametrize("has_pasta", [True, False])
def test_a_check_tests_the_result_and_not_the_users_dev_server(machine, project, has_pasta):
    if not has_pasta:
        break_pasta(project)
    machine.serve_text("good", 3000)
    project.commit({"page": "good\n", "browse.py": REUSES_A_SERVER})
    project.engine("a", "echo broken > page", fix="true")

    run = project.run("--fleet=a", "--repairs=1", f"--check={sys.executable} browse.py", code=1)

    assert project.read("page") == "good\n"
    assert "passes at the start commit" in run["reason"]
    assert "host_ports" not in run["reason"]
    assert len(project.calls("implement")) == 2


@pytest.mark.parametrize("resolver", ["127.0.0.53", OUTSIDE])
def test_the_outside_is_open_by_name_and_the_machine_is_closed_by_any_address(
    machine, project, resolver
):
    machine.serve_text("far", 80, OUTSIDE, outside=True)
    machine.serve_text("near", 8000, "0.0.0.0")
    machine.serve_text("the gateway", 8000, "192.0.2.1", outside=True)
    project.write(
        {"resolver.py": RESOLVER, "resolv.conf": f"nameserver {resolver}\n"}, project.root
    )
    serving = f"exec {sys.executable} {project.root}/resolver.py {resolver}"
    machine.serve(serving, 53, as_root=True, outside=resolver == OUTSIDE)
    machine.sh(f"mount --bind {project.root}/resolv.conf /etc/resolv.conf", as_root=True)
    near = (f"http://{host}:8000/page" for host in ("localhost", MACHINE, "192.0.2.1"))
    project.engine("a", "\n".join(f"{get(url)} >> seen" for url in (*near, "http://far.test/page")))

    project.run("--fleet=a", f"--check={get('http://far.test/page')}")

    assert project.read("seen") == "the gateway\nfar\n"


def test_an_agent_reaches_its_gateway_and_every_job_the_proxy(machine, project):
    for name, port in (("gateway", 4000), ("ollama", 11434), ("api", 3000), ("proxy", 3128)):
        machine.serve_text(name, port)
    env = {
        "OPENAI_BASE_URL": "http://localhost:4000/v1",
        "API_URL": "http://localhost:3000",
        "https_proxy": "http://127.0.0.1:3128",
    }
    tries = "; ".join(
        f"{get(f'http://localhost:{port}/page')}" for port in (4000, 11434, 3000, 3128)
    )
    project.engine("a", f"({tries}) > by-agent")

    project.run("--fleet=a", f'--check=({tries}; echo "$no_proxy") > $DESK/by-check', env=env)

    assert project.read("by-agent").split() == ["gateway", "ollama", "proxy"]
    assert (project.desk / "by-check").read_text().split() == ["proxy", "localhost,127.0.0.1,::1"]


def test_a_check_that_wants_a_server_of_the_machine_names_it_and_pays_no_repair(machine, project):
    machine.serve_text("rows", 5432)
    project.engine("a", "echo 1 > x.txt")
    check = f"--check={get('http://localhost:5432/page')} 2>/dev/null"

    run = project.run("--fleet=a", check, code=1)

    assert re.search(r"for want of this machine's port 5432.*host_ports = \[5432\]", str(run))
    project.configure_user(host_ports=[5432])
    project.cli("resume", "r")
    assert (project.read("x.txt"), project.calls("implement")) == ("1\n", ["a implement"])


def test_tests_that_all_along_want_a_server_of_the_machine_name_it_too(machine, project):
    machine.serve_text("rows", 6379)
    connects = "import socket\ndef test_rows(): socket.create_connection(('localhost', 6379))\n"
    project.commit({"test_it.py": f"{connects}def test_other(): pass\n"})
    project.engine("a", "echo 1 > x.txt")

    run = project.run("--fleet=a", "--check=pytest -q -p no:cacheprovider", code=1)

    assert ("host_ports = [6379]" in str(run), project.calls()) == (True, ["a implement"])


@pytest.mark.parametrize("place", ["/run/postgresql", "/run/other", "/tmp"])
def test_a_socket_of_the_machine_is_closed_and_named(machine, project, place):
    path = f"{place}/.s.{project.root.name[-12:]}.{id(project)}"
    machine.sh(f"mkdir -p {place}", as_root=True)
    listens = (
        f"import os, signal, socket; s = socket.socket(socket.AF_UNIX); s.bind('{path}'); "
        "s.listen(99); t = socket.create_server(('', 1234)); "
        f"signal.pthread_sigmask(signal.SIG_BLOCK, [15]); signal.sigwait([15]); os.remove('{path}')"
    )
    machine.serve(f'exec {sys.executable} -c "{listens}"', 1234)
    connects = f"import socket; socket.socket(socket.AF_UNIX).connect('{path}')"
    project.commit({"client.py": connects})
    project.engine("a", "echo 1 > x.txt")

    run = project.run("--fleet=a", f"--check={sys.executable} client.py", code=1)

    assert re.search(f"for want of this machine's socket {path}.*`writable`", str(run))
    project.configure_user(writable=[str(project.desk), path])
    project.cli("resume", "r")
    assert (project.read("x.txt"), project.calls("implement")) == ("1\n", ["a implement"])


def test_without_pasta_only_the_check_loses_the_outside_and_is_told_why(machine, project):
    break_pasta(project)
    machine.serve_text("far", 80, OUTSIDE, outside=True)
    fetch = get(f"http://{OUTSIDE}/page")
    project.configure(install=f"{fetch} > installed.ignored")
    project.engine("a", f"{fetch} > $DESK/by-agent; echo 1 > x.txt")

    run = project.run("--fleet=a", f"--check=grep far installed.ignored && {fetch}", code=1)

    assert (project.desk / "by-agent").read_text() == "far\n"
    assert "no outside network (Failed to open tun socket). Install pasta" in str(run)
    assert project.calls("implement") == ["a implement"]
    assert "checks have no outside network" in project.cli("doctor", code=None).stdout


@pytest.mark.parametrize("user", [{"sandbox": "off"}, {"network": "host"}, {"host_ports": [9]}])
def test_checks_that_can_reach_the_machine_run_one_at_a_time(sandboxed, user):
    sandboxed.configure_user(**user)
    for name, other in ("ab", "ba"):
        sandboxed.engine(name, f"echo {name} > x.txt; touch $DESK/{name}; await {other}")
    check = "--check=mkdir $DESK/database && sleep 0.7 && rmdir $DESK/database"

    run = sandboxed.run("--fleet=a,b", "--manual", check, code=3)

    assert [one["check"] for one in run["candidates"]] == ["passed", "passed"]


def test_checks_with_their_own_loopback_use_one_port_at_the_same_time(sandboxed):
    meet = "touch $DESK/$(cat x.txt); until [ -e $DESK/a -a -e $DESK/b ]; do sleep 0.05; done"
    listen = "import os, socket, sys; s = socket.create_server(('', 3000)); os.system(sys.argv[1])"
    for name in "ab":
        sandboxed.engine(name, f"echo {name} > x.txt")
    check = f"--check={sys.executable} -c \"{listen}\" '{meet}'"

    run = sandboxed.run("--fleet=a,b", "--manual", check, code=3)

    assert [one["check"] for one in run["candidates"]] == ["passed", "passed"]


def test_a_shell_opens_the_results_server_beside_the_users_own(machine, project):
    machine.serve_text("the user's", 3000)
    project.engine("a", "echo result > page")
    project.run("--fleet=a")
    serve = f"{sys.executable} -m http.server -b localhost"
    script = f"{serve} 3000 & {serve} 3001 & until [ -e $DESK/go ]; do sleep 0.05; done"

    shell = project.spawn("cyberine", "shell", "r", "--", "sh", "-c", script)

    eventually(lambda: shell.output.read_text().count("is open at") == 2)
    urls = dict(re.findall(r"port (\d+) is open at (\S+)", shell.output.read_text()))
    assert urls["3001"] == "http://localhost:3001"
    assert machine.sh(get(f"{urls['3000']}/page")) == "result"
    assert machine.sh(get("http://localhost:3000/page")) == "the user's"
    project.signal("go")
    assert (shell.wait(), project.processes()) == (0, [])


def test_under_wsl_a_job_reaches_neither_windows_nor_its_home(machine, project):
    machine.sh(
        "mount -t tmpfs mnt /mnt; mkdir -p /run/WSL /mnt/c/Users/me/.ssh /mnt/c/tools\n"
        "echo key > /mnt/c/Users/me/.ssh/id; echo tool > /mnt/c/tools/x; touch /run/WSL/1_interop",
        as_root=True,
    )
    project.configure_user(network="host")
    project.engine("a", "find /run/WSL /mnt -type f > seen")

    project.run("--fleet=a", "--check=true")

    assert project.read("seen") == "/mnt/c/tools/x\n"


def test_once_pasta_has_worked_no_agent_gets_the_machines_network_in_its_place(machine, project):
    script = f'[ -e $DESK/broken ] && echo "Out of memory" && exit 1\nexec {need("pasta")} "$@"'
    project.add_program("pasta", f"#!/bin/sh\n{script}\n")
    project.engine("a", "echo 1 > x.txt; touch $DESK/broken")

    run = project.run("--fleet=a", "--check=test ! -e x.txt", "--repairs=1", code=1)

    assert "no network of its own: Out of memory" in str(run)
    assert project.calls() == ["a implement"]


@pytest.mark.parametrize("has_outside", [True, False])
def test_networks_leave_nothing_behind_and_their_relays_outlast_a_lack_of_descriptors(
    machine, project, has_outside
):
    machine.serve_text("gateway", 4000)

    left = machine.sh(f"PYTHONPATH={ROOT} {sys.executable} -m tests.isolation.churn {has_outside}")

    assert left == "0 descriptors, 0 tasks"
    eventually(lambda: not project.processes(), "the end of pasta and the holders")


@pytest.mark.parametrize("dying", ["the driver", "pasta", "both"])
def test_a_network_that_is_still_starting_leaves_no_process(machine, project, dying):
    # pasta writes this file after it has made its child, and before it lets that go on.
    os.mkfifo(stall := project.desk / "stall")
    project.add_program("pasta", f'#!/bin/sh\nexec {need("pasta")} --pid {stall} "$@"\n')
    churn = ("env", f"PYTHONPATH={ROOT}", sys.executable, "-m", "tests.isolation.churn", "True")
    driver = project.spawn(*machine.entering, *AS_USER, *churn)

    def pasta_with_its_child():
        for pasta in psutil.Process(driver.pid).children():
            with suppress(psutil.Error):
                if any("--pid" in child.cmdline() for child in pasta.children()):
                    return pasta
        return None

    pasta = eventually(pasta_with_its_child)
    driver.send_signal(signal.SIGSTOP)
    if dying != "the driver":
        pasta.kill()
    driver.send_signal(signal.SIGCONT if dying == "pasta" else signal.SIGKILL)
    driver.wait()

    eventually(lambda: not project.processes(), "the end of pasta and its child")
