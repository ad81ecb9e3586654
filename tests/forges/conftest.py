import pytest

from tests.forges.gitea import running_gitea


@pytest.fixture
def gitea(tmp_path_factory):
    with running_gitea(tmp_path_factory.mktemp("gitea")) as server:
        yield server
