import tomllib
import unicodedata

import pytest
from hypothesis import assume, given
from hypothesis import strategies as st
from pydantic import BaseModel

from cyberined.api.commands import Land, Pick, Tell, parse_command
from cyberined.engines.failures import reset_time
from cyberined.errors import UsageError
from cyberined.model import options
from cyberined.model.base import now
from cyberined.model.parsing import parse_toml, to_toml, validate
from cyberined.model.plan import parse_plan
from cyberined.model.request import Request, parse_request
from cyberined.model.selection import Candidate, Contest, anonymous
from cyberined.model.settings import BuiltInEngines, Limits, UserFile, stack
from cyberined.prompts import render
from cyberined.text import escape_controls, plain, prose_of
from tests.project import ROOT

TEXT = st.text(
    st.characters(exclude_categories=["Cs"], exclude_characters="\0\r\ufeff")
    | st.sampled_from("\n\"'\\ :")
)


def test_the_example_loads_and_has_every_setting():
    text = (ROOT / "cyberine.toml.example").read_text()

    def unset(value):
        if isinstance(value, dict):
            return [name for inner in value.values() for name in unset(inner)]
        if not isinstance(value, BaseModel):
            return []
        return [*(type(value).model_fields.keys() - value.model_fields_set), *unset(dict(value))]

    table = parse_toml(text, "example")
    built_in = {"engines": {"codex": table["engines"].pop("codex")}}
    assert unset(validate(UserFile, table, "example")) == []
    assert unset(validate(BuiltInEngines, built_in, "example")) == []


@given(TEXT, TEXT)
def test_a_request_survives_its_commit_message(task, check):
    assume(task.strip())
    request = Request(task + "\n\nCyberine-Mode: swarm", {options.CHECK: check})

    parsed = parse_request(request.message("id"))

    assert parsed.task == request.task.strip("\n")
    assert parsed.options == {options.CHECK: check.strip()}


def test_only_the_last_paragraph_holds_trailers_and_others_stay_in_the_task():
    parsed = parse_request("Cyberine-Mode: a subject\r\n\r\nCYBERINE-LAND : Never\r\nSee: this\r\n")

    assert parsed.options == {options.LAND: "Never"}
    assert parsed.task == "Cyberine-Mode: a subject\n\nSee: this"


@given(TEXT)
def test_any_text_makes_a_note_that_reads_back(text):
    assert tomllib.loads(to_toml({"text": text, "unknown": None})) == {
        "text": plain(text).strip("\n")
    }


@given(st.text())
def test_harmless_text_has_no_controls(text):
    left = escape_controls(text).replace("\r\n", "").replace("\n", "").replace("\t", "")

    assert all(unicodedata.category(character) != "Cc" for character in left)


@pytest.mark.parametrize(
    ("typed", "seconds"), [("20m", 1200), ("1h 30M", 5400), ("90", 90), ("2 minutes", 120)]
)
def test_durations_are_read_as_typed(typed, seconds):
    assert Limits(timeout=typed).timeout == seconds


@pytest.mark.parametrize("said", ["limit reached|1800000000", "resets at 2027-01-15T08:00:00Z"])
def test_a_reset_time_may_be_a_time_stamp(said):
    assert reset_time(said, now()).timestamp() == 1_800_000_000


def test_the_judges_order_does_not_follow_the_fleet():
    fleet = [Candidate(name=name, engine=name) for name in "abc"]

    assert {anonymous(fleet, str(salt))["A"].name for salt in range(30)} == set("abc")


@pytest.mark.parametrize(
    ("chunk", "said"),
    [
        (
            'id = "a"\nprompt = "p"\nownFiles = ["x"]',
            "plan.toml:4: unknown key 'chunks.1.ownFiles'",
        ),
        ('id = "a"\nprompt = "p"\nownsFiles = ["../x"]', "stays inside"),
        ("id = 'a'\nprompt = 'p'\nownsFiles = ['src\\app.py']", "backslash"),
    ],
)
def test_a_fault_in_a_plan_is_named(chunk, said):
    with pytest.raises(UsageError, match=said):
        parse_plan(f"[[chunks]]\n{chunk}\n", "plan.toml")


