"""What codex can do under cyberine, and what it reports, tried on the real CLI."""

import base64
import json
import re
import sys

import pytest

from cyberined.engines.base import EngineRequest
from cyberined.engines.codex import Codex
from cyberined.engines.prices import Tokens, usage_of
from cyberined.model.engine import Usage
from cyberined.workspace.sessions import remove_session_files
from tests.agents.harness import each, failure_of
from tests.agents.model.script import INPUT_TOKENS, OUTPUT_TOKENS, PNG, Rule
from tests.agents.parity import FILES, by_hand_and_by_cyberine
from tests.agents.test_sessions import copies_in_home
from tests.stories.test_real_agents import lab_for

MODEL = "gpt-6.2-sol"
FEED = ("mcp__zoo.feed", {})
LISTEN = (
    "/usr/bin/python3 -c \"from socket import *; s = create_server(('127.0.0.1', 0)); "
    "create_connection(s.getsockname()); print('LISTEN' + 'ING')\""
)


def configure(lab, text):
    with (lab.home / ".codex/config.toml").open("a") as settings:
        settings.write(text)


def trust(lab, checkout):
    configure(lab, f'[projects."{checkout}"]\ntrust_level = "trusted"\n')


def test_it_has_what_it_has_by_hand(either):
    with lab_for(either, "codex") as lab:
        trust(lab, either.path)
        key = f"CODEX_API_KEY={lab.env['OPENAI_API_KEY']}"
        command = ["env", key, "codex", "exec", "--dangerously-bypass-approvals-and-sandbox", "-"]
        skills = ("exec_command", {"cmd": "cat .codex/skills/*/* .agents/skills/*/*"})
        removal = ("exec_command", {"cmd": "mkdir d && rm -rf $PWD/d && echo REMOVE''D"})
        by_hand, by_cyberine = by_hand_and_by_cyberine(
            either, lab, "codex", command, FEED, skills, removal
        )
        last = lab.requests()[-1]

    assert by_cyberine == by_hand
    assert by_hand.marks == {
        *("agents", "codex-subagent", "codex-skill", "shared-skill", "mcp-tool", "mcp-result")
    }
    assert {"exec_command", "web_search", "multi_agent_v1.spawn_agent", FEED[0]} <= by_hand.tools
    assert re.findall(r"- (comb|shared): ", last.body) == ["comb", "shared"]  # the list of skills
    is_sandboxed = "danger-full-access" in last.body
    assert ("REMOVED" in last.results[-1]) == is_sandboxed
    assert ("denied: run mkdir d" in either.cli("logs").stdout) == (not is_sandboxed)


@each("codex")
def test_its_own_sandbox_opens_for_a_check_and_reports_what_it_denies(lab, harness):
    trust(lab, harness.checkout)
    server = {"command": sys.executable, "args": ["-c", FILES["tools/mcp_server.py"]]}
    untracked = 'openai_base_url = "not a url"\n[mcp_servers.zoo]\n' + "".join(
        f"{key} = {json.dumps(value)}\n" for key, value in server.items()
    )
    harness.put(".codex/config.toml", untracked, harness.checkout)
    lab.put(".codex/rules/own.rules", 'prefix_rule(pattern=["head"], decision="forbidden")')
    lab.put(".cache/old", "")
    configure(lab, "[features]\nmemories = true\n")
    harness.env["TMPDIR"] = str(harness.scratch)
    outside = f"curl -sS --noproxy '' {lab.url}"
    denied = ["touch ~/new", "head greeting.txt", "rm -f greeting.txt", outside]
    failing = "echo 'Error: 429 rate limit, permission denied'; exit 3"
    lab.script(
        Rule(
            run=[LISTEN, "touch ~/.cache/new", *denied, failing],
            call=[("mcp__zoo__feed", {})],
            refuse="bad request",
        )
    )
    args = ("-c", "sandbox_workspace_write.exclude_slash_tmp=true")

    failure = failure_of(harness.work, Codex(MODEL, args))

    results = lab.requests()[-1].results
    assert "LISTENING" in results[0]
    assert "MARK-mcp-result" in results[-1]
    assert ((lab.home / ".cache/new").exists(), (lab.home / "new").exists()) == (True, False)
    assert harness.denied == tuple(f"run {command}" for command in denied)
    assert failure.kind == "other"
    assert failure.detail.startswith("codex: The mock dislikes this request. (HTTP 400)")
    conversation = harness.conversation_file.read_text()
    for line in (f"> run {failing}\n", "\nerror: exit code 3", "> zoo.feed\n"):
        assert line in conversation
    assert harness.usage.input_tokens == len(results) * INPUT_TOKENS
    assert {request.model for request in lab.requests()} == {MODEL}
    assert harness.usage.cost_usd > 0


