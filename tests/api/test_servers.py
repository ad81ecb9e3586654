"""What particular servers need: Claude's cache marks, and a check on Ollama's context."""

import json
import re

import pytest

from tests.api.job import SCHEMA, Job
from tests.api.server import Reply, Request, call, calls, refuses, says

TASK = "Change the greeting in app.py, and then say what you did. " * 100
READ = calls(call("read", path="long.txt"))


def marked(request: Request) -> list[int]:
    messages = request.body["messages"]
    return [n for n, one in enumerate(messages) if "cache_control" in json.dumps(one["content"])]


def test_only_claude_is_told_what_to_cache_and_only_in_a_loop(job: Job) -> None:
    job.server.otherwise = says("Done.")
    job.work()
    job.set_endpoint(model="anthropic/claude-opus-5.6")
    job.server.script(*[calls(call("list"))] * 3)
    job.work()
    job.set_request(schema=SCHEMA)
    job.work()

    requests = job.server.requests
    assert list(map(marked, requests)) == [[], [1], [1, 3], [1, 3, 5], [1, 5, 7], []]
    part = {"type": "text", "text": "app.py", "cache_control": {"type": "ephemeral"}}
    assert requests[2].results == [[part]]


def test_a_gateway_that_refuses_the_marks_is_asked_without_them(job: Job) -> None:
    job.set_endpoint(model="claude-opus-5-6")
    job.server.script(refuses(400, "extra inputs"), calls(call("list")), says("Done."))

    assert job.work() == "Done."
    assert list(map(marked, job.server.requests)) == [[1], [], []]


def tokens_in(message: object) -> int:
    return len(re.findall(r"\w+|[^\w\s]", json.dumps(message)))


def serve_as_ollama(job: Job, window: int, *replies: Reply, counts: str = "all") -> None:
    """Drop the oldest messages that do not fit, and cut a last one to half the window."""
    script, cached = list(replies), 0

    def answer(request: Request) -> Reply:
        nonlocal cached
        system, *sizes = map(tokens_in, request.body["messages"])
        while system + sum(sizes) > window and len(sizes) > 1:
            del sizes[0]
        total = system + sum(sizes) if system + sum(sizes) <= window else window // 2
        usage = {"prompt_tokens": total - cached if counts == "new" else total}
        if counts == "all and cached":
            usage["prompt_tokens_details"] = {"cached_tokens": cached}
        cached = total
        return Reply(script.pop(0).body | {"usage": usage, "system_fingerprint": "fp_ollama"})

    (job.worktree / "long.txt").write_text("Some words in a line of the file.\n" * 50)
    job.set_endpoint(model="gpt-oss-20b")
    job.set_request(prompt=TASK)
    job.server.otherwise = answer
    job.server.pages["/api/ps"] = {
        "models": [{"name": "gpt-oss-20b:latest", "context_length": window}]
    }


@pytest.mark.parametrize(("window", "task_fits"), [(1024, False), (4096, True)])
@pytest.mark.parametrize("names_its_context", [True, False])
def test_a_prompt_that_ollama_cuts_fails_with_the_remedy(
    job: Job, window: int, task_fits: bool, names_its_context: bool
) -> None:
    serve_as_ollama(job, window, *[READ] * 6, says("Done."))
    if not names_its_context:
        job.server.pages.clear()

    failure = job.failure()

    sizes = [sum(map(tokens_in, one.body["messages"])) for one in job.server.requests]
    assert [size > window for size in sizes] == [False] * (len(sizes) - 1) + [True]
    assert (failure.kind, len(sizes) > 1) == ("other", task_fits)
    assert "OLLAMA_CONTEXT_LENGTH" in failure.detail
    assert (f"context of {window} tokens" in failure.detail) == names_its_context


@pytest.mark.parametrize(
    ("counts", "window"), [("all", 6500), ("all and cached", 6500), ("new", 32768)]
)
def test_a_prompt_that_fits_raises_no_alarm(job: Job, counts: str, window: int) -> None:
    serve_as_ollama(job, window, *[READ] * 6, says("Done."), counts=counts)

    assert job.work() == "Done."
    assert job.environment.usage.cost_usd is None


def test_a_low_count_from_another_server_raises_no_alarm(job: Job) -> None:
    job.set_request(prompt=TASK)
    job.server.script(says("Done.", usage={"prompt_tokens": 5}))

    assert job.work() == "Done."


@pytest.mark.parametrize("counted", [2048, 1026])
def test_a_slight_cut_shows_in_a_count_of_the_context_or_its_half(job: Job, counted: int) -> None:
    serve_as_ollama(job, 2048)
    job.set_request(prompt="Uncharacteristically " * 400)
    reply = says("Done.", usage={"prompt_tokens": counted})
    job.server.script(Reply(reply.body | {"system_fingerprint": "fp_ollama"}))

    assert f"read only {counted} tokens" in job.failure().detail
