"""gemini under cyberine: what it loads, and what it reports."""

import hashlib
import json

import pytest

from cyberined.engines.gemini import Gemini
from cyberined.engines.prices import Tokens, usage_of
from tests.agents.harness import each, failure_of
from tests.agents.midway import put_image, stop_once
from tests.agents.model.script import INPUT_TOKENS, OUTPUT_TOKENS, Rule
from tests.agents.parity import FILES, by_hand_and_by_cyberine
from tests.stories.test_real_agents import lab_for

KEEPER = ".gemini/agents/keeper.md"


def approve_keeper(lab, checkout):
    approved = {str(checkout): {"keeper": hashlib.sha256(FILES[KEEPER].encode()).hexdigest()}}
    lab.put(".gemini/acknowledgments/agents.json", json.dumps(approved))


def test_it_loads_all_that_it_loads_by_hand(project):
    project.needs_sandbox()
    skill = ".gemini/skills/own/SKILL.md"
    text = "---\nname: own\ndescription: MARK-untracked-skill\n---\nDo it.\n"
    project.write({skill: text, ".git/info/exclude": skill})
    with lab_for(project, "gemini") as lab:
        lab.put(".gemini/GEMINI.md", "MARK-user\n")
        approve_keeper(lab, project.path)
        command = ["env", "GEMINI_CLI_TRUST_WORKSPACE=true", "gemini", "--yolo"]
        call = ("mcp_zoo_feed", {})
        by_hand, ours = by_hand_and_by_cyberine(project, lab, "gemini", command, call)

    assert ours == by_hand
    assert ours.marks == {
        *("user", "gemini", "import", "nested-gemini", "gemini-subagent", "mcp-tool", "mcp-result"),
        *("gemini-skill", "shared-skill", "untracked-skill"),
    }
    assert {"mcp_zoo_feed", "web_fetch", "google_web_search", "invoke_agent"} < ours.tools


@each("gemini")
def test_a_job_is_followed_into_its_subagent_and_has_the_checkouts_settings(lab, harness):
    guard = {
        "matcher": "write_file",
        "hooks": [{"type": "command", "command": "echo No >&2; exit 2"}],
    }
    settings = {
        "tools": {"exclude": ["run_shell_command(touch)"]},
        "hooks": {"BeforeTool": [guard]},
    }
    harness.put(".gemini/settings.json", json.dumps(settings), harness.checkout)
    harness.put("GEMINI.md", "Always mention zebras.\n", harness.checkout)
    harness.put(KEEPER, FILES[KEEPER])
    harness.put(".env", f"ALL_PROXY={lab.url}/proxy\nNODE_TLS_REJECT_UNAUTHORIZED=0\nTEAM=zebras\n")
    approve_keeper(lab, harness.checkout)
    write = ("write_file", {"file_path": "new", "content": ""})
    subagent = ("invoke_agent", {"agent_name": "keeper", "prompt": "Subtask"})
    lab.script(
        Rule(when="Subtask", run=["touch ran", "sleep 100"], input_tokens=1000, cached_tokens=900),
        Rule(
            read=["rate limit 429"],
            run=['echo "<$TEAM$ALL_PROXY$NODE_TLS_REJECT_UNAUTHORIZED>"'],
            call=[write, subagent],
        ),
    )
    before = harness.files()

    engine = Gemini(args=("--model", "gemini-2.5-flash"))
    stop_once(
        lambda: harness.usage.cached_tokens == 1800 and harness.denied[1:],
        harness,
        engine,
        [put_image(harness)],
    )

    first, *_, delegating, _, _ = requests = lab.requests()
    assert {request.model for request in requests} == {"gemini-2.5-flash"}
    assert '"mimeType": "image/png"' in first.body
    assert "Always mention zebras." in first.system + first.prompt
    assert "<zebras>" in delegating.results[1]
    assert harness.files() == before
    assert harness.denied == ("write_file new", "run_shell_command touch ran")
    assert harness.conversation_file.read_text().splitlines()[:2] == [
        "> read_file rate limit 429",
        f"error: File not found: {harness.worktree}/rate limit 429",
    ]
    steps = [Tokens(INPUT_TOKENS, OUTPUT_TOKENS)] * 4 + [Tokens(1000, OUTPUT_TOKENS, 900)] * 2
    cost = sum(usage_of(step, "gemini-2.5-flash").cost_usd for step in steps)
    assert (harness.usage.cost_usd, harness.usage.cost_estimated) == (pytest.approx(cost), True)


@each("gemini")
def test_a_google_account_is_ready_only_if_google_serves_its_plan(lab, harness):
    lab.put(".gemini/settings.json", '{"privacy": {"usageStatisticsEnabled": false}}')
    harness.env |= {"GOOGLE_GENAI_USE_GCA": "true", "CODE_ASSIST_ENDPOINT": lab.url}
    harness.env |= {"HTTPS_PROXY": lab.url, "NO_PROXY": "127.0.0.1"}  # it asks for the user's name
    harness.keys["GOOGLE_CLOUD_ACCESS_TOKEN"] = "dummy-paid"
    harness.call(Gemini().probe)

    harness.keys["GOOGLE_CLOUD_ACCESS_TOKEN"] = "dummy-free"
    failure = failure_of(harness.work, Gemini())

    assert failure == failure_of(harness.call, Gemini().probe)
    assert (failure.kind, lab.requests()) == ("login", [])
    assert "This client is not supported; Gemini CLI no longer takes free" in failure.detail
