"""The form that starts a run: what it shows is what the run gets, by the rules of the CLI."""

import pytest
from playwright.sync_api import expect

from cyberined.errors import UsageError
from cyberined.model import options
from cyberined.web.start import StartForm
from tests.web.browser import button, stands


@pytest.mark.parametrize(
    ("fields", "error"),
    [
        ({"autopilot": True, "landing": "never"}, "Autopilot and the field Landing contradict"),
        ({"autopilot": True, "landing": "manual"}, "Autopilot and the field Landing contradict"),
        ({"autopilot": True, "mode": "swarm"}, "Autopilot and the field Mode contradict"),
        ({"budget": "a lot"}, "the field Budget is 'a lot'"),
        ({"kind": "backlog", "total_budget": "-1"}, "the field Total budget is '-1'"),
    ],
)
def test_a_refusal_names_the_fields(fields, error):
    with pytest.raises(UsageError, match=error):
        StartForm(repository="r", **fields).like()


def test_fields_outrank_variables_and_may_repeat_what_autopilot_sets(monkeypatch):
    monkeypatch.setenv("CYBERINE_MODE", "swarm")
    monkeypatch.setenv("CYBERINE_VERIFY_CMD", "make")
    fields = {"mode": "Fusion", "check": " ", "delivery": "squash", "order": "any"}

    assert StartForm(repository="r", autopilot=True, **fields).like().options == {
        options.MODE: "Fusion",
        options.CHECK: "make",
        options.LAND: "always",
        options.LANDING: "squash",
        options.PULL_REQUEST: "false",
    }


@pytest.mark.long
def test_the_form_shows_what_is_in_force_and_an_override_lasts_for_one_run(project, serve, page):
    project.engine("ann", "echo hello > greeting.txt")
    project.configure(fleet=["ann"], check="test -s greeting.txt", limits={"budget_usd": 5})
    other = project.root / "other"
    project.git("clone", "--quiet", ".", str(other))
    project.cli("init", cwd=other)
    project.write({"cyberine.toml": "mode = 3"}, other)
    page.goto(serve().link)
    page.get_by_role("link", name="New run").click()
    in_force, alert = page.locator("#in-force"), page.get_by_role("alert")
    task, check = (page.get_by_role("textbox", name=name) for name in ("Task", "Check"))
    for words in ("main", "Compete", "ann", "test -s greeting.txt", "$5.00", "By itself"):
        expect(in_force).to_contain_text(words)

    task.fill("Greet")
    check.fill("true")
    expect(in_force).to_contain_text("replaces the project\u2019s check, test -s greeting.txt")
    page.get_by_label("Repository").select_option(index=1)
    expect(in_force.locator(".red")).to_contain_text("mode")
    expect(check).to_have_value("")
    page.get_by_label("Repository").select_option(index=0)

    check.fill("true")
    page.get_by_label("Landing").select_option("never")
    button(page, "Autopilot").click()
    expect(alert).to_contain_text("Autopilot and the field Landing contradict each other")
    page.reload()
    expect(task).to_have_value("Greet")
    expect(in_force).to_contain_text("Waits for you")

    project.git("switch", "--quiet", "--create", "topic")
    button(page, "Start").click()
    expect(alert).to_contain_text("The branch is now topic, and no longer main")
    expect(in_force).to_contain_text("topic")
    with page.expect_request("**/runs") as sent:
        button(page, "Start").dblclick()
    stands(page, "ready")
    repeat = "body => import('./static/connection.js').then(c => c.request('/runs', {body}))"
    answer = page.evaluate(f"{repeat}.then(reply => reply.json())", sent.value.post_data_json)
    assert page.url.endswith(answer["path"])
    (run,) = project.json("status")
    assert (run["target"], project.json("show", run["id"])["check"]) == ("topic", "true")

    page.get_by_role("link", name="New run").click()
    expect(in_force).to_contain_text("test -s greeting.txt")
    expect(in_force).not_to_contain_text("this run only")
    assert (task.input_value(), check.input_value()) == ("", "")
