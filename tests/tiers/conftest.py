import pytest

from tests.support.servers import Mooncake, ValkeyCluster, loopback_only


@pytest.fixture(scope="module")
def cluster():
    with ValkeyCluster() as servers:
        yield servers


@pytest.fixture
def mooncake():
    with loopback_only(), Mooncake() as server:
        yield server
