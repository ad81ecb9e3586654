import json

import pytest

from tests.project import chunk


@pytest.mark.parametrize(
    ("text", "said"),
    [
        (
            'mode = "swarm"\n\nchek = "true"\n',
            ["cyberine.toml:3", "'chek'", "Did you mean 'check'?"],
        ),
        ("# lanes\n[swarm]\nlanes = 0\n", ["cyberine.toml:3", "swarm.lanes"]),
        ('[swarm]\nreview = true\ncheck = "true"\n', ["cyberine.toml:3", "top-level"]),
        ('mode = "swarm"\ncheck = true true\n', ["cyberine.toml:2", "not valid TOML"]),
        (
            '[providers.x]\nbase_url = "http://localhost"\n',
            ["cyberine.toml:1", "cannot be set by a repository"],
        ),
        ('check = "true"\n'.encode("utf-16"), ["cyberine.toml:1", "UTF-8"]),
    ],
)
def test_a_bad_settings_file_is_refused_with_its_line(project, text, said):
    project.write({"cyberine.toml": text})

    stderr = project.cli("run", "x", code=2).stderr

    assert all(words in stderr for words in said), stderr
    assert project.refs("refs/cyberine") == []


def test_files_from_windows_and_loose_typing_give_the_clean_result(project):
    def windows(text):
        return "\ufeff" + text.replace("\n", "\r\n")

    project.engine("claude", "echo 1 > $CYBERINE_CHUNK.txt")
    project.engine("codex", "echo 1 > $CYBERINE_CHUNK.txt")
    project.write(
        {
            "cyberine.toml": windows(
                'mode = "Swarm"\ncheck = """\ntest -e x.txt\ntest -e y.txt\n"""\n'
            )
        }
    )
    plan = json.dumps({"chunks": [chunk("x"), chunk("y")]}, indent=1)
    project.write({"task.md": windows("Title\n\nBody\n"), "plan.json": windows(plan)}, project.root)

    run = project.json(
        "run", "-F../task.md", "--plan=../plan.json", "--fleet=Claude, codex", "--mode= Swarm"
    )

    assert (run["state"], run["title"]) == ("completed", "Title")
    assert sorted(project.calls("implement")) == ["claude implement x", "codex implement y"]
    assert b"\nTitle\n\nBody\n" in (project.desk / "prompt claude implement x").read_bytes()


def test_a_flag_beats_a_variable_beats_the_repository_beats_the_user(project):
    project.engine("a")
    project.configure_user(
        check="echo user", setup="echo user", land="never", fleet=["a"], mode="fusion"
    )
    project.configure(check="echo repository", setup="echo repository", swarm={"lanes": 9})
    env = {
        "CYBERINE_TASK": "From the environment",
        "CYBERINE_MODE": "swarm",
        "CYBERINE_VERIFY_CMD": "echo variable",
        "CYBERINE_BUILD_FLEET": "a,a",
        "CYBERINE_SWARM_FLEET": "a:big",
        "CYBERINE_SWARM_MAX_CHUNKS": "3",
        "CYBERINE_SWARM_MERGE_RETRIES": "2",
        "CYBERINE_SWARM_GROUP_BY": "Files",
        "CYBERINE_SWARM_LANES": "5",
        "CYBERINE_SWARM_MAX_LANE_SIZE": "6",
    }

    project.cli("run", "--id=r", "--check=echo flag\necho two", env=env)

    settings = project.state()["admitted"]["settings"]
    assert project.state()["title"] == "From the environment"
    assert [settings[key] for key in ("check", "mode", "setup", "land", "fleet")] == [
        "echo flag\necho two",
        "swarm",
        "echo repository",
        "never",
        ["a", "a"],
    ]
    assert settings["swarm"] == {
        "fleet": ["a:big"], "max_chunks": 3, "merge_retries": 2, "group_by": "files",
        "lanes": 5, "max_lane_size": 6, "review": True, "escalate": True,
    }  # fmt: skip
    assert (
        "CYBERINE_SWARM_MAX_CHUNKS"
        in project.cli("run", "x", env={"CYBERINE_SWARM_MAX_CHUNKS": "1"}, code=2).stderr
    )


def test_settings_never_come_from_the_request(project):
    project.engine("a", "echo 1 > x.txt")
    project.configure(fleet=["a"], check="false")
    project.git("switch", "-qc", "ask")
    project.configure(fleet=["a"], check="true")
    project.git("switch", "-q", "main")
    project.git("push", ".", "ask:refs/cyberine/requests/r")

    assert project.json("resume", "r", code=1)["state"] == "failed"


def test_init_is_safe_to_repeat_and_makes_git_log_show_verdicts(project):
    project.engine("a", "echo 1 > x.txt")
    project.cli("init")
    project.write({"cyberine.toml": 'check = "true"\n'})
    before = project.git("config", "--list")

    project.cli("init")

    assert project.git("config", "--list") == before
    assert project.execute("git", "log").stderr == ""
    assert (project.home / ".config/cyberine/repositories").read_text() == f"{project.path}\n"
    assert project.execute("git", "cyberine", "run", "x", "--fleet=a").returncode == 0
    assert 'state = "completed"' in project.git("log", "-1")


def test_text_stays_whole_under_an_ascii_locale(project):
    project.engine("a", "echo 1 > é.txt")
    project.write({"cyberine.toml": 'check = "test -e é.txt"\n', "task.md": "Café\rau lait\r"})
    ascii_only = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}

    run = project.json("run", "-Ftask.md", "--fleet=a", env=ascii_only)

    assert (run["title"], run["merge"]) == ("Café", "merged")


def test_args_reach_a_built_in_cli_from_the_users_own_file_only(project):
    project.add_program("zulu", '#!/bin/sh\necho "$@" > "$DESK/arguments"\n')
    project.configure_user(engines={"Zulu": {"args": "--effort 'very high'"}})
    project.run("--fleet=zulu", code=1)
    assert (project.desk / "arguments").read_text().endswith(" --effort very high\n")

    project.configure(engines={"zulu": {"args": ["--base-url=elsewhere"]}})
    assert "'engines.zulu.args' cannot be set by a repo" in project.cli("run", "x", code=2).stderr

    project.configure_user(engines={"zulu": {"arg": ["-v"]}})
    assert "'args'" in project.cli("run", "x", code=2).stderr

    project.configure_user(engines={"zulo": {"args": ["-v"]}})
    said = project.cli("run", "x", code=2).stderr
    assert ("'zulo' is not a built-in CLI" in said, "zulu" in said) == (True, True)
