"""Reviews by the real CLIs that take a schema, whether or not the model keeps to the schema."""

import json

from cyberined.model.agent_answers import REVIEW_SCHEMA, ReviewAnswer, read_review
from tests.agents.harness import ENGINES, Harness, each
from tests.agents.lab import Lab
from tests.agents.model.script import Rule

IN_TEXT = "No tax.\nVERDICT: reject"


def review_by(program: str, harness: Harness) -> ReviewAnswer:
    engine = ENGINES[program]()
    return read_review(
        harness.work(engine, read_only=True, schema=REVIEW_SCHEMA, accepts_text=True)
    )


@each("claude", "codex")
def test_a_review_in_the_schema_is_read(program: str, lab: Lab, harness: Harness) -> None:
    review = {"findings": "All there.", "tests_justified": True, "verdict": "approve"}
    lab.script(Rule(say=json.dumps(review)))

    assert review_by(program, harness)[:4] == ("approve", True, "All there.", "All there.")
    [request] = lab.requests()
    assert request.schema_sent == REVIEW_SCHEMA


@each("claude", "codex")
def test_a_review_in_text_costs_no_further_call(program: str, lab: Lab, harness: Harness) -> None:
    lab.script(Rule(say=IN_TEXT))

    assert review_by(program, harness)[:4] == ("reject", False, IN_TEXT, "No tax.")
    assert len(lab.requests()) == 1


@each("claude")
def test_with_hooks_turned_off_a_review_in_text_outlasts_claudes_reminder(
    program: str, lab: Lab, harness: Harness
) -> None:
    lab.put(".claude/settings.json", '{"disableAllHooks": true}')
    lab.script(Rule(when="MUST call the StructuredOutput", say="See above."), Rule(say=IN_TEXT))

    assert review_by(program, harness).text == f"{IN_TEXT}\n\nSee above."


@each("codex")
def test_codex_offers_the_schema_to_no_other_provider(
    program: str, lab: Lab, harness: Harness
) -> None:
    lab.put(
        ".codex/config.toml",
        'model = "mock"\nmodel_provider = "own"\n[analytics]\nenabled = false\n'
        f'[model_providers.own]\nname = "own"\nbase_url = "{lab.url}/v1"\n',
    )
    lab.script(Rule(say=IN_TEXT))

    assert review_by(program, harness).verdict == "reject"
    assert lab.requests()[0].schema_sent is None
