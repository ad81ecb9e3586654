import pytest

from tests.forges.gitea import running_gitea
from tests.forges.github import GitHubServer
from tests.forges.gitlab import GitLabServer


@pytest.fixture
def gitea(tmp_path_factory):
    with running_gitea(tmp_path_factory.mktemp("gitea")) as server:
        yield server


@pytest.fixture
def github(tmp_path_factory):
    with GitHubServer(tmp_path_factory.mktemp("github")) as server:
        yield server


@pytest.fixture
def gitlab(tmp_path_factory):
    with GitLabServer(tmp_path_factory.mktemp("gitlab")) as server:
        yield server


@pytest.fixture(params=["github", "gitlab"])
def hosted(request, project):
    """A loopback GitHub or GitLab as `project`'s origin, with `gh` or `glab` logged in to it."""
    server = request.getfixturevalue(request.param)
    server.become_origin(project)
    return server
