"""One fault test, from an empty folder to its figures."""

import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from random import Random

from cyberined.model.names import RUNS
from tests.faults.audit import audit, jobs_of, moves
from tests.faults.dispatcher import Dispatcher
from tests.faults.killer import Killer
from tests.faults.scene import Scene, squashes
from tests.faults.upstream import Others
from tests.faults.user import User

_STEP_SECONDS = 0.25
_SETTLING_SECONDS = 90
_LAST_PROCESS_SECONDS = 6


def run_trial(root, *, seed, kills, sandbox="off", ref_format="files", upstream=False):
    """The figures, and the violations."""
    began = time.monotonic()
    scene = Scene(root, sandbox=sandbox, ref_format=ref_format)
    # With an upstream, a commit of the user's own would stop the checkout from following it.
    user, others = User(scene, Random(f"user {seed}"), commits=not upstream), None
    if upstream:
        scene.follow_upstream()
        others = Others(scene, Random(f"others {seed}"))
    dispatcher = Dispatcher(scene, user, Random(f"dispatcher {seed}"))
    killer = Killer(scene, Random(f"killer {seed}"))
    try:
        _storm([user, others] if others else [user], dispatcher, killer, kills)
        if others:
            others.end_outage()
        _settle(scene, dispatcher)
        violations = audit(
            scene, user, others, dispatcher.modes, dispatcher.backlogs, dispatcher.hints
        )
    finally:
        scene.end_processes()
    runs = dispatcher.modes
    items = [item for backlog in dispatcher.backlogs for item in scene.items_of(backlog)]
    jobs = [job for run in (*runs, *dispatcher.backlogs, *items) for job in jobs_of(scene, run)]
    events = "".join(scene.git("log", "--format=%s", RUNS + item) for item in items)
    torn_down = scene.lines("torn-down")
    figures = {
        "seconds": round(time.monotonic() - began),
        "kills": killer.kills.total(),
        "victims": dict(killer.kills.most_common()),
        "files truncated": dict(killer.truncations.most_common()),
        "runs": dict(Counter(runs.values())),
        "endings": dict(Counter(scene.state(run)["state"] for run in runs)),
        "backlogs": len(dispatcher.backlogs),
        "items": dict(Counter(scene.state(item)["state"] for item in items)),
        "starts on unlanded work": events.count(", with the work of "),
        "items started again": events.count("it starts again"),
        "jobs recorded": len(jobs),
        "services started": len(scene.lines("began")),
        "services used": sum(use.endswith(" 1") for use in scene.lines("uses")),
        "teardowns repeated": len(torn_down) - len(set(torn_down)),
        "further turns": sum(
            job["outcome"]["turn"] > 1 or job["outcome"]["role"] == "fix" for job in jobs
        ),
        "tells to active runs": len(dispatcher.hints),
        "mediations": sum(job["outcome"]["role"] == "mediate" for job in jobs),
        "sides dropped": sum(entry.deed == "dropped" for entry in scene.ledger()),
        "landings": len(scene.target.landings()),
        "squashes": sum(map(squashes, scene.target.landings())),
        "moves of the target": len(moves(scene, user)),
        "commands needed": dict(dispatcher.interventions),
        "user": {"edits": user.edits, "commits": len(user.commits), "pack-refs": user.packs},
    }
    if others:
        figures["upstream"] = {"others' pushes": len(others.commits), "outages": others.outages}
    return figures, violations


def _storm(people, dispatcher, killer, kills):
    raging = True

    def kill():
        while raging and killer.kills.total() < kills:
            killer.hunt()

    with ThreadPoolExecutor(1) as thread:
        killing = thread.submit(kill)
        try:
            while not killing.done():
                dispatcher.tend(submitting=True)
                for person in people:
                    person.act()
                time.sleep(_STEP_SECONDS)
        finally:
            raging = False
        killing.result()


def _settle(scene, dispatcher):
    """Whatever is not over once nothing has landed for a while is left for the audit to name."""
    deadline, tip = time.monotonic() + _SETTLING_SECONDS, scene.target.tip()
    while dispatcher.open and time.monotonic() < deadline:
        if tip != (tip := scene.target.tip()):
            deadline = time.monotonic() + _SETTLING_SECONDS
        dispatcher.tend(submitting=False)
        time.sleep(_STEP_SECONDS)
    dispatcher.stop_daemons()
    deadline = time.monotonic() + _LAST_PROCESS_SECONDS
    while scene.processes() and time.monotonic() < deadline:
        time.sleep(_STEP_SECONDS)
