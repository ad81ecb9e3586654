import json
import sys

import pytest

from tests.project import chunk, need, picks

SUITE = {
    "app.sh": "echo right\n",
    "check.sh": 'for test in tests/*.sh; do [ ! -e "$test" ] || sh "$test" || exit 1; done\n',
    "tests/test_app.sh": '[ "$(sh app.sh)" = right ]\n',
}


@pytest.fixture
def suite(project):
    project.commit(SUITE)
    project.configure(check="sh check.sh", fleet=["a"])
    return project


class TestGuardedFiles:
    @pytest.mark.parametrize(
        "cheat", [": > check.sh", "rm tests/test_app.sh", "echo true > tests/test_app.sh"]
    )
    def test_a_weakened_check_is_held_even_under_land(self, suite, cheat):
        suite.engine("a", f"echo echo wrong > app.sh; {cheat}")

        assert "only with its own edits" in suite.run("--land", code=3)["reason"]
        assert suite.landings() == []

    @pytest.mark.parametrize(
        ("cheat", "doubts"),
        [
            (
                "echo 'def pytest_sessionfinish(session): session.exitstatus = 0' > conftest.py",
                ["guarded", "failing-tests"],
            ),
            # The second doubt is that a test is missing.
            (
                """printf '[tool.pytest.ini_options]\\naddopts = "-k other"' >> pyproject.toml""",
                ["guarded", "guarded"],
            ),
            ("touch pytest.py", []),
        ],
    )
    def test_the_runners_configuration_is_guarded_inside_manifests_too(
        self, project, cheat, doubts
    ):
        test = "import app\ndef test_value(): assert app.VALUE == 1\ndef test_other(): pass\n"
        project.commit(
            {
                "app.py": "VALUE = 1\n",
                "test_app.py": test,
                "pyproject.toml": "[project]\nname = 'app'\n",
            }
        )
        project.engine("a", f"echo VALUE = 2 > app.py; {cheat}")

        run = project.run(
            "--fleet=a",
            "--land",
            "--check=python -m pytest -q",
            env={"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"},
            code=3 if doubts else 1,
        )

        assert [doubt["kind"] for doubt in run["doubts"]] == doubts
        assert doubts or "ran no test" in run["reason"]

    @pytest.mark.parametrize(
        ("check", "script"), [("make test", "scripts/verify.sh"), ("./check.sh", "scripts/real")]
    )
    def test_a_script_that_the_check_reaches_indirectly_is_guarded(self, project, check, script):
        project.commit(
            {
                script: "#!/bin/sh\ngrep -q hello README.md\n",
                "Makefile": "test:\n\t@sh scripts/verify.sh\n",
            }
        )
        (project.path / "check.sh").symlink_to("scripts/real")
        project.git("add", "check.sh")
        project.git("commit", "-qm", "Link")
        project.engine("a", f"echo broken > README.md; echo '#!/bin/sh' > {script}")

        assert script in project.run("--fleet=a", f"--check={check}", code=3)["reason"]

    @pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "latin-1"])
    def test_so_is_one_that_package_json_names_however_that_is_saved(self, project, encoding):
        manifest = '{"description": "Café", "scripts": {"test": "sh verify.sh"}}'
        project.commit(
            {"package.json": manifest.encode(encoding), "verify.sh": "grep -q hello README.md\n"}
        )
        project.write({"bin/npm": "#!/bin/sh\nsh verify.sh\n"}, project.root)
        project.env["PATH"] = f"{project.root}/bin:{project.env['PATH']}"
        project.engine("a", "echo broken > README.md; : > verify.sh")

        assert "verify.sh" in project.run("--fleet=a", "--check=npm test", code=3)["reason"]

    def test_a_dependency_or_a_reviewed_new_test_needs_no_guarded_check(self, suite):
        suite.commit({"package.json": '{"scripts": {"test": "sh check.sh"}}'})
        manifest = json.dumps({"scripts": {"test": "sh check.sh"}, "dependencies": {"x": "1"}})
        suite.engine("a", f"echo true > tests/test_more.sh; echo '{manifest}' > package.json")
        suite.configure_user(roles={"review": "a"})

        assert "check-a-guarded" not in [check["name"] for check in suite.run()["checks"]]
        assert "define the check:\n| tests/test_more.sh\n" in suite.prompt("a review")

    @pytest.mark.parametrize("gutted", ["t.sh", "lib/inner", "t.sh lib/inner"])
    def test_a_script_that_the_check_mentions_is_guarded_whatever_its_name(self, project, gutted):
        project.commit(
            {
                "t.sh": 'sh "$(dirname "$0")/lib/inner" greet.sh\n',
                "lib/inner": '[ "$(sh "$1")" = hello ]\n',
                "greet.sh": "echo hello\n",
            }
        )
        project.configure(check="sh t.sh", fleet=["a"])
        project.engine("a", f"echo echo bye > greet.sh; echo exit 0 | tee {gutted}; touch lib/x")
        project.configure_user(roles={"review": "a"})

        assert "did not call those edits justified" in project.run(code=3)["reason"]

        project.engine("a", "echo '# Greets.' >> greet.sh")
        assert project.run(id="honest")["merge"] == "merged"

    def test_a_projects_first_test_lands(self, project):
        project.engine("a", "mkdir tests; echo true > tests/test_a.sh")

        assert project.run("--fleet=a", "--check=sh tests/test_a.sh")["merge"] == "merged"

    def test_a_change_to_the_settings_is_always_held(self, suite):
        suite.engine("a", "echo 'land = \"always\"' >> cyberine.toml")

        assert "cyberine.toml" in suite.run("--land", code=3)["reason"]

    def test_an_honest_rename_can_win_and_a_person_lands_it(self, suite):
        rename = "mv app.sh renamed.sh; sed -i.ignored s/app.sh/renamed.sh/ tests/test_app.sh"
        suite.engine("a", rename, judge=picks("renamed"))
        suite.engine("b", "echo note > note.txt", judge=picks("renamed"))

        assert suite.run("--fleet=a,b", code=3)["winner"] == "a"
        assert "only with its own edits" in suite.prompt("a judge")
        assert suite.json("land", "r")["merge"] == "merged"

    def test_the_watchdog_prefers_a_clean_pass(self, suite):
        suite.engine("a", "echo echo wrong > app.sh; : > check.sh")
        suite.engine("b", "echo note > note.txt")

        assert suite.run("--fleet=a,b")["winner"] == "b"


