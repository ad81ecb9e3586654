import asyncio
import socket
from datetime import UTC, datetime, timedelta
from email.utils import format_datetime

import pytest

from cyberined.engines.base import EngineError
from cyberined.engines.chat_api.client import ErrorBody, response_error
from cyberined.engines.prices import Tokens, usage_of
from cyberined.engines.providers import endpoint_for
from cyberined.model.engine import MAX_ANSWER_BYTES, Usage
from cyberined.model.settings import UserOnlySettings
from tests.api.job import KEY, SCHEMA, Job
from tests.api.server import HANGS_UP, STALLS, ChatServer, Reply, call, calls, refuses, says

PERMANENT = {
    "bad key": (refuses(401, "bad key"), "login", "HTTP 401: bad key"),
    "no credit": (refuses(402), "credit", "HTTP 402"),
    "no quota": (Reply({"error": {"code": "insufficient_quota"}}, 429), "credit", "HTTP 429"),
    "a key's cap": (refuses(403, "Key limit exceeded (total limit)"), "credit", "HTTP 403"),
    "words in a 400": (refuses(400, "bad name test_rate_limit.py: unauthorized"), "other", "400"),
    "no credit in a 200": (Reply({"error": {"code": 402, "message": "poor"}}), "credit", "poor"),
    "bad request": (Reply({"error": "no such model"}, 400), "other", "400: no such model"),
    "odd error": (Reply({"error": {"why": "banned"}}, 403), "other", '"why": "banned"'),
    "too long a prompt": (refuses(400, "over the context length"), "other", "context length"),
    "cut off": (says('{"win', finish="length"), "other", "length limit"),
    "filtered": (says(None, finish="content_filter"), "other", "content_filter"),
    "huge": (says("x" * MAX_ANSWER_BYTES), "other", "more than 4 MiB"),
}
RETRYABLE = {
    "rate limit": (refuses(429), "limit", "HTTP 429"),
    "odd Retry-After": (refuses(429, retry_after="soon"), "limit", "HTTP 429"),
    "credit in flight": (refuses(402, retry_after="0"), "credit", "HTTP 402"),
    "gateway page": (Reply(b"<h1>down</h1>", 503), "overload", "HTTP 503: <h1>down</h1>"),
    "hang-up": (HANGS_UP, "other", "could not be reached"),
    "error in a 200": (Reply({"error": {"message": "host down"}}), "overload", "host down"),
    "error in a choice": (Reply({"choices": [{"error": {"code": 429}}]}), "limit", "429"),
    "only keep-alives": (Reply(b"\n\n\n"), "other", "an empty body"),
    "no choices": (Reply({"choices": []}), "other", "empty answer"),
    "empty content": (says(" \n"), "other", "empty answer"),
    "broken off": (says("{", finish="insufficient_system_resource"), "other", "broke off"),
}


@pytest.mark.parametrize(
    ("status", "code", "message"),
    [
        (400, "context_length_exceeded", "Input tokens exceed the configured limit"),
        (400, "", "Please reduce the length of the messages or completion."),
        (400, "invalid_request_error", "prompt is too long: 213462 tokens > 200000 maximum"),
        (500, "", "the request exceeds the available context size"),
    ],
)
def test_a_full_context_is_known_by_its_code_or_words(status: int, code: str, message: str) -> None:
    error = response_error(status, ErrorBody(code=code, message=message), "")

    assert (error.context_is_full, error.kind, error.retryable) == (True, "other", False)


def test_a_providers_extra_fields_are_sent_and_replace_none(job: Job) -> None:
    extra = {"reasoning_effort": "none", "model": "other"}
    settings = UserOnlySettings(providers={"deepseek": {"extra_body": extra}})
    job.set_endpoint(extra_body=endpoint_for("deepseek", settings).extra_body)
    job.server.otherwise = refuses(400)

    job.failure()

    body = job.server.requests[0].body
    assert (body["reasoning_effort"], body["model"]) == ("none", job.engine.endpoint.model)


@pytest.mark.parametrize(("reply", "kind", "words"), PERMANENT.values(), ids=PERMANENT)
def test_a_permanent_error_is_not_retried(job: Job, reply: Reply, kind: str, words: str) -> None:
    job.server.otherwise = reply

    failure = job.failure()

    assert (failure.kind, len(job.server.requests)) == (kind, 1)
    assert words in failure.detail


@pytest.mark.parametrize(("reply", "kind", "words"), RETRYABLE.values(), ids=RETRYABLE)
def test_a_transient_error_is_retried_twice(job: Job, reply: Reply, kind: str, words: str) -> None:
    job.server.otherwise = reply

    failure = job.failure()

    assert (failure.kind, failure.resets_at, len(job.server.requests)) == (kind, None, 3)
    assert words in failure.detail


def test_a_short_retry_after_is_waited_out(job: Job) -> None:
    job.server.script(refuses(429, retry_after="0.1"), says("Done."))

    assert job.work() == "Done."
    assert "retrying in 0.1s" in job.log


@pytest.mark.parametrize("as_date", [False, True])
def test_a_long_retry_after_says_when_the_limit_resets(job: Job, as_date: bool) -> None:
    hour = timedelta(hours=1)
    earliest = datetime.now(UTC).replace(microsecond=0) + hour
    header = format_datetime(earliest, usegmt=True) if as_date else "3600"
    job.server.script(refuses(429, retry_after=header))

    failure = job.failure()

    assert (failure.kind, len(job.server.requests)) == ("limit", 1)
    assert failure.resets_at
    assert earliest <= failure.resets_at <= datetime.now(UTC) + hour


