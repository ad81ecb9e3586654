"""Each real CLI gets the credentials that it would use by hand, and no others."""

import json
from pathlib import Path

import pytest

from cyberined.engines.aider import Aider
from cyberined.engines.claude import Claude
from cyberined.engines.codex import Codex
from cyberined.engines.gemini import Gemini
from cyberined.engines.opencode import Opencode
from tests.agents.harness import ENGINES, Harness, each, failure_of
from tests.agents.lab import Lab
from tests.agents.model.script import Rule
from tests.agents.test_logins_and_settings import STORED, log_in
from tests.agents.test_real_clis import spy_on_environment

CLOUD_KEYS = {
    "AWS_ACCESS_KEY_ID": "AKIAEXPORTED",
    "AWS_SECRET_ACCESS_KEY": "dummy-aws-secret",
    "AWS_SESSION_TOKEN": "dummy-aws-session",
    "AZURE_CLIENT_SECRET": "dummy-azure-secret",
    "GITHUB_TOKEN": "dummy-github-token",
}
AWS_FILE = "[default]\naws_access_key_id = AKIASTORED\naws_secret_access_key = dummy\n"
BEDROCK_MODEL = "anthropic.claude-opus-4-5-20251101-v1:0"


def keys_sent(lab: Lab) -> set[str]:
    return {request.key for request in lab.requests()}


def cloud_keys_in(environments: Path) -> set[str]:
    return {name for name, key in CLOUD_KEYS.items() if key in environments.read_text()}


def configure_claude(lab: Lab, harness: Harness, where: str, **variables: str) -> None:
    if where == "environment":
        harness.env |= variables
    else:
        lab.put(where, json.dumps({"env": variables}))


@each("claude")
@pytest.mark.parametrize("where", ["environment", ".claude/settings.json", ".claude.json"])
@pytest.mark.parametrize("variable", ["ANTHROPIC_AUTH_TOKEN", "ANTHROPIC_API_KEY"])
def test_a_gateway_gets_its_own_key_and_never_the_subscription(
    where: str, variable: str, lab: Lab, harness: Harness
) -> None:
    log_in(lab)
    configure_claude(lab, harness, where, ANTHROPIC_BASE_URL=lab.url)
    harness.keys = {
        variable: "dummy-gateway-key",
        "ANTHROPIC_CUSTOM_HEADERS": "X-Team: dummy-team",
        "CLAUDE_CODE_OAUTH_TOKEN": STORED,
    }

    harness.work(Claude())

    (request,) = lab.requests()
    assert (request.key, request.headers["x-team"]) == ("dummy-gateway-key", "dummy-team")
    assert STORED not in str(request.headers)


@each("claude")
def test_a_gateway_without_a_key_of_its_own_gets_the_login(lab: Lab, harness: Harness) -> None:
    log_in(lab)
    harness.env["ANTHROPIC_BASE_URL"] = lab.url
    harness.keys.clear()

    harness.work(Claude())

    assert keys_sent(lab) == {STORED}


@each("claude")
def test_an_auth_token_beats_the_stored_login_as_it_does_by_hand(
    lab: Lab, harness: Harness
) -> None:
    log_in(lab)
    harness.keys["ANTHROPIC_AUTH_TOKEN"] = "dummy-token"

    harness.work(Claude())

    assert keys_sent(lab) == {"dummy-token"}


@each("claude", "codex", "opencode", "gemini", "reasonix", "aider")
def test_an_engine_outside_a_cloud_gets_none_of_its_credentials(
    program: str, lab: Lab, harness: Harness
) -> None:
    harness.keys |= CLOUD_KEYS
    switch = {"env": {"CLAUDE_CODE_USE_BEDROCK": "1"}}
    harness.put(".claude/settings.json", json.dumps(switch))
    environments = spy_on_environment(lab, program)

    harness.work(ENGINES[program]())

    assert (cloud_keys_in(environments), harness.exposed) == (set(), [])


