"""A run's result, with all that has been said of it, and its way to the target."""

from datetime import datetime
from typing import Literal, Self

from cyberined.model.base import FrozenModel, evolve
from cyberined.model.doubts import (
    STANDING_REJECTION,
    Doubt,
    Review,
    Take,
    about_the_job,
    not_covered,
)
from cyberined.model.names import Oid, RunId
from cyberined.model.selection import MERGED, Analysis, Candidate, Decider, NewTests, Selection
from cyberined.model.states import Status
from cyberined.model.steps import Prompt


class Choice(FrozenModel):
    """How a result came to be chosen. It outlasts the result's versions."""

    winner: str | None = None
    decided_by: Decider
    explanation: str
    analysis: Analysis | None = None
    new_tests: NewTests | None = None
    """How the winner's new tests fare at the start commit."""


class EarlierReview(FrozenModel):
    version: Oid
    review: Review


class Revision(FrozenModel):
    """Work that is to replace the result once it has passed the check."""

    name: str
    previous: Candidate | None
    """The work of that name before the revision, which is restored if the revision fails."""
    made_by: Literal["agent", "user", "git"] = "agent"


class Result(FrozenModel):
    """One version of a run's result.

    The doubts, the review and the user's consent are fields of the version that they are about.
    Each change by an agent makes a new `Result`, which therefore starts with none of them.
    """

    version: Oid
    """The commit that was checked, that the reviewer reads and that `diff` shows."""
    commit: Oid
    """`version`, with the files that `land` took, and as the commit hooks left it."""
    is_committed: bool = False
    """Whether `commit` has passed the commit hooks, and is signed where the user signs."""
    author: str
    """The name of the piece of work that this version comes from."""
    choice: Choice
    doubts: tuple[Doubt, ...] = ()
    justified: tuple[Doubt, ...] = ()
    """The doubts about guarded files that the review has lifted."""
    review: Review | None = None
    earlier: EarlierReview | None = None
    """The latest review of an earlier version."""
    is_picked: bool = False
    """Whether a person chose this version, which takes the place of a review."""
    is_consented: bool = False
    """Whether the user has given `land` for this version."""
    is_forced: bool = False
    """Whether the user has had the check and the hooks skipped for this version."""
    revision: Revision | None = None

    @classmethod
    def of(cls, selection: Selection) -> Self:
        choice = Choice(
            winner=selection.winner,
            decided_by=selection.decided_by,
            explanation=selection.explanation,
            analysis=selection.analysis,
        )
        return cls(
            version=selection.result,
            commit=selection.result,
            author=selection.author,
            choice=choice,
            doubts=selection.doubts,
            is_picked=selection.decided_by == "person",
            is_forced=selection.forced,
        )

    @property
    def latest_review(self) -> EarlierReview | None:
        """The review of this version, or else the latest of an earlier one."""
        if self.review and not self.review.error:
            return EarlierReview(version=self.version, review=self.review)
        return self.earlier

    @property
    def is_users_choice(self) -> bool:
        """Whether the user wants this version as it is, so that no agent is to improve on it."""
        return self.is_consented or self.is_forced

    def with_review(self, review: Review) -> Self:
        doubts = review.applied_to(self.doubts)
        guarded = (doubt for doubt in self.doubts if doubt.kind == "guarded")
        justified = tuple(doubt for doubt in guarded if doubt not in doubts)
        return evolve(self, review=review, doubts=doubts, justified=justified)

    def next_version(
        self, work: Candidate, version: Oid, doubts: tuple[Doubt, ...], why: str
    ) -> "Result":
        """Return the result that takes this one's place. Only a rejection is carried over."""
        choice = self.choice
        if work.name != MERGED:
            choice = evolve(choice, new_tests=None)
            if work.name != choice.winner:
                choice = evolve(choice, winner=work.commit and work.name, explanation=why)
        is_rejected = any(doubt.kind == "reject" for doubt in self.doubts)
        return Result(
            version=version,
            commit=version,
            author=work.name,
            choice=choice,
            doubts=(*doubts, STANDING_REJECTION) if is_rejected else doubts,
            earlier=self.latest_review,
        )

    def merged_by_git(self, version: Oid, doubts: tuple[Doubt, ...]) -> Self:
        """Return the result merged with other commits by git alone, so that its review holds."""
        of_review = (doubt for doubt in self.doubts if doubt.rule.source == "review")
        return evolve(
            self,
            version=version,
            commit=version,
            is_committed=False,
            author=MERGED,
            doubts=(*not_covered(doubts, self.justified), *of_review),
            revision=None,
        )


