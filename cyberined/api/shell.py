"""`shell`: working on a result by hand, and making the edits part of it."""

import re
import shlex
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from cyberined.api.diffs import uncollected_edits
from cyberined.config.files import read_user_settings
from cyberined.errors import CyberineError, UsageError, suggest
from cyberined.git.commits import MergedTree, commit_tree, graft, merge_trees, tree_of
from cyberined.git.diff import changes, diff_text
from cyberined.git.leftovers import SetupOutputs
from cyberined.git.repository import Repository
from cyberined.git.store import set_ref
from cyberined.judging.check import verify
from cyberined.landing.commits import work_branch
from cyberined.lifecycle.driver import drive
from cyberined.model.base import evolve
from cyberined.model.doubts import Doubt
from cyberined.model.names import FINAL, Oid, RunId
from cyberined.model.run import Run
from cyberined.model.selection import MERGED, Candidate
from cyberined.model.settings import UserOnlySettings
from cyberined.model.states import NeedsChoice
from cyberined.model.steps import CheckResult, Setup
from cyberined.model.wording import is_a_backlog
from cyberined.modes.candidates import check_candidate, choose, take_in_edits
from cyberined.runs.context import RunContext, open_context
from cyberined.runs.journal import Journal
from cyberined.runs.liveness import require_run_lock, run_lock
from cyberined.runs.lookup import current, record_if_dropped
from cyberined.sandbox.network import OnPort
from cyberined.system.locks import try_lock
from cyberined.text import abbreviate_list
from cyberined.workspace.checkout_files import secrets_of
from cyberined.workspace.collect import pin
from cyberined.workspace.environment import SetupError
from cyberined.workspace.pool import Pool
from cyberined.workspace.shell import (
    ShellTarget,
    edits_ref,
    run_in,
    save_abandoned_edits,
    save_edits,
)
from cyberined.workspace.workspace import Workspace, WorkspaceManager

_MARKER = re.compile(r"^\+<{7} [0-9a-f]{40}", re.MULTILINE)


class OpenShell(NamedTuple):
    """A worktree that is ready for the user."""

    worktree: Path
    cwd: Path
    """Where the shell sees it. In the sandbox, that is the checkout's path."""
    notices: list[str]


@dataclass(frozen=True)
class Edits:
    """What the user has changed in a shell. It is saved, and not yet part of a result."""

    run: RunId
    name: str
    ref: str
    commit: Oid
    """One commit on the work that the shell showed."""
    paths: list[str]
    obstacle: str | None
    """Why the run cannot take them, and what to do instead."""

    @property
    def command(self) -> str:
        """The command that opens the shell again."""
        return _command(self.run, self.name)


class ShellOutcome(NamedTuple):
    exit_code: int
    edits: Edits | None
    notices: list[str]


class _Work(NamedTuple):
    name: str
    commit: Oid
    is_chunk: bool = False


def _command(run: RunId, name: str) -> str:
    return shlex.join(["cyberine", "shell", run, *([] if name == FINAL else [name])])


async def open_shell(
    journal: Journal,
    name: str | None,
    argv: Sequence[str],
    on_ready: Callable[[OpenShell], None],
    on_port: OnPort,
    *,
    sandbox: bool,
) -> ShellOutcome:
    """Run a program in a worktree of the work, and save what it changes."""
    repo, user_only = journal.repo, _user_settings(sandbox=sandbox)
    await _take_in_kept_worktrees(journal)
    run, work = journal.run, await _find_work(journal, name)
    if (lock := try_lock(repo.lock_path("shells", f"{run.id} {work.name}"))) is None:
        raise CyberineError("a shell is open on that work already", hint="Leave that one first.")
    with lock:
        secrets = await secrets_of(repo, user_only)
        notices = await save_abandoned_edits(repo, secrets)
        shown = await _with_saved_edits(repo, run, work, notices)
        limits = run.config.settings.limits
        workspaces = WorkspaceManager(Pool(repo), user_only, limits.agents, run.id)
        async with workspaces.take(None, run.id, "shell", limits.check_timeout) as workspace:
            slot = workspace.slot
            outputs = await _prepare(journal, workspace, shown, argv, notices)
            slot.private.switch_to(work_branch(run), shown.with_edits)
            slot.write_lease(lease := shown.lease(outputs, workspace.log.secrets))
            try:
                on_ready(OpenShell(slot.worktree.path, workspace.cwd, notices))
                await workspace.session.network.publish(on_port)
                code = await run_in(workspace, argv)
            finally:
                left_out = await save_edits(slot, lease, workspace.log.secrets)
        return ShellOutcome(code, await _saved_edits(journal, work.name), left_out)


