import pytest

from kvkeep import Store
from tests.support.commands import command
from tests.support.engine import FULL, Engine, sequence


@pytest.fixture
def engine():
    return Engine(FULL)


@pytest.fixture
def store(disk, engine):
    """It stays open, as an engine's would. It keeps four chunks of `org/big` and two of `/models/small`."""
    with Store(disk=disk, disk_size="8MiB", ram=0, chunk_tokens=16) as store:
        engine.save(store, sequence(65), model="org/big")
        engine.save(store, sequence(33, 1), model="/models/small")
        yield store


@pytest.fixture
def kvkeep(monkeypatch, capsys, disk):
    monkeypatch.setenv("KVKEEP_DISK", str(disk))
    return command(monkeypatch, capsys)
