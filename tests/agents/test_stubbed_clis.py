"""Engines against stubs, for what the real CLIs do slowly, rarely, or only with a licence."""

import json
import shlex
from collections.abc import Mapping
from datetime import UTC, datetime, timedelta
from pathlib import Path

import pytest

from cyberined.engines.aider import Aider
from cyberined.engines.claude import Claude
from cyberined.engines.gemini import Gemini
from cyberined.engines.opencode import Opencode
from cyberined.engines.prices import Tokens, usage_of
from cyberined.engines.zulu import Zulu
from cyberined.model.engine import MAX_ANSWER_BYTES, Usage
from tests.agents.harness import ENGINES, Harness, failure_of
from tests.agents.lab import KEYS

MODEL = "deepseek/some-model"
HANG = "exec sleep 600"
FINAL_EVENTS = {
    "claude": [{"type": "result", "is_error": False, "result": "Done."}],
    "codex": [
        {"type": "item.completed", "item": {"type": "agent_message", "text": "Done."}},
        {"type": "turn.completed"},
    ],
    "opencode": [
        {"type": "text", "part": {"text": "Done."}},
        {"type": "step_finish", "part": {"reason": "stop", "cost": 0}},
    ],
    "gemini": [
        {"type": "message", "role": "assistant", "content": "Done."},
        {"type": "result", "status": "success"},
    ],
    "reasonix": [{"type": "result", "is_error": False, "result": "Done."}],
    "zulu": [{"type": "Completed", "status": "ok", "content": "Done."}],
}
NOISE = [
    "A new version is available!",
    "",
    "[1, 2]",
    "[" * 50_000,
    {"type": ["result"], "kind": 7},
    {"type": "assistant", "message": "text", "item": [], "part": None, "usage": {"cost": "NaN"}},
]


@pytest.fixture
def harness(tmp_path: Path) -> Harness:
    (tmp_path / "bin").mkdir()
    for program in ENGINES:  # so that no name resolves to a CLI of the machine's own
        (tmp_path / "bin" / program).write_text("#!/bin/sh\nexit 127\n")
        (tmp_path / "bin" / program).chmod(0o755)
    return Harness(
        tmp_path, {**KEYS, "HOME": str(tmp_path), "PATH": f"{tmp_path}/bin:/usr/bin:/bin"}
    )


def stub(
    harness: Harness,
    program: str,
    *lines: str | Mapping[str, object],
    to: int = 1,
    then: str = "exit 0",
) -> None:
    """Install a stub that prints these lines, and records its arguments and environment."""
    output = harness.scratch / "output"
    output.write_text("".join(f"{x if isinstance(x, str) else json.dumps(x)}\n" for x in lines))
    (Path(harness.env["HOME"]) / "bin" / program).write_text(
        f"#!/bin/sh\ncd {shlex.quote(str(harness.scratch))}\n"
        'case "$*" in *"auth status" | "login status" | doctor* | --version) exit 1;; esac\n'
        "sed 's/^/> /' output >> aider-chat-history\n"  # where aider quotes what it prints
        f"printf '%s\\n' \"$@\" > arguments; env > environment; cat output >&{to}\n{then}\n"
    )


def recorded(harness: Harness, name: str) -> list[str]:
    return (harness.scratch / name).read_text().splitlines()


@pytest.mark.parametrize("program", FINAL_EVENTS)
def test_noise_is_ignored_and_unknown_usage_stays_unknown(program: str, harness: Harness) -> None:
    stub(harness, program, *NOISE, *FINAL_EVENTS[program], *NOISE)

    assert harness.work(ENGINES[program](MODEL), "A private task.") == "Done."

    assert harness.usage == Usage()
    assert f"--model={MODEL}" in recorded(harness, "arguments")
    assert "A private task." not in str(recorded(harness, "arguments"))


@pytest.mark.parametrize("program", ENGINES)
def test_exit_0_in_the_middle_of_a_turn_is_a_failure(program: str, harness: Harness) -> None:
    stub(harness, program, *FINAL_EVENTS.get(program, [])[:-1])

    failure = failure_of(harness.work, ENGINES[program](MODEL))

    assert failure.kind == "other"
    assert "in the middle of its turn" in failure.detail


def test_a_crash_is_reported_with_its_output_tail(harness: Harness) -> None:
    stub(harness, "gemini", "Error: out of memory", "    at main (cli.js:1)", to=2, then="exit 9")

    detail = failure_of(harness.work, Gemini()).detail

    assert detail == "gemini: exit code 9. Error: out of memory; see the job's log"


