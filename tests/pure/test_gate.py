"""Whether a tree may reach the target: the gate, as tables."""

from dataclasses import replace
from typing import get_args

import pytest

from cyberined.model.base import evolve
from cyberined.model.doubts import DoubtKind
from cyberined.model.gate import Evidence, objection
from cyberined.model.result import Delivery, Proposal, Revision
from cyberined.model.states import Ready
from cyberined.model.steps import CheckResult
from cyberined.model.work import Instruction
from tests.pure.runs import (
    LANDING,
    NEWER,
    OTHER_TREE,
    REVIEWS,
    TREE,
    VERSION,
    candidate,
    doubt,
    result,
    run,
    turn,
)

POLICIES = ("verified", "always", "never")


def check(status="passed", tree=TREE, **fields):
    return CheckResult(
        name="check", commit=LANDING, tree=tree, command="make test", status=status, **fields
    )


def evidence(**fields):
    return replace(Evidence(TREE, VERSION, check()), **fields)


def answer(run, found=None, batch=()):
    """The gate's answer in one word: `goes`, `ready`, or the cause of a hold."""
    reason = objection(run, found or evidence(version=run.decided.version), batch)
    return "goes" if reason is None else "ready" if isinstance(reason, Ready) else reason.cause


def answers(result, **settings):
    """The answers under `verified`, `always` and `never`."""
    return " ".join(answer(run(result, land=policy, **settings)) for policy in POLICIES)


def landed_by_hand(run, *, force=False):
    return run.consent(run.doubts, force=force, take=None, message=None)


def changed_by_an_agent(run, review=None, doubts=()):
    work = candidate(commit=NEWER)
    run = run.offer(work, "agent").revise(work, doubts, "it had a further turn")
    return run.add_review(REVIEWS[review]) if review else run


def with_pull_request(result, accepted=None, **settings):
    """A run that proposes. With `accepted`, its pull request is open."""
    proposal = Proposal(remote="origin", number=1, head_remote="origin", accepted=accepted or ())
    delivery = Delivery(proposal=None if accepted is None else proposal)
    return run(result, delivery=delivery, pull_request=True, **settings)


class TestDoubts:
    UNDER_EACH_POLICY = (
        # The kind, and the answers under `verified`, `always` and `never`.
        ("risk", "doubts goes ready"),
        ("unreviewed", "doubts goes ready"),
        ("unfinished", "doubts goes ready"),
        ("empty-chunk", "doubts goes ready"),
        ("left-out", "doubts goes ready"),
        ("large", "doubts goes ready"),
        ("disputed", "doubts goes ready"),
        ("ignored", "doubts doubts ready"),
        ("secret", "doubts doubts ready"),
        ("edited", "doubts doubts ready"),
        ("unsettled", "doubts doubts ready"),
        ("guarded", "doubts doubts ready"),
        ("protected", "doubts doubts ready"),
        ("flaky", "doubts doubts ready"),
        ("failing-tests", "doubts doubts ready"),
        ("reject", "doubts doubts doubts"),
        ("blocked", "doubts doubts doubts"),
    )

    def test_each_kind_has_a_row(self):
        assert sorted(kind for kind, _ in self.UNDER_EACH_POLICY) == sorted(get_args(DoubtKind))

    @pytest.mark.parametrize(("kind", "expected"), UNDER_EACH_POLICY)
    def test_what_it_holds_and_that_land_accepts_it(self, kind, expected):
        doubts = (doubt(kind),)
        reviewed = evolve(result("approve"), doubts=doubts)

        assert answers(reviewed) == expected
        assert answers(result(doubts=doubts), review=False) == expected
        assert answers(result(doubts=doubts, is_picked=True)) == expected
        assert objection(run(reviewed), evidence()).doubts == doubts
        for policy in POLICIES:
            assert answer(landed_by_hand(run(reviewed, land=policy))) == "goes"

    def test_a_lesser_one_does_not_hide_a_grave_one(self):
        doubts = (doubt("large"), doubt("secret"))

        assert answers(result("approve", doubts=doubts)) == "doubts doubts ready"

    def test_a_review_that_finds_edits_to_tests_justified_lifts_that_doubt_alone(self):
        review = evolve(REVIEWS["approve"], tests_justified=True)
        guarded, protected = doubt("guarded"), doubt("protected")

        assert answers(result(doubts=(guarded,)).with_review(review)) == "goes goes ready"
        assert answer(run(result(doubts=(guarded, protected)).with_review(review))) == "doubts"

    def test_an_author_that_gave_up_is_held_without_a_review(self):
        blocked = (candidate(stopped="blocked", unfinished="no database"),)

        found = answers(result(doubts=(doubt("blocked"),)), candidates=blocked)

        assert found == "doubts doubts doubts"


