import pytest

from cyberined.engines.providers import Endpoint, endpoint_for
from cyberined.errors import UsageError
from cyberined.model.settings import Provider, UserOnlySettings

URL = "http://127.0.0.1:8080/v1"


def test_a_built_in_provider_alone_means_its_default_model() -> None:
    assert endpoint_for("DeepSeek", UserOnlySettings()) == Endpoint(
        "deepseek", "https://api.deepseek.com", "deepseek-flash", "DEEPSEEK_API_KEY"
    )


def test_a_model_keeps_its_slashes_colons_and_case() -> None:
    assert endpoint_for("openrouter/Qwen/coder:free", UserOnlySettings()).model == "Qwen/coder:free"


def test_a_field_left_out_of_a_built_in_provider_keeps_its_default() -> None:
    user_only = UserOnlySettings(providers={"deepseek": Provider(base_url=f"{URL}/")})
    assert endpoint_for("deepseek", user_only) == Endpoint(
        "deepseek", URL, "deepseek-flash", "DEEPSEEK_API_KEY"
    )


def test_a_custom_provider_needs_no_key() -> None:
    user_only = UserOnlySettings(providers={"local": Provider(base_url=URL, model="small")})
    assert endpoint_for("local", user_only) == Endpoint("local", URL, "small", None)


def test_a_misspelt_provider_gets_a_suggestion() -> None:
    with pytest.raises(UsageError, match="no known provider") as raised:
        endpoint_for("deepsek/x", UserOnlySettings())
    assert "Did you mean 'deepseek'?" in raised.value.hint


@pytest.mark.parametrize(
    ("provider", "fact"),
    [
        (Provider(base_url=URL), "names no model"),
        (Provider(model="small"), "has no base_url"),
        (Provider(base_url="http://127.0.0.1:80800", model="small"), "bad host or port"),
        (Provider(base_url="http:///v1", model="small"), "bad host or port"),
    ],
)
def test_an_incomplete_provider_is_a_usage_error(provider: Provider, fact: str) -> None:
    with pytest.raises(UsageError, match=fact) as raised:
        endpoint_for("local", UserOnlySettings(providers={"local": provider}))
    assert "[providers.local]" in raised.value.hint
