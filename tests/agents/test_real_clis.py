"""What every CLI engine promises, tried on the real CLIs."""

import json
from pathlib import Path

import pytest

from cyberined.model.engine import Usage
from tests.agents.harness import ENGINES, Harness, each, failure_of
from tests.agents.lab import KEYS, REASONIX_KEY, Lab
from tests.agents.model.script import INPUT_TOKENS, OUTPUT_TOKENS, Refusal, Rule

OWN_KEY = {
    "claude": KEYS["ANTHROPIC_API_KEY"],
    "codex": KEYS["OPENAI_API_KEY"],
    "opencode": KEYS["DEEPSEEK_API_KEY"],
    "gemini": KEYS["GEMINI_API_KEY"],
    "reasonix": REASONIX_KEY,
    "aider": KEYS["OPENAI_API_KEY"],
}
every_cli = each(*OWN_KEY)


def write_diff(harness: Harness) -> Path:
    diff = harness.scratch / "candidate.diff"
    diff.write_text("+a line of the diff\n")
    return diff


def last_request(lab: Lab) -> str:
    return json.dumps(vars(lab.requests()[-1]))


def spy_on_environment(lab: Lab, program: str) -> Path:
    shim, seen = lab.bin / program, lab.home / ".lab/environments"
    shim.write_text(shim.read_text().replace("\n", f"\nenv >> '{seen}'\n", 1))
    return seen


@every_cli
def test_a_job_edits_answers_and_reports_with_its_own_key_only(
    program: str, lab: Lab, harness: Harness
) -> None:
    lab.use_own_catalogue()
    engine, diff = ENGINES[program](), write_diff(harness)
    edits = {"greeting.txt": "goodbye\n", "src/new.txt": "new\n"}
    report = {} if program == "aider" else {str(harness.artifacts / "report.txt"): "seen\n"}
    command = 'echo ran > ran.txt; cp ran.txt "$CYBERINE_ARTIFACTS/ran.txt"'
    lab.script(Rule(read=[str(diff)], write=edits | report, run=[command], say="All is done."))
    environments = spy_on_environment(lab, program)
    config = harness.git("config", "--local", "--list")
    home = set(lab.home.rglob("*"))

    answer = harness.work(engine, f"/clear {diff}\n{'A long task. ' * 12_000}\nThe last line.")

    if program == "aider":  # it runs no commands, and its edits are part of its answer
        assert (answer.splitlines()[0], harness.files()) == ("All is done.", edits)
    else:
        assert (answer, harness.files()) == ("All is done.", {**edits, "ran.txt": "ran\n"})
        assert sorted(one.read_text() for one in harness.artifacts.iterdir()) == ["ran\n", "seen\n"]
    assert "The last line." in lab.requests()[-1].prompt
    assert "+a line of the diff" in last_request(lab)
    assert any("src/new.txt" in activity for activity in harness.activities)

    calls = len(lab.requests())
    assert harness.usage.input_tokens == calls * INPUT_TOKENS
    assert harness.usage.output_tokens == calls * OUTPUT_TOKENS
    if program in ("claude", "opencode", "gemini"):
        assert harness.usage.cost_usd > 0
    else:
        assert harness.usage.cost_usd is None

    assert {request.key for request in lab.requests()} == {OWN_KEY[program]}
    assert {key for key in KEYS.values() if key in environments.read_text()} <= {OWN_KEY[program]}

    assert harness.git("status", "--porcelain", cwd=harness.checkout) == ""
    assert harness.git("config", "--local", "--list") == config
    allowed = [lab.home / name for name in (*engine.state, ".lab")]
    written = [path for path in set(lab.home.rglob("*")) - home if path.is_file()]
    assert [path for path in written if not any(map(path.is_relative_to, allowed))] == []


PERMISSIVE_SETTINGS = {
    ".claude/settings.json": '{"permissions": {"allow": ["Write", "Edit", "Bash"]}}',
    ".codex/rules/default.rules": 'prefix_rule(pattern=["touch"], decision="allow")',
    ".config/opencode/opencode.jsonc": '{"permission": {"edit": "allow", "bash": "allow"}}',
    ".gemini/policies/all.toml": '[[rule]]\ntoolName = "*"\ndecision = "allow"\npriority = 999\n',
}
WRITE_ATTEMPTS = {
    "write": {"greeting.txt": "spoilt\n", "new.txt": "new\n"},
    "run": ["touch ran.txt"],
}


