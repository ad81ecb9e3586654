"""How a run stands in one word, and the one command that moves it."""

import shlex
from typing import Literal

from cyberined.model.run import ActiveState, AdmittedRun, DecidedRun, LandedRun, Run
from cyberined.model.steps import key_of

Standing = Literal[
    "question",
    "decision",
    "held",
    "ready",
    "failed",
    "stalled",
    "unreadable",
    "proposed",
    ActiveState,
    "landed",
    "undone",
    "no changes",
    "cancelled",
]
NEEDS_THE_USER: tuple[Standing, ...] = (
    *("question", "decision", "held", "ready"),
    *("failed", "stalled", "unreadable", "proposed"),
)
"""The most pressing first."""


def standing_of(run: Run, *, is_stalled: bool) -> Standing:
    """`is_stalled` says that it is active, and that no process is going to drive it."""
    if isinstance(run, LandedRun):
        return "undone" if run.undone else "landed"
    match run.state:
        case "completed":
            return "no changes"
        case "awaiting-decision":
            return "question" if run.question else "decision"
        case "ready" if run.phase == "waiting on a pull request":
            return "proposed"
        case "ready":
            return (
                "held" if isinstance(run, DecidedRun) and run.held and not run.dropped else "ready"
            )
        case state:
            return "stalled" if is_stalled else state


def next_command(run: Run, standing: Standing) -> str:
    if run.active:
        return f"cyberine {'resume' if standing == 'stalled' else 'wait'} {run.id}"
    if run.question:
        return f'cyberine tell {run.id} "ANSWER"'
    if isinstance(run, LandedRun):
        return f"git show --first-parent {run.landed[:12]}"
    if run.state == "completed":
        return f"cyberine logs {run.id}"
    if isinstance(run, DecidedRun) and run.state == "ready":
        if standing == "proposed":
            return f"review and merge {run.pull_request}"
        if run.held and any(doubt.kind in ("blocked", "reject") for doubt in run.doubts):
            return f'cyberine tell {run.id} "INSTRUCTION"'
        proposes = run.config.settings.pull_request and run.held and not run.land_requested
        return f"cyberine {'resume' if proposes else 'land'} {run.id}"
    if not isinstance(run, AdmittedRun):
        return f"cyberine resume {run.id}"
    if run.state == "awaiting-decision":
        if eligible := [one.name for one in run.candidates if one.eligible]:
            return shlex.join(["cyberine", "pick", run.id, eligible[0]])
        name = run.candidates[0].name if run.candidates else "NAME"
        return shlex.join(["cyberine", "tell", run.id, name, "INSTRUCTION"])
    budget = run.config.settings.limits.budget_usd
    is_spent = budget is not None and (run.cost_usd or 0) >= budget
    return f"cyberine resume {run.id}" + (" --budget USD" if is_spent else "")


def version_of(run: Run) -> str:
    """Make a key that changes whenever what a user would decide on does."""
    fields = dict(run)
    candidates = [(one.name, one.commit) for one in fields.get("candidates", ())]
    doubts = [one.detail for one in fields.get("doubts", ())]
    commits = [fields.get(name) for name in ("work", "landed", "undone")]
    return key_of(run.request, run.question, run.attempt, candidates, doubts, commits)[:12]
