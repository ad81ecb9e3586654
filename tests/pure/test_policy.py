"""A run's next step, the user's actions, the words for each stop, and the limits, as tables."""

import re
from typing import get_args

import pytest

from cyberined.model.base import evolve
from cyberined.model.engine import Failure, Usage
from cyberined.model.evidence import CheckSummary
from cyberined.model.gate import objection_to_result
from cyberined.model.items import BacklogState, ClosingReview, ItemState
from cyberined.model.policy import actions, next_step, version_of
from cyberined.model.result import Delivery, Feedback, Proposal, Revision
from cyberined.model.settings import Limits, Settings
from cyberined.model.states import (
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
from cyberined.model.steps import JobResult
from cyberined.model.wording import describe, next_command, refusal
from cyberined.model.work import Allowance, Cause, Instruction, Work
from tests.pure.runs import BASE, LANDING, NEWER, REVERT, candidate, doubt, result, run, turn

URL = "https://forge.example/pulls/1"
OPEN = Delivery(
    pull_request=URL, proposal=Proposal(remote="origin", number=1, head_remote="origin")
)
FEEDBACK = Delivery(feedback=Feedback(keys=("1",), cause="ci"))
REVISION = Revision(name="a", previous=None)
BOTH_PASS = (candidate("a"), candidate("b"))
ONE_PASSES = (candidate("a", check="failed"), candidate("b"))
FAILS, EMPTY = (candidate(check="failed"),), (candidate(commit=None, check=None),)
WORKING, JUDGING = Active(stage="working"), Active(stage="judging")


def allowed(run, **used):
    return evolve(run, allowance=Allowance(**used))


def causes_of(kind):
    return get_args(kind.model_fields["cause"].annotation)


NEXT_STEPS = {
    "queued": (run(None, Active(), candidates=()), "select"),
    "no result yet": (run(None, JUDGING), "select"),
    "a turn before any result": (run(None, WORKING, turn=turn("check")), "turn"),
    "a turn on a result": (run(result("approve"), turn=turn("conflict")), "turn"),
    "feedback before a turn": (run(result(), turn=turn("ci"), delivery=FEEDBACK), "feedback"),
    "a turn before a revision": (run(result(revision=REVISION), turn=turn("check")), "turn"),
    "a revision": (run(result("approve", revision=REVISION)), "revise"),
    "a new result": (run(result(), JUDGING), "review"),
    "no review, although it is landing": (run(result()), "review"),
    "resumed": (run(result("approve"), JUDGING), "review"),
    "approved": (run(result("approve")), "deliver"),
    "picked": (run(result(is_picked=True)), "deliver"),
    "consented": (run(result(is_consented=True)), "deliver"),
    "reviews are off": (run(result(), review=False), "deliver"),
    "a risk": (run(result("risk")), "repair"),
    "a risk under --land": (run(result("risk"), land="always"), "repair"),
    "rejected": (run(result("reject")), "repair"),
    "the review failed": (run(result("failed")), "deliver"),
    "the review is unreadable": (run(result("unreadable")), "deliver"),
    "rejected, with no repairs": (run(result("reject"), repairs=0), "deliver"),
    "rejected, with repairs used up": (allowed(run(result("reject")), repairs=2), "deliver"),
    "rejected and resumed": (allowed(run(result("reject"), repairs=0), is_resumed=True), "repair"),
    "rejected, by hand": (run(result("reject"), manual=True), "deliver"),
    "rejected, but consented": (run(result("reject", is_consented=True)), "deliver"),
    "rejected, but forced": (run(result("reject", is_forced=True)), "deliver"),
}


@pytest.mark.parametrize("name", NEXT_STEPS)
def test_the_next_step(name):
    state, expected = NEXT_STEPS[name]

    assert next_step(state) == expected


def held(cause, text="the remote is down", **fields):
    if cause.startswith("doubts"):
        fields = {"doubts": (doubt("guarded", detail=text),)} | fields
    if cause == "check":
        fields["check"] = CheckSummary(status="failed", exit_code=1, tail=text)
    return Held(cause=cause, detail=text, **fields)


def held_by(review, **settings):
    reviewed = result(review)
    return run(reviewed, Held(cause="doubts", doubts=reviewed.doubts), **settings)


def failed(cause, result=None, candidates=(), **settings):
    return run(result, Failed(cause=cause, detail="it broke"), candidates=candidates, **settings)


def proposing(stop):
    return run(result("approve"), stop, delivery=OPEN, pull_request=True)


def item(result=None, candidates=(), **waits):
    waiting = run(result, Waiting(on=("first",), **waits), candidates=candidates)
    return evolve(waiting, item=ItemState(backlog="todo"))


def backlog(stop):
    return evolve(run(None, stop, candidates=()), backlog=BacklogState())


STUCK = Unfinished(items=9, done=4, undecided=2, waiting=3, decision="first", releases=3)
BACKLOG = "cyberine show todo"
APPROVED, ASKS = result("approve"), Question(asker="a", text="Which?")
LAND, RESUME, WAIT = (f"cyberine {verb} r" for verb in ("land", "resume", "wait"))
TELL, ANSWER = 'cyberine tell r "INSTRUCTION"', 'cyberine tell r "ANSWER"'
SHOW = "git show --first-parent 666666666666"
WHEN_HELD, CHOOSE = "land, tell, resume, cancel", "judge, synthesize"
SPENT = evolve(failed("budget", limits={"budget_usd": 1}), usage=Usage(cost_usd=1.5))
STOPS = {
    # The run, its actions in any order, and what to type next.
    "an item before its turn": (item(), "resume, tell, cancel", BACKLOG),
    "an item that is to land after another": (
        item(APPROVED, (candidate(),), cause="landing"),
        "tell, land, cancel",
        BACKLOG,
    ),
    "an item that is to be proposed after another": (
        item(APPROVED, (candidate(),), cause="proposal"),
        "tell, land, cancel",
        BACKLOG,
    ),
    "an item on work that was turned down": (
        item(APPROVED, (candidate(),), cause="blocked"),
        "resume, tell, land, cancel",
        BACKLOG,
    ),
    "an item past the total budget": (item(cause="budget"), "tell, cancel", BACKLOG),
    "a backlog that needs the user": (backlog(STUCK), "resume, cancel", "cyberine show first"),
    "a backlog that is done": (backlog(Finished(items=2, done=2)), "", "cyberine show r"),
    "a question before any work": (run(None, ASKS, candidates=()), "tell, cancel", ANSWER),
    "a competitor's question": (run(None, ASKS), f"tell, pick a, {CHOOSE}, cancel", ANSWER),
    "a mediator's question": (
        run(APPROVED, ASKS, turn=turn("conflict")),
        "tell, land, cancel",
        ANSWER,
    ),
    "a choice by hand": (
        run(None, NeedsChoice(cause="manual"), candidates=ONE_PASSES, manual=True),
        f"pick a --force, pick b, {CHOOSE}, tell a, tell b, cancel",
        "cyberine pick r b",
    ),
    "no judgement": (
        run(None, NeedsChoice(cause="no-judgement", detail="no judge"), candidates=BOTH_PASS),
        f"pick a, pick b, {CHOOSE}, tell, cancel",
        "cyberine pick r a",
    ),
    "no synthesis": (
        run(None, NeedsChoice(cause="no-synthesis", detail="it is empty"), candidates=BOTH_PASS),
        f"pick a, pick b, {CHOOSE}, tell, cancel",
        "cyberine pick r a",
    ),
    "nothing to choose": (
        run(None, NeedsChoice(cause="no-candidate"), candidates=FAILS),
        "pick a --force, synthesize, tell, cancel",
        TELL,
    ),
    "ready": (run(APPROVED, Ready(), land="never"), "land, tell, cancel", LAND),
    "ready with no check": (run(APPROVED, Ready(), check=None), "land, tell, cancel", LAND),
    "a risk": (held_by("risk"), WHEN_HELD, LAND),
    "rejected": (held_by("reject"), WHEN_HELD, TELL),
    "rejected under --no-land": (held_by("reject", land="never"), WHEN_HELD, TELL),
    "a failed review": (held_by("failed"), WHEN_HELD, RESUME),
    "an unreadable review": (held_by("unreadable"), WHEN_HELD, RESUME),
    "blocked": (run(APPROVED, held("doubts", doubts=(doubt("blocked"),))), WHEN_HELD, TELL),
    **{
        f"held: {cause}": (run(APPROVED, held(cause)), WHEN_HELD, LAND)
        for cause in (
            *("doubts", "doubts-on-merge", "unreviewed", "unchecked", "check", "conflict"),
            *("hook", "signing", "base-dropped", "landed-before", "checkout", "own-edits"),
            *("no-branch", "remote", "push-refused"),
        )
    },
    **{
        f"a pull request is held: {cause}": (proposing(held(cause)), WHEN_HELD, RESUME)
        for cause in (
            *("doubts", "check", "forge", "stopped"),
            *("ci-fails", "still-conflicts", "not-updated", "no-turns"),
        )
    },
    "its target fails": (proposing(held("target-fails")), WHEN_HELD, "cyberine show r"),
    "held: allowance": (run(APPROVED, held("allowance")), WHEN_HELD, RESUME),
    "proposed": (proposing(Proposed()), "tell, land, cancel", f"review and merge {URL}"),
    "dropped": (run(APPROVED, Dropped(commit=LANDING)), WHEN_HELD, LAND),
    **{
        f"failed: {cause}": (failed(cause), "resume, tell, cancel", RESUME)
        for cause in ("error", "bug", "allowance", "landed-before", "swarm", "swarm-conflict")
    },
    "refused": (evolve(failed("refused"), admitted=None), "resume, tell, cancel", RESUME),
    "over budget": (SPENT, "resume, tell, cancel", f"{RESUME} --budget USD"),
    "no candidate passes": (
        failed("no-candidate", candidates=FAILS),
        "resume, tell, pick a --force, synthesize, cancel",
        RESUME,
    ),
    "no candidate has work": (
        failed("no-candidate", candidates=EMPTY),
        "resume, tell, cancel",
        RESUME,
    ),
    "unchanged": (failed("unchanged", result("reject"), EMPTY), WHEN_HELD, RESUME),
    "cancelled early": (run(None, Cancelled(), candidates=()), "resume, tell", RESUME),
    "cancelled in a contest": (
        run(None, Cancelled(), fleet=["a", "b"]),
        f"resume, tell, pick a, {CHOOSE}",
        RESUME,
    ),
    "closed": (proposing(Cancelled(cause="closed")), "resume, tell, land", RESUME),
    "its issue is closed": (
        run(APPROVED, Cancelled(cause="issue-closed")),
        "resume, tell, land",
        RESUME,
    ),
    "merged elsewhere": (
        proposing(Cancelled(cause="merged-elsewhere")),
        "resume, tell, land",
        RESUME,
    ),
    "no changes": (run(APPROVED, NoChanges()), "tell", "cyberine logs r"),
    "landed": (run(APPROVED, Landed(commit=LANDING)), "tell, undo", SHOW),
    "merged on the forge": (proposing(Landed(commit=LANDING, on_forge=True)), "tell", SHOW),
    "undone": (run(APPROVED, Undone(commit=LANDING, revert=REVERT)), "tell", SHOW),
}
HINT = Instruction(id="hint", text="Use tabs", is_due=True)
UNDER_WAY = {
    # The run, its actions while it is driven, and those when nothing drives it.
    "queued": (run(None, Active(), candidates=()), "tell, cancel", "resume, tell, cancel"),
    "working": (run(None, WORKING, fleet=["a", "b"]), "tell, cancel", "resume, tell, cancel"),
    "judging": (
        run(None, JUDGING, candidates=BOTH_PASS),
        "pick a, pick b, tell, cancel",
        f"resume, tell, pick a, pick b, {CHOOSE}, cancel",
    ),
    "in review": (run(result(), Active(stage="in review")), "land, tell, cancel", WHEN_HELD),
    "landing": (run(APPROVED), "land, tell, cancel", WHEN_HELD),
    "about to be repaired": (run(result("reject")), "tell, cancel", WHEN_HELD),
    "in a turn": (run(APPROVED, turn=turn("conflict")), "tell, cancel", WHEN_HELD),
    "just told more": (run(APPROVED).steer(HINT), "tell, cancel", WHEN_HELD),
    "checking a turn": (run(result(revision=REVISION), JUDGING), "tell, cancel", WHEN_HELD),
}


def typed(offered):
    words = ((one.verb, one.name, one.force and "--force") for one in offered)
    return sorted(" ".join(filter(None, one)) for one in words)


class TestActions:
    def test_each_stop_and_each_cause_has_a_row(self):
        stops = [state.status for state, _, _ in STOPS.values()]

        assert {type(stop) for stop in stops} == set(get_args(Stop))
        for kind in (kind for kind in get_args(Stop) if "cause" in kind.model_fields):
            assert {stop.cause for stop in stops if type(stop) is kind} == set(causes_of(kind))

    @pytest.mark.parametrize("name", STOPS)
    def test_of_a_run_that_has_stopped(self, name):
        state, expected, command = STOPS[name]

        offered = actions(state)

        assert typed(offered) == sorted(filter(None, expected.split(", ")))
        assert next_command(state, offered, is_stalled=False) == command

    @pytest.mark.parametrize("name", UNDER_WAY)
    def test_of_a_run_that_is_under_way(self, name):
        state, driven, stalled = UNDER_WAY[name]

        for is_stalled, expected, command in ((False, driven, WAIT), (True, stalled, RESUME)):
            offered = actions(state, is_stalled=is_stalled)
            assert typed(offered) == sorted(expected.split(", "))
            assert next_command(state, offered, is_stalled=is_stalled) == command

    @pytest.mark.parametrize("name", STOPS | UNDER_WAY)
    def test_advice_names_only_what_is_offered_and_the_rest_is_refused_with_a_hint(self, name):
        state = (STOPS | UNDER_WAY)[name][0]
        withheld = set(get_args(Verb)) - {action.verb for action in actions(state)}

        errors = [refusal(state, verb) for verb in withheld]

        assert all("run r" in str(error) and error.hint for error in errors)
        advice = [error.hint for error in errors]
        advice += [] if state.active else [str(describe(state, state.status))]
        on_this_run = re.findall(r"cyberine (\w+)\b(?! todo)", " ".join(advice))
        assert withheld.isdisjoint(on_this_run)

    def test_the_version_changes_with_what_the_user_decides_on_and_nothing_else(self):
        ready = run(APPROVED, Ready())
        changed = [
            ready.with_result(evolve(APPROVED, version=NEWER)),
            ready.with_result(result("reject")),
            ready.stop(held("doubts-on-merge")),
            ready.stop(Landed(commit=LANDING)),
            evolve(ready, attempt=2),
            run(APPROVED, Ready(), candidates=BOTH_PASS),
        ]

        assert len({version_of(one) for one in (ready, *changed)}) == 1 + len(changed)
        assert version_of(ready.touch().add_notice("A notice").count_call()) == version_of(ready)


def reasons_with(text):
    """Every stop and cause, with the text wherever words come from outside."""
    check = CheckSummary(status="failed", exit_code=1, tail=text, hint=text)
    doubted = result("approve", doubts=(doubt("unfinished", detail=text),))
    stopped = (candidate(check="failed", unfinished=text), candidate("b", commit=None))
    stops = [
        *(Waiting(cause=cause, on=("first",)) for cause in causes_of(Waiting)),
        STUCK,
        Finished(items=3, done=2),
        Question(asker="a", text=text),
        *(NeedsChoice(cause=cause, detail=text) for cause in causes_of(NeedsChoice)),
        Ready(),
        *(held(cause, text) for cause in get_args(Obstacle)),
        held("conflict", text, check=check),
        Proposed(),
        Dropped(commit=LANDING),
        *(Failed(cause=cause, detail=text) for cause in causes_of(Failed)),
        Failed(cause="unchanged", checks={"a": check}, at_start="fails alike", hints=(text,)),
        Failed(cause="no-candidate", checks={"a": check}, at_start="passes"),
        *(Cancelled(cause=cause, by=text) for cause in causes_of(Cancelled)),
        NoChanges(),
        NoChanges(is_on_target=True),
        Landed(commit=LANDING, known_failures=text, left_out=text),
        Landed(commit=LANDING, on_forge=True, by=text, lacks_last_turn=True),
        Landed(commit=LANDING, dropped_revert=REVERT),
        Undone(commit=LANDING, revert=REVERT, forced=True, own_edits="refs/edits"),
    ]
    assert {type(stop) for stop in stops} == set(get_args(Stop))
    for settings in ({}, {"land": "never"}, {"pull_request": True}):
        state = run(
            doubted, candidates=stopped, delivery=OPEN, limits={"budget_usd": 2}, **settings
        )
        state = evolve(state, item=ItemState(backlog="todo"))
        yield from (str(describe(state, stop)) for stop in stops)
    for review in (
        ClosingReview(engine="a", findings=(text,)),
        ClosingReview(engine="a", error=text),
    ):
        yield str(describe(evolve(state, backlog=BacklogState(closing=review)), STUCK))


class TestReasons:
    def test_each_is_a_sentence_with_every_field_filled(self):
        for reason in reasons_with("the disk is full"):
            assert len(reason.split()) > 3 or URL in reason, reason
            assert not re.search(r"[{}]|None|\(\)|  |\.\.| [.,;:]|: $|^\W|\w=", reason), reason
            assert reason.count("`") % 2 == 0, reason

    def test_no_text_from_outside_is_put_in_brackets(self):
        assert not [one for one in reasons_with("(a) b") if re.search(r"\([^)]*\(", one)]

    @pytest.mark.parametrize("text", ["{id} {0} {", "%s %(id)s", "\\1 \\g<0>", "$(true) `true"])
    def test_text_from_outside_is_quoted_and_never_read_as_a_template(self, text):
        expected = [reason.replace("WORDS", text) for reason in reasons_with("WORDS")]

        assert list(reasons_with(text)) == expected

    @pytest.mark.parametrize("control", ["\x1b[2J", "\r", "\x07", "\x00", "\x08", "\x9b"])
    def test_no_control_character_reaches_the_terminal(self, control):
        assert not [one for one in reasons_with(f"red{control}text") if control[0] in one]

    @pytest.mark.parametrize(
        ("name", "start"),
        [
            ("a competitor's question", 'a asks: "Which?". Answer with `cyberine tell r'),
            ("ready", "not landed, as asked. See `cyberine diff r`, then `cyberine land r`."),
            ("ready with no check", "not landed: no check is set."),
            ("rejected", "held: the reviewer's verdict is reject."),
            ("a failed review", "held: the review failed: exit 1. See `cyberine diff r`"),
            ("held: check", "held: merged with main as it is now, the check failed in `"),
            ("dropped", "dropped: it landed as 666666666666, which is no longer part of main."),
            ("no candidate passes", "on the work of a, the check failed"),
            ("no candidate has work", "a changed nothing."),
            ("failed: allowance", "it has made the 20 agent calls that `limits.calls` allows."),
            ("over budget", "the budget of $1 is reached."),
            ("closed", f"{URL} was closed."),
            ("landed", "landed on main as 666666666666: the check passed"),
            ("undone", "landed as 666666666666, then undone by 777777777777"),
        ],
    )
    def test_it_says_what_happened(self, name, start):
        state = STOPS[name][0]

        assert str(describe(state, state.status)).startswith(start)

    def test_a_stop_from_an_earlier_release_keeps_its_words(self):
        stop = Held(cause="doubts", sentence="held: as it was {then}")

        assert str(describe(run(APPROVED, stop), stop)) == "held: as it was {then}"


class TestSteering:
    def test_work_that_lacks_an_instruction_gets_a_turn_unless_the_user_takes_it_as_it_is(self):
        told = run(APPROVED).steer(HINT)
        has_had_it = run(APPROVED, candidates=(candidate(told=(HINT.id,)),)).steer(HINT)
        taken = told.consent((), force=False, take=None, message=None)

        assert (next_step(told), objection_to_result(told).cause) == ("instruct", "unreviewed")
        assert [objection_to_result(one) for one in (has_had_it, taken)] == [None, None]

    def test_it_is_too_late_only_while_the_target_is_being_moved(self):
        moving = run(APPROVED).begin_landing(LANDING)

        assert (moving.can_be_steered, moving.after_lost_race().can_be_steered) == (False, True)

    def test_trying_again_takes_changed_limits_but_keeps_a_budget_of_the_runs_own(self):
        config = run().config.with_limits(timeout=5, judge_timeout=5, budget_usd=1)
        latest = Limits(timeout=60, budget_usd=50, total_budget_usd=70)

        limits = config.with_configured_limits(latest).settings.limits

        assert limits == evolve(latest, judge_timeout=5, budget_usd=1)


class TestAllowance:
    @pytest.mark.parametrize(
        ("limit", "used", "expected"),
        [
            (2, {}, True),
            (2, {"repairs": 1}, True),
            (2, {"repairs": 2}, False),
            (2, {"repairs": 2, "is_resumed": True}, False),
            (2, {"is_closed": True}, False),
            (2, {"lane_fixes": 9, "forge_turns": 9}, True),
            (0, {}, False),
            (0, {"is_resumed": True}, True),
            (0, {"is_resumed": True, "repairs": 1}, False),
            (0, {"is_resumed": True, "is_closed": True}, False),
        ],
    )
    def test_whether_a_repair_is_left(self, limit, used, expected):
        assert Allowance(**used).has_repair(Settings(repairs=limit)) is expected

    def test_pull_requests_and_lanes_have_counts_of_their_own(self):
        settings = Settings(repairs=2, swarm={"merge_retries": 1})
        used = [Allowance(repairs=9, forge_turns=number, lane_fixes=number) for number in range(3)]

        assert [one.has_forge_turn(settings) for one in used] == [True, True, False]
        assert [one.has_lane_fix(settings) for one in used] == [True, False, False]
        assert Allowance(is_resumed=True).has_forge_turn(Settings(repairs=0))

    def test_what_each_kind_of_turn_uses_up(self):
        repairs = ("check", "merge", "dispute", "review", "hook", "ci", "timeout")
        expected = dict.fromkeys(repairs, Allowance(repairs=1)) | {"lanes": Allowance(lane_fixes=1)}
        expected |= dict.fromkeys(("conflict", "status", "retry", "user"), Allowance())

        found = {cause: Allowance().after_beginning(turn(cause)) for cause in get_args(Cause)}

        assert found == expected

    @pytest.mark.parametrize(
        ("settings", "chunks", "expected"),
        [
            ({"fleet": "a"}, 0, 20),
            ({"fleet": "a,b,c"}, 0, 28),
            ({"fleet": "a", "repairs": 0}, 0, 12),
            ({"fleet": "a"}, 10, 64),
            ({"swarm": {"fleet": "a,b", "merge_retries": 3}}, 2, 44),
            ({"fleet": "a,b,c", "limits": {"calls": 2}}, 10, 2),
        ],
    )
    def test_the_calls_grow_with_the_run_unless_they_are_set(self, settings, chunks, expected):
        sized = run(**{"fleet": ()} | settings)
        assert evolve(sized, work=Work(planned_chunks=chunks)).max_calls == expected

    @pytest.mark.parametrize(
        ("failure", "called", "expected"),
        [
            (None, True, 1),
            ("other", True, 1),
            ("timeout", True, 1),
            ("interrupted", True, 1),
            ("limit", True, 0),
            ("login", True, 0),
            ("credit", True, 0),
            ("setup", False, 0),
        ],
    )
    def test_a_call_counts_unless_it_reached_no_model(self, failure, called, expected):
        state = run().count_call()
        job = JobResult(
            name="a",
            role="implement",
            engine="a",
            start=BASE,
            started=state.created,
            called=called,
            failure=failure and Failure(kind=failure, detail=""),
        )

        assert state.add_step(job).allowance.calls == expected

    def test_only_a_person_renews_the_calls(self):
        used = allowed(proposing(Proposed()), calls=7)
        work, told = candidate(commit=NEWER), [Instruction(id="1", text="Go on")]
        by_the_user = [
            used.retry(used.config),
            used.renew_calls(),
            used.ask("judge"),
            used.after_comments(["1"], [], told),
        ]
        by_itself = [
            used.begin_turn(turn("conflict")),
            used.offer(work, "agent").revise(work, (), ""),
            used.stop(held("checkout")).enter("landing"),
            used.take_feedback(FEEDBACK.feedback),
        ]

        assert [one.allowance.calls for one in by_the_user + by_itself] == [0] * 4 + [7] * 4

    def test_only_a_turn_that_changes_the_work_uses_one_of_a_pull_requests(self):
        begun = proposing(Proposed()).take_feedback(FEEDBACK.feedback).begin_turn(turn("ci"))
        same, fixed = (
            begun.end_turn(candidate(), changed=changed, revises=changed)
            for changed in (False, True)
        )
        talked = fixed.after_comments(["1"], [], [])
        asked = fixed.after_comments(["1"], [], [Instruction(id="1", text="More", is_due=True)])

        assert [one.allowance.forge_turns for one in (same, fixed, talked, asked)] == [0, 1, 1, 0]
