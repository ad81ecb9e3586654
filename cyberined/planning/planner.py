"""Getting a swarm's plan: from the request, from a glob, or from a planning agent."""

import heapq
import math
import re
from bisect import bisect_right
from collections import Counter
from collections.abc import Awaitable, Callable, Mapping, Sequence
from functools import partial
from itertools import accumulate
from pathlib import PurePosixPath
from typing import TypeVar

from cyberined.engines.providers import BUILT_IN_PROVIDERS
from cyberined.errors import UsageError
from cyberined.git.command import Git
from cyberined.git.diff import GITLINK, blob_sizes, files_matching, list_files, read_file
from cyberined.judging.check import require_setup
from cyberined.model.agent_answers import json_object_with
from cyberined.model.base import FORMAT
from cyberined.model.engine import Role
from cyberined.model.names import PLAN_NOTES, Oid
from cyberined.model.parsing import to_toml, validate
from cyberined.model.plan import MAX_CHUNKS, Chunk, Plan, plan_schema
from cyberined.model.request import Request
from cyberined.model.run import Run
from cyberined.model.settings import Settings
from cyberined.model.steps import JobResult, PlanResult, Prompt
from cyberined.planning.schedule import group, order
from cyberined.runs.context import RunContext
from cyberined.runs.jobs import task_prompt
from cyberined.text import count, escape_controls, one_line
from cyberined.workers.base import Worker

_MAP_CHARACTERS = 24_000
_EXCERPT_CHARACTERS = 3_000
_MAX_EXCERPTS = 8
_PROJECT_FILES = (
    "AGENTS.md",
    "CLAUDE.md",
    "README.md",
    "README.rst",
    "pyproject.toml",
    "package.json",
    "Cargo.toml",
    "go.mod",
)
_NAME_BYTES_PER_CHUNK = 50_000  # CYBERINE_FILES must fit into one variable, of at most 128 KiB
_WEIGHT_OF_ANY_FILE = 200  # so that empty files are spread too

T = TypeVar("T")
CallPlanner = Callable[[str, str, Prompt], Awaitable[JobResult]]
"""Runs a planner's job, given the job's name, the engine and the prompt."""


class NoAnswerError(Exception):
    """A planner has failed, or has given no answer that can be used."""


async def repository_overview(git: Git, commit: Oid, task: str) -> dict[str, object]:
    """Return the values with which `prompts/_repository.md` describes a repository to a planner."""
    files = await list_files(git, commit)
    return {
        "repository_map": outline(files, task),
        "excerpts": await _excerpts(git, commit, files, task),
    }


def outline(files: Sequence[str], task: str) -> str:
    """List every file if there is room, or else the directories and the most relevant files."""
    if sum(len(path) + 1 for path in files) <= _MAP_CHARACTERS:
        return "\n".join(files)
    words = {word.lower() for word in re.findall(r"[^\W_]{4,}", task)}
    directories = Counter(
        f"{directory}/" for path in files for directory in PurePosixPath(path).parents[:-1]
    )
    by_depth = sorted(
        directories, key=lambda directory: (directory.count("/"), -directories[directory])
    )
    relevance = {path: len(words & set(re.findall(r"[^\W_]+", path.lower()))) for path in files}
    by_relevance = sorted(files, key=lambda path: (-relevance[path], path.count("/")))
    lines = _fitting([f"{directory} ({directories[directory]} files)" for directory in by_depth], 3)
    listed = _fitting(by_relevance, 2)
    return "\n".join([*sorted(lines + listed), f"[{len(files) - len(listed)} files not listed]"])


async def _excerpts(git: Git, commit: Oid, files: Sequence[str], task: str) -> dict[str, str]:
    """Read the start of the files that the task names, and of those that describe the project."""
    tracked = set(files)
    named = (word.strip(".") for word in re.findall(r"[\w./-]+", task))
    wanted = [path for path in dict.fromkeys([*named, *_PROJECT_FILES]) if path in tracked]
    found = {path: await read_file(git, commit, path) for path in wanted[:_MAX_EXCERPTS]}
    return {
        path: content[:_EXCERPT_CHARACTERS].decode(errors="replace")
        for path, content in found.items()
        if content and b"\0" not in content
    }