def _user_settings(*, sandbox: bool) -> UserOnlySettings:
    user_only = read_user_settings().user_only
    if not sandbox and user_only.sandbox == "required":
        raise UsageError("your settings require the sandbox", hint="Leave --no-sandbox out.")
    return user_only if sandbox else evolve(user_only, sandbox="off")


async def _take_in_kept_worktrees(journal: Journal) -> None:
    if journal.is_local and not journal.run.active and await uncollected_edits(journal):
        async with run_lock(journal.repo, journal.run.id) as taken:
            if taken:
                async with open_context(journal) as ctx:
                    await take_in_edits(ctx)


async def _find_work(journal: Journal, name: str | None) -> _Work:
    run = journal.run
    if run.backlog:
        raise is_a_backlog(run)
    chunks = {one.id: one.commit for one in (await journal.chunks()).values() if one.commit}
    candidate = None
    if name in chunks:
        return _Work(name, chunks[name], is_chunk=True)
    if name and name != FINAL:
        if not run.work.candidates and chunks:
            fact = f"run {run.id} has no finished chunk '{name}'"
            raise UsageError(fact, hint=suggest(name, chunks, kind="chunks"))
        candidate = run.candidate(name)
    if run.result and (not candidate or candidate.name == run.result.author):
        return _Work(FINAL, run.result.commit)
    if not candidate and len(run.work.candidates) > 1:
        names = ", ".join(one.name for one in run.work.candidates)
        raise UsageError(
            f"run {run.id} has no result yet, but several candidates: {names}",
            hint=f"Name one: `cyberine shell {run.id} NAME`.",
        )
    if candidate := candidate or next(iter(run.work.candidates), None):
        return _Work(candidate.name, candidate.commit or run.start_of(candidate))
    if run.latest_work:
        return _Work(FINAL, run.latest_work)
    step = "wait" if run.active else "show"
    raise CyberineError(f"run {run.id} has no work yet", hint=f"See `cyberine {step} {run.id}`.")


async def _with_saved_edits(
    repo: Repository, run: Run, work: _Work, notices: list[str]
) -> ShellTarget:
    """Put the edits from an earlier shell on the work as it is now."""
    ref = edits_ref(run.id, work.name)
    saved = await repo.store.resolve(ref)
    if not saved and work.name == FINAL and run.result:
        # They may have been made before their candidate won.
        for old_ref, commit in (await repo.refs(edits_ref(run.id, run.result_work.name))).items():
            await set_ref(repo.store, ref, saved := commit)
            await repo.delete_refs({old_ref: commit})
    if not saved:
        return ShellTarget(run.id, work.name, work.commit, work.commit)
    await pin(repo, run.id, "shell", saved)
    merged = await _merged(repo, saved, work.commit)
    notices.append("your edits from the last shell are here too; they are not part of the result")
    if merged.conflicts:
        notices.append(f"the work has changed since; resolve {abbreviate_list(merged.conflicts)}")
    message = (await repo.store.read_commit(saved)).message
    commit = await commit_tree(repo.git, merged.tree, [work.commit], message)
    return ShellTarget(run.id, work.name, work.commit, commit)


async def _merged(repo: Repository, edits: Oid, work: Oid) -> MergedTree:
    git, shown = await repo.merging_git(), (await repo.store.read_commit(edits)).parents[0]
    return await merge_trees(git, await graft(git, work, shown), edits)


async def _prepare(
    journal: Journal,
    workspace: Workspace,
    shown: ShellTarget,
    argv: Sequence[str],
    notices: list[str],
) -> SetupOutputs:
    """Install and set up as for a check. Return the files that setup or a check has generated."""
    config = journal.run.config
    commands = [shlex.join(argv), config.settings.check or ""]
    try:
        setup = Setup.of(config.settings, config.start)
        outputs = await workspace.prepare(shown.with_edits, setup, commands)
    except SetupError as error:  # mending that may be what the user has come for
        notices.append(str(error))
        outputs = await workspace.record_outputs(shown.with_edits)
    generated = [path for check in await journal.results(CheckResult) for path in check.generated]
    # No file has the stamp 0, so each generated file is saved and named: the user may have
    # written it after all.
    stamps = dict.fromkeys(generated, 0) | outputs.stamps
    return evolve(outputs, paths=(*outputs.paths, *generated), stamps=stamps)


async def _saved_edits(journal: Journal, name: str) -> Edits | None:
    repo, run = journal.repo, await current(journal.repo, await journal.refresh())
    if (commit := await repo.store.resolve(ref := edits_ref(run.id, name))) is None:
        return None
    paths = [change.path for change in await changes(repo.git, Oid(f"{commit}^"), commit)]
    return Edits(run.id, name, ref, commit, paths, _obstacle(journal, run, name, ref))


