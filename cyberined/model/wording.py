"""The words for a run: why it has stopped, what to type next, and why a command is refused."""

import shlex
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import NamedTuple, assert_never

from cyberined.errors import CyberineError, UsageError
from cyberined.model.doubts import Doubt
from cyberined.model.evidence import CheckSummary
from cyberined.model.names import FINAL, RESULTS, result_ref
from cyberined.model.policy import Action, may_choose
from cyberined.model.run import AlreadyDecidedError, Run
from cyberined.model.selection import Candidate
from cyberined.model.states import (
    ON_THE_BRANCH,
    Active,
    Cancelled,
    Dropped,
    Failed,
    Finished,
    Held,
    Landed,
    NeedsChoice,
    NoChanges,
    Obstacle,
    Proposed,
    Question,
    Ready,
    Stop,
    Undone,
    Unfinished,
    Verb,
    Waiting,
)
from cyberined.model.work import Cause, Turn
from cyberined.text import abbreviate_list, count, escape_controls, one_line

_TURN_CAUSES: dict[Cause, str] = {
    "check": "it fails the check",
    "merge": "it fails the check on the target's new tip",
    "dispute": "it fails tests that the judge upheld",
    "review": "the review has findings",
    "hook": "a commit hook refuses it",
    "ci": "CI fails on the pull request",
    "timeout": "its time ran out",
    "lanes": "the merged lanes fail the check",
    "status": "its status could not be read",
    "retry": "the user asks to try again",
    "user": "there are comments on the pull request",
}

_COMMAND_WIDTH = 60
_LOOK = "See `cyberine diff {id}`, then `cyberine land {id}`."
_FIX = "Fix that and run `cyberine land {id}`."
_FIX_OR_FORCE = (
    "Fix that and run `cyberine land {id}`, or skip the check and the hooks with "
    "`cyberine land {id} --force`. If the result is at fault, `cyberine resume {id}` gives an "
    "agent a new turn, and `cyberine apply {id}` puts it in your working tree, to correct and "
    "commit."
)
_RESUME_EITHER_WAY = "`cyberine resume {id}`, or the comment `/cyberine resume`,"
_FIX_ON_THE_FORGE = (
    "Push a fix, or ask for one in a comment; the hold ends by itself with its cause. "
    f"{_RESUME_EITHER_WAY} tries again."
)
_LANDED_BEFORE = (
    "{target} has a landing with this run's id already, {detail}. If that is this task, dismiss "
    "the run with `cyberine cancel {id}`"
)
_CALLS_USED = "it has made the {calls} that `limits.calls` allows"
_MORE_CALLS = "The work is kept; `cyberine resume {id}` allows as many again."
_NO_CHANGE = "and the turn for that gave no change that passes"
_OBSTACLES: dict[Obstacle, tuple[str, str]] = {
    "doubts": ("{doubts}", _LOOK),
    "doubts-on-merge": ("merged with {target} as it is now, {doubts}", _LOOK),
    "unreviewed": ("the result has changed since its review", _LOOK),
    "unchecked": (
        "the commit that would land has not been checked",
        "`cyberine land {id}` checks it.",
    ),
    "check": ("merged with {target} as it is now, {check}", _FIX_OR_FORCE),
    "allowance": (_CALLS_USED, _MORE_CALLS),
    "conflict": (
        "{detail}",
        "`cyberine land {id}` asks a mediator again, and `cyberine tell {id} TEXT` does so with a "
        "hint. To resolve it yourself, {merge}; `cyberine land {id}` then closes the run.",
    ),
    "hook": ("{detail}", _FIX_OR_FORCE),
    "signing": ("the commit could not be signed: {detail}", _FIX),
    "base-dropped": ("the commit that the run began from is no longer part of {target}", _LOOK),
    "landed-before": (_LANDED_BEFORE, _LOOK),
    "checkout": ("{detail}", "Once that is out of the way, run `cyberine land {id}`."),
    "own-edits": (
        "{detail}",
        "Commit those files as they are now, then run `cyberine land {id}`, which merges the "
        "result with them.",
    ),
    "no-branch": ("the branch {detail} no longer exists", _FIX),
    "remote": ("{detail}", _FIX),
    "push-refused": (
        "{detail}",
        "Fix that and run `cyberine land {id}`, or open a pull request with "
        "`cyberine land {id} --pr`.",
    ),
    "forge": ("{detail}", _FIX),
    "stopped": ("{detail} has stopped it in {url}", _RESUME_EITHER_WAY + " lets it go on."),
    "ci-fails": ("CI fails on {url}, " + _NO_CHANGE, _FIX_ON_THE_FORGE),
    "target-fails": (
        "CI fails on {url} as it does on {detail}",
        "No turn is spent on that, and it goes on by itself once that branch is fixed.",
    ),
    "still-conflicts": ("a conflict remains in {url}, " + _NO_CHANGE, _FIX_ON_THE_FORGE),
    "not-updated": (
        "{url} is not up to date, as its work does not pass the check on {detail}",
        _FIX_ON_THE_FORGE,
    ),
    "no-turns": (
        "{detail}, and the turns that `repairs` allows are used up",
        f"A request in a comment allows more, and so does {_RESUME_EITHER_WAY.rstrip(',')}.",
    ),
}
"""For each obstacle, the fact and the advice."""

