"""One fault test, from an empty folder to its figures."""

import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from random import Random

from tests.faults.audit import audit, jobs_of, moves
from tests.faults.dispatcher import Dispatcher
from tests.faults.killer import Killer
from tests.faults.scene import Scene, squashes
from tests.faults.user import User

_STEP_SECONDS = 0.25
_SETTLING_SECONDS = 90
_LAST_PROCESS_SECONDS = 6


def run_trial(root, *, seed, kills, sandbox="off", ref_format="files"):
    """The figures, and the violations."""
    began = time.monotonic()
    scene = Scene(root, sandbox=sandbox, ref_format=ref_format)
    user = User(scene, Random(f"user {seed}"))
    dispatcher = Dispatcher(scene, user, Random(f"dispatcher {seed}"))
    killer = Killer(scene, Random(f"killer {seed}"))
    try:
        _storm(user, dispatcher, killer, kills)
        _settle(scene, dispatcher)
        violations = audit(scene, user, dispatcher.modes)
    finally:
        scene.end_processes()
    runs = dispatcher.modes
    jobs = [job for run in runs for job in jobs_of(scene, run)]
    figures = {
        "seconds": round(time.monotonic() - began),
        "kills": killer.kills.total(),
        "victims": dict(killer.kills.most_common()),
        "files truncated": dict(killer.truncations.most_common()),
        "runs": dict(Counter(runs.values())),
        "endings": dict(Counter(scene.state(run)["state"] for run in runs)),
        "jobs recorded": len(jobs),
        "further turns": sum(
            job["outcome"]["turn"] > 1 or job["outcome"]["role"] == "fix" for job in jobs
        ),
        "landings": len(scene.landings()),
        "squashes": sum(map(squashes, scene.landings())),
        "moves of the target": len(moves(scene, user)),
        "commands needed": dict(dispatcher.interventions),
        "user": {"edits": user.edits, "commits": len(user.commits), "pack-refs": user.packs},
    }
    return figures, violations


def _storm(user, dispatcher, killer, kills):
    raging = True

    def kill():
        while raging and killer.kills.total() < kills:
            killer.hunt()

    with ThreadPoolExecutor(1) as thread:
        killing = thread.submit(kill)
        try:
            while not killing.done():
                dispatcher.tend(submitting=True)
                user.act()
                time.sleep(_STEP_SECONDS)
        finally:
            raging = False
        killing.result()


def _settle(scene, dispatcher):
    """Whatever is not over by its deadline is left for the audit to name."""
    deadline = time.monotonic() + _SETTLING_SECONDS
    while dispatcher.open and time.monotonic() < deadline:
        dispatcher.tend(submitting=False)
        time.sleep(_STEP_SECONDS)
    dispatcher.stop_daemons()
    deadline = time.monotonic() + _LAST_PROCESS_SECONDS
    while scene.processes() and time.monotonic() < deadline:
        time.sleep(_STEP_SECONDS)
