"""From a request commit to a run: resolving its settings, and claiming it."""

import os
from collections.abc import Mapping
from contextlib import suppress
from datetime import UTC, datetime
from functools import reduce

from cyberined.config.detect import with_default_check
from cyberined.config.files import read_user_settings
from cyberined.errors import CyberineError, UsageError
from cyberined.forges.base import ForgeError, ForgeUnavailableError
from cyberined.git.checkout import current_branch
from cyberined.git.repository import Repository
from cyberined.git.secret_scan import not_tracked
from cyberined.git.store import Commit, set_ref
from cyberined.git.upstream import RemoteBranch, upstream_of
from cyberined.lifecycle.attachments import start_of
from cyberined.lifecycle.fleet import with_fleet
from cyberined.lifecycle.forge import forge_of, forge_remote, head_remote_for
from cyberined.lifecycle.issue_links import open_blockers
from cyberined.lifecycle.locked_settings import part_of
from cyberined.lifecycle.pushed_secrets import (
    has_a_secret,
    replace_if_secret,
)
from cyberined.lifecycle.requests import (
    backlog_at,
    configured,
    fetch_if_possible,
    push_options_of,
    read_request,
    requested_settings,
    require_a_backlog,
    require_locked_settings_kept,
    save_push_options,
    sender_of,
)
from cyberined.model import options
from cyberined.model.base import FrozenModel, evolve, now
from cyberined.model.globs import Glob
from cyberined.model.names import (
    CLAIMS,
    LANES,
    Oid,
    RunId,
)
from cyberined.model.options import Option, from_variables
from cyberined.model.parsing import validate
from cyberined.model.request import Request, stray_trailers
from cyberined.model.run import Run
from cyberined.model.run_config import EarlierRun, IssueLink, RunConfig
from cyberined.model.settings import Layer, Settings, stack
from cyberined.model.steps import Attached, JobResult
from cyberined.planning.planner import sizes_of
from cyberined.redaction import Secrets
from cyberined.runs.journal import Journal
from cyberined.runs.lookup import NotClaimedError, find_run
from cyberined.sandbox.choice import sandbox_for
from cyberined.text import one_line, utf8_safe
from cyberined.workers.temporal import temporal_settings_for
from cyberined.workspace.collect import pin

_INHERITED = {"land", "landing", "manual", "pull_request", "review", "repairs"}
_MAX_EARLIER_TASK_CHARACTERS = 8000


async def admit(
    repo: Repository,
    oid: Oid,
    commit: Commit,
    request: Request,
    variables: Mapping[Option, str],
    source: str | None = None,
) -> RunConfig:
    """Resolve a request's settings. Raise `UsageError` if the request or a setting is wrong.

    If the target is yet to be created, `source` is the branch that it will be made from.
    """
    user = read_user_settings()
    has_plan = request.plan or request.split_by
    earlier, inherited = (
        await _earlier_run(repo, request.follows) if request.follows else (None, {})
    )
    own = stack(*options.layers(variables))
    asked = stack(
        own, part_of(inherited, user.user_only, locked=False), requested_settings(request)
    )
    files, target = await configured(repo, user, source or Settings.model_validate(asked).target)
    await require_locked_settings_kept(repo, user, stack(files, own), request)
    layer = stack(files, asked)
    settings = Settings.model_validate(layer)
    if has_plan and settings.mode != "swarm":
        raise UsageError(f"a plan is for a swarm, not for {settings.mode}", hint="Drop one.")
    if settings.mode == "swarm" and asked.get("manual") and settings.manual:
        raise UsageError("manual is for compete and fusion, not for a swarm", hint="Drop one.")
    remote = await upstream_of(repo)
    if settings.pull_request and target:
        remote = await forge_remote(repo, target)
    target = await require_target(repo, target, remote)

    base, start = commit.parents[0], await start_of(repo.git, oid, commit, request)
    temporal = await temporal_settings_for(repo, base, user.user_only)
    if not temporal:
        await sandbox_for(user.user_only)
    issue = await _link_to_issue(repo, request, target)
    with suppress(ForgeUnavailableError):  # the forge is asked again before the run starts
        if settings.pull_request and remote:
            await head_remote_for(repo, remote, target)
    split_by = (
        request.split_by and validate(_SplitBy, {"glob": request.split_by}, "--split-by").glob
    )
    if split_by and not request.after:
        await sizes_of(repo.git, start, split_by)

    settings = await with_default_check(repo.git, base, settings)
    if (
        settings.race != "all"
        and "race" in asked
        and (settings.mode == "fusion" or settings.manual or not settings.check)
    ):
        raise UsageError(
            f"a race by '{settings.race}' is decided by the check alone",
            hint="Set a check, and leave out fusion and --manual.",
        )
    if request.each:
        require_a_backlog(request, has_own_changes=start != base)
        if "race" not in layer and settings.mode == "compete" and not settings.manual:
            settings = evolve(settings, race="ladder")
    after = list(dict.fromkeys([await _prerequisite(repo, oid, one) for one in request.after]))
    config = RunConfig(
        base=base,
        start=start,
        attached=Attached(commit=oid, paths=request.attached) if request.attached else None,
        target=request.target if source else target,
        remote=remote,
        starts_at_tip=bool(remote or issue or request.item),
        requested=datetime.fromtimestamp(min(commit.time, now().timestamp()), UTC),
        item=request.item,
        is_backlog=request.each,
        issue=issue,
        settings=await with_fleet(settings, user.user_only, repo, temporal),
        on_workers=temporal is not None,
        split_by=split_by,
        follows=earlier,
        after=tuple(after),
        check_is_default="check" not in layer and settings.check is not None,
        configured_check=files.get("check"),
        configured_limits=Settings.model_validate(files).limits,
    )
    # A run records its settings whole, as a resumed run needs them.
    if await not_tracked(repo.git, Secrets().found_in(config.model_dump_json().encode()), [base]):
        raise has_a_secret("a setting")
    return config


