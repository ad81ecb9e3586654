"""A run's page: its tabs, its diffs, and the buttons that would work now."""

from typing import Any, NamedTuple

from cyberined.api.client import Client, RunReport
from cyberined.errors import CyberineError
from cyberined.model.request import parse_request
from cyberined.model.selection import Candidate
from cyberined.web.diffs import Diff
from cyberined.web.plan_graph import graph_of

_DIFFS_KEPT = 16


class Button(NamedTuple):
    verb: str
    label: str
    is_main: bool = False
    confirm: str = ""
    name: str = ""


class Column(NamedTuple):
    name: str
    """A candidate or a chunk. It is empty for the result."""
    candidate: Candidate | None
    diff: Diff | None
    is_edited: bool = False


class Diffs:
    """Keeps the latest diffs, as the page asks for a long one in parts."""

    def __init__(self) -> None:
        self._by_digest: dict[str, Diff] = {}

    async def read(self, client: Client, run: str, name: str) -> tuple[Diff, bool]:
        """Also say whether it holds edits of the user's that are in no commit."""
        found = await client.diff(run, name or None)
        diff = Diff(found.text)
        self._by_digest[diff.digest] = diff = self._by_digest.pop(diff.digest, diff)
        if len(self._by_digest) > _DIFFS_KEPT:
            del self._by_digest[next(iter(self._by_digest))]
        return diff, found.new is None

    async def as_shown(self, client: Client, run: str, name: str, digest: str) -> Diff:
        diff = self._by_digest.get(digest) or (await self.read(client, run, name))[0]
        if diff.digest != digest:
            raise CyberineError("this diff has changed", hint="Open it again.")
        return diff


def can_choose(run: RunReport) -> bool:
    is_open = run.result is None and (run.state == "judging" or not run.active)
    return is_open and run.contest is not None and any(one.commit for one in run.candidates)


def buttons_for(run: RunReport) -> list[Button]:
    choosing = can_choose(run) and not run.active
    eligible = [one for one in run.candidates if one.eligible] if choosing else []
    asks = run.standing in ("question", "decision")
    is_advised = (run.next or "").startswith
    can_resume = run.standing in ("failed", "cancelled", "stalled") or is_advised("cyberine resume")
    offered = {
        Button("land", "Land", is_advised("cyberine land")): run.standing in ("ready", "held"),
        Button("judge", "Ask the judge"): len(eligible) > 1,
        Button("synthesize", "Synthesize"): len(eligible) > 1,
        Button("resume", "Resume" if run.active else "Try again", True): can_resume and not asks,
        Button("undo", "Undo", confirm=f"Revert this landing with a new commit on {run.target}?"): (
            run.standing == "landed"
        ),
        Button("cancel", "Cancel run", confirm="Cancel this run? The work so far is kept."): (
            run.state not in ("completed", "cancelled", "unreadable")
        ),
    }
    only = [Button("pick", f"Pick {one.name}", not run.question, name=one.name) for one in eligible]
    return only * (len(only) == 1) + [button for button, applies in offered.items() if applies]


async def run_page(
    client: Client, diffs: Diffs, run_id: str, tab: str, name: str, *, with_diffs: bool
) -> dict[str, Any]:
    """Gather what the page shows. The diffs are those of the version that its buttons name."""
    run = await client.get(run_id, with_position=True)
    while True:
        by_name = {one.name: one for one in run.candidates}
        columns = []
        for one in _names_shown(run, tab, name):
            read = await diffs.read(client, run.id, one) if with_diffs else (None, False)
            columns.append(Column(one, by_name.get(one), *read))
        if not (columns and with_diffs):
            break
        before, run = run, await client.get(run.id, with_position=True)
        if run.version == before.version:
            break
    steps = await client.progress_of(run.id) if run.active and run.created else []
    values = {
        "root": client.repo.root,
        "run": run,
        "tab": tab,
        "columns": columns,
        "steps": steps,
        "buttons": buttons_for(run),
        "can_choose": can_choose(run),
        "has_changes": bool(_names_shown(run, "changes", "")),
        "can_tell": not run.active and run.target is not None,
    }
    if tab == "overview":
        at_work = {step.job.chunk for step in steps if step.job}
        values |= {
            "task": await _task_of(client, run),
            "events": await client.events(run.id) if run.created else [],
            "graph": run.plan and graph_of(run.plan.plan, run, at_work),
        }
    return values


def _names_shown(run: RunReport, tab: str, name: str) -> list[str]:
    if tab == "candidates":
        return [one.name for one in run.candidates]
    if tab != "changes":
        return []
    if name or run.result or (run.work and not run.candidates):
        return [name]
    return [one.name for one in run.candidates if one.commit and len(run.candidates) == 1]


async def _task_of(client: Client, run: RunReport) -> str:
    try:
        commit = run.request and await client.repo.store.read_commit(run.request)
        return parse_request(commit.message, admitted=True).task if commit else ""
    except CyberineError:  # the request was refused, and the run's reason says why
        return ""
