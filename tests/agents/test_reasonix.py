"""What the real reasonix reports: its conversation, its cost and the cause of a failure."""

from cyberined.engines.prices import Tokens, usage_of
from cyberined.engines.reasonix import Reasonix
from tests.agents.harness import each, failure_of
from tests.agents.model.script import OUTPUT_TOKENS, Rule


@each("reasonix")
def test_reasonix_reports_its_conversation_and_a_listed_models_cost(lab, harness):
    settings = lab.home / ".reasonix/config.toml"
    unlisted = settings.read_text()
    assert "the model mock" in harness.call(Reasonix().why_unpriced)
    settings.write_text(unlisted.replace('\nmodel = "mock"', '\nmodel = "gpt-4o"'))
    steps = {"read": ["test_rate_limit.py"], "run": ["touch ran"], "say": "I could not."}
    lab.script(Rule(**steps, input_tokens=1000, cached_tokens=900))
    engine = Reasonix(args=("--permission-mode=danger-full-access", "--max-steps", "9"))

    harness.work(engine, read_only=True)

    read, error, *rest = harness.conversation_file.read_text().splitlines()
    assert (read, error[:19]) == ("> read_file test_rate_limit.py", "error: FS_NOT_FOUND")
    assert rest == ["> bash touch ran", "denied: bash touch ran", "I could not."]
    assert harness.denied == ("bash touch ran",)
    request = usage_of(Tokens(1000, OUTPUT_TOKENS, 900), "gpt-4o")
    assert (harness.usage, harness.usage.cost_estimated) == (request + request + request, True)
    assert harness.call(engine.why_unpriced) is None


@each("reasonix")
def test_a_key_at_its_cap_counts_as_refused(lab, harness):
    lab.script(Rule(refuse="key limit"))

    assert failure_of(harness.work, Reasonix()).kind == "login"
