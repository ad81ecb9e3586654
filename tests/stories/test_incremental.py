"""Builds that start from a trusted tree's caches, and end as clean builds do."""

import random
import subprocess
from pathlib import Path

import pytest

from tests.project import need, picks

# It lists no header, links whatever is there, and runs the program only once.
MAKEFILE = """\
CFLAGS = -Ilocal -Iinclude -DBIAS={bias}
stamp.ignored: app.ignored
\t./app.ignored > $@
app.ignored: $(patsubst %.c,%.o,$(wildcard *.c))
\t$(CC) -o $@ $^
"""
MAIN = '#include <stdio.h>\nint total;\nint main(void) { printf("%d\\n", total); }\n'
CHECK = "make -s && cat stamp.ignored >> $DESK/sums"


def unit(value, header):
    return (
        f'#include "{header}.h"\nextern int total;\n'
        f"__attribute__((constructor)) static void add(void) {{ total += {value} * V + BIAS; }}\n"
    )


def taken(path):
    """Return the words that have been written to a file since the last call."""
    words = path.read_text().split() if path.exists() else []
    path.unlink(missing_ok=True)
    return words


def store_of(project):
    return next(project.home.glob(".local/state/cyberine/**/builds"))


@pytest.fixture
def c_project(project):
    """Its compiler notes each source that it really compiles."""
    need("make"), need("ccache")
    noting = 'case " $* " in *" -c "*) echo compiled >> $DESK/compiled ;; esac'
    project.add_program("cc", f'#!/bin/sh\n{noting}\nexec {need("gcc")} "$@"\n')
    files = {f"u{number}.c": unit(number + 1, "ab"[number % 2]) for number in range(6)}
    files |= {"include/a.h": "#define V 2\n", "include/b.h": "#define V 3\n", "main.c": MAIN}
    project.commit(files | {"Makefile": MAKEFILE.format(bias=0), ".gitignore": "*.ignored\n*.o\n"})
    project.add_program("verify", f"#!/bin/sh\n{CHECK}\n")  # so that the start is not checked too
    project.configure(check="verify", fleet=["a"], review=False, repairs=0, guard=[])
    return project


def test_after_random_changes_the_check_agrees_with_a_clean_build(c_project, either):
    project, chance = c_project, random.Random(17)
    changes = {
        "edit": lambda one, value: f"sed -i 's/+= [0-9]*/+= {value}/' {one}",
        "header": lambda one, value: f"echo '#define V {value}' > include/b.h",
        "shadow": lambda one, value: f"mkdir -p local; echo '#define V {value}' > local/a.h",
        "flags": lambda one, value: f"sed -i 's/BIAS=[0-9]*/BIAS={value}/' Makefile",
        "delete": lambda one, value: f"rm {one}",
        "rename": lambda one, value: f"mv {one} u{value}.c",
        "replace": lambda one, value: f"mv {one} $(ls u*.c | grep -v {one} | head -1)",
        "add": lambda one, value: f"cp {one} u{value}.c",
    }
    compiled = {}
    for kind in ["edit", *chance.sample(sorted(changes), len(changes))]:
        sources = sorted(path.name for path in project.path.glob("u*.c"))
        project.engine("a", changes[kind](chance.choice(sources), chance.randrange(10, 10_000)))

        assert project.json("run", kind)["merge"] == "merged"

        compiled[kind] = len(taken(project.desk / "compiled"))
        checked = taken(project.desk / "sums")
        project.execute("sh", "-c", f"{CHECK}; git clean -qfdx; rm $DESK/compiled")
        assert checked[-1:] == taken(project.desk / "sums") != [], kind
    assert [compiled[kind] for kind in ("edit", "delete", "rename", "add")] == [1, 0, 1, 1]


def test_only_a_trusted_trees_caches_are_used_and_damage_changes_no_outcome(c_project):
    project = c_project
    project.needs_sandbox()

    def compiles(work, *flags, code=0):
        project.engine("a", work)
        project.cli("run", "x", *flags, code=code)
        return len(taken(project.desk / "compiled"))

    assert compiles("echo > a.txt") == 7
    # Neither an agent's cache nor that of work which has not landed reaches a later check.
    spoil = 'for one in "$CCACHE_DIR"/*/*/*R; do test -s "$one" && cp main.o "$one"; done'
    assert compiles(f"make -s && {spoil} && echo > b.txt") == 0
    assert compiles("cp u0.c u7.c", "--no-land", code=None) == 1
    assert compiles("cp u0.c u7.c; echo > c.txt") == 1

    for damage in (b"", None):  # cut short, and then overwritten at the same size
        for path in store_of(project).glob("*/0/*/*/*R"):
            path.write_bytes(b"x" * path.stat().st_size if damage is None else damage)
        assert compiles("echo >> a.txt") == 8
    # The user's own settings for ccache do not apply.
    project.env |= {"CCACHE_RECACHE": "1", "CCACHE_DIR": str(project.desk / "ccache")}
    assert compiles("echo >> a.txt") == 0
    assert set(taken(project.desk / "sums")) == {"54", "56"}

    project.configure(check="verify", fleet=["a"], review=False, incremental=False)
    assert compiles("echo >> a.txt") == 8
    store = store_of(project)
    project.cli("gc")
    assert not store.exists()


