import random
from itertools import combinations, product

import pytest

from cyberined.model.globs import readings_of

PIECES = [
    "a",
    "b",
    "ab",
    "*",
    "**",
    "?",
    "a*",
    "*b",
    "[ab]",
    "[!a]",
    "[a-b]b",
    "a**",
    "[[:alpha:]]",
]


def can_overlap(one, other):
    return any(left.meets(right) for left in readings_of(one) for right in readings_of(other))


def test_globs_that_git_matches_to_one_path_are_known_to_overlap(project):
    names = ["a", "b", "ab", "bb", "[ab]"]
    draw = random.Random(1)
    globs = {"/".join(draw.choices(PIECES, k=draw.randint(1, 3))) for _ in range(70)}
    blob = project.git("hash-object", "-w", "README.md")
    matches = {glob: set() for glob in globs}
    for depth in (1, 2, 3):
        index = {"GIT_INDEX_FILE": str(project.root / f"index{depth}")}
        paths = map("/".join, product(names, repeat=depth))
        entries = "".join(f"100644 {blob}\t{path}\n" for path in paths)
        project.git("update-index", "--index-info", stdin=entries, env=index)
        for glob in globs:
            matches[glob] |= set(project.git("ls-files", f":(glob){glob}", env=index).split())

    meeting = [
        pair for pair in combinations(sorted(globs), 2) if matches[pair[0]] & matches[pair[1]]
    ]

    assert len(meeting) > 100
    assert [pair for pair in meeting if not can_overlap(*pair)] == []


@pytest.mark.parametrize(
    ("one", "other"),
    [
        ("src/*.py", "src/*.md"),
        ("src/*.py", "src/api/*.py"),
        ("src/api/**", "src/apix/**"),
        ("src/[a-m]*.py", "src/[n-z]*.py"),
        ("**/*.py", "**/*.md"),
        ("a.py", "a.pyi"),
    ],
)
def test_globs_that_cannot_meet_run_side_by_side(one, other):
    assert not can_overlap(one, other)