class TestReviews:
    @pytest.mark.parametrize(
        ("reviews", "expected"),
        [
            # The reviews of successive versions, and the answers under each policy.
            ("none", "unreviewed unreviewed unreviewed"),
            ("approve", "goes goes ready"),
            ("risk", "doubts goes ready"),
            ("reject", "doubts doubts doubts"),
            ("failed", "doubts doubts ready"),
            ("unreadable", "doubts doubts ready"),
            ("approve none", "unreviewed unreviewed unreviewed"),
            ("approve reject", "doubts doubts doubts"),
            ("approve failed", "doubts doubts ready"),
            ("risk approve", "goes goes ready"),
            ("reject approve", "goes goes ready"),
            ("reject risk", "doubts doubts doubts"),
            ("reject failed", "doubts doubts doubts"),
            ("reject unreadable", "doubts doubts doubts"),
            ("reject none risk", "doubts doubts doubts"),
            ("reject risk risk", "doubts doubts doubts"),
            ("reject approve risk", "doubts goes ready"),
        ],
    )
    def test_each_version_needs_its_own_and_a_rejection_stands(self, reviews, expected):
        first, *later = (None if name == "none" else name for name in reviews.split())
        found = []
        for policy in POLICIES:
            latest = run(result(*filter(None, [first])), land=policy)
            for review in later:
                latest = changed_by_an_agent(latest, review)
            found.append(answer(latest))

        assert " ".join(found) == expected

    def test_a_pick_stands_in_for_the_review_of_that_version_only(self):
        picked = result(is_picked=True)

        assert answers(picked) == "goes goes ready"
        assert answer(changed_by_an_agent(run(picked))) == "unreviewed"

    @pytest.mark.parametrize(("review", "expected"), [("approve", "goes"), ("reject", "doubts")])
    def test_a_merge_that_git_made_keeps_the_review(self, review, expected):
        work = candidate("merged", commit=NEWER)

        assert answer(run(result(review)).offer(work, "git").revise(work, (), "")) == expected

    @pytest.mark.parametrize("consent", [False, True])
    def test_nothing_goes_while_the_result_is_being_changed(self, consent):
        approved = result("approve", is_consented=consent)
        revised = evolve(approved, revision=Revision(name="a", previous=None))

        assert answer(run(revised)) == answer(run(approved, turn=turn("conflict"))) == "unreviewed"


@pytest.mark.parametrize("policy", POLICIES)
class TestConsent:
    @pytest.mark.parametrize("review", [None, *REVIEWS])
    def test_land_takes_the_version_as_it_is(self, policy, review):
        assert answer(landed_by_hand(run(result(*filter(None, [review])), land=policy))) == "goes"

    @pytest.mark.parametrize("force", [False, True])
    @pytest.mark.parametrize(
        ("review", "expected"),
        [
            (None, "unreviewed"),
            ("approve", "goes"),
            ("risk", "doubts"),
            ("reject", "doubts"),
            ("failed", "doubts"),
            ("unreadable", "doubts"),
        ],
    )
    def test_a_later_version_needs_an_approval(self, policy, force, review, expected):
        consented = landed_by_hand(run(result("risk"), land=policy), force=force)

        later = changed_by_an_agent(consented, review)

        assert (answer(later), later.decided.is_forced) == (expected, False)

    @pytest.mark.parametrize(
        ("kind", "expected"),
        [("left-out", "goes"), ("ignored", "goes"), ("guarded", "doubts"), ("flaky", "doubts")],
    )
    def test_only_accepted_doubts_about_the_job_carry_over(self, policy, kind, expected):
        doubts = (doubt(kind),)
        consented = landed_by_hand(run(result("approve", doubts=doubts), land=policy))

        assert answer(changed_by_an_agent(consented, "approve", doubts)) == expected

    def test_a_later_job_with_a_doubt_of_the_same_kind_is_held(self, policy):
        consented = landed_by_hand(run(result("approve", doubts=(doubt("secret"),)), land=policy))
        another = doubt("secret", detail="another secret")

        assert answer(changed_by_an_agent(consented, "approve", (another,))) == "doubts"

    def test_tell_takes_it_back(self, policy):
        consented = landed_by_hand(run(result("reject"), land=policy), force=True)

        told = consented.instruct([Instruction(id="1", text="Go on")])

        assert (answer(told), told.decided.is_forced) == ("doubts", False)


