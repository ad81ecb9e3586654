"""Stacked pull requests: the base of each, and how it changes as the ones below it end.

A pull request's base is worked out anew at each look, from what the forge says of the pull
requests below it. If none of them is open, the base is the target. If one is, the base is its
branch. If several are that do not build on each other, the base is a branch that joins them, so
that the pull request still shows only its own change.
"""

from dataclasses import dataclass, field
from datetime import timedelta

from cyberined.config.files import read_user_settings
from cyberined.errors import CyberineError
from cyberined.forges.base import Forge, PullRequest
from cyberined.git.commits import commit_tree, merge_trees
from cyberined.git.repository import Repository
from cyberined.git.upstream import RefusedError, RemoteBranch
from cyberined.landing.commits import WORK_BRANCHES, work_branch
from cyberined.lifecycle.forge_texts import with_place
from cyberined.model.base import evolve
from cyberined.model.names import Oid, RunId, is_run_id, upstream_ref
from cyberined.model.result import Base
from cyberined.model.run import Run
from cyberined.model.states import Waiting
from cyberined.model.steps import key_of
from cyberined.runs.backlogs import runs_named
from cyberined.runs.journal import Journal
from cyberined.runs.lookup import unarchived_runs

JOINING_BRANCHES = "cyberine-base/"
_SAME_MOMENT = timedelta(seconds=5)


def branch_of(journal: Journal) -> RemoteBranch:
    """Return the branch of a run's open pull request."""
    return RemoteBranch(journal.repo, journal.run.proposal.head_remote, work_branch(journal.run))


def last_base(run: Run) -> Base:
    return run.proposal.base or Base(branch=run.config.target, commit=run.config.base)


async def head_of(branch: RemoteBranch, pull: PullRequest) -> Oid | None:
    """Return the tip of a pull request's branch, fetching it only if it seems to have moved."""
    known = await branch.repo.store.resolve(branch.ref)
    return known if known == pull.head else await branch.fetch()


async def _proposer_of(repo: Repository, branch: str) -> Run | None:
    """Find the run whose pull request has this branch."""
    name = RunId(branch.removeprefix(WORK_BRANCHES))
    runs = await runs_named(repo, [name] if name != branch and is_run_id(name) else [])
    return runs[name] if runs and runs[name].delivery.proposal else None


async def follow_target(journal: Journal, branch: str) -> None:
    """Make a branch the run's target. If it is another run's branch, stack the run on that run."""
    parent = await _proposer_of(journal.repo, branch)
    if parent and journal.run.id not in (below := (*parent.stacked_on, parent.id)):
        event = f"it is stacked on {parent.delivery.pull_request}"
        await journal.update(event, lambda run: run.retargeted(parent.config.target, below))
    elif branch != journal.run.config.target or journal.run.delivery.proposal:
        await journal.update(f"its target is now {branch}", lambda run: run.retargeted(branch))


@dataclass
class _Below:
    """The runs below a run in its stack, by state. A run below an open pull request is left out."""

    open: list[tuple[Run, PullRequest]] = field(default_factory=list)
    landings: dict[RunId, Oid] = field(default_factory=dict)
    just_merged: dict[RunId, Oid] = field(default_factory=dict)
    """The `landings` that the forge reports, and that their own runs have not yet recorded."""
    closed: list[RunId] = field(default_factory=list)
    may_reopen: list[RunId] = field(default_factory=list)
    """Those of `closed` that may have been closed only with their base, which their runs undo."""
    unproposed: list[RunId] = field(default_factory=list)


