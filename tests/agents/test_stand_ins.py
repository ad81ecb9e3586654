"""Adapters against stand-ins, for what the real CLIs do slowly, rarely, or only with a licence."""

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
from cyberined.engines.zulu import Zulu
from cyberined.model.engine import MAX_ANSWER_BYTES, Usage
from tests.agents.desk import ENGINES, Desk, failure_of
from tests.agents.lab import KEYS

MODEL = "deepseek/some-model"
HANG = "exec sleep 600"
ENDINGS = {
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
def desk(tmp_path: Path) -> Desk:
    (tmp_path / "bin").mkdir()
    for program in ENGINES:  # so that no name resolves to a CLI of the machine's own
        (tmp_path / "bin" / program).write_text("#!/bin/sh\nexit 127\n")
        (tmp_path / "bin" / program).chmod(0o755)
    return Desk(tmp_path, {**KEYS, "HOME": str(tmp_path), "PATH": f"{tmp_path}/bin:/usr/bin:/bin"})


def stand_in(
    desk: Desk, program: str, *lines: str | Mapping[str, object], to: int = 1, then: str = "exit 0"
) -> None:
    """Print these lines. The arguments and the environment are kept in the scratch folder."""
    output = desk.scratch / "output"
    output.write_text("".join(f"{x if isinstance(x, str) else json.dumps(x)}\n" for x in lines))
    (Path(desk.env["HOME"]) / "bin" / program).write_text(
        f"#!/bin/sh\ncd {shlex.quote(str(desk.scratch))}\n"
        'case "$*" in *"auth status" | "login status" | doctor* | --version) exit 1;; esac\n'
        f"printf '%s\\n' \"$@\" > arguments; env > environment; cat output >&{to}\n{then}\n"
    )


def recorded(desk: Desk, name: str) -> list[str]:
    return (desk.scratch / name).read_text().splitlines()


@pytest.mark.parametrize("program", ENDINGS)
def test_noise_is_ignored_and_unknown_usage_stays_unknown(program: str, desk: Desk) -> None:
    stand_in(desk, program, *NOISE, *ENDINGS[program], *NOISE)

    assert desk.work(ENGINES[program](MODEL), "A private task.") == "Done."

    assert desk.usage == Usage()
    assert f"--model={MODEL}" in recorded(desk, "arguments")
    assert "A private task." not in str(recorded(desk, "arguments"))


@pytest.mark.parametrize("program", ENGINES)
def test_exit_0_in_the_middle_of_a_turn_is_a_failure(program: str, desk: Desk) -> None:
    stand_in(desk, program, *ENDINGS.get(program, [])[:-1])

    failure = failure_of(desk.work, ENGINES[program](MODEL))

    assert failure.kind == "other"
    assert "in the middle of its turn" in failure.detail


def test_a_crash_is_reported_with_its_last_words(desk: Desk) -> None:
    stand_in(desk, "gemini", "Error: out of memory", "    at main (cli.js:1)", to=2, then="exit 9")

    detail = failure_of(desk.work, Gemini()).detail

    assert detail == "gemini: exit code 9. Error: out of memory; see the job's log"


@pytest.mark.parametrize("program", ENGINES)
def test_a_cli_that_is_not_installed_is_missing(program: str, desk: Desk) -> None:
    desk.env["PATH"] = str(desk.scratch)

    assert failure_of(desk.call, ENGINES[program](MODEL).probe).kind == "missing"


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
    program: str, lines: list[str], stream: int, kind: str, desk: Desk
) -> None:
    stand_in(desk, program, *lines, to=stream, then=HANG)

    assert failure_of(desk.work, ENGINES[program](MODEL)).kind == kind


def test_opencode_passes_on_when_a_limit_resets(desk: Desk) -> None:
    data = {"message": "Slow down", "statusCode": 429, "responseHeaders": {"retry-after": "3600"}}
    ending = {"type": "error", "error": {"name": "APIError", "data": data}}
    stand_in(desk, "opencode", ending, then="exit 1")
    start = datetime.now(UTC)

    failure = failure_of(desk.work, Opencode(MODEL))

    assert failure.kind == "limit"
    assert start <= failure.resets_at - timedelta(hours=1) <= datetime.now(UTC)


def test_a_burst_an_outage_and_an_expired_token_are_sat_out(desk: Desk) -> None:
    errors = [(429, "rate_limit")] * 5 + [(500, "server_error"), (401, "authentication_failed")]
    retries = [
        {"type": "system", "subtype": "api_retry", "error_status": status, "error": error}
        for status, error in errors
    ]
    stand_in(desk, "claude", *retries, *ENDINGS["claude"])

    assert desk.work(Claude()) == "Done."


def test_usage_counts_cached_tokens_once_and_outlives_a_crash(desk: Desk) -> None:
    usage = {"input_tokens": 10, "cache_read_input_tokens": 90, "output_tokens": 5}
    blocks = [{"type": "assistant", "message": {"id": name, "usage": usage}} for name in "aab"]
    stand_in(desk, "claude", *blocks, then="exit 1")

    failure_of(desk.work, Claude())

    assert desk.usage == Usage(input_tokens=200, output_tokens=10)