_AT_START = {
    None: "",
    "passes": ". The check passes at the start commit",
    "fails alike": ". The check fails the same way at the start commit",
    "fails otherwise": ". The check fails in another way at the start commit",
}


class Reason(NamedTuple):
    cause: str
    advice: str = ""
    label: str = ""
    """A word before the cause, such as "held". Views that show the standing leave it out."""

    def __str__(self) -> str:
        cause = f"{self.label}: {self.cause}" if self.label else self.cause
        return escape_controls(f"{cause.rstrip('.')}. {self.advice}" if self.advice else cause)


def describe_turn(turn: Turn) -> str:
    if turn.cause == "conflict" and turn.rebased and turn.rebased.conflict:
        return f"conflict in {abbreviate_list(turn.rebased.conflict.paths)}"
    why = "the user has added to the task" if turn.evidence.told else _TURN_CAUSES[turn.cause]
    return f"{turn.name} gets a further turn: {why}"


def reason_of(run: Run) -> str | None:
    """Say why a run has stopped, with advice."""
    return None if isinstance(run.status, Active) else str(_at_rest(run, run.status))


def _at_rest(run: Run, stop: Stop) -> Reason:
    reason = describe(run, stop)
    if not run.forge_error:
        return reason
    cause = f"it cannot be followed on the forge: {run.forge_error.rstrip('.')}. So far, "
    return reason._replace(cause=cause + reason.cause)


def cause_of(run: Run, *, may_start_again: bool = False) -> str | None:
    """Say why a run has stopped, with no advice."""
    if isinstance(run.status, Active):
        return None
    cause = escape_controls(_at_rest(run, run.status).cause)
    return (
        f"it may start again, with other items' work; so far, {cause}" if may_start_again else cause
    )


def describe(run: Run, stop: Stop) -> Reason:
    """Say why a run has stopped, and what the user can do about that."""
    if stop.sentence is not None:
        return Reason(stop.sentence)
    match stop:
        case Waiting():
            return _waiting(run, stop)
        case Unfinished() | Finished():
            return _backlog(run, stop)
        case Question():
            advice = f'Answer with `cyberine tell {run.id} "ANSWER"`.'
            return Reason(f'{stop.asker} asks: "{one_line(stop.text, 2000)}"', advice)
        case NeedsChoice():
            return _choice(run, stop)
        case Ready():
            return _ready(run)
        case Held():
            return _held_proposal(run, stop) if run.proposes else _held(run, stop)
        case Proposed(merged_into=str()):
            url = run.delivery.pull_request
            return Reason(f"{url} was merged into {stop.merged_into}, and lands with that")
        case Proposed():
            doubts = _listed(run.decided.doubts)
            how = "proposed as a draft" if doubts else "proposed"
            how += " on top of other pull requests" * bool(run.stack_depth)
            why = f"; {doubts}" if doubts else ""
            waits = f"; {stop.failing} fails, and it waits for other jobs" if stop.failing else ""
            return Reason(f"{how}: {run.delivery.pull_request}{waits}{why}")
        case Dropped():
            fact = f"it landed as {stop.commit[:12]}, which is no longer part of {_target(run)}"
            return Reason(fact, f"`cyberine land {run.id}` lands it again.", "dropped")
        case Failed():
            cause, advice, _ = _failed(run, stop)
            advice = " ".join(filter(None, (advice, *stop.hints)))
            return Reason(cause + _AT_START[stop.at_start], advice)
        case Cancelled():
            return _cancelled(run, stop)
        case NoChanges():
            held = f"{_target(run)} already holds all of the result"
            return Reason(
                f"no changes: {held if stop.is_on_target else 'the agents changed nothing'}"
            )
        case Landed():
            return Reason(_landed(run, stop))
        case Undone():
            return Reason(_undone(stop))
    assert_never(stop)


