import pytest

from tests.project import chunk


@pytest.fixture
def origin(project):
    project.engine("a", "cat far/away.txt > x.txt")
    project.commit({"far/away.txt": "far\n", "near/by.txt": "near\n"})
    project.configure(fleet=["a"], check="grep far x.txt && test -e far/away.txt")
    project.git("config", "uploadpack.allowFilter", "true")
    return project


@pytest.mark.parametrize(
    "how", ["--bare", "--depth=1", "--filter=blob:none", "--sparse", "--separate-git-dir=elsewhere"]
)
def test_it_works_in_any_kind_of_clone(origin, how):
    origin.git("clone", "-q", how, origin.path.as_uri(), "clone", cwd=origin.root)
    origin.path = origin.root / "clone"

    assert origin.run()["merge"] == "merged"

    assert origin.read("x.txt") == "far\n"
    if how != "--bare":
        assert origin.git("status", "--porcelain") == ""
        assert (origin.path / "x.txt").exists()
        assert (origin.path / "far").exists() == (how != "--sparse")


@pytest.mark.parametrize("how", ["--object-format=sha256", "--ref-format=reftable"])
def test_it_works_where_only_git_itself_can_read(blank, how):
    blank.needs_recent_git()
    blank.git("init", "-q", "--initial-branch=main", how)
    blank.engine("a", 'echo 1 > "$CYBERINE_CHUNK.txt"; git add . && git commit -qm x')
    blank.configure(fleet=["a"], check="test -e x.txt -a -e y.txt")
    blank.cli("init")

    blank.cli("run", "Do it", "--bg", "--id=r", blank.plan(chunk("x"), chunk("y")))

    assert blank.json("wait", "r")["landed"] == blank.tip()
    assert (blank.verdict()["state"], blank.git("status", "--porcelain")) == ("completed", "")
    assert blank.refs("refs/heads") == ["refs/heads/main"]


def test_from_a_subfolder_of_a_linked_worktree_the_target_is_its_branch(origin):
    linked = origin.root / "linked"
    origin.git("worktree", "add", "-q", "-b", "feature", str(linked))

    origin.run(cwd=linked / "near")

    assert (origin.landings("feature"), origin.landings("main")) == (["r"], [])
    assert (linked / "x.txt").read_text() == "far\n"


def test_a_detached_head_needs_a_target(origin):
    origin.git("switch", "-q", "--detach")

    assert "--target" in origin.cli("run", "x", code=2).stderr
    assert origin.run("--target=main")["landed"] == origin.tip("main")


def test_no_repository_and_no_commit_are_refused_with_the_remedy(blank):
    assert "git init" in blank.cli("run", "x", code=2).stderr
    blank.git("init", "-q")
    assert "first commit" in blank.cli("run", "x", code=2).stderr


def test_variables_that_a_hook_sets_do_not_mislead_it(origin):
    env = {"GIT_INDEX_FILE": str(origin.root / "wrong"), "GIT_LITERAL_PATHSPECS": "1"}

    assert origin.run(origin.plan(chunk("x")), env=env)["merge"] == "merged"
    assert origin.git("status", "--porcelain") == ""


def test_it_works_without_an_identity_and_after_its_state_was_deleted(origin):
    (origin.home / ".gitconfig").write_text("[user]\nuseConfigOnly = true\n")
    origin.run("--no-land")
    origin.execute("rm", "-rf", str(origin.home / ".local/state"))

    assert origin.json("land", "r")["merge"] == "merged"
    assert origin.run(id="again")["merge"] == "no-changes"
