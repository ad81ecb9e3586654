"""Whole runs with the real agent CLIs, against a scripted model on loopback."""

import base64
import json
from contextlib import contextmanager
from pathlib import Path

import pytest

from cyberined.model.backlog import parse_backlog
from tests.agents.lab import open_lab
from tests.agents.model.script import INPUT_TOKENS, PNG, Rule
from tests.agents.test_gateways_and_clouds import AWS_FILE
from tests.agents.test_logins_and_settings import log_in
from tests.agents.test_sessions import copies_in_home
from tests.project import chunk, eventually
from tests.stories.test_plan_command import ANSWER

APPROVES = Rule(when="You are the last to look", say="VERDICT: approve")


@contextmanager
def lab_for(project, *clis):
    with open_lab(project.home, *clis) as lab:
        project.env |= lab.env | {"PATH": f"{lab.bin}:{project.env['PATH']}"}
        yield lab


def run_in(lab, project, *flags):
    done = lab.cyberine(project, "run", "Write the files", "--json", *flags)
    assert done.returncode == 0, done.stderr + project.cli("logs", code=None).stdout[-6000:]
    return json.loads(done.stdout)


def swarm_of(project, clis):
    plan = json.dumps({"sharedContract": "", "chunks": [chunk(name) for name in clis]})
    leaves = [] if clis == ["aider"] else ['echo seen > "$CYBERINE_ARTIFACTS/report.txt"']
    with lab_for(project, *clis) as lab:
        lab.script(
            Rule(when="You are planning", say=plan),
            APPROVES,
            *(
                Rule(client=name, write={f"{name}.txt": f"by {name}\n"}, run=leaves)
                for name in clis
            ),
        )
        project.configure(
            roles={"plan": clis[0]}, check=" && ".join(f"test -e {name}.txt" for name in clis)
        )
        run = run_in(lab, project, "--mode=swarm", f"--fleet={','.join(clis)}")
    assert (run["mode"], run["merge"], run["plan"]["planner"]) == ("swarm", "merged", clis[0])
    assert project.git("diff", "--name-only", "main^1", "main").split() == sorted(
        f"{name}.txt" for name in clis
    )
    assert {one["id"]: one["engine"] for one in run["chunks"]} == {name: name for name in clis}
    assert all(job["usage"]["input_tokens"] for job in run["jobs"])
    assert len(run["artifacts"]) == len(clis) * len(leaves)


@pytest.mark.parametrize("sandbox", ["required", "off"])
def test_five_clis_swarm_to_a_landed_merge(project, sandbox):
    project.needs_sandbox()
    project.configure_user(sandbox=sandbox)
    swarm_of(project, ["claude", "codex", "opencode", "gemini", "reasonix"])


# Without cyberine's sandbox, codex uses its own.
@pytest.mark.parametrize(("cli", "sandbox"), [("claude", "required"), ("codex", "off")])
def test_a_cli_asks_for_the_check_which_then_does_not_run_again(project, cli, sandbox):
    project.needs_sandbox()
    project.configure_user(sandbox=sandbox)
    project.configure(check='cat out.txt >> "$DESK/checks"', review=False)
    with lab_for(project, cli) as lab:
        lab.script(Rule(run=['echo new > out.txt; cyberine check > "$CYBERINE_ARTIFACTS/reply"']))
        run = run_in(lab, project, f"--fleet={cli}")
    assert "the check passed" in Path(project.cli("artifacts").stdout.strip()).read_text()
    assert (run["merge"], (project.desk / "checks").read_text()) == ("merged", "new\n")