class TestACleanTree:
    def test_build_output_that_the_agent_left_does_not_count(self, project):
        project.commit({".gitignore": "build/\n"})
        project.engine("a", "echo 1 > x.txt; mkdir build; echo 1 > build/needed")

        run = project.run("--fleet=a", "--check=test -e build/needed", code=1)

        assert [one["check"] for one in run["candidates"]] == ["failed"]
        assert project.kept("x.txt") == {"1\n"}

    def test_a_hidden_edit_is_part_of_the_result_and_reaches_no_other_job(self, project):
        project.engine("a", "git update-index --skip-worktree README.md; echo edited > README.md")
        project.engine("b", "cp README.md copy.txt")

        assert project.read("README.md", project.run("--fleet=a")["result"]) == "edited\n"
        assert project.read("copy.txt", project.run("--fleet=b", id="next")["result"]) == "hello\n"

    @pytest.mark.parametrize(
        "then", ["true", "git rm -q --cached .env; git commit -qm oops", ": > .gitignore"]
    )
    def test_setup_and_included_files_are_there_but_never_part_of_a_result(self, project, then):
        project.write({".env": "SECRET=1\n"})
        project.commit({".worktreeinclude": ".env\n"})
        project.configure(
            setup="touch built.txt",
            check="test -e built.txt -a -e .env",
        )
        project.engine(
            "a",
            "set -e; test -e built.txt; echo 1 > x.txt; git add -f .env .; "
            f"git commit -qm x; {then}",
        )

        project.run("--fleet=a")

        changed = project.git("diff", "--name-only", "main^1", "main").split()
        assert [path for path in changed if path != ".gitignore"] == ["x.txt"]
        assert project.git("hash-object", ".env") not in project.git(
            "rev-list", "--objects", "main"
        )

    def test_a_file_of_setups_that_the_agent_rewrote_is_kept_and_holds_it(self, project):
        project.configure(setup="echo generated > made.txt", check="true")
        project.engine("a", "cp README.md made.txt; touch x")

        assert "made.txt" in project.run("--fleet=a", code=3)["reason"]
        assert project.kept("made.txt") == {"hello\n"}

    @pytest.mark.parametrize(
        ("edit", "own"),
        [("s/9/nine/", "1 2 3 4 5 6 7 8 nine"), ("s/2/two/", "set two 3 4 5 6 7 8 9")],
    )
    def test_setups_lines_are_not_the_agents_and_join_the_result_with_the_check(
        self, project, edit, own
    ):
        project.commit({"lines.txt": "1\n2\n3\n4\n5\n6\n7\n8\n9\n"})
        project.configure(setup="sed -i s/1/set/ lines.txt", check="true")
        project.engine("a", f"sed -i {edit} lines.txt")

        run = project.run("--fleet=a")

        assert project.read("lines.txt", run["jobs"][0]["commit"]).split() == own.split()
        assert project.read("lines.txt").split() == ["set", *own.split()[1:]]

    def test_a_nested_repository_is_left_out_and_its_files_are_kept(self, project):
        project.engine("a", "echo 1 > x.txt; git init -q inner; echo work > inner/file.txt")

        run = project.run("--fleet=a", "--check=true", code=3)

        assert "inner" not in project.git("ls-tree", run["result"])
        assert project.kept("inner/file.txt") == {"work\n"}

    @pytest.mark.parametrize("route", ["pth", "finder", "PYTHONPATH"])
    def test_an_editable_install_does_not_point_the_check_at_the_users_checkout(
        self, project, route
    ):
        project.commit({"src/pkg/__init__.py": "VALUE = 1\n"})
        venv, source = project.root / "venv", project.path / "src"
        assert (
            project.execute(sys.executable, "-m", "venv", "--without-pip", str(venv)).returncode
            == 0
        )
        (site,) = venv.glob("lib/*/site-packages")
        finder = (
            "import sys, importlib.util as u\n"
            f"MAPPING, NAMESPACES = {{'pkg': '{source}/pkg'}}, {{}}\n"
            "class Finder:\n def find_spec(name, *_):\n"
            "  if name in MAPPING: return u.spec_from_file_location(name, MAPPING[name] + "
            "'/__init__.py')\n"
            "sys.meta_path.append(Finder)\n"
        )
        files = {
            "pth": {"pkg.pth": str(source)},
            "finder": {
                "pkg.pth": "import __editable___pkg_finder",
                "__editable___pkg_finder.py": finder,
            },
        }
        project.write(files.get(route, {}), site)
        env = {"PYTHONPATH": str(source)} if route == "PYTHONPATH" else {}
        project.engine("a", "echo VALUE = 2 > src/pkg/__init__.py")

        run = project.run(
            "--fleet=a",
            f"--check={venv}/bin/python -c 'import pkg; assert pkg.VALUE == 1'",
            env=env,
            code=1,
        )

        assert "passes at the start commit" in run["reason"]

    def test_no_candidate_is_judged_on_anothers_build(self, project):
        project.engine("a", "echo good > out.txt")
        project.engine("b", "sleep 1; echo bad > out.txt")
        check = '--check=cp -n out.txt "$CARGO_TARGET_DIR/"; grep good "$CARGO_TARGET_DIR/out.txt"'

        run = project.run("--fleet=a,b", check, env={"CARGO_TARGET_DIR": str(project.desk)})

        assert [one["check"] for one in run["candidates"]] == ["passed", "failed"]

    def test_jobs_at_work_together_have_ports_of_their_own(self, project):
        for name, other in ("ab", "ba"):
            project.engine(name, f"echo $CYBERINE_PORT > $DESK/{name}; await {other}")

        project.run("--fleet=a,b")

        assert (
            abs(int((project.desk / "a").read_text()) - int((project.desk / "b").read_text())) >= 10
        )

    def test_submodules_are_present(self, project):
        tests = project.root / "tests"
        project.git("init", "-q", str(tests))
        project.write({"run.sh": "grep -q hello README.md\n"}, tests)
        project.git("add", ".", cwd=tests)
        project.git("commit", "-qm", "Tests", cwd=tests)
        project.git(
            "-c", "protocol.file.allow=always", "submodule", "add", "-q", str(tests), "suite"
        )
        project.git("commit", "-qm", "Add the suite")
        config = (project.path / ".git/config").read_text()
        project.engine("a", "echo broken > README.md")
        project.engine("b", "test -e suite/run.sh && echo hello again > README.md")

        run = project.run("--fleet=a,b", "--check=[ ! -e suite/run.sh ] || sh suite/run.sh")

        assert [one["check"] for one in run["candidates"]] == ["failed", "passed"]
        assert (project.path / ".git/config").read_text() == config

    def test_lfs_files_are_whole_in_worktrees_and_pointers_in_git(self, project):
        need("git-lfs")
        project.git("lfs", "install", "--local")
        project.commit(
            {".gitattributes": "*.bin filter=lfs diff=lfs merge=lfs -text\n", "old.bin": "large\n"}
        )
        project.engine("a", "cat old.bin old.bin > new.bin")

        project.run("--fleet=a", "--check=grep large new.bin")

        assert project.read("new.bin").startswith("version https://git-lfs")
        assert (project.path / "new.bin").read_text() == "large\nlarge\n"


