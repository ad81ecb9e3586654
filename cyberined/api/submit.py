"""Making a request as `run` does, and previewing what it would do."""

import os
import secrets
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import reduce
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

from cyberined.api.mentions import require_named_files
from cyberined.config.files import read_user_settings
from cyberined.errors import CyberineError, UsageError
from cyberined.git.checkout import current_branch, uncommitted_ref
from cyberined.git.command import Git
from cyberined.git.commits import author_of, commit_tree, is_ancestor
from cyberined.git.repository import Repository
from cyberined.git.secret_scan import not_tracked
from cyberined.git.store import create_ref, set_ref
from cyberined.git.uncommitted import store_uncommitted
from cyberined.git.upstream import FRESH_SECONDS, RefusedError, RemoteBranch, known_tip, upstream_of
from cyberined.lifecycle.admit import (
    admit,
    give_again,
    new_run,
    open_run,
    require_target,
)
from cyberined.lifecycle.attachments import attach_files
from cyberined.lifecycle.driver import drive
from cyberined.lifecycle.fleet import budget_warnings
from cyberined.lifecycle.forge import forge_remote
from cyberined.lifecycle.pushed_secrets import has_a_secret
from cyberined.lifecycle.requests import backlog_at, configured, read_request, requested_settings
from cyberined.model.base import FORMAT
from cyberined.model.names import (
    BRANCHES,
    LANES,
    REQUESTS,
    Oid,
    RunId,
    chosen_run_id,
    titled_run_id,
)
from cyberined.model.options import TARGET
from cyberined.model.request import Request
from cyberined.model.run import Run
from cyberined.model.run_config import RunConfig
from cyberined.model.settings import stack
from cyberined.model.steps import PlanResult
from cyberined.planning.planner import plan_task
from cyberined.planning.unrecorded import unrecorded_jobs
from cyberined.runs.journal import Journal
from cyberined.runs.liveness import run_lock
from cyberined.runs.lookup import taken_ids
from cyberined.text import abbreviate_list, one_line
from cyberined.workspace.checkout_files import secrets_of
from cyberined.workspace.pool import SLOT_VARIABLE


@dataclass(frozen=True)
class Draft:
    """A request that has been found valid. No ref has been written yet."""

    repo: Repository
    run: Run
    uncommitted: Oid | None = None
    """The checkout's uncommitted work, if the request has it."""
    source: str | None = None
    """The branch that the target is yet to be made from."""

    async def submit(self) -> Journal:
        if self.source:
            await _create_target(self.repo, self.run.config, self.source)
        # The run comes first, so that no daemon takes the request for one that is unclaimed.
        ref = self.run.request_ref
        if self.run.backlog and (journal := await backlog_at(self.repo, ref)):
            # Nor the last version's request, once that is no longer the run's.
            await self.repo.delete_refs(await self.repo.refs(ref))
            await give_again(journal, self.run)
        else:
            journal = await open_run(self.repo, self.run)
        if journal is None:
            raise _taken(self.run.id)
        if self.uncommitted:
            await set_ref(self.repo.store, uncommitted_ref(self.run.id), self.uncommitted)
        await create_ref(self.repo.store, self.run.request_ref, self.run.request)
        return journal

    async def submit_and_drive(self, on_start: Callable[[str], None]) -> Journal:
        # The lock comes first, so that no daemon drives the run with its own environment.
        async with run_lock(self.repo, self.run.id) as taken:
            if not taken:
                raise _taken(self.run.id)
            journal = await self.submit()
            for notice in self.run.notices:  # in the timeline, the user sees it before any job
                await journal.note(notice)
            on_start(self.run.id)
            await drive(journal)
        return journal