@pytest.mark.parametrize("cli", ["claude", "codex"])
def test_a_cli_reaches_its_local_gateway_from_its_own_network_with_no_setting(project, cli):
    project.needs_sandbox()
    with lab_for(project, cli) as lab:
        # That leaves claude's variable and codex's config.toml as the only leads to the model.
        project.env = {name: value for name, value in project.env.items() if lab.url not in value}
        project.env |= {"ANTHROPIC_BASE_URL": lab.url} if cli == "claude" else {}
        lab.script(APPROVES, Rule(run=["echo done > out.txt"]))
        notes_network = "readlink /proc/self/ns/net >> $DESK/networks"
        project.add_program(cli, f'#!/bin/sh\n{notes_network}\nexec {lab.bin / cli} "$@"\n')

        run_in(lab, project, f"--fleet={cli}", "--check=test -s out.txt")

        labs = project.execute(*lab.prefix, "readlink", "/proc/self/ns/net").stdout.strip()
    assert project.read("out.txt") == "done\n"
    assert (project.desk / "networks").read_text().split()[-1] != labs


def test_a_cli_plans_a_backlog_orders_it_and_builds_a_chain(project):
    project.configure(roles={"plan": "claude"}, fleet=["claude"], check="true", repairs=0)
    order = {"items": [{"item": 2, "after": [1], "apart": [], "question": "Sorted how?"}]}
    with lab_for(project, "claude") as lab:
        lab.script(
            Rule(when="You are writing a backlog", say=json.dumps(ANSWER)),
            Rule(when="You are ordering a backlog", say=json.dumps(order)),
            Rule(when="In a table.*On each post", say="VERDICT: approve"),  # the closing review
            Rule(when="You are the last to look.*In a table", say="VERDICT: risk"),
            APPROVES,
            Rule(when="In a table", run=["echo tags > stored.txt"]),
            Rule(when="On each post", run=["cp stored.txt shown.txt"]),
        )

        def cyberine(*arguments, code=0, **how):
            done = lab.cyberine(project, *arguments, **how)
            assert done.returncode == code, done.stdout + done.stderr
            return done.stdout

        text = cyberine("plan", "Add tags to posts")
        asked = lab.requests()[0].prompt
        store, show = cyberine("run", "--each", "--id=tags", "-F-", stdin=text).split()
        held = json.loads(cyberine("wait", "tags", "--json", code=3))
        cyberine("land", store)
        ended = json.loads(cyberine("wait", "tags", "--json"))

    assert ("Add tags to posts" in asked, "cyberine.toml" in asked) == (True, True)
    items = [(item.task.split("\n")[0], item.after) for item in parse_backlog(text, "").items]
    assert items == [("1. Store tags", ()), ("2. Show tags", (0,))]
    above = held["items"][1]
    assert (held["order"], above["planner_question"]) == ("planned", "Sorted how?")
    assert (above["standing"], above["stands_on"]) == ("waiting", [store])
    assert (project.landings(), project.read("shown.txt")) == ([store, show], "tags\n")
    assert ended["reason"].endswith("they fit together")


def test_aider_swarms_to_a_landed_merge(project):
    swarm_of(project, ["aider"])


