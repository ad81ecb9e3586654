"""Doubts: the reasons for the user to look at a result before it lands. Also the review."""

import re
from collections.abc import Sequence
from typing import Annotated, Literal, NamedTuple, Self

from pydantic import BeforeValidator

from cyberined.model.agent_answers import Verdict
from cyberined.model.base import FrozenModel, evolve, omitted_default
from cyberined.model.names import Oid
from cyberined.text import abbreviate_list, count, one_line

DoubtKind = Literal[
    "risk",
    "reject",
    "unreviewed",
    "blocked",
    "unfinished",
    "empty-chunk",
    "left-out",
    "ignored",
    "large",
    "secret",
    "edited",
    "unsettled",
    "guarded",
    "protected",
    "flaky",
    "failing-tests",
    "disputed",
]


class DoubtRule(NamedTuple):
    source: Literal["job", "check", "review"]
    """A doubt from a job stays with the work. The other kinds are found anew for each version."""
    holds_always: bool = False
    """Whether it holds a result even under `--land`."""
    is_about_the_task: bool = False
    """Whether it says that the task may not be done."""
    mark: str | None = None
    """What a table of candidates shows for it."""


RULES: dict[DoubtKind, DoubtRule] = {
    "risk": DoubtRule("review", is_about_the_task=True),
    "reject": DoubtRule("review", holds_always=True, is_about_the_task=True),
    "unreviewed": DoubtRule("review", is_about_the_task=True),
    "blocked": DoubtRule("job", holds_always=True, is_about_the_task=True),
    "unfinished": DoubtRule("job", is_about_the_task=True),
    "empty-chunk": DoubtRule("job"),
    "left-out": DoubtRule("job"),
    "ignored": DoubtRule("job", holds_always=True, mark="has ignored files"),
    "large": DoubtRule("job"),
    "secret": DoubtRule("job", holds_always=True, mark="held a secret"),
    "edited": DoubtRule("job", holds_always=True),
    "unsettled": DoubtRule("check", holds_always=True, mark="changes with each check"),
    "guarded": DoubtRule("check", holds_always=True, mark="edits guarded files"),
    "protected": DoubtRule("check", holds_always=True, mark="edits protected files"),
    "flaky": DoubtRule("check", holds_always=True, mark="has flaky tests"),
    "failing-tests": DoubtRule("check", holds_always=True),
    "disputed": DoubtRule("check"),
}

Take = Literal["none", "ignored", "all"]
TAKES = {"none": (), "ignored": ("ignored",), "all": ("ignored", "large")}
"""For each value of `land --take`, the kinds of doubt whose files it adds to the result."""


def _present_kind(stored: object) -> object:
    return "protected" if stored == "settings" else stored  # its name in earlier releases


class Doubt(FrozenModel):
    """A cause for the user to look before a result lands."""

    kind: Annotated[DoubtKind, BeforeValidator(_present_kind)]
    detail: str
    files: Oid | None = None
    """A commit that adds the ignored or large files, which `land` can take."""
    fact: str | None = omitted_default(None)
    """With `files`: the detail, without its advice on how to take them."""
    paths: tuple[str, ...] = ()
    contents: tuple[str, ...] = omitted_default(())
    """A key for what each protected path now holds, so that a further edit is a new doubt."""
    reproduced: tuple[str, ...] = omitted_default(())
    """The paths in `files` that the check makes too. They are build output, and never taken."""
    tests: tuple[str, ...] = ()
    output: str | None = None
    """The output of the check that ran without the edits to guarded files."""
    instructions: tuple[str, ...] = omitted_default(())
    """The ids of the user's instructions that the result was made without."""

    @classmethod
    def of_left_out(cls, whose: str, paths: Sequence[str], ref: str | None) -> Self:
        detail = f"edits of {whose} were left out ({abbreviate_list(paths)})"
        detail += f"; its work is at {ref}" if ref else ""
        return cls(kind="left-out", detail=detail)

    @property
    def rule(self) -> DoubtRule:
        return RULES[self.kind]

    @property
    def is_about_the_job(self) -> bool:
        return self.rule.source == "job"

    @property
    def is_about_files_on_disk(self) -> bool:
        """Whether it names key stores or files that are too large, which are in no commit."""
        if self.kind == "left-out":
            return bool(self.paths)
        return self.kind == "large" and self.files is None

    @property
    def anonymous_detail(self) -> str:
        """The detail without its refs and directories, which are named after the job."""
        return re.sub(r"(refs/cyberine/results|/\S*/kept)/[^\s),]+", "…", self.detail)

    @property
    def says_not_done(self) -> bool:
        """Whether the work's author or its reviewer says outright that the task is not done."""
        return self.rule.is_about_the_task and self.rule.holds_always

    def as_taken(self) -> Self:
        """Return the doubt as it reads once its files are part of the result."""
        if self.files is None:
            return self
        detail = f"{self.fact or self.detail}; the result needs them, and so has them"
        return evolve(self, kind="ignored", detail=detail, files=None, fact=None)

    def less(self, generated: Sequence[str]) -> Self | None:
        """Return the doubt without the files that the check has `generated` too, if any remain."""
        made = [path for path in self.paths if is_among(path, generated)]
        # A state file that the check makes too has other content than the job's.
        if not made or self.kind == "left-out":
            return self
        if not (paths := tuple(path for path in self.paths if path not in made)):
            return None
        note = f"; {abbreviate_list(made)} can be left, as the check makes the same"
        return evolve(
            self, detail=self.detail + note, paths=paths, reproduced=(*self.reproduced, *made)
        )

    def replaces(self, earlier: Self) -> bool:
        """Say whether this doubt makes one from an earlier job on the same work redundant."""
        if self.kind == "left-out":
            return self == earlier
        return self.kind == earlier.kind and set(earlier.paths) <= set(self.paths)

    def covers(self, other: Self) -> bool:
        """Say whether someone who has accepted this doubt has accepted the other one too."""
        if self.is_about_the_job:  # it is never reworded, so a different doubt is of another job
            return self == other
        same_places = set(other.paths) <= set(self.paths) and set(other.tests) <= set(self.tests)
        return self.kind == other.kind and same_places and set(other.contents) <= set(self.contents)