def _fitting(lines: list[str], share: int) -> list[str]:
    """Return the first lines that fit into the outline's size, divided by `share`."""
    ends = list(accumulate(len(line) + 1 for line in lines))
    return lines[: bisect_right(ends, _MAP_CHARACTERS // share)]


async def sizes_of(git: Git, commit: Oid, glob: str) -> dict[str, int]:
    files = [one for one in await files_matching(git, commit, [glob]) if one.new_mode != GITLINK]
    if not files:
        raise UsageError(
            f"no committed file matches '{glob}'",
            hint="`*` stays within one directory: for all directories, write as in '**/*.py'.",
        )
    sizes = await blob_sizes(git, [file.new for file in files])
    return {file.path: size for file, size in zip(files, sizes, strict=True)}


def split(sizes: Mapping[str, int], chunks: int) -> Plan:
    """Split files into chunks: the largest first, each to the chunk that has the least so far."""
    needed = math.ceil(sum(len(path) + 1 for path in sizes) / _NAME_BYTES_PER_CHUNK)
    number = min(max(chunks, needed), len(sizes), MAX_CHUNKS)
    parts: list[tuple[int, int, list[str]]] = [(0, index, []) for index in range(number)]
    for path in sorted(sizes, key=lambda path: (-sizes[path], path)):
        load, index, paths = parts[0]
        paths.append(path)
        heapq.heapreplace(parts, (load + sizes[path] + _WEIGHT_OF_ANY_FILE, index, paths))
    return Plan(
        chunks=tuple(
            Chunk(
                id=f"part-{index + 1}",
                title=count(len(paths), "file"),
                prompt="Carry out the task in each of the files that you own.",
                owns_files=tuple(map(_naming, sorted(paths))),
            )
            for _, index, paths in sorted(parts, key=lambda part: part[1])
        )
    )


def _naming(path: str) -> str:
    """Make a glob for one path. Git tries it as a plain name first, so most need no change."""
    if escape_controls(path) == path == path.strip() and not re.search(r"[\\\n\t]", path):
        return path
    return re.sub(r"[^\w./-]+", "*", path, flags=re.ASCII)


def planner_calls(ctx: RunContext, role: Role) -> CallPlanner:
    """Return a function that runs a planner's jobs as steps of the run.

    If a planner is paused, the next is asked. For the last planner, the rest of the fleet stands
    in, and the job waits if they are all paused.
    """
    settings = ctx.settings
    last = [settings.roles.plan] if settings.roles.plan else [*dict.fromkeys(settings.swarm_fleet)]

    async def call(name: str, engine: str, prompt: Prompt) -> JobResult:
        is_last = engine == last[0]
        job = await ctx.steps.job(
            name,
            role,
            last if is_last else [engine],
            ctx.config.start,
            prompt,
            variant=[engine],
            waits_out=lambda _: is_last,
        )
        require_setup(ctx.run, job)
        return job

    return call


async def make_plan(ctx: RunContext) -> PlanResult:
    """Return a run's plan, which is recorded and attached to its request as a note."""
    call = planner_calls(ctx, "plan")
    planning = partial(plan_task, ctx.git, ctx.run, ctx.request, ctx.steps.worker, call)
    planned = await ctx.steps.once(("plan",), PlanResult, planning)
    note = to_toml({"format": FORMAT, "run": ctx.run.id, **planned.to_document()})
    await ctx.journal.attach_note(PLAN_NOTES, ctx.run.request, note)
    return planned


async def plan_task(
    git: Git, run: Run, request: Request, worker: Worker, call: CallPlanner
) -> PlanResult:
    settings, plan, planner, errors = run.config.settings, request.plan, "given", []
    if glob := run.config.split_by:
        sizes = await sizes_of(git, run.config.start, glob)
        plan, planner = split(sizes, settings.max_chunks), "split-by"
    for asked in [] if plan else await planners(settings, worker):
        try:
            plan, planner = await _ask_for_plan(git, run, request, asked, call)
            break
        except NoAnswerError as error:
            errors.append(f"{asked}: {one_line(str(error))}")
    swarm, whole = settings.swarm, Plan.whole(request.title)
    return PlanResult(
        plan=plan or whole,
        lanes=group(order(plan or whole), swarm.group_by, swarm.max_lane_size),
        planner=planner if plan else None,
        fallback="; ".join(errors) or None,
    )


async def planners(settings: Settings, worker: Worker) -> list[str]:
    """List the engines to ask for a plan, in order."""
    if settings.roles.plan:
        return [settings.roles.plan]
    with_key = [name for name in BUILT_IN_PROVIDERS if await worker.can_call(name)]
    return [*(f"api:{name}" for name in with_key), settings.swarm_fleet[0]]


async def ask_planner(
    call: CallPlanner, planner: str, prompt: Callable[..., Prompt], read: Callable[[JobResult], T]
) -> T:
    """Ask a planner, and read its answer. Raise `NoAnswerError` if it gives none that can be used.

    If `read` raises `UsageError`, the planner is asked once more, with that as its `mistake`.
    """
    mistake = ""
    for name in ("plan", "plan-again"):
        job = await call(name, planner, prompt(mistake=mistake))
        if job.failure:
            raise NoAnswerError(job.failure.detail)
        try:
            return read(job)
        except UsageError as error:
            mistake = str(error)
    raise NoAnswerError(mistake)


async def _ask_for_plan(
    git: Git, run: Run, request: Request, planner: str, call: CallPlanner
) -> tuple[Plan, str]:
    """Return a planner's plan, and the engine that made it, which may have stood in for another."""
    limit = run.config.settings.max_chunks
    overview = await repository_overview(git, run.config.start, request.task)
    prompt = partial(
        task_prompt, run, request, "plan", plan_schema(limit), None, max_chunks=limit, **overview
    )
    return await ask_planner(call, planner, prompt, lambda job: (_plan_in(job, limit), job.engine))


def _plan_in(job: JobResult, max_chunks: int) -> Plan:
    data = json_object_with("chunks", job.answer)
    if data is None:
        raise NoAnswerError("its answer holds no plan as JSON")
    plan = validate(Plan, data, "the plan")
    if len(plan.chunks) > max_chunks:
        mistake = f"the plan has {len(plan.chunks)} chunks, and max_chunks is {max_chunks}"
        raise UsageError(mistake, hint="")
    return plan
