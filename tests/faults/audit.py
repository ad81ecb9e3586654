"""What must hold once the killing is over. Each function yields the violations of one promise."""

import json
import re
from collections import Counter

from tests.faults.scene import is_turned_down, rival_of, squashes


def audit(scene, user, others, runs, backlogs=(), hints=()):
    if others:
        others.catch_up()
        scene.git("fetch", "--quiet")
    items = [item for backlog in backlogs for item in scene.items_of(backlog)]
    found = {
        "lost result": _lost_results(scene, runs),
        "lost item": _lost_items(scene, backlogs),
        "item out of order": _items_out_of_order(scene, items),
        "lost edits": _lost_edits(scene, [*runs, *items]),
        "job run again": _repeated_jobs(scene, runs),
        "answer taken twice": _repeated_answers(scene, [*runs, *backlogs, *items]),
        "tell lost or repeated": _lost_or_repeated_hints(scene, hints),
        "double landing": _double_landings(scene),
        "unchecked tree": _unchecked_trees(scene, user, others),
        "side dropped": _dropped_sides(scene),
        "upstream rewritten": _rewrites(scene, others) if others else (),
        "user's work changed": _changes_to_the_users_work(scene, user),
        "checkout astray": _strays_in_the_checkout(scene, user),
        "process left": (" ".join(process.cmdline()) for process in scene.processes()),
        "teardown skipped": sorted({*scene.lines("began")} - {*scene.lines("torn-down")}),
        "service shared": (use for use in scene.lines("uses") if use.split()[1:] > ["1"]),
        "debris": _debris(scene),
        "crash": _crashes(scene),
    }
    return [f"{promise}: {detail}" for promise, details in found.items() for detail in details]


def moves(scene, user):
    """Each value that the target took, with the reflog's reason."""
    entries = scene.target.git("reflog", "show", "--format=%H %gs", "main").splitlines()
    pairs = [entry.split(" ", 1) for entry in reversed(entries)]
    commits = [commit for commit, _ in pairs]
    return pairs[commits.index(user.first_commit) + 1 if scene.target is scene else 0 :]


def jobs_of(scene, run):
    """The records of the run's jobs, oldest first."""
    ref = f"refs/cyberine/runs/{run}"
    text = scene.execute("git", "grep", "-h", "", ref, "--", "steps").stdout
    records = map(json.loads, re.findall(r"^\{$.*?^\}$", text, re.MULTILINE | re.DOTALL))
    return [record for record in records if record["outcome"]["kind"] == "job"]


def _lost_results(scene, runs):
    landings, history = scene.target.landings(), set(scene.target.git("rev-list", "main").split())
    for run in runs:
        record = scene.state(run)
        if record["state"] != "completed":
            if run in landings or rival_of(run) not in landings:
                yield f"{run} is {record['state']}: {record.get('reason')}"
        elif run not in landings or record["landed"] not in history:
            yield f"{run} is completed, but not on the target: {record['reason']}"
        elif (record["result"] in history) == squashes(run):
            yield f"{run} did not land as the {'squash' if squashes(run) else 'merge'} asked for"
        elif scene.git("diff", record["result"], record["landed"], "--", f"work/{run}"):
            yield f"{run} landed without its result"
        elif scene.verdict(run)["state"] != "completed":
            yield f"{run} has landed, but its verdict does not say so"
        if record.get("result") and not scene.refs(f"refs/cyberine/results/{run}/final"):
            yield f"{run} has a result, but no ref keeps it"


def _lost_items(scene, backlogs):
    landings = scene.target.landings()
    for backlog in backlogs:
        record, items = scene.state(backlog), scene.items_of(backlog)
        if (record["state"], len(items)) != ("completed", 4):
            yield f"{backlog} has {len(items)} items, and has not ended: {record.get('reason')}"
        for item in (one for one in items if not (one in landings or is_turned_down(one))):
            yield f"{item} has not landed: {scene.state(item)['reason']}"


def _items_out_of_order(scene, items):
    """Each item's work lists the items that were in its agent's directory."""
    landings = scene.target.landings()
    for item in items:
        came_by = scene.target.git(
            "log", "--first-parent", "--format=%H", "main", "--", f"work/{item}"
        )
        if is_turned_down(item):
            if scene.target.git("log", "--full-history", "main", "--", f"work/{item}"):
                yield f"{item} was turned down, and the target has its work"
        elif item in landings:
            if came_by.split() != [scene.state(item)["landed"]]:
                yield f"the work of {item} did not come by its own landing alone"
            for other in scene.target.read(f"work/{item}/saw").split():
                if other not in landings[: landings.index(item)]:
                    yield f"{item} landed before, or without, {other}"


def _lost_edits(scene, runs):
    ledger = scene.ledger()
    for run in runs:
        kept = scene.git("log", "-p", f"--glob=refs/cyberine/results/{run}/*", "--", f"work/{run}")
        for entry in ledger:
            edited = entry.run == run and entry.deed in ("began", "finished")
            if edited and f"+{entry.token} {entry.deed}" not in kept:
                yield f"no result of {run} has what {entry.token} ({entry.job}) had {entry.deed}"


