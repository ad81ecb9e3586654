import pytest

from tests.workers.cluster import Cluster


@pytest.fixture
def serverless(project):
    cluster = Cluster(project)
    yield cluster
    cluster.end()


@pytest.fixture
def cluster(serverless):
    serverless.start_server()
    return serverless
