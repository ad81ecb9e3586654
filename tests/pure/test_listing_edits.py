"""Which edits to a build script only list a new file, `b`, or drop a removed one, `gone`."""

import pytest

from cyberined.judging.guarded_files import only_lists


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("set(SOURCES a.c)\n", "set(SOURCES a.c b.c)\n"),
        ("set(SOURCES a.c)\n", "set(SOURCES\n  a.c\n  src/b.c\n)\n"),
        ("files('a.c')\n", "files('a.c', 'b.c')\n"),
        ("OBJS = a.o\n", "OBJS = a.o \\\n\tb.o\n"),
        ("project(p)\n", "project(p)\n\ntarget_sources(p PRIVATE b.c)\n"),
        ("OBJS = a.o gone.o\n", "OBJS = a.o b.o\n"),
        ("add(a.c)\nadd(gone.c)\n", "add(a.c)\n"),
    ],
)
def test_an_edit_that_only_lists_files(old, new):
    assert only_lists(old, new, {"b"}, {"gone"})


@pytest.mark.parametrize(
    "new",
    [
        "lint\ntest a.c\n",
        "test a.c\n# see b.c\n",
        "lint\ntest a.c b.c || true\n",
        "lint\ntest a.c b.c || :\n",
        "lint\ntest b.c\n",
        "#lint\ntest a.c b.c\n",
        "-lint\ntest a.c b.c\n",
        "exit\nlint\ntest a.c b.c\n",
        "lint\ntest a.c ab.c\n",
    ],
)
def test_an_edit_that_does_anything_else(new):
    assert not only_lists("lint\ntest a.c\n", new, {"b"}, {"gone"})
