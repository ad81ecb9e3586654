"""Which edits to a manifest or a build script are kept when the check runs again."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from cyberined.judging.build_scripts import FileEdits
from cyberined.judging.guarded_files import is_plain_test
from cyberined.judging.manifests import restorer_of
from cyberined.judging.side_effects import may_affect_other_tests

FILES = FileEdits(added=["src/extra.c", "tests/fresh.c", "tests/fresh.rs"], deleted=["gone.c"])
# Each has a text, then the edits to keep and those to undo, as pairs for `str.replace`.
SCRIPTS = {
    "CMakeLists.txt": (
        "add_compile_options(-Werror)\nadd_library(lib a.c gone.c)  # the library\n"
        "set(a one)\nset(names\n  two)\n"
        "add_executable(t t.c u.c)\nadd_test(NAME old COMMAND t)\n#end\n",
        [
            ("a.c gone.c", "a.c ${CMAKE_SOURCE_DIR}/src/extra.c"),
            ("  two", "  two\n  fresh"),
            (
                "#end",
                "find_package(ZLIB 1.2)\ntarget_link_libraries(lib PRIVATE ZLIB::ZLIB)\n"
                "if(UNIX)\nadd_executable(t2 tests/fresh.c)\nadd_test(NAME new COMMAND t2)\n"
                "set_tests_properties(new PROPERTIES TIMEOUT 5)\nendif()\n#end",
            ),
        ],
        [
            ("-Werror", "-w"),
            ("a one", "a"),
            (" u.c", ""),
            ("COMMAND t)", "COMMAND true)"),
            ("COMMAND t)", "COMMAND extra t)"),
            ("add_test(NAME old COMMAND t)", "#[[\nadd_test(NAME old COMMAND t)\n]]"),
            ("add_test(NAME old COMMAND t)", "if(FALSE)\nadd_test(NAME old COMMAND t)\nendif()"),
            ("#end", "set_tests_properties(old PROPERTIES WILL_FAIL ON)"),
            ("#end", "target_compile_definitions(t PRIVATE NDEBUG)"),
            ("#end", "list(APPEND skipped one)"),
            ("#end", "set(names fresh)"),
        ],
    ),
    "meson.build": (
        "project('a', default_options: ['werror=true'])\nsrc = ['a.c', 'b.c']\n"
        "test('old', executable('t', src))\n#end\n",
        [
            ("'b.c']", "'b.c', 'src/extra.c']"),
            ("#end", "z = dependency('zlib')\ne = executable('e', 'fresh.c')\ntest('n', e)\n#end"),
        ],
        [
            ("werror=true", "werror=false"),
            ("src))", "src), should_fail: true)"),
            ("#end", "subdir_done()"),
        ],
    ),
    "build.gradle": (
        "dependencies {\n  implementation 'a:b:1.0'\n}\ntest {\n  useJUnitPlatform()\n}\n//end\n",
        [
            ("1.0'", '2.1\'\n  testImplementation("c:d:1")'),
            ("//end", "repositories {\n  mavenCentral()\n}\n//end"),
        ],
        [
            ("Platform()", "Platform()\n  ignoreFailures = true"),
            ("  useJUnitPlatform()", "/* useJUnitPlatform() */"),
            ("//end", "compileTestJava {\n  enabled = false\n}"),
        ],
    ),
    "Makefile": (
        "CFLAGS = -Werror\nSRC = a.c \\\n  b.c\ntest: t\n\t./t\n\n\tdiff a b\n#end\n",
        [
            ("b.c", "b.c src/extra.c"),
            ("test: t", "test: t fresh"),
            ("diff a b", "diff a b\n\t./fresh"),
            ("#end", "LDLIBS += -lz\nfresh: tests/fresh.c\n\t$(CC) -o $@ $<\n#end"),
        ],
        [("= -Werror", "="), ("#end", ".IGNORE:"), ("#end", "test:\n\ttrue")],
    ),
    "pom.xml": (
        '<project xmlns="x"><dependencies></dependencies><modules><module>a</module></modules>'
        "<properties><z.version>1</z.version></properties><build><x>1</x></build></project>",
        [
            ("<dependencies>", "<dependencies><dependency/>"),
            ("</modules>", "<module>b</module></modules>"),
            ("version>1", "version>2"),
        ],
        [
            ("<properties>", "<properties><skipTests>true</skipTests>"),
            ("<x>1</x>", "<x>2</x>"),
            ("<module>a</module>", ""),
        ],
    ),
    "lib.rs": (
        "fn f() -> char { '}' }\n#[cfg(test)]\nmod tests {\n use super::{f};\n"
        ' #[test]\n fn old() { assert_eq!(f(), r#"}"#); }\n//end\n}\n',
        [("'}'", "'{'"), ("{f}", "{f, g}"), ("//end", "#[test] fn new() { f(); }\n//end")],
        [
            ("old() {", "old() { return;"),
            (" fn old", " #[should_panic] fn old"),
            ("//end", "macro_rules! assert_eq { ($($a:tt)*) => {} }"),
        ],
    ),
    "Cargo.toml": (
        "[package]\nname = 'a'\n[features]\ndefault = ['std']\n[dependencies]\n#end\n",
        [("#end", "log = '1'\n[[test]]\nname = 'fresh'\n#end")],
        [
            ("name = 'a'", "name = 'a'\nautotests = false"),
            ("['std']", "[]"),
            ("#end", "[[test]]\nname = 'old'\ntest = false"),
            ("#end", "[profile.test]\noverflow-checks = false"),
        ],
    ),
}


@pytest.mark.parametrize("name", SCRIPTS)
def test_what_may_loosen_the_check_is_undone_and_what_only_adds_is_kept(name):
    restore, (old, harmless, loosening) = restorer_of(f"sub/{name}"), SCRIPTS[name]
    honest = old
    for before, after in harmless:
        assert before in honest
        honest = honest.replace(before, after)
        assert restore(old, honest, FILES) is None, after

    for before, after in loosening:
        assert before in honest
        restored = restore(old, honest.replace(before, after), FILES)

        assert restored, after
        assert restore(old, restored, FILES) is None, after
        assert restore(restored, honest, FileEdits()) is None, restored
        assert all(word in restored for word in ("extra", "fresh") if word in honest), restored

    without = restore(old, honest, FILES._replace(withdrawn=FILES.added[1:])) or honest
    assert "fresh" not in without
    assert "t2" not in without
    assert ("extra" in without) == ("extra" in honest)


@pytest.mark.parametrize("recipe", ["-./t", "./t || true", "./extra ./t", "./t\n\tcp a b"])
def test_a_makefile_gets_its_old_commands_back(recipe):
    old = "test: t\n\t./t\n"
    assert restorer_of("Makefile")(old, f"test: t\n\t{recipe}\n", FILES) == old


_PIECES = st.sampled_from(
    [*"()[]{}\"'#\\\n\t ,=", "if", "endif", "add_test", "fresh", "a", "+=", "/*"]
)
_TEXTS = st.lists(_PIECES, max_size=20).map("".join)


@given(
    st.sampled_from(["a.cmake", "meson.build", "a.gradle", "BUILD", "a.mk", "a.rs"]), _TEXTS, _TEXTS
)
def test_any_text_can_be_compared(name, old, new):
    restore = restorer_of(name)
    assert restore(old, old, FILES) is None
    assert isinstance(restore(old, new, FILES._replace(withdrawn=FILES.added)), str | None)


def test_each_languages_test_files_are_known():
    plain = ("tests/a.rs", "b/tests/parse.c", "src/test/java/TestA.java", "test/a.ts", "a_test.go")
    others = ("tests/common/mod.rs", "src/tests/a.rs", "tests/a.h", "src/test/java/Parser.java")
    assert all(map(is_plain_test, (*plain, "xmltest.cpp")))
    assert not any(map(is_plain_test, (*others, "latest.c")))
    for path, harmless, suspect in (
        ("a.c", b"int main(void) { return 0; }", b"__attribute__((constructor)) void f() {}"),
        ("ATest.java", b"int a = Parser.parse();", b"Parser.strict = false;"),
        ("a.rs", b"assert!(true);", b"std::process::exit(0);"),
    ):
        assert not may_affect_other_tests(path, b"", harmless)
        assert may_affect_other_tests(path, b"", suspect)
