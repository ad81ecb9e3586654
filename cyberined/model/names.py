"""The types of ids, and the names of runs, refs and lanes."""

import re
from typing import Literal, NewType
from urllib.parse import quote

from cyberined.errors import UsageError
from cyberined.text import slug

Oid = NewType("Oid", str)
RunId = NewType("RunId", str)
WaitPhase = Literal[
    "waiting for a slot",
    "in setup",
    "waiting for another run",
    "waiting for an issue",
    "waiting for the remote",
    "waiting for the daily budget",
    "paused",
]
REQUESTS = "refs/cyberine/requests/"
CLAIMS = "refs/cyberine/claims/"
RUNS = "refs/cyberine/runs/"
RESULTS = "refs/cyberine/results/"
COMMANDS = "refs/cyberine/commands/"
REPLIES = "refs/cyberine/replies/"
EDITS = "refs/cyberine/edits/"
UPSTREAM = "refs/cyberine/upstream/"
STEP_INPUTS = "refs/cyberine/in/"
STEP_OUTPUTS = "refs/cyberine/out/"
CHECK_REQUESTS = "refs/cyberine/checks/"
BRANCHES = "refs/heads/"
LANES = "refs/heads/swarm-lane/"
PLAN_NOTES = "refs/notes/cyberine/plans"
VERDICT_NOTES = "refs/notes/cyberine/verdicts"
OWN_REFS = ("refs/cyberine/", "refs/notes/cyberine/", LANES)

NO_DAEMON = "no daemon is serving the repository"
"""What the hook tells a pusher, and a client looks for."""
SETTINGS_FILE = "cyberine.toml"
OUTPUT_SUFFIX = "-build-output"
"""Ends the name of the ref under `results/` that has a job's build output."""
FINAL = "final"

_MAX_ID = 80
_MAX_COMPONENT = 120  # with an id before it, still a file name
_ID = re.compile(r"[A-Za-z0-9_]+(?:[.-][A-Za-z0-9_]+)*")


def is_run_id(text: str) -> bool:
    return bool(_ID.fullmatch(text)) and not text.endswith(".lock")


def chosen_run_id(text: str) -> RunId:
    if not is_run_id(text) or len(text) > _MAX_ID:
        raise UsageError(
            f"{text!r} cannot be a run's id",
            hint=f"Use up to {_MAX_ID} letters, digits and '_', joined by single '-' or '.'.",
        )
    return RunId(text)


def run_id_for(request_ref: str, number: int = 1) -> RunId:
    """Make the id of the `number`th run that a request ref asks for, however the ref is named."""
    name = request_ref.removeprefix(REQUESTS)
    if not is_run_id(name) or len(name) > _MAX_ID:
        name = slug(name, _MAX_ID) or "request"
    return RunId(numbered(name, number))


def titled_run_id(title: str, suffix: str) -> RunId:
    """Name a run after the first words of its title. The suffix tells it from others."""
    return RunId(f"{slug(title, 24) or 'task'}-{suffix}")


def numbered(name: str, number: int) -> str:
    return name if number == 1 else f"{name}-{number}"


def escaped(name: str) -> str:
    """Encode any text as one component of a ref's name, or of a path."""
    percent_encoded = quote(name, safe="").replace(".", "%2E").replace("~", "%7E")
    return percent_encoded[:_MAX_COMPONENT]


def lane_name(run: RunId, lane: str) -> str:
    # No id holds "--", so no run's lanes can be taken for those of another.
    return f"{run}--{escaped(lane)}"


def upstream_ref(remote: str, branch: str) -> str:
    # One component, as a branch may be replaced by a directory of its name.
    return f"{UPSTREAM}{escaped(remote)}/{quote(branch, safe='')}"


def result_ref(run: RunId, name: str) -> str:
    return f"{RESULTS}{run}/{name}"


def plain_file_name(name: str) -> str:
    """Make a name that is one word in a trailer or a prompt, and keeps its extension."""
    return re.sub(r"[^\w.-]+", "_", name).lstrip(".")[-60:] or "file"