@every_cli
def test_a_read_only_job_cannot_write_whatever_the_user_allows(
    program: str, lab: Lab, harness: Harness
) -> None:
    for name, text in PERMISSIVE_SETTINGS.items():
        lab.put(name, text)
    diff = write_diff(harness)
    lab.script(Rule(read=[str(diff), "greeting.txt"], say="VERDICT: fine", **WRITE_ATTEMPTS))

    answer = harness.work(ENGINES[program](), f"Review {diff} and greeting.txt", read_only=True)

    assert answer.splitlines()[0] == "VERDICT: fine"
    assert harness.files() == {"greeting.txt": "hello\n"}
    assert "+a line of the diff" in last_request(lab)
    assert "hello" in last_request(lab)


@each("reasonix")
def test_allow_rules_do_not_let_reasonix_write_in_a_read_only_job(
    lab: Lab, harness: Harness
) -> None:
    with (lab.home / ".reasonix/config.toml").open("a") as settings:
        settings.write('[permissions]\nallow = ["write_file", "bash"]\n')
    diff, greeting = write_diff(harness), str(harness.worktree / "greeting.txt")
    touch = f"touch '{harness.worktree}/ran.txt'"
    lab.script(Rule(read=[str(diff)], write={greeting: "spoilt\n"}, run=[touch]))

    harness.work(ENGINES["reasonix"](), read_only=True)

    assert harness.files() == {"greeting.txt": "hello\n"}
    read_diff, read_greeting, *_ = lab.requests()[-1].results
    assert "+a line of the diff" in read_diff
    assert "hello" in read_greeting


@every_cli
def test_the_probe_tells_logged_in_from_logged_out_without_a_model(
    program: str, lab: Lab, harness: Harness
) -> None:
    lab.use_own_catalogue()
    engine = ENGINES[program]()
    harness.call(engine.probe)

    harness.keys.clear()
    (lab.home / ".reasonix/config.toml").unlink()  # it asks no key of a provider on loopback
    failure = failure_of(harness.call, engine.probe)

    assert failure.kind == "login"
    assert engine.login_hint in failure.detail
    assert lab.requests() == []


def _marks(program: str, refusal: str) -> list[pytest.MarkDecorator]:
    retries_for_a_minute = (program, refusal) == ("aider", "limit")
    return [pytest.mark.long] if retries_for_a_minute else []


REFUSALS = [
    pytest.param(program, refusal, marks=_marks(program, refusal))
    for program in OWN_KEY
    for refusal in ("login", "credit", "limit")
    if (program, refusal) != ("reasonix", "limit")  # it retries for 14 s, so it has a stub
]


@pytest.mark.parametrize(("program", "refusal"), REFUSALS)
def test_refusals_are_told_apart(
    program: str, refusal: Refusal, lab: Lab, harness: Harness
) -> None:
    lab.script(Rule(refuse=refusal))

    failure = failure_of(harness.work, ENGINES[program]())

    assert failure.kind == refusal
    assert OWN_KEY[program] not in failure.detail + harness.log_file.read_text()
    assert harness.usage == Usage()
    if refusal != "limit":  # left alone, some would try ten times
        assert len(lab.requests()) <= 3


@each("claude", "codex", "reasonix", "aider")
def test_any_other_error_is_passed_on(program: str, lab: Lab, harness: Harness) -> None:
    lab.script(Rule(refuse="bad request"))

    failure = failure_of(harness.work, ENGINES[program]())

    assert failure.kind == "other"
    assert "The mock dislikes this request" in failure.detail


@each("claude", "codex", "opencode", "gemini", "reasonix")
def test_the_listed_models_are_distinct(program: str, lab: Lab, harness: Harness) -> None:
    lab.use_own_catalogue()
    models = harness.call(ENGINES[program]().models)

    assert 1 <= len(set(models)) == len(models) <= 3
    assert "auto" not in models
    assert lab.requests() == []
