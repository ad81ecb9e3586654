"""The morning after: what needs the user, over all their repositories."""

import copy
import re
import sys
from datetime import datetime

import pytest

from cyberined.api.commands import Land, Tell, parse_command
from tests.project import chunk, eventually

BO = {"GIT_AUTHOR_NAME": "Bo", "GIT_AUTHOR_EMAIL": "bo@example.com"}
AGENT = """
case "$CYBERINE_RUN $CYBERINE_TURN" in
"asks 1") echo 'QUESTION: Tabs or spaces?' ;;
idle*) ;;
fails*) exit 1 ;;
*) printf 'one\\ntwo %s\\n' $CYBERINE_TURN > $CYBERINE_RUN.txt ;;
esac
"""


@pytest.fixture
def other(project):
    """A second repository of the same user's, in which `init` was never run."""
    project.engine("a", AGENT)
    project.configure(fleet=["a"], check="true", repairs=0)
    other = copy.copy(project)
    other.path = project.home / "second app"
    project.git("clone", "-q", ".", other.path)
    return other


def test_the_inbox_spans_repositories_and_each_command_in_it_moves_its_run(project, other):
    project.run(id="lands", task="Add a file")
    project.run(id="idle")
    project.run(id="fails", code=1, env=BO)
    other.run("--no-land", id="waits")
    other.run(id="asks", code=3)

    inbox = project.json("inbox", cwd=project.desk)

    needing = {run["id"]: run for run in inbox["needs_you"]}
    assert [run["standing"] for run in needing.values()] == ["question", "ready", "failed"]
    assert needing["waits"]["size"] == {"files": 1, "added": 2, "removed": 0}
    assert [run["standing"] for run in inbox["ended"]] == ["no changes", "landed"]
    assert [run["id"] for run in project.json("inbox", "--mine")["needs_you"]] == ["asks", "waits"]
    text = project.cli("inbox").stdout
    assert "Tabs or spaces?\n    → git -C ~/'second app' cyberine tell asks" in text
    assert "→ cyberine resume fails" in text
    assert text.index("Needs you (3)") < text.index("Landed since") < text.index("Cost since")

    for run in ("asks", "waits"):
        assert project.execute("sh", "-c", needing[run]["next"], cwd=project.desk).returncode == 0
    project.cli("cancel", "fails")

    assert project.cli("inbox").stdout.startswith("Nothing needs you.")
    assert project.json("inbox", "--since=2999-01-01")["ended"] == []


def test_a_landing_has_its_own_size_and_doubts_and_counts_on_its_own_day(project):
    in_a_chunk = '[ "$CYBERINE_CHUNK" != two ] && seq 5 > $CYBERINE_CHUNK.txt'
    work = f'if [ -n "$CYBERINE_CHUNK" ]; then {in_a_chunk}; else seq 3 > $CYBERINE_RUN.txt; fi'
    project.engine("a", work, review="echo It is slow.; echo VERDICT: risk")
    project.configure(fleet=["a"], check="test -e one.txt && ! ls fails*", repairs=0)
    swarm = project.run(project.plan(chunk("one"), chunk("two")), "--land")
    failed = [project.run(id=name, code=1) for name in ("fails", "fails-too")]

    assert project.git("diff", "--shortstat", "main^", "main").endswith("8 insertions(+)")
    assert swarm["size"] == {"files": 2, "added": 8, "removed": 0}
    assert "from the work of 1 chunk, and took over two" in project.cli("show", "r").stdout
    for view in ("status", "inbox"):
        assert "doubtful: the reviewer's verdict is risk" in project.cli(view).stdout
    assert re.match(r".* failed in `test -e .*` \(exit 1\): fails.txt\.", failed[0]["reason"])

    since = datetime.now().astimezone().isoformat()
    script = (
        "import asyncio, cyberined, datetime\n"
        f"since = datetime.datetime.fromisoformat({since!r})\n"
        "inbox = asyncio.run(cyberined.Client.inbox(since=since, limit=1))\n"
        "print(len(inbox.needs_you), inbox.needs_you_total)"
    )
    assert project.execute(sys.executable, "-c", script).stdout == "1 2\n"
    project.cli("cancel", "fails")
    assert "without it the check failed" in project.cli("undo", "r", code=1).stderr

    today = project.json("inbox", f"--since={since}")
    assert ([run["id"] for run in today["ended"]], today["unpriced_jobs"]) == (["fails"], 0)
    assert project.json("inbox")["unpriced_jobs"] > 0


def test_status_gives_reasons_fits_80_columns_and_says_what_it_left_out(project, other):
    project.run(id="a-run-with-a-long-name-1a2b", task="Add a file " + "and more " * 20)
    project.run(id="idle")
    project.run(id="asks", code=3, env=BO)

    terminal = {"TTY_COMPATIBLE": "1", "COLUMNS": "80", "NO_COLOR": "1", "TERM": "dumb"}
    lines = project.cli("status", env=terminal).stdout.splitlines()

    assert max(map(len, lines)) == 80
    assert [line.split()[1] for line in lines] == ["STATE", "question", "or", "no", "landed"]
    mine = project.cli("status", "--mine")
    assert ("asks" in mine.stdout, "Not shown: 1 others' run" in mine.stderr) == (False, True)
    assert len(project.json("status", "--since=1h")) == 3
    assert "3 older runs" in project.cli("status", "--since", "2999-01-01 08:00").stderr
    assert "12h" in project.cli("status", "--since=3", code=2).stderr


def test_a_command_for_a_result_that_has_changed_since_is_refused(project, other):
    shown = project.run("--no-land")["version"]
    latest = project.json("tell", "r", "Again")["version"]
    project.daemon()

    def reply_to(command):
        assert parse_command(command.to_text()).if_version == command.if_version
        name = str(len(project.refs("refs/cyberine/replies")))
        commit = project.git("commit-tree", "HEAD^{tree}", stdin=command.to_text())
        project.git("push", "-q", ".", f"{commit}:refs/cyberine/commands/{name}")
        eventually(lambda: project.refs(f"refs/cyberine/replies/{name}"))
        return project.git("log", "-1", "--format=%B", f"refs/cyberine/replies/{name}")

    assert "has changed since" in reply_to(Land(run="r", if_version=shown))
    assert "has changed since" in reply_to(Tell(run="r", text="More", if_version=shown))
    assert parse_command(f"tell r More --if_version={shown}").if_version == shown
    assert reply_to(Land(run="r", if_version=latest)).startswith("done")
    assert project.landings() == ["r"]
