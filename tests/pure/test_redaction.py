import base64
import json
from urllib.parse import quote

import pytest
from hypothesis import given
from hypothesis import strategies as st

from cyberined.redaction import Secrets, is_credential

VALUE = "Zq7-xT42-m9Lk"


@pytest.mark.parametrize(
    "name",
    [
        *("GITHUB_TOKEN", "AWS_SECRET_ACCESS_KEY", "AWS_ACCESS_KEY_ID", "PGPASSWORD", "MYSQL_PWD"),
        *("DB_PASS", "npm_config__authToken", "SLACK_WEBHOOK_URL", "apiKey", "client-secret"),
        *("SECRET_KEY_BASE", "TF_TOKEN_app_terraform_io", "GH_PAT", "SENTRY_AUTH"),
    ],
)
def test_names_of_credentials(name):
    assert is_credential(name, VALUE)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *((name, VALUE) for name in ("PWD", "GIT_AUTHOR_NAME", "GIT_CONFIG_KEY_0", "KEYBOARD")),
        *((name, VALUE) for name in ("TOKENIZERS_PARALLELISM", "NEXT_PUBLIC_API_KEY", "PATH")),
        ("SSH_AUTH_SOCK", "/run/user/1000/agent"),
        ("GOOGLE_APPLICATION_CREDENTIALS", "/home/someone/key.json"),
        ("MAX_THINKING_TOKENS", "32000"),
        ("USE_AUTH", "true"),
    ],
)
def test_what_merely_sounds_like_one(name, value):
    assert not is_credential(name, value)


def test_a_token_is_known_by_its_form_under_any_name():
    assert is_credential("DEPLOY", "ghp_" + "a1" * 18)


@pytest.mark.parametrize(
    "value",
    [
        *(prefix + "a1" * 10 for prefix in ("ghp_", "sk-", "hf_", "pypi-", "xoxb-", "dckr_pat_")),
        "AKIA" + "A1" * 8,
        "eyJ" + ".".join(["a1" * 4] * 3),
        "-----BEGIN EC PRIVATE KEY",
    ],
)
def test_a_variable_needs_only_to_start_as_one(value):
    assert is_credential("DEPLOY", value)
    assert not is_credential("BRANCH", "xai-support-for-the-second-model")


@given(
    secret=st.text(st.characters(codec="utf-8", min_codepoint=33), min_size=8).map("Z9".__add__),
    around=st.text(),
)
def test_no_usual_encoding_of_a_secret_survives(secret, around):
    secrets = Secrets([secret])
    encoded = base64.b64encode(secret.encode()).decode()
    for form in (secret, json.dumps(secret)[1:-1], quote(secret, safe=""), encoded):
        assert form not in secrets.redact_text(f"{around} {form} {around}")


def test_a_plain_word_is_redacted_only_where_it_stands_as_the_secret():
    variables = {"DB_PASSWORD": "sunshine", "URL": "redis://:hello@host"}
    secrets = Secrets().add_variables(variables)

    redacted = secrets.redact_text("hello sunshine DB_PASSWORD=sunshine redis://:hello@host")

    assert redacted == "hello sunshine DB_PASSWORD=[redacted] redis://:[redacted]@host"


@pytest.mark.parametrize(
    ("name", "text"),
    [
        (".env", f"API_KEY = '{VALUE}'"),
        ("config.json", f'{{"db": {{"password": "{VALUE}", "host": "example.test"}}}}'),
        ("database.yml", f"test:\n  password: {VALUE}\n  host: example.test"),
        (".npmrc", f"//example.test/:_authToken={VALUE}"),
        ("master.key", f"{VALUE}\n"),
    ],
)
def test_the_secret_values_of_a_file_are_found_and_no_others(name, text):
    secrets = Secrets()
    secrets.add_file(name, text)

    assert secrets.redact_text(f"{VALUE} example.test") == "[redacted] example.test"


def test_each_line_of_a_private_key_is_redacted_by_itself():
    lines = ["MIIEvQIBADANBgkqhkiG9w0BAQEFAASC", "BKcwggSjAgEAAoIBAQC7VJTUt9Us8cKj"]
    secrets = Secrets()
    secrets.add_file("id", "\n".join(["-----BEGIN PRIVATE KEY-----", *lines, "-----END"]))

    assert [secrets.redact_text(line) for line in lines] == ["[redacted]"] * 2


def test_so_are_the_ends_of_one_that_a_test_runner_has_shortened():
    secrets = Secrets(["first-half-0123456789-second-half"])

    redacted = secrets.redact_text("assert 'first-half-01...89-second-half' == 'first...'")

    assert redacted == "assert '[redacted]...[redacted]' == 'first...'"