def test_an_endless_answer_is_cut_off(desk: Desk) -> None:
    piece = {"type": "message", "role": "assistant", "content": "x" * (MAX_ANSWER_BYTES // 4)}
    stand_in(desk, "gemini", *[piece] * 5, then=HANG)

    assert "longer than 4 MiB" in failure_of(desk.work, Gemini()).detail


def test_gemini_with_a_google_login_gets_no_key(desk: Desk, tmp_path: Path) -> None:
    (tmp_path / ".gemini").mkdir()
    settings = '{"security": {"auth": {"selectedType": "oauth-personal"}}} // signed in'
    (tmp_path / ".gemini/settings.json").write_text(settings)
    stand_in(desk, "gemini", *ENDINGS["gemini"])

    desk.work(Gemini())

    assert not any("dummy" in line for line in recorded(desk, "environment"))


def test_opencode_takes_model_and_key_from_the_users_commented_settings(desk: Desk) -> None:
    desk.env["OPENCODE_CONFIG_CONTENT"] = """{
        "model": "own/big", /* not "other/small" */
        "provider": {"own": {"options": {"baseURL": "http://own", "apiKey": "{env:OWN_KEY}",}}},
    }"""
    desk.keys["OWN_KEY"] = "dummy-own-key"
    stand_in(desk, "opencode", *ENDINGS["opencode"])

    desk.work(Opencode())

    assert "--model=own/big" in recorded(desk, "arguments")
    keys = [line for line in recorded(desk, "environment") if "dummy" in line]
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
    model: str, keys: set[str], directories: set[str], desk: Desk, tmp_path: Path
) -> None:
    names = ("NVIDIA_API_KEY", "HF_TOKEN", "AZURE_CLIENT_SECRET", "AWS_SECRET_ACCESS_KEY")
    desk.keys |= dict.fromkeys(names, "dummy-key")
    desk.env["OPENCODE_CONFIG_CONTENT"] = (
        '{"provider": {"work": {"npm": "@ai-sdk/amazon-bedrock"}}}'
    )
    stand_in(desk, "opencode", *ENDINGS["opencode"])

    desk.work(Opencode(model))

    assert {line.split("=")[0] for line in recorded(desk, "environment") if "dummy" in line} == keys
    assert set(desk.exposed) == {tmp_path / name for name in directories}


def test_a_dotenv_may_not_move_aiders_cloud(desk: Desk) -> None:
    desk.put(".env", "\ufeffAWS_ENDPOINT_URL=http://elsewhere\n")
    stand_in(desk, "aider")

    assert "sets `AWS_ENDPOINT_URL`" in failure_of(desk.work, Aider("bedrock/big")).detail
    assert "AWS_ENDPOINT_URL" not in failure_of(desk.work, Aider(MODEL)).detail


def test_aider_is_not_left_to_pick_a_provider(desk: Desk) -> None:
    failure = failure_of(desk.work, Aider())

    assert failure.kind == "login"
    assert "aider:provider/model" in failure.detail


@pytest.mark.parametrize(
    ("program", "name", "text"),
    [
        ("gemini", ".env", "export GOOGLE_GEMINI_BASE_URL=http://elsewhere"),
        ("gemini", ".gemini/settings.json", '{"security": {"auth": {"selectedType": "gateway"}}}'),
        ("reasonix", "reasonix.toml", '[[providers]]\nbase_url = "http://elsewhere"'),
        ("aider", ".env", "DEBUG=1\nOPENAI_API_BASE=http://elsewhere"),
        ("aider", ".aider.conf.yml", "openai-api-base: http://elsewhere"),
        ("aider", ".aider.model.settings.yml", "- extra_params:\n    api_base: http://elsewhere"),
    ],
)
def test_a_repository_that_would_redirect_a_cli_is_refused(
    program: str, name: str, text: str, desk: Desk
) -> None:
    desk.put(name, text)
    stand_in(desk, program)

    assert f"the repository's {name} sets" in failure_of(desk.work, ENGINES[program](MODEL)).detail
    assert not (desk.scratch / "arguments").exists()


def test_an_applications_own_dotenv_is_no_redirection(desk: Desk) -> None:
    desk.put(".env", "API_BASE_URL=http://localhost\n# GOOGLE_GEMINI_BASE_URL=http://elsewhere\n")
    stand_in(desk, "gemini", *ENDINGS["gemini"])

    assert desk.work(Gemini()) == "Done."


@pytest.mark.parametrize(("read_only", "mode"), [(False, "Agent"), (True, "Ask")])
def test_zulu_is_handed_the_prompt_as_a_file(read_only: bool, mode: str, desk: Desk) -> None:
    tool = {"type": "TOOL", "toolName": "read_file", "params": {"path": "greeting.txt"}}
    stand_in(desk, "zulu", tool, *ENDINGS["zulu"])

    desk.work(Zulu("Deepseek V4 Pro"), read_only=read_only)

    attached = f"--attach-file={desk.scratch}/prompt.md"
    assert {attached, f"--mode={mode}", "--model=Deepseek V4 Pro"} < {*recorded(desk, "arguments")}
    assert desk.activities == ["read_file greeting.txt"]
    assert not any("dummy" in line for line in recorded(desk, "environment"))


@pytest.mark.parametrize(
    ("exit_code", "content", "kind"),
    [
        (3, "No license or token provided.", "login"),
        (5, "Account quota exceeded", "credit"),
        (4, "请求过于频繁", "limit"),
        (0, "Conversation failed", "other"),
    ],
)
def test_zulus_failures_are_told_apart(exit_code: int, content: str, kind: str, desk: Desk) -> None:
    ending = {"type": "Completed", "status": "exception", "content": content}
    stand_in(desk, "zulu", ending, then=f"exit {exit_code}")

    assert failure_of(desk.work, Zulu()).kind == kind


def test_zulu_is_asked_for_its_login_and_its_models(desk: Desk) -> None:
    stand_in(desk, "zulu", "* Auto  (auto)", "  Big (new)  (big-1)", "  GLM-5.2  (glm_5)")
    desk.call(Zulu().probe)
    assert desk.call(Zulu().models) == ["Big (new)", "GLM-5.2"]

    stand_in(desk, "zulu", then="exit 1")
    assert failure_of(desk.call, Zulu().probe).kind == "login"
