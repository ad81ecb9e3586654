"""The commits that a landing adds. The user's hooks, identity and signing apply to each."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Literal

from cyberined.git.command import Git, GitError
from cyberined.git.commits import commit_matching, commit_tree, is_ancestor, tree_of
from cyberined.git.diff import with_changes
from cyberined.git.repository import Repository
from cyberined.git.snapshot import missing_files
from cyberined.git.store import set_ref
from cyberined.judging.check import names_an_environment_error
from cyberined.model.commit_message import (
    REQUESTER_TRAILER,
    RUN_TRAILER,
    fallbacks,
    from_task,
    task_body,
    with_text,
    with_trailer,
)
from cyberined.model.names import FINAL, Oid, result_ref
from cyberined.model.request import parse_request
from cyberined.model.run import AdmittedRun, DecidedRun, Run, Turn
from cyberined.model.selection import TAKES
from cyberined.model.steps import JobResult
from cyberined.runs.context import RunContext, turn_for
from cyberined.runs.journal import Journal
from cyberined.text import one_line
from cyberined.workspace.checkout_files import COMMIT_HOOKS, UserHooks
from cyberined.workspace.hooks_and_drivers import HookError, MessageRefusedError, NewCommit

_SIGNER_SECONDS = 30

Remedy = Literal["look", "fix", "fix or force", "fix or propose", "merge"]
"""What the user can do about a result that waits."""


class HeldError(Exception):
    """The result cannot land as things stand. `repair` is a turn that may change that."""

    def __init__(self, why: str, *, remedy: Remedy = "look", repair: Turn | None = None) -> None:
        super().__init__(why)
        self.remedy, self.repair = remedy, repair


async def take_left_out_files(ctx: RunContext) -> None:
    """Add to the result the ignored or large files that the user has asked `land` to take."""
    run, git = ctx.decided, ctx.git
    wanted = [doubt for doubt in run.doubts if doubt.kind in TAKES[run.take]]
    if missing := await missing_files(git, run.result, wanted):
        tree = await with_changes(git, run.result, missing)
        await _replace_result(ctx, await ctx.steps.amend("with-files", run.result, tree))


async def commit_the_work(ctx: RunContext) -> Oid:
    """Make the result a commit that the user could have made: past their hooks, and signed."""
    run, repo, base = ctx.decided, ctx.repo, ctx.config.base
    hooks = () if run.forced else (await UserHooks.of(repo, COMMIT_HOOKS)).names
    signs = (await repo.config()).is_enabled("commit.gpgsign")
    if run.committed == run.result or not (hooks or signs or run.message):
        return run.result
    parents = [base, *await merged_history(ctx.journal, base)]
    before, tree = run.result, await tree_of(ctx.git, run.result)
    commit = NewCommit(tree, parents, await work_messages(ctx.journal), work_branch(run))
    made = await users_commit(ctx, commit, skip_hooks=run.forced)
    new, old = [await repo.store.read_commit(one) for one in (made, before)]
    is_same = (new.tree, new.parents, new.message) == (old.tree, old.parents, old.message)
    await _replace_result(ctx, before if is_same and not signs else made, is_committed=True)
    return ctx.decided.result


async def squashes(journal: Journal, tip: Oid) -> bool:
    """Say whether the run lands as one commit. History that an agent merged needs a merge."""
    wanted = journal.run.as_admitted().config.settings.landing == "squash"
    return wanted and not await merged_history(journal, tip)


async def landing_commit(ctx: RunContext, journal: Journal, tree: Oid, tip: Oid, work: Oid) -> Oid:
    """Make the commit that goes onto the target. `journal` may be that of another run."""
    run = journal.run.as_decided()
    target, body = run.config.target, task_body(run.title, await _task(journal))
    if await squashes(journal, tip):
        own = await work_messages(journal)
        messages = own if run.message else [with_text(own[0], body), *own]
        commit = NewCommit(tree, [tip], messages, target)
    else:
        into = "" if target in ("main", "master") else f" into {target}"
        subject = f"Merge branch '{work_branch(run)}'{into}"
        title = run.message.partition("\n")[0] if run.message else run.title
        plainer = fallbacks(with_text(subject, title))
        messages = [with_text(f"{subject}: {title}", body), *plainer]
        commit = NewCommit(tree, [tip, work], messages, target, is_merge=True)
    with_id = [with_trailer(message, RUN_TRAILER, run.id) for message in commit.messages]
    if run.requester:
        with_id = [with_trailer(message, REQUESTER_TRAILER, run.requester) for message in with_id]
    commit = replace(commit, messages=list(dict.fromkeys(with_id)))
    return await users_commit(ctx, commit, skip_hooks=run.forced)


async def users_commit(ctx: RunContext, commit: NewCommit, *, skip_hooks: bool) -> Oid:
    """Make a commit as the user's git would. A hook may change the tree, so check what returns."""
    redact = ctx.journal.secrets.redact_text
    commit = replace(commit, messages=[redact(message) for message in commit.messages])
    tree, message = commit.tree, commit.messages[0]
    if not skip_hooks:
        try:
            tree, message = await ctx.steps.run_commit_hooks(commit)
        except HookError as error:
            if isinstance(error, MessageRefusedError) and ctx.decided.message:
                await ctx.update(
                    "a hook refused the user's message",
                    lambda run: run.as_decided().forget_message(),
                )
            raise HeldError(
                str(error), remedy="fix or force", repair=_hook_repair(ctx, error)
            ) from None
    if not (await ctx.repo.config()).is_enabled("commit.gpgsign"):
        return await commit_tree(ctx.git, tree, commit.parents, message)
    try:
        with_timeout = replace(ctx.git, timeout=_SIGNER_SECONDS)
        return await commit_tree(with_timeout, tree, commit.parents, message, sign=True)
    except GitError as error:
        why = f"the commit could not be signed: {one_line(error.output)}"
        raise HeldError(why, remedy="fix") from None