def _repeated_jobs(scene, runs):
    calls = [entry for entry in scene.ledger() if entry.deed == "called"]
    finished_calls = set()
    for run in runs:
        finished_keys = set()
        for record in jobs_of(scene, run):
            job = record["outcome"]
            if {record["key"], (record["key"], job["start"])} & finished_keys:
                yield f"{run} has another record of {job['name']} after it had finished"
            if job["failure"] is None:
                # A job that changed nothing runs again if `resume` has moved its run to the tip.
                key = record["key"]
                finished_keys.add(key if job["commit"] else (key, job["start"]))
                finished_calls.add(job["answer"].split()[0])
    finished_jobs = set()
    for call in calls:
        if (call.run, call.job) in finished_jobs and call.role == "implement":
            yield f"{call.run} called {call.job} after it had finished"
        if call.token in finished_calls and call.role == "implement":
            finished_jobs.add((call.run, call.job))


def _repeated_answers(scene, runs):
    for run in runs:
        told = scene.state(run).get("instructions", ())
        if any(one["question"] is None and one["text"] == "The answer" for one in told):
            yield f"{run} was told the answer when it had no question"
    claims = (ref.rpartition("/")[2] for ref in scene.refs("refs/cyberine/claims"))
    yield from (f"an answer started the run {run}" for run in claims if run not in runs)


def _lost_or_repeated_hints(scene, hints):
    """Each hint is for one run. An agent whose turn is for a hint says so."""
    for hint in hints:
        run = hint.split("-")[1]
        if (times := [one["text"] for one in scene.state(run)["instructions"]].count(hint)) != 1:
            yield f"{run} has {hint} {times} times"
        if scene.target.execute("git", "grep", hint, "main", "--", f"work/{run}").returncode:
            yield f"{hint} has not reached the target"
        jobs = (record["outcome"] for record in jobs_of(scene, run))
        turns = Counter(job["name"] for job in jobs if f"a turn for {hint}" in job["answer"])
        yield from (f"{name} had {n} turns for {hint}" for name, n in turns.items() if n > 1)


def _double_landings(scene):
    for run, times in Counter(scene.target.landings()).items():
        if times > 1:
            yield f"{run} landed {times} times"


def _dropped_sides(scene):
    """Runs only add lines to the files in which they conflict."""
    options = ("--first-parent", "--diff-merges=first-parent", "--no-notes", "--format=")
    for line in scene.target.git("log", *options, "main", "--", "common").splitlines():
        if re.fullmatch(r"-r\d+", line):
            yield f"a landing removed the line of {line[1:]}"


def _rewrites(scene, others):
    history = set(scene.target.git("rev-list", "main").split())
    yield from (f"the push of {commit[:12]} is gone" for commit in others.commits - history)
    if scene.tip() not in history:
        yield "the local branch has a commit that the upstream lacks"


def _unchecked_trees(scene, user, others):
    passed = set(scene.lines("passed"))
    for commit, reason in moves(scene, user):
        if others and commit in others.commits:
            continue
        if reason.removeprefix("commit: ") in user.commits:
            paths = scene.git("diff-tree", "-r", "--name-only", f"{commit}^", commit).split()
            if foreign := [path for path in paths if path not in user.committed]:
                yield f"{reason} took along {foreign[0]} and {len(foreign) - 1} more"
        elif scene.tip(f"{commit}^{{tree}}") not in passed:
            yield f"the check never passed on {commit[:12]} ({reason})"
    checkout = others.clone if others else scene
    verdict = checkout.execute("sh", scene.desk / "check.sh", env={"DESK": str(scene.root)})
    if verdict.returncode:
        yield f"the check fails on the target: {verdict.stdout.strip()}"


def _changes_to_the_users_work(scene, user):
    user.look()
    yield from user.complaints
    for place, revision, files in (("index", "", user.staged), ("target", "main", user.committed)):
        for name, content in files.items():
            if (found := scene.read(name, revision)) != content:
                yield f"{name} in the {place} holds {found!r}, not {content!r}"
    subjects = scene.git("log", "--first-parent", "--format=%s", "main").splitlines()
    yield from (f"{subject} is gone" for subject in user.commits if subject not in subjects)


def _strays_in_the_checkout(scene, user):
    status = scene.git("status", "--porcelain", "--untracked-files=all", "--ignored")
    yield from (line for line in status.splitlines() if line[3:] not in user.files)


def _debris(scene):
    git_dir = scene.path / ".git"
    for pattern in ("**/*.lock", "packed-refs.new", "worktrees/*/locked", "cyberine/moving/[!.]*"):
        yield from (str(path.relative_to(scene.path)) for path in git_dir.glob(pattern))
    yield from scene.refs("refs/heads/swarm-lane")
    for command in (("fsck", "--no-dangling"), ("log", "--all", "-1"), ("worktree", "list")):
        done = scene.execute("git", *command)
        if done.returncode or done.stderr:
            yield f"git {command[0]} says: {done.stderr.strip()}"


def _crashes(scene):
    for output in scene.root.glob("output-*"):
        if "Traceback" in output.read_text():
            yield f"{output.name} has a traceback"
