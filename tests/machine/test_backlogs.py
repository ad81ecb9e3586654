"""Random backlogs, plans, agents and users, against the promises that a backlog makes."""

import pytest

from cyberined.model import backlog_policy, gate
from cyberined.model.backlog_policy import tally
from cyberined.model.base import evolve
from cyberined.model.run import Run
from tests.machine.backlog_world import BrokenRuleError, World, require

SEEDS = 300


def play(seed, monkeypatch):
    world = World(seed, monkeypatch, is_gentle=seed % 3 == 0)
    try:
        if world.is_gentle:
            accept_all(world)
            require(set(world.target) == set(world.names), "results", f"only {world.target} land")
            return
        for _ in range(world.random.randint(3, 25)):
            for _ in range(world.random.randint(0, 12)):
                world.step()
            if world.random.random() < 0.4:
                rest(world)
            world.interfere()
        world.has_budget = True
        turn_down_all(world)
    except BrokenRuleError as error:
        error.add_note("\n".join([f"seed {seed}: {world.truly_needs}", *world.story[-60:]]))
        raise


def rest(world):
    """Let the backlog come to rest. Each item that then waits must wait for the user."""
    before = world.starts.copy()
    world.settle()
    for name, starts in (world.starts - before).items():
        require(starts <= len(world.names), "retries", f"{name} has started {starts} times")
    facts, listed = world.facts(), {one.id for one in world.items}

    def is_up_to_the_user(name, seen=()):
        if not (waits := facts[name].waits):
            return facts[name].position == "resting" and bool(world.verbs(name))
        if waits.cause == "budget":
            return not world.has_budget
        if waits.cause == "blocked":
            return "resume" in world.verbs(name)
        others = (one for one in waits.on if one in listed and one not in seen)
        return any(is_up_to_the_user(one, (*seen, name)) for one in others)

    for name in (one for one in listed if facts[one].waits):
        require(is_up_to_the_user(name), "stall", f"{name} waits for ever: {facts[name].waits}")
    return tally(world.items, facts)


def accept_all(world):
    rest(world)
    while held := [run.id for run in world.runs.values() if run.held]:
        world.command("land", world.random.choice(held))
        rest(world)


def turn_down_all(world):
    """Whatever the user does not want, the backlog must be able to end."""
    for _ in range(10 * len(world.names)):
        counts, facts = rest(world), world.facts()
        if not (counts.undecided or counts.waiting):
            return
        require(counts.decision, "stall", f"no decision is named: {counts}")
        blocked = [
            one.id for one in world.items if (w := facts[one.id].waits) and w.cause == "blocked"
        ]
        if "cancel" in world.verbs(counts.decision):
            world.command("cancel", counts.decision)
        else:
            require(blocked, "stall", f"{counts.decision} is turned down, and others still wait")
            world.command("resume", blocked[0])
    raise BrokenRuleError("loop", "the backlog never ends")


def test_no_promise_breaks(monkeypatch):
    for seed in range(SEEDS):
        play(seed, monkeypatch)


def the_gate_ignores_what_a_run_stands_on(monkeypatch):
    objection = gate.objection
    monkeypatch.setattr(
        gate, "objection", lambda run, *more: objection(evolve(run, item=None), *more)
    )


def nothing_starts_again(monkeypatch):
    monkeypatch.setattr(backlog_policy, "shortfall_of", lambda run: None)


def the_files_order_is_forgotten(monkeypatch):
    monkeypatch.setattr(backlog_policy._Pass, "retry_for_reordered", lambda *_: None)


def every_failure_is_tried_again(monkeypatch):
    monkeypatch.setattr(backlog_policy._Pass, "_lacked", lambda self, own, others: list(others))


def lost_work_goes_unnoticed(monkeypatch):
    monkeypatch.setattr(backlog_policy._Pass, "_gone", lambda *_: ())


def work_counts_whatever_it_stands_on(monkeypatch):
    def has_work(self, other):
        return self._is_done(other) or (other in self.open and bool(self.facts[other].work))

    monkeypatch.setattr(backlog_policy._Pass, "_has_work", has_work)


def ticked_items_are_not_read(monkeypatch):
    decide = backlog_policy.decide

    def of_the_plan(items, facts, **options):
        return decide(items, {one.id: facts[one.id] for one in items}, **options)

    monkeypatch.setattr(backlog_policy, "decide", of_the_plan)


def a_cancellation_passes_for_the_backlogs(monkeypatch):
    cancel = Run.request_cancellation

    def as_backlog(run):
        return cancel(run).with_item(lambda item: evolve(item, cancelled_as="backlog"))

    monkeypatch.setattr(Run, "request_cancellation", as_backlog)


@pytest.mark.parametrize(
    ("remove", "rule"),
    [
        (the_gate_ignores_what_a_run_stands_on, "order"),
        (nothing_starts_again, "results"),
        (the_files_order_is_forgotten, "results"),
        (every_failure_is_tried_again, "loop"),
        (lost_work_goes_unnoticed, "stall"),
        (work_counts_whatever_it_stands_on, "loop"),
        (ticked_items_are_not_read, "waste"),
        (a_cancellation_passes_for_the_backlogs, "turned down"),
    ],
)
def test_a_rule_that_is_taken_out_is_missed(monkeypatch, remove, rule):
    remove(monkeypatch)
    for seed in range(SEEDS):
        try:
            play(seed, monkeypatch)
        except BrokenRuleError as error:
            if error.rule == rule:
                return
    pytest.fail(f"no seed broke the rule '{rule}'")
