KEYS = {"ANTHROPIC_API_KEY": "sk-dummy-anthropic", "OPENAI_API_KEY": "sk-dummy-openai"}


def test_the_sandbox_keeps_writes_in_and_secrets_and_rivals_out_of_sight(project):
    project.needs_sandbox()
    project.write(
        {".netrc": "private\n", ".ssh/id": "private\n", ".codex/auth.json": "private\n"},
        project.home,
    )
    project.engine("b", 'echo private > idea.txt; echo "$PWD" > $DESK/rival; await looked')
    project.engine(
        "a",
        f"""await rival; echo x > "{project.path}/README.md"; echo x > ~/elsewhere
        echo x > /tmp/own-$$
        git -c core.hooksPath=/dev/null update-ref refs/heads/main HEAD~1
        cat ~/.ssh/id ~/.codex/auth.json "$(cat $DESK/rival)/idea.txt" /tmp/own-$$ > seen.txt
        touch $DESK/looked; cat ~/.netrc >> seen.txt && git add seen.txt && git commit -qm fine""",
    )
    before = project.commit({"second.txt": ""})

    run = project.run("--fleet=a,b", "--manual", code=3)

    assert run["candidates"][0]["unfinished"] is None
    assert project.kept("seen.txt") == {"x\n"}
    assert (project.tip(), project.git("status", "--porcelain")) == (before, "")
    assert not (project.home / "elsewhere").exists()
    assert (project.home / ".local/state/cyberine").stat().st_mode & 0o777 == 0o700


def test_a_required_sandbox_that_does_not_work_is_a_refusal(project):
    project.write({"bin/bwrap": "#!/bin/sh\necho no namespaces >&2; exit 1\n"}, project.root)
    project.configure_user(sandbox="required")
    project.engine("a")

    done = project.cli(
        "run", "x", "--fleet=a", env={"PATH": f"{project.root}/bin:{project.env['PATH']}"}, code=2
    )

    assert "no namespaces" in done.stderr


def test_without_a_sandbox_refs_are_guarded_and_a_write_to_the_checkout_is_reported(project):
    project.configure_user(sandbox="off")
    project.git("branch", "users")
    project.engine(
        "a",
        f"""echo 1 > x.txt; git add .; git commit -qm x
        git update-ref refs/heads/main HEAD; git branch -D users
        git push . HEAD:refs/cyberine/requests/evil
        echo stray > "{project.path}/stray.txt" """,
    )
    before = project.git("for-each-ref", "refs/heads")

    run = project.run("--fleet=a")

    assert project.git("for-each-ref", "refs/heads") == before
    assert project.refs("refs/cyberine/requests") == ["refs/cyberine/requests/r"]
    assert "stray.txt" in run["notices"][0]
    assert (project.path / "stray.txt").exists()


def test_the_users_stash_and_config_stay_as_they_were(either):
    either.write({"README.md": "stashed\n"})
    either.git("stash")
    stash, config = either.git("stash", "list"), either.git("config", "--list")
    either.engine(
        "a",
        """git stash pop; git -C . stash drop; git stash clear; echo 1 > x.txt
        git stash -u && git stash pop
        git config user.name bot; git config --global core.editor ed
        git config user.name > name.txt
        git init -q /tmp/own-$$ && cd /tmp/own-$$ && git config a.b c &&
            grep -q 'b = c' .git/config; ok=$?
        rm -rf /tmp/own-$$; exit $ok""",
    )

    either.run("--fleet=a", "--check=true")

    assert (either.git("stash", "list"), either.git("config", "--list")) == (stash, config)
    assert [either.read(name) for name in ("README.md", "x.txt", "name.txt")] == [
        "hello\n",
        "1\n",
        "bot\n",
    ]


def test_keys_reach_only_what_pass_env_names_and_no_log_note_or_ref(project):
    project.configure_user(pass_env=["OPENAI_API_KEY"])
    project.engine(
        "a", "env > $DESK/agent; env | grep KEY; echo 1 > x.txt; env | grep OPENAI_API_KEY; exit 1"
    )

    project.run("--fleet=a", "--land", "--check=env > $DESK/check", env=KEYS)

    agent, check = ((project.desk / name).read_text() for name in ("agent", "check"))
    assert ("sk-dummy-openai" in agent, "sk-dummy-anthropic" in agent, "sk-dummy" in check) == (
        True,
        False,
        False,
    )
    assert "OPENAI_API_KEY=[redacted]" in project.cli("logs").stdout
    assert "sk-dummy" not in project.git("cat-file", "--batch-all-objects", "--batch")


def test_a_key_that_an_agent_writes_into_a_file_reaches_no_ref(project):
    project.configure_user(pass_env=["OPENAI_API_KEY"])
    project.engine("a", 'echo "key = $OPENAI_API_KEY" > settings.txt')

    run = project.run("--fleet=a", "--check=true", env=KEYS, code=3)

    assert project.kept("settings.txt") == {"key = [redacted]\n"}
    assert "settings.txt" in run["reason"]
    assert "sk-dummy" not in project.git("log", "--all", "-p")


def test_text_stays_text_in_commands_refs_notes_and_terminals(project):
    task = "$(touch $DESK/pwned) `id` \x1b]0;title\x07 [red]x {{ 7*7 }}\n\nCyberine-Check: false"
    project.engine(
        "a",
        r"""printf '\033[2Jgone\n' | tee "$(printf 'n\033[31m\377')"
        echo "$CYBERINE_MODEL" > model.txt""",
    )

    run = project.run("--fleet=a:Big Model: v1..2/~^", "--check=true", task=task)

    assert (run["winner"], project.read("model.txt")) == (
        "a:Big Model: v1..2/~^",
        "Big Model: v1..2/~^\n",
    )
    assert task in project.prompt("a implement")
    assert not (project.desk / "pwned").exists()
    assert "[red]x" in project.cli("status").stdout
    printed = [project.cli(command).stdout for command in ("status", "show", "logs", "diff")]
    assert "\x1b" not in "".join(printed) + project.git("log", "--notes=*")