def is_among(path: str, names: Sequence[str]) -> bool:
    """Say whether a path is among the names. A name such as `lib/*.js` matches at any depth."""
    _, dot, suffix = path.rpartition("/")[2].rpartition(".")
    ending = f"*{dot and dot + suffix}"
    kinds = (name.removesuffix(ending) for name in names if name.endswith(ending))
    return path in names or any(path.startswith(one) if one else "/" not in path for one in kinds)


def not_covered(doubts: Sequence[Doubt], accepted: Sequence[Doubt]) -> tuple[Doubt, ...]:
    return tuple(doubt for doubt in doubts if not any(one.covers(doubt) for one in accepted))


def about_the_job(doubts: Sequence[Doubt]) -> tuple[Doubt, ...]:
    return tuple(doubt for doubt in doubts if doubt.is_about_the_job)


STANDING_REJECTION = Doubt(
    kind="reject", detail="a review rejected an earlier version, and none has approved it since"
)
UNREVIEWED = Doubt(kind="unreviewed", detail="it has not been reviewed")


class Review(FrozenModel):
    engine: str
    verdict: Verdict
    text: str
    notes: tuple[str, ...] = omitted_default(())
    """The minor findings, which do not hold the result."""
    tests_justified: bool = False
    """Whether the reviewer finds that the task calls for the result's edits to guarded files."""
    saw_guarded_edits: bool = omitted_default(False)
    error: Literal["failed", "unreadable"] | None = None
    """Why there is no verdict of the reviewer's own. The verdict is then `risk`."""

    @property
    def has_findings(self) -> bool:
        return self.verdict != "approve" and not self.error

    @property
    def outcome(self) -> str:
        """The verdict, with the number of minor findings if there are any."""
        return self.verdict + (f" with {count(len(self.notes), 'note')}" if self.notes else "")

    @property
    def holds_always(self) -> bool:
        """Whether the review holds the result even under `--land`.

        It does if it has no verdict, or if the reviewer saw edits to guarded files and did not
        approve.
        """
        return bool(self.error) or (self.saw_guarded_edits and self.verdict != "approve")

    def applied_to(self, doubts: Sequence[Doubt]) -> tuple[Doubt, ...]:
        """Return a result's doubts as this review leaves them.

        The verdict replaces those of earlier reviews, except that `risk` lifts no rejection.
        """
        lifted = {"unreviewed", "risk", "risk" if self.verdict == "risk" else "reject"}
        lifted |= {"guarded"} if self.tests_justified else set()
        kept = tuple(doubt for doubt in doubts if doubt.kind not in lifted)
        if self.verdict == "approve":
            return kept
        detail = {
            "failed": f"the review failed: {one_line(self.text)}",
            "unreadable": "the reviewer gave no readable verdict",
            None: f"the reviewer's verdict is {self.verdict}",
        }[self.error]
        return (*kept, Doubt(kind=self.verdict, detail=detail))
