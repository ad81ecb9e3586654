"""The demo: requests are pushed with plain git, and a real daemon does the rest."""

import os
import shlex
import sys
from pathlib import Path
from typing import Any

import tomlkit

from cyberined.api.client import Client
from cyberined.api.commands import Tell
from cyberined.cli.demo.scripted_agent import sample, write_files
from cyberined.cli.foreground import execute, watch
from cyberined.cli.output import print_out
from cyberined.git.command import Git
from cyberined.git.commits import CYBERINE
from cyberined.git.repository import Repository
from cyberined.model import options
from cyberined.model.names import REQUESTS, SETTINGS_FILE, VERDICT_NOTES
from cyberined.model.request import Request
from cyberined.system.files import remove_tree, state_home
from cyberined.system.locks import holding
from cyberined.system.process import module_command

_STAND_INS = ("hasty", "steady", "careful")


async def run_demo(mode: str | None, fleet: str | None) -> int:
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
        codes = [await _scene(client, name, scenes[name]) for name in modes]
    await _show(repo.git, "log", "--graph", "--oneline", "--no-notes", "main")
    return max(codes)


async def _sample_repository(directory: Path, fleet: str | None) -> Repository:
    if directory.exists():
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
            "roles": {"plan": _STAND_INS[0], "review": _STAND_INS[2]},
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


async def _show(git: Git, *args: str) -> None:
    print_out(f"\n$ git {shlex.join(args)}")
    if printed := await git.text(*args):
        print_out(printed)
