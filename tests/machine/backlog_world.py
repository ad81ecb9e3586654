"""A backlog in memory, with the real runs, rules and drivers' tests of prerequisites.

Git is a dictionary: a commit is the set of items whose work it has. An agent gives up unless its
directory has all that its item truly needs, which the plan may not know.
"""

import itertools
from collections import Counter
from datetime import UTC, datetime, timedelta
from random import Random
from types import SimpleNamespace

from cyberined.landing import prerequisites
from cyberined.lifecycle.items import _change_for
from cyberined.model import backlog_policy, gate
from cyberined.model.base import evolve
from cyberined.model.items import ItemState, PlannedItem
from cyberined.model.policy import actions, next_step
from cyberined.model.result import Proposal
from cyberined.model.selection import Selection
from cyberined.model.states import (
    Cancelled,
    Failed,
    Held,
    Landed,
    NoChanges,
    Proposed,
    Question,
    StopError,
    Undone,
    Waiting,
)
from cyberined.model.steps import CheckResult
from cyberined.model.work import Instruction
from cyberined.modes.turns import resumed
from cyberined.planning.order import as_listed, in_order
from tests.pure import runs

_MAX_STEPS = 3000


class BrokenRuleError(Exception):
    def __init__(self, rule, detail):
        super().__init__(f"{rule}: {detail}")
        self.rule = rule


def require(holds, rule, detail):
    if not holds:
        raise BrokenRuleError(rule, detail)


def _finish(coroutine):
    """Run a coroutine that never has to wait."""
    try:
        coroutine.send(None)
    except StopIteration as end:
        return end.value
    raise AssertionError("it waits")


