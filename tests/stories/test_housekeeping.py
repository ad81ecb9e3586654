import json

import pytest

from tests.project import chunk


@pytest.fixture
def project(project):
    project.engine("a", 'echo 1 > "$CYBERINE_RUN.txt"')
    project.configure(fleet=["a"], check="true")
    return project


def test_gc_drops_landed_runs_keeps_notes_and_never_drops_unlanded_work(project):
    project.engine("half", "echo a > a; git add a; git commit -qm a; echo b > b; exit 1")
    request = project.run(id="landed")["request"]
    project.run("--fleet=half", "--check=false", "--repairs=0", code=1)
    refs = project.refs("refs")

    assert "would remove run landed" in project.cli("gc", "--older-than=0", "--dry-run").stdout
    assert "unit" in project.cli("gc", "--older-than=1", code=2).stderr
    assert project.refs("refs") == refs
    assert "run" not in {one["kind"] for one in project.json("gc")}
    project.cli("gc", "--older-than=0")
    project.git("gc", "--quiet", "--prune=now")

    assert [run["id"] for run in project.json("status")] == ["r"]
    assert project.note("verdicts", request)["state"] == "completed"
    assert "refs/cyberine/results/r/half" in project.cli("show", "r").stdout
    assert (project.kept("a"), project.kept("b")) == ({"a\n"}, {"b\n"})
    assert len(project.git("worktree", "list").splitlines()) == 1

    project.cli("gc", "r")
    project.git("push", "-q", ".", f"{request}:refs/cyberine/requests/landed")
    assert project.execute("cyberined", "--until-idle", ".").returncode == 0
    assert (project.json("status"), len(project.calls())) == ([], 2)


def test_gc_keeps_a_landed_run_whose_chunk_had_edits_left_out(project):
    project.engine("a", 'if [ "$CYBERINE_CHUNK" ]; then touch stray; else touch x.txt; fi')
    assert project.run(project.plan(chunk("x")))["merge"] == "merged"

    project.cli("gc", "--older-than=0")

    assert project.kept("stray") == {""}


def test_disk_use_is_bounded_by_the_pool_and_doctor_shows_it(project):
    project.engine("a", "head -c 5000000 /dev/zero > big.ignored")
    for number in range(4):
        project.run("--check=", id=f"r{number}")

    (disk,) = [one for one in project.json("doctor", "--quick") if one["subject"] == "disk"]

    assert disk["detail"].startswith("5.")


@pytest.mark.parametrize(
    ("content", "said"),
    [
        ("{", "damaged"),
        ('{"format": 3}', "format 3"),
        ('{"format": 2}', "damaged"),
        ('{"format": 1}', "damaged"),
    ],
)
def test_a_damaged_or_newer_run_troubles_no_other(project, content, said):
    blob = project.git("hash-object", "-w", "--stdin", stdin=content)
    tree = project.git("mktree", stdin=f"100644 blob {blob}\trun.json\n")
    project.git("update-ref", "refs/cyberine/runs/odd", project.git("commit-tree", "-m", "x", tree))
    project.git("update-ref", "refs/cyberine/runs/blob", blob)
    project.cli("run", "x", "--bg", "--id=r")

    assert project.rested()["state"] == "completed"
    assert {run["id"]: run["state"] for run in project.json("status")} == {
        "odd": "unreadable",
        "blob": "unreadable",
        "r": "completed",
    }
    assert said in project.cli("show", "odd", code=1).stderr
    project.cli("gc", "odd", "blob")
    assert len(project.json("status")) == 1


def test_a_damaged_notes_ref_does_not_keep_a_run_from_ending(project):
    project.git(
        "update-ref", "refs/notes/cyberine/verdicts", project.git("hash-object", "-w", "README.md")
    )

    run = project.run()

    assert run["state"] == "completed"
    assert "refs/notes/cyberine/verdicts" in run["notices"][0]


def test_doctor_names_what_is_amiss_with_a_remedy(project):
    project.configure_user(sandbox="off")
    project.write({"needed.ignored": ""})
    project.configure(fleet=["a", "codex"], check="cat needed.ignored")

    found = {
        one["subject"]: one for one in json.loads(project.cli("doctor", "--json", code=1).stdout)
    }

    assert {subject: one["status"] for subject, one in found.items()} == {
        "git": "ok", "a": "ok", "codex": "problem", "planner": "note", "sandbox": "note",
        "daemon": "note", "hooks": "note", "disk": "ok", "check": "problem",
    }  # fmt: skip
    assert all(one["remedy"] for one in found.values() if one["status"] != "ok")
    assert "credentials" in found["sandbox"]["detail"]
