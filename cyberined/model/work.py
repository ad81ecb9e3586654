"""A run's work before there is a result: its candidates, its further turns, and their limits."""

from collections.abc import Mapping, Sequence
from typing import Annotated, Literal, Self

from pydantic import Field, PositiveInt

from cyberined.model.agent_answers import read_notes
from cyberined.model.artifacts import Artifact
from cyberined.model.base import FrozenModel, evolve, omitted_default
from cyberined.model.engine import READ_ONLY_ROLES
from cyberined.model.evidence import Dispute
from cyberined.model.names import Oid
from cyberined.model.selection import MERGED, SYNTHESIS, Candidate, Cell, Contest
from cyberined.model.settings import Settings
from cyberined.model.states import Stage
from cyberined.model.steps import CheckResult, JobResult, Prompt

Cause = Literal[
    # Repairs, which the setting `repairs` limits.
    "check",
    "merge",
    "dispute",
    "review",
    "hook",
    "ci",
    "timeout",
    # A swarm's merged lanes fail the check, which `swarm.merge_retries` limits.
    "lanes",
    # Only the allowance of calls limits these.
    "conflict",
    "status",
    "retry",
    "user",
]


class Turn(FrozenModel):
    """A further job on a piece of work: a repair, a mediation, or what the user has asked for."""

    name: str
    cause: Cause
    evidence: Prompt
    rebased: Candidate | None = None
    """The work to go on from, if that is the result merged with a branch that has moved."""

    @property
    def stage(self) -> Stage:
        if self.cause == "conflict":
            return "landing"
        return "working" if self.cause in ("user", "retry", "status") else "repairing"


class LineComment(FrozenModel):
    """The user's comment on one line of a diff."""

    commit: Annotated[Oid, Field(pattern=r"^[0-9a-f]{40,64}$")] | None
    """The commit or tree that has the line. None for edits that are in no commit."""
    path: str
    line: PositiveInt
    is_removed: bool = False
    """Whether the work removes the line, so that `commit` is the diff's old side."""
    code: str
    text: str


class Instruction(FrozenModel):
    """What the user has added to the task with `tell`."""

    id: str
    """Of the command, so that a command which is executed again after a crash counts once."""
    text: str
    name: str | None = None
    """The candidate that it is for, if not for all."""
    question: str | None = None
    is_due: bool = omitted_default(False)
    """Whether work that was done without it gets a turn for it. Any other has had its turn."""
    comments: tuple[LineComment, ...] = omitted_default(())
    """The comments that `text` spells out, with their places."""


class Note(FrozenModel):
    """Something that an agent says the user must know, even if the run lands."""

    job: str
    text: str


class Allowance(FrozenModel):
    """What a run has used since the user last acted on it. Every limit on agents is kept here."""

    calls: int = 0
    """Counted as each starts, so that a run which keeps crashing uses them up too."""
    repairs: int = 0
    lane_fixes: int = 0
    forge_turns: int = 0
    """The turns for a pull request's CI and conflicts that have changed the work."""
    is_resumed: bool = False
    """Whether the user has asked for a further turn, which allows one even with `repairs = 0`."""
    is_closed: bool = False
    """Whether repairs are over: one changed nothing, or the user has edited the work."""

    def has_repair(self, settings: Settings) -> bool:
        return not self.is_closed and self.repairs < max(settings.repairs, self.is_resumed)

    def has_forge_turn(self, settings: Settings) -> bool:
        return self.forge_turns < max(settings.repairs, self.is_resumed)

    def has_lane_fix(self, settings: Settings) -> bool:
        return self.lane_fixes < settings.swarm.merge_retries

    def after_beginning(self, turn: Turn) -> Self:
        if turn.cause == "lanes":
            return evolve(self, lane_fixes=self.lane_fixes + 1)
        return evolve(self, repairs=self.repairs + (turn.stage == "repairing"))