def work_on_bedrock(program: str, lab: Lab, harness: Harness) -> None:
    endpoint = f"{lab.url}/{program}"
    harness.env["AWS_REGION"] = "us-east-1"
    if program == "codex":
        lab.put(
            ".codex/config.toml",
            'model = "mock"\nmodel_provider = "amazon-bedrock"\n[analytics]\nenabled = false\n'
            f'[model_providers.amazon-bedrock]\nbase_url = "{endpoint}/v1"\n',
        )
        harness.work(Codex())
        return
    if program == "claude":
        variables = {"CLAUDE_CODE_USE_BEDROCK": "1", "ANTHROPIC_BEDROCK_BASE_URL": endpoint}
        configure_claude(lab, harness, ".claude/settings.json", **variables)
        engine = Claude(BEDROCK_MODEL)
    elif program == "opencode":
        lab.use_own_catalogue()
        provider = {"amazon-bedrock": {"options": {"endpoint": endpoint, "profile": "default"}}}
        if "AWS_ACCESS_KEY_ID" in harness.keys:
            del provider["amazon-bedrock"]["options"]["profile"]
        harness.env["OPENCODE_CONFIG_CONTENT"] = json.dumps({"provider": provider})
        engine = Opencode(f"amazon-bedrock/{BEDROCK_MODEL}")
    else:
        harness.env["AWS_BEDROCK_RUNTIME_ENDPOINT"] = endpoint
        engine = Aider(f"bedrock/{BEDROCK_MODEL}")
    assert "The mock dislikes this request" in failure_of(harness.work, engine).detail


@each("claude", "codex", "opencode", "aider")
def test_bedrock_is_signed_with_the_exported_aws_key(
    program: str, lab: Lab, harness: Harness
) -> None:
    harness.keys |= CLOUD_KEYS
    environments = spy_on_environment(lab, program)

    work_on_bedrock(program, lab, harness)

    assert keys_sent(lab) == {"AKIAEXPORTED"}
    assert lab.requests()[-1].headers["x-amz-security-token"] == "dummy-aws-session"
    assert cloud_keys_in(environments) == {name for name in CLOUD_KEYS if name.startswith("AWS")}


@each("claude", "codex", "opencode", "aider")
def test_bedrock_is_signed_with_the_stored_aws_key(
    program: str, lab: Lab, harness: Harness
) -> None:
    lab.put(".aws/credentials", AWS_FILE)

    work_on_bedrock(program, lab, harness)

    assert keys_sent(lab) == {"AKIASTORED"}
    assert set(harness.exposed) == {lab.home / ".aws"}


@each("claude", "codex")
def test_a_bedrock_api_key_keeps_the_aws_account_out(
    program: str, lab: Lab, harness: Harness
) -> None:
    harness.keys |= {**CLOUD_KEYS, "AWS_BEARER_TOKEN_BEDROCK": "dummy-bedrock-key"}
    environments = spy_on_environment(lab, program)

    work_on_bedrock(program, lab, harness)

    assert keys_sent(lab) == {"dummy-bedrock-key"}
    assert (cloud_keys_in(environments), harness.exposed) == (set(), [])


def google_credentials(lab: Lab) -> Path:
    account = {
        "type": "external_account",
        "audience": "//iam.googleapis.com/locations/global/workloadIdentityPools/p/providers/p",
        "subject_token_type": "urn:ietf:params:oauth:token-type:jwt",
        "token_url": f"{lab.url}/token",
        "credential_source": {"file": str(lab.put("google/token", "dummy-google-token"))},
    }
    return lab.put("google/account.json", json.dumps(account))


@each("gemini")
def test_gemini_on_vertex_uses_the_file_that_its_settings_name(lab: Lab, harness: Harness) -> None:
    account = google_credentials(lab)
    harness.env |= {"GOOGLE_CLOUD_PROJECT": "p", "GOOGLE_CLOUD_LOCATION": "us-east5"}
    harness.env["GOOGLE_VERTEX_BASE_URL"] = lab.url
    lab.put(".gemini/settings.json", '{"security": {"auth": {"selectedType": "vertex-ai"}}}')
    lab.put(".gemini/.env", f'export GOOGLE_APPLICATION_CREDENTIALS="{account}" # at work\n')

    assert harness.work(Gemini()) == "Done."

    assert keys_sent(lab) == {"dummy-google-token"}
    assert set(harness.exposed) == {lab.home / ".config/gcloud", account}


