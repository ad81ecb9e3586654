"""The gate: whether a tree may reach the target, or the branch of a pull request.

Every route asks `objection`, just before the branch moves: a first result, a repair, a resolved
conflict, each run of a batch, `land`, a push to a pull request, and `undo`.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from cyberined.model.doubts import Doubt, not_covered
from cyberined.model.names import Oid, RunId
from cyberined.model.run import Run
from cyberined.model.run_config import RunConfig
from cyberined.model.states import Held, Ready, Waiting
from cyberined.model.steps import CheckResult


@dataclass(frozen=True)
class Evidence:
    """What is known of the tree that a branch is to get."""

    tree: Oid
    version: Oid | None
    """The result's version from which git alone has made the tree. None for a revert."""
    check: CheckResult | None = None
    doubts: tuple[Doubt, ...] = ()
    """What the rules for tests and `protect` have found in this very tree."""
    is_forced: bool = False
    """Whether the user has had the check skipped."""
    landed: frozenset[RunId] = frozenset()
    """The items that the run lands after, and that have landed or are below it in the batch."""


Objection = Held | Ready | Waiting


def objection(run: Run, evidence: Evidence, batch: Sequence[Run] = ()) -> Objection | None:
    """Return why the tree may not be delivered, or None if it may.

    `batch` has the other runs whose results are in the tree. A revert needs only its check: the
    user has asked for it, and it is meant to take tests away.
    """
    if evidence.version is not None:
        if evidence.version != run.decided.version:
            return Held(cause="unreviewed")
        if reason := objection_to_result(run):
            return reason
        if waiting := objection_to_order(run, evidence.landed):
            return waiting
    if evidence.is_forced or run.config.settings.check is None:
        doubts = tuple(one for one in _new_doubts(run, evidence, batch) if one.kind == "protected")
        return Held(cause="doubts-on-merge", doubts=doubts) if doubts else None
    check = evidence.check
    if check is None or check.tree != evidence.tree or check.files:
        return Held(cause="unchecked")
    if not check.ok:
        return Held(cause="check", check=check.summary)
    if doubts := _new_doubts(run, evidence, batch):
        return Held(cause="doubts-on-merge", doubts=doubts)
    return None


def objection_to_order(
    run: Run, landed: frozenset[RunId], *, is_ready: bool = False
) -> Waiting | None:
    """Return why the run may not land yet, if an item that it builds on has not landed."""
    lacking = tuple(one for one in run.lands_after if one not in landed)
    return Waiting(cause="landing", on=lacking, is_ready=is_ready) if lacking else None


def objection_to_result(run: Run) -> Held | Ready | None:
    """Return the part of `objection` that is known before the tree has been made and checked."""
    result, settings = run.decided, run.config.settings
    if result.revision or run.work.turn or run.uninstructed or run.is_review_due:
        return Held(cause="unreviewed")
    if result.is_consented:
        return None
    if run.proposes:
        return _objection_to_proposal(run)
    request = run.delivery.request
    doubts = not_covered(result.doubts, request.accepted_for(result) if request else ())
    held = Held(cause="doubts", doubts=doubts)
    if request:  # the user wants it landed, but has not seen this version
        return held if doubts else None
    if settings.land == "never":
        return held if any(doubt.says_not_done for doubt in doubts) else Ready()
    if settings.land == "verified" and not result.is_forced:
        if not lands_by_itself(run.config):
            return Ready()
        return held if doubts else None
    is_unapproved = result.review is not None and result.review.holds_always
    return held if is_unapproved or any(doubt.rule.holds_always for doubt in doubts) else None


def lands_by_itself(config: RunConfig, *, is_forced: bool = False) -> bool:
    """Say whether a result with no doubt lands without the user's `land`."""
    if config.settings.land == "verified" and not is_forced:
        return config.settings.check is not None and not config.check_is_default
    return config.settings.land != "never"


def _objection_to_proposal(run: Run) -> Held | None:
    """Let a pull request open with doubts, as a draft, but never with a secret.

    Once it is open, someone may have approved it or set it to merge by itself. So a version with
    a new doubt is not pushed.
    """
    doubts, proposal = run.decided.doubts, run.delivery.proposal
    secrets = tuple(doubt for doubt in doubts if doubt.kind == "secret")
    holding = secrets or (not_covered(doubts, proposal.accepted) if proposal else ())
    return Held(cause="doubts", doubts=holding) if holding else None


def _new_doubts(run: Run, evidence: Evidence, batch: Sequence[Run]) -> tuple[Doubt, ...]:
    """List the doubts about a merged tree that nobody has dealt with in its results."""
    settled: list[Doubt] = []
    for member in (run, *batch) if evidence.version else ():
        result, request = member.decided, member.delivery.request
        settled += (*result.doubts, *result.justified)
        settled += request.accepted_for(result) if request else ()
        settled += member.delivery.proposal.accepted if member.delivery.proposal else ()
    # No consent makes up for a tree that differs from the one that passed the check.
    doubts = not_covered(evidence.doubts, [one for one in settled if one.kind != "unsettled"])
    if run.decided.is_consented and evidence.check and evidence.check.status == "known-failures":
        return tuple(doubt for doubt in doubts if doubt.kind != "failing-tests")
    return doubts
