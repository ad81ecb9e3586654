"""From a request commit to a run: reading, verifying, validating and claiming it."""

import hashlib
import json
import os
import shlex
from collections.abc import Mapping, Sequence
from contextlib import suppress
from datetime import UTC, datetime
from functools import reduce
from pathlib import Path

from cyberined.config.detect import with_default_check
from cyberined.config.files import UserSettings, read_repository_settings, read_user_settings
from cyberined.engines.registry import require_known
from cyberined.errors import CyberineError, UsageError
from cyberined.forges.base import ForgeError, ForgeUnavailableError
from cyberined.git.checkout import current_branch
from cyberined.git.command import Git
from cyberined.git.commits import author_of, signer_of
from cyberined.git.crash_recovery import read_state
from cyberined.git.repository import Repository
from cyberined.git.secret_scan import not_tracked
from cyberined.git.store import Commit, NoSuchObjectError, Store, set_ref
from cyberined.git.upstream import FRESH_SECONDS, RemoteBranch, UnreachableError, upstream_of
from cyberined.lifecycle.attachments import start_of
from cyberined.lifecycle.fleet import with_fleet
from cyberined.lifecycle.forge import forge_remote, head_remote_for
from cyberined.lifecycle.locked_settings import part_of, require_unchanged
from cyberined.lifecycle.pushed_secrets import (
    has_a_secret,
    replace_if_secret,
    require_no_secret,
    require_not_replaced,
)
from cyberined.model import options
from cyberined.model.backlog import parse_backlog
from cyberined.model.base import FrozenModel, evolve, now
from cyberined.model.globs import Glob
from cyberined.model.names import (
    BRANCHES,
    CLAIMS,
    COMMANDS,
    EDITS,
    LANES,
    REQUESTS,
    RESULTS,
    RUNS,
    UPSTREAM,
    Oid,
    RunId,
    run_id_for,
)
from cyberined.model.options import Option, from_variables
from cyberined.model.parsing import validate
from cyberined.model.request import Request, not_a_request, parse_request, stray_trailers
from cyberined.model.run import Run
from cyberined.model.run_config import EarlierRun, IssueLink, RunConfig
from cyberined.model.run_json import UnreadableRunError
from cyberined.model.settings import Layer, Settings, UserOnlySettings, stack
from cyberined.model.steps import Attached, JobResult
from cyberined.planning.planner import sizes_of
from cyberined.redaction import Secrets
from cyberined.runs.archive import ARCHIVES
from cyberined.runs.journal import Journal
from cyberined.runs.lessons import LESSONS
from cyberined.runs.lookup import NotClaimedError, find_run
from cyberined.sandbox.choice import sandbox_for
from cyberined.system.files import user_path, write_atomically
from cyberined.text import one_line, utf8_safe
from cyberined.workers.temporal import temporal_settings_for
from cyberined.workspace.collect import pin

_WRITTEN_BY_CYBERINE = (
    RUNS,
    RESULTS,
    CLAIMS,
    ARCHIVES,
    EDITS,
    UPSTREAM,
    LESSONS,
    "refs/notes/cyberine/",
)
_INHERITED = {"land", "landing", "manual", "pull_request", "review", "repairs"}
_MAX_EARLIER_TASK_CHARACTERS = 8000
_QUARANTINE = ("GIT_OBJECT_DIRECTORY", "GIT_ALTERNATE_OBJECT_DIRECTORIES")


async def read_request(
    store: Store, oid: Oid, push_options: Sequence[str] = (), *, admitted: bool = False
) -> tuple[Commit, Request]:
    try:
        commit = await store.read_commit(oid)
    except NoSuchObjectError:
        raise not_a_request("is not a commit") from None
    require_not_replaced(commit)
    if not commit.parents:
        raise not_a_request("has no parent to be its base")
    return commit, parse_request(commit.message, push_options, admitted=admitted)


def save_push_options(repo: Repository, ref: str, oid: Oid, push_options: list[str]) -> None:
    """Save the options, which git tells only the hook, before the ref appears and is claimed."""
    path = _push_options_file(repo, ref, oid)
    if push_options:
        write_atomically(path, json.dumps(push_options), durably=True)
    else:
        path.unlink(missing_ok=True)


def push_options_of(repo: Repository, ref: str, oid: Oid) -> list[str]:
    path = _push_options_file(repo, ref, oid)
    try:
        push_options = read_state(path, list[str])
    except FileNotFoundError:
        return []
    if push_options is None:  # one of them may have been `land=never`
        raise UsageError(
            "the options that the request was pushed with are damaged",
            hint="Push it again under a new name. "
            f"Or, to go without them, run `rm {shlex.quote(str(path))}` and resume it.",
        )
    return push_options


def _push_options_file(repo: Repository, ref: str, oid: Oid) -> Path:
    name = hashlib.sha256(os.fsencode(f"{ref} {oid}")).hexdigest()
    return repo.git_dir / "cyberine" / "push-options" / name


async def sender_of(
    git: Git, oid: Oid, user_only: UserOnlySettings, push_options: Sequence[str] = ()
) -> str:
    """Name who has sent a pushed commit. Raise if it lacks a signature that is required."""
    if user_only.allowed_signers is None:
        return one_line(str(await author_of(git, oid)))
    signer = await signer_of(git, oid, user_path(user_only.allowed_signers))
    if signer is None:
        raise UsageError(
            "it is not signed by one of the allowed signers",
            hint="Set gpg.format to ssh and user.signingKey, and use `git commit-tree -S`.",
        )
    if push_options:
        raise UsageError("a signature does not cover push options", hint="Use trailers.")
    return one_line(signer)


