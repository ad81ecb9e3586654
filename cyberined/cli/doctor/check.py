"""Whether the check passes where a run would have it run."""

import secrets

from cyberined.cli.doctor.finding import Finding
from cyberined.config.project import with_default_check
from cyberined.git.history import tree_of
from cyberined.git.repository import Repository
from cyberined.model.ids import RunId
from cyberined.model.orders import CheckOrder, Setup, Ticket
from cyberined.model.settings import Settings
from cyberined.model.trust import Temporal, Trust
from cyberined.system.folders import remove_tree
from cyberined.text import duration
from cyberined.workers.local import LocalWorker
from cyberined.workers.logs import log_folder
from cyberined.workers.temporal import dispatcher

_NO_RUN = RunId("--doctor")  # no run can have this id


async def trial(
    repo: Repository,
    settings: Settings,
    trust: Trust,
    workers: Temporal | None,
    target: str,
    *,
    for_real: bool,
) -> Finding:
    tip = await repo.branch_tip(target)
    assert tip
    settings = await with_default_check(repo.git, tip, settings)
    if settings.check is None:
        remedy = "Set `check` in cyberine.toml; `cyberine init` suggests one."
        return Finding("note", "check", "none is set, so nothing lands by itself", remedy)
    if not for_real:
        return Finding("note", "check", f"`{settings.check}` was not run")
    order = CheckOrder(
        ticket=Ticket(run=_NO_RUN, key=secrets.token_hex(12)),
        name="check",
        commit=tip,
        tree=await tree_of(repo.git, tip),
        command=settings.check,
        setup=Setup.of(settings),
        timeout=settings.limits.check_timeout,
    )
    here = LocalWorker(repo, trust, settings.limits.agents, _NO_RUN)
    worker = dispatcher(here, workers, tip, tip, _unheard) if workers else here
    check = await worker.run_check(order)
    remove_tree(log_folder(repo, _NO_RUN))
    if check.ok:
        return Finding(
            "ok", "check", f"passes in a fresh worktree of {target} in {duration(check.seconds)}"
        )
    return Finding(
        "problem",
        "check",
        f"in a fresh worktree of {target}, {check.phrase()}: {check.last_words}",
        "If it passes in your checkout, it needs `setup`, a file named in .worktreeinclude, "
        "or a folder named in `writable`.",
    )


async def _unheard(event: str) -> None:
    """A check outside any run has no timeline."""
