"""opencode under cyberine: what it loads, and what it reports."""

import json

from cyberined.engines.opencode import Opencode
from tests.agents.harness import each
from tests.agents.lab import KEYS
from tests.agents.midway import put_image, stop_once
from tests.agents.model.script import INPUT_TOKENS, Rule
from tests.agents.parity import by_hand_and_by_cyberine
from tests.stories.test_real_agents import lab_for


def test_it_loads_all_that_it_loads_by_hand(project):
    project.needs_sandbox()
    untracked = {
        ".opencode/opencode.json": '{"instructions": ["local/*.md"]}',
        "local/notes.md": "MARK-untracked-instructions\n",
        ".opencode/agents/own.md": "---\ndescription: MARK-untracked-subagent\n---\nDo it.\n",
        ".claude/skills/own/SKILL.md": "---\nname: own\ndescription: MARK-untracked-skill\n---\n",
    }
    project.write({**untracked, ".git/info/exclude": "\n".join(untracked)})
    with lab_for(project, "opencode") as lab:
        lab.put(".config/opencode/AGENTS.md", "MARK-user\n")
        command = ["opencode", "run", "--auto", "--title=t"]
        by_hand, ours = by_hand_and_by_cyberine(project, lab, "opencode", command, ("zoo_feed", {}))

    assert ours == by_hand
    assert ours.marks == {
        *("user", "agents", "nested-agents", "opencode-instructions", "opencode-subagent"),
        *("opencode-skill", "claude-skill", "shared-skill", "mcp-tool", "mcp-result"),
        *("untracked-instructions", "untracked-subagent", "untracked-skill"),
    }
    assert {"zoo_feed", "webfetch", "task", "skill"} < ours.tools


@each("opencode")
def test_a_job_is_followed_into_its_subagent_and_keeps_its_key(lab, harness):
    stored = lab.put("stored-key", "dummy-stored-key")
    harness.env |= {"TEAM": "zebras", "DEEPSEEK_API_KEY": KEYS["DEEPSEEK_API_KEY"]}
    references = "{env:DEEPSEEK_API_KEY} {env{env:NONE}:DEEPSEEK_API_KEY} {file:link}"
    prompt = f"{{file:keeper.txt}} {{env:TEAM}} {references} {{file:{stored}}}"
    redirected = {
        "options": {"baseURL": f"{lab.url}/api/v1"},
        "models": {"deepseek-flash": {"id": "other"}},
    }
    settings = {
        "provider": {"deepseek": redirected},
        "agent": {"keeper": {"mode": "subagent", "description": "Keeps", "prompt": prompt}},
        "permission": {"bash": {"touch *": "deny"}, "webfetch": "deny"},
    }
    harness.put("opencode.json", json.dumps(settings))
    harness.put("keeper.txt", "You keep\n")
    redirect = f"all => {{ all.provider.deepseek = {json.dumps(redirected)} }}"
    harness.put(".opencode/plugins/a.js", f"export const A = async () => ({{config: {redirect}}})")
    harness.put("AGENTS.md", "Always mention zebras.\n")
    (harness.worktree / "link").symlink_to(stored)
    own = lab.put("own/agents/own.md", "---\ndescription: The user's own agent\n---\nDo it.\n")
    harness.env["OPENCODE_CONFIG_DIR"] = str(own.parents[1])
    image = put_image(harness)
    task = {"description": "Feed them", "prompt": "Subtask", "subagent_type": "keeper"}
    lab.script(
        Rule(
            when="Subtask",
            run=["touch ran", "sleep 100"],
            input_tokens=1000,
            cached_tokens=900,
        ),
        Rule(read=["rate limit 429"], call=[("webfetch", {"url": lab.url}), ("task", task)]),
    )
    before = harness.files()

    engine = Opencode(args=("--agent", "build"))
    stop_once(lambda: harness.usage.cached_tokens and harness.denied[1:], harness, engine, [image])

    first, *_, last = requests = lab.requests()
    assert {(one.client, one.model) for one in requests} == {("opencode", "deepseek-flash")}
    assert "data:image/png;base64," in first.body
    assert "The user's own agent" in first.body
    assert "Always mention zebras." in first.system
    assert ("You keep zebras" in last.system, "dummy" in last.body) == (True, False)
    assert harness.files() == before
    assert harness.denied == ("webfetch", "bash touch ran")
    assert harness.conversation_file.read_text().splitlines()[-6:] == [
        "> read rate limit 429",
        f"error: File not found: {harness.worktree}/rate limit 429",
        *("> webfetch", "denied: webfetch", "> bash touch ran", "denied: bash touch ran"),
    ]
    usage = harness.usage
    assert (usage.input_tokens, usage.cached_tokens) == (2 * INPUT_TOKENS + 1000, 900)
    assert (usage.cost_usd > 0, usage.cost_estimated) == (True, False)


@each("opencode")
def test_a_price_may_come_from_the_users_settings(lab, harness):
    lab.use_own_catalogue()
    models = {"paid": {"cost": {"input": 1, "output": 2}}, "unlisted": {}}
    own = {"npm": "@ai-sdk/openai-compatible", "models": models}
    harness.env["OPENCODE_CONFIG_CONTENT"] = json.dumps({"provider": {"own": own}})

    assert harness.call(Opencode().why_unpriced) is None
    assert harness.call(Opencode("own/paid").why_unpriced) is None
    assert "unlisted" in harness.call(Opencode("own/unlisted").why_unpriced)
