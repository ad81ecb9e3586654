import pytest

from tests.forges.gitea import running_gitea
from tests.forges.github import GitHubServer
from tests.forges.gitlab import GitLabServer


@pytest.fixture(scope="session")
def gitea_server(tmp_path_factory):
    with running_gitea(tmp_path_factory.mktemp("gitea")) as server:
        yield server


@pytest.fixture
def gitea(gitea_server):
    """A real Gitea with no users or repositories. Its start is too slow to repeat."""
    gitea_server.clear()
    return gitea_server


@pytest.fixture
def github(tmp_path_factory):
    with GitHubServer(tmp_path_factory.mktemp("github")) as server:
        yield server


@pytest.fixture
def gitlab(tmp_path_factory):
    with GitLabServer(tmp_path_factory.mktemp("gitlab")) as server:
        yield server


@pytest.fixture(params=["github", "gitlab"])
def server(request):
    return request.getfixturevalue(request.param)


@pytest.fixture
def hosted(server, project):
    """A loopback GitHub or GitLab as `project`'s origin, with `gh` or `glab` logged in to it."""
    server.become_origin(project)
    return server