def _obstacle(journal: Journal, run: Run, name: str, ref: str) -> str | None:
    pick = f"`git cherry-pick {ref}` puts them on your branch"
    if run.landed:
        return f"The run has landed; {pick}."
    if not journal.is_local:
        return f"The run belongs to another repository; once you have pulled its landing, {pick}."
    if run.active:
        keep = f"`{_command(run.id, name)} --keep -- true`"
        return f"The run is in progress; after `cyberine wait {run.id}`, {keep} keeps them."
    return None


async def discard(repo: Repository, edits: Edits) -> str:
    """Leave the edits out of later shells, and return the ref that still has them."""
    ref = await pin(repo, edits.run, "shell", edits.commit)
    await repo.delete_refs({edits.ref: edits.commit})
    return ref


async def keep(journal: Journal, edits: Edits) -> None:
    """Make the edits part of the work, and check it. Nothing lands until the user says so."""
    repo = journal.repo

    async def refuse_if_unable() -> Run:
        run = await current(repo, journal.run)
        if obstacle := _obstacle(journal, run, edits.name, edits.ref):
            raise CyberineError(f"your edits stay at {edits.ref}", hint=obstacle)
        return run

    await refuse_if_unable()
    async with require_run_lock(journal):
        await record_if_dropped(journal, await refuse_if_unable())
        async with open_context(journal) as ctx:
            await take_in_edits(ctx)
            work = await _edited_work(ctx, edits)
            if _awaits_a_pick(ctx.run):
                await _keep_in_candidate(ctx, work)
            else:
                await _keep_as_result(ctx, work, edits)
        await discard(repo, edits)
        await drive(journal)


def _awaits_a_pick(run: Run) -> bool:
    """Say whether the user is yet to choose among the run's candidates."""
    is_asked = run.config.settings.manual or isinstance(run.status, NeedsChoice)
    return bool(run.work.contest and is_asked and not run.result)


async def _edited_work(ctx: RunContext, edits: Edits) -> Candidate:
    """Return the work as it is now with the edits, unchecked."""
    run, work = ctx.run, await _find_work(ctx.journal, edits.name)
    if is_chunk := work.is_chunk:
        work = await _find_work(ctx.journal, None)
    if work.name != FINAL:
        before = run.candidate(work.name)
    elif run.result:
        before = run.result_work
    else:
        before = run.work.merged or Candidate(name=MERGED, engine=MERGED, turns=0)
    if run.delivery.proposal and work.name != FINAL:
        fact = f"the work of run {run.id} is in {run.delivery.pull_request}"
        raise UsageError(fact, hint=f"Edit that, with `{_command(run.id, FINAL)}`.")
    merged = await _merged(ctx.repo, edits.commit, work.commit)
    if merged.conflicts or _MARKER.search(await diff_text(ctx.git, work.commit, merged.tree)):
        how = f"`{_command(run.id, work.name)}`"
        how += f", run `git cherry-pick {edits.commit[:12]}`" if is_chunk else ""
        raise CyberineError(
            f"your edits conflict with the work as it is now, and stay at {edits.ref}",
            hint=f"Open {how}, and resolve the conflict markers.",
        )
    commit = await ctx.steps.amend("shell", work.commit, merged.tree)
    update = {"commit": commit, "ref": await ctx.keep(before.name, commit), "amended": True}
    finished = {"degraded": False, "unfinished": None, "stopped": None}
    return before.model_copy(update=update | finished | {"check": None, "tests": None})


async def _keep_in_candidate(ctx: RunContext, work: Candidate) -> None:
    assert work.commit
    async for slot, lease in Pool(ctx.repo).reclaim(ctx.run.id):
        if lease.kept_at and lease.lane == work.name and slot.worktree.path.is_dir():
            # The kept worktree gets the edits too, or a later edit there would take them back.
            await slot.worktree.stage(await tree_of(ctx.git, work.commit), lease.kept_at)
            await check_candidate(ctx, work)
            slot.write_lease(evolve(lease, kept_at=work.commit))
            return
    await check_candidate(ctx, work)


async def _keep_as_result(ctx: RunContext, work: Candidate, edits: Edits) -> None:
    assert work.commit
    doubts = [one for one in work.doubts if one.is_about_the_job and one.kind != "edited"]
    if failure := (await verify(ctx, "shell", work.commit, work.base, doubts)).failure:
        raise CyberineError(
            f"with your edits {failure.summary}",
            hint=f"The run is as it was. `{edits.command}` opens your edits again.",
        )
    edited = Doubt(kind="edited", detail=f"it was edited by hand ({work.commit[:12]})")
    work = evolve(work, doubts=(*doubts, edited))
    selection = choose(ctx, work, "person", "the user edited it")

    def revised(run: Run) -> Run:
        decided = run if run.result else run.decide(selection)
        return decided.retry(run.config).offer_edits(work)

    await ctx.update(f"{work.name} is edited by hand", revised)
