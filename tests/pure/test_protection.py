"""Which paths are protected, and what counts as the same change to them."""

import pytest

from cyberined.errors import UsageError
from cyberined.model.options import OPTIONS
from cyberined.model.parsing import validate
from cyberined.model.protection import Protection
from cyberined.model.settings import Settings, stack
from tests.pure.runs import doubt

LINKS = {
    ".circleci": "ci/circle",
    "CODEOWNERS": "meta/owners",
    "meta/owners": "../people.txt",
    "docs": "site",
    "loop": "loop",
}


def test_what_is_covered():
    users = {"protect": ("deploy/", "**/migrations", "!Jenkinsfile", "café/*.sql")}
    projects = {"protect": ("!deploy", "!cyberine.toml", "!./.github/workflows/docs.yml", "loop/x")}
    rules = Protection.of(Settings(**stack(users, projects)).protect, LINKS)
    covered = [
        *("cyberine.toml", ".GitHub/Workflows/ci.yml", ".gitlab/CODEOWNERS", ".gitlab-ci.yml"),
        *("deploy/a/b\n.sh", "migrations/1.sql", "app/db/migrations/old/1.sql", "CAFE\u0301/a.sql"),
        *("ci/circle/config.yml", "people.txt", "site/CODEOWNERS"),
    ]
    others = [
        *("Jenkinsfile", ".github/workflows/docs.yml", ".github/FUNDING.yml", "app/cyberine.toml"),
        *("deployment.md", "café/old/a.sql", "ci/other.yml", "site/index.md", "\udcff", ".github"),
    ]

    assert list(filter(rules.covers, covered + others)) == covered
    links = [".github", ".gitea/workflows", "café", "app", ".github/ISSUE_TEMPLATE"]
    assert [path for path in links if rules.covers(path, is_link=True)] == links[:3]


@pytest.mark.parametrize("entries", [["/deploy"], ["!"], ["!../x"], "deploy"])
def test_a_bad_list_is_refused(entries):
    with pytest.raises(UsageError, match="protect"):
        validate(Settings, {"protect": entries}, "cyberine.toml")


def test_no_option_of_a_request_sets_it():
    assert "protect" not in [option.setting for option in OPTIONS]


def test_accepting_one_edit_does_not_accept_the_next_and_an_old_doubt_is_read():
    first, second = (doubt("protected", paths=("a",), contents=(key,)) for key in "12")

    assert (first.covers(first), first.covers(second)) == (True, False)
    assert doubt("settings").kind == "protected"
