"""A request as the message of a commit: the task, then a paragraph of trailers."""

import json
import posixpath
import re
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

from pydantic import Field, PositiveInt

from cyberined.errors import UsageError, conflicting_values, suggest
from cyberined.model.base import FrozenModel
from cyberined.model.commit_message import title_of
from cyberined.model.names import BRANCHES
from cyberined.model.options import OPTIONS, TARGET, Option, layers
from cyberined.model.parsing import parse_json, validate
from cyberined.model.plan import Plan, parse_plan
from cyberined.model.settings import Settings, stack
from cyberined.text import one_line

MAX_TASK_BYTES = 2**20
MAX_ATTACHED_BYTES = 32 * 2**20
MAX_ATTACHMENTS = 20

_ID = "Cyberine-Id"
_PLAN = "Cyberine-Plan"
_SPLIT_BY = "Cyberine-Split-By"
_AFTER = "Cyberine-After"
_FOLLOWS = "Cyberine-Follows"
_ATTACH = "Cyberine-Attach"
_ISSUE = "Cyberine-Issue"
_ITEM = "Cyberine-Item"
_EACH = "Cyberine-Each"
_SUB_TASK = "Cyberine-Sub-Task"
_REPEATABLE = (_AFTER, _ATTACH, _ID, _SUB_TASK)
_OWN_TRAILERS = (_PLAN, _SPLIT_BY, _FOLLOWS, _ISSUE, _ITEM, _EACH, *_REPEATABLE)
_KNOWN = {name.lower(): name for name in (*(one.trailer for one in OPTIONS), *_OWN_TRAILERS)}
_TRAILER = re.compile(
    r"^[ \t]*(cyberine-[\w-]*)[ \t]*:(.*(?:\n[ \t]+(?!cyberine-)\S.*)*)\n?", re.I | re.M
)


class SubTask(FrozenModel):
    """A part of an epic, which is to be an item of its backlog."""

    task: str
    issue: PositiveInt | None = None
    between: tuple[PositiveInt, ...] = ()
    """The sub-issues that lie between it and the epic, the outermost first."""
    after: tuple[PositiveInt, ...] = ()
    """The earlier sub-tasks that block it, counted from 1."""
    attached: tuple[str, ...] = ()
    """The sub-task's own attachments, beside those of the request."""


