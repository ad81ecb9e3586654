"""What `shell` says and asks on the terminal."""

import os
import signal
import sys
from collections.abc import Sequence
from contextlib import suppress

from cyberined.api.client import Client
from cyberined.api.shell import Edits, OpenShell
from cyberined.cli import foreground
from cyberined.cli.output import print_err, print_notices
from cyberined.system.terminal import has_terminal
from cyberined.text import abbreviate_list, count

_HUNG_UP = 128 + signal.SIGHUP


async def shell(
    client: Client,
    run: str,
    name: str | None,
    argv: Sequence[str],
    *,
    keep: bool | None,
    sandbox: bool,
) -> int:
    """Return the exit code of the user's command, or else that of keeping the edits."""

    def on_ready(opened: OpenShell) -> None:
        print_notices(opened.notices)
        if not argv:
            print_err(f"The files are in {opened.worktree}. Leave with `exit`.")
        if not argv and opened.cwd != opened.worktree:
            print_err(f"This shell is in the sandbox, and sees them at {opened.cwd}.")

    def on_port(own: int, machines: int) -> None:
        # The terminal may be in raw mode, where a line feed does not return the cursor.
        end = "\r\n" if has_terminal() else "\n"
        print(f"port {own} is open at http://localhost:{machines}", end=end, file=sys.stderr)

    if not argv:
        print_err("preparing the worktree")
    program = argv or [os.environ.get("SHELL") or "sh"]
    outcome = await client.shell(
        run, name, program, sandbox=sandbox, on_ready=on_ready, on_port=on_port
    )
    # A shell exits as its last command did, which says nothing about the edits.
    code = outcome.exit_code if argv or outcome.exit_code == _HUNG_UP else 0
    edits = outcome.edits
    print_notices(outcome.notices)
    if edits is None:
        return code
    print_err(f"you have edited {count(len(edits.paths), 'file')}: {abbreviate_list(edits.paths)}")
    if keep is None and not (argv or code or edits.obstacle) and has_terminal():
        keep = _ask()
    if keep and not code:
        await foreground.keep_edits(client, edits)
    elif keep is False:
        print_err(f"discarded; `git show {await client.discard_edits(edits)}` still has them")
    else:
        _print_saved(edits)
    return code


def _ask() -> bool | None:
    with suppress(OSError):
        while True:
            question = "Keep them as part of the result? [y]es, [n]o, or [l]ater (the default): "
            print(question, end="", file=sys.stderr, flush=True)
            answer = sys.stdin.readline().strip().lower()
            for word, keep in (("later", None), ("yes", True), ("no", False)):
                if word.startswith(answer):
                    return keep
    return None


def _print_saved(edits: Edits) -> None:
    step = f"`{edits.command}` opens them again, and `{edits.command} --keep -- true` keeps them."
    print_err(
        f"They are saved at {edits.ref}, and not part of the result. {edits.obstacle or step}"
    )
