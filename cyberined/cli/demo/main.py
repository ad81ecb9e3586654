"""The demo: requests are pushed with plain git, and a real daemon does the rest."""

import os
import shlex
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any

import tomlkit

from cyberined.api.client import Client
from cyberined.api.commands import Cancel, Land, Tell, Undo
from cyberined.cli.demo.scripted_agent import sample, write_files
from cyberined.cli.foreground import execute, watch
from cyberined.cli.output import print_out
from cyberined.cli.views import backlog, formatting
from cyberined.errors import CyberineError, UsageError
from cyberined.git.command import Git
from cyberined.git.commits import CYBERINE
from cyberined.git.repository import Repository
from cyberined.model import options
from cyberined.model.names import REQUESTS, SETTINGS_FILE, VERDICT_NOTES, RunId
from cyberined.model.request import Request
from cyberined.model.settings import Roles
from cyberined.system.files import remove_tree, state_home
from cyberined.system.locks import holding
from cyberined.system.process import module_command
from cyberined.system.tasks import all_of
from cyberined.workspace.pool import log_directory

_STAND_INS = ("hasty", "steady", "careful")


async def run_demo(mode: str | None, fleet: str | None, *, keep: bool) -> int:
    if keep and (mode or fleet):
        raise UsageError("--keep makes its own runs", hint="Drop --mode and --fleet.")
    scenes = sample()["scenes"]
    modes = [options.MODE.layer(mode, "--mode")["mode"].strip().lower()] if mode else list(scenes)
    modes = modes[:1] if fleet else modes  # real agents cost money
    directory = state_home() / "demo" / "textkit"
    async with holding(directory.with_name("lock"), 1, what="the demo"):
        repo = await _sample_repository(directory, fleet)
        client = Client(repo, directory)
        if fleet:
            await client.validate(Request("Demo", {options.MODE: modes[0]}))
            print_out(f"The agents are real: {fleet}.")
        else:
            print_out(
                "The agents here are scripted stand-ins: no model is called, and nothing is paid."
            )
            print_out("The daemon, the worktrees, the check and the landing are real.")
        print_out(f"The sample repository is {directory}")
        if keep:
            await _leave_runs(client)
            return 0
        codes = [await _scene(client, name, scenes[name]) for name in modes]
        if not (mode or fleet):
            codes.append(await _backlog(client))
    await _show(repo.git, "log", "--graph", "--oneline", "--no-notes", "main")
    return max(codes)


async def _sample_repository(directory: Path, fleet: str | None) -> Repository:
    if directory.exists():
        with suppress(CyberineError):
            earlier = await Client.open(directory)
            for run in (
                await earlier.list_runs() if earlier.repo.root == directory.resolve() else ()
            ):
                if run.active and not run.backlog:  # an item goes with its backlog
                    await earlier.execute(Cancel(run=run.id))
                # The new runs have the same ids, and would show these logs as theirs.
                remove_tree(log_directory(earlier.repo, RunId(run.id)))
        remove_tree(directory)
    settings: dict[str, object] = {"check": f"{shlex.quote(sys.executable)} -m unittest -q"}
    if fleet:
        settings |= {"fleet": fleet, "swarm": {"fleet": fleet}}
    else:
        # The user's own settings and variables could name a paid engine for some role.
        os.environ["XDG_CONFIG_HOME"] = str(directory.with_name("config"))
        stand_in = module_command("cyberined.cli.demo.scripted_agent")
        settings |= {
            "fleet": _STAND_INS,
            "swarm": {"fleet": _STAND_INS},
            # Every role, as the repository is later used with the user's own settings.
            "roles": dict.fromkeys(Roles.model_fields, _STAND_INS[2]) | {"plan": _STAND_INS[0]},
            "engines": {name: {"command": [*stand_in, name]} for name in _STAND_INS},
        }
    write_files(directory, sample()["files"] | {SETTINGS_FILE: tomlkit.dumps(settings)})
    repo = Repository(directory / ".git", directory)
    await repo.create(
        CYBERINE.settings() | {"commit.gpgsign": "false", "core.hooksPath": os.devnull}
    )
    await repo.git.run("add", "--all")
    await repo.git.run("commit", "--quiet", "--message=Start textkit")
    return repo