def test_rivals_tests_run_on_each_candidates_own_build(c_project):
    project = c_project
    project.needs_sandbox()
    for name, source in (("a", "u0.c"), ("b", "u1.c")):
        work = f"sed -i 's/+= [0-9]*/+= 70/' {source}; echo {name} > test_{name}.txt"
        project.engine(name, work, judge=picks("test_a"))
    project.configure(
        check="verify", fleet=["a", "b"], review=False, race="all", land="never", guard=["test_*"]
    )

    project.run(code=None)

    assert project.state()["matrix"] == {"a": {"b": "passed"}, "b": {"a": "passed"}}
    # The start is not checked, so there are no other caches.
    logs = store_of(project).parent.glob("logs/r/*cross-*")
    assert ["the build caches are those of" in log.read_text() for log in logs] == [True, True]


def test_old_and_rival_tests_compile_nothing_that_a_check_has_compiled(c_project):
    project = c_project
    project.needs_sandbox()
    project.commit({"test_sum.c": unit(9, "a")})
    project.engine("a", "echo > a.txt")
    project.run(id="first")
    for number, name in enumerate("ab"):
        work = f"sed -i 's/+= [0-9]*/+= 7{number}/' u{number}.c test_sum.c"
        project.engine(name, work, judge=picks("u0.c"))
    project.engine("reader")
    project.configure(check="verify", fleet=["a", "b"], roles={"review": "reader"})
    taken(project.desk / "compiled")

    run = project.run()

    further = {"check-a-guarded", "check-b-guarded", "cross-a-with-b", "cross-b-with-a"}
    assert further <= {one["name"] for one in run["checks"]}
    assert (run["merge"], len(taken(project.desk / "compiled"))) == ("merged", 4)


def test_cmake_sees_a_new_file_a_comment_and_the_worktrees_own_path(project):
    need("cmake")
    project.configure_user(sandbox="off")
    lists = (
        "cmake_minimum_required(VERSION 3.10)\nproject(p C)\nfile(GLOB all *.c)\n"
        "add_executable(app ${all})\ntarget_compile_options(app PRIVATE -Wextra -Werror)\n"
    )
    main = "#include <stdio.h>\nint main(void) { return !puts(__FILE__); }\n"
    falls = (
        "int f(int n) { switch (n) { case 0: n++;\n/* fall through */\ncase 1: n++; } return n; }\n"
    )
    project.commit({"CMakeLists.txt": lists, "main.c": main, "f.c": falls, ".gitignore": "b/\n"})
    check = 'cmake -S . -B b && cmake --build b && test "$(b/app)" = "$PWD/main.c"'
    project.configure(check=check, fleet=["a"], review=False, repairs=0)
    project.engine("a", "echo 'int g;' > g.c")
    assert project.run(id="first")["merge"] == "merged"

    # With the first worktree kept, the check runs at another path.
    project.engine("a", "echo 'int h;' > h.c")
    project.run("--manual", id="kept", code=None)
    run = project.run(id="moved")
    assert (run["merge"], [one["name"] for one in run["checks"]]) == ("merged", ["check-a"])

    project.engine("a", "sed -i 's/fall through/and so forth/' f.c")
    assert project.run(id="comment", code=1)["merge"] != "merged"


def test_old_tests_reuse_cmakes_build_but_nothing_made_from_the_edited_files(project):
    need("cmake"), need("ccache"), project.needs_sandbox()
    lists = (
        "cmake_minimum_required(VERSION 3.20)\nproject(p C)\nenable_testing()\n"
        "add_executable(app main.c value.c)\nadd_test(NAME app COMMAND app)\n"
    )
    files = {"CMakeLists.txt": lists, ".gitignore": "b/\n", "value.c": "int value = 1;\n"}
    files["test_value.c"] = "extern int value;\nint main(void) { return value != 1; }\n"
    project.commit(files | {"main.c": '#include "test_value.c"\n'})
    check = "cmake -S . -B b && cmake --build b && ctest --test-dir b"
    noted = f"({check}) | tee $DESK/by-files"
    project.engine("reader")
    project.engine("a", "sed -i s/1/2/ value.c test_value.c")
    project.engine("b", "true")  # with a rival, the old tests wait for the work's build
    roles = {"review": "reader"}
    project.configure(
        check=check, check_files=noted, fleet=["a", "b"], roles=roles, cross_examine=False
    )

    run = project.run(code=3)

    assert "only with its own edits to guarded files: test_value.c" in run["reason"]
    compiled = [word for word in taken(project.desk / "by-files") if word.endswith(".c.o")]
    assert compiled == ["CMakeFiles/app.dir/main.c.o"]
    # Another worktree has its compilers elsewhere.
    caches = [path.read_text() for path in store_of(project).glob("**/CMakeCache.txt")]
    assert caches
    assert not any("/scratch/" in text for text in caches)


