"""The commits that a landing adds. The user's hooks, identity and signing apply to each."""

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import replace

from cyberined.git.command import Git, GitError
from cyberined.git.commits import commit_matching, commit_tree, graft, is_ancestor, tree_of
from cyberined.git.diff import with_changes
from cyberined.git.leftovers import missing_files
from cyberined.git.repository import Repository
from cyberined.git.store import set_ref
from cyberined.judging.check import names_an_environment_error
from cyberined.model.base import evolve
from cyberined.model.commit_message import (
    REQUESTER_TRAILER,
    RUN_TRAILER,
    added_text,
    fallbacks,
    from_task,
    task_body,
    with_text,
    with_trailer,
)
from cyberined.model.doubts import TAKES
from cyberined.model.gate import Objection
from cyberined.model.names import FINAL, Oid, result_ref
from cyberined.model.request import parse_request
from cyberined.model.run import Run
from cyberined.model.states import Held, StopError
from cyberined.model.steps import JobResult
from cyberined.model.work import Turn
from cyberined.runs.context import RunContext, turn_for
from cyberined.runs.journal import Journal
from cyberined.text import one_line
from cyberined.workspace.checkout_files import COMMIT_HOOKS, UserHooks
from cyberined.workspace.hooks_and_drivers import HookError, MessageRefusedError, NewCommit

WORK_BRANCHES = "cyberine/"
_SIGNER_SECONDS = 30

Merge = Callable[[Oid, Oid], Awaitable[Oid | None]]
"""Merges two commits into a tree, or gives up with None."""


class HeldError(StopError):
    """The result cannot be delivered as things stand. `repair` is a turn that may change that."""

    def __init__(self, stop: Objection, repair: Turn | None = None) -> None:
        super().__init__(stop)
        self.repair = repair


async def take_left_out_files(ctx: RunContext) -> None:
    """Add to the result the ignored or large files that the user has asked `land` to take."""
    request, result, git = ctx.run.delivery.request, ctx.result, ctx.git
    accepted = request.accepted_for(result) if request else ()
    kinds = TAKES[request.take if request else "none"]
    wanted = [doubt for doubt in result.doubts if doubt.kind in kinds and doubt in accepted]
    if missing := await missing_files(git, result.commit, wanted):
        tree = await with_changes(git, result.commit, missing)
        await _replace_result(ctx, await ctx.steps.amend("with-files", result.commit, tree))


async def commit_the_work(ctx: RunContext) -> Oid:
    """Remake the result's commit as the user would make it: through their hooks, and signed."""
    result, repo, base = ctx.result, ctx.repo, ctx.config.base
    hooks = () if result.is_forced else (await UserHooks.of(repo, COMMIT_HOOKS)).names
    signs = (await repo.config()).is_enabled("commit.gpgsign")
    if result.is_committed or not (hooks or signs or ctx.run.delivery.message):
        return result.commit
    parents = [base, *await merged_history(ctx.journal, base)]
    before, tree = result.commit, await tree_of(ctx.git, result.commit)
    commit = work_commit(ctx.run, tree, parents, await work_messages(ctx.journal))
    made = await users_commit(ctx, commit, skip_hooks=result.is_forced)
    new, old = [await repo.store.read_commit(one) for one in (made, before)]
    is_same = (new.tree, new.parents, new.message) == (old.tree, old.parents, old.message)
    await _replace_result(ctx, before if is_same and not signs else made, is_committed=True)
    return ctx.result.commit


async def commit_on(ctx: RunContext, tree: Oid, base: Oid) -> Oid:
    """Commit a tree as the run's whole work on a new base. A resumed run gets the same commit."""
    parents = [base, *await merged_history(ctx.journal, base)]
    message = (await work_messages(ctx.journal))[0]
    return await ctx.steps.commit_once(("rebased", tree, base), "rebased", tree, parents, message)


async def squashes(journal: Journal, tip: Oid) -> bool:
    """Say whether the run lands as one commit. History that an agent merged needs a merge."""
    wanted = journal.run.config.settings.landing == "squash"
    return wanted and not await merged_history(journal, tip)


async def landing_commit(ctx: RunContext, journal: Journal, tree: Oid, tip: Oid, work: Oid) -> Oid:
    """Make the commit that goes onto the target. `journal` may be that of another run."""
    run, own_message = journal.run, journal.run.delivery.message
    target, body = run.config.target, task_body(run.title, await _task(journal))
    added = [added_text(one.text, one.question) for one in run.followed_instructions]
    if await squashes(journal, tip):
        own = await work_messages(journal)
        messages = own if own_message else [with_text(own[0], body, *added), *own]
        commit = NewCommit(tree, [tip], messages, target)
    else:
        into = "" if target in ("main", "master") else f" into {target}"
        subject = f"Merge branch '{work_branch(run)}'{into}"
        title = own_message.partition("\n")[0] if own_message else run.title
        plainer = fallbacks(with_text(subject, title))
        # One hook may require a text in every message, which another adds only to plain commits.
        hooked = (await ctx.repo.store.read_commit(work)).message
        messages = [with_text(f"{subject}: {title}", body, *added), *plainer, hooked]
        commit = NewCommit(tree, [tip, work], messages, target, is_merge=True)
    with_id = [with_trailer(message, RUN_TRAILER, run.id) for message in commit.messages]
    if run.requester:
        with_id = [with_trailer(message, REQUESTER_TRAILER, run.requester) for message in with_id]
    commit = replace(commit, messages=list(dict.fromkeys(with_id)))
    return await users_commit(ctx, commit, skip_hooks=run.decided.is_forced)


