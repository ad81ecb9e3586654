"""The lab keeps the CLIs away from the machine's network."""

import subprocess

from tests.agents.harness import each
from tests.agents.lab import Lab


@each("claude")
def test_the_prefix_leads_to_a_network_without_routes_where_the_clis_work(lab: Lab) -> None:
    def inside(*command: str) -> str:
        argv = [*lab.prefix, *command]
        return subprocess.check_output(argv, env=lab.env, cwd=lab.home, input="", text=True).strip()

    assert inside("cat", "/proc/net/route").splitlines()[1:] == []
    assert inside("claude", "--print", "MOCK-SAY Hello.") == "Hello."
