"""The two ways in which a forked cyberine differs from the installed one. Both save time."""

import os
import subprocess

from cyberined.landing import target
from cyberined.runs import archive, liveness
from cyberined.sandbox.network import Network
from cyberined.workspace.workspace import Workspace
from tests.forked import Forked


def fork_modules(server):
    """Have the server fork the mover, a daemon and the maintenance, too."""

    def detach(command, output, stdin=subprocess.DEVNULL):
        assert not command.keep_open
        sink = output if isinstance(output, int) else output.fileno()
        with open(os.devnull) as nothing:  # noqa: PTH123
            streams = [nothing.fileno() if stdin == subprocess.DEVNULL else stdin, sink, sink]
            how = {"new_session": True, "server": server}
            return Forked(command.argv, command.cwd, command.full_env, streams, **how)

    for module in (archive, liveness, target):
        assert module.detach
        module.detach = detach


class _SharedNetwork(Network):
    """The machine's network, on which checks do not take turns."""

    is_private = True


def share_the_network_unless_asked():
    """Give a sandboxed job no network namespace, unless it has services or the test asks for it.

    A test asks through `needs_sandbox`, or through a setting about the sandbox or the network.
    """
    connect = Workspace._connect

    async def connect_if_asked(workspace):
        session, setup = workspace.session, workspace._setup
        settings = session.user_only
        has_defaults = (settings.sandbox, settings.network) == ("auto", "private")
        if session.has_own_home and has_defaults and not (setup and setup.services):
            session.network = _SharedNetwork()
        else:
            await connect(workspace)

    if "USE_REAL_PASTA" not in os.environ:
        Workspace._connect = connect_if_asked