async def draft(
    repo: Repository, here: Git, request: Request, name: str | None, by: str | None = None
) -> Draft:
    """Make the request's commit, and admit it. Its requester is `by`, or else git's user."""
    _refuse_within_a_job(repo)
    run_id = chosen_run_id(name) if name is not None else fresh_id(request)
    # An epic leaves out the sub-issues that have a run, so a new version would withdraw those.
    is_update = request.each and not request.sub_tasks and await backlog_at(repo, REQUESTS + run_id)
    if not is_update and await taken_ids(repo, [run_id]):
        raise _taken(run_id)
    target = await target_of(repo, here, request)
    remote = await upstream_of(repo) or await _remote_with_only_copy(repo, request, target)
    # No answer is an error here.
    fetched = remote and target and await RemoteBranch(repo, remote, target).fetch(FRESH_SECONDS)
    source = None
    if request.create_target and not (fetched or await repo.branch_tip(target)):
        source = await source_of_new_branch(here, target)
    branch = await require_target(repo, source or target, remote)
    base = await known_tip(repo, branch) or fetched
    assert base
    start = await starting_point(
        repo, here, request, base, f"{remote}/{branch}" if remote else branch
    )
    # Whoever else asks for a run, as on a forge, has not seen this checkout.
    unseen = (
        [] if by else await require_named_files(repo, here, request, start.files, is_local=True)
    )
    tree, message = await tree_and_message(repo, start.files, request, target, run_id)
    oid = await commit_tree(repo.git, tree, [base], message)
    config = await admit(
        repo, oid, *await read_request(repo.store, oid), variables={}, source=source
    )
    requester = by or one_line(str(await author_of(repo.git, oid)))
    run = new_run(repo, run_id, REQUESTS + run_id, oid, request.title, requester)
    run = reduce(Run.add_notice, (*request.notices, *start.notices, *unseen), run)
    return Draft(repo, run.admit(config), start.uncommitted, source)


def is_within_a_job(repo: Repository) -> bool:
    """Say whether a job of this repository is the caller. It may test cyberine on other ones."""
    slot = Path(os.environ.get(SLOT_VARIABLE, ""))
    return slot.is_absolute() and (
        repo.git_dir.is_relative_to(slot) or slot.is_relative_to(repo.state_dir)
    )


def _refuse_within_a_job(repo: Repository) -> None:
    """Keep an agent from handing its task on."""
    if is_within_a_job(repo):
        raise UsageError(
            "no run can be started from within a job or a shell of cyberine",
            hint="If cyberine gave you this task, do it yourself. Else leave the shell first.",
        )


class StartingPoint(NamedTuple):
    files: Oid
    """A commit with the files that the request is to have."""
    uncommitted: Oid | None = None
    notices: tuple[str, ...] = ()


async def starting_point(
    repo: Repository, here: Git, request: Request, base: Oid, name: str
) -> StartingPoint:
    """Put the checkout's uncommitted work on the base, if the request asks for that."""
    if not request.dirty:
        return StartingPoint(base)
    work = await store_uncommitted(here, await secrets_of(repo, read_user_settings().user_only))
    notices = []
    if work.left_out:
        paths = abbreviate_list(work.left_out)
        notices += [
            f"new files with keys or secrets, and nested repositories, are left out: {paths}"
        ]
    if not await is_ancestor(repo.git, work.head, base):
        notices += [
            f"your uncommitted changes are put on {name}, without the commits that it lacks"
        ]
    return StartingPoint(await work.on(repo.git, base, name), work.commit, tuple(notices))


async def tree_and_message(
    repo: Repository, files: Oid, request: Request, target: str, run_id: RunId
) -> tuple[Oid, str]:
    """Make the parts of a request's commit, which anyone who may fetch can read."""
    known = await secrets_of(repo, read_user_settings().user_only)
    tree, request = await attach_files(repo.git, files, request, known)
    message = replace(request, options={**request.options, TARGET: target}).message(run_id)
    if await not_tracked(repo.git, known.found_in(message.encode()), [files]):
        raise has_a_secret("the request")
    return tree, message


