import json

import pytest

from tests.api.job import KEY, PROMPT, SCHEMA, Job
from tests.api.server import Json, call, calls, says

ANSWER = '{"winner": "A"}'
FORMAT = {
    "type": "json_schema",
    "json_schema": {"name": "answer", "strict": True, "schema": SCHEMA},
}


def forced_request(job: Job, provider: str) -> Json:
    job.set_endpoint(provider=provider)
    job.set_request(schema=SCHEMA, read_only=True)
    job.server.script(says(ANSWER))
    assert job.work() == ANSWER
    [request] = job.server.requests
    assert request.path == "/v1/chat/completions"
    assert request.headers["authorization"] == f"Bearer {KEY}"
    return request.body


@pytest.mark.parametrize(
    ("provider", "extras"),
    [("local", {}), ("openrouter", {"provider": {"require_parameters": True}})],
)
def test_the_schema_is_the_response_format(job: Job, provider: str, extras: Json) -> None:
    assert forced_request(job, provider) == {
        "model": "small",
        "messages": [{"role": "user", "content": PROMPT}],
        "response_format": FORMAT,
        **extras,
    }


def test_deepseek_gets_json_mode_without_thinking(job: Job) -> None:
    body = forced_request(job, "deepseek")

    assert body["response_format"] == {"type": "json_object"}
    assert body["thinking"] == {"type": "disabled"}
    assert "tools" not in body
    rule, question = (message["content"] for message in body["messages"])
    assert "json" in rule
    assert json.dumps(SCHEMA) in rule
    assert question == PROMPT


def test_the_prompts_own_file_is_no_attachment(job: Job) -> None:
    job.set_request(prompt_file=job.attach("prompt.md", PROMPT))
    assert "tools" not in forced_request(job, "local")


def test_a_question_with_an_attachment_gets_tools_to_read_it(job: Job) -> None:
    diff = job.attach("a.diff", "-old\n+new\n")
    job.set_request(schema=SCHEMA, read_only=True)

    read, found = job.results_of(
        call("read", path=str(diff)), call("search", pattern="new", path=str(diff))
    )

    assert read == "1\t-old\n2\t+new"
    assert found == f"[in {diff.parent}]\na.diff:2:+new"
    assert "response_format" not in job.server.requests[0].body


def test_a_schema_that_is_only_offered_is_one_more_tool(job: Job) -> None:
    job.set_request(schema=SCHEMA, accepts_text=True, read_only=True)
    (job.worktree / "a.txt").write_text("first\n")
    job.server.script(calls(call("read", path="a.txt")), calls(call("answer", winner="A")))

    assert json.loads(job.work()) == {"winner": "A"}
    first, second = job.server.requests
    assert first.body["tools"][-1]["function"]["parameters"] == SCHEMA
    assert ("response_format" in first.body, second.results) == (False, ["1\tfirst"])


def test_a_prompt_with_bytes_that_were_not_utf8_is_still_sent(job: Job) -> None:
    job.set_request(prompt="caf\udce9 ✓")
    assert forced_request(job, "local")["messages"][0]["content"] == "caf? ✓"
