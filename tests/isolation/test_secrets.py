"""Credentials are withheld from jobs, and no secret is stored or sent."""

import re
from pathlib import Path

import pytest

from tests import made_up
from tests.project import eventually

ENV = {
    "GITHUB_TOKEN": "token-from-the-shell-1",
    "DATABASE_URL": "postgres://app:db-password-2@localhost/app",
}
DOTENV = '\ufeffDEBUG=true\r\nexport STRIPE_KEY="key-from-dotenv-3"\r\nDB_PASS=pw4 # short\r\n'
SECRETS = ("token-from-the-shell-1", "db-password-2", "key-from-dotenv-3", "DB_PASS=pw4")


@pytest.fixture
def project(project):
    project.env |= ENV
    project.write({".env": DOTENV})
    project.commit({".worktreeinclude": ".env\n"})
    project.configure_user(notify="cat > $DESK/notification")
    return project


def leaks(project, secrets=SECRETS):
    """Find the secrets in any git object, reachable or not, any log or the notification."""
    texts = [project.objects()]
    files = [*project.home.glob(".local/state/cyberine/*/logs/*/*"), project.desk / "notification"]
    texts += [path.read_text(errors="replace") for path in files]
    return [secret for secret in secrets if any(secret in text for text in texts)]


def test_a_failing_check_that_prints_them_leaks_none(either):
    either.configure_user(pass_env=["GITHUB_TOKEN"])
    either.engine("a", "env; cat .env; touch x.txt")

    run = either.run(
        "--fleet=a", "--check=echo $DATABASE_URL $GITHUB_TOKEN; cat .env; false", code=1
    )

    assert "postgres://app:[redacted]@localhost/app [redacted]" in run["checks"][0]["output"]
    assert "DEBUG=true" in run["checks"][0]["output"]
    assert leaks(either) == []


@pytest.mark.parametrize(
    "work",
    [
        "cp .env .env.example",
        "cp .env copy.ignored; git add -f copy.ignored",
        "echo $DATABASE_URL >> README.md",
        "ln -s $DATABASE_URL link",
        "touch x.txt db-password-2.txt",
    ],
)
def test_a_result_that_holds_one_is_redacted_and_does_not_land(project, work):
    project.engine("a", work)

    run = project.run("--fleet=a", "--check=true", "--land", code=3)

    assert ("secret" in [doubt["kind"] for doubt in run["doubts"]], project.landings()) == (
        True,
        [],
    )
    assert leaks(project) == []


@pytest.mark.parametrize(
    "work",
    [
        'touch x.txt; git add .; git commit -qm "Use $DATABASE_URL"',
        "cp .env c; git add c; git commit -qm x; git rm -q c; touch x.txt",
        "git switch -c s; cp .env c; git add c; git commit -m x; git switch -d -; touch x.txt",
        "cp .env c; git stash -qu; touch x.txt",
    ],
)
def test_nor_does_one_leak_through_the_agents_own_commits(project, work):
    project.engine("a", work)

    project.run("--fleet=a", "--check=true", "--land")

    assert project.read("x.txt") == ""
    assert leaks(project) == []


def test_what_setup_fills_with_a_token_lands_as_it_was(project):
    project.configure_user(pass_env=["GITHUB_TOKEN"])
    project.commit({".npmrc": "token=TOKEN\n"})
    project.configure(setup="sed -i s/TOKEN/$GITHUB_TOKEN/ .npmrc", check="grep shell .npmrc")
    project.engine("a", "touch x.txt")

    project.run("--fleet=a")

    assert (project.read(".npmrc"), leaks(project)) == ("token=TOKEN\n", [])


def test_a_value_that_the_project_has_already_is_no_secret(project):
    project.commit({"compose.yml": "password: db-password-2\n"})
    project.engine("a", "cp compose.yml compose.test.yml; echo postgres://u:example@h > urls.txt")

    project.run("--fleet=a", "--check=true")

    assert project.read("compose.test.yml") == "password: db-password-2\n"
    assert project.read("urls.txt") == "postgres://u:example@h\n"


def test_a_withheld_variable_is_named_with_the_setting_that_hands_it_over(project):
    project.engine("a", "env > $DESK/agent; touch x.txt")
    project.configure(setup="env > $DESK/setup", check='test -n "$GITHUB_TOKEN"')

    reason = project.run("--fleet=a", code=1)["reason"]

    assert "Jobs do not get GITHUB_TOKEN; `pass_env`" in reason
    assert "GITHUB_TOKEN" not in (project.desk / "agent").read_text()
    assert ENV["DATABASE_URL"] in (project.desk / "agent").read_text()
    project.configure_user(pass_env=["GITHUB_TOKEN"])
    assert project.json("resume", "r")["merge"] == "merged"
    assert "GITHUB_TOKEN" in (project.desk / "setup").read_text()