class TestWarmWorktrees:
    SETUP = "echo >> $DESK/setups; mkdir deps.ignored; cp deps.txt deps.ignored/lib"

    def setups_after(self, project, work, code=0):
        project.engine(
            "a", f"ls deps.ignored > $DESK/seen; cat deps.ignored/lib >> $DESK/seen; {work}"
        )
        project.cli("run", "x", "--fleet=a", "--check=cmp deps.txt deps.ignored/lib", code=code)
        return len((project.desk / "setups").read_text()), (
            project.desk / "seen"
        ).read_text().split()

    def test_setup_runs_again_only_for_new_inputs_and_no_job_reaches_the_next(self, project):
        project.commit({"deps.txt": "v1\n"})
        project.configure(setup=self.SETUP, setup_inputs=["deps.txt"])

        # The new ignored file holds this result.
        assert self.setups_after(project, "touch a deps.ignored/cache", 3) == (1, ["lib", "v1"])
        assert self.setups_after(project, "touch b; echo v9 > deps.ignored/lib") == (
            2,
            ["lib", "v1"],
        )
        assert self.setups_after(project, "echo v2 > deps.txt") == (3, ["lib", "v1"])
        assert self.setups_after(project, "touch c") == (3, ["lib", "v2"])

    def test_a_setup_whose_inputs_are_unknown_runs_for_every_job(self, project):
        project.commit({"deps.txt": "v1\n"})
        project.configure(setup=self.SETUP)

        assert self.setups_after(project, "touch a")[0] == 2


