import json

import pytest

from tests.api.server import ChatServer, Reply, refuses, says
from tests.project import chunk

PLAN = json.dumps({"sharedContract": "", "chunks": [chunk("x"), chunk("y")]})
KEYS = {"DEEPSEEK_API_KEY": "dummy-deepseek-key", "OPENROUTER_API_KEY": "dummy-openrouter-key"}


@pytest.fixture
def swarm(project):
    project.engine("a", 'echo 1 > "$CYBERINE_CHUNK.txt"', plan=f"echo '{PLAN}'")
    project.configure(mode="swarm", fleet=["a"], check="true", swarm={"review": False})
    return project


def plan_with(swarm, deepseek, openrouter):
    with ChatServer(*deepseek) as first, ChatServer(*openrouter) as second:
        providers = {"deepseek": {"base_url": first.url}, "openrouter": {"base_url": second.url}}
        swarm.configure_user(providers=providers)
        run = swarm.run(env=KEYS)
    return run, first.requests, second.requests


def test_deepseek_is_asked_first_with_a_map_of_the_repository(swarm):
    run, deepseek, openrouter = plan_with(swarm, [says(PLAN)], [])

    assert run["plan"]["planner"] == "api:deepseek"
    assert "README.md" in deepseek[0].prompt
    assert "at most 4 chunks" in deepseek[0].prompt
    assert (openrouter, swarm.calls("plan")) == ([], [])


def test_openrouter_is_next_and_the_note_says_why(swarm):
    run, _, openrouter = plan_with(swarm, [refuses(402, "Insufficient Balance")], [says(PLAN)])

    assert openrouter[0].body["response_format"]["json_schema"]["strict"] is True
    note = swarm.note("plans", run["request"])
    assert note["planner"] == "api:openrouter"
    assert "Insufficient Balance" in note["fallback"]


def test_a_fleet_engine_is_last(swarm):
    run, _, _ = plan_with(swarm, [refuses(401, "bad key")], [Reply(b"{}", 403)])

    assert run["plan"]["planner"] == "a"
    assert [one["id"] for one in run["chunks"]] in (["x", "y"], ["y", "x"])


@pytest.mark.parametrize(
    ("chunks", "why"),
    [
        ([chunk("x", after="y"), chunk("y", after="x")], "cycle"),
        ([chunk("x", after="q")], "'q', which is no chunk"),
        ([chunk(name) for name in "vwxyz"], "max_chunks is 4"),
    ],
)
def test_without_a_valid_plan_one_worker_does_it_all(swarm, chunks, why):
    swarm.engine("a", "echo 1 > all.txt", plan=f"echo '{json.dumps({'chunks': chunks})}'")

    done = swarm.cli("run", "Do it", "--id=r")

    assert why in done.stderr
    assert why in swarm.note("plans", "refs/cyberine/requests/r")["fallback"]
    assert why in swarm.prompt("a plan")
    assert swarm.calls() == ["a plan", "a plan", "a implement all"]


def test_a_fault_in_a_given_plan_is_a_wrong_call(swarm):
    said = swarm.cli("run", "Do it", swarm.plan(chunk("x", after="x")), code=2).stderr

    assert "plan.json" in said
    assert "cycle" in said
    assert (swarm.calls(), swarm.refs("refs/cyberine")) == ([], [])


def test_a_given_plan_travels_in_the_request_and_is_not_held_to_max_chunks(swarm):
    names = [f"c{number}" for number in range(5)]

    run_id = swarm.cli("run", "Do it", "--bg", swarm.plan(*map(chunk, names))).stdout.removesuffix(
        "\n"
    )
    (swarm.root / "plan.json").unlink()

    assert sorted(one["id"] for one in swarm.json("wait", run_id)["chunks"]) == names
    assert swarm.read("plan.json") is None