@pytest.fixture
def provider(project):
    """A provider's key under a name that does not give it away, which an agent writes to a file."""
    providers = {"own": {"base_url": "http://127.0.0.1:1/v1", "api_key_env": "OWN_MODEL"}}
    project.configure_user(providers=providers, pass_env=["OWN_MODEL"])
    project.env["OWN_MODEL"] = "own-provider-key-5"
    project.engine("a", "echo $OWN_MODEL > key.txt; touch $DESK/written; await go")
    return project


def test_a_key_stays_redacted_in_a_kept_worktree(provider):
    provider.signal("go")
    provider.run("--fleet=a", "--manual", "--check=true", code=3)
    del provider.env["OWN_MODEL"]
    kept = Path(re.search(r"^  a +(/.*)$", provider.cli("show", "r").stdout, re.MULTILINE)[1])
    (kept / "mine.txt").write_text("mine\n")

    provider.cli("diff", "r")
    assert "secret" in provider.json("pick", "r", "a", code=3)["reason"]
    provider.cli("land", "r")

    assert (provider.read("key.txt"), provider.read("mine.txt")) == ("[redacted]\n", "mine\n")
    assert leaks(provider, ["own-provider-key-5"]) == []


def test_and_when_another_shell_collects_the_work_of_a_driver_that_died(provider):
    driver = provider.start("--fleet=a", "--check=true")
    provider.await_file("written")
    driver.kill()
    eventually(lambda: not provider.processes())
    del provider.env["OWN_MODEL"]

    provider.cli("cancel", "r")

    assert provider.kept("key.txt") == {"[redacted]\n"}
    assert leaks(provider, ["own-provider-key-5"]) == []


def test_a_request_with_a_credential_in_it_is_refused_before_git_has_it(project):
    token = "d41d8cd98f00b204e9800998ecf8427e"
    project.engine("a")

    for words in ((f"Deploy with {token}",), ("Deploy", f"--check=curl -u me:{token}")):
        refused = project.cli("run", *words, "--fleet=a", env={"DEPLOY_TOKEN": token}, code=2)
        assert "`pass_env`" in refused.stderr

    assert token not in project.objects()