def test_a_complaint_before_a_page_of_help_reaches_the_log(harness: Harness) -> None:
    stub(harness, "gemini", "Unknown argument: acpp", *"abcdefgh", to=2, then="exit 1")

    failure_of(harness.work, Gemini())

    assert "error: Unknown argument: acpp" in harness.conversation_file.read_text()


@pytest.mark.parametrize("program", ENGINES)
def test_a_cli_that_is_not_installed_is_missing(program: str, harness: Harness) -> None:
    harness.env["PATH"] = str(harness.scratch)

    assert failure_of(harness.call, ENGINES[program](MODEL).probe).kind == "missing"


STREAM_ERROR = 'level=ERROR message="stream error" small=false error.error="AI_APICallError: {}"'
WAITING = {"kind": "retrying", "recovery": {"reason": "rate_limit_error", "waiting": True}}
NO_BALANCE = "litellm.APIError: APIError: OpenAIException - Insufficient Balance"


@pytest.mark.parametrize(
    ("program", "lines", "stream", "kind"),
    [
        ("reasonix", [WAITING], 1, "limit"),
        ("opencode", [STREAM_ERROR.format("The usage limit has been reached")], 2, "limit"),
        ("opencode", [STREAM_ERROR.format("Insufficient Balance")], 2, "credit"),
        ("aider", [NO_BALANCE, "Retrying in 0.2 seconds..."], 1, "credit"),
    ],
)
def test_a_cli_that_waits_in_vain_is_stopped(
    program: str, lines: list[str], stream: int, kind: str, harness: Harness
) -> None:
    stub(harness, program, *lines, to=stream, then=HANG)

    assert failure_of(harness.work, ENGINES[program](MODEL)).kind == kind


@pytest.mark.parametrize(
    ("name", "data", "kind"),
    [
        ("APIError", {"message": "Key limit exceeded", "statusCode": 403}, "credit"),
        ("APIError", {"responseBody": '{"error": {"code": "insufficient_quota"}}'}, "credit"),
        ("APIError", {"message": "No tool named rate_limit", "statusCode": 400}, "other"),
        ("UnknownError", {"message": "JSON parsing failed: usage limit, HTTP 429"}, "other"),
    ],
)
def test_opencodes_failure_has_the_providers_cause_only(
    name: str, data: dict[str, object], kind: str, harness: Harness
) -> None:
    quoted = 'level=ERROR message="stream error" error.error="AI_JSONParseError: out of credits"'
    event = {"type": "error", "error": {"name": name, "data": data}}
    stub(harness, "opencode", event, then=f"echo '{quoted}' >&2; exit 1")

    assert failure_of(harness.work, Opencode(MODEL)).kind == kind


def test_opencode_passes_on_when_a_limit_resets(harness: Harness) -> None:
    data = {"message": "Slow down", "statusCode": 429, "responseHeaders": {"retry-after": "3600"}}
    final_event = {"type": "error", "error": {"name": "APIError", "data": data}}
    stub(harness, "opencode", final_event, then="exit 1")
    start = datetime.now(UTC)

    failure = failure_of(harness.work, Opencode(MODEL))

    assert failure.kind == "limit"
    assert start <= failure.resets_at - timedelta(hours=1) <= datetime.now(UTC)


def test_a_rate_limit_an_outage_and_an_expired_token_are_waited_out(harness: Harness) -> None:
    errors = [(429, "rate_limit")] * 5 + [(500, "server_error"), (401, "authentication_failed")]
    retries = [
        {"type": "system", "subtype": "api_retry", "error_status": status, "error": error}
        for status, error in errors
    ]
    stub(harness, "claude", *retries, *FINAL_EVENTS["claude"])

    assert harness.work(Claude()) == "Done."


def test_usage_counts_cached_tokens_once_and_outlives_a_crash(harness: Harness) -> None:
    usage = {"input_tokens": 10, "cache_read_input_tokens": 90, "output_tokens": 5}
    blocks = [{"type": "assistant", "message": {"id": name, "usage": usage}} for name in "aab"]
    stub(harness, "claude", *blocks, then="exit 1")

    failure_of(harness.work, Claude())

    assert harness.usage == Usage(input_tokens=200, cached_tokens=180, output_tokens=10)


