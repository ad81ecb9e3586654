"""A result is all that the agent did, and what lands is the tree that passed."""

import re
import subprocess
from pathlib import Path

import pytest

from cyberined.model.shell_scripts import shell_command
from tests.project import chunk

WAYS = ["compete", "swarm", "manual"]
HELPER = "mkdir -p src/lib; echo helper > src/lib/helper.py; echo app > src/app.py"


@pytest.fixture
def project(project):
    project.commit({".gitignore": "lib/\n*.ignored\n*.log\nbuild/\n.env\n.venv/\n"})
    project.configure(fleet=["a"], check="true")
    return project


def work(project, script, *flags, way="compete", code=0):
    """Run the script as the agent. By hand, it is told one more thing and then picked."""
    if way == "manual":
        project.engine(
            "a",
            f'if grep -q "Once more" "$CYBERINE_PROMPT_FILE"; then\n'
            f"echo told > told.txt\nelse\n{script}\nfi",
        )
        project.run("--manual", *flags, code=3)
        project.cli("tell", "r", "a", "Once more")
        return project.json("pick", "r", "a", code=code)
    project.engine("a", script)
    plan = [project.plan(chunk("all", "**"))] if way == "swarm" else []
    return project.run(*plan, *flags, code=code)


def worktree_of(project):
    return Path(re.search(r"\ba +(/.+)", project.cli("show", "r").stdout)[1].strip())


def kinds(run):
    return [doubt["kind"] for doubt in run["doubts"]]


class TestIgnoredFiles:
    def test_a_force_added_file_lands(self, project):
        work(project, f"{HELPER}; git add -f src; git commit -qm Help")

        assert (project.path / "src/lib/helper.py").read_text() == "helper\n"

    @pytest.mark.parametrize("way", WAYS[:2])
    def test_one_that_was_only_written_holds_the_landing_and_land_takes_it(self, project, way):
        run = work(project, HELPER, "--land", way=way, code=3)

        assert "src/lib/helper.py" in run["reason"]
        assert (project.kept("src/lib/helper.py"), project.landings()) == ({"helper\n"}, [])
        project.cli("land", "r")
        assert (project.read("src/app.py"), project.read("src/lib/helper.py")) == (
            "app\n",
            "helper\n",
        )

    def test_land_can_leave_it_out_and_a_second_try_does_too(self, project):
        work(project, HELPER, code=3)
        project.write({"src/app.py": "in the way\n"})
        project.cli("land", "r", "--take=none", code=3)
        (project.path / "src/app.py").unlink()

        project.cli("land", "r")

        assert (project.read("src/app.py"), project.read("src/lib/helper.py")) == ("app\n", None)

    def test_a_result_that_passes_only_with_it_has_it_and_is_held(self, project):
        run = work(
            project, HELPER, "--check=test -e src/lib/helper.py", "--land", way="swarm", code=3
        )

        assert project.read("src/lib/helper.py", run["result"]) == "helper\n"
        assert "src/lib/helper.py" in run["reason"]

    @pytest.mark.parametrize("way", WAYS[:2])
    def test_work_that_is_nothing_but_an_ignored_file_is_not_no_changes(self, project, way):
        run = work(project, "mkdir -p src/lib; echo helper > src/lib/helper.py", way=way, code=3)

        assert project.read("src/lib/helper.py", run["result"]) == "helper\n"
        assert len(project.calls("implement")) == 1

    def test_files_of_two_instructions_are_both_taken(self, project):
        project.engine("a", "mkdir -p src/lib; echo 1 > src/lib/one.py; echo 1 > app.py")
        project.run("--manual", code=3)
        project.engine("a", "mkdir -p src/lib; echo 2 > src/lib/two.py; echo 2 > app.py")
        project.cli("tell", "r", "a", "Once more")
        project.cli("pick", "r", "a", code=3)

        project.cli("land", "r")

        assert (project.read("src/lib/one.py"), project.read("src/lib/two.py")) == ("1\n", "2\n")

    def test_a_later_version_that_was_force_added_is_not_overwritten(self, project):
        project.engine("a", HELPER)
        project.run("--manual", code=3)
        project.engine("a", "mkdir src/lib; echo better > src/lib/helper.py; git add -f src")
        project.cli("tell", "r", "a", "Once more")
        project.cli("pick", "r", "a", code=None)

        project.cli("land", "r")

        assert project.read("src/lib/helper.py") == "better\n"

    def test_an_edit_by_hand_to_nothing_but_an_ignored_file_counts(self, project):
        project.engine("a", HELPER)
        project.run("--manual", code=3)
        project.write({"src/lib/helper.py": "mine\n"}, worktree_of(project))
        project.cli("diff", "r")
        project.cli("pick", "r", "a", code=3)

        project.cli("land", "r")

        assert project.read("src/lib/helper.py") == "mine\n"

    def test_a_core_dump_is_not_taken_along_with_them(self, project):
        script = f"{HELPER}; truncate -s 26M core"
        work(project, script, "--check=test -e src/lib/helper.py", code=3)

        project.cli("land", "r")

        assert (project.read("src/lib/helper.py"), project.read("core")) == ("helper\n", None)

    def test_build_output_and_what_the_check_makes_too_are_no_doubt(self, project):
        output = "mkdir build; echo x > build/app.js; echo x > test.log; echo x > report.ignored"

        run = work(project, f"echo new > new.txt; {output}", "--check=echo y > report.ignored")

        assert (run["doubts"], project.kept("build/app.js")) == ([], {"x\n"})
        assert project.git("diff", "--name-only", "main^", "main") == "new.txt"

    def test_a_force_added_env_file_does_not_land(self, project):
        run = work(project, "echo A=1 > .env; echo 1 > new.txt; git add -f .", code=3)

        assert ".env" in run["reason"]
        project.cli("land", "r", "--take=all")
        assert (project.read("new.txt"), project.read(".env")) == ("1\n", None)


