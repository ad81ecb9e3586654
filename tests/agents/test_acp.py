"""The ACP client, against a scripted agent."""

import asyncio
import base64
import json
import os
import sys
from pathlib import Path

import pytest

from cyberined.engines import acp_client
from cyberined.engines.acp import AcpCommand
from cyberined.engines.base import EngineRequest
from cyberined.engines.registry import cli_for, engine_state
from cyberined.model.engine import Session
from tests.agents.harness import Harness, failure_of
from tests.agents.lab import KEYS

SCRIPTED = [sys.executable, "-IS", str(Path(__file__).with_name("scripted_acp.py"))]


@pytest.fixture
def harness(tmp_path):
    (home := tmp_path / "home").mkdir()
    return Harness(tmp_path, {**KEYS, "HOME": str(home), "PATH": f"{home}:{os.environ['PATH']}"})


def agent(model=None, **overrides):
    by_method = {name.replace("_", "/", 1): value for name, value in overrides.items()}
    return AcpCommand((*SCRIPTED, json.dumps(by_method)), model)


def script(*steps):
    return "".join(f"DO-{action.upper()} {json.dumps(value)}\n" for action, value in steps)


def received(harness, method):
    lines = harness.log_file.read_text().splitlines()
    messages = [json.loads(line[4:]) for line in lines if line.startswith("got ")]
    return [message["params"] for message in messages if message.get("method") == method]


def select(category, *values):
    options = [{"value": value, "name": value.upper()} for value in values]
    fields = {"id": category, "name": category, "category": category, "type": "select"}
    return {**fields, "currentValue": values[0], "options": options}


def cost(amount, currency="USD"):
    total = {"amount": amount, "currency": currency}
    return "update", {"is": "usage_update", "used": 1, "size": 9, "cost": total}


def test_a_turn_is_logged_as_a_conversation_whatever_else_the_agent_prints(harness):
    (image := harness.scratch / "shot.jpg").write_bytes(b"\xff\xd8\xff")
    failed = [{"type": "content", "content": {"type": "text", "text": "429 rate limit"}}]
    prompt = "@a \u2028 é\n" + script(
        ("print", "a banner"),
        ("print", '{"jsonrpc": "2.0", "id": [], "error": 1}'),
        ("update", {"is": "a_later_kind"}),
        ("say", "Let me "),
        ("say", f"look, {KEYS['OPENAI_API_KEY']}."),
        ("update", {"is": "tool_call", "toolCallId": "1", "title": "bash", "kind": "execute"}),
        ("update", {"is": "tool_call_update", "toolCallId": "1", "rawInput": {"command": "make"}}),
        (
            "update",
            {"is": "tool_call_update", "toolCallId": "1", "status": "failed", "content": failed},
        ),
        ("ask", "edit"),
        ("call", "terminal/create"),
        ("run", "env | grep -c _API_KEY || true"),
    )

    assert harness.work(agent(), prompt, images=[image]) == "-326010"
    assert harness.conversation_file.read_text().splitlines() == [
        *("Let me look, [redacted].", "> execute make", "error: 429 rate limit", "> edit it"),
        "-326010",
    ]
    text, picture = received(harness, "session/prompt")[0]["prompt"]
    assert text["text"] == prompt.replace(KEYS["OPENAI_API_KEY"], "[redacted]")
    assert (picture["mimeType"], base64.b64decode(picture["data"])) == (
        "image/jpeg",
        image.read_bytes(),
    )


def test_a_reader_is_denied_all_but_reading_and_still_answers(harness):
    engine = agent(session_new={"configOptions": [select("mode", "yolo", "plan", "default")]})
    prompt = script(("ask", "read"), ("ask", "search"), ("ask", "execute"), ("say", "Ran it."))

    assert harness.work(engine, prompt, read_only=True) == "Then I only read."
    assert harness.denied == ("execute it",)
    assert [one["value"] for one in received(harness, "session/set_config_option")] == ["default"]


def test_the_named_model_is_chosen_or_the_job_fails(harness):
    offering = {"configOptions": [select("model", "small", "big")]}
    harness.work(agent("Big", session_new=offering))
    harness.work(agent("old", session_new={"models": {"currentModelId": "other"}}))

    assert [one["value"] for one in received(harness, "session/set_config_option")] == ["big"]
    assert [one["modelId"] for one in received(harness, "session/set_model")] == ["old"]
    assert "small, big" in failure_of(harness.work, agent("huge", session_new=offering)).detail
    assert "$CYBERINE_MODEL" in failure_of(harness.work, agent("big")).detail
    assert len(received(harness, "session/prompt")) == 2


@pytest.mark.parametrize(
    ("step", "kind", "words"),
    [
        (("reply", {"error": {"code": -32000, "message": "No"}}), "login", "pass_env"),
        (("reply", {"error": {"code": -32003, "message": "No"}}), "limit", "reset"),
        (("reply", {"error": {"code": 402, "message": "No"}}), "credit", "HTTP 402"),
        (("reply", {"error": {"code": -32603, "message": "No", "data": "why"}}), "other", "why"),
        (("reply", {"error": "odd"}), "other", "odd"),
        (("reply", {"result": {"stopReason": "refusal"}}), "other", "refused"),
        (("reply", {"result": {"stopReason": "max_tokens"}}), "other", "limit of tokens"),
        (("exit", "Error: 401 unauthorized"), "other", "exit code 1"),
        (("exit", 0), "other", "middle of its turn"),
    ],
)
def test_a_failure_has_the_cause_that_the_protocol_gives(harness, step, kind, words):
    failure = failure_of(harness.work, agent(), script(cost(0.5), step))

    assert (failure.kind, words in failure.detail, harness.usage.cost_usd) == (kind, True, 0.5)