class TestEvidence:
    FAILS = evidence(check=check("failed"))

    @pytest.mark.parametrize(
        ("found", "expected"),
        [
            (evidence(), "goes"),
            (evidence(check=check("known-failures")), "goes"),
            (evidence(check=None), "unchecked"),
            (evidence(check=check(tree=OTHER_TREE)), "unchecked"),
            (evidence(check=check(files=("tests/test_one.py",))), "unchecked"),
            (evidence(check=check("failed")), "check"),
            (evidence(check=check("timeout")), "check"),
            (evidence(check=check("not-found")), "check"),
            (evidence(check=check("setup-failed")), "check"),
            (evidence(check=check("no-tests")), "check"),
            (evidence(version=NEWER), "unreviewed"),
            (evidence(version=NEWER, is_forced=True), "unreviewed"),
            (evidence(doubts=(doubt("guarded"),)), "doubts-on-merge"),
            (evidence(doubts=(doubt("flaky"),)), "doubts-on-merge"),
            (evidence(doubts=(doubt("failing-tests"),)), "doubts-on-merge"),
            (evidence(doubts=(doubt("unsettled"),)), "doubts-on-merge"),
            (evidence(check=None, is_forced=True), "goes"),
        ],
    )
    def test_every_route_needs_the_same(self, found, expected):
        approved = result("approve")
        routes = {
            "by itself": run(approved),
            "--land": run(approved, land="always"),
            "land": landed_by_hand(run(approved, land="never")),
            "pick": run(result(is_picked=True)),
            "a new pull request": with_pull_request(approved),
            "an open pull request": with_pull_request(approved, ()),
        }

        found = {name: answer(one, found) for name, one in routes.items()}

        assert found == dict.fromkeys(routes, expected)

    def test_a_hold_for_the_check_says_how_it_failed(self):
        found = evidence(check=check("failed", exit_code=2, output="no such table"))

        summary = objection(run(result("approve")), found).check

        assert (summary.exit_code, summary.tail) == (2, "no such table")

    def test_without_a_check_of_the_users_only_land_or_always_lands_it(self):
        unchecked = [run(result("approve"), land=policy, check=None) for policy in POLICIES]
        default = run(result("approve"))
        default = default.admit(evolve(default.config, check_is_default=True))

        found = [answer(one, evidence(check=None)) for one in unchecked]

        assert found == ["ready", "goes", "ready"]
        assert answer(landed_by_hand(unchecked[0]), evidence(check=None)) == "goes"
        assert answer(default) == "ready"
        assert answer(landed_by_hand(default), self.FAILS) == "check"

    @pytest.mark.parametrize(
        ("doubts", "expected"), [((), "goes goes ready"), (("secret",), "doubts doubts ready")]
    )
    def test_a_forced_pick_skips_the_check_and_nothing_else(self, doubts, expected):
        picked = result(is_picked=True, is_forced=True, doubts=tuple(map(doubt, doubts)))
        forced = evidence(check=None, is_forced=True)

        assert " ".join(answer(run(picked, land=one), forced) for one in POLICIES) == expected

    @pytest.mark.parametrize(
        ("accepted", "on_merge", "expected"),
        [
            (doubt("guarded", tests=("one", "two")), doubt("guarded", tests=("one",)), "goes"),
            (doubt("guarded", tests=("one",)), doubt("guarded", tests=("one", "two")), "held"),
            (doubt("guarded", paths=("a.py",)), doubt("guarded", paths=("b.py",)), "held"),
            (doubt("guarded", tests=("one",)), doubt("flaky", tests=("one",)), "held"),
            (doubt("unsettled"), doubt("unsettled"), "held"),
        ],
    )
    def test_land_covers_a_doubt_on_the_merge_only_if_the_user_knew_it(
        self, accepted, on_merge, expected
    ):
        consented = landed_by_hand(run(result("approve", doubts=(accepted,))))

        found = answer(consented, evidence(doubts=(on_merge,)))

        assert found == expected.replace("held", "doubts-on-merge")

    def test_a_second_land_accepts_the_doubt_that_held_the_first(self):
        found = evidence(doubts=(doubt("guarded", tests=("one",)),))
        first = landed_by_hand(run(result("approve")))

        assert answer(landed_by_hand(first.stop(objection(first, found))), found) == "goes"

    def test_land_accepts_tests_that_fail_on_the_target_too(self):
        found = evidence(check=check("known-failures"), doubts=(doubt("failing-tests"),))

        assert answer(run(result("approve")), found) == "doubts-on-merge"
        assert answer(landed_by_hand(run(result("approve"))), found) == "goes"

    @pytest.mark.parametrize(
        ("fields", "expected"),
        [
            ({}, "goes"),
            ({"check": None}, "unchecked"),
            ({"check": check(tree=OTHER_TREE)}, "unchecked"),
            ({"check": check("failed")}, "check"),
            ({"doubts": (doubt("unsettled"),)}, "doubts-on-merge"),
            ({"check": None, "is_forced": True}, "goes"),
        ],
    )
    def test_a_revert_needs_its_check_and_no_review(self, fields, expected):
        rejected = run(result("reject"), land="never")

        assert answer(rejected, evidence(version=None, **fields)) == expected


