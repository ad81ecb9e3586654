"""For a protected target: the result goes out as a branch, with a request to merge it."""

import re
import shutil
from typing import NamedTuple

from cyberined.errors import CyberineError, UsageError
from cyberined.git.commits import tree_of
from cyberined.git.notes import read_note
from cyberined.git.remote import Transport
from cyberined.git.repository import Repository
from cyberined.landing.commits import HeldError, commit_the_work, users_commit, work_branch
from cyberined.landing.land import ready_outcome
from cyberined.lifecycle.finish import write_verdict
from cyberined.model.names import BRANCHES, VERDICT_NOTES, Oid
from cyberined.model.run import Turn
from cyberined.model.selection import RunOutcome
from cyberined.prompts import fenced
from cyberined.runs.context import RunContext
from cyberined.system.process import Command, capture
from cyberined.text import one_line
from cyberined.workspace.hooks_and_drivers import NewCommit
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


async def open_pull_request(ctx: RunContext) -> RunOutcome | Turn:
    """Open the pull request, or add a revised result to the one that is open."""
    if secret := next((doubt for doubt in ctx.decided.doubts if doubt.kind == "secret"), None):
        return ready_outcome(ctx.decided, f"held: {secret.detail}", held=True)
    try:
        result = await commit_the_work(ctx)
        url = ctx.decided.pull_request
        if url is None:
            url = await _open(ctx, result)
        else:
            result = await _push_revision(ctx, result)
    except (CyberineError, HeldError, TimeoutError) as error:
        if isinstance(error, HeldError) and error.repair:
            return error.repair
        what = "updated" if ctx.decided.pull_request else "opened"
        again = f"`cyberine resume {ctx.run.id}` tries again."
        return RunOutcome("ready", f"held: no pull request was {what}: {error}. {again}", held=True)
    await ctx.update(f"proposed as {url}", lambda run: run.as_decided().propose(url, result))
    doubts = "; ".join(doubt.detail for doubt in ctx.decided.doubts)
    how = f"proposed as a draft ({doubts})" if doubts else "proposed"
    return RunOutcome("ready", f"{how}: {ctx.decided.pull_request}")


async def _push_revision(ctx: RunContext, result: Oid) -> Oid:
    """Push the result's tree as a further commit, as the branch is never rewritten."""
    run, tree = ctx.decided, await tree_of(ctx.git, result)
    if run.proposed is None or tree == await tree_of(ctx.git, run.proposed):
        return run.proposed or result
    message = (await ctx.repo.store.read_commit(result)).message
    revision = NewCommit(tree, [run.proposed], [message], work_branch(run))
    commit = await users_commit(ctx, revision, skip_hooks=True)  # they have passed this tree
    remote = (await forge_for(ctx.repo, run.config.target)).remote
    await Transport(ctx.repo.users_git, remote).push(f"{commit}:{BRANCHES}{work_branch(run)}")
    return commit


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
