"""Reading what releases 0.1 and 0.2 stored, which is format 1. No other module knows its keys.

A record is migrated each time that it is read, archived ones too, and is stored in today's format
with the run's next event. Format 1 has a run's state in flags. Release 0.1 wrote fewer of them.
"""

from collections import defaultdict
from typing import Any

from cyberined.model.base import evolve
from cyberined.model.doubts import Doubt, about_the_job
from cyberined.model.engine import Usage
from cyberined.model.result import Choice, Delivery, LandRequest, Proposal, Result, Revision
from cyberined.model.run import Run
from cyberined.model.run_config import RunConfig
from cyberined.model.selection import MERGED, Candidate
from cyberined.model.states import (
    ACTIVE,
    Active,
    Cancelled,
    Failed,
    Held,
    Landed,
    NeedsChoice,
    NoChanges,
    Obstacle,
    Proposed,
    Question,
    Ready,
    Stage,
    Stop,
    Undone,
)
from cyberined.model.work import Allowance, Work

Stored = dict[str, Any]
_UNCHANGED = (
    *("id", "title", "request", "request_ref", "requester", "created", "updated", "started"),
    *("mode", "instructions", "waiting_for", "wait_phase", "reported", "notices"),
    *("attempt", "steps", "unpriced_jobs"),
)
_STAGES: dict[str, Stage] = {"planning": "planning", "running": "working", "judging": "judging"}


def migrate_run(document: Stored) -> Run:
    old: Stored = defaultdict(lambda: None, document)
    run = Run(
        **_present(old, *_UNCHANGED),
        owner=old["home"],
        usage=Usage(**_present(old, *Usage.model_fields)),
        work=Work(**_present(old, *Work.model_fields), furthest=old["work"]),
    )
    if old["brief"] is None:
        run = evolve(run, refusal=old["reason"])
    else:
        config = _config(old["brief"])
        run = evolve(run, admitted=config, allowance=_allowance(old, config))
    if old["result"]:
        run = _with_result(run, old)
    if old["state"] not in ACTIVE:
        return evolve(run, status=evolve(_stop(run, old), sentence=old["reason"] or ""))
    stage = None if old["state"] == "queued" else old["stage"] or _STAGES[old["state"]]
    return evolve(run, status=Active(stage=stage, cancel_requested=bool(old["cancel_requested"])))


def migrate_lease(stored: Stored) -> Stored:
    """Give the record beside a worktree the keys that it has today."""
    if "ticket" not in stored:
        return stored
    renamed = {"ticket": "step_id", "provided": "setup_outputs"}
    lease = {renamed.get(key, key): value for key, value in stored.items()}
    is_a_shell = lease["owner"] == "--shells"
    return lease | {"shell_base": lease["step_id"]["key"]} if is_a_shell else lease


def _present(old: Stored, *keys: str) -> Stored:
    return {key: old[key] for key in keys if old.get(key) is not None}


def _config(brief: Stored) -> RunConfig:
    stored = dict(brief)
    after = (stored.pop("after", None), *stored.pop("also_after", ()))
    return RunConfig(**stored, after=tuple(filter(None, after)))


def _allowance(old: Stored, config: RunConfig) -> Allowance:
    """Count what was used, where format 1 counted what was left."""
    allowed, left = config.settings.repairs, old["repairs_left"]
    return Allowance(
        repairs=0 if left is None else allowed - left,
        lane_fixes=old["lane_fixes"] or 0,
        forge_turns=allowed - old["proposal"]["turns_left"] if old["proposal"] else 0,
    )


def _with_result(run: Run, old: Stored) -> Run:
    doubts = tuple(map(Doubt.model_validate, old["doubts"] or ()))
    version, work = old["work"] or old["result"], run.work
    before = old["unrevised"] and Candidate.model_validate(old["unrevised"])
    if work.turn and work.turn.rebased and before and not old["revision"]:
        work = work.with_candidate(before)  # the turn's own copy had taken its place
    if work.contest and work.merged and work.merged.base == run.config.base:
        work = evolve(work, began_at=(work.contest.start, work.contest.start))
    leader = evolve(run, work=work).leader
    author = old["author"] or old["winner"] or (leader.name if leader else MERGED)
    if author == MERGED and not work.merged:  # release 0.1 stored no work for a swarm
        lanes = Candidate(
            name=MERGED, engine=MERGED, commit=version, doubts=about_the_job(doubts), turns=0
        )
        work = work.with_candidate(lanes)
    # `accepted` was set once agents might change the result after `land`.
    is_consented = bool(old["land_requested"]) and old["accepted"] is None
    review = None if old["review_due"] else old["review"]
    result = Result(
        version=version,
        commit=old["result"],
        is_committed=old["committed"] == old["result"],
        author=author,
        choice=Choice(**_present(old, *Choice.model_fields)),
        doubts=doubts,
        review=review,
        is_picked=not (old["review_due"] or review or old["not_reviewed"]),
        is_consented=is_consented,
        is_forced=bool(old["forced"]),
        revision=old["revision"] and Revision(name=old["revision"], previous=before),
    )
    return evolve(run, work=work, result=result, delivery=_delivery(old, doubts))


def _delivery(old: Stored, doubts: tuple[Doubt, ...]) -> Delivery:
    def named(details: list[str] | None) -> tuple[Doubt, ...]:
        return tuple(one for one in doubts if details is None or one.detail in details)

    request = LandRequest(take=old["take"] or "none", accepted=named(old["accepted"]))
    proposal = old["proposal"] and Proposal(
        **_present(old["proposal"], "remote", "number", "head_remote", "handled", "has_ended"),
        accepted=named(old["proposal"]["doubts"]),
    )
    return Delivery(
        **_present(old, "message", "lands_alone", "reverting", "pull_request", "feedback"),
        request=request if old["land_requested"] else None,
        landings=(*(old["earlier_landings"] or ()), *filter(None, [old["landing"]])),
        proposal=proposal,
        proposed=old["proposed"] or (old["pull_request"] and old["result"]),
    )


def _stop(run: Run, old: Stored) -> Stop:
    """Find the kind of stop. Its finer cause was only ever in the sentence, which is kept."""
    is_conflict = old["merge"] == "conflict"
    match old["state"]:
        case "completed" if old["undone"]:
            return Undone(commit=old["landed"], revert=old["undone"])
        case "completed" if old["landed"]:
            proposal = run.delivery.proposal
            return Landed(commit=old["landed"], on_forge=bool(proposal and proposal.has_ended))
        case "completed":
            return NoChanges()
        case "ready" if old["held"]:
            cause: Obstacle = "checkout" if old["waits_for_checkout"] else "doubts"
            return Held(cause="conflict" if is_conflict else cause, doubts=run.decided.doubts)
        case "ready":
            return Proposed() if old["pull_request"] else Ready()
        case "awaiting-decision" if old["question"]:
            return Question(asker="an agent", text=old["question"])
        case "awaiting-decision":
            return NeedsChoice(cause="manual")
        case "failed":
            return Failed(cause="swarm-conflict" if is_conflict else "error")
        case "cancelled":
            return Cancelled()
    raise ValueError(old["state"])