async def _leave_runs(client: Client) -> None:
    """Make a run in each state, as a night's backlog might leave them."""
    scenes = sample()["scenes"] | sample()["extras"]

    def request(name: str, **how: Any) -> tuple[Request, str]:
        alone: dict[str, Any] = {} if "mode" in how else {"fleet": _STAND_INS[1]}
        return Request.of(scenes[name]["task"], **alone, **how), scenes[name]["runs"][-1]

    print_out("Making a night's runs…")
    todo = await _give_backlog(client)
    made = await all_of(
        client.run(*one)
        for one in (
            request("swarm", mode="swarm"),
            request("compete", mode="compete", land="never"),
            request("fusion", mode="compete", manual=True),
            request("loop"),
            request("risky", repairs=0),
            *map(request, ("blocked", "needless", "undone")),
        )
    )
    await client.wait(todo)
    await client.execute(Undo(run=made[-1].id))
    slow = await client.submit(*request("slow"))
    await client.submit(*request("queued", after=slow.id))
    dropped = await client.submit(*request("cancelled", after=slow.id))
    await client.execute(Cancel(run=dropped.id))
    print_out(
        f"One of them goes on for {scenes['slow']['minutes']} minutes, in a daemon that then "
        f"exits. Now try:\n\n  cd {shlex.quote(str(client.repo.root))}\n"
        "  cyberine inbox\n  cyberine web"
    )


async def _scene(client: Client, name: str, scene: dict[str, Any]) -> int:
    git, answer = client.repo.git, scene.get("answer")
    print_out(f"\n== {'a question and a repair' if answer else name}: {scene['task']}\n")
    trailer = (
        f"{options.FLEET.trailer}: {_STAND_INS[1]}" if answer else f"{options.MODE.trailer}: {name}"
    )
    message = ("-m", scene["task"], "-m", trailer)
    request = await git.text("commit-tree", "-p", "HEAD", *message, "HEAD^{tree}")
    await _show(git, "push", "--quiet", ".", f"{request[:12]}:{REQUESTS}{name}")
    await client.ensure_daemon()
    code = await watch(client, name, as_json=False, from_the_start=True)
    if answer:
        print_out(f"\n$ cyberine {shlex.join(['tell', name, answer])}")
        code = await execute(Tell(run=name, text=answer), client=client, as_json=False)
    await _show(git, "notes", f"--ref={VERDICT_NOTES}", "show", request[:12])
    return code


async def _give_backlog(client: Client) -> str:
    scene, like = sample()["extras"]["backlog"], Request.of("Item", fleet=_STAND_INS[1], repairs=0)
    return (await client.submit_each(scene["task"], like, name=scene["runs"][0])).backlog


async def _backlog(client: Client) -> int:
    """Give a list whose first item is held, with another on top of it, and then accept that."""
    text = sample()["extras"]["backlog"]["task"]
    print_out(f"\n== a backlog\n\n$ cat TODO.md\n{text}\n$ cyberine run --each -F TODO.md")
    name = await _give_backlog(client)
    print_out(f"$ cyberine wait {name}")
    await watch(client, name, as_json=False, from_the_start=True)
    report, screen = await client.get(name), formatting.console()
    print_out("")
    formatting.print_trimmed(screen, backlog.item_list(report.items, screen.width))
    if held := report.progress and report.progress.decision:
        print_out(f"\n$ cyberine land {held}")
        await execute(Land(run=held), client=client, as_json=False)
    print_out(f"\n$ cyberine wait {name}")
    return await watch(client, name, as_json=False)


async def _show(git: Git, *args: str) -> None:
    print_out(f"\n$ git {shlex.join(args)}")
    if printed := await git.text(*args):
        print_out(printed)
