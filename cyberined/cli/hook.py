"""What the receive hooks do: refuse what would fail anyway, and tell the pusher what comes next.

python -m cyberined.cli.hook pre-receive|post-receive < UPDATES
"""

import asyncio
import os
import sys
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from cyberined.cli.output import print_err, print_error
from cyberined.config.files import read_user_settings
from cyberined.errors import CyberineError, UsageError
from cyberined.git.repository import Repository
from cyberined.git.store import CliStore
from cyberined.lifecycle.admit import NO_DAEMON, leave_push_options, read_request, require_signature
from cyberined.model.names import BRANCHES, CLAIMS, COMMANDS, REQUESTS, RESULTS, RUNS, Oid
from cyberined.model.request import Request, stray_trailers
from cyberined.model.settings import UserOnlySettings

_WRITTEN_BY_CYBERINE = (RUNS, RESULTS, CLAIMS, "refs/notes/cyberine/")
_QUARANTINE = ("GIT_OBJECT_DIRECTORY", "GIT_ALTERNATE_OBJECT_DIRECTORIES")
_WAIT = "wait"


class Update(NamedTuple):
    old: Oid
    new: Oid
    ref: str

    @property
    def is_request(self) -> bool:
        return self.ref.startswith(REQUESTS) and bool(self.new.strip("0"))


async def _before(repo: Repository, updates: list[Update], options: list[str]) -> None:
    for update in updates:
        if update.ref.startswith(_WRITTEN_BY_CYBERINE):
            raise UsageError(
                f"{update.ref} is written by cyberine alone",
                hint=f"Push a task to {REQUESTS}NAME, and leave this ref out.",
            )
    # Until the push is accepted, its objects lie in a directory that only these variables name.
    arriving = repo.git.with_env(**{k: v for k, v in os.environ.items() if k in _QUARANTINE})
    for update in (update for update in updates if update.is_request):
        _, request = await read_request(CliStore(arriving), update.new, options)
        await require_signature(arriving, update.new, _trust(), options)
        # A branch in the same push may bring the settings that define the engine.
        if request.engines and not any(one.ref.startswith(BRANCHES) for one in updates):
            await _require_engines(repo, request)
        leave_push_options(repo, update.ref, update.new, options)


async def _require_engines(repo: Repository, request: Request) -> None:
    from cyberined.engines.registry import require_known
    from cyberined.lifecycle.admit import configured

    try:
        layer, _ = await configured(repo, read_user_settings(), request.target or None)
    except CyberineError:
        return  # no fault of the push either
    for engine in request.engines:
        require_known(engine, layer.get("engines", ()))


def _trust() -> UserOnlySettings:
    """A fault in the box's own settings is no fault of the push. The verdict will name it."""
    with suppress(CyberineError):
        return read_user_settings().user_only
    return UserOnlySettings()


async def _after(repo: Repository, updates: list[Update], *, waits: bool) -> None:
    from cyberined.daemon.liveness import is_served
    from cyberined.runs.lookup import run_for

    requests = [update for update in updates if update.is_request]
    run_ids = [(await run_for(repo, update.ref, update.new)).id for update in requests]
    for run_id in run_ids:
        print_err(f"cyberine: queued as {run_id}; follow it with `cyberine wait {run_id}`")
        if not waits:
            print_err(
                "cyberine: (in a clone, after `cyberine sync REMOTE`; or push with `-o wait`)"
            )
    for update in requests:
        for warning in stray_trailers((await repo.store.read_commit(update.new)).message):
            print_err(f"cyberine: warning: {warning}")
    orders = [one for one in updates if one.ref.startswith(COMMANDS) and one.new.strip("0")]
    if (run_ids or orders) and not is_served(repo):
        print_err(f"cyberine: {NO_DAEMON}; this waits until `cyberined` is started")
    elif waits:
        from cyberined.cli.foreground import watch
        from cyberined.daemon.liveness import find_claimed

        for run_id in run_ids:
            await watch(await find_claimed(repo, run_id), as_json=False, from_the_start=True)


async def _main(hook: str) -> int:
    lines = os.fsdecode(sys.stdin.buffer.read()).split("\n")
    updates = [
        Update(Oid(old), Oid(new), ref)
        for old, new, ref in (line.split(" ") for line in lines if line)
    ]
    count = int(os.environ.get("GIT_PUSH_OPTION_COUNT", "0"))
    options = [os.environ[f"GIT_PUSH_OPTION_{number}"] for number in range(count)]
    try:
        repo = await Repository.discover(Path.cwd())
        if hook == "pre-receive":
            await _before(repo, updates, [option for option in options if option != _WAIT])
        else:
            await _after(repo, updates, waits=_WAIT in options)
    except CyberineError as error:
        return print_error(error)
    return 0


if __name__ == "__main__":
    sys.exit(asyncio.run(_main(sys.argv[1])))
