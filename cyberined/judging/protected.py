"""Finding changes to protected paths, in a piece of work and in its merge with the target."""

from collections.abc import Iterable, Sequence
from functools import partial

from cyberined.git.diff import GITLINK, SYMLINK, Change, changes, symbolic_links
from cyberined.model.doubts import Doubt
from cyberined.model.names import SETTINGS_FILE, Oid
from cyberined.model.protection import Protection
from cyberined.model.run import Run
from cyberined.model.steps import key_of
from cyberined.runs.context import RunContext
from cyberined.text import abbreviate_list, escape_controls

_PATHS_NAMED = 20


async def protected_in_work(ctx: RunContext, base: Oid, start: Oid, commit: Oid) -> Doubt | None:
    """Return a doubt if the work has changed protected paths since its start.

    The settings file counts even if the request has changed it, or a request could loosen the
    rules for those after it.
    """
    found = await _protected_changes(ctx, [ctx.run], start, commit)
    by_people = await _as_people_left_them(ctx) if found else set()
    edits = {one.path: one for one in found if _outcome(one) not in by_people}
    if base != start or by_people:
        edits |= {one.path: one for one in await changes(ctx.git, base, commit, [SETTINGS_FILE])}
    return _doubt(sorted(edits), map(key_of, map(_outcome, edits.values())))


async def protected_in_merge(
    ctx: RunContext, runs: Sequence[Run], tip: Oid, merge: Oid
) -> Doubt | None:
    """Return a doubt if a merge changes protected paths that its runs' results do not.

    The target may have moved a file to such a path, or a hook or the check may have written one.
    """
    paths = {one.path for one in await _protected_changes(ctx, runs, tip, merge)}
    for run in runs if paths else ():
        paths -= {one.path for one in await changes(ctx.git, run.config.base, run.decided.version)}
    return _doubt(sorted(paths))


async def _protected_changes(
    ctx: RunContext, runs: Sequence[Run], old: Oid, new: Oid
) -> list[Change]:
    finding = partial(symbolic_links, ctx.git, ctx.config.start)
    links = await ctx.steps.shared(("links", ctx.config.start), finding)
    rules = [Protection.of(one, links) for one in {run.config.settings.protect for run in runs}]

    def is_protected(change: Change) -> bool:
        is_link = not {change.old_mode, change.new_mode}.isdisjoint((SYMLINK, GITLINK))
        return any(one.covers(change.path, is_link=is_link) for one in rules)

    return list(filter(is_protected, await changes(ctx.git, old, new)))


async def _as_people_left_them(ctx: RunContext) -> set[tuple[str, str, Oid]]:
    """Find the changes of the request, and those that people have pushed to its pull request.

    Once the work has been put on a new base, its diff includes these changes.
    """
    delivery, config = ctx.run.delivery, ctx.config
    found = await changes(ctx.git, *(ctx.work.began_at or (config.base, config.start)))
    if delivery.proposal and delivery.proposed:
        doubts = (one for one in delivery.proposal.accepted if one.kind == "protected")
        by_agents = {path for doubt in doubts for path in doubt.paths}
        pushed = await changes(ctx.git, config.base, delivery.proposed)
        found += (one for one in pushed if escape_controls(one.path) not in by_agents)
    return set(map(_outcome, found))


def _outcome(change: Change) -> tuple[str, str, Oid]:
    return escape_controls(change.path), change.new_mode, change.new


def _doubt(paths: Sequence[str], contents: Iterable[str] = ()) -> Doubt | None:
    if not (names := tuple(map(escape_controls, paths))):
        return None
    verb = "is" if len(names) == 1 else "are"
    detail = f"it changes {abbreviate_list(names, _PATHS_NAMED)}, which {verb} protected"
    return Doubt(kind="protected", detail=detail, paths=names, contents=tuple(sorted(contents)))