class TestLargeAdditions:
    @pytest.mark.parametrize(
        ("script", "name", "way"),
        [
            (
                "mkdir -p node_modules/x; echo 1 > node_modules/x/i.js",
                "node_modules/x/i.js",
                "swarm",
            ),
            ("mkdir data; cd data; seq 2001 | xargs touch", "data/7", "compete"),
        ],
    )
    def test_they_are_left_out_until_land_takes_all(self, project, script, name, way):
        run = work(project, f"echo new > new.txt; {script}", way=way, code=3)

        assert kinds(run) == ["large"]
        assert name.split("/")[0] in run["reason"]
        assert project.read(name, run["result"]) is None
        project.cli("land", "r", "--take=all")
        assert (project.path / name).is_file()

    def test_under_land_the_rest_lands(self, project):
        run = work(project, "echo new > new.txt; truncate -s 26M core", "--land")

        assert project.git("diff", "--name-only", "main^", "main") == "new.txt"
        assert "core" in run["reason"]


class TestTheAgentsGit:
    @pytest.mark.parametrize(
        "script",
        [
            "echo aside > aside.txt; git stash -qu",
            "git switch -qc side; echo aside > aside.txt; git add .; git commit -qm x; "
            "git checkout -q -",
            "b=$(git rev-parse HEAD); git checkout -q --detach; echo aside > aside.txt; git add .; "
            "git commit -qm x; git checkout -q $b",
        ],
        ids=["stash", "branch", "detached"],
    )
    def test_work_that_was_set_aside_is_kept_and_named(self, project, script):
        run = work(project, f"{script}; echo new > new.txt", code=3)

        assert "aside.txt" in run["reason"]
        assert project.kept("aside.txt") == {"aside\n"}

    def test_work_that_is_all_in_a_stash_is_named(self, project):
        run = work(project, "echo aside > aside.txt; git stash -qu", code=None)

        assert (run["state"], "aside.txt" in run["reason"]) == ("failed", True)
        assert project.kept("aside.txt") == {"aside\n"}

    def test_an_untracked_file_stays_on_the_users_disk(self, project):
        project.commit({"local.db": "committed\n"})
        project.write({"local.db": "precious\n"})

        run = work(project, "git rm -q --cached local.db; echo local.db >> .gitignore")

        assert (run["doubts"], project.read("local.db")) == ([], None)
        assert (project.path / "local.db").read_text() == "precious\n"
        assert project.git("status", "--porcelain") == ""

    @pytest.mark.parametrize(
        ("way", "flags"), [("compete", []), ("swarm", ["--squash"]), ("manual", ["--squash"])]
    )
    def test_a_merged_branch_becomes_an_ancestor(self, project, way, flags):
        project.git("switch", "-qc", "upstream")
        upstream = project.commit({"README.md": "theirs\n"})
        project.git("switch", "-q", "main")
        project.commit({"README.md": "ours\n"})
        script = "git merge upstream; echo both > README.md; git commit -qam 'Merge upstream'"

        work(project, script, *flags, way=way)

        assert project.git("merge-base", "main", "upstream") == upstream
        assert project.read("README.md") == "both\n"

    def test_a_merge_that_changes_no_file_lands_too(self, project):
        project.git("switch", "-qc", "upstream")
        upstream = project.commit({"README.md": "theirs\n"})
        project.git("switch", "-q", "main")

        work(project, "git merge -q -s ours -m Supersede upstream", way="swarm")

        assert project.git("merge-base", "main", "upstream") == upstream
        assert project.read("README.md") == "hello\n"

    def test_an_edit_to_a_file_that_it_untracks_is_kept(self, project):
        project.commit({"local.json": "{}\n"})
        script = "git rm -q --cached local.json; echo local.json | tee -a .gitignore > local.json"

        assert "local.json" in work(project, script, code=3)["reason"]
        assert "local.json\n" in project.kept("local.json")

    def test_a_mode_that_is_set_only_in_the_index_lands(self, project):
        work(project, "echo true > new.sh; git add --chmod=+x new.sh README.md")

        assert project.git("ls-tree", "main", "new.sh", "README.md").count("100755") == 2

    def test_going_back_and_amending_reverts_nothing(self, project):
        project.commit({"latest.txt": "latest\n"})
        script = "git reset -q --hard HEAD^; echo 1 > new.txt; git add .; git commit --amend -m New"

        work(project, script)

        assert project.git("diff", "--name-only", "main^", "main") == "new.txt"

    def test_a_directory_can_become_a_link(self, project):
        project.commit({"src/app.py": "app\n"})

        work(project, "mv src source; ln -s source src")

        assert (project.read("src"), project.read("source/app.py")) == ("source", "app\n")

    def test_a_submodule_is_bumped_and_another_removed(self, project):
        project.git("config", "--global", "protocol.file.allow", "always")
        project.git("clone", "-q", ".", str(library := project.root / "library"))
        for name in ("kept", "gone"):
            project.git("submodule", "add", "-q", str(library), name)
        project.git("commit", "-qm", "Add the libraries")
        older = project.git("rev-parse", "HEAD^", cwd=library)

        work(project, f"git -C kept checkout -q {older}; git rm -qf gone")

        assert project.tip("main:kept") == older
        assert "gone" not in project.git("ls-tree", "main") + project.read(".gitmodules")

    def test_attributes_that_came_after_a_file_are_no_change(self, project):
        project.commit({"dos.txt": b"one\r\ntwo\r\n"})
        project.commit({".gitattributes": "* text eol=lf\n"})

        assert work(project, "touch dos.txt")["merge"] == "no-changes"

    def test_an_edit_by_hand_counts_after_the_repository_is_renamed(self, project):
        project.engine("a", "echo agent > new.txt")
        project.run("--manual", code=3)
        project.write({"new.txt": "mine\n", "more.txt": "more\n"}, worktree_of(project))
        project.path = project.path.rename(project.root / "renamed")

        project.cli("pick", "r", "a")

        assert (project.read("new.txt"), project.read("more.txt")) == ("mine\n", "more\n")