class TestABatch:
    LOST = doubt("guarded", tests=("one",))

    def test_a_lost_test_is_settled_by_the_run_that_was_allowed_to_lose_it(self):
        own, found = run(result("approve")), evidence(doubts=(self.LOST,))
        justified = run(evolve(result("approve"), justified=(self.LOST,)))
        consented = landed_by_hand(run(result("approve", doubts=(self.LOST,))))

        assert answer(own, found, [run(result("approve"))]) == "doubts-on-merge"
        assert answer(own, found, [justified]) == answer(own, found, [consented]) == "goes"

    def test_one_runs_consent_does_not_cover_another(self):
        forced = landed_by_hand(run(result("approve")), force=True)

        assert answer(run(result("reject")), batch=[forced]) == "doubts"
        assert answer(run(result()), batch=[forced]) == "unreviewed"
        assert answer(run(result("approve")), TestEvidence.FAILS, [forced]) == "check"


class TestAPullRequest:
    @pytest.mark.parametrize("policy", POLICIES)
    @pytest.mark.parametrize("kind", get_args(DoubtKind))
    def test_it_opens_with_any_doubt_but_a_secret_and_takes_no_new_one(self, policy, kind):
        doubts = (doubt(kind),)
        doubted = evolve(result("approve"), doubts=doubts)
        unless_secret = "doubts" if kind == "secret" else "goes"

        assert answer(with_pull_request(doubted, land=policy)) == unless_secret
        assert answer(with_pull_request(doubted, doubts, land=policy)) == unless_secret
        assert answer(with_pull_request(doubted, (), land=policy)) == "doubts"

    @pytest.mark.parametrize("accepted", [None, ()])
    def test_each_push_needs_a_review(self, accepted):
        proposed = with_pull_request(result("approve"), accepted)

        assert answer(changed_by_an_agent(proposed)) == "unreviewed"
        assert answer(changed_by_an_agent(proposed, "approve")) == "goes"

    def test_resume_accepts_the_doubts_that_held_a_push(self):
        held = with_pull_request(result("risk"), ())

        assert answer(held.invite_repair(held.doubts)) == "goes"
