"""Whether the check passes where a run would have it run."""

import secrets

from cyberined.cli.doctor.finding import Finding
from cyberined.config.project import with_default_check
from cyberined.git.history import tree_of
from cyberined.git.repository import Repository
from cyberined.model.engine import Failure
from cyberined.model.ids import RunId
from cyberined.model.names import RESULTS
from cyberined.model.orders import CheckOrder, Setup, Ticket
from cyberined.model.outcomes import Check
from cyberined.model.settings import Settings
from cyberined.model.trust import Temporal, Trust
from cyberined.system.folders import remove_tree
from cyberined.system.tasks import all_of
from cyberined.text import duration, one_line
from cyberined.workers.local import LocalWorker
from cyberined.workers.logs import log_folder
from cyberined.workers.temporal import dispatcher

_NO_RUN = RunId("--doctor")  # no run can have this id
_WORKER_ANSWERS_SECONDS = 8


async def trial(
    repo: Repository,
    settings: Settings,
    trust: Trust,
    workers: Temporal | None,
    target: str,
    *,
    for_real: bool,
) -> list[Finding]:
    tip = await repo.branch_tip(target)
    assert tip
    settings = await with_default_check(repo.git, tip, settings)
    if settings.check is None:
        remedy = "Set `check` in cyberine.toml; `cyberine init` suggests one."
        return [Finding("note", "check", "none is set, so nothing lands by itself", remedy)]
    if not for_real:
        return [Finding("note", "check", f"`{settings.check}` was not run")]
    order = CheckOrder(
        ticket=Ticket(run=_NO_RUN, key=secrets.token_hex(12)),
        name="check",
        commit=tip,
        tree=await tree_of(repo.git, tip),
        command=settings.check,
        setup=Setup.of(settings, tip),
        timeout=settings.limits.check_timeout,
    )
    here = LocalWorker(repo, trust, settings.limits.agents, _NO_RUN)
    try:
        if workers is None:
            return [_finding("check", await here.run_check(order), target)]
        impatient = workers.model_copy(update={"worker_timeout": _WORKER_ANSWERS_SECONDS})
        distant = dispatcher(here, impatient, tip, tip, _NoTimeline())
        names = await distant.workers()
        checks = await all_of(distant.check_on(name, order) for name in names)
        return [
            _finding(f"check on {name}", check, target)
            for name, check in zip(names, checks, strict=True)
        ]
    finally:
        remove_tree(log_folder(repo, _NO_RUN))
        await repo.delete_refs(await repo.refs(f"{RESULTS}{_NO_RUN}/"))


def _finding(subject: str, check: Check | Failure, target: str) -> Finding:
    if isinstance(check, Failure):
        return Finding("problem", subject, check.detail, "Start that worker, or look at its log.")
    if check.ok and check.rewritten:
        detail = f"passes on {target}, but `setup` or the check changes tracked files"
        return Finding("note", subject, detail, "Commit those changes, or the first result will.")
    if check.ok:
        took = duration(check.seconds)
        return Finding("ok", subject, f"passes in a fresh worktree of {target} in {took}")
    return Finding(
        "problem",
        subject,
        f"in a fresh worktree of {target}, {check.phrase()}: {check.last_words}",
        (f"{one_line(check.hint, 1000)} " if check.hint else "")
        + "If it passes in your checkout, it needs `setup`, a file named in .worktreeinclude, "
        "a folder named in `writable`, or on a worker a tool.",
    )


class _NoTimeline:
    async def note(self, event: str) -> None:
        pass

    async def notice(self, text: str) -> None:
        pass