class LandRequest(FrozenModel):
    """The user's wish to have the run landed. It outlasts the version that they consented to."""

    take: Take = "ignored"
    """Which of the files that were left out are to land too."""
    accepted: tuple[Doubt, ...] = ()
    """The doubts that the user knew of."""

    def accepted_for(self, result: Result) -> tuple[Doubt, ...]:
        """List the accepted doubts that still count. For a new version, only jobs' doubts do."""
        return self.accepted if result.is_consented else about_the_job(self.accepted)


class Base(FrozenModel):
    """What a pull request is opened against."""

    branch: str
    commit: Oid
    parts: tuple[Oid, ...] = ()
    """The commits that the branch joins, if cyberine has made it for this pull request."""
    without: tuple[RunId, ...] = ()
    """The runs that the work was built on, and whose pull requests were closed."""


class Reply(FrozenModel):
    """What is yet to be posted in answer to comments."""

    comments: tuple[str, ...]
    thread: str | None = None
    text: str | None = None
    """None for requests, which are answered once their turn's work is pushed."""
    tree: Oid | None = None
    """The pull request's tree before that turn."""


class Proposal(FrozenModel):
    """A run's pull request."""

    remote: str
    number: int
    head_remote: str
    """The remote that has its branch, which may be a fork."""
    base: Base | None = None
    """The pull request's base as of the latest push."""
    is_draft: bool = False
    """Whether cyberine has made it a draft, and so is to mark it as ready."""
    handled: tuple[str, ...] = ()
    """The ids of the comments that have been read."""
    tried: tuple[str, ...] = ()
    """The keys of the latest failures of CI, conflicts and updates that the run has taken up."""
    replies: tuple[Reply, ...] = ()
    accepted: tuple[Doubt, ...] = ()
    """The doubts that it was opened with, or that the user has accepted since."""
    stopped_by: str | None = None
    announced: str | None = None
    """The key of the stop that was last posted."""
    has_announced_hold: bool = False
    announced_turns: int | None = None
    """How many turns the work had had by then."""
    approvals: str | None = None
    """The key of the head and the approvers for which its commit status was last set."""
    closed_with_base: datetime | None = None
    """When the forge last closed it only because its base branch was deleted."""
    has_ended: bool = False
    requester_login: str | None = None
    """The forge's login for `Run.requester`."""


class PostedComment(FrozenModel):
    id: str
    thread: str | None = None
    text: str
    """With its author, its place, and the comments before it."""


class Feedback(FrozenModel):
    """What a pull request asks of its run."""

    keys: tuple[str, ...] = ()
    cause: Literal["comments", "user", "ci", "conflict", "base"]
    """`comments` are yet to be read, and `user` stands for the requests among them.

    The other causes are the needs of the pull request's branch.
    """
    evidence: Prompt | None = None
    """What the agent is told in its turn, unless that turn is for instructions."""
    comments: tuple[PostedComment, ...] = ()
    stopped_as: Status | None = None
    """What the run goes back to if none of the comments asks for a change."""


class Delivery(FrozenModel):
    """A result's way to the target, by a landing or by a pull request."""

    request: LandRequest | None = None
    message: str | None = None
    """The user's own message for the work's commit."""
    lands_alone: bool = False
    """Whether the run has broken a batch of landings, and so joins no other batch."""
    landings: tuple[Oid, ...] = ()
    """The commits made for the target. Each is recorded before the move, so none lands twice.

    The latest is last. The others stay, as a remote may take a push after its pusher has died.
    """
    reverting: Oid | None = None
    """The commit of an `undo`, recorded before the target moves."""
    pull_request: str | None = None
    proposal: Proposal | None = None
    proposed: Oid | None = None
    """The result as it last went into the pull request's branch."""
    own_heads: tuple[Oid, ...] = ()
    """The latest tips of the pull request's branch, while only cyberine has pushed to it."""
    stacked_on: tuple[RunId, ...] | None = None
    """The runs below it in a stack, if a person has chosen those and not its backlog."""
    tried_on: str | None = None
    """The key of the base that the result was last put on, before its pull request was opened."""
    feedback: Feedback | None = None
    """The pull request's feedback that is yet to become a turn."""