def test_a_job_under_way_waits_out_a_longer_outage(job: Job) -> None:
    job.server.script(calls(call("read", path="app.py")), *[refuses(503)] * 4, says("Done."))
    assert job.work() == "Done."


def test_a_refused_connection_names_the_server_but_no_password(job: Job) -> None:
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{unused.getsockname()[1]}"
        job.set_endpoint(base_url=f"http://me:hunter2@{address}")
        job.set_limits(first_retry_delays=())
        assert job.failure().detail.startswith(f"local could not be reached at {address}: ")


def test_blank_lines_before_the_answer_are_skipped(job: Job) -> None:
    job.server.script(Reply(b"\n\r\n\n" + says("Done.").content))
    assert job.work() == "Done."


@pytest.mark.parametrize(
    ("schema", "limit"), [(SCHEMA, "schema_call_seconds"), (None, "turn_seconds")]
)
def test_blank_lines_do_not_put_off_the_deadline(job: Job, schema: object, limit: str) -> None:
    job.set_request(schema=schema)
    job.set_limits(**{limit: 0.2})
    job.server.script(STALLS)

    assert job.failure().kind == "timeout"


def test_a_redirect_is_not_followed(job: Job) -> None:
    with ChatServer(says("Done.")) as elsewhere:
        job.server.script(Reply(status=307, headers={"Location": elsewhere.url}))
        assert "HTTP 307" in job.failure().detail
    assert elsewhere.requests == []


def test_a_key_that_the_server_quotes_is_in_no_message(job: Job) -> None:
    job.server.script(refuses(500, f"lost {KEY}"), refuses(401, f"{KEY} is wrong"))

    assert job.failure().detail == "local answered HTTP 401: [redacted] is wrong"
    assert "lost [redacted]" in job.log


@pytest.mark.parametrize("keys", [{}, {"LOCAL_KEY": f"{KEY}\nmore"}, {"LOCAL_KEY": f"{KEY}…"}])
def test_a_missing_or_mangled_key_fails_before_any_request(job: Job, keys: dict[str, str]) -> None:
    job.environment.keys = keys

    with pytest.raises(EngineError, match="LOCAL_KEY") as probed:
        asyncio.run(job.engine.probe(job.environment))

    assert job.failure() == probed.value.failure
    assert probed.value.failure.kind == "login"
    assert KEY not in probed.value.failure.detail
    assert job.server.requests == []


def test_a_server_that_needs_no_key_is_sent_none(job: Job) -> None:
    job.set_endpoint(key_variable=None)
    job.server.script(says("Done."))

    asyncio.run(job.engine.probe(job.environment))
    job.work()

    [request] = job.server.requests
    assert "authorization" not in request.headers


def test_an_unusable_proxy_is_a_failure(job: Job, monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setenv("ALL_PROXY", job.server.url.replace("http", "gopher"))
    assert "proxy" in job.failure().detail


def test_usage_adds_up_every_reply_even_a_useless_one(job: Job) -> None:
    usage = {"prompt_tokens": 100, "completion_tokens": 10, "cost": 0.25}
    job.server.script(
        calls(call("read", path="app.py"), usage=usage),
        says("", usage=usage),
        says("Do", finish="length", usage=usage),
    )

    job.failure()

    assert job.environment.usage == Usage(input_tokens=300, output_tokens=30, cost_usd=0.75)


@pytest.mark.parametrize("cost", [{}, {"cost": {"total": 1}}, {"cost": -1}])
def test_a_cost_that_is_not_given_stays_unknown(job: Job, cost: dict[str, object]) -> None:
    job.server.script(says("Done.", usage={"prompt_tokens": 7, **cost}))

    assert job.work() == "Done."
    assert job.environment.usage == Usage(input_tokens=7)


@pytest.mark.parametrize(
    "cached",
    [{"prompt_tokens_details": {"cached_tokens": 90_000}}, {"prompt_cache_hit_tokens": 90_000}],
)
def test_each_request_is_priced_with_its_cached_tokens(job: Job, cached: dict[str, object]) -> None:
    job.set_endpoint(model="gpt-6.2-sol")
    usage = {"prompt_tokens": 100_000, "completion_tokens": 1000, **cached}
    job.server.script(*[calls(call("list"), usage=usage)] * 3, says("Done.", usage=usage))

    job.work()

    each = usage_of(Tokens(100_000, 1000, 90_000), "gpt-6.2-sol")
    assert job.environment.usage == each + each + each + each
    assert each.cost_estimated
    assert each.cost_usd < usage_of(Tokens(100_000, 1000), "gpt-6.2-sol").cost_usd / 2


@pytest.mark.parametrize(("cost", "is_byok", "total"), [(0, False, 0), (1, False, 1), (1, True, 5)])
def test_the_servers_own_cost_wins(job: Job, cost: int, is_byok: bool, total: int) -> None:
    job.set_endpoint(model="gpt-6.2-sol")
    charges = {"cost": cost, "is_byok": is_byok, "cost_details": {"upstream_inference_cost": 4}}
    job.server.script(says("Done.", usage={"prompt_tokens": 7, **charges}))

    job.work()

    assert job.environment.usage == Usage(input_tokens=7, cost_usd=total)
