"""What happens next to a run: the driver's next step, and the actions that the user has."""

from collections.abc import Iterator
from typing import Literal

from cyberined.model.base import FrozenModel, evolve
from cyberined.model.gate import lands_by_itself
from cyberined.model.run import Run
from cyberined.model.selection import MERGED, SYNTHESIS
from cyberined.model.states import Active, Held, Landed, Verb, Waiting
from cyberined.model.steps import key_of

Step = Literal["feedback", "turn", "instruct", "select", "revise", "review", "repair", "deliver"]
Sequel = Literal["lands", "proposes", "waits"]


def next_step(run: Run) -> Step:
    """Say what the driver of an active run does next."""
    result = run.result
    if run.delivery.feedback:
        return "feedback"
    if run.work.turn:
        return "turn"
    if run.uninstructed:
        return "instruct"
    if result is None:
        return "select"
    if result.revision:
        return "revise"
    if run.is_review_due or not _is_in_stage(run, "landing"):
        return "review"
    has_findings = result.review is not None and result.review.has_findings
    return "repair" if has_findings and run.may_repair and not result.is_users_choice else "deliver"


class Action(FrozenModel):
    """A command that the run accepts now."""

    verb: Verb
    name: str | None = None
    """The candidate that it has to name."""
    force: bool = False
    """Whether it has to be given with `--force`."""
    needs_budget: bool = False
    """Whether it gets no further without `--budget`."""
    then: Sequel | None = None
    """What becomes of the work if all goes well, with no further command from the user."""


def actions(run: Run, *, is_stalled: bool = False) -> list[Action]:
    """List what the user may do now, the advised action first.

    Commands check this list, and the CLI, the inbox and the page show it. `is_stalled` says that
    the run is active, and that no process is driving it.
    """
    status = run.status
    verbs = status.verbs_if_stalled if isinstance(status, Active) and is_stalled else status.verbs
    if run.backlog:
        verbs = tuple(verb for verb in verbs if verb in ("resume", "cancel"))
    forms = (action for verb in verbs for action in _forms_of(verb, run, is_stalled=is_stalled))
    found = [evolve(action, then=_sequel_of(action, run)) for action in forms]
    advised = _advised_when_held(run, status) if isinstance(status, Held) else None
    has_pick = any(action.verb == "pick" and not action.force for action in found)

    def rank(action: Action) -> tuple[bool, bool]:
        is_of_no_use = action.verb in ("judge", "synthesize") and not has_pick
        return action.verb != advised, action.force or is_of_no_use

    return sorted(found, key=rank)


def _forms_of(verb: Verb, run: Run, *, is_stalled: bool) -> Iterator[Action]:
    """Yield the forms of a command that fit the run, such as a `pick` for each candidate."""
    candidates = run.work.candidates
    match verb:
        case "pick" if may_choose(run):
            made = (one for one in candidates if one.commit)
            yield from (Action(verb=verb, name=one.name, force=not one.eligible) for one in made)
        case "judge" | "synthesize" if may_choose(run):
            usable = (one.eligible if verb == "judge" else one.commit for one in candidates)
            # In a manual run, the user may have edited a candidate's worktree since its check.
            if run.config.settings.manual or any(usable):
                yield Action(verb=verb)
        case "land" if run.result and (is_stalled or not _is_changing(run)):
            yield Action(verb=verb)
        case "undo" if isinstance(run.status, Landed) and not run.status.on_forge:
            yield Action(verb=verb)
        case "tell" if must_name_a_candidate(run):
            yield from (Action(verb=verb, name=one.name) for one in candidates)
        case "resume" if isinstance(run.status, Waiting):
            # It would throw away work that only has to wait its turn.
            has_no_work = not (run.work.candidates or run.result or run.status.cause == "budget")
            if run.status.cause == "blocked" or has_no_work:
                yield Action(verb=verb)
        case "resume":
            budget = run.admitted and run.admitted.settings.limits.budget_usd
            is_spent = bool(budget and (run.usage.cost_usd or 0) >= budget)
            yield Action(verb=verb, needs_budget=is_spent and not (run.held or run.active))
        case "tell" | "cancel":
            yield Action(verb=verb)


def _sequel_of(action: Action, run: Run) -> Sequel | None:
    if action.verb in ("cancel", "undo") or run.landed or run.backlog or not run.admitted:
        return None
    settings = run.config.settings
    if action.verb == "land" or (run.delivery.request and action.verb != "tell"):
        return "lands"
    if settings.manual and _leads_to_a_choice(action.verb, run):
        return "waits"
    if settings.pull_request:
        return "proposes"
    is_forced = action.force or (action.verb == "resume" and run.result and run.result.is_forced)
    return "lands" if lands_by_itself(run.config, is_forced=bool(is_forced)) else "waits"


def _leads_to_a_choice(verb: Verb, run: Run) -> bool:
    """Say whether the user of a manual run has to choose a candidate after this command."""
    if verb == "tell":  # a candidate that is told more is chosen anew
        return not (run.result and run.result.author == MERGED)
    return verb == "resume" and not (run.result or run.work.asked)


def must_name_a_candidate(run: Run) -> bool:
    """Say whether `tell` has no candidate to go to by default."""
    is_open = run.admitted and not (run.result or run.question or run.active)
    return bool(is_open and run.config.settings.manual and len(run.work.candidates) > 1)


def may_choose(run: Run) -> bool:
    """Say whether the competitors have finished, and none has been chosen."""
    contest = run.work.contest
    if run.result or contest is None or run.state == "running":
        return False
    # A contest that was stopped, say by its budget, is decided among those that finished.
    entered = [one for one in run.work.candidates if one.name != SYNTHESIS]
    return len(entered) == len(contest.fleet) or bool(entered and not run.active)


def _is_changing(run: Run) -> bool:
    """Say whether an agent is at work on a version that the user cannot have seen."""
    return run.active and next_step(run) in ("feedback", "turn", "instruct", "revise", "repair")


def _advised_when_held(run: Run, held: Held) -> Verb:
    if any(doubt.says_not_done for doubt in held.doubts):
        return "tell"
    review = run.decided.review
    lacks_a_review = held.cause == "doubts" and review is not None and review.error is not None
    is_cut_short = held.cause == "allowance" or (held.cause == "doubts" and run.ran_out_of_time)
    return "resume" if run.proposes or lacks_a_review or is_cut_short else "land"


def _is_in_stage(run: Run, stage: str) -> bool:
    return isinstance(run.status, Active) and run.status.stage == stage


def version_of(run: Run) -> str:
    """Make a key that changes whenever what a user would decide on does."""
    candidates = [(one.name, one.commit) for one in run.work.candidates]
    doubts = [(one.kind, one.paths, one.tests) for one in run.doubts]
    commits = (run.latest_work, run.landed, run.undone)
    facts = (run.request, run.status.kind, run.question, run.attempt, candidates, doubts, commits)
    return key_of(*facts)[:12]
