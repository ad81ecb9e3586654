"""Runs in given states, made with no repository."""

from cyberined.model.doubts import Doubt, Review
from cyberined.model.result import Choice, Delivery, Result
from cyberined.model.run import Run
from cyberined.model.run_config import RunConfig
from cyberined.model.selection import Candidate, Contest
from cyberined.model.settings import Settings
from cyberined.model.states import Active
from cyberined.model.steps import Prompt
from cyberined.model.work import Turn, Work

BASE, VERSION, NEWER, TREE, OTHER_TREE, LANDING, REVERT = (digit * 40 for digit in "1234567")
LANDS = Active(stage="landing")
REVIEWS = {
    "approve": Review(engine="critic", verdict="approve", text="Fine."),
    "risk": Review(engine="critic", verdict="risk", text="It is slow."),
    "reject": Review(engine="critic", verdict="reject", text="It loses data."),
    "failed": Review(engine="critic", verdict="risk", text="exit 1", error="failed"),
    "unreadable": Review(engine="critic", verdict="risk", text="Hm.", error="unreadable"),
}


def doubt(kind, **fields):
    return Doubt(**{"kind": kind, "detail": f"a doubt of the kind {kind}"} | fields)


def candidate(name="a", **fields):
    usual = {"name": name, "engine": name, "commit": VERSION, "check": "passed"}
    return Candidate(**usual | fields)


def turn(cause, name="a"):
    return Turn(name=name, cause=cause, evidence=Prompt(text=""))


def result(*reviews, **fields):
    """A result that has had the named reviews, in that order."""
    choice = Choice(winner="a", decided_by="check", explanation="it is the only one")
    made = Result(version=VERSION, commit=VERSION, author="a", choice=choice, **fields)
    for name in reviews:
        made = made.with_review(REVIEWS[name])
    return made


def run(result=None, status=LANDS, *, candidates=None, turn=None, delivery=None, **settings):
    """A run of the given candidates, by default one that passes. `settings` replace the usual."""
    candidates = (candidate(),) if candidates is None else candidates
    fleet = tuple(one.name for one in candidates)
    settings = Settings(**{"fleet": fleet or ("a",), "check": "make test"} | settings)
    contest = Contest(start=BASE, fleet=settings.fleet) if fleet else None
    return Run(
        id="r",
        title="Do the task",
        request=BASE,
        request_ref="refs/cyberine/requests/r",
        owner="here",
        admitted=RunConfig(base=BASE, start=BASE, target="main", settings=settings),
        status=status,
        work=Work(contest=contest, candidates=candidates, turn=turn),
        result=result,
        delivery=delivery or Delivery(),
    )
