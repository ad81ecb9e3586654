from pathlib import Path

from cyberined.api.inbox import labels_of


def test_a_repository_is_named_by_as_much_of_its_path_as_tells_it_apart():
    expected = {
        "/home/ann/blog": "blog",
        "/home/ann/work/shop": "ann/work/shop",
        "/home/bob/work/shop": "bob/work/shop",
        "/home/ann/play/shop": "play/shop",
        "/shop": "/shop",
    }

    assert list(labels_of(map(Path, expected)).values()) == list(expected.values())