async def _below(journal: Journal, forge: Forge) -> _Below:
    ids, below, covered = journal.run.stacked_on, _Below(), set[RunId]()
    runs = await runs_named(journal.repo, ids)
    for other in (runs[one] for one in reversed(ids) if one in runs and one not in covered):
        if other.state == "completed":
            below.landings |= {other.id: other.landed} if other.landed else {}
        elif not other.delivery.proposal:
            below.unproposed.append(other.id)
        elif (pull := await forge.pull_request(other.proposal.number)).state == "open":
            below.open.append((other, pull))
            covered.update(other.stacked_on)
        elif pull.state == "merged" and pull.target == journal.run.config.target:
            below.landings[other.id] = below.just_merged[other.id] = pull.merged_as or pull.head
        elif pull.state == "closed" or not pull.target.startswith(WORK_BRANCHES):
            below.closed.append(other.id)
            if other.open_proposal and pull.target.startswith(WORK_BRANCHES):
                below.may_reopen.append(other.id)
    below.open = [(other, pull) for other, pull in below.open if other.id not in covered]
    below.landings = {one: at for one, at in below.landings.items() if one not in covered}
    return below


async def base_for(journal: Journal, forge: Forge, remote: str) -> Base | Waiting | None:
    """Work out what the pull request belongs on. Return None if the target is gone."""
    repo = journal.repo
    if await _proposer_of(repo, journal.run.config.target):
        await follow_target(journal, journal.run.config.target)
    below, target = (
        await _below(journal, forge),
        RemoteBranch(repo, remote, journal.run.config.target),
    )
    if below.unproposed:
        return Waiting(cause="proposal", on=tuple(below.unproposed))
    if below.may_reopen and journal.run.delivery.proposal:
        return Waiting(cause="proposal", on=tuple(below.may_reopen))
    is_at_rest = not (journal.run.active or below.just_merged)
    tip = await target.fetch(max_age=read_user_settings().user_only.forge.poll * is_at_rest)
    if tip is None:
        return None
    landed = {one: at for one, at in below.landings.items() if await repo.is_part_of(at, tip)}
    heads = {
        other.id: await head_of(RemoteBranch(repo, remote, work_branch(other)), pull)
        for other, pull in below.open
        if other.proposal.head_remote == remote
    }
    parts, closed = list(filter(None, heads.values())), tuple(below.closed)
    waiting = Waiting(cause="landing", on=(*(run.id for run, _ in below.open), *below.just_merged))
    # A forge's git may lag behind its API, and a fork's branch is no base.
    if below.just_merged.keys() - landed or len(parts) < len(below.open):
        return waiting
    if not parts:
        return Base(branch=target.branch, commit=tip, without=closed)
    for commit in landed.values():
        if not any([await repo.is_part_of(commit, part) for part in parts]):
            parts.append(commit)
    if len(parts) == 1:
        return Base(branch=work_branch(below.open[0][0]), commit=parts[0], without=closed)
    joining = await _joining_branch(journal, remote, tuple(parts))
    return evolve(joining, without=closed) if joining else waiting


async def _joining_branch(journal: Journal, remote: str, parts: tuple[Oid, ...]) -> Base | None:
    """Push a merge of the commits, unless they conflict. Each merge has a branch of its own."""
    repo, run = journal.repo, journal.run
    branch = RemoteBranch(repo, remote, f"{JOINING_BRANCHES}{run.id}/{key_of(*parts)[:8]}")
    if run.delivery.proposal and (last := last_base(run)).branch == branch.branch:
        return last
    if not (commit := await branch.fetch()):
        commit, message = parts[0], f"Join the work that {run.id} builds on\n"
        for part in parts[1:]:
            merged = await merge_trees(await repo.merging_git(), commit, part)
            if merged.conflicts:
                return None
            commit = await commit_tree(repo.git, merged.tree, [commit, part], message)
        await _create(branch, commit)
    return Base(branch=branch.branch, commit=commit, parts=parts)


async def _create(branch: RemoteBranch, commit: Oid) -> None:
    try:
        await branch.push(None, commit)
    except RefusedError as refusal:
        fact = f"the push to {branch} was refused: {refusal}"
        raise CyberineError(fact, hint="Allow the push; cyberine tries again.") from None


