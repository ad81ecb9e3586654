"""The commit status that says whether someone other than the requester has approved.

A forge takes the token's user for a pull request's author. So it would count the approval of the
person who asked for the change as that of a second person.
"""

from collections.abc import Collection

from cyberined.config.files import read_user_settings
from cyberined.forges.base import Forge, PullRequest, RefusedError
from cyberined.lifecycle.forge import login_at
from cyberined.model.base import evolve
from cyberined.model.steps import key_of
from cyberined.runs.journal import Journal
from cyberined.runs.people import contact_of, is_one_person
from cyberined.text import abbreviate_list


def second_approval(others: Collection[str], *, knows_requester: bool) -> tuple[bool, str]:
    """Say whether the status passes, and why.

    `others` are the approvers who are not known to be the requester. If the requester's account is
    unknown, it takes two of them to be sure of a second person.
    """
    if len(others) >= (1 if knows_requester else 2):
        return True, f"Approved by {abbreviate_list(sorted(others))}"
    if knows_requester:
        return False, "Needs the approval of someone other than the requester"
    return False, "Needs two approvals, as no account here has the requester's address"


async def set_approval_status(journal: Journal, forge: Forge, pull: PullRequest) -> None:
    """Set the status if the pull request's head or its approvals have changed."""
    run, wanted = journal.run, read_user_settings().user_only.forge.approval_status
    is_wanted = forge.has_optional_statuses if wanted is None else wanted
    people = (await forge.approvers(pull.number) if is_wanted else set()) - {login_at(forge)}
    approvers = sorted([one for one in people if await forge.can_write(one)])
    if (key := key_of(is_wanted and pull.head, *approvers)) == run.proposal.approvals:
        return
    login = run.proposal.requester_login or await _login_of_requester(journal, forge)
    names = list(filter(None, (run.requester, login)))
    others = [
        one
        for one in approvers
        if not any([await is_one_person(journal.repo, name, one) for name in names])
    ]
    passes, why = second_approval(others, knows_requester=bool(login) or others != approvers)
    try:
        if is_wanted:
            await forge.set_approval_status(pull, passes, why)
    except RefusedError as error:
        await journal.notice(f"the approval status is not set, with HTTP {error.status}")
    await journal.update(
        f"the approval status: {why}" if is_wanted else "the requester is looked up",
        lambda run: run.with_proposal(
            lambda old: evolve(old, approvals=key, requester_login=login)
        ),
    )


async def _login_of_requester(journal: Journal, forge: Forge) -> str | None:
    requester = journal.run.requester or ""
    if "@" in requester:
        return await forge.user_with_email(contact_of(requester).email)
    is_labeller = requester and journal.run.config.issue and await forge.can_write(requester)
    return requester if is_labeller else None