class TestRewrites:
    @pytest.mark.parametrize("way", WAYS[1:])
    def test_what_ruff_fixes_lands(self, project, way):
        script = r"printf 'import os\nprint(1)\n' > app.py"

        run = work(project, script, "--check=ruff check --fix . && python app.py", way=way)

        assert project.read("app.py") == "print(1)\n"
        passed = [one["tree"] for one in run["checks"] if one["status"] == "passed"]
        assert project.tip("main^{tree}") in passed

    def test_the_lock_file_that_uv_rewrites_in_setup_lands(self, project):
        project.env |= {"UV_OFFLINE": "1", "UV_PYTHON_DOWNLOADS": "never"}
        manifest = '[project]\nname = "app"\nversion = "1.0"\nrequires-python = ">=3.11"\n'
        project.commit({"pyproject.toml": manifest})
        assert project.execute("uv", "lock").returncode == 0
        project.commit({"uv.lock": (project.path / "uv.lock").read_text()})
        project.configure(fleet=["a"], setup="uv sync", check="true")

        work(project, "sed -i.bak 's/1.0/2.0/' pyproject.toml; rm *.bak", "--squash")

        assert 'version = "2.0"' in project.read("uv.lock")
        assert project.execute("uv", "lock", "--check").returncode == 0

    def test_the_merge_with_a_moved_target_is_rewritten_too(self, project):
        project.commit({"all.txt": ""})
        work(project, "echo 1 > a.part", "--check=cat *.part > all.txt", "--no-land")
        project.commit({"b.part": "2\n"})

        project.cli("land", "r")

        assert project.read("all.txt") == "1\n2\n"

    def test_a_check_that_never_settles_holds_the_landing(self, project):
        run = work(project, "echo 1 > new.txt", "--check=echo x >> README.md", "--land", code=3)

        assert kinds(run) == ["unsettled"]
        assert "README.md every time" in project.json("land", "r", code=3)["reason"]
        assert "skipped" in project.json("land", "r", "--force")["reason"]
        assert (project.read("new.txt"), project.read("README.md")) == ("1\n", "hello\n")


