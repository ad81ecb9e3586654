"""The pure functions that the CLI engines share."""

from datetime import UTC, datetime, timedelta, timezone
from pathlib import Path

import pytest

from cyberined.engines.failures import ReportedError, failure_stated_in, reset_time
from cyberined.engines.prices import Tokens, usage_of
from cyberined.engines.providers import key_variables, model_keys
from cyberined.engines.registry import cli_for, engine_state
from cyberined.model.engine import Usage
from cyberined.model.settings import UserOnlySettings

OVER_QUOTA = "You exceeded your current quota, please check your plan and billing details. See"


@pytest.mark.parametrize(
    ("message", "kind"),
    [
        (f"429 {OVER_QUOTA} https://platform.openai.com/docs/guides/error-codes", "credit"),
        (f"429 {OVER_QUOTA} https://ai.google.dev/gemini-api/docs/rate-limits", "limit"),
        ("API key not valid. Please pass a valid API key.", "login"),
        ("exceeded retry limit, last status: 429 Too Many Requests", "limit"),
        ("You've hit your 5-hour limit", "limit"),
        ("Selected model is at capacity. Please try a different model.", "overload"),
        ("We're currently experiencing high demand, which may cause temporary errors", "overload"),
        ("unexpected status 503 Service Unavailable", "overload"),
        ("cannot parse line 401 of the file", "other"),
        ("the prompt exceeds the context limit", "other"),
    ],
)
def test_error_messages_are_classified(message: str, kind: str) -> None:
    assert ReportedError(message).kind == kind


NOW = datetime(2030, 6, 1, 10, 0, tzinfo=timezone(timedelta(hours=2)))


@pytest.mark.parametrize(
    ("limit", "expected"),
    [
        ("Please retry in 12.5s.", NOW + timedelta(seconds=12.5)),
        ("Your quota will reset after 1h2m3s.", NOW + timedelta(seconds=3723)),
        ("Try again in 2 days, 5 minutes", NOW + timedelta(days=2, minutes=5)),
        ("Try again at 12:05 PM.", datetime(2030, 6, 1, 10, 6, tzinfo=UTC)),
        ("or try again at Jun 3rd, 2030 12:30 AM.", datetime(2030, 6, 2, 22, 31, tzinfo=UTC)),
        ("Try again at Feb 31st, 2030 1:00 AM.", None),
        ("Retry in 9999999 days", None),
        ("Try again later.", None),
    ],
)
def test_a_reset_time_is_read_from_the_message(limit: str, expected: datetime | None) -> None:
    assert reset_time(limit, NOW) == expected


def test_model_keys_are_known_by_provider_and_other_tokens_are_left_alone() -> None:
    env = {"GROQ_API_KEY": "groq", "XAI_API_KEY": "", "GITHUB_TOKEN": "github"}

    assert model_keys(env, UserOnlySettings()) == {"GROQ_API_KEY": "groq"}
    assert key_variables("minimax-cn-coding-plan") == ("MINIMAX_API_KEY",)
    assert key_variables("some-local-server") == ()


@pytest.mark.parametrize(
    ("program", "variable", "login", "history"),
    [
        ("claude", "CLAUDE_CONFIG_DIR", ".credentials.json", "projects"),
        ("claude", "ANTHROPIC_CONFIG_DIR", "credentials/work.json", "sessions"),
        ("codex", "CODEX_HOME", "auth.json", "state_5.sqlite-wal"),
        ("gemini", "GEMINI_CLI_HOME", ".gemini/oauth_creds.json", ".gemini/tmp"),
        ("opencode", "XDG_DATA_HOME", "opencode/auth.json", "opencode/opencode.db"),
    ],
)
def test_login_and_history_are_found_where_a_variable_moves_them(
    program: str,
    variable: str,
    login: str,
    history: str,
    tmp_path: Path,
    monkeypatch: pytest.MonkeyPatch,
) -> None:
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    for name in (login, history):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()

    state = engine_state(cli_for(program), {variable: str(tmp_path)})

    assert (state.logins, state.history) == ([tmp_path / login], [tmp_path / history])


@pytest.mark.parametrize(
    ("error", "kind"),
    [
        (ReportedError("Key limit exceeded (total limit)", 403), "credit"),
        (ReportedError("Flagged by moderation", 403), "other"),
        (ReportedError("Unknown tool check_rate_limit, quota or authentication", 400), "other"),
        (ReportedError("unexpected status 400: no file tests/test_rate_limit.py"), "other"),
        (ReportedError("Try later", 429, "insufficient_quota"), "credit"),
        (ReportedError("No", 401), "login"),
        (ReportedError("Overloaded", 529), "overload"),
        (ReportedError("The operator + is overloaded twice", 400), "other"),
    ],
)
def test_a_code_or_a_status_outranks_the_wording(error: ReportedError, kind: str) -> None:
    assert error.kind == kind


@pytest.mark.parametrize(
    ("line", "kind"),
    [
        ("Usage limit reached. Try again in 2h", "limit"),
        ("API Error: 429 {}", "limit"),
        ("API Error: 529 Overloaded", "overload"),
        ("error: overloaded function is ambiguous", "other"),
        ("Error: Invalid API key", "login"),
        ("openai.RateLimitError: Error code: 429 - insufficient_quota", "credit"),
        ("FAILED tests/test_rate_limit.py::test_unauthorized - assert 401 == 200", "other"),
        ("E   RateLimitError: rate limit exceeded", "other"),
        ("Rate limit exceeded returns 429 ... FAIL", "other"),
        ("Unauthorized: no token\n  1 failing", "other"),
        ("429 passed, 1 failed", "other"),
        ("error: cannot find value `quota` in this scope", "other"),
        ("authentication.test.ts: 1 failed", "other"),
    ],
)
def test_a_command_has_a_cause_only_if_a_line_states_it(line: str, kind: str) -> None:
    assert failure_stated_in(f"working\n{line}") == kind


def test_tokens_are_priced_by_the_request_and_cached_ones_cost_less() -> None:
    one = usage_of(Tokens(100_000, 1000), "gpt-6.2-sol")
    cached = usage_of(Tokens(100_000, 1000, cache_read=90_000), "own/gpt-6.2-sol", provider="own")
    ten = usage_of(Tokens(1_000_000, 10_000), "gpt-6.2-sol", requests=10)

    assert 0 < cached.cost_usd < one.cost_usd / 2
    assert ten.cost_usd == pytest.approx(10 * one.cost_usd)
    assert ((one + cached).cached_tokens, (Usage() + one).cost_estimated) == (90_000, True)
    reported = usage_of(Tokens(1, 1), "gpt-6.2-sol", cost_usd=5)
    assert reported == Usage(input_tokens=1, output_tokens=1, cost_usd=5)
    assert usage_of(Tokens(1, 1), "us.anthropic.claude-sonnet-4-5-20250929-v1:0").cost_usd
    assert usage_of(Tokens(1, 1), "unheard-of") == Usage(input_tokens=1, output_tokens=1)
