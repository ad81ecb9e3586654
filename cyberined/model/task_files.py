"""Converting other tools' task files: Ralph's `prd.json`, and Task Master's `tasks.json`."""

from collections import Counter
from collections.abc import Sequence
from graphlib import CycleError
from typing import Any

from pydantic import ConfigDict, Field, ValidationError

from cyberined.errors import UsageError
from cyberined.model.backlog import TaskState
from cyberined.model.base import evolve
from cyberined.model.graph import prerequisites_first
from cyberined.model.parsing import first_problem, parse_json
from cyberined.model.plan import CamelCase
from cyberined.model.proposal import Proposal, ProposedItem, Subtask
from cyberined.text import abbreviate_list, one_line

MAX_TASK_FILE_BYTES = 16 * 2**20  # Task Master keeps all its tags, and its notes, in one file
_DEFAULT_TAG = "master"
_STATES: dict[str, TaskState] = {
    "pending": "open",
    "in-progress": "begun",
    **dict.fromkeys(("done", "completed", "cancelled"), "done"),
}
"""Any other status, such as `deferred` or `review`, is written as blocked."""


class _Task(CamelCase):
    """A user story or a task. The two tools' fields do not clash."""

    model_config = ConfigDict(extra="ignore")

    id: str
    title: str = Field(pattern=r"\w")
    description: str = ""
    details: str = ""
    test_strategy: str = ""
    acceptance_criteria: tuple[str, ...] | str = ()
    notes: str = ""
    priority: float | str = ""
    passes: bool = False
    status: str = "pending"
    dependencies: tuple[str, ...] = ()
    depends_on: tuple[str, ...] = ()
    subtasks: tuple["_Task", ...] = ()

    @property
    def state(self) -> TaskState:
        return "done" if self.passes else _STATES.get(self.status.lower(), "blocked")

    @property
    def text(self) -> str:
        given = self.acceptance_criteria
        criteria = given if isinstance(given, str) else "\n".join(f"- {one}" for one in given)
        parts = [
            ("", self.description),
            ("", self.details),
            ("Acceptance criteria:\n", criteria),
            ("How to test it: ", self.test_strategy),
            ("Notes: ", self.notes),
        ]
        return "\n\n".join(name + text.strip() for name, text in parts if text.strip())


class _TaskList(CamelCase):
    model_config = ConfigDict(extra="ignore")

    project: str = ""
    description: str = ""
    user_stories: tuple[_Task, ...] = ()
    tasks: tuple[_Task, ...] = ()


def convert(text: str, source: str, tag: str | None = None) -> Proposal | None:
    """Make a backlog of a task file. Return None for any other text, which needs a planner."""
    data, notices = _task_list(_json_in(text, source), source, tag)
    if data is None:
        return None
    try:
        listed = _TaskList.model_validate(data)
    except ValidationError as error:
        fact = f"{source}: {first_problem(error)}"
        raise UsageError(fact, hint="Correct it and try again.") from None
    # Ralph takes the story with the lowest number first.
    stories = sorted(
        listed.user_stories,
        key=lambda story: story.priority if isinstance(story.priority, float) else float("inf"),
    )
    if not (tasks := [*stories, *listed.tasks]):
        raise UsageError(f"{source} has no tasks", hint="Add some, or give another file.")
    after, missing = _dependencies(tasks, source)
    if missing:
        notices.append(f"dependencies on tasks that {source} lacks are left out: {missing}")
    numbers = {at: number for number, at in enumerate(_in_order(tasks, after, source), 1)}
    proposal = Proposal(
        title=listed.project or tag or "",
        approach=listed.description,
        items=tuple(
            _item(tasks[at], tuple(sorted(numbers[one] for one in after[at]))) for at in numbers
        ),
    )
    proposal.require_readable()
    if blocked := [f"{one.id} ({one.status})" for one in tasks if one.state == "blocked"]:
        notices.append(f"marked [!], and so not to be run: {abbreviate_list(blocked)}")
    return evolve(proposal, notices=tuple(notices))