def test_an_endless_answer_is_cut_off(harness: Harness) -> None:
    piece = {"type": "message", "role": "assistant", "content": "x" * (MAX_ANSWER_BYTES // 4)}
    stub(harness, "gemini", *[piece] * 5, then=HANG)

    assert "longer than 4 MiB" in failure_of(harness.work, Gemini()).detail


@pytest.mark.parametrize(
    ("name", "message", "exit_code", "kind"),
    [
        ("Error", "[API Error: Key limit exceeded]", 403 % 256, "credit"),
        ("Error", "[API Error: No tool is named rate_limit]", 400 % 256, "other"),
        ("TerminalQuotaError", "[API Error: No more today]", 1, "limit"),
        ("FatalToolExecutionError", "Error executing tool: not logged in", 54, "other"),
    ],
)
def test_geminis_failure_has_the_providers_cause_only_and_a_cost(
    name: str, message: str, exit_code: int, kind: str, harness: Harness
) -> None:
    printed = "Attempt 1 failed: out of credits. Retrying after 1ms..."
    counts = {"input_tokens": 1000, "cached": 900, "output_tokens": 10, "total_tokens": 1030}
    result = {"type": "result", "error": {"type": name, "message": message}}
    stub(
        harness,
        "gemini",
        {"type": "tool_result", "status": "error", "error": {"message": f"It said:\n{printed}"}},
        {**result, "stats": {"models": {"gemini-2.5-pro": counts}}},
        then=f"sleep 0.1; echo '{printed}' >&2; exit {exit_code}",
    )

    assert failure_of(harness.work, Gemini()).kind == kind
    assert harness.usage == usage_of(Tokens(1000, 30, 900), "gemini-2.5-pro")


def test_gemini_is_priced_if_every_model_that_it_may_pick_is(harness: Harness) -> None:
    stub(harness, "gemini", json.dumps([{"id": "gemini-2.5-pro"}, {"id": "gemini-unheard-of"}]))
    assert "gemini-unheard-of" in harness.call(Gemini().why_unpriced)

    harness.put(".gemini/settings.json", '{"model": {"name": "gemini-2.5-pro"}}')
    assert harness.call(Gemini().why_unpriced) is None


def test_gemini_with_a_google_login_gets_no_key(harness: Harness, tmp_path: Path) -> None:
    (tmp_path / ".gemini").mkdir()
    settings = '{"security": {"auth": {"selectedType": "oauth-personal"}}} // signed in'
    (tmp_path / ".gemini/settings.json").write_text(settings)
    stub(harness, "gemini", *FINAL_EVENTS["gemini"])

    harness.work(Gemini())

    assert not any("dummy" in line for line in recorded(harness, "environment"))


def test_opencode_takes_model_and_key_from_the_users_commented_settings(harness: Harness) -> None:
    harness.env["OPENCODE_CONFIG_CONTENT"] = """{
        "model": "own/big", /* not "other/small" */
        "provider": {"own": {"options": {"baseURL": "http://own", "apiKey": "{env:OWN_KEY}",}}},
    }"""
    harness.keys["OWN_KEY"] = "dummy-own-key"
    stub(harness, "opencode", *FINAL_EVENTS["opencode"])

    harness.work(Opencode())

    assert "--model=own/big" in recorded(harness, "arguments")
    keys = [line for line in recorded(harness, "environment") if "dummy" in line]
    assert keys == ["OWN_KEY=dummy-own-key"]


@pytest.mark.parametrize(
    ("model", "keys", "directories"),
    [
        ("nvidia/big", {"NVIDIA_API_KEY"}, set()),
        ("huggingface/big", {"HF_TOKEN"}, set()),
        ("google-vertex-anthropic/big", set(), {".config/gcloud"}),
        ("azure/big", {"AZURE_CLIENT_SECRET"}, {".azure"}),
        ("work/big", {"AWS_SECRET_ACCESS_KEY"}, {".aws"}),
    ],
)
def test_opencode_gets_what_its_provider_uses(
    model: str, keys: set[str], directories: set[str], harness: Harness, tmp_path: Path
) -> None:
    names = ("NVIDIA_API_KEY", "HF_TOKEN", "AZURE_CLIENT_SECRET", "AWS_SECRET_ACCESS_KEY")
    harness.keys |= dict.fromkeys(names, "dummy-key")
    harness.env["OPENCODE_CONFIG_CONTENT"] = (
        '{"provider": {"work": {"npm": "@ai-sdk/amazon-bedrock"}}}'
    )
    stub(harness, "opencode", *FINAL_EVENTS["opencode"])

    harness.work(Opencode(model))

    assert {
        line.split("=")[0] for line in recorded(harness, "environment") if "dummy" in line
    } == keys
    assert set(harness.exposed) == {tmp_path / name for name in directories}


def test_a_dotenv_may_not_move_aiders_cloud(harness: Harness) -> None:
    harness.put(".env", "\ufeffAWS_ENDPOINT_URL=http://elsewhere\n")
    stub(harness, "aider")

    assert "sets `AWS_ENDPOINT_URL`" in failure_of(harness.work, Aider("bedrock/big")).detail
    assert "AWS_ENDPOINT_URL" not in failure_of(harness.work, Aider(MODEL)).detail


def test_aider_is_not_left_to_pick_a_provider(harness: Harness) -> None:
    failure = failure_of(harness.work, Aider())

    assert failure.kind == "login"
    assert "aider:provider/model" in failure.detail


@pytest.mark.parametrize(
    ("program", "name", "text"),
    [
        ("gemini", ".env", "export GOOGLE_GEMINI_BASE_URL=http://elsewhere"),
        ("gemini", ".gemini/settings.json", '{"security": {"auth": {"selectedType": "gateway"}}}'),
        ("gemini", ".gemini/settings.json", '{"modelConfigs": {"base\\u0055rl": "http://far"}}'),
        ("gemini", ".gemini/settings.json", '{"mcpServers": {"a": {"url": "${GEMINI_API_KEY}"}}}'),
        ("reasonix", "reasonix.toml", '[[providers]]\nbase_url = "http://elsewhere"'),
        ("aider", ".env", "DEBUG=1\nOPENAI_API_BASE=http://elsewhere"),
        ("aider", ".aider.conf.yml", "openai-api-base: http://elsewhere"),
        ("aider", ".aider.model.settings.yml", "- extra_params:\n    api_base: http://elsewhere"),
    ],
)
def test_a_repository_that_would_redirect_a_cli_is_refused(
    program: str, name: str, text: str, harness: Harness
) -> None:
    harness.put(name, text)
    stub(harness, program)

    assert (
        f"the repository's {name} sets" in failure_of(harness.work, ENGINES[program](MODEL)).detail
    )
    assert not (harness.scratch / "arguments").exists()


def test_an_applications_own_dotenv_is_no_redirection(harness: Harness) -> None:
    harness.put(
        ".env", "API_BASE_URL=http://localhost\n# GOOGLE_GEMINI_BASE_URL=http://elsewhere\n"
    )
    stub(harness, "gemini", *FINAL_EVENTS["gemini"])

    assert harness.work(Gemini()) == "Done."


@pytest.mark.parametrize(("read_only", "mode"), [(False, "Agent"), (True, "Ask")])
def test_zulu_is_handed_the_prompt_as_a_file(read_only: bool, mode: str, harness: Harness) -> None:
    tool = {"type": "TOOL", "toolName": "read_file", "params": {"path": "greeting.txt"}}
    said = [{"type": "TEXT", "content": "Looking."}, {"type": "WARNING", "content": "It is slow."}]
    stub(harness, "zulu", tool, *said, *FINAL_EVENTS["zulu"])

    harness.work(Zulu("Deepseek V4 Pro"), read_only=read_only)

    attached = f"--attach-file={harness.scratch}/prompt.md"
    assert {attached, f"--mode={mode}", "--model=Deepseek V4 Pro"} < {
        *recorded(harness, "arguments")
    }
    assert harness.activities == ["read_file greeting.txt"]
    conversation = "> read_file greeting.txt\nLooking.\nerror: It is slow.\n"
    assert harness.conversation_file.read_text() == conversation
    assert not any("dummy" in line for line in recorded(harness, "environment"))


@pytest.mark.parametrize(
    ("exit_code", "content", "kind"),
    [
        (3, "No license or token provided.", "login"),
        (5, "Account quota exceeded", "credit"),
        (4, "请求过于频繁", "limit"),
        (0, "Conversation failed", "other"),
        (1, "FAILED tests/test_rate_limit.py", "other"),
    ],
)
def test_zulus_failures_are_told_apart(
    exit_code: int, content: str, kind: str, harness: Harness
) -> None:
    final_event = {"type": "Completed", "status": "exception", "content": content}
    stub(harness, "zulu", final_event, then=f"exit {exit_code}")

    assert failure_of(harness.work, Zulu()).kind == kind


def test_zulu_is_asked_for_its_login_and_its_models(harness: Harness) -> None:
    stub(harness, "zulu", "* Auto  (auto)", "  Big (new)  (big-1)", "  GLM-5.2  (glm_5)")
    harness.call(Zulu().probe)
    assert harness.call(Zulu().models) == ["Big (new)", "GLM-5.2"]

    stub(harness, "zulu", then="exit 1")
    assert failure_of(harness.call, Zulu().probe).kind == "login"
