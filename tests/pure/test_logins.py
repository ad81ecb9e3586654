"""Which of a job's changes to its copy of a login reach the user's file."""

import json

import pytest

from cyberined.engines.logins import expiring, with_refreshes
from tests.agents.model.tokens import access_token

OLD, NEW, OTHER, BLANK = (
    {"accessToken": token, "refreshToken": token} for token in ("old", "new", "other", "")
)


def file(login):
    return json.dumps(login).encode()


@pytest.mark.parametrize(
    ("users", "jobs", "expected"),
    [
        ({"a": OLD, "b": OLD}, {"a": NEW, "b": OLD}, {"a": NEW, "b": OLD}),
        ({"a": OLD, "b": OLD}, {"a": NEW, "b": BLANK}, {"a": NEW, "b": OLD}),
        ({"a": OLD, "b": OLD}, {"a": {"accessToken": "new"}, "b": None}, {"a": OLD, "b": OLD}),
        ({"a": OLD, "b": OLD}, {"a": NEW | {"refreshToken": None}}, {"a": OLD, "b": OLD}),
        ({"a": OLD, "b": OLD}, [], {"a": OLD, "b": OLD}),
        ({"a": OTHER, "b": OLD}, {"a": NEW, "b": NEW}, {"a": OTHER, "b": NEW}),
        ({"a": BLANK, "b": OLD}, {"a": NEW, "b": OLD}, {"a": NEW, "b": OLD}),
        ({"b": OLD}, {"a": NEW, "b": OLD}, {"b": OLD}),
        ({}, {"a": NEW, "b": OLD, "c": NEW}, {}),
    ],
)
def test_only_a_refresh_reaches_the_user(users, jobs, expected):
    merged = with_refreshes(file({"a": OLD, "b": OLD}), file(users), file(jobs))

    assert json.loads(merged) == expected


@pytest.mark.parametrize(
    ("login", "expected"),
    [
        ({"mcpOAuth": {"s": {"expiresAt": 1000}}, "claudeAiOauth": {"expiresAt": 5000}}, [5]),
        ({"tokens": {"id_token": access_token(1), "access_token": access_token(7)}}, [7]),
        ({"tokens": {"access_token": "a.b.c"}, "claudeAiOauth": {"expiresAt": 0}}, []),
        ({"claudeAiOauth": {"expiresAt": 400_000}}, []),
        ({"OPENAI_API_KEY": "key"}, []),
    ],
)
def test_expiry(login, expected):
    assert expiring(file(login), now=0) == expected
