import pytest
from hypothesis import given
from hypothesis import strategies as st

from cyberined.judging.build_scripts import FileEdits
from cyberined.judging.inline_tests import restore_doctests, restore_rust_tests
from cyberined.judging.side_effects import may_affect_other_tests, only_adds_tests
from cyberined.model.evidence import Dispute, FailedTest, SuiteResults, ranked

NAMES = st.lists(st.text("abc", min_size=1, max_size=2), unique=True)


@given(NAMES, NAMES, NAMES)
def test_a_test_is_missing_exactly_if_it_ran_before_and_does_not_now(before, passed, skipped):
    now = SuiteResults(passed=passed, skipped=[name for name in skipped if name not in passed])

    assert set(now.missing_since(SuiteResults(passed=before))) == set(before) - set(passed)


def test_cases_are_counted_and_a_file_that_now_loads_is_not_missed():
    start = SuiteResults(
        passed=["t[0x1]", "u[a]", "u[b]"],
        failed=[FailedTest(name="red"), FailedTest(name="new.py", is_load_error=True)],
    )

    assert SuiteResults(passed=["t[0x2]", "u[a]"]).missing_since(start) == ["u[b]", "red"]
    assert not start.fails_only_as(start)


@pytest.mark.parametrize(
    ("ruling", "best"), [("upheld", "b"), (None, "b"), ("wrong", "a"), ("unspecified", "c")]
)
def test_rulings_order_the_candidates_and_put_none_out(ruling, best):
    dispute = Dispute(
        test="t", author="b", commit="", passed_by=["b"], failed_by=["a"], ruling=ruling
    )
    others = Dispute(test="u", author="b", commit="", passed_by=[], failed_by=["c"], ruling=ruling)

    order = ranked(
        ["a", "c", "b"] if ruling != "unspecified" else ["c", "a", "b"], [dispute, others]
    )

    assert (order[0], sorted(order)) == (best, ["a", "b", "c"])


@pytest.mark.parametrize(
    ("path", "added", "is_suspect"),
    [
        ("test_a.py", "import app\napp.f = lambda: 1", True),
        ("test_a.py", "import app\ndef test_a():\n    app.f = len", True),
        ("test_a.py", "from unittest import mock\nmock.patch('app.f').start()", True),
        ("test_a.py", "import app\nclass TestA:\n    app.register(len)", True),
        ("test_a.py", "def test_a():\n    setattr(app, 'f', len)", True),
        ("test_a.py", "def test_a(:", True),
        ("test_a.py", "def test_a(monkeypatch):\n    monkeypatch.setattr(app, 'f', len)", False),
        (
            "test_a.py",
            "CASES = [1]\n@mark.parametrize('x', CASES)\ndef test_a(x):\n    f(x)",
            False,
        ),
        ("test_a.py", "class T:\n    def setUp(self):\n        self.x = 1", False),
        ("test_a.py", "if __name__ == '__main__':\n    unittest.main()", False),
        ("a_test.go", "func TestMain(m *testing.M) {}", True),
        ("a_test.go", "func TestA(t *testing.T) {\n\tgot := f()\n}", False),
        ("a.test.js", "require('../app').f = () => 1", True),
        ("a.test.js", "test('a', () => { const x = f(); assert(x.y === 1) })", False),
    ],
)
def test_only_new_code_that_could_outlast_its_test_is_suspect(path, added, is_suspect):
    old = b"import sys\nsys.path.append('.')\n" if path.endswith(".py") else b"a.b = 1\n"

    assert may_affect_other_tests(path, old, old + added.encode()) == is_suspect


def test_a_changed_example_is_put_back_and_a_new_one_changes_nothing():
    python = (
        'class A:\n    def f(self):\n        """Two.\n\n        >>> f()\n        2\n        """\n'
    )
    more = python.replace("Two.\n", "Two!\n\n        >>> g()\n")
    rust = "/// ```\n/// assert_eq!(f(), 2);\n/// ```\npub fn f() {}\n"
    files = FileEdits()

    assert (
        restore_doctests(python, python.replace("2", "3") + "x = 1\n", files) == python + "x = 1\n"
    )
    assert restore_doctests(python, more, files) is None
    assert "f(), 2" in restore_rust_tests(rust, rust.replace("2", "3"), files)
    assert restore_rust_tests(rust, rust + rust.replace("f(", "g("), files) is None


PYTHON = "from app import f\n\nclass TestF:\n    def test_a(self):\n        assert f()\n"
SCRIPT = "describe('f', () => {\n  it('a', () => {\n    check(f());\n  });\n});\n"
END = "  });\n});\n"


@pytest.mark.parametrize(
    ("old", "new", "only_adds"),
    [
        (PYTHON, PYTHON + "    def test_b(self):\n        assert g()\n", True),
        (PYTHON, PYTHON.replace("import f", "import f, g") + "def test_b(): g()\n", True),
        (PYTHON, PYTHON + "    def test_a(self):\n        pass\n", False),
        (PYTHON, PYTHON + "from other import f\n", False),
        (PYTHON, PYTHON + "f = lambda: 1\n", False),
        (PYTHON, PYTHON + "@fixture(autouse=True)\ndef test_b(): skip()\n", False),
        (PYTHON, PYTHON.replace("        assert", "        return\n        assert"), False),
        (PYTHON, PYTHON.replace("class", "@skip\nclass"), False),
        (SCRIPT, SCRIPT + "import { g } from '../g';\nit('b)', () => { check(g()); });\n", True),
        (SCRIPT, SCRIPT.replace(END, f"  }});\n  it('b', () => {{\n    check(1);\n{END}"), True),
        (SCRIPT, SCRIPT.replace("    check", "    return;\n    check"), False),
        (SCRIPT, SCRIPT.replace("    check", "  });\n  it.skip('b', () => {\n    check"), False),
        (SCRIPT, SCRIPT + "function check() {}\n", False),
        (SCRIPT, SCRIPT + "it('b', () => { vi.mock('f'); });\n", False),
        (SCRIPT, SCRIPT.replace("    check(f());\n", ""), False),
    ],
)
def test_a_file_only_gains_tests_if_nothing_can_change_its_old_ones(old, new, only_adds):
    path = "test_a.py" if old == PYTHON else "a.test.ts"

    assert only_adds_tests(path, old.encode(), new.encode()) == only_adds
