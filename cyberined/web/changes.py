"""The diffs that the page shows: which one is meant, its parts, its images and its comments."""

from collections.abc import Collection, Sequence
from typing import NamedTuple, Self
from urllib.parse import urlencode

from cachetools import LRUCache
from starlette.requests import Request
from starlette.responses import HTMLResponse, JSONResponse, Response
from starlette.routing import Route

from cyberined.api.client import Client, RunReport
from cyberined.api.diffs import Turn
from cyberined.errors import CyberineError
from cyberined.model.base import FrozenModel
from cyberined.model.names import Oid
from cyberined.model.steps import key_of
from cyberined.model.work import LineComment
from cyberined.web.comments import Follower, place_in
from cyberined.web.diffs import Diff
from cyberined.web.parameters import form_of, number_in
from cyberined.web.rendering import download, render
from cyberined.web.repositories import Repositories

_DIFFS_KEPT = 16


class OutdatedError(CyberineError):
    """What the page shows is no longer so."""


class Selection(NamedTuple):
    """Names one of a run's diffs."""

    name: str = ""
    """A candidate or a chunk. It is empty for the result."""
    turn: int = 0
    since: str = ""

    @classmethod
    def of(cls, request: Request) -> Self:
        query = request.query_params
        return cls(query.get("name", ""), number_in(request, "turn", 0), query.get("since", ""))


class Shown(NamedTuple):
    """A diff, with the commits or trees that are its two sides."""

    selection: Selection
    diff: Diff
    old: Oid
    new: Oid | None
    digest: str
    is_edited: bool
    is_unfinished: bool

    @property
    def query(self) -> str:
        """The query with which the script asks for more of this very diff."""
        return urlencode(self.selection._asdict() | {"digest": self.digest})


def last_looked_at(turns: Sequence[Turn], looked: Collection[str]) -> Turn | None:
    """Find the last turn that the user has seen, if there has been another since.

    `looked` has the commits that the browser has shown. A reply shows that a turn was seen.
    """
    seen = [
        turn
        for turn, later in zip(turns, [*turns[1:], None], strict=False)
        if turn.commit in looked or (later and later.answers_the_user)
    ]
    return seen[-1] if seen and seen[-1].commit != turns[-1].commit else None


def recipient_of(run: RunReport, name: str) -> str:
    """Name the candidate that gets the comments on a diff. It is empty for merged work."""
    meant = name or run.winner or ""
    return meant if any(one.name == meant for one in run.candidates) else ""


class _Drafts(FrozenModel):
    comments: dict[str, LineComment]


class Changes:
    """Keeps the latest diffs, as the page asks for a long one in parts."""

    def __init__(self, repositories: Repositories) -> None:
        self._repositories = repositories
        self._by_digest: LRUCache[str, Shown] = LRUCache(_DIFFS_KEPT)

    def routes(self, run: str) -> list[Route]:
        return [
            Route(f"{run}/part", self._part),
            Route(f"{run}/file", self._file),
            Route(f"{run}/comments", self._comments, methods=["POST"]),
        ]

    async def read(self, client: Client, run: str, selection: Selection) -> Shown:
        name, turn, since = selection
        found = await client.diff(run, name or None, turn=turn or None, since=since or None)
        digest = key_of(selection, found.old, found.new, found.new is None and found.text)[:16]
        self._by_digest[digest] = shown = self._by_digest.get(digest) or Shown(
            selection,
            Diff(found.text, found.generated),
            found.old,
            found.new,
            digest,
            found.is_edited,
            found.is_unfinished,
        )
        return shown

    async def require_edits_shown(self, client: Client, run: str, shown: Collection[str]) -> None:
        """Raise if a candidate's worktree has edits of the user's that are in no diff shown."""
        for name in await client.edited_candidates(run):
            if (await self.read(client, run, Selection(name))).digest not in shown:
                fact = f"the worktree of {name} has edits that this page has not shown"
                raise OutdatedError(fact, hint="They would be part of the result, so look first.")

    async def _as_shown(self, request: Request) -> Shown:
        digest = request.query_params.get("digest", "")
        shown = self._by_digest.get(digest) or await self.read(
            await self._repositories.of(request), request.path_params["run"], Selection.of(request)
        )
        if shown.digest != digest:
            raise OutdatedError("this diff has changed", hint="Open it again.")
        return shown

    async def _part(self, request: Request) -> Response:
        files = (await self._as_shown(request)).diff.files[number_in(request, "file", 0) :][:1]
        rows = [row for file in files for row in file.rows(number_in(request, "start", 0))]
        return HTMLResponse(render("rows", rows=rows))

    async def _file(self, request: Request) -> Response:
        client, shown = await self._repositories.of(request), await self._as_shown(request)
        is_old = request.query_params.get("side") == "old"
        for file in shown.diff.files[number_in(request, "file", 0) :][:1]:
            commit, path = (shown.old, file.old_path) if is_old else (shown.new, file.path)
            if commit and (content := await client.read_file(commit, path)) is not None:
                return download(content)
        raise CyberineError("it is too large, or in no commit", hint="Use `cyberine shell`.")

    async def _comments(self, request: Request) -> Response:
        """Say where the diff has the drafts that are given, and the comments that were sent."""
        client, shown = await self._repositories.of(request), await self._as_shown(request)
        run = await client.get(request.path_params["run"])
        recipient = recipient_of(run, shown.selection.name)
        sent = {
            f"{message.id}-{number}": comment
            for message in run.instructions
            if not (recipient and message.name) or message.name == recipient
            for number, comment in enumerate(message.comments)
        }
        follower, placed = Follower(client), {}
        for key, comment in (sent | (await form_of(request, _Drafts)).comments).items():
            old, new = [await follower.position_in(one, comment) for one in (shown.old, shown.new)]
            place = place_in(shown.diff, comment, old, new)
            is_on_its_line = place.file is not None and (old.is_same or new.is_same)
            values = {"comment": comment, "place": place, "is_on_its_line": is_on_its_line}
            placed[key] = place._asdict() | {
                "html": render("comment", is_sent=key in sent, **values),
                "is_sent": key in sent,
            }
        return JSONResponse(placed)
