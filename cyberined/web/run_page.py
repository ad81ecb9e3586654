"""A run's page: its tabs, its diffs, and the buttons that would work now."""

from typing import Any, NamedTuple

from cyberined.api.client import Client, RunReport
from cyberined.errors import CyberineError
from cyberined.model.request import parse_request
from cyberined.model.selection import Candidate
from cyberined.web.diffs import Diff
from cyberined.web.plan_graph import plan_values

_DIFFS_KEPT = 16


class Button(NamedTuple):
    verb: str
    label: str
    confirm: str = ""
    is_main: bool = False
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


def buttons_for(run: RunReport) -> list[Button]:
    """Make a button of each of the run's actions that takes no more than a click."""
    picks = [one for one in run.actions if one.verb == "pick" and not one.force]
    looks = {
        "land": ("Land", ""),
        "resume": ("Resume" if run.active else "Try again", ""),
        "undo": ("Undo", f"Revert this landing with a new commit on {run.target}?"),
        "cancel": ("Cancel run", "Cancel this run? The work so far is kept."),
    }
    if len(picks) > 1:  # each is picked beside its diff
        looks |= {"judge": ("Ask the judge", ""), "synthesize": ("Synthesize", "")}
    elif picks:
        looks["pick"] = f"Pick {picks[0].name}", ""
    advised = (
        run.actions[0]
        if run.needs_the_user and run.standing != "proposed" and run.actions
        else None
    )
    return [
        Button(one.verb, *looks[one.verb], is_main=one is advised, name=one.name or "")
        for one in run.actions
        if one.verb in looks and not (one.force or one.needs_budget)
    ]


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
        "can_pick": {one.name for one in run.actions if one.verb == "pick" and not one.force},
        "has_changes": bool(_names_shown(run, "changes", "")),
        "can_tell": any(one.verb == "tell" for one in run.actions),
        "needs_budget": any(one.needs_budget for one in run.actions),
    }
    if tab == "overview":
        at_work = {step.job.chunk for step in steps if step.job}
        values |= {
            "task": await _task_of(client, run),
            "events": await client.events(run.id) if run.created else [],
            **plan_values(client.repo.root, run, at_work),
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