def _waiting(run: Run, stop: Waiting) -> Reason:
    backlog, others = run.item and run.item.backlog, abbreviate_list(stop.on)
    look = f"`cyberine show {backlog}` shows what that waits for."
    match stop.cause:
        case "order":
            return Reason(
                f"it waits for the work of {others}" if others else "it waits for its turn"
            )
        case "proposal":
            return Reason(f"its pull request opens by itself after that of {others}", look)
        case "landing" if run.result and run.proposes:
            return Reason(f"its pull request opens by itself once {others} has landed", look)
        case "landing" if run.result:
            return Reason(f"it lands by itself after {others}", look)
        case "landing":
            return Reason(f"it starts once {others} has landed", look)
        case "blocked":
            advice = (
                "It goes on by itself once there is some. "
                f"`cyberine resume {run.id}` starts it without, and `cancel` drops it."
            )
            return Reason(f"it needs {others}, which has no work to build on", advice)
        case "budget":
            advice = f"`cyberine resume {backlog} --budget USD` goes on."
            return Reason("the backlog's total budget is reached", advice)
    assert_never(stop.cause)


def _backlog(run: Run, stop: Unfinished | Finished) -> Reason:
    facts, advice = [f"{stop.done} of {count(stop.items, 'item')} done"], []
    if isinstance(stop, Finished):
        facts += [f"{stop.items - stop.done} turned down"] if stop.done < stop.items else []
    else:
        facts += [f"{stop.undecided} for you to decide"] if stop.undecided else []
        facts += [f"{stop.waiting} waiting"] if stop.waiting else []
        if stop.decision:
            verb = "waits" if stop.releases == 1 else "wait"
            releases = f", for which {stop.releases} {verb}" if stop.releases else ""
            advice.append(f"Begin with `cyberine show {stop.decision}`{releases}.")
        if run.total_budget_left <= 0:
            advice.append(f"The total budget is reached: `cyberine resume {run.id} --budget USD`.")
    cause = ", ".join(facts)
    if why := run.config.settings.why_not_reviewed():
        cause += f"; its items land unreviewed, as {why}"
    if closing := run.backlog and run.backlog.closing:
        if closing.error:
            cause += f"; the closing review {closing.error}"
            advice.append(f"`cyberine resume {run.id}` asks for it again.")
        elif closing.findings and not closing.became_items:
            cause += f"; the closing review finds: {'; '.join(map(one_line, closing.findings))}"
            advice.append(f"Add what matters to the file, or run `cyberine cancel {run.id}`.")
        elif not closing.findings:
            cause += "; the closing review finds that they fit together"
    return Reason(cause, " ".join(advice))


def obstacle(run: Run, held: Held) -> Reason:
    """Describe what is in the way, as it reads for a plain landing."""
    merge, remote = f"`git merge {result_ref(run.id, FINAL)}`", run.config.remote
    values = {
        "id": run.id,
        "target": _target(run),
        "merge": f"pull from {remote}, run {merge}, and push" if remote else f"run {merge}",
        "url": run.delivery.pull_request,
        "detail": held.detail,
        "doubts": _listed(held.doubts),
        "check": held.check and _failure(run, held.check),
        "calls": count(run.max_calls, "agent call"),
    }
    fact, advice = (text.format(**values) for text in _OBSTACLES[held.cause])
    if held.cause == "conflict" and held.check:
        fact += f"; after mediation {_failure(run, held.check)}"
    hint = held.check and held.check.hint
    return Reason(fact, f"{advice} {' '.join(hint.splitlines())}" if hint else advice, "held")