class TestKnownByTheirContent:
    TOKEN, KEY = made_up.token(), made_up.private_key()
    ALL = (TOKEN, *KEY.splitlines()[1:-1])

    @pytest.fixture
    def project(self, project):
        project.write({"npmrc": f"//acme.test/:_authToken={self.TOKEN}\n"}, project.desk)
        project.write({"key": self.KEY}, project.desk)
        project.engine("a", "touch x.txt")
        project.configure(fleet=["a"], check="true")
        return project

    def test_none_is_stored_whatever_the_agent_and_the_check_do_with_it(self, project):
        project.engine(
            "a",
            "mkdir node_modules; echo node_modules >> .gitignore; cat $DESK/key $DESK/npmrc\n"
            "cp $DESK/key aside; git stash -qu -- aside\n"
            "for f in deploy a.ignored node_modules/k; do cp $DESK/key $f; done\n"
            'cp $DESK/npmrc .npmrc; git add -A; git commit -qm "Use $(cat .npmrc)"',
        )
        slowly = "while read -r line; do echo $line; sleep 0.02; done < $DESK/key"

        run = project.run(f"--check=cat $DESK/npmrc; {slowly}", "--land", code=3)

        assert ".npmrc" in run["reason"]
        assert [one.read_text() for one in project.kept_on_disk("deploy")] == [self.KEY]
        project.engine("a", "touch y.txt")
        project.cli("tell", "r", f"Use {self.TOKEN}", code=3)
        project.cli("land", "r", "-m", f"Use {self.TOKEN}")
        assert project.read(".npmrc") == "//acme.test/:_authToken=[redacted]\n"
        assert leaks(project, self.ALL) == []

    def test_a_request_with_one_is_refused(self, project):
        for words in (
            (f"Deploy with {self.TOKEN}",),
            ("Deploy", f"--check=TOKEN={self.TOKEN} true"),
            ("Deploy", f"--attach={project.desk / 'key'}"),
        ):
            assert "holds a secret" in project.cli("run", *words, code=2).stderr
        project.write({"cyberine.toml": f'fleet = ["a"]\ncheck = "TOKEN={self.TOKEN} true"\n'})
        assert "holds a secret" in project.cli("run", "Deploy", code=2).stderr

        assert [one for one in self.ALL if one in project.objects()] == []

    def pushed(self, project, where):
        """Make a request with a secret in a clone, and return the command that pushes it."""
        project.git("clone", "-q", ".", str(clone := project.root / "clone"))
        project.write({"key": self.KEY} if where == "file" else {"n.txt": "1\n"}, clone)
        project.git("add", ".", cwd=clone)
        text = f"{'Deploy ' * 7}{self.TOKEN}" if where == "message" else "Deploy"
        project.git("commit", "-qm", text, cwd=clone)
        options = ["-o", f"check=TOKEN={self.TOKEN} true"] if where == "option" else []
        return "git", "-C", str(clone), "push", *options, "origin", "HEAD:refs/cyberine/requests/r"

    @pytest.mark.parametrize("where", ["message", "file", "option"])
    def test_the_hook_refuses_a_push_with_one(self, project, where):
        project.cli("init")

        push = project.execute(*self.pushed(project, where))

        assert f"holds a secret, in {'key' if where == 'file' else 'its text'}" in push.stderr
        assert push.returncode
        assert [one for one in self.ALL if one in project.objects()] == []

    @pytest.mark.parametrize("where", ["message", "file"])
    def test_without_the_hook_no_ref_leads_to_it_once_it_is_refused(self, project, where):
        project.execute(*self.pushed(project, where))
        request = project.tip("refs/cyberine/requests/r")

        for _ in range(2):
            refused = project.cli("resume", "r", code=None)
            assert "holds a secret" in refused.stdout + refused.stderr
            assert refused.returncode

        assert "holds a secret" in project.note("verdicts", request)["reason"]
        project.git("gc", "-q", "--prune=now")
        assert [one for one in self.ALL if one[:12] in project.objects()] == []
        assert project.calls() == []

    def test_the_hook_refuses_a_command_with_one(self, project):
        project.cli("init")
        command = project.git("commit-tree", "-m", f"tell r Use {self.TOKEN}", "HEAD^{tree}")

        push = project.execute("git", "push", ".", f"{command}:refs/cyberine/commands/one")

        assert "holds a secret" in push.stderr
        assert project.refs("refs/cyberine/commands") == []

    def test_a_merge_driver_that_writes_one_leaves_a_conflict(self, project):
        project.commit({".gitattributes": "n.txt merge=own\n", "n.txt": "start\n"})
        project.git("config", "merge.own.driver", "cp $DESK/npmrc %A")
        project.engine("a", "echo ours > n.txt")
        project.run("--no-land")
        project.commit({"n.txt": "theirs\n"})

        assert project.json("land", "r", code=3)["merge"] == "conflict"

        assert (project.read("n.txt"), leaks(project, self.ALL)) == ("theirs\n", [])

    def test_a_pushed_request_may_copy_a_key_that_its_parent_has(self, project):
        project.commit({"tests/old.pem": self.KEY})
        project.cli("init")
        project.execute(*self.pushed(project, "file"))

        project.cli("resume", "r")

        assert project.read("key") == self.KEY

    def test_uncommitted_files_with_one_are_left_out_and_named(self, project):
        files = {"id_rsa": self.KEY, "deploy": self.KEY, "prod.env": "DB=hidden\n", "n.txt": "1\n"}
        project.write(files)
        project.git("add", "--intent-to-add", "deploy")

        run = project.run("--dirty")

        assert "deploy, id_rsa, prod.env" in run["notices"][0]
        assert (project.read("n.txt"), leaks(project, [*self.ALL, "DB=hidden"])) == ("1\n", [])

    def test_a_key_that_the_project_tracks_is_no_secret(self, project):
        other = made_up.private_key(1)
        project.commit({"certs/old.pem": self.KEY})
        project.git("switch", "-qc", "upstream")
        project.commit({"theirs.pem": other})
        project.git("switch", "-q", "main")
        project.write({"tests/mine.pem": self.KEY})
        project.engine(
            "a", "git merge upstream; mv certs/old.pem new.pem; sed 's/^/# /' new.pem > t"
        )

        run = project.run("--dirty", f"--attach={project.desk / 'key'}")

        assert run["doubts"] == []
        assert project.read("new.pem") == project.read("tests/mine.pem") == self.KEY
        assert project.read("theirs.pem") == other
