"""What a landed run has changed on its target."""

from collections.abc import Iterable

from cyberined.git.command import Git, GitError, newline_terminated
from cyberined.git.commits import is_ancestor
from cyberined.git.repository import Repository
from cyberined.git.store import NoSuchObjectError
from cyberined.model.names import Oid
from cyberined.model.run import Run
from cyberined.runs.journal import Journal


async def landed_sides(repo: Repository, run: Run) -> tuple[Oid, Oid] | None:
    """Return the target's commits just before and just after the run's landing.

    Return None if the run has not landed, or if this repository lacks those commits.
    """
    if not (landed := run.landed):
        return None
    try:
        parents = (await repo.store.read_commit(landed)).parents
        is_merged_on_forge = run.delivery.proposal and landed not in run.delivery.landings
        before = await _below_own_commits(repo, run, landed) if is_merged_on_forge else None
    except (NoSuchObjectError, GitError):
        return None
    return (before or parents[0], landed) if parents else None


async def _below_own_commits(repo: Repository, run: Run, landed: Oid) -> Oid | None:
    """Find the target's earlier tip, if a forge has rebased the run's commits or fast-forwarded.

    Return None if it has added only a merge or a squash to the target's first-parent history.
    """
    journal = await Journal.open(repo, run.id)
    states = await journal.states() if journal else [run]
    pushed = {state.delivery.proposed for state in states if state.delivery.proposed}
    git, base = repo.git, run.config.base
    own = set((await _authorship(git, pushed, base)).values())
    on_target = await _authorship(git, [landed], base, "--first-parent")
    oldest = next((commit for commit in reversed(on_target) if on_target[commit] in own), None)
    for commit in on_target if oldest else ():
        first, *merged = (await repo.store.read_commit(commit)).parents
        # A fast-forward keeps the merges that have brought the branch up to date.
        if merged and await is_ancestor(git, base, merged[0]) and on_target[commit] not in own:
            return merged[0]
        if commit == oldest:
            return first
    return None


async def _authorship(git: Git, tips: Iterable[Oid], base: Oid, *options: str) -> dict[Oid, str]:
    """Map the commits since `base`, newest first, to what a rebase keeps: author, date, subject."""
    form = ("--no-commit-header", "--format=%H %ae %at %s", "--ignore-missing", "--stdin")
    revisions = newline_terminated([*tips, f"^{base}"])
    listing = await git.text("rev-list", *options, *form, stdin=revisions)
    lines = (line.partition(" ") for line in listing.split("\n") if line)
    return {Oid(commit): authorship for commit, _, authorship in lines}