async def validate_push(repo: Repository, refs: Mapping[str, Oid], push_options: list[str]) -> None:
    """Refuse a push whose request would fail anyway. A ref that is deleted has an id of zeros."""
    if ref := next((ref for ref in refs if ref.startswith(_WRITTEN_BY_CYBERINE)), None):
        raise UsageError(
            f"{ref} is written by cyberine alone",
            hint=f"Push a task to {REQUESTS}NAME, and leave this ref out.",
        )
    # Until the push is accepted, its objects lie in a directory that only these variables name.
    arriving = repo.git.with_env(**{k: v for k, v in os.environ.items() if k in _QUARANTINE})
    user = None
    with suppress(CyberineError):  # bad settings here are not the pusher's; the verdict names them
        user = read_user_settings()
    for ref, oid in refs.items():
        if ref.startswith((REQUESTS, COMMANDS)) and oid.strip("0"):
            await require_no_secret(repo, arriving, Store(arriving), oid, push_options)
        if ref.startswith(REQUESTS) and oid.strip("0"):
            _, request = await read_request(Store(arriving), oid, push_options)
            if request.each:
                _require_a_backlog(request)
            if user and user.user_only.allowed_signers:
                await sender_of(arriving, oid, user.user_only, push_options)
            # A branch in the same push may bring the settings that allow it.
            if user and not any(one.startswith(BRANCHES) for one in refs):
                await _require_allowed(repo, user, request)
            save_push_options(repo, ref, oid, push_options)


async def _require_allowed(repo: Repository, user: UserSettings, request: Request) -> None:
    if not (request.engines or user.user_only.locked):
        return
    try:
        layer, _ = await configured(repo, user, request.target or None, fetches=False)
    except CyberineError:
        return
    for engine in request.engines:
        require_known(engine, layer.get("engines", ()))
    await _require_unlocked(repo, user, layer, request)


def _requested(request: Request) -> Layer:
    mode = {"mode": "swarm"} if request.plan or request.split_by else {}
    return stack(mode, *options.layers(request.options))


async def _require_unlocked(
    repo: Repository, user: UserSettings, owners: Layer, request: Request
) -> None:
    if user.user_only.locked:
        usual = stack({"target": await current_branch(repo.git)}, owners)
        require_unchanged(usual, stack(usual, _requested(request)), user.user_only)


async def configured(
    repo: Repository, user: UserSettings, target: str | None, *, fetches: bool = True
) -> tuple[Layer, str | None]:
    """Read both settings files, and find the target: as given, as set, or HEAD's branch."""
    locked = part_of(user.layer, user.user_only, locked=True)

    async def read(branch: str | None) -> Layer:
        if fetches and branch and repo.checkout is None and (remote := await upstream_of(repo)):
            await _fetch_if_possible(RemoteBranch(repo, remote, branch))
        return stack(user.layer, await read_repository_settings(repo, branch), locked)

    guess = target or user.layer.get("target") or await current_branch(repo.git)
    layer = await read(guess)
    target = target or layer.get("target") or guess
    if target != guess and repo.checkout is None:
        layer = await read(target)
    return layer, target


async def _fetch_if_possible(branch: RemoteBranch) -> bool:
    """Return False only if the branch is known not to exist. The run waits out an outage."""
    with suppress(UnreachableError):
        return await branch.fetch(max_age=FRESH_SECONDS) is not None
    return True


async def admit(
    repo: Repository,
    oid: Oid,
    commit: Commit,
    request: Request,
    variables: Mapping[Option, str],
    source: str | None = None,
) -> RunConfig:
    """Resolve a request's settings. Raise `UsageError` for anything wrong with either.

    `source` is the branch that the target is yet to be made from.
    """
    user = read_user_settings()
    has_plan = request.plan or request.split_by
    earlier, inherited = (
        await _earlier_run(repo, request.follows) if request.follows else (None, {})
    )
    own = stack(*options.layers(variables))
    asked = stack(own, part_of(inherited, user.user_only, locked=False), _requested(request))
    files, target = await configured(repo, user, source or Settings.model_validate(asked).target)
    await _require_unlocked(repo, user, stack(files, own), request)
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
    issue = None
    if request.issue:
        issue = IssueLink(remote=await forge_remote(repo, target), number=request.issue)
    with suppress(ForgeUnavailableError):  # it is asked again before the run starts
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
        _require_a_backlog(request, has_own_changes=start != base)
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


def _require_a_backlog(request: Request, *, has_own_changes: bool = False) -> None:
    parse_backlog(request.task)
    if has_own_changes:
        raise UsageError(
            "each item would land the request's own changes", hint="Commit them first."
        )
    if request.plan or request.issue or request.follows:
        raise UsageError(
            "a backlog is many tasks, and a plan, an issue or a follow-up is one", hint="Drop one."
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
        if await _fetch_if_possible(RemoteBranch(repo, remote, target)):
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


async def backlog_at(repo: Repository, ref: str) -> Journal | None:
    """Open the backlog that a list pushed to this request ref would be the next version of."""
    with suppress(UnreadableRunError):
        journal = await Journal.open(repo, run_id_for(ref))
        return journal if journal and journal.run.backlog and journal.is_local else None
    return None


async def backlog_updated_by(repo: Repository, ref: str, oid: Oid) -> RunId | None:
    with suppress(UsageError):
        if journal := await backlog_at(repo, ref):
            _, request = await read_request(repo.store, oid, push_options_of(repo, ref, oid))
            is_same_target = request.target in ("", journal.run.config.target)
            return journal.run.id if request.each and is_same_target else None
    return None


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
    """Make a run of a pushed request. One that is refused gets a run too, which says why."""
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
    if config:  # a refused one needs them again if it is resumed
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
