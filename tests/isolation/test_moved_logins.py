"""A login that a variable has moved is for its own engine alone."""


def test_an_engine_gets_a_copy_of_its_moved_login_and_the_check_gets_none(sandboxed):
    project, moved = sandboxed, sandboxed.home / "work/codex"
    project.write({"auth.json": "login\n"}, moved)
    project.env["CODEX_HOME"] = str(moved)
    project.add_program("codex", '#!/bin/sh\ncp "$CODEX_HOME/auth.json" a.txt; : > "$CODEX_HOME/a"')
    project.configure(engines={"mine": {"command": ["codex"]}}, fleet=["mine"], review=False)

    run = project.run('--check=test ! -e "$CODEX_HOME/auth.json"')

    assert (run["merge"], project.read("a.txt")) == ("merged", "login\n")
    assert [path.name for path in moved.iterdir()] == ["auth.json"]