class World:
    def __init__(self, seed, monkeypatch, *, is_gentle=False):
        """In a gentle world only the plan errs: agents do what they can, and nobody interferes."""
        self.random = random = Random(seed)
        self.is_gentle, self._serial = is_gentle, itertools.count(1)
        self.names = list("abcdefgh"[: random.randint(3, 8)])
        self.truly_needs = {
            name: {one for one in self.names[:at] if random.random() < 0.35}
            for at, name in enumerate(self.names)
        }
        self.hopeless = {one for one in self.names if not is_gentle and random.random() < 0.1}
        self.settings = {} if is_gentle else random.choice(
            [{}, {}, {"land": "never"}, {"pull_request": True}]
        )  # fmt: skip
        self.runs, self.items, self.target, self.has_budget = {}, (), [], True
        self.commits, self.saw = {runs.BASE: frozenset()}, {}
        """The items that each commit has, and by version, the unlanded ones that its agent saw."""
        self.starts, self.turned_down, self.story = Counter(), set(), []
        self._sent_back = {}
        self._stand_in_for_git(monkeypatch)
        self.give(self.names)

    def _stand_in_for_git(self, monkeypatch):
        async def runs_named(repo, ids):
            return {one: self.runs[one] for one in ids if one in self.runs}

        async def on_target(repo, some, tip):
            return {run.id for run in some if self.is_done(run)}

        async def replayed(ctx, old_base, version, base):
            if not self.is_gentle and self.random.random() < 0.05:
                return None
            return self._commit(self.commits[base] | self.commits[version] - self.commits[old_base])

        async def resolve(ref):
            return runs.BASE

        self._repo = SimpleNamespace(store=SimpleNamespace(resolve=resolve))
        monkeypatch.setattr(prerequisites, "runs_named", runs_named)
        monkeypatch.setattr(prerequisites, "on_target", on_target)
        monkeypatch.setattr(prerequisites, "_replayed", replayed)

    def _commit(self, names):
        self.commits[oid := f"{next(self._serial):040x}"] = frozenset(names)
        return oid

    def _now(self):
        return datetime(2030, 1, 1, tzinfo=UTC) + timedelta(seconds=next(self._serial))

    def _ask(self, function, run, *arguments, **options):
        ctx = SimpleNamespace(run=run, repo=self._repo, config=run.config)
        return _finish(function(ctx, *arguments, **options))

    def put(self, run, event):
        self.runs[run.id] = evolve(run, updated=self._now())
        facts = run.status.model_dump(exclude_defaults=True)
        self.story.append(f"{run.id} {event} -> {run.status.kind} {facts}, after {run.lands_after}")

    def is_done(self, run):
        is_landed = isinstance(run.status, Landed) and run.id in self.target
        return is_landed or isinstance(run.status, NoChanges)

    # The backlog

    def give(self, names):
        """Take in a version of the file, and plan it afresh."""
        config = evolve(runs.run(candidates=(), **self.settings).config, starts_at_tip=True)
        for name in self.runs.keys() - names:
            self.put(self.runs[name].cancel_as("withdrawn", is_driven=False), "is withdrawn")
        for name in names:
            if name not in self.runs:
                blank = runs.run(status=Waiting(), candidates=())
                self.put(evolve(blank, id=name, admitted=config, item=ItemState(backlog="t")), "")
                continue
            if self.runs[name].cancel_requested:
                self._drive(self.runs[name])
            if change := _change_for(self.runs[name], config):
                self.put(change(self.runs[name]), "is given again")
        self.items = self._plan(names)
        self.story.append(f"plan: {[(one.id, one.after, one.follows) for one in self.items]}")

    def _plan(self, names):
        random = self.random
        items = {one: PlannedItem(id=one, title=one, number=n) for n, one in enumerate(names, 1)}
        if random.random() < 0.2:
            return as_listed(list(items.values()))
        missed, believed = random.choice([0, 0.3, 1]), list(names)
        if random.random() < 0.4:  # it has them the wrong way round
            random.shuffle(believed)
        for at, name in enumerate(believed):
            known = [one for one in believed[:at] if one in self.truly_needs[name]]
            after = tuple(one for one in known if random.random() >= missed)
            apart = tuple(o for o in believed[:at] if o not in after and random.random() < 0.2)
            items[name] = evolve(items[name], after=after, follows=apart)
        return in_order(list(items.values()))

    def facts(self):
        return {
            run.id: backlog_policy.facts_of(run, is_on_target=self.is_done(run))
            for run in self.runs.values()
        }

    def schedule(self):
        """Make moves until there are none, and say whether anything can still happen."""
        for _ in range(4 * len(self.items)):
            decision = backlog_policy.decide(self.items, self.facts(), has_budget=self.has_budget)
            if not decision.moves:
                return decision.is_moving
            # A move is left out if its item is locked, or if the scheduler is killed.
            made = [move for move in decision.moves if self.random.random() < 0.8]
            for move in made or decision.moves:
                self._require_no_waste(move)
                self.put(move.applied_to(self.runs[move.run]), f"is to {move.kind}")
        raise BrokenRuleError("fixed point", f"it still decides on {decision.moves}")

    def _require_no_waste(self, move):
        run = self.runs[move.run]
        if move.kind == "start again":
            require(not run.delivery.proposal, "pull request", f"{run.id} leaves its own behind")
        if move.is_for_lost_work:
            is_there = all(self.is_done(self.runs[one]) for one in run.lands_after)
            require(not is_there, "waste", f"{run.id} starts again, though all below it has landed")

    def step(self):
        """Let the scheduler or one driver act. Say whether the backlog is still moving."""
        active = [run for run in self.runs.values() if run.active]
        if active and self.random.random() < 0.6:
            self._drive(self.random.choice(active))
            return True
        is_moving, listed = self.schedule(), {one.id for one in self.items}
        active = {run.id for run in self.runs.values() if run.active}
        require(is_moving == bool(active & listed), "stall", f"moving: {is_moving}, {active}")
        return bool(active)

    def settle(self):
        for _ in range(_MAX_STEPS):
            if not self.step():
                return
        raise BrokenRuleError("loop", "the backlog never comes to rest")

    # An item's driver

    def _drive(self, run):
        try:
            if run.cancel_requested:
                raise StopError(Cancelled())
            if run.item.needs is None:
                raise StopError(Waiting())
            step = "start" if run.config.starts_at_tip else next_step(run)
            self.put(getattr(self, f"_{step}")(run), f"takes the step {step}")
        except StopError as error:
            self.put(run.stop(error.stop), "stops")

    def _start(self, run):
        try:
            tip = self._commit(self.target)
            base, below = self._ask(prerequisites.with_prerequisites, run, tip)
        except StopError as error:
            # The scheduler may have decided on facts that have changed since, but not twice alike.
            others = [one for one in self.runs.values() if one.id != run.id]
            state = (error.stop, [*self.target], [one.updated for one in others])
            require(self._sent_back.get(run.id) != state, "loop", f"{run.id} is sent back again")
            self._sent_back[run.id] = state
            raise
        self.starts[run.id] += 1
        return run.start_on(base, self._now(), below).enter("working")

    def _work(self, run):
        has, luck = self.commits[run.config.base], 1 if self.is_gentle else self.random.random()
        if not self.has_budget:
            raise StopError(Waiting(cause="budget"))
        if run.id in self.hopeless or not self.truly_needs[run.id] <= has:
            raise StopError(Failed(cause="no-candidate"))
        if luck < 0.1:
            raise StopError(Question(asker="a", text="?") if luck < 0.06 else Failed(cause="error"))
        version = self._commit(has | {run.id})
        self.saw[version] = {one.run for one in run.item.stands_on}
        return runs.candidate(commit=version)

    def _select(self, run):
        work = self._work(run)
        chosen = Selection(work.commit, "check", "it is the only one", "a", "a")
        run = run.start_contest(runs.run().work.contest)
        return evolve(run, work=run.work.with_candidate(work)).decide(chosen)

    def _turn(self, run):
        return run.end_turn(self._work(run), changed=True, revises=True)

    def _revise(self, run):
        return run.revise(run.work.named("a"), (), "it had a further turn")

    def _review(self, run):
        if not run.is_review_due:
            return run.enter("landing")
        verdicts = ["approve"] * 3 + ["risk"] + ([] if self.is_gentle else ["reject"])
        return run.add_review(runs.REVIEWS[self.random.choice(verdicts)])

    def _repair(self, run):
        return run.begin_turn(runs.turn("review"))

    def _deliver(self, run):
        if reason := gate.objection_to_result(run):
            return run.stop(reason)
        if run.proposes:
            return self._propose(run)
        # The gate must hold by itself, as a batch asks nothing else.
        if self.random.random() < 0.7 and (
            waiting := self._ask(prerequisites.wait_for_prerequisites, run, is_ready=True)
        ):
            return run.stop(waiting)
        landed = self._ask(prerequisites.landed_prerequisites, run, [run])
        check = CheckResult(
            name="check", commit=runs.LANDING, tree=runs.TREE, command="true", status="passed"
        )
        evidence = gate.Evidence(runs.TREE, run.decided.version, check, landed=landed)
        if reason := gate.objection(run, evidence):
            return run.stop(reason)
        below = self.saw[run.decided.version] if run.item.needs else ()
        lacking = [one for one in below if not self.is_done(self.runs[one])]
        require(not lacking, "order", f"{run.id} is delivered without {lacking}")
        if not self.is_gentle and self.random.random() < 0.12:
            return run.stop(Held(cause=self.random.choice(["conflict", "check", "checkout"])))
        return self.land(run)

    def _propose(self, run):
        """Open a pull request once all below have one, as `stacks.base_for` has it."""
        if run.delivery.proposal:
            return run.stop(Proposed())
        below = [self.runs[one] for one in self._unlanded_below(run)]
        if unproposed := tuple(one.id for one in below if not one.delivery.proposal):
            return run.stop(Waiting(cause="proposal", on=unproposed))
        proposal = Proposal(remote="origin", number=1, head_remote="origin", accepted=run.doubts)
        return run.propose("url", proposal).stop(Proposed())

    def _unlanded_below(self, run):
        return [one for one in run.stacked_on if not self.is_done(self.runs[one])]

    def land(self, run):
        require(run.id not in self.turned_down, "turned down", f"{run.id} lands")
        require(run.id not in self.target, "twice", f"{run.id} lands again")
        self.target.append(run.id)
        return run.stop(Landed(commit=runs.LANDING))

    # The user

    def current(self, name):
        run = self.runs[name]
        return run.drop({run.landed}) if run.landed and not self.is_done(run) else run

    def verbs(self, name):
        run = self.runs[name] if self.runs[name].undone else self.current(name)
        verbs = {action.verb for action in actions(run)} - {"pick", "judge", "synthesize"}
        verbs -= {"tell"} if run.landed else set()  # that starts a run outside the backlog
        verbs -= {"land"} if run.active else set()
        may_merge = isinstance(run.status, Proposed) and not self._unlanded_below(run)
        return sorted(verbs | ({"merge"} if may_merge else set()))

    def command(self, verb, name):
        run = self.current(name)
        self.turned_down.discard(name)
        self._sent_back.pop(name, None)
        if verb == "land":
            run = run.retry(run.config).consent(run.doubts, force=False, take=None, message=None)
        elif verb == "tell":
            run = run.begin_turn(runs.turn("user")) if run.result else run
            run = run.retry(run.config).instruct([Instruction(id="1", text="More")])
        elif verb == "resume":
            run = resumed(run, run.config)
        elif verb == "merge":
            run = self.land(run)
        elif verb == "cancel":
            self.turned_down.add(name)
            run = run.request_cancellation()
        else:
            self.turned_down.add(name)
            self.target.remove(name)
            run = run.stop(Undone(commit=run.landed, revert=runs.REVERT))
        self.put(run, f"gets `{verb}`")

    def interfere(self):
        random, luck = self.random, self.random.random()
        if luck < 0.12:
            ticked = set(self.target) if random.random() < 0.5 else set()
            self.give(
                [one for one in self.names if one not in ticked and random.random() < 0.9] or ["a"]
            )
        elif luck < 0.16 and self.target:
            self.story.append(f"a reset drops {self.target.pop()}")
        elif luck < 0.2:
            self.has_budget = not self.has_budget
        elif verbs := self.verbs(name := random.choice(self.items).id):
            self.command(random.choice(verbs), name)
