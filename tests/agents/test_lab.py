"""The lab keeps the CLIs away from the machine's network."""

import subprocess
from pathlib import Path

import pytest

from tests.agents.harness import each
from tests.agents.lab import PINNED, Lab
from tests.project import need


@each("claude")
def test_the_prefix_leads_to_a_network_without_routes_where_the_clis_work(lab: Lab) -> None:
    def inside(*command: str) -> str:
        argv = [*lab.prefix, *command]
        return subprocess.check_output(argv, env=lab.env, cwd=lab.home, input="", text=True).strip()

    assert inside("cat", "/proc/net/route").splitlines()[1:] == []
    assert inside("claude", "--print", "MOCK-SAY Hello.") == "Hello."


@pytest.mark.parametrize("route", ["", "192.0.2.0/24", "2001:db8::/32"])
@each("claude")
def test_a_shim_never_starts_its_cli_in_a_network_with_a_route(lab: Lab, route: str) -> None:
    shim = lab.bin / "claude"
    shim.write_text(shim.read_text().replace(str(PINNED["claude"]), "readlink"))
    wiring = f"ip link add eth0 type veth; ip link set eth0 up; ip route add {route} dev eth0"
    script = f"ip link set lo up; {wiring if route else 'true'}; readlink $0; claude $0"
    argv = [*lab.prefix, "unshare", "--net", "sh", "-ec", script, "/proc/self/ns/net"]
    env = lab.env | {"PATH": f"{lab.env['PATH']}:{Path(need('ip')).parent}"}

    outer, inner = subprocess.check_output(argv, env=env, text=True).split()

    labs = subprocess.check_output([*lab.prefix, "readlink", "/proc/self/ns/net"], text=True)
    assert inner == (labs.strip() if route else outer)