class Work(FrozenModel):
    contest: Contest | None = None
    candidates: tuple[Candidate, ...] = ()
    merged: Candidate | None = None
    """The work that has no single author."""
    planned_chunks: int = 0
    open_chunks: tuple[Candidate, ...] = ()
    """The work of the chunks that have asked a question, or have had a further turn."""
    furthest: Oid | None = None
    """A swarm's merged lanes, whether or not they became the result."""
    began_at: tuple[Oid, Oid] | None = None
    """The run's first base and start, once the result has been put on a newer commit."""
    catches_up: bool = omitted_default(False)
    """Whether it is yet to be put on the target's tip, as the user has asked to try again."""
    moved: dict[Oid, Oid] = Field(default_factory=dict, exclude_if=lambda moved: not moved)
    """The commits that trying again has put on the target's tip, each with what it was at first."""
    conflicts: tuple[str, ...] = omitted_default(())
    """The files whose conflicts kept it off the target's tip, when the user last tried again."""
    matrix: dict[str, dict[str, Cell]] = Field(default_factory=dict)
    disputes: tuple[Dispute, ...] = ()
    failing_at_start: tuple[str, ...] = ()
    asked: tuple[Literal["judge", "synthesize"], ...] = ()
    """The decisions that the user has asked for, the latest last."""
    rechecked: tuple[Oid, ...] = omitted_default(())
    """The trees whose failed check runs once more, as an agent has found them not at fault."""
    turn: Turn | None = None
    """The turn that is due, or under way."""
    job_notes: tuple[Note, ...] = omitted_default(())
    """Of every turn, as an agent that repairs its work may not repeat what it has said."""
    artifacts: tuple[Artifact, ...] = omitted_default(())

    @property
    def pieces(self) -> tuple[Candidate, ...]:
        return (*self.candidates, *self.open_chunks, *filter(None, [self.merged]))

    @property
    def turns(self) -> int:
        return sum(piece.turns for piece in self.pieces)

    def find(self, name: str) -> Candidate | None:
        return next((piece for piece in self.pieces if piece.name == name), None)

    def named(self, name: str) -> Candidate:
        """Return a piece of work that the run is known to have."""
        piece = self.find(name)
        assert piece, name
        return piece

    def with_candidate(self, candidate: Candidate) -> Self:
        """Add or replace a candidate. The competitors are kept in the fleet's order."""
        if candidate.name == MERGED:
            return evolve(self, merged=candidate, furthest=candidate.commit)
        by_name = {one.name: one for one in (*self.candidates, candidate)}
        names = (*(self.contest.competitors() if self.contest else ()), SYNTHESIS)
        return evolve(self, candidates=tuple(by_name[name] for name in names if name in by_name))

    def with_notes_of(self, job: JobResult) -> Self:
        said = () if job.role in READ_ONLY_ROLES else read_notes(job.answer)
        notes = (*self.job_notes, *(Note(job=job.name, text=text) for text in said))
        return evolve(self, job_notes=tuple(dict.fromkeys(notes)))

    def notes_for(self, winner: str | None) -> tuple[str, ...]:
        """List the notes, but for those of the winner's rivals. With no winner, say whose each is.

        A synthesis is made of the candidates' work, so their notes may hold for it too.
        """
        rivals = {one.name for one in self.candidates if len(self.candidates) > 1} - {winner}
        notes = (
            f"{note.job}: {note.text}" if note.job in rivals else note.text
            for note in self.job_notes
            if note.job not in rivals or winner in (None, SYNTHESIS)
        )
        return tuple(dict.fromkeys(notes))

    def with_artifacts_of(self, step: JobResult | CheckResult) -> Self:
        """Add a step's artifacts. Each replaces the one of its name from an earlier turn.

        A whole check replaces all of its last round's, which are about other code.
        """
        is_new_round = isinstance(step, CheckResult) and not (step.files or step.is_trial)
        earlier = (one for one in self.artifacts if not (is_new_round and one.step == step.name))
        new = step.artifacts.files if step.artifacts else ()
        return evolve(self, artifacts=tuple({one.name: one for one in (*earlier, *new)}.values()))

    def with_open_chunk(self, piece: Candidate) -> Self:
        others = (one for one in self.open_chunks if one.name != piece.name)
        return evolve(self, open_chunks=(*others, piece))

    def moved_to(self, new: Mapping[Oid, Oid]) -> Self:
        """Replace commits with the same work on a newer base. Rivals' tests must run again."""

        def moved(piece: Candidate) -> Candidate:
            commit, base = (one and new.get(one, one) for one in (piece.commit, piece.base))
            return evolve(piece, commit=commit, base=base)

        return evolve(
            self,
            contest=self.contest and evolve(self.contest, start=new[self.contest.start]),
            candidates=tuple(map(moved, self.candidates)),
            merged=self.merged and moved(self.merged),
            open_chunks=tuple(map(moved, self.open_chunks)),
            furthest=self.furthest and new.get(self.furthest),
            moved=self.moved | {to: self.moved.get(old, old) for old, to in new.items()},
            matrix={},
            disputes=(),
        )

    def with_disputes(self, disputes: Sequence[Dispute]) -> Self:
        return evolve(self, disputes=tuple(disputes))
