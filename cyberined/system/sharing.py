"""Directories that several unix users share, where the umask must not decide a new file's mode."""

import os
import stat
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import NamedTuple


class Sharing(NamedTuple):
    """A rule for modes, with the meaning that git gives to `core.sharedRepository`."""

    bits: int
    is_exact: bool = False
    """Whether the bits replace those that the umask left, as opposed to adding to them."""

    def adjust(self, mode: int) -> int:
        bits = self.bits if mode & stat.S_IWUSR else self.bits & ~0o222
        if mode & stat.S_IXUSR:
            bits |= (bits & 0o444) >> 2
        if stat.S_ISDIR(mode) and bits & 0o060:
            bits |= stat.S_ISGID
        return (stat.S_IMODE(mode) & (~0o777 if self.is_exact else ~0)) | bits


_rules: dict[Path, Callable[[], Sharing | None]] = {}


def declare_sharing(directory: Path, read_rule: Callable[[], Sharing | None]) -> None:
    """Say how to find the rule for all that is below a directory. It is read when first needed."""
    _rules.setdefault(directory, cache(read_rule))


def sharing_below(directory: Path) -> Sharing | None:
    rules = (_rules[one]() for one in (directory, *directory.parents) if one in _rules)
    return next(filter(None, rules), None)


def share(path: Path) -> None:
    """Give a file or a directory the mode that its place asks for, if it is this user's."""
    if rule := sharing_below(path.parent):
        with suppress(FileNotFoundError, PermissionError):
            mode = path.lstat().st_mode
            if not stat.S_ISLNK(mode) and rule.adjust(mode) != stat.S_IMODE(mode):
                path.chmod(rule.adjust(mode))


def share_tree(top: Path) -> None:
    if sharing_below(top.parent):
        share(top)
        for parent, directories, names in os.walk(top):
            for name in (*directories, *names):
                share(Path(parent, name))


def make_directory(path: Path) -> None:
    """Make a directory and its missing parents, each with the mode that its place asks for."""
    if not path.is_dir():
        make_directory(path.parent)
        path.mkdir(exist_ok=True)
        share(path)
