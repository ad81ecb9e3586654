"""The one commit that a landing adds: the user's hooks, identity and signing apply."""

from dataclasses import replace

from cyberined.git.command import GitError
from cyberined.git.history import commit_tree
from cyberined.git.repository import Repository
from cyberined.model.ids import Oid
from cyberined.model.run import Run
from cyberined.runs.steps import Steps
from cyberined.text import one_line
from cyberined.workers.hooks import HookError

RUN_TRAILER = "Cyberine-Run"
_SIGNER_SECONDS = 30


class HeldError(Exception):
    """The result cannot land as things stand."""


async def merge_commit(steps: Steps, run: Run, tree: Oid, tip: Oid, result: Oid) -> Oid:
    message = f"Merge {run.id}: {run.title}\n\n{RUN_TRAILER}: {run.id}\n"
    return await users_commit(steps, tree, [tip, result], message)


async def users_commit(steps: Steps, tree: Oid, parents: list[Oid], message: str) -> Oid:
    """A hook may change the tree, so it is this commit that must be checked."""
    try:
        tree, message = await steps.here.run_commit_hooks(steps.settings, parents[0], tree, message)
    except HookError as error:
        raise HeldError(str(error)) from None
    if await steps.git.setting("commit.gpgsign", "bool") != "true":
        return await commit_tree(steps.git, tree, parents, message)
    try:
        impatient = replace(steps.git, timeout=_SIGNER_SECONDS)
        return await commit_tree(impatient, tree, parents, message, sign=True)
    except GitError as error:
        raise HeldError(f"the commit could not be signed: {one_line(error.said)}") from None


async def landed_as(repo: Repository, run: Run, target: str) -> Oid | None:
    """The run's merge commit, if it is on the target already."""
    return run.landing if run.landing and await repo.is_on(run.landing, target) else None
