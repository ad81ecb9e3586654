"""No file that a job or a shell wrote is lost, and build output costs little.

`SEEDS=100-300 pytest tests/stories/test_kept_files.py` tries more files and rules.
"""

import os
import random

import pytest

from cyberined.model.doubts import is_among
from tests.project import chunk

FIRST, LAST = map(int, os.environ.get("SEEDS", "1-4").split("-"))
DIRECTORIES = [
    *("src", "lib", "bin", "dist", "build", "target", "tmp", "vendor", "node_modules", "made"),
    *("__pycache__", ".venv", ".cache", ".vscode", "tests", "é d", "git~1"),
]
NAMES = [
    *("a.py", "deploy.sh", "b.log", "c.o", "d.pyc", "e.js", "notes", "f~", "CACHEDIR.TAG", ".env"),
    *("terraform.tfstate", "tls.key", "package-lock.json", ".DS_Store", "-g *.md", "h\ni.txt"),
]
BEGINNINGS = ["", "", "#!/bin/sh\n", "\x7fELF\0", "SQLite format 3\0", "!<arch>\n"]
RULES = [
    *(form.format(name) for name in DIRECTORIES for form in ("{}/", "/{}", "{}/*")),
    *("*.log", "*.o", "*.py[co]", "*.sh", ".*", "*.tfstate", "*~", "*", "!*.py", "!*/", "!bin/"),
]


@pytest.fixture
def project(project):
    project.commit({".gitignore": "bin/\nlib/\ndist/\ndata/\n*.tfstate\n"})
    project.configure(fleet=["a"], check="true")
    return project


def random_files(dice):
    files = {}
    for number in range(dice.randint(5, 40)):
        path = "/".join([*dice.choices(DIRECTORIES, k=dice.randint(0, 3)), dice.choice(NAMES)])
        files[path] = f"{dice.choice(BEGINNINGS)}file {number}\n"
    many = dice.choice(DIRECTORIES)
    return files | {f"{many}/{n}.dat": f"{n}\n" for n in range(dice.choice([0, 0, 60, 300]))}


def all_files(project, revisions):
    """Return each path with each content that it has in one of the commits."""
    listing = (project.git("ls-tree", "-rz", one).split("\0")[:-1] for one in revisions)
    return {(line.split("\t")[1], line.split()[2]) for lines in listing for line in lines}


@pytest.mark.parametrize("seed", range(FIRST, LAST + 1))
def test_each_random_file_lands_or_is_kept_and_named(project, seed):
    dice = random.Random(seed)
    rules = ["\n".join(dice.sample(RULES, dice.randint(0, 12))) + "\n" for _ in range(3)]
    project.write({".gitignore": rules[0], "src/.gitignore": rules[1]})
    project.git("add", "-f", ".gitignore", "src/.gitignore")
    project.git("commit", "-qm", "Ignore at random")
    # Setup has made some of the directories already.
    setup = "mkdir -p made bin dist; touch made/own bin/own dist/own" if seed % 2 else "true"
    project.configure(fleet=["a"], check="true", setup=setup)
    files = random_files(dice) | dice.choice([{}, {"lib/.gitignore": rules[2]}])
    project.write(files, source := project.desk / "files")
    copy = f"cp -R{dice.choice(['', 'p'])} $DESK/files/. ."
    script = f"{copy}; echo 1 >> README.md; {dice.choice(['true', 'git add -A', 'git add -f .'])}"
    print(rules, script, list(files)[:40])

    if by_hand := seed % 4 == 3:
        project.engine("a", "echo 0 >> README.md")
        project.run("--no-land")
        said = project.cli("shell", "r", "--keep", "--", "sh", "-c", script, code=None).stderr
    else:
        project.engine("a", script)
        plan = [project.plan(chunk("all", "**"))] * (seed % 4 == 2)
        job = project.run(*plan, code=None)["jobs"][0]
        names = [*job["left_out"], *job.get("build_output", {}).get("paths", ())]
        names += [path for doubt in job["doubts"] for path in doubt["paths"]]
    project.cli("land", "r")

    blobs = project.git("hash-object", "--", *files, cwd=source).split()
    landed = all_files(project, ["main"])
    kept = all_files(project, project.refs("refs/cyberine/results/r/"))
    for (path, content), blob in zip(files.items(), blobs, strict=True):
        if (path, blob) not in landed:
            on_disk = [one.read_text() for one in project.kept_on_disk(path)]
            assert (path, blob) in kept or content in on_disk, path
            assert "kept" in said if by_hand else is_among(path, names), path
    assert [path for path, _ in landed if path.endswith((".tfstate", "/own"))] == []


@pytest.mark.parametrize("setup", ["true", "mkdir -p bin; echo 1 > bin/tool"])
def test_an_ignored_script_holds_the_run_and_land_takes_what_is_shown(project, setup):
    project.configure(fleet=["a"], check="true", setup=setup)
    project.engine(
        "a",
        "mkdir -p bin lib data; echo deploy > bin/deploy.sh; echo See bin/deploy.sh >> README.md\n"
        "truncate -s 60M data/dump; echo {} > terraform.tfstate; seq 60 | sed s,.*,lib/\\&.js, "
        "| xargs touch",
    )
    check = "--check=mkdir lib; seq 60 | sed 's,.*,lib/&.js,' | xargs touch"

    run = project.run(check, "--land", code=3)

    [dump] = project.kept_on_disk("data/dump")
    named = " ".join(doubt["detail"] for doubt in run["doubts"])
    assert all(one in named for one in ("bin/deploy.sh", "terraform.tfstate", str(dump.parents[1])))
    sizes = project.git("cat-file", "--batch-all-objects", "--batch-check=%(objectsize)").split()
    assert max(map(int, sizes)) < 2**20
    assert run["size"] == project.json("inbox")["needs_you"][0]["size"]
    shown = project.cli("diff", "r").stdout
    assert str(dump.parents[1]) in project.json("land", "r")["reason"]
    assert shown[shown.index("diff --git") :] == project.git("diff", "main^", "main") + "\n"
    assert project.git("diff", "--name-only", "main^", "main") == "README.md\nbin/deploy.sh"
    assert list(run["size"].values()) == [2, 2, 0]
    assert project.kept("terraform.tfstate") == set()
    assert [one.read_text() for one in project.kept_on_disk("terraform.tfstate")] == ["{}\n"]
    project.cli("gc", "--older-than=0s")
    assert dump.exists()


