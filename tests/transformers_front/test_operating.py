"""What an operator sees and can erase under `attach` and `Engine`."""

import pytest

import kvkeep
from kvkeep import Engine, operations
from tests.support.models import generate, text, tiny
from tests.support.serving import ids


@pytest.mark.slow
def test_attach_forgets_a_tenant(disk):
    model, prompt = tiny(), text(100)

    def prefilled():
        for salt in ("acme", "other"):
            counts.append(generate(model, prompt, salt=salt).prefilled)
        assert kept.flush()

    counts = []
    with kvkeep.attach(model, disk=disk, timeout=30) as kept:
        prefilled()
        assert operations.clear(salt="acme", disk=disk).chunks > 0
        prefilled()
    assert counts == [100, 100, 100, 4]


def test_engine_explains_a_cold_start_and_its_records_can_be_erased(disk, caplog):
    model = tiny()

    def loaded(salt="acme", **options):
        with Engine(model, device_size="4MiB", disk=disk, timeout=30, **options) as engine:
            engine.generate([ids(40, 1)], 1, salt=salt)
            return sum(engine.stats().hit_tokens.values())

    assert [loaded(), loaded(), loaded("other"), loaded(kv_dtype="fp8")] == [0, 32, 0, 0]
    (line,) = caplog.messages
    assert "starts cold: KV dtype was float32, is fp8" in line
    operations.clear(salt="acme", disk=disk)
    assert [loaded(), loaded("other")] == [0, 32]
    model.config.rms_norm_eps = 0.5
    assert loaded() == 0
    found = operations.status(disk=disk).namespaces
    assert [kept.differs_in for kept in found] == [{"config.rms_norm_eps": eps} for eps in (0.5, 1e-6)]
