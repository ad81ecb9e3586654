"""What must hold for each move of the target, judged by the ledger and the reflog alone."""

from tests.machine.world import BY_THE_USER, problem_in

_VERDICTS = ("approve", "risk", "reject")


class BrokenRuleError(AssertionError):
    def __init__(self, rule, detail):
        super().__init__(f"{rule}: {detail}")
        self.rule = rule


def require(condition, rule, detail):
    if not condition:
        raise BrokenRuleError(rule, detail)


def audit_move(world, number, policy):
    """Judge one entry of the target's reflog by what was written down before it."""
    move = world.reflog()[number]
    if move.message.startswith(BY_THE_USER):
        return
    ledger = [entry for entry in world.ledger if entry.moves <= number]
    old, new = str(move.oid_old), str(move.oid_new)
    checks = {entry.what for entry in ledger if entry.about == str(world.git[new].tree_id)}
    # The user may land on, or revert on, a target whose test was failing already.
    fails_as_before = "failed" in checks and problem_in(world.files(old))
    _, action, mover = move.message.split()
    if action == "undo":
        is_forced = (mover, "forced undo", None) in {entry[1:] for entry in ledger}
        is_checked = "passed" in checks or fails_as_before
        require(is_checked or is_forced, "check", f"the revert of {mover} has passed no check")
        world.events["revert"] += 1
        return
    added = world.files(new).keys() - world.files(old).keys()
    runs = {mover} | {path.split("/")[1] for path in added if path.startswith("work/")}
    world.events["batch"] += len(runs) > 1
    entries = {run: [entry for entry in ledger if entry.run == run] for run in runs}
    of_any = {what for run in runs for what in _said_of(world.stamps(run, new), entries[run])}
    is_checked = "passed" in checks or (fails_as_before and "land" in of_any)
    for run, own in entries.items():
        version = world.stamps(run, new)
        said = _said_of(version, own)
        what = f"{run} landed with {sorted(version)}"
        require(is_checked or "forced" in said, "check", f"{what}, in a tree that has not passed")
        grounds = _grounds(said, own, policy)
        require(grounds, "review", f"{what}, with no review or consent of its own: {said}")
        statuses = [what for what in said if what in ("done", "not done")]
        is_done = statuses[-1:] != ["not done"] or "land" in said
        require(is_done, "status", f"{what}, although its agent has not said that it is done")
        is_wanted = policy != "never" or any(entry.what == "land" for entry in own)
        require(is_wanted, "policy", f"{what}, although nothing was to land by itself")
        for hint in _hints_in_force(own):
            was_heard = any(one.what == f"heard {hint}" and one.about <= version for one in own)
            require(was_heard, "tell", f"{what}, which was made without {hint}")
            was_shown = grounds in ("consent", "a pick") or f"shown {hint}" in said
            require(was_shown, "tell", f"{what}, whose reviewer did not know of {hint}")
            world.events["landing of steered work"] += 1
        world.events.update(["landing", f"landing on {grounds}"])
        world.events["forced landing"] += not is_checked
        world.events["landing of a resolution"] += any("/mediate-" in path for path in version)
        world.events["landing of a fix"] += any("/fix-" in path for path in version)
        world.events["landing of a swarm"] += any("/chunk-" in path for path in version)
    lost = world.tests(old) - world.tests(new)
    is_agreed = of_any & {"land", "forced", "justified"}
    require(is_agreed or not lost, "tests", f"{sorted(lost)} went, and nobody agreed to that")


def _said_of(version, entries):
    """List what was said of a version. A `tell` takes back the user's earlier `land`."""
    said = []
    for entry in entries:
        if entry.what == "tell":
            said = [what for what in said if what not in ("land", "forced")]
        elif entry.about == version:
            said.append(entry.what)
    return said


def _hints_in_force(entries):
    """List what an active run was told since the user last took its work as it was."""
    hints = []
    for entry in entries:
        if entry.what == "land":
            hints = []
        elif entry.what == "tell" and entry.about:
            hints.append(entry.about)
    return hints


def _grounds(said, entries, policy):
    if "land" in said:
        return "consent"
    if "pick" in said:
        return "a pick"
    verdict = next((what for what in reversed(said) if what in _VERDICTS), None)
    if verdict == "approve":
        return "approval"
    decisive = [entry.what for entry in entries if entry.what in ("approve", "reject")]
    if verdict == "risk" and policy == "always" and decisive[-1:] != ["reject"]:
        return "a risk"
    return None