@pytest.mark.parametrize(
    ("cli", "sandbox"),
    [("claude", "off"), ("codex", "required"), ("opencode", "required"), ("gemini", "required")],
)
def test_a_cli_repairs_asks_and_is_answered_in_one_session(project, cli, sandbox):
    project.needs_sandbox()
    project.configure_user(sandbox=sandbox)
    project.configure(fleet=[cli], check="grep good out.txt || { echo not-yet-$((6 * 7)); false; }")
    with lab_for(project, cli) as lab:
        lab.script(
            APPROVES,
            Rule(when="Use tabs", earlier_calls=2, run=["echo tabs >> out.txt"]),
            Rule(
                when="not-yet-42",
                earlier_calls=1,
                run=["echo good >> out.txt"],
                say="QUESTION: Tabs or spaces?",
            ),
            Rule(run=["echo bad | tee out.txt"], say="STATUS: done"),
        )

        def cyberine(*arguments, code):
            done = lab.cyberine(project, *arguments, "--json")
            assert done.returncode == code, done.stderr + project.cli("logs", "r").stdout[-6000:]
            return json.loads(done.stdout)

        asked = cyberine("run", "Write the files", "--id=r", code=3)
        run = cyberine("tell", "r", "Use tabs", code=0)
        *turns, review = lab.requests()

    assert (asked["state"], asked["question"]) == ("awaiting-decision", "Tabs or spaces?")
    assert (run["merge"], project.read("out.txt")) == ("merged", "bad\ngood\ntabs\n")
    assert [(job["role"], job["turn"]) for job in run["jobs"]] == [
        *(("implement", turn) for turn in (1, 2, 3)),
        ("review", 1),
    ]
    # Each turn makes one tool call, and the model is sent those of all earlier turns.
    assert [len(request.results) for request in turns] == [0, 1, 1, 2, 2, 3]
    assert ("bad" in turns[2].results[0], "not-yet-42" in turns[2].prompt) == (True, True)
    assert [request.prompt.count("Write the files") for request in turns[2:]] == [1] * 4
    assert (APPROVES.when in review.prompt, review.results) == (True, [])
    usages = [job["usage"] for job in run["jobs"][:3]]
    assert (usages[0]["input_tokens"], usages) == (2 * INPUT_TOKENS, usages[:1] * 3)
    assert copies_in_home(project, "Write the files") == []


@pytest.mark.parametrize("cli", ["claude", "codex"])
def test_a_cli_that_is_told_more_in_a_tool_call_goes_on_in_its_session(project, cli):
    project.needs_sandbox()
    project.configure(fleet=[cli], check="grep tabs out.txt")
    first, hangs = "echo first-$((6 * 7)) | tee out.txt", f"touch {project.desk}/began; sleep 600"
    with lab_for(project, cli) as lab:
        lab.script(
            APPROVES,
            # The call that was cut off may or may not be in the session.
            Rule(when="Use tabs", earlier_calls=1, run=["echo tabs >> out.txt"] * 2),
            Rule(run=[first, hangs]),
        )
        driver = project.spawn("cyberine", "run", "Write the files", "--id=r", joins=lab.pid)
        eventually(lambda: (project.desk / "began").exists() or driver.poll() is not None)
        project.cli("tell", "r", "Use tabs", "--bg")
        assert driver.wait() == 0, driver.output.read_text()
        told, *_, review = [request for request in lab.requests() if "Use tabs" in request.prompt]

    assert project.read("out.txt").startswith("first-42\ntabs\n")
    assert "first-42" in told.results[0]
    assert [told.prompt.count(text) for text in ("Write the files", "Use tabs")] == [1, 1]
    assert (APPROVES.when in review.prompt, project.processes("sleep 600")) == (True, [])


def test_autopilot_finds_three_clis_and_lands_their_fusion(project):
    with lab_for(project, "claude", "codex", "opencode") as lab:
        lab.script(
            APPROVES,
            Rule(when="## Candidate C", write={"out.txt": "blend\n"}, say="Done."),
            *(
                Rule(client=name, run=[f"echo {name} > out.txt"], say="Done.")
                for name in ("claude", "codex", "opencode")
            ),
        )
        run = run_in(lab, project, "--autopilot", "--check=test -s out.txt")
        synthesis = lab.requests()[-2].prompt  # the last is the review

    assert [one["name"] for one in run["candidates"]] == [
        "claude",
        "codex",
        "opencode",
        "synthesis",
    ]
    assert all(f"+{name}" in synthesis for name in ("claude", "codex", "opencode"))
    assert (run["winner"], project.read("out.txt")) == ("synthesis", "blend\n")


def test_autopilot_with_one_cli_takes_three_of_its_models(project):
    with lab_for(project, "claude") as lab:
        lab.script(APPROVES, Rule(write={"out.txt": "x\n"}, say="Done."))
        run = run_in(lab, project, "--autopilot")

    assert [one["name"] for one in run["candidates"]][:3] == [
        "claude:opus",
        "claude:sonnet",
        "claude:haiku",
    ]
    assert run["cost_usd"] > 0


