"""Claiming a pushed request, once, however many daemons watch."""

import os

from cyberined.config.files import read_user_settings
from cyberined.errors import UsageError
from cyberined.git.repository import Repository
from cyberined.model.ids import Oid, RunId
from cyberined.model.options import from_variables
from cyberined.model.request import stray_trailers
from cyberined.model.run import Brief
from cyberined.operations.admission import admit, new_run, open_run
from cyberined.operations.lookup import NotClaimedError, find_run
from cyberined.operations.requests import leave_push_options, push_options_of, read_request
from cyberined.operations.signatures import require_signature
from cyberined.runs.journal import Journal
from cyberined.text import one_line, storable


async def claim(repo: Repository, run_id: RunId, ref: str, oid: Oid) -> Journal | None:
    """A request that is refused gets a run too, whose verdict says why."""
    title, brief, refusal, notices = str(run_id), None, None, list[str]()
    try:
        commit, request = await read_request(repo.store, oid)
        title, notices = request.title, stray_trailers(commit.message)
        brief = await admit_pushed(repo, ref, oid)
    except UsageError as error:
        refusal = one_line(error.in_full(), 2000)
    run = new_run(repo, run_id, storable(ref), oid, title, brief).with_(
        reason=refusal, notices=notices
    )
    journal = await open_run(repo, run)
    if brief:  # a refused one needs them again if it is resumed
        leave_push_options(repo, ref, oid, [])
    return journal


async def admit_pushed(repo: Repository, ref: str, oid: Oid) -> Brief:
    push_options = push_options_of(repo, ref, oid)
    commit, request = await read_request(repo.store, oid, push_options)
    await require_signature(repo.git, oid, read_user_settings().trust, push_options)
    return await admit(repo, oid, commit, request, from_variables(os.environ))


async def find_or_claim(repo: Repository, prefix: str) -> Journal:
    """For a person who acts on a request that no daemon has come to."""
    try:
        return await find_run(repo, prefix)
    except NotClaimedError as waiting:
        journal = await claim(repo, waiting.run_id, waiting.ref, waiting.oid)
        return journal or await find_run(repo, waiting.run_id)
