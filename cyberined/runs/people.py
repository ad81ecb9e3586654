"""Telling which requesters are one person.

A requester is stored as `Name <email>`, as a signer's principal, or as a forge's login. The last
two count as addresses, so a mailmap can name a login as `<login>`.
"""

import re
from collections.abc import Iterable, Mapping, Sequence

from cyberined.git.command import newline_terminated
from cyberined.git.commits import Author
from cyberined.git.repository import Repository
from cyberined.model.run import Run


async def is_one_person(repo: Repository, first: str, second: str) -> bool:
    """Compare two requesters or logins, by their addresses and the mailmap alone."""
    names = _names(await _mailmap(repo, [first, second]), pairs=())
    return names[first] == names[second]


async def names_of(repo: Repository, runs: Sequence[Run], *others: str) -> dict[str, str]:
    """Map each of the runs' requesters, and each of the others, to its person's one name."""
    pairs = {
        (run.requester, proposal.requester_login)
        for run in runs
        if run.requester and (proposal := run.delivery.proposal) and proposal.requester_login
    }
    latest_first = sorted(runs, key=lambda run: run.created, reverse=True)
    requesters = (run.requester for run in latest_first if run.requester)
    everyone = dict.fromkeys((*requesters, *sorted(login for _, login in pairs), *others))
    return _names(await _mailmap(repo, list(everyone)), pairs)


def contact_of(requester: str) -> Author:
    """Split `Name <address>` as git does. Any other text is an address with no name."""
    if found := re.fullmatch(r"([^<>]*)<([^<>]+)>", line := " ".join(requester.split())):
        return Author(found[1].strip(), found[2].strip())
    return Author("", re.sub("[<>]", "", line))


def _address(requester: str) -> str:
    return contact_of(requester).email.casefold()


async def _mailmap(repo: Repository, requesters: Sequence[str]) -> dict[str, Author]:
    contacts = (f"{name} <{email}>" for name, email in map(contact_of, requesters))
    output = await repo.git.text("check-mailmap", "--stdin", stdin=newline_terminated(contacts))
    return dict(zip(requesters, map(contact_of, output.split("\n")), strict=False))


def _names(mapped: Mapping[str, Author], pairs: Iterable[tuple[str, str]]) -> dict[str, str]:
    """Group the requesters who share an address or a pair, and map each to its group's best name.

    The best is a name that the mailmap gives, or else the first name that comes with an address.
    """
    groups: dict[str, set[str]] = {}
    for pair in (*((one, contact.email) for one, contact in mapped.items()), *pairs):
        group = set[str]().union(*(groups.get(one, {one}) for one in map(_address, pair)))
        groups |= dict.fromkeys(group, group)
    best: dict[str, str] = {}
    for one in sorted(
        mapped, key=lambda one: (not mapped[one].name, mapped[one] == contact_of(one))
    ):
        name = str(mapped[one]) if mapped[one].name else mapped[one].email
        best.setdefault(min(groups[_address(one)]), name)
    return {one: best[min(groups[_address(one)])] for one in mapped}
