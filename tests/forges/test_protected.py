"""Protected paths in a pull request."""


def test_it_opens_as_a_draft_that_names_them_and_a_further_edit_is_not_pushed(project, github):
    github.become_origin(project)
    project.engine("a", "echo $CYBERINE_TURN > x.txt; echo $((CYBERINE_TURN / 3)) > CODEOWNERS")
    project.run("--fleet=a", "--check=true", "--pr")
    pull = github.pulls[1]

    assert (pull.draft, "changes CODEOWNERS, which is protected" in pull.body) == (True, True)
    project.cli("tell", "r", "Change x alone")
    pushed = github.tip("cyberine/r")
    assert "CODEOWNERS" in project.json("tell", "r", "And the owners", code=3)["reason"]
    assert github.tip("cyberine/r") == pushed
