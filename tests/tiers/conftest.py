import pytest

from tests.support.object_pools import FolderPool, S3Pool
from tests.support.seaweed import Seaweed, use_dummy_account
from tests.support.servers import Mooncake, ValkeyCluster, loopback_only


@pytest.fixture(scope="module")
def cluster():
    with ValkeyCluster() as servers:
        yield servers


@pytest.fixture
def mooncake():
    with loopback_only(), Mooncake() as server:
        yield server


@pytest.fixture(scope="session")
def seaweed():
    with Seaweed() as server:
        yield server


@pytest.fixture
def s3(seaweed, monkeypatch):
    use_dummy_account(monkeypatch)
    with S3Pool(seaweed) as pool:
        yield pool


@pytest.fixture
def folder(tmp_path):
    return FolderPool(tmp_path / "shared pool")


@pytest.fixture(params=["folder", pytest.param("s3", marks=pytest.mark.slow)])
def object_pool(request):
    return request.getfixturevalue(request.param)