async def _link_to_issue(repo: Repository, request: Request, target: str) -> IssueLink | None:
    if not request.issue:
        return None
    remote, tasks, is_blocked = await forge_remote(repo, target), request.sub_tasks, False
    with suppress(CyberineError):  # the forge is asked again before the run starts
        is_blocked = bool(await open_blockers(await forge_of(repo, remote), request.issue))
    return IssueLink(
        remote=remote,
        number=request.issue,
        parts=tuple(one.issue for one in tasks if one.issue),
        between=tuple(dict.fromkeys(number for one in tasks for number in one.between)),
        is_blocked=is_blocked,
    )


async def _earlier_run(repo: Repository, prefix: str) -> tuple[EarlierRun, Layer]:
    """Return what a follow-up needs of a landed run, and the settings that it takes over."""
    journal = await find_run(repo, prefix)
    if not (run := journal.run).landed:
        raise UsageError(f"run {run.id} has not landed", hint=f"Use `cyberine tell {run.id} TEXT`.")
    config, work, winner = run.config, run.result_work, run.decided.choice.winner
    author = run.work.find(winner) if winner else None
    jobs = [job for job in await journal.results(JobResult) if job.name == winner]
    _, request = await read_request(repo.store, run.request, admitted=True)
    earlier = EarlierRun(
        id=run.id,
        task=request.task[:_MAX_EARLIER_TASK_CHARACTERS],
        summary=work.summary,
        engine=author.engine if author else config.settings.swarm_fleet[0],
        session=jobs[-1].session if author and jobs and jobs[-1].engine == author.engine else None,
    )
    layer = config.settings.model_dump(include=_INHERITED)
    own_limits = set(config.settings.limits) - set(config.configured_limits)
    layer |= {"limits": dict(own_limits), "mode": "compete", "target": config.target}
    layer["fleet"] = config.settings.fleet or config.settings.swarm.fleet
    if config.settings.check != config.configured_check and not config.check_is_default:
        layer["check"] = config.settings.check
    return earlier, layer


class _SplitBy(FrozenModel):
    glob: Glob


async def _prerequisite(repo: Repository, oid: Oid, prefix: str) -> RunId:
    try:
        run = (await find_run(repo, prefix)).run
        other, request = run.id, run.request
    except NotClaimedError as waiting:
        other, request = waiting.run_id, waiting.oid
    if request == oid:
        raise UsageError("a run cannot start after itself", hint="Name another.")
    return other


