"""The forge behind a repository's remote: finding it, logging in, and whose words count."""

import time
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import asynccontextmanager
from functools import partial
from typing import TypeVar

from cyberined.config.files import read_user_settings
from cyberined.errors import TemporaryError, UsageError
from cyberined.forges.base import Comment, Forge, ForgeError
from cyberined.forges.connect import connect, project_of
from cyberined.git.repository import Config, Repository
from cyberined.git.upstream import upstream_of
from cyberined.landing.upstream import through_outage
from cyberined.lifecycle.forge_texts import is_own, mark
from cyberined.model.run import Run
from cyberined.model.states import Active, Proposed
from cyberined.runs.context import RunContext
from cyberined.runs.journal import Journal
from cyberined.workspace.variables import without_keys

T = TypeVar("T")

_LOGIN_SECONDS = 300
_forges: dict[tuple[str, str], Forge] = {}
_logins: dict[Forge, tuple[str, float]] = {}
"""For each forge, the name of the token's user, and when the forge last confirmed it."""


def remote_of_branch(config: Config, branch: str) -> str:
    """Name the remote that a branch tracks, or else origin, which may not exist."""
    tracked = config.get(f"branch.{branch}.remote")
    return "origin" if tracked in ("", ".") else tracked


async def forge_remote(repo: Repository, target: str) -> str:
    """Return the name of the remote whose project has the target's issues and pull requests."""
    remote = await upstream_of(repo) or remote_of_branch(await repo.config(), target)
    await _url_of(repo, remote)
    return remote


async def forge_of(repo: Repository, remote: str) -> Forge:
    """Return the remote's forge, which has lately accepted the login."""
    url, user = await _url_of(repo, remote), read_user_settings().user_only
    key, settings = (url, user.forge.model_dump_json()), user.forge
    forge = _forges[key] = _forges.get(key) or await connect(url, settings, without_keys(user))
    if forge not in _logins or time.monotonic() - _logins[forge][1] > _LOGIN_SECONDS:
        _logins[forge] = await forge.login(), time.monotonic()
    return forge


def login_at(forge: Forge) -> str:
    """Name the token's user on a forge that `forge_of` has returned."""
    return _logins[forge][0]


async def may_write(forge: Forge) -> bool:
    """Say whether the user who is logged in may push to the project."""
    return await forge.can_write(login_at(forge))


async def by_writers(forge: Forge, comments: Sequence[Comment]) -> list[Comment]:
    """Keep the comments of people with write access. Nobody else gives orders."""
    of_people = (one for one in comments if not (is_own(one) or one.is_by_bot))
    return [one for one in of_people if await forge.can_write(one.author)]


async def find_marked(forge: Forge, comments: Sequence[Comment], key: str) -> Comment | None:
    """Find the latest comment marked with a key. Anyone can type a mark, so only writers count."""
    for one in (one for one in reversed(comments) if one.body.startswith(mark(key).strip())):
        if one.author == login_at(forge) or await forge.can_write(one.author):
            return one
    return None


async def comment_once(
    journal: Journal,
    forge: Forge,
    comments: Sequence[Comment],
    key: str,
    text: str,
    write: Callable[[str], Awaitable[None]],
) -> None:
    """Post a text with `write`, unless one of the thread's comments has its key already."""
    if not await find_marked(forge, comments, key):
        await write(mark(key) + journal.secrets.redact_text(text))


async def comment_once_on_issue(
    journal: Journal, forge: Forge, number: int, key: str, text: str
) -> None:
    write = partial(forge.comment_on_issue, number)
    await comment_once(journal, forge, await forge.issue_comments(number), key, text, write)


@asynccontextmanager
async def refusal_as_notice(journal: Journal, what_failed: str) -> AsyncIterator[None]:
    """Record a forge's refusal as a notice on the run. An outage is still raised."""
    try:
        yield
    except ForgeError as error:
        await journal.notice(f"{what_failed}: {error}")


def identity_of(run: Run) -> str:
    """Return a text that tells the run's present stop from any other, for a comment's key.

    A stop that an earlier release stored has a sentence, of which its comment's key was made.
    """
    stop = run.status
    assert not isinstance(stop, Active)
    facts = "{}" if isinstance(stop, Proposed) else stop.model_dump_json(exclude_defaults=True)
    return stop.sentence or facts + stop.kind


async def head_remote_for(repo: Repository, remote: str, target: str) -> str:
    """Return the remote that a pull request's branch goes to. Raise if none could be opened."""
    forge, config = await forge_of(repo, remote), await repo.config()
    if chosen := config.get(f"branch.{target}.pushremote") or config.get("remote.pushdefault"):
        await _url_of(repo, chosen)
        return chosen
    if await may_write(forge):
        return remote
    user = login_at(forge)
    for name in config.by_name("remote", "url"):
        url = await _url_of(repo, name)
        if name != remote and f"/{user}/".lower() in url.lower().replace(":", "/"):
            return name
    raise UsageError(
        f"{user} may not push to {forge.project}, and no remote is their fork",
        hint="Fork it, add the fork with `git remote add NAME URL`, "
        "and run `git config remote.pushDefault NAME`.",
    )


async def project_at(repo: Repository, remote: str) -> str:
    return project_of(await _url_of(repo, remote), read_user_settings().user_only.forge.url)


async def through_forge_outage(ctx: RunContext, attempt: Callable[[], Awaitable[T]]) -> T:
    """Retry calls to a forge, or to its git, until an outage or a rate limit has ended."""
    return await through_outage(ctx, attempt, TemporaryError, "the forge")


async def _url_of(repo: Repository, remote: str) -> str:
    if url := (await repo.config()).get(f"remote.{remote}.url"):
        return url
    raise UsageError(f"there is no remote '{remote}' with a forge behind it", hint="Add it.")
