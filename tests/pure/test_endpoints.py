"""Which of the machine's ports an engine's settings open to its jobs."""

import json
from pathlib import Path
from urllib.parse import urlsplit

import pytest

from cyberined.engines.acp import AcpCommand
from cyberined.engines.command import CommandEngine
from cyberined.engines.registry import cli_for, engine_for, engine_state
from cyberined.model.engine import CLIS
from cyberined.model.settings import Provider, UserOnlySettings

A, B, APP = "http://localhost:4000/v1", "http://127.0.0.1:4001", "http://localhost:3000"
UNRELATED = dict.fromkeys(("API_URL", "BASE_URL", "AWS_ENDPOINT_URL", "VITE_API_BASE", "HOST"), APP)


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))


def ports(engine, env=None, user_only=None):
    state = engine_state(engine, UNRELATED | (env or {}), user_only, Path("/project"))
    urls = map(urlsplit, state.endpoints)
    return {url.port for url in urls if url.hostname in ("localhost", "127.0.0.1", "::1")}


@pytest.mark.parametrize("name", CLIS)
def test_a_cli_with_no_settings_gets_only_the_providers_in_the_users_file(name):
    assert ports(cli_for(name)) == set()
    assert ports(cli_for(name), {}, UserOnlySettings(providers={"p": Provider(base_url=A)})) == {
        4000
    }


@pytest.mark.parametrize(
    ("name", "env", "expected"),
    [
        ("claude", {"ANTHROPIC_BASE_URL": A, "OPENAI_BASE_URL": B}, {4000}),
        ("claude", {"ANTHROPIC_BEDROCK_BASE_URL": A}, {4000}),
        ("claude", {"ANTHROPIC_BASE_URL": "http://localhost:port"}, set()),
        ("codex", {"ANTHROPIC_BASE_URL": A, "OPENAI_BASE_URL": B}, {4001}),
        ("gemini", {"GOOGLE_GEMINI_BASE_URL": A}, {4000}),
        ("copilot", {"COPILOT_PROVIDER_BASE_URL": A}, {4000}),
        ("aider", {"AIDER_OPENAI_API_BASE": A, "OLLAMA_API_BASE": B}, {4000, 4001}),
        ("aider", {"AIDER_MODEL": "lm_studio/qwen"}, {1234}),
        ("goose", {"OLLAMA_HOST": "0.0.0.0"}, {11434}),
        ("goose", {"OLLAMA_HOST": ":11435"}, {11435}),
        ("goose", {"OLLAMA_HOST": "[::1]:11436"}, {11436}),
        ("goose", {"OLLAMA_HOST": ""}, set()),
        (
            "opencode",
            {
                "OPENCODE_CONFIG_CONTENT": '{"provider":{"p":{"options":{"baseURL":"{env:X}"}}}}',
                "X": A,
            },
            {4000},
        ),
    ],
)
def test_variables(name, env, expected):
    assert ports(cli_for(name), env) == expected


@pytest.mark.parametrize(
    ("name", "path", "content", "expected"),
    [
        (
            "claude",
            ".claude/settings.json",
            {
                "env": {"ANTHROPIC_BASE_URL": A, "https_proxy": "localhost:3128", "base_url": APP}
                | UNRELATED,
                "permissions": {"allow": [f"Bash(curl {APP})", APP]},
            },
            {4000, 3128},
        ),
        (
            "claude",
            ".claude.json",
            {
                "mcpServers": {
                    "mine": {"url": "${UNSET:-http://localhost:4000}/mcp"},
                    "off": {"url": APP},
                    "browser": {"args": [f"--base-url={APP}"], "env": {"BASE_URL": APP}},
                },
                "projects": {
                    "/project": {"mcpServers": {"a": {"url": B}}, "disabledMcpServers": ["off"]},
                    "/other": {"mcpServers": {"b": {"url": APP}}},
                },
            },
            {4000, 4001},
        ),
        ("claude", ".claude/settings.json", '{"env": [', set()),
        (
            "codex",
            ".codex/config.toml",
            f'[model_providers.p]\nbase_url = "{A}"\n[mcp_servers.a]\nurl = "{B}"\n'
            f'[mcp_servers.b]\nurl = "{APP}"\nenabled = false\n'
            f'[shell_environment_policy.set]\nbase_url = "{APP}"',
            {4000, 4001},
        ),
        ("codex", ".codex/config.toml", 'model_provider = "lmstudio"', {1234}),
        (
            "opencode",
            ".config/opencode/opencode.jsonc",
            f'// mine\n{{"model": "ollama/q", "mcp": {{"a": {{"url": "{A}"}}}},}}',
            {4000, 11434},
        ),
        ("gemini", ".gemini/settings.json", {"mcpServers": {"a": {"httpUrl": A}}}, {4000}),
        ("gemini", ".env", f"GOOGLE_GEMINI_BASE_URL={A}\nAPI_URL={APP}", {4000}),
        (
            "aider",
            ".aider.conf.yml",
            f"openai-api-base: {A}\nset-env:\n- OLLAMA_API_BASE={B}\n- API_URL={APP}",
            {4000, 4001},
        ),
        ("aider", ".aider.model.settings.yml", f"- extra_params:\n    api_base: {A}", {4000}),
        ("aider", ".aider.conf.yml", "a: [", set()),
        ("reasonix", ".reasonix/config.toml", f'[[providers]]\nbase_url = "{A}"', {4000}),
        ("qwen", ".qwen/settings.json", {"modelProviders": {"openai": [{"baseUrl": A}]}}, {4000}),
        ("goose", ".config/goose/config.yaml", "GOOSE_PROVIDER: ollama", {11434}),
    ],
)
def test_settings_files(name, path, content, expected, tmp_path):
    (tmp_path / path).parent.mkdir(parents=True, exist_ok=True)
    (tmp_path / path).write_text(content if isinstance(content, str) else json.dumps(content))

    assert ports(cli_for(name)) == expected
    assert ports(CommandEngine((name, "-p"))) == {*expected, 11434}


@pytest.mark.parametrize(
    ("name", "args", "expected"),
    [
        ("claude", ["--settings", json.dumps({"env": {"ANTHROPIC_BASE_URL": A}})], {4000}),
        ("claude", ["--mcp-config=~/servers.json"], {4001}),
        ("claude", ["--allowedTools", f"Bash(curl {APP})", "--append-system-prompt", APP], set()),
        ("codex", ["-c", f'model_providers.p.base_url="{A}"'], {4000}),
        ("codex", [f'--config=model_providers.p={{name="p", base_url="{A}"}}'], {4000}),
        ("codex", ["--oss"], {11434, 1234}),
        ("aider:ollama_chat/qwen", ["--openai-api-base", A], {4000, 11434}),
        ("opencode:ollama-cloud/qwen", [], set()),
    ],
)
def test_flags(name, args, expected, tmp_path):
    (tmp_path / "servers.json").write_text(json.dumps({"mcpServers": {"a": {"url": B}}}))
    user_only = UserOnlySettings(engine_args={name.partition(":")[0]: args})

    assert ports(engine_for(name, None, user_only)) == expected


@pytest.mark.parametrize("kind", [CommandEngine, AcpCommand])
def test_a_users_own_command(kind):
    line = f"OLLAMA_HOST=localhost:4002 agent --to '{B}' --allow 'Bash(curl {APP})'"

    assert ports(kind(("sh", "-c", line)), {"OPENAI_BASE_URL": A}) == {4000, 4001, 4002, 11434}