def _held(run: Run, held: Held) -> Reason:
    reason, review = obstacle(run, held), run.decided.review
    if held.cause not in ("doubts", "doubts-on-merge"):
        return reason
    reason = reason._replace(advice=_advice_on(run, held.doubts))
    if held.cause != "doubts":
        return reason
    if review and not review.error:
        if any(doubt.kind == "guarded" for doubt in held.doubts):
            why = "the reviewer did not call those edits justified"
            reason = reason._replace(cause=f"{reason.cause}; {why}")
        elif review.holds_always and run.config.settings.land == "always":
            why = "only an approval accepts its edits to guarded files"
            reason = reason._replace(cause=f"{reason.cause}; {why}")
    if run.delivery.request:
        return reason._replace(label="held after a fix")
    return _ready(run) if run.config.settings.land == "never" else reason


def _held_proposal(run: Run, held: Held) -> Reason:
    reason, url = obstacle(run, held), run.delivery.pull_request
    resume = f"`cyberine resume {run.id}`"
    if held.cause in (*ON_THE_BRANCH, "stopped", "allowance"):
        return reason
    if any(doubt.kind == "secret" for doubt in held.doubts):
        return reason
    if held.doubts and url:
        cause = f"the latest turn is not in {url}: {_listed(held.doubts)}"
        return Reason(cause, f"See `cyberine diff {run.id}`. {resume} pushes it as it is.", "held")
    cause = reason.cause
    if held.cause == "check" and held.check:
        cause = f"on the commit for its branch, {_failure(run, held.check)}"
    what = f"{url} was not updated" if run.delivery.proposal else "no pull request was opened"
    return Reason(f"{what}: {cause}", f"{resume} tries again.", "held")


def _ready(run: Run) -> Reason:
    doubts, settings = run.decided.doubts, run.config.settings
    if settings.land == "never":
        cause = "not landed, as asked" + (f"; {_listed(doubts)}" if doubts else "")
    else:
        lack = "only the default check ran" if settings.check else "no check is set"
        cause = f"not landed: {lack}" + (f"; {_listed(doubts)}" if doubts else "")
    return Reason(cause, _advice_on(run, doubts))


def _advice_on(run: Run, doubts: tuple[Doubt, ...]) -> str:
    look, review = _LOOK.format(id=run.id), run.decided.review
    if any(doubt.kind == "unsettled" for doubt in doubts):
        return _FIX_OR_FORCE.format(id=run.id)
    if run.held and run.ran_out_of_time:
        return f"`cyberine resume {run.id} --timeout TIME` lets it go on. {look}"
    if review and review.error and run.config.settings.land != "never":
        other = f"ask for the review again with `cyberine resume {run.id}`"
    elif any(doubt.rule.is_about_the_task for doubt in doubts):
        other = f"ask for more with `cyberine tell {run.id} TEXT`"
    else:
        return look
    return f"{look.removesuffix('.')}, or {other}."


def _choice(run: Run, stop: NeedsChoice) -> Reason:
    cause = {
        "manual": "all competitors have finished",
        "no-judgement": stop.detail,
        "no-candidate": _shortfalls(run, {}),
        "no-synthesis": f"the synthesis is of no use: {stop.detail}",
    }[stop.cause]
    compare = f"Compare with `cyberine diff {run.id}`, then run"
    if any(one.eligible for one in run.work.candidates):
        return Reason(cause, f"{compare} `cyberine pick {run.id} NAME`, `judge` or `synthesize`.")
    return Reason(cause, f"{compare} `cyberine tell {run.id} NAME TEXT`.")


