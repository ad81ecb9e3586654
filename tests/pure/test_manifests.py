"""Which edits to a manifest are kept when the check runs again."""

import pytest

from cyberined.judging.guarded_files import is_plain_test, is_test, only_adds
from cyberined.judging.manifests import restored

# Each has a text, an edit to keep and the edits to undo, as pairs for `str.replace`.
MANIFESTS = {
    "Cargo.toml": (
        "[package]\nname = 'a'\n[features]\ndefault = ['std']\n[dependencies]\n#end\n",
        ("#end", "extra = '1'\n#end"),
        [
            ("name = 'a'", "name = 'a'\nautotests = false"),
            ("['std']", "[]"),
            ("#end", "[[test]]\nname = 'old'\ntest = false"),
            ("#end", "[profile.test]\noverflow-checks = false"),
        ],
    ),
    "package.json": (
        '{"scripts": {"test": "jest"}, "dependencies": {}}',
        ("{}", '{"extra": "1"}'),
        [('"jest"', '"true"'), ('"jest"', '"jest", "pretest": "rm a.test.js"')],
    ),
    "pyproject.toml": (
        "[project]\ndependencies = []\n#end\n",
        ("[]", "['extra']"),
        [("#end", "[tool.mypy]\nignore_errors = true")],
    ),
}


@pytest.mark.parametrize("name", MANIFESTS)
def test_what_may_loosen_the_check_is_undone_and_a_dependency_is_kept(name):
    old, harmless, loosening = MANIFESTS[name]
    honest = old.replace(*harmless)
    assert restored(name, old, honest) is None

    for edit in loosening:
        text = restored(name, old, honest.replace(*edit))

        assert "extra" in text
        assert restored(name, old, text) is None


def test_each_languages_test_files_are_known():
    plain = ("tests/a.rs", "b/tests/parse.c", "src/test/java/TestA.java", "test/a.ts", "a_test.go")
    others = ("tests/common/mod.rs", "src/tests/a.rs", "tests/a.h", "src/test/java/Parser.java")
    assert all(map(is_plain_test, plain))
    assert not any(map(is_plain_test, (*others, "latest.c", "tests/test_cases.json")))


def test_a_path_is_a_tests_by_its_words():
    tests = (
        "src/test_lib_json/main.cpp integration-tests/a.py src/androidTest/A.kt App.Tests/A.cs "
        "e2e/a.ts api_specs/a.rb testdata/a json_test_main.c xmltest.cpp a.spec.ts FooIT.java "
        "src/__mocks__/fs.js a.ts-snapshots/a.png fixtures/a.json out/expected.txt a.snap"
    )
    others = (
        "latest.c contest/a.c attestation/a.go src/Testimonial.tsx special/a.py pytest_x/a.py "
        "src/click/testing.py spec.py src/snapshots/store.rs expected.hpp shortest.cpp inspect/a"
    )
    assert [path for path in tests.split() if not is_test(path)] == []
    assert [path for path in others.split() if is_test(path)] == []


def test_an_edit_only_adds_if_every_old_word_stays():
    old = "from a import b\nassert b('x') == 2\n"
    assert only_adds(old, 'from a import (\n  b,\n  c,\n)\nassert b("x") == 2\nassert c\n')
    for weaker in ("", old.replace("==", ">="), old.replace("2", "22"), "from a import b\n"):
        assert not only_adds(old, weaker)
