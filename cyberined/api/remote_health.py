"""How a target stands to its remote, and whether the forge accepts the user's login."""

import shlex
from contextlib import suppress
from dataclasses import replace

from cyberined.api.findings import Finding
from cyberined.errors import CyberineError
from cyberined.forges.base import ForgeError, ForgeUnavailableError
from cyberined.git.command import GitError
from cyberined.git.commits import tree_of
from cyberined.git.remote import Transport
from cyberined.git.repository import Repository
from cyberined.git.upstream import RemoteBranch, UnreachableError, upstream_of
from cyberined.lifecycle.forge import forge_of, forge_remote, may_write, remote_of_branch
from cyberined.model.names import BRANCHES, Oid
from cyberined.model.settings import Settings, UserOnlySettings
from cyberined.runs.lookup import unarchived_runs
from cyberined.text import abbreviate_list, count

_ANSWER_SECONDS = 30


def unattended(repo: Repository, remote: str) -> Transport:
    """Return a connection that times out soon, and never asks for a password."""
    git = replace(repo.git, timeout=_ANSWER_SECONDS)
    return Transport(git.with_env(GIT_TERMINAL_PROMPT="0"), remote)


async def upstream_finding(
    repo: Repository, target: str, *, proposes: bool
) -> tuple[Finding | None, Oid | None]:
    """Compare the target with its remote. Also return the upstream's tip, if there is one.

    `proposes` says whether runs open pull requests, which makes them start from the remote too.
    """
    if remote := await upstream_of(repo):
        return await _followed(RemoteBranch(repo, remote, target))
    config = await repo.config()
    # Any other remote may be a shared machine that runs are sent to.
    if not config.get(f"remote.{(remote := remote_of_branch(config, target))}.url"):
        return None, None
    branch = RemoteBranch(repo, remote, target)
    if proposes:
        return Finding("ok", "upstream", f"runs start from {branch}, and are proposed there"), None
    return await _not_followed(branch), None


async def _followed(branch: RemoteBranch) -> tuple[Finding, Oid | None]:
    try:
        tip = await branch.fetch()
    except UnreachableError as error:
        remedy = f"{error.hint} Or stop following it: `cyberine init --no-upstream`."
        last_seen = await branch.repo.store.resolve(branch.ref)
        return Finding("problem", "upstream", str(error), remedy), last_seen
    push = shlex.join(["git", "push", branch.remote, branch.branch])
    if tip is None:
        detail = f"{branch.remote} has no branch {branch.branch}"
        return Finding("problem", "upstream", detail, f"Run `{push}`, or set `target`."), None
    ahead, behind = await _ahead_and_behind(branch, tip)
    if not ahead:
        return Finding("ok", "upstream", f"runs start from {branch}, and land there"), tip
    if behind:
        detail = f"{_diverged(branch, ahead, behind)}; runs see only {branch}"
        return Finding("problem", "upstream", detail, _how_to_join(branch)), tip
    detail = f"{branch.branch} has {count(ahead, 'commit')} that runs will not see"
    return Finding(
        "note", "upstream", f"{detail}, as they start from {branch}", f"Run `{push}`."
    ), tip


async def _not_followed(branch: RemoteBranch) -> Finding:
    if (await branch.repo.config()).get(f"remote.{branch.remote}.fetch"):
        tip, as_of = await _last_fetched(branch), "as last fetched, "
    else:  # a bare clone keeps no remote-tracking branches
        tip, as_of = await _look_at(branch), ""
    ahead, behind = await _ahead_and_behind(branch, tip) if tip else (0, 0)
    detail = f"none, so runs start from the local {branch.branch}, and land only there"
    follow = shlex.join(["cyberine", "init", "--upstream", branch.remote])
    remedy = f"To start from {branch} and push each landing there, run `{follow}`."
    if ahead and behind:
        detail += f"; {as_of}{_diverged(branch, ahead, behind)}"
        remedy = f"{_how_to_join(branch)} {remedy}"
    elif behind:
        detail += f"; {as_of}it is {count(behind, 'commit')} behind {branch}"
    elif ahead:
        detail += f"; {as_of}it has {count(ahead, 'commit')} that {branch} lacks"
    return Finding("note", "upstream", detail, remedy)


async def _last_fetched(branch: RemoteBranch) -> Oid | None:
    """Return the later of the tips that git and cyberine have fetched, each into its own ref."""
    repo = branch.repo
    by_git, by_cyberine = [
        await repo.store.resolve(ref) for ref in (f"refs/remotes/{branch}", branch.ref)
    ]
    if by_git and by_cyberine and await repo.is_part_of(by_git, by_cyberine):
        return by_cyberine
    return by_git or by_cyberine


async def _look_at(branch: RemoteBranch) -> Oid | None:
    """Fetch a branch's objects without writing a ref. Return its tip, or None if that fails."""
    transport, name = unattended(branch.repo, branch.remote), BRANCHES + branch.branch
    with suppress(GitError):
        if tip := (await transport.refs(name)).get(name):
            await transport.fetch_objects(name)
            await tree_of(branch.repo.git, tip)  # the branch may have been rewritten meanwhile
            return tip
    return None


async def _ahead_and_behind(branch: RemoteBranch, tip: Oid) -> tuple[int, int]:
    local = await branch.repo.branch_tip(branch.branch)
    if local in (None, tip):
        return 0, 0
    counts = await branch.repo.git.text("rev-list", "--left-right", "--count", f"{local}...{tip}")
    ahead, behind = map(int, counts.split())
    return ahead, behind


def _diverged(branch: RemoteBranch, ahead: int, behind: int) -> str:
    return (
        f"{branch.branch} and {branch} have diverged, "
        f"by {count(ahead, 'commit')} here and {behind} there"
    )


def _how_to_join(branch: RemoteBranch) -> str:
    names = shlex.join([branch.remote, branch.branch])
    if branch.repo.checkout:
        return f"On {branch.branch}, run `git pull --no-rebase {names}` and `git push {names}`."
    return f"In a clone of {branch.remote}, merge this repository's {branch.branch}, and push that."


async def forge_finding(
    repo: Repository, target: str | None, settings: Settings, user_only: UserOnlySettings
) -> Finding | None:
    """Try the login, if the settings say that a forge will be used."""
    is_needed = settings.pull_request or user_only.forge.label
    if not (is_needed or user_only.forge.url):
        return None
    try:
        forge = await forge_of(repo, await forge_remote(repo, target or ""))
        user, can_write = await forge.login(), await may_write(forge)
    except CyberineError as error:
        # The user's settings are for all their repositories, and this one may be on no forge.
        is_problem = is_needed or isinstance(error, ForgeError | ForgeUnavailableError)
        return Finding("problem" if is_problem else "note", "forge", str(error), error.hint)
    if can_write:
        return Finding("ok", "forge", f"logged in as {user}, who may push to {forge.project}")
    detail = f"logged in as {user}, who may not push to {forge.project}"
    return Finding("note", "forge", detail, "Ask for write access, or propose from a fork.")


async def following_finding(repo: Repository) -> Finding | None:
    """Report the runs whose pull requests or issues the daemon has lately failed to look at."""
    if not (runs := [run for run in await unarchived_runs(repo) if run.forge_error]):
        return None
    fact = f"{abbreviate_list([run.id for run in runs])} cannot be followed: {runs[0].forge_error}"
    return Finding("problem", "forge", fact, "The daemon tries again by itself.")
