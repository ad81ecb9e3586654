"""Making a request of an issue: its text, its images, and an epic's sub-tasks in their order."""

from collections.abc import Awaitable, Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from graphlib import CycleError

from cyberined.engines.base import image_type
from cyberined.errors import UsageError
from cyberined.forges.base import Forge, ForgeError, ForgeUnavailableError, Issue
from cyberined.lifecycle.attachments import DIRECTORY
from cyberined.lifecycle.forge import by_writers
from cyberined.lifecycle.issue_links import OpenParts, blockers_among, open_parts, text_of
from cyberined.model.base import evolve
from cyberined.model.commit_message import title_of
from cyberined.model.graph import prerequisites_first
from cyberined.model.issue_text import image_links
from cyberined.model.names import RunId
from cyberined.model.request import MAX_ATTACHED_BYTES, MAX_ATTACHMENTS, Request, SubTask
from cyberined.text import abbreviate_list, one_line

_MAX_SUB_TASKS = 200
_MAX_NOTICES = 20


@dataclass
class IssueReader:
    """Reads one issue, which someone with write access has asked for."""

    forge: Forge
    taken: Mapping[int, RunId]
    """The issues that have a run already, and so get no second one as a sub-task."""
    is_approved: Callable[[Issue], Awaitable[bool]] | None = None
    """Says whether a writer has approved a sub-issue as it reads now. Without it, all count so."""

    _notices: list[str] = field(default_factory=list)
    _images: dict[str, bytes] = field(default_factory=dict)
    _issues: dict[int, Issue] = field(default_factory=dict)
    _sub_tasks: list[SubTask] = field(default_factory=list)
    _context: list[str] = field(default_factory=list)

    async def request(self, issue: Issue, like: Request) -> Request:
        """Make a request with the options of `like`. An epic's request is a backlog."""
        self._issues[issue.number] = issue
        room = MAX_ATTACHMENTS - len(like.files) - len(like.attached)
        task, attached = await self._read(issue, room)
        if (parts := await self._parts_of(issue)).make_an_epic:
            await self._add_parts(parts, (), (), room - len(attached))
            if not any(one.issue for one in self._sub_tasks):
                raise UsageError(
                    f"no open sub-issue of #{issue.number} can be run: {'; '.join(self._notices)}",
                    hint="To have its own text run as one task, close or tick those first.",
                )
            titles = "\n".join(f"- {title_of(one.task)}" for one in self._sub_tasks)
            listed = f"These sub-tasks, and no others, are the items of this backlog:\n{titles}"
            task = "\n\n".join([task, *self._context, listed])
        return replace(
            like,
            task=task,
            issue=issue.number,
            each=bool(self._sub_tasks),
            sub_tasks=await self._in_order(issue),
            attached=(*like.attached, *attached),
            fetched=self._images,
            notices=_shortened(self._notices),
        )

    async def _parts_of(self, issue: Issue) -> OpenParts:
        parts = await open_parts(self.forge, issue)
        self._leave_out(parts.elsewhere, "it is of another project")
        self._leave_out(parts.unknown, "it is no issue that the login can read")
        return parts

    def _leave_out(self, names: Iterable[str], why: str) -> None:
        self._notices += (f"{one_line(name)} is left out, as {why}" for name in names)

    async def _add_parts(
        self, parts: OpenParts, between: tuple[int, ...], attached: tuple[str, ...], room: int
    ) -> None:
        """Add sub-tasks, which also get the images of the issues between them and the epic."""
        for part in parts.own:
            if len(self._sub_tasks) >= _MAX_SUB_TASKS:
                raise UsageError(
                    f"there are over {_MAX_SUB_TASKS} open sub-tasks", hint="Give them in parts."
                )
            if isinstance(part, str):
                if all(one.issue or one.task != part for one in self._sub_tasks):
                    self._sub_tasks.append(SubTask(task=part, between=between, attached=attached))
            elif part.number not in self._issues and await self._may_run(part):
                self._issues[part.number] = part
                task, own = await self._read(part, room - len(attached))
                images = (*attached, *own)
                if (inner := await self._parts_of(part)).make_an_epic:
                    self._context.append(f"#{part.number}: {task}")
                    await self._add_parts(inner, (*between, part.number), images, room)
                else:
                    self._sub_tasks.append(
                        SubTask(task=task, issue=part.number, between=between, attached=images)
                    )

    async def _may_run(self, issue: Issue) -> bool:
        if run := self.taken.get(issue.number):
            why = f"it has the run {run} already"
        elif self.is_approved and not await self.is_approved(issue):
            why = (
                "it has changed since the label was set, and its author has no write access. "
                "Label it to have it run as it reads now"
            )
        else:
            return True
        self._leave_out([f"#{issue.number}"], why)
        return False

    async def _read(self, issue: Issue, room: int) -> tuple[str, tuple[str, ...]]:
        """Return an issue's task, and the paths of its images, which the task names."""
        comments = await by_writers(self.forge, await self.forge.issue_comments(issue.number))
        said = (f"{one.author} adds:\n{one.body}" for one in comments)
        texts = [issue.body, *(one.body for one in comments)]
        names: dict[str, str] = {}
        for link in dict.fromkeys(link for one in texts for link in image_links(text_of(one))):
            if image := await self._fetch(issue, link, has_room=len(names) < room):
                kind = str(image_type(image)).removeprefix("image/")
                names[link] = f"issue-{issue.number}-image-{len(names) + 1}.{kind}"
                self._images[f"{DIRECTORY}/{names[link]}"] = image
        task = text_of("\n\n".join(filter(None, [issue.title, issue.body.strip(), *said])))
        for link in sorted(names, key=len, reverse=True):  # one may be the start of another
            task = task.replace(link, names[link])
        return task, tuple(f"{DIRECTORY}/{name}" for name in names.values())

    async def _fetch(self, issue: Issue, link: str, *, has_room: bool) -> bytes | None:
        try:
            if not has_room:
                why = f"a task has at most {MAX_ATTACHMENTS} attachments"
            elif (image := await self.forge.image(issue.number, link)) is None:
                why = "it was not uploaded to the forge"
            elif not image_type(image):
                why = "it is no PNG, JPEG, GIF or WebP"
            elif sum(map(len, (image, *self._images.values()))) > MAX_ATTACHED_BYTES:
                why = f"the attachments would be over {MAX_ATTACHED_BYTES >> 20} MiB"
            else:
                return image
        except (ForgeError, ForgeUnavailableError) as error:
            why = one_line(str(error), 300)
        self._notices.append(f"an image of #{issue.number} is left out, {one_line(link)}: {why}")
        return None

    async def _in_order(self, epic: Issue) -> tuple[SubTask, ...]:
        """Put each sub-task after the sub-tasks that block it, or that block an issue above it."""
        tasks = self._sub_tasks
        below = {
            number: {at for at, one in enumerate(tasks) if number in (one.issue, *one.between)}
            for number in self._issues.keys() - {epic.number}
        }
        edges = set[tuple[int, int]]()
        for number, later in below.items():
            for blocker in await blockers_among(self.forge, self._issues[number], self._issues):
                earlier = below.get(blocker, set())
                # On a forge with no sub-issues, people mark an issue as blocked by its parts.
                if earlier.isdisjoint(later):
                    edges |= {(first, then) for first in earlier for then in later}
        try:
            order = prerequisites_first(range(len(tasks)), edges)
        except CycleError as error:
            cycle = (tasks[at] for at in sorted(set(error.args[1])))
            names = [f"#{one.issue}" if one.issue else f"'{title_of(one.task)}'" for one in cycle]
            raise UsageError(
                f"the sub-tasks {abbreviate_list(names, 10)} of #{epic.number} block each other",
                hint="Remove one of those links on the forge.",
            ) from None
        places = list(enumerate(order, 1))
        return tuple(
            evolve(tasks[then], after=tuple(at for at, first in places if (first, then) in edges))
            for then in order
        )


def _shortened(notices: list[str]) -> tuple[str, ...]:
    more = len(notices) - _MAX_NOTICES
    return (*notices[:_MAX_NOTICES], *([f"and {more} more are left out"] if more > 0 else []))
