"""From a request commit to a run that is ready to be driven."""

from collections.abc import Mapping

from cyberined.config.files import UserSettings, read_repository_settings, read_user_settings
from cyberined.config.project import with_default_check
from cyberined.errors import UsageError
from cyberined.git.history import tree_of
from cyberined.git.repository import Repository
from cyberined.git.store import Commit, set_ref
from cyberined.git.workplace import current_branch
from cyberined.model import options
from cyberined.model.base import Value, now
from cyberined.model.documents import validate
from cyberined.model.globs import Glob
from cyberined.model.ids import Oid, RunId
from cyberined.model.names import CLAIMS, LANES
from cyberined.model.options import Option
from cyberined.model.request import Request
from cyberined.model.run import Brief, Run
from cyberined.model.settings import Layer, Settings, stack
from cyberined.operations.lineup import with_lineup
from cyberined.operations.lookup import NotClaimedError, find_run
from cyberined.operations.pull_request import forge_for
from cyberined.planning.sweep import sizes_of
from cyberined.runs.journal import Journal
from cyberined.workers.sandbox import sandbox_for
from cyberined.workers.temporal import workers_for


async def configured(
    repo: Repository, user: UserSettings, target: str | None
) -> tuple[Layer, str | None]:
    """What the two files say, and the target: the one given, the files', or HEAD's branch."""
    guess = target or user.layer.get("target") or await current_branch(repo.git)
    layer = stack(user.layer, await read_repository_settings(repo, guess))
    target = target or layer.get("target") or guess
    if target != guess and repo.checkout is None:
        layer = stack(user.layer, await read_repository_settings(repo, target))
    return layer, target


async def admit(
    repo: Repository, oid: Oid, commit: Commit, request: Request, variables: Mapping[Option, str]
) -> Brief:
    """Raises `UsageError` for all that is wrong with the request or the settings."""
    user = read_user_settings()
    has_plan = request.plan or request.split_by
    asked = stack(
        *options.layers(variables),
        {"mode": "swarm"} if has_plan else {},
        *options.layers(request.options),
    )
    files, target = await configured(repo, user, Settings.model_validate(asked).target)
    layer = stack(files, asked)
    settings = Settings.model_validate(layer)
    if has_plan and settings.mode != "swarm":
        raise UsageError(f"a plan is for a swarm, not for {settings.mode}", hint="Drop one.")
    if settings.mode == "swarm" and asked.get("manual") and settings.manual:
        raise UsageError("manual is for compete and fusion, not for a swarm", hint="Drop one.")
    target = await require_target(repo, target)

    base = commit.parents[0]
    temporal = await workers_for(repo, base, user.trust)
    if not temporal:
        await sandbox_for(user.trust)
    if settings.pull_request:
        await forge_for(repo, target)
    split_by = request.split_by and validate(_Sweep, {"glob": request.split_by}, "--split-by").glob
    if split_by and not request.after:
        await sizes_of(repo.git, oid, split_by)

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
    after = list(dict.fromkeys([await _prerequisite(repo, oid, one) for one in request.after]))
    return Brief(
        base=base,
        start=base if commit.tree == await tree_of(repo.git, base) else oid,
        target=target,
        settings=await with_lineup(settings, user.trust, repo, temporal),
        on_workers=temporal is not None,
        split_by=split_by,
        after=after[0] if after else None,
        also_after=tuple(after[1:]),
        check_is_default="check" not in layer and settings.check is not None,
        configured_check=files.get("check"),
    )


class _Sweep(Value):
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


async def require_target(repo: Repository, target: str | None) -> str:
    hint = "Name a branch with --target, a Cyberine-Target trailer or the `target` setting."
    if not target:
        raise UsageError("there is no branch to land on, as HEAD is detached", hint=hint)
    if f"refs/heads/{target}".startswith(LANES):
        raise UsageError(f"{target} is a lane of cyberine's own", hint=hint)
    if await repo.branch_tip(target):
        return target
    if target == await current_branch(repo.git):
        raise UsageError(f"{target} has no commit yet", hint=f"Make a first commit. Or: {hint}")
    raise UsageError(f"there is no branch '{target}' to land on", hint=hint)


def new_run(
    repo: Repository, run_id: RunId, ref: str, oid: Oid, title: str, brief: Brief | None
) -> Run:
    return Run(
        id=run_id,
        title=title,
        mode=brief.settings.mode if brief else None,
        created=now(),
        updated=now(),
        request=oid,
        request_ref=ref,
        home=repo.identity,
        brief=brief,
    )


async def open_run(repo: Repository, run: Run) -> Journal | None:
    """None if someone else has claimed the id."""
    journal = await Journal.create(repo, run)
    if journal:
        # The request's own ref may move on, and a note does not keep its commit alive.
        await set_ref(repo.store, CLAIMS + run.id, run.request)
    return journal