def _json_in(text: str, source: str) -> dict[str, Any]:
    is_named_so = source.lower().endswith(".json")
    try:
        data = parse_json(text, source) if is_named_so or text.lstrip()[:1] == "{" else None
    except UsageError:
        if is_named_so:
            raise
        return {}
    return data if isinstance(data, dict) else {}


def _task_list(data: dict[str, Any], source: str, tag: str | None) -> tuple[object, list[str]]:
    """Find the part of a file that lists the tasks, and say which other parts there are."""
    tags = [name for name, part in data.items() if _lists(part, "tasks")]
    listed = abbreviate_list([one_line(name, 40) for name in tags], 20)
    if tag is None and (_lists(data, "userStories") or _lists(data, "tasks")):
        return data, []
    if tag is None and not tags:
        return None, []
    chosen = tag or (_DEFAULT_TAG if tags[1:] else tags[0])
    if chosen not in tags:
        hint = f"Choose one with --tag: {listed}." if tags else "--tag is for Task Master's files."
        raise UsageError(f"{source} has no tag '{chosen}'", hint=hint)
    others = f"took the tag {chosen}; --tag chooses among {listed}"
    return data[chosen], [others] if tags[1:] and not tag else []


def _lists(data: object, key: str) -> bool:
    """Say whether there are tasks under the key. Other tools have a `tasks.json` too."""
    tasks = data.get(key) if isinstance(data, dict) else None
    return isinstance(tasks, list) and (
        not tasks or any(isinstance(one, dict) and {"id", "title"} <= one.keys() for one in tasks)
    )


def _dependencies(tasks: Sequence[_Task], source: str) -> tuple[dict[int, set[int]], str]:
    """Map each task's index to those of the tasks that it needs, and list the unknown ids."""
    index = {task.id: at for at, task in enumerate(tasks)}
    uses = Counter(task.id for task in tasks)
    after: dict[int, set[int]] = {at: set() for at in range(len(tasks))}
    missing = []
    for at, task in enumerate(tasks):
        # A subtask names its siblings by a number, and any other subtask as in "12.3".
        open_subtasks = (one for one in task.subtasks if one.state != "done")
        of_subtasks = (name for one in open_subtasks for name in one.dependencies if "." in name)
        names = (*task.dependencies, *task.depends_on, *of_subtasks)
        for name in () if task.state == "done" else names:
            whole = name if name in index else name.partition(".")[0]
            if uses[whole] > 1:
                fact = f"{source}: {task.id} depends on {whole}, and several tasks have that id"
                raise UsageError(fact, hint="Give each task an id of its own.")
            if whole not in index:
                missing.append(f"{task.id} on {name}")
            elif index[whole] != at:
                after[at].add(index[whole])
    return after, abbreviate_list(missing)


def _in_order(tasks: Sequence[_Task], after: dict[int, set[int]], source: str) -> list[int]:
    """Keep the tasks' order, except that each comes after those that it needs."""
    edges = ((first, then) for then in after for first in after[then])
    try:
        return prerequisites_first(range(len(tasks)), edges)
    except CycleError as error:
        cycle = abbreviate_list([tasks[at].id for at in error.args[1][1:]], 10)
        fact = f"{source}: the tasks {cycle} depend on each other"
        raise UsageError(fact, hint="Remove one of those dependencies.") from None


def _item(task: _Task, after: tuple[int, ...]) -> ProposedItem:
    # The tasks' texts name each other by these ids.
    status = "" if task.status == "pending" else f", with the status {task.status}"
    origin = f"This was task {task.id}{status}."
    if task.state == "done":
        return ProposedItem(title=task.title, details=origin, state="done")
    wanted, unwanted = [], []
    for one in task.subtasks:
        if one.state == "blocked" or one.status == "cancelled":
            unwanted.append(f"Leave this out ({one.status}): {one.title}")
        else:
            details = "" if one.state == "done" else one.text
            wanted.append(Subtask(title=one.title, details=details, state=one.state))
    return ProposedItem(
        title=task.title,
        details="\n\n".join(filter(None, [task.text, *unwanted, origin])),
        state=task.state,
        after=after,
        subtasks=tuple(wanted),
    )