@each("codex")
@pytest.mark.parametrize("has_hooks", [False, True])
def test_a_read_only_job_is_priced_with_its_subagent_and_sees_images(has_hooks, lab, harness):
    if has_hooks:  # it then has to write among the user's own sessions
        lab.put(".codex/hooks.json", '{"hooks": {}}')
    own = lab.put(".codex/sessions/2999/01/01/rollout-own.jsonl", '{"payload": {"id": "own"}}\n')
    image = harness.scratch / "red, small.png"
    image.write_bytes(base64.b64decode(PNG))
    spawn = ("multi_agent_v1.spawn_agent", {"message": "CHILD", "model": MODEL})
    requests = lab.home / ".lab/requests.jsonl"
    wait = f"until [ $(grep -c {MODEL}'\",\"key' {requests}) = 2 ]; do sleep .1; done; sleep .3"
    lab.script(
        Rule(model=MODEL, run=["touch new"], input_tokens=1000, cached_tokens=900),
        Rule(call=[spawn, ("exec_command", {"cmd": wait})], say="Fine."),
    )
    engine = Codex(args=("-s", "danger-full-access", "-cmodel_reasoning_effort=low"))
    request = EngineRequest("A private task.", image, read_only=True, images=[image])

    async def do_job(environment):
        answer = await engine.work(request, environment)
        remove_session_files(environment.session_files)
        return answer

    answer = harness.call(do_job)

    assert (answer, harness.files()) == ("Fine.", {"greeting.txt": "hello\n"})
    assert harness.denied == ("run touch new",)
    assert harness.conversation_file.read_text().endswith("Fine.\n")
    assert "data:image/png;base64," in lab.requests()[0].body
    child = usage_of(Tokens(1000, OUTPUT_TOKENS, 900), MODEL)
    assert harness.usage == child + child + Usage(
        input_tokens=3 * INPUT_TOKENS, output_tokens=3 * OUTPUT_TOKENS
    )
    assert list(lab.home.glob(".codex/sessions/*/*/*/*")) == [own]
    assert copies_in_home(lab, "A private task.") == []


@each("codex")
def test_it_knows_which_models_have_a_price(lab, harness):
    assert "mock" in harness.call(Codex().why_unpriced)
    for engine in (Codex(MODEL), Codex(args=("-m", MODEL)), Codex(args=("--ignore-user-config",))):
        assert harness.call(engine.why_unpriced) is None


def test_a_budget_stops_codex_jobs_midway_and_resume_goes_on(project):
    each_request = usage_of(Tokens(100_000, OUTPUT_TOKENS, 50_000), MODEL).cost_usd
    tokens = {"input_tokens": 100_000, "cached_tokens": 50_000}
    project.configure(review=False)
    project.configure_user(engines={"codex": {"args": ["-c", "model_reasoning_effort=xhigh"]}})
    with lab_for(project, "codex") as lab:
        lab.script(Rule(run=["echo early > a.txt", "sleep 100"], **tokens))
        flags = (
            f"--fleet=codex:{MODEL},codex:{MODEL}",
            "--check=test -s a.txt -a -s b.txt",
            "--id=r",
        )
        budget = f"--budget={3.5 * each_request}"
        stopped = lab.cyberine(project, "run", "Write them", *flags, budget)

        assert stopped.returncode != 0
        assert "cyberine resume r --budget" in stopped.stderr
        assert len(lab.requests()) == 4
        assert project.json("show", "r")["cost_usd"] == pytest.approx(4 * each_request)

        texts = dict.fromkeys(("consensus", "disagreement", "unique", "blind_spots"), "")
        verdict = json.dumps({"winner": "$w", **texts})
        lab.script(
            Rule(when=r"## Candidate (?P<w>\w)", say=verdict, **tokens),
            # Each job goes on in its session, which holds one or both of its earlier calls.
            Rule(run=["false", "false", "echo late > b.txt"], **tokens),
        )
        resumed = lab.cyberine(project, "resume", "r", "--budget=100")
        requests = lab.requests()

    assert resumed.returncode == 0, resumed.stderr
    assert (project.read("a.txt", "main"), project.read("b.txt", "main")) == ("early\n", "late\n")
    assert {json.loads(one.body)["reasoning"]["effort"] for one in requests} == {"xhigh"}
    run = project.json("show", "r")
    assert run["decided_by"] == "judge"
    assert run["cost_usd"] == pytest.approx(len(requests) * each_request)
