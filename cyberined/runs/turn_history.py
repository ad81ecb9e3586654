"""The turns that have made a piece of work, read from the states that its run went through."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

from cyberined.model.doubts import Doubt
from cyberined.model.names import Oid
from cyberined.model.run import Run
from cyberined.model.selection import MERGED, Candidate
from cyberined.model.steps import JobResult
from cyberined.runs.conversation import FIRST_ATTEMPT, REASONS, Step

_USERS_EDITS = "your edits"
_FINISHED_CHUNKS = "the finished chunks"


class Version(NamedTuple):
    """A piece of work at one time."""

    start: Oid
    """What it stood on. That changes when the work is put on a newer commit of the target."""
    commit: Oid
    doubts: tuple[Doubt, ...] = ()
    """They name the ignored files that go with the commit."""


class Turn(NamedTuple):
    """One change to a piece of work: by an agent's job, by a swarm's chunks, or by the user."""

    job: str | None
    """The label of its job, as `logs` shows it. None for the user's edits and for merged chunks."""
    reason: str
    before: Version
    after: Version
    is_kept: bool = True
    """False if the work was put back as it had been, as after a check that kept failing."""
    number: int = 0

    @property
    def commit(self) -> Oid:
        return self.after.commit

    @property
    def answers_the_user(self) -> bool:
        return self.reason == REASONS["user"]


class TurnHistory:
    """The turns of each of a run's candidates and chunks, and of its result."""

    def __init__(self, states: Sequence[Run], steps: Sequence[Step]) -> None:
        self._run = states[-1]
        self._ended = [step for step in steps if step.record is not None and step.reason]
        self._turns: dict[str, list[Turn]] = {}
        self._settled: dict[str, int] = {}
        """How many turns each piece had when no revision of the result was last pending."""
        for earlier, run in itertools.pairwise(states):
            before, pieces = _pieces(earlier), _pieces(run)
            self._turns = {
                name: self._turns_after(earlier, before.get(name), run, piece)
                for name, piece in pieces.items()
            }
            if not (run.result and run.result.revision):
                self._settled = {name: len(turns) for name, turns in self._turns.items()}

    def of_result(self) -> list[Turn]:
        return _numbered(self._leading_to_result(self._run))

    def of_candidate(self, name: str) -> list[Turn]:
        return _numbered(self._turns.get(name, []))

    def of_chunk(self, chunk: str) -> list[Turn]:
        """List the turns of the latest try at a chunk. A run's states do not hold those."""
        turns: list[Turn] = []
        for step in self._ended:
            job = step.job
            if job and job.chunk == chunk and not (job.was_interrupted or job.was_unavailable):
                del turns[job.turn - 1 :]
                before = turns[-1].after if turns else Version(job.start, job.start)
                after = Version(job.start, job.tip, job.doubts)
                turns.append(Turn(step.label, step.reason, before, after))
        return _numbered(turns)

    def _leading_to_result(self, run: Run) -> list[Turn]:
        """List the turns of the result. Without one, list those of the run's only work."""
        candidates, contest = run.work.candidates, run.work.contest
        only = candidates[0].name if len(candidates) == 1 else MERGED
        author = run.result.author if run.result else only
        turns = self._turns.get(author, [])
        if author == MERGED or not contest:
            return turns
        _, start = run.work.began_at or (None, run.config.start)
        if contest.start == start or not contest.escalated_because:
            return turns
        chunks = Version(start, contest.start, contest.doubts)
        return [Turn(None, _FINISHED_CHUNKS, Version(start, start), chunks), *turns]

    def _turns_after(
        self, earlier: Run, old: Candidate | None, run: Run, piece: Candidate
    ) -> list[Turn]:
        """Account for what one event has done to a piece of work, which was `old` before it."""
        turns, name = self._turns.get(piece.name, []), piece.name
        if piece == old:
            return turns
        now, due = _version(run, piece), earlier.work.turn
        worked_on = (due.rebased or old) if due and due.name == name else None
        if due and worked_on and piece.turns > worked_on.turns:
            before = _version(earlier, worked_on)
            # A turn on a new base that has changed nothing leaves the work on its old one.
            after = now if piece.base == worked_on.base else before
            turn = Turn(self._latest_job(run, name), REASONS[due.cause], before, after)
            return [*(self._leading_to_result(earlier) if due.rebased else turns), turn]
        if old and _is_put_back(earlier, run, name) and piece.commit != old.commit:
            kept = self._settled.get(name, 0)
            return [*turns[:kept], *(turn._replace(is_kept=False) for turn in turns[kept:])]
        if piece.base and (not old or old.base != piece.base):  # git alone has moved the result
            return self._leading_to_result(earlier)
        if not (old and (piece.amended or piece.base)):
            job = None if name == MERGED else self._latest_job(run, name)
            return [Turn(job, FIRST_ATTEMPT, Version(now.start, now.start), now)]
        was = _version(earlier, old)
        if piece.ref != old.ref:  # the user's edits get a ref of their own, as a job's do
            return [*turns, Turn(None, _USERS_EDITS, was, now)]
        if turns and turns[-1].commit == was.commit and was.start == now.start:
            # What the check has rewritten, as a formatter does, counts for the turn before it.
            return [*turns[:-1], turns[-1]._replace(after=now)]
        return turns

    def _latest_job(self, run: Run, name: str) -> str | None:
        """Return the label of the last job on a piece of work that the run had recorded."""
        recorded = (one for one in reversed(self._ended) if (one.record or 0) < run.steps)
        return next((one.label for one in recorded if one.job and _work_of(one.job) == name), None)


def _work_of(job: JobResult) -> str:
    return MERGED if job.role in ("fix", "mediate") else job.name


def _pieces(run: Run) -> dict[str, Candidate]:
    """Map a run's candidates and its merged work by name. Lanes count once they are merged."""
    work = run.work
    lanes = Candidate(name=MERGED, engine=MERGED, commit=work.furthest, turns=0)
    merged = work.merged or (lanes if work.furthest else None)
    return {piece.name: piece for piece in (*work.candidates, merged) if piece}


def _version(run: Run, piece: Candidate) -> Version:
    start = run.start_of(piece)
    return Version(start, piece.commit or start, piece.doubts)


def _is_put_back(earlier: Run, run: Run, name: str) -> bool:
    """Say whether a revision by the named work has ended without replacing the result."""
    old, new = earlier.result, run.result
    if not (old and new and old.revision):
        return False
    return old.revision.name == name and not new.revision and new.version == old.version


def _numbered(turns: Sequence[Turn]) -> list[Turn]:
    return [turn._replace(number=number) for number, turn in enumerate(turns, 1)]
