"""What the real aider reports: its conversation, its cost and the cause of a failure."""

import pytest

from cyberined.engines.aider import Aider
from tests.agents.harness import each, failure_of
from tests.agents.model.script import Rule

LIKE_AIDER = """litellm.APIError: Insufficient Balance
Retrying in 0.2 seconds...
Tokens: 9k sent, 9k received. Cost: $9.00 message, $9.00 session."""


@each("aider")
@pytest.mark.parametrize(("model", "is_estimated"), [("gpt-4o", False), ("gpt-6.2-sol", True)])
def test_the_models_words_are_no_error_and_no_cost(model, is_estimated, lab, harness):
    harness.put(".gitignore", "*.log\n")
    edits = {"new.txt": "new\n", "out.log": "ignored\n"}
    lab.script(Rule(say=LIKE_AIDER, write=edits, input_tokens=900, cached_tokens=800))
    engine = Aider(f"openai/{model}", ("--map-tokens", "0"))

    harness.work(engine)

    conversation = harness.conversation_file.read_text()
    assert conversation.startswith(LIKE_AIDER)
    assert conversation.splitlines()[-2:] == ["denied: edit out.log", "> edit new.txt"]
    usage = harness.usage
    assert (usage.input_tokens, usage.cost_estimated) == (900, is_estimated)
    assert 0 < usage.cost_usd < 0.01
    assert harness.call(engine.why_unpriced) is None
    assert "the model openai/mock" in harness.call(Aider().why_unpriced)


@each("aider")
def test_a_key_at_its_cap_has_no_credit(lab, harness):
    lab.script(Rule(refuse="key limit"))

    assert failure_of(harness.work, Aider()).kind == "credit"
