"""For a protected target: the result goes out as a branch, with a request to merge it."""

import re
import shutil
from typing import NamedTuple

from cyberined.errors import CyberineError, UsageError
from cyberined.git.notes import read_note
from cyberined.git.remote import Transport
from cyberined.git.repository import Repository
from cyberined.landing.commits import HeldError, commit_the_work, work_branch
from cyberined.landing.land import ready_outcome
from cyberined.lifecycle.finish import write_verdict
from cyberined.model.names import BRANCHES, VERDICT_NOTES, Oid
from cyberined.model.selection import RunOutcome
from cyberined.prompts import fenced
from cyberined.runs.context import RunContext
from cyberined.system.process import Command, capture
from cyberined.text import one_line
from cyberined.workspace.variables import without_keys

_MAX_VERDICT = 30_000  # characters: within GitHub's limit for a body, and Linux's for a word
_TIMEOUT_SECONDS = 120


class Forge(NamedTuple):
    remote: str
    program: str


async def forge_for(repo: Repository, target: str) -> Forge:
    remote = await repo.git.setting(f"branch.{target}.remote") or "origin"
    url = await repo.git.setting(f"remote.{remote}.url")
    if not url:
        raise UsageError(f"there is no remote '{remote}' to open a pull request on", hint="Add it.")
    fitting = ["glab"] if "gitlab" in url else ["gh"] if "github" in url else ["gh", "glab"]
    if program := next(filter(shutil.which, fitting), None):
        return Forge(remote, program)
    raise UsageError(f"a pull request needs {' or '.join(fitting)}", hint="Install it, and log in.")


async def open_pull_request(ctx: RunContext) -> RunOutcome:
    if secret := next((doubt for doubt in ctx.decided.doubts if doubt.kind == "secret"), None):
        return ready_outcome(ctx.decided, f"held: {secret.detail}", held=True)
    if ctx.decided.pull_request is None:
        try:
            url = await _open(ctx, await commit_the_work(ctx))
        except (CyberineError, HeldError, TimeoutError) as error:
            again = f"`cyberine resume {ctx.run.id}` tries again."
            return RunOutcome(
                "ready", f"held: no pull request was opened: {error}. {again}", held=True
            )
        await ctx.update(f"opened {url}", lambda run: run.as_decided().propose(url))
    doubts = "; ".join(doubt.detail for doubt in ctx.decided.doubts)
    how = f"proposed as a draft ({doubts})" if doubts else "proposed"
    return RunOutcome("ready", f"{how}: {ctx.decided.pull_request}")


async def _open(ctx: RunContext, result: Oid) -> str:
    repo, run, target = ctx.repo, ctx.decided, ctx.config.target
    forge, branch = await forge_for(repo, target), work_branch(run)
    await Transport(repo.users_git, forge.remote).push(f"{result}:{BRANCHES}{branch}")
    await write_verdict(ctx.journal, run.finish(RunOutcome("ready", f"proposed for {target}")))
    verdict = await read_note(repo.git, VERDICT_NOTES, run.request)
    body = f"{fenced(verdict[:_MAX_VERDICT], 'toml')}\n"
    if len(verdict) > _MAX_VERDICT:
        body += "\nThe verdict is cut off here; the note has all of it.\n"
    if forge.program == "gh":
        argv = ["gh", "pr", "create", f"--base={target}", f"--head={branch}", f"--body={body}"]
    else:
        argv = ["glab", "mr", "create", "--yes", f"--description={body}"]
        argv += [f"--target-branch={target}", f"--source-branch={branch}"]
    argv += [f"--title={run.title}", *(["--draft"] if run.doubts else [])]
    done = await capture(
        Command(argv, repo.root, without_keys(ctx.user_only)), timeout=_TIMEOUT_SECONDS
    )
    said = (done.stderr + done.stdout).decode(errors="replace")
    urls = re.findall(r"https?://\S+", said)
    # It exists already if an earlier driver died just after opening it.
    if done.code and "already exists" not in said:
        raise CyberineError(f"{forge.program} said: {one_line(said, 400)}", hint="")
    return urls[-1] if urls else f"the branch {branch}"
