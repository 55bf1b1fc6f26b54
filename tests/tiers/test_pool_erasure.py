"""`clear --salt` on each kind of pool server, with a key, beside a running store."""

import pytest

from kvkeep import Store, operations
from kvkeep.tiers.sealed.key import write_key
from tests.support.engine import FULL, Engine, sequence


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["cluster", "mooncake", "s3"])
def test_a_tenant_goes_and_the_others_stay(kind, request, disk, tmp_path):
    server, engine = request.getfixturevalue(kind), Engine(FULL)
    write_key(tmp_path / "key")
    url = server.url + (f"?metrics_port={server.metrics_port}" if kind == "mooncake" else "")
    settings = {"disk": disk, "pool": url, "key_file": tmp_path / "key", "timeout": 30}
    with Store(ram="1MiB", chunk_tokens=16, **settings) as store:
        for salt in ("acme", "other"):
            engine.save(store, sequence(33), salt=salt)
        cleared = operations.clear(salt="acme", **settings)
        assert [(tier.tier, tier.chunks) for tier in cleared.tiers] == [("disk", 2), ("pool", 2)]
        operations.clear(disk=disk)
        assert [engine.fetch(store, sequence(33), salt=salt) for salt in ("acme", "other")] == [0, 32]
        engine.save(store, sequence(33), salt="acme")
        assert operations.clear(salt="acme", dry_run=True, **settings).chunks == 4
