"""`run --dirty` and `run --create-target`."""

from tests.project import IN_A_LANDING

FLAGS = ("--fleet=a", "--check=true")
KEY = "sk-live-0123456789abcdef"


def checkout(project):
    files = [path for path in project.path.rglob("*") if ".git" not in path.parts]
    contents = {path: path.read_bytes() for path in files if path.is_file()}
    return contents, (project.path / ".git/index").read_bytes(), project.git("stash", "list")


def status(project):
    return project.git("status", "--porcelain").splitlines()


def test_uncommitted_work_of_every_kind_lands_with_the_result(project):
    project.commit(dict.fromkeys(("staged", "edited", "gone", "later", "other"), "old\n"))
    project.write({"staged": "half\n"})
    project.git("add", "staged")
    project.write(dict.fromkeys(("staged", "edited", "later", "new/file", "a.ignored"), "mine\n"))
    project.write({"tls.key": "private\n", "moved": "mine\n"})
    (project.path / "gone").unlink()
    project.engine(
        "a",
        "ls > listing; mv moved there; for f in staged edited new/file; do echo agent >> $f; done",
    )
    before = checkout(project)

    run = project.run("--dirty", "--no-land", "--squash", *FLAGS)

    assert checkout(project) == before
    assert "tls.key" in run["notices"][0]
    project.write({"later": "mine\nand more\n", "other": "unrelated\n"})
    project.cli("land", "r")
    assert {"gone", "a.ignored", "tls.key"}.isdisjoint(project.read("listing").split())
    for name in ("staged", "edited", "new/file"):
        assert (project.path / name).read_text() == project.read(name) == "mine\nagent\n"
    assert status(project) == [" M later", " M other", "?? tls.key"]
    assert (project.path / "later").read_text() == "mine\nand more\n"
    assert project.read("staged", "refs/cyberine/results/r/uncommitted^2") == "half\n"


def test_undo_says_how_to_get_ones_own_edits_back(project):
    project.engine("a", "echo 1 > x.txt")
    project.write({"notes.txt": "mine\n"})
    project.run("--dirty", *FLAGS)

    command = project.json("undo", "r")["reason"].split("`")[1]

    assert status(project) == []
    project.git(*command.split()[1:])
    assert status(project) == ["A  notes.txt"]


def test_a_secret_is_refused_and_later_edits_hold_the_landing(project):
    lines = "".join(f"{number}\n" for number in range(20))
    project.commit({"file": lines})
    project.engine("a", "echo agent >> file")
    project.write({"file": f"{KEY}\n"})
    project.git("add", "file")
    project.write({"file": f"mine\n{lines}"})
    refused = project.cli("run", "Do it", "--dirty", *FLAGS, env={"API_TOKEN": KEY}, code=2)
    assert "a secret in file" in refused.stderr
    assert project.refs("refs/cyberine") == []
    project.git("reset", "--quiet")
    assert "--dirty" in project.cli("run", "Do it", "--dry-run", *FLAGS).stderr
    project.run("--dirty", "--no-land", *FLAGS)
    project.cli("apply", "r")
    assert (project.path / "file").read_text() == f"mine\n{lines}agent\n"
    project.write({"file": (later := f"mine\n{lines}".replace("10\n", "later\n"))})
    before = checkout(project)

    assert "Commit those files" in project.json("land", "r", code=3)["reason"]

    assert checkout(project) == before
    project.git("commit", "--quiet", "--all", "--message=Mine")
    project.cli("land", "r")
    assert ((project.path / "file").read_text(), status(project)) == (f"{later}agent\n", [])


def test_a_landing_that_is_killed_amid_the_files_is_finished(project):
    project.commit({".gitattributes": "m filter=kill\n", "a": "", "m": "", "y": "", "z": ""})
    once = f'{IN_A_LANDING} && mkdir "$DESK/killed" && kill -9 $PPID'
    project.git("config", "filter.kill.smudge", f"{once}; cat")
    project.write(dict.fromkeys("amyz", "mine\n"))
    project.engine("a", "for f in a m z; do echo agent >> $f; done")

    project.run("--dirty", *FLAGS)

    assert (project.desk / "killed").exists()
    assert ((project.path / "z").read_text(), status(project)) == ("mine\nagent\n", [])


def test_a_branch_is_made_only_when_asked_for_and_only_for_a_run(project):
    project.engine("a", "echo agent > out.txt")
    start, new = project.tip(), ("run", "Do it", "--target=topic", *FLAGS)
    assert "--create-target" in project.cli(*new, code=2).stderr
    project.cli(*new, "--create-target", "--dry-run")
    project.cli(*new, "--create-target", "--after=nothing", code=2)
    project.cli("run", "Do it", "--target=a..b", "--create-target", *FLAGS, code=2)
    project.cli("run", "Do it", "--target=main/x", "--create-target", *FLAGS, code=2)
    assert project.refs("refs") == ["refs/heads/main"]

    project.cli(*new, "--create-target")

    assert (project.tip(), project.tip("topic^")) == (start, start)
    assert project.read("out.txt", "topic") == "agent\n"


def test_both_work_with_an_upstream_and_a_remote(project):
    project.engine("a", "echo agent >> mine")
    project.git("clone", "--quiet", "--bare", ".", server := str(project.root / "server.git"))
    project.git("remote", "add", "origin", server)
    project.git("config", "cyberine.upstream", "origin")
    project.commit({"theirs": "theirs\n"})
    project.git("push", "--quiet", "origin", "main")
    project.git("reset", "--quiet", "--hard", "HEAD^")
    project.write({"mine": "mine\n"})

    def on_server(name):
        return project.git("show", name, cwd=server)

    project.run("--dirty", "--target=topic", "--create-target", *FLAGS, id="new")
    assert (on_server("topic:mine"), status(project)) == ("mine\nagent", ["?? mine"])

    project.cli("run", "Do it", "--id=r", "--dirty", "--bg", *FLAGS)
    project.cli("wait", "r")
    assert (project.tip(), status(project)) == (project.git("rev-parse", "main", cwd=server), [])
    assert (project.read("mine"), project.read("theirs")) == ("mine\nagent\n", "theirs\n")

    project.write({"mine": "again\n"})
    project.cli("init", cwd=server)
    project.daemon(server)
    project.run("--dirty", "--remote=origin", "--target=far", "--create-target", *FLAGS, id="far")
    assert on_server("far:mine") == "again\nagent"
    edited = project.cli("shell", "far", "--", "sh", "-c", "grep agent mine && echo x > mine")
    assert "git cherry-pick refs/cyberine/edits/far/final" in edited.stderr
