"""Merging a changelog to which both sides have added."""

from random import Random

import pytest

from cyberined.git.changelogs import both_added

STYLES = {
    "markdown": "## 2.{}.0\n",
    "asciidoc": "== Release {}\n",
    "bare version": "2.{}.0 (a date)\n",
    "underlined": "Release {}\n----------\n",
}


def merged(base, ours, theirs):
    text = both_added(base.encode(), ours.encode(), theirs.encode())
    return None if text is None else text.decode()


def changelogs(seed, style):
    """Make a changelog and two sides that add to it, each as a list of headings and entries."""
    dice = Random(seed)
    numbers = iter(range(1000))

    def release(who):
        entries = [f"- {who} {next(numbers)}\n" for _ in range(dice.randint(1, 2))]
        return [STYLES[style].format(next(numbers)), *entries, *["\n"] * dice.randint(0, 1)]

    base = [line for _ in range(dice.randint(1, 3)) for line in release("old")]

    def side(who):
        lines = list(base)
        for _ in range(dice.randint(1, 3)):
            # As in real ones, most is added near the top.
            place = min(dice.randint(0, len(lines)), dice.randint(0, 3))
            new = release(who) if dice.random() < 0.3 else [f"- {who} {next(numbers)}\n"]
            lines[place:place] = new
        return lines

    return base, side("ours"), side("theirs")


def heading_above(text, entry):
    above = text[: text.index(entry)].splitlines()
    return next((line for line in reversed(above) if line[:1] not in ("", "-")), None)


def is_in_order(part, whole):
    rest = iter(whole.splitlines())
    return all(line in rest for line in part.splitlines())


@pytest.mark.parametrize("style", STYLES)
def test_every_line_survives_in_order_and_under_its_own_release(style):
    outcomes = []
    for seed in range(400):
        base, ours, theirs = map("".join, changelogs(seed, style))

        outcomes.append(text := merged(base, ours, theirs))

        if text is None:
            continue
        entries = {line for line in (ours + theirs).splitlines(True) if line.startswith("- ")}
        assert sorted(entries) == sorted(one for one in text.splitlines(True) if one[:2] == "- ")
        for who, side in (("ours", ours), ("theirs", theirs)):
            assert is_in_order(side, text), seed
            for entry in (one for one in entries if who in one):
                assert heading_above(text, entry) == heading_above(side, entry), seed
    assert 0 < outcomes.count(None) < 0.75 * len(outcomes)


@pytest.mark.parametrize("style", STYLES)
def test_a_side_that_edits_or_deletes_an_old_line_is_left_to_the_mediator(style):
    for seed in range(100):
        base, ours, theirs = map("".join, changelogs(seed, style))
        old = Random(seed).choice([line for line in base.splitlines(True) if "old" in line])

        for edited in (ours.replace(old, ""), ours.replace(old, f"{old[:-1]}, reworded\n")):
            assert merged(base, edited, theirs) is merged(base, theirs, edited) is None, seed


@pytest.mark.parametrize(
    ("ours", "theirs", "expected"),
    [
        ("- a\n", "- b\n", "- a\n- b\n"),
        ("- a\n", "- a\n", "- a\n"),
        ("## Unreleased\n\n- a\n", "## Unreleased\n\n- b\n", "## Unreleased\n\n- a\n- b\n"),
        ("### Added\n- a\n", "### Fixed\n- b\n", "### Added\n- a\n### Fixed\n- b\n"),
        ("### Added\n- a\n", "- b\n", None),
        ("## 2.0\n- a\n", "- b\n", None),
        ("## 2.0\n- a\n", "## 2.1\n- b\n", None),
    ],
)
def test_what_both_add_in_one_place(ours, theirs, expected):
    def around(new):
        return f"# Changes\n\n{new}## 1.0\n- old\n"

    assert merged(around(""), around(ours), around(theirs)) == (expected and around(expected))


def test_a_last_line_without_an_ending_is_not_joined_to_the_other_sides():
    assert merged("- old\n", "- old\n- a", "- old\n- b") is None


def test_an_entry_does_not_slip_into_a_release_that_the_other_side_has_cut():
    base = "## Unreleased\n### Fixed\n- old\n"
    released = "## Unreleased\n## 2.0\n### Fixed\n- old\n- a\n"

    assert merged(base, released, f"{base}- b\n") is merged(base, f"{base}- b\n", released) is None