class TestACheckOfSeveralLines:
    def test_it_fails_the_run_at_its_first_line(self, project):
        project.configure(fleet=["a"], check="test ! -e new.txt\ntrue\n")

        assert work(project, "echo 1 > new.txt", code=1)["state"] == "failed"
        assert project.landings() == []

    @pytest.mark.parametrize("shell", ["sh", "bash"])
    @pytest.mark.parametrize(
        ("script", "code", "output"),
        [
            ("false\necho no", 1, ""),
            ("false && echo no\necho no", 1, ""),
            ("! true\necho no", 1, ""),
            ("false || echo yes\necho $?", 0, "yes\n0\n"),
            ("echo a &&\n  echo b |\n  cat\n(exit 7)\necho no", 7, "a\nb\n"),
            ("echo a \\\n  b\n\n# it's a comment \\\nfalse && true\necho no", 1, "a b\n"),
            ("cat <<EOF\nfalse\n)\nEOF\necho after", 0, "false\n)\nafter\n"),
            ("if false; then\n echo no\nelse\n echo yes\nfi\necho after", 0, "yes\nafter\n"),
            ("for n in 1 2; do\n echo $n\n false\ndone\necho no", 1, "1\n"),
            ("case a in\n a) echo yes ;;\nesac\nfalse", 1, "yes\n"),
            ("f() {\n echo $1\n}\nx='a\nb'\ncd /\nf \"$x\"\npwd", 0, "a b\n/\n"),
            ("set +e\nfalse\necho $?", 0, "1\n"),
            ("exit 0\nfalse", 0, ""),
            ("echo a\nif true; then", 2, "a\n"),
        ],
    )
    def test_it_stops_at_the_first_command_that_fails(self, shell, script, code, output):
        _, *arguments = shell_command(script)

        done = subprocess.run([shell, *arguments], capture_output=True, text=True)

        assert (done.returncode, done.stdout) == (code, output)


def test_diff_shows_the_ignored_files_that_land_would_take(project):
    project.commit({".gitignore": "*.log\n"})
    project.engine("a", "touch x.txt; mkdir tests; echo a fixture > tests/slow.log; touch run.log")

    project.run("--fleet=a", "--check=true", code=3)

    shown = project.cli("diff", "r").stdout
    assert ("+a fixture" in shown, "run.log" in shown) == (True, False)


def test_a_rewind_reverts_nothing_although_the_reflog_is_gone(project):
    project.commit({"latest.txt": "1\n"})
    project.engine(
        "a", "git reset --hard HEAD~1; git reflog expire --expire=now --all; touch x.txt"
    )

    project.run("--fleet=a", "--check=true")

    assert project.git("diff", "--name-status", "main^1", "main") == "A\tx.txt"
