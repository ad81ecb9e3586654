"""What a branch's protection, rulesets and merge queue on GitHub ask of a pull request."""

from contextlib import suppress
from functools import partial
from typing import NamedTuple
from urllib.parse import quote

from cyberined.forges.base import PullRequest, RefusedError, suppress_refusal
from cyberined.forges.github_ci import KEPT_SECONDS
from cyberined.forges.memo import Memo
from cyberined.forges.rest import GraphReply, Reply, RestClient
from cyberined.model.names import Oid

_ADDED, _REMOVED = "added_to_merge_queue", "removed_from_merge_queue"
_DEMANDS_SECONDS = 5  # rereading is free of the rate limit, but pull requests share a target
_QUEUE = """
query($owner: String!, $name: String!, $branch: String!) {
  repository(owner: $owner, name: $name) { mergeQueue(branch: $branch) { id } }
}"""
_REMOVAL_OR_PUSH = """
query($owner: String!, $name: String!, $number: Int!) {
  repository(owner: $owner, name: $name) { pullRequest(number: $number) {
    timelineItems(last: 1, itemTypes: [
      REMOVED_FROM_MERGE_QUEUE_EVENT, PULL_REQUEST_COMMIT, HEAD_REF_FORCE_PUSHED_EVENT
    ]) { nodes { ... on RemovedFromMergeQueueEvent { beforeCommit { oid } } } }
  } }
}"""


class _RequiredChecks(Reply):
    enforcement_level: str | None = None
    contexts: tuple[str, ...] = ()


class _Protection(Reply):
    required_status_checks: _RequiredChecks = _RequiredChecks()


class _Branch(Reply):
    protection: _Protection = _Protection()


class _Context(Reply):
    context: str


class _Parameters(Reply):
    required_status_checks: tuple[_Context, ...] = ()
    strict_required_status_checks_policy: bool = False


class _Rule(Reply):
    parameters: _Parameters = _Parameters()


class _Pull(Reply):
    mergeable_state: str = "unknown"


class _Event(Reply):
    id: int
    event: str


class _Commit(Reply):
    oid: Oid


class _Removal(GraphReply):
    before_commit: _Commit | None = None


class _Demands(NamedTuple):
    checks: frozenset[str] = frozenset()
    is_strict: bool | None = None
    """Whether a pull request must be up to date. None if the token's user is not told."""


class GitHubRules:
    def __init__(self, api: RestClient, project: str) -> None:
        self._api, self._repo = api, f"repos/{quote(project)}"
        self._names = dict(zip(("owner", "name"), project.split("/"), strict=True))
        self._demands = Memo[_Demands](_DEMANDS_SECONDS)
        self._merge_states = Memo[str](3 * KEPT_SECONDS)  # all are behind once the target moves
        self._queues = Memo[bool](KEPT_SECONDS)
        self._dequeued = Memo[Oid | None](KEPT_SECONDS)

    async def required_checks(self, branch: str) -> frozenset[str]:
        """Name the checks that the branch requires, or none if that cannot be read."""
        return (await self._demands.get(branch, partial(self._read_demands, branch))).checks

    async def must_be_up_to_date(self, pull: PullRequest) -> bool:
        demands = await self._demands.get(pull.target, partial(self._read_demands, pull.target))
        # A queue tests each pull request with the target's tip by itself.
        if demands.is_strict is False or await self._has_queue(pull.target):
            return False
        if demands.is_strict:
            return True
        read = partial(self._read_merge_state, pull.number)
        state = await self._merge_states.get(pull.number, read, version=(pull.head, pull.target))
        if state == "unknown":  # GitHub works it out when it is asked
            self._merge_states.forget(pull.number)
        return state == "behind"

    async def is_queued(self, pull: PullRequest) -> bool:
        event = await self._last_queue_event(pull.number)
        return bool(event and event.event == _ADDED and pull.state == "open")

    async def dequeued_commit(self, pull: PullRequest) -> Oid | None:
        """Return what the queue was testing when it dropped this head."""
        if not await self._has_queue(pull.target):
            return None
        event = await self._last_queue_event(pull.number)
        if not event or event.event != _REMOVED:
            return None
        read = partial(self._read_dequeued_commit, pull.number)
        return await self._dequeued.get(pull.number, read, version=(event, pull.head))

    async def _has_queue(self, branch: str) -> bool:
        return await self._queues.get(branch, partial(self._read_queue, branch))

    async def _last_queue_event(self, number: int) -> _Event | None:
        events = await self._api.linked_pages(_Event, f"{self._repo}/issues/{number}/events")
        of_queue = (one for one in events if one.event in (_ADDED, _REMOVED))
        return max(of_queue, key=lambda one: one.id, default=None)

    async def _read_demands(self, branch: str) -> _Demands:
        try:
            found = await self._api.get(_Branch, f"{self._repo}/branches/{quote(branch)}")
        except RefusedError:
            return _Demands()
        required = found.protection.required_status_checks
        checks = frozenset(required.contexts if required.enforcement_level != "off" else ())
        # Only administrators are told whether the protection's checks are strict.
        is_strict = None if checks else False
        with suppress_refusal(403, 404):  # the plan or the version has no rulesets
            path = f"{self._repo}/rules/branches/{quote(branch)}"
            for rule in await self._api.linked_pages(_Rule, path):
                names = {one.context for one in rule.parameters.required_status_checks}
                checks |= names
                if names and rule.parameters.strict_required_status_checks_policy:
                    is_strict = True
        return _Demands(checks, is_strict)

    async def _read_merge_state(self, number: int) -> str:
        return (await self._api.get(_Pull, f"{self._repo}/pulls/{number}")).mergeable_state

    async def _read_queue(self, branch: str) -> bool:
        path = ("repository", "mergeQueue")
        with suppress(RefusedError):  # the version has no merge queues
            return bool(
                await self._api.graphql(object, _QUEUE, *path, **self._names, branch=branch)
            )
        return False

    async def _read_dequeued_commit(self, number: int) -> Oid | None:
        path = ("repository", "pullRequest", "timelineItems", "nodes")
        found = await self._api.graphql(
            list[_Removal], _REMOVAL_OR_PUSH, *path, **self._names, number=number
        )
        return next((one.before_commit.oid for one in found if one.before_commit), None)