def _hook_repair(ctx: RunContext, error: HookError) -> Turn | None:
    run = ctx.decided
    is_about_the_work = error.is_refusal and not names_an_environment_error(str(error))
    is_users_choice = run.land_requested and run.accepted is None
    if is_about_the_work and run.leader and run.may_repair and not is_users_choice:
        return turn_for(run.leader.name, "hook", refusal=str(error))
    return None


async def landed_as(repo: Repository, run: DecidedRun) -> Oid | None:
    """Return the run's merge or squash commit, if it is on the target already."""
    for commit in filter(None, (run.landing, *run.earlier_landings)):
        if await repo.is_part_of(commit, run.config.target_ref):
            return commit
    return None


async def unrecorded_landing(git: Git, run: AdmittedRun, tip: Oid) -> Oid | None:
    """Find a commit with the run's id on a remote target. A restored backup may not know of it."""
    pattern = f"^{RUN_TRAILER}: {run.id.replace('.', '[.]')}$"
    is_remote = run.config.remote is not None
    return await commit_matching(git, pattern, tip, since=run.config.base) if is_remote else None


def work_branch(run: Run) -> str:
    return f"cyberine/{run.id}"


async def work_messages(journal: Journal) -> Sequence[str]:
    run = journal.run.as_decided()
    if run.message:
        return [f"{run.message}\n"]
    of_task = from_task(run.title, await _task(journal))
    own = (await journal.repo.store.read_commit(run.result)).message
    is_agents = run.winner is not None or run.committed == run.result
    return list(dict.fromkeys([*(fallbacks(own) if is_agents else ()), *fallbacks(of_task)]))


async def merged_history(journal: Journal, base: Oid) -> list[Oid]:
    """List what the result's agents merged, such as an upstream branch, and `base` lacks."""
    git, result = journal.repo.git, journal.run.as_decided().result
    merged = dict.fromkeys(one for job in await journal.results(JobResult) for one in job.merged)
    return [
        commit
        for commit in merged
        if await is_ancestor(git, commit, result) and not await is_ancestor(git, commit, base)
    ]


async def _task(journal: Journal) -> str:
    request = await journal.repo.store.read_commit(journal.run.request)
    return parse_request(request.message, admitted=True).task


async def _replace_result(ctx: RunContext, result: Oid, *, is_committed: bool = False) -> None:
    await ctx.keep("result", result)
    await ctx.update(
        f"the result is now {result[:12]}",
        lambda run: run.as_decided().replace_result(result, is_committed=is_committed),
    )
    await set_ref(ctx.repo.store, result_ref(ctx.run.id, FINAL), result)