@pytest.mark.parametrize("sandbox", ["required", "off"])
def test_claude_inside_claude_keeps_to_its_gateway_and_the_deny_rules(project, sandbox, tmp_path):
    project.needs_sandbox()
    project.configure_user(sandbox=sandbox)
    rules = project.path / ".claude/settings.local.json"
    rules.parent.mkdir()
    rules.write_text('{"permissions": {"deny": ["Read(/README.md)"]}}')
    with lab_for(project, "claude") as lab:
        log_in(lab)
        del project.env["ANTHROPIC_API_KEY"]
        project.env |= {"ANTHROPIC_BASE_URL": lab.url, "ANTHROPIC_AUTH_TOKEN": "dummy-gateway"}
        project.env |= {"CLAUDECODE": "1", "CLAUDE_CODE_TMPDIR": str(tmp_path / "outer")}
        lab.script(APPROVES, Rule(read=["README.md"], run=["echo done > out.txt"]))
        run_in(lab, project, "--fleet=claude", "--check=test -s out.txt")
        requests = lab.requests()

    assert {request.key for request in requests} == {"dummy-gateway"}
    assert "denied" in str([request.results for request in requests])
    assert "hello" not in str([request.results for request in requests])


@pytest.mark.parametrize("sandbox", ["required", "off"])
def test_claude_signs_for_bedrock_with_the_users_aws_files(project, sandbox):
    project.needs_sandbox()
    project.configure_user(sandbox=sandbox)
    with lab_for(project, "claude") as lab:
        lab.put(".aws/credentials", AWS_FILE)
        project.env |= {"CLAUDE_CODE_USE_BEDROCK": "1", "AWS_REGION": "us-east-1"}
        project.env["ANTHROPIC_BEDROCK_BASE_URL"] = f"{lab.url}/claude"
        lab.cyberine(project, "run", "Try", "--fleet=claude", "--check=true")

        assert {request.key for request in lab.requests()} == {"AKIASTORED"}


def test_codex_judges_read_only_inside_the_sandbox(project):
    project.needs_sandbox()
    for name in "ab":
        project.engine(name, f"echo by-{name} > out.txt")
    project.configure(roles={"judge": "codex"})
    verdict = (
        '{"winner": "$w", "consensus": "", "disagreement": "", "unique": "", "blind_spots": ""}'
    )
    with lab_for(project, "codex") as lab:
        lab.script(Rule(when=r"## Candidate (?P<w>\w)[^#]*by-b", read=["README.md"], say=verdict))
        run = run_in(lab, project, "--fleet=a,b", "--check=true")
        assert "hello" in str(lab.requests()[-1].results)

    assert (run["winner"], run["decided_by"]) == ("b", "judge")


def test_the_user_and_the_reviewer_learn_what_an_agent_said_did_and_was_denied(project):
    project.commit({".claude/settings.json": '{"permissions": {"deny": ["Read(/README.md)"]}}'})
    picture = base64.b64decode(PNG)
    project.write({"shot.png": picture}, project.root)
    with lab_for(project, "claude") as lab:
        lab.script(APPROVES, Rule(read=["README.md"], run=["echo x > out.txt"], say="It is there."))
        run = run_in(lab, project, "--fleet=claude", "--check=true", "--attach=../shot.png")
        first, *_, review = lab.requests()

    assert run["jobs"][0]["denied"] == ["read README.md"]
    assert "| read README.md" in review.prompt
    assert "claude: read README.md" in project.cli("show").stdout
    assert all('"type": "image"' in request.body for request in (first, review))
    log, raw = project.cli("logs").stdout, project.cli("logs", "--raw").stdout
    for line in (
        "> read README.md",
        "denied: read README.md",
        "> bash echo x > out.txt",
        "It is there.",
    ):
        assert f"claude | {line}\n" in log
    assert ('"tool_use"' in log, '"tool_use"' in raw) == (False, True)