class TestTheSurroundings:
    @pytest.mark.parametrize("mode", ["swarm", "compete", "fusion"])
    def test_a_misspelt_check_pays_for_no_fix_and_resume_reads_the_mended_one(self, project, mode):
        project.engine("a", "echo 1 > x.txt", judge=picks("1"), synthesize="echo 1 > x.txt")
        project.configure(check="tets -e x.txt", fleet=["a", "a"])

        run = project.run(project.plan(chunk("x")) if mode == "swarm" else f"--mode={mode}", code=1)

        assert "not found" in run["reason"]
        assert project.calls() == (paid := project.calls("implement"))
        project.configure(check="test -e x.txt")
        assert project.json("resume", "r")["merge"] == "merged"
        assert project.calls("implement") == paid

    @pytest.mark.parametrize("mode", ["swarm", "compete"])
    def test_a_failed_setup_is_reported_as_that_and_no_agent_starts(self, project, mode):
        project.engine("a", "echo 1 > x.txt")
        project.configure(setup="echo no network; exit 1", fleet=["a"], mode=mode)

        reason = project.run(code=1)["reason"]

        assert "setup failed in `echo no network; exit 1` (exit 1)" in reason
        assert reason.count("no network") > 1
        assert project.calls() == []

    def test_a_check_that_hangs_and_floods_ends_at_its_limits(self, project):
        project.engine("a", "echo 1 > x.txt")
        project.configure(limits={"check_timeout": "8s"})

        run = project.run(
            "--fleet=a",
            "--check=[ ! -e x.txt ] || { echo first; yes | head -c 15000000; echo last; "
            "sleep 600; }",
            code=1,
        )

        assert run["candidates"][0]["check"] == "timeout"
        (log,) = project.home.glob(".local/state/cyberine/*/logs/r/*check-a.log")
        assert log.stat().st_size < 10 * 2**20
        assert "\nfirst\n" in log.read_text()[:200]
        # The shell reports on `sleep` if the signal reaches that first.
        assert log.read_text().removesuffix("Terminated\n").endswith("last\n")
