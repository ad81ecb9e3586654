"""Random agents, target moves and commands against the real driver. Each seed is one story.

`CYBERINE_TEST_SEEDS=500` plays more of them. A failure prints its seed's story.
"""

import os
import warnings
from collections import Counter
from dataclasses import replace
from functools import wraps
from itertools import filterfalse

import pytest

from cyberined.api import commands
from cyberined.landing import delivery
from cyberined.model import gate, policy
from cyberined.model.base import evolve
from cyberined.model.evidence import SuiteResults
from cyberined.model.result import Result
from cyberined.model.run import Run
from cyberined.model.selection import Candidate
from cyberined.runs import steps
from tests.machine.audit import BrokenRuleError
from tests.machine.user import has_two_runs, play
from tests.machine.world import ODDS

pytestmark = pytest.mark.timeout(900)  # each test plays many stories
SEEDS = (*range(52), 74)
"""The last one has a batch, unless its two runs happen to interleave in another way."""
MUST_HAPPEN = {
    *(f"{role}: {act}" for role in ("implement", "review", "mediate") for act in ODDS[role]),
    *("fix: good", "judge: chooses"),
    *(f"command: {verb}" for verb in commands.COMMANDS),
    *("stale command", "command that is not offered", "cancel during a job", "interruption"),
    *(f"move: {how}" for how in ("clean", "conflicting", "breaking", "reset")),
    *("move during a job", "move during a check or a landing", "lost race"),
    *(f"landing on {grounds}" for grounds in ("approval", "a risk", "consent", "a pick")),
    *(f"landing of {work}" for work in ("a resolution", "a fix", "a swarm")),
    *("forced landing", "revert", "land during a review"),
    *(f"stop: {stop}" for stop in ("question", "ready", "dropped", "failed allowance")),
    *(f"stop: held {cause}" for cause in ("doubts", "check", "conflict", "base-dropped")),
}


@pytest.mark.long
def test_the_rules_hold_in_stories_in_which_everything_happens(tmp_path, programs):
    events = Counter()
    for seed in SEEDS:
        found = play(seed, tmp_path / str(seed), programs)
        if not has_two_runs(seed):
            events += found

    assert MUST_HAPPEN - set(events) == set()


def test_the_rules_hold_when_active_runs_are_told_more(tmp_path, programs):
    seeds = (208, 209, 233, 236, 238, 243)

    events = sum((play(seed, tmp_path / str(seed), programs) for seed in seeds), Counter())

    assert {"tell during: implement", "landing of steered work"} <= set(events)


if more_seeds := sorted(set(range(int(os.environ.get("CYBERINE_TEST_SEEDS", 0)))) - set(SEEDS)):

    @pytest.mark.parametrize("seed", more_seeds)
    def test_the_rules_hold(tmp_path, programs, seed):
        play(seed, tmp_path, programs)


def changing_new_versions(change):
    """Make a patch after which `change(old, new, work)` gives each new version of a result."""

    @wraps(change)
    def patch(monkeypatch):
        real = Result.next_version

        def next_version(old, work, *rest):
            return change(old, real(old, work, *rest), work)

        monkeypatch.setattr(Result, "next_version", next_version)

    return patch


@changing_new_versions
def a_new_version_keeps_the_consent(old, new, work):
    return evolve(new, is_consented=old.is_consented)


@changing_new_versions
def a_new_version_stays_forced(old, new, work):
    return evolve(new, is_forced=old.is_forced)


@changing_new_versions
def a_resolution_keeps_the_review(old, new, work):
    return evolve(new, review=old.review) if work.conflict else new


@changing_new_versions
def a_rejection_is_forgotten(old, new, work):
    return evolve(new, doubts=tuple(one for one in new.doubts if one.kind != "reject"))


def lost_tests_go_unnoticed(monkeypatch):
    monkeypatch.setattr(SuiteResults, "missing_since", lambda results, start: [])


def an_agent_that_gives_up_leaves_no_doubt(monkeypatch):
    monkeypatch.setattr(Candidate, "all_doubts", lambda work: work.doubts)


def the_gate_ignores_a_failed_check(monkeypatch):
    def objection(run, evidence, batch):
        check = evidence.check and evolve(evidence.check, status="passed")
        return gate.objection(run, replace(evidence, check=check), batch)

    monkeypatch.setattr(delivery, "objection", objection)


def the_allowance_is_not_enforced(monkeypatch):
    monkeypatch.setattr(steps, "_with_one_more_call", Run.count_call)


def a_stale_version_is_accepted(monkeypatch):
    monkeypatch.setattr(commands.Command, "_require_version", lambda command, run: None)


def commands_have_a_list_of_their_own(monkeypatch):
    def actions(run, *, is_stalled):
        offered = policy.actions(run, is_stalled=is_stalled)
        return [one for one in offered if not (run.held and one.verb == "tell")]

    monkeypatch.setattr(commands, "actions", actions)


REMOVALS = [
    # The patch, the rule that the machine has to report, and a seed that is known to show it.
    (a_new_version_keeps_the_consent, "review", 1),
    (a_new_version_stays_forced, "check", 31),
    (a_resolution_keeps_the_review, "review", 5),
    (a_rejection_is_forgotten, "review", 193),
    (lost_tests_go_unnoticed, "tests", 1),
    (an_agent_that_gives_up_leaves_no_doubt, "status", 167),
    (the_gate_ignores_a_failed_check, "check", 2),
    (the_allowance_is_not_enforced, "allowance", 3),
    (a_stale_version_is_accepted, "refusal", 0),
    (commands_have_a_list_of_their_own, "actions", 1),
]


@pytest.mark.parametrize(("remove", "rule", "known"), REMOVALS)
def test_a_rule_that_is_taken_out_is_missed(tmp_path, programs, monkeypatch, remove, rule, known):
    remove(monkeypatch)
    # A change to the product may change a seed's story, so the others are tried too.
    for seed in dict.fromkeys([known, *filterfalse(has_two_runs, range(500))]):
        try:
            play(seed, tmp_path / str(seed), programs)
        except BrokenRuleError as error:
            if error.rule == rule:
                if seed != known:
                    warnings.warn(f"put seed {seed} in place of {known}", stacklevel=1)
                return
    pytest.fail(f"no seed broke the rule '{rule}'")
