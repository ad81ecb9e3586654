"""What a request resolved to when it was admitted: its settings, its commits and its links."""

from datetime import datetime
from typing import Literal, Self

from cyberined.model.base import FrozenModel, evolve, omitted_default
from cyberined.model.engine import Session
from cyberined.model.names import BRANCHES, Oid, RunId, upstream_ref
from cyberined.model.settings import Limits, Settings
from cyberined.model.steps import Attached


class EarlierRun(FrozenModel):
    """What a run knows of the landed run that it follows."""

    id: RunId
    task: str
    summary: str | None = None
    engine: str | None = None
    session: Session | None = None


class IssueLink(FrozenModel):
    """The issue that a run comes from."""

    remote: str
    number: int
    parts: tuple[int, ...] = ()
    """The issues of an epic's sub-tasks."""
    between: tuple[int, ...] = ()
    """The sub-issues that only group others: all those of an epic, or those above an item."""
    is_blocked: bool = False
    """Whether the run, which is yet to start, was last seen to have an open blocker."""
    closing: Literal["due", "done"] | None = None
    """Set once the run's work has landed."""

    @property
    def numbers(self) -> set[int]:
        return {self.number, *self.parts, *self.between}


class RunConfig(FrozenModel):
    base: Oid
    start: Oid
    """Where agents begin: the request itself if it changes files, else its base."""
    target: str
    remote: str | None = None
    """The remote whose branch is the target, if that is not the local one."""
    settings: Settings
    attached: Attached | None = None
    split_by: str | None = None
    after: tuple[RunId, ...] = ()
    """The runs that must land first. Once all have, this is empty."""
    starts_at_tip: bool = False
    """Whether `base` is yet to be replaced by the target's tip, when the run starts."""
    requested: datetime | None = None
    """The time of the request's commit."""
    item: int | None = None
    """The request's place among those that were made at the same time."""
    is_backlog: bool = omitted_default(False)
    """Whether the task is a list, each of whose items is to be a run."""
    issue: IssueLink | None = None
    follows: EarlierRun | None = None
    on_workers: bool = False
    """Whether its jobs and checks go to `worker` processes."""
    check_is_default: bool = False
    configured_check: str | None = None
    """The check in the settings files at admission, to tell later whether it was changed."""
    configured_limits: Limits = omitted_default(Limits())
    """The limits in the settings files at admission, for the same purpose."""

    @property
    def target_ref(self) -> str:
        return upstream_ref(self.remote, self.target) if self.remote else BRANCHES + self.target

    @property
    def target_name(self) -> str:
        return f"{self.remote}/{self.target}" if self.remote else self.target

    @property
    def replaced_check(self) -> str | None:
        """The project's check, if the request has put another, or none, in its place."""
        is_same = self.configured_check == self.settings.check
        return None if is_same else self.configured_check

    def with_issue(self, **changes: object) -> Self:
        return evolve(self, issue=self.issue and self.issue.model_copy(update=changes))

    def with_limits(self, **limits: float | None) -> Self:
        changed = self.settings.limits.model_copy(update=limits)
        return evolve(self, settings=evolve(self.settings, limits=changed))

    def with_configured_limits(self, latest: Limits) -> Self:
        """Take the limits that have changed in the settings files. The run's own budget stays."""
        before, own = dict(self.configured_limits), dict(self.settings.limits)
        changed = {
            name: value
            for name, value in latest
            if value != before[name] and not (name.endswith("_usd") and own[name] != before[name])
        }
        return evolve(self.with_limits(**changed), configured_limits=latest)