def _failed(run: Run, stop: Failed) -> Reason:
    resume = f"`cyberine resume {run.id}`"
    match stop.cause:
        case "refused" | "error":
            return Reason(stop.detail, stop.advice)
        case "bug":
            return Reason(f"a bug in cyberine: {stop.detail}", f"{resume} tries again.")
        case "budget":
            cause = f"the budget of ${run.config.settings.limits.budget_usd:g} is reached"
            return Reason(
                cause, f"The work is kept; `cyberine resume {run.id} --budget USD` goes on."
            )
        case "allowance":
            calls = count(run.max_calls, "agent call")
            return Reason(_CALLS_USED.format(calls=calls), _MORE_CALLS.format(id=run.id))
        case "landed-before":
            cause = _LANDED_BEFORE.format(target=_target(run), detail=stop.detail, id=run.id)
            return Reason(cause, f"Otherwise, {resume} goes on.")
        case "unchanged" if check := next(iter(stop.checks.values()), None):
            cause = _failure(run, check, " as it does at the start commit")
            advice = f"See what they said with `cyberine logs {run.id}`."
            return Reason(f"the agents changed nothing, and {cause}", advice)
        case "unchanged":
            doubts = _listed(one for one in run.decided.doubts if one.rule.is_about_the_task)
            advice = (
                f"See `cyberine show {run.id}`, then `cyberine tell {run.id} TEXT` or {resume}."
            )
            return Reason(f"the agents changed nothing, and {doubts}", advice)
        case "swarm" | "swarm-conflict":
            return Reason(stop.detail, f"The work is kept; {resume} tries again.")
        case "no-candidate":
            return _no_candidate(run, stop)
    assert_never(stop.cause)


def _no_candidate(run: Run, stop: Failed) -> Reason:
    candidates, contest = run.work.candidates, run.work.contest
    cause = _shortfalls(run, stop.checks)
    if contest and contest.escalated_because:
        cause = (
            f"{cause.rstrip('.')}. Before its escalation to compete, {contest.escalated_because}"
        )
    if not any(one.unfinished or one.commit for one in candidates):
        return Reason(cause, f"All work is kept: see `cyberine show {run.id}`.")
    advice = (
        f"`cyberine resume {run.id}` checks again and gives the agents a new turn, and "
        f"`cyberine tell {run.id} TEXT` does so with a hint."
    )
    if stop.at_start == "fails alike":
        advice = f"If the check itself is at fault, fix it first. {advice}"
    if any(one.commit for one in candidates):
        advice += f" `cyberine pick {run.id} NAME --force` takes a candidate as it is."
    return Reason(cause, advice)


def _failure(run: Run, check: CheckSummary, remark: str = "") -> str:
    """Say what failed in a check: its command, and the tests or else the end of the output."""
    command = f"`{one_line(run.config.settings.check or '', _COMMAND_WIDTH)}`"
    if check.status == "failed":
        code = "" if check.exit_code is None else f" (exit {check.exit_code})"
        what = f"the check failed in {command}{code}"
    elif check.status == "timeout":
        what = f"the check ran into its time limit, `limits.check_timeout`, in {command}"
    else:  # the output names the program that is missing, or the stage of `setup` that failed
        what = check.phrase()
    return f"{what}{remark}: {check.tail}" if check.tail else what + remark


def _shortfalls(run: Run, checks: Mapping[str, CheckSummary]) -> str:
    """Say what is wrong with each candidate. Those that fell short alike share a sentence."""
    names = defaultdict[tuple[str, str], list[str]](list)
    for one in run.work.candidates:
        if not one.eligible:
            names[_shortfall(run, one, checks.get(one.name))].append(one.name)
    return "; ".join(
        f"{before}{' and '.join(who)}{after}" for (before, after), who in names.items()
    )


def _shortfall(run: Run, one: Candidate, check: CheckSummary | None) -> tuple[str, str]:
    """Return the words before and after the candidate's name."""
    if one.degraded:
        return "", f" could not start: {one.unfinished}"
    stopped = f"gave up: {one.unfinished}" if one.gave_up else f"stopped early: {one.unfinished}"
    if one.commit and one.check:
        tests = abbreviate_list(one.tests.failed if one.tests else (), 3)
        check = check or CheckSummary(status=one.check, tail=tests and f"{tests} failed")
        failure = _failure(run, check)
        return "on the work of ", f", {failure}" + (f"; it {stopped}" if one.unfinished else "")
    if one.unfinished:
        return "", f" {stopped}"
    left_out = _listed(
        doubt for doubt in one.doubts if doubt.kind == "left-out" or doubt.is_about_files_on_disk
    )
    return "", " changed nothing" + (f", and {left_out}" if left_out else "")