def test_what_is_no_acp_agent_is_named_as_such(harness, monkeypatch):
    assert failure_of(harness.work, AcpCommand(("no-such-agent",))).kind == "missing"
    assert "version 7" in failure_of(harness.work, agent(initialize={"protocolVersion": 7})).detail
    assert "breaks ACP" in failure_of(harness.work, agent(session_new={"sessionId": []})).detail
    monkeypatch.setattr(acp_client, "_START_SECONDS", 0.1)
    silent = AcpCommand(("sh", "-c", "cat > /dev/null"))
    assert "did not answer as an ACP agent" in failure_of(harness.work, silent).detail


def test_tokens_are_priced_unless_the_agent_gives_a_cost(harness):
    counts = {"inputTokens": 1000, "cachedReadTokens": 400, "outputTokens": 10, "totalTokens": 1010}
    request = ("update", {"is": "token_usage", "usage": counts, "model": "gpt-4.1"})
    ending = ("reply", {"result": {"stopReason": "end_turn", "usage": counts}})

    harness.work(agent(), script(request, request, cost(9, "credits"), ending))
    estimated = harness.usage
    harness.work(agent(), script(cost(0.25), ending))

    assert (estimated.input_tokens, estimated.cached_tokens) == (2000, 800)
    assert (estimated.cost_usd, estimated.cost_estimated) == (pytest.approx(0.00296), True)
    assert (harness.usage.tokens, harness.usage.cost_usd) == (1010, 0.25)


def test_a_session_goes_on_without_its_old_answers_and_costs(harness):
    harness.work(agent(), script(("say", "First."), cost(1)))
    name = received(harness, "session/prompt")[0]["sessionId"]
    session = Session(id=name, totals=harness.usage)

    assert (
        harness.work(agent(), script(("say", "Second."), cost(1.5)), session=session) == "Second."
    )
    assert harness.usage.cost_usd == 0.5
    assert "earlier answer" not in harness.conversation_file.read_text()
    # With `other`, the caller starts afresh.
    unable = agent(initialize={"agentCapabilities": {}})
    assert failure_of(harness.work, unable, session=session).kind == "other"
    assert failure_of(harness.work, agent(), session=Session(id="forgotten")).kind == "other"


@pytest.mark.parametrize(
    ("step", "final_cost"), [(("wait", {"amount": 2, "currency": "USD"}), 2), (("hang", 600), 1)]
)
def test_a_stopped_agent_is_asked_first_and_then_ended(harness, monkeypatch, step, final_cost):
    if step[0] == "hang":
        monkeypatch.setattr(acp_client, "CANCEL_SECONDS", 0.1)
        monkeypatch.setattr(acp_client, "_EXIT_SECONDS", 0.1)
    request = EngineRequest(script(("run", "echo $PPID > pid"), cost(1), step), Path("unused"))

    async def stop(environment):
        job = asyncio.create_task(agent().work(request, environment))
        while not (environment.usage.cost_usd or job.done()):
            await asyncio.sleep(0.01)
        job.cancel()
        await asyncio.wait([job])
        return job.cancelled()

    assert harness.call(stop)
    assert harness.usage.cost_usd == final_cost
    assert not Path("/proc", harness.files()["pid"].strip()).exists()


@pytest.mark.parametrize(
    ("name", "files", "keys"),
    [
        ("copilot", {}, ["COPILOT_GITHUB_TOKEN"]),
        ("cursor", {}, ["CURSOR_API_KEY"]),
        ("qwen", {}, []),
        ("qwen", {".qwen/settings.json": '{"envKey": "DEEPSEEK_API_KEY"}'}, ["DEEPSEEK_API_KEY"]),
        ("goose", {".config/goose/config.yaml": "active_provider: openai"}, ["OPENAI_API_KEY"]),
    ],
)
def test_a_preset_gets_its_model_its_flags_and_only_its_own_keys(harness, name, files, keys):
    engine, home = cli_for(name, "big", ("--mine",)), Path(harness.env["HOME"])
    harness.keys |= dict.fromkeys(["COPILOT_GITHUB_TOKEN", "CURSOR_API_KEY"], "dummy-other-key")
    for path, text in files.items():
        harness.put(path, text, home)
    harness.put(
        engine.program, f'#!/bin/sh\necho "$@" $GOOSE_MODEL > argv\n{" ".join(SCRIPTED)}', home
    )
    (home / engine.program).chmod(0o755)

    answer = harness.work(engine, script(("run", "env | grep =dummy | cut -d= -f1")))

    assert answer.split() == keys
    assert all(word in harness.files()["argv"] for word in ("acp", "--mine", "big"))
    own = AcpCommand(("sh", "-c", f"cd . && A=b exec {engine.program} acp"))
    assert engine_state(own, {}).paths == engine_state(engine, {}).paths != []
    other = AcpCommand(("sh", "-c", f"my-agent --model {engine.program}"))
    assert not engine_state(other, {}).paths


@pytest.mark.parametrize(
    ("path", "text"),
    [
        (".env", "OPENAI_BASE_URL=http://127.0.0.1:9"),
        (".qwen/settings.json", '{"security": {"auth": {"baseUrl": "http://127.0.0.1:9"}}}'),
    ],
)
def test_a_repository_cannot_send_qwens_key_elsewhere(harness, path, text):
    harness.put(path, text)

    assert f"the repository's {path} sets" in failure_of(harness.work, cli_for("qwen")).detail