@dataclass(frozen=True)
class Request:
    task: str
    options: Mapping[Option, str] = field(default_factory=dict)
    plan: Plan | None = None
    split_by: str | None = None
    after: tuple[str, ...] = ()
    """The runs that must land first, each by any unique start of its id."""
    follows: str | None = None
    """A run that has landed, whose settings and author the new run takes over."""
    attached: tuple[str, ...] = ()
    """The paths, in the request's tree, of files that go with the task and are no part of it."""
    files: tuple[Path, ...] = ()
    """Local files that are to be attached when the request's commit is made."""
    issue: int | None = None
    """The forge's issue that it comes from, on which questions and the outcome are posted."""
    item: int | None = None
    """Its place in a backlog."""
    each: bool = False
    """Whether the task is a Markdown list, which is to become a backlog."""
    context: str = ""
    """What agents are told of the item's backlog. It is no part of the message."""
    dirty: bool = False
    """Whether the checkout's uncommitted work is to go into the request's commit."""
    create_target: bool = False
    """Whether a target that does not exist is to be made, from the current branch."""
    sub_tasks: tuple[SubTask, ...] = ()
    """The items of a backlog that comes from an epic. The task is then only their context."""
    fetched: Mapping[str, bytes] = field(default_factory=dict)
    """By path, the attachments that are yet to be put into the request's tree."""
    notices: tuple[str, ...] = ()
    """What the user should know of how the request was made. It is no part of the message."""

    def __post_init__(self) -> None:
        if not self.task.strip():
            raise UsageError("the task is empty", hint="Say what the agents should do.")
        if len(self.task.encode(errors="replace")) > MAX_TASK_BYTES:
            raise task_too_long()
        if "\0" in self.task:
            raise UsageError("the task holds a NUL byte", hint="Remove it, or save it as UTF-8.")
        if re.search("[\ud800-\udfff]", self.task):
            raise UsageError("the task is not UTF-8 text", hint="Save or type it as UTF-8.")
        if self.plan and self.split_by:
            raise UsageError("there is a plan, and a glob to make one from", hint="Drop one.")
        own = max((len(one.attached) for one in self.sub_tasks), default=0)
        if len(self.attached) + len(self.files) + own > MAX_ATTACHMENTS:
            raise UsageError(
                f"there are over {MAX_ATTACHMENTS} attachments", hint="Commit the bulk instead."
            )
        if self.sub_tasks and not (self.each and self.issue):
            raise UsageError("sub-tasks are for an epic", hint=f"Add {_ISSUE} and {_EACH}.")
        for place, one in enumerate(self.sub_tasks, 1):
            Request(one.task)  # held to the limits of a task
            if max(one.after, default=0) >= place:
                raise UsageError(f"sub-task {place} is after a later one", hint="Reorder them.")

    @classmethod
    def of(
        cls,
        task: str,
        *,
        attach: Iterable[str | Path] = (),
        dirty: bool = False,
        create_target: bool = False,
        **options: object,
    ) -> "Request":
        """Make a request as `git push -o NAME=VALUE` would: `Request.of("…", mode="swarm")`."""
        given = []
        for name, value in options.items():
            items = list(map(str, value if isinstance(value, list | tuple) else [value]))
            for item in items if name == "after" else [",".join(items)]:
                given.append(f"{name.replace('_', '-')}={fold(item)}")
        parsed = parse_request("Task", given)
        files = tuple(map(Path, [attach] if isinstance(attach, str) else attach))
        return replace(parsed, task=task, files=files, dirty=dirty, create_target=create_target)

    @cached_property
    def title(self) -> str:
        if self.sub_tasks or not self.each:
            return title_of(self.task)
        heading = re.search(r"(?m)^#+ +(\S.*)", self.task)
        return title_of(heading[1] if heading else "Backlog")

    @property
    def all_attached(self) -> set[str]:
        return set(self.attached).union(*(one.attached for one in self.sub_tasks))

    @property
    def target(self) -> str:
        """The branch that it names, or the empty string."""
        return self.options.get(TARGET, "").strip().removeprefix(BRANCHES)

    @property
    def engines(self) -> tuple[str, ...]:
        return Settings.model_validate(stack(*layers(self.options))).named_engines

    def message(self, run_id: str) -> str:
        # The id makes two requests with the same words two commits, each with its own notes.
        trailers = {_ID: run_id} | {option.trailer: text for option, text in self.options.items()}
        if self.plan:
            trailers[_PLAN] = self.plan.model_dump_json(exclude_defaults=True)
        others = {_SPLIT_BY: self.split_by, _FOLLOWS: self.follows, _ISSUE: self.issue}
        others |= {_ITEM: self.item, _EACH: "true" if self.each else None}
        trailers |= {name: str(one) for name, one in others.items() if one}
        pairs = [*trailers.items(), *((_AFTER, other) for other in self.after)]
        pairs += ((_ATTACH, path) for path in self.attached)
        pairs += ((_SUB_TASK, one.model_dump_json(exclude_defaults=True)) for one in self.sub_tasks)
        lines = (f"{name}: {fold(text)}\n" for name, text in pairs)
        return self.task.strip("\n").rstrip() + "\n\n" + "".join(lines)