async def source_of_new_branch(here: Git, target: str) -> str:
    """Return the branch that a new one is to be made from, or raise if it cannot be made."""
    is_reserved = target == "HEAD" or target[:1] == "-" or (BRANCHES + target).startswith(LANES)
    if is_reserved or not await here.succeeds("check-ref-format", BRANCHES + target):
        raise UsageError(
            f"'{target}' cannot be a new branch's name", hint="Give one with --target."
        )
    name = PurePosixPath(target)
    branches = await here.text(
        "for-each-ref", "--format=%(refname:lstrip=2)", BRANCHES + name.parts[0]
    )
    for other in map(PurePosixPath, branches.split()):
        if other in name.parents or name in other.parents:
            fact = f"git cannot have a branch '{target}' beside '{other}'"
            raise UsageError(fact, hint="Choose another name.")
    if source := await current_branch(here):
        return source
    raise UsageError(
        "HEAD is detached", hint="Switch to the branch that the new one is to start from."
    )


async def _create_target(repo: Repository, config: RunConfig, source: str) -> None:
    tip = config.base
    if config.remote:
        # The remote's own tip, so that no commit is published that the user has not pushed.
        tip = await RemoteBranch(repo, config.remote, source).fetch(FRESH_SECONDS) or tip
        try:
            await RemoteBranch(repo, config.remote, config.target).push(None, tip)
        except RefusedError as refusal:
            fact = f"{config.target_name} could not be created: {refusal}"
            raise CyberineError(fact, hint="Fix that, or choose another name.") from None
    await repo.git.run(
        "update-ref", "-m", f"cyberine: created from {source}", BRANCHES + config.target, tip, ""
    )


async def _remote_with_only_copy(repo: Repository, request: Request, target: str) -> str | None:
    """Name the forge's remote if a pull request is to go to a branch that is not here."""
    if not target or request.create_target or await repo.branch_tip(target):
        return None
    files, _ = await configured(repo, read_user_settings(), target)
    proposes = stack(files, requested_settings(request)).get("pull_request")
    return await forge_remote(repo, target) if proposes else None


async def target_of(repo: Repository, here: Git, request: Request) -> str:
    """Return the branch that the request names, or else that of `here`; it may be empty."""
    if target := request.target or await current_branch(here):
        return target
    return str((await configured(repo, read_user_settings(), None))[0].get("target", ""))


async def warnings_of(run: Run) -> list[str]:
    """Return what its driver will warn of, for a user who will not be there by then."""
    warnings = await budget_warnings(run.config.settings, read_user_settings().user_only)
    if run.backlog and (why := run.config.settings.why_not_reviewed()):
        warnings.append(f"its items land unreviewed, as {why}")
    return warnings


def fresh_id(request: Request) -> RunId:
    return titled_run_id(request.title, secrets.token_hex(2))


def _taken(run_id: RunId) -> UsageError:
    return UsageError(
        f"the id {run_id} is taken", hint=f"Choose another, or see `cyberine show {run_id}`."
    )


class Preview(NamedTuple):
    config: RunConfig
    plan: PlanResult | None
    warnings: list[str]

    def to_json(self) -> dict[str, Any]:
        """Return a description that `--plan` takes back."""
        settings = self.config.settings
        about = {
            "format": FORMAT,
            "mode": settings.mode,
            "target": self.config.target,
            "check": settings.check,
            "fleet": settings.swarm_fleet if settings.mode == "swarm" else settings.fleet,
        }
        return about | (self.plan.to_document() if self.plan else {})


async def preview(drafted: Draft) -> Preview:
    """Find out what a request would do. Only a swarm's planner is called; nothing is recorded."""
    repo, run = drafted.repo, drafted.run
    warnings = [*run.notices, *await warnings_of(run)]
    if run.config.settings.mode != "swarm":
        return Preview(run.config, None, warnings)
    _, request = await read_request(repo.store, run.request)
    async with unrecorded_jobs(repo, run, request) as (worker, call):
        return Preview(run.config, await plan_task(repo.git, run, request, worker, call), warnings)
