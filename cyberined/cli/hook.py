"""The receive hooks: they refuse what would fail anyway, and tell the pusher what comes next.

python -m cyberined.cli.hook pre-receive|post-receive < UPDATES
"""

import os
import sys

from cyberined.api.client import Client
from cyberined.cli.output import print_err, print_error
from cyberined.errors import CyberineError
from cyberined.model.names import COMMANDS, NO_DAEMON, REQUESTS, Oid
from cyberined.model.request import stray_trailers
from cyberined.system.interpreter import collect_garbage_less_often, run_event_loop

_WAIT = "wait"


async def _report(client: Client, refs: dict[str, Oid], *, waits: bool) -> None:
    run_ids = []
    for ref, oid in refs.items():
        if ref.startswith(REQUESTS):
            run_ids.append(run_id := await client.run_id_for(ref, oid))
            print_err(f"cyberine: queued as {run_id}; follow it with `cyberine wait {run_id}`")
            if not waits:
                hint = "in a clone, after `cyberine sync REMOTE`; or push with `-o wait`"
                print_err(f"cyberine: ({hint})")
            for warning in stray_trailers((await client.repo.store.read_commit(oid)).message):
                print_err(f"cyberine: warning: {warning}")
    if any(ref.startswith((REQUESTS, COMMANDS)) for ref in refs) and not client.is_served():
        print_err(f"cyberine: {NO_DAEMON}; this waits until `cyberined` is started")
    elif waits:
        from cyberined.cli.foreground import watch  # other pushes return sooner without the views

        for run_id in run_ids:
            await watch(client, run_id, as_json=False, from_the_start=True)


async def _main(hook: str) -> int:
    lines = filter(None, os.fsdecode(sys.stdin.buffer.read()).split("\n"))
    refs = {ref: Oid(new) for _, new, ref in (line.split(" ") for line in lines)}
    count = int(os.environ.get("GIT_PUSH_OPTION_COUNT", "0"))
    options = [os.environ[f"GIT_PUSH_OPTION_{number}"] for number in range(count)]
    try:
        client = await Client.open()
        if hook == "pre-receive":
            await client.validate_push(refs, [option for option in options if option != _WAIT])
        else:
            written = {ref: oid for ref, oid in refs.items() if oid.strip("0")}
            await _report(client, written, waits=_WAIT in options)
    except CyberineError as error:
        return print_error(error)
    return 0


if __name__ == "__main__":
    collect_garbage_less_often()
    sys.exit(run_event_loop(_main(sys.argv[1])))