def test_bulky_build_output_stays_out_of_git_and_goes_with_gc(project):
    build = "mkdir -p dist; for n in $(seq 300); do echo $n > dist/$n.js; done"
    project.engine("a", f"{build}; echo mine | tee dist/7.js dist/notes.md x.txt")

    run = project.run(f"--check={build}")

    assert (run["doubts"], project.kept("dist/notes.md")) == ([], {"mine\n"})
    assert run["jobs"][0]["build_output"]["paths"] == ["dist/notes.md", "dist/*.js"]
    assert (project.kept("dist/8.js"), project.kept_on_disk("dist/8.js")) == (set(), [])
    assert [one.read_text() for one in project.kept_on_disk("dist/7.js")] == ["mine\n"]
    project.cli("gc", "--older-than=0s")
    assert project.kept_on_disk("dist/7.js") == project.refs("refs/cyberine/results/") == []


def test_any_number_of_ignored_sources_is_kept(project):
    project.engine("a", "touch x.txt; mkdir lib; cd lib; seq -f %g.py 2001 | xargs touch")

    assert "lib/*.py" in project.run(code=3)["reason"]
    assert project.kept("lib/2001.py") == {""}


def test_many_files_that_the_check_is_known_to_make_stay_out_of_git(project):
    build = "mkdir lib; seq -f lib/%g.js 201 | xargs touch"
    project.engine("a", f"{build}; date +%N > x.txt")
    project.run(f"--check={build}", id="first")

    assert project.run(f"--check={build}")["doubts"] == []
    assert project.kept("lib/7.js") == set()


def test_a_file_in_a_directory_of_setups_lands_once_it_is_not_ignored(project):
    project.configure(fleet=["a"], check="true", setup="mkdir -p bin; touch bin/tool")
    project.engine("a", "echo > .gitignore; echo deploy > bin/deploy.sh")

    project.run()

    assert (project.read("bin/deploy.sh"), project.read("bin/tool")) == ("deploy\n", None)


def test_the_files_of_nested_repositories_are_kept(project):
    clone = "git init -q $d; echo $d | tee $d/a.py $d/b.gen; echo '*.gen' > $d/.gitignore"
    project.engine("a", f"touch x.txt; for d in inner lib/inner; do {clone}; done")

    project.run(code=3)

    for path in ("inner/a.py", "inner/b.gen", "lib/inner/a.py", "lib/inner/b.gen"):
        assert project.kept(path) == {path.rpartition("/")[0] + "\n"}
    assert project.kept_on_disk("inner/.git/HEAD")


@pytest.mark.parametrize(
    "script",
    ["truncate -s 26M video", "truncate -s 26M README.md", "truncate -s 26M video; git stash -qu"],
)
def test_work_that_is_one_very_large_file_stays_out_of_git_and_is_named(project, script):
    project.engine("a", script)

    reason = project.run(code=None)["reason"]

    [kept] = project.home.glob(".local/state/cyberine/*/kept/r/*/*")
    assert (kept.stat().st_size, str(kept.parent) in reason) == (26 * 2**20, True)
    assert len(project.objects()) < 2**20


class TestFilesThatTheTaskNames:
    @pytest.fixture
    def project(self, project):
        project.commit({".gitignore": "plans/\nnode_modules/\n.env\n*.log\n", "app.py": ""})
        names = ("plans/search.md", "my notes.txt", "node_modules/x/i.js", ".env", "debug.log")
        project.write(dict.fromkeys((*names, "README.md", "app.py"), "mine\n"))
        project.engine("a", "touch x.txt")
        return project

    def test_one_that_agents_would_not_see_stops_the_request(self, project):
        project.git("clone", "-q", "--bare", ".", str(project.root / "hub"))
        project.git("remote", "add", "origin", str(project.root / "hub"))
        for words, step in (
            (["Carry out plans/search.md."], ".worktreeinclude"),
            (["Carry out @./plans/search.md:3", "--bg"], "--attach plans/search.md"),
            (["Follow `my notes.txt`", "--remote=origin"], "--dirty"),
            (["Do as [it](README.md) says"], "Commit it"),
            (["--each", "- Greet\n- Carry out plans/search.md\n"], "git ignores it"),
        ):
            assert step in project.cli("run", *words, code=2).stderr

        assert project.refs("refs/cyberine") == project.calls() == []

    def test_each_next_step_works(self, project):
        def accepts(task, *flags):
            return "the task names" not in project.cli("run", task, "--dry-run", *flags).stderr

        assert accepts("Carry out plans/search.md", "--attach=plans/search.md")
        assert accepts("Follow 'my notes.txt' and README.md", "--dirty")
        project.write({".worktreeinclude": "plans/\n"})
        assert accepts("Carry out plans/search.md")

    def test_a_mere_mention_stops_nothing(self, project):
        task = "Leave .env, node_modules/ and node_modules/x/i.js. See debug.log, app.py and new.md"

        notices = project.run("--no-land", task=task)["notices"]

        assert [notice.split()[3] for notice in notices] == ["debug.log,", "app.py,"]