def _cancelled(run: Run, stop: Cancelled) -> Reason:
    resume = f"`cyberine resume {run.id}` goes on."
    if run.item and run.item.cancelled_as == "withdrawn":
        return Reason(f"it is no longer in the file of {run.item.backlog}", "Any work is kept.")
    if run.item and run.item.cancelled_as:
        resume = f"`cyberine resume {run.item.backlog}` goes on."
        return Reason("the user stopped its backlog", f"Any work is kept; {resume}")
    if stop.cause == "user":
        return Reason("the user stopped it", f"The work is kept; {resume}")
    advice = f"The work is kept; once it is open again, {resume}"
    if stop.cause == "issue-closed" and (issue := run.config.issue):
        return Reason(f"its issue #{issue.number} was closed", advice)
    by = f" by {stop.by}" if stop.by else ""
    how = f"closed{by}" if stop.cause == "closed" else f"merged{by}, but not into {_target(run)}"
    return Reason(f"{run.delivery.pull_request} was {how}", advice)


def _landed(run: Run, stop: Landed) -> str:
    commit = stop.commit[:12]
    if revert := stop.dropped_revert:
        return f"landed as {commit}; its revert {revert[:12]} is no longer part of {_target(run)}"
    if stop.restored_by:
        return f"landed as {commit}, was undone, and was brought back by {stop.restored_by[:12]}"
    facts = [*filter(None, [_how_it_passed(run, stop)]), *_accepted(run, stop)]
    text = f"landed on {_target(run)} as {commit}: {'; '.join(facts)}"
    if stop.left_out:
        text += f". Left out, and kept under {RESULTS}{run.id}/: {stop.left_out}"
    return text


def _how_it_passed(run: Run, stop: Landed) -> str | None:
    if stop.on_forge:
        return f"{run.delivery.pull_request} was merged" + (f" by {stop.by}" if stop.by else "")
    if run.decided.is_forced:
        return None
    if not stop.known_failures:
        return "the check passed" if run.config.settings.check else "no check is set"
    return f"{stop.known_failures}, as before; " + (
        "the rest of the check passed"
        if stop.rest_passed
        else "any tests or steps that the check has after that failure did not run"
    )


def _accepted(run: Run, stop: Landed) -> list[str]:
    """List all that was skipped, replaced or doubted on a result's way to the target."""
    result, request, facts = run.decided, run.delivery.request, []
    if result.is_forced:
        facts.append("forced by the user, so the check and the hooks were skipped")
    if replaced := run.config.replaced_check:
        facts.append(f"the request replaced the project's check, `{one_line(replaced, 80)}`")
    if stop.lacks_last_turn:
        facts.append(f"it is without the latest turn's work, which `cyberine diff {run.id}` shows")
    # What the check found on the merge with the target is recorded only as accepted.
    accepted = request.accepted_for(result) if request else ()
    doubts = (*result.doubts, *(one for one in accepted if one.rule.source == "check"))
    return [*facts, *dict.fromkeys(one.fact or one.detail for one in doubts)]


def landing_doubts(run: Run) -> str | None:
    """Say why a landing deserves a look. None if it is a plain one, or the run has not landed."""
    if not (isinstance(run.status, Landed) and run.result):
        return None
    return escape_controls("; ".join(_accepted(run, run.status))) or None


def _undone(stop: Undone) -> str:
    text = f"landed as {stop.commit[:12]}, then undone by {stop.revert[:12]}"
    text += ", with the check and the hooks skipped" if stop.forced else ""
    if stop.own_edits:
        text += f". Your own edits went with it; `git cherry-pick -nm1 {stop.own_edits}` "
        text += "restores them"
    return text


def _listed(doubts: Iterable[Doubt]) -> str:
    return "; ".join(doubt.detail for doubt in doubts)


def _target(run: Run) -> str:
    return run.config.target_name