@each("claude")
def test_claude_on_vertex_is_shown_the_file_that_its_settings_name(
    lab: Lab, harness: Harness
) -> None:
    """Check without a request, as claude exchanges its tokens only with Google's servers."""
    variables = {"CLAUDE_CODE_USE_VERTEX": "1", "GOOGLE_APPLICATION_CREDENTIALS": "account.json"}
    configure_claude(lab, harness, ".claude/settings.json", **variables)

    harness.call(Claude().probe)

    assert set(harness.exposed) == {lab.home / ".config/gcloud", harness.checkout / "account.json"}


@each("claude")
def test_foundry_gets_its_own_key(lab: Lab, harness: Harness) -> None:
    harness.env |= {"CLAUDE_CODE_USE_FOUNDRY": "1", "ANTHROPIC_FOUNDRY_BASE_URL": lab.url}
    harness.keys |= {**CLOUD_KEYS, "ANTHROPIC_FOUNDRY_API_KEY": "dummy-foundry-key"}
    environments = spy_on_environment(lab, "claude")

    harness.work(Claude())

    assert keys_sent(lab) == {"dummy-foundry-key"}
    assert (cloud_keys_in(environments), harness.exposed) == (set(), [])


@each("claude")
def test_a_gateway_that_signs_for_bedrock_keeps_the_aws_account_out(
    lab: Lab, harness: Harness
) -> None:
    harness.env["CLAUDE_CODE_SKIP_BEDROCK_AUTH"] = "1"
    harness.keys |= {**CLOUD_KEYS, "ANTHROPIC_AUTH_TOKEN": "dummy-gateway-key"}
    environments = spy_on_environment(lab, "claude")

    work_on_bedrock("claude", lab, harness)

    assert keys_sent(lab) == {"dummy-gateway-key"}
    assert (cloud_keys_in(environments), harness.exposed) == (set(), [])


@each("codex")
def test_codex_gets_the_headers_of_its_provider(lab: Lab, harness: Harness) -> None:
    lab.put(
        ".codex/config.toml",
        'model = "mock"\nmodel_provider = "own"\n[analytics]\nenabled = false\n'
        f'[model_providers.own]\nname = "own"\nbase_url = "{lab.url}/v1"\n'
        'env_key = "MY_GATEWAY_KEY"\nenv_http_headers = {X-Team = "TEAM_TOKEN"}\n',
    )
    harness.keys |= {"MY_GATEWAY_KEY": "dummy-gateway-key", "TEAM_TOKEN": "dummy-team"}

    harness.work(Codex())

    (request,) = lab.requests()
    assert (request.key, request.headers["x-team"]) == ("dummy-gateway-key", "dummy-team")


@each("claude")
def test_claude_takes_nothing_from_a_session_around_cyberine(lab: Lab, harness: Harness) -> None:
    gone = "/proc/outer-session"  # as unusable as a path that the sandbox hides
    harness.env |= {
        "CLAUDECODE": "1",
        "CLAUDE_CODE_CHILD_SESSION": "1",
        "CLAUDE_CODE_SESSION_ID": "outer-session",
        "CLAUDE_CODE_TMPDIR": gone,
        "CLAUDE_CODE_CHILD_NOTES_DIR": f"{gone}/started",
        "CLAUDE_CODE_MESSAGING_SOCKET": f"{gone}/1.sock",
        "CLAUDE_ENV_FILE": f"{gone}/env",
    }
    lab.script(Rule(run=["env > seen.txt"]))

    harness.work(Claude())

    assert "outer-session" not in harness.files()["seen.txt"]
    assert f"CLAUDE_CODE_TMPDIR={harness.scratch}/" in harness.files()["seen.txt"]