async def base_of_open(journal: Journal, forge: Forge, pull: PullRequest) -> Base | None:
    """Work out the base of an open pull request, or return None while that cannot be done.

    If its target has changed although nothing below it has, a person or the forge has chosen that.
    """
    base = await base_for(journal, forge, remote := journal.run.proposal.remote)
    last = last_base(journal.run).branch
    is_chosen = pull.target != last and (
        base is None or (isinstance(base, Base) and base.branch == last)
    )
    if is_chosen and not pull.target.startswith(JOINING_BRANCHES):
        await follow_target(journal, pull.target)
        base = await base_for(journal, forge, remote)
    if base is None:
        fact = f"the branch {journal.run.config.target_name} is gone"
        raise CyberineError(fact, hint="Restore it, or give the pull request another target.")
    return base if isinstance(base, Base) else None


async def retarget(journal: Journal, forge: Forge, pull: PullRequest, base: Base) -> PullRequest:
    """Change the pull request's target to its base. Delete a branch that `reopened` restored."""
    if pull.target == base.branch:
        return pull
    run = journal.run
    await forge.update_pull_request(pull.number, target=base.branch)
    await journal.note(f"{pull.url} now goes to {base.branch}")
    if run.proposal.closed_with_base and pull.target == last_base(run).branch:
        await RemoteBranch(journal.repo, run.proposal.remote, pull.target).delete()
    return pull._replace(target=base.branch)


async def delete_former_joins(journal: Journal) -> None:
    """Delete the branches that were made as bases of the pull request, but for its present one."""
    repo, run = journal.repo, journal.run
    remote, own = run.proposal.remote, f"{JOINING_BRANCHES}{run.id}/"
    prefix = upstream_ref(remote, own)
    for ref in await repo.refs(f"{prefix}*"):
        if (branch := own + ref.removeprefix(prefix)) != last_base(run).branch:
            await RemoteBranch(repo, remote, branch).delete()


async def reopened(journal: Journal, forge: Forge, pull: PullRequest) -> PullRequest:
    """Open a pull request again that the forge has closed with the branch of the one below it.

    Forges allow that only while the branch exists, so it is restored until the next `retarget`.
    """
    repo, proposal, last = journal.repo, journal.run.proposal, last_base(journal.run)
    parent = await _proposer_of(repo, pull.target) if pull.state == "closed" else None
    if not (parent and pull.ended_at and pull.target == last.branch):
        return pull
    branch = RemoteBranch(repo, proposal.remote, pull.target)
    is_gone = await branch.fetch() is None
    if pull.ended_at != proposal.closed_with_base:
        below = await forge.pull_request(parent.proposal.number)
        was_deleted = is_gone or await _is_restored(repo, pull.target)
        if not (was_deleted and below.ended_at and below.ended_at - _SAME_MOMENT <= pull.ended_at):
            return pull
        await journal.update(
            f"{pull.url} was closed with the branch {pull.target}",
            lambda run: run.with_proposal(lambda old: evolve(old, closed_with_base=pull.ended_at)),
        )
    if is_gone:
        await _create(branch, last.commit)
    await forge.reopen_pull_request(pull.number)
    return pull._replace(state="open", ended_by=None, ended_at=None)


async def _is_restored(repo: Repository, branch: str) -> bool:
    """Say whether a deleted branch is back only so that another pull request can be reopened."""
    proposed = (run for run in await unarchived_runs(repo) if run.delivery.proposal)
    return any(
        run.proposal.closed_with_base and last_base(run).branch == branch for run in proposed
    )


async def carrier_of(journal: Journal, forge: Forge, pull: PullRequest) -> PullRequest:
    """Return the pull request that has this one's work: itself, or one that it was merged into."""
    while pull.state == "merged" and (parent := await _proposer_of(journal.repo, pull.target)):
        below = await forge.pull_request(parent.proposal.number)
        if below.ended_at and pull.ended_at and below.ended_at < pull.ended_at:
            break
        pull = below
    return pull


async def with_place_in_stack(journal: Journal, body: str) -> str:
    run = journal.run
    dependants = run.item.dependants if run.item else ()
    runs = await runs_named(journal.repo, {*run.stacked_on, *dependants})
    urls = {one.id: one.delivery.pull_request for one in runs.values() if one.open_proposal}
    below, above = (list(filter(None, map(urls.get, ids))) for ids in (run.stacked_on, dependants))
    return with_place(body, below, above)
