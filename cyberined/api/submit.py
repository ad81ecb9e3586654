"""Making a request as `run` does, and previewing what it would do."""

import secrets
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from cyberined.config.files import read_user_settings
from cyberined.errors import UsageError
from cyberined.git.checkout import current_branch
from cyberined.git.command import Git
from cyberined.git.commits import author_of, commit_tree
from cyberined.git.repository import Repository
from cyberined.git.store import create_ref
from cyberined.git.upstream import FRESH_SECONDS, RemoteBranch, known_tip, upstream_of
from cyberined.lifecycle.admit import (
    admit,
    configured,
    new_run,
    open_run,
    read_request,
    require_target,
)
from cyberined.lifecycle.attachments import attach_files
from cyberined.lifecycle.fleet import budget_warnings
from cyberined.lifecycle.runner import context_of, drive
from cyberined.model.base import FORMAT
from cyberined.model.names import REQUESTS, Oid, RunId, chosen_run_id
from cyberined.model.options import TARGET
from cyberined.model.request import Request
from cyberined.model.run import Run, RunConfig
from cyberined.model.steps import PlanResult, Record
from cyberined.planning.planner import make_plan
from cyberined.runs.journal import Journal
from cyberined.runs.liveness import run_lock
from cyberined.runs.lookup import taken_ids
from cyberined.system.files import remove_tree
from cyberined.text import one_line, slug
from cyberined.workspace.pool import log_directory


@dataclass(frozen=True)
class Draft:
    """A request that has been found valid. No ref has been written yet."""

    repo: Repository
    run: Run

    async def submit(self) -> Journal:
        # The run comes first, so that no daemon takes the request for one that is unclaimed.
        journal = await open_run(self.repo, self.run)
        if journal is None:
            raise _taken(self.run.id)
        await create_ref(self.repo.store, self.run.request_ref, self.run.request)
        return journal

    async def submit_and_drive(self, on_start: Callable[[str], None]) -> Journal:
        # The lock comes first, so that no daemon drives the run with its own environment.
        async with run_lock(self.repo, self.run.id) as taken:
            if not taken:
                raise _taken(self.run.id)
            journal = await self.submit()
            on_start(self.run.id)
            await drive(journal)
        return journal


async def draft(
    repo: Repository, here: Git, request: Request, name: str | None, by: str | None = None
) -> Draft:
    """Make the request's commit, and admit it. Its requester is `by`, or else git's user."""
    run_id = chosen_run_id(name) if name is not None else fresh_id(request)
    if await taken_ids(repo, [run_id]):
        raise _taken(run_id)
    target, remote = await target_of(repo, here, request), await upstream_of(repo)
    if remote and target:
        await RemoteBranch(repo, remote, target).fetch(FRESH_SECONDS)  # no answer is an error here
    target = await require_target(repo, target, remote)
    base = await known_tip(repo, target)
    assert base
    tree, request = await attach_files(repo.git, base, request)
    message = replace(request, options={**request.options, TARGET: target}).message(run_id)
    oid = await commit_tree(repo.git, tree, [base], message)
    config = await admit(repo, oid, *await read_request(repo.store, oid), variables={})
    requester = by or one_line(str(await author_of(repo.git, oid)))
    run = new_run(repo, run_id, REQUESTS + run_id, oid, request.title, requester)
    return Draft(repo, run.admit(config))


async def target_of(repo: Repository, here: Git, request: Request) -> str:
    """Return the branch that the request names, or else that of `here`; it may be empty."""
    if target := request.target or await current_branch(here):
        return target
    return str((await configured(repo, read_user_settings(), None))[0].get("target", ""))


async def warnings_of(run: Run) -> list[str]:
    """Return what its driver will warn of, for a user who will not be there by then."""
    return await budget_warnings(run.as_admitted().config.settings, read_user_settings().user_only)


def fresh_id(request: Request) -> RunId:
    return RunId(f"{slug(request.title, 24) or 'task'}-{secrets.token_hex(2)}")


def _taken(run_id: RunId) -> UsageError:
    return UsageError(
        f"the id {run_id} is taken", hint=f"Choose another, or see `cyberine show {run_id}`."
    )


class _Unrecorded(Journal):
    async def update(
        self, event: str, change: Callable[[Run], Run], record: Record | None = None
    ) -> Run:
        self.run = change(self.run)
        self._records += [record] if record else []
        return self.run

    async def attach_note(self, ref: str, commit: Oid, text: str) -> None:
        pass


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
    ctx = await context_of(_Unrecorded(drafted.repo, drafted.run.request, drafted.run))
    warnings = await warnings_of(ctx.run)
    if ctx.settings.mode != "swarm":
        return Preview(ctx.config, None, warnings)
    try:
        return Preview(ctx.config, await make_plan(ctx), warnings)
    finally:
        await ctx.steps.recover()
        remove_tree(log_directory(ctx.repo, ctx.run.id))