def test_cargo_keeps_published_crates_and_makes_the_projects_own_again(either):
    project, cargo = either, Path(need("cargo"))
    if (cargo.parent / "rustup").exists():
        cargo = Path(subprocess.check_output(["rustup", "which", "cargo"], text=True).strip())
    project.env["PATH"] = f"{cargo.parent}:{project.env['PATH']}"
    manifest = '[package]\nname = "{}"\nversion = "1.0.0"\nedition = "2021"\n'
    # The build script does not declare that it reads the file.
    script = (
        'fn main() { println!("cargo:rerun-if-changed=build.rs");\n'
        'println!("cargo:rustc-env=WORD={}", std::fs::read_to_string("word").unwrap()); }'
    )
    vendored = '[source.crates-io]\nreplace-with = "v"\n[source.v]\ndirectory = "vendor"\n'
    project.commit(
        {
            "Cargo.toml": manifest.format("app") + '[dependencies]\ndep = "1"\n',
            "build.rs": script,
            "word": "one",
            "src/main.rs": 'fn main() { println!("{}{}", env!("WORD"), dep::n()); }',
            ".cargo/config.toml": vendored,
            "vendor/dep/Cargo.toml": manifest.format("dep"),
            "vendor/dep/.cargo-checksum.json": '{"files": {}}',
            "vendor/dep/src/lib.rs": "pub fn n() -> u8 { 1 }",
            ".gitignore": "Cargo.lock\n",  # but not target/
        }
    )
    # The check at the start runs beside the first result's, and must not overwrite its output.
    at_start = "if grep -q one word; then exec cargo run --offline; fi"
    verify = f"#!/bin/sh\n{at_start}\ncargo run --offline > $DESK/said 2> $DESK/built\n"
    project.add_program("verify", verify)
    project.configure(check="verify", fleet=["a"], review=False)

    def after(work):
        project.engine("a", work)
        run = project.json("run", "x")
        assert (run["merge"], run["doubts"]) == ("merged", [])
        return *taken(project.desk / "said"), "dep" in taken(project.desk / "built")

    assert after("printf two > word") == ("two1", True)
    assert after("printf six > word; cargo build -q --offline; git add -Af target") == (
        "six1",
        False,
    )
    assert "target" not in project.git("ls-tree", "--name-only", "main")
    assert after("git status --porcelain > $DESK/status; echo > a.txt") == ("six1", False)
    assert taken(project.desk / "status") == []
    assert after("sed -i s/1/2/ vendor/dep/src/lib.rs") == ("six2", True)


def test_a_setup_that_fails_on_damaged_caches_runs_again_without_them(project):
    project.add_program("verify", '#!/bin/sh\nmkdir -p "$GOCACHE/00"; echo 1 > "$GOCACHE/00/x-a"\n')
    project.commit({"go.mod": "module m\n"})
    setup = '! grep -s 2 "$GOCACHE/00/x-a"'
    project.configure(setup=setup, check="verify", fleet=["a"], review=False)
    project.engine("a", "echo >> a.txt")
    project.run(id="first")
    next(store_of(project).glob("*/0/00/x-a")).write_text("2\n")

    assert project.run()["merge"] == "merged"


def test_go_compiles_only_what_changed_but_runs_every_test(either):
    project = either
    project.add_program("go", f'#!/bin/sh\nexec "{need("go")}" "$@"\n')
    # Go's own cache of results cannot know that the child process reads the file.
    test = (
        'package m\nimport ("os/exec"; "testing")\nfunc TestWord(t *testing.T) {\n'
        'if exec.Command("/bin/grep", "-q", "right", "word").Run() != nil { t.Fail() } }\n'
    )
    project.commit({"go.mod": "module m\ngo 1.19\n", "m_test.go": test, "word": "right\n"})
    project.add_program("verify", "#!/bin/sh\ngo test -x -vet=off ./... 2> $DESK/built\n")
    project.configure(check="verify", fleet=["a"], review=False, repairs=0)
    project.engine("a", "echo > a.txt")
    project.run(id="first")
    assert "_testmain.go" in (project.desk / "built").read_text()

    project.engine("a", "echo > b.txt")
    project.run(id="second")
    assert "/compile " not in (project.desk / "built").read_text()

    project.engine("a", "echo wrong > word")
    assert project.run(id="wrong", code=1)["merge"] != "merged"
