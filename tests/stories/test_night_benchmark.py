"""The night benchmark finds a history's dependencies, and notices each way to land wrong."""

from pathlib import Path

import pytest

from benchmarks.night_agent import Git
from benchmarks.night_contenders import judge
from benchmarks.night_history import History, Task

IDS = ["add", "edit", "call", "apart", "remove"]
# Each file that `calls` names must exist.
CHECK = "test ! -e calls || xargs ls < calls"


def commit(git: Git, run: str, **files: str) -> None:
    for name, text in files.items():
        (git.directory / name).write_text(text)
    git("add", "--all")
    git("commit", "-m", f"Change files\n\nCyberine-Run: {run}")


@pytest.fixture
def history(tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> tuple[Git, list[Task]]:
    config = tmp_path / "gitconfig"
    config.write_text("[user]\nname = Test\nemail = test@example.com\n")
    monkeypatch.setenv("GIT_CONFIG_GLOBAL", str(config))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    Git(tmp_path)("init", "-b", "main", "project")
    git = Git(tmp_path / "project")
    commit(git, "start", notes="a\nb\n")
    commit(git, "add", helper="one\n")
    commit(git, "edit", helper="two\n")
    commit(git, "call", calls="helper\n")
    commit(git, "apart", notes="a\nb\nc\n")
    commit(git, "remove", notes="a\nb\n")
    tasks = History(git.directory, CHECK, tmp_path / "clone").tasks(len(IDS))
    git("reset", "--hard", tasks[0].patch.old)
    return git, tasks


def test_a_task_needs_what_its_patch_or_the_check_does(history: tuple[Git, list[Task]]) -> None:
    assert [task.needs for task in history[1]] == [[], [0], [0], [], [3]]


@pytest.mark.parametrize(
    ("run", "files", "fault"),
    [
        ("add", {"helper": "one\n"}, None),
        ("add", {"helper": "one\n", "notes": ""}, "another change than its own"),
        ("call", {"calls": "helper\n"}, "without what it builds on"),
        ("unknown", {"helper": "one\n"}, "belongs to no task"),
        ("apart", {"notes": "c\na\nb\n"}, "differs from its tasks' patches"),
    ],
)
def test_a_landing_is_judged_from_the_history(
    history: tuple[Git, list[Task]], run: str, files: dict[str, str], fault: str | None
) -> None:
    git, tasks = history
    commit(git, run, **files)

    right, faults = judge(git, tasks[0].patch.old, tasks, IDS)

    if fault:
        assert [fault in one for one in faults] == [True]
    else:
        assert (right, faults) == ({0}, [])