async def landing_on(
    ctx: RunContext, journal: Journal, tip: Oid, merge: Merge, *, replays: bool
) -> Oid | None:
    """Merge a run's result with a tip, and commit that. None if there is nothing to commit.

    `replays` is for a tip that lacks the run's base. Only the run's own change is then merged and
    committed anew, so that the commits below it do not come along.
    """
    git, run, work = ctx.git, journal.run, journal.run.decided.commit
    tree = await merge(await graft(git, tip, run.config.base) if replays else tip, work)
    history = await merged_history(journal, tip)
    if tree is None or (tree == await tree_of(git, tip) and not history):
        return None
    if replays:
        message = (await ctx.repo.store.read_commit(work)).message
        replayed = NewCommit(tree, [tip, *history], [message], work_branch(run))
        work = await users_commit(ctx, replayed, skip_hooks=True)
    return await landing_commit(ctx, journal, tree, tip, work)


async def merge_if_clean(ctx: RunContext, ours: Oid, theirs: Oid) -> Oid | None:
    """Return the merged tree, or None if the commits conflict."""
    merged = await ctx.steps.merge_trees(ours, theirs)
    return None if merged.conflicts else merged.tree


async def users_commit(ctx: RunContext, commit: NewCommit, *, skip_hooks: bool) -> Oid:
    """Make a commit as the user's git would. A hook may change the tree, so check what returns."""
    redact = ctx.journal.secrets.redact_text
    commit = replace(commit, messages=[redact(message) for message in commit.messages])
    tree, message = commit.tree, commit.messages[0]
    if not skip_hooks:
        try:
            tree, message = await ctx.steps.run_commit_hooks(commit)
        except HookError as error:
            if isinstance(error, MessageRefusedError) and ctx.run.delivery.message:
                await ctx.update(
                    "a hook refused the user's message",
                    lambda run: evolve(run, delivery=evolve(run.delivery, message=None)),
                )
            held = Held(cause="hook", detail=str(error))
            raise HeldError(held, _hook_repair(ctx.run, error)) from None
    if not (await ctx.repo.config()).is_enabled("commit.gpgsign"):
        return await commit_tree(ctx.git, tree, commit.parents, message)
    try:
        with_timeout = replace(ctx.git, timeout=_SIGNER_SECONDS)
        return await commit_tree(with_timeout, tree, commit.parents, message, sign=True)
    except GitError as error:
        raise HeldError(Held(cause="signing", detail=one_line(error.output))) from None


def _hook_repair(run: Run, error: HookError) -> Turn | None:
    is_about_the_work = error.is_refusal and not names_an_environment_error(str(error))
    is_wanted = run.allowance.is_resumed or not run.decided.is_consented
    if is_about_the_work and is_wanted and run.may_repair:
        return turn_for(run.decided.author, "hook", refusal=str(error))
    return None


async def landed_as(repo: Repository, run: Run) -> Oid | None:
    """Return the run's merge or squash commit, if it is on the target already."""
    for commit in reversed(run.delivery.landings):
        if await repo.is_part_of(commit, run.config.target_ref):
            return commit
    return None


async def unrecorded_landing(git: Git, run: Run, tip: Oid) -> Oid | None:
    """Find a commit with the run's id on a remote target. A restored backup may not know of it."""
    pattern = f"^{RUN_TRAILER}: {run.id.replace('.', '[.]')}$"
    is_remote = run.config.remote is not None
    return await commit_matching(git, pattern, tip, since=run.config.base) if is_remote else None


def work_branch(run: Run) -> str:
    return WORK_BRANCHES + run.id


def work_commit(run: Run, tree: Oid, parents: Sequence[Oid], messages: Sequence[str]) -> NewCommit:
    """Describe a commit of the run's work, which reaches the target by a merge."""
    return NewCommit(tree, parents, messages, run.config.target, topic_branch=work_branch(run))


async def work_messages(journal: Journal) -> Sequence[str]:
    """List the messages to try for the work's commit, best first.

    They are as they were before any hook ran, so that no hook adds its words twice.
    """
    run, result = journal.run, journal.run.decided
    if run.delivery.message:
        return [f"{run.delivery.message}\n"]
    of_task = from_task(run.title, await _task(journal))
    own = (await journal.repo.store.read_commit(result.version)).message
    is_agents = result.choice.winner is not None
    return list(dict.fromkeys([*(fallbacks(own) if is_agents else ()), *fallbacks(of_task)]))


async def merged_history(journal: Journal, base: Oid) -> list[Oid]:
    """List what the result's agents merged, such as an upstream branch, and `base` lacks."""
    git, result = journal.repo.git, journal.run.decided.commit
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
    await ctx.update_result(
        f"the result is now {result[:12]}",
        lambda old: evolve(old, commit=result, is_committed=is_committed),
    )
    await set_ref(ctx.repo.store, result_ref(ctx.run.id, FINAL), result)
