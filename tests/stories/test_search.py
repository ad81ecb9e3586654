"""Finding an old run by its words or by its commit."""

from tests.stories.test_archive import archive_all


def test_runs_are_found_by_any_of_their_words_archived_or_not_and_in_any_repository(project):
    project.engine("a", 'echo $CYBERINE_TURN >"$CYBERINE_RUN"; echo "NOTE: rotate the keys"')
    project.run("--fleet=a", "--no-land", task="Fix the login\n\nStraße is refused", id="old")
    landed = project.json("land", "old")["landed"]
    project.run("--fleet=a", "--no-land", task="Style the login", id="new")
    project.cli("tell", "new", "Make it teal")

    def found(text):
        return [run["id"] for run in project.json("status", "--search", text)]

    for _ in ("with their refs", "archived"):
        assert found("LOGIN rotate") == ["new", "old"]
        assert found("strasse fix") == found(landed[:7]) == ["old"]
        assert found("teal") == ["new"]
        assert found("teal fix") == found("admitted") == []
        archive_all(project)
    elsewhere = project.cli("status", "--search=fix", cwd=project.home).stdout.splitlines()
    assert elsewhere[0] == f"In {project.path}:"
    assert elsewhere[1].endswith(f"{landed[:12]}  Fix the login")
    assert "nothing to search for" in project.cli("status", "--search= ", code=2).stderr