async def require_target(repo: Repository, target: str | None, remote: str | None = None) -> str:
    hint = "Name a branch with --target, a Cyberine-Target trailer or the `target` setting."
    create = "`cyberine run --create-target` makes a new one."
    if not target:
        raise UsageError("there is no branch to land on, as HEAD is detached", hint=hint)
    if f"refs/heads/{target}".startswith(LANES):
        raise UsageError(f"{target} is a lane of cyberine's own", hint=hint)
    if remote:
        if await fetch_if_possible(RemoteBranch(repo, remote, target)):
            return target
        raise UsageError(
            f"{remote} has no branch '{target}'", hint=f"Push it first. {create} Or: {hint}"
        )
    if await repo.branch_tip(target):
        return target
    if target == await current_branch(repo.git):
        raise UsageError(f"{target} has no commit yet", hint=f"Make a first commit. Or: {hint}")
    raise UsageError(f"there is no branch '{target}' to land on", hint=f"{hint} {create}")


def new_run(
    repo: Repository, run_id: RunId, ref: str, oid: Oid, title: str, requester: str | None
) -> Run:
    about = {"request": oid, "request_ref": ref, "requester": requester}
    return Run.model_validate({"id": run_id, "title": title, "owner": repo.identity, **about})


async def open_run(repo: Repository, run: Run) -> Journal | None:
    """Record a new run, or return None if someone else has claimed its id."""
    journal = await Journal.create(repo, run)
    if journal:
        # The request's own ref may move on, and a note does not keep its commit alive.
        await set_ref(repo.store, CLAIMS + run.id, run.request)
    return journal


async def give_again(backlog: Journal, given: Run) -> None:
    """Make a request the next version of a backlog."""
    if (old := backlog.run.config.target) != given.config.target:
        raise UsageError(
            f"the backlog {backlog.run.id} is for the branch {old}",
            hint="Give this one another name.",
        )
    await pin(backlog.repo, backlog.run.id, "file", backlog.run.request)
    event = f"{given.requester} gives the file again"
    await backlog.update(
        event, lambda run: run if run.request == given.request else run.with_new_file(given)
    )
    await set_ref(backlog.repo.store, CLAIMS + backlog.run.id, given.request)


async def claim(repo: Repository, run_id: RunId, ref: str, oid: Oid) -> Journal | None:
    """Make a run of a pushed request. A refused request gets a run too, which says why."""
    title, config, refusal, notices = str(run_id), None, "", list[str]()
    requester, pushed_with = None, list[str]()
    with suppress(UsageError):  # `admit_pushed` refuses options that are damaged
        pushed_with = push_options_of(repo, ref, oid)
    # First, as a title or another refusal may quote a part of the secret.
    if (other := await replace_if_secret(repo, run_id, ref, oid, pushed_with)) != oid:
        save_push_options(repo, ref, oid, [])
        oid = other
    try:
        commit, request = await read_request(repo.store, oid)
        title, notices = request.title, stray_trailers(commit.message)
        requester = await sender_of(repo.git, oid, read_user_settings().user_only)
        config = await admit_pushed(repo, ref, oid)
    except (UsageError, ForgeError) as error:
        refusal = one_line(error.in_full(), 2000)
    run = new_run(repo, run_id, utf8_safe(ref), oid, title, requester)
    run = reduce(
        Run.add_notice, notices, run.admit(config) if config else evolve(run, refusal=refusal)
    )
    journal = await backlog_at(repo, ref) if run.backlog else None
    if journal and journal.run.config.target == run.config.target:
        await give_again(journal, run)
    else:
        journal = await open_run(repo, run)
    if config:  # a refused request needs its push options again if it is resumed
        save_push_options(repo, ref, oid, [])
    return journal


async def admit_pushed(repo: Repository, ref: str, oid: Oid) -> RunConfig:
    push_options = push_options_of(repo, ref, oid)
    commit, request = await read_request(repo.store, oid, push_options)
    if (user_only := read_user_settings().user_only).allowed_signers:
        await sender_of(repo.git, oid, user_only, push_options)
    return await admit(repo, oid, commit, request, from_variables(os.environ))


async def find_or_claim(repo: Repository, prefix: str) -> Journal:
    """Open a run, claiming its request first if no daemon has."""
    try:
        return await find_run(repo, prefix)
    except NotClaimedError as waiting:
        journal = await claim(repo, waiting.run_id, waiting.ref, waiting.oid)
        return journal or await find_run(repo, waiting.run_id)
