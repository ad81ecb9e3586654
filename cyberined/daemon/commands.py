"""Commands that were pushed: a commit whose message is a line such as `pick ID NAME`."""

import shlex

from cyberined.api import contest, control
from cyberined.config.files import read_user_settings
from cyberined.errors import CyberineError, UsageError
from cyberined.git.repository import Repository
from cyberined.git.store import NoSuchObjectError, set_ref
from cyberined.lifecycle.admit import find_or_claim, require_signature
from cyberined.model.names import COMMANDS, REPLIES, Oid
from cyberined.system.locks import try_lock

_FORMS = "cancel ID, resume ID, judge ID, synthesize ID, and with or without --force: "
_FORMS += "land ID, undo ID, pick ID NAME"


async def execute_command(repo: Repository, ref: str, oid: Oid) -> None:
    """Reply under `replies/`, with `done` or `refused` as the subject, and remove the command."""
    name = ref.removeprefix(COMMANDS)
    lock = try_lock(repo.lock_path("commands", name))
    if lock is None:
        return
    with lock:
        if await repo.store.resolve(ref) != oid:
            return  # another daemon has seen to it
        try:
            await require_signature(repo.git, oid, read_user_settings().user_only)
            await _carry_out(repo, oid)
            reply = "done\n"
        except CyberineError as error:
            reply = f"refused\n\n{error.in_full()}\n"
        answer = await repo.store.write_commit(await repo.store.write_tree({}), [], reply)
        await set_ref(repo.store, REPLIES + name, answer)
        await repo.delete_refs({ref: oid})


async def _carry_out(repo: Repository, oid: Oid) -> None:
    try:
        words = shlex.split((await repo.store.read_commit(oid)).message.partition("\n")[0])
    except (NoSuchObjectError, ValueError):
        words = []
    force = "--force" in words
    match [word for word in words if word != "--force"]:
        case ["cancel", run]:
            await control.cancel(await find_or_claim(repo, run))
        case ["resume", run]:
            await control.resume(await find_or_claim(repo, run))
        case ["land", run, *flags]:
            options = control.LandOptions.from_words([*flags, *(["--force"] if force else [])])
            await control.land(await find_or_claim(repo, run), options)
        case ["undo", run]:
            await control.undo(await find_or_claim(repo, run), force=force)
        case ["pick", run, name]:
            await contest.pick(await find_or_claim(repo, run), name, force=force)
        case ["judge", run]:
            await contest.ask_for(await find_or_claim(repo, run), "judge")
        case ["synthesize", run]:
            await contest.ask_for(await find_or_claim(repo, run), "synthesize")
        case _:
            raise UsageError("that is no command", hint=f"Valid commands: {_FORMS}.")