def next_command(run: Run, actions: list[Action], *, is_stalled: bool) -> str:
    """Return the one thing to type next: the advised action, or else a way to look."""
    match run.status:
        case Active() if not is_stalled:
            return f"cyberine wait {run.id}"
        case Landed(commit=commit) | Undone(commit=commit):
            return f"git show --first-parent {commit[:12]}"
        case NoChanges():
            return f"cyberine logs {run.id}"
        case Waiting() if run.item:
            return f"cyberine show {run.item.backlog}"
        case Unfinished(decision=decision):
            return f"cyberine show {decision or run.id}"
        case Finished():
            return f"cyberine show {run.id}"
        case Proposed(merged_into=None) if run.stack_depth:
            return f"review {run.delivery.pull_request}, and merge it after those below it"
        case Proposed(merged_into=None) if run.proposal.is_draft:
            return f"review the draft {run.delivery.pull_request}"
        case Proposed(merged_into=other):
            return f"review and merge {other or run.delivery.pull_request}"
        case Held(cause="target-fails"):
            return f"cyberine show {run.id}"
    action = actions[0]
    command = shlex.join(["cyberine", action.verb, run.id, *filter(None, [action.name])])
    if action.verb == "tell":
        return f'{command} "ANSWER"' if run.question else f'{command} "INSTRUCTION"'
    return f"{command} --budget USD" if action.needs_budget else command


def why_not_undone(run: Run, stop: Stop) -> str:
    assert isinstance(stop, Held)
    if stop.check or stop.doubts:
        why = f"without it {_failure(run, stop.check)}" if stop.check else _listed(stop.doubts)
        return f"{why}; `undo --force` skips the check"
    return obstacle(run, stop).cause


def in_progress(run: Run) -> CyberineError:
    hint = f"Follow it with `cyberine wait {run.id}`."
    return CyberineError(f"run {run.id} is in progress", hint=hint)


def is_a_backlog(run: Run) -> UsageError:
    hint = f"Name one of its items. See `cyberine show {run.id}`."
    return UsageError(f"run {run.id} is a backlog", hint=hint)


def refusal(run: Run, verb: Verb) -> CyberineError:
    """Say why a command is not among the run's actions."""
    name, show = f"run {run.id}", f"See `cyberine show {run.id}`."
    wait = in_progress(run).hint
    match verb, run.status:
        case _ if run.backlog and verb not in ("resume", "cancel"):
            return is_a_backlog(run)
        case "pick" | "judge" | "synthesize", _ if run.result:
            winner = run.result.choice.winner
            may_tell = run.state == "ready" and not run.delivery.proposal
            tell = f"To prefer another, give it a turn with `cyberine tell {run.id} NAME TEXT`."
            fact = f"{name} is already decided" + (f", for {winner}" if winner else "")
            return AlreadyDecidedError(fact, hint=tell if may_tell else show)
        case "judge" | "synthesize", _ if may_choose(run):
            lack = "passes the check" if verb == "judge" else "has changed anything"
            return CyberineError(f"no candidate of {name} {lack}", hint=show)
        case "pick" | "judge" | "synthesize", Active():
            return CyberineError(f"the competitors of {name} have not all finished", hint=wait)
        case "pick" | "judge" | "synthesize", _:
            return UsageError(f"{name} has no candidates", hint=show)
        case "undo", Dropped(commit=commit):
            fact = f"{name} landed as {commit[:12]}, which is no longer part of {_target(run)}"
            hint = f"There is nothing to undo. `cyberine land {run.id}` lands it again."
            return CyberineError(fact, hint=hint)
        case "undo", Undone(revert=revert):
            return UsageError(f"{name} is undone already", hint=f"See `git show {revert}`.")
        case "undo", Landed():
            hint = f"Revert {run.delivery.pull_request} there."
            return CyberineError(f"{name} was merged on the forge", hint=hint)
        case "undo", _:
            return UsageError(f"{name} has not landed", hint="There is nothing to undo.")
        case "land", Undone(revert=revert):
            hint = f"`git revert {revert[:12]}` or `cyberine apply {run.id}` brings it back."
            return UsageError(f"{name} was undone", hint=hint)
        case "land", Active() if run.result:
            fact = f"an agent is changing the result of {name}, so nothing was landed"
            return CyberineError(fact, hint=f"{wait} Then look at it again.")
        case "land", _:
            hint = f"`cyberine show {run.id}` names the next step."
            return UsageError(f"{name} has no result: it is {run.state}", hint=hint)
        case _, Active():
            return in_progress(run)
    return UsageError(f"{name} has already ended as {run.state}", hint="Nothing to do.")