@given(st.text(min_size=1).map(str.strip).filter(bool), st.booleans())
def test_a_command_survives_its_text_form(text, force):
    assume("\0" not in text and not text.startswith(("--", '"')))
    for command in (
        Land(run="r", force=force, message=text),
        Pick(run="r", name=text, force=force),
    ):
        assert parse_command(command.to_text()) == command


def test_a_contest_keeps_the_key_under_which_its_earlier_attempts_have_been_stored():
    contest = Contest.model_validate({"start": "a", "fleet": ["x"], "lessons": "It failed."})
    assert contest.earlier_attempts == contest.model_dump()["lessons"] == "It failed."


def test_a_prompts_digest_covers_its_values_but_not_advice():
    def digest(**values):
        usual = {"task": "Do it", "check": "true", "earlier_attempts": "", "earlier_run": None}
        usual |= dict.fromkeys(
            ("failing_at_start", "setup", "has_tests", "has_rivals", "backlog"), ()
        )
        return render("attempt", **usual | values, instructions=[], limits=Limits()).digest

    assert digest() == digest(check="false", earlier_attempts="It failed.", failing_at_start=["t"])
    earlier = {"task": "Begin it", "summary": None}
    assert len({digest(), digest(task="Undo it"), digest(earlier_run=earlier)}) == 3


@given(st.text(min_size=1).map(str.strip).filter(bool), st.sampled_from([None, "codex:gpt 5"]))
def test_what_is_told_survives_the_text_form(text, name):
    command = Tell(run="r", name=name, text=text, token="t")

    assert parse_command(command.to_text(), "t") == command


@pytest.mark.parametrize(
    ("line", "name", "text"),
    [
        ("tell r Don't use tabs", None, "Don't use tabs"),
        ("tell r use tabs", None, "use tabs"),
        ("tell r 'use tabs'", None, "use tabs"),
        ('tell r codex "use tabs"', "codex", "use tabs"),
    ],
)
def test_a_tell_may_be_typed_in_one_line(line, name, text):
    assert parse_command(f"{line}\n") == Tell(run="r", name=name, text=text, token="")


def test_check_files_goes_with_the_check_that_it_was_written_for():
    project = {"check": "pytest", "check_files": 'pytest "$@"'}

    assert stack(project, {"check": "pytest"}, {"repairs": 1}) == project | {"repairs": 1}
    assert stack(project, {"check": "make"}) == {"check": "make"}


@pytest.mark.parametrize(
    ("markdown", "prose"),
    [
        ("## Findings\n\n1. `f` **leaks**\n2) Twice\n\n---\n", "`f` **leaks** Twice"),
        ("Findings\n========\n> It leaks:\n\n~~~\n# open(f)\n~~~\n", "It leaks:"),
        ("| a | b |\n|---|---|\n| 1 | 2 |\n\n<b>Both</b> differ", "<b>Both</b> differ"),
        ("# Only a heading", "# Only a heading"),
    ],
)
def test_a_review_in_one_line_is_its_paragraphs(markdown, prose):
    assert prose_of(markdown) == prose


@pytest.mark.parametrize(
    ("message", "fields"),
    [
        ("tell r Drop the flag --bg", {"text": "Drop the flag --bg"}),
        ("tell r a --bg --if_version=v1\n\nGo", {"name": "a", "bg": True, "if_version": "v1"}),
        ("tell r Go --if_version=v1", {"if_version": "v1"}),
    ],
)
def test_the_options_of_tell_end_its_subject(message, fields):
    assert parse_command(message, "t") == Tell(**{"run": "r", "text": "Go", "token": "t"} | fields)
