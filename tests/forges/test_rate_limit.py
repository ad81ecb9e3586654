"""What following many pull requests costs of GitHub's limits."""

from asyncio import run
from functools import partial
from typing import NamedTuple

import httpx

from cyberined.forges import github as client
from cyberined.forges import memo
from tests.forges.test_clients import with_token

PULLS, CHECKS, POLL_SECONDS = 50, 45, 30


class Cost(NamedTuple):
    requests: int
    rest: int
    """Those that count against the hourly limit, which are all but the unchanged replies."""
    graphql: int


def test_fifty_pull_requests_with_45_checks_take_a_fifth_of_an_hours_limit(github, monkeypatch):
    def exchange(request):
        target = request.url.raw_path.decode()
        status, content, headers = github.exchange(
            request.method, target, request.headers, request.content
        )
        return httpx.Response(status, content=content, headers=headers)

    # Thousands of TLS handshakes would take most of the time.
    transport = httpx.MockTransport(exchange)
    monkeypatch.setattr(httpx, "AsyncClient", partial(httpx.AsyncClient, transport=transport))
    clock = 0
    monkeypatch.setattr(memo, "monotonic", lambda: clock)
    github.page_size, github.uses_rulesets, github.required = 100, False, ["job 0"]
    forge, tip = with_token(github), github.commit("main")
    for number in range(1, PULLS + 1):
        github.commit(str(number), "main")
        pull = github.add_pull("Task", "Why", github.project, str(number), "main", draft=False)
        github.comment(pull, "Why this?", path="a.txt", line=1)
        for job in range(CHECKS):
            github.set_job(pull, f"job {job}", "passed")

    async def look(number):
        pull = await forge.pull_request(number)
        await forge.pull_request(max(number - 1, 1))
        [comment] = await forge.pull_request_comments(number)
        assert await forge.can_write(comment.author)
        assert (await forge.checks(pull, "main")).is_running == (number == 1)
        await forge.approvers(number)
        await forge.must_be_up_to_date(pull)
        if number % 5 == 0:
            await forge.checks_of(tip)
            await forge.is_queued(pull)

    async def a_round(at):
        nonlocal clock
        # Someone has pushed to another branch, and the CI of one pull request has moved on.
        github.pushed_at = f"2026-01-01T00:{at // 60:02}:{at % 60:02}Z"
        github.set_job(github.pulls[1], "job 0", "running")
        github.requests.clear()
        github.statuses.clear()
        for number in github.pulls:
            clock = at + (number - 1) * POLL_SECONDS / PULLS
            await look(number)
        queries = sum(one.path == "/api/graphql" for one in github.requests)
        counted = sum(status != 304 for status in github.statuses)
        return Cost(len(github.requests), counted - queries, queries)

    # In the last two, the answers that were kept for ten and for thirty minutes are read again.
    rounds = [run(a_round(at)) for at in (0, 30, 60, 660, 1860)]

    each_hour = (1, 1, 113, 4, 1)
    hour = Cost(*(sum(map(int.__mul__, costs, each_hour)) for costs in zip(*rounds, strict=True)))
    print(rounds, hour)
    assert hour.rest < 1000
    assert hour.graphql < 1000
    assert 2 * rounds[2].requests < client.REQUESTS_PER_MINUTE
    path = f"/api/v3/repos/team/app/commits/{github.tip('2')}/check-runs?per_page=100"
    _, checks, _ = github.exchange(
        "GET", path, github.requests[-1].headers | {"if-none-match": ""}, b""
    )
    assert len(checks) > CHECKS * 3300

    # What is kept does not hide a push, a comment or a failure.
    head = github.commit("2", "2")
    github.comment(github.pulls[2], "And this?", path="a.txt", line=2)
    github.fail_job(github.pulls[3], "job 0", "1 failed")
    assert run(forge.pull_request(2)).head == head
    assert len(run(forge.pull_request_comments(2))) == 2
    assert run(forge.checks(run(forge.pull_request(3)), "main")).failed
