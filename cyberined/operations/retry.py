"""Making a run that has come to rest active again."""

from typing import Any

from cyberined.config.files import read_user_settings
from cyberined.model.options import CHECK
from cyberined.model.run import Brief, Run
from cyberined.model.settings import Settings
from cyberined.operations.admission import configured
from cyberined.operations.claims import admit_pushed
from cyberined.runs.journal import Journal


async def try_again(journal: Journal, event: str, check: str | None = None, **also: Any) -> None:
    run = journal.run
    brief = await _read_afresh(journal, check)
    if not (run.result or run.asked) and brief.settings.mode == "swarm":
        also |= {"mode": "swarm", "contest": None, "candidates": (), "matrix": {}}
    if run.result and run.work:
        # The hooks, the signing key or the files to take may be what the user has changed.
        also |= {"result": run.work, "committed": None}
    await journal.set(
        event,
        **going_on(run),
        brief=brief,
        attempt=run.attempt + 1,
        **{"mode": run.mode or brief.settings.mode} | also,
    )


async def set_budget(journal: Journal, budget: float) -> None:
    if brief := journal.run.brief:
        limits = brief.settings.limits.model_copy(update={"budget_usd": budget})
        settings = brief.settings.model_copy(update={"limits": limits})
        brief = brief.model_copy(update={"settings": settings})
        await journal.set(f"the budget is now ${budget:g}", brief=brief)


def going_on(run: Run) -> dict[str, Any]:
    state = "judging" if run.result else "queued"
    return {
        "state": state,
        "reason": None,
        "merge": None,
        "held": False,
        "waits_for_checkout": False,
    }


async def _read_afresh(journal: Journal, check: str | None) -> Brief:
    """A mended `check` or `setup` must not cost the agents' work. The rest stays as it was."""
    repo, run = journal.repo, journal.run
    if run.brief is None:
        return await admit_pushed(repo, run.request_ref, run.request)
    brief = run.brief
    files, _ = await configured(repo, read_user_settings(), brief.target)
    if check is None and files.get("check") != brief.configured_check:
        check = files.get("check") or ""
    fresh = {"check": Settings(**CHECK.layer(check, "--check")).check} if check is not None else {}
    is_default = brief.check_is_default and not fresh
    if "setup" in files or not is_default:
        fresh["setup"] = files.get("setup")
    return brief.model_copy(
        update={
            "settings": brief.settings.model_copy(update=fresh),
            "check_is_default": is_default,
            "configured_check": files.get("check"),
        }
    )
