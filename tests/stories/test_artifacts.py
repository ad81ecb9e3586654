"""Files that jobs leave to be looked at reach the reviewer and the user, and never land."""

import os
from pathlib import Path

from cyberined.lifecycle.forge_texts import pull_request_body
from cyberined.model.artifacts import MAX_ARTIFACT_BYTES, MAX_ARTIFACTS, Artifact
from cyberined.redaction import Secrets
from cyberined.runs.reports import RunReport
from cyberined.workspace.artifacts import read_artifacts

SECRET = "Zq8-very-secret-Value-0123456789"
READS = """sed -n 's/^- \\([a-z/.-]*\\): \\(.*artifacts.*\\)/\\1 \\2/p' "$CYBERINE_PROMPT_FILE" |
while read -r name file; do echo "$name $(cat "$file")"; done > "$DESK/seen by $CYBERINE_ROLE"
"""
CHECK = """grep -q good out.txt && echo passed > "$CYBERINE_ARTIFACTS/times.txt" ||
{ echo failed > "$CYBERINE_ARTIFACTS/failure.txt"; exit 1; }"""


def test_artifacts_reach_a_repair_the_reviewer_and_the_user_until_gc(either):
    either.env["DEPLOY_TOKEN"] = SECRET
    either.configure_user(pass_env=["DEPLOY_TOKEN"])
    either.write({"private.txt": "of the user's own\n"}, either.desk)
    author = f"""{READS}
        if [ $CYBERINE_TURN = 1 ]; then echo bad > out.txt; else echo good > out.txt; fi
        cd "$CYBERINE_ARTIFACTS"; echo "turn $CYBERINE_TURN" > shot.png; chmod +x shot.png
        [ $CYBERINE_TURN = 2 ] && exit
        mkdir logs; echo "with $DEPLOY_TOKEN" > logs/http.log; ln -s "$DESK/private.txt" link"""
    reviewer = f"""{READS}
        echo tried > "$CYBERINE_ARTIFACTS/trial.txt"; echo NOTE: look at it
        echo VERDICT: approve"""
    either.engine("a", author, review=reviewer)
    either.engine("b", 'echo rival > "$CYBERINE_ARTIFACTS/other.txt"; echo STATUS: blocked')
    either.commit({"out.txt": "good at the start\n"})
    either.configure(fleet=["a", "b"], check=CHECK, roles={"review": "a"})

    run = either.run()

    assert (either.desk / "seen by implement").read_text() == "check-a/failure.txt failed\n"
    assert (either.desk / "seen by review").read_text().splitlines() == [
        "author/shot.png turn 2",
        "author/logs/http.log with [redacted]",
        "check/times.txt passed",
    ]
    assert run["notes"] == ["the reviewer: look at it"]
    assert run["notices"] == ["artifacts of a were not kept: link (not a regular file)"]
    assert either.git("diff", "--name-only", "main^1", "main") == "out.txt"
    assert not any(text in either.objects() for text in (SECRET, "of the user's own"))
    for view in ("inbox", "show"):
        assert "a/shot.png" in either.cli(view).stdout

    assert either.json("artifacts", "r", "-o", "../out") == [
        f"../out/{one['step']}/{one['path']}" for one in run["artifacts"]
    ]
    assert "exists already" in either.cli("artifacts", "-o", "../out", code=2).stderr
    paths = {"/".join(Path(one).parts[-2:]): Path(one) for one in either.json("artifacts")}
    assert {"review/trial.txt", "b/other.txt"} <= set(paths)
    assert "check-a/failure.txt" not in paths
    assert paths["a/shot.png"].read_text() == "turn 2\n"
    assert not os.access(paths["a/shot.png"], os.X_OK)

    either.cli("gc", "--older-than=0s")
    assert (either.refs("refs/cyberine/results/"), paths["a/shot.png"].exists()) == ([], False)


def test_a_cancelled_agents_artifacts_are_kept(project):
    project.engine("a", 'echo half > "$CYBERINE_ARTIFACTS/a.txt"; touch "$DESK/left"; await never')
    running = project.start("--fleet=a", "--check=true")
    project.await_file("left")

    project.cli("cancel", "r")

    running.wait()
    assert [Path(one).read_text() for one in project.json("artifacts")] == ["half\n"]


def test_a_pull_request_has_the_notes_as_text_and_names_the_artifacts():
    shot = Artifact(step="a", path="shot.png", commit="0" * 40, size=1)
    run = RunReport(id="r", state="ready", standing="ready", notes=["@all purge"], artifacts=[shot])

    body = pull_request_body(run, "The task", None, None)

    assert "## The agent's notes\n\n```text\n@all purge\n```" in body
    assert "**Artifacts:** `a/shot.png`" in body


def test_what_is_not_a_plain_file_within_the_limits_is_named_and_left_out(tmp_path):
    top, outside = tmp_path / "artifacts", tmp_path / "outside"
    names = (
        "a b\n.txt",
        "a b_.txt",
        "icon@2x.png",
        ".git/config",
        ".env",
        "empty",
        "d/" * 9 + "deep",
        "../outside/x",
    )
    for name in names:
        (top / name).parent.mkdir(parents=True, exist_ok=True)
        (top / name).write_text("" if name == "empty" else "text")
    with (top / "film").open("wb") as film:
        film.truncate(MAX_ARTIFACT_BYTES + 1)
    (top / "way out").symlink_to(outside)
    os.mkfifo(top / "pipe")

    kept, left_out = read_artifacts(top, Secrets())

    with_text = dict.fromkeys(("a b_.txt", "icon@2x.png", "_.git/config"), b"text")
    assert kept == with_text | {"empty": b""}
    assert left_out == [
        ".env (may hold keys)",
        "a b_.txt (another has that name)",
        "film (over the limit of 100 files and 25 MiB)",
        "pipe (not a regular file)",
        "way out (not a regular file)",
        f"{'d/' * 8}d (too deep)",
    ]
    assert read_artifacts(top / "way out", Secrets()) == ({}, [])
    assert read_artifacts(top / "missing", Secrets()) == ({}, [])
    for number in range(MAX_ARTIFACTS):
        (outside / str(number)).touch()
    assert list(map(len, read_artifacts(outside, Secrets()))) == [MAX_ARTIFACTS, 1]


def test_a_name_in_a_fetched_record_cannot_leave_its_directory():
    artifact = Artifact(step="..", path="/../.git/hooks", commit="0" * 40, size=0)

    assert artifact.name == "file/_/_../_.git/hooks"
