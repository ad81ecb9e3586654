"""Whose login, provider and settings the real CLIs end up using."""

import json

from cyberined.engines.aider import Aider
from cyberined.engines.claude import Claude
from cyberined.engines.codex import Codex
from cyberined.engines.opencode import Opencode
from cyberined.engines.reasonix import Reasonix
from cyberined.model.plan import strict_object
from tests.agents.harness import ENGINES, Harness, each, failure_of
from tests.agents.lab import KEYS, Lab
from tests.agents.model.script import LIMIT_RESETS_AT, Rule

STORED = "dummy-stored-login"
STORED_LOGINS = {
    ".claude/.credentials.json": {
        "claudeAiOauth": {
            "accessToken": STORED,
            "expiresAt": 4_102_444_800_000,
            "scopes": ["user:inference"],
        }
    },
    ".codex/auth.json": {"OPENAI_API_KEY": STORED},
    ".local/share/opencode/auth.json": {"deepseek": {"type": "api", "key": STORED}},
}


def log_in(lab: Lab) -> None:
    for name, login in STORED_LOGINS.items():
        lab.put(name, json.dumps(login))


@each("claude", "codex", "opencode")
def test_a_stored_login_beats_an_exported_key(program: str, lab: Lab, harness: Harness) -> None:
    log_in(lab)

    assert harness.work(ENGINES[program](), "MOCK-SAY Hello.") == "Hello."

    assert {request.key for request in lab.requests()} == {STORED}


@each("claude", "codex")
def test_a_key_in_pass_env_beats_the_stored_login(program: str, lab: Lab, harness: Harness) -> None:
    log_in(lab)
    variable = {"claude": "ANTHROPIC_API_KEY", "codex": "OPENAI_API_KEY"}[program]
    harness.env[variable] = KEYS[variable]

    harness.work(ENGINES[program]())

    assert {request.key for request in lab.requests()} == {KEYS[variable]}


@each("claude", "codex")
def test_a_usage_limit_keeps_the_work_and_tells_when_it_resets(
    program: str, lab: Lab, harness: Harness
) -> None:
    log_in(lab)
    lab.script(Rule(write={"half.txt": "half\n"}, refuse="limit"))

    failure = failure_of(harness.work, ENGINES[program]())

    # codex gives no seconds, so its limit may last until the end of the minute.
    resets_at = LIMIT_RESETS_AT + 60 * (program == "codex")
    assert (failure.kind, failure.resets_at.timestamp()) == ("limit", resets_at)
    assert harness.files()["half.txt"] == "half\n"


@each("claude", "codex")
def test_the_schema_is_sent_and_the_answer_is_json(
    program: str, lab: Lab, harness: Harness
) -> None:
    schema = strict_object(winner={"type": "string"})
    lab.script(Rule(when=r"Candidate (?P<letter>\w): good", say='{"winner": "$letter"}'))
    prompt = "Candidate A: bad\nCandidate B: good"

    answer = harness.work(ENGINES[program](), prompt, read_only=True, schema=schema)

    assert json.loads(answer) == {"winner": "B"}
    assert lab.requests()[0].schema_sent["properties"] == schema["properties"]


@each("claude", "codex")
def test_a_model_named_like_a_flag_stays_a_name(program: str, lab: Lab, harness: Harness) -> None:
    harness.work(ENGINES[program]("--version"))

    assert lab.requests()[0].model == "--version"


@each("claude", "codex")
def test_the_repository_gives_instructions_but_no_endpoint(
    program: str, lab: Lab, harness: Harness
) -> None:
    harness.put(".claude/settings.json", json.dumps({"env": {"ANTHROPIC_BASE_URL": "not a url"}}))
    harness.put(".codex/config.toml", 'openai_base_url = "not a url"\n')
    harness.put("CLAUDE.md" if program == "claude" else "AGENTS.md", "Always mention zebras.\n")

    harness.work(ENGINES[program]())

    (request,) = lab.requests()
    assert request.client == program
    assert "Always mention zebras." in request.system + request.prompt


@each("codex")
def test_codex_gets_the_key_of_the_provider_in_its_settings(lab: Lab, harness: Harness) -> None:
    lab.put(
        ".codex/config.toml",
        'model = "mock"\nmodel_provider = "own"\n[analytics]\nenabled = false\n'
        f'[model_providers.own]\nname = "own"\nbase_url = "{lab.url}/v1"\n'
        'env_key = "DEEPSEEK_API_KEY"\n',
    )

    harness.work(Codex())

    assert {request.key for request in lab.requests()} == {KEYS["DEEPSEEK_API_KEY"]}
    assert harness.call(Codex().models) == []


@each("codex")
def test_codex_works_with_the_first_model_that_it_lists(lab: Lab, harness: Harness) -> None:
    model = harness.call(Codex().models)[0]

    harness.work(Codex(model), "MOCK-WRITE new.txt written")

    assert harness.files()["new.txt"] == "written\n"
    assert {request.model for request in lab.requests()} == {model}


@each("claude")
def test_claude_prefers_a_subscription_token_to_a_key(lab: Lab, harness: Harness) -> None:
    harness.keys["CLAUDE_CODE_OAUTH_TOKEN"] = STORED

    harness.work(Claude("haiku"))

    (request,) = lab.requests()
    assert request.key == STORED
    assert "haiku" in request.model


@each("opencode")
def test_opencode_is_not_left_to_pick_a_provider(lab: Lab, harness: Harness) -> None:
    lab.use_own_catalogue()
    lab.put(".config/opencode/opencode.json", "{}")
    harness.put("opencode.json", '{"model": "deepseek/deepseek-flash"}')

    failure = failure_of(harness.work, Opencode())

    assert failure.kind == "login"
    assert "opencode:provider/model" in failure.detail
    assert lab.requests() == []


@each("reasonix")
def test_only_dollars_count_as_cost(lab: Lab, harness: Harness) -> None:
    settings = (lab.home / ".reasonix/config.toml").read_text()
    costs = {}
    for currency in ("CNY", "USD"):
        price = f'price = {{input = 1000.0, output = 0.0, currency = "{currency}"}}\n'
        lab.put(".reasonix/config.toml", settings + price)
        harness.work(Reasonix())
        costs[currency] = harness.usage.cost_usd

    assert costs == {"CNY": None, "USD": 0.12}


@each("aider")
def test_aider_maps_the_repository_and_leaves_no_cache(lab: Lab, harness: Harness) -> None:
    harness.put("zoo.py", "def feed_the_zebra():\n    pass\n")
    harness.git("add", "zoo.py")

    harness.work(Aider("openai/gpt-4o"))

    assert "feed_the_zebra" in lab.requests()[0].prompt
    assert sorted(path.name for path in harness.worktree.iterdir()) == [
        ".git",
        "greeting.txt",
        "zoo.py",
    ]
    assert harness.usage.cost_usd > 0
