"""Files that go with a task."""

import pytest

PICTURE = b"\x89PNG\r\n\x1a\n\0\xff"
COPIES_TO_DESK = """
sed -n 's/^- [^:]*: //p' "$CYBERINE_PROMPT_FILE" | while read -r file; do
    cat "$file" >> "$DESK/$CYBERINE_ROLE-$(basename "$file")"
done
"""


@pytest.fixture
def agent(project):
    project.engine(
        "a",
        COPIES_TO_DESK + "git ls-files > files.txt",
        review=COPIES_TO_DESK + "echo VERDICT: approve",
    )
    project.configure(fleet=["a"], check="true", roles={"review": "a"})


def ever_on_main(project):
    return set(project.git("log", "--format=", "--name-only", "-m", "main").split())


def test_attached_files_reach_the_author_and_the_reviewer_and_never_land(either, agent):
    either.write(
        {"my shot\n.PNG": PICTURE, "a/spec.md": "one\n", "b/spec.md": "two\n"}, either.root
    )
    before = ever_on_main(either)

    either.run(*(f"--attach=../{name}" for name in ("my shot\n.PNG", "a/spec.md", "b/spec.md")))

    for role in ("implement", "review"):
        assert (either.desk / f"{role}-my_shot_.PNG").read_bytes() == PICTURE
        assert (either.desk / f"{role}-spec.md").read_text() == "one\ntwo\n"
    assert "my_shot_.PNG, spec.md, spec.md" in either.cli("show").stdout
    assert set(either.read("files.txt").split()) == before
    assert ever_on_main(either) == {*before, "files.txt"}


def test_a_pushed_commit_names_its_attachments_and_its_other_changes_land(project, agent):
    before = ever_on_main(project)
    project.git("switch", "--quiet", "--create", "task")
    message = "Do it\n\nCyberine-Attach: ./docs/shot.png\nCyberine-Target: main"
    project.commit({"docs/shot.png": PICTURE, "start.txt": "begun\n"}, message)
    project.git("push", "--quiet", ".", "HEAD:refs/cyberine/requests/r")

    project.cli("resume", "r")

    assert (project.desk / "implement-shot.png").read_bytes() == PICTURE
    assert ever_on_main(project) == {*before, "start.txt", "files.txt"}


def test_an_attachment_that_is_missing_or_too_large_is_refused_before_any_agent(project, agent):
    project.write({"big": b"x" * 17 * 2**20, "large": b"y" * 17 * 2**20}, project.root)
    for flags, cause in [
        (["--attach=nowhere.png"], "cannot read nowhere.png"),
        (["--attach=/dev/zero"], "32 MiB"),
        (["--attach=../big", "--attach=../large"], "32 MiB"),
    ]:
        assert cause in project.cli("run", "x", *flags, code=2).stderr

    project.push("r", "Do it\n\nCyberine-Attach: ../outside")
    assert "is not a file in the request" in project.json("resume", "r", code=1)["reason"]
    assert project.calls() == []