def parse_request(
    message: str, push_options: Sequence[str] = (), *, admitted: bool = False
) -> Request:
    """Read a commit's message. A push option `NAME=VALUE` outranks the trailer `Cyberine-NAME`.

    Every `After`, `Attach` and `Sub-Task` counts. Two values for any other name are an error,
    unless the request is `admitted`: earlier versions accepted them, and their runs must resume.
    """
    text = message.removeprefix("\ufeff").replace("\r\n", "\n").rstrip()
    breaks = [found.end() for found in re.finditer(r"\n[ \t]*\n", text)]
    # As in git, the subject is never a trailer.
    body, last = (text[: breaks[-1]], text[breaks[-1] :]) if breaks else (text, "")
    if any(_as_trailer(option)[0].lower() == _PLAN.lower() for option in push_options):
        raise UsageError("a plan cannot be a push option", hint=f"Use the trailer {_PLAN}.")
    trailers = _known(_TRAILER.findall(last), pushed=False)
    pushed = _known(map(_as_trailer, push_options), pushed=True)
    if not admitted:
        _refuse_conflicts(trailers)
        _refuse_conflicts(pushed)
    given = dict(trailers + pushed)
    options = {option: given[option.trailer] for option in OPTIONS if option.trailer in given}
    for option, value in options.items():
        option.layer(value, option.trailer)
    plan = parse_plan(given[_PLAN], _PLAN) if _PLAN in given else None

    def all_values(name: str) -> tuple[str, ...]:
        return tuple(dict.fromkeys(value for key, value in (*trailers, *pushed) if key == name))

    return Request(
        (body + _TRAILER.sub("", last)).strip("\n").rstrip(),
        options,
        plan,
        given.get(_SPLIT_BY),
        all_values(_AFTER),
        given.get(_FOLLOWS),
        tuple(map(posixpath.normpath, all_values(_ATTACH))),
        issue=_number(given, _ISSUE),
        item=_number(given, _ITEM),
        each=validate(_Each, {_EACH: given.get(_EACH, "false").lower()}, "the request").each,
        sub_tasks=tuple(
            validate(SubTask, parse_json(one, _SUB_TASK), _SUB_TASK)
            for one in all_values(_SUB_TASK)
        ),
    )


class _Each(FrozenModel):
    each: bool = Field(alias="Cyberine-Each")


def _number(given: Mapping[str, str], name: str) -> int | None:
    if name not in given:
        return None
    if not re.fullmatch(r"#?[1-9][0-9]{0,9}", given[name]):
        raise UsageError(f"{name} is {one_line(given[name], 60)!r}", hint="Give a number.")
    return int(given[name].lstrip("#"))


def stray_trailers(message: str) -> list[str]:
    """Make warnings on lines that were surely meant as trailers, and are only part of the task."""
    if re.search(rf"(?im)^{_ID}:", message):
        return []  # `run` wrote the trailers, and all else is the user's text
    lines = re.findall(r"(?im)^[ \t]*cyb\w{3,6}-[\w-]+[: ].*", parse_request(message).task)
    return [
        f"'{one_line(line, 60)}' sets nothing: a trailer is `Cyberine-Name: value`, "
        "in the last paragraph"
        for line in lines[:5]
    ]


def not_a_request(problem: str) -> UsageError:
    return UsageError(
        f"the request {problem}",
        hint="Make one with: git commit-tree -p HEAD -m 'The task' 'HEAD^{tree}'",
    )


def task_too_long() -> UsageError:
    return UsageError(
        "the task is over the limit of 1 MiB",
        hint="Commit the bulk as a file, and have the task refer to it.",
    )


def _known(pairs: Iterable[tuple[str, str]], *, pushed: bool) -> list[tuple[str, str]]:
    """Give each trailer's name its usual spelling, or raise if it is unknown."""
    found = []
    for name, value in pairs:
        if name.lower() not in _KNOWN:
            hint = suggest(name, _KNOWN.values(), kind="trailers")
            hint += " Beside these, a push option may be `wait`." if pushed else ""
            raise UsageError(f"unknown trailer '{one_line(name, 60)}'", hint=hint)
        found.append((_KNOWN[name.lower()], unfold(value)))
    return found


def _refuse_conflicts(pairs: Iterable[tuple[str, str]]) -> None:
    first: dict[str, str] = {}
    for name, value in pairs:
        if first.setdefault(name, value) != value and name not in _REPEATABLE:
            raise conflicting_values(name, first[name], value)


def _as_trailer(push_option: str) -> tuple[str, str]:
    name, *value = re.split("[=:]", push_option, maxsplit=1)
    trailer = f"Cyberine-{name.strip().lower().removeprefix('cyberine-')}"
    return trailer, "".join(value or "true")


def fold(value: str) -> str:
    """Fit a value into one line. A value of several lines becomes a JSON string."""
    return json.dumps(value.strip()) if "\n" in value.strip() else value.strip()


def unfold(value: str) -> str:
    """Reverse `fold`. Quotes around a single line are part of the value."""
    line = re.sub(r"\n[ \t]+", " ", value).strip()
    with suppress(ValueError):
        if line.startswith('"') and "\n" in (decoded := json.loads(line)):
            return str(decoded)
    return line
