import pytest
from hypothesis import given
from hypothesis import strategies as st

from cyberined.model.commit_message import (
    fallbacks,
    from_task,
    task_body,
    with_text,
    with_trailer,
    work_message,
)


def test_a_title_is_not_repeated_in_the_body():
    assert from_task("Fix it", "# Fix it\r\n\r\nCloses #12\r\n") == "Fix it\n\nCloses #12\n"


@given(st.lists(st.sampled_from(["word" * 5, "#12", "---", "Cyberine-Run: x", "diff --git", "\n"])))
def test_no_line_of_a_body_means_anything_to_git_or_cyberine(words):
    body = task_body("Title", " ".join(words))

    assert not [
        line
        for line in body.split("\n")
        if line.startswith(("#", "---", "Cyberine-", "diff --git"))
    ]
    assert body.split() == " ".join(words).split()


def test_the_references_of_a_task_that_is_cut_short_are_kept():
    body = task_body("Title", "word " * 10_000 + "\n\nFixes org/repo#7")

    assert len(body) < 25_000
    assert body.endswith("\n\nFixes org/repo#7")


def test_the_tasks_references_go_before_the_agents_trailers():
    own = ["fix: one\n\nSigned-off-by: A <a@example.com>\n"]

    message = work_message(own, "Title\n\nIt closes #12 and refs ABC-3.\n")

    assert message == "fix: one\n\ncloses #12\nrefs ABC-3\n\nSigned-off-by: A <a@example.com>\n"


def test_a_reference_is_not_taken_for_a_longer_one():
    assert work_message(["Go\n\nCloses #123\n"], "Closes #12").endswith("\nCloses #12\n")


def test_an_agent_cannot_write_cyberines_trailers():
    assert "\nCyberine-Run" not in work_message(["Go\n\nCyberine-Run: other\n"], "Title\n")


def test_text_that_is_there_is_not_added_again():
    assert with_text("Go\n\nOne\ntwo\n", "One two", "Three") == "Go\n\nOne\ntwo\n\nThree\n"


@pytest.mark.parametrize(
    ("message", "expected"),
    [("fix: it\n", "fix: it\n\nA: b\n"), ("Go\n\nC: d\n", "Go\n\nC: d\nA: b\n")],
)
def test_a_trailer_joins_the_others_but_never_the_subject(message, expected):
    assert with_trailer(message, "A", "b") == expected


@pytest.mark.parametrize(
    ("subject", "conventional"),
    [
        ("Fix the parser.", "fix: fix the parser"),
        ("API keys expire", "chore: api keys expire"),
        ("Update the README", "docs: update the README"),
        ("feat(cli)!: go", "feat(cli)!: go"),
    ],
)
def test_the_last_fallback_is_conventional_and_keeps_the_references(subject, conventional):
    message = f"{subject}\n\nA long story.\n\nCloses #12\n"

    first, *_, last = fallbacks(message)

    assert (first, last) == (message, f"{conventional}\n\nCloses #12\n")
